"""Projection on orthonormal axes, by which a few coordinates bound the distance of many.

A row becomes its coordinates on the axes, and the length of what remains. Two rows are at least as
far apart as their projections are, whichever axes are used: good ones only save time.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.kernels.across import lane_sum
from nearkin.kernels.compiler import inlined, kernel
from nearkin.kernels.cpu import FLOAT32_LANES, TILE_REGISTERS
from nearkin.kernels.lanes import filled, maximum
from nearkin.kernels.memory import aligned_zeros, load, load_column, round_up, store
from nearkin.metrics.base import FLOAT32
from nearkin.search.frame import PLACED_MULTIPLE

TILE_ROWS = 6
_STRIP_AXES = FLOAT32_LANES * TILE_REGISTERS


@inlined
def _squared_length(matrix: NDArray[np.float32], row: int) -> float:
    squares = filled(np.float32(0), 1, PLACED_MULTIPLE)
    for at in range(row * matrix.shape[1], (row + 1) * matrix.shape[1], PLACED_MULTIPLE):
        values = load(matrix, at, PLACED_MULTIPLE)
        squares = squares + values * values
    return np.float64(lane_sum(squares))


@kernel
def _project(
    placed: NDArray[np.float32],
    strips: NDArray[np.float32],
    n_axes: int,
    projected: NDArray[np.float32],
    errors: NDArray[np.float64],
) -> None:
    n_rows, n_columns = placed.shape
    width = projected.shape[1]
    for strip in range(strips.shape[0]):
        for first in range(0, n_rows, TILE_ROWS):
            totals = filled(np.float32(0), TILE_ROWS, _STRIP_AXES)
            for column in range(n_columns):
                weights = load(strips, (strip * n_columns + column) * _STRIP_AXES, _STRIP_AXES)
                values = load_column(placed, first * n_columns + column, n_columns, TILE_ROWS)
                totals = totals + weights * values
            store(projected, first * width + strip * _STRIP_AXES, totals, width)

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
        n_columns, n_axes = round_up(len(basis), PLACED_MULTIPLE), basis.shape[1]
        self.width = n_axes + 1
        padded = np.zeros((n_columns, round_up(self.width, _STRIP_AXES)))
        padded[: len(basis), :n_axes] = basis
        strips = padded.reshape(n_columns, -1, _STRIP_AXES).transpose(1, 0, 2)
        self._strips = aligned_zeros(strips.shape, np.float32)
        self._strips[:] = strips

    def project(
        self, placed: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
        """Project a multiple of `TILE_ROWS` placed rows, and bound the rounding error of each."""
        projected = aligned_zeros((len(placed), len(self._strips) * _STRIP_AXES), np.float32)
        errors = np.empty(len(placed))
        _project(placed, self._strips, self.width - 1, projected, errors)
        return projected, errors
