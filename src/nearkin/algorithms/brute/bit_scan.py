"""Brute force for metrics on sets: rows packed 32 columns to a word, and overlaps by popcount."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import DenseRows
from nearkin._utils.threads import blocks, map_each
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    Step,
    as_float64,
    run_query_blocks,
)
from nearkin.algorithms.brute.unfiltered import UnfilteredScan
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.rows import coprime_step, write_panels
from nearkin.metrics.base import Queries, Rows
from nearkin.metrics.binary import Hamming, Matching, SetMetric
from nearkin.simd.across import lowest_bit, row_bits
from nearkin.simd.byte_ops import MAX_COUNTED_WORDS, add_bit_counts, total_bit_counts
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import FLOAT32_LANES, IS_ARM, TILE_REGISTERS
from nearkin.simd.lanes import Lanes, absolute, convert, count_bits, filled, minimum
from nearkin.simd.loads import (
    aligned_zeros,
    cell,
    kernel_rows,
    load,
    load_column,
    load_part,
    round_up,
    store,
)

_PANEL_ROWS = FLOAT32_LANES * TILE_REGISTERS
_TILE_QUERIES = 3 if IS_ARM else 4  # On Arm, a fourth would spill a register.
_MAX_BLOCK = 512  # The most queries in a block; see the `packed_bits` benchmark.
_MIN_BLOCK_WORK = 1 << 21  # In pairs times words; less is not worth a thread.
_BLOCK_VALUES = 1 << 18
_BLOCK_BYTES = 1 << 23

# Float32 counts exactly up to four times this.
_MAX_BITS = 1 << 22
_GROW = 1 + 2.0**-20  # Covers the float32 rounding of a threshold.
_OPEN_THRESHOLD = 4.0  # Lets every row through, as no set metric exceeds 2.


class _PackedSets(NamedTuple):
    words: NDArray[np.int32]
    sizes: NDArray[np.float32]

    @classmethod
    def empty(cls, n_rows: int, depth: int) -> "_PackedSets":
        return cls(np.zeros((n_rows, depth), np.int32), np.zeros(n_rows, np.float32))


class _Workspace(NamedTuple):
    thresholds: NDArray[np.float32]
    overlaps: NDArray[np.int32]


def is_binary(rows: DenseRows) -> NDArray[np.bool_]:
    """Tell which rows hold only zeros and ones."""
    return np.asarray(((rows == 0) | (rows == 1)).all(axis=1))


@kernel
def _pack(rows: Rows, has_bytes: bool, needs_binary: bool, sets: _PackedSets, n_rows: int) -> bool:
    """Pack the first rows into bits. Tell whether `needs_binary` and a value is not 0 or 1."""
    other_values = 0
    for row in range(n_rows):
        size = 0
        for word in range(sets.words.shape[1]):
            bits = 0
            if has_bytes:
                for column in range(4 * word, minimum(4 * word + 4, rows.shape[1])):
                    bits = bits << 8 | int(cell(rows, row, column))
            else:
                values = convert(load_part(rows, row, 32 * word, 32), np.float64)
                bits = row_bits(absolute(values) > 0.0)[0]
                other_values |= bits ^ row_bits(values == 1.0)[0]
            sets.words[row, word] = bits
            size += count_bits(bits)
        sets.sizes[row] = size
    return needs_binary and other_values != 0


@inlined
def _count_shared_bits(
    panels: _PackedSets, panel: int, queries: _PackedSets, tile: int, start: int, zeros: Lanes
) -> Lanes:
    """Count the bits that each pair shares, in as many words from `start` on as a count takes."""
    depth, counts = panels.words.shape[1], zeros
    for word in range(start, minimum(start + MAX_COUNTED_WORDS, depth)):
        rows = load(panels.words, (panel * depth + word) * _PANEL_ROWS, _PANEL_ROWS)
        words = load_column(queries.words, tile * depth + word, depth, zeros)
        counts = add_bit_counts(counts, rows & words)
    return total_bit_counts(counts)


@inlined
def _scan_tile(
    metric: SetMetric,
    panels: _PackedSets,
    n_bits: int,
    panel: int,
    allowed: int,
    queries: _PackedSets,
    tile: int,
    zeros: Lanes,
    collector: Collector,
    workspace: _Workspace,
) -> None:
    """Compare a panel with a tile of queries, and collect the near rows.

    The `zeros` have the shape of the tile.
    """
    thresholds, overlaps = workspace
    first = panel * _PANEL_ROWS
    intersections = _count_shared_bits(panels, panel, queries, tile, 0, zeros)
    for start in range(MAX_COUNTED_WORDS, panels.words.shape[1], MAX_COUNTED_WORDS):
        more = _count_shared_bits(panels, panel, queries, tile, start, zeros)
        intersections = intersections + more
    numerators, denominators = metric.ratio(
        convert(intersections, np.float32),
        load(panels.sizes, first, _PANEL_ROWS),
        load_column(queries.sizes, tile, 1, intersections),
        np.float32(n_bits),
    )
    passes = row_bits(numerators <= load_column(thresholds, tile, 1, intersections) * denominators)
    any_passed = 0
    for passed in passes:
        any_passed |= passed
    if not any_passed & allowed:
        return
    store(overlaps, 0, intersections, _PANEL_ROWS)
    for offset, passed in enumerate(passes):
        query = tile + offset
        passed &= allowed
        while passed:
            slot = lowest_bit(passed)
            passed &= passed - 1
            distance = metric.from_counts(
                np.float64(overlaps[offset, slot]),
                np.float64(panels.sizes[first + slot]),
                np.float64(queries.sizes[query]),
                np.float64(n_bits),
            )
            collector.add(query, distance, first + slot)
            thresholds[query] = minimum(collector.worst_distances[query] * _GROW, _OPEN_THRESHOLD)


@kernel
def _scan(
    metric: SetMetric,
    panels: _PackedSets,
    shape: tuple[int, int],
    panel_step: int,
    queries: _PackedSets,
    collector: Collector,
    workspace: _Workspace,
    n_queries: int,
) -> None:
    n_panels = panels.words.shape[0]
    n_rows, n_bits = shape
    for query in range(n_queries):
        workspace.thresholds[query] = _OPEN_THRESHOLD
    n_tiled = n_queries - n_queries % _TILE_QUERIES
    panel = 0
    for _ in range(n_panels):
        first = panel * _PANEL_ROWS
        allowed = collector.allowed_mask(first, minimum(_PANEL_ROWS, n_rows - first))
        for tile in range(0, n_tiled, _TILE_QUERIES):
            zeros = filled(np.int32(0), _TILE_QUERIES, _PANEL_ROWS)
            _scan_tile(
                metric, panels, n_bits, panel, allowed, queries, tile, zeros, collector, workspace
            )
        for query in range(n_tiled, n_queries):
            zero = filled(np.int32(0), 1, _PANEL_ROWS)
            _scan_tile(
                metric, panels, n_bits, panel, allowed, queries, query, zero, collector, workspace
            )
        panel += panel_step - n_panels * (panel + panel_step >= n_panels)


class BitScan(Algorithm):
    """Exact search on packed bits.

    Under Hamming distance, rows or queries with values other than 0 and 1 cannot be packed. Those
    go to an `UnfilteredScan`.
    """

    name = "brute"

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        super().__init__(rows, params)
        self._unfiltered = UnfilteredScan(rows, params)
        self._has_bytes = params.metric.data is not None
        self._needs_binary = isinstance(params.metric, Hamming)
        self._metric: Any = Matching() if self._needs_binary else type(params.metric)()
        n_rows, n_columns = rows.shape
        self._n_bits = 8 * n_columns if self._has_bytes else n_columns
        n_panels = -(-n_rows // _PANEL_ROWS)
        self._depth = -(-self._n_bits // 32)
        self._panels = _PackedSets(
            aligned_zeros((n_panels, self._depth, _PANEL_ROWS), np.int32),
            aligned_zeros((n_panels * _PANEL_ROWS,), np.float32),
        )
        self._panel_step = coprime_step(n_panels)
        self.min_block = max(_TILE_QUERIES, _MIN_BLOCK_WORK // self._panels.words.size)
        parts = blocks(n_rows, round_up(1 + _BLOCK_VALUES // n_columns, _PANEL_ROWS))
        are_packed = map_each(self._pack_rows, parts, params.n_jobs)
        self._is_packed = self._n_bits <= _MAX_BITS and all(are_packed)

    def _packing_step(self, rows: Rows, n_padded: int) -> tuple[_PackedSets, Step]:
        sets = _PackedSets.empty(n_padded, self._depth)
        return sets, partial(_pack, kernel_rows(rows), self._has_bytes, self._needs_binary, sets)

    def _pack_rows(self, block: slice) -> bool:
        rows = self._rows[block]
        (words, sizes), pack = self._packing_step(rows, round_up(len(rows), _PANEL_ROWS))
        is_packed = not pack(len(rows))
        write_panels(self._panels.words, block.start, words)
        self._panels.sizes[block.start : block.start + len(sizes)] = sizes
        return is_packed

    def steps(self, queries: Queries, collector: Collector) -> list[Step]:
        if not self._is_packed:
            return self._unfiltered.steps(queries, collector)
        sets, pack = self._packing_step(queries, len(queries))
        workspace = _Workspace(
            np.empty(len(queries), np.float32),
            aligned_zeros((_TILE_QUERIES, _PANEL_ROWS), np.int32),
        )
        structure = self._metric, self._panels, (len(self._rows), self._n_bits), self._panel_step
        return [pack, partial(_scan, *structure, sets, collector, workspace)]

    def find(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
        if not self._is_packed:
            return self._unfiltered.find(queries, request)
        are_binary = np.ones(len(queries), bool)

        def search_block(block: Block, collector: Collector) -> None:
            pack, scan = self.steps(as_float64(queries[block]), collector)
            if pack(len(collector.rows)):
                are_binary[block] = is_binary(queries[block])
            scan(len(collector.rows))

        max_block = _BLOCK_BYTES // (9 * self._rows.shape[1] + 16 * request.capacity)
        max_block = min(_MAX_BLOCK, max(_TILE_QUERIES, max_block))
        result = run_query_blocks(
            search_block, len(queries), request, self.min_block, max_block, self._params.n_jobs
        )
        (others,) = np.nonzero(~are_binary)
        if len(others):
            result.fill(others, self._unfiltered.find(queries[others], request.part(others)))
        return result
