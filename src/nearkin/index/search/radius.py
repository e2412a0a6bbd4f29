"""Finding all the rows of a snapshot within a radius, and holding results of unequal lengths."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Floats, Ids, Positions
from nearkin._utils.progress import as_job, job
from nearkin._utils.threads import balanced_blocks, map_each, run_each
from nearkin.algorithms.base import SearchRequest, SearchResult, Step, as_float64
from nearkin.algorithms.batches import BATCH_RESULTS, radius_batches
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.rows import pick_rows
from nearkin.algorithms.sorting import bucket_buffer, sort_found
from nearkin.index.core.duplicates import NO_DUPLICATES, DuplicateSets, set_of
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.search.prepared import DenseBuffer, PreparedCall
from nearkin.metrics.base import Queries
from nearkin.simd.chain import run_chain_at
from nearkin.simd.compiler import inlined, kernel

EXPECTED_WITHIN = 64  # A first guess at the rows within a radius.
_MIN_CHECKED_PAIRS = 1 << 27  # With fewer pairs of a query and a row, memory is not checked first.
_SAMPLE_STEP = 64  # That check searches for at most one query in so many.
_MIN_BLOCK, _MAX_BLOCK = 2048, 12_288  # The queries that a thread takes at a time.
_MIN_SOLO_QUERIES = 256  # Fewer are not worth making a chain.
_BUFFER_PER_QUERY = 256  # Results; a further buffer is made whenever one fills up.

# With many queries and short results, making an array for each query takes much of a search's time.
# Results of equal length are then viewed as one table, whose rows NumPy makes quickly.
_MIN_TABLE_QUERIES, _MAX_MEAN_COUNT = 512, 32


class Ragged(NamedTuple):
    """The results of some queries, one after another."""

    starts: Ids  # Where each query's results begin, and where the last end.
    distances: Floats
    ids: Ids

    @classmethod
    def empty(cls, counts: Ids) -> "Ragged":
        """Allocate arrays for the given number of results of each query."""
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


def _suits_tables(starts: Ids) -> bool:
    n_queries = len(starts) - 1
    return bool(n_queries >= _MIN_TABLE_QUERIES and starts[-1] <= _MAX_MEAN_COUNT * n_queries)


def _by_count(positions: Positions, part: Ragged) -> tuple[Positions, Ragged]:
    """Sort the queries by their number of results, if `_tables` will take them."""
    if not _suits_tables(part.starts):
        return positions, part
    counts = np.diff(part.starts)
    order = np.argsort(counts.astype(np.uint16), kind="stable")  # A radix sort.
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    result = Ragged.empty(counts[order])
    _copy_part(part, places, result)
    return positions[order], result


def _tables(starts: Ids, values: NDArray[Any]) -> Iterator[Iterable[NDArray[Any]]]:
    """View each run of equally long results as a table, with a row for each query."""
    cuts = np.flatnonzero(np.diff(np.diff(starts), prepend=-1, append=-1))
    for (first, start), (last, stop) in pairwise(
        zip(cuts.tolist(), starts[cuts].tolist(), strict=True)
    ):
        run = values[start:stop]
        yield run.reshape(last - first, -1) if stop > start else repeat(run, last - first)


def _split(starts: Ids, values: NDArray[Any], positions: Positions, result: NDArray[Any]) -> None:
    """Put a view of each query's values at its position in `result`."""
    if _suits_tables(starts):
        views = chain.from_iterable(_tables(starts, values))
        result[positions] = np.fromiter(views, object, len(positions))
        return
    cuts = starts.tolist()
    for at, position in enumerate(positions.tolist()):
        result[position] = values[cuts[at] : cuts[at + 1]]


Parts = list[tuple[Positions, Ragged]]  # Each has the positions of its queries.


class RadiusResult(NamedTuple):
    """The results of all the queries, as functions that each give some of them in parts.

    A large search is made only when its result is read, which must be once. One thread can then
    make arrays, which takes the GIL, while the others search.
    """

    n_queries: int
    searches: Sequence[Callable[[], Parts]]
    n_jobs: int | None

    @classmethod
    def of(cls, n_queries: int, parts: Parts) -> "RadiusResult":
        """Hold results that are found already."""
        return cls(n_queries, [lambda: parts], 1)

    @as_job("Searching")
    def parts(self) -> Parts:
        """Give all the results."""
        return list(chain.from_iterable(map_each(operator.call, self.searches, self.n_jobs)))

    def arrays(
        self, rename: Callable[[Ids], NDArray[Any]] = np.asarray, with_distances: bool = True
    ) -> tuple[NDArray[np.object_], NDArray[np.object_]]:
        """Give each query an array of distances, if wanted, and one of ids after `rename`."""
        distances, ids = np.empty(self.n_queries, object), np.empty(self.n_queries, object)

        def fill(search: Callable[[], Parts]) -> None:
            for found in search():
                positions, part = _by_count(*found)
                _split(part.starts, rename(part.ids), positions, ids)
                if with_distances:
                    _split(part.starts, part.distances, positions, distances)

        if len(self.searches) == 1:
            fill(self.searches[0])
        else:
            with job("Searching"):
                run_each(fill, self.searches, self.n_jobs)
        return distances, ids

    def joined(self) -> Ragged:
        """Give all the results in the order of the queries."""
        parts, counts = self.parts(), np.zeros(self.n_queries, np.int64)
        for positions, part in parts:
            counts[positions] = np.diff(part.starts)
        whole = Ragged.empty(counts)
        run_each(lambda part: _copy_part(part[1], part[0], whole), parts, self.n_jobs)
        return whole


