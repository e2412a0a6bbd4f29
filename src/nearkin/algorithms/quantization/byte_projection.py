"""A PCA projection of byte codes by a matrix of bytes, which is approximate and quick.

A lone query reads the whole matrix, so it gains most from the matrix being small.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.quantization.codes import SQUARE, STEP, Codes
from nearkin.algorithms.quantization.scaler import squared_length
from nearkin.simd.byte_ops import add_byte_products
from nearkin.simd.compiler import inlined
from nearkin.simd.cpu import CACHE_LINE, FLOAT32_LANES, TILE_REGISTERS
from nearkin.simd.lanes import Lanes, convert, filled, maximum
from nearkin.simd.loads import aligned_zeros, load, load_column, round_up, store

_PANEL_WIDTH = FLOAT32_LANES * TILE_REGISTERS
_TILE_ROWS = 6
_LEVELS = 127
# Rounding the matrix moves a squared length by less than this share, which is then no remainder.
_ROUNDING = 0.002


class ByteProjection(NamedTuple):
    """Axes as signed bytes."""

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
        grouped = words.reshape(len(words) // _PANEL_WIDTH, _PANEL_WIDTH, words.shape[1])
        panels = aligned_zeros((len(grouped), words.shape[1], _PANEL_WIDTH), np.int32)
        panels[:] = grouped.transpose(0, 2, 1)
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
