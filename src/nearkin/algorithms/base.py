"""What every algorithm shares: the request and its result, the base classes, and the driver.

An algorithm answers a `SearchRequest` by passing `run_query_blocks` a function that fills a
`Collector` for one block of queries. Most fill it by running *steps*: calls of their kernels, with
all their arguments in place. An index that is asked again and again keeps those steps.
"""

from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, DenseRows, Positions, read_only
from nearkin._utils.threads import balanced_blocks, check_n_jobs, run_each
from nearkin.algorithms.collector import LIST_LANES, MAX_SORTED_LIST, NO_ROW, Collector
from nearkin.algorithms.sorting import write_found
from nearkin.algorithms.sparse_rows import CSRRows
from nearkin.metrics.base import PAIRS_AT_ONCE, Metric, Pairs, Queries
from nearkin.metrics.space import NormSpace, Space, SquaredSpace
from nearkin.simd.compiler import kernel
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.lanes import minimum
from nearkin.simd.loads import aligned_zeros, prefetch

NO_ID_MAP = read_only(np.empty(0, np.int64))
USUAL_K = 10  # For a choice of algorithm that cannot know k.
_PREFETCH_DISTANCE = 16

Block = slice | Positions  # Some of the queries of a search.
# A `partial` of a kernel, which works on the first n queries of a buffer. It returns None, or
# whether it left some of them unanswered.
Step = Callable[[int], object]


def empty_pairs(capacity: int) -> Pairs:
    """Allocate for `capacity` pairs, plus the padding that `Metric.measure` writes."""
    size = capacity + PAIRS_AT_ONCE
    return Pairs(np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size))


class BuildParams(NamedTuple):
    """What every algorithm is built with, besides the rows."""

    metric: Metric
    n_jobs: int | None
    seed: int  # For samples, which never affect an exact answer.

    def rng(self) -> np.random.Generator:
        """Start the seeded random stream afresh."""
        return np.random.default_rng(self.seed)


def checked_build_params(metric: Metric, n_jobs: Any, random_state: Any) -> BuildParams:
    """Refuse an invalid number of threads or seed."""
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
    id_map: NDArray[np.int64] = NO_ID_MAP
    # For the nearest rows: distances beyond which none is needed; slots left over hold `NO_ROW`.
    bounds: NDArray[np.float64] | None = None
    # If not, rows within a radius come in any order, and a query with too many of them gets none.
    is_sorted: bool = True

    @property
    def is_unbounded(self) -> bool:
        """Whether the nearest rows are needed, however far they are."""
        return self.radii is None and self.bounds is None

    def part(self, queries: Block) -> "SearchRequest":
        """Narrow the request to some of its queries."""
        if self.bounds is not None:
            return self._replace(bounds=self.bounds[queries])
        return self if self.radii is None else self._replace(radii=self.radii[queries])

    def by_position(self) -> "SearchRequest":
        """Allow the same rows, but report their positions."""
        positions = np.where(self.id_map >= 0, np.arange(len(self.id_map)), -1)
        return self._replace(id_map=read_only(positions))

    def collector(self, n_queries: int) -> Collector:
        """Make an empty collector."""
        shape = n_queries, self.capacity + -self.capacity % LIST_LANES  # Whole vectors.
        worst_distances = np.empty(n_queries)
        counts = np.zeros(n_queries, np.int64)
        if self.radii is None:
            k = self.capacity
            lists = aligned_zeros((2, *shape), np.int64)
            distances, rows = lists[0].view(np.float64), lists[1]
            radii = worst_distances  # Never read; any array of this type will do.
            worst_distances[:] = np.inf if self.bounds is None else self.bounds
            distances[:] = np.inf if self.bounds is None else self.bounds[:, None]
            rows.fill(NO_ROW)
        else:
            k = 0
            distances, rows = np.empty(shape), np.empty(shape, np.int64)
            radii = self.radii.copy()
            worst_distances[:] = np.inf if self.find_next else radii
        return Collector(distances, rows, worst_distances, k, radii, counts, self.id_map)


def as_float64(queries: DenseRows) -> NDArray[np.float64]:
    """Copy a block of queries into the one form that kernels take: read-only float64 in C order."""
    copy = np.array(queries, np.float64, order="C")
    copy.setflags(write=False)
    return copy


def run_steps(steps: Iterable[Step], n_queries: int) -> bool:
    """Run steps until one leaves a query unanswered, and tell whether all are answered."""
    return not any(step(n_queries) for step in steps)


@kernel
def _scatter(source: NDArray[np.int64], positions: Positions, target: NDArray[np.int64]) -> None:
    """Do ``target[positions] = source`` with prefetching, which NumPy lacks."""
    size = target.strides[0]
    for row in range(positions.shape[0]):
        later = positions[minimum(row + _PREFETCH_DISTANCE, positions.shape[0] - 1)]
        for byte in range(later * size, (later + 1) * size + CACHE_LINE - 8, CACHE_LINE):
            prefetch(target, byte)
        for column in range(np.uint64(target.shape[1])):
            target[np.uint64(positions[row]), column] = source[np.uint64(row), column]


