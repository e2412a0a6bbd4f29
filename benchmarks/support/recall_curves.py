"""Judging the recall of an approximate search, and its speed at a given recall."""

from collections.abc import Callable
from typing import Any

import numpy as np

import nearkin as nk
from benchmarks.support.data import Workload
from benchmarks.support.harness import K, timed

Search = Callable[[], np.ndarray]  # Gives the ids for all the queries.
Curve = list[tuple[float, float]]  # Recall, and queries a second.


def recall_judge(workload: Workload, k: int = K) -> Callable[[np.ndarray], float]:
    """Give a function from ids to recall, which credits ties and measures distances itself."""
    edges = nk.Index(workload.rows, workload.metric, copy=False).search(workload.queries, k)[0][
        :, -1
    ]

    def recall(ids: np.ndarray) -> float:
        hits = 0
        for query, own, edge in zip(workload.queries.astype(float), ids, edges, strict=True):
            rows = workload.rows[np.unique(own[(own >= 0) & (own < len(workload.rows))])].astype(
                float
            )
            if workload.metric == "cosine":
                distances = 1 - rows @ query / np.linalg.norm(rows, axis=1) / np.linalg.norm(query)
            elif workload.metric == "inner_product":
                distances = -rows @ query
            else:
                distances = np.linalg.norm(rows - query, axis=1)
            hits += np.count_nonzero(distances <= edge + 1e-9)
        return hits / ids.size

    return recall


def measure_curve(searches: Any, judge: Callable[[np.ndarray], float], n_rounds: int) -> Curve:
    points = []
    for search in searches:
        runs = [timed(search) for _ in range(n_rounds)]
        points.append((judge(runs[0][0]), len(runs[0][0]) / min(taken for _, taken in runs)))
    return points


def speed_at(curve: Curve, recall: float) -> float:
    """Interpolate; a curve that ends below the recall is credited with its last speed."""
    recall_by_query, speeds = zip(*sorted(curve), strict=True)
    return float(np.interp(recall, recall_by_query, speeds))
