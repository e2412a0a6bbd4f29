"""IVF lists: clusters of rows from k-means, scanned by dense int8 products.

The build finds each node's candidate neighbours in them, and a search its entry points.
Nodes are numbered list by list, so near nodes are near in memory. A *span* is a run of nodes
within one list.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms.base import Step
from nearkin.algorithms.graph.span_scan import CodePanels, Int64s, scanning_step
from nearkin.algorithms.quantization.approx_codes import OFFSET, ApproxCodes, quantize_points
from nearkin.algorithms.quantization.codes import STEP, slice_codes, take_codes
from nearkin.simd.compiler import kernel
from nearkin.simd.loads import aligned_zeros
from nearkin.simd.selection import NO_KEY, TAG_MASK, Keys, empty_keys

MAX_SPAN = 1024  # Bounds the work of one probe: if codes cannot tell rows apart, a list is huge.
_LIST_ROWS = 256
_TRAINING_ROWS_PER_LIST = 24
_TRAINING_ROUNDS = 3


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
    """The mean of each IVF list: the coarse quantiser. It changes only while a graph is built."""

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

    def rescore(self, change: Callable[[ApproxCodes], ApproxCodes]) -> None:
        """From now on, compare queries with the codes that `change` makes of the centroids'."""
        self._panels = CodePanels.of(change(self._means))

    def routing_step(self, query_codes: ApproxCodes, keys: Keys) -> Step:
        """Give the step that fills `keys` with those of each query's nearest lists."""
        whole = np.array([[0, self.count]])
        probes = np.zeros((len(keys), 1), np.int64)
        return scanning_step(self._panels, whole, probes, 1, query_codes, keys)

    def nearest(self, query_codes: ApproxCodes, count: int, n_jobs: int | None = 1) -> Keys:
        """Give the keys of each query's nearest lists, up to `count`."""
        keys = empty_keys(len(query_codes.packed_codes), count)

        def scan(block: slice) -> None:
            codes = slice_codes(query_codes, block)
            self.routing_step(codes, keys[block])(block.stop - block.start)

        run_each(scan, balanced_blocks(len(keys), 1024, 4096, n_jobs), n_jobs)
        # A list whose score overflows is never listed; the first stands in for it.
        return np.where(keys == NO_KEY, keys & ~TAG_MASK, keys)[:, : min(count, self.count)]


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
