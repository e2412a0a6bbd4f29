"""Codes that bound Manhattan distance through sums of absolute byte differences.

Differences only mean something on a shared grid, so all rows and columns have one step.
"""

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.panels import write_panels
from nearkin.algorithms.quantization.codes import (
    ERROR,
    EXCESS,
    GROW,
    MARGIN,
    N_STATS,
    SHRINK,
    TILE_QUERIES,
    Codes,
    QuantizedQueries,
    QuantizedRows,
    block_rows,
    closed_thresholds,
)
from nearkin.algorithms.quantization.scaler import (
    CLAMP,
    COLUMN_MULTIPLE,
    Float32Scaler,
    make_scaler,
)
from nearkin.algorithms.rows import sample_rows, sample_size
from nearkin.metrics.base import FLOAT32, Queries, Rows
from nearkin.simd.across import lane_sum, row_bits
from nearkin.simd.byte_ops import add_byte_differences
from nearkin.simd.compiler import kernel, record
from nearkin.simd.cpu import REGISTER_BYTES, TILE_REGISTERS
from nearkin.simd.lanes import absolute, convert, filled, maximum, minimum
from nearkin.simd.loads import aligned_zeros, load, load_column, round_up, store

_PANEL_ROWS = REGISTER_BYTES // 8 * TILE_REGISTERS
_MAX_CODE = 255
_SAMPLE_ROWS = 1024
_NO_SUMS = np.empty(0, np.int32)


@kernel
def _quantize(
    scaled: NDArray[np.float32],
    largest: NDArray[np.float64],
    code_bytes: NDArray[np.int8],
    row_stats: NDArray[np.float32],
) -> None:
    width = scaled.shape[1]
    growth = 1.0 + MARGIN + width * FLOAT32.unit
    for row in range(scaled.shape[0]):
        losses = excesses = filled(np.float32(0), 1, COLUMN_MULTIPLE)
        for column in range(0, width, COLUMN_MULTIPLE):
            values = load(scaled, row * width + column, COLUMN_MULTIPLE)
            inside = minimum(maximum(values, 0.0), _MAX_CODE)
            code = convert(inside + 0.5, np.int32)
            losses = losses + absolute(inside - convert(code, np.float32))
            excesses = excesses + absolute(values - inside)
            store(code_bytes, row * code_bytes.shape[1] + column, convert(code, np.int8))
        # The second term covers the rounding of the row, and of its distances.
        row_stats[row, ERROR] = lane_sum(losses) * growth + MARGIN * _MAX_CODE * width
        row_stats[row, EXCESS] = lane_sum(excesses) * growth if largest[row] < CLAMP else np.inf


@record
class GridQuantizedRows(QuantizedRows):
    """The one panel stat is a row's error."""

    __slots__ = ()

    def set_threshold(self, query_codes: QuantizedQueries, query: int, norm_bound: float) -> None:
        error = query_codes.full_codes.row_stats[query, ERROR]
        query_codes.thresholds[query, 0] = (np.float64(norm_bound) + error) * GROW

    def filter_tile(
        self, query_codes: QuantizedQueries, panel: int, tile: int, scores: NDArray[np.int32]
    ) -> tuple[int, ...]:
        packed_codes = query_codes.full_codes.packed_codes
        depth = self.panels.shape[1]
        stride = packed_codes.shape[1]
        totals = filled(0, TILE_QUERIES, _PANEL_ROWS)
        for word in range(depth):
            rows = load(self.panels, (panel * depth + word) * _PANEL_ROWS, _PANEL_ROWS)
            queries = load_column(packed_codes, tile * stride + word, stride, TILE_QUERIES)
            totals = add_byte_differences(totals, rows, queries)
        sums = convert(totals, np.int32)
        store(scores, tile * _PANEL_ROWS, sums, _PANEL_ROWS)
        errors = load(self.panel_stats, panel * _PANEL_ROWS, _PANEL_ROWS)
        lowers = convert(sums, np.float32) - errors
        return row_bits(lowers <= load_column(query_codes.thresholds, tile * 2, 2, TILE_QUERIES))

    def full_score(
        self, query_codes: QuantizedQueries, query: int, row: int, scores: NDArray[np.int32]
    ) -> int:
        return scores[query, row % _PANEL_ROWS]

    def bounds(
        self, query_codes: QuantizedQueries, query: int, row: int, score: int
    ) -> tuple[float, float]:
        row_stats = query_codes.full_codes.row_stats
        error = row_stats[query, ERROR] + self.row_stats[row, ERROR]
        excess = row_stats[query, EXCESS] + self.row_stats[row, EXCESS]
        return np.float32(score) * SHRINK - error, (np.float32(score) + error + excess) * GROW


def fit_grid_scaler(rows: Rows, params: BuildParams) -> Float32Scaler:
    """Make the scaler whose whole numbers from 0 to 255 span all but the outermost values."""
    sample = np.sort(sample_rows(rows, sample_size(rows, _SAMPLE_ROWS), params.rng()), axis=0)
    trim = len(sample) // 128
    low, high = sample[trim].astype(np.float64), sample[-1 - trim].astype(np.float64)
    step = float((high - low).max()) / _MAX_CODE or 1.0
    spare_steps = np.floor(np.maximum(_MAX_CODE - (high - low) / step, 0.0) / 2)
    return make_scaler(low - spare_steps * step, 1.0 / step, params.metric)


def encode(scaler: Float32Scaler, rows: Rows, multiple: int) -> Codes:
    """Encode a block of rows, padded to a multiple."""
    codes = Codes.zeros(round_up(len(rows), multiple), rows.shape[1], np.int64)
    scaled, largest = scaler.transform(rows)
    _quantize(scaled, largest, codes.packed_codes.view(np.int8), codes.row_stats)
    return codes


class GridQuantizer:
    """Full-width codes on one grid."""

    norm = 1.0

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        n_rows, n_columns = rows.shape
        self.scaler = fit_grid_scaler(rows, params)
        n_panels = -(-n_rows // _PANEL_ROWS)
        self.row_codes: QuantizedRows = GridQuantizedRows(
            aligned_zeros((n_panels, -(-n_columns // 8), _PANEL_ROWS), np.int64),
            aligned_zeros((n_panels, 1, _PANEL_ROWS), np.float32),
            np.empty((0, 0), np.int64),
            np.empty((n_rows, N_STATS), np.float32),
        )

        def fill(block: slice) -> None:
            codes = encode(self.scaler, rows[block], _PANEL_ROWS)
            self.row_codes.row_stats[block] = codes.row_stats[: block.stop - block.start]
            write_panels(self.row_codes.panels, block.start, codes.packed_codes)
            write_panels(self.row_codes.panel_stats, block.start, codes.row_stats[:, [ERROR]])

        run_each(fill, blocks(n_rows, block_rows(n_columns, _PANEL_ROWS)), params.n_jobs)

    def encode_queries(self, queries: Queries) -> QuantizedQueries:
        """Encode a block of queries."""
        codes = encode(self.scaler, queries, TILE_QUERIES)
        thresholds = closed_thresholds(len(codes.row_stats))
        return QuantizedQueries(codes, codes, _NO_SUMS, _NO_SUMS, thresholds)
