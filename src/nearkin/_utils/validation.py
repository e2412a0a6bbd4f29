"""Input checks that several layers share."""

from numbers import Integral


def check_n_features(n_given: int, n_expected: int, name: str, owner: str) -> None:
    """Raise if the input `name` has the wrong number of columns, in scikit-learn's words."""
    if n_given != n_expected:
        raise ValueError(
            f"{name} has {n_given} features, but {owner} is expecting {n_expected} features as "
            "input."
        )


def check_count(value: object, name: str) -> int:
    """Refuse anything but a whole number from 1 up."""
    if type(value) is not int and (not isinstance(value, Integral) or isinstance(value, bool)):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    count = int(value)
    if count < 1:
        raise ValueError(f"{name} must be at least 1; got {value}.")
    return count
