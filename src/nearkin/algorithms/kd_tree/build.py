"""Building the k-d tree: median splits, and then bounding boxes from the leaves up."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import read_only
from nearkin._utils.threads import run_each, thread_count
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.quantization.scaler import unit_factors
from nearkin.metrics.base import Rows
from nearkin.simd.across import lane_max, lane_min
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import maximum, minimum
from nearkin.simd.loads import aligned_zeros, load
from nearkin.simd.selection import select

LEAF_ROWS = 32
FANOUT_BITS = 4
FANOUT = 1 << FANOUT_BITS

_SPREAD_SAMPLE = 32  # The column to split is chosen on so many rows.
_MIN_TASK_LEAVES = 128  # Fewer are not worth a thread.


class KDTreeArrays(NamedTuple):
    """A binary k-d tree in flat arrays, searched four levels at a time.

    A run of leaves splits after the largest power of two below its length, so any aligned run of
    ``FANOUT ** level`` leaves is a subtree: a *node* of that level, whose children's boxes lie side
    by side for one vector test. Every leaf but the last is full.
    """

    order: NDArray[np.int64]  # The row in each slot of each leaf.
    leaves: NDArray[np.float64]  # (leaf, column, slot)
    split_columns: NDArray[np.uint32]  # Of the split just before each leaf,
    split_values: NDArray[np.float64]  # for finding a query's own leaf.
    boxes: NDArray[np.float64]  # (node, column, low or high, child); level 0 boxes the leaves.
    level_starts: NDArray[np.int64]  # Where each level begins in `boxes`.


@inlined
def _widest_column(
    points: Rows, order: NDArray[np.int64], start: int, stop: int, sums: NDArray[np.float64]
) -> int:
    """Find the column of the largest variance among some of the rows."""
    n_columns = points.shape[1]
    step = (stop - start) // _SPREAD_SAMPLE
    for column in range(n_columns):
        sums[0, column] = sums[1, column] = 0.0
    for draw in range(_SPREAD_SAMPLE):
        row = order[start + draw * step]
        for column in range(n_columns):
            offset = np.float64(points[row, column]) - points[order[start], column]
            sums[0, column] += offset
            sums[1, column] += offset * offset
    widest = 0
    largest = 0.0
    for column in range(n_columns):
        spread = sums[1, column] - sums[0, column] * sums[0, column] / _SPREAD_SAMPLE
        if spread > largest:
            widest, largest = column, spread
    return widest


@kernel
def _split_runs(
    points: Rows,
    coordinates: Rows,
    tree: KDTreeArrays,
    keys: NDArray[np.float64],
    sums: NDArray[np.float64],
    first: int,
    stop: int,
    span: int,
    last_span: int,
) -> None:
    """Split a range's aligned runs of `span` leaves, then their halves, down to `last_span`."""
    order = tree.order
    for run in range(first, stop, last_span):
        # Depth first, so that a subtree is finished while it is in cache.
        size = span
        while size >= last_span:
            middle = run + size // 2
            if run & (size - 1) == 0 and middle < stop:
                start, end = run * LEAF_ROWS, minimum((run + size) * LEAF_ROWS, order.shape[0])
                column = _widest_column(coordinates, order, start, end, sums)
                for slot in range(start, end):
                    keys[slot] = coordinates[order[slot], column]
                select(keys, order, start, end, middle * LEAF_ROWS)
                value = np.inf
                for slot in range(middle * LEAF_ROWS, minimum(end, (middle + 1) * LEAF_ROWS)):
                    value = minimum(points[order[slot], column], value)
                tree.split_columns[middle], tree.split_values[middle] = column, value
            size //= 2


