"""Finding the least `ef` at which a search reaches a recall, with statistical confidence."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats

# Part of the model file format. An effort factor scales the calibrated ef, in sixteenths: the first
# of these leaves it alone, and the second stands for exact search.
BASE_EFFORT_FACTOR = 16
EXACT_EFFORT_FACTOR = 1 << 20

_MAX_HELD_OUT = 1020
_HELD_OUT_SHARE = 8  # At most one row in this many is held out.
_STANDARD_ERRORS = 2.5
_EF_TOLERANCE = 1.06  # The search stops when the ef that is enough is within this factor.


def held_out_count(n_rows: int) -> int:
    """Give the number of rows that are held out, to act as queries in a calibration."""
    return min(_MAX_HELD_OUT, n_rows // _HELD_OUT_SHARE)


def calibration_query_count(k: int, n_held_out: int) -> int:
    """Give how many held-out rows calibrate one k; a query's recall varies less as k grows."""
    return min(n_held_out, max(100, round(_MAX_HELD_OUT * math.sqrt(10 / k))))


def recall_by_query(distances: Floats, kth_distances: Floats) -> Floats:
    """Give each query's share of neighbours that are no further than its true k-th."""
    return np.asarray((distances <= kth_distances[:, None]).mean(axis=1))


def standard_error(by_query: Floats) -> float:
    """Give the standard error of the mean of some queries' recalls."""
    return float(by_query.std()) / math.sqrt(len(by_query))


def recall_lower_bound(by_query: Floats) -> float:
    """Give a lower confidence bound on the mean, counting one more query that finds nothing."""
    by_query = np.append(by_query, 0.0)
    return float(by_query.mean()) - _STANDARD_ERRORS * standard_error(by_query)


def can_confirm_recall(n_queries: int, recall: float) -> bool:
    """Tell whether a sample is large enough to confirm a recall, if nothing in it is missed."""
    return recall_lower_bound(np.ones(n_queries)) >= recall


class _Trial(NamedTuple):
    ef: int
    log_miss_ratio: float  # Of the misses at this ef to those allowed.


def _interpolate(low: _Trial, high: _Trial) -> int:
    """Give the ef strictly between two trials at which the secant meets the target."""
    share = low.log_miss_ratio / (low.log_miss_ratio - high.log_miss_ratio)
    share = min(max(share, 0.15), 0.85)
    ef = round(low.ef * (high.ef / low.ef) ** share)
    return min(max(ef, low.ef + 1), high.ef - 1)


def find_ef(
    recall_at: Callable[[int], float | None], target: float, min_ef: int, max_ef: int
) -> int | None:
    """Give about the least ef whose recall reaches the target, or None if there is none.

    Misses fall like a power of ef, so this is the secant method on their logarithms. `recall_at`
    gives None for an ef that is too costly, which ends the search.
    """
    low: _Trial | None = None
    high: _Trial | None = None
    ef = min_ef
    while True:
        recall = recall_at(ef)
        if recall is None:
            return None if high is None else high.ef
        trial = _Trial(ef, math.log((1 - recall) / (1 - target)))
        if recall >= target:
            high = trial
        else:
            low = trial

        if low is None:
            return ef
        if high is None:
            if ef >= max_ef:
                return None
            growth = min(max(math.exp(low.log_miss_ratio), 1.2), 4)
            ef = min(max_ef, math.ceil(ef * growth))
        elif high.ef <= max(low.ef * _EF_TOLERANCE, low.ef + 1):
            return high.ef
        else:
            ef = _interpolate(low, high)
