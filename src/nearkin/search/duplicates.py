"""Identical rows, which are stored and searched once where they are common."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin.kernels.collector import Collector
from nearkin.kernels.compiler import kernel
from nearkin.kernels.threads import blocks
from nearkin.search.algorithm import Settings
from nearkin.search.rows import sample_rows

_FEWEST_ROWS = 2048
_BLOCK_VALUES = 1 << 18


class Groups(NamedTuple):
    """Sets of two or more identical rows, each known by its *head*, the lowest of its ids."""

    heads: NDArray[np.int64]  # Ascending.
    starts: NDArray[np.int64]  # Where each group begins in `members`, and where the last ends.
    members: NDArray[np.int64]  # Ascending within a group.

    @classmethod
    def of(cls, members: NDArray[np.int64], sizes: NDArray[np.int64]) -> "Groups":
        """Make groups of consecutive runs of `members`, in the order of their heads."""
        firsts = np.cumsum(sizes) - sizes
        order = np.argsort(members[firsts], kind="stable")
        starts = np.concatenate([[0], np.cumsum(sizes[order])])
        members = members[runs(firsts[order], sizes[order])]
        return cls(members[starts[:-1]], starts, members)

    def locate(self, ids: NDArray[np.int64]) -> NDArray[np.intp]:
        """Give the group that each id heads, or -1."""
        groups = np.minimum(np.searchsorted(self.heads, ids), len(self.heads) - 1)
        return np.where(self.heads[groups] == ids, groups, -1)

    def sizes(self, groups: NDArray[np.intp]) -> NDArray[np.int64]:
        """Give the number of rows in each of `groups`, where -1 stands for a single row."""
        return np.where(groups < 0, 1, self.starts[groups + 1] - self.starts[groups])


def runs(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Concatenate ``range(start, start + length)`` for each start and length."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _hashes(rows: Any, rng: np.random.Generator) -> NDArray[np.uint64]:
    if not sparse.issparse(rows):
        words = rows.view(np.uint32)
        return np.einsum("ij,j->i", words, rng.integers(0, 1 << 64, words.shape[1], np.uint64))
    first, second = rng.integers(0, 1 << 64, 2, np.uint64) | np.uint64(1)
    mixed = rows.data.astype(np.float64).view(np.uint64) + rows.indices.astype(np.uint64) * first
    for _ in range(2):
        mixed = (mixed ^ mixed >> np.uint64(32)) * second
    return np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(mixed)])[rows.indptr])


def _differ(left: Any, right: Any) -> NDArray[np.bool_]:
    if sparse.issparse(left):
        return np.asarray(np.diff((left != right).indptr) > 0)
    return np.asarray((left.view(np.uint32) != right.view(np.uint32)).any(axis=1))


def _are_common(rows: Any, rng: np.random.Generator) -> bool:
    """Tell from the repeats in a sample whether the average row has half a twin or more."""
    sample = sample_rows(rows, 4 * math.isqrt(rows.shape[0]), rng)
    counts = np.unique(_hashes(sample, rng), return_counts=True)[1]
    return bool((counts * (counts - 1)).sum() * rows.shape[0] >= 0.5 * sample.shape[0] ** 2)


def find_twins(rows: Any, settings: Settings) -> NDArray[np.intp] | None:
    """Give, for each row, the first row identical to it; or None where repeats are rare."""
    n_rows = rows.shape[0]
    if n_rows < _FEWEST_ROWS or not _are_common(rows, settings.rng()):
        return None
    _, firsts, kinds = np.unique(
        _hashes(rows, settings.rng()), return_index=True, return_inverse=True
    )
    twins = firsts[kinds]
    for block in blocks(n_rows, max(1, _BLOCK_VALUES * n_rows // max(rows.size, 1))):
        collided = block.start + np.flatnonzero(_differ(rows[block], rows[twins[block]]))
        twins[collided] = collided
    return twins


@kernel
def offer_members(
    distances: NDArray[np.float64],
    heads: NDArray[np.int64],
    located: NDArray[np.intp],
    groups: Groups,
    collector: Collector,
) -> None:
    """Turn each query's nearest heads into its nearest rows."""
    k = collector.k
    for query in range(heads.shape[0]):
        for place in range(heads.shape[1]):
            distance, group = distances[query, place], located[query, place]
            if distance > collector.limits[query]:
                break
            start, stop = (0, 1) if group < 0 else (groups.starts[group], groups.starts[group + 1])
            for at in range(start, start + k if stop - start > k else stop):
                collector.offer(
                    query, distance, heads[query, place] if group < 0 else groups.members[at]
                )
