"""The rows that a scan looks at first, its *seeds*: about k with the lowest totals.

A scan with no worst distance yet would measure every row of its first panel, and then each that is
among the nearest so far. So the totals of the first panels are kept, and the seeds among them give
a tight worst distance at once. Which rows are seeds affects the time only.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.brute.tiles import PANEL_ROWS
from nearkin.simd.across import lane_max, lane_min, lane_sum, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.lanes import (
    Lanes,
    convert,
    count_bits,
    filled,
    lane_numbers,
    maximum,
    minimum,
    where,
)
from nearkin.simd.loads import load, store

# The rows whose totals are kept: `_ROWS_PER_SEED` times k, within these limits. More give better
# seeds, but take more cache.
_MIN_ROWS, _MAX_ROWS = 256, 2048
_ROWS_PER_SEED = 64
_MAX_TRIES = 16  # Of the bisection, which ties can keep from ever finding a count near k.


def kept_panels(n_rows: int, k: int, panel_rows: int) -> int:
    """Give how many panels' totals to keep: none in a search by radius, or if k is large."""
    n_kept = min(n_rows, _MAX_ROWS, max(_MIN_ROWS, _ROWS_PER_SEED * k))
    return -(-n_kept // panel_rows) if 0 < 2 * k <= n_kept else 0


class KeptTotals(NamedTuple):
    """The totals of the first panels that a scan visits."""

    values: Floats32  # (query, row); NaN for a row that is left out, or has been measured.
    allowed: NDArray[np.int64]  # For each panel, a bit for each row that is not left out.
    cutoffs: Floats32  # For each query, the highest total of a seed.
    passed: NDArray[np.int64]  # For each query, what `take_passing` found.

    @classmethod
    def empty(cls, n_queries: int, n_rows: int, k: int) -> "KeptTotals":
        """Allocate the buffers."""
        n_panels = kept_panels(n_rows, k, PANEL_ROWS)
        width = n_panels * PANEL_ROWS + CACHE_LINE // 4  # Not a power of two, for the cache.
        return cls(
            np.empty((n_queries, width), np.float32),
            np.empty(n_panels, np.int64),
            np.empty(n_queries, np.float32),
            np.empty(n_queries, np.int64),
        )


@inlined
def most_seeds(k: int) -> int:
    """Give the largest number of seeds that counts as about k."""
    return k + k // 4 + 2


@inlined
def seed_cutoff(values: Floats32, start: int, stop: int, k: int) -> np.float32:
    """Find by bisection a cutoff that about k of the totals between two flat offsets are within."""
    infinity = np.float32(np.inf)
    lows, highs = filled(infinity, 1, PANEL_ROWS), filled(-infinity, 1, PANEL_ROWS)
    for at in range(start, stop, PANEL_ROWS):
        totals = load(values, at, PANEL_ROWS)
        lows = minimum(where(totals > -infinity, totals, infinity), lows)
    low = high = lane_min(lows)
    if k > 1:
        for at in range(start, stop, PANEL_ROWS):
            totals = load(values, at, PANEL_ROWS)
            highs = maximum(where(totals < infinity, totals, -infinity), highs)
        high = lane_max(highs)
    for _ in range(_MAX_TRIES if low < high else 0):
        middle = np.float32(0.7 * low + 0.3 * high)  # The seeds are the few lowest.
        counts = filled(np.int32(0), 1, PANEL_ROWS)
        for at in range(start, stop, PANEL_ROWS):
            counts = where(load(values, at, PANEL_ROWS) <= middle, counts + 1, counts)
        count = lane_sum(counts)
        low, high = (middle, high) if count < k else (low, middle)
        if k <= count <= most_seeds(k):
            break
    return np.float32(high)


@inlined
def _blank_out(values: Floats32, at: int, mask: Lanes) -> None:
    """Turn some totals into NaN. A select would become a masked store, slow on AMD's AVX2."""
    marks = where(mask, filled(np.float32(np.nan), 1, PANEL_ROWS), np.float32(0))
    store(values, at, load(values, at, PANEL_ROWS) + marks)


@kernel
def choose_seeds(kept: KeptTotals, k: int, thresholds: Floats32, n_queries: int) -> None:
    """Find for each query a cutoff that about k of its kept totals are within."""
    values = kept.values
    for slot in range(kept.allowed.shape[0]):
        if count_bits(kept.allowed[slot]) < PANEL_ROWS:
            bits = filled(kept.allowed[slot], 1, PANEL_ROWS)
            is_left_out = (bits >> convert(lane_numbers(PANEL_ROWS), np.int64) & 1) == 0
            for query in range(n_queries):
                _blank_out(values, query * values.shape[1] + slot * PANEL_ROWS, is_left_out)
    for query in range(n_queries):
        start = query * values.shape[1]
        stop = start + kept.allowed.shape[0] * PANEL_ROWS
        kept.cutoffs[query] = minimum(seed_cutoff(values, start, stop, k), thresholds[query])


@kernel
def take_passing(kept: KeptTotals, slot: int, limits: Floats32, n_queries: int) -> int:
    """Find the rows of a panel within each query's limit, mark them as measured, and count them."""
    count = 0
    for query in range(n_queries):
        at = query * kept.values.shape[1] + slot * PANEL_ROWS
        passes = load(kept.values, at, PANEL_ROWS) <= limits[query]
        _blank_out(kept.values, at, passes)
        kept.passed[query] = row_bits(passes)[0]
        count += count_bits(kept.passed[query])
    return count
