"""The descriptions of parameters that several estimators share."""

from collections.abc import Callable
from inspect import cleandoc
from textwrap import dedent
from typing import TypeVar

Class = TypeVar("Class", bound=type)

_SHARED = {
    "search": """algorithm : str, default="auto"
        Any algorithm that `Index` takes. Under the default `recall`, it affects speed only.
    recall : float, default=1.0
        Below 1, search approximately, finding this share of the true neighbours on average.
    algorithm_params : dict, optional
        For experts, as in `Index`.
    n_jobs : int, optional
        The number of threads; by default, every core that the process may use.
    random_state : int, RandomState or None, default=0
        Seeds the samples that tune the search. It does not affect exact answers.
    device : str, default="cpu"
        ``"cuda"`` searches exactly on a GPU.""",
    "metric": """metric : str or callable, default="minkowski"
        Any name that scikit-learn accepts, ``"gower"``, ``"dtw"``, or a function of two rows.
    p : float, default=2
        The exponent of ``"minkowski"``.
    metric_params : dict, optional
        The metric's other parameters.
    leaf_size : int, default=30
        Accepted as in scikit-learn. Leaves are sized to the CPU's vectors, so it has no effect.""",
    "window": """window : int, optional
        Keep only this many of the newest rows.""",
    "weights": """weights : str or callable, default="uniform"
        ``"uniform"``, ``"distance"`` (1/d), ``"distance_squared"`` (1/d²), ``"triangular"``,
        ``"epanechnikov"``, ``"tricube"``, ``"gaussian"``, ``"rank"``, or a function from an array
        of sorted distances to an array of weights.""",
    "ridge": """ridge : float, default=0.3
        The penalty on the slopes of ``aggregate="linear"``, whatever the units of the data.""",
}


def documented(**parts: str) -> Callable[[Class], Class]:
    """Fill the ``$name`` fields of a class's docstring, with `parts` or the shared texts."""

    def fill(cls: Class) -> Class:
        # From 3.13 on, Python strips a docstring's indentation, so everything is stripped here.
        doc = cleandoc(cls.__doc__ or "")
        for name, text in (parts | _SHARED).items():
            doc = doc.replace(f"${name}", dedent(f"    {text}"))
        cls.__doc__ = doc
        return cls

    return fill
