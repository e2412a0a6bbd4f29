"""Neighbourhoods for prediction: the k nearest rows and all that tie with the k-th.

A large tie is kept as one *tie set*, so that it costs no more than one row. A tie set is a
duplicate set or, for a sparse query, all the rows that share no column with it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Floats, Ids, Positions
from nearkin.algorithms.base import SearchRequest, SearchResult
from nearkin.algorithms.batches import BATCH_RESULTS, Find, radius_batches
from nearkin.algorithms.collector import NO_ROW
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.search.radius import EXPECTED_WITHIN
from nearkin.index.validation import check_enough_distances
from nearkin.metrics.binary import Jaccard
from nearkin.metrics.space import CorrelationSpace
from nearkin.simd.compiler import inlined, kernel

Counts = NDArray[np.int64]
# The first three tables of `Neighborhoods`: distances, entries and sizes.
_Entries = tuple[Floats, Ids, Counts]


class LeaveOneOutIds(NamedTuple):
    """The ids of queries that are rows of the index, and must not find themselves."""

    ids: Ids
    representatives: Ids  # The id under which a search finds each one, or -1 if it cannot.

    def part(self, queries: slice | Positions) -> "LeaveOneOutIds":
        """Narrow to some of the queries."""
        return LeaveOneOutIds(self.ids[queries], self.representatives[queries])


class Neighborhoods(NamedTuple):
    """The neighbours of a batch of queries, as a row of *entries* for each, sorted by distance.

    An entry is either one row, with its id and the size 1, or tie set g, with ``~g`` and its number
    of rows. An entry of size 0 is padding. An entry of negative size is subtracted from a tie set
    that follows it at the same distance. For example, let the identical rows 4, 7 and 9 be set 0,
    and let row 7 be a query that leaves itself out::

        distances   0.0   0.0   1.5
        entries       7    ~0     2
        sizes        -1     3     1

    Its neighbours are the rows 4 and 9 at distance 0, and row 2 at 1.5.
    """

    queries: slice | Positions  # Positions among all the queries.
    distances: Floats
    entries: Ids
    sizes: Counts
    counts: Counts  # The entries in use for each query.
    next_distances: Floats  # The next larger distance, or infinity; only if that was asked for.
    # Whether one more tie set, numbered after the duplicate sets, holds all the rows of the index.
    has_all_rows_set: bool = False

    def positions(self) -> Positions:
        """Give `queries` as an array."""
        queries = self.queries
        return np.arange(queries.start, queries.stop) if isinstance(queries, slice) else queries

    def part(self, some: slice | NDArray[np.bool_]) -> "Neighborhoods":
        """Narrow to some of the batch."""
        return Neighborhoods(
            self.positions()[some].copy(),  # A view would keep all the positions alive.
            self.distances[some],
            self.entries[some],
            self.sizes[some],
            self.counts[some],
            self.next_distances[some],
            self.has_all_rows_set,
        )

    def nearest(self, k: int) -> "Neighborhoods":
        """Give what a search for a smaller k would have found."""
        is_inside = self.distances <= self.ranked_distances(k)[:, -1:]
        counts = np.minimum(np.count_nonzero(is_inside, axis=1), self.counts)
        width = int(counts.max())
        next_distances = _nearest_outside(self.distances, self.sizes, is_inside)
        return Neighborhoods(
            self.queries,
            self.distances[:, :width].copy(),
            self.entries[:, :width].copy(),
            self.sizes[:, :width].copy(),
            counts,
            np.minimum(next_distances, self.next_distances),
            self.has_all_rows_set,
        )

    def row_counts(self) -> Counts:
        """Count the rows that each entry adds, after the subtractions."""
        totals = np.maximum(np.cumsum(self.sizes, axis=1), 0)
        return np.diff(np.maximum.accumulate(totals, axis=1), axis=1, prepend=0)

    def ranked_distances(self, k: int) -> Floats:
        """Give the distances of each query's k nearest rows, counting every row of a tie set."""
        if self.sizes.shape[1] >= k and (self.sizes[:, :k] == 1).all():
            return self.distances[:, :k]
        return _ranked_distances(self.distances, self.sizes, k)


def _nearest_outside(distances: Floats, sizes: Counts, is_inside: NDArray[np.bool_]) -> Floats:
    """Give each query's smallest distance among the entries that are not inside, or infinity."""
    return np.where(is_inside | (sizes == 0), np.inf, distances).min(axis=1)


def _ranked_distances(distances: Floats, sizes: Counts, k: int) -> Floats:
    ranked = np.empty((len(sizes), k))
    _fill_ranked_distances(distances, sizes, ranked)
    return ranked


@inlined
def rank_distances(distances: Floats, sizes: Counts, ranked: Floats) -> None:
    """Do what `Neighborhoods.ranked_distances` does, for one query."""
    rank = n_rows = 0
    for entry in range(sizes.shape[0]):
        n_rows += sizes[entry]
        while rank < n_rows and rank < ranked.shape[0]:
            ranked[rank] = distances[entry]
            rank += 1


