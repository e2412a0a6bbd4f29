"""What a learner needs of a search: all rows that tie at the k-th place, large ties as groups."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.kernels.collector import NO_ROW, Found, Request
from nearkin.kernels.threads import blocks
from nearkin.metrics.binary import Jaccard
from nearkin.search.batches import BATCH_RESULTS, radius_batches
from nearkin.search.queries import EXPECTED_WITHIN, require_distances
from nearkin.search.snapshot import Snapshot

# Under cosine and Jaccard, the distance of sparse rows that share no column.
_PLATEAU = 1.0

_Entries = tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]


class Selves(NamedTuple):
    """For leave-one-out: each query's own id, and the head that it is found under, or -1."""

    ids: NDArray[np.int64]
    heads: NDArray[np.int64]

    def part(self, queries: slice | NDArray[np.intp]) -> "Selves":
        """Narrow to some of the queries."""
        return Selves(self.ids[queries], self.heads[queries])


class Neighbourhoods(NamedTuple):
    """The neighbours of a batch of queries, as *entries* sorted by distance.

    An entry is a row, or a group of rows that are all equally far. One of negative size takes its
    rows back out of a group that follows at the same distance, and one of size 0 is nothing.
    """

    queries: slice | NDArray[np.intp]  # Positions among all the queries.
    distances: NDArray[np.float64]
    entries: NDArray[np.int64]  # An id, or ``~g`` for group g of the snapshot.
    sizes: NDArray[np.int64]
    counts: NDArray[np.int64]  # The entries in use for each query.
    beyond: NDArray[np.float64]  # The next larger distance, or infinity; if asked for.
    has_everyone: bool = False  # Whether one more group, after the snapshot's, holds all its rows.

    def part(self, batch: slice) -> "Neighbourhoods":
        """Narrow to some of the batch."""
        arrays = self.distances[batch], self.entries[batch], self.sizes[batch], self.counts[batch]
        return Neighbourhoods(batch, *arrays, self.beyond[batch], self.has_everyone)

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
        repeats = np.diff(np.minimum(np.cumsum(self.row_counts(), axis=1), k), axis=1, prepend=0)
        return np.repeat(self.distances.ravel(), repeats.ravel()).reshape(-1, k)


def _found_entries(snapshot: Snapshot, found: Found) -> _Entries:
    is_real = found.rows != NO_ROW
    if snapshot.groups is None:
        return found.distances, found.rows, is_real.astype(np.int64)
    located = snapshot.groups.locate(found.rows)
    return (
        found.distances,
        np.where(located < 0, found.rows, ~located),
        snapshot.groups.sizes(located) * is_real,
    )


def _merged(*parts: _Entries) -> _Entries:
    """Join entries, sorted by distance; among equals, the earlier part comes first."""
    distances, entries, sizes = (np.column_stack(columns) for columns in zip(*parts, strict=True))
    order = np.arange(len(sizes))[:, None], np.lexsort((sizes == 0, distances))
    return distances[order], entries[order], sizes[order]


def _without_selves(entries: _Entries, found: Found, selves: Selves | None) -> _Entries:
    if selves is None:
        return entries
    distances, members, sizes = entries
    is_own = found.rows == selves.heads[:, None]
    in_group = (is_own & (sizes > 1)).any(axis=1)
    taken_out = (
        np.where(is_own, distances, np.inf).min(axis=1),
        selves.ids,
        -in_group.astype(np.int64),
    )
    return _merged(taken_out, (distances, members, np.where(is_own & (sizes == 1), 0, sizes)))


def _closed(
    positions: NDArray[np.intp],
    entries: _Entries,
    beyond: NDArray[np.float64],
    has_everyone: bool = False,
) -> Neighbourhoods:
    """Wrap entries that all belong to their neighbourhood."""
    counts = ((entries[2] != 0) * np.arange(1, entries[2].shape[1] + 1)).max(axis=1)
    return Neighbourhoods(positions, *entries, counts, beyond, has_everyone)


