"""Searching the k-d tree: nearest box first, a whole node or leaf in each vector test."""

import numpy as np
from numpy.typing import NDArray

from nearkin.kernels.across import first_bits, lane_min, lowest_bit, row_bits
from nearkin.kernels.collector import Collector
from nearkin.kernels.compiler import inlined, kernel
from nearkin.kernels.lanes import (
    Lanes,
    convert,
    filled,
    lane_numbers,
    maximum,
    minimum,
    reinterpret,
    where,
)
from nearkin.kernels.memory import load, store
from nearkin.metrics.base import FLOAT64, Metric, Queries, Rows
from nearkin.search.kd_tree.build import FAN, FAN_BITS, LEAF_ROWS, Tree, middle_leaf

_VISITED = np.iinfo(np.int32).max


@kernel
def find_home_leaves(tree: Tree, points: Queries, homes: NDArray[np.int64]) -> None:
    """Find the leaf that each query falls in, or one close by."""
    n_leaves = tree.leaves.shape[0]
    half = middle_leaf(0, n_leaves)
    while half:  # Level by level, so that the loads of different queries overlap.
        for query in range(points.shape[0]):
            middle = minimum(homes[query] + half, n_leaves - 1)
            above = points[query, tree.split_columns[middle]] >= tree.split_values[middle]
            homes[query] += half * (above & (middle == homes[query] + half))
        half //= 2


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
                while passed:
                    slot = lowest_bit(passed)
                    passed &= passed - 1
                    row = order[node * LEAF_ROWS + slot]
                    distance = metric.from_screen(totals_by_slot[slot], rows, row, queries, query)
                    collector.offer(query, distance, row)
                node >>= FAN_BITS

            if collector.limits[query] != limit:
                limit = collector.limits[query]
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
