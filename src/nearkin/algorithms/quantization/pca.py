"""PCA: projection on the leading principal axes, so that a few coordinates bound a distance.

A row becomes its coordinates on the axes, and the length of what remains. Two rows are at least as
far apart as their projections are, whichever orthonormal axes are used: good ones only save time.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin._utils.threads import blocks, map_each, single_threaded_blas
from nearkin.algorithms import costs
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.quantization.scaler import COLUMN_MULTIPLE, Float32Scaler, squared_length
from nearkin.algorithms.rows import sample_rows
from nearkin.metrics.base import FLOAT32, Rows
from nearkin.simd.compiler import inlined
from nearkin.simd.lanes import maximum
from nearkin.simd.loads import aligned_zeros, round_up
from nearkin.simd.products import PackedMatrix, multiply

Matrix = NDArray[np.floating[Any]]

MAX_PROJECTED_WIDTH = 256
_WIDTHS = tuple(range(16, MAX_PROJECTED_WIDTH + 1, 16))
_MIN_ROWS = 8192  # On fewer rows, fitting the axes costs more than they save.
_MAX_COLUMNS = 8192  # On more columns, the sample and the axes take too much memory.
_FIT_ROWS = 2048
_TRIAL_ROWS = 1024
_TRIAL_QUERIES = 64
_MAX_EIGH_COLUMNS = 512  # A full eigendecomposition grows with the cube of the columns.
_SPARE_AXES = 16
_PARTS = 4  # A fixed number, so that the rounding does not depend on the number of threads.
# Codes let through the rows whose squared distance is up to this many times the worst one.
_CODE_SLACK = 1.05
_PASSING_EXPONENT = 0.3  # Fitted to the `dense` benchmark.


class Projected(NamedTuple):
    """A projection, and buffers for a block of projected rows."""

    panels: Floats32  # The axes; none if rows are not projected.
    n_axes: int
    values: Floats32
    errors: NDArray[np.float64]  # A bound on the rounding error of each row.


@inlined
def project(scaled: Floats32, n_rows: int, projected: Projected) -> None:
    """Project the first scaled rows."""
    panels, n_axes, values, errors = projected
    multiply(scaled, n_rows, panels, values)
    n_columns = scaled.shape[1]
    # Relative to a row's length: the error of a sum, of all its coordinates, and of its square.
    sum_error = 1.01 * (n_columns + 4) * FLOAT32.unit
    coordinate_error = sum_error * math.sqrt(n_axes)
    square_error = 2.01 * (coordinate_error + sum_error)
    for row in range(n_rows):
        square = squared_length(scaled, row)
        remainder = math.sqrt(maximum(square - squared_length(values, row), 0.0))
        values[row, n_axes] = remainder
        # If squares differ by at most s, their roots differ by at most sqrt(s) and s / root.
        square_slack = square_error * square + n_columns * FLOAT32.tiny
        remainder_error = square_slack / maximum(remainder, math.sqrt(square_slack))
        errors[row] = math.sqrt(coordinate_error**2 * square + remainder_error * remainder_error)


NOT_PROJECTED = Projected(
    np.empty((0, 0, 0), np.float32), 0, np.empty((0, 0), np.float32), np.empty(0)
)


class PCAProjection:
    """A projection to `width` coordinates, the last of which is the remainder's length."""

    def __init__(self, basis: Matrix) -> None:
        self.basis = basis
        self.width = basis.shape[1] + 1
        self._matrix = PackedMatrix(basis, round_up(len(basis), COLUMN_MULTIPLE), self.width)

    def buffers(self, n_rows: int) -> Projected:
        """Allocate the buffers for projecting a multiple of `TILE_ROWS` rows."""
        values = aligned_zeros((n_rows, self._matrix.width), np.float32)
        return Projected(self._matrix.panels, self.width - 1, values, np.empty(n_rows))


