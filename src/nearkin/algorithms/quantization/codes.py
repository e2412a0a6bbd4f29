"""Byte codes: how they are stored, and what the VA-file's scan asks of a scalar quantiser.

A row's code is a point near the row, in a scaler's coordinates. By the triangle inequality

    |q - x| >= |code(q) - code(x)| - error(q) - error(x)
    |q - x| <= |code(q) - code(x)| + error(q) + error(x) + excess(q) + excess(x)

where an *error* covers quantisation and all rounding, and an *excess* whatever was clamped away.
"""

from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32, Positions
from nearkin.algorithms.base import Step
from nearkin.algorithms.quantization.scaler import Float32Scaler
from nearkin.algorithms.rows import write_panels
from nearkin.metrics.base import Queries
from nearkin.simd.across import columns_of, lane_sum
from nearkin.simd.byte_ops import add_byte_products
from nearkin.simd.compiler import inlined, kernel, record
from nearkin.simd.cpu import CACHE_LINE, FLOAT32_LANES
from nearkin.simd.lanes import Lanes, convert, filled, lane_numbers
from nearkin.simd.loads import Allocator, aligned_zeros, load, load_square, round_up, store

TILE_QUERIES = 6

# The columns of `row_stats`, for every kind of codes.
STEP = 0  # The value of one unit of the code.
SQUARE = 1  # The code's squared length.
ERROR = 2
EXCESS = 3
BIAS = 3  # `ApproxCodes` give no upper bounds, so they hold this in place of the excess.
N_STATS = 4

# Sixteen float32 roundings, which is more than any formula on the stats makes.
MARGIN = 2.0**-20
GROW, SHRINK = np.float32(1 + MARGIN), np.float32(1 - MARGIN)

# Rows are encoded in blocks of about this many values, which stay in cache.
BLOCK_VALUES = 1 << 18
_SQUARE = 8  # Codes are transposed in squares of this side.


AnyCodes = TypeVar("AnyCodes", bound="Codes")


class Codes(NamedTuple):
    """Byte codes, a row each, padded with zeros to whole cache lines."""

    packed_codes: NDArray[Any]  # The bytes, viewed as the words that one SIMD lane takes.
    row_stats: Floats32

    @classmethod
    def zeros(
        cls, n_rows: int, n_columns: int, word: type, allocate: Allocator = aligned_zeros
    ) -> Self:
        """Allocate codes that are all zero."""
        code_bytes = allocate((n_rows, round_up(n_columns, CACHE_LINE)), np.uint8)
        return cls(code_bytes.view(word), np.zeros((n_rows, N_STATS), np.float32))


def take_codes(codes: AnyCodes, rows: Positions, n_spare: int = 0) -> AnyCodes:
    """Copy some rows' codes, and leave `n_spare` empty rows after them."""
    parts = [aligned_zeros((len(rows) + n_spare, part.shape[1]), part.dtype) for part in codes]
    for source, target in zip(codes, parts, strict=True):
        source.take(rows, axis=0, out=target[: len(rows)], mode="clip")
    return type(codes)(*parts)


def slice_codes(codes: AnyCodes, rows: slice) -> AnyCodes:
    """View a run of rows' codes."""
    return type(codes)(codes.packed_codes[rows], codes.row_stats[rows])


@inlined
def code_product(
    unsigned: NDArray[np.int32], row: int, signed: NDArray[np.int32], other: int
) -> int:
    """Give the dot product of two rows of packed bytes, as an int32 that may have wrapped."""
    width = signed.shape[1]
    dots = filled(np.int32(0), 1, FLOAT32_LANES)
    for word in range(0, width, FLOAT32_LANES):
        left = load(unsigned, row * width + word, FLOAT32_LANES)
        dots = add_byte_products(dots, left, load(signed, other * width + word, FLOAT32_LANES))
    return lane_sum(dots)


class QuantizedQueries(NamedTuple):
    """A block of queries, encoded and padded to whole tiles."""

    panel_codes: Codes  # To compare with the panels, which may hold a PCA projection.
    full_codes: Codes  # To compare with the full-width codes.
    # What a dot product with each starts from, to cancel the offset of the rows' codes.
    panel_sums: NDArray[np.int32]
    full_sums: NDArray[np.int32]
    thresholds: Floats32  # Each query's bound, in the form that a tile compares with.


