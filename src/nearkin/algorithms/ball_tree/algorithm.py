"""A ball tree, which needs nothing of a metric but the triangle inequality."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import read_only
from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms.ball_tree.build import FANOUT, LEAF_ROWS, build_tree
from nearkin.algorithms.ball_tree.walk import walk
from nearkin.algorithms.base import BuildParams, SearchRequest, SearchResult
from nearkin.algorithms.rows import as_float64
from nearkin.metrics.base import Pairs, Rows

_BLOCK_BYTES = 1 << 20


class BallTree:
    """Exact search by ruling out balls of rows."""

    name = "ball_tree"

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        self._rows = read_only(np.asarray(rows, np.float64))
        self._params = params
        self._tree = build_tree(self._rows, params)

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        result = SearchResult.empty(len(queries), request.capacity)
        (metric, n_jobs, _) = self._params

        def search(block: slice) -> None:
            collector = request.part(block).collector(block.stop - block.start)
            scratch = Pairs.empty(LEAF_ROWS), np.empty((len(self._tree.level_starts), FANOUT))
            walk(metric, self._tree, self._rows, as_float64(queries[block]), collector, *scratch)
            result.put(block, collector)

        largest = min(
            256, max(1, _BLOCK_BYTES // (8 * self._rows.shape[1] + 16 * request.capacity))
        )
        run_each(search, balanced_blocks(len(queries), 16, largest, n_jobs), n_jobs)
        return result
