"""Sorting: a counting sort for small keys, and a bucket sort for the rows that a query found."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Ids, Positions
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import maximum, minimum

_MAX_UNBUCKETED = 6  # So few rows are sorted quicker without buckets.
_MAX_INSERTION_SORT = 48  # A fuller bucket is heap-sorted, which avoids quadratic time.


@kernel
def _distribute(keys: NDArray[Any], cursors: NDArray[Any], order: NDArray[Any]) -> None:
    for position in range(keys.shape[0]):
        order[cursors[keys[position]]] = position
        cursors[keys[position]] += 1


def counting_sort(keys: NDArray[Any], n_keys: int, order: NDArray[Any]) -> NDArray[Any]:
    """Write the stable sorting order of keys in ``range(n_keys)`` to `order`.

    Give where each key's positions start in `order`, and where the last ones end.
    """
    starts = np.zeros(n_keys + 1, order.dtype)
    starts[1:] = np.cumsum(np.bincount(keys, minlength=n_keys))
    _distribute(keys, starts.copy(), order)
    return starts


@inlined
def _precedes(
    distance: float, row: int, other_distance: float, other_row: int, by_id: bool
) -> bool:
    if by_id:
        return row < other_row
    return (distance < other_distance) | ((distance == other_distance) & (row < other_row))


@inlined
def _heap_sort(distances: Floats, rows: Ids, by_id: bool) -> None:
    size = rows.shape[0]
    for turn in range(size + size // 2 - 1, 0, -1):
        # The turns from `size` up build the heap. Each later turn moves its root to the end.
        parent = maximum(turn - size, 0)
        end = minimum(turn, size)
        taken = parent if turn >= size else turn
        distance, row = distances[taken], rows[taken]
        distances[taken], rows[taken] = distances[parent], rows[parent]
        while 2 * parent + 1 < end:
            child = 2 * parent + 1
            other = minimum(child + 1, end - 1)
            child += _precedes(distances[child], rows[child], distances[other], rows[other], by_id)
            if not _precedes(distance, row, distances[child], rows[child], by_id):
                break
            distances[parent], rows[parent] = distances[child], rows[child]
            parent = child
        distances[parent], rows[parent] = distance, row


@inlined
def _sort_into_buckets(
    distances: Floats,
    rows: Ids,
    by_id: bool,
    buckets: NDArray[np.uint32],
    sorted_distances: Floats,
    sorted_rows: Ids,
) -> None:
    """Copy rows so that each is in its own bucket, and sort the fullest buckets."""
    count = np.uint64(rows.shape[0])
    n_buckets = count + count
    low, high = np.inf, -np.inf
    for at in range(count):
        key = np.float64(rows[at]) if by_id else distances[at]
        low, high = minimum(low, key), maximum(high, key)
    scale = (n_buckets - 0.5) / (high - low)
    for bucket in range(n_buckets):
        buckets[bucket] = 0
    for at in range(count):
        key = np.float64(rows[at]) if by_id else distances[at]
        # These bounds also turn the NaN of an infinite or empty range into a bucket.
        buckets[n_buckets + at] = np.int32(
            minimum(maximum((key - low) * scale, 0.0), n_buckets - 1.0)
        )
    for at in range(count):
        buckets[buckets[n_buckets + at]] += 1
    total: Any = 0
    fullest = 0
    for bucket in range(n_buckets):
        size = np.int64(buckets[bucket])
        buckets[bucket] = total
        total += size
        fullest = maximum(fullest, size)
    for at in range(count):
        own = np.uint64(buckets[n_buckets + at])
        slot = buckets[own]
        buckets[own] = slot + 1
        sorted_distances[slot], sorted_rows[slot] = distances[at], rows[at]

    if fullest > _MAX_INSERTION_SORT:
        start: Any = 0
        for bucket in range(n_buckets):
            stop = np.int64(buckets[bucket])
            is_in_order = True  # Ties often arrive in the order of their ids.
            for at in range(start + _MAX_INSERTION_SORT, stop):
                before = sorted_distances[at - 1], sorted_rows[at - 1]
                is_in_order &= _precedes(
                    before[0], before[1], sorted_distances[at], sorted_rows[at], by_id
                )
            if not is_in_order:
                _heap_sort(sorted_distances[start:stop], sorted_rows[start:stop], by_id)
            start = stop


@inlined
def sort_found(
    distances: Floats,
    rows: Ids,
    by_id: bool,
    buckets: NDArray[np.uint32],
    sorted_distances: Floats,
    sorted_rows: Ids,
) -> None:
    """Sort one query's rows by (distance, id) or by id, in linear time if those are spread out.

    This is a bucket sort. `buckets` is a `bucket_buffer` for at least as many rows.
    """
    count = np.uint64(rows.shape[0])
    one: Any = np.uint64(1)
    if count > _MAX_UNBUCKETED:
        _sort_into_buckets(distances, rows, by_id, buckets, sorted_distances, sorted_rows)
        distances, rows = sorted_distances, sorted_rows
    for at in range(count):  # An insertion sort, in which no row leaves its bucket.
        distance, row = distances[at], rows[at]
        while at and _precedes(
            distance, row, sorted_distances[at - one], sorted_rows[at - one], by_id
        ):
            sorted_distances[at], sorted_rows[at] = (
                sorted_distances[at - one],
                sorted_rows[at - one],
            )
            at -= one
        sorted_distances[at], sorted_rows[at] = distance, row


def bucket_buffer(count: int) -> NDArray[np.uint32]:
    """Allocate what `sort_found` needs for up to `count` rows."""
    return np.empty(3 * count, np.uint32)


@kernel
def _write_sorted(
    collector: Collector,
    positions: Positions,
    buckets: NDArray[np.uint32],
    distances: Floats,
    rows: Ids,
) -> None:
    capacity = rows.shape[1]
    for query in range(positions.shape[0]):
        count = capacity if collector.k else minimum(collector.counts[query], capacity)
        own = collector.distances[query, :count], collector.rows[query, :count]
        target = distances[positions[query]], rows[positions[query]]
        sort_found(own[0], own[1], False, buckets, target[0], target[1])
        for slot in range(count, capacity):
            target[0][slot], target[1][slot] = np.inf, NO_ROW


@kernel
def _write_complete(
    collector: Collector, positions: Positions, distances: Floats, rows: Ids
) -> None:
    """Copy each query's rows unsorted. A query that found more than fit gets none."""
    for query in range(np.uint64(positions.shape[0])):
        position, count = np.uint64(positions[query]), collector.counts[query]
        for slot in range(np.uint64(count if count <= rows.shape[1] else 0)):
            distances[position, slot] = collector.distances[query, slot]
            rows[position, slot] = collector.rows[query, slot]


def write_found(
    collector: Collector, is_sorted: bool, positions: Positions, distances: Floats, rows: Ids
) -> None:
    """Write each query's rows, which a collector holds unsorted, at its position in two tables."""
    if is_sorted:
        _write_sorted(collector, positions, bucket_buffer(rows.shape[1]), distances, rows)
    else:
        _write_complete(collector, positions, distances, rows)
