"""Codes that bound Manhattan distance through sums of absolute byte differences.

Differences only mean something on a shared grid, so all rows and columns have one step.
"""

from functools import partial

import numpy as np

from nearkin._utils.arrays import Floats32
from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.base import BuildParams, Step, run_steps
from nearkin.algorithms.quantization.codes import (
    ERROR,
    EXCESS,
    GROW,
    MARGIN,
    N_STATS,
    NO_AXES,
    SHRINK,
    TILE_QUERIES,
    BorrowedCodes,
    Codes,
    QuantizedQueries,
    QuantizedRows,
    StoredCodes,
    block_rows,
    closed_thresholds,
    code_tables,
    read_only_codes,
    write_panel_codes,
)
from nearkin.algorithms.quantization.scaler import (
    CLAMP,
    COLUMN_MULTIPLE,
    Float32Scaler,
    ScaledRows,
    make_scaler,
    scaling_step,
)
from nearkin.algorithms.rows import are_bytes, sample_rows, sample_size
from nearkin.metrics.base import FLOAT32, Metric, Queries, Rows
from nearkin.simd.across import lane_sum, row_bits
from nearkin.simd.byte_ops import DIFFERENCE_LANES, DIFFERENCE_WORD, add_byte_differences
from nearkin.simd.compiler import kernel, record
from nearkin.simd.cpu import TILE_REGISTERS
from nearkin.simd.lanes import Lanes, absolute, convert, filled, maximum, minimum
from nearkin.simd.loads import load, load_column, round_up, store, store_bytes

_PANEL_ROWS = DIFFERENCE_LANES * TILE_REGISTERS
_MAX_CODE = 255
_SAMPLE_ROWS = 1024
_NO_SUMS = np.empty(0, np.int32)


@kernel
def _quantize(scaled_rows: ScaledRows, codes: Codes, n_rows: int) -> None:
    scaled, largest = scaled_rows
    row_stats = codes.row_stats
    width = scaled.shape[1]
    growth = 1.0 + MARGIN + width * FLOAT32.unit
    for row in range(n_rows):
        first_byte = row * codes.packed_codes.strides[0]
        losses = excesses = filled(np.float32(0), 1, COLUMN_MULTIPLE)
        for column in range(0, width, COLUMN_MULTIPLE):
            values = load(scaled, row * width + column, COLUMN_MULTIPLE)
            inside = minimum(maximum(values, 0.0), _MAX_CODE)
            code = convert(inside + 0.5, np.int32)
            losses = losses + absolute(inside - convert(code, np.float32))
            excesses = excesses + absolute(values - inside)
            store_bytes(codes.packed_codes, first_byte + column, convert(code, np.int8))
        # The second term covers the rounding of the row, and of its distances.
        row_stats[row, ERROR] = lane_sum(losses) * growth + MARGIN * _MAX_CODE * width
        row_stats[row, EXCESS] = lane_sum(excesses) * growth if largest[row] < CLAMP else np.inf


@record
class GridQuantizedRows(QuantizedRows):
    """Codes for Manhattan distance. A row's only panel stat is its error."""

    __slots__ = ()

    def write_panel_stats(self, stats: tuple[Lanes, ...], at: int) -> None:
        store(self.panel_stats, at, stats[ERROR])

    def set_threshold(self, query_codes: QuantizedQueries, query: int, norm_bound: float) -> None:
        error = query_codes.full_codes.row_stats[query, ERROR]
        query_codes.thresholds[query, 0] = (np.float64(norm_bound) + error) * GROW

    def tile_scores(
        self, query_codes: QuantizedQueries, panel: int, tile: int, height: Lanes
    ) -> Lanes:
        packed_codes = query_codes.full_codes.packed_codes
        depth = self.panels.shape[1]
        stride = packed_codes.shape[1]
        totals = filled(DIFFERENCE_WORD(0), height, _PANEL_ROWS)
        for word in range(depth):
            rows = load(self.panels, (panel * depth + word) * _PANEL_ROWS, _PANEL_ROWS)
            queries = load_column(packed_codes, tile * stride + word, stride, height)
            totals = add_byte_differences(totals, rows, queries)
        return convert(totals, np.int32)

    def tile_totals(
        self, query_codes: QuantizedQueries, panel: int, tile: int, scores: Lanes
    ) -> Lanes:
        errors = load(self.panel_stats, panel * _PANEL_ROWS, _PANEL_ROWS)
        return convert(scores, np.float32) - errors

    def load_totals(self, kept: Floats32, at: int) -> Lanes:
        return load(kept, at, _PANEL_ROWS)

    def tile_passes(
        self, query_codes: QuantizedQueries, panel: int, tile: int, totals: Lanes
    ) -> tuple[int, ...]:
        return row_bits(totals <= load_column(query_codes.thresholds, tile * 2, 2, totals))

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


