"""Rows that the codes could not rule out, held back so that most are never measured.

The k-th smallest upper bound so far is a bound on the k-th distance. It shrinks almost as fast as
the true k-th distance would, and costs no visit to the rows themselves.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.simd.across import shift_in
from nearkin.simd.compiler import record
from nearkin.simd.cpu import FLOAT32_LANES
from nearkin.simd.lanes import filled, maximum, minimum
from nearkin.simd.loads import aligned_zeros, load, round_up, store

_DEVIATIONS = 2.5
_SPARE_RANKS = 1.0


@record
class Shortlist(NamedTuple):
    """The candidates of a block of queries; distances are in the units of the codes."""

    rows: NDArray[np.int64]
    lower_bounds: NDArray[np.float32]
    upper_bounds: NDArray[np.float32]
    counts: NDArray[np.int64]
    max_count: int  # The count at which a list is compacted.
    best_upper_bounds: NDArray[np.float32]  # Sorted.
    k: int  # 0 in a radius search, where upper bounds are of no use.
    code_bounds: NDArray[np.float32]  # A row whose lower bound is beyond this is ruled out.
    speculative_bounds: NDArray[np.float32]  # The least bound that was assumed, not proven.

    @classmethod
    def empty(cls, n_queries: int, k: int, panel_rows: int) -> "Shortlist":
        """Make lists that can take one more panel when they hold `max_count` rows."""
        max_count = 3 * k + 64
        shape = n_queries, max_count + panel_rows
        return cls(
            np.empty(shape, np.int64),
            np.empty(shape, np.float32),
            np.empty(shape, np.float32),
            np.empty(n_queries, np.int64),
            max_count,
            aligned_zeros((n_queries, round_up(k, FLOAT32_LANES)), np.float32),
            k,
            np.empty(n_queries, np.float32),
            np.empty(n_queries, np.float32),
        )

    def restart(self, query: int) -> None:
        """Empty a query's list, before a scan."""
        self.counts[query] = 0
        self.speculative_bounds[query] = np.inf
        for rank in range(self.best_upper_bounds.shape[1]):
            self.best_upper_bounds[query, rank] = np.inf

    def add_candidate(self, query: int, row: int, lower: float, upper: np.float32) -> None:
        """Add a candidate, and shrink the query's bound if the candidate's upper bound allows."""
        at = self.counts[query]
        self.rows[query, at] = row
        self.lower_bounds[query, at] = lower
        self.upper_bounds[query, at] = upper
        self.counts[query] = at + 1
        if self.k and upper < self.code_bounds[query]:
            width = self.best_upper_bounds.shape[1]
            before = filled(np.float32(-np.inf), 1, FLOAT32_LANES)
            for at in range(query * width, (query + 1) * width, FLOAT32_LANES):
                held = load(self.best_upper_bounds, at, FLOAT32_LANES)
                shifted = maximum(shift_in(before, held), minimum(held, upper))
                store(self.best_upper_bounds, at, shifted)
                before = held
            self.code_bounds[query] = minimum(
                self.code_bounds[query], self.best_upper_bounds[query, self.k - 1]
            )

    def speculate(self, query: int, share: float) -> None:
        """Shrink the bound to a likely value of the k-th distance, once `share` is scanned.

        That share of the rows holds a binomial number of the k nearest, and seldom many standard
        deviations more. The scan checks the bound at its end.
        """
        expected = self.k * share
        rank = int(expected + _DEVIATIONS * math.sqrt(expected * (1 - share)) + _SPARE_RANKS)
        if rank + 1 < self.k and self.best_upper_bounds[query, rank] < self.code_bounds[query]:
            bound = self.best_upper_bounds[query, rank]
            self.code_bounds[query] = self.speculative_bounds[query] = bound

    def compact(self, query: int) -> None:
        """Drop the candidates that the query's bound has since ruled out."""
        rows = self.rows
        lower_bounds = self.lower_bounds
        upper_bounds = self.upper_bounds
        code_bound = self.code_bounds[query]
        kept = 0
        for at in range(self.counts[query]):
            row = rows[query, at]
            lower = lower_bounds[query, at]
            upper = upper_bounds[query, at]
            rows[query, kept] = row
            lower_bounds[query, kept] = lower
            upper_bounds[query, kept] = upper
            kept += lower <= code_bound
        self.counts[query] = kept
