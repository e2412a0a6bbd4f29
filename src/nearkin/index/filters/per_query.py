"""Search in which each query has a filter of its own.

A query that may find many rows is searched without its filter, for so many rows that k of them are
likely to be allowed (post-filtering). Any other query is searched among just its allowed rows
(pre-filtering): under a mask if they are many, and otherwise by measuring each of them.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, Floats, Ids, Positions, SparseRows, read_only
from nearkin._utils.threads import blocks, cached_property, run_each
from nearkin.algorithms.base import SearchRequest, SearchResult
from nearkin.algorithms.batches import BATCH_RESULTS
from nearkin.algorithms.brute.dtw_scan import measure_series_candidates
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.collector import NO_ROW
from nearkin.algorithms.inverted.correlation import CenteredRows, measure_correlations
from nearkin.algorithms.sparse_rows import CSRRows, measure_sparse_candidates
from nearkin.index.core.duplicates import concatenated_ranges
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.core.snapshot import MAX_MASK_RATIO, Snapshot
from nearkin.index.filters.base import padding
from nearkin.index.search.nearest import nearest
from nearkin.metrics.custom import FunctionSpace, PrecomputedSpace
from nearkin.metrics.dtw import DTWSpace
from nearkin.metrics.space import CorrelationSpace

BooleanMatrix: TypeAlias = NDArray[np.bool_] | SparseRows

# The numbers of rows that a post-filter may search for. They are few, because an approximate
# search is calibrated for each.
_SIZES = np.array([2**power * factor for power in range(3, 30) for factor in (2, 3)])
# A post-filter that would have to skip more rows is slower than a pre-filter. The `applications`
# benchmarks bear on this.
_MAX_SKIPPED = 768
MIN_MASKED_SHARE = 1 / MAX_MASK_RATIO
# These bound the memory of one block of listed candidates: their values, and their number.
_BLOCK_VALUES, _MAX_BLOCK_PAIRS = 1 << 19, 1 << 14


class AllowMatrix:
    """The rows that each query may find, as a boolean matrix: dense, or in canonical CSR form.

    Column j stands for the id j or, if they are given, for the live id ``column_ids[j]``. The
    matrix may allow removed ids, which are ignored. `is_all_live` promises that it allows none.
    """

    def __init__(
        self,
        index: FrozenIndex,
        matrix: BooleanMatrix,
        column_ids: Ids | None = None,
        is_all_live: bool = False,
    ) -> None:
        self._index = index
        self._column_ids = column_ids
        is_all_live = is_all_live or column_ids is not None
        self._has_removed_ids = not is_all_live and index.n_rows < index.next_id
        self.matrix: Any = matrix

    @cached_property
    def _is_live(self) -> NDArray[np.bool_]:
        is_live = np.zeros(self._index.next_id, bool)
        is_live[self._index.ids()] = True
        return is_live

    @cached_property
    def counts(self) -> Ids:
        """The number of rows that each query may find."""
        if sparse.issparse(self.matrix):
            if self._has_removed_ids:
                return np.asarray(self.matrix @ self._is_live.astype(np.int64))
            return np.diff(self.matrix.indptr).astype(np.int64)
        masks = (
            (row & self._is_live for row in self.matrix) if self._has_removed_ids else self.matrix
        )
        return np.fromiter(map(np.count_nonzero, masks), np.int64, len(self.matrix))

    def allows(self, queries: Positions, ids: Ids) -> NDArray[np.bool_]:
        """Tell whether each query may find each of the live ids in its row of `ids`."""
        columns = ids if self._column_ids is None else np.searchsorted(self._column_ids, ids)
        cells = self.matrix[np.repeat(queries, ids.shape[1]), columns.ravel()]
        return np.asarray(cells).reshape(ids.shape)

    def ids_of(self, query: int) -> Ids:
        """Give the live ids that a query may find, ascending."""
        if sparse.issparse(self.matrix):
            own = slice(self.matrix.indptr[query], self.matrix.indptr[query + 1])
            columns = self.matrix.indices[own].astype(np.int64)
        else:
            columns = np.flatnonzero(self.matrix[query])
        if self._column_ids is not None:
            return self._column_ids[columns]
        return columns[self._is_live[columns]] if self._has_removed_ids else columns


class AllowList:
    """The same ascending live ids for every query, with the methods of `AllowMatrix`."""

    def __init__(self, ids: Ids, n_queries: int) -> None:
        self._ids = ids
        self.counts = np.full(n_queries, len(ids))

    def allows(self, queries: Positions, ids: Ids) -> NDArray[np.bool_]:
        """Tell whether each query may find each of the live ids in its row of `ids`."""
        return np.asarray(self._ids.take(np.searchsorted(self._ids, ids), mode="clip") == ids)

    def ids_of(self, query: int) -> Ids:
        """Give the ids that a query may find."""
        return self._ids


def _post_filter(
    index: FrozenIndex,
    queries: CheckedRows,
    allowed: AllowMatrix | AllowList,
    positions: Positions,
    size: int,
    result: tuple[Floats, Ids],
) -> Positions:
    """Search for `size` rows, and write each query's k nearest allowed ones into `result`.

    Give the positions of the queries that found too few.
    """
    k = result[1].shape[1]
    distances, ids = index.nearest(queries[positions], size)
    is_allowed = allowed.allows(positions, ids)
    ranks = np.argsort(~is_allowed, axis=1, kind="stable")[:, :k]
    is_done = is_allowed.sum(axis=1) >= k
    if not index.is_exact:
        # Its last results have a lower recall, so it needs a spare row for each one skipped.
        is_done &= 2 * (ranks[:, -1] + 1) - k <= size
    for whole, found in zip(result, (distances, ids), strict=True):
        whole[positions[is_done]] = np.take_along_axis(found, ranks, 1)[is_done]
    return positions[~is_done]


def nearest_each(
    index: FrozenIndex,
    queries: CheckedRows,
    k: int,
    allowed: AllowMatrix | AllowList,
    positions: Positions,
) -> tuple[Floats, Ids]:
    """Find the k nearest allowed rows of the queries at some positions.

    The result has a row for every query. What is not found or not searched is padded.
    """
    counts = allowed.counts
    result = padding(len(counts), k)
    shares = np.maximum(counts, 1) / max(index.n_rows, 1)
    # The rows skipped before k are allowed: a negative binomial's mean plus two deviations.
    skipped = (k * (1 - shares) + 2 * np.sqrt(k * (1 - shares))) / shares
    sizes = k + skipped * (1 if index.is_exact else 2)
    pending, others = positions, []
    while len(pending):
        rounded = _SIZES[np.minimum(np.searchsorted(_SIZES, sizes[pending]), len(_SIZES) - 1)]
        pays = (rounded <= k + _MAX_SKIPPED) & (2 * rounded <= counts[pending])
        pays &= not index.is_precomputed
        others.append(pending[~pays])
        short = [pending[:0]]
        for size in np.unique(rounded[pays]).tolist():
            alike = pending[pays & (rounded == size)]
            for block in blocks(len(alike), max(1, BATCH_RESULTS // size)):
                short.append(_post_filter(index, queries, allowed, alike[block], size, result))
            sizes[alike] = 4 * size
        pending = np.concatenate(short)

    rest = np.concatenate([positions[:0], *others])
    is_large = (shares[rest] > MIN_MASKED_SHARE) & (counts[rest] > k + _MAX_SKIPPED)
    for query in rest[is_large].tolist():
        masked = index.restricted(allowed.ids_of(query)).exactly()
        result[0][query], result[1][query] = masked.nearest(queries[[query]], k)
    few = rest[~is_large]
    for block in blocks(len(few), max(1, BATCH_RESULTS // int(counts[few].max(initial=1)))):
        ids = np.concatenate(list(map(allowed.ids_of, few[block].tolist())))
        starts = np.append(0, np.cumsum(counts[few[block]]))
        found = _nearest_listed(index._snapshot, queries[few[block]], k, starts, ids)
        result[0][few[block]], result[1][few[block]] = found
    return result


def _blocks_of_like_counts(counts: Ids, max_pairs: int) -> Iterator[Positions]:
    """Split the queries that have candidates into blocks with lists of similar lengths.

    The lists of a block are padded to its longest, so this wastes little.
    """
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    start = 0
    while start < len(order):
        size = max(1, max_pairs // int(counts[order[start]]))
        yield order[start : start + size]
        start += size


def _nearest_listed(
    snapshot: Snapshot, queries: CheckedRows, k: int, starts: Ids, ids: Ids
) -> tuple[Floats, Ids]:
    """Give each query's k nearest candidates, by measuring them all. `NO_ROW` pads the result.

    The candidates of query i are ``ids[starts[i] : starts[i + 1]]``, ascending and live.
    """
    config = snapshot.config
    space = config.space
    counts = np.diff(starts)
    result = SearchResult.empty(len(counts), k)
    result.distances.fill(np.inf)
    result.rows.fill(NO_ROW)
    if isinstance(space, FunctionSpace | PrecomputedSpace):  # These have no candidate kernel.
        for query in np.flatnonzero(counts).tolist():
            own = snapshot.restricted(ids[starts[query] : starts[query + 1]])
            found = np.s_[query : query + 1, : min(k, own.n_rows)]
            result.distances[found], result.rows[found] = nearest(
                own, queries[found[0]], min(k, own.n_rows)
            )
        return result.distances, result.rows

    def measure(block: Positions) -> None:
        listed = ids[concatenated_ranges(starts[block], counts[block])]
        distinct, positions = np.unique(listed, return_inverse=True)
        candidates = np.full((len(block), counts[block[0]]), NO_ROW)
        candidates[np.arange(candidates.shape[1]) < counts[block, None]] = positions
        rows, own = snapshot.rows_of(distinct), queries[block]
        collector = SearchRequest(k, id_map=read_only(distinct)).collector(len(block))
        if isinstance(space, CorrelationSpace) and config.is_sparse:
            measure_correlations(CenteredRows.of(rows), CenteredRows.of(own), candidates, collector)
        elif isinstance(space, CorrelationSpace):
            rows, own = space.prepare(rows), space.prepare(own)
            measure_candidates(space.metric, rows, own, candidates, collector)
        elif config.is_sparse:
            measure_sparse_candidates(
                space.metric, CSRRows.of(rows), CSRRows.of(own), candidates, collector
            )
        elif isinstance(space, DTWSpace):
            measure_series_candidates(space.window, rows, own, candidates, collector)
        else:
            measure_candidates(space.metric, rows, own, candidates, collector)
        result.put(block, collector)

    max_pairs = _MAX_BLOCK_PAIRS if config.is_sparse else _BLOCK_VALUES // config.n_features
    parts = _blocks_of_like_counts(counts, min(max_pairs, _MAX_BLOCK_PAIRS, _BLOCK_VALUES // k))
    run_each(measure, list(parts), config.params.n_jobs)
    return result.distances, result.rows
