"""Finding the least effort at which a search reaches a recall, beyond reasonable doubt."""

import math
from collections.abc import Callable

import numpy as np

from nearkin._utils.arrays import Floats

_MAX_HELD_OUT, _HELD_OUT_SHARE = 1020, 8
_STANDARD_ERRORS = 2.5
_FINENESS = 1.06


def held_out_count(n_rows: int) -> int:
    """Give the number of rows that act as queries."""
    return min(_MAX_HELD_OUT, n_rows // _HELD_OUT_SHARE)


def calibration_query_count(k: int, n_held_out: int) -> int:
    """Give how many of them judge one k; a query's recall varies less as k grows."""
    return min(n_held_out, max(100, round(_MAX_HELD_OUT * math.sqrt(10 / k))))


def recalls(result: Floats, kth_distances: Floats) -> Floats:
    """Give each query's share of neighbours that are no further than its true k-th."""
    return np.asarray((result <= kth_distances[:, None]).mean(axis=1))


def recall_lower_bound(by_query: Floats) -> float:
    """Give a lower confidence bound. One more query counts as lost, for the rare bad one."""
    by_query = np.append(by_query, 0.0)
    return float(by_query.mean() - _STANDARD_ERRORS * by_query.std() / math.sqrt(len(by_query)))


def min_ef(
    assured_at: Callable[[int], float | None], goal: float, least: int, most: int
) -> int | None:
    """Search by secants, as misses fall like a power of the effort. None stands for too costly."""

    def shortfall(assured: float) -> float:
        return math.log((1 - assured) / (1 - goal))

    low, high, ef = None, None, least
    while True:
        assured = assured_at(ef)
        if assured is None:
            return high and high[0]
        if assured >= goal:
            high = ef, shortfall(assured)
        else:
            low = ef, shortfall(assured)
        if low is None:
            return ef
        if high is None:
            if ef >= most:
                return None
            ef = min(most, math.ceil(ef * min(max(math.exp(low[1]), 1.2), 4)))
            continue
        if high[0] <= max(low[0] * _FINENESS, low[0] + 1):
            return high[0]
        share = min(max(low[1] / (low[1] - high[1]), 0.15), 0.85)
        ef = min(max(round(low[0] * (high[0] / low[0]) ** share), low[0] + 1), high[0] - 1)
