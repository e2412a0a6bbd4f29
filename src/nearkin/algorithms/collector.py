"""Where a search puts the rows that it finds: the k nearest, or all those within a radius.

An algorithm only walks its structure, offers rows, and skips whatever is provably beyond
``worst_distances[query]``. What is kept, and how the limit shrinks, is decided here.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import read_only
from nearkin.simd.across import first_bits, row_bits, shift_in
from nearkin.simd.compiler import kernel, record
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.lanes import filled, maximum, minimum, where
from nearkin.simd.loads import load, prefetch, round_up, store

NO_ROW = np.iinfo(np.int64).max

_OWN_POSITIONS = read_only(np.empty(0, np.int64))

_LANES = 8
_FETCHED_AHEAD = 16
# Shifting a sorted list has no unpredictable branch, which beats a heap up to about this size.
_MAX_SORTED_LIST = 256


@record
class Collector(NamedTuple):
    """The running results of a block of queries; empty places hold (inf, `NO_ROW`)."""

    distances: NDArray[np.float64]
    rows: NDArray[np.int64]
    worst_distances: NDArray[np.float64]
    k: int  # 0 collects by radius.
    radii: NDArray[np.float64]
    counts: NDArray[np.int64]  # Rows within the radius, those that found no place included.
    id_map: NDArray[np.int64]  # As in `SearchRequest`, or empty.

    def allowed_mask(self, first: int, count: int) -> int:
        """Give a bit for each of up to 64 consecutive rows that is not left out."""
        bits = first_bits(count)
        if self.id_map.shape[0]:
            for offset in range(count):
                bits &= ~((self.id_map[first + offset] < 0) << offset)
        return int(bits)

    def wanted(self, query: int, distance: float, first: int) -> int:
        """Give a bit for each of 64 rows that, at `distance` or more, could change anything."""
        if self.k == 0 or distance != self.worst_distances[query]:
            return -1 if distance <= self.worst_distances[query] else 0
        last = self.rows[query, self.k - 1 if self.k <= _MAX_SORTED_LIST else 0]
        if self.id_map.shape[0] == 0:
            return int(first_bits(maximum(last - first, 0)))
        return (
            row_bits(load(self.id_map, first, 64) < last)[0]
            if first + 64 <= self.id_map.shape[0]
            else -1
        )

    def add(self, query: int, distance: float, row: int) -> None:
        """Consider one row, which must not have been offered for this query before."""
        distances, rows, worst_distances, k, radii, counts, id_map = self
        if id_map.shape[0]:
            row = id_map[row]
            if row < 0:
                return
        capacity = distances.shape[1]
        if k == 0:
            if distance > radii[query]:
                worst_distances[query] = minimum(worst_distances[query], distance)
                return
            if counts[query] < capacity:
                distances[query, counts[query]] = distance
                rows[query, counts[query]] = row
            counts[query] += 1
        elif k <= _MAX_SORTED_LIST:
            last_distances, last_rows = filled(-np.inf, 1, _LANES), filled(row, 1, _LANES)
            last_later = last_distances > distance
            for at in range(query * capacity, (query + 1) * capacity, _LANES):
                held, held_rows = load(distances, at, _LANES), load(rows, at, _LANES)
                later = (held > distance) | ((held == distance) & (held_rows > row))
                moved = shift_in(last_later, later)
                store(
                    distances, at, maximum(shift_in(last_distances, held), minimum(held, distance))
                )
                store(
                    rows,
                    at,
                    where(moved, shift_in(last_rows, held_rows), where(later, row, held_rows)),
                )
                last_distances, last_rows, last_later = held, held_rows, later
            worst_distances[query] = distances[query, k - 1]
        elif distance < worst_distances[query] or (
            distance == worst_distances[query] and row < rows[query, 0]
        ):
            place, child = 0, 1  # A max-heap: replace the root and sift down.
            while child < k:
                other = minimum(child + 1, k - 1)
                left, right = distances[query, child], distances[query, other]
                child += (right > left) | (
                    (right == left) & (rows[query, other] > rows[query, child])
                )
                largest = maximum(left, right)
                if largest < distance or (largest == distance and rows[query, child] < row):
                    break
                distances[query, place], rows[query, place] = largest, rows[query, child]
                place, child = child, 2 * child + 1
            distances[query, place], rows[query, place] = distance, row
            worst_distances[query] = distances[query, 0]


class SearchRequest(NamedTuple):
    """What to collect for each query.

    Without `radii`, the `capacity` nearest rows. With them, the rows within each query's radius,
    of which `capacity` are kept and all are counted.
    """

    capacity: int
    radii: NDArray[np.float64] | None = None
    find_next: bool = False  # Also find the smallest distance outside the radius.
    # The id to report, and order ties by, for each row; a negative one leaves the row out.
    id_map: NDArray[np.int64] = _OWN_POSITIONS
    is_exact: bool = False  # Even from an approximate algorithm.
    # For the nearest rows: distances beyond which none is needed, leaving places to `NO_ROW`.
    bounds: NDArray[np.float64] | None = None

    def part(self, queries: slice | NDArray[np.intp]) -> "SearchRequest":
        """Narrow the request to some of its queries."""
        if self.bounds is not None:
            return self._replace(bounds=self.bounds[queries])
        return self if self.radii is None else self._replace(radii=self.radii[queries])

    def by_position(self) -> "SearchRequest":
        """Admit the same rows, but report their positions."""
        positions = np.where(self.id_map >= 0, np.arange(len(self.id_map)), -1)
        return self._replace(id_map=read_only(positions))

    def collector(self, n_queries: int) -> Collector:
        """Make an empty collector."""
        shape = n_queries, round_up(self.capacity, _LANES)
        distances, rows = np.empty(shape), np.empty(shape, np.int64)
        worst_distances = np.empty(n_queries)
        distances[:], rows[:], worst_distances[:] = np.inf, NO_ROW, np.inf
        counts = np.zeros(n_queries, np.int64)
        if self.bounds is not None:
            distances[:], worst_distances[:] = self.bounds[:, None], self.bounds
        if self.radii is None:
            return Collector(
                distances,
                rows,
                worst_distances,
                self.capacity,
                worst_distances,
                counts,
                self.id_map,
            )
        if not self.find_next:
            worst_distances[:] = self.radii
        return Collector(
            distances, rows, worst_distances, 0, self.radii.copy(), counts, self.id_map
        )


@kernel
def _scatter(
    source: NDArray[np.int64], places: NDArray[np.intp], target: NDArray[np.int64]
) -> None:
    """Copy rows to scattered places, which unlike NumPy does not wait for each in turn."""
    size = target.strides[0]
    for row in range(places.shape[0]):
        later = places[minimum(row + _FETCHED_AHEAD, places.shape[0] - 1)]
        for byte in range(later * size, (later + 1) * size + CACHE_LINE - 8, CACHE_LINE):
            prefetch(target, byte)
        for column in range(np.uint64(target.shape[1])):
            target[np.uint64(places[row]), column] = source[np.uint64(row), column]


class SearchResult(NamedTuple):
    """The answer to a `SearchRequest`, each query's rows sorted by (distance, row)."""

    distances: NDArray[np.float64]
    rows: NDArray[np.int64]
    counts: NDArray[np.int64]  # Of a request by radius only, as is `next_distances`.
    next_distances: NDArray[np.float64]

    @classmethod
    def empty(cls, n_queries: int, capacity: int) -> "SearchResult":
        """Make room for an answer."""
        shape = n_queries, capacity
        counts, next_distances = np.empty(n_queries, np.int64), np.empty(n_queries)
        return cls(np.empty(shape), np.empty(shape, np.int64), counts, next_distances)

    def part(self, queries: slice | NDArray[Any]) -> "SearchResult":
        """Narrow the answer to some of its queries; a slice gives a view."""
        return SearchResult(
            self.distances[queries],
            self.rows[queries],
            self.counts[queries],
            self.next_distances[queries],
        )

    def renamed(self, id_map: NDArray[np.int64], k: int) -> "SearchResult":
        """Give the k nearest rows that `id_map` admits, under those names."""
        ids = np.where(self.rows == NO_ROW, -1, id_map.take(self.rows, mode="clip"))
        distances, ids = np.where(ids < 0, np.inf, self.distances), np.where(ids < 0, NO_ROW, ids)
        order = np.arange(len(ids))[:, None], np.lexsort((ids, distances))[:, :k]
        return SearchResult(distances[order], ids[order], self.counts, self.next_distances)

    def cut(self, is_inside: NDArray[np.bool_], capacity: int) -> "SearchResult":
        """Turn nearest rows into the answer to a request by radius."""
        cut, width = SearchResult.empty(len(is_inside), capacity), min(capacity, is_inside.shape[1])
        cut.distances[:], cut.rows[:], cut.next_distances[:] = np.inf, NO_ROW, np.inf
        for whole, part in (cut.distances, self.distances), (cut.rows, self.rows):
            np.copyto(whole[:, :width], part[:, :width], where=is_inside[:, :width])
        cut.counts[:] = is_inside.sum(axis=1)
        return cut

    def fill(self, queries: slice | NDArray[np.intp], other: "SearchResult") -> None:
        """Take the results of some queries from another answer."""
        for whole, part in zip(self, other, strict=True):
            whole[queries] = part

    def put(self, queries: slice | NDArray[np.intp], collector: Collector) -> None:
        """Take the results of some queries from a finished collector."""
        capacity = self.rows.shape[1]
        if 0 < collector.k <= _MAX_SORTED_LIST and not isinstance(queries, slice):
            _scatter(collector.distances.view(np.int64), queries, self.distances.view(np.int64))
            _scatter(collector.rows, queries, self.rows)
            return
        distances, rows = collector.distances[:, :capacity], collector.rows[:, :capacity]
        if not 0 < collector.k <= _MAX_SORTED_LIST:
            order = np.lexsort((rows, distances))
            distances, rows = (
                np.take_along_axis(distances, order, 1),
                np.take_along_axis(rows, order, 1),
            )
        self.distances[queries], self.rows[queries] = distances, rows
        if collector.k == 0:
            self.counts[queries], self.next_distances[queries] = (
                collector.counts,
                collector.worst_distances,
            )