def _within(
    snapshot: Snapshot,
    queries: Any,
    positions: NDArray[np.intp],
    request: Request,
    selves: Selves | None,
) -> Iterator[Neighbourhoods]:
    for some, found in radius_batches(snapshot.find, snapshot.n_heads, queries[positions], request):
        own = selves and selves.part(positions[some])
        yield _closed(
            positions[some],
            _without_selves(_found_entries(snapshot, found), found, own),
            found.beyond,
        )


def _on_plateau(
    snapshot: Snapshot, queries: Any, positions: NDArray[np.intp], selves: Selves | None
) -> Iterator[Neighbourhoods]:
    """Yield the rows nearer than the plateau, and all the others as one group less those."""
    request = Request(EXPECTED_WITHIN, np.full(len(positions), np.nextafter(_PLATEAU, 0)))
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
    metric, is_sparse = snapshot.recipe.space.metric, not isinstance(queries, np.ndarray)
    if is_sparse and isinstance(metric, Jaccard):
        return radii >= _PLATEAU
    if is_sparse and metric.on_unit_rows and snapshot.is_nonnegative:
        return np.asarray((radii >= _PLATEAU) & (np.diff((queries < 0).indptr) == 0))
    return np.zeros(len(radii), bool)


def radius_neighbourhoods(
    snapshot: Snapshot,
    queries: Any,
    radii: NDArray[np.float64],
    selves: Selves | None = None,
    expected: int = EXPECTED_WITHIN,
    find_beyond: bool = False,
) -> Iterator[Neighbourhoods]:
    """Yield every query once, with the rows within its radius."""
    on_plateau = _reach_plateau(snapshot, queries, radii)
    if on_plateau.any():
        yield from _on_plateau(snapshot, queries, np.flatnonzero(on_plateau), selves)
    others = np.flatnonzero(~on_plateau)
    yield from _within(
        snapshot, queries, others, Request(expected, radii[others], find_beyond), selves
    )


def nearest_neighbourhoods(
    snapshot: Snapshot, queries: Any, k: int, find_beyond: bool, selves: Selves | None = None
) -> Iterator[Neighbourhoods]:
    """Yield every query with all the rows that are no further than its k-th.

    One more row than needed shows whether the k-th place is tied. Queries for which it is are
    searched again by radius, and yielded again: the later answer replaces the earlier one.
    """
    needed = k + (selves is not None)
    capacity, n_queries = min(needed + 1, snapshot.n_heads), queries.shape[0]
    for batch in blocks(n_queries, max(1, BATCH_RESULTS // capacity)):
        part, own = (
            queries if batch == slice(0, n_queries) else queries[batch],
            selves and selves.part(batch),
        )
        found = snapshot.find(part, Request(capacity))
        if snapshot.recipe.is_precomputed:
            require_distances(found, needed)
        distances, entries, sizes = _without_selves(_found_entries(snapshot, found), found, own)
        if snapshot.groups is None and own is None:
            edges = distances[:, k - 1]
        else:
            edges = distances[np.arange(len(sizes)), (np.cumsum(sizes, axis=1) >= k).argmax(axis=1)]
        inside = distances <= edges[:, None]
        beyond = (
            np.where(inside | (sizes == 0), np.inf, distances).min(axis=1) if find_beyond else edges
        )
        yield Neighbourhoods(batch, distances, entries, sizes, inside.sum(axis=1), beyond)

        (tied,) = (found.distances[:, -1] == edges).nonzero()
        if len(tied) and capacity < snapshot.n_heads:
            again = radius_neighbourhoods(
                snapshot, part[tied], edges[tied], own and own.part(tied), 2 * k + 16, find_beyond
            )
            for neighbourhoods in again:
                yield neighbourhoods._replace(queries=batch.start + tied[neighbourhoods.queries])
