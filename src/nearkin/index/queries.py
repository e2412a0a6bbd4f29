"""The questions that a snapshot answers with ids: the k nearest, and all within a radius."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.base import Block, SearchRequest, SearchResult, run_query_blocks
from nearkin.algorithms.batches import BATCH_RESULTS, radius_batches
from nearkin.algorithms.collector import Collector
from nearkin.index.duplicates import DuplicateGroups, add_members, concatenated_ranges
from nearkin.index.snapshot import Snapshot
from nearkin.index.validation import check_enough_distances

EXPECTED_WITHIN = 64  # A first guess at the rows within a radius.
_MIN_CHECKED_PAIRS = 1 << 27  # Fewer always fit in memory.
_SAMPLE_STEP = 64


def nearest(
    snapshot: Snapshot,
    queries: NDArray[Any],
    k: int,
    is_exact: bool = False,
    bounds: NDArray[np.float64] | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Give the distances and ids of each query's k nearest rows, sorted by both."""
    request = SearchRequest(min(k, snapshot.n_distinct), is_exact=is_exact, bounds=bounds)
    distinct = snapshot.find(queries, request)
    if snapshot.config.is_precomputed:
        check_enough_distances(distinct.rows, k)
    groups = snapshot.groups
    if groups is None:
        return distinct.distances, distinct.rows

    # A row outside the k nearest groups comes after each of their representatives.
    def expand(block: Block, collector: Collector) -> None:
        own = distinct.distances[block], distinct.rows[block]
        add_members(*own, groups, collector, len(collector.rows))

    size = max(1, BATCH_RESULTS // (32 * k))
    n_jobs = snapshot.config.params.n_jobs
    found = run_query_blocks(expand, queries.shape[0], SearchRequest(k), size, size, n_jobs)
    return found.distances, found.rows


class Ragged(NamedTuple):
    """The results of all queries, one after another."""

    starts: NDArray[np.int64]  # Where each query's results begin, and where the last end.
    distances: NDArray[np.float64]
    ids: NDArray[np.int64]

    def query_numbers(self) -> NDArray[np.intp]:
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
    distances, ids = found.distances, found.rows
    is_inside = np.arange(ids.shape[1]) < found.counts[:, None]
    if groups is None:
        if by_id:
            order = np.argsort(ids, axis=1)
            distances = np.take_along_axis(distances, order, 1)
            ids = np.take_along_axis(ids, order, 1)
        return found.counts, distances[is_inside], ids[is_inside]
    entries, sizes = groups.entries(ids)
    counts = (sizes * is_inside).sum(axis=1)
    sizes = sizes[is_inside]
    group_numbers = ~entries[is_inside]
    is_group = group_numbers >= 0
    distances = np.repeat(distances[is_inside], sizes)
    ids = np.repeat(ids[is_inside], sizes)
    members = concatenated_ranges(groups.starts[group_numbers[is_group]], sizes[is_group])
    ids[np.repeat(is_group, sizes)] = groups.members[members]
    owners = np.repeat(np.arange(len(counts)), counts)
    order = np.lexsort((ids, owners) if by_id else (ids, distances, owners))
    return counts, distances[order], ids[order]


def _check_memory(snapshot: Snapshot, queries: NDArray[Any], radii: NDArray[np.float64]) -> None:
    """Refuse a result that a sample of the queries shows to be too large for the memory."""
    if len(radii) * snapshot.n_rows < _MIN_CHECKED_PAIRS or len(radii) < 4 * _SAMPLE_STEP:
        return
    sample = slice(None, None, max(_SAMPLE_STEP, len(radii) // 256))
    counts = []
    # Without groups, rows are counted whether or not they find a place.
    request = SearchRequest(1, radii[sample].copy())
    if snapshot.groups is None:
        counts = [snapshot.find(queries[sample], request).counts]
    else:
        for _, found in radius_batches(
            snapshot.find, snapshot.n_distinct, queries[sample], request
        ):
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
    _check_memory(snapshot, queries, radii)
    counts = np.zeros(len(radii), np.int64)
    batches = []
    if snapshot.n_rows:
        request = SearchRequest(EXPECTED_WITHIN, radii)
        for positions, found in radius_batches(
            snapshot.find, snapshot.n_distinct, queries, request
        ):
            counts[positions], distances, ids = _members_within(found, snapshot.groups, by_id)
            batches.append((positions, distances, ids))
    starts = np.concatenate([[0], np.cumsum(counts)])
    result = Ragged(starts, np.empty(starts[-1]), np.empty(starts[-1], np.int64))
    while batches:
        positions, distances, ids = batches.pop()
        places = concatenated_ranges(starts[positions], counts[positions])
        result.distances[places], result.ids[places] = distances, ids
    return result
