"""Brute force with no filter: every pair is measured."""

from functools import partial

from nearkin._utils.arrays import DenseRows
from nearkin.algorithms import costs
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    Step,
    as_float64,
    empty_pairs,
    run_query_blocks,
    run_steps,
)
from nearkin.algorithms.collector import Collector
from nearkin.metrics.base import Metric, Pairs, Queries, Rows
from nearkin.simd.across import lowest_bit
from nearkin.simd.compiler import kernel
from nearkin.simd.lanes import minimum
from nearkin.simd.loads import kernel_rows

_RUN_ROWS = 64
# A block's work. Less is not worth a thread, and more would delay Ctrl-C.
_MIN_BLOCK_CYCLES, _MAX_BLOCK_CYCLES = 1 << 19, 1 << 28
_BLOCK_BYTES = 1 << 20


@kernel
def _measure_all(
    metric: Metric, rows: Rows, queries: Queries, collector: Collector, pairs: Pairs, n_queries: int
) -> None:
    # A run of rows stays in cache for all the queries.
    for first in range(0, rows.shape[0], _RUN_ROWS):
        count = 0
        allowed = collector.allowed_mask(first, minimum(_RUN_ROWS, rows.shape[0] - first))
        while allowed:
            pairs.rows[count] = first + lowest_bit(allowed)
            count += 1
            allowed &= allowed - 1
        for query in range(n_queries):
            for pair in range(count):
                pairs.queries[pair] = query
            metric.measure(rows, queries, pairs, count)
            for pair in range(count):
                if pairs.distances[pair] <= collector.worst_distances[query]:
                    collector.add(query, pairs.distances[pair], pairs.rows[pair])


class UnfilteredScan(Algorithm):
    """Exact search that assumes nothing of the metric."""

    name = "brute"

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        super().__init__(kernel_rows(rows), params)
        n_rows, n_columns = rows.shape
        query_cycles = int(n_rows * costs.measure_cycles(params.metric, n_columns))
        self.min_block = max(1, _MIN_BLOCK_CYCLES // query_cycles)
        self._max_block = _MAX_BLOCK_CYCLES // query_cycles
        self._query_bytes = 8 * n_columns

    def steps(self, queries: Queries, collector: Collector) -> list[Step]:
        pairs = empty_pairs(_RUN_ROWS)
        return [
            partial(
                _measure_all,
                self._params.metric,
                self._rows,
                queries,
                collector,
                pairs,
            )
        ]

    def find(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
        def search_block(block: Block, collector: Collector) -> None:
            run_steps(self.steps(as_float64(queries[block]), collector), len(collector.rows))

        max_block = _BLOCK_BYTES // (self._query_bytes + 16 * request.capacity)
        max_block = max(1, min(self._max_block, max_block))
        return run_query_blocks(
            search_block, len(queries), request, self.min_block, max_block, self._params.n_jobs
        )