@kernel
def _fill_ranked_distances(distances: Floats, sizes: Counts, ranked: Floats) -> None:
    for query in range(ranked.shape[0]):
        rank_distances(distances[query], sizes[query], ranked[query])


def _entries_of(snapshot: Snapshot, found: SearchResult) -> _Entries:
    if snapshot.duplicate_sets is None:
        return found.distances, found.rows, (found.rows != NO_ROW).astype(np.int64)
    return found.distances, *snapshot.duplicate_sets.entries(found.rows)


def _merged(*parts: _Entries) -> _Entries:
    """Join entries, sorted by distance; among equals, the earlier part comes first."""
    distances, entries, sizes = (np.column_stack(columns) for columns in zip(*parts, strict=True))
    order = np.arange(len(sizes))[:, None], np.lexsort((sizes == 0, distances))
    return distances[order], entries[order], sizes[order]


def _shifted_left(values: NDArray[Any], moves: NDArray[np.bool_], padding: float) -> NDArray[Any]:
    """Replace each value where `moves` is set with the next in its row, or with `padding`."""
    shifted = values.copy()
    np.copyto(shifted[:, :-1], values[:, 1:], where=moves[:, :-1])
    shifted[moves[:, -1], -1] = padding
    return shifted


def _leaving_out(found: _Entries, found_ids: Ids, left_out: LeaveOneOutIds | None) -> _Entries:
    """Drop each query's own row, or subtract it from its duplicate set."""
    if left_out is None:
        return found
    distances, entries, sizes = found
    is_own = found_ids == left_out.representatives[:, None]
    is_in_set = (is_own & (sizes > 1)).any(axis=1)
    if not is_in_set.any():
        moves = np.logical_or.accumulate(is_own, axis=1)
        return (
            _shifted_left(distances, moves, np.inf),
            _shifted_left(entries, moves, NO_ROW),
            _shifted_left(sizes, moves, 0),
        )
    own_distances = np.where(is_own, distances, np.inf).min(axis=1)
    subtracted = own_distances, left_out.ids, -is_in_set.astype(np.int64)
    return _merged(subtracted, (distances, entries, np.where(is_own & (sizes == 1), 0, sizes)))


def _count_entries(sizes: Counts) -> Counts:
    """Count each query's entries, up to the last that is not padding."""
    return ((sizes != 0) * np.arange(1, sizes.shape[1] + 1)).max(axis=1)


@kernel
def _pad(counts: Counts, distances: Floats, rows: Ids) -> None:
    """Empty the slots past each query's count, which an unsorted result leaves as they were."""
    for query in range(counts.shape[0]):
        for slot in range(counts[query], rows.shape[1]):
            distances[query, slot], rows[query, slot] = np.inf, NO_ROW


def _within_radius(
    snapshot: Snapshot,
    queries: CheckedRows,
    positions: Positions,
    request: SearchRequest,
    left_out: LeaveOneOutIds | None,
) -> Iterator[Neighborhoods]:
    batches = radius_batches(snapshot.find, snapshot.n_distinct, queries[positions], request)
    for some, found in batches:
        if not request.is_sorted:
            _pad(found.counts, found.distances, found.rows)
        tables, counts = _entries_of(snapshot, found), found.counts
        if left_out is not None:
            tables = _leaving_out(tables, found.rows, left_out.part(positions[some]))
            counts = _count_entries(tables[2])
        yield Neighborhoods(positions[some], *tables, counts, found.next_distances)


def _no_overlap_distance(snapshot: Snapshot) -> float:
    """Give the distance of sparse rows that share no column, if the metric has one for all."""
    return 0.0 if snapshot.config.space.metric.is_inner_product() else 1.0


def _with_no_overlap_rows(
    snapshot: Snapshot, queries: CheckedRows, positions: Positions, left_out: LeaveOneOutIds | None
) -> Iterator[Neighborhoods]:
    """Yield neighbourhoods that reach the rows which share no column with a sparse query.

    The rows that do share one are listed. The others are all equally far, and are not listed: they
    are the set of all rows, less an entry of negative size for each listed row.
    """
    distance = _no_overlap_distance(snapshot)
    radii = np.full(len(positions), np.nextafter(distance, -1))
    request = SearchRequest(EXPECTED_WITHIN, radii)
    all_rows_set = ~len(snapshot.duplicate_sets.representatives) if snapshot.duplicate_sets else ~0
    batches = radius_batches(snapshot.find, snapshot.n_distinct, queries[positions], request)
    for some, found in batches:
        own = None if left_out is None else left_out.part(positions[some])
        overlapping = _, entries, sizes = _entries_of(snapshot, found)
        far = np.full(len(some), distance)
        parts = [
            _leaving_out(overlapping, found.rows, own),
            (np.full(entries.shape, distance), entries, -sizes),
        ]
        if own is not None:
            was_found = (found.rows == own.representatives[:, None]).any(axis=1)
            is_subtracted = (own.representatives >= 0) & ~was_found
            parts.append((far, own.ids, -is_subtracted.astype(np.int64)))
        parts.append((far, np.full(len(some), all_rows_set), np.full(len(some), snapshot.n_rows)))
        distances, entries, sizes = _merged(*parts)
        yield Neighborhoods(
            positions[some],
            distances,
            entries,
            sizes,
            _count_entries(sizes),
            np.full(len(some), np.inf),
            has_all_rows_set=True,
        )


