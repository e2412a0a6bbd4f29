"""The searches of a snapshot. Each takes the fast path if it can, and otherwise the general one."""

from functools import partial

import numpy as np

from nearkin._utils.arrays import CheckedRows, DenseRows, Floats, Ids, SparseRows
from nearkin._utils.threads import blocks, cached_property, thread_count
from nearkin.algorithms.base import SearchRequest, SearchResult, Step
from nearkin.algorithms.collector import MAX_SORTED_LIST, Collector, clear_collector
from nearkin.algorithms.recall.calibration import BASE_EFFORT_FACTOR
from nearkin.algorithms.recall.monitor import RecallMonitor
from nearkin.algorithms.sparse_rows import CSRRows
from nearkin.index.core.duplicates import NO_DUPLICATES, DuplicateSets, add_members, mark_sets
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.search.nearest import nearest
from nearkin.index.search.prepared import DenseBuffer, PreparedCall, PreparedCalls, SparseBuffer
from nearkin.index.search.radius import RadiusCall, RadiusResult, within
from nearkin.index.search.ties import Neighborhoods, rank_distances
from nearkin.metrics.base import Queries
from nearkin.simd.chain import MAX_CHAINS
from nearkin.simd.compiler import kernel

# A prepared call takes up to so many queries, or so many times those that are worth a thread.
_MAX_QUERIES, _MAX_BLOCKS = 256, 8
_MAX_SOLO_BLOCKS = 64  # The same, for an algorithm that gains nothing from a batch.
# Most algorithms search by radius faster in a batch. Up to this many queries, or this many
# products of a query's value and a row's, the batch's set-up costs more than it saves.
_MAX_SINGLE_QUERIES, _MAX_SINGLE_WORK = 2, 1 << 21
_MAX_BUFFER_VALUES = 1 << 18
_MIN_SPARSE_VALUES = 1 << 10

# The key of a prepared search: k; the number of queries in a block; the number of blocks, or of
# the values of sparse queries; whether duplicate sets are expanded to their rows; any monitor that
# sees the results; and the effort factor. It is a bare tuple, as a named one is slow to make.
_Key = tuple[int, int, int, bool, RecallMonitor | None, int]


def _nearest_steps(
    snapshot: Snapshot, queries: Queries | CSRRows, collector: Collector
) -> list[Step] | None:
    """Give the steps that fill `collector`, in which a duplicate set takes one place."""
    steps = snapshot.steps(queries, collector) if collector.k <= MAX_SORTED_LIST else None
    return None if steps is None else [partial(clear_collector, collector), *steps]


def _expanded_steps(
    snapshot: Snapshot, queries: Queries | CSRRows, collector: Collector
) -> list[Step] | None:
    """Give the steps that fill `collector` with single rows."""
    sets = snapshot.duplicate_sets
    if sets is None:
        return _nearest_steps(snapshot, queries, collector)
    distinct = SearchRequest(min(collector.k, snapshot.n_distinct)).collector(len(collector.rows))
    steps = _nearest_steps(snapshot, queries, distinct)
    expand = partial(add_members, distinct.distances, distinct.rows, sets, collector)
    return None if steps is None else [*steps, expand]


def _prepare_nearest(snapshot: Snapshot, key: _Key) -> PreparedCall | None:
    k, block_size, count, expands_sets, monitor, _ = key
    config = snapshot.config
    n_values = count if config.is_sparse else block_size * count * (config.n_features + k)
    if not (0 < k <= min(snapshot.n_rows, MAX_SORTED_LIST) and n_values <= _MAX_BUFFER_VALUES):
        return None
    buffer: DenseBuffer | SparseBuffer
    if config.is_sparse:
        buffer = SparseBuffer(config.n_features, block_size, count)
    else:
        buffer = DenseBuffer(config.n_features, config.space.allows_nan, block_size, count)
    n_slots = block_size * len(buffer.blocks)
    collector = SearchRequest(k).collector(n_slots)
    steps_by_block = []
    for block, queries in zip(blocks(n_slots, block_size), buffer.blocks, strict=True):
        # The two small arrays are copied, so that threads do not write to one cache line.
        own = collector._replace(
            distances=collector.distances[block],
            rows=collector.rows[block],
            worst_distances=collector.worst_distances[block].copy(),
            counts=collector.counts[block].copy(),
        )
        steps = (_expanded_steps if expands_sets else _nearest_steps)(snapshot, queries, own)
        if steps is None:
            return None
        if monitor is not None:
            steps.append(monitor.detector.watching_step(own.distances, k))
        steps_by_block.append(steps)
    distances, ids = collector.distances[:, :k], collector.rows[:, :k]

    def read(n_queries: int) -> tuple[Floats, Ids]:
        if n_queries == n_slots:
            return distances.copy(), ids.copy()
        return distances[:n_queries].copy(), ids[:n_queries].copy()

    return PreparedCall(buffer, steps_by_block, read)


