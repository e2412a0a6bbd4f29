"""All the rows of a snapshot within a radius, in arrays without padding."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Ids, Positions
from nearkin._utils.threads import balanced_blocks, map_each, run_each
from nearkin.algorithms.base import SearchRequest, SearchResult
from nearkin.algorithms.batches import radius_attempts, radius_batches
from nearkin.algorithms.sorting import bucket_room, sort_found
from nearkin.index.duplicates import NO_DUPLICATES, DuplicateGroups, group_of
from nearkin.index.snapshot import Snapshot
from nearkin.simd.compiler import kernel

EXPECTED_WITHIN = 64  # A first guess at the rows within a radius.
_MIN_CHECKED_PAIRS = 1 << 27  # Fewer always fit in memory.
_SAMPLE_STEP = 64
_MIN_BLOCK, _MAX_BLOCK = 2048, 12_288


class Ragged(NamedTuple):
    """The results of some queries, one after another."""

    starts: Ids  # Where each query's results begin, and where the last end.
    distances: Floats
    ids: Ids

    @classmethod
    def empty(cls, counts: Ids) -> "Ragged":
        """Make room for so many results of each query."""
        starts = np.zeros(len(counts) + 1, np.int64)
        np.cumsum(counts, out=starts[1:])
        return cls(starts, np.empty(starts[-1]), np.empty(starts[-1], np.int64))


@kernel
def _copy_part(part: Ragged, positions: Positions, whole: Ragged) -> None:
    for query in range(positions.shape[0]):
        source, target = np.uint64(part.starts[query]), np.uint64(whole.starts[positions[query]])
        for at in range(np.uint64(part.starts[query + 1]) - source):
            whole.distances[target + at] = part.distances[source + at]
            whole.ids[target + at] = part.ids[source + at]


def _tables(starts: Ids, values: NDArray[Any]) -> Iterator[Iterable[NDArray[Any]]]:
    """View each run of equally long results as a table, whose rows NumPy makes quickly."""
    counts = np.diff(starts)
    cuts = np.flatnonzero(np.diff(counts, prepend=-1, append=-1))
    for (first, start), (last, stop) in pairwise(
        zip(cuts.tolist(), starts[cuts].tolist(), strict=True)
    ):
        run = values[start:stop]
        yield run.reshape(last - first, -1) if stop > start else repeat(run, last - first)


class RadiusResult(NamedTuple):
    """The results of all queries, in the parts in which they were found."""

    n_queries: int
    parts: list[tuple[Positions, Ragged]]
    n_jobs: int | None

    def distances(self) -> NDArray[np.object_]:
        """Give an array of distances for each query."""
        return self._split([part.distances for _, part in self.parts], np.float64)

    def ids(self, rename: Callable[[Ids], NDArray[Any]] = np.asarray) -> NDArray[np.object_]:
        """Give an array of ids for each query."""
        dtype = rename(np.empty(0, np.int64)).dtype
        return self._split([rename(part.ids) for _, part in self.parts], dtype)

    def _split(self, arrays: list[NDArray[Any]], dtype: Any) -> NDArray[np.object_]:
        result = np.empty(self.n_queries, object)
        if not self.parts:
            result.fill(np.empty(0, dtype))
        for (positions, part), values in zip(self.parts, arrays, strict=True):
            views = chain.from_iterable(_tables(part.starts, values))
            result[positions] = np.fromiter(views, object, len(positions))
        return result

    def joined(self) -> Ragged:
        """Give all the results in the order of the queries."""
        counts = np.zeros(self.n_queries, np.int64)
        for positions, part in self.parts:
            counts[positions] = np.diff(part.starts)
        whole = Ragged.empty(counts)
        run_each(lambda part: _copy_part(part[1], part[0], whole), self.parts, self.n_jobs)
        return whole


@kernel
def _list_members(
    found: SearchResult,
    queries: Positions,
    groups: DuplicateGroups,
    own_ids: Ids,
    by_id: bool,
    counts: Ids,
    unsorted: Ragged,
    buckets: NDArray[np.uint32],
    result: Ragged,
) -> None:
    """Count each query's rows, with the groups spelled out; given room, also list and sort them."""
    is_listing = result.starts.shape[0] > 1
    for place in range(queries.shape[0]):
        query = queries[place]
        count = 0
        for entry in range(found.counts[query]):
            row = found.rows[query, entry]
            group = group_of(groups, row)
            start, stop = (0, 1) if group < 0 else (groups.starts[group], groups.starts[group + 1])
            for at in range(start, stop):
                member = row if group < 0 else groups.members[at]
                if is_listing:
                    unsorted.distances[count] = found.distances[query, entry]
                    unsorted.ids[count] = member
                count += member != own_ids[query]
        counts[query] = count
        if is_listing:
            own = slice(result.starts[place], result.starts[place + 1])
            distances, ids = unsorted.distances[:count], unsorted.ids[:count]
            sort_found(distances, ids, by_id, buckets, result.distances[own], result.ids[own])


_NO_ROOM = Ragged.empty(np.empty(0, np.int64))


def _sorted_members(
    found: SearchResult,
    queries: Positions,
    groups: DuplicateGroups | None,
    own_ids: Ids | None,
    by_id: bool,
) -> tuple[Positions, Ragged]:
    """List the rows of some queries, and give those in the order used: by their number of rows."""
    counts = found.counts.copy()
    left_out = np.full(len(counts), -1) if own_ids is None else own_ids
    arguments = groups or NO_DUPLICATES, left_out, by_id, counts
    if groups is not None or own_ids is not None:
        _list_members(found, queries, *arguments, _NO_ROOM, bucket_room(0), _NO_ROOM)
    queries = queries[np.argsort(counts[queries].astype(np.uint16), kind="stable")]  # A radix sort.
    result = Ragged.empty(counts[queries])
    most = int(counts[queries].max()) + 1
    unsorted = Ragged.empty(np.array([most]))
    _list_members(found, queries, *arguments, unsorted, bucket_room(most), result)
    return queries, result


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
    snapshot: Snapshot, queries: Any, radii: Floats, by_id: bool, own_ids: Ids | None
) -> RadiusResult:
    """Give the rows within each query's radius, sorted by id or by (distance, id)."""
    _check_memory(snapshot, queries, radii)

    def search(block: slice) -> list[tuple[Positions, Ragged]]:
        request = SearchRequest(EXPECTED_WITHIN, radii[block], is_sorted=False)
        parts = []
        attempts = radius_attempts(snapshot.find, snapshot.n_distinct, queries[block], request)
        for some, found, fits in attempts:
            own = None if own_ids is None else own_ids[block.start + some]
            order, part = _sorted_members(found, np.flatnonzero(fits), snapshot.groups, own, by_id)
            parts.append((block.start + some[order], part))
        return parts

    # Whole blocks go on threads, as sorting what was found can take longer than finding it.
    n_jobs = snapshot.config.params.n_jobs
    blocks = balanced_blocks(len(radii) if snapshot.n_rows else 0, _MIN_BLOCK, _MAX_BLOCK, n_jobs)
    parts = [part for some in map_each(search, blocks, n_jobs) for part in some]
    return RadiusResult(len(radii), parts, n_jobs)
