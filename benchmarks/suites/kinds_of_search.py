"""Searches unlike the main ones: by radius, on hard rows, under other metrics, and of all rows."""

from functools import partial
from typing import Any

import numpy as np
from sklearn import neighbors

import nearkin as nk
from benchmarks.suites.approximate import SETS
from benchmarks.support import peers
from benchmarks.support.data import Workload, load
from benchmarks.support.harness import K, checked_search, race, report, report_speedup, seconds
from benchmarks.support.peers import CORES


def _split(rows: np.ndarray, n_queries: int, metric: str = "euclidean") -> Workload:
    return Workload(rows[n_queries:], None, rows[:n_queries], None, metric)


def radius() -> None:
    """`radius_neighbors_graph` against scikit-learn."""
    rows = load("cities").rows

    def graph(library: Any) -> Any:
        return library.radius_neighbors_graph(rows, 0.005, n_jobs=CORES)

    if (graph(nk) != graph(neighbors)).nnz:
        raise AssertionError("scikit-learn made another graph")
    entrants = {"scikit-learn": partial(graph, neighbors)}
    report_speedup("cities, radius_neighbors_graph", partial(graph, nk), entrants, 4)


def hard_rows() -> None:
    """Gaussian rows, which have no structure; repeated rows; and names as trigrams."""
    rng = np.random.default_rng(0)
    for n_columns in 16, 32, 64, 128:
        workload = _split(rng.standard_normal((110_000, n_columns), np.float32), 10_000)
        work = f"100,000 Gaussian rows of {n_columns} columns"
        report_speedup(work, checked_search(workload), peers.flat(workload), 2.5)
    for top in 10, 50:
        workload = _split(rng.integers(0, top, (300_000, 3)).astype(float), 100_000)
        work = f"200,000 rows of 3 integers below {top}"
        report_speedup(work, checked_search(workload), peers.trees(workload), 2)
    names = load("names")
    report_speedup("names as trigrams", checked_search(names), peers.sparse_products(names), 5)


def other_metrics() -> None:
    """Metrics that are no norm, on 50,000 flights, against scikit-learn and our Manhattan."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(load("flights").rows)[:55_000]
    with_gaps = np.where(rng.random(rows.shape) < 0.1, np.nan, rows)
    deciles = np.quantile(rows, np.arange(0.1, 1, 0.1), axis=0)
    cases = {
        "braycurtis": rows - rows.min(axis=0),
        "canberra": rows - rows.min(axis=0),
        "nan_euclidean": with_gaps,
        "hamming": (rows[:, None] > deciles).sum(axis=1).astype(float),
    }
    for metric, own in cases.items():
        workload = _split(own, 5000, metric)
        algorithms = ["brute"] if metric == "nan_euclidean" else ["brute", "ball_tree"]
        entrants = {
            f"scikit-learn: {one}": peers.scikit_learn(workload, algorithm=one)
            for one in algorithms
        }
        report_speedup(f"flights, {metric}", checked_search(workload), entrants, 10)

    def search(metric: str, parameters: Any = None) -> Any:
        return nk.Index(rows[5000:], metric, parameters).search(rows[:5000], K)

    for kind, parameters in ("numbers", None), ("two categories", {"categorical": [0, 1]}):
        entrants = {"our Manhattan": partial(search, "manhattan")}
        report_speedup(
            f"flights, gower, {kind}", partial(search, "gower", parameters), entrants, 0.33
        )


def _all_rows(name: str, k: int) -> None:
    from rinnd import RINND

    workload = load(name)
    rows, metric = workload.rows, workload.metric
    judged = np.arange(0, len(rows), len(rows) // 3000)
    truth = nk.Index(rows, metric).search(rows[judged], k)[1][:, 1:]

    def recall_of(ids: np.ndarray) -> float:
        return float((ids[judged, :, None] == truth[:, None]).any(axis=1).mean())

    def theirs() -> np.ndarray:  # Its graph counts each row as its own neighbour.
        return RINND(rows, metric, k, graph_only=True, n_jobs=CORES).neighbor_graph[0]

    def ours(recall: float) -> np.ndarray:
        model = nk.NearestNeighbors(n_neighbors=k - 1, metric=metric, recall=recall)
        return model.fit(rows).kneighbors()[1]

    recall = recall_of(theirs())
    times = race({"nearkin": partial(ours, recall), "rinnd": theirs})
    details = f"{seconds(times)}; recall {recall_of(ours(recall)):.3f} and {recall:.3f}"
    report(f"{name}, all rows", details, times["rinnd"] / times["nearkin"], at_least=2)


def all_rows() -> None:
    """Every row's 15 nearest, with the build, against rinnd at its recall."""
    for name in SETS:
        _all_rows(name, 15)


SUITES = [radius, hard_rows, other_metrics, all_rows]
