"""Brute force: filter every pair in float32 tiles, and measure the few that pass.

A *panel* is a run of rows, transposed so that one column of all of them fills a few registers. A
*tile* is a panel against a few queries, whose totals stay in registers across all the columns.
Panels are made on the fly, so the algorithm stores nothing but the rows.

A tile sums differences. Under Euclidean and cosine distance it sums products instead, in half the
instructions, wherever their larger rounding error is small beside the distances. Under the inner
product it always does.
"""

import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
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
from nearkin.algorithms.brute.unfiltered import UnfilteredScan
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.panels import coprime_step
from nearkin.algorithms.quantization.scaler import CLAMP, Float32Scaler, fit_scaler, squared_length
from nearkin.metrics.base import FLOAT32, Metric, Pairs, Queries, Rows
from nearkin.simd.across import columns_of, lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import FLOAT32_LANES, TILE_REGISTERS
from nearkin.simd.float16 import kernel_rows
from nearkin.simd.lanes import Lanes, convert, filled, lane_numbers, minimum
from nearkin.simd.loads import aligned_zeros, load, load_column, load_square, store

_PANEL_ROWS = FLOAT32_LANES * TILE_REGISTERS
_TILE_QUERIES = 6
_MAX_SINGLE_QUERIES = 2  # So few are quicker in tiles of their own.
_TRANSPOSE_SIZE = 8
_MIN_THRESHOLD_OVER_ERROR = 32
_MIN_LENGTH = 2.0**-50

# Up to these sizes, making panels costs more than filtering saves.
_MAX_UNFILTERED_QUERIES = 2
_MAX_UNFILTERED_ROWS = 192
_MAX_KEPT_VALUES = 1 << 21  # Steps keep their panels from one call to the next, up to this size.

_MAX_BLOCK = 512
_BLOCK_BYTES = 1 << 24
_MIN_BLOCK_WORK = 1 << 22  # In pairs times columns; less is not worth a thread.


class _ScaledQueries(NamedTuple):
    """A block of queries in the scaler's coordinates, padded to whole tiles."""

    values: Floats32
    sizes: Floats32  # What `_size` gives for each.
    slacks: NDArray[np.float64]  # The error of each query's differences, in any one column.
    thresholds: Floats32


class _Panels(NamedTuple):
    """Room for one panel or for all. Panel p goes in slot p, modulo their number."""

    values: Floats32  # (slot, column, row); after the columns come the rows' sizes.
    numbers: NDArray[np.int64]  # The panel that each slot holds.
    scaled_rows: Floats32


@inlined
def product_error(n_columns: int) -> float:
    """Bound the error of |x|^2 + |q|^2 - 2 x.q in float32, as a share of |x|^2 + |q|^2.

    A sum of n products errs by at most about n units times the sum of their sizes (Higham, 3.1).
    """
    share = 2.0 * (n_columns + 8) * FLOAT32.unit
    return share / (1 - share) if share < 0.5 else 1.0


@inlined
def _size(metric: Metric, square: float) -> float:
    """Give a scaled row's squared length or, for the inner product, a bound on its length."""
    if not metric.is_inner_product():
        return square
    # The least length covers underflow. A clamped row may be of any length.
    return math.sqrt(square) + _MIN_LENGTH if square < 0.99 * CLAMP**2 else np.inf


@inlined
def _make_panel(
    metric: Metric, scaler: Float32Scaler, rows: Rows, panel: int, panels: _Panels
) -> int:
    """Transpose a panel unless it is there already, and give its offset in `panels.values`."""
    slot = panel % panels.numbers.shape[0]
    width = panels.scaled_rows.shape[1]
    origin = slot * (width + 1) * _PANEL_ROWS
    if panels.numbers[slot] == panel:
        return int(origin)
    panels.numbers[slot] = panel
    for first in range(0, _PANEL_ROWS, _TRANSPOSE_SIZE):
        for offset in range(_TRANSPOSE_SIZE):
            row = minimum(panel * _PANEL_ROWS + first + offset, rows.shape[0] - 1)
            scaler.transform_row(rows, row, panels.scaled_rows, offset)
        offsets = convert(lane_numbers(_TRANSPOSE_SIZE), np.int64)
        at = origin + first
        for column in range(0, width, _TRANSPOSE_SIZE):
            for values in columns_of(load_square(panels.scaled_rows, offsets, column)):
                store(panels.values, at, values)
                at += _PANEL_ROWS
    squares = filled(np.float32(0), 1, _PANEL_ROWS)
    for at in range(origin, origin + rows.shape[1] * _PANEL_ROWS, _PANEL_ROWS):
        column_values = load(panels.values, at, _PANEL_ROWS)
        squares = squares + column_values * column_values
    store(panels.values, origin + width * _PANEL_ROWS, squares)
    if metric.is_inner_product():
        for offset in range(_PANEL_ROWS):
            panels.values[slot, width, offset] = _size(metric, panels.values[slot, width, offset])
    return int(origin)


