"""Codes of 1, 2 or 4 bits a value, for what remains of a row beyond the centroid of its IVF list.

This is RaBitQ (Gao and Long, 2024), with Max's uniform quantiser for more than one bit. The
residual r of a randomly rotated row is rounded to a code v. With the step |r|^2 / (v.r), the code
gives an unbiased estimate of any product with r. So for a query q and a centroid c,

    |q - c - r|^2  is about  |q - c|^2 + (|r|^2 + 2 step c.v) - 2 step q.v

The first term comes from routing, the second is stored, and the third is a byte product.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.quantization.approx_codes import OFFSET, ApproxCodes, Words
from nearkin.algorithms.quantization.codes import SQUARE, STEP
from nearkin.algorithms.quantization.dot_codes import PANEL_ROWS
from nearkin.simd.across import lane_sum
from nearkin.simd.byte_ops import add_byte_products
from nearkin.simd.compiler import inlined, kernel, record
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.lanes import Lanes, convert, filled, maximum, minimum
from nearkin.simd.loads import aligned_zeros, load, load_column, prefetch, store, store_bytes

WIDTH_MULTIPLE = 32  # So many values fill whole words, whatever their bits.
# By bits, for a Gaussian of variance 1: the best step, and its mean squared error (Max, 1960).
_STEPS = {1: 1.596, 2: 0.9957, 4: 0.3352}
DISTORTIONS = {1: 0.3634, 2: 0.1188, 4: 0.0115}
# Part of the model file format: the nodes of padding, which let any CPU load a last panel whole.
_PADDING = 64
_LANES = 16


@record
class ResidualCodes(NamedTuple):
    """The codes of all the nodes. One word of every node is one row, so tiles need no transposing.

    A word holds 8 / `bits` fields in each of its four bytes. Field f of word w is the word
    ``8 / bits * w + f`` of a byte code.
    """

    words: Words  # (word, node)
    node_stats: Floats32  # (2, node): the step, and the stored term.
    bits: int

    @classmethod
    def forms(cls, n_nodes: int, width: int, bits: int) -> list[tuple[tuple[int, int], type]]:
        """Give the shapes and dtypes of the arrays for so many nodes, each of `width` values."""
        n_padded = n_nodes + _PADDING
        return [((width * bits // 32, n_padded), np.int32), ((2, n_padded), np.float32)]

    @classmethod
    def zeros(cls, n_nodes: int, width: int, bits: int) -> "ResidualCodes":
        """Allocate codes that are all zero."""
        words, node_stats = (aligned_zeros(*form) for form in cls.forms(n_nodes, width, bits))
        return cls(words, node_stats, bits)

    @property
    def width(self) -> int:
        """The number of values in a code."""
        return 32 * len(self.words) // self.bits

    def write_panel(self, first: int, panels: Words, slot: int) -> None:
        stride = self.words.shape[1]
        mask = ((1 << self.bits) - 1) * 0x01010101
        at = slot * panels.shape[1] * PANEL_ROWS
        for word in range(self.words.shape[0]):
            fields = load(self.words, word * stride + first, PANEL_ROWS)
            for shift in range(0, 8, self.bits):
                store(panels, at, (fields >> shift) & mask)
                at += PANEL_ROWS

    def write_products(self, first: int, query: Words, products: Words) -> None:
        stride = self.words.shape[1]
        mask = ((1 << self.bits) - 1) * 0x01010101
        dots, at = filled(np.int32(0), 1, PANEL_ROWS), 0
        for word in range(self.words.shape[0]):
            fields = load(self.words, word * stride + first, PANEL_ROWS)
            for shift in range(0, 8, self.bits):
                own = load_column(query, at, 0, dots)
                dots = add_byte_products(dots, (fields >> shift) & mask, own)
                at += 1
        store(products, 0, dots)

    def write_stats(self, first: int, panel_stats: Floats32, slot: int) -> None:
        stride = self.words.shape[1]
        for stat in range(2):
            values = load(self.node_stats, stat * stride + first, PANEL_ROWS)
            store(panel_stats, (2 * slot + stat) * PANEL_ROWS, values)

    def prefetch_panel(self, first: int) -> None:
        for byte in range(4 * first, 4 * (first + PANEL_ROWS), CACHE_LINE):
            for word in range(self.words.shape[0]):
                prefetch(self.words, word * self.words.strides[0] + byte)
            for stat in range(2):
                prefetch(self.node_stats, stat * self.node_stats.strides[0] + byte)


@inlined
def _values(code_bytes: NDArray[np.int8], row_stats: Floats32, row: int, column: int) -> Lanes:
    """Decode some columns of a byte code."""
    codes = convert(load(code_bytes, row * code_bytes.shape[1] + column, _LANES), np.float32)
    return (codes - OFFSET) * row_stats[row, STEP]


@kernel
def _encode(
    row_bytes: NDArray[np.int8],
    row_stats: Floats32,
    centroid_bytes: NDArray[np.int8],
    centroid_stats: Floats32,
    lists: NDArray[np.int32],
    nodes: NDArray[np.int32],
    relative_step: float,
    square_weight: float,
    unpacked: Words,
    codes: ResidualCodes,
) -> None:
    width, top = 4 * unpacked.shape[0], (1 << codes.bits) - 1
    n_fields = 8 // codes.bits
    for row in range(nodes.shape[0]):
        squares = kept_squares = with_residual = with_centroid = filled(np.float32(0), 1, _LANES)
        for column in range(0, width, _LANES):
            point = _values(row_bytes, row_stats, row, column)
            residual = point - _values(centroid_bytes, centroid_stats, lists[row], column)
            squares, kept_squares = squares + residual * residual, kept_squares + point * point
        square = np.float64(lane_sum(squares))
        scale = 1 / maximum(relative_step * math.sqrt(square / width), 2.0**-100)
        for column in range(0, width, _LANES):
            centroid = _values(centroid_bytes, centroid_stats, lists[row], column)
            residual = _values(row_bytes, row_stats, row, column) - centroid
            levels = convert(minimum(maximum(residual * scale + (top + 1) / 2, 0.0), top), np.int32)
            store_bytes(unpacked, column, convert(levels, np.int8))
            code = convert(levels, np.float32) - top / 2
            with_residual = with_residual + code * residual
            with_centroid = with_centroid + code * centroid
        for word in range(codes.words.shape[0]):
            packed = 0
            for field in range(n_fields):
                packed |= unpacked[word * n_fields + field] << field * codes.bits
            codes.words[word, nodes[row]] = packed
        step = square / lane_sum(with_residual) if square > 0 else 0.0
        # A projected row's `SQUARE` also counts what its projection leaves out.
        left_out = row_stats[row, SQUARE] - lane_sum(kept_squares)
        term = square + left_out + 2 * step * lane_sum(with_centroid)
        codes.node_stats[0, nodes[row]] = step
        codes.node_stats[1, nodes[row]] = term if square_weight else 0.0


def write_residuals(
    codes: ResidualCodes,
    nodes: NDArray[np.int32],
    row_codes: ApproxCodes,
    centroids: ApproxCodes,
    lists: NDArray[np.int32],
) -> None:
    """Encode some `nodes`, given their byte codes and the number of each one's centroid."""
    _encode(
        row_codes.packed_codes.view(np.int8),
        row_codes.row_stats,
        centroids.packed_codes.view(np.int8),
        centroids.row_stats,
        lists,
        nodes,
        _STEPS[codes.bits],
        centroids.square_weight,
        np.empty(codes.width // 4, np.int32),
        codes,
    )
