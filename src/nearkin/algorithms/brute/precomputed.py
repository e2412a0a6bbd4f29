"""Selection among the caller's distances: a precomputed matrix, or a Python function."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, read_only
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    SearchRequest,
    SearchResult,
    as_float64,
    run_query_blocks,
)
from nearkin.algorithms.collector import Collector
from nearkin.metrics.custom import FunctionSpace
from nearkin.simd.compiler import kernel

_BLOCK_VALUES = 1 << 18


@kernel
def _collect_dense(distances: NDArray[np.float64], collector: Collector) -> None:
    for query in range(distances.shape[0]):
        for row in range(distances.shape[1]):
            if distances[query, row] <= collector.worst_distances[query]:
                collector.add(query, distances[query, row], row)


@kernel
def _collect_sparse(
    starts: NDArray[np.int64],
    rows: NDArray[np.int64],
    distances: NDArray[np.float64],
    collector: Collector,
) -> None:
    for query in range(starts.shape[0] - 1):
        for at in range(starts[query], starts[query + 1]):
            collector.add(query, distances[at], rows[at])


def _collect(distances: Any, collector: Collector) -> None:
    if sparse.issparse(distances):
        starts = distances.indptr.astype(np.int64)
        rows = distances.indices.astype(np.int64)
        _collect_sparse(starts, rows, distances.data.astype(np.float64), collector)
    else:
        _collect_dense(as_float64(distances), collector)


class Precomputed(Algorithm):
    """Search among given distances: column i of a query holds its distance to the row of id i."""

    name = "brute"

    def __init__(self, n_rows: int) -> None:
        self._n_rows = n_rows

    def find(self, queries: CheckedRows, request: SearchRequest) -> SearchResult:
        n_queries, n_ids = queries.shape
        id_map = request.id_map
        ids = id_map[id_map >= 0] if len(id_map) else np.arange(self._n_rows)
        column_ids = np.full(n_ids, -1)
        column_ids[ids] = ids
        request = request._replace(id_map=read_only(column_ids))

        def search_block(block: Block, collector: Collector) -> None:
            _collect(queries[block], collector)

        width = max(request.capacity, queries.size // max(n_queries, 1))
        size = max(1, _BLOCK_VALUES // width)
        return run_query_blocks(search_block, n_queries, request, size, size, n_jobs=1)


class PythonScan(Algorithm):
    """Brute force with a function that only Python can call, on the allowed rows only."""

    name = "brute"

    def __init__(self, rows: CheckedRows, space: FunctionSpace) -> None:
        self._rows = rows
        self._space = space

    def find(self, queries: CheckedRows, request: SearchRequest) -> SearchResult:
        rows = self._rows
        if len(request.id_map):
            is_allowed = request.id_map >= 0
            rows = rows[is_allowed]
            request = request._replace(id_map=read_only(request.id_map[is_allowed]))

        def search_block(block: Block, collector: Collector) -> None:
            _collect(self._space.distances(queries[block], rows), collector)

        size = max(1, _BLOCK_VALUES // rows.shape[0])
        return run_query_blocks(search_block, queries.shape[0], request, size, size, n_jobs=1)