class _Listing(NamedTuple):
    """How to expand and sort what a query found, with buffers for it. It belongs to one thread."""

    sets: DuplicateSets
    by_id: bool
    distances: Floats
    ids: Ids
    buckets: NDArray[np.uint32]

    @classmethod
    def of(cls, snapshot: Snapshot, by_id: bool) -> "_Listing":
        size = snapshot.n_rows
        scratch = np.empty(size + 1), np.empty(size + 1, np.int64), bucket_buffer(size)
        return cls(snapshot.duplicate_sets or NO_DUPLICATES, by_id, *scratch)


@inlined
def _append_sorted(
    listing: _Listing, distances: Floats, rows: Ids, own_id: int, place: int, result: Ragged
) -> bool:
    """Append one query's rows to the result, sorted, and tell whether they fitted.

    Duplicate sets are expanded into their rows, and `own_id` is left out.
    """
    sets = listing.sets
    count = 0
    for entry in range(rows.shape[0]):
        number = set_of(sets, rows[entry])
        start, stop = (0, 1) if number < 0 else (sets.starts[number], sets.starts[number + 1])
        for at in range(start, stop):
            member = rows[entry] if number < 0 else sets.members[at]
            listing.distances[count], listing.ids[count] = distances[entry], member
            count += member != own_id
    own = slice(result.starts[place], result.starts[place] + count)
    if own.stop > result.ids.shape[0]:
        return False
    result.starts[place + 1] = own.stop
    unsorted = listing.distances[:count], listing.ids[:count]
    target = result.distances[own], result.ids[own]
    sort_found(unsorted[0], unsorted[1], listing.by_id, listing.buckets, target[0], target[1])
    return True


@kernel
def _list_found(found: SearchResult, own_ids: Ids, listing: _Listing, result: Ragged) -> None:
    for query in range(found.counts.shape[0]):
        own = slice(0, found.counts[query])
        distances, rows = found.distances[query, own], found.rows[query, own]
        _append_sorted(listing, distances, rows, own_ids[query], query, result)


@kernel
def _search_and_list(
    chain: int,
    buffer: Floats,
    collector: Collector,
    queries: Queries,
    radii: Floats,
    own_ids: Ids,
    listing: _Listing,
    first: int,
    starts: Ids,
    all_distances: Floats,
    all_ids: Ids,
) -> int:
    """Run a chain for each query from `first` on, until the result is full.

    Give the first query that is left, or -1 if the chain could not answer one.
    """
    result = Ragged(starts, all_distances, all_ids)
    for query in range(first, queries.shape[0]):
        for column in range(queries.shape[1]):
            buffer[0, column] = queries[query, column]
        collector.radii[0] = collector.worst_distances[0] = radii[query]
        collector.counts[0] = 0
        if run_chain_at(chain, 1):
            return -1
        distances = collector.distances[0, : collector.counts[0]]
        rows = collector.rows[0, : collector.counts[0]]
        if not _append_sorted(listing, distances, rows, own_ids[query], query - first, result):
            return query
    return int(queries.shape[0])


class RadiusCall(PreparedCall):
    """A search by radius whose chain takes one query, and is run for each query in turn.

    Each result is appended to one array, so no query needs space to be set aside for it.
    """

    def __init__(
        self, buffer: DenseBuffer, steps: list[Step], collector: Collector, listing: _Listing
    ) -> None:
        super().__init__(buffer, [steps], read=lambda _: None)
        self._arguments = self.chains[0].address, buffer.queries, collector
        self._listing = listing
        self._n_rows, self._width = len(listing.ids) - 1, buffer.queries.shape[1]

    @classmethod
    def prepare(cls, snapshot: Snapshot, by_id: bool) -> "RadiusCall | None":
        """Make one, if the rows are dense and their algorithms are exact and give steps."""
        config = snapshot.config
        if config.is_sparse or not (snapshot.is_exact and snapshot.n_rows):
            return None
        buffer = DenseBuffer(config.n_features, config.space.allows_nan)
        # It could hold every row, but memory that is never written costs nothing.
        collector = SearchRequest(snapshot.n_distinct, np.zeros(1)).collector(1)
        steps = snapshot.steps(buffer.blocks[0], collector)
        return (
            None if steps is None else cls(buffer, steps, collector, _Listing.of(snapshot, by_id))
        )

    def run(self, arguments: tuple[Any, Floats, Ids]) -> Parts | None:
        """Search for queries within their radii, less their own ids; or give None."""
        queries, radii, own_ids = arguments
        if queries.shape[1] != self._width:  # Longer series do not fit the buffer.
            return None
        given = *self._arguments, as_float64(queries), radii, own_ids, self._listing
        parts: Parts = []
        first = 0
        while first < len(radii):
            size = max(
                min(BATCH_RESULTS, _BUFFER_PER_QUERY * len(radii)), self._n_rows if parts else 0
            )
            starts = np.zeros(len(radii) - first + 1, np.int64)
            distances, ids = np.empty(size), np.empty(size, np.int64)
            stop = _search_and_list(*given, first, starts, distances, ids)
            if stop < 0:
                return None
            distances.resize(starts[stop - first], refcheck=False)
            ids.resize(len(distances), refcheck=False)
            parts.append(
                (np.arange(first, stop), Ragged(starts[: stop - first + 1], distances, ids))
            )
            first = stop
        return parts