class SearchResult(NamedTuple):
    """The answer to a `SearchRequest`, each query's rows sorted by (distance, row)."""

    distances: NDArray[np.float64]
    rows: NDArray[np.int64]
    counts: NDArray[np.int64]  # Of a request by radius only, as is `next_distances`.
    next_distances: NDArray[np.float64]

    @classmethod
    def empty(cls, n_queries: int, capacity: int) -> "SearchResult":
        """Allocate an answer, and leave it unfilled."""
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

    def as_radius_result(self, is_inside: NDArray[np.bool_], capacity: int) -> "SearchResult":
        """Turn nearest rows into the answer to a request by radius."""
        result = SearchResult.empty(len(is_inside), capacity)
        result.distances.fill(np.inf)
        result.rows.fill(NO_ROW)
        result.next_distances.fill(np.inf)
        result.counts[:] = is_inside.sum(axis=1)
        kept = np.s_[:, : min(capacity, is_inside.shape[1])]
        np.copyto(result.distances[kept], self.distances[kept], where=is_inside[kept])
        np.copyto(result.rows[kept], self.rows[kept], where=is_inside[kept])
        return result

    def fill(self, queries: Block, other: "SearchResult") -> None:
        """Take the results of some queries from another answer."""
        for whole, part in zip(self, other, strict=True):
            whole[queries] = part

    def put(self, queries: Block, collector: Collector, is_sorted: bool = True) -> None:
        """Take the results of some queries from a finished collector."""
        if not 0 < collector.k <= MAX_SORTED_LIST:
            if isinstance(queries, slice):
                queries = np.arange(*queries.indices(len(self.rows)))
            write_found(collector, is_sorted, queries, self.distances, self.rows)
        elif isinstance(queries, slice):
            capacity = self.rows.shape[1]
            self.distances[queries] = collector.distances[:, :capacity]
            self.rows[queries] = collector.rows[:, :capacity]
        else:
            _scatter(collector.distances.view(np.int64), queries, self.distances.view(np.int64))
            _scatter(collector.rows, queries, self.rows)
        if collector.k == 0:
            self.counts[queries] = collector.counts
            self.next_distances[queries] = collector.worst_distances


def run_query_blocks(
    search_block: Callable[[Block, Collector], object],
    n_queries: int,
    request: SearchRequest,
    min_block: int,
    max_block: int,
    n_jobs: int | None,
    reorder: Callable[[list[slice]], Positions] | None = None,
) -> SearchResult:
    """Answer `request`, calling ``search_block(block, collector)`` for each block of queries.

    Fewer than `min_block` queries are not worth a thread, and more than `max_block` take too much
    memory or cache. Queries that fit one block run on this thread, as a slice.

    With several blocks, ``reorder(slices)`` may give an order of the queries in which similar ones
    are adjacent. Each block is then an array of positions.
    """
    result = SearchResult.empty(n_queries, request.capacity)

    def run(block: Block) -> None:
        size = block.stop - block.start if isinstance(block, slice) else len(block)
        collector = request.part(block).collector(size)
        search_block(block, collector)
        result.put(block, collector, request.is_sorted)

    if 0 < n_queries <= max_block and (n_queries <= min_block or n_jobs == 1):
        run(slice(0, n_queries))
        return result
    slices = balanced_blocks(n_queries, min_block, max_block, n_jobs)
    if reorder is None or len(slices) < 2:
        run_each(run, slices, n_jobs)
    else:
        order = reorder(slices)
        run_each(run, [order[block] for block in slices], n_jobs)
    return result


class AlgorithmSpec:
    """A value of the ``algorithm`` parameter, and what it supports. `registry` lists them all."""

    name: str
    is_exact = True
    # The least and the largest value of each key of `algorithm_params`.
    parameter_limits: ClassVar[Mapping[str, tuple[int, int]]] = {}
    takes_dense_rows = True  # If not, they are made sparse.
    takes_sparse_rows = False  # If not, "auto" searches them, with a warning.
    takes_sparse_queries = True  # Against dense rows, for which they are made dense.
    runs_on_gpu = False
    falls_back_to_auto = False  # Under a metric that it does not support. If not, that is an error.

    @classmethod
    def supports(cls, space: Space) -> bool:
        """Tell whether it can search under a metric.

        An exact algorithm for dense rows also gets the metrics that reduce to a norm that it
        supports, such as correlation and Mahalanobis distance.
        """
        return isinstance(space, NormSpace | SquaredSpace)

    @classmethod
    def build(
        cls, rows: CheckedRows, space: Space, params: BuildParams, **algorithm_params: int
    ) -> "Algorithm":
        """Build an exact search on checked rows, under a metric that it supports."""
        raise NotImplementedError


