"""Building the ball tree.

Every centre is one of the rows, so the metric never sees a made-up point. Rows are ordered by
halving runs between two far-apart pivots. An aligned run of ``LEAF_ROWS * FANOUT ** level`` rows is
a ball of that level, and a ball's children are measured in one vector.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.base import BuildParams, empty_pairs
from nearkin.metrics.base import MAX_FLOAT, Metric, Pairs, Queries
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import minimum
from nearkin.simd.selection import select

FANOUT = 8
LEAF_ROWS = 16

_CENTER_CANDIDATES = 8
_SAMPLE_ROWS = 32
_MIN_TASK_ROWS = 1 << 14  # Fewer are not worth a thread.


class BallTreeArrays(NamedTuple):
    """The balls of every level, in flat arrays."""

    order: NDArray[np.int64]
    centers: NDArray[np.int64]  # Of all levels, the leaves first.
    radii: NDArray[np.float64]
    offsets: NDArray[np.float64]  # From each row, in tree order, to its leaf's centre.
    level_starts: NDArray[np.int64]


@inlined
def _measure_run(
    metric: Metric,
    rows: Queries,
    order: NDArray[np.int64],
    start: int,
    stop: int,
    step: int,
    origin: int,
    pairs: Pairs,
) -> int:
    """Measure every `step`-th row of a run from the row `origin`; give the furthest's pair."""
    count = furthest = 0
    for slot in range(start, stop, step):
        pairs.queries[count], pairs.rows[count] = origin, order[slot]
        count += 1
    metric.measure(rows, rows, pairs, count)
    for pair in range(count):
        pairs.distances[pair] = minimum(
            metric.norm_bound(pairs.distances[pair], rows.shape[1]), MAX_FLOAT
        )
        if pairs.distances[pair] > pairs.distances[furthest]:
            furthest = pair
    return furthest


@kernel
def _split(
    metric: Metric,
    rows: Queries,
    order: NDArray[np.int64],
    keys: NDArray[np.float64],
    first: int,
    stop: int,
    span: int,
    pairs: Pairs,
) -> None:
    """Halve each run of `span` rows, by how much nearer each row is to one pivot than the other."""
    for start in range(first, stop, span):
        end = minimum(start + span, stop)
        middle = start + span // 2
        if middle < end:
            origin = order[start]
            # Find one pivot in a sample, measure from it, and then from the row furthest from it.
            for stage in range(3):
                step = 1 if stage else 1 + (end - start) // _SAMPLE_ROWS
                furthest = _measure_run(metric, rows, order, start, end, step, origin, pairs)
                origin = pairs.rows[furthest]
                if stage:
                    for slot in range(start, end):
                        to_first_pivot = keys[slot] if stage == 2 else 0.0
                        keys[slot] = pairs.distances[slot - start] - to_first_pivot
            select(keys, order, start, end, middle)


@kernel
def _enclose(
    metric: Metric,
    rows: Queries,
    tree: BallTreeArrays,
    level: int,
    first: int,
    stop: int,
    span: int,
    pairs: Pairs,
) -> None:
    """Give each run of `span` rows its ball.

    Of a few candidate centres, it takes the one with the least radius on a sample of the run.
    """
    for start in range(first, stop, span):
        end = minimum(start + span, stop)
        ball = tree.level_starts[level] + start // span
        center = tree.order[start]
        smallest = np.inf
        for stage in range(_CENTER_CANDIDATES + 1):
            is_final = stage == _CENTER_CANDIDATES
            if is_final:  # The radius comes from all the rows.
                origin = center
                step = 1
            else:
                origin = tree.order[start + (end - start) * stage // _CENTER_CANDIDATES]
                step = 1 + (end - start - 1) // _SAMPLE_ROWS
            furthest = _measure_run(metric, rows, tree.order, start, end, step, origin, pairs)
            radius = pairs.distances[furthest]
            if radius < smallest or is_final:
                center, smallest = origin, radius
        tree.centers[ball], tree.radii[ball] = center, smallest
        if level == 0:
            for slot in range(start, end):
                tree.offsets[slot] = pairs.distances[slot - start]


def build_tree(rows: Queries, params: BuildParams) -> BallTreeArrays:
    """Build the tree on float64 rows, which act as queries too."""
    metric = params.metric
    n_rows = len(rows)
    spans = [LEAF_ROWS]
    while spans[-1] * FANOUT < n_rows:
        spans.append(spans[-1] * FANOUT)
    starts = np.cumsum([0, *(-(-n_rows // span) for span in spans)])
    order = np.arange(n_rows)
    keys = np.empty(n_rows)
    centers = np.empty(starts[-1], np.int64)
    radii = np.empty(starts[-1])
    tree = BallTreeArrays(order, centers, radii, keys, starts)  # The offsets overwrite the keys.

    def for_each_run(task: Callable[[int, int, int, Pairs], None], span: int) -> None:
        def run(block: slice) -> None:
            task(block.start, block.stop, span, empty_pairs(min(span, n_rows)))

        run_each(run, blocks(n_rows, max(span, _MIN_TASK_ROWS)), params.n_jobs)

    for power in range((n_rows - 1).bit_length(), LEAF_ROWS.bit_length() - 1, -1):
        for_each_run(partial(_split, metric, rows, order, keys), 1 << power)
    for level, span in enumerate(spans):
        for_each_run(partial(_enclose, metric, rows, tree, level), span)
    return tree
