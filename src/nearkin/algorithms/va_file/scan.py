"""The scan of a VA-file: filter panels, bound the pairs that pass, and measure a shortlist.

Each stage is a short loop of its own with no branch on the data, so that the CPU overlaps the
memory latency of many pairs.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.collector import Collector
from nearkin.algorithms.quantization.codes import (
    GROW,
    TILE_QUERIES,
    QuantizedQueries,
    QuantizedRows,
)
from nearkin.metrics.base import Metric, Pairs, Queries, Rows
from nearkin.simd.across import lowest_bit, shift_in
from nearkin.simd.compiler import inlined, kernel, record
from nearkin.simd.cpu import CACHE_LINE, FLOAT32_LANES
from nearkin.simd.lanes import Lanes, filled, maximum, minimum
from nearkin.simd.loads import aligned_zeros, load, prefetch, round_up, store

_DEVIATIONS = 2.5
_SPARE_RANKS = 1.0

_MAX_LINES_PER_TILE = 24
_MAX_SINGLE_QUERIES = 2  # So few are quicker in tiles of their own.
_PANELS_PER_CHECK = 16


@record
class Shortlist(NamedTuple):
    """The rows that the codes could not rule out, for each query of a block.

    They are held back, so that most are never measured. The k-th smallest upper bound so far is a
    bound on the k-th distance. It shrinks almost as fast as the true k-th distance would, and costs
    no visit to the rows themselves. Distances here are in the units of the codes.
    """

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


class Hits(NamedTuple):
    """The pairs of one panel and a block of queries that passed the tile filter."""

    tile_scores: NDArray[np.int32]  # (query, row of the panel)
    queries: NDArray[np.int64]
    bits: NDArray[np.int64]  # The rows of the panel that passed.
    rows: NDArray[np.int64]
    scores: NDArray[np.int32]

    @classmethod
    def empty(cls, n_queries: int, panel_rows: int) -> "Hits":
        """Allocate for every pair, and one more for a branchless loop to write ahead."""
        size = n_queries * panel_rows + 1
        queries, bits, rows = np.empty((3, size), np.int64)
        tile_scores = aligned_zeros((n_queries, panel_rows), np.int32)
        return cls(tile_scores, queries, bits, rows, np.empty(size, np.int32))


@inlined
def _filter_tile(
    row_codes: QuantizedRows,
    query_codes: QuantizedQueries,
    hits: Hits,
    panel: int,
    query: int,
    height: Lanes,
    allowed: int,
    count: int,
) -> int:
    """Add to the `count` listed queries those of a tile for which some row passes."""
    for passed in row_codes.filter_tile(query_codes, panel, query, height, hits.tile_scores):
        hits.queries[count], hits.bits[count] = query, passed & allowed
        count += passed & allowed != 0
        query += 1
    return count


@inlined
def _filter_panel(
    row_codes: QuantizedRows,
    query_codes: QuantizedQueries,
    n_queries: int,
    hits: Hits,
    panel: int,
    next_panel: int,
    allowed: int,
) -> int:
    """List the queries for which some row of a panel passes, and give their number."""
    _, depth, panel_rows = row_codes.panels.shape
    n_tiles = (n_queries + TILE_QUERIES - 1 - _MAX_SINGLE_QUERIES) // TILE_QUERIES
    count = 0
    if n_tiles:
        # Each tile prefetches its share of the next panel, and of this one's full-width codes.
        panel_bytes = depth * row_codes.panels.strides[1]
        codes_bytes = panel_rows * row_codes.packed_codes.strides[0]
        panel_lines = minimum(panel_bytes // (n_tiles * CACHE_LINE) + 1, _MAX_LINES_PER_TILE)
        codes_lines = minimum(codes_bytes // (n_tiles * CACHE_LINE) + 1, _MAX_LINES_PER_TILE)
        stats_bytes = panel_rows * row_codes.row_stats.strides[0]
        for byte in range(0, stats_bytes, CACHE_LINE):
            prefetch(row_codes.row_stats, next_panel * stats_bytes + byte)
        for tile in range(n_tiles):
            for line in range(tile * panel_lines, (tile + 1) * panel_lines):
                prefetch(row_codes.panels, next_panel * panel_bytes + line * CACHE_LINE)
            for line in range(tile * codes_lines, (tile + 1) * codes_lines):
                prefetch(row_codes.packed_codes, panel * codes_bytes + line * CACHE_LINE)
            whole = filled(0, TILE_QUERIES, 1)
            first = tile * TILE_QUERIES
            count = _filter_tile(row_codes, query_codes, hits, panel, first, whole, allowed, count)
    for query in range(n_tiles * TILE_QUERIES, n_queries):
        single = filled(0, 1, 1)
        count = _filter_tile(row_codes, query_codes, hits, panel, query, single, allowed, count)
    return count


@inlined
def _score_pairs(
    row_codes: QuantizedRows, query_codes: QuantizedQueries, hits: Hits, panel: int, count: int
) -> int:
    """Turn the listed queries into pairs with full-width scores, and give their number."""
    first = panel * row_codes.panels.shape[2]
    hit = 0
    while hit < count:
        query, bits = hits.queries[hit], hits.bits[hit]
        # A query's other rows go to the back of the list, which avoids a branch on their number.
        hits.queries[count], hits.bits[count] = query, bits & (bits - 1)
        count += bits & (bits - 1) != 0
        slot = lowest_bit(bits)
        hits.rows[hit] = first + slot
        hits.scores[hit] = row_codes.full_score(query_codes, query, first + slot, hits.tile_scores)
        hit += 1
    return count


@inlined
def _keep_within_bound(
    row_codes: QuantizedRows,
    query_codes: QuantizedQueries,
    hits: Hits,
    code_bounds: NDArray[np.float32],
    count: int,
) -> int:
    """Move the pairs whose lower bound is within `code_bounds` to the front, and count them."""
    kept = 0
    for hit in range(count):
        query = hits.queries[hit]
        row = hits.rows[hit]
        score = hits.scores[hit]
        hits.queries[kept] = query
        hits.rows[kept] = row
        hits.scores[kept] = score
        kept += row_codes.bounds(query_codes, query, row, score)[0] <= code_bounds[query]
    return kept


class ScanParams(NamedTuple):
    """How a scan relates codes to distances, and the budget after which it abandons a query."""

    panel_step: int  # Between the panels visited.
    code_scale: float  # From a bound on the metric's norm to one on the distance of codes.
    norm_ratio: float  # By how much the two norms can differ; about 1 if they are the same.
    bound_cycles: float  # The cost of bounding one pair,
    measure_cycles: float  # and of measuring it.
    initial_budget: float  # Cycles that a query may spend on bounds and measurements,
    budget_per_row: float  # and how many more for each row scanned.
    may_speculate: bool  # See `Shortlist.speculate`.


class Workspace(NamedTuple):
    """Scratch space, and each query's work so far and outcome."""

    hits: Hits
    pairs: Pairs
    cycles_spent: NDArray[np.float64]
    abandoned: NDArray[np.bool_]  # Over budget, so brute force is cheaper.
    mispredicted: NDArray[np.bool_]  # A speculative bound was too small.


