"""The interface between `Index` and the search algorithms."""

from numbers import Integral
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import read_only
from nearkin._utils.threads import check_n_jobs
from nearkin.algorithms.collector import LIST_LANES, MAX_SORTED_LIST, NO_ROW, Collector
from nearkin.metrics.base import Metric
from nearkin.simd.compiler import kernel
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.lanes import minimum
from nearkin.simd.loads import prefetch, round_up

_NO_ID_MAP = read_only(np.empty(0, np.int64))
_PREFETCH_DISTANCE = 16


class BuildParams(NamedTuple):
    """What every algorithm is built with, besides the rows."""

    metric: Metric
    n_jobs: int | None
    seed: int  # For samples, which never affect an exact answer.

    def rng(self) -> np.random.Generator:
        """Start the seeded random stream afresh."""
        return np.random.default_rng(self.seed)


def checked_build_params(metric: Metric, n_jobs: Any, random_state: Any) -> BuildParams:
    """Refuse what is no number of threads, or no seed."""
    check_n_jobs(n_jobs)
    if not isinstance(random_state, Integral) or random_state < 0:
        raise ValueError(f"random_state must be an integer from 0 up; got {random_state!r}.")
    return BuildParams(metric, n_jobs, int(random_state))


class SearchRequest(NamedTuple):
    """What to collect for each query.

    Without `radii`, the `capacity` nearest rows. With them, the rows within each query's radius,
    of which `capacity` are kept and all are counted.
    """

    capacity: int
    radii: NDArray[np.float64] | None = None
    find_next: bool = False  # Also find the smallest distance outside the radius.
    # The id to report, and order ties by, for each row; a negative one leaves the row out.
    id_map: NDArray[np.int64] = _NO_ID_MAP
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
        shape = n_queries, round_up(self.capacity, LIST_LANES)
        distances = np.empty(shape)
        rows = np.empty(shape, np.int64)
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
        later = places[minimum(row + _PREFETCH_DISTANCE, places.shape[0] - 1)]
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
        counts = np.empty(n_queries, np.int64)
        next_distances = np.empty(n_queries)
        return cls(np.empty(shape), np.empty(shape, np.int64), counts, next_distances)

    def part(self, queries: slice | NDArray[Any]) -> "SearchResult":
        """Narrow the answer to some of its queries; a slice gives a view."""
        return SearchResult(
            self.distances[queries],
            self.rows[queries],
            self.counts[queries],
            self.next_distances[queries],
        )

    def remapped(self, id_map: NDArray[np.int64], k: int) -> "SearchResult":
        """Give the k nearest rows that `id_map` admits, under those names."""
        ids = np.where(self.rows == NO_ROW, -1, id_map.take(self.rows, mode="clip"))
        distances = np.where(ids < 0, np.inf, self.distances)
        ids = np.where(ids < 0, NO_ROW, ids)
        order = np.arange(len(ids))[:, None], np.lexsort((ids, distances))[:, :k]
        return SearchResult(distances[order], ids[order], self.counts, self.next_distances)

    def cut(self, is_inside: NDArray[np.bool_], capacity: int) -> "SearchResult":
        """Turn nearest rows into the answer to a request by radius."""
        cut = SearchResult.empty(len(is_inside), capacity)
        width = min(capacity, is_inside.shape[1])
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
        if 0 < collector.k <= MAX_SORTED_LIST and not isinstance(queries, slice):
            _scatter(collector.distances.view(np.int64), queries, self.distances.view(np.int64))
            _scatter(collector.rows, queries, self.rows)
            return
        distances, rows = collector.distances[:, :capacity], collector.rows[:, :capacity]
        if not 0 < collector.k <= MAX_SORTED_LIST:
            order = np.lexsort((rows, distances))
            distances = np.take_along_axis(distances, order, 1)
            rows = np.take_along_axis(rows, order, 1)
        self.distances[queries], self.rows[queries] = distances, rows
        if collector.k == 0:
            self.counts[queries], self.next_distances[queries] = (
                collector.counts,
                collector.worst_distances,
            )


class Algorithm(Protocol):
    """An immutable structure over a fixed block of rows, which it knows by position."""

    name: str  # As `Index.algorithm` reports it.

    def find(self, queries: Any, request: SearchRequest) -> SearchResult:
        """Answer `request` for checked queries of any real dtype."""
