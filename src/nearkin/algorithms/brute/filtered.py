"""Brute force: filter every pair in float32 tiles, and measure the few that pass."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import DenseRows
from nearkin._utils.threads import ProcessLock, cached_property
from nearkin.algorithms import costs
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    Step,
    as_float64,
    empty_pairs,
    run_query_blocks,
)
from nearkin.algorithms.brute.exact_tiles import ExactTiles
from nearkin.algorithms.brute.first_use import has_earned_kernels
from nearkin.algorithms.brute.row_dots import find_by_row_dots
from nearkin.algorithms.brute.seeds import KeptTotals, choose_seeds, take_passing
from nearkin.algorithms.brute.tiles import (
    DIFFERENCE_QUERIES,
    PANEL_ROWS,
    TILE_QUERIES,
    TRANSPOSE_SIZE,
    Panels,
    ScaledQueries,
    filter_tile,
    make_panel,
    row_size,
    set_threshold,
)
from nearkin.algorithms.brute.unfiltered import UnfilteredScan
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.quantization.scaler import (
    COLUMN_MULTIPLE,
    QUICK_SAMPLE_ROWS,
    Float32Scaler,
    fit_scaler,
    squared_length,
)
from nearkin.algorithms.query_runs import find_in_runs, suits_runs
from nearkin.algorithms.rows import coprime_step
from nearkin.metrics.base import FLOAT32, PAIRS_AT_ONCE, Metric, Pairs, Queries, Rows
from nearkin.simd.across import lowest_bit
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import filled, minimum
from nearkin.simd.loads import aligned_zeros, kernel_rows, round_up

_MAX_SINGLE_QUERIES = 2  # So few are quicker in tiles of their own.
_KEEP, _SEEDS, _REST = range(3)  # The passes of `_scan`.
_MANY_PASSING = 8  # A kept panel is filtered again if over one in this many of its pairs pass.
# Up to these sizes, making panels costs more than filtering saves; see the `exact_calls` benchmark.
_MAX_UNFILTERED_QUERIES = 2
_MIN_FILTERED_ROWS, _MAX_UNFILTERED_ROWS = 64, 192
_MAX_UNFILTERED_WORK = 1 << 19  # A larger batch on so few rows is worth compiling the filter.
_MIN_TILE_QUERIES, _MIN_TILE_WORK = 12, 1 << 12  # Less does not repay the set-up of exact tiles.
_MAX_KEPT_VALUES = 1 << 21  # Steps keep their panels from one call to the next, up to this size.
_MAX_PREPARED_VALUES = 1 << 24  # Beyond, `find` is quicker, as its threads can share the rows.

_MAX_BLOCK = 512  # The most queries in a block. The `dense` benchmark bears on these three.
_BLOCK_BYTES = 1 << 24
_MIN_BLOCK_WORK = 1 << 22  # In pairs times columns; less is not worth a thread.


class _ScannedRows(NamedTuple):
    """The rows, and how a scan reads them."""

    rows: Rows
    scaler: Float32Scaler
    panel_step: int  # Between the panels visited.


class _Workspace(NamedTuple):
    """The buffers of one scan."""

    scaled: ScaledQueries
    panels: Panels
    kept: KeptTotals
    passed: NDArray[np.int64]  # For each query, a bit for each row of the panel at hand.
    pairs: Pairs


@inlined
def _scale_queries(
    metric: Metric,
    scaler: Float32Scaler,
    queries: Queries,
    collector: Collector,
    scaled: ScaledQueries,
    n_queries: int,
) -> None:
    """Write the queries in float32, and set their first thresholds."""
    for query in range(n_queries):
        largest = scaler.transform_row(queries, query, scaled.values, query)
        # A row's coordinate is at most the query's plus their difference, so rounding both to
        # float32 costs twice the query's rounding, plus a relative error that the threshold covers.
        scaled.slacks[query] = 2.01 * (FLOAT32.unit * largest + scaler.noise)
        scaled.sizes[query] = row_size(metric, squared_length(scaled.values, query))
        distance = collector.worst_distances[query]
        set_threshold(metric, scaler.scale, scaled, query, distance, queries.shape[1])
    for spare in range(n_queries, scaled.thresholds.shape[0]):
        scaled.thresholds[spare] = np.inf


@inlined
def _append_pairs(
    passed: NDArray[np.int64], first: int, allowed: int, pairs: Pairs, count: int, n_queries: int
) -> int:
    """Append the allowed pairs that passed to the first `count` pairs, and give the new count."""
    for query in range(n_queries):
        bits = passed[query] & allowed
        while bits:
            pairs.queries[count], pairs.rows[count] = query, first + lowest_bit(bits)
            count += 1
            bits &= bits - 1
    return count


@inlined
def _measure_pairs(
    metric: Metric,
    scanned: _ScannedRows,
    queries: Queries,
    collector: Collector,
    workspace: _Workspace,
    count: int,
) -> None:
    """Measure and collect the first `count` pairs, and lower their queries' thresholds."""
    pairs, scale = workspace.pairs, scanned.scaler.scale
    metric.measure(scanned.rows, queries, pairs, count)
    for pair in range(count):
        query = pairs.queries[pair]
        if pairs.distances[pair] <= collector.worst_distances[query]:
            collector.add(query, pairs.distances[pair], pairs.rows[pair])
            distance = collector.worst_distances[query]
            set_threshold(metric, scale, workspace.scaled, query, distance, queries.shape[1])


