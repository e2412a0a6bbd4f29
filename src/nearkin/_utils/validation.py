"""Input checks that several layers share."""


def check_n_features(n_given: int, n_expected: int, name: str, owner: str) -> None:
    """Raise if the input `name` has the wrong number of columns, in scikit-learn's words."""
    if n_given != n_expected:
        raise ValueError(
            f"{name} has {n_given} features, but {owner} is expecting {n_expected} features as "
            "input."
        )
