"""IVF lists: clusters of rows from k-means, scanned by dense int8 products.

The build finds each node's candidate neighbours in them, and a search its entry points or, with no
graph, all its candidates. Nodes are numbered list by list, so near nodes are near in memory. A
*span* is a run of nodes within one list.

Where the lists are many, their centroids are themselves divided into *coarse lists*. A row then
meets only the centroids of its nearest coarse lists, which keeps the build close to linear.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32, Int32s, Int64s, read_only
from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms.base import Step, run_steps
from nearkin.algorithms.graph.span_scan import scanning_step, whole_scan_step
from nearkin.algorithms.quantization.approx_codes import OFFSET, ApproxCodes, quantize_points
from nearkin.algorithms.quantization.codes import STEP, read_only_codes, slice_codes, take_codes
from nearkin.simd.compiler import kernel
from nearkin.simd.loads import aligned_zeros
from nearkin.simd.selection import NO_KEY, TAG_MASK, Keys, empty_keys

MAX_SPAN = 1024  # Bounds the work of one probe: if codes cannot tell rows apart, a list is huge.
# The `millions` benchmark bears on these.
LIST_ROWS = 256
TRAINING_ROWS_PER_LIST = 24
_TRAINING_ROUNDS = 3
_MAX_FLAT_LISTS = 2048  # Up to so many centroids, scanning them all is about as quick.
# Part of the model file format: the coarse lists that a search for n lists probes.
_MIN_COARSE_PROBES, _LISTS_PER_COARSE_PROBE = 8, 4

_NO_COARSE_STARTS = np.empty(0, np.int64)


class Lists(NamedTuple):
    """The rows as nodes. Each list has its most central nodes first, and any held-out ones last."""

    positions: Int32s  # Of each node's row.
    starts: Int64s  # The first node of each list, and the number of nodes.
    held_out: Int64s  # The nodes that calibrate the search, in random order.

    def spans(self, with_held_out: bool = True) -> Int64s:
        """Give the first node and the end of each list."""
        ends = self.starts[1:]
        if not with_held_out:
            ends = ends - np.bincount(self.lists_of(self.held_out), minlength=len(ends))
        return np.column_stack([self.starts[:-1], ends])

    def lists_of(self, nodes: Int64s) -> Int64s:
        """Give the list of each of some nodes."""
        return np.searchsorted(self.starts, nodes, "right") - 1

    def nodes_by_position(self) -> Int32s:
        """Give the node of each row."""
        nodes = np.empty_like(self.positions)
        nodes[self.positions] = np.arange(len(nodes), dtype=np.int32)
        return nodes


class Partition(NamedTuple):
    """Lists before the held-out rows have joined them."""

    listed: Int32s  # The positions of the other rows, list by list.
    starts: Int64s  # No list is empty.
    coarse_starts: Int64s  # The first list of each coarse list, and their number; or nothing.
    held_out: Int64s  # Positions.
    their_lists: Int64s  # The list that each held-out row will join.

    @classmethod
    def of(
        cls,
        listed: Int32s,
        sizes: Int64s,
        coarse_starts: Int64s,
        held_out: Int64s,
        their_lists: Int64s,
    ) -> "Partition":
        """Make a partition from the sizes of its lists, leaving out any that are empty."""
        n_before = np.append(0, np.cumsum(sizes > 0))
        starts = np.append(0, np.cumsum(sizes[sizes > 0]))
        their_lists = np.minimum(n_before[their_lists], n_before[-1] - 1)
        return cls(listed, starts, np.unique(n_before[coarse_starts]), held_out, their_lists)

    def lists_by_position(self) -> Int32s:
        """Give the list of each row, or -1 if it is held out."""
        sizes = np.diff(self.starts)
        lists = np.full(len(self.listed) + len(self.held_out), -1, np.int32)
        lists[self.listed] = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        return lists

    def joined_by_held_out(self) -> Lists:
        """Put each held-out row at the end of its list, where scans find it."""
        their_lists = self.their_lists
        order = np.argsort(their_lists, kind="stable")
        ends = self.starts[their_lists[order] + 1]
        positions = np.insert(self.listed, ends, self.held_out[order])
        nodes = np.empty(len(order), np.int64)
        nodes[order] = ends + np.arange(len(order))
        n_before = np.searchsorted(their_lists[order], np.arange(len(self.starts)))
        return Lists(read_only(positions), self.starts + n_before, nodes)


@kernel
def _add_to_means(
    code_bytes: NDArray[np.int8], row_stats: Floats32, lists: Int32s, sizes: Int64s, means: Floats32
) -> None:
    for row in range(lists.shape[0]):
        if lists[row] >= 0:
            step = row_stats[row, STEP] / np.float32(sizes[lists[row]])
            mean, code = means[lists[row]], code_bytes[row]
            for column in range(np.uint64(mean.shape[0])):
                mean[column] += np.float32(code[column] - OFFSET) * step


class ListMeans:
    """The mean code of each list, summed block by block. It belongs to one thread."""

    def __init__(self, sizes: Int64s, width: int) -> None:
        self._sizes = sizes
        self._means = aligned_zeros((len(sizes), width), np.float32)

    def add(self, codes: ApproxCodes, lists: Int32s) -> "ListMeans":
        """Add rows to their lists; -1 stands for none."""
        code_bytes, row_stats = read_only_codes(codes)
        _add_to_means(code_bytes.view(np.int8), row_stats, lists, self._sizes, self._means)
        return self

    def codes(self) -> ApproxCodes:
        """Round the means, once all the rows are added."""
        return quantize_points(self._means)


def _means_by_list(codes: ApproxCodes, width: int, lists: NDArray[np.integer]) -> ApproxCodes:
    """Give the mean of each list that has any of the codes."""
    _, lists, sizes = np.unique(lists, return_inverse=True, return_counts=True)
    return ListMeans(sizes, width).add(codes, lists.astype(np.int32)).codes()


class Centroids:
    """The mean of each IVF list: the coarse quantiser. It never changes."""

    def __init__(
        self, codes: ApproxCodes, width: int, coarse_starts: Int64s = _NO_COARSE_STARTS
    ) -> None:
        self.codes, self.width, self.coarse_starts = read_only_codes(codes), width, coarse_starts
        self.count = len(codes.row_stats)
        self._coarse_spans = np.column_stack([coarse_starts[:-1], coarse_starts[1:]])
        if len(coarse_starts):
            lists = np.repeat(np.arange(len(coarse_starts) - 1), np.diff(coarse_starts))
            self._coarse_codes = type(codes)(*_means_by_list(codes, width, lists))

    def rescored(self, change: Callable[[ApproxCodes], ApproxCodes]) -> "Centroids":
        """Compare queries with the codes that `change` makes of the centroids'."""
        return Centroids(change(self.codes), self.width, self.coarse_starts)

    def _n_coarse_probes(self, n_probes: int) -> int:
        wanted = _MIN_COARSE_PROBES + n_probes // _LISTS_PER_COARSE_PROBE
        return min(wanted, len(self._coarse_spans))

    def n_scanned(self, n_probes: int) -> float:
        """Estimate how many centroids a query meets, to find so many lists."""
        n_coarse = len(self._coarse_spans)
        if not n_coarse:
            return self.count
        return n_coarse + self.count * self._n_coarse_probes(n_probes) / n_coarse

    def routing_steps(self, query_codes: ApproxCodes, keys: Keys, n_probes: int) -> list[Step]:
        """Give the steps that fill `keys` with those of each query's nearest lists."""
        if not len(self._coarse_spans):
            return [whole_scan_step(self.codes, self.width, query_codes, keys)]
        count = self._n_coarse_probes(n_probes)
        probes = empty_keys(len(keys), count)
        spans = self._coarse_spans
        return [
            whole_scan_step(self._coarse_codes, self.width, query_codes, probes),
            scanning_step(self.codes, self.width, spans, probes, count, query_codes, keys),
        ]

    def nearest(self, query_codes: ApproxCodes, count: int, n_jobs: int | None = 1) -> Keys:
        """Give the keys of each query's nearest lists, up to `count`."""
        keys = empty_keys(len(query_codes.packed_codes), count)

        def scan(block: slice) -> None:
            steps = self.routing_steps(slice_codes(query_codes, block), keys[block], count)
            run_steps(steps, block.stop - block.start)

        run_each(scan, balanced_blocks(len(keys), 1024, 4096, n_jobs), n_jobs)
        # A list whose score overflows is never listed; the first stands in for it.
        return np.where(keys == NO_KEY, keys & ~TAG_MASK, keys)[:, : min(count, self.count)]


