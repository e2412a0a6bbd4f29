"""Codes that bound Euclidean distance through the int8 dot product.

Each row has a step of its own, so a far outlier costs the other rows no precision.
"""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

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
    SQUARE,
    STEP,
    TILE_QUERIES,
    BorrowedCodes,
    Codes,
    QuantizedQueries,
    QuantizedRows,
    StoredCodes,
    closed_thresholds,
    code_product,
    code_tables,
    operand_flip,
    read_only_codes,
    write_panel_codes,
)
from nearkin.algorithms.quantization.pca import (
    NOT_PROJECTED,
    PCAProjection,
    Projected,
    fit_pca,
    project,
)
from nearkin.algorithms.quantization.scaler import (
    CLAMP,
    COLUMN_MULTIPLE,
    QUICK_SAMPLE_ROWS,
    Float32Scaler,
    fit_scaler,
    make_scaler,
)
from nearkin.algorithms.rows import are_bytes, is_on_disk
from nearkin.metrics.base import FLOAT32, Metric, Queries, Rows
from nearkin.simd.across import lane_max, lane_sum, row_bits
from nearkin.simd.byte_ops import (
    MAX_CODE_BESIDE_WHOLE_BYTES,
    MULTIPLIES_SIGNED_BYTES,
    add_byte_products,
)
from nearkin.simd.compiler import inlined, kernel, record
from nearkin.simd.cpu import CACHE_LINE, FLOAT32_LANES, MAX_UNSIGNED_CODE, TILE_REGISTERS
from nearkin.simd.lanes import Lanes, absolute, convert, filled, maximum, minimum
from nearkin.simd.loads import (
    Allocator,
    Scratch,
    aligned_zeros,
    kernel_rows,
    load,
    load_column,
    round_up,
    store,
    store_bytes,
)
from nearkin.simd.products import TILE_ROWS

PANEL_ROWS = FLOAT32_LANES * TILE_REGISTERS
# Rows' codes are stored unsigned, this far above their value; queries' codes are signed.
OFFSET = (MAX_UNSIGNED_CODE + 1) // 2
# A row's values below this count wholly as error, which keeps squares and products from underflow.
_MIN_ROW = 2.0**-50
# Rows are encoded in blocks of up to these sizes, beside which the Python of a block is little.
_BLOCK_VALUES, _MAX_BLOCK_ROWS = 1 << 21, 8192


@inlined
def _write_stats(
    row_stats: Floats32, row: int, step: np.float32, code_square: int, loss: float, error: float
) -> None:
    square = np.float64(step) * step * code_square
    # The margin on the length covers the rounding of the row, of its loss, and of its distances.
    rounding = MARGIN * (math.sqrt(square) + loss) + _MIN_ROW
    row_stats[row, ERROR] = (loss + rounding + error) * GROW
    row_stats[row, STEP], row_stats[row, SQUARE] = step, square


@kernel
def _describe_byte_rows(
    rows: Rows, center: NDArray[np.int32], on_unit_rows: bool, noise: float, row_stats: Floats32
) -> None:
    """Write the stats of rows that are their own codes, which lose nothing."""
    for row in range(rows.shape[0]):
        square = np.int64(0)
        for column in range(np.uint64(rows.shape[1])):
            code = np.int32(rows[row, column] - center[column])
            square += np.int32(code * code)
        step = 1 / math.sqrt(square) if on_unit_rows and square else 1.0
        _write_stats(row_stats, row, np.float32(step), int(square), 0.0, noise)
        row_stats[row, EXCESS] = np.inf if on_unit_rows and not square else 0.0


@kernel
def _cancel_offsets(
    query_bytes: NDArray[np.int8], offsets: NDArray[np.int32], sums: NDArray[np.int32], n_rows: int
) -> None:
    for row in range(n_rows):
        total = np.int64(0)
        for column in range(np.uint64(offsets.shape[0])):
            total += np.int32(query_bytes[row, column] * offsets[column])
        sums[row] = -total


