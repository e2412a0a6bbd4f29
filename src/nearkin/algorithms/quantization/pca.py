"""Projection on orthonormal axes, by which a few coordinates bound the distance of many.

A row becomes its coordinates on the axes, and the length of what remains. Two rows are at least as
far apart as their projections are, whichever axes are used: good ones only save time.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.quantization.scaler import PLACED_MULTIPLE
from nearkin.metrics.base import FLOAT32
from nearkin.simd.across import lane_sum
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import filled, maximum
from nearkin.simd.loads import Allocator, aligned_zeros, load, round_up
from nearkin.simd.products import Multiplier


@inlined
def _squared_length(matrix: NDArray[np.float32], row: int) -> float:
    squares = filled(np.float32(0), 1, PLACED_MULTIPLE)
    for at in range(row * matrix.shape[1], (row + 1) * matrix.shape[1], PLACED_MULTIPLE):
        values = load(matrix, at, PLACED_MULTIPLE)
        squares = squares + values * values
    return np.float64(lane_sum(squares))


@kernel
def _add_remainders(
    placed: Floats32, n_axes: int, projected: Floats32, errors: NDArray[np.float64]
) -> None:
    n_rows, n_columns = placed.shape
    # Relative to a row's length: the error of a sum, of all its coordinates, and of its square.
    sum_error = 1.01 * (n_columns + 4) * FLOAT32.unit
    coordinate_error = sum_error * math.sqrt(n_axes)
    square_error = 2.01 * (coordinate_error + sum_error)
    for row in range(n_rows):
        square = _squared_length(placed, row)
        remainder = math.sqrt(maximum(square - _squared_length(projected, row), 0.0))
        projected[row, n_axes] = remainder
        # If squares differ by at most s, their roots differ by at most sqrt(s) and s / root.
        slip = square_error * square + n_columns * FLOAT32.tiny
        remainder_error = slip / maximum(remainder, math.sqrt(slip))
        errors[row] = math.sqrt(coordinate_error**2 * square + remainder_error * remainder_error)


class Axes:
    """A projection to `width` coordinates, the last of which is the remainder's length."""

    def __init__(self, basis: NDArray[np.floating[Any]]) -> None:
        self.width = basis.shape[1] + 1
        self._multiplier = Multiplier(basis, round_up(len(basis), PLACED_MULTIPLE), self.width)

    def project(
        self, placed: Floats32, allocate: Allocator = aligned_zeros
    ) -> tuple[Floats32, NDArray[np.float64]]:
        """Project a multiple of `TILE_ROWS` placed rows, and bound the rounding error of each."""
        projected, errors = self._multiplier.apply(placed, allocate), np.empty(len(placed))
        _add_remainders(placed, self.width - 1, projected, errors)
        return projected, errors
