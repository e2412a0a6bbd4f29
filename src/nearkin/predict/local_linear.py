"""The local linear fit, as a change in the neighbours' shares.

A weighted ridge regression on the neighbours, read off at the query, is linear in their targets:
row i counts for ``w[i] * (1 + (x[i] - m) @ inv(C + penalty * I) @ (q - m))``, where m and C are the
weighted mean and covariance. So the usual mean or vote finishes the job, on shares that still sum
to 1 but may be negative.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.index.snapshot import Snapshot
from nearkin.index.ties import LeaveOneOutIds, Neighborhoods
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.vote import ClassWeights
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import absolute, filled, maximum
from nearkin.simd.loads import aligned_zeros, load, round_up, store
from nearkin.simd.sums import add_product

_STRIP = 32
_MIN_BLOCK_VALUES, _MAX_BLOCK_VALUES = 1 << 16, 1 << 22
_TOLERANCE = 2.0**-70  # On the squared residual, relative to the first.


def check_linear(snapshot: Snapshot, ridge: object) -> None:
    """Refuse a penalty, or a kind of rows, that the fit cannot take."""
    if not (isinstance(ridge, int | float | np.number) and 1e-6 <= float(ridge) < np.inf):
        raise ValueError(f"ridge must be a finite number from 1e-6 up; got {ridge!r}.")
    if snapshot.config.is_precomputed or not isinstance(snapshot.config.empty_rows, np.ndarray):
        raise ValueError(
            "aggregate='linear' fits a plane to dense rows, and these are sparse or precomputed; "
            "pass X.toarray(), or choose another aggregate."
        )


class _Workspace(NamedTuple):
    by_point: Floats  # (point, column): the neighbours, less their mean.
    by_column: Floats  # Its transpose.
    point_of_entry: NDArray[np.int64]
    weights: Floats  # These two have a value for each point,
    heights: Floats
    residual: Floats  # and the rest for each column.
    direction: Floats
    image: Floats
    slopes: Floats


@inlined
def _combine(matrix: Floats, n_rows: int, n_columns: int, factors: Floats, out: Floats) -> None:
    """Add rows up, each times its factor, in an order that no CPU changes."""
    for column in range(0, n_columns, _STRIP):
        totals = filled(0.0, 1, _STRIP)
        for row in range(n_rows):
            totals = totals + load(matrix, row * matrix.shape[1] + column, _STRIP) * factors[row]
        store(out, column, totals)


@inlined
def _gather(
    points: Floats,
    slots: NDArray[np.int64],
    weights: Floats,
    targets: Floats,
    query: int,
    space: _Workspace,
) -> tuple[int, float]:
    """List the distinct points, less the query; give their number and their largest coordinate."""
    count, previous, largest, high, low = 0, -1, 0.0, 0.0, 0.0
    for entry in range(slots.shape[1]):
        slot = slots[query, entry]
        if weights[query, entry] and slot != previous:
            for column in range(points.shape[1]):
                gap = points[slot, column] - targets[query, column]
                space.by_point[count, column] = gap if gap == gap else 0.0
            for column in range(points.shape[1]):
                largest = maximum(largest, absolute(space.by_point[count, column]))
            count, previous, high, low = count + 1, slot, 0.0, 0.0
        if weights[query, entry]:
            high, low = add_product(high, low, weights[query, entry], 1.0)
            space.weights[count - 1] = maximum(high + low, 0.0)
        space.point_of_entry[entry] = maximum(count - 1, 0)
    return count, largest


@inlined
def _solve(space: _Workspace, count: int, n_columns: int, penalty: float) -> None:
    """Find the slopes by conjugate gradients, which the penalty makes converge in a few steps."""
    by_point, by_column, _, weights, heights, residual, direction, image, slopes = space
    square = 0.0
    for column in range(n_columns):
        slopes[column], direction[column] = 0.0, residual[column]
        square += residual[column] * residual[column]
    enough = square * _TOLERANCE
    for _ in range(4 * count + 8):
        if not square > enough:
            break
        _combine(by_column, n_columns, count, direction, heights)
        for point in range(count):
            heights[point] *= weights[point]
        _combine(by_point, count, n_columns, heights, image)
        curvature = next_square = 0.0
        for column in range(n_columns):
            image[column] += penalty * direction[column]
            curvature += image[column] * direction[column]
        step = square / curvature
        for column in range(n_columns):
            slopes[column] += step * direction[column]
            residual[column] -= step * image[column]
            next_square += residual[column] * residual[column]
        for column in range(n_columns):
            direction[column] = residual[column] + next_square / square * direction[column]
        square = next_square


@kernel
def _tilt(
    points: Floats,
    slots: NDArray[np.int64],
    weights: Floats,
    targets: Floats,
    ridge: float,
    space: _Workspace,
    factors: Floats,
) -> None:
    """Write what each entry's share is multiplied by, where that is not 1."""
    n_columns = points.shape[1]
    for query in range(slots.shape[0]):
        count, largest = _gather(points, slots, weights, targets, query, space)
        if count < 2 or not 2.0**-1000 < largest < np.inf:
            continue
        total = concentration = spread = 0.0
        for point in range(count):
            total += space.weights[point]
        for point in range(count):
            space.weights[point] /= total
            concentration += space.weights[point] * space.weights[point]
        unit = 1.0 / largest
        _combine(space.by_point, count, n_columns, space.weights, space.residual)
        for column in range(n_columns):
            space.residual[column] *= -unit
            space.image[column] = 0.0
        for point in range(count):
            for column in range(n_columns):
                gap = space.by_point[point, column] * unit
                space.image[column] += space.weights[point] * gap * gap
                space.by_point[point, column] = gap + space.residual[column]
            for column in range(n_columns):
                space.by_column[column, point] = space.by_point[point, column]
        for column in range(n_columns):
            spread += space.image[column]
        _solve(space, count, n_columns, ridge * concentration * spread + 2.0**-500)
        _combine(space.by_column, n_columns, count, space.slopes, space.heights)
        for entry in range(slots.shape[1]):
            factors[query, entry] += space.heights[space.point_of_entry[entry]]


