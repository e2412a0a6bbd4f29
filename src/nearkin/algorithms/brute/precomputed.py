"""Selection among the caller's distances: a precomputed matrix, or a Python function."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import read_only
from nearkin._utils.threads import blocks
from nearkin.algorithms.base import SearchRequest, SearchResult
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.rows import as_float64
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


def _select(distances: Any, request: SearchRequest) -> Collector:
    collector = request.collector(distances.shape[0])
    if sparse.issparse(distances):
        starts, rows = distances.indptr.astype(np.int64), distances.indices.astype(np.int64)
        _collect_sparse(starts, rows, distances.data.astype(np.float64), collector)
    else:
        _collect_dense(as_float64(distances), collector)
    return collector


class Precomputed:
    """Each query holds its distances, in the columns of the rows' ids."""

    name = "brute"

    def __init__(self, n_rows: int) -> None:
        self._n_rows = n_rows

    def find(self, queries: Any, request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        n_queries, n_ids = queries.shape
        ids = (
            request.id_map[request.id_map >= 0] if len(request.id_map) else np.arange(self._n_rows)
        )
        names = np.full(n_ids, -1)
        names[ids] = ids
        result = SearchResult.empty(n_queries, request.capacity)
        request = request._replace(id_map=read_only(names))
        width = max(request.capacity, queries.size // max(n_queries, 1))
        for block in blocks(n_queries, max(1, _BLOCK_VALUES // width)):
            result.put(block, _select(queries[block], request.part(block)))
        return result


class PythonScan:
    """Brute force with a function that only Python can call, on live rows only."""

    name = "brute"

    def __init__(self, rows: Any, space: FunctionSpace) -> None:
        self._rows = rows
        self._space = space

    def find(self, queries: Any, request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        result = SearchResult.empty(queries.shape[0], request.capacity)
        rows = self._rows
        if len(request.id_map):
            allowed = request.id_map >= 0
            rows = rows[allowed]
            request = request._replace(id_map=read_only(request.id_map[allowed]))
        for block in blocks(queries.shape[0], max(1, _BLOCK_VALUES // rows.shape[0])):
            result.put(
                block, _select(self._space.distances(queries[block], rows), request.part(block))
            )
        return result
