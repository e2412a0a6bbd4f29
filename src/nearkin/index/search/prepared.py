"""Searches for a few queries at a time, with all that can be done once done beforehand.

Like a prepared statement, a prepared search has its buffers allocated and its kernels
chained. It runs the same steps as `Algorithm.find`. Wherever it gives None, the caller takes the
general path, which also reports any error.
"""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_EXACT_INTEGER, Floats, Ids, read_only
from nearkin._utils.threads import blocks, thread_count
from nearkin.algorithms.base import SearchRequest, SearchResult, Step
from nearkin.algorithms.collector import MAX_SORTED_LIST, Collector, clear_collector
from nearkin.algorithms.recall.monitor import RecallMonitor
from nearkin.algorithms.sparse_rows import CSRRows, canonicalize, empty_csr
from nearkin.index.core.duplicates import NO_DUPLICATES, DuplicateSets, add_members, mark_sets
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.search.nearest import nearest
from nearkin.index.search.radius import RadiusResult, SoloSearch, within
from nearkin.index.search.ties import Neighborhoods, rank_distances
from nearkin.metrics.base import Queries
from nearkin.simd.chain import MAX_CHAINS, Chain, ParallelChains
from nearkin.simd.compiler import kernel
from nearkin.simd.lanes import absolute

CALLS_BEFORE_PREPARING = 8  # Preparing takes about as long as this many calls save.
_MAX_KEYS = 32
_MAX_QUERIES = 256
# By radius, under an algorithm that is quicker on a batch: so many queries, or so many products.
_MAX_SOLO_QUERIES, _MAX_SOLO_WORK = 2, 1 << 21
_MAX_BUFFER_VALUES = 1 << 18
_MIN_SPARSE_VALUES = 1 << 10

# k; the size and the number of the blocks of queries; whether groups are spelled out; and any
# monitor that sees the results.
_Key = tuple[int, int, int, bool, RecallMonitor | None]
_SparseKey = tuple[int, int, int, bool]  # k; the most queries and values; and the same for groups.


class Prepared(Protocol):
    """A task with its buffers in place."""

    def run(self, argument: Any) -> Any:
        """Give the result, or None to leave the argument to the general path."""


_NONE_IDLE: list[Prepared] = []


class PreparedPool:
    """Idle tasks by key. A thread takes one, or makes another. A copy or a pickle is empty."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, list[Prepared] | None] = {}
        self._n_calls = 0
        self._has_overflowed = False

    def run(
        self, key: Any, argument: Any, prepare: Callable[[Any, Any], Prepared | None], owner: Any
    ) -> Any:
        """Run the task that ``prepare(owner, key)`` makes, if it makes one and calls are many."""
        idle = self._idle.get(key, _NONE_IDLE)
        if idle is None:
            return None
        task: Prepared | None
        try:
            task = idle.pop()
        except IndexError:
            self._n_calls += 1
            if self._n_calls <= CALLS_BEFORE_PREPARING:
                return None
            task = prepare(owner, key)
            if len(self._idle) >= _MAX_KEYS:
                self._idle, self._has_overflowed = {}, True
            if self._has_overflowed:  # Calls that cycle through many keys must not each prepare.
                self._n_calls = 0
            idle = self._idle.setdefault(key, None if task is None else [])
            if task is None or idle is None:
                return None
        result = task.run(argument)
        idle.append(task)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedPool, ()


@kernel
def _start(queries: Queries, allows_nan: bool, collector: Collector, n_queries: int) -> bool:
    """Clear the collector, and tell whether any value needs the general path's checks."""
    collector.clear(n_queries)
    is_unusual = False
    for query in range(n_queries):
        for column in range(np.uint64(queries.shape[1])):
            size = absolute(queries[np.uint64(query), column])
            is_unusual |= (size >= MAX_EXACT_INTEGER) | ((size != size) & (not allows_nan))
    return is_unusual


def _search_steps(
    snapshot: Snapshot, queries: Queries | CSRRows, collector: Collector
) -> list[Step] | None:
    """Give the steps that collect the nearest representatives of all the segments."""
    if collector.k > MAX_SORTED_LIST:
        return None
    steps = snapshot.steps(queries, collector)
    if steps is None:
        return None
    if isinstance(queries, CSRRows):
        check = partial(canonicalize, queries, snapshot.config.n_features, empty_csr(0))
        return [check, partial(clear_collector, collector), *steps]
    return [partial(_start, queries, snapshot.config.space.allows_nan, collector), *steps]


class _PreparedSearch:
    """A search for the k nearest rows of as many queries as its buffer holds, or fewer."""

    def __init__(
        self, queries: Floats, chain: Chain | ParallelChains, collector: Collector
    ) -> None:
        self._queries = queries
        self._chain = chain
        self._distances = collector.distances[:, : collector.k]
        self._ids = collector.rows[:, : collector.k]

    def run(self, queries: NDArray[Any]) -> tuple[Floats, Ids] | None:
        n_queries = len(queries)
        if n_queries == len(self._queries):  # Slices would take a third of a short search's time.
            self._queries[...] = queries
            distances, ids = self._distances, self._ids
        else:
            self._queries[:n_queries] = queries
            distances, ids = self._distances[:n_queries], self._ids[:n_queries]
        return None if self._chain.run(n_queries) else (distances.copy(), ids.copy())


