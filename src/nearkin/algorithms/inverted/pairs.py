"""The exact distance of sparse rows."""

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.base import SearchRequest
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.algorithms.inverted.terms import Sparse
from nearkin.metrics.base import Metric
from nearkin.simd.compiler import inlined, kernel

Lines = NDArray[np.float64]  # Room for the values of the two longest rows, twice.


def lines_for(longest_row: int, queries: Sparse) -> Lines:
    """Make room to line any pair up."""
    return np.empty((2, 1, longest_row + int(np.diff(queries.starts).max())))


@inlined
def measure_pair(
    metric: Metric, rows: Sparse, row: int, queries: Sparse, query: int, lines: Lines
) -> float:
    """Line two rows' values up, and measure them as dense rows: zeros add nothing."""
    at, stop = rows.starts[row], rows.starts[row + 1]
    query_at, query_stop = queries.starts[query], queries.starts[query + 1]
    count = 0
    while at < stop and query_at < query_stop:
        in_row = rows.columns[at] <= queries.columns[query_at]
        in_query = rows.columns[at] >= queries.columns[query_at]
        lines[0, 0, count] = rows.values[at] * in_row
        lines[1, 0, count] = queries.values[query_at] * in_query
        at, query_at, count = at + in_row, query_at + in_query, count + 1
    for rest in range(at, stop):
        lines[0, 0, count], lines[1, 0, count] = rows.values[rest], 0.0
        count += 1
    for rest in range(query_at, query_stop):
        lines[0, 0, count], lines[1, 0, count] = 0.0, queries.values[rest]
        count += 1
    return metric.distance(lines[0, :, :count], 0, lines[1, :, :count], 0)


@kernel
def _measure(
    metric: Metric,
    rows: Sparse,
    queries: Sparse,
    candidates: NDArray[np.int64],
    collector: Collector,
    lines: Lines,
) -> None:
    for query in range(candidates.shape[0]):
        for place in range(candidates.shape[1]):
            row = candidates[query, place]
            distance = (
                np.inf if row == NO_ROW else measure_pair(metric, rows, row, queries, query, lines)
            )
            if row != NO_ROW and distance <= collector.worst_distances[query]:
                collector.add(query, distance, row)


def measure_sparse_candidates(
    metric: Metric,
    rows: Sparse,
    queries: Sparse,
    candidates: NDArray[np.int64],
    request: SearchRequest,
) -> Collector:
    """Collect from a block of queries' candidates, among which `NO_ROW` is nothing."""
    collector, real = request.collector(len(candidates)), candidates[candidates != NO_ROW]
    longest = int((rows.starts[real + 1] - rows.starts[real]).max(initial=0))
    _measure(metric, rows, queries, candidates, collector, lines_for(longest, queries))
    return collector
