"""Rows as byte codes from which distances are estimated, with no guarantee.

Dot-product codes are 7 bits, so that any code can be either operand on any CPU.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32, Positions
from nearkin._utils.threads import blocks, map_each
from nearkin.algorithms.base import BuildParams, Step, run_steps
from nearkin.algorithms.costs import REFERENCE_SPEEDS
from nearkin.algorithms.quantization import dot_codes, grid_codes
from nearkin.algorithms.quantization.codes import (
    BIAS,
    ERROR,
    N_STATS,
    NO_AXES,
    SQUARE,
    STEP,
    TILE_QUERIES,
    Codes,
    block_rows,
    code_product,
    prefetch_rows,
    read_only_codes,
    take_codes,
    transpose_panel,
)
from nearkin.algorithms.quantization.dot_codes import PANEL_ROWS
from nearkin.algorithms.quantization.pca import Matrix, fit_pca
from nearkin.algorithms.quantization.scaler import (
    CLAMP,
    Float32Scaler,
    ScaledRows,
    fit_scaler,
    scaling_step,
    squared_length,
)
from nearkin.metrics.base import Rows
from nearkin.metrics.inner_product import InnerProductSpace
from nearkin.metrics.space import NormSpace, Space
from nearkin.simd.across import columns_of, lane_sum
from nearkin.simd.byte_ops import (
    DIFFERENCE_LANES,
    DIFFERENCE_WORD,
    add_byte_differences,
    add_byte_products,
)
from nearkin.simd.compiler import inlined, kernel, record
from nearkin.simd.cpu import CACHE_LINE, FLOAT32_LANES
from nearkin.simd.lanes import Lanes, convert, filled, maximum, minimum
from nearkin.simd.loads import (
    aligned_zeros,
    load,
    load_column,
    load_fields,
    load_words,
    prefetch,
    round_up,
    store,
)

Result = TypeVar("Result")
Words = NDArray[np.int32]  # Bytes, four to a lane.

_TILE_ROWS = 6
_LEVELS = 127
# Rounding the matrix moves a squared length by less than this share, which is then no remainder.
_ROUNDING = 0.002

# Part of the model file format: these constants give stored codes their meaning, and an index whose
# file holds no codes makes them again with these, and keeps its calibration.
OFFSET = 64
_WIDTHS = (64, 128, 192, 256)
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
        shape = round_up(n_axes + 1, PANEL_ROWS), round_up(n_columns, CACHE_LINE)
        by_axis = np.zeros(shape, np.int8)
        by_axis[:n_axes, :n_columns] = np.round(basis.T / unit)
        words = by_axis.view(np.int32)[:, : -(-n_columns // 4)]
        by_panel = words.reshape(len(words) // PANEL_ROWS, PANEL_ROWS, words.shape[1])
        panels = aligned_zeros((len(by_panel), words.shape[1], PANEL_ROWS), np.int32)
        panels[:] = by_panel.transpose(0, 2, 1)
        return cls(panels, -offset * by_axis.sum(axis=1, dtype=np.int32), np.float32(unit), n_axes)


@inlined
def _project_tile(
    projection: ByteProjection, codes: Codes, first: int, panel: int, dots: Lanes, points: Floats32
) -> None:
    panels, starts, unit, _ = projection
    depth, stride = panels.shape[1], codes.packed_codes.shape[1]
    dots = dots + load(starts, panel * PANEL_ROWS, PANEL_ROWS)
    for word in range(depth):
        axes = load(panels, (panel * depth + word) * PANEL_ROWS, PANEL_ROWS)
        rows = load_column(codes.packed_codes, first * stride + word, stride, dots)
        dots = add_byte_products(dots, rows, axes)
    n_stats = codes.row_stats.shape[1]
    steps = load_column(codes.row_stats, first * n_stats + STEP, n_stats, dots) * unit
    width = points.shape[1]
    store(points, first * width + panel * PANEL_ROWS, convert(dots, np.float32) * steps, width)


@inlined
def project_codes(projection: ByteProjection, codes: Codes, n_rows: int, points: Floats32) -> None:
    """Write the first rows' coordinates on the axes, and after them the length of what remains."""
    n_tiled = n_rows - n_rows % _TILE_ROWS
    for panel in range(projection.panels.shape[0]):
        for first in range(0, n_tiled, _TILE_ROWS):
            zeros = filled(np.int32(0), _TILE_ROWS, PANEL_ROWS)
            _project_tile(projection, codes, first, panel, zeros, points)
        for row in range(n_tiled, n_rows):
            zero_row = filled(np.int32(0), 1, PANEL_ROWS)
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

    Their `BIAS` is what the offset adds to a dot product, for this row. The `ERROR` of full-width
    codes is a true bound, so that an exact search can use them too. It is infinite for a row that
    the scaler clamped.
    """

    __slots__ = ()

    square_weight = 1.0  # What a row's `SQUARE` counts for in an estimate.

    def square_of(self, row: int) -> np.float32:
        """Give a row's `SQUARE` times `square_weight`."""
        return self.row_stats[row, SQUARE]

    def estimate(self, row: int, others: "ApproxCodes", other: int) -> np.float32:
        """Estimate the squared distance from one of these rows to one of `others`."""
        dots = code_product(self.packed_codes, row, others.packed_codes, other)
        stats, other_stats = self.row_stats, others.row_stats
        dot = np.float32(dots) - (stats[row, BIAS] + other_stats[other, BIAS])
        product = dot * stats[row, STEP] * (other_stats[other, STEP] * np.float32(2))
        return self.square_of(row) + other_stats[other, SQUARE] - product

    def total(self, row: int, width: int) -> np.float32:
        """Give the sum of a row's `width` codes, each less the offset."""
        return np.float32(self.row_stats[row, BIAS] / OFFSET - OFFSET * width // 2)

    def write_panel(self, first: int, panels: Words, slot: int) -> None:
        """Make a panel for tiles from the rows from `first` on."""
        transpose_panel(self.packed_codes, first, 0, panels, slot)

    def write_products(self, first: int, query: Words, products: Words) -> None:
        """Multiply the rows of a panel by one query's signed bytes, with no need of the panel."""
        for row in range(0, minimum(PANEL_ROWS, len(self.row_stats) - first), FLOAT32_LANES):
            by_row = filled(np.int32(0), FLOAT32_LANES, FLOAT32_LANES)
            for word in range(0, query.shape[1], FLOAT32_LANES):
                rows = load_words(self.packed_codes, first + row, None, 4 * word, query)
                by_row = add_byte_products(by_row, rows, load(query, word, FLOAT32_LANES))
            sums = filled(np.int32(0), 1, FLOAT32_LANES)
            for column in columns_of(by_row):
                sums = sums + column
            store(products, row, sums)

    def write_stats(self, first: int, panel_stats: Floats32, slot: int) -> None:
        """Write the steps and the squares of the rows of a panel."""
        for row in range(0, minimum(PANEL_ROWS, len(self.row_stats) - first), FLOAT32_LANES):
            stats = load_fields(self.row_stats, first + row, N_STATS, FLOAT32_LANES)
            store(panel_stats, 2 * slot * PANEL_ROWS + row, stats[STEP])
            store(panel_stats, (2 * slot + 1) * PANEL_ROWS + row, stats[SQUARE])

    def prefetch_panel(self, first: int) -> None:
        """Start bringing the rows of a panel into the cache."""
        prefetch_rows(self.packed_codes, first, PANEL_ROWS)
        prefetch_rows(self.row_stats, first, PANEL_ROWS)

    def prefetch_row(self, row: int) -> None:
        """Start bringing a row's code into the cache."""
        prefetch_rows(self.packed_codes, row, 1)
        prefetch(self.row_stats, row * self.row_stats.strides[0])


@record
class ApproxProductCodes(ApproxCodes):
    """Codes of rows for the inner product, in which a row's length plays no part."""

    __slots__ = ()

    square_weight = 0.0

    def square_of(self, row: int) -> np.float32:
        return np.float32(0)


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


@record
class SplitCodes(NamedTuple):
    """The codes of built rows, and in arrays of their own those of the rows inserted later."""

    built: ApproxCodes
    inserted: ApproxCodes

    def locate(self, row: int) -> tuple[ApproxCodes, Any]:
        """Give the codes that hold a row, and its number in them."""
        n_built = self.built.row_stats.shape[0]
        return (
            (self.built, np.uint64(row))
            if row < n_built
            else (self.inserted, np.uint64(row - n_built))
        )

    def estimate(self, row: int, others: ApproxCodes, other: int) -> np.float32:
        codes, number = self.locate(row)
        return codes.estimate(number, others, other)

    def prefetch_row(self, row: int) -> None:
        codes, number = self.locate(row)
        codes.prefetch_row(number)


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

    def take(self, rows: Positions) -> "ApproxCodeSet":
        """Copy some rows' codes."""
        return ApproxCodeSet([take_codes(part, rows) for part in self.parts])

    def zeros_like(self, n_rows: int) -> "ApproxCodeSet":
        """Allocate for so many rows' codes of the same kinds."""
        parts = []
        for part in self.parts:
            arrays = (aligned_zeros((n_rows, one.shape[1]), one.dtype) for one in part)
            parts.append(type(part)(*arrays))
        return ApproxCodeSet(parts)

    def put(self, rows: slice | NDArray[Any], codes: "ApproxCodeSet") -> None:
        """Write the codes of some rows. Any further parts of `codes` are left out."""
        for whole, part in zip(self.parts, codes.parts, strict=False):
            whole.packed_codes[rows], whole.row_stats[rows] = part

    def read_only(self) -> "ApproxCodeSet":
        """View the codes as searches take them."""
        return ApproxCodeSet([read_only_codes(part) for part in self.parts])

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
def _quantize_point(points: Floats32, row: int, noise: float, codes: ApproxCodes) -> None:
    width = points.shape[1]
    levels = maximum(1, minimum(OFFSET - 1, int(math.sqrt((2**31 - 1) / width)) - OFFSET))
    total = dot_codes.quantize_row(points, row, noise, levels, OFFSET, codes, row)
    # Both operands are offset, so each row takes half of the constant term.
    codes.row_stats[row, BIAS] = OFFSET * total + OFFSET * OFFSET * width // 2


@kernel
def _encode(
    scaled: ScaledRows,
    noise: float,
    zero_row_square: float,
    projection: ByteProjection,
    points: Floats32,
    full_codes: ApproxCodes,
    projected_codes: ApproxCodes,
    n_rows: int,
) -> None:
    """Fill the full-width codes, and those of any projection."""
    for row in range(n_rows):
        _quantize_point(scaled.values, row, noise, full_codes)
    if projection.n_axes:
        project_codes(projection, full_codes, n_rows, points)
    for row in range(n_rows):
        # Under cosine distance, a zero row is at right angles to all.
        extra_square = 0.0
        if scaled.largest[row] >= CLAMP:
            extra_square, full_codes.row_stats[row, ERROR] = zero_row_square, np.inf
        full_codes.row_stats[row, SQUARE] += extra_square
        if projection.n_axes:  # The parts of two rows beyond the axes count as partly aligned.
            remainder = points[row, projection.n_axes]
            points[row, projection.n_axes] = remainder * math.sqrt(_REMAINDER_AGREEMENT)
            _quantize_point(points, row, noise, projected_codes)
            unshared = (1 - _REMAINDER_AGREEMENT) * remainder * remainder
            projected_codes.row_stats[row, SQUARE] += unshared + extra_square


_NO_PROJECTION = ByteProjection.of(NO_AXES, OFFSET)


def quantize_points(points: Floats32) -> ApproxCodes:
    """Round points, whose width is a multiple of 16, each to a step of its own."""
    codes = ApproxCodes.zeros(len(points), points.shape[1], np.int32)
    scaled = ScaledRows(points, np.zeros(len(points)))
    _encode(scaled, 0.0, 0.0, _NO_PROJECTION, points, codes, codes, len(points))
    return codes


def cheapest_axes(rows: Rows, scaler: Float32Scaler, params: BuildParams) -> Matrix:
    """Give the axes of the projection that saves a search most time, or `NO_AXES`."""
    pca = fit_pca(rows, scaler, params, _WIDTHS, REFERENCE_SPEEDS)
    return pca.basis[: rows.shape[1]] if pca else NO_AXES


class ApproxQuantizer:
    """Encodes rows and queries alike, and projects them too if it has `axes`."""

    def __init__(
        self, scaler: Float32Scaler, axes: Matrix, grid: Float32Scaler | None, n_jobs: int | None
    ) -> None:
        self.scaler, self.axes, self.grid = scaler, axes, grid
        self._n_jobs = n_jobs
        self._projection = ByteProjection.of(axes, OFFSET)
        n_axes = axes.shape[1]
        self.routing_width = round_up(n_axes + 1, CACHE_LINE) if n_axes else len(scaler.center)

    @classmethod
    def fit(cls, rows: Rows, params: BuildParams, axes: Matrix | None = None) -> "ApproxQuantizer":
        """Fit to some rows. Without `axes`, it takes the cheapest."""
        scaler = fit_scaler(rows, params.metric)
        axes = cheapest_axes(rows, scaler, params) if axes is None else axes
        grid = grid_codes.fit_grid_scaler(rows, params) if params.metric.p == 1 else None
        return cls(scaler, axes, grid, params.n_jobs)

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
            parts = [projected_codes] if self.grid else [projected_codes, full_codes]
        zero_row_square = min(self.scaler.scale, CLAMP) ** 2 if self.scaler.on_unit_rows else 0.0
        errors = self.scaler.length_noise(n_columns), zero_row_square
        encode = partial(_encode, scaled, *errors, self._projection, points, full_codes, parts[0])
        steps: list[Step] = [scale, encode]
        if self.grid:
            codes, grid_steps = grid_codes.encoding_steps(self.grid, rows, 1)
            parts.append(ApproxGridCodes(*codes))
            steps += grid_steps
        return ApproxCodeSet(parts), steps

    def encode(self, rows: Rows) -> ApproxCodeSet:
        """Encode a block of rows."""
        codes, steps = self.encoding_steps(rows)
        run_steps(steps, len(rows))
        return codes

    def map_blocks(
        self, task: Callable[[slice, ApproxCodeSet], Result], rows: Rows, job: str = ""
    ) -> list[Result]:
        """Call `task` on each block of the rows and its codes, on all threads.

        The rows are read in their order, which suits a file.
        """
        slices = blocks(len(rows), block_rows(rows.shape[1], TILE_QUERIES))
        return map_each(lambda one: task(one, self.encode(rows[one])), slices, self._n_jobs, job)

    def encode_all(self, rows: Rows) -> ApproxCodeSet:
        """Encode any number of rows."""
        codes = self.encode(rows[:1]).zeros_like(len(rows))
        self.map_blocks(codes.put, rows)
        return codes.read_only()
