"""Quickselect on an array of keys and a parallel array of row numbers."""

import numpy as np
from numpy.typing import NDArray

from nearkin.simd.compiler import inlined
from nearkin.simd.lanes import maximum, minimum


@inlined
def _partition(
    keys: NDArray[np.float64], order: NDArray[np.int64], start: int, stop: int, pivot: float
) -> int:
    """Move the keys below `pivot` to the front and return their end (branchless Lomuto)."""
    end = np.uint64(start)
    for slot in range(np.uint64(start), np.uint64(stop)):
        key, row = keys[slot], order[slot]
        keys[slot], order[slot] = keys[end], order[end]
        keys[end], order[end] = key, row
        end += np.uint64(key < pivot)
    return int(np.int64(end))


@inlined
def select(
    keys: NDArray[np.float64], order: NDArray[np.int64], start: int, stop: int, rank: int
) -> None:
    """Reorder so that no key before `rank` is larger than any key from `rank` on."""
    seed = start
    while start < rank < stop:
        # A median-of-three pivot from pseudo-random slots, so sorted input is not a worst case.
        seed = (seed * 1103515245 + 12345) & 0x7FFFFFFF
        size = stop - start
        a, b = keys[start + (seed * size >> 31)], keys[start + ((seed & 0xFFFFF) * size >> 20)]
        pivot = maximum(minimum(a, b), minimum(maximum(a, b), keys[rank]))
        end = _partition(keys, order, start, stop, pivot)
        if end == start:  # The pivot is the smallest key: skip all its duplicates.
            start = _partition(keys, order, start, stop, np.nextafter(pivot, np.inf))
        elif end <= rank:
            start = end
        else:
            stop = end