def _product(left: Matrix, right: Matrix, n_jobs: int | None) -> Matrix:
    """Multiply two matrices on our own threads."""
    parts = blocks(len(left), -(-len(left) // _PARTS))
    return np.concatenate(map_each(lambda part: left[part] @ right, parts, n_jobs))


def _cholesky_qr(columns: Matrix) -> Matrix:
    """Give nearly orthonormal columns of the same span, faster than Householder QR does."""
    precise = columns.astype(np.float64)
    gram = precise.T @ precise
    gram[np.diag_indices_from(gram)] += 1e-12 * gram.trace() + FLOAT32.tiny
    return columns @ np.linalg.inv(np.linalg.cholesky(gram)).T.astype(np.float32)


def _leading_axes(sample: Matrix, count: int, n_jobs: int | None) -> Matrix:
    """Give the leading principal axes of a sample as columns, by falling variance."""
    lengths = np.sqrt(np.einsum("ij,ij->i", sample, sample))[:, None]
    sample = sample / np.maximum(lengths, max(np.median(lengths), FLOAT32.tiny))  # Clips outliers.
    span = None
    if sample.shape[1] > _MAX_EIGH_COLUMNS:  # One step of subspace iteration shrinks the problem.
        step = _product(sample, sample[: count + _SPARE_AXES].T, n_jobs)
        span = _cholesky_qr(_product(sample.T, step, n_jobs))
        sample = _product(sample, span, n_jobs)
    axes = np.linalg.eigh(sample.T @ sample)[1][:, : -count - 1 : -1]
    return axes if span is None else span @ axes


def _cheapest_width(
    trial: Matrix,
    axes: Matrix,
    widths: list[int],
    n_rows: int,
    n_columns: int,
    speeds: costs.Speeds | None,
    n_jobs: int | None,
) -> int:
    """Give the width that makes a scan cheapest, or 0 if no projection does.

    It counts the pairs that each width lets through, on `trial` rows that the axes were not fitted
    to. A trial query's nearest trial row stands for its worst distance during a scan.
    """
    coordinates = _product(trial, axes, n_jobs)
    squares = np.einsum("ij,ij->i", trial, trial)
    queries, rows = slice(_TRIAL_QUERIES), slice(_TRIAL_QUERIES, None)
    both_squares = squares[queries, None] + squares[rows]
    worst_squares = (both_squares - 2 * trial[queries] @ trial[rows].T).min(axis=1, keepdims=True)
    cycles = {0: costs.code_filter_cycles(n_columns, speeds)}
    # What the axes not yet taken must add to a pair's dot product, for the pair to pass.
    shortfall = (both_squares - worst_squares * _CODE_SLACK) / 2
    for previous_width, width in pairwise([1, *widths]):
        added = coordinates[:, previous_width - 1 : width - 1]
        squares -= np.einsum("ij,ij->i", added, added)
        shortfall -= added[queries] @ added[rows].T
        remainders = np.sqrt(np.maximum(squares, 0))
        passing = np.mean(np.outer(remainders[queries], remainders[rows]) >= shortfall)
        if speeds is None:  # An exact scan of many rows soon has a far smaller worst distance.
            passing *= (_MIN_ROWS / n_rows) ** _PASSING_EXPONENT
        cycles[width] = (
            costs.code_filter_cycles(width, speeds)
            + passing * costs.full_bound_cycles(n_columns, speeds)
            + costs.projection_cycles(n_columns, width, speeds) / costs.expected_queries(n_rows)
        )
    return min(cycles, key=cycles.__getitem__)


def may_project(n_rows: int, n_columns: int, width: int = _WIDTHS[0]) -> bool:
    """Tell whether a projection to some width could pay, on rows of this shape."""
    return n_rows >= _MIN_ROWS and 5 * width <= 3 * n_columns and n_columns <= _MAX_COLUMNS


def _scaled_sample(
    rows: Rows, scaler: Float32Scaler, params: BuildParams, rng: np.random.Generator
) -> Matrix:
    sample = scaler.transform(sample_rows(rows, _FIT_ROWS + _TRIAL_ROWS, rng))
    if params.metric.is_inner_product():  # What the axes keep of a product depends on directions.
        sample /= np.maximum(np.linalg.norm(sample, axis=1, keepdims=True), FLOAT32.tiny)
    return sample


def principal_axes(
    rows: Rows, scaler: Float32Scaler, params: BuildParams, count: int
) -> tuple[Matrix, NDArray[np.float64]]:
    """Give up to `count` leading axes as columns, and the share of the variance along each."""
    sample = _scaled_sample(rows, scaler, params, params.rng())[:, : rows.shape[1]]
    with single_threaded_blas():
        axes = _leading_axes(sample, min(count, len(sample) // 2), params.n_jobs)
        lengths = np.linalg.norm(sample, axis=1, keepdims=True)
        directions = sample / np.maximum(lengths, FLOAT32.tiny)  # So that no outlier dominates.
        return axes, (_product(directions, axes, params.n_jobs) ** 2).mean(axis=0, dtype=float)


def fit_pca(
    rows: Rows,
    scaler: Float32Scaler,
    params: BuildParams,
    choices: tuple[int, ...] = _WIDTHS,
    speeds: costs.Speeds | None = None,
) -> PCAProjection | None:
    """Give the projection that makes a scan cheapest, or None if full-width codes alone do."""
    n_rows, n_columns = rows.shape
    widths = [width for width in choices if may_project(n_rows, n_columns, width)]
    if not widths:
        return None
    rng = params.rng()
    sample = _scaled_sample(rows, scaler, params, rng)
    with single_threaded_blas():
        axes = _leading_axes(sample[:_FIT_ROWS], widths[-1] - 1, params.n_jobs)
        width = _cheapest_width(
            sample[_FIT_ROWS:], axes, widths, n_rows, n_columns, speeds, params.n_jobs
        )
        if not width:
            return None
        # A random rotation evens out the variances, as all of a row's codes share one step.
        rotation = rng.standard_normal((width - 1, width - 1))
        return PCAProjection(np.linalg.qr(axes[:, : width - 1].astype(np.float64) @ rotation)[0])
