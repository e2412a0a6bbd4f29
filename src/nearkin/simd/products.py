"""Float32 matrix products in which, unlike in BLAS, a row's result is independent of its batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import FLOAT32_LANES, TILE_REGISTERS
from nearkin.simd.lanes import Lanes, filled
from nearkin.simd.loads import aligned_zeros, load, load_column, round_up, store

TILE_ROWS = 3 * TILE_REGISTERS
_MAX_SINGLE_ROWS = 2  # So few are quicker in tiles of their own.
_PANEL_WIDTH = 2 * FLOAT32_LANES  # Narrow panels waste little on padding.


@inlined
def _multiply_tile(
    rows: Floats32, first: int, panels: Floats32, panel: int, totals: Lanes, products: Floats32
) -> None:
    n_columns, width = rows.shape[1], products.shape[1]
    for column in range(n_columns):
        weights = load(panels, (panel * n_columns + column) * _PANEL_WIDTH, _PANEL_WIDTH)
        totals = totals + weights * load_column(rows, first * n_columns + column, n_columns, totals)
    store(products, first * width + panel * _PANEL_WIDTH, totals, width)


@inlined
def multiply(rows: Floats32, n_rows: int, panels: Floats32, products: Floats32) -> None:
    """Multiply the first rows by a `PackedMatrix`. Both arrays are padded to `TILE_ROWS`."""
    for panel in range(panels.shape[0]):
        first = 0
        while n_rows - first > _MAX_SINGLE_ROWS:
            zeros = filled(np.float32(0), TILE_ROWS, _PANEL_WIDTH)
            _multiply_tile(rows, first, panels, panel, zeros, products)
            first += TILE_ROWS
        for row in range(first, n_rows):
            zero_row = filled(np.float32(0), 1, _PANEL_WIDTH)
            _multiply_tile(rows, row, panels, panel, zero_row, products)


@kernel
def _multiply(rows: Floats32, panels: Floats32, products: Floats32) -> None:
    multiply(rows, rows.shape[0], panels, products)


class PackedMatrix:
    """The right-hand matrix of a product, packed into column panels as GEMM kernels do.

    It is padded with zeros to `height` rows and at least `width` columns.
    """

    def __init__(self, matrix: NDArray[Any], height: int, width: int) -> None:
        padded = np.zeros((height, round_up(width, _PANEL_WIDTH)), np.float32)
        padded[: len(matrix), : matrix.shape[1]] = matrix
        panels = padded.reshape(height, -1, _PANEL_WIDTH).transpose(1, 0, 2)
        self.panels = aligned_zeros(panels.shape, np.float32)
        self.panels[:] = panels
        self.width = padded.shape[1]

    def apply(self, rows: Floats32) -> Floats32:
        """Return ``rows @ matrix``, for a multiple of `TILE_ROWS` rows of `height` columns."""
        products = aligned_zeros((len(rows), self.width), np.float32)
        _multiply(rows, self.panels, products)
        return products
