"""A k-d tree with tight bounding boxes, for rows of a low intrinsic dimension.

A search visits the nearest box first, and tests a whole node or leaf in each vector operation.
"""

from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, DenseRows, Positions, read_only, widened
from nearkin._utils.threads import run_each
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    Step,
    as_float64,
    run_query_blocks,
    run_steps,
)
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.kd_tree.build import (
    FANOUT,
    FANOUT_BITS,
    LEAF_ROWS,
    KDTreeArrays,
    build_tree,
    scale_to_unit,
    unit_rows,
)
from nearkin.algorithms.query_runs import find_in_runs, suits_runs
from nearkin.algorithms.rows import pick_rows
from nearkin.algorithms.sorting import counting_sort
from nearkin.metrics.base import Metric, Queries, Rows
from nearkin.metrics.cosine import cosine_error
from nearkin.metrics.space import Space
from nearkin.simd.across import first_bits, lane_min, lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import NATIVE_BYTES
from nearkin.simd.lanes import (
    Lanes,
    convert,
    filled,
    lane_numbers,
    maximum,
    minimum,
    reinterpret,
    where,
)
from nearkin.simd.loads import kernel_rows, load, store

# The fewest queries that are worth a thread, and the most that a block takes. See the `trees`
# benchmark.
_MIN_BLOCK, _MAX_BLOCK = 128, 4096
# A query's work grows about as the square of the columns, so on more columns fewer queries are
# worth a thread.
_MIN_BLOCK_VALUES = 1 << 11
# `find` takes longer to start a thread than a prepared call does, so it needs more queries for one.
_FIND_BLOCKS = 14
_DOUBLING_K = 8  # At this k, collecting the neighbours doubles the work of a query.
_BLOCK_BYTES = 1 << 20
_MAX_UNORDERED_ROWS = 8192  # On so few rows, sorting the queries by leaf costs more than it saves.
_LEAF_LANES = min(LEAF_ROWS, NATIVE_BYTES)  # Up to eight registers of float64, so that none spills.
_VISITED = np.iinfo(np.int32).max


