"""What the user asks of a search: a recall, and any expert's parameters."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

# Each parameter's least and largest value.
_LIMITS = {
    "graph": {"M": (8, 256), "ef": (1, 1 << 16)},
    "lsh": {"tables": (1, 112), "hashes": (1, 32), "nprobe": (1, 16), "ef": (1, 1 << 24)},
}
APPROXIMATE_NAMES = tuple(_LIMITS)


class RecallTarget(NamedTuple):
    """With an ``ef`` among the parameters, that settles the effort, and nothing is calibrated."""

    recall: float = 1.0
    parameters: Mapping[str, int] = {}


def checked_recall_target(algorithm: Any, recall: Any, parameters: Any) -> RecallTarget:
    """Refuse a recall or parameters that do not go with the algorithm."""
    if not isinstance(recall, Real) or isinstance(recall, bool) or not 0 < float(recall) <= 1:
        raise ValueError(f"recall must be above 0 and at most 1, such as 0.95; got {recall!r}.")
    if algorithm in _LIMITS and float(recall) == 1:
        raise ValueError(
            f"algorithm={algorithm!r} is approximate; pass the recall that you need, such as "
            "recall=0.95, or algorithm='auto' for an exact search."
        )
    if not isinstance(parameters, Mapping | None):
        raise ValueError(f"algorithm_params must be a dict or None; got {parameters!r}.")
    limits = _LIMITS.get(algorithm, {})
    for name, value in (parameters or {}).items():
        if name not in limits:
            takes = ", ".join(limits) or "none; name 'graph' or 'lsh'"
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
