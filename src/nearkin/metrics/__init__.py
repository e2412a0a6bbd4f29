"""The metrics, by the names that scikit-learn and SciPy give them."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from nearkin._utils.messages import for_caller, option
from nearkin.metrics import binary, embedded, ratios
from nearkin.metrics.base import Metric
from nearkin.metrics.binary import PackedSpace
from nearkin.metrics.cosine import Cosine
from nearkin.metrics.custom import FunctionSpace, PrecomputedSpace
from nearkin.metrics.dtw import DTWSpace
from nearkin.metrics.gower import GowerSpace
from nearkin.metrics.inner_product import InnerProduct, InnerProductSpace
from nearkin.metrics.norms import SquaredEuclidean, p_norm
from nearkin.metrics.space import (
    CorrelationSpace,
    MinkowskiSpace,
    NormSpace,
    Space,
    SquaredSpace,
)

# A space with parameters builds its `Metric` in `fit`. The one listed here only gives it `p`.
_SPACES: dict[str, tuple[type[Space], Metric]] = {
    **dict.fromkeys(["euclidean", "l2"], (NormSpace, p_norm(2))),
    **dict.fromkeys(["manhattan", "cityblock", "l1"], (NormSpace, p_norm(1))),
    **dict.fromkeys(["chebyshev", "infinity"], (NormSpace, p_norm(math.inf))),
    "cosine": (NormSpace, Cosine()),
    "inner_product": (InnerProductSpace, InnerProduct()),
    "correlation": (CorrelationSpace, Cosine()),
    "sqeuclidean": (SquaredSpace, SquaredEuclidean()),
    "seuclidean": (embedded.StandardizedSpace, Metric()),
    "mahalanobis": (embedded.MahalanobisSpace, Metric()),
    "haversine": (embedded.HaversineSpace, embedded.Haversine()),
    "canberra": (ratios.CanberraSpace, ratios.Canberra()),
    "braycurtis": (ratios.BrayCurtisSpace, ratios.BrayCurtis()),
    "nan_euclidean": (ratios.NanEuclideanSpace, Metric()),
    "gower": (GowerSpace, Metric()),
    "dtw": (DTWSpace, Metric()),
    "hamming": (binary.SetSpace, binary.Hamming()),
    "jaccard": (binary.SetSpace, binary.Jaccard()),
    "dice": (binary.SetSpace, binary.Dice()),
    **dict.fromkeys(
        ["rogerstanimoto", "sokalmichener"], (binary.SetSpace, binary.RogersTanimoto())
    ),
    "russellrao": (binary.SetSpace, binary.RussellRao()),
    "sokalsneath": (binary.SetSpace, binary.SokalSneath()),
    "yule": (binary.SetSpace, binary.Yule()),
    "precomputed": (PrecomputedSpace, Metric()),
}
METRIC_NAMES = sorted([*_SPACES, "minkowski", "p", "pyfunc"])


def allows_nan(metric: object) -> bool:
    """Tell whether a metric accepts NaN as a missing value."""
    return isinstance(metric, str) and metric in _SPACES and _SPACES[metric][0].allows_nan


def is_distance(metric: object) -> bool:
    """Tell whether a metric's values are 0 or more, as far as its name shows."""
    return not (isinstance(metric, str) and metric in _SPACES) or _SPACES[metric][0].is_distance


def require_distance(metric: object, purpose: str) -> None:
    """Refuse a metric that is no distance."""
    if not is_distance(metric):
        raise ValueError(f"{purpose} needs a true distance, and {metric!r} is none.")


def _minkowski(parameters: Mapping[str, Any]) -> Space:
    p = parameters.get("p", 2)
    if not isinstance(p, Real) or not float(p) > 0:
        raise ValueError(f"The Minkowski exponent p must be a number above 0; got {p!r}.")
    space = MinkowskiSpace if parameters.get("w") is None else embedded.WeightedSpace
    return space("minkowski", parameters, p_norm(float(p)))


def _name_of_distance_metric(metric: object) -> str | None:
    """Return the name of a scikit-learn ``DistanceMetric`` object, if it has no parameters."""
    if not type(metric).__module__.startswith("sklearn."):
        return None
    name = type(metric).__name__.lower().partition("distance")[0]  # As in EuclideanDistance64.
    if name == "haversine":  # Its parameters are ours alone.
        return name
    return name if name in _SPACES and not _SPACES[name][0].parameter_names else None


def make_space(metric: Any, parameters: Mapping[str, Any] | None) -> Space:
    """Make the `Space` of a metric, raising for an unknown name or parameter."""
    if not isinstance(parameters, Mapping | None):
        raise ValueError(f"metric_params must be a dict or None; got {parameters!r}.")
    parameters = dict(parameters or {})
    metric = _name_of_distance_metric(metric) or metric
    if callable(metric) or hasattr(metric, "pairwise"):
        return FunctionSpace(metric, parameters, Metric())
    if not isinstance(metric, str) or metric not in METRIC_NAMES:
        for_files = [name for name in METRIC_NAMES if name not in ("precomputed", "pyfunc")]
        choices = for_caller(
            python=f"a callable or one of {', '.join(METRIC_NAMES)}",
            command_line=f"one of {', '.join(for_files)}",
        )
        raise ValueError(f"{option('metric')} must be {choices}; got {metric!r}.")
    if metric == "pyfunc":
        if not callable(parameters.get("func")):
            raise ValueError("The pyfunc metric takes its function as metric_params['func'].")
        return FunctionSpace(parameters.pop("func"), parameters, Metric())
    if metric in ("minkowski", "p"):
        return _minkowski(parameters)
    space, kernel_metric = _SPACES[metric]
    if space is binary.SetSpace and parameters.pop("packed", False):
        return PackedSpace(metric, {"packed": True, **parameters}, kernel_metric)
    return space(metric, parameters, kernel_metric)
