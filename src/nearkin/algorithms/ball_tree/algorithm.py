"""A ball tree, which needs nothing of a metric but the triangle inequality."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import read_only
from nearkin.algorithms.ball_tree.build import FANOUT, LEAF_ROWS, build_tree
from nearkin.algorithms.ball_tree.walk import walk
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    as_float64,
    empty_pairs,
    run_query_blocks,
)
from nearkin.algorithms.collector import Collector
from nearkin.metrics.base import Rows
from nearkin.metrics.custom import Compiled, FunctionSpace
from nearkin.metrics.space import Space

_MIN_BLOCK, _MAX_BLOCK = 16, 256
_BLOCK_BYTES = 1 << 20


class BallTree(Algorithm):
    """Exact search by ruling out balls of rows."""

    name = "ball_tree"
    takes_sparse_queries = False
    falls_back_to_auto = True

    @classmethod
    def supports(cls, space: Space) -> bool:
        if isinstance(space, FunctionSpace):
            return isinstance(space.metric, Compiled)
        return space.is_true_metric

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        super().__init__(read_only(np.asarray(rows, np.float64)), params)
        self._tree = build_tree(self._rows, params)
        self._pending_shape = len(self._tree.level_starts), FANOUT
        self._query_bytes = 8 * rows.shape[1]

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        def search_block(block: Block, collector: Collector) -> None:
            targets = as_float64(queries[block])
            pairs = empty_pairs(LEAF_ROWS)
            pending = np.empty(self._pending_shape)
            walk(self._params.metric, self._tree, self._rows, targets, collector, pairs, pending)

        max_block = _BLOCK_BYTES // (self._query_bytes + 16 * request.capacity)
        max_block = min(_MAX_BLOCK, max(1, max_block))
        return run_query_blocks(
            search_block, len(queries), request, _MIN_BLOCK, max_block, self._params.n_jobs
        )
