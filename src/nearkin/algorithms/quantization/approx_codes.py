"""Rows as byte codes from which distances are estimated, with no guarantee.

Dot-product codes are 7 bits, so that any code can be either operand on any CPU.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32, Positions
from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.base import BuildParams, Step, run_steps
from nearkin.algorithms.costs import REFERENCE_SPEEDS
from nearkin.algorithms.quantization import dot_codes, grid_codes
from nearkin.algorithms.quantization.codes import (
    BIAS,
    ERROR,
    N_STATS,
    SQUARE,
    STEP,
    TILE_QUERIES,
    Codes,
    block_rows,
    code_product,
    take_codes,
)
from nearkin.algorithms.quantization.pca import fit_pca
from nearkin.algorithms.quantization.scaler import (
    CLAMP,
    ScaledRows,
    fit_scaler,
    scaling_step,
    squared_length,
)
from nearkin.metrics.base import Rows
from nearkin.metrics.inner_product import InnerProductSpace
from nearkin.metrics.space import NormSpace, Space
from nearkin.simd.across import lane_sum
from nearkin.simd.byte_ops import (
    DIFFERENCE_LANES,
    DIFFERENCE_WORD,
    add_byte_differences,
    add_byte_products,
)
from nearkin.simd.compiler import inlined, kernel, record
from nearkin.simd.cpu import CACHE_LINE, FLOAT32_LANES, TILE_REGISTERS
from nearkin.simd.lanes import Lanes, convert, filled, maximum, minimum
from nearkin.simd.loads import aligned_zeros, load, load_column, prefetch, round_up, store

_PANEL_WIDTH = FLOAT32_LANES * TILE_REGISTERS
_TILE_ROWS = 6
_LEVELS = 127
# Rounding the matrix moves a squared length by less than this share, which is then no remainder.
_ROUNDING = 0.002

# Part of the model file format: a loaded index makes its codes again with these constants, and
# keeps its stored edges and calibration.
OFFSET = 64
_WIDTHS = (64, 128, 192, 256)
_DEVIATIONS = 2.5
_REMAINDER_AGREEMENT = 0.6  # Beyond the leading axes, near rows still point somewhat alike.


class ByteProjection(NamedTuple):
    """A PCA projection whose axes are rounded to signed bytes, which makes it approximate.

    A single query reads the whole matrix, so it gains most from the matrix being small.
    """

    panels: NDArray[np.int32]  # (panel, word, axis); a word has the bytes of four columns.
    starts: NDArray[np.int32]  # For each axis, what cancels the offset of the codes.
    unit: np.float32
    n_axes: int

    @classmethod
    def of(cls, basis: NDArray[np.floating], offset: int) -> "ByteProjection":
        """Round orthonormal columns, for codes that are `offset` above their values."""
        n_columns, n_axes = basis.shape
        unit = float(np.abs(basis).max(initial=0)) / _LEVELS or 1.0
        shape = round_up(n_axes + 1, _PANEL_WIDTH), round_up(n_columns, CACHE_LINE)
        by_axis = np.zeros(shape, np.int8)
        by_axis[:n_axes, :n_columns] = np.round(basis.T / unit)
        words = by_axis.view(np.int32)[:, : -(-n_columns // 4)]
        by_panel = words.reshape(len(words) // _PANEL_WIDTH, _PANEL_WIDTH, words.shape[1])
        panels = aligned_zeros((len(by_panel), words.shape[1], _PANEL_WIDTH), np.int32)
        panels[:] = by_panel.transpose(0, 2, 1)
        return cls(panels, -offset * by_axis.sum(axis=1, dtype=np.int32), np.float32(unit), n_axes)


@inlined
def _project_tile(
    projection: ByteProjection, codes: Codes, first: int, panel: int, dots: Lanes, points: Floats32
) -> None:
    panels, starts, unit, _ = projection
    depth, stride = panels.shape[1], codes.packed_codes.shape[1]
    dots = dots + load(starts, panel * _PANEL_WIDTH, _PANEL_WIDTH)
    for word in range(depth):
        axes = load(panels, (panel * depth + word) * _PANEL_WIDTH, _PANEL_WIDTH)
        rows = load_column(codes.packed_codes, first * stride + word, stride, dots)
        dots = add_byte_products(dots, rows, axes)
    n_stats = codes.row_stats.shape[1]
    steps = load_column(codes.row_stats, first * n_stats + STEP, n_stats, dots) * unit
    width = points.shape[1]
    store(points, first * width + panel * _PANEL_WIDTH, convert(dots, np.float32) * steps, width)


@inlined
def project_codes(projection: ByteProjection, codes: Codes, n_rows: int, points: Floats32) -> None:
    """Write the first rows' coordinates on the axes, and after them the length of what remains."""
    n_tiled = n_rows - n_rows % _TILE_ROWS
    for panel in range(projection.panels.shape[0]):
        for first in range(0, n_tiled, _TILE_ROWS):
            zeros = filled(np.int32(0), _TILE_ROWS, _PANEL_WIDTH)
            _project_tile(projection, codes, first, panel, zeros, points)
        for row in range(n_tiled, n_rows):
            zero_row = filled(np.int32(0), 1, _PANEL_WIDTH)
            _project_tile(projection, codes, row, panel, zero_row, points)
    for row in range(n_rows):
        rest = codes.row_stats[row, SQUARE] * (1 - _ROUNDING) - squared_length(points, row)
        points[row, projection.n_axes] = math.sqrt(maximum(rest, 0.0))


