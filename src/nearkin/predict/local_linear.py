"""The local linear fit (local regression), as a change in the neighbours' weights.

A weighted ridge regression on the neighbours, read off at the query, is linear in their targets:
row i counts for ``w[i] * (1 + (x[i] - m) @ inv(C + penalty * I) @ (q - m))``, where m and C are the
weighted mean and covariance. So the usual mean or vote finishes the job, on weights that keep
their sum but may be negative.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Floats, Positions
from nearkin._utils.messages import option
from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.index import FrozenIndex, Neighborhoods
from nearkin.simd.compensated_sums import add_product
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import absolute, filled, maximum
from nearkin.simd.loads import aligned_zeros, load, round_up, store

_LANES = 32
_MIN_BLOCK_VALUES, _MAX_BLOCK_VALUES = 1 << 16, 1 << 22
_TOLERANCE = 2.0**-70  # On the squared residual, relative to the first.


def check_ridge(ridge: object) -> float:
    """Refuse a penalty that is too small for the fit to converge."""
    if not (isinstance(ridge, int | float | np.number) and 1e-6 <= float(ridge) < np.inf):
        raise ValueError(f"ridge must be a finite number from 1e-6 up; got {ridge!r}.")
    return float(ridge)


def check_has_coordinates(index: FrozenIndex) -> None:
    """Refuse rows to which no plane can be fitted."""
    if index.space.is_series:
        raise ValueError(
            "aggregate='linear' fits a plane to the columns, which do not line up under "
            "metric='dtw'; choose another aggregate."
        )
    if index.is_precomputed or index.is_sparse:
        raise ValueError(
            f"{option('aggregate', 'linear')} fits a plane to dense rows, and these are sparse or "
            "precomputed; pass X.toarray(), or choose another aggregate."
        )


class Workspace(NamedTuple):
    """The buffers of `fill_factors`. One thread may use them, for any number of queries."""

    by_point: Floats  # (point, column): the neighbours, less their mean.
    by_column: Floats  # Its transpose.
    point_of_entry: NDArray[np.int64]
    # A value for each point.
    weights: Floats
    projections: Floats
    # A value for each column: the vectors of conjugate gradients.
    residual: Floats
    direction: Floats
    product: Floats
    slopes: Floats


@inlined
def _weighted_sum(
    matrix: Floats, n_rows: int, n_columns: int, factors: Floats, out: Floats
) -> None:
    """Add rows up, each times its factor, in an order that no CPU changes."""
    for column in range(0, n_columns, _LANES):
        totals = filled(0.0, 1, _LANES)
        for row in range(n_rows):
            totals = totals + load(matrix, row * matrix.shape[1] + column, _LANES) * factors[row]
        store(out, column, totals)


@inlined
def _gather_points(
    points: Floats,
    slots: NDArray[np.int64],
    weights: Floats,
    queries: Floats,
    query: int,
    work: Workspace,
) -> tuple[int, float]:
    """List the distinct points as offsets from the query. Give their count and largest offset."""
    count = 0
    previous = -1
    largest = high = low = 0.0
    for entry in range(slots.shape[1]):
        slot = slots[query, entry]
        if weights[query, entry] and slot != previous:
            for column in range(points.shape[1]):
                offset = points[slot, column] - queries[query, column]
                work.by_point[count, column] = offset if offset == offset else 0.0
            for column in range(points.shape[1]):
                largest = maximum(largest, absolute(work.by_point[count, column]))
            count += 1
            previous = slot
            high = low = 0.0
        if weights[query, entry]:
            high, low = add_product(high, low, weights[query, entry], 1.0)
            work.weights[count - 1] = maximum(high + low, 0.0)
        work.point_of_entry[entry] = maximum(count - 1, 0)
    return count, largest


@inlined
def _solve(work: Workspace, count: int, n_columns: int, penalty: float) -> None:
    """Find the slopes by conjugate gradients, which the penalty makes converge in a few steps."""
    by_point, by_column, _, weights, projections, residual, direction, product, slopes = work
    square = 0.0
    for column in range(n_columns):
        slopes[column] = 0.0
        direction[column] = residual[column]
        square += residual[column] * residual[column]
    enough = square * _TOLERANCE
    for _ in range(4 * count + 8):
        if not square > enough:
            break
        _weighted_sum(by_column, n_columns, count, direction, projections)
        for point in range(count):
            projections[point] *= weights[point]
        _weighted_sum(by_point, count, n_columns, projections, product)
        curvature = next_square = 0.0
        for column in range(n_columns):
            product[column] += penalty * direction[column]
            curvature += product[column] * direction[column]
        step = square / curvature
        for column in range(n_columns):
            slopes[column] += step * direction[column]
            residual[column] -= step * product[column]
            next_square += residual[column] * residual[column]
        for column in range(n_columns):
            direction[column] = residual[column] + next_square / square * direction[column]
        square = next_square


@kernel
def fill_factors(
    points: Floats,
    slots: NDArray[np.int64],
    weights: Floats,
    queries: Floats,
    ridge: float,
    work: Workspace,
    factors: Floats,
) -> None:
    """Add to `factors`, which start at 1, what each entry's weight is to be multiplied by."""
    n_columns = points.shape[1]
    for query in range(slots.shape[0]):
        count, largest = _gather_points(points, slots, weights, queries, query, work)
        if count < 2 or not 2.0**-1000 < largest < np.inf:
            continue
        total = sum_of_squares = mean_square = 0.0
        for point in range(count):
            total += work.weights[point]
        for point in range(count):
            work.weights[point] /= total
            sum_of_squares += work.weights[point] * work.weights[point]
        unit = 1.0 / largest
        _weighted_sum(work.by_point, count, n_columns, work.weights, work.residual)
        for column in range(n_columns):
            work.residual[column] *= -unit
            work.product[column] = 0.0
        for point in range(count):
            for column in range(n_columns):
                offset = work.by_point[point, column] * unit
                work.product[column] += work.weights[point] * offset * offset
                work.by_point[point, column] = offset + work.residual[column]
            for column in range(n_columns):
                work.by_column[column, point] = work.by_point[point, column]
        for column in range(n_columns):
            mean_square += work.product[column]
        _solve(work, count, n_columns, ridge * sum_of_squares * mean_square + 2.0**-500)
        _weighted_sum(work.by_column, n_columns, count, work.slopes, work.projections)
        for entry in range(slots.shape[1]):
            factors[query, entry] += work.projections[work.point_of_entry[entry]]


