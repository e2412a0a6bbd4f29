"""Checking the `recall` and the `algorithm_params` that the user asks for."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from nearkin.algorithms import registry


class RecallTarget(NamedTuple):
    """A checked recall, and checked `algorithm_params`."""

    recall: float = 1.0
    parameters: Mapping[str, int] = {}


def checked_recall_target(algorithm: Any, recall: Any, parameters: Any) -> RecallTarget:
    """Refuse a recall or parameters that do not go with the algorithm."""
    if not isinstance(recall, Real) or isinstance(recall, bool) or not 0 < float(recall) <= 1:
        raise ValueError(f"recall must be above 0 and at most 1, such as 0.95; got {recall!r}.")
    spec = registry.lookup(algorithm)
    if not spec.is_exact and float(recall) == 1:
        raise ValueError(
            f"algorithm={algorithm!r} is approximate; pass the recall that you need, such as "
            "recall=0.95, or algorithm='auto' for an exact search."
        )
    if not isinstance(parameters, Mapping | None):
        raise ValueError(f"algorithm_params must be a dict or None; got {parameters!r}.")
    limits = spec.parameter_limits
    for name, value in (parameters or {}).items():
        if name not in limits:
            tunable = [repr(other.name) for other in registry.ALGORITHMS if other.parameter_limits]
            takes = ", ".join(limits) or f"none; name {' or '.join(tunable)}"
            raise ValueError(
                f"algorithm_params has {name!r}, but algorithm={algorithm!r} takes {takes}."
            )
        low, high = limits[name]
        if not (isinstance(value, Integral) and low <= int(value) <= high):
            raise ValueError(
                f"algorithm_params[{name!r}] must be an integer from {low} to {high}; got "
                f"{value!r}."
            )
    return RecallTarget(
        float(recall), {name: int(value) for name, value in (parameters or {}).items()}
    )
