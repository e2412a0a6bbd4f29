"""Measuring every pair in float64 tiles, where k is too large a share of the rows for a filter.

`Metric.measure` transposes the values of each pair that it is given. Here the rows are transposed
once, and kept. A lane is still one pair, summed in column order, so the bits are the same.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats, Floats32
from nearkin._utils.threads import cached_property
from nearkin.algorithms.base import BuildParams, Step
from nearkin.algorithms.brute.seeds import most_seeds, seed_cutoff
from nearkin.algorithms.brute.unfiltered import UnfilteredScan
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.rows import write_panels
from nearkin.metrics.base import Metric, Queries, Rows
from nearkin.metrics.cosine import are_safe_squares, cosine_from_sums
from nearkin.metrics.inner_product import InnerProduct
from nearkin.simd.across import lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import NATIVE_BYTES, TILE_REGISTERS
from nearkin.simd.lanes import Lanes, convert, filled, minimum
from nearkin.simd.loads import aligned_zeros, load, load_column, round_up, store

_PANEL_ROWS = NATIVE_BYTES // 8 * TILE_REGISTERS
_TILE_QUERIES = 4
_RUN_ROWS = 64  # So many distances are tested at once, one for each bit of a word.


class _Panels(NamedTuple):
    """The rows as the tiles take them."""

    values: Floats  # (panel, column, row)
    squares: Floats  # Under cosine distance, each row's squared length; otherwise empty.


class _Workspace(NamedTuple):
    """The buffers of one tile of queries, padded to whole runs of rows."""

    totals: Floats  # (query, row); each then becomes its distance.
    squares: Floats  # Of the queries.
    rounded: Floats32  # The distances of one query, and NaN after them.


@inlined
def _sum_tile(
    summed: Metric, panels: _Panels, queries: Queries, first: int, zeros: Lanes, space: _Workspace
) -> None:
    """Write the totals of all the rows, for as many queries as `zeros` has rows."""
    n_panels, n_columns, _ = panels.values.shape
    for panel in range(n_panels):
        totals = zeros
        for column in range(n_columns):
            values = load(panels.values, (panel * n_columns + column) * _PANEL_ROWS, _PANEL_ROWS)
            targets = load_column(queries, first * n_columns + column, n_columns, zeros)
            totals = summed.accumulate(totals, summed.term(values, targets))
        store(space.totals, panel * _PANEL_ROWS, totals, space.totals.shape[1])
    if panels.squares.shape[0]:
        squares = filled(0.0, zeros, 1)
        for column in range(n_columns):
            targets = load_column(queries, first * n_columns + column, n_columns, zeros)
            squares = squares + targets * targets
        store(space.squares, 0, squares, 1)


@inlined
def _finalize(
    metric: Metric,
    rows: Rows,
    panels: _Panels,
    queries: Queries,
    query: int,
    square: float,
    totals: Floats,
) -> None:
    """Turn one query's totals into distances."""
    for row in range(rows.shape[0]):
        if not panels.squares.shape[0]:
            totals[row] = metric.finalize(totals[row], rows, row, queries, query)
        elif are_safe_squares(panels.squares[row], square):
            totals[row] = cosine_from_sums(totals[row], panels.squares[row], square)
        else:
            totals[row] = metric.distance(rows, row, queries, query)


@inlined
def _collect(
    distances: Floats, n_rows: int, query: int, collector: Collector, rounded: Floats32
) -> None:
    """Collect about k of the nearest rows first, so that few others enter the list and leave it."""
    for first in range(0, n_rows, _RUN_ROWS):
        store(rounded, first, convert(load(distances, first, _RUN_ROWS), np.float32))
    for padding in range(n_rows, rounded.shape[0]):
        rounded[padding] = np.nan
    cutoff = np.float32(np.nan)
    if collector.k and n_rows > most_seeds(collector.k):
        cutoff = seed_cutoff(rounded, 0, rounded.shape[0], collector.k)
    for takes_rest in range(2):
        for first in range(0, n_rows, _RUN_ROWS):
            passed = row_bits(load(rounded, first, _RUN_ROWS) <= cutoff)[0]
            if takes_rest:
                worst = collector.worst_distances[query]
                passed = ~passed & row_bits(load(distances, first, _RUN_ROWS) <= worst)[0]
            passed &= collector.allowed_mask(first, minimum(_RUN_ROWS, n_rows - first))
            while passed:
                row = first + lowest_bit(passed)
                passed &= passed - 1
                collector.add(query, distances[row], row)


@kernel
def _measure_tiles(
    metric: Metric,
    summed: Metric,
    rows: Rows,
    panels: _Panels,
    queries: Queries,
    collector: Collector,
    workspace: _Workspace,
    n_queries: int,
) -> None:
    """Collect each query's rows. The terms are those of `summed`."""
    first = 0
    while first < n_queries:
        height = _TILE_QUERIES if n_queries - first >= _TILE_QUERIES else 1
        if height > 1:
            zeros = filled(0.0, _TILE_QUERIES, _PANEL_ROWS)
            _sum_tile(summed, panels, queries, first, zeros, workspace)
        else:
            _sum_tile(summed, panels, queries, first, filled(0.0, 1, _PANEL_ROWS), workspace)
        for slot in range(height):
            totals, square = workspace.totals[slot], workspace.squares[slot]
            _finalize(metric, rows, panels, queries, first + slot, square, totals)
            _collect(totals, rows.shape[0], first + slot, collector, workspace.rounded)
        first += height


class ExactTiles(UnfilteredScan):
    """An unfiltered scan of rows that never change, under a norm or the inner product."""

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        super().__init__(rows, params)
        self._numbers = rows  # As NumPy takes them.

    @cached_property
    def _panels(self) -> _Panels:
        n_rows, n_columns = self._rows.shape
        padded = np.zeros((round_up(n_rows, _PANEL_ROWS), n_columns))
        padded[:n_rows] = self._numbers
        values = aligned_zeros((len(padded) // _PANEL_ROWS, n_columns, _PANEL_ROWS), np.float64)
        write_panels(values, 0, padded)
        if not self._params.metric.on_unit_rows:
            return _Panels(values, np.empty(0))
        with np.errstate(over="ignore", under="ignore"):  # Unlike `sum`, this adds in order.
            return _Panels(values, np.cumsum(padded * padded, axis=1)[:, -1].copy())

    def steps(self, queries: Queries, collector: Collector) -> list[Step]:
        metric, width = self._params.metric, round_up(len(self._rows), _RUN_ROWS)
        summed = InnerProduct() if metric.on_unit_rows else metric
        workspace = _Workspace(
            aligned_zeros((_TILE_QUERIES, width), np.float64),
            np.zeros(_TILE_QUERIES),
            aligned_zeros((width,), np.float32),
        )
        structure = metric, summed, self._rows, self._panels
        return [partial(_measure_tiles, *structure, queries, collector, workspace)]
