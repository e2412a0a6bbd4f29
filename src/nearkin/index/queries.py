"""The questions that a snapshot answers with ids: the k nearest, and all within a radius."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import blocks
from nearkin.algorithms.base import SearchRequest, SearchResult
from nearkin.algorithms.batches import BATCH_RESULTS, radius_batches
from nearkin.algorithms.collector import NO_ROW
from nearkin.index.duplicates import DuplicateGroups, offer_members, runs
from nearkin.index.snapshot import Snapshot

EXPECTED_WITHIN = 64
_SURELY_FITTING, _SAMPLE_STEP = 1 << 27, 64


def require_distances(found: SearchResult, k: int) -> None:
    """Refuse a sparse precomputed query that holds fewer than k distances."""
    fewest = np.count_nonzero(found.rows != NO_ROW, axis=1).min(initial=k)
    if fewest < k:
        raise ValueError(
            f"{k} neighbors per samples are required, but some samples have only {fewest} "
            "neighbors in the precomputed graph; use fewer neighbors, or compute the graph with "
            "more."
        )


def nearest(
    snapshot: Snapshot,
    queries: NDArray[Any],
    k: int,
    is_exact: bool = False,
    bounds: NDArray[np.float64] | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Give the distances and ids of each query's k nearest rows, sorted by both."""
    heads = snapshot.find(
        queries, SearchRequest(min(k, snapshot.n_heads), is_exact=is_exact, bounds=bounds)
    )
    if snapshot.config.is_precomputed:
        require_distances(heads, k)
    groups = snapshot.groups
    if groups is None:
        return heads.distances, heads.rows
    # A row outside the k nearest groups comes after each of their heads.
    found = SearchResult.empty(queries.shape[0], k)
    for batch in blocks(queries.shape[0], max(1, BATCH_RESULTS // (16 * k))):
        collector = SearchRequest(k).collector(batch.stop - batch.start)
        offer_members(
            heads.distances[batch], groups.entries(heads.rows[batch])[0], groups, collector
        )
        found.put(batch, collector)
    return found.distances, found.rows


class Ragged(NamedTuple):
    """The results of all queries, one after another."""

    starts: NDArray[np.int64]  # Where each query's results begin, and where the last end.
    distances: NDArray[np.float64]
    ids: NDArray[np.int64]

    def owners(self) -> NDArray[np.intp]:
        """Give the query of each result."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def keeping(self, kept: NDArray[np.bool_]) -> "Ragged":
        """Drop some results."""
        starts = np.concatenate([[0], np.cumsum(kept)])[self.starts]
        return Ragged(starts, self.distances[kept], self.ids[kept])

    def split(self, values: NDArray[Any]) -> NDArray[np.object_]:
        """Cut one value for each result into an object array with an array for each query."""
        bounds = self.starts.tolist()
        parts = (values[start:stop] for start, stop in pairwise(bounds))
        return np.fromiter(parts, object, len(bounds) - 1)


def _members_within(
    found: SearchResult, groups: DuplicateGroups | None, by_id: bool
) -> tuple[NDArray[Any], ...]:
    """Give the number of rows that each query found, and all their distances and ids."""
    counts, distances, ids = found.counts, found.distances, found.rows
    inside = np.arange(ids.shape[1]) < counts[:, None]
    if groups is None:
        if by_id:
            order = np.argsort(ids, axis=1)
            distances, ids = (
                np.take_along_axis(distances, order, 1),
                np.take_along_axis(ids, order, 1),
            )
        return counts, distances[inside], ids[inside]
    entries, sizes = groups.entries(ids)
    counts, sizes, located = (sizes * inside).sum(axis=1), sizes[inside], ~entries[inside]
    distances, ids = np.repeat(distances[inside], sizes), np.repeat(ids[inside], sizes)
    shared = located >= 0
    ids[np.repeat(shared, sizes)] = groups.members[
        runs(groups.starts[located[shared]], sizes[shared])
    ]
    owners = np.repeat(np.arange(len(counts)), counts)
    order = np.lexsort((ids, owners) if by_id else (ids, distances, owners))
    return counts, distances[order], ids[order]


def _check_room(snapshot: Snapshot, queries: NDArray[Any], radii: NDArray[np.float64]) -> None:
    """Refuse at once a result that would fill the memory bit by bit, going by a sample."""
    if len(radii) * snapshot.n_rows < _SURELY_FITTING or len(radii) < 4 * _SAMPLE_STEP:
        return
    sample, counts = slice(None, None, max(_SAMPLE_STEP, len(radii) // 256)), []
    # Without groups, rows are counted whether or not they find a place.
    request = SearchRequest(1, radii[sample].copy())
    if snapshot.groups is None:
        counts = [snapshot.find(queries[sample], request).counts]
    else:
        for _, found in radius_batches(snapshot.find, snapshot.n_heads, queries[sample], request):
            counts.append(snapshot.groups.entries(found.rows)[1].sum(axis=1))
    expected = int(np.median(np.concatenate(counts))) * len(radii)
    try:
        np.empty((expected, 2))  # Never touched, so this only asks the system.
    except MemoryError:
        raise MemoryError(
            f"About {expected:.1e} pairs are within the radius, which takes {16e-9 * expected:,.0f}"
            " GB; use a smaller radius, or fewer queries at a time."
        ) from None


def within(
    snapshot: Snapshot, queries: NDArray[Any], radii: NDArray[np.float64], by_id: bool
) -> Ragged:
    """Give the rows within each query's radius, sorted by id or by (distance, id)."""
    _check_room(snapshot, queries, radii)
    counts, batches = np.zeros(len(radii), np.int64), []
    found_batches = radius_batches(
        snapshot.find, snapshot.n_heads, queries, SearchRequest(EXPECTED_WITHIN, radii)
    )
    for positions, found in found_batches if snapshot.n_rows else ():
        counts[positions], distances, ids = _members_within(found, snapshot.groups, by_id)
        batches.append((positions, distances, ids))
    starts = np.concatenate([[0], np.cumsum(counts)])
    result = Ragged(starts, np.empty(starts[-1]), np.empty(starts[-1], np.int64))
    while batches:
        positions, distances, ids = batches.pop()
        places = runs(starts[positions], counts[positions])
        result.distances[places], result.ids[places] = distances, ids
    return result
