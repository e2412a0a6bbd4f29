"""Searching the k-d tree: nearest box first, a whole node or leaf in each vector test."""

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.collector import Collector
from nearkin.algorithms.kd_tree.build import FAN, FAN_BITS, LEAF_ROWS, Tree
from nearkin.metrics.base import FLOAT64, Metric, Queries, Rows
from nearkin.simd.across import first_bits, lane_min, lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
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
from nearkin.simd.loads import load, store

_VISITED = np.iinfo(np.int32).max


@kernel
def find_home_leaves(tree: Tree, points: Queries, homes: NDArray[np.int64]) -> None:
    """Find the leaf that each query falls in, or one close by."""
    columns, values = tree.split_columns, tree.split_values
    half = np.uint64(values.shape[0] // 2)
    while half:  # Level by level, so that the loads of different queries overlap.
        for query in range(np.uint64(points.shape[0])):
            middle = np.uint64(homes[query]) + half
            is_above = points[query, columns[middle]] >= values[middle]
            homes[query] = middle - half * np.uint64(not is_above)
        half //= np.uint64(2)


@kernel
def order_by_leaf(
    homes: NDArray[np.int64], starts: NDArray[np.int64], order: NDArray[np.int64]
) -> None:
    """Finish a counting sort of the queries, given where each leaf's queries start."""
    for query in range(homes.shape[0]):
        order[starts[homes[query]]] = query
        starts[homes[query]] += 1


@inlined
def _bound_children(
    metric: Metric, tree: Tree, level: int, node: int, points: Queries, query: int
) -> Lanes:
    """Give each child of a node a key: the screen of its box's nearest point, and its number."""
    n_leaves, n_columns, _ = tree.leaves.shape
    bounds, children = filled(0.0, 1, FAN), lane_numbers(FAN)
    at = (tree.level_starts[level] + node) * n_columns * 2 * FAN
    for column in range(n_columns):
        target = points[query, column]
        lows, highs = load(tree.boxes, at, FAN), load(tree.boxes, at + FAN, FAN)
        bounds = metric.screen(bounds, minimum(maximum(lows, target), highs), target)
        at += 2 * FAN
    # A non-negative float's leading bits sort like it, and dropping the others rounds it down.
    keys = convert(reinterpret(bounds, np.int64) >> 32, np.int32) & -FAN | children
    return where(children <= ((n_leaves - 1) >> (FAN_BITS * level)) - node * FAN, keys, _VISITED)


@inlined
def _smallest(totals: Lanes, k: int, ranked: NDArray[np.int32]) -> int:
    """Give a bit for each of about the k smallest totals of a leaf, by counting those below it."""
    keys = convert(reinterpret(totals, np.int64) >> 32, np.int32)
    store(ranked, 0, keys)
    ranks = filled(np.int32(0), 1, LEAF_ROWS)
    for slot in range(LEAF_ROWS):
        ranks = where(keys > ranked[slot], ranks + 1, ranks)
    return row_bits(ranks < k)[0]


@kernel
def walk(
    metric: Metric,
    tree: Tree,
    rows: Rows,
    queries: Queries,
    points: Queries,
    slack: float,
    collector: Collector,
    waiting: NDArray[np.int32],
    totals_by_slot: NDArray[np.float64],
    keys_by_slot: NDArray[np.int32],
) -> int:
    """Offer every row that may be within each query's limit; count the nodes and leaves tested.

    ``waiting[level]`` holds the keys of the open node's children at that level.
    """
    order, leaves, n_columns = tree.order, tree.leaves, tree.leaves.shape[1]
    top = tree.level_starts.shape[0] - 2
    tests = 0
    for query in range(queries.shape[0]):
        level, node, limit, cutoff = top + 1, 0, -1.0, 0.0
        while level <= top + 1:
            tests += 1
            if level:
                level -= 1
                store(
                    waiting, level * FAN, _bound_children(metric, tree, level, node, points, query)
                )
            else:
                totals = filled(0.0, 1, LEAF_ROWS)
                for column in range(n_columns):
                    values = load(leaves, (node * n_columns + column) * LEAF_ROWS, LEAF_ROWS)
                    totals = metric.screen(totals, values, points[query, column])
                passed = row_bits(totals <= cutoff)[0] & first_bits(
                    order.shape[0] - node * LEAF_ROWS
                )
                store(totals_by_slot, 0, totals)
                # With no limit yet, the nearest rows go first, and rule out most of the others.
                due = passed
                if limit == np.inf and 0 < collector.k < LEAF_ROWS * 3 // 4:
                    due &= _smallest(totals, collector.k, keys_by_slot)
                while passed:
                    passed &= ~due
                    while due:
                        slot = lowest_bit(due)
                        due &= due - 1
                        row = order[node * LEAF_ROWS + slot]
                        total = totals_by_slot[slot]
                        collector.add(
                            query, metric.from_screen(total, rows, row, queries, query), row
                        )
                    if passed:
                        reach = metric.reach(collector.worst_distances[query], n_columns)
                        passed &= row_bits(
                            totals <= metric.cutoff(reach, slack, n_columns, FLOAT64)
                        )[0]
                        due = passed
                node >>= FAN_BITS

            if collector.worst_distances[query] != limit:
                limit = collector.worst_distances[query]
                cutoff = metric.cutoff(metric.reach(limit, n_columns), slack, n_columns, FLOAT64)
            cutoff_key = np.float64(cutoff).view(np.int64) >> 32 | FAN - 1
            while level <= top:  # Take the nearest child still worth a visit, or go up.
                keys = load(waiting, level * FAN, FAN)
                key = lane_min(keys)
                if key <= cutoff_key:
                    store(waiting, level * FAN, where(keys == key, _VISITED, keys))
                    node = node * FAN + (key & (FAN - 1))
                    break
                level, node = level + 1, node >> FAN_BITS
            else:
                break
    return tests