def encoding_steps(scaler: Float32Scaler, rows: Rows, multiple: int) -> tuple[Codes, list[Step]]:
    """Give a buffer for a block's codes, padded to a multiple, and the steps that fill it."""
    codes = Codes.zeros(round_up(len(rows), multiple), rows.shape[1], DIFFERENCE_WORD)
    scaled, scale = scaling_step(scaler, rows)
    return codes, [scale, partial(_quantize, scaled, codes)]


def _scaler_for_bytes(rows: Rows, metric: Metric) -> Float32Scaler:
    """Give the scaler under which a row's code is its bytes, as `load_words` gives them."""
    scaler = make_scaler(np.zeros(rows.shape[1]), 1.0, metric)
    scaler.center[:] = np.iinfo(rows.dtype).min  # The padding too, which int8 loads as 128.
    return scaler


class GridQuantizer:
    """Makes codes of the rows, all on one grid, unless they are bytes or codes are `borrowed`."""

    norm = 1.0

    def __init__(
        self,
        rows: Rows,
        params: BuildParams,
        borrowed: BorrowedCodes | None = None,
        stored: StoredCodes | None = None,
    ) -> None:
        n_rows, n_columns = rows.shape
        has_stats = borrowed is not None
        if not borrowed and are_bytes(rows):
            borrowed = BorrowedCodes(_scaler_for_bytes(rows, params.metric), rows, _NO_SUMS)
        known = borrowed or stored
        self.scaler = known.scaler if known else fit_grid_scaler(rows, params)
        n_panels = 0 if borrowed else -(-n_rows // _PANEL_ROWS)
        depth = -(-n_columns // np.dtype(DIFFERENCE_WORD).itemsize)
        forms = [
            ((n_panels, depth, _PANEL_ROWS), DIFFERENCE_WORD),
            ((n_panels, 1, _PANEL_ROWS), np.float32),
            ((0, 0), DIFFERENCE_WORD),
            ((0 if has_stats else n_rows, N_STATS), np.float32),
        ]
        own = GridQuantizedRows(*code_tables(forms, stored))

        def fill(block: slice) -> None:
            codes, steps = encoding_steps(self.scaler, rows[block], _PANEL_ROWS)
            run_steps(steps, block.stop - block.start)
            own.row_stats[block] = codes.row_stats[: block.stop - block.start]
            if n_panels:
                write_panel_codes(own, block.start, codes)

        if not (stored or has_stats):
            run_each(fill, blocks(n_rows, block_rows(n_columns, _PANEL_ROWS)), params.n_jobs)
        self._own = read_only_codes(own)
        self.row_codes: QuantizedRows = borrowed.within(self._own) if borrowed else self._own

    def stored(self) -> StoredCodes:
        """Give what makes this quantiser again on the same rows, with no encoding."""
        return StoredCodes(self.scaler, NO_AXES, self._own[:4])

    def encoding_steps(self, queries: Queries) -> tuple[QuantizedQueries, list[Step]]:
        """Give a buffer for the codes of a block of queries, and the steps that fill it."""
        codes, steps = encoding_steps(self.scaler, queries, TILE_QUERIES)
        thresholds = closed_thresholds(len(codes.row_stats))
        return QuantizedQueries(codes, codes, _NO_SUMS, _NO_SUMS, thresholds), steps