@kernel
def _fill_leaves(points: Rows, tree: KDTreeArrays, first: int, stop: int) -> None:
    """Fill leaves and their bounding boxes; the last leaf's spare slots repeat a row."""
    order = tree.order
    leaves = tree.leaves
    boxes = tree.boxes
    n_columns = points.shape[1]
    for leaf in range(first, stop):
        for slot in range(LEAF_ROWS):
            row = order[minimum(leaf * LEAF_ROWS + slot, order.shape[0] - 1)]
            for column in range(n_columns):
                leaves[leaf, column, slot] = points[row, column]
        for column in range(n_columns):
            values = load(leaves, (leaf * n_columns + column) * LEAF_ROWS, LEAF_ROWS)
            # A missing value adds nothing to a distance, as if it were everywhere.
            low = lane_min(maximum(values, -np.inf))
            high = lane_max(minimum(values, np.inf))
            boxes[leaf // FANOUT, column, 0, leaf % FANOUT] = low
            boxes[leaf // FANOUT, column, 1, leaf % FANOUT] = high


@kernel
def scale_to_unit(rows: Rows, points: NDArray[np.float64], n_rows: int) -> None:
    """Scale the first rows to length 1."""
    for row in range(n_rows):
        prescale, factor = unit_factors(rows, row)
        for column in range(rows.shape[1]):
            points[row, column] = rows[row, column] * prescale * factor


def unit_rows(rows: Rows) -> NDArray[np.float64]:
    """Scale rows to length 1, which gives the tree's coordinates under cosine distance."""
    points = np.empty(rows.shape)
    scale_to_unit(rows, points, len(rows))
    return read_only(points)


def _empty_tree(n_rows: int, n_columns: int) -> KDTreeArrays:
    n_leaves = -(-n_rows // LEAF_ROWS)
    level_sizes = [-(-n_leaves // FANOUT)]
    while level_sizes[-1] > 1:
        level_sizes.append(-(-level_sizes[-1] // FANOUT))
    boxes = aligned_zeros((sum(level_sizes), n_columns, 2, FANOUT), np.float64)
    boxes[:, :, 0], boxes[:, :, 1] = np.inf, -np.inf
    leaves = aligned_zeros((n_leaves, n_columns, LEAF_ROWS), np.float64)
    n_splits = 1 << (n_leaves - 1).bit_length()  # No query lies beyond the spare ones.
    split_columns = np.zeros(n_splits, np.uint32)
    split_values = np.full(n_splits, np.inf)
    level_starts = np.cumsum([0, *level_sizes])
    return KDTreeArrays(np.arange(n_rows), leaves, split_columns, split_values, boxes, level_starts)


def _box_upper_levels(tree: KDTreeArrays) -> None:
    starts = tree.level_starts
    for below, above in pairwise(starts[:-1]):
        parents, children = np.divmod(np.arange(above - below), FANOUT)
        tree.boxes[above + parents, :, 0, children] = tree.boxes[below:above, :, 0].min(axis=2)
        tree.boxes[above + parents, :, 1, children] = tree.boxes[below:above, :, 1].max(axis=2)


def build_tree(rows: Rows, params: BuildParams, coordinates: Rows | None = None) -> KDTreeArrays:
    """Build the tree, which is the same whatever the number of threads.

    `coordinates`, as `Space.split_coordinates` gives them, choose the splits.
    """
    points = unit_rows(rows) if params.metric.on_unit_rows else rows
    coordinates = points if coordinates is None else coordinates
    tree = _empty_tree(*rows.shape)
    n_leaves = len(tree.leaves)
    keys = np.empty(len(rows))
    task_leaves = max(_MIN_TASK_LEAVES, n_leaves // (4 * thread_count(params.n_jobs)))
    span = 1 << (n_leaves - 1).bit_length()

    def split(first: int, last_span: int) -> None:
        stop = min(first + span, n_leaves)
        sums = np.empty((2, rows.shape[1]))
        _split_runs(points, coordinates, tree, keys, sums, first, stop, span, last_span)

    def finish(first: int) -> None:
        split(first, 2)
        _fill_leaves(points, tree, first, min(first + span, n_leaves))

    while span > task_leaves:
        run_each(partial(split, last_span=span), range(0, n_leaves, span), params.n_jobs)
        span //= 2
    run_each(finish, range(0, n_leaves, span), params.n_jobs)
    _box_upper_levels(tree)
    return tree