@inlined
def quantize_row(
    scaled: Floats32, source: int, error: float, levels: int, offset: int, codes: Codes, row: int
) -> int:
    """Round a row to `offset` plus or minus up to `levels` steps, and give the sum of its steps.

    It goes from ``scaled[source]`` to ``codes[row]``. What that loses is added to the `error` that
    the row came with.
    """
    width = scaled.shape[1]
    extremes = filled(np.float32(_MIN_ROW), 1, COLUMN_MULTIPLE)
    for at in range(source * width, (source + 1) * width, COLUMN_MULTIPLE):
        extremes = maximum(extremes, absolute(load(scaled, at, COLUMN_MULTIPLE)))
    step = np.float32(lane_max(extremes) / levels)

    losses = filled(np.float32(0), 1, COLUMN_MULTIPLE)
    sums = squares = filled(np.int32(0), 1, COLUMN_MULTIPLE)
    first_byte = row * codes.packed_codes.strides[0]
    for column in range(0, width, COLUMN_MULTIPLE):
        values = load(scaled, source * width + column, COLUMN_MULTIPLE)
        code = convert(values * (1.0 / step) + (levels + 0.5), np.int32) - levels
        lost = values - convert(code, np.float32) * step
        losses = losses + lost * lost
        sums = sums + code
        squares = squares + code * code
        store_bytes(codes.packed_codes, first_byte + column, convert(code + offset, np.int8))

    loss = math.sqrt(lane_sum(losses) * (1.0 + width * FLOAT32.unit))
    _write_stats(codes.row_stats, row, step, lane_sum(squares), loss, error)
    return int(lane_sum(sums))


@kernel
def _encode(
    scaler: Float32Scaler,
    rows: Rows,
    scaled: Floats32,
    projected: Projected,
    noise: float,
    levels: int,
    offset: int,
    encoded: QuantizedQueries,
    n_rows: int,
) -> None:
    """Encode the first rows, as many at a time as `scaled` holds, so that they stay in cache."""
    panel_codes, full_codes, panel_sums, full_sums, _ = encoded
    for first in range(0, n_rows, scaled.shape[0]):
        count = minimum(scaled.shape[0], n_rows - first)
        for at in range(count):
            largest = scaler.transform_row(rows, first + at, scaled, at)
            full_codes.row_stats[first + at, EXCESS] = 0.0 if largest < CLAMP else np.inf
        for at in range(count):
            total = quantize_row(scaled, at, noise, levels, offset, full_codes, first + at)
            full_sums[first + at] = -OFFSET * total
        if projected.n_axes:
            project(scaled, count, projected)
            for at in range(count):
                error, row = projected.errors[at] + noise, first + at
                total = quantize_row(projected.values, at, error, levels, offset, panel_codes, row)
                panel_sums[row] = -OFFSET * total


@record
class DotQuantizedRows(QuantizedRows):
    """Codes for Euclidean distance.

    A row's panel stats are its step, its error, and its squared length less its squared error.
    """

    __slots__ = ()

    def write_panel_stats(self, stats: tuple[Lanes, ...], at: int) -> None:
        errors = stats[ERROR] * GROW
        store(self.panel_stats, at, stats[STEP])
        store(self.panel_stats, at + PANEL_ROWS, errors)
        store(self.panel_stats, at + 2 * PANEL_ROWS, stats[SQUARE] * SHRINK - errors * errors)

    def word_flip(self) -> int:
        return operand_flip(self.packed_codes)

    def excess_of(self, row: int) -> np.float32:
        """Give a row's excess. A graph's codes have none, as their error includes it."""
        return np.float32(0) if self.positions.shape[0] else self.row_stats[row, EXCESS]

    def set_threshold(self, query_codes: QuantizedQueries, query: int, norm_bound: float) -> None:
        row_stats = query_codes.panel_codes.row_stats
        radius = (np.float64(norm_bound) + row_stats[query, ERROR]) * GROW
        query_codes.thresholds[query, 0] = (
            radius * radius - np.float64(row_stats[query, SQUARE]) * SHRINK
        )
        query_codes.thresholds[query, 1] = 2.0 * radius

    def tile_scores(
        self, query_codes: QuantizedQueries, panel: int, tile: int, height: Lanes
    ) -> Lanes:
        packed_codes = query_codes.panel_codes.packed_codes
        sums = query_codes.panel_sums
        depth = self.panels.shape[1]
        stride = packed_codes.shape[1]
        dots = filled(np.int32(0), 1, PANEL_ROWS) + load_column(sums, tile, 1, height)
        for word in range(depth):
            rows = load(self.panels, (panel * depth + word) * PANEL_ROWS, PANEL_ROWS)
            queries = load_column(packed_codes, tile * stride + word, stride, height)
            dots = add_byte_products(dots, rows, queries)
        return dots

    def tile_totals(
        self, query_codes: QuantizedQueries, panel: int, tile: int, scores: Lanes
    ) -> Lanes:
        row_stats = query_codes.panel_codes.row_stats
        at = panel * 3 * PANEL_ROWS
        query_steps = load_column(row_stats, tile * N_STATS + STEP, N_STATS, scores) * -2.0
        products = convert(scores, np.float32) * load(self.panel_stats, at, PANEL_ROWS)
        return products * query_steps + load(self.panel_stats, at + 2 * PANEL_ROWS, PANEL_ROWS)

    def load_totals(self, kept: Floats32, at: int) -> Lanes:
        return load(kept, at, PANEL_ROWS)

    def tile_passes(
        self, query_codes: QuantizedQueries, panel: int, tile: int, totals: Lanes
    ) -> tuple[int, ...]:
        # |q - x|^2 <= (radius + error(x))^2, with the terms in q alone on the right.
        diameters = load_column(query_codes.thresholds, tile * 2 + 1, 2, totals)
        gaps = totals - diameters * load(self.panel_stats, (3 * panel + 1) * PANEL_ROWS, PANEL_ROWS)
        return row_bits(gaps <= load_column(query_codes.thresholds, tile * 2, 2, totals))

    def full_score(self, query_codes: QuantizedQueries, query: int, row: int) -> int:
        product = code_product(self.packed_codes, row, query_codes.full_codes.packed_codes, query)
        # Both terms may have wrapped around; their sum fits.
        return int(np.int32(product + query_codes.full_sums[query]))

    def bounds(
        self, query_codes: QuantizedQueries, query: int, row: int, score: int
    ) -> tuple[float, float]:
        row_stats = query_codes.full_codes.row_stats
        squares = row_stats[query, SQUARE] + self.row_stats[row, SQUARE]
        product = (
            np.float32(score) * row_stats[query, STEP] * (self.row_stats[row, STEP] * np.float32(2))
        )
        error = row_stats[query, ERROR] + self.row_stats[row, ERROR]
        excess = row_stats[query, EXCESS] + self.excess_of(row)
        lower = math.sqrt(maximum(squares * SHRINK - product, np.float32(0))) - error
        return lower, math.sqrt(squares * GROW - product) + error + excess