class KDTree(Algorithm):
    """Exact search by ruling out boxes of rows."""

    name = "kd_tree"
    takes_sparse_queries = False
    suits_solo = True

    @classmethod
    def supports(cls, space: Space) -> bool:
        return space.has_box_bounds

    @classmethod
    def build(cls, rows: CheckedRows, space: Space, params: BuildParams, **_: int) -> Self:
        return cls(rows, params, space.split_coordinates(widened(rows)))

    def __init__(self, rows: Rows, params: BuildParams, coordinates: Rows | None = None) -> None:
        super().__init__(kernel_rows(rows), params)
        self._tree = build_tree(widened(rows), params, coordinates)
        self._slack = 2 * cosine_error(rows.shape[1]) if params.metric.on_unit_rows else 0.0
        self._query_bytes = 8 * rows.shape[1]
        self.min_block = max(1, min(_MIN_BLOCK, _MIN_BLOCK_VALUES // rows.shape[1] ** 2))

    def find(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
        has_few_rows = len(self._rows) <= _MAX_UNORDERED_ROWS
        if has_few_rows and suits_runs(self._tree.leaves.nbytes, len(queries), request):
            n_jobs = self._params.n_jobs
            return find_in_runs(self.steps, self._find, self._rows, queries, request, n_jobs)
        return self._find(queries, request)

    def _find(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
        def search_block(block: Block, collector: Collector) -> None:
            own = queries[block] if isinstance(block, slice) else pick_rows(queries, block)
            run_steps(self.steps(as_float64(own), collector), len(own))

        max_block = _BLOCK_BYTES // (self._query_bytes + 16 * request.capacity)
        max_block = min(_MAX_BLOCK, max(8, max_block))
        reorder = partial(self._order_by_leaf, queries)
        work = 1 + request.capacity / _DOUBLING_K
        min_block = max(1, int(_FIND_BLOCKS * self.min_block / work))
        return run_query_blocks(
            search_block, len(queries), request, min_block, max_block, self._params.n_jobs, reorder
        )

    def steps(self, queries: Queries, collector: Collector) -> list[Step]:
        steps: list[Step] = []
        points = queries
        if self._params.metric.on_unit_rows:
            unit_points = np.empty(queries.shape)
            steps.append(partial(scale_to_unit, queries, unit_points))
            points = read_only(unit_points.view())
        pending = np.empty((len(self._tree.level_starts), FANOUT), np.int32)
        by_slot = np.empty(LEAF_ROWS), np.empty(LEAF_ROWS, np.int32)
        metric = self._params.metric
        arguments = (
            metric,
            self._tree,
            self._rows,
            queries,
            points,
            self._slack,
            collector,
        )
        return [*steps, partial(_walk, *arguments, pending, *by_slot)]

    def query_order(self, queries: CheckedRows) -> Positions:
        return self._order_by_leaf(queries, [slice(None)])

    @property
    def arrays(self) -> KDTreeArrays:
        """The tree itself, for the sums in `algorithms.radius_sums`."""
        return self._tree

    def count_tests(self, queries: DenseRows, k: int) -> float:
        """Give the average query's work, in tests of a node or leaf, as `_walk` counts it."""
        collector = SearchRequest(k).collector(len(queries))
        run_steps(self.steps(as_float64(queries), collector), len(queries))
        return float(collector.counts.mean())

    def _as_points(self, queries: Queries) -> Queries:
        return unit_rows(queries) if self._params.metric.on_unit_rows else queries

    def _order_by_leaf(self, queries: DenseRows, slices: list[slice]) -> Positions:
        """Sort queries by their leaves: those of one leaf then find their rows in cache."""
        query_leaves = np.zeros(len(queries), np.int64)

        def locate(block: slice) -> None:
            points = self._as_points(as_float64(queries[block]))
            _find_query_leaves(self._tree, points, query_leaves[block])

        run_each(locate, slices, self._params.n_jobs)
        order = np.empty(len(queries), np.int64)
        counting_sort(query_leaves, len(self._tree.leaves), order)
        return order


@kernel
def _find_query_leaves(
    tree: KDTreeArrays, points: Queries, query_leaves: NDArray[np.int64]
) -> None:
    """Find the leaf that each query falls in, or one close by."""
    columns, values = tree.split_columns, tree.split_values
    half = np.uint64(values.shape[0] // 2)
    while half:  # Level by level, so that the loads of different queries overlap.
        for query in range(np.uint64(points.shape[0])):
            middle = np.uint64(query_leaves[query]) + half
            is_above = points[query, columns[middle]] >= values[middle]
            query_leaves[query] = middle - half * np.uint64(not is_above)
        half //= np.uint64(2)


@inlined
def _bound_children(
    metric: Metric, tree: KDTreeArrays, level: int, node: int, points: Queries, query: int
) -> Lanes:
    """Give a sort key for each child of a node.

    A key holds the filter sum of the nearest point of the child's box, and the child's number in
    its last bits.
    """
    n_leaves, n_columns, _ = tree.leaves.shape
    bounds = filled(0.0, 1, FANOUT)
    children = lane_numbers(FANOUT)
    at = (tree.level_starts[level] + node) * n_columns * 2 * FANOUT
    for column in range(n_columns):
        target = points[query, column]
        lows = load(tree.boxes, at, FANOUT)
        highs = load(tree.boxes, at + FANOUT, FANOUT)
        bounds = metric.filter_sum(bounds, minimum(maximum(lows, target), highs), target, column)
        at += 2 * FANOUT
    # A non-negative float's leading bits sort like it, and dropping the others rounds it down.
    keys = convert(reinterpret(bounds, np.int64) >> 32, np.int32) & -FANOUT | children
    return where(
        children <= ((n_leaves - 1) >> (FANOUT_BITS * level)) - node * FANOUT, keys, _VISITED
    )


@inlined
def _smallest_mask(totals: Lanes, k: int, ranked: NDArray[np.int32]) -> int:
    """Give a bit for each of about the k smallest totals of a leaf, ranking them by counting."""
    keys = convert(reinterpret(totals, np.int64) >> 32, np.int32)
    store(ranked, 0, keys)
    ranks = filled(np.int32(0), 1, LEAF_ROWS)
    for slot in range(LEAF_ROWS):
        ranks = where(keys > ranked[slot], ranks + 1, ranks)
    return row_bits(ranks < k)[0]


@kernel
def _walk(
    metric: Metric,
    tree: KDTreeArrays,
    rows: Rows,
    queries: Queries,
    points: Queries,
    slack: float,
    collector: Collector,
    pending: NDArray[np.int32],
    totals_by_slot: NDArray[np.float64],
    keys_by_slot: NDArray[np.int32],
    n_queries: int,
) -> None:
    """Collect each query's rows, depth first.

    ``pending[level]`` holds the keys of the current node's children at that level. `points` are the
    queries in the tree's coordinates, and `slack` is the error of one of those. A search for the k
    nearest has no other use for the collector's counts, so they get the nodes and leaves tested.
    A loose filter also passes rows that prove too far. Two such false positives count as one test.
    """
    order = tree.order
    leaves = tree.leaves
    n_columns = tree.leaves.shape[1]
    top = tree.level_starts.shape[0] - 2
    for query in range(n_queries):
        tests = n_false_positives = 0
        size = metric.query_size(queries, query)
        level = top + 1
        node = 0
        worst_distance = -1.0
        threshold = 0.0
        while level <= top + 1:
            tests += 1
            if level:
                level -= 1
                child_keys = _bound_children(metric, tree, level, node, points, query)
                store(pending, level * FANOUT, child_keys)
            else:
                for first in range(0, LEAF_ROWS, _LEAF_LANES):
                    sums = filled(0.0, 1, _LEAF_LANES)
                    for column in range(n_columns):
                        at = (node * n_columns + column) * LEAF_ROWS + first
                        values = load(leaves, at, _LEAF_LANES)
                        sums = metric.filter_sum(sums, values, points[query, column], column)
                    store(totals_by_slot, first, sums)
                totals = load(totals_by_slot, 0, LEAF_ROWS)
                passed = row_bits(totals <= threshold)[0]
                passed &= first_bits(order.shape[0] - node * LEAF_ROWS)
                # Until k rows are found, the nearest go first, and rule out most of the others.
                next_rows = passed
                if worst_distance == np.inf and 0 < collector.k < LEAF_ROWS * 3 // 4:
                    next_rows &= _smallest_mask(totals, collector.k, keys_by_slot)
                while passed:
                    passed &= ~next_rows
                    while next_rows:
                        slot = lowest_bit(next_rows)
                        next_rows &= next_rows - 1
                        row = order[node * LEAF_ROWS + slot]
                        total = totals_by_slot[slot]
                        distance = metric.from_filter_sum(total, rows, row, queries, query)
                        if metric.has_loose_filter():
                            n_false_positives += distance > collector.worst_distances[query]
                        collector.add(query, distance, row)
                    if passed:
                        distance = collector.worst_distances[query]
                        tightened = metric.box_threshold(distance, size, slack, n_columns)
                        passed &= row_bits(totals <= tightened)[0]
                        next_rows = passed
                node >>= FANOUT_BITS

            if collector.worst_distances[query] != worst_distance:
                worst_distance = collector.worst_distances[query]
                threshold = metric.box_threshold(worst_distance, size, slack, n_columns)
            threshold_key = np.float64(threshold).view(np.int64) >> 32 | FANOUT - 1
            while level <= top:  # Take the nearest child still worth a visit, or go up.
                keys = load(pending, level * FANOUT, FANOUT)
                key = lane_min(keys)
                if key <= threshold_key:
                    store(pending, level * FANOUT, where(keys == key, _VISITED, keys))
                    node = node * FANOUT + (key & (FANOUT - 1))
                    break
                level = level + 1
                node = node >> FANOUT_BITS
            else:
                break
        if collector.k:
            collector.counts[query] = tests + n_false_positives // 2
