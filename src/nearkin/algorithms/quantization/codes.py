"""Byte codes: how they are stored, and what the VA-file's scan asks of a scalar quantiser.

A row's code is a point near the row, in a scaler's coordinates. By the triangle inequality

    |q - x| >= |code(q) - code(x)| - error(q) - error(x)
    |q - x| <= |code(q) - code(x)| + error(q) + error(x) + excess(q) + excess(x)

where an *error* covers quantisation and all rounding, and an *excess* whatever was clamped away.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32, Positions, read_only
from nearkin.algorithms.base import Step
from nearkin.algorithms.quantization.scaler import Float32Scaler
from nearkin.metrics.base import Queries
from nearkin.simd.across import columns_of, lane_sum
from nearkin.simd.byte_ops import MULTIPLIES_SIGNED_BYTES, add_byte_products
from nearkin.simd.compiler import inlined, kernel, record
from nearkin.simd.cpu import CACHE_LINE, FLOAT32_LANES, REGISTER_BYTES
from nearkin.simd.lanes import Lanes, filled, minimum
from nearkin.simd.loads import (
    Allocator,
    aligned_zeros,
    load,
    load_fields,
    load_words,
    prefetch,
    round_up,
    store,
)
from nearkin.storage.objects import checked_array

TILE_QUERIES = 6
# The threshold that no total passes. Minus infinity would let an equal total through.
CLOSED = np.nan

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


NO_AXES = np.empty((0, 0))
OWN_POSITIONS = read_only(np.empty(0, np.int32))  # The codes are in the order of the rows.

AnyCodes = TypeVar("AnyCodes", bound="Codes")
Tables = TypeVar("Tables", bound=tuple[Any, ...])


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


def take_codes(codes: AnyCodes, rows: Positions) -> AnyCodes:
    """Copy some rows' codes."""
    parts = [aligned_zeros((len(rows), part.shape[1]), part.dtype) for part in codes]
    for source, target in zip(codes, parts, strict=True):
        source.take(rows, axis=0, out=target, mode="clip")
    return type(codes)(*parts)


def read_only_codes(codes: Tables) -> Tables:
    """View codes as read-only, as a mapped file's are, so that one kernel serves both."""
    return type(codes)(
        *(read_only(one.view()) if isinstance(one, np.ndarray) else one for one in codes)
    )


def slice_codes(codes: AnyCodes, rows: slice) -> AnyCodes:
    """View a run of rows' codes."""
    return type(codes)(codes.packed_codes[rows], codes.row_stats[rows])


@inlined
def prefetch_rows(table: NDArray[Any], first: int, count: int) -> None:
    """Start bringing some consecutive rows of a table into the cache."""
    size = table.strides[0]
    for byte in range(first * size, (first + count) * size, CACHE_LINE):
        prefetch(table, byte)


@inlined
def operand_flip(code_rows: NDArray[Any]) -> int:
    """Give what a word of codes is XORed with for a byte product; see `BorrowedCodes`."""
    return 0x80808080 if MULTIPLIES_SIGNED_BYTES and code_rows.itemsize == 1 else 0


@inlined
def code_product(unsigned: NDArray[Any], row: int, signed: NDArray[np.int32], other: int) -> int:
    """Give the dot product of two rows of packed bytes, as an int32 that may have wrapped."""
    dots = filled(np.int32(0), 1, FLOAT32_LANES)
    for byte in range(0, unsigned.shape[1] * unsigned.itemsize, REGISTER_BYTES):
        left = load_words(unsigned, row, 1, byte, signed) ^ operand_flip(unsigned)
        right = load(signed, other * signed.shape[1] + (byte >> 2), FLOAT32_LANES)
        dots = add_byte_products(dots, left, right)
    return lane_sum(dots)


@inlined
def transpose_panel(
    code_rows: NDArray[Any], first: int, flip: int, panels: NDArray[Any], slot: int
) -> None:
    """Make one of `panels` from the codes of the rows from `first` on, each word XOR `flip`."""
    _, depth, panel_rows = panels.shape
    side = REGISTER_BYTES // panels.itemsize
    for row in range(0, minimum(panel_rows, code_rows.shape[0] - first), side):
        for word in range(0, depth, side):
            square = load_words(code_rows, first + row, None, word * panels.itemsize, panels)
            for offset, column in enumerate(columns_of(square)):
                if word + offset < depth:
                    store(panels, (slot * depth + word + offset) * panel_rows + row, column ^ flip)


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
    thresholds[:, 0] = CLOSED
    return thresholds


