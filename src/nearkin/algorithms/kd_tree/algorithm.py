"""A k-d tree with tight boxes, for rows of a low intrinsic dimension."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms.base import BuildParams, SearchRequest, SearchResult
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.kd_tree.build import FANOUT, LEAF_ROWS, as_points, build_tree
from nearkin.algorithms.kd_tree.walk import find_query_leaves, walk
from nearkin.algorithms.rows import as_float64, pick_rows
from nearkin.algorithms.sorting import counting_sort
from nearkin.metrics.base import Rows
from nearkin.metrics.cosine import cosine_error

_MIN_BLOCK, _MAX_BLOCK = 128, 4096
_BLOCK_BYTES = 1 << 20


class KDTree:
    """Exact search by ruling out boxes of rows."""

    name = "kd_tree"

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        self._rows = rows
        self._params = params
        self._tree = build_tree(rows, params)
        self._slack = 2 * cosine_error(rows.shape[1]) if params.metric.on_unit_rows else 0.0

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        result = SearchResult.empty(len(queries), request.capacity)

        def search(members: slice | NDArray[np.intp]) -> None:
            targets = (
                queries[members] if isinstance(members, slice) else pick_rows(queries, members)
            )
            collector = request.part(members).collector(len(targets))
            self.collect(targets, collector)
            result.put(members, collector)

        n_jobs = self._params.n_jobs
        query_bytes = 8 * self._rows.shape[1] + 16 * request.capacity
        largest = min(_MAX_BLOCK, max(8, _BLOCK_BYTES // query_bytes))
        parts = balanced_blocks(len(queries), _MIN_BLOCK, largest, n_jobs)
        if len(parts) > 1:  # Queries of one leaf, taken together, find their rows in cache.
            order = self._order_by_leaf(queries, parts)
            run_each(search, [order[part] for part in parts], n_jobs)
        else:
            run_each(search, parts, n_jobs)
        return result

    def collect(self, queries: NDArray[Any], collector: Collector) -> int:
        """Search on this thread, and count the nodes and leaves tested."""
        targets = as_float64(queries)
        points = as_points(targets, self._params)
        scratch = (
            np.empty((len(self._tree.level_starts), FANOUT), np.int32),
            np.empty(LEAF_ROWS),
            np.empty(LEAF_ROWS, np.int32),
        )
        metric = self._params.metric
        tree = self._tree
        return walk(metric, tree, self._rows, targets, points, self._slack, collector, *scratch)

    def _order_by_leaf(self, queries: NDArray[Any], parts: list[slice]) -> NDArray[np.int64]:
        query_leaves, order = np.zeros(len(queries), np.int64), np.empty(len(queries), np.int64)

        def locate(part: slice) -> None:
            points = as_points(as_float64(queries[part]), self._params)
            find_query_leaves(self._tree, points, query_leaves[part])

        run_each(locate, parts, self._params.n_jobs)
        counting_sort(query_leaves, len(self._tree.leaves), order)
        return order
