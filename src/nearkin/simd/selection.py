"""Selecting the smallest keys: quickselect on an array, and short sorted lists for top-k.

In those lists, an int64 key packs a non-negative float32 score (high half) and a 32-bit tag (low
half). The bits of non-negative floats sort as integers do, so one integer comparison orders by
score and then by tag.
"""

import numpy as np
from numpy.typing import NDArray

from nearkin.simd.across import shift_in
from nearkin.simd.compiler import inlined
from nearkin.simd.lanes import filled, maximum, minimum
from nearkin.simd.loads import aligned_zeros, load, round_up, store

Keys = NDArray[np.int64]

KEY_LANES = 8
TAG_MASK = 0xFFFFFFFF
NO_KEY = 0x7F800000 << 32 | TAG_MASK  # An infinite score.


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


def empty_keys(n_lists: int, length: int) -> Keys:
    """Make empty lists that can hold at least `length` keys."""
    keys = aligned_zeros((n_lists, round_up(length, KEY_LANES)), np.int64)
    keys[:] = NO_KEY
    return keys


@inlined
def make_key(score: np.float32, tag: int) -> int:
    """Pack a score and a tag; keys sort by the score, and then by the tag."""
    return int(np.int64(np.float32(maximum(score, np.float32(0))).view(np.int32)) << 32 | tag)


@inlined
def score_of(key: int) -> np.float32:
    """Unpack a key's score."""
    return np.int32(key >> 32).view(np.float32)


@inlined
def insert_key(keys: Keys, row: int, key: int) -> None:
    """Insert a key into the sorted list ``keys[row]`` and drop its largest, without branching."""
    previous = filled(-1, 1, KEY_LANES)
    for at in range(row * keys.shape[1], (row + 1) * keys.shape[1], KEY_LANES):
        current = load(keys, at, KEY_LANES)
        store(keys, at, maximum(shift_in(previous, current), minimum(current, key)))
        previous = current


@inlined
def clear_keys(keys: Keys, row: int) -> None:
    """Empty one list."""
    for at in range(row * keys.shape[1], (row + 1) * keys.shape[1], KEY_LANES):
        store(keys, at, filled(NO_KEY, 1, KEY_LANES))