def _block_steps(
    snapshot: Snapshot, queries: Queries | CSRRows, expands_groups: bool, collector: Collector
) -> list[Step] | None:
    if not expands_groups or snapshot.duplicate_sets is None:
        return _search_steps(snapshot, queries, collector)
    distinct = SearchRequest(min(collector.k, snapshot.n_distinct)).collector(len(collector.rows))
    steps = _search_steps(snapshot, queries, distinct)
    expand = partial(
        add_members, distinct.distances, distinct.rows, snapshot.duplicate_sets, collector
    )
    return None if steps is None else [*steps, expand]


def _prepare(snapshot: Snapshot, key: _Key) -> _PreparedSearch | None:
    k, size, n_blocks, expands_groups, monitor = key
    n_values = size * n_blocks * (snapshot.config.n_features + k)
    if not (0 < k <= min(snapshot.n_rows, MAX_SORTED_LIST) and n_values <= _MAX_BUFFER_VALUES):
        return None
    queries = np.zeros((size * n_blocks, snapshot.config.n_features))
    collector = SearchRequest(k).collector(len(queries))
    chains = []
    for block in blocks(len(queries), size):
        own = collector._replace(
            distances=collector.distances[block],
            rows=collector.rows[block],
            worst_distances=collector.worst_distances[block].copy(),
            counts=collector.counts[block].copy(),
        )
        steps = _block_steps(snapshot, read_only(queries[block]), expands_groups, own)
        if steps is None:
            return None
        if monitor is not None:
            steps.append(monitor.detector.watching_step(own.distances, k))
        chains.append(Chain(steps))
    chain = chains[0] if n_blocks == 1 else ParallelChains(chains, size)
    return _PreparedSearch(queries, chain, collector)


class _PreparedSparseSearch:
    """A search for the k nearest rows of a CSR matrix that fits its buffer."""

    def __init__(self, queries: CSRRows, chain: Chain, collector: Collector) -> None:
        self._queries = queries
        self._chain = chain
        self._distances = collector.distances[:, : collector.k]
        self._ids = collector.rows[:, : collector.k]

    @classmethod
    def prepare(cls, snapshot: Snapshot, key: _SparseKey) -> "_PreparedSparseSearch | None":
        k, n_queries, n_values, expands_groups = key
        if not 0 < k <= min(snapshot.n_rows, MAX_SORTED_LIST) or n_values > _MAX_BUFFER_VALUES:
            return None
        queries, collector = empty_csr(n_queries, n_values), SearchRequest(k).collector(n_queries)
        steps = _block_steps(snapshot, queries, expands_groups, collector)
        return None if steps is None else cls(queries, Chain(steps), collector)

    def run(self, matrix: Any) -> tuple[Floats, Ids] | None:
        starts, columns, values = self._queries
        n_queries, n_values = matrix.shape[0], len(matrix.data)
        if (
            len(matrix.indptr) != n_queries + 1
            or not len(matrix.indices) == n_values == matrix.indptr[-1]
        ):
            return None
        starts[: n_queries + 1] = matrix.indptr
        columns[:n_values], values[:n_values] = matrix.indices, matrix.data
        has_wrapped = matrix.indices.itemsize > 4 and (columns[:n_values] != matrix.indices).any()
        if has_wrapped or self._chain.run(n_queries):
            return None
        return self._distances[:n_queries].copy(), self._ids[:n_queries].copy()


def _rounded_up(count: int) -> int:
    """Round to three binary digits, so that few prepared searches serve calls of all sizes."""
    return count + -count % (1 << max(count.bit_length() - 3, 0))


