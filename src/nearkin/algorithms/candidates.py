"""Measuring each query's list of candidate rows exactly."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Positions
from nearkin.algorithms.base import Step, empty_pairs
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.algorithms.rows import like_rows
from nearkin.metrics.base import PAIRS_AT_ONCE, Metric, Pairs, Queries, Rows
from nearkin.simd.compiler import kernel
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.lanes import minimum
from nearkin.simd.loads import aligned_zeros, kernel_rows, prefetch

_MAX_PREFETCH_BYTES = 1 << 12  # Of a row. The CPU's own prefetcher follows on from there.
_RING_SIZE = 2 * PAIRS_AT_ONCE


@kernel
def _measure(
    metric: Metric,
    rows: Rows,
    queries: Rows,
    query_positions: Positions,
    candidates: NDArray[np.int64],
    collector: Collector,
    pairs: Pairs,
    query_ids: NDArray[np.int64],
    ring: Queries,
    n_queries: int,
) -> None:
    """Measure all the candidates, and add them to the collector.

    Pairs of different queries share a vector, so that no lane is idle. Each query is converted to
    float64 just before its first pair, into `ring`, a ring buffer.
    """
    count = 0
    slot = 0
    size = rows.strides[0]
    query_size = queries.strides[0]
    for query in range(n_queries):
        before = count
        for position in range(candidates.shape[1]):
            pairs.queries[count] = slot
            pairs.rows[count] = candidates[query, position]
            query_ids[count] = query
            count += candidates[query, position] != NO_ROW
        slot = (slot + (count > before)) % _RING_SIZE
    for spare in range(count, count + 2 * PAIRS_AT_ONCE):
        pairs.rows[spare] = pairs.queries[spare] = 0
    for byte in range(0, minimum(size, _MAX_PREFETCH_BYTES), CACHE_LINE):
        for pair in range(PAIRS_AT_ONCE):
            prefetch(rows, pairs.rows[pair] * size + byte)
    for first in range(0, count, PAIRS_AT_ONCE):
        stop = minimum(first + PAIRS_AT_ONCE, count)
        for pair in range(first, stop):
            if pair == 0 or query_ids[pair] != query_ids[pair - 1]:
                source = np.uint64(query_positions[query_ids[pair]])
                target = np.uint64(pairs.queries[pair])
                for column in range(np.uint64(ring.shape[1])):
                    ring[target, column] = queries[source, column]
                later = query_positions[minimum(query_ids[pair] + 1, n_queries - 1)]
                for byte in range(0, minimum(query_size, _MAX_PREFETCH_BYTES), CACHE_LINE):
                    prefetch(queries, later * query_size + byte)
        for byte in range(0, minimum(size, _MAX_PREFETCH_BYTES), CACHE_LINE):
            for pair in range(first + PAIRS_AT_ONCE, first + 2 * PAIRS_AT_ONCE):
                prefetch(rows, pairs.rows[pair] * size + byte)
        metric.measure_lanes(rows, ring, pairs, first, stop)
    for pair in range(count):
        collector.add(query_ids[pair], pairs.distances[pair], pairs.rows[pair])


def measuring_step(
    metric: Metric,
    rows: Rows,
    queries: Rows,
    candidates: NDArray[np.int64],
    collector: Collector,
    query_positions: Positions | None = None,
) -> Step:
    """Give the step that adds each query's candidates, padded with `NO_ROW`, to the collector.

    The candidates belong to the queries at `query_positions`, if that is given.
    """
    if query_positions is None:
        query_positions = np.arange(len(queries))
    pairs = empty_pairs(candidates.size + PAIRS_AT_ONCE)
    query_ids = np.empty_like(pairs.rows)
    ring = aligned_zeros((min(_RING_SIZE, len(candidates)), rows.shape[1]), np.float64)
    found = query_positions, candidates, collector
    return partial(_measure, metric, kernel_rows(rows), queries, *found, pairs, query_ids, ring)


def measure_candidates(
    metric: Metric,
    rows: Rows,
    queries: CheckedRows,
    candidates: NDArray[np.int64],
    collector: Collector,
) -> None:
    """Run `measuring_step` once, on queries of any dtype."""
    measuring_step(metric, rows, like_rows(queries, rows), candidates, collector)(len(candidates))