def _in_batches(
    snapshot: Snapshot, queries: CheckedRows, radii: Floats, own_ids: Ids, by_id: bool
) -> Parts:
    listing = _Listing.of(snapshot, by_id)
    request = SearchRequest(EXPECTED_WITHIN, radii, is_sorted=False)
    parts = []
    for some, found in radius_batches(snapshot.find, snapshot.n_distinct, queries, request):
        sizes = found.counts
        if snapshot.duplicate_sets is not None:
            is_found = np.arange(found.rows.shape[1]) < sizes[:, None]
            sizes = (snapshot.duplicate_sets.entries(found.rows)[1] * is_found).sum(axis=1)
        part = Ragged.empty(sizes)
        _list_found(found, own_ids[some], listing, part)
        used = slice(part.starts[-1])  # Less the rows that were left out.
        parts.append((some, Ragged(part.starts, part.distances[used], part.ids[used])))
    return parts


def _check_memory(snapshot: Snapshot, queries: CheckedRows, radii: Floats) -> None:
    """Refuse a result that a sample of the queries shows to be too large for the memory."""
    if len(radii) * snapshot.n_rows < _MIN_CHECKED_PAIRS or len(radii) < 4 * _SAMPLE_STEP:
        return
    sample = slice(None, None, max(_SAMPLE_STEP, len(radii) // 256))
    counts = []
    # A search counts all the rows, even if it keeps only one. Duplicate sets must be listed.
    request = SearchRequest(1, radii[sample].copy())
    if snapshot.duplicate_sets is None:
        counts = [snapshot.find(queries[sample], request).counts]
    else:
        for _, found in radius_batches(
            snapshot.find, snapshot.n_distinct, queries[sample], request
        ):
            counts.append(snapshot.duplicate_sets.entries(found.rows)[1].sum(axis=1))
    expected = int(np.median(np.concatenate(counts))) * len(radii)
    try:
        np.empty((expected, 2))  # Never touched, so this only asks the system.
    except MemoryError:
        raise MemoryError(
            f"About {expected:.1e} pairs are within the radius, which takes {16e-9 * expected:,.0f}"
            " GB; use a smaller radius, or fewer queries at a time."
        ) from None


def suits_solo(snapshot: Snapshot, n_queries: int) -> bool:
    """Build what so many queries earn, and tell whether a chain should take them one at a time."""
    snapshot.expect(n_queries)
    return n_queries >= _MIN_SOLO_QUERIES and snapshot.suits_solo


def within(
    snapshot: Snapshot, queries: CheckedRows, radii: Floats, by_id: bool, left_out: Ids
) -> RadiusResult:
    """Give the rows within each query's radius but its `left_out` id, sorted by distance or id."""
    n_queries = len(radii)
    if not (snapshot.n_rows and n_queries):
        nothing = np.arange(n_queries), Ragged.empty(np.zeros(n_queries, np.int64))
        return RadiusResult.of(n_queries, [nothing])
    n_jobs = snapshot.config.params.n_jobs
    is_solo = suits_solo(snapshot, n_queries)
    _check_memory(snapshot, queries, radii)

    def search(block: slice) -> Parts:
        # Queries change places within a block only. Their arrays are then made, and later freed,
        # in nearly their own order, which is several times quicker than in a random one.
        positions = np.arange(block.start, block.stop)
        own = queries if len(positions) == n_queries else queries[block]
        if is_solo:
            order = snapshot.segments[0].algorithm.query_order(own)
            own, positions = pick_rows(own, order), positions[order]
        arguments = own, radii[positions], left_out[positions]
        solo = RadiusCall.prepare(snapshot, by_id) if is_solo else None
        parts = (solo and solo.run(arguments)) or _in_batches(snapshot, *arguments, by_id)
        return [(positions[some], part) for some, part in parts]

    # Whole blocks go on threads, as sorting what was found can take longer than finding it.
    blocks = balanced_blocks(n_queries, _MIN_BLOCK, _MAX_BLOCK, n_jobs)
    if len(blocks) > 1:
        return RadiusResult(n_queries, [partial(search, block) for block in blocks], n_jobs)
    with job("Searching"):  # At once, as the snapshot may be a journal's view.
        return RadiusResult.of(n_queries, search(blocks[0]))
