"""A ball tree, which needs nothing of a metric but the triangle inequality.

A search visits the child with the nearest centre first.
"""

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import DenseRows, read_only
from nearkin.algorithms.ball_tree.build import FANOUT, LEAF_ROWS, BallTreeArrays, build_tree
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
from nearkin.metrics.base import MAX_FLOAT, Metric, Pairs, Queries, Rows
from nearkin.metrics.custom import Compiled, FunctionSpace
from nearkin.metrics.space import Space
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import absolute, minimum

# The fewest queries that are worth a thread, and the most that a block takes.
_MIN_BLOCK, _MAX_BLOCK = 16, 256
_BLOCK_BYTES = 1 << 20

# The relative error allowed to a distance: enough for a function that computes in float32.
_MARGIN = 2.0**-18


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

    def find(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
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


@inlined
def _search_radius(metric: Metric, distance: float, n_columns: int, noise: float) -> float:
    """Bound the norm of a pair within `distance`, with margins for relative and absolute error."""
    return metric.norm_bound(distance, n_columns) * (1 + _MARGIN) + noise


@kernel
def walk(
    metric: Metric,
    tree: BallTreeArrays,
    rows: Queries,
    queries: Queries,
    collector: Collector,
    pairs: Pairs,
    pending: NDArray[np.float64],
) -> None:
    """Collect each query's rows, depth first, pruning by the triangle inequality.

    ``pending[level]`` holds the distances to the current ball's children, or -inf once visited.
    """
    order, centers, radii, offsets, level_starts = tree
    n_columns = rows.shape[1]
    top = level_starts.shape[0] - 2
    noise = 3.0 * metric.norm_bound(0.0, n_columns) + 2.0**-1000
    for query in range(queries.shape[0]):
        level = top + 1
        ball = 0
        to_center = 0.0
        norm_bound = _search_radius(metric, collector.worst_distances[query], n_columns, noise)
        while level <= top + 1:
            count = 0
            if level:
                first = level_starts[level - 1] + ball * FANOUT
                for child in range(first, minimum(first + FANOUT, level_starts[level])):
                    pairs.queries[count], pairs.rows[count] = query, centers[child]
                    count += 1
            else:
                first = ball * LEAF_ROWS
                for slot in range(first, minimum(first + LEAF_ROWS, order.shape[0])):
                    pairs.queries[count], pairs.rows[count] = query, order[slot]
                    # The pair is kept only if the row's distance to the centre allows a result.
                    offset = offsets[slot]
                    gap = absolute(to_center - offset) - _MARGIN * (to_center + offset)
                    count += not gap > norm_bound
            metric.measure(rows, queries, pairs, count)
            if level:
                level -= 1
                for child in range(FANOUT):
                    distance = minimum(
                        metric.norm_bound(pairs.distances[child], n_columns), MAX_FLOAT
                    )
                    pending[level, child] = distance if child < count else -np.inf
            else:
                for pair in range(count):
                    if pairs.distances[pair] <= collector.worst_distances[query]:
                        collector.add(query, pairs.distances[pair], pairs.rows[pair])
                worst = collector.worst_distances[query]
                norm_bound = _search_radius(metric, worst, n_columns, noise)
                ball //= FANOUT

            while level <= top:  # Take the nearest child that may hold a result, or go up.
                nearest = -1
                to_center = np.inf
                for child in range(FANOUT):
                    distance = pending[level, child]
                    if -np.inf < distance < to_center:
                        radius = radii[level_starts[level] + ball * FANOUT + child]
                        if not distance * (1 - _MARGIN) - radius * (1 + _MARGIN) > norm_bound:
                            nearest, to_center = child, distance
                if nearest >= 0:
                    pending[level, nearest] = -np.inf
                    ball = ball * FANOUT + nearest
                    break
                level = level + 1
                ball = ball // FANOUT
            else:
                break