class BorrowedCodes(NamedTuple):
    """Full-width codes that are held already, so that a VA-file needs no copy of its own.

    They are a graph's, or else the rows themselves, if those are bytes. A CPU that multiplies only
    signed bytes takes such rows 128 lower, which their `offsets` allow for.
    """

    scaler: Float32Scaler
    packed_codes: NDArray[Any]
    offsets: NDArray[np.int32]  # What stands for the value 0 in each column, in a byte product.
    row_stats: Floats32 | None = None  # None for rows of bytes.
    positions: NDArray[np.int32] = OWN_POSITIONS

    def within(self, own: "QuantizedRows") -> "QuantizedRows":
        """Give a quantiser's own tables with these codes among them."""
        row_stats = own.row_stats if self.row_stats is None else self.row_stats
        return own._replace(
            packed_codes=self.packed_codes,
            row_stats=row_stats,
            positions=self.positions,
            makes_panels=not len(own.panels),
        )


class StoredCodes(NamedTuple):
    """What a model file holds of a quantiser."""

    scaler: Float32Scaler
    axes: NDArray[np.floating[Any]]
    tables: Sequence[Any]  # Not checked yet.


def code_tables(
    forms: Sequence[tuple[tuple[int, ...], Any]], stored: StoredCodes | None
) -> list[Any]:
    """Give a table of each shape and dtype: a stored one, or else one of zeros to be filled."""
    if stored is None:
        return [aligned_zeros(shape, dtype) for shape, dtype in forms]
    pairs = zip(stored.tables, forms, strict=True)
    return [checked_array("VA-file", table, dtype, *shape) for table, (shape, dtype) in pairs]


class _QuantizedArrays(NamedTuple):
    panels: NDArray[Any]  # (panel, word, row): codes transposed for tiles.
    panel_stats: NDArray[np.float32]  # (panel, stat, row)
    packed_codes: NDArray[Any]  # Full-width codes; empty where the panels are full-width already.
    row_stats: NDArray[np.float32]  # Of each row's full-width code.
    positions: NDArray[np.int32] = OWN_POSITIONS  # Of the codes' rows, if they are a graph's nodes.
    makes_panels: bool = False  # If so, a scan has one panel of its own, and makes each there.


@record
class QuantizedRows(_QuantizedArrays):
    """The codes of all the rows, and the tests that a scan makes on them."""

    __slots__ = ()

    def write_panel_stats(self, stats: tuple[Lanes, ...], at: int) -> None:
        """Write what a tile needs of one register of rows, given each of their `N_STATS`."""
        raise NotImplementedError

    def is_projected(self) -> bool:
        """Tell whether the panels hold narrower codes, so that a pair needs its `full_score`."""
        return self.packed_codes.shape[0] > 0 and not self.makes_panels

    def word_flip(self) -> int:
        """Give what each word of `packed_codes` is XORed with, in a panel."""
        return 0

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


@inlined
def make_panel(
    row_codes: QuantizedRows,
    packed_codes: NDArray[Any],
    stats: Floats32,
    first: int,
    flip: int,
    panel: int,
) -> None:
    """Write one panel and its stats, from the codes of the rows from `first` on."""
    transpose_panel(packed_codes, first, flip, row_codes.panels, panel)
    _, n_stats, panel_rows = row_codes.panel_stats.shape
    for row in range(0, minimum(panel_rows, stats.shape[0] - first), FLOAT32_LANES):
        fields = load_fields(stats, first + row, N_STATS, FLOAT32_LANES)
        row_codes.write_panel_stats(fields, panel * n_stats * panel_rows + row)


@kernel
def write_panel_codes(row_codes: QuantizedRows, first: int, codes: Codes) -> None:
    """Write the panels of a block of rows from `first` on, whose codes fill whole panels."""
    panel_rows = row_codes.panels.shape[2]
    for row in range(0, codes.row_stats.shape[0], panel_rows):
        panel = (first + row) // panel_rows
        make_panel(row_codes, codes.packed_codes, codes.row_stats, row, 0, panel)


class ScalarQuantizer(Protocol):
    """Encodes the rows once, and then each block of queries."""

    norm: float  # The p of the norm that the codes bound.
    scaler: Float32Scaler
    row_codes: QuantizedRows

    def encoding_steps(self, queries: Queries) -> tuple[QuantizedQueries, list[Step]]:
        """Give a buffer for the codes of a block of queries, and the steps that fill it."""

    def stored(self) -> StoredCodes:
        """Give what makes this quantiser again on the same rows, with no encoding."""


def block_rows(n_columns: int, panel_rows: int) -> int:
    """Give the number of rows to encode at once, in whole panels."""
    return round_up(max(1, BLOCK_VALUES // n_columns), panel_rows)
