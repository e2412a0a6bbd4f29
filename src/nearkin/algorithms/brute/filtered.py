"""Brute force: filter every pair in float32 tiles, and measure the few that pass.

A *panel* is a run of rows, transposed so that one column of all of them fills a few registers. A
*tile* is a panel against a few queries, whose totals stay in registers across all the columns.
Panels are made on the fly, so the algorithm stores nothing but the rows.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    as_float64,
    run_query_blocks,
)
from nearkin.algorithms.brute.unfiltered import UnfilteredScan
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.panels import coprime_step
from nearkin.algorithms.quantization.scaler import Float32Scaler, fit_scaler
from nearkin.metrics.base import FLOAT32, Metric, Pairs, Queries, Rows
from nearkin.simd.across import columns_of, lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import FLOAT32_LANES, TILE_REGISTERS
from nearkin.simd.lanes import convert, filled, lane_numbers, minimum
from nearkin.simd.loads import aligned_zeros, load, load_column, load_square, store

_PANEL_ROWS = FLOAT32_LANES * TILE_REGISTERS
_TILE_QUERIES = 4
_TRANSPOSE_SIZE = 8

# Up to these sizes, making panels costs more than filtering saves.
_MAX_UNFILTERED_QUERIES = 2
_MAX_UNFILTERED_ROWS = 192

_MAX_BLOCK = 512
_BLOCK_BYTES = 1 << 23
_MIN_BLOCK_WORK = 1 << 22  # In pairs times columns; less is not worth a thread.


class _Workspace(NamedTuple):
    scaled_queries: NDArray[np.float32]
    slacks: NDArray[np.float64]  # The error of each query's differences, in any one column.
    thresholds: NDArray[np.float32]
    scaled_rows: NDArray[np.float32]
    panel: NDArray[np.float32]
    pairs: Pairs


@inlined
def _transpose(scaled: NDArray[np.float32], panel: NDArray[np.float32]) -> None:
    for first in range(0, _PANEL_ROWS, _TRANSPOSE_SIZE):
        rows = convert(lane_numbers(_TRANSPOSE_SIZE), np.int64) + first
        for column in range(0, scaled.shape[1], _TRANSPOSE_SIZE):
            at = column * _PANEL_ROWS + first
            for values in columns_of(load_square(scaled, rows, column)):
                store(panel, at, values)
                at += _PANEL_ROWS


@kernel
def _scan(
    metric: Metric,
    scaler: Float32Scaler,
    rows: Rows,
    panel_step: int,
    queries: Queries,
    collector: Collector,
    workspace: _Workspace,
) -> None:
    scaled_queries, slacks, thresholds, scaled_rows, panel, pairs = workspace
    n_rows, n_columns = rows.shape
    stride = scaled_queries.shape[1]
    n_panels = -(-n_rows // _PANEL_ROWS)
    for visit in range(n_panels):
        first = visit * panel_step % n_panels * _PANEL_ROWS
        size = minimum(_PANEL_ROWS, n_rows - first)
        for offset in range(size):
            scaler.transform_row(rows, first + offset, scaled_rows, offset)
        _transpose(scaled_rows, panel)

        count = 0
        allowed = collector.allowed_mask(first, size)
        for tile in range(0, queries.shape[0], _TILE_QUERIES):
            totals = filled(np.float32(0), _TILE_QUERIES, _PANEL_ROWS)
            for column in range(n_columns):
                values = load(panel, column * _PANEL_ROWS, _PANEL_ROWS)
                targets = load_column(scaled_queries, tile * stride + column, stride, _TILE_QUERIES)
                totals = metric.filter_sum(totals, values, targets)
            query = tile
            for passed in row_bits(totals <= load_column(thresholds, tile, 1, _TILE_QUERIES)):
                passed &= allowed
                while passed:
                    pairs.queries[count], pairs.rows[count] = query, first + lowest_bit(passed)
                    count += 1
                    passed &= passed - 1
                query += 1

        metric.measure(rows, queries, pairs, count)
        for pair in range(count):
            query = pairs.queries[pair]
            if pairs.distances[pair] <= collector.worst_distances[query]:
                collector.add(query, pairs.distances[pair], pairs.rows[pair])
            norm_bound = (
                metric.norm_bound(collector.worst_distances[query], n_columns) * scaler.scale
            )
            thresholds[query] = metric.filter_threshold(
                norm_bound, slacks[query], n_columns, FLOAT32
            )


class FilteredScan(Algorithm):
    """Exact search under a norm, by filtering every row."""

    name = "brute"

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        super().__init__(rows, params)
        self._unfiltered = UnfilteredScan(rows, params)
        self._panel_step = coprime_step(-(-len(rows) // _PANEL_ROWS))
        self._min_block = max(_TILE_QUERIES, _MIN_BLOCK_WORK // rows.size)

    @cached_property
    def _scaler(self) -> Float32Scaler:
        """Fitted on first use, as small or seldom searched blocks of rows never need it."""
        return fit_scaler(self._rows, self._params.metric)

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        if len(queries) <= _MAX_UNFILTERED_QUERIES or len(self._rows) <= _MAX_UNFILTERED_ROWS:
            return self._unfiltered.find(queries, request)

        def search_block(block: Block, collector: Collector) -> None:
            metric = self._params.metric
            targets = as_float64(queries[block])
            workspace = self._workspace(targets)
            _scan(metric, self._scaler, self._rows, self._panel_step, targets, collector, workspace)

        max_block = _BLOCK_BYTES // (12 * self._rows.shape[1] + 16 * request.capacity)
        max_block = min(_MAX_BLOCK, max(2 * _TILE_QUERIES, max_block))
        return run_query_blocks(
            search_block, len(queries), request, self._min_block, max_block, self._params.n_jobs
        )

    def _workspace(self, queries: Queries) -> _Workspace:
        scaled, largest = self._scaler.transform(queries, _TILE_QUERIES)
        padded, width = scaled.shape
        # A row's coordinate is at most the query's plus their difference, so rounding both to
        # float32 costs twice the query's rounding, plus a relative error that the threshold covers.
        slacks = 2.01 * (FLOAT32.unit * largest + self._scaler.noise)
        thresholds = np.full(padded, -1.0, np.float32)  # Nothing passes for a tile's spare queries.
        thresholds[: len(queries)] = np.inf
        scaled_rows, panel = aligned_zeros((2, _PANEL_ROWS, width), np.float32)
        pairs = Pairs.empty(len(queries) * _PANEL_ROWS)
        return _Workspace(scaled, slacks, thresholds, scaled_rows, panel, pairs)
