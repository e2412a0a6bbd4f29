"""Timing, checking answers, and printing figures beside their targets."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_distances

import nearkin as nk
from benchmarks.data import Workload

K = 10
_CHECKED_QUERIES = 100
_MOST_ROUNDS, _FEWEST_ROUNDS, _SECONDS_FOR_EACH = 9, 2, 6.0


def race(entrants: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Give each entrant's best time. They take turns, so that a noisy moment falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for done in range(_MOST_ROUNDS):
        for name, run in entrants.items():
            spent = sum(times[name])
            if spent < _SECONDS_FOR_EACH or (
                done < _FEWEST_ROUNDS and spent < 4 * _SECONDS_FOR_EACH
            ):
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: min(seconds) for name, seconds in times.items()}


def _true_distances(workload: Workload, queries: Any) -> np.ndarray:
    if sparse.issparse(queries) or workload.metric == "haversine":
        return pairwise_distances(
            queries.astype(float), workload.rows.astype(float), workload.metric
        )
    return cdist(
        queries, workload.rows, {"manhattan": "cityblock"}.get(workload.metric, workload.metric)
    )


def checked_search(workload: Workload, k: int = K, **arguments: Any) -> Callable[[], Any]:
    """Give a function that builds and searches, once its answers have passed a float64 scan's.

    That first run also compiles the kernels. Every timed run must repeat its answers.
    """
    arguments = {"metric": workload.metric, **arguments}
    sample = np.linspace(0, workload.queries.shape[0] - 1, _CHECKED_QUERIES).astype(int)
    distances, ids = (
        part[sample] for part in nk.Index(workload.rows, **arguments).search(workload.queries, k)
    )
    truth = _true_distances(workload, workload.queries[sample])
    np.testing.assert_allclose(distances, np.sort(truth)[:, :k], rtol=1e-12, atol=1e-13)
    np.testing.assert_allclose(distances, np.take_along_axis(truth, ids, 1), rtol=1e-12, atol=1e-13)
    if np.diff(np.sort(ids)).min(initial=1) == 0:
        raise AssertionError("an id was reported twice")

    def search() -> None:
        if not np.array_equal(
            nk.Index(workload.rows, **arguments).search(workload.queries, k)[1][sample], ids
        ):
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
    target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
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
) -> None:
    """Race peers named ``library`` or ``library: setting``, and report each at its best."""
    best: dict[str, float] = {}
    for name, time_taken in race({"nearkin": ours, **peers}).items():
        library = name.partition(":")[0]
        best[library] = min(time_taken, best.get(library, np.inf))
    fastest = min(time_taken for library, time_taken in best.items() if library != "nearkin")
    report(work, seconds(best), fastest / best["nearkin"], at_least=at_least)


def report_ratio(work: str, entrants: dict[str, Callable[[], Any]], at_most: float) -> None:
    """Race, and report the first entrant's time over the best of the others."""
    times = race(entrants)
    first, *others = times.values()
    report(work, seconds(times), first / min(others), at_most=at_most)
