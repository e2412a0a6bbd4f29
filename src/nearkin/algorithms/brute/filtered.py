"""Brute force: filter every pair in float32 tiles, and measure the few that pass."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
from nearkin.algorithms.quantization.scaler import Float32Scaler, fit_scaler, squared_length
from nearkin.algorithms.rows import coprime_step
from nearkin.metrics.base import FLOAT32, PAIRS_AT_ONCE, Metric, Pairs, Queries, Rows
from nearkin.simd.across import lowest_bit
from nearkin.simd.compiler import kernel
from nearkin.simd.lanes import filled, minimum
from nearkin.simd.loads import aligned_zeros, kernel_rows

_MAX_SINGLE_QUERIES = 2  # So few are quicker in tiles of their own.
_KEEP, _SEEDS, _REST, _LATER = range(4)
_MANY_PASSING = 8  # One row in this many.
# Up to these sizes, making panels costs more than filtering saves.
_MAX_UNFILTERED_QUERIES = 2
_MIN_FILTERED_ROWS, _MAX_UNFILTERED_ROWS = 64, 192
_MAX_UNFILTERED_WORK = 1 << 19  # A larger batch on so few rows is worth compiling the filter.
_MAX_KEPT_VALUES = 1 << 21  # Steps keep their panels from one call to the next, up to this size.

_MAX_BLOCK = 512
_BLOCK_BYTES = 1 << 24
_MIN_BLOCK_WORK = 1 << 22  # In pairs times columns; less is not worth a thread.


@kernel
def _scan(
    metric: Metric,
    scaler: Float32Scaler,
    rows: Rows,
    panel_step: int,
    queries: Queries,
    collector: Collector,
    scaled: ScaledQueries,
    panels: Panels,
    kept: KeptTotals,
    passed: NDArray[np.int64],
    pairs: Pairs,
    n_queries: int,
) -> None:
    n_rows, n_columns = rows.shape
    worst_distances = collector.worst_distances
    for query in range(n_queries):
        largest = scaler.transform_row(queries, query, scaled.values, query)
        # A row's coordinate is at most the query's plus their difference, so rounding both to
        # float32 costs twice the query's rounding, plus a relative error that the threshold covers.
        scaled.slacks[query] = 2.01 * (FLOAT32.unit * largest + scaler.noise)
        scaled.sizes[query] = row_size(metric, squared_length(scaled.values, query))
        set_threshold(metric, scaler.scale, scaled, query, worst_distances[query], n_columns)
    for spare in range(n_queries, scaled.thresholds.shape[0]):
        scaled.thresholds[spare] = np.inf

    # The kept panels have three turns each: to be filtered, for their seeds, and for the rest.
    # One loop serves all the turns, as a second copy of its body would take long to compile.
    n_panels, n_kept = -(-n_rows // PANEL_ROWS), kept.allowed.shape[0]
    count = 0
    for turn in range(n_panels + 2 * n_kept):
        stage = turn // n_kept if turn < 3 * n_kept else _LATER
        visit = turn - minimum(stage, _REST) * n_kept
        panel = visit * panel_step % n_panels
        first = panel * PANEL_ROWS
        allowed = collector.allowed_mask(first, minimum(PANEL_ROWS, n_rows - first))
        is_filtered = stage in (_KEEP, _LATER)
        if not is_filtered:
            if turn == n_kept:
                choose_seeds(kept, collector.k, scaled.thresholds, n_queries)
            limits = kept.cutoffs if stage == _SEEDS else scaled.thresholds
            n_passing = take_passing(kept, visit, limits, n_queries)
            # Kept products may be too coarse, where differences would rule most rows out.
            is_filtered = stage == _REST and _MANY_PASSING * n_passing > n_queries * PANEL_ROWS
        if is_filtered:
            origin = make_panel(metric, scaler, rows, panel, panels)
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
        if stage != _LATER:
            for query in range(n_queries):
                passed[query] = kept.passed[query] & (passed[query] if is_filtered else -1)

        for query in range(n_queries):
            bits = passed[query] & allowed
            while bits:
                pairs.queries[count], pairs.rows[count] = query, first + lowest_bit(bits)
                count += 1
                bits &= bits - 1
        if count == 0 or (stage != _LATER and count < PAIRS_AT_ONCE and visit + 1 < n_kept):
            continue  # These wait for others to share a vector.
        metric.measure(rows, queries, pairs, count)
        for pair in range(count):
            query = pairs.queries[pair]
            if pairs.distances[pair] <= worst_distances[query]:
                collector.add(query, pairs.distances[pair], pairs.rows[pair])
                distance = worst_distances[query]
                set_threshold(metric, scaler.scale, scaled, query, distance, n_columns)
        count = 0


class FilteredScan(Algorithm):
    """Exact search under a norm or the inner product, by filtering every row."""

    name = "brute"

    def __init__(self, rows: Rows, params: BuildParams, for_batches: bool = False) -> None:
        super().__init__(rows, params)
        self._unfiltered = UnfilteredScan(rows, params)
        self._n_panels = -(-len(rows) // PANEL_ROWS)
        self._panel_step = coprime_step(self._n_panels)
        self.min_block = max(TILE_QUERIES, _MIN_BLOCK_WORK // rows.size)
        if len(rows) <= _MAX_UNFILTERED_ROWS and not for_batches:
            self.find = self._unfiltered.find  # type: ignore[method-assign]

    @cached_property
    def _for_batches(self) -> "FilteredScan":
        return FilteredScan(self._rows, self._params, for_batches=True)

    def for_large_batches(self) -> Algorithm:
        return self._for_batches if len(self._rows) <= _MAX_UNFILTERED_ROWS else self

    @cached_property
    def _scaler(self) -> Float32Scaler:
        """Fitted on first use, as small or seldom searched blocks of rows never need it."""
        return fit_scaler(self._rows, self._params.metric)

    def _filter_pays(self, n_queries: int, keeps_panels: bool) -> bool:
        has_queries = keeps_panels or n_queries > _MAX_UNFILTERED_QUERIES
        n_rows = len(self._rows)
        is_much = (
            n_rows >= _MIN_FILTERED_ROWS and n_queries * self._rows.size > _MAX_UNFILTERED_WORK
        )
        return has_queries and (n_rows > _MAX_UNFILTERED_ROWS or is_much)

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        if not self._filter_pays(len(queries), keeps_panels=False):
            return self._unfiltered.find(queries, request)

        def search_block(block: Block, collector: Collector) -> None:
            targets = as_float64(queries[block])
            self._scan_step(targets, collector, n_slots=1)(len(targets))

        max_block = _BLOCK_BYTES // (12 * self._rows.shape[1] + 16 * request.capacity)
        max_block = min(_MAX_BLOCK, max(2 * TILE_QUERIES, max_block))
        return run_query_blocks(
            search_block, len(queries), request, self.min_block, max_block, self._params.n_jobs
        )

    def steps(self, queries: Queries, collector: Collector) -> list[Step]:
        keeps_panels = self._n_panels * PANEL_ROWS * len(self._scaler.center) <= _MAX_KEPT_VALUES
        if not self._filter_pays(len(queries), keeps_panels):
            return self._unfiltered.steps(queries, collector)
        return [self._scan_step(queries, collector, self._n_panels if keeps_panels else 1)]

    def _scan_step(self, queries: Queries, collector: Collector, n_slots: int) -> Step:
        n_padded = len(queries) + TILE_QUERIES
        width = len(self._scaler.center)
        scaled = ScaledQueries(
            np.zeros((n_padded, width), np.float32),
            np.zeros(n_padded, np.float32),
            np.empty(n_padded),
            np.empty(n_padded, np.float32),
        )
        panels = Panels(
            aligned_zeros((n_slots, width + 1, PANEL_ROWS), np.float32),
            np.full(n_slots, -1),
            np.zeros((TRANSPOSE_SIZE, width), np.float32),
        )
        structure = self._params.metric, self._scaler, kernel_rows(self._rows), self._panel_step
        kept = KeptTotals.empty(n_padded, len(self._rows), collector.k)
        pairs = empty_pairs(len(queries) * PANEL_ROWS + PAIRS_AT_ONCE)
        scratch = kept, np.empty(n_padded, np.int64), pairs
        return partial(_scan, *structure, queries, collector, scaled, panels, *scratch)
