"""A k-d tree with tight bounding boxes, for rows of a low intrinsic dimension."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions
from nearkin._utils.threads import run_each
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    as_float64,
    run_query_blocks,
)
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.kd_tree.build import FANOUT, LEAF_ROWS, build_tree, unit_rows
from nearkin.algorithms.kd_tree.walk import find_query_leaves, walk
from nearkin.algorithms.rows import pick_rows
from nearkin.algorithms.sorting import counting_sort
from nearkin.metrics.base import Queries, Rows
from nearkin.metrics.cosine import cosine_error

_MIN_BLOCK, _MAX_BLOCK = 128, 4096
_BLOCK_BYTES = 1 << 20


class KDTree(Algorithm):
    """Exact search by ruling out boxes of rows."""

    name = "kd_tree"
    takes_sparse_queries = False

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        super().__init__(rows, params)
        self._tree = build_tree(rows, params)
        self._slack = 2 * cosine_error(rows.shape[1]) if params.metric.on_unit_rows else 0.0
        self._pending_shape = len(self._tree.level_starts), FANOUT
        self._query_bytes = 8 * rows.shape[1]

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        def search_block(block: Block, collector: Collector) -> None:
            self.collect(
                queries[block] if isinstance(block, slice) else pick_rows(queries, block), collector
            )

        max_block = _BLOCK_BYTES // (self._query_bytes + 16 * request.capacity)
        max_block = min(_MAX_BLOCK, max(8, max_block))
        reorder = partial(self._order_by_leaf, queries)
        return run_query_blocks(
            search_block, len(queries), request, _MIN_BLOCK, max_block, self._params.n_jobs, reorder
        )

    def collect(self, queries: NDArray[Any], collector: Collector) -> int:
        """Search on this thread, and count the nodes and leaves tested."""
        queries = as_float64(queries)
        return walk(
            self._params.metric,
            self._tree,
            self._rows,
            queries,
            self._as_points(queries),
            self._slack,
            collector,
            np.empty(self._pending_shape, np.int32),
            np.empty(LEAF_ROWS),
            np.empty(LEAF_ROWS, np.int32),
        )

    def _as_points(self, queries: Queries) -> Queries:
        return unit_rows(queries) if self._params.metric.on_unit_rows else queries

    def _order_by_leaf(self, queries: NDArray[Any], slices: list[slice]) -> Positions:
        """Sort queries by their leaves: those of one leaf then find their rows in cache."""
        query_leaves = np.zeros(len(queries), np.int64)

        def locate(block: slice) -> None:
            points = self._as_points(as_float64(queries[block]))
            find_query_leaves(self._tree, points, query_leaves[block])

        run_each(locate, slices, self._params.n_jobs)
        order = np.empty(len(queries), np.int64)
        counting_sort(query_leaves, len(self._tree.leaves), order)
        return order
