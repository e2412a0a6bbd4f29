"""Measuring each query's list of candidate rows exactly."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.kernels.collector import NO_ROW, Collector, Request
from nearkin.kernels.compiler import kernel
from nearkin.kernels.cpu import CACHE_LINE
from nearkin.kernels.lanes import minimum
from nearkin.kernels.memory import prefetch
from nearkin.metrics.base import PAIRS_AT_ONCE, Metric, Pairs, Queries, Rows
from nearkin.search.rows import as_float64

_MOST_FETCHED_BYTES = 1 << 12


@kernel
def _measure(
    metric: Metric,
    rows: Rows,
    queries: Queries,
    candidates: NDArray[np.int64],
    collector: Collector,
    pairs: Pairs,
) -> None:
    count, size = 0, rows.strides[0]
    for query in range(queries.shape[0]):
        for place in range(candidates.shape[1]):
            if candidates[query, place] != NO_ROW:
                pairs.queries[count], pairs.rows[count] = query, candidates[query, place]
                count += 1
    # Pairs of different queries share vectors, and the next vector's rows are fetched meanwhile.
    for spare in range(count, count + 2 * PAIRS_AT_ONCE):
        pairs.rows[spare] = pairs.queries[spare] = 0
    for first in range(0, count, PAIRS_AT_ONCE):
        for byte in range(0, minimum(size, _MOST_FETCHED_BYTES), CACHE_LINE):
            for pair in range(first + PAIRS_AT_ONCE, first + 2 * PAIRS_AT_ONCE):
                prefetch(rows, pairs.rows[pair] * size + byte)
        metric.measure_lanes(rows, queries, pairs, first, minimum(first + PAIRS_AT_ONCE, count))
    for pair in range(count):
        collector.offer(pairs.queries[pair], pairs.distances[pair], pairs.rows[pair])


def measure_candidates(
    metric: Metric, rows: Rows, queries: Any, candidates: NDArray[np.int64], request: Request
) -> Collector:
    """Collect from a block of queries' candidates, among which `NO_ROW` is nothing."""
    collector, pairs = request.collector(len(queries)), Pairs.empty(candidates.size + PAIRS_AT_ONCE)
    _measure(metric, rows, as_float64(queries), candidates, collector, pairs)
    return collector
