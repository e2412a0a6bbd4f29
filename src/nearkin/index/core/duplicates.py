"""Identical rows, which are stored and searched once where they are common."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, Floats, Ids, Positions
from nearkin._utils.hashes import content_hashes, mix_bits
from nearkin._utils.threads import blocks
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.algorithms.rows import pick_rows
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import minimum

_MIN_ROWS = 2048  # A smaller segment is searched quickly even if all its rows tie.
_FEW_COLUMNS = 16  # Wide rows are first compared in so many columns, which mostly tell them apart.
_BLOCK_VALUES = 1 << 18  # Rows with equal hashes are compared in blocks of so many values.


class DuplicateSets(NamedTuple):
    """Sets of two or more identical rows. A set's *representative* is the lowest of its ids."""

    representatives: Ids  # Ascending.
    starts: Ids  # Where each set begins in `members`, and where the last ends.
    members: Ids  # Ascending within a set.
    # A table that shortens the search in `representatives`. For each run of 2 ** shift ids, it has
    # the number of the first set whose representative is in that run or a later one.
    directory: NDArray[np.int32]
    shift: int

    @classmethod
    def of(cls, members: Ids, sizes: Ids) -> "DuplicateSets":
        """Cut `members` into sets of the given sizes, and sort the sets by representative."""
        firsts = np.cumsum(sizes) - sizes
        order = np.argsort(members[firsts], kind="stable")
        starts = np.concatenate([[0], np.cumsum(sizes[order])])
        members = members[concatenated_ranges(firsts[order], sizes[order])]
        representatives = members[starts[:-1]]
        shift = int(representatives[-1] // (4 * len(sizes))).bit_length()
        directory = np.cumsum(np.bincount((representatives >> shift) + 1), dtype=np.int32)
        return cls(representatives, starts, members, directory, shift)

    def entries(self, ids: Ids) -> tuple[Ids, Ids]:
        """Turn the ids that a search found into the entries and sizes of `Neighborhoods`.

        The representative of set g becomes ``~g``, with the size of that set.
        """
        entries = np.array(ids, order="C")
        sizes = np.empty(ids.shape, np.int64)
        _mark_all_sets(self, entries.reshape(-1), sizes.reshape(-1))
        return entries, sizes


# Kernels take this in place of None. Its one set is empty, and no row represents it.
NO_DUPLICATES = DuplicateSets(
    np.array([-1]), np.zeros(2, np.int64), np.empty(0, np.int64), np.zeros(1, np.int32), 0
)


@inlined
def set_of(sets: DuplicateSets, row: int) -> int:
    """Give the number of the set whose representative a row is, or -1."""
    run = np.uint64(row >> sets.shift)
    if run >= np.uint64(sets.directory.shape[0] - 1):
        return -1
    number = np.int64(sets.directory[run])
    span = sets.directory[run + np.uint64(1)] - number
    while span > 1:  # A binary search without branches.
        number += span // 2 * (sets.representatives[number + span // 2] <= row)
        span -= span // 2
    return int(number) if sets.representatives[number] == row else -1


@inlined
def mark_sets(sets: DuplicateSets, entries: Ids, sizes: Ids) -> None:
    """Turn ids into entries in place, as `DuplicateSets.entries` does, and write their sizes."""
    for at in range(entries.shape[0]):
        sizes[at] = entries[at] != NO_ROW
        number = set_of(sets, entries[at])
        if number >= 0:
            entries[at], sizes[at] = ~number, sets.starts[number + 1] - sets.starts[number]


@kernel
def _mark_all_sets(sets: DuplicateSets, entries: Ids, sizes: Ids) -> None:
    mark_sets(sets, entries, sizes)


def concatenated_ranges(starts: Ids, lengths: Ids) -> Ids:
    """Concatenate ``range(start, start + length)`` for each start and length."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _words(rows: NDArray[Any]) -> NDArray[Any]:
    """View the bits of rows as integers."""
    return rows.view(np.uint32 if rows.shape[1] * rows.itemsize % 4 == 0 else np.uint8)


def _hashes(rows: CheckedRows, rng: np.random.Generator) -> NDArray[np.uint64]:
    # A random linear form is several times quicker than a full hash. Collisions are checked later.
    if not isinstance(rows, np.ndarray):
        if rows.shape[1] > rows.nnz:
            return content_hashes(rows)
        return mix_bits((rows @ rng.random(rows.shape[1])).view(np.uint64))
    words = _words(rows)
    return np.einsum("ij,j->i", words, rng.integers(0, 1 << 64, words.shape[1], np.uint64))


def _differ(left: CheckedRows, right: CheckedRows) -> NDArray[np.bool_]:
    if sparse.issparse(left):
        return np.asarray(np.diff((left != right).indptr) > 0)
    differs = _words(left) != _words(right)
    return np.asarray(differs.any(axis=1)) if differs.any() else np.zeros(len(left), bool)


def has_many_duplicates(rows: CheckedRows, params: BuildParams) -> bool:
    """Tell from the repeats in a sample whether the average row has half a duplicate or more."""
    n_rows, middle = rows.shape[0], rows.shape[1] // 2
    if n_rows < _MIN_ROWS:
        return False
    rng, parts = params.rng(), [rows]
    if isinstance(rows, np.ndarray) and middle > 4 * _FEW_COLUMNS:
        parts.insert(0, rows[:, middle : middle + _FEW_COLUMNS])
    positions = rng.choice(n_rows, min(4 * math.isqrt(n_rows), n_rows), replace=False)
    for part in parts:
        counts = np.unique(_hashes(part[positions], rng), return_counts=True)[1]
        if (counts * (counts - 1)).sum() * n_rows < 0.5 * len(positions) ** 2:
            return False
    return True


@kernel
def _match_hashes(hashes: NDArray[np.uint64], table: Ids, firsts: Positions) -> None:
    """For each row, find the first row with the same hash. `table` is for open addressing."""
    last = table.shape[0] - 1
    for row in range(hashes.shape[0]):
        slot = np.int64(hashes[row] >> np.uint64(31)) & last
        while table[slot] >= 0 and hashes[table[slot]] != hashes[row]:
            slot = (slot + 1) & last
        if table[slot] < 0:
            table[slot] = row
        firsts[row] = table[slot]


def find_duplicates(rows: CheckedRows, params: BuildParams) -> Positions:
    """Give, for each row, the first row identical to it."""
    n_rows = rows.shape[0]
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
    distances: Floats,
    rows: Ids,
    sets: DuplicateSets,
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
            number = set_of(sets, row)
            start, stop = (0, 1) if number < 0 else (sets.starts[number], sets.starts[number + 1])
            for at in range(start, minimum(start + k, stop)):
                collector.add(query, distance, row if number < 0 else sets.members[at])