def _fit_code_scaler(rows: Rows, metric: Metric) -> Float32Scaler:
    """Fit a scaler. Under it, a row of bytes stays whole numbers, or multiples of one step."""
    scaler = fit_scaler(rows, metric, QUICK_SAMPLE_ROWS)
    if not are_bytes(rows):
        return scaler
    center = scaler.center[: rows.shape[1]].round()
    return make_scaler(center * (not metric.on_unit_rows), 1.0, metric)


class DotQuantizer:
    """Makes full-width codes of the rows, unless they are bytes or such codes are `borrowed`.

    Where it saves time, it also makes narrower codes on the leading principal axes. The tiles then
    filter on those, and only the pairs that pass are compared at full width.
    """

    norm = 2.0
    rows_class = DotQuantizedRows

    def __init__(
        self,
        rows: Rows,
        params: BuildParams,
        may_project: bool = True,
        borrowed: BorrowedCodes | None = None,
        stored: StoredCodes | None = None,
    ) -> None:
        n_rows, self._n_columns = rows.shape
        # With more columns, fewer levels keep a dot product inside int32.
        self._levels = max(1, min(127, math.isqrt((2**31 - 1) // self._n_columns)))
        self.pca: PCAProjection | None = None
        if known := stored or borrowed:
            self.scaler = known.scaler
        else:
            self.scaler = _fit_code_scaler(rows, params.metric)
        if stored:
            self.pca = PCAProjection(stored.axes) if stored.axes.size else None
        elif may_project and not (borrowed or is_on_disk(rows)):
            # Rows are left on disk to save memory, and a projection needs a second set of codes.
            self.pca = fit_pca(rows, self.scaler, params)
        self._borrowed = borrowed = borrowed or self._own_bytes(rows)

        n_panels = 0 if borrowed and not self.pca else -(-n_rows // PANEL_ROWS)
        depth = -(-(self.pca.width if self.pca else self._n_columns) // 4)
        n_full = n_rows if self.pca and not borrowed else 0
        has_stats = borrowed is not None and borrowed.row_stats is not None
        forms = [
            ((n_panels, depth, PANEL_ROWS), np.int32),
            ((n_panels, 3, PANEL_ROWS), np.float32),
            ((n_full, round_up(self._n_columns, CACHE_LINE) // 4), np.int32),
            ((0 if has_stats else n_rows, N_STATS), np.float32),
        ]
        own = self.rows_class(*code_tables(forms, stored))
        if not (stored or has_stats):
            self._fill(own, rows, params.n_jobs)
        self._own = read_only_codes(own)
        self.row_codes: QuantizedRows = borrowed.within(self._own) if borrowed else self._own

    def _own_bytes(self, rows: Rows) -> BorrowedCodes | None:
        """Take rows of bytes as their own codes. A query's codes must then be smaller."""
        if not are_bytes(rows):
            return None
        most = min(MAX_CODE_BESIDE_WHOLE_BYTES, (2**31 - 1) // (255 * self._n_columns))
        self._levels = max(1, min(self._levels, most))
        shift = 128 * (rows.dtype == np.int8) - 128 * MULTIPLIES_SIGNED_BYTES
        offsets = self.scaler.center[: self._n_columns].astype(np.int32) + shift
        return BorrowedCodes(self.scaler, rows, offsets)

    def _fill(self, own: QuantizedRows, rows: Rows, n_jobs: int | None) -> None:
        scratch = Scratch(), Scratch()
        center = self.scaler.center.astype(np.int32) if self._borrowed else None
        noise = self.scaler.length_noise(self._n_columns)

        def encode(block: slice) -> None:
            part, size = rows[block], block.stop - block.start
            if center is not None:
                on_unit_rows = self.scaler.on_unit_rows
                _describe_byte_rows(part, center, on_unit_rows, noise, own.row_stats[block])
            if not len(own.panels):
                return
            encoded, steps = self._steps(part, PANEL_ROWS, OFFSET, *(one.array for one in scratch))
            run_steps(steps, size)
            if center is None:
                own.row_stats[block] = encoded.full_codes.row_stats[:size]
            if len(own.packed_codes):
                own.packed_codes[block] = encoded.full_codes.packed_codes[:size]
            write_panel_codes(own, block.start, self.for_panels(encoded))

        size = round_up(min(_MAX_BLOCK_ROWS, 1 + _BLOCK_VALUES // self._n_columns), PANEL_ROWS)
        run_each(encode, blocks(len(rows), size), n_jobs)

    def for_panels(self, encoded: QuantizedQueries) -> Codes:
        """Give the codes of a block of rows that go into panels."""
        return encoded.panel_codes

    def stored(self) -> StoredCodes:
        """Give what makes this quantiser again on the same rows, with no encoding."""
        return StoredCodes(self.scaler, self.pca.basis if self.pca else NO_AXES, self._own[:4])

    def encoding_steps(self, queries: Queries) -> tuple[QuantizedQueries, list[Step]]:
        """Give a buffer for the codes of a block of queries, and the steps that fill it."""
        encoded, steps = self._steps(queries, TILE_QUERIES, 0)
        if self._borrowed:
            query_bytes = encoded.full_codes.packed_codes.view(np.int8)
            offsets = self._borrowed.offsets
            steps.append(partial(_cancel_offsets, query_bytes, offsets, encoded.full_sums))
        return encoded, steps

    def _steps(
        self,
        rows: Rows,
        multiple: int,
        offset: int,
        allocate_full: Allocator = aligned_zeros,
        allocate_narrow: Allocator = aligned_zeros,
    ) -> tuple[QuantizedQueries, list[Step]]:
        """Give the buffers and the steps that encode a block. Rows have an `offset`; queries 0."""
        n_padded = round_up(len(rows), multiple)
        levels = min(self._levels, offset - 1) if offset else self._levels
        panel_codes = full_codes = Codes.zeros(n_padded, self._n_columns, np.int32, allocate_full)
        panel_sums = full_sums = np.zeros(n_padded, np.int32)
        projected = NOT_PROJECTED
        if self.pca:
            projected = self.pca.buffers(TILE_ROWS)
            width = projected.values.shape[1]
            panel_codes = Codes.zeros(n_padded, width, np.int32, allocate_narrow)
            panel_sums = np.zeros(n_padded, np.int32)
        for codes in panel_codes, full_codes:  # A reused buffer may hold other rows there.
            codes.packed_codes[len(rows) :] = 0
        thresholds = closed_thresholds(n_padded)
        encoded = QuantizedQueries(panel_codes, full_codes, panel_sums, full_sums, thresholds)
        scaled = aligned_zeros((TILE_ROWS, len(self.scaler.center)), np.float32)
        noise = self.scaler.length_noise(self._n_columns)
        given = self.scaler, kernel_rows(rows), scaled, projected, noise, levels, offset
        return encoded, [partial(_encode, *given, encoded)]
