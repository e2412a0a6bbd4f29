"""Searching a small structure for many queries, in runs that stay in cache.

Such a search takes so little time for each query that a block's fresh buffers and its Python are a
quarter of it. Here a thread chains the steps once, on buffers for a short *run* of queries, and a
kernel passes all its queries through them. The `one_off` benchmark bears on the constants.
"""

from collections.abc import Callable

import numpy as np

from nearkin._utils.arrays import DenseRows, Floats, Ids, read_only
from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms.base import SearchRequest, SearchResult, Step
from nearkin.algorithms.collector import MAX_SORTED_LIST, Collector
from nearkin.algorithms.rows import like_rows
from nearkin.metrics.base import Queries, Rows
from nearkin.simd.chain import Chain, run_chain_at
from nearkin.simd.compiler import kernel
from nearkin.simd.lanes import minimum
from nearkin.simd.loads import aligned_zeros

_RUN = 48  # Whole tiles of the scans.
_MIN_QUERIES = 2048  # Fewer are not worth a chain.
_MAX_SCANNED_BYTES = 1 << 20  # Each run reads the whole structure, so that must stay in cache too.
_MAX_BLOCK_VALUES, _MAX_BLOCK_PAIRS = 1 << 22, 1 << 24


@kernel
def _search_runs(
    chain: int, queries: Rows, buffer: Floats, collector: Collector, distances: Floats, rows: Ids
) -> int:
    """Run a chain on each run of queries until it stops, and count those that it has answered."""
    for first in range(0, queries.shape[0], buffer.shape[0]):
        count, start = minimum(buffer.shape[0], queries.shape[0] - first), np.uint64(first)
        for query in range(np.uint64(count)):
            for column in range(np.uint64(queries.shape[1])):
                buffer[query, column] = queries[start + query, column]
        collector.clear(count)
        if run_chain_at(chain, count):
            return first
        for query in range(np.uint64(count)):
            for rank in range(np.uint64(rows.shape[1])):
                distances[start + query, rank] = collector.distances[query, rank]
                rows[start + query, rank] = collector.rows[query, rank]
    return int(queries.shape[0])


def suits_runs(scanned_bytes: int, n_queries: int, request: SearchRequest) -> bool:
    """Tell whether `find_in_runs` takes a request, and is worth its set-up."""
    pays = n_queries >= _MIN_QUERIES and scanned_bytes <= _MAX_SCANNED_BYTES
    return pays and request.is_unbounded and request.capacity <= MAX_SORTED_LIST


def find_in_runs(
    steps: Callable[[Queries, Collector], list[Step]],
    find_rest: Callable[[DenseRows, SearchRequest], SearchResult],
    rows: Rows,
    queries: DenseRows,
    request: SearchRequest,
    n_jobs: int | None,
) -> SearchResult:
    """Answer `request` by an algorithm's `steps`. Once those stop, `find_rest` ends the block."""
    result = SearchResult.empty(len(queries), request.capacity)
    is_left = np.zeros(len(queries), bool)

    def search(block: slice) -> None:
        buffer = aligned_zeros((_RUN, queries.shape[1]), np.float64)
        collector = request.collector(_RUN)
        chain = Chain(steps(read_only(buffer.view()), collector))
        own, found = like_rows(queries[block], rows), result.part(block)
        n_done = _search_runs(chain.address, own, buffer, collector, found.distances, found.rows)
        is_left[block][n_done:] = True

    max_block = max(_RUN, min(_MAX_BLOCK_VALUES // rows.shape[1], _MAX_BLOCK_PAIRS // len(rows)))
    run_each(search, balanced_blocks(len(queries), _RUN, max_block, n_jobs), n_jobs)
    if len(left := np.flatnonzero(is_left)):
        result.fill(left, find_rest(queries if is_left.all() else queries[left], request))
    return result