class Searches:
    """The searches of a snapshot, which are prepared for each k and for numbers of queries."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._pool = PreparedPool()
        self._min_block = _MAX_QUERIES
        for segment in snapshot.segments:
            self._min_block = min(self._min_block, segment.algorithm.min_block)

    @cached_property
    def _n_threads(self) -> int:
        return min(thread_count(self.snapshot.config.params.n_jobs), MAX_CHAINS)

    def try_nearest(
        self,
        queries: NDArray[Any],
        k: int,
        expands_groups: bool = True,
        monitor: RecallMonitor | None = None,
    ) -> tuple[Floats, Ids] | None:
        """Run a prepared search, for a matrix of real queries of the index's width and any k."""
        n_queries = len(queries)
        if n_queries == 1:
            key: _Key = k, 1, 1, expands_groups, monitor
        elif 0 < n_queries <= _MAX_QUERIES:
            n_blocks = 1
            if n_queries > self._min_block:
                n_blocks = min(self._n_threads, -(-n_queries // self._min_block))
            size = _rounded_up(-(-n_queries // n_blocks))
            key = k, size, -(-n_queries // size), expands_groups, None
        else:
            return None
        return self._pool.run(key, queries, _prepare, self.snapshot)

    def try_nearest_sparse(
        self, queries: Any, k: int, expands_groups: bool = True
    ) -> tuple[Floats, Ids] | None:
        """Do what `try_nearest` does for a CSR matrix, unless it is worth several threads."""
        n_queries, n_values = queries.shape[0], len(queries.data)
        if not 0 < n_queries <= (self._min_block if self._n_threads > 1 else _MAX_QUERIES):
            return None
        # Only the part of a buffer that is used costs time.
        sizes = (
            1 << (n_queries - 1).bit_length(),
            max(1 << n_values.bit_length(), _MIN_SPARSE_VALUES),
        )
        key = k, *sizes, expands_groups
        return self._pool.run(key, queries, _PreparedSparseSearch.prepare, self.snapshot)

    def nearest(self, queries: Any, k: int, expands_groups: bool = True) -> tuple[Floats, Ids]:
        """Give the k nearest rows of checked queries, or their nearest representatives."""
        config = self.snapshot.config
        if queries.shape[1] == config.n_features and not config.is_precomputed:
            is_dense = isinstance(queries, np.ndarray)
            attempt = self.try_nearest if is_dense else self.try_nearest_sparse
            found = attempt(queries, k, expands_groups)
            if found is not None:
                return found
        if expands_groups:
            return nearest(self.snapshot, queries, k)
        result = self.snapshot.find(queries, SearchRequest(k))
        return result.distances, result.rows

    def find(self, queries: Any, request: SearchRequest) -> SearchResult:
        """Do what `Snapshot.find` does for the nearest rows."""
        distances, ids = self.nearest(queries, request.capacity, expands_groups=False)
        return SearchResult(distances, ids, np.empty(len(ids), np.int64), np.empty(len(ids)))

    def within(self, queries: Any, radii: Floats, by_id: bool, own_ids: Ids | None) -> RadiusResult:
        """Give the rows within each query's radius, less its own id."""
        snapshot = self.snapshot
        left_out = np.full(len(radii), -1) if own_ids is None else own_ids
        is_little = (
            len(radii) <= _MAX_SOLO_QUERIES
            or snapshot.suits_solo
            or (queries.size * snapshot.n_rows <= _MAX_SOLO_WORK)
        )
        if is_little and 0 < len(radii) <= _MAX_QUERIES:
            parts = self._pool.run(by_id, (queries, radii, left_out), SoloSearch.prepare, snapshot)
            if parts is not None:
                return RadiusResult(len(radii), parts, snapshot.config.params.n_jobs)
        return within(snapshot, queries, radii, by_id, left_out)

    # `MonitoredSearches` overrides these.

    def for_own_rows(self) -> "Searches":
        """Give the searches for queries that are the index's own rows."""
        return self

    def for_steps(self, k: int) -> tuple["Searches", RecallMonitor | None]:
        """Give the searches whose steps find k rows now, and any monitor that must see them."""
        return self, None

    def for_radius(self, queries: Any) -> "Searches":
        """Give the searches within a radius of some queries."""
        return self


def neighborhood_steps(
    searches: Searches, queries: Queries, k: int
) -> tuple[Neighborhoods, Floats, list[Step]] | None:
    """Give steps that find what `nearest_neighborhoods` does, unless a tie needs a second search.

    They fill the neighbourhoods, and the distances of the k nearest rows.
    """
    collector = SearchRequest(min(k + 1, searches.snapshot.n_distinct)).collector(len(queries))
    current, monitor = searches.for_steps(collector.k)
    snapshot = current.snapshot
    steps = _search_steps(snapshot, queries, collector)
    if steps is None:
        return None
    if monitor is not None:
        steps.append(monitor.detector.watching_step(collector.distances, collector.k))
    found = Neighborhoods(
        slice(0, len(queries)),
        collector.distances,
        collector.rows,
        np.zeros_like(collector.rows),
        np.zeros(len(queries), np.int64),
        np.empty(len(queries)),
    )
    ranked = np.empty((len(queries), k))
    groups = snapshot.duplicate_sets or NO_DUPLICATES
    completes_ties = snapshot.is_exact and collector.k < snapshot.n_distinct
    step = partial(
        _count_inside, collector, groups, completes_ties, found.sizes, found.counts, ranked
    )
    return found, ranked, [*steps, step]


@kernel
def _count_inside(
    collector: Collector,
    groups: DuplicateSets,
    completes_ties: bool,
    sizes: Ids,
    counts: Ids,
    ranked: Floats,
    n_queries: int,
) -> bool:
    """Count each query's entries up to its k-th distance; tell whether that is tied or infinite."""
    is_open = False
    for query in range(n_queries):
        distances = collector.distances[query, : collector.k]
        mark_sets(groups, collector.rows[query, : collector.k], sizes[query])
        rank_distances(distances, sizes[query, : collector.k], ranked[query])
        kth_distance = ranked[query, ranked.shape[1] - 1]
        count = 0
        for entry in range(collector.k):
            count += distances[entry] <= kth_distance
        counts[query] = count
        is_open |= (completes_ties and count == collector.k) or kth_distance == np.inf
    return is_open
