"""What a learner needs of a search: all rows that tie at the k-th place, large ties as groups."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import blocks
from nearkin.algorithms.base import SearchRequest, SearchResult
from nearkin.algorithms.batches import BATCH_RESULTS, radius_batches
from nearkin.algorithms.collector import NO_ROW
from nearkin.index.queries import EXPECTED_WITHIN, require_distances
from nearkin.index.snapshot import Snapshot
from nearkin.metrics.binary import Jaccard
from nearkin.simd.compiler import kernel

# Under cosine and Jaccard, the distance of sparse rows that share no column.
_PLATEAU = 1.0

_Entries = tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]


class LeaveOneOutIds(NamedTuple):
    """For leave-one-out: each query's own id, and the head that it is found under, or -1."""

    ids: NDArray[np.int64]
    heads: NDArray[np.int64]

    def part(self, queries: slice | NDArray[np.intp]) -> "LeaveOneOutIds":
        """Narrow to some of the queries."""
        return LeaveOneOutIds(self.ids[queries], self.heads[queries])


class Neighborhoods(NamedTuple):
    """The neighbours of a batch of queries, as *entries* sorted by distance.

    An entry is a row, or a group of rows that are all equally far. One of negative size takes its
    rows back out of a group that follows at the same distance, and one of size 0 is nothing.
    """

    queries: slice | NDArray[np.intp]  # Positions among all the queries.
    distances: NDArray[np.float64]
    entries: NDArray[np.int64]  # An id, or ``~g`` for group g of the snapshot.
    sizes: NDArray[np.int64]
    counts: NDArray[np.int64]  # The entries in use for each query.
    next_distances: NDArray[np.float64]  # The next larger distance, or infinity; if asked for.
    has_everyone: bool = False  # Whether one more group, after the snapshot's, holds all its rows.

    def positions(self) -> NDArray[np.intp]:
        """Give `queries` as an array."""
        queries = self.queries
        return np.arange(queries.start, queries.stop) if isinstance(queries, slice) else queries

    def part(self, some: slice | NDArray[np.bool_]) -> "Neighborhoods":
        """Narrow to some of the batch."""
        arrays = self.distances[some], self.entries[some], self.sizes[some], self.counts[some]
        # A copy, since a view of every part would keep all the positions alive.
        return Neighborhoods(
            self.positions()[some].copy(), *arrays, self.next_distances[some], self.has_everyone
        )

    def nearest(self, k: int) -> "Neighborhoods":
        """Give what a search for a smaller k would have found."""
        inside = self.distances <= self.places(k)[:, -1:]
        counts = np.minimum(np.count_nonzero(inside, axis=1), self.counts)
        width = int(counts.max())
        further = np.where(inside | (self.sizes == 0), np.inf, self.distances).min(axis=1)
        arrays = (
            self.distances[:, :width].copy(),
            self.entries[:, :width].copy(),
            self.sizes[:, :width].copy(),
        )
        next_distances = np.minimum(further, self.next_distances)
        return Neighborhoods(self.queries, *arrays, counts, next_distances, self.has_everyone)

    def row_counts(self) -> NDArray[np.int64]:
        """Count the rows that each entry adds, once those taken back out are allowed for."""
        return np.diff(
            np.maximum.accumulate(np.maximum(np.cumsum(self.sizes, axis=1), 0), axis=1),
            axis=1,
            prepend=0,
        )

    def places(self, k: int) -> NDArray[np.float64]:
        """Give the k smallest distances of each query, a row each."""
        if self.sizes.shape[1] >= k and (self.sizes[:, :k] == 1).all():
            return self.distances[:, :k]
        return _places(self.distances, self.sizes, k)


def _places(
    distances: NDArray[np.float64], sizes: NDArray[np.int64], k: int
) -> NDArray[np.float64]:
    places = np.empty((len(sizes), k))
    _fill_places(distances, sizes, places)
    return places


@kernel
def _fill_places(
    distances: NDArray[np.float64], sizes: NDArray[np.int64], places: NDArray[np.float64]
) -> None:
    for query in range(places.shape[0]):
        place = n_rows = 0
        for entry in range(sizes.shape[1]):
            n_rows += sizes[query, entry]
            while place < n_rows and place < places.shape[1]:
                places[query, place] = distances[query, entry]
                place += 1


def _found_entries(snapshot: Snapshot, found: SearchResult) -> _Entries:
    if snapshot.groups is None:
        return found.distances, found.rows, (found.rows != NO_ROW).astype(np.int64)
    return found.distances, *snapshot.groups.entries(found.rows)


def _merged(*parts: _Entries) -> _Entries:
    """Join entries, sorted by distance; among equals, the earlier part comes first."""
    distances, entries, sizes = (np.column_stack(columns) for columns in zip(*parts, strict=True))
    order = np.arange(len(sizes))[:, None], np.lexsort((sizes == 0, distances))
    return distances[order], entries[order], sizes[order]


def _moved_up(values: NDArray[Any], moves: NDArray[np.bool_], filler: float) -> NDArray[Any]:
    moved = values.copy()
    np.copyto(moved[:, :-1], values[:, 1:], where=moves[:, :-1])
    moved[moves[:, -1], -1] = filler
    return moved


def _without_selves(
    entries: _Entries, found: SearchResult, selves: LeaveOneOutIds | None
) -> _Entries:
    if selves is None:
        return entries
    distances, members, sizes = entries
    is_own = found.rows == selves.heads[:, None]
    in_group = (is_own & (sizes > 1)).any(axis=1)
    if not in_group.any():
        moves = np.logical_or.accumulate(is_own, axis=1)
        return (
            _moved_up(distances, moves, np.inf),
            _moved_up(members, moves, NO_ROW),
            _moved_up(sizes, moves, 0),
        )
    taken_out = (
        np.where(is_own, distances, np.inf).min(axis=1),
        selves.ids,
        -in_group.astype(np.int64),
    )
    return _merged(taken_out, (distances, members, np.where(is_own & (sizes == 1), 0, sizes)))


