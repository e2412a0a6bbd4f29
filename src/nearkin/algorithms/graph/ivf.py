"""IVF lists: clusters of rows from k-means, scanned by dense int8 products.

They give the build its candidate neighbours, a search its entry points, and both their locality.
Nodes are numbered list by list, and a *span* is a run of nodes within one list.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms.panels import write_panels
from nearkin.algorithms.quantization.approx_codes import (
    OFFSET,
    ApproxCodes,
    quantize_points,
)
from nearkin.algorithms.quantization.codes import BIAS, ERROR, N_STATS, SQUARE, STEP, take_codes
from nearkin.simd.across import first_bits, lowest_bit, row_bits
from nearkin.simd.byte_ops import add_byte_products
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import FLOAT32_LANES, TILE_REGISTERS
from nearkin.simd.lanes import Lanes, convert, filled, maximum, minimum
from nearkin.simd.loads import aligned_zeros, load, load_column, round_up, store
from nearkin.simd.ranking import NO_KEY, TAG_MASK, Keys, empty_keys, insert_key, make_key, score_of

Int64s = NDArray[np.int64]

_PANEL_ROWS = FLOAT32_LANES * TILE_REGISTERS
_TILE_QUERIES = 6
_THRESHOLD = ERROR  # A tile needs no errors, so that column holds each query's score to beat.
MAX_SPAN = 1024  # Where codes cannot tell rows apart, a list may be huge.
_LIST_ROWS = 256
_TRAINING_ROWS_PER_LIST = 24
_TRAINING_ROUNDS = 3


def _as_panels(table: NDArray[Any]) -> NDArray[Any]:
    n_rows, depth = table.shape
    n_padded = round_up(n_rows, _PANEL_ROWS)
    n_whole = n_rows // _PANEL_ROWS * _PANEL_ROWS
    panels = aligned_zeros((n_padded // _PANEL_ROWS, depth, _PANEL_ROWS), table.dtype)
    write_panels(panels, 0, table[:n_whole])
    write_panels(panels, n_whole, table.take(np.arange(n_whole, n_padded), axis=0, mode="clip"))
    return panels


class CodePanels(NamedTuple):
    """Codes transposed for tiles."""

    packed_codes: NDArray[np.int32]  # (panel, word, row)
    row_stats: Floats32

    @classmethod
    def of(cls, codes: ApproxCodes) -> "CodePanels":
        """Transpose codes, repeating the last row to fill the last panel."""
        return cls(_as_panels(codes.packed_codes), _as_panels(codes.row_stats))


@inlined
def _tile_distances(panels: CodePanels, panel: int, tile: ApproxCodes) -> Lanes:
    """Estimate the squared distances from a tile's queries to a panel's rows."""
    depth = panels.packed_codes.shape[1]
    dots = filled(np.int32(0), _TILE_QUERIES, _PANEL_ROWS)
    for word in range(depth):
        rows = load(panels.packed_codes, (panel * depth + word) * _PANEL_ROWS, _PANEL_ROWS)
        queries = load_column(tile.packed_codes, word, depth, _TILE_QUERIES)
        dots = add_byte_products(dots, rows, queries)
    stats, query_stats = panels.row_stats, tile.row_stats
    at = panel * N_STATS * _PANEL_ROWS
    squares = convert(dots, np.float32) - load(stats, at + BIAS * _PANEL_ROWS, _PANEL_ROWS)
    squares = squares - load_column(query_stats, BIAS, N_STATS, _TILE_QUERIES)
    squares = squares * load(stats, at + STEP * _PANEL_ROWS, _PANEL_ROWS)
    squares = squares * (load_column(query_stats, STEP, N_STATS, _TILE_QUERIES) * -2.0)
    squares = squares + load(stats, at + SQUARE * _PANEL_ROWS, _PANEL_ROWS)
    return maximum(squares + load_column(query_stats, SQUARE, N_STATS, _TILE_QUERIES), 0.0)


@kernel
def _scan(
    panels: CodePanels,
    spans: Int64s,
    query_codes: ApproxCodes,
    query_ids: Int64s,
    keys: Keys,
    tile: ApproxCodes,
    scores: Floats32,
) -> None:
    depth = panels.packed_codes.shape[1]
    last = keys.shape[1] - 1
    for span in range(spans.shape[0]):
        start, stop = spans[span, 0], spans[span, 1]
        for first in range(spans[span, 2], spans[span, 3], _TILE_QUERIES):
            for slot in range(_TILE_QUERIES):
                query = query_ids[minimum(first + slot, spans[span, 3] - 1)]
                for word in range(0, depth, FLOAT32_LANES):
                    words = load(query_codes.packed_codes, query * depth + word, FLOAT32_LANES)
                    store(tile.packed_codes, slot * depth + word, words)
                store(
                    tile.row_stats,
                    slot * N_STATS,
                    load(query_codes.row_stats, query * N_STATS, N_STATS),
                )
                is_spare = first + slot >= spans[span, 3]
                tile.row_stats[slot, _THRESHOLD] = (
                    -np.inf if is_spare else score_of(keys[query, last])
                )
            for panel in range(start // _PANEL_ROWS, -(-stop // _PANEL_ROWS)):
                squares = _tile_distances(panels, panel, tile)
                origin = panel * _PANEL_ROWS
                store(scores, 0, squares, _PANEL_ROWS)
                inside = first_bits(stop - origin) & ~first_bits(maximum(start - origin, 0))
                bits = row_bits(
                    squares < load_column(tile.row_stats, _THRESHOLD, N_STATS, _TILE_QUERIES)
                )
                for slot in range(_TILE_QUERIES):
                    passed = bits[slot] & inside
                    if passed:
                        query = query_ids[first + slot]
                        while passed:
                            lane = lowest_bit(passed)
                            passed &= passed - 1
                            insert_key(keys, query, make_key(scores[slot, lane], origin + lane))
                        tile.row_stats[slot, _THRESHOLD] = score_of(keys[query, last])


def scan_spans(
    panels: CodePanels, spans: Int64s, query_codes: ApproxCodes, query_ids: Int64s, keys: Keys
) -> None:
    """Insert the rows of each span into the sorted `keys` of the queries that probe it.

    A row of `spans` holds the span's first row and its end, and then the start and the end of its
    queries in `query_ids`.
    """
    tile = ApproxCodes(
        aligned_zeros((_TILE_QUERIES, panels.packed_codes.shape[1]), np.int32),
        np.empty((_TILE_QUERIES, N_STATS), np.float32),
    )
    scores = aligned_zeros((_TILE_QUERIES, _PANEL_ROWS), np.float32)
    _scan(panels, spans, query_codes, query_ids, keys, tile, scores)


def scan_probed_spans(
    panels: CodePanels, spans: Int64s, probed_spans: Int64s, query_codes: ApproxCodes, keys: Keys
) -> None:
    """Scan, for each query, the `spans` (start, stop) that its row of `probed_spans` lists."""
    # The nearest span goes first, which sets a tight threshold for the others.
    for probes in probed_spans[:, :1], probed_spans[:, 1:]:
        order = np.argsort(probes.astype(np.min_scalar_type(len(spans))), axis=None, kind="stable")
        sizes = np.bincount(probes.ravel())
        (used,) = np.nonzero(sizes)
        ends = np.cumsum(sizes[used])
        table = np.column_stack([spans[used], ends - sizes[used], ends])
        scan_spans(panels, table, query_codes, order // max(probes.shape[1], 1), keys)


def scan_all(
    panels: CodePanels, n_rows: int, query_codes: ApproxCodes, count: int, n_jobs: int | None = 1
) -> Keys:
    """Give the keys of each query's nearest rows, up to `count`."""
    keys = empty_keys(len(query_codes.packed_codes), count)

    def scan(block: slice) -> None:
        spans = np.array([[0, n_rows, 0, block.stop - block.start]])
        scan_spans(panels, spans, query_codes, np.arange(block.start, block.stop), keys)

    run_each(scan, balanced_blocks(len(keys), 1024, 4096, n_jobs), n_jobs)
    # A row whose score overflows is never listed; the first stands in for it.
    return np.where(keys == NO_KEY, keys & ~TAG_MASK, keys)[:, : min(count, n_rows)]