@inlined
def _shortlist_hits(
    row_codes: QuantizedRows,
    query_codes: QuantizedQueries,
    shortlist: Shortlist,
    scan_params: ScanParams,
    workspace: Workspace,
    count: int,
) -> bool:
    """Shortlist the pairs that pass the full-width bound too; say whether any list is full."""
    hits = workspace.hits
    is_full = False
    for hit in range(count):
        workspace.cycles_spent[hits.queries[hit]] += scan_params.bound_cycles
    n_kept = _keep_within_bound(row_codes, query_codes, hits, shortlist.code_bounds, count)
    for hit in range(n_kept):
        query, row = hits.queries[hit], hits.rows[hit]
        lower, upper = row_codes.bounds(query_codes, query, row, hits.scores[hit])
        if lower <= shortlist.code_bounds[query]:  # An earlier pair may have shrunk the bound.
            shortlist.add_candidate(query, row, lower, np.float32(upper * scan_params.norm_ratio))
            row_codes.set_threshold(query_codes, query, shortlist.code_bounds[query])
            is_full |= shortlist.counts[query] >= shortlist.max_count
    return is_full


@inlined
def _code_bound(
    metric: Metric, scan_params: ScanParams, distance: float, n_columns: int
) -> np.float32:
    """Convert a distance under the metric to a bound on the distance of codes."""
    return np.float32(metric.norm_bound(distance, n_columns) * scan_params.code_scale * GROW)


