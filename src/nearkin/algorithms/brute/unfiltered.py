"""Brute force with no screen: every pair is measured."""

from typing import Any

from numpy.typing import NDArray

from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms import costs
from nearkin.algorithms.base import BuildParams, SearchRequest, SearchResult
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.rows import as_float64
from nearkin.metrics.base import Metric, Pairs, Queries, Rows
from nearkin.simd.across import lowest_bit
from nearkin.simd.compiler import kernel
from nearkin.simd.lanes import minimum

_RUN_ROWS = 64
_MIN_BLOCK_CYCLES, _MAX_BLOCK_CYCLES = 1 << 19, 1 << 28
_BLOCK_BYTES = 1 << 20


@kernel
def _measure_all(
    metric: Metric, rows: Rows, queries: Queries, collector: Collector, pairs: Pairs
) -> None:
    for first in range(
        0, rows.shape[0], _RUN_ROWS
    ):  # A run of rows stays in cache for all queries.
        count = 0
        allowed = collector.allowed_mask(first, minimum(_RUN_ROWS, rows.shape[0] - first))
        while allowed:
            pairs.rows[count] = first + lowest_bit(allowed)
            count += 1
            allowed &= allowed - 1
        for query in range(queries.shape[0]):
            for pair in range(count):
                pairs.queries[pair] = query
            metric.measure(rows, queries, pairs, count)
            for pair in range(count):
                if pairs.distances[pair] <= collector.worst_distances[query]:
                    collector.add(query, pairs.distances[pair], pairs.rows[pair])


class UnfilteredScan:
    """Exact search that assumes nothing of the metric."""

    name = "brute"

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        self._rows = rows
        self._params = params

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        result = SearchResult.empty(len(queries), request.capacity)
        (n_rows, n_columns) = self._rows.shape
        (metric, n_jobs, _) = self._params

        def measure(block: slice) -> None:
            targets = as_float64(queries[block])
            collector = request.part(block).collector(len(targets))
            _measure_all(metric, self._rows, targets, collector, Pairs.empty(_RUN_ROWS))
            result.put(block, collector)

        cycles = int(n_rows * costs.measure_cycles(metric, n_columns))
        fitting = _BLOCK_BYTES // (8 * n_columns + 16 * request.capacity)
        largest = max(1, min(fitting, _MAX_BLOCK_CYCLES // cycles))
        smallest = max(1, _MIN_BLOCK_CYCLES // cycles)
        run_each(measure, balanced_blocks(len(queries), smallest, largest, n_jobs), n_jobs)
        return result
