"""The rows that a VA-file's codes could not rule out, and the bounds that follow from them."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.metrics.base import Pairs
from nearkin.simd.across import lane, shift_in
from nearkin.simd.compiler import record
from nearkin.simd.cpu import FLOAT32_LANES
from nearkin.simd.lanes import filled, maximum, minimum
from nearkin.simd.loads import aligned_zeros, load, round_up, store

_DEVIATIONS = 2.5
_SPARE_RANKS = 1.0
# For a larger k, only the upper bounds below a guess are kept sorted. That saves time, but leaves
# fewer than k rows to measure first.
_MAX_WHOLE_LIST = 64


@record
class Shortlist(NamedTuple):
    """A list of candidates for each of some queries, which it knows by their *slots*.

    They are held back, so that most are never measured. The k-th smallest upper bound so far is a
    bound on the k-th distance. It shrinks almost as fast as the true k-th distance would, and costs
    no visit to the rows themselves. Distances here are in the units of the codes.
    """

    rows: NDArray[np.int64]
    lower_bounds: Floats32
    upper_bounds: Floats32
    counts: NDArray[np.uint32]
    max_count: int  # The count at which a list is compacted.
    best_upper_bounds: Floats32  # Sorted. Those beyond the upper limit may have gaps.
    k: int  # 0 in a radius search, where upper bounds are of no use.
    upper_limits: Floats32  # The bound on the k-th distance that the upper bounds give.
    code_bounds: Floats32  # The same, or a lower one from measured rows. It rules rows out.
    speculative_bounds: Floats32  # The least bound that was assumed, not proven.

    @classmethod
    def empty(cls, n_slots: int, k: int, max_count: int, panel_rows: int) -> "Shortlist":
        """Make lists that can take one more panel when they hold `max_count` rows."""
        shape = n_slots, max_count + panel_rows
        lower_bounds, upper_bounds = np.empty((2, *shape), np.float32)
        return cls(
            np.empty(shape, np.int64),
            lower_bounds,
            upper_bounds,
            np.empty(n_slots, np.uint32),
            max_count,
            aligned_zeros((n_slots, round_up(k, FLOAT32_LANES)), np.float32),
            k,
            *np.empty((3, n_slots), np.float32),
        )

    def restart(self, slot: int, bound: np.float32) -> None:
        """Empty a list, before a scan for the rows within a bound."""
        self.counts[slot] = 0
        self.upper_limits[slot] = self.code_bounds[slot] = bound
        self.speculative_bounds[slot] = np.inf
        width = self.best_upper_bounds.shape[1]
        for at in range(slot * width, (slot + 1) * width, FLOAT32_LANES):
            store(self.best_upper_bounds, at, filled(np.float32(np.inf), 1, FLOAT32_LANES))

    def lower_limit(self, slot: int, bound: np.float32) -> None:
        """Take it that k rows have an upper bound within `bound`."""
        self.upper_limits[slot] = minimum(self.upper_limits[slot], bound)
        self.code_bounds[slot] = minimum(self.code_bounds[slot], bound)

    def add_candidate(self, slot: int, row: int, lower: float, upper: np.float32) -> None:
        """Add a candidate, and shrink the query's bound if the candidate's upper bound allows."""
        count = self.counts[slot]
        self.rows[slot, count] = row
        self.lower_bounds[slot, count] = lower
        self.upper_bounds[slot, count] = upper
        self.counts[slot] = count + 1
        limit = self.upper_limits[slot]
        if self.k and upper < limit:
            width = self.best_upper_bounds.shape[1]
            before = filled(np.float32(-np.inf), 1, FLOAT32_LANES)
            for at in range(slot * width, (slot + 1) * width, FLOAT32_LANES):
                held = load(self.best_upper_bounds, at, FLOAT32_LANES)
                shifted = maximum(shift_in(before, held), minimum(held, upper))
                store(self.best_upper_bounds, at, shifted)
                if lane(held, FLOAT32_LANES - 1) >= limit:
                    break
                before = held
            self.lower_limit(slot, self.best_upper_bounds[slot, np.uint64(self.k - 1)])

    def speculate(self, slot: int, share: float) -> None:
        """Shrink the bound to a likely value of the k-th distance, once `share` is scanned.

        That share of the rows holds a binomial number of the k nearest, and seldom many standard
        deviations more. The scan checks the bound at its end.
        """
        expected = self.k * share
        rank = int(expected + _DEVIATIONS * math.sqrt(expected * (1 - share)) + _SPARE_RANKS)
        if rank + 1 < self.k and self.best_upper_bounds[slot, rank] < self.code_bounds[slot]:
            bound = self.best_upper_bounds[slot, rank]
            self.code_bounds[slot] = self.speculative_bounds[slot] = bound
            if self.k > _MAX_WHOLE_LIST:
                self.upper_limits[slot] = bound

    def take_pairs(self, slot: int, query: int, limit: np.float32, pairs: Pairs, count: int) -> int:
        """Append to `count` pairs the candidates whose upper bound is below or at `limit`.

        They leave the list, as do those that the bound has ruled out. Give the new count of pairs.
        """
        code_bound = self.code_bounds[slot]
        n_pairs, n_kept = np.uint64(count), np.uint64(0)
        for at in range(self.counts[slot]):
            row = self.rows[slot, at]
            lower = self.lower_bounds[slot, at]
            upper = self.upper_bounds[slot, at]
            self.rows[slot, n_kept] = pairs.rows[n_pairs] = row
            self.lower_bounds[slot, n_kept] = lower
            self.upper_bounds[slot, n_kept] = upper
            pairs.queries[n_pairs] = query
            n_pairs += np.uint64((lower <= code_bound) & (upper <= limit))
            n_kept += np.uint64((lower <= code_bound) & (upper > limit))
        self.counts[slot] = n_kept
        return int(np.int64(n_pairs))
