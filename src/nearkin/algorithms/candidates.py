"""Measuring each query's list of candidate rows exactly."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions
from nearkin.algorithms.base import SearchRequest
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.algorithms.rows import like_rows
from nearkin.metrics.base import PAIRS_AT_ONCE, Metric, Pairs, Queries, Rows
from nearkin.simd.compiler import kernel
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.lanes import minimum
from nearkin.simd.loads import aligned_zeros, prefetch

_MAX_FETCHED_BYTES = 1 << 12
_RING = 2 * PAIRS_AT_ONCE


@kernel
def _measure(
    metric: Metric,
    rows: Rows,
    queries: Rows,
    members: Positions,
    candidates: NDArray[np.int64],
    collector: Collector,
    pairs: Pairs,
    owners: NDArray[np.int64],
    ring: Queries,
) -> None:
    """Pairs of different queries share vectors; those queries take turns in `ring`, as float64."""
    count, slot, size, query_size = 0, 0, rows.strides[0], queries.strides[0]
    for query in range(candidates.shape[0]):
        before = count
        for place in range(candidates.shape[1]):
            pairs.queries[count], pairs.rows[count], owners[count] = (
                slot,
                candidates[query, place],
                query,
            )
            count += candidates[query, place] != NO_ROW
        slot = (slot + (count > before)) % _RING
    for spare in range(count, count + 2 * PAIRS_AT_ONCE):
        pairs.rows[spare] = pairs.queries[spare] = 0
    for first in range(0, count, PAIRS_AT_ONCE):
        stop = minimum(first + PAIRS_AT_ONCE, count)
        for pair in range(first, stop):
            if pair == 0 or owners[pair] != owners[pair - 1]:
                source, target = np.uint64(members[owners[pair]]), np.uint64(pairs.queries[pair])
                for column in range(np.uint64(ring.shape[1])):
                    ring[target, column] = queries[source, column]
                later = members[minimum(owners[pair] + 1, members.shape[0] - 1)]
                for byte in range(0, minimum(query_size, _MAX_FETCHED_BYTES), CACHE_LINE):
                    prefetch(queries, later * query_size + byte)
        for byte in range(0, minimum(size, _MAX_FETCHED_BYTES), CACHE_LINE):
            for pair in range(first + PAIRS_AT_ONCE, first + 2 * PAIRS_AT_ONCE):
                prefetch(rows, pairs.rows[pair] * size + byte)
        metric.measure_lanes(rows, ring, pairs, first, stop)
    for pair in range(count):
        collector.add(owners[pair], pairs.distances[pair], pairs.rows[pair])


def measure_candidates(
    metric: Metric,
    rows: Rows,
    queries: Any,
    candidates: NDArray[np.int64],
    request: SearchRequest,
    members: Positions | None = None,
) -> Collector:
    """Collect from the candidates of all the queries or some `members`; `NO_ROW` is nothing."""
    collector, pairs = (
        request.collector(len(candidates)),
        Pairs.empty(candidates.size + PAIRS_AT_ONCE),
    )
    members = np.arange(len(queries)) if members is None else members
    scratch = (
        pairs,
        np.empty_like(pairs.rows),
        aligned_zeros((min(_RING, len(members)), rows.shape[1]), np.float64),
    )
    _measure(metric, rows, like_rows(queries, rows), members, candidates, collector, *scratch)
    return collector
