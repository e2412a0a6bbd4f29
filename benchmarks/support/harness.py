"""Measuring time and memory, checking answers, and printing figures beside their targets."""

import multiprocessing
import os
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_distances

import nearkin as nk
from benchmarks.support.data import Workload

Result = TypeVar("Result")

K = 10
_CHECKED_QUERIES = 100
_MAX_ROUNDS, _MIN_ROUNDS = 9, 2
_SECONDS_FOR_EACH = float(os.environ.get("NEARKIN_BENCH_SECONDS", 6))


def timed(run: Callable[[], Result]) -> tuple[Result, float]:
    """Give the result of one call, and its seconds."""
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def traced(run: Callable[[], Result]) -> tuple[Result, int]:
    """Give the result of one call, and the peak of the bytes that it allocated."""
    tracemalloc.start()
    try:
        return run(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def private_bytes() -> int:
    """Give the memory of this process that no file backs, as Linux counts it."""
    (line,) = (
        one for one in Path("/proc/self/status").read_text().splitlines() if "RssAnon" in one
    )
    return 1024 * int(line.split()[1])


def in_new_process(run: Callable[[], Result]) -> Result:
    """Give the result of a call in a fresh process, whose memory holds nothing else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run).result()


def race(entrants: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Give each entrant's best time. They take turns, so that a noisy moment falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for done in range(_MAX_ROUNDS):
        for name, run in entrants.items():
            spent = sum(times[name])
            if spent < _SECONDS_FOR_EACH or (done < _MIN_ROUNDS and spent < 4 * _SECONDS_FOR_EACH):
                times[name].append(timed(run)[1])
    return {name: min(seconds) for name, seconds in times.items()}


def _nan_euclidean(rows: np.ndarray, query: np.ndarray) -> np.ndarray:
    """A row that shares no column with the query is infinitely far from it."""
    means = np.ma.masked_invalid((rows - query) ** 2).mean(axis=1)
    return np.sqrt(rows.shape[1] * means.filled(np.inf))


def _true_distances(rows: Any, queries: Any, metric: str) -> np.ndarray:
    if sparse.issparse(queries) or metric == "haversine":
        return pairwise_distances(queries.astype(float), rows.astype(float), metric)
    if metric == "inner_product":
        return -queries.astype(float) @ rows.astype(float).T
    if metric == "nan_euclidean":
        return np.array([_nan_euclidean(rows, query) for query in queries])
    metric = {"manhattan": "cityblock"}.get(metric, metric)
    return np.hstack([cdist(queries, part, metric) for part in np.array_split(rows, 50)])


def check_answers(workload: Workload, found: Any, n_checked: int = _CHECKED_QUERIES) -> None:
    """Hold the distances and ids of some of the queries against a float64 scan."""
    sample = np.linspace(0, workload.queries.shape[0] - 1, n_checked).astype(int)
    distances, ids = (part[sample] for part in found)
    truth = _true_distances(workload.rows, workload.queries[sample], workload.metric)
    for expected in np.sort(truth)[:, : ids.shape[1]], np.take_along_axis(truth, ids, 1):
        np.testing.assert_allclose(distances, expected, rtol=1e-12, atol=1e-13)
    if np.diff(np.sort(ids)).min(initial=1) == 0:
        raise AssertionError("an id was reported twice")


def checked_search(workload: Workload, k: int = K, **arguments: Any) -> Callable[[], Any]:
    """Give a function that builds and searches, once its answers have passed a float64 scan's.

    That first run also compiles the kernels. Every timed run must repeat its answers.
    """
    arguments = {"metric": workload.metric, **arguments}
    found = nk.Index(workload.rows, **arguments).search(workload.queries, k)
    check_answers(workload, found)

    def search() -> None:
        ids = nk.Index(workload.rows, **arguments).search(workload.queries, k)[1]
        if not np.array_equal(ids[::97], found[1][::97]):
            raise AssertionError("a timed run gave other neighbours")

    return search


def report(
    work: str,
    details: str,
    ratio: float,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Print one figure, and how it stands to its target."""
    target = f"at least {at_least:.3g}" if at_most is None else f"at most {at_most:.3g}"
    is_met = ratio >= at_least if at_most is None else ratio <= at_most
    print(
        f"{work:<54}{ratio:>8.2f}  {target:<15}{'met' if is_met else 'MISSED':<8}{details}",
        flush=True,
    )


def seconds(times: dict[str, float]) -> str:
    """List times for `report`."""
    return ", ".join(f"{name} {time_taken:.3g} s" for name, time_taken in times.items())


def report_speedup(
    work: str, ours: Callable[[], Any], peers: dict[str, Callable[[], Any]], at_least: float
) -> float:
    """Race peers named ``library`` or ``library: setting``, each at its best; give our time."""
    best: dict[str, float] = {}
    cores: dict[str, float] = {}

    def watched(name: str, run: Callable[[], Any]) -> None:
        start, busy = time.perf_counter(), time.process_time()
        run()
        cores[name] = (time.process_time() - busy) / (time.perf_counter() - start)

    entrants = {"nearkin": ours, **peers}
    times = race({name: partial(watched, name, run) for name, run in entrants.items()})
    used = []
    for name in sorted(times, key=times.__getitem__):
        if (library := name.partition(":")[0]) not in best:
            best[library] = times[name]
            used.append(f"{library} {times[name]:.3g} s on {cores[name]:.1f} cores")
    taken = best.pop("nearkin")
    report(work, ", ".join(used), min(best.values()) / taken, at_least=at_least)
    return taken


def report_ratio(work: str, entrants: dict[str, Callable[[], Any]], at_most: float) -> None:
    """Race, and report the first entrant's time over the best of the others."""
    times = race(entrants)
    first, *others = times.values()
    report(work, seconds(times), first / min(others), at_most=at_most)