@inlined
def _filter_tile(
    metric: Metric,
    panels: _Panels,
    origin: int,
    n_columns: int,
    scaled: _ScaledQueries,
    tile: int,
    totals: Lanes,
    passed: NDArray[np.int64],
) -> int:
    """Give each query of a tile a bit for each row that passes; `totals` are zeros of its shape.

    The result is the query after the tile.
    """
    stride = scaled.values.shape[1]
    error = product_error(n_columns)
    thresholds = load_column(scaled.thresholds, tile, 1, totals)
    sizes = load_column(scaled.sizes, tile, 1, totals)
    is_coarse = not metric.has_product_form()
    for bits in row_bits(thresholds < sizes * (_MIN_THRESHOLD_OVER_ERROR * error)):
        is_coarse |= bits != 0
    if is_coarse and not metric.is_inner_product():
        for column in range(n_columns):
            values = load(panels.values, origin + column * _PANEL_ROWS, _PANEL_ROWS)
            targets = load_column(scaled.values, tile * stride + column, stride, totals)
            totals = metric.filter_sum(totals, values, targets, column)
    else:
        for column in range(n_columns):
            values = load(panels.values, origin + column * _PANEL_ROWS, _PANEL_ROWS)
            targets = load_column(scaled.values, tile * stride + column, stride, totals)
            totals = totals + values * targets
        row_sizes = load(panels.values, origin + stride * _PANEL_ROWS, _PANEL_ROWS)
        if metric.is_inner_product():
            totals = row_sizes * (sizes * -error) - totals
        else:
            totals = (row_sizes + sizes) * (1 - error) - totals * 2.0
    query = tile
    for bits in row_bits(totals <= thresholds):
        passed[query] = bits
        query += 1
    return query


@inlined
def _set_threshold(
    metric: Metric,
    scale: float,
    scaled: _ScaledQueries,
    query: int,
    distance: float,
    n_columns: int,
) -> None:
    norm_bound = metric.norm_bound(distance, n_columns) * scale
    if metric.is_inner_product():  # The tile allows for all the errors, this rounding's too.
        scaled.thresholds[query] = norm_bound * scale
    else:
        slack = scaled.slacks[query]
        scaled.thresholds[query] = metric.filter_threshold(norm_bound, slack, n_columns, FLOAT32)


@kernel
def _scan(
    metric: Metric,
    scaler: Float32Scaler,
    rows: Rows,
    panel_step: int,
    queries: Queries,
    collector: Collector,
    scaled: _ScaledQueries,
    panels: _Panels,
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
        scaled.sizes[query] = _size(metric, squared_length(scaled.values, query))
        _set_threshold(metric, scaler.scale, scaled, query, worst_distances[query], n_columns)
    for spare in range(n_queries, scaled.thresholds.shape[0]):
        scaled.thresholds[spare] = np.inf

    n_panels = -(-n_rows // _PANEL_ROWS)
    for visit in range(n_panels):
        panel = visit * panel_step % n_panels
        origin = _make_panel(metric, scaler, rows, panel, panels)
        tile = 0
        while n_queries - tile > _MAX_SINGLE_QUERIES:
            zeros = filled(np.float32(0), _TILE_QUERIES, _PANEL_ROWS)
            tile = _filter_tile(metric, panels, origin, n_columns, scaled, tile, zeros, passed)
        while tile < n_queries:
            zero_row = filled(np.float32(0), 1, _PANEL_ROWS)
            tile = _filter_tile(metric, panels, origin, n_columns, scaled, tile, zero_row, passed)

        first = panel * _PANEL_ROWS
        allowed = collector.allowed_mask(first, minimum(_PANEL_ROWS, n_rows - first))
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
                _set_threshold(metric, scaler.scale, scaled, query, distance, n_columns)


class FilteredScan(Algorithm):
    """Exact search under a norm or the inner product, by filtering every row."""

    name = "brute"

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        super().__init__(rows, params)
        self._unfiltered = UnfilteredScan(rows, params)
        self._n_panels = -(-len(rows) // _PANEL_ROWS)
        self._panel_step = coprime_step(self._n_panels)
        self.min_block = max(_TILE_QUERIES, _MIN_BLOCK_WORK // rows.size)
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
        max_block = min(_MAX_BLOCK, max(2 * _TILE_QUERIES, max_block))
        return run_query_blocks(
            search_block, len(queries), request, self.min_block, max_block, self._params.n_jobs
        )

    def steps(self, queries: Queries, collector: Collector) -> list[Step]:
        keeps_panels = self._n_panels * _PANEL_ROWS * len(self._scaler.center) <= _MAX_KEPT_VALUES
        if not self._filter_pays(len(queries), keeps_panels):
            return self._unfiltered.steps(queries, collector)
        return [self._scan_step(queries, collector, self._n_panels if keeps_panels else 1)]

    def _scan_step(self, queries: Queries, collector: Collector, n_slots: int) -> Step:
        n_padded = len(queries) + _TILE_QUERIES
        width = len(self._scaler.center)
        scaled = _ScaledQueries(
            np.zeros((n_padded, width), np.float32),
            np.zeros(n_padded, np.float32),
            np.empty(n_padded),
            np.empty(n_padded, np.float32),
        )
        panels = _Panels(
            aligned_zeros((n_slots, width + 1, _PANEL_ROWS), np.float32),
            np.full(n_slots, -1),
            np.zeros((_TRANSPOSE_SIZE, width), np.float32),
        )
        structure = self._params.metric, self._scaler, kernel_rows(self._rows), self._panel_step
        scratch = np.empty(n_padded, np.int64), empty_pairs(len(queries) * _PANEL_ROWS)
        return partial(_scan, *structure, queries, collector, scaled, panels, *scratch)