@kernel
def scan(
    metric: Metric,
    row_codes: QuantizedRows,
    rows: Rows,
    scan_params: ScanParams,
    query_codes: QuantizedQueries,
    queries: Queries,
    collector: Collector,
    shortlist: Shortlist,
    workspace: Workspace,
    n_queries: int,
) -> bool:
    """Fill the collector, except for the queries that it marks as abandoned or mispredicted.

    Tell whether any was abandoned.
    """
    n_panels, _, panel_rows = row_codes.panels.shape
    n_columns = queries.shape[1]
    code_bounds = shortlist.code_bounds
    hits = workspace.hits
    pairs = workspace.pairs
    for spare in range(n_queries, query_codes.thresholds.shape[0]):
        query_codes.thresholds[spare, 0], query_codes.thresholds[spare, 1] = -np.inf, 0.0
    for query in range(n_queries):
        shortlist.restart(query)
        workspace.cycles_spent[query] = 0.0
        workspace.abandoned[query] = workspace.mispredicted[query] = False
        code_bounds[query] = _code_bound(
            metric, scan_params, collector.worst_distances[query], n_columns
        )
        row_codes.set_threshold(query_codes, query, code_bounds[query])

    n_active = n_queries
    for visit in range(1, n_panels + 1):
        panel = visit * scan_params.panel_step % n_panels
        first = panel * panel_rows
        allowed = collector.allowed_mask(first, minimum(panel_rows, rows.shape[0] - first))
        next_panel = (panel + scan_params.panel_step) % n_panels
        count = _filter_panel(row_codes, query_codes, n_queries, hits, panel, next_panel, allowed)
        count = _score_pairs(row_codes, query_codes, hits, panel, count)
        is_full = _shortlist_hits(row_codes, query_codes, shortlist, scan_params, workspace, count)
        is_last = visit == n_panels
        is_checkpoint = visit % _PANELS_PER_CHECK == 0 or visit & (visit - 1) == 0
        if not (is_full or is_last or is_checkpoint):
            continue

        budget = scan_params.initial_budget + scan_params.budget_per_row * visit * panel_rows
        for query in range(n_queries):
            if workspace.abandoned[query]:
                continue
            if scan_params.may_speculate and is_checkpoint:
                shortlist.speculate(query, visit / n_panels)
                row_codes.set_threshold(query_codes, query, code_bounds[query])
            flush = is_last
            if shortlist.counts[query] >= shortlist.max_count:
                shortlist.compact(query)
                if 3 * shortlist.counts[query] > 2 * shortlist.max_count:
                    flush = True
                    workspace.cycles_spent[query] += (
                        shortlist.counts[query] * scan_params.measure_cycles
                    )
            if workspace.cycles_spent[query] > budget and not is_last:
                workspace.abandoned[query] = True
                query_codes.thresholds[query, 0], query_codes.thresholds[query, 1] = -np.inf, 0.0
                n_active -= 1
            elif flush:
                # First the rows known to be within the bound: their distances rule out most others.
                known_bound = code_bound = code_bounds[query]
                for is_known in range(1, -1, -1):
                    count = 0
                    for at in range(shortlist.counts[query]):
                        pairs.queries[count], pairs.rows[count] = query, shortlist.rows[query, at]
                        is_in_pass = (shortlist.upper_bounds[query, at] <= known_bound) == is_known
                        count += is_in_pass & (
                            shortlist.lower_bounds[query, at] <= code_bounds[query]
                        )
                    metric.measure(rows, queries, pairs, count)
                    for pair in range(count):
                        collector.add(query, pairs.distances[pair], pairs.rows[pair])
                    code_bound = _code_bound(
                        metric, scan_params, collector.worst_distances[query], n_columns
                    )
                    code_bounds[query] = minimum(code_bounds[query], code_bound)
                shortlist.counts[query] = 0
                workspace.mispredicted[query] = code_bound > shortlist.speculative_bounds[query]
                row_codes.set_threshold(query_codes, query, code_bounds[query])

        if 4 * n_active < n_queries:  # Whole tiles would be computed for these few queries.
            for query in range(n_queries):
                workspace.abandoned[query] = True
            return True
    return n_active < n_queries
