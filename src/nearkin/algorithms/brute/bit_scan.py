"""Brute force for metrics on sets: rows packed 32 columns to a word, and overlaps by popcount."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    run_query_blocks,
)
from nearkin.algorithms.brute.unfiltered import UnfilteredScan
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.panels import coprime_step, write_panels
from nearkin.metrics.base import Rows
from nearkin.metrics.binary import Hamming, Matching, SetMetric
from nearkin.simd.across import lowest_bit, row_bits
from nearkin.simd.compiler import kernel
from nearkin.simd.cpu import FLOAT32_LANES, TILE_REGISTERS
from nearkin.simd.lanes import convert, count_bits, filled, minimum
from nearkin.simd.loads import aligned_zeros, load, load_column, round_up, store

_PANEL_ROWS = FLOAT32_LANES * TILE_REGISTERS
_TILE_QUERIES = 4
_MAX_BLOCK = 512
_MIN_BLOCK_WORK = 1 << 21  # In pairs times words; less is not worth a thread.
_BLOCK_VALUES = 1 << 18
_BLOCK_BYTES = 1 << 23

# Float32 counts exactly up to four times this.
_MAX_COLUMNS = 1 << 22
_GROW = 1 + 2.0**-20
_OPEN_THRESHOLD = 4.0  # Lets every row through, as no set metric exceeds 2.


class _PackedSets(NamedTuple):
    words: NDArray[np.int32]
    sizes: NDArray[np.float32]


def _pack(rows: NDArray[Any], multiple: int) -> _PackedSets:
    """Pack rows, with empty ones added up to a multiple."""
    packed = np.zeros((round_up(len(rows), multiple), round_up(rows.shape[1], 32) // 8), np.uint8)
    bits = np.packbits(rows if rows.dtype == bool else rows != 0, axis=1)
    packed[: len(rows), : bits.shape[1]] = bits
    sizes = np.bitwise_count(packed.view(np.uint32)).sum(axis=1, dtype=np.float32)
    return _PackedSets(packed.view(np.int32), sizes)


def is_binary(rows: NDArray[Any]) -> NDArray[np.bool_]:
    """Tell which rows hold only zeros and ones."""
    return np.asarray(((rows == 0) | (rows == 1)).all(axis=1))


@kernel
def _scan(
    metric: SetMetric,
    panels: _PackedSets,
    shape: tuple[int, int],
    panel_step: int,
    queries: _PackedSets,
    collector: Collector,
    thresholds: NDArray[np.float32],
    overlaps: NDArray[np.int32],
) -> None:
    n_panels, depth, _ = panels.words.shape
    n_rows, n_columns = shape
    n_queries = collector.worst_distances.shape[0]
    for visit in range(n_panels):
        panel = visit * panel_step % n_panels
        first = panel * _PANEL_ROWS
        allowed = collector.allowed_mask(first, minimum(_PANEL_ROWS, n_rows - first))
        for tile in range(0, n_queries, _TILE_QUERIES):
            intersections = filled(np.int32(0), _TILE_QUERIES, _PANEL_ROWS)
            for word in range(depth):
                rows = load(panels.words, (panel * depth + word) * _PANEL_ROWS, _PANEL_ROWS)
                intersections = intersections + count_bits(
                    rows & load_column(queries.words, tile * depth + word, depth, _TILE_QUERIES)
                )
            store(overlaps, 0, intersections, _PANEL_ROWS)
            left = load(panels.sizes, first, _PANEL_ROWS)
            right = load_column(queries.sizes, tile, 1, _TILE_QUERIES)
            numerators, denominators = metric.ratio(
                convert(intersections, np.float32), left, right, np.float32(n_columns)
            )
            query = tile
            tile_thresholds = load_column(thresholds, tile, 1, _TILE_QUERIES)
            for passed in row_bits(numerators <= tile_thresholds * denominators):
                passed &= allowed if query < n_queries else 0
                while passed:
                    slot = lowest_bit(passed)
                    passed &= passed - 1
                    overlap = np.float64(overlaps[query - tile, slot])
                    size = np.float64(panels.sizes[first + slot])
                    distance = metric.from_counts(
                        overlap, size, np.float64(queries.sizes[query]), np.float64(n_columns)
                    )
                    collector.add(query, distance, first + slot)
                    thresholds[query] = minimum(
                        collector.worst_distances[query] * _GROW, _OPEN_THRESHOLD
                    )
                query += 1


class BitScan(Algorithm):
    """Exact search on packed bits. Under Hamming, values besides 0 and 1 are measured unpacked."""

    name = "brute"

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        super().__init__(rows, params)
        self._unfiltered = UnfilteredScan(rows, params)
        self._needs_binary = isinstance(params.metric, Hamming)
        self._metric: Any = Matching() if self._needs_binary else params.metric
        n_rows, n_columns = rows.shape
        n_panels = -(-n_rows // _PANEL_ROWS)
        depth = -(-n_columns // 32)
        self._panels = _PackedSets(
            aligned_zeros((n_panels, depth, _PANEL_ROWS), np.int32),
            aligned_zeros((n_panels * _PANEL_ROWS,), np.float32),
        )
        self._panel_step = coprime_step(n_panels)
        self._min_block = max(_TILE_QUERIES, _MIN_BLOCK_WORK // self._panels.words.size)
        self._is_packed = n_columns <= _MAX_COLUMNS
        block_size = round_up(1 + _BLOCK_VALUES // n_columns, _PANEL_ROWS)
        run_each(self._pack_rows, blocks(n_rows, block_size), params.n_jobs)

    def _pack_rows(self, block: slice) -> None:
        rows = self._rows[block]
        if self._is_packed and (not self._needs_binary or is_binary(rows).all()):
            words, sizes = _pack(rows, _PANEL_ROWS)
            write_panels(self._panels.words, block.start, words)
            self._panels.sizes[block.start : block.start + len(sizes)] = sizes
        else:
            self._is_packed = False

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        if not self._is_packed:
            return self._unfiltered.find(queries, request)
        are_binary = np.ones(len(queries), bool)

        def search_block(block: Block, collector: Collector) -> None:
            if self._needs_binary:
                are_binary[block] = is_binary(queries[block])
            sets = _pack(queries[block], _TILE_QUERIES)
            thresholds = np.full(len(sets.sizes), _OPEN_THRESHOLD, np.float32)
            overlaps = aligned_zeros((_TILE_QUERIES, _PANEL_ROWS), np.int32)
            _scan(
                self._metric,
                self._panels,
                self._rows.shape,
                self._panel_step,
                sets,
                collector,
                thresholds,
                overlaps,
            )

        max_block = _BLOCK_BYTES // (3 * self._rows.shape[1] + 16 * request.capacity)
        max_block = min(_MAX_BLOCK, max(_TILE_QUERIES, max_block))
        result = run_query_blocks(
            search_block, len(queries), request, self._min_block, max_block, self._params.n_jobs
        )
        (others,) = np.nonzero(~are_binary)
        if len(others):
            result.fill(others, self._unfiltered.find(queries[others], request.part(others)))
        return result
