"""What the two kinds of byte codes have in common: their storage, and what a scan asks of them.

A row's code is a point near the row, in the coordinates of a frame. By the triangle inequality

    |q - x| >= |code(q) - code(x)| - error(q) - error(x)
    |q - x| <= |code(q) - code(x)| + error(q) + error(x) + excess(q) + excess(x)

where an *error* covers quantisation and all rounding, and an *excess* whatever was clamped away.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.quantization.scaler import Float32Scaler
from nearkin.metrics.base import Queries
from nearkin.simd.compiler import record
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.loads import aligned_zeros, round_up

TILE_QUERIES = 6

# The columns of `Codes.row_stats`.
ERROR, EXCESS, STEP, SQUARE = range(4)

# Sixteen float32 roundings, which is more than any formula on the facts makes.
MARGIN = 2.0**-20
GROW, SHRINK = np.float32(1 + MARGIN), np.float32(1 - MARGIN)

# Rows are encoded in blocks of about this many values, which stay in cache.
BLOCK_VALUES = 1 << 18


class Codes(NamedTuple):
    """Byte codes, a row each, padded with zeros to whole cache lines."""

    packed_codes: NDArray[Any]  # The bytes, in the groups that one lane takes.
    row_stats: NDArray[np.float32]
    sums: NDArray[np.int32]  # What a dot product with these codes starts from.

    @classmethod
    def zeros(cls, n_rows: int, n_columns: int, word: type) -> "Codes":
        """Make room for codes."""
        packed_codes: NDArray[Any] = aligned_zeros(
            (n_rows, round_up(n_columns, CACHE_LINE)), np.uint8
        ).view(word)
        return cls(packed_codes, np.zeros((n_rows, 4), np.float32), np.zeros(n_rows, np.int32))

    def part(self, rows: slice) -> "Codes":
        """View some of the rows."""
        return Codes(self.packed_codes[rows], self.row_stats[rows], self.sums[rows])


class QuantizedQueries(NamedTuple):
    """A block of queries, encoded and padded to whole tiles."""

    first: Codes  # For the panels.
    second: Codes  # For the full-width codes, where the panels hold principal axes.
    thresholds: NDArray[np.float32]  # Each query's reach, in the form that a tile compares with.

    @classmethod
    def of(cls, first: Codes, second: Codes) -> "QuantizedQueries":
        """Wrap encoded queries, for which nothing passes until they are aimed."""
        thresholds = np.zeros((len(first.packed_codes), 2), np.float32)
        thresholds[:, 0] = -np.inf
        return cls(first, second, thresholds)


class _QuantizedArrays(NamedTuple):
    panels: NDArray[Any]  # (panel, word, row): codes transposed for tiles.
    panel_stats: NDArray[np.float32]  # (panel, fact, row)
    packed_codes: NDArray[Any]  # Full-width codes; empty where the panels are full-width already.
    row_stats: NDArray[np.float32]  # Of each row's full-width code.


@record
class QuantizedRows(_QuantizedArrays):
    """The codes of all the rows."""

    __slots__ = ()

    def set_threshold(self, query_codes: QuantizedQueries, query: int, norm_bound: float) -> None:
        """Let through, from now on, the rows that may be within `norm_bound` of a query."""
        raise NotImplementedError

    def filter_tile(
        self, query_codes: QuantizedQueries, panel: int, tile: int, scores: NDArray[np.int32]
    ) -> tuple[int, ...]:
        """Give a bit for each row of a panel that passes, for each query of a tile."""
        raise NotImplementedError

    def full_score(
        self, query_codes: QuantizedQueries, query: int, row: int, scores: NDArray[np.int32]
    ) -> int:
        """Compare a pair's full-width codes, or look up what `filter_tile` left in `scores`."""
        raise NotImplementedError

    def bounds(
        self, query_codes: QuantizedQueries, query: int, row: int, score: int
    ) -> tuple[float, float]:
        """Bound a pair's distance from below and above, given its full-width score."""
        raise NotImplementedError


class ScalarQuantizer(Protocol):
    """Encodes the rows once, and then each block of queries."""

    norm: float  # The p of the norm that the codes bound.
    scaler: Float32Scaler
    row_codes: QuantizedRows

    def encode_queries(self, queries: Queries) -> QuantizedQueries:
        """Encode a block of queries."""


def block_rows(n_columns: int, panel_rows: int) -> int:
    """Give the number of rows to encode at once, in whole panels."""
    return round_up(max(1, BLOCK_VALUES // n_columns), panel_rows)