class _Layout(NamedTuple):
    points: Floats  # Distinct.
    order: NDArray[np.intp]  # Of each query's entries: by distance, and then by their point.
    slots: NDArray[np.intp]  # The point of each entry, in that order.
    targets: Floats


class Surroundings:
    """A batch of neighbourhoods, with the coordinates that any linear fit on them needs."""

    def __init__(
        self,
        memory: TrainingSet,
        queries: Any,
        selves: LeaveOneOutIds | None,
        neighbors: Neighborhoods,
    ) -> None:
        self.memory, self.queries, self.selves, self.neighbors = (
            memory,
            queries,
            selves,
            neighbors,
        )

    def part(self, some: slice) -> "Surroundings":
        """Narrow to some of the batch."""
        return Surroundings(self.memory, self.queries, self.selves, self.neighbors.part(some))

    def class_factors(self) -> list[ClassWeights]:
        """Give each output's class weights, in which a row that is left out has no part."""
        if self.selves is None:
            return self.memory.class_factors
        return self.memory.factors_without(self.selves.ids[self.neighbors.queries])

    @cached_property
    def _layout(self) -> _Layout:
        snapshot, neighbors = self.memory.voters, self.neighbors
        ids, is_real = neighbors.entries, neighbors.sizes != 0
        if snapshot.groups:
            ids = np.where(ids < 0, snapshot.groups.heads.take(~ids, mode="clip"), ids)
        ids, places = np.unique(np.where(is_real, ids, snapshot.oldest(1)), return_inverse=True)
        coordinates = snapshot.config.space.coordinates
        points = np.ascontiguousarray(coordinates(snapshot.rows_of(ids)) + 0.0)
        # Equally far rows are summed in the order of their contents, never of their ids.
        contents = points.view(f"V{points.strides[0]}")[:, 0]
        _, firsts, ranks = np.unique(contents, return_index=True, return_inverse=True)
        slots = ranks[places].reshape(is_real.shape)
        order = np.lexsort((slots, neighbors.distances))
        targets = np.array(coordinates(self.queries[neighbors.queries]), order="C")
        return _Layout(points[firsts], order, np.take_along_axis(slots, order, 1), targets)

    def tilted(self, shares: Floats, ridge: float) -> Floats:
        """Turn the shares of the leading entries into those of a linear fit.

        The penalty is `ridge` times the weighted mean squared distance, over the effective number
        of distinct neighbours. That frees it of units, and bounds any extrapolation.
        """
        (points, order, slots, targets), width = self._layout, shares.shape[1]
        places, slots = (np.arange(len(order))[:, None], order[:, :width]), slots[:, :width].copy()
        by_entry = np.zeros(order.shape)
        by_entry[:, :width] = shares * self.memory.entry_masses(self.neighbors.entries[:, :width])
        weights = np.ascontiguousarray(by_entry[places])
        factors = np.ones(shares.shape)

        def fit(block: slice) -> None:
            height, breadth = round_up(width, _STRIP), round_up(points.shape[1], _STRIP)
            space = _Workspace(
                aligned_zeros((width, breadth), np.float64),
                aligned_zeros((points.shape[1], height), np.float64),
                np.empty(width, np.int64),
                *aligned_zeros((2, height), np.float64),
                *aligned_zeros((4, breadth), np.float64),
            )
            parts = slots[block], weights[block], targets[block]
            _tilt(points, *parts, float(ridge), space, factors[block])

        n_jobs, values = self.memory.snapshot.config.settings.n_jobs, width * points.shape[1]
        sizes = 1 + _MIN_BLOCK_VALUES // values, 1 + _MAX_BLOCK_VALUES // values
        run_each(fit, balanced_blocks(len(shares), *sizes, n_jobs), n_jobs)
        by_entry[places] = factors
        return shares * by_entry[:, :width]