class LocalPoints(NamedTuple):
    """The coordinates of a batch's neighbours and queries."""

    points: Floats  # Distinct.
    order: Positions  # Of each query's entries: by distance, and then by their point.
    slots: Positions  # The point of each entry, in that order.
    queries: Floats
    n_jobs: int | None


def local_points(
    index: FrozenIndex, queries: CheckedRows, neighborhoods: Neighborhoods
) -> LocalPoints:
    """Fetch the rows of some neighbourhoods, and of the queries that they belong to."""
    check_has_coordinates(index)
    ids = neighborhoods.entries
    if index.duplicate_sets:
        ids = np.where(ids < 0, index.duplicate_sets.representatives.take(~ids, mode="clip"), ids)
    ids = np.where(neighborhoods.sizes != 0, ids, index.oldest_ids(1))  # Padding takes any row.
    distinct_ids, id_numbers = np.unique(ids, return_inverse=True)
    points = np.ascontiguousarray(index.space.coordinates(index.rows_of(distinct_ids)) + 0.0)
    # Equally far rows are summed in the order of their contents, never of their ids.
    contents = points.view(f"V{points.strides[0]}")[:, 0]
    _, firsts, point_numbers = np.unique(contents, return_index=True, return_inverse=True)
    slots = point_numbers[id_numbers].reshape(ids.shape)
    order = np.lexsort((slots, neighborhoods.distances))
    return LocalPoints(
        points[firsts],
        order,
        np.take_along_axis(slots, order, 1),
        np.array(index.space.coordinates(queries[neighborhoods.queries]), order="C"),
        index.params.n_jobs,
    )


def make_workspace(n_points: int, n_columns: int) -> Workspace:
    """Allocate the buffers for neighbourhoods of up to `n_points` entries."""
    padded_points = round_up(n_points, _LANES)
    padded_columns = round_up(n_columns, _LANES)
    return Workspace(
        aligned_zeros((n_points, padded_columns), np.float64),
        aligned_zeros((n_columns, padded_points), np.float64),
        np.empty(n_points, np.int64),
        *aligned_zeros((2, padded_points), np.float64),
        *aligned_zeros((4, padded_columns), np.float64),
    )


def local_linear_weights(
    local: LocalPoints, weights: Floats, sample_weight: Floats, ridge: float
) -> Floats:
    """Turn the weights of the leading entries into those of a linear fit.

    The penalty is `ridge` times the weighted mean squared distance, over the effective number of
    distinct neighbours. That frees it of units, and bounds any extrapolation.
    """
    n_queries, width = weights.shape
    n_columns = local.points.shape[1]
    in_order = np.arange(n_queries)[:, None], local.order[:, :width]
    slots = local.slots[:, :width].copy()
    by_entry = np.zeros(local.order.shape)
    by_entry[:, :width] = weights * sample_weight[:, :width]
    ordered = np.ascontiguousarray(by_entry[in_order])
    factors = np.ones(weights.shape)

    def fit(block: slice) -> None:
        work = make_workspace(width, n_columns)
        queries = local.queries[block]
        fill_factors(
            local.points, slots[block], ordered[block], queries, ridge, work, factors[block]
        )

    min_block = 1 + _MIN_BLOCK_VALUES // (width * n_columns)
    max_block = 1 + _MAX_BLOCK_VALUES // (width * n_columns)
    run_each(fit, balanced_blocks(n_queries, min_block, max_block, local.n_jobs), local.n_jobs)
    by_entry[in_order] = factors
    return weights * by_entry[:, :width]