@kernel
def _mean_by_list(
    code_bytes: NDArray[np.int8],
    row_stats: Floats32,
    order: Int64s,
    starts: Int64s,
    means: Floats32,
) -> None:
    for ivf_list in range(means.shape[0]):
        for slot in range(starts[ivf_list], starts[ivf_list + 1]):
            row = order[slot]
            step = row_stats[row, STEP] / np.float32(starts[ivf_list + 1] - starts[ivf_list])
            for column in range(means.shape[1]):
                means[ivf_list, column] += np.float32(code_bytes[row, column] - OFFSET) * step


class Centroids:
    """The mean of each IVF list: the coarse quantiser."""

    def __init__(self, codes: ApproxCodes, width: int, order: Int64s, starts: Int64s) -> None:
        means = aligned_zeros((len(starts) - 1, width), np.float32)
        _mean_by_list(codes.packed_codes.view(np.int8), codes.row_stats, order, starts, means)
        self._means = quantize_points(means)
        self.count = len(means)
        self._panels = CodePanels.of(self._means)

    def order_by_proximity(self) -> None:
        """Renumber the lists along a greedy nearest-neighbour tour, for locality in memory."""
        nearest = self.nearest(self._means, 16) & TAG_MASK
        order = [0]
        unvisited = dict.fromkeys(range(1, self.count))  # An ordered set.
        while unvisited:
            nearby = (ivf_list for ivf_list in nearest[order[-1]] if ivf_list in unvisited)
            chosen = next(nearby, next(iter(unvisited)))
            order.append(chosen)
            del unvisited[chosen]
        self._means = take_codes(self._means, np.array(order))
        self._panels = CodePanels.of(self._means)

    def nearest(self, query_codes: ApproxCodes, count: int, n_jobs: int | None = 1) -> Keys:
        """Give the keys of each query's nearest lists, up to `count`."""
        return scan_all(self._panels, self.count, query_codes, count, n_jobs)


def group_by_list(nearest_lists: Keys) -> tuple[Int64s, Int64s]:
    """Order rows by their nearest list, the most central first; give where each list starts."""
    order = np.argsort((nearest_lists & TAG_MASK) << 32 | nearest_lists >> 32, kind="stable")
    sizes = np.bincount(nearest_lists & TAG_MASK)
    return order, np.concatenate([[0], np.cumsum(sizes[sizes > 0])])


def train_centroids(
    codes: ApproxCodes, width: int, rows: Int64s, rng: np.random.Generator, n_jobs: int | None
) -> Centroids:
    """Run a few rounds of k-means on a sample of some rows."""
    n_rows = len(rows)
    n_lists = -(-n_rows // max(_LIST_ROWS, int(0.35 * n_rows**0.5)))
    sample = take_codes(
        codes, rng.choice(rows, min(n_rows, _TRAINING_ROWS_PER_LIST * n_lists), replace=False)
    )
    centroids = Centroids(sample, width, np.arange(n_lists), np.arange(n_lists + 1))
    for _ in range(_TRAINING_ROUNDS):
        order, starts = group_by_list(centroids.nearest(sample, 1, n_jobs)[:, 0])
        centroids = Centroids(sample, width, order, starts)
    centroids.order_by_proximity()
    return centroids
