"""Building the ball tree.

Every centre is one of the rows, so the metric never sees a made-up point. Rows are ordered by
halving runs between two far-apart rows. An aligned run of ``LEAF_ROWS * FANOUT ** level`` of them is a
ball of that level, and a ball's children are measured in one vector.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.base import BuildParams
from nearkin.metrics.base import MAX_FLOAT, PAIRS_AT_ONCE, Metric, Pairs, Queries
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import minimum
from nearkin.simd.partition import select

FANOUT = PAIRS_AT_ONCE
LEAF_ROWS = 16

_CENTER_CANDIDATES, _SAMPLE_ROWS = 8, 32
_MIN_TASK_ROWS = 1 << 14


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
    """Measure every `step`-th row of a run from the row `origin`, and give the furthest's place."""
    count = furthest = 0
    for slot in range(start, stop, step):
        pairs.queries[count], pairs.rows[count] = origin, order[slot]
        count += 1
    metric.measure(rows, rows, pairs, count)
    for pair in range(count):
        pairs.distances[pair] = minimum(
            metric.reach(pairs.distances[pair], rows.shape[1]), MAX_FLOAT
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
    """Halve each run of `span` rows into those nearer to one end of it and to the other."""
    for start in range(first, stop, span):
        end, middle = minimum(start + span, stop), start + span // 2
        if middle < end:
            origin = order[start]
            for stage in range(
                3
            ):  # Find one end in a sample, then measure from it and from the other.
                step = 1 if stage else 1 + (end - start) // _SAMPLE_ROWS
                furthest = _measure_run(metric, rows, order, start, end, step, origin, pairs)
                origin = pairs.rows[furthest]
                for slot in range(start, end if stage else start):
                    keys[slot] = pairs.distances[slot - start] - (keys[slot] if stage == 2 else 0.0)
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
    """Centre each run of `span` rows on the candidate that is nearest to all of a sample."""
    for start in range(first, stop, span):
        end, ball = minimum(start + span, stop), tree.level_starts[level] + start // span
        center, smallest = tree.order[start], np.inf
        for stage in range(_CENTER_CANDIDATES + 1):
            is_final = stage == _CENTER_CANDIDATES
            origin = (
                center
                if is_final
                else tree.order[start + (end - start) * stage // _CENTER_CANDIDATES]
            )
            step = 1 if is_final else 1 + (end - start - 1) // _SAMPLE_ROWS
            radius = pairs.distances[
                _measure_run(metric, rows, tree.order, start, end, step, origin, pairs)
            ]
            if radius < smallest or is_final:
                center, smallest = origin, radius
        tree.centers[ball], tree.radii[ball] = center, smallest
        for slot in range(start, start if level else end):
            tree.offsets[slot] = pairs.distances[slot - start]


def build_tree(rows: Queries, params: BuildParams) -> BallTreeArrays:
    """Build the tree on float64 rows, which act as queries too."""
    (metric, n_jobs, _), n_rows = params, len(rows)
    spans = [LEAF_ROWS]
    while spans[-1] * FANOUT < n_rows:
        spans.append(spans[-1] * FANOUT)
    starts = np.cumsum([0, *(-(-n_rows // span) for span in spans)])
    order, keys = np.arange(n_rows), np.empty(n_rows)
    tree = BallTreeArrays(order, np.empty(starts[-1], np.int64), np.empty(starts[-1]), keys, starts)

    def for_each_run(step: Any, span: int) -> None:
        def run(block: slice) -> None:
            step(block.start, block.stop, span, Pairs.empty(min(span, n_rows)))

        run_each(run, blocks(n_rows, max(span, _MIN_TASK_ROWS)), n_jobs)

    for power in range((n_rows - 1).bit_length(), LEAF_ROWS.bit_length() - 1, -1):
        for_each_run(partial(_split, metric, rows, order, keys), 1 << power)
    for level, span in enumerate(spans):
        for_each_run(partial(_enclose, metric, rows, tree, level), span)
    return tree
