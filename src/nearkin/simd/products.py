"""A float32 matrix product in which, unlike in BLAS, a row's result is independent of its batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.simd.compiler import kernel
from nearkin.simd.cpu import FLOAT32_LANES, TILE_REGISTERS
from nearkin.simd.lanes import filled
from nearkin.simd.loads import Allocator, aligned_zeros, load, load_column, round_up, store

TILE_ROWS = 3 * TILE_REGISTERS
_PANEL_WIDTH = 2 * FLOAT32_LANES  # Narrow panels waste little on padding.


@kernel
def _multiply(rows: Floats32, panels: Floats32, products: Floats32) -> None:
    (n_rows, n_columns), width = rows.shape, products.shape[1]
    for panel in range(panels.shape[0]):
        for first in range(0, n_rows, TILE_ROWS):
            totals = filled(np.float32(0), TILE_ROWS, _PANEL_WIDTH)
            for column in range(n_columns):
                weights = load(panels, (panel * n_columns + column) * _PANEL_WIDTH, _PANEL_WIDTH)
                values = load_column(rows, first * n_columns + column, n_columns, TILE_ROWS)
                totals = totals + weights * values
            store(products, first * width + panel * _PANEL_WIDTH, totals, width)


class PackedMatrix:
    """The right-hand matrix of a product, packed into column panels as GEMM kernels do.

    It is padded with zeros to `height` rows and at least `width` columns.
    """

    def __init__(self, matrix: NDArray[Any], height: int, width: int) -> None:
        padded = np.zeros((height, round_up(width, _PANEL_WIDTH)), np.float32)
        padded[: len(matrix), : matrix.shape[1]] = matrix
        panels = padded.reshape(height, -1, _PANEL_WIDTH).transpose(1, 0, 2)
        self._panels = aligned_zeros(panels.shape, np.float32)
        self._panels[:] = panels

    def apply(self, rows: Floats32, allocate: Allocator = aligned_zeros) -> Floats32:
        """Return ``rows @ matrix``, for a multiple of `TILE_ROWS` rows of `height` columns."""
        products = allocate((len(rows), len(self._panels) * _PANEL_WIDTH), np.float32)
        _multiply(rows, self._panels, products)
        return products