def _prepare_check(snapshot: Snapshot, _: None) -> PreparedCall:
    config = snapshot.config
    return PreparedCall(DenseBuffer(config.n_features, config.space.allows_nan), [[]], bool)


def _rounded_up(count: int) -> int:
    """Round to three binary digits, so that few prepared searches serve calls of all sizes."""
    return count + -count % (1 << max(count.bit_length() - 3, 0))


class Searches:
    """The searches of one snapshot, at one effort factor. Any thread may use them.

    The searches of a snapshot at several effort factors share one pool of prepared calls.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        effort_factor: int = BASE_EFFORT_FACTOR,
        calls: PreparedCalls | None = None,
    ) -> None:
        self.snapshot = snapshot.with_effort_factor(effort_factor)
        self._effort_factor = effort_factor
        self.calls = calls or PreparedCalls()
        self._is_sparse = snapshot.config.is_sparse

    @cached_property
    def _min_block(self) -> int:
        """The number of queries that is worth a thread."""
        return min([_MAX_QUERIES, *(one.algorithm.min_block for one in self.snapshot.segments)])

    @cached_property
    def _n_threads(self) -> int:
        return min(thread_count(self.snapshot.config.params.n_jobs), MAX_CHAINS)

    def try_nearest(
        self,
        queries: CheckedRows,
        k: int,
        expands_sets: bool = True,
        monitor: RecallMonitor | None = None,
    ) -> tuple[Floats, Ids] | None:
        """Take the fast path for `bufferable` queries and any k, or give None."""
        if self._is_sparse:
            sizes = self._sparse_buffer_sizes(queries)
        elif len(queries) == 1:
            key: _Key = k, 1, 1, expands_sets, monitor, self._effort_factor
            return self.calls.run(key, queries, _prepare_nearest, self.snapshot)
        else:
            sizes = self._dense_buffer_sizes(len(queries))
        if sizes is None:
            return None
        key = k, *sizes, expands_sets, None, self._effort_factor
        found = self.calls.run(key, queries, _prepare_nearest, self.snapshot)
        if found is None:  # The general path may build another algorithm.
            vars(self).pop("_min_block", None)
        return found

    def _dense_buffer_sizes(self, n_queries: int) -> tuple[int, int] | None:
        """Give the size and the number of the blocks, one for each thread that is worth using."""
        if not n_queries or (n_queries > _MAX_QUERIES and n_queries > self._max_queries()):
            return None
        n_blocks = 1
        if n_queries > self._min_block:
            n_blocks = min(self._n_threads, -(-n_queries // self._min_block))
        size = _rounded_up(-(-n_queries // n_blocks))
        return size, -(-n_queries // size)

    def _max_queries(self) -> int:
        return self._min_block * (_MAX_SOLO_BLOCKS if self.snapshot.suits_solo else _MAX_BLOCKS)

    def _sparse_buffer_sizes(self, queries: SparseRows) -> tuple[int, int] | None:
        """Give the most queries and values, unless the queries are worth several threads."""
        n_queries, n_values = queries.shape[0], len(queries.data)
        if not 0 < n_queries <= (self._min_block if self._n_threads > 1 else _MAX_QUERIES):
            return None
        # Powers of two will do, as only the part of a buffer that is used costs time.
        max_values = max(1 << n_values.bit_length(), _MIN_SPARSE_VALUES)
        return 1 << (n_queries - 1).bit_length(), max_values

    def nearest(
        self, queries: CheckedRows, k: int, expands_sets: bool = True
    ) -> tuple[Floats, Ids]:
        """Give the k nearest rows. Unless it is expanded, a duplicate set counts as one row."""
        if self._fits_buffer(queries) and (found := self.try_nearest(queries, k, expands_sets)):
            return found
        if expands_sets:
            return nearest(self.snapshot, queries, k)
        result = self.snapshot.find(queries, SearchRequest(k))
        return result.distances, result.rows

    def passes_check(self, row: DenseRows) -> bool:
        """Tell whether the fast path has checked one `bufferable` row, and passed it."""
        return bool(self.calls.run(None, row, _prepare_check, self.snapshot))

    def _fits_buffer(self, queries: CheckedRows) -> bool:
        """Rule out series that are longer than the rows, and precomputed distances."""
        config = self.snapshot.config
        return queries.shape[1] == config.n_features and not config.is_precomputed

    def find(self, queries: CheckedRows, request: SearchRequest) -> SearchResult:
        """Do what `Snapshot.find` does for the nearest rows."""
        distances, ids = self.nearest(queries, request.capacity, expands_sets=False)
        return SearchResult(distances, ids, np.empty(len(ids), np.int64), np.empty(len(ids)))

    def within(
        self, queries: CheckedRows, radii: Floats, by_id: bool, own_ids: Ids | None
    ) -> RadiusResult:
        """Give the rows within each query's radius, less the row of its entry in `own_ids`."""
        snapshot = self.snapshot
        left_out = np.full(len(radii), -1) if own_ids is None else own_ids
        one_by_one = (
            len(radii) <= _MAX_SINGLE_QUERIES
            or snapshot.suits_solo
            or (queries.size * snapshot.n_rows <= _MAX_SINGLE_WORK)
        )
        if one_by_one and 0 < len(radii) <= _MAX_QUERIES and snapshot.is_exact:
            parts = self.calls.run(by_id, (queries, radii, left_out), RadiusCall.prepare, snapshot)
            if parts is not None:
                return RadiusResult.of(len(radii), parts)
        return within(snapshot, queries, radii, by_id, left_out)

    # `MonitoredSearches` overrides these.

    def for_own_rows(self) -> "Searches":
        """Give the searches for queries that are the index's own rows."""
        return self

    def for_steps(self, k: int) -> tuple["Searches", RecallMonitor | None]:
        """Give the searches at the current effort factor for k, and the monitor that sets it."""
        return self, None

    def for_radius(self, queries: CheckedRows) -> "Searches":
        """Give the searches to use for a radius around these queries."""
        return self