def _reach_no_overlap_rows(
    snapshot: Snapshot, queries: CheckedRows, radii: Floats
) -> NDArray[np.bool_]:
    """Tell which sparse queries have a radius that reaches the rows with no shared column.

    This is only true where no row can be further than those, so that all rows are inside.
    """
    space = snapshot.config.space
    metric = space.metric
    if isinstance(queries, np.ndarray) or isinstance(space, CorrelationSpace):
        return np.zeros(len(radii), bool)
    if isinstance(metric, Jaccard):
        return radii >= _no_overlap_distance(snapshot)
    if (metric.on_unit_rows or metric.is_inner_product()) and snapshot.is_nonnegative:
        has_negative = np.diff((queries < 0).indptr) > 0
        return np.asarray((radii >= _no_overlap_distance(snapshot)) & ~has_negative)
    return np.zeros(len(radii), bool)


def radius_neighborhoods(
    snapshot: Snapshot,
    queries: CheckedRows,
    radii: Floats,
    find_next: bool,
    left_out: LeaveOneOutIds | None,
    expected: int = EXPECTED_WITHIN,
    is_sorted: bool = True,
) -> Iterator[Neighborhoods]:
    """Yield every query once, with the rows within its radius. `expected` guesses their number.

    Unless `is_sorted`, a query's entries may come in any order if none of them is subtracted.
    """
    snapshot.expect(len(radii))
    reaches_all = _reach_no_overlap_rows(snapshot, queries, radii)
    if reaches_all.any():
        yield from _with_no_overlap_rows(snapshot, queries, np.flatnonzero(reaches_all), left_out)
    others = np.flatnonzero(~reaches_all)
    request = SearchRequest(expected, radii[others], find_next, is_sorted=is_sorted)
    yield from _within_radius(snapshot, queries, others, request, left_out)


def has_open_tie(distances: Floats, ids: Ids, kth_distances: Floats) -> NDArray[np.bool_]:
    """Tell which queries' last result is as far as their k-th, so that unfound rows may tie too."""
    return np.asarray((distances[:, -1] == kth_distances) & (ids[:, -1] != NO_ROW))


def nearest_neighborhoods(
    snapshot: Snapshot,
    find: Find,
    queries: CheckedRows,
    k: int,
    find_next: bool,
    left_out: LeaveOneOutIds | None,
) -> Iterator[Neighborhoods]:
    """Yield every query once, with all the rows that are no further than its k-th.

    One more row than needed shows whether the k-th distance is tied. Queries for which it is are
    searched again by radius, unless the search is approximate. `find` makes the first search.
    """
    needed = k if left_out is None else k + 1
    capacity = min(needed + 1, snapshot.n_distinct)
    n_queries = queries.shape[0]
    batch_size = max(1, BATCH_RESULTS // (needed + 1))
    for start in range(0, n_queries, batch_size):
        batch = slice(start, min(start + batch_size, n_queries))
        part = queries if n_queries <= batch_size else queries[batch]
        own = None if left_out is None else left_out.part(batch)
        found = find(part, SearchRequest(capacity))
        if snapshot.config.is_precomputed:
            check_enough_distances(found.rows, needed)
        distances, entries, sizes = _leaving_out(_entries_of(snapshot, found), found.rows, own)
        ranked = (
            distances if snapshot.duplicate_sets is None else _ranked_distances(distances, sizes, k)
        )
        kth_distances = ranked[:, k - 1]
        is_inside = distances <= kth_distances[:, None]
        next_distances = (
            _nearest_outside(distances, sizes, is_inside) if find_next else kth_distances
        )
        counts = is_inside.sum(axis=1)
        first = Neighborhoods(batch, distances, entries, sizes, counts, next_distances)

        is_tied = has_open_tie(found.distances, found.rows, kth_distances)
        (tied,) = is_tied.nonzero()
        if not len(tied) or capacity == snapshot.n_distinct or not snapshot.is_exact:
            yield first
            continue
        if len(tied) < len(is_tied):
            yield first.part(~is_tied)
        own = None if own is None else own.part(tied)
        for again in radius_neighborhoods(
            snapshot, part[tied], kth_distances[tied], find_next, own, expected=2 * k + 16
        ):
            yield again._replace(queries=start + tied[again.queries])
