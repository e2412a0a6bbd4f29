"""The float32 filter of `brute`.

A *panel* is a run of rows, transposed so that one column of all of them fills a few registers. A
*tile* is a panel against a few queries, whose totals stay in registers across all the columns.
Panels are made on the fly, so the algorithm stores nothing but the rows.

A tile sums differences. Under Euclidean and cosine distance it sums products instead, in half the
instructions, wherever their larger rounding error is small beside the distances. Under the inner
product it always does.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.quantization.scaler import CLAMP, Float32Scaler
from nearkin.metrics.base import FLOAT32, Metric, Rows
from nearkin.simd.across import columns_of, row_bits
from nearkin.simd.compiler import inlined
from nearkin.simd.cpu import FLOAT32_LANES, INSTRUCTION_SET, IS_ARM, TILE_REGISTERS
from nearkin.simd.lanes import Lanes, convert, filled, lane_numbers, minimum
from nearkin.simd.loads import load, load_column, load_square, store

# SSE2's registers hold half as many totals as AVX2's.
PANEL_ROWS = FLOAT32_LANES * (1 if INSTRUCTION_SET == "portable" else TILE_REGISTERS)
# For Arm, LLVM loads all of a column's queries, or takes all its differences, before it adds any.
# Taller tiles would spill registers there.
TILE_QUERIES, DIFFERENCE_QUERIES = (5, 3) if IS_ARM else (6, 6)
TRANSPOSE_SIZE = 8
# A tile sums products only if each query's threshold is at least this many times their rounding
# error. Otherwise too many rows would pass.
_MIN_THRESHOLD_OVER_ERROR = 32
_MIN_LENGTH = 2.0**-50  # Added to every length, to cover the underflow of its square.


class ScaledQueries(NamedTuple):
    """A block of queries in the scaler's coordinates, padded to whole tiles."""

    values: Floats32
    sizes: Floats32  # What `row_size` gives for each.
    slacks: NDArray[np.float64]  # The error of each query's differences, in any one column.
    thresholds: Floats32


class Panels(NamedTuple):
    """A buffer for one panel or for all. Panel p goes in slot p, modulo the number of slots."""

    values: Floats32  # (slot, column, row); after the columns come the rows' sizes.
    numbers: NDArray[np.int64]  # The panel that each slot holds.
    scaled_rows: Floats32


# Where a tile writes: a bit mask of passing rows for each query, a matrix that keeps the totals,
# and the column of that matrix to start at, or -1 to keep none.
TileOutput = tuple[NDArray[np.int64], Floats32, int]


@inlined
def product_error(n_columns: int) -> float:
    """Bound the error of |x|^2 + |q|^2 - 2 x.q in float32, as a share of |x|^2 + |q|^2.

    A sum of n products errs by at most about n units times the sum of their sizes (Higham, 3.1).
    """
    share = 2.0 * (n_columns + 8) * FLOAT32.unit
    return share / (1 - share) if share < 0.5 else 1.0


@inlined
def row_size(metric: Metric, square: float) -> float:
    """Give a scaled row's squared length or, for the inner product, a bound on its length."""
    if not metric.is_inner_product():
        return square
    # A clamped row may be of any length.
    return math.sqrt(square) + _MIN_LENGTH if square < 0.99 * CLAMP**2 else np.inf


@inlined
def make_panel(
    metric: Metric, scaler: Float32Scaler, rows: Rows, panel: int, panels: Panels
) -> int:
    """Transpose a panel unless it is there already, and give its offset in `panels.values`."""
    slot = panel % panels.numbers.shape[0]
    width = panels.scaled_rows.shape[1]
    origin = slot * (width + 1) * PANEL_ROWS
    if panels.numbers[slot] == panel:
        return int(origin)
    panels.numbers[slot] = panel
    for first in range(0, PANEL_ROWS, TRANSPOSE_SIZE):
        for offset in range(TRANSPOSE_SIZE):
            row = minimum(panel * PANEL_ROWS + first + offset, rows.shape[0] - 1)
            scaler.transform_row(rows, row, panels.scaled_rows, offset)
        offsets = convert(lane_numbers(TRANSPOSE_SIZE), np.int64)
        at = origin + first
        for column in range(0, width, TRANSPOSE_SIZE):
            for values in columns_of(load_square(panels.scaled_rows, offsets, column)):
                store(panels.values, at, values)
                at += PANEL_ROWS
    squares = filled(np.float32(0), 1, PANEL_ROWS)
    for at in range(origin, origin + rows.shape[1] * PANEL_ROWS, PANEL_ROWS):
        column_values = load(panels.values, at, PANEL_ROWS)
        squares = squares + column_values * column_values
    store(panels.values, origin + width * PANEL_ROWS, squares)
    if metric.is_inner_product():
        for offset in range(PANEL_ROWS):
            panels.values[slot, width, offset] = row_size(
                metric, panels.values[slot, width, offset]
            )
    return int(origin)


@inlined
def _mark_passes(totals: Lanes, scaled: ScaledQueries, tile: int, output: TileOutput) -> int:
    passed, kept, column = output
    if column >= 0:
        store(kept, tile * kept.shape[1] + column, totals, kept.shape[1])
    query = tile
    for bits in row_bits(totals <= load_column(scaled.thresholds, tile, 1, totals)):
        passed[query] = bits
        query += 1
    return query


@inlined
def filter_tile(
    metric: Metric,
    panels: Panels,
    origin: int,
    n_columns: int,
    scaled: ScaledQueries,
    tile: int,
    products: Lanes,
    sums: Lanes,
    output: TileOutput,
) -> int:
    """Give each query of a tile a bit for each row that passes, and give the query after the tile.

    `products` and `sums` are zeros, in the shapes of a tile of products and of one of differences.
    """
    stride = scaled.values.shape[1]
    error = product_error(n_columns)
    thresholds = load_column(scaled.thresholds, tile, 1, products)
    sizes = load_column(scaled.sizes, tile, 1, products)
    is_coarse = not metric.has_product_form()
    for bits in row_bits(thresholds < sizes * (_MIN_THRESHOLD_OVER_ERROR * error)):
        is_coarse |= bits != 0
    if is_coarse and not metric.is_inner_product():
        for column in range(n_columns):
            values = load(panels.values, origin + column * PANEL_ROWS, PANEL_ROWS)
            targets = load_column(scaled.values, tile * stride + column, stride, sums)
            sums = metric.filter_sum(sums, values, targets, column)
        return _mark_passes(sums, scaled, tile, output)
    for column in range(n_columns):
        values = load(panels.values, origin + column * PANEL_ROWS, PANEL_ROWS)
        targets = load_column(scaled.values, tile * stride + column, stride, products)
        products = products + values * targets
    row_sizes = load(panels.values, origin + stride * PANEL_ROWS, PANEL_ROWS)
    if metric.is_inner_product():
        totals = row_sizes * (sizes * -error) - products
    else:
        totals = (row_sizes + sizes) * (1 - error) - products * 2.0
    return _mark_passes(totals, scaled, tile, output)


@inlined
def set_threshold(
    metric: Metric,
    scale: float,
    scaled: ScaledQueries,
    query: int,
    distance: float,
    n_columns: int,
) -> None:
    """Set the total that a row within `distance` of a query cannot exceed."""
    norm_bound = metric.norm_bound(distance, n_columns) * scale
    if metric.is_inner_product():  # The tile allows for all the errors, this rounding's too.
        scaled.thresholds[query] = norm_bound * scale
    else:
        slack = scaled.slacks[query]
        scaled.thresholds[query] = metric.filter_threshold(norm_bound, slack, n_columns, FLOAT32)
