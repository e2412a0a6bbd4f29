"""Exact search in which each query has a short list of candidate ids of its own."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats, Ids, Positions, read_only
from nearkin._utils.threads import run_each
from nearkin.algorithms.base import SearchRequest, SearchResult
from nearkin.algorithms.brute.dtw_scan import measure_series_candidates
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.collector import NO_ROW
from nearkin.algorithms.sparse_rows import CSRRows, measure_sparse_candidates
from nearkin.index.core.duplicates import concatenated_ranges
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.search.nearest import nearest
from nearkin.metrics.custom import FunctionSpace, PrecomputedSpace
from nearkin.metrics.dtw import DTWSpace
from nearkin.metrics.space import CorrelationSpace

_BLOCK_VALUES = 1 << 19
_MAX_BLOCK_PAIRS = 1 << 14


def _blocks_of_like_counts(counts: Ids, max_pairs: int) -> Iterator[Positions]:
    """Split the queries that have candidates, so that padding their lists wastes little."""
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    start = 0
    while start < len(order):
        size = max(1, max_pairs // int(counts[order[start]]))
        yield order[start : start + size]
        start += size


def nearest_listed(
    snapshot: Snapshot, queries: Any, k: int, starts: Ids, ids: Ids
) -> tuple[Floats, Ids]:
    """Give each query's k nearest among its run of ascending live ids, padded with `NO_ROW`."""
    config = snapshot.config
    space = config.space
    counts = np.diff(starts)
    result = SearchResult.empty(len(counts), k)
    result.distances.fill(np.inf)
    result.rows.fill(NO_ROW)
    if isinstance(space, FunctionSpace | PrecomputedSpace):  # No kernel measures these on rows.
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
        if isinstance(space, CorrelationSpace):
            rows, own = space.prepare(rows), space.prepare(own)
        if config.is_sparse:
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
