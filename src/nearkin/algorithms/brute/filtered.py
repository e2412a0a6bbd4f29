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
from nearkin.algorithms.panels import coprime_step
from nearkin.algorithms.quantization.scaler import Float32Scaler, fit_scaler, squared_length
from nearkin.metrics.base import FLOAT32, Metric, Pairs, Queries, Rows
from nearkin.simd.across import lowest_bit
from nearkin.simd.compiler import kernel
from nearkin.simd.float16 import kernel_rows
from nearkin.simd.lanes import filled, minimum
from nearkin.simd.loads import aligned_zeros

_MAX_SINGLE_QUERIES = 2  # So few are quicker in tiles of their own.
# Up to these sizes, making panels costs more than filtering saves.
_MAX_UNFILTERED_QUERIES = 2
_MAX_UNFILTERED_ROWS = 192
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

    n_panels = -(-n_rows // PANEL_ROWS)
    for visit in range(n_panels):
        panel = visit * panel_step % n_panels
        origin = make_panel(metric, scaler, rows, panel, panels)
        tile = 0
        while n_queries - tile > _MAX_SINGLE_QUERIES:
            zeros = filled(np.float32(0), TILE_QUERIES, PANEL_ROWS)
            sums = filled(np.float32(0), DIFFERENCE_QUERIES, PANEL_ROWS)
            tile = filter_tile(metric, panels, origin, n_columns, scaled, tile, zeros, sums, passed)
        while tile < n_queries:
            zero = filled(np.float32(0), 1, PANEL_ROWS)
            tile = filter_tile(metric, panels, origin, n_columns, scaled, tile, zero, zero, passed)

        first = panel * PANEL_ROWS
        allowed = collector.allowed_mask(first, minimum(PANEL_ROWS, n_rows - first))
        count = 0
        for query in range(n_queries):
            bits = passed[query] & allowed
            while bits:
                pairs.queries[count], pairs.rows[count] = query, first + lowest_bit(bits)
                count += 1
                bits &= bits - 1
        if count:
            metric.measure(rows, queries, pairs, count)
        for pair in range(count):
            query = pairs.queries[pair]
            if pairs.distances[pair] <= worst_distances[query]:
                collector.add(query, pairs.distances[pair], pairs.rows[pair])
                distance = worst_distances[query]
                set_threshold(metric, scaler.scale, scaled, query, distance, n_columns)


class FilteredScan(Algorithm):
    """Exact search under a norm or the inner product, by filtering every row."""

    name = "brute"

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        super().__init__(rows, params)
        self._unfiltered = UnfilteredScan(rows, params)
        self._n_panels = -(-len(rows) // PANEL_ROWS)
        self._panel_step = coprime_step(self._n_panels)
        self.min_block = max(TILE_QUERIES, _MIN_BLOCK_WORK // rows.size)
        if len(rows) <= _MAX_UNFILTERED_ROWS:
            self.find = self._unfiltered.find  # type: ignore[method-assign]

    @cached_property
    def _scaler(self) -> Float32Scaler:
        """Fitted on first use, as small or seldom searched blocks of rows never need it."""
        return fit_scaler(self._rows, self._params.metric)

    def _filter_pays(self, n_queries: int, keeps_panels: bool) -> bool:
        has_queries = keeps_panels or n_queries > _MAX_UNFILTERED_QUERIES
        return has_queries and len(self._rows) > _MAX_UNFILTERED_ROWS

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
        scratch = np.empty(n_padded, np.int64), empty_pairs(len(queries) * PANEL_ROWS)
        return partial(_scan, *structure, queries, collector, scaled, panels, *scratch)
