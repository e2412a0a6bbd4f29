"""Identical rows, which are stored and searched once where they are common."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Ids
from nearkin._utils.hashes import content_hashes, mix_bits
from nearkin._utils.threads import blocks
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.algorithms.rows import is_on_disk, pick_rows, sample_rows
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import minimum

_MIN_ROWS = 2048
_BLOCK_VALUES = 1 << 18


class DuplicateSets(NamedTuple):
    """Sets of two or more identical rows. A set's *representative* is the lowest of its ids."""

    representatives: NDArray[np.int64]  # Ascending.
    starts: NDArray[np.int64]  # Where each group begins in `members`, and where the last ends.
    members: NDArray[np.int64]  # Ascending within a group.
    # For each run of 2 ** shift ids, the first group whose representative is in it or later.
    directory: NDArray[np.int32]
    shift: int

    @classmethod
    def of(cls, members: NDArray[np.int64], sizes: NDArray[np.int64]) -> "DuplicateSets":
        """Make groups of consecutive runs of `members`, sorted by representative."""
        firsts = np.cumsum(sizes) - sizes
        order = np.argsort(members[firsts], kind="stable")
        starts = np.concatenate([[0], np.cumsum(sizes[order])])
        members = members[concatenated_ranges(firsts[order], sizes[order])]
        representatives = members[starts[:-1]]
        shift = int(representatives[-1] // (4 * len(sizes))).bit_length()
        directory = np.cumsum(np.bincount((representatives >> shift) + 1), dtype=np.int32)
        return cls(representatives, starts, members, directory, shift)

    def entries(self, ids: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Give ids with ``~g`` for the representative of group g, and the size of each entry."""
        entries = np.array(ids, order="C")
        sizes = np.empty(ids.shape, np.int64)
        _mark_all_sets(self, entries.reshape(-1), sizes.reshape(-1))
        return entries, sizes


# Its one group is empty, and no row represents it.
NO_DUPLICATES = DuplicateSets(
    np.array([-1]), np.zeros(2, np.int64), np.empty(0, np.int64), np.zeros(1, np.int32), 0
)


@inlined
def set_of(groups: DuplicateSets, row: int) -> int:
    """Find the group that a row represents, or give -1."""
    run = np.uint64(row >> groups.shift)
    if run >= np.uint64(groups.directory.shape[0] - 1):
        return -1
    group = np.int64(groups.directory[run])
    span = groups.directory[run + np.uint64(1)] - group
    while span > 1:  # A binary search without branches.
        group += span // 2 * (groups.representatives[group + span // 2] <= row)
        span -= span // 2
    return int(group) if groups.representatives[group] == row else -1


@inlined
def mark_sets(groups: DuplicateSets, entries: Ids, sizes: Ids) -> None:
    """Turn ids into entries in place, as `DuplicateSets.entries` does, and write their sizes."""
    for at in range(entries.shape[0]):
        sizes[at] = entries[at] != NO_ROW
        group = set_of(groups, entries[at])
        if group >= 0:
            entries[at], sizes[at] = ~group, groups.starts[group + 1] - groups.starts[group]


@kernel
def _mark_all_sets(groups: DuplicateSets, entries: Ids, sizes: Ids) -> None:
    mark_sets(groups, entries, sizes)


def concatenated_ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Concatenate ``range(start, start + length)`` for each start and length."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _words(rows: NDArray[Any]) -> NDArray[Any]:
    return rows.view(np.uint32 if rows.shape[1] * rows.itemsize % 4 == 0 else np.uint8)


def _hashes(rows: Any, rng: np.random.Generator) -> NDArray[np.uint64]:
    # A random linear form is several times quicker than a full hash, and will do.
    if sparse.issparse(rows):
        if rows.shape[1] > rows.nnz:
            return content_hashes(rows)
        return mix_bits((rows @ rng.random(rows.shape[1])).view(np.uint64))
    words = _words(rows)
    return np.einsum("ij,j->i", words, rng.integers(0, 1 << 64, words.shape[1], np.uint64))


def _differ(left: Any, right: Any) -> NDArray[np.bool_]:
    if sparse.issparse(left):
        return np.asarray(np.diff((left != right).indptr) > 0)
    differs = _words(left) != _words(right)
    return np.asarray(differs.any(axis=1)) if differs.any() else np.zeros(len(left), bool)


def _are_common(rows: Any, rng: np.random.Generator) -> bool:
    """Tell from the repeats in a sample whether the average row has half a duplicate or more."""
    sample = sample_rows(rows, 4 * math.isqrt(rows.shape[0]), rng)
    counts = np.unique(_hashes(sample, rng), return_counts=True)[1]
    return bool((counts * (counts - 1)).sum() * rows.shape[0] >= 0.5 * sample.shape[0] ** 2)


@kernel
def _match_hashes(
    hashes: NDArray[np.uint64], table: NDArray[np.int64], firsts: NDArray[np.intp]
) -> None:
    """Find the first row of each row's hash, by open addressing."""
    last = table.shape[0] - 1
    for row in range(hashes.shape[0]):
        slot = np.int64(hashes[row] >> np.uint64(31)) & last
        while table[slot] >= 0 and hashes[table[slot]] != hashes[row]:
            slot = (slot + 1) & last
        if table[slot] < 0:
            table[slot] = row
        firsts[row] = table[slot]


def find_duplicates(rows: Any, params: BuildParams) -> NDArray[np.intp] | None:
    """Give, for each row, the first row identical to it; or None where repeats are rare."""
    n_rows = rows.shape[0]
    if n_rows < _MIN_ROWS or is_on_disk(rows) or not _are_common(rows, params.rng()):
        return None
    hashes = _hashes(rows, params.rng())
    firsts = np.empty(n_rows, np.intp)
    _match_hashes(hashes, np.full(2 << n_rows.bit_length(), -1), firsts)
    (later,) = np.nonzero(firsts != np.arange(n_rows))
    for block in blocks(len(later), max(1, _BLOCK_VALUES * n_rows // max(rows.size, 1))):
        some = later[block]
        collided = some[_differ(pick_rows(rows, some), pick_rows(rows, firsts[some]))]
        firsts[collided] = collided
    return firsts


@kernel
def add_members(
    distances: NDArray[np.float64],
    rows: NDArray[np.int64],
    groups: DuplicateSets,
    collector: Collector,
    n_queries: int,
) -> None:
    """Turn each query's nearest representatives into its nearest rows."""
    k = collector.k
    collector.clear(n_queries)
    for query in range(n_queries):
        for place in range(minimum(k, rows.shape[1])):
            distance, row = distances[query, place], rows[query, place]
            if distance > collector.worst_distances[query] or row == NO_ROW:
                break
            group = set_of(groups, row)
            start, stop = (0, 1) if group < 0 else (groups.starts[group], groups.starts[group + 1])
            for at in range(start, minimum(start + k, stop)):
                collector.add(query, distance, row if group < 0 else groups.members[at])