def has_approx_codes(space: Space) -> bool:
    """Tell whether the codes can estimate a metric: Euclidean, cosine, Manhattan or a product."""
    return isinstance(space, NormSpace | InnerProductSpace) and space.metric.p in (1, 2)


@record
class ApproxCodes(Codes):
    """Codes of rows or of queries, for Euclidean distance.

    Their `ERROR` is a likely one and no bound: a few standard deviations of what rounding does to
    a distance. Their `BIAS` is what the offset adds to a dot product, for this row.
    """

    __slots__ = ()

    def estimate(self, row: int, others: "ApproxCodes", other: int) -> np.float32:
        """Estimate the squared distance from one of these rows to one of `others`."""
        dots = code_product(self.packed_codes, row, others.packed_codes, other)
        stats, other_stats = self.row_stats, others.row_stats
        dot = np.float32(dots) - (stats[row, BIAS] + other_stats[other, BIAS])
        product = dot * stats[row, STEP] * (other_stats[other, STEP] * np.float32(2))
        return stats[row, SQUARE] + other_stats[other, SQUARE] - product

    def prefetch_row(self, row: int) -> None:
        """Start bringing a row's code into the cache."""
        size = self.packed_codes.strides[0]
        for byte in range(row * size, (row + 1) * size, CACHE_LINE):
            prefetch(self.packed_codes, byte)
        prefetch(self.row_stats, row * self.row_stats.strides[0])


@record
class ApproxGridCodes(ApproxCodes):
    """Codes for Manhattan distance."""

    __slots__ = ()

    def estimate(self, row: int, others: ApproxCodes, other: int) -> np.float32:
        width = self.packed_codes.shape[1]
        totals = filled(DIFFERENCE_WORD(0), 1, DIFFERENCE_LANES)
        for word in range(0, width, DIFFERENCE_LANES):
            left = load(self.packed_codes, row * width + word, DIFFERENCE_LANES)
            right = load(others.packed_codes, other * width + word, DIFFERENCE_LANES)
            totals = add_byte_differences(totals, left, right)
        distance = np.float32(lane_sum(totals))
        return distance * distance


class ApproxCodeSet:
    """The codes of some rows for the three stages of a search: routing, search and re-ranking.

    The stages share one or two `parts`. The first part is for Euclidean distance, and may be a PCA
    projection. A second holds the full-width codes if it is, or the grid codes under Manhattan
    distance.
    """

    def __init__(self, parts: Sequence[ApproxCodes]) -> None:
        self.parts = parts
        self.routing_codes = parts[0]  # For scanning IVF lists and their centroids.
        self.rerank_codes = parts[-1]  # For the few best candidates.
        is_manhattan = isinstance(parts[-1], ApproxGridCodes)
        self.search_codes = parts[-1] if is_manhattan else parts[0]  # For the many candidates.

    def take(self, rows: Positions, n_spare: int = 0) -> "ApproxCodeSet":
        """Copy some rows' codes, and leave `n_spare` empty rows after them."""
        return ApproxCodeSet([take_codes(part, rows, n_spare) for part in self.parts])

    @staticmethod
    def concatenate(code_sets: Sequence["ApproxCodeSet"]) -> "ApproxCodeSet":
        """Join the codes of several blocks of rows."""
        parts = []
        for pieces in zip(*(code_set.parts for code_set in code_sets), strict=True):
            packed_codes = np.concatenate([piece.packed_codes for piece in pieces])
            row_stats = np.concatenate([piece.row_stats for piece in pieces])
            parts.append(type(pieces[0])(packed_codes, row_stats))
        return ApproxCodeSet(parts)


@inlined
def _quantize_point(points: Floats32, row: int, codes: ApproxCodes) -> None:
    width = points.shape[1]
    levels = maximum(1, minimum(OFFSET - 1, int(math.sqrt((2**31 - 1) / width)) - OFFSET))
    total = dot_codes.quantize_row(points, row, 0.0, levels, OFFSET, codes, row)
    # Both operands are offset, so each row takes half of the constant term.
    codes.row_stats[row, BIAS] = OFFSET * total + OFFSET * OFFSET * width // 2
    codes.row_stats[row, ERROR] *= _DEVIATIONS / math.sqrt(width)


