"""The descriptions of parameters that several public docstrings share.

A docstring names one with a field such as ``$n_jobs`` on a line of its own, and `documented` fills
it in. The texts are indented as they would be in the docstring of a class.
"""

import re
from collections.abc import Callable
from inspect import cleandoc, unwrap
from textwrap import dedent
from typing import Any, TypeVar

Documented = TypeVar("Documented")

_FIELD = re.compile(r"^\$(\w+)$", re.MULTILINE)
_X_OF_SHAPE = "X : array-like, data frame or sparse matrix of shape"

_SHARED = {
    "rows": f"""{_X_OF_SHAPE} (n_rows, n_features)
        The rows, which are copied.""",
    "queries": f"""{_X_OF_SHAPE} (n_queries, n_features)
        The queries.""",
    "queries_or_none": f"""{_X_OF_SHAPE} (n_queries, n_features), or None
        The queries; None predicts each fitted row from the others.""",
    "n_jobs": """n_jobs : int, optional
        The number of threads; by default, every core that the process may use.""",
    "search": """algorithm : str, default="auto"
        Any algorithm that `Index` takes. Under the default `recall`, it affects speed only.
    recall : float, default=1.0
        Below 1, search approximately, finding this share of the true neighbours on average.
    memory : int or str, optional
        What the index may hold besides the rows and their targets, as in `Index`.
    algorithm_params : dict, optional
        For experts, as in `Index`.
    $n_jobs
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
    "ties": """Rows that are equally far share their weight equally, those beyond the k-th
    included, so the order of the rows never decides a prediction.""",
    "window": """window : int, optional
        Keep only this many of the newest rows.""",
    "weights": """weights : str or callable, default="uniform"
        ``"uniform"``, ``"distance"`` (1/d), ``"distance_squared"`` (1/d²), ``"triangular"``,
        ``"epanechnikov"``, ``"tricube"``, ``"gaussian"``, ``"rank"``, or a function from an array
        of sorted distances to an array of weights. If some of a query's weights are infinite, only
        those rows count. All zeros are an error, unless its neighbours are equally far.""",
    "ridge": """ridge : float, default=0.3
        The penalty on the slopes of ``aggregate="linear"``. It is multiplied by the neighbours'
        mean squared distance over their effective number, so the data's units do not matter.""",
    "task": """task : {"classification", "regression"}, optional
        By default, a `y` of words or of a few different whole numbers holds classes.""",
    "ax_and_returns": """ax : matplotlib Axes, optional
        Where to draw; by default, in a new figure.

    Returns
    -------
    Axes""",
}


def documented(**parts: str) -> Callable[[Documented], Documented]:
    """Fill the fields in the docstring of a function, or of a class and its own methods.

    A field's text is in `parts` or among the shared texts, and may have fields itself.
    """
    texts = parts | _SHARED

    def expanded(text: str) -> str:
        return _FIELD.sub(lambda field: expanded(dedent(f"    {texts[field[1]]}")), text)

    def fill(target: Documented) -> Documented:
        members: list[Any] = (
            [target, *vars(target).values()] if isinstance(target, type) else [target]
        )
        for member in members:
            if "$" in (member.__doc__ or ""):
                # From 3.13 on, Python strips a docstring's indentation, so all are stripped here.
                # A method under `available_if` takes its docstring from the function that it wraps.
                member.__doc__ = unwrap(member).__doc__ = expanded(cleandoc(member.__doc__))
        return target

    return fill