def _closed(
    positions: NDArray[np.intp],
    entries: _Entries,
    next_distances: NDArray[np.float64],
    has_everyone: bool = False,
) -> Neighborhoods:
    """Wrap entries that all belong to their neighbourhood."""
    counts = ((entries[2] != 0) * np.arange(1, entries[2].shape[1] + 1)).max(axis=1)
    return Neighborhoods(positions, *entries, counts, next_distances, has_everyone)


def _within(
    snapshot: Snapshot,
    queries: Any,
    positions: NDArray[np.intp],
    request: SearchRequest,
    selves: LeaveOneOutIds | None,
) -> Iterator[Neighborhoods]:
    for some, found in radius_batches(snapshot.find, snapshot.n_heads, queries[positions], request):
        own = selves and selves.part(positions[some])
        yield _closed(
            positions[some],
            _without_selves(_found_entries(snapshot, found), found, own),
            found.next_distances,
        )


def _on_plateau(
    snapshot: Snapshot, queries: Any, positions: NDArray[np.intp], selves: LeaveOneOutIds | None
) -> Iterator[Neighborhoods]:
    """Yield the rows nearer than the plateau, and all the others as one group less those."""
    request = SearchRequest(EXPECTED_WITHIN, np.full(len(positions), np.nextafter(_PLATEAU, 0)))
    everyone = ~len(snapshot.groups.heads) if snapshot.groups else ~0
    for some, found in radius_batches(snapshot.find, snapshot.n_heads, queries[positions], request):
        own, column = selves and selves.part(positions[some]), np.ones(len(some), np.int64)
        nearer = _found_entries(snapshot, found)
        parts = [
            _without_selves(nearer, found, own),
            (np.full(found.rows.shape, _PLATEAU), nearer[1], -nearer[2]),
        ]
        if own is not None:
            is_unfound = (own.heads >= 0) & ~(found.rows == own.heads[:, None]).any(axis=1)
            parts.append((column * _PLATEAU, own.ids, -column * is_unfound))
        parts.append((column * _PLATEAU, column * everyone, column * snapshot.n_rows))
        yield _closed(
            positions[some], _merged(*parts), np.full(len(some), np.inf), has_everyone=True
        )


def _reach_plateau(
    snapshot: Snapshot, queries: Any, radii: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Tell for which radii every row is inside, and those that share no column are the furthest."""
    metric, is_sparse = snapshot.config.space.metric, not isinstance(queries, np.ndarray)
    if is_sparse and isinstance(metric, Jaccard):
        return radii >= _PLATEAU
    if is_sparse and metric.on_unit_rows and snapshot.is_nonnegative:
        return np.asarray((radii >= _PLATEAU) & (np.diff((queries < 0).indptr) == 0))
    return np.zeros(len(radii), bool)


def radius_neighborhoods(
    snapshot: Snapshot,
    queries: Any,
    radii: NDArray[np.float64],
    selves: LeaveOneOutIds | None = None,
    expected: int = EXPECTED_WITHIN,
    find_next: bool = False,
) -> Iterator[Neighborhoods]:
    """Yield every query once, with the rows within its radius."""
    on_plateau = _reach_plateau(snapshot, queries, radii)
    if on_plateau.any():
        yield from _on_plateau(snapshot, queries, np.flatnonzero(on_plateau), selves)
    others = np.flatnonzero(~on_plateau)
    yield from _within(
        snapshot, queries, others, SearchRequest(expected, radii[others], find_next), selves
    )


def nearest_neighborhoods(
    snapshot: Snapshot, queries: Any, k: int, find_next: bool, selves: LeaveOneOutIds | None = None
) -> Iterator[Neighborhoods]:
    """Yield every query once, with all the rows that are no further than its k-th.

    One more row than needed shows whether the k-th place is tied. Queries for which it is are
    searched again by radius, unless the search is approximate.
    """
    needed = k + (selves is not None)
    capacity, n_queries = min(needed + 1, snapshot.n_heads), queries.shape[0]
    for batch in blocks(n_queries, max(1, BATCH_RESULTS // (needed + 1))):
        part, own = (
            queries if batch == slice(0, n_queries) else queries[batch],
            selves and selves.part(batch),
        )
        found = snapshot.find(part, SearchRequest(capacity))
        if snapshot.config.is_precomputed:
            require_distances(found, needed)
        distances, entries, sizes = _without_selves(_found_entries(snapshot, found), found, own)
        edges = (distances if snapshot.groups is None else _places(distances, sizes, k))[:, k - 1]
        inside = distances <= edges[:, None]
        next_distances = (
            np.where(inside | (sizes == 0), np.inf, distances).min(axis=1) if find_next else edges
        )
        counts = np.count_nonzero(inside, axis=1)
        first = Neighborhoods(batch, distances, entries, sizes, counts, next_distances)
        is_tied = found.distances[:, -1] == edges
        (tied,) = is_tied.nonzero()
        if not len(tied) or capacity == snapshot.n_heads or not snapshot.is_exact:
            yield first
            continue
        if len(tied) < len(is_tied):
            yield first.part(~is_tied)
        again = radius_neighborhoods(
            snapshot, part[tied], edges[tied], own and own.part(tied), 2 * k + 16, find_next
        )
        for neighborhoods in again:
            yield neighborhoods._replace(queries=batch.start + tied[neighborhoods.queries])