def neighborhood_steps(
    searches: Searches, queries: Queries, k: int, n_spare: int
) -> tuple[Neighborhoods, Floats, list[Step]] | None:
    """Give the steps of `nearest_neighborhoods`, and the two results that they fill.

    Those are the neighbourhoods, and the distances of the k nearest rows. The steps find
    `n_spare` rows beyond the k-th, and stop if all of those tie with it.
    """
    collector = SearchRequest(min(k + n_spare, searches.snapshot.n_distinct)).collector(
        len(queries)
    )
    current, monitor = searches.for_steps(collector.k)
    snapshot = current.snapshot
    steps = _nearest_steps(snapshot, queries, collector)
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
    sets = snapshot.duplicate_sets or NO_DUPLICATES
    completes_ties = snapshot.is_exact and collector.k < snapshot.n_distinct
    step = partial(
        _count_inside, collector, sets, completes_ties, found.sizes, found.counts, ranked
    )
    return found, ranked, [*steps, step]


def radius_steps(
    snapshot: Snapshot, query: Queries, radius: float
) -> tuple[Neighborhoods, list[Step]] | None:
    """Give the steps that find the unsorted entries within a radius of one query, and those."""
    # It could hold every row, but memory that is never written costs nothing.
    collector = SearchRequest(snapshot.n_distinct, np.full(1, radius)).collector(1)
    steps = snapshot.steps(query, collector)
    if steps is None:
        return None
    sizes, counts = np.empty_like(collector.rows), np.zeros(1, np.int64)
    found = Neighborhoods(
        slice(0, 1), collector.distances, collector.rows, sizes, counts, np.empty(1)
    )
    sets = snapshot.duplicate_sets or NO_DUPLICATES
    return found, [*steps, partial(_take_entries, collector, sets, sizes, counts)]


@kernel
def _take_entries(
    collector: Collector, sets: DuplicateSets, sizes: Ids, counts: Ids, n_queries: int
) -> None:
    """Turn the rows within a radius into entries, and make the collector ready for the next."""
    for query in range(n_queries):
        counts[query], collector.counts[query] = collector.counts[query], 0
        collector.worst_distances[query] = collector.radii[query]
        mark_sets(sets, collector.rows[query, : counts[query]], sizes[query])


@kernel
def _count_inside(
    collector: Collector,
    sets: DuplicateSets,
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
        mark_sets(sets, collector.rows[query, : collector.k], sizes[query])
        rank_distances(distances, sizes[query, : collector.k], ranked[query])
        kth_distance = ranked[query, ranked.shape[1] - 1]
        count = 0
        for entry in range(collector.k):
            count += distances[entry] <= kth_distance
        counts[query] = count
        is_open |= (completes_ties and count == collector.k) or kth_distance == np.inf
    return is_open
