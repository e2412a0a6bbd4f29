"""Searches as a service makes them: one query a call, a few, or many, on an index that exists."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import nearkin as nk
from benchmarks.suites.approximate import SETS
from benchmarks.support.data import Workload, load
from benchmarks.support.harness import K, check_answers, race, report
from benchmarks.support.peers import CORES
from benchmarks.support.recall_curves import recall_judge

Search = Callable[[np.ndarray, int, int], np.ndarray]  # From queries, k and ef to ids.

_JUDGED_QUERIES = 2000


def in_calls(search: Callable[[np.ndarray], Any], queries: np.ndarray, size: int) -> Any:
    calls = [queries[first : first + size] for first in range(0, len(queries), size)]

    def run() -> None:
        for call in calls:
            search(call)

    return run


def report_calls(work: str, times: dict[str, float], n_queries: int, at_least: float) -> None:
    details = ", ".join(f"{name} {1e6 * one / n_queries:.3g} µs" for name, one in times.items())
    ours, *others = times.values()
    report(work, details, min(others) / ours, at_least=at_least)


def symphony(workload: Workload) -> dict[str, Search]:
    from rabitqlib import SymqgIndex

    index = SymqgIndex(workload.rows.shape[1], seed=0)
    index.add(workload.rows, num_threads=CORES)

    def search(queries: np.ndarray, k: int, ef: int) -> np.ndarray:
        return index.search(queries, k, ef, num_threads=1 if len(queries) == 1 else CORES)[0]

    return {"SymphonyQG": search}


def _glass(workload: Workload) -> dict[str, Search]:
    import glass

    metric = "IP" if workload.metric == "cosine" else "L2"
    glass.set_num_threads(CORES)
    graph = glass.Index("HNSW", metric, R=32, L=200).build(workload.rows)

    def search(searcher: Any, queries: np.ndarray, k: int, ef: int) -> np.ndarray:
        searcher.set_ef(ef)
        if len(queries) == 1:
            return searcher.search(queries, k)[0]
        return searcher.batch_search(queries, k, CORES)[0]

    searches = {}
    for codes in "SQ4U", "SQ8U":
        searcher = glass.Searcher(graph, workload.rows, metric, codes, "FP16")
        searcher.set_ef(32)
        searcher.optimize()
        searches[f"Glass {codes}"] = partial(search, searcher)
    return searches


def least_ef(
    recall_at: Callable[[int], float], recall: float, k: int, most: int | None = None
) -> int | None:
    """Give the least ef from k up that reaches a recall, or None if it is beyond `most`."""
    low, high = k - 1, k
    while recall_at(high) < recall:
        low, high = high, 2 * high
        if high > (most or 32 * k):
            return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if recall_at(middle) < recall else (low, middle)
    return high


def _graph_calls(name: str, workload: Workload) -> None:
    index = nk.Index(workload.rows, workload.metric, algorithm="graph", recall=0.95)
    peers = symphony(workload) | _glass(workload)
    judged = workload._replace(queries=workload.queries[:_JUDGED_QUERIES])
    for k, targets in (K, {1: 1, 32: 1.2, 10_000: 1.8}), (100, {10_000: 1.8}):
        judge = recall_judge(judged, k)
        recall = judge(index.search(judged.queries, k)[1])
        searches = {"nearkin": partial(index.search, k=k)}
        for peer, search in peers.items():
            ef = least_ef(lambda ef: judge(search(judged.queries, k, ef)), recall, k)  # noqa: B023
            if ef is not None:
                searches[peer] = partial(search, k=k, ef=ef)
        for size, target in targets.items():
            queries = workload.queries
            times = race({one: in_calls(run, queries, size) for one, run in searches.items()})
            work = f"{name}, graph at {recall:.3f}, k={k}, {size:,} a call"
            report_calls(work, times, len(queries), target)
    _report_threads(f"{name}, graph", index, workload.queries)


def _report_threads(work: str, index: nk.Index, queries: np.ndarray) -> None:
    halves = [in_calls(partial(index.search, k=K), half, 1) for half in np.split(queries, 2)]
    with ThreadPoolExecutor(2) as pool:
        times = race(
            {
                "two threads": lambda: list(pool.map(lambda half: half(), halves)),
                "one": lambda: [half() for half in halves],
            }
        )
    report_calls(f"{work}, single queries on two threads", times, len(queries), 1.6)


def graph_calls() -> None:
    """The graph at 1, 32 and 10,000 queries a call, against SymphonyQG and Glass at its recall."""
    for name in SETS:
        _graph_calls(name, load(name))


def _checked_index(workload: Workload) -> nk.Index:
    index = nk.Index(workload.rows, workload.metric)
    queries = workload.queries[:100]
    found = zip(*(index.search(query[None], K) for query in queries), strict=True)
    check_answers(workload._replace(queries=queries), list(map(np.concatenate, found)))
    return index


def exact_calls() -> None:
    """Exact search and prediction, one query a call, against faiss and pykdtree."""
    import faiss
    from pykdtree.kdtree import KDTree

    embeddings = load("embeddings")
    index, queries = _checked_index(embeddings), embeddings.queries[:200]
    flat = faiss.IndexFlatIP(queries.shape[1])
    flat.add(embeddings.rows)
    entrants = {"nearkin": partial(index.search, k=K), "faiss": partial(flat.search, k=K)}
    times = race({name: in_calls(search, queries, 1) for name, search in entrants.items()})
    report_calls("embeddings, exact, one query a call", times, len(queries), 12)
    _report_threads("embeddings, exact", index, queries)

    cities = load("cities")
    index, queries = _checked_index(cities), cities.queries[:20_000]
    tree = KDTree(cities.rows)
    entrants = {
        "nearkin": in_calls(lambda query: index.search(query, K), queries, 1),
        "pykdtree": in_calls(lambda query: tree.query(query, K), queries, 1),
    }
    with threadpool_limits(1, "openmp"):  # For one query, a second thread only slows pykdtree.
        report_calls("cities, one query a call", race(entrants), len(queries), 1.5)

    classifier = nk.KNeighborsClassifier(K).fit(cities.rows, cities.labels)
    regressor = nk.KNeighborsRegressor(K, weights="distance").fit(cities.rows, cities.rows[:, 0])
    methods = {
        "search": lambda query: index.search(query, K),
        "predict": classifier.predict,
        "predict_proba": classifier.predict_proba,
        "a regressor's predict": regressor.predict,
    }
    times = race({name: in_calls(method, queries, 1) for name, method in methods.items()})
    search_time = times.pop("search")
    for name, taken in times.items():
        added = 1e6 * (taken - search_time) / len(queries)
        report(f"cities, µs that {name} adds to one search", "", added, at_most=15)


SUITES = [graph_calls, exact_calls]