class Algorithm(AlgorithmSpec):
    """An immutable structure over a fixed block of rows, which it knows by position.

    A subclass that has `parameter_limits` takes those parameters as keywords of its constructor.
    """

    min_block = 1  # Fewer queries are not worth a thread.
    max_bytes = 0  # What it may hold besides the rows. Only a memory budget sets and reads this.
    suits_solo = False  # Whether `steps` are as quick for one query at a time as for a batch.

    def __init__(self, rows: Any, params: BuildParams) -> None:
        self._rows = rows  # In whatever form the subclass's kernels take.
        self._params = params

    @classmethod
    def build(
        cls, rows: CheckedRows, space: Space, params: BuildParams, **algorithm_params: int
    ) -> "Algorithm":
        return cls(rows, params, **algorithm_params)

    def find(self, queries: CheckedRows, request: SearchRequest) -> SearchResult:
        """Answer `request` for checked queries of any real dtype."""
        raise NotImplementedError

    def steps(self, queries: Queries, collector: Collector) -> list[Step] | None:
        """Give the steps that search for the queries in a buffer, or None if there are none.

        They may be run many times, on other queries and a cleared collector. The collector may
        hold rows of other segments. If a step leaves a query unanswered, `find` is called. An
        algorithm that has no steps may have some later.
        """
        return None

    def sparse_steps(self, queries: CSRRows, collector: Collector) -> list[Step] | None:
        """Do what `steps` does for a buffer of canonical sparse queries, and the nearest rows."""
        return None

    def for_queries(self, n_queries: int, k: int = USUAL_K) -> "Algorithm":
        """Build whatever so many more queries would earn, and give the algorithm then in use."""
        return self

    def finish_building(self) -> "Algorithm":
        """Build whatever is pending for an index that is kept, and give the algorithm in use."""
        return self

    def query_order(self, queries: CheckedRows) -> Positions:
        """Give an order of the queries that puts similar ones together, for the CPU's cache."""
        return np.arange(queries.shape[0])

    def with_effort_factor(self, effort_factor: int) -> "Algorithm":
        """Give this search with its ef scaled by a factor. An exact one gives itself."""
        return self

    def extended(self, rows: CheckedRows) -> "tuple[Algorithm, CheckedRows] | None":
        """Insert rows without a rebuild, or give None. This algorithm's answers do not change.

        Give the new algorithm, and all the rows inserted since the build, whose positions follow
        those of the built rows. Requests to it must have an `id_map`.
        """
        return None

    def state(self, kept: Positions | None = None) -> dict[str, Any] | None:
        """Give what a model file holds besides the rows, or None if it must be built again.

        With `kept`, the state is for those of the built rows alone, in that order, and holds
        nothing of the others.
        """
        return None


def find_in_parts(
    parts: Iterable[tuple[Algorithm, NDArray[np.int64], int]],
    queries: CheckedRows,
    request: SearchRequest,
) -> SearchResult:
    """Search several algorithms, and merge their results by distance and id.

    Each comes with its `id_map`, and with the most results that it can give.
    """
    results, bounds = [], request.bounds
    for algorithm, id_map, n_rows in parts:
        own = request._replace(
            capacity=min(request.capacity, n_rows), id_map=id_map, is_sorted=True
        )
        own = own._replace(bounds=bounds) if algorithm.is_exact else own
        results.append(algorithm.find(queries, own))
        if bounds is None and request.radii is None and n_rows >= request.capacity:
            bounds = results[-1].distances[:, -1].copy()  # Later parts need no row beyond these.
    return merge_results(results, request)


@kernel
def _merge_two(first: SearchResult, second: SearchResult, merged: SearchResult) -> None:
    """Merge each query's two sorted lists, as far as `merged` has room."""
    n_first, n_second = first.rows.shape[1], second.rows.shape[1]
    for query in range(merged.rows.shape[0]):
        left = right = 0
        for rank in range(merged.rows.shape[1]):
            takes_first = right == n_second or (
                left < n_first
                and (first.distances[query, left], first.rows[query, left])
                <= (second.distances[query, right], second.rows[query, right])
            )
            if takes_first:
                distance, row = first.distances[query, left], first.rows[query, left]
                left += 1
            else:
                distance, row = second.distances[query, right], second.rows[query, right]
                right += 1
            merged.distances[query, rank], merged.rows[query, rank] = distance, row


def merge_results(results: list[SearchResult], request: SearchRequest) -> SearchResult:
    """Merge the sorted answers of several sets of rows to one request."""
    merged, *others = results
    for other in others:
        first = merged
        width = min(request.capacity, first.rows.shape[1] + other.rows.shape[1])
        merged = SearchResult.empty(len(other.rows), width)
        _merge_two(first, other, merged)
        if request.radii is not None:
            np.add(first.counts, other.counts, out=merged.counts)
            np.minimum(first.next_distances, other.next_distances, out=merged.next_distances)
    return merged


def steps_in_parts(
    parts: Iterable[tuple[Algorithm, NDArray[np.int64]]],
    queries: Queries | CSRRows,
    collector: Collector,
) -> list[Step] | None:
    """Give the steps by which several algorithms, each with its `id_map`, fill one collector."""
    steps: list[Step] = []
    for algorithm, id_map in parts:
        own = collector._replace(id_map=id_map)
        if isinstance(queries, CSRRows):
            more = algorithm.sparse_steps(queries, own)
        else:
            more = algorithm.steps(queries, own)
        if more is None:
            return None
        steps += more
    return steps