@kernel
def _scan(
    metric: Metric,
    scanned: _ScannedRows,
    queries: Queries,
    collector: Collector,
    workspace: _Workspace,
    n_queries: int,
) -> None:
    """Collect each query's rows, in three passes over the panels.

    1. `_KEEP` filters the first panels, and keeps their totals.
    2. `_SEEDS` measures the rows with the lowest of those totals, which tightens the thresholds.
    3. `_REST` visits all the panels, and measures every other row that passes.

    The passes share one loop. With a loop for each, the helpers would be inlined twice, and the
    first search would take half as long again to compile.
    """
    scaled, panels, kept, passed, pairs = workspace
    n_rows, n_columns = scanned.rows.shape
    n_panels, n_kept = -(-n_rows // PANEL_ROWS), kept.allowed.shape[0]
    _scale_queries(metric, scanned.scaler, queries, collector, scaled, n_queries)
    count = 0
    for stage in range(_KEEP if n_kept else _REST, _REST + 1):
        if stage == _SEEDS:
            choose_seeds(kept, collector.k, scaled.thresholds, n_queries)
        for visit in range(n_panels if stage == _REST else n_kept):
            panel = visit * scanned.panel_step % n_panels
            first = panel * PANEL_ROWS
            allowed = collector.allowed_mask(first, minimum(PANEL_ROWS, n_rows - first))
            has_totals = stage != _KEEP and visit < n_kept
            needs_filter = not has_totals
            if has_totals:
                limits = kept.cutoffs if stage == _SEEDS else scaled.thresholds
                n_passing = take_passing(kept, visit, limits, n_queries)
                # Kept products may be too coarse, where differences would rule most rows out.
                needs_filter = stage == _REST and _MANY_PASSING * n_passing > n_queries * PANEL_ROWS

            if needs_filter:  # This fills `passed`, by tiles of several queries and then of one.
                origin = make_panel(metric, scanned.scaler, scanned.rows, panel, panels)
                output = passed, kept.values, visit * PANEL_ROWS if stage == _KEEP else -1
                tile = 0
                while n_queries - tile > _MAX_SINGLE_QUERIES:
                    zeros = filled(np.float32(0), TILE_QUERIES, PANEL_ROWS)
                    sums = filled(np.float32(0), DIFFERENCE_QUERIES, PANEL_ROWS)
                    tile = filter_tile(
                        metric, panels, origin, n_columns, scaled, tile, zeros, sums, output
                    )
                while tile < n_queries:
                    zero = filled(np.float32(0), 1, PANEL_ROWS)
                    tile = filter_tile(
                        metric, panels, origin, n_columns, scaled, tile, zero, zero, output
                    )
            if stage == _KEEP:
                kept.allowed[visit] = allowed
                continue

            if has_totals:  # `kept.passed` leaves out the rows that are measured already.
                for query in range(n_queries):
                    passed[query] = kept.passed[query] & (passed[query] if needs_filter else -1)
            count = _append_pairs(passed, first, allowed, pairs, count, n_queries)
            # Among the kept panels, a few pairs wait for others to fill the lanes of a vector.
            if count >= PAIRS_AT_ONCE or (count and visit + 1 >= n_kept):
                _measure_pairs(metric, scanned, queries, collector, workspace, count)
                count = 0


class FilteredScan(Algorithm):
    """Exact search under a norm or the inner product, by filtering every row.

    It never changes, but for what it makes on first use: the scaler, the kept panels and the exact
    tiles. Few rows, or a k that is a large share of them, are measured without a filter.
    """

    name = "brute"

    def __init__(self, rows: Rows, params: BuildParams, may_keep_panels: bool = True) -> None:
        super().__init__(rows, params)
        self._unfiltered = UnfilteredScan(rows, params)
        self._n_panels = -(-len(rows) // PANEL_ROWS)
        n_kept_values = self._n_panels * PANEL_ROWS * round_up(rows.shape[1], COLUMN_MULTIPLE)
        self._may_keep_panels = may_keep_panels
        self._keeps_panels = may_keep_panels and n_kept_values <= _MAX_KEPT_VALUES
        self._panel_step = coprime_step(self._n_panels)
        self._panels: Panels | None = None  # Set once, under the lock.
        self._panels_lock = ProcessLock()
        self.min_block = max(TILE_QUERIES, _MIN_BLOCK_WORK // rows.size)

    @cached_property
    def _scaler(self) -> Float32Scaler:
        """Fitted on first use, as small or seldom searched blocks of rows never need it."""
        return fit_scaler(self._rows, self._params.metric, QUICK_SAMPLE_ROWS)

    @cached_property
    def _exact_tiles(self) -> ExactTiles:
        return ExactTiles(self._rows, self._params)

    def _filter_pays(self, n_queries: int, keeps_panels: bool) -> bool:
        """Tell whether filtering is quicker than measuring every pair."""
        has_enough_queries = keeps_panels or n_queries > _MAX_UNFILTERED_QUERIES
        n_rows = len(self._rows)
        is_large_job = (
            n_rows >= _MIN_FILTERED_ROWS and n_queries * self._rows.size > _MAX_UNFILTERED_WORK
        )
        return has_enough_queries and (n_rows > _MAX_UNFILTERED_ROWS or is_large_job)

    def _suits_tiles(self, n_queries: int, k: int, filter_pays: bool) -> bool:
        """Tell whether exact tiles are the quickest way, once their rows are transposed."""
        if not self._may_keep_panels or n_queries * self._rows.size < _MIN_TILE_WORK:
            return False
        shape = self._params.metric, len(self._rows), self._rows.shape[1], k
        other_cycles = costs.float_scan_cycles(*shape) if filter_pays else math.inf
        return costs.exact_tile_cycles(*shape) < other_cycles

    def find(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
        if found := find_by_row_dots(self._rows, self._params, queries, request):
            return found
        n_queries, k = len(queries), request.capacity if request.is_unbounded else 1
        filter_pays = self._filter_pays(n_queries, keeps_panels=False)
        is_batch = n_queries >= _MIN_TILE_QUERIES
        suits_tiles = is_batch and self._suits_tiles(n_queries, k, filter_pays)
        call = self._params.metric, n_queries, request.capacity, self._rows.shape
        if not (filter_pays or suits_tiles) or not has_earned_kernels(*call):
            return self._unfiltered.find(queries, request)
        find = self._exact_tiles.find if suits_tiles else self._find_by_filter
        if self._keeps_panels and suits_runs(self._rows.nbytes, n_queries, request):
            steps = self._exact_tiles.steps if suits_tiles else self._filter_steps
            return find_in_runs(steps, find, self._rows, queries, request, self._params.n_jobs)
        return find(queries, request)

    def _find_by_filter(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
        def search_block(block: Block, collector: Collector) -> None:
            targets = as_float64(queries[block])
            self._scan_step(targets, collector, self._empty_panels(1))(len(targets))

        max_block = _BLOCK_BYTES // (12 * self._rows.shape[1] + 16 * request.capacity)
        max_block = min(_MAX_BLOCK, max(2 * TILE_QUERIES, max_block))
        return run_query_blocks(
            search_block, len(queries), request, self.min_block, max_block, self._params.n_jobs
        )

    def steps(self, queries: Queries, collector: Collector) -> list[Step] | None:
        if self._rows.size > _MAX_PREPARED_VALUES:
            return None
        n_queries = len(queries)
        filter_pays = self._filter_pays(n_queries, self._keeps_panels)
        if self._suits_tiles(n_queries, collector.k or 1, filter_pays):
            return self._exact_tiles.steps(queries, collector)
        return (self._filter_steps if filter_pays else self._unfiltered.steps)(queries, collector)

    def _filter_steps(self, queries: Queries, collector: Collector) -> list[Step]:
        panels = self._all_panels() if self._keeps_panels else self._empty_panels(1)
        return [self._scan_step(queries, collector, panels)]

    def _empty_panels(self, n_slots: int) -> Panels:
        width = len(self._scaler.center)
        return Panels(
            aligned_zeros((n_slots, width + 1, PANEL_ROWS), np.float32),
            np.full(n_slots, -1),
            np.zeros((TRANSPOSE_SIZE, width), np.float32),
        )

    def _all_panels(self) -> Panels:
        """Give every panel. They are made once, and all the prepared searches then read them."""
        with self._panels_lock():
            if self._panels is None:
                panels = self._empty_panels(self._n_panels)
                no_queries = as_float64(np.empty((0, self._rows.shape[1])))
                self._scan_step(no_queries, SearchRequest(1).collector(0), panels)(0)
                self._panels = panels
            return self._panels

    def _scan_step(self, queries: Queries, collector: Collector, panels: Panels) -> Step:
        n_padded = len(queries) + TILE_QUERIES
        width = len(self._scaler.center)
        scaled = ScaledQueries(
            np.zeros((n_padded, width), np.float32),
            np.zeros(n_padded, np.float32),
            np.empty(n_padded),
            np.empty(n_padded, np.float32),
        )
        scanned = _ScannedRows(kernel_rows(self._rows), self._scaler, self._panel_step)
        kept = KeptTotals.empty(n_padded, len(self._rows), collector.k)
        pairs = empty_pairs(len(queries) * PANEL_ROWS + PAIRS_AT_ONCE)
        workspace = _Workspace(scaled, panels, kept, np.empty(n_padded, np.int64), pairs)
        return partial(_scan, self._params.metric, scanned, queries, collector, workspace)