def closed_thresholds(n_queries: int) -> Floats32:
    """Make thresholds that let nothing through, until `set_threshold` is called."""
    thresholds = np.zeros((n_queries, 2), np.float32)
    thresholds[:, 0] = -np.inf
    return thresholds


class _QuantizedArrays(NamedTuple):
    panels: NDArray[Any]  # (panel, word, row): codes transposed for tiles.
    panel_stats: NDArray[np.float32]  # (panel, stat, row)
    packed_codes: NDArray[Any]  # Full-width codes; empty where the panels are full-width already.
    row_stats: NDArray[np.float32]  # Of each row's full-width code.


@record
class QuantizedRows(_QuantizedArrays):
    """The codes of all the rows, and the tests that a scan makes on them."""

    __slots__ = ()

    def set_threshold(self, query_codes: QuantizedQueries, query: int, norm_bound: float) -> None:
        """Let through, from now on, the rows that may be within `norm_bound` of a query."""
        raise NotImplementedError

    def tile_scores(
        self, query_codes: QuantizedQueries, panel: int, tile: int, height: Lanes
    ) -> Lanes:
        """Compare a panel's codes with those of as many queries as `height` has rows."""
        raise NotImplementedError

    def tile_totals(
        self, query_codes: QuantizedQueries, panel: int, tile: int, scores: Lanes
    ) -> Lanes:
        """Turn a tile's scores into totals that rise with distance, whatever the thresholds."""
        raise NotImplementedError

    def load_totals(self, kept: Floats32, at: int) -> Lanes:
        """Load the totals of one query and one panel."""
        raise NotImplementedError

    def tile_passes(
        self, query_codes: QuantizedQueries, panel: int, tile: int, totals: Lanes
    ) -> tuple[int, ...]:
        """Give a bit for each row of a panel that passes, for each query of a tile."""
        raise NotImplementedError

    def full_score(self, query_codes: QuantizedQueries, query: int, row: int) -> int:
        """Compare a pair's full-width codes, which only panels of narrower ones need."""
        return 0

    def bounds(
        self, query_codes: QuantizedQueries, query: int, row: int, score: int
    ) -> tuple[float, float]:
        """Bound a pair's distance from below and above, given its full-width score."""
        raise NotImplementedError


@kernel
def _transpose_codes(codes: NDArray[Any], panels: NDArray[Any]) -> None:
    """Do what `write_panels` does, several times faster, for codes of whole cache lines."""
    n_panels, depth, panel_rows = panels.shape
    offsets = convert(lane_numbers(_SQUARE), np.int64)
    for panel in range(n_panels):
        for first_word in range(0, depth, _SQUARE):
            for first in range(0, panel_rows, _SQUARE):
                word = first_word
                square = load_square(codes, offsets + (panel * panel_rows + first), first_word)
                for words in columns_of(square):
                    if word < depth:
                        store(panels, (panel * depth + word) * panel_rows + first, words)
                    word += 1


def write_row_codes(
    row_codes: QuantizedRows, block: slice, panel_codes: Codes, full_codes: Codes, stats: Floats32
) -> None:
    """Write the codes of a block of rows, padded to whole panels, with their panel stats."""
    size = block.stop - block.start
    row_codes.row_stats[block] = full_codes.row_stats[:size]
    if len(row_codes.packed_codes):
        row_codes.packed_codes[block] = full_codes.packed_codes[:size]
    panel_rows = row_codes.panels.shape[2]
    own_panels = row_codes.panels[block.start // panel_rows : -(-block.stop // panel_rows)]
    _transpose_codes(panel_codes.packed_codes, own_panels)
    write_panels(row_codes.panel_stats, block.start, stats)


class ScalarQuantizer(Protocol):
    """Encodes the rows once, and then each block of queries."""

    norm: float  # The p of the norm that the codes bound.
    scaler: Float32Scaler
    row_codes: QuantizedRows

    def encoding_steps(self, queries: Queries) -> tuple[QuantizedQueries, list[Step]]:
        """Give a buffer for the codes of a block of queries, and the steps that fill it."""


def block_rows(n_columns: int, panel_rows: int) -> int:
    """Give the number of rows to encode at once, in whole panels."""
    return round_up(max(1, BLOCK_VALUES // n_columns), panel_rows)