@kernel
def _encode(
    scaled: ScaledRows,
    zero_row_square: float,
    projection: ByteProjection,
    points: Floats32,
    full_codes: ApproxCodes,
    projected_codes: ApproxCodes,
    n_rows: int,
) -> None:
    """Fill the full-width codes, and those of any projection."""
    for row in range(n_rows):
        _quantize_point(scaled.values, row, full_codes)
    if projection.n_axes:
        project_codes(projection, full_codes, n_rows, points)
    for row in range(n_rows):
        # Under cosine distance, a zero row is at right angles to all.
        extra_square = zero_row_square if scaled.largest[row] >= CLAMP else 0.0
        full_codes.row_stats[row, SQUARE] += extra_square
        if projection.n_axes:  # The parts of two rows beyond the axes count as partly aligned.
            remainder = points[row, projection.n_axes]
            points[row, projection.n_axes] = remainder * math.sqrt(_REMAINDER_AGREEMENT)
            _quantize_point(points, row, projected_codes)
            unshared = (1 - _REMAINDER_AGREEMENT) * remainder * remainder
            projected_codes.row_stats[row, SQUARE] += unshared + extra_square


_NO_PROJECTION = ByteProjection.of(np.empty((0, 0)), OFFSET)


def quantize_points(points: Floats32) -> ApproxCodes:
    """Round points, whose width is a multiple of 16, each to a step of its own."""
    codes = ApproxCodes.zeros(len(points), points.shape[1], np.int32)
    scaled = ScaledRows(points, np.zeros(len(points)))
    _encode(scaled, 0.0, _NO_PROJECTION, points, codes, codes, len(points))
    return codes


class ApproxQuantizer:
    """Encodes rows and queries alike, with a PCA projection too where that saves time."""

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        self.scaler = fit_scaler(rows, params.metric)
        self._n_jobs = params.n_jobs
        pca = fit_pca(rows, self.scaler, params, _WIDTHS, REFERENCE_SPEEDS)
        self._projection = ByteProjection.of(pca.basis, OFFSET) if pca else _NO_PROJECTION
        self._grid = grid_codes.fit_grid_scaler(rows, params) if params.metric.p == 1 else None
        self.routing_width = pca.width if pca else len(self.scaler.center)

    def encoding_steps(
        self, rows: Rows, length: float | None = None
    ) -> tuple[ApproxCodeSet, list[Step]]:
        """Give a buffer for the codes of a block of rows, and the steps that fill it.

        With a `length`, each row is first scaled to that.
        """
        n_rows, n_columns = rows.shape
        scaler = self.scaler._replace(on_unit_rows=True, scale=length) if length else self.scaler
        scaled, scale = scaling_step(scaler, rows)
        full_codes = ApproxCodes.zeros(n_rows, n_columns, np.int32)
        parts, points = [full_codes], scaled.values
        if self._projection.n_axes:
            points = aligned_zeros((n_rows, self.routing_width), np.float32)
            projected_codes = ApproxCodes.zeros(n_rows, self.routing_width, np.int32)
            parts = [projected_codes] if self._grid else [projected_codes, full_codes]
        zero_row_square = min(self.scaler.scale, CLAMP) ** 2 if self.scaler.on_unit_rows else 0.0
        encode = partial(
            _encode, scaled, zero_row_square, self._projection, points, full_codes, parts[0]
        )
        steps: list[Step] = [scale, encode]
        if self._grid:
            error_factor = _DEVIATIONS / n_columns**0.5
            codes, grid_steps = grid_codes.encoding_steps(self._grid, rows, 1, error_factor)
            parts.append(ApproxGridCodes(*codes))
            steps += grid_steps
        return ApproxCodeSet(parts), steps

    def encode(self, rows: Rows) -> ApproxCodeSet:
        """Encode a block of rows."""
        codes, steps = self.encoding_steps(rows)
        run_steps(steps, len(rows))
        return codes

    def encode_all(self, rows: Rows) -> ApproxCodeSet:
        """Encode any number of rows, on all threads."""
        n_rows, n_columns = rows.shape
        parts = []
        for example in self.encode(rows[:1]).parts:
            shape = n_rows, example.packed_codes.shape[1]
            packed_codes = aligned_zeros(shape, example.packed_codes.dtype)
            parts.append(type(example)(packed_codes, aligned_zeros((n_rows, N_STATS), np.float32)))

        def encode(block: slice) -> None:
            for part, piece in zip(parts, self.encode(rows[block]).parts, strict=True):
                part.packed_codes[block] = piece.packed_codes
                part.row_stats[block] = piece.row_stats

        run_each(encode, blocks(n_rows, block_rows(n_columns, TILE_QUERIES)), self._n_jobs)
        return ApproxCodeSet(parts)