def _tour(centroids: Centroids) -> Int64s:
    """Order the lists along a greedy nearest-neighbour tour, for locality in memory."""
    nearest = (centroids.nearest(centroids.codes, 16) & TAG_MASK).tolist()
    is_visited = [False] * centroids.count
    unvisited = (one for one in range(centroids.count) if not is_visited[one])
    order = [0]
    for _ in range(centroids.count - 1):
        is_visited[order[-1]] = True
        nearby = [one for one in nearest[order[-1]] if not is_visited[one]]
        order.append(nearby[0] if nearby else next(unvisited))
    return np.array(order)


def _with_coarse_lists(
    means: ApproxCodes, width: int, rng: np.random.Generator, n_jobs: int | None
) -> Centroids:
    """Cluster the means themselves if they are many, and renumber them by cluster."""
    count = len(means.row_stats)
    if count <= _MAX_FLAT_LISTS:
        return Centroids(means, width)
    shuffled = take_codes(means, rng.permutation(count))
    coarse = train_centroids(shuffled, width, 2 * math.isqrt(count), rng, n_jobs)
    lists = coarse.nearest(means, 1, n_jobs)[:, 0] & TAG_MASK
    starts = np.unique(np.append(0, np.cumsum(np.bincount(lists))))
    return Centroids(take_codes(means, np.argsort(lists, kind="stable")), width, starts)


def train_centroids(
    sample: ApproxCodes, width: int, n_lists: int, rng: np.random.Generator, n_jobs: int | None
) -> Centroids:
    """Run a few rounds of k-means on a sample of codes, which is in random order."""
    centroids = _with_coarse_lists(slice_codes(sample, slice(n_lists)), width, rng, n_jobs)
    for _ in range(_TRAINING_ROUNDS):
        lists = centroids.nearest(sample, 1, n_jobs)[:, 0] & TAG_MASK
        centroids = _with_coarse_lists(_means_by_list(sample, width, lists), width, rng, n_jobs)
    order = _tour(centroids)
    order = order[
        np.argsort(np.searchsorted(centroids.coarse_starts, order, "right"), kind="stable")
    ]
    return Centroids(take_codes(centroids.codes, order), width, centroids.coarse_starts)
