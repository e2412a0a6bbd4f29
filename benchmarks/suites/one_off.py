"""Jobs in which the index is small or is used once, with the build."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn import neighbors

import nearkin as nk
from benchmarks.support import peers
from benchmarks.support.data import Workload, gaussian_mixture, load
from benchmarks.support.harness import K, check_answers, report_speedup
from benchmarks.support.peers import CORES, Peers

_MIN_CHECKED_PAIRS, _MAX_CHECKED_QUERIES = 10**6, 100


class Job(NamedTuple):
    work: str
    ours: Callable[[], Any]
    peers: Peers
    at_least: float


def _gaussian(n_rows: int, n_columns: int, n_queries: int) -> Workload:
    rows = np.random.default_rng(0).standard_normal((n_rows + n_queries, n_columns), np.float32)
    return Workload(rows[:n_rows], None, rows[n_rows:], None)


def _first(workload: Workload, n_rows: int | None, n_queries: int | None = None) -> Workload:
    return workload._replace(rows=workload.rows[:n_rows], queries=workload.queries[:n_queries])


def _search(workload: Workload, k: int = K, copy: bool = True) -> Callable[[], Any]:
    """Give a function that builds and searches, once its answers have passed a float64 scan's."""

    def search() -> Any:
        return nk.Index(workload.rows, workload.metric, copy=copy).search(workload.queries, k)

    n_checked = min(_MAX_CHECKED_QUERIES, 3 + _MIN_CHECKED_PAIRS // workload.rows.shape[0])
    check_answers(workload, search(), n_checked)
    return search


def _against_faiss(
    work: str, workload: Workload, at_least: float, k: int = K, copy: bool = True
) -> Job:
    """`faiss.knn` builds nothing and copies nothing. Rows under cosine have length 1 already."""
    import faiss

    kind = faiss.METRIC_INNER_PRODUCT if workload.metric == "cosine" else faiss.METRIC_L2
    knn = partial(faiss.knn, workload.queries, workload.rows, k, kind)
    return Job(work, _search(workload, k, copy), {"faiss.knn": knn}, at_least)


def few_queries() -> Iterator[Job]:
    embeddings = load("embeddings")
    more = gaussian_mixture(300_000 + 1000)
    more /= np.linalg.norm(more, axis=1, keepdims=True)
    large = embeddings._replace(rows=more[1000:], queries=more[:1000])
    for workload in _first(embeddings, 100_000), large:
        for n_queries in 10, 30, 100:
            work = f"{n_queries} queries to {len(workload.rows):,} embeddings"
            few = _first(workload, None, n_queries)
            yield _against_faiss(work, few, 1)
            yield _against_faiss(f"{work}, copy=False", few, 1, copy=False)
    yield _against_faiss("1,000 queries to 300,000 embeddings, k=1,000", large, 3, 1000)


def few_rows() -> Iterator[Job]:
    embeddings = load("embeddings")
    yield _against_faiss("10,000 queries to 2,000 embeddings", _first(embeddings, 2000), 2)
    points = _gaussian(1024, 32, 100_000).queries, embeddings.rows[:100_000]
    for queries in points:
        for n_rows in 256, 1024:
            work = f"100,000 queries to {n_rows:,} centroids of {queries.shape[1]} columns, k=1"
            workload = Workload(_centroids(queries, n_rows), None, queries, None)
            yield _against_faiss(work, workload, 1.5, 1)
    for n_rows in 100, 200:
        for workload in _gaussian(n_rows, 32, 10_000), _first(embeddings, n_rows):
            work = f"10,000 queries to {n_rows} rows of {workload.rows.shape[1]} columns, k=50"
            yield _against_faiss(work, workload, 1, 50)


def _centroids(points: np.ndarray, count: int) -> np.ndarray:
    """Take one step of k-means on a sample."""
    sample = points[: 20 * count]
    nearest = nk.Index(sample[:count]).search(sample, 1)[1][:, 0]
    sums = np.zeros((count, points.shape[1]), np.float32)
    np.add.at(sums, nearest, sample)
    return sums / np.float32(np.bincount(nearest, minlength=count).clip(1))[:, None]


def wide_rows() -> Iterator[Job]:
    workload = _gaussian(20_000, 3072, 2000)
    yield _against_faiss("2,000 queries to 20,000 Gaussian rows of 3,072", workload, 1)


def sparse_rows() -> Iterator[Job]:
    for name in "tfidf", "names":
        workload = _first(load(name), 300, 10_000)
        work = f"10,000 sparse queries to 300 rows of {name}"
        yield Job(work, _search(workload), peers.sparse_products(workload), 1)


def points() -> Iterator[Job]:
    import napf
    from pykdtree.kdtree import KDTree

    cities = load("cities")
    tiny = _first(cities, 300, 300)
    theirs = {"pykdtree": lambda: KDTree(tiny.rows).query(tiny.queries, K)}
    yield Job("300 queries to 300 cities", _search(tiny), theirs, 1)

    rows, queries = cities.rows[:67_000], cities.queries[:67_000]

    def predict(library: Any, radius: float, **arguments: Any) -> np.ndarray:
        model = library.RadiusNeighborsRegressor(radius, **arguments).fit(rows, rows[:, 0])
        with warnings.catch_warnings(action="ignore"):  # Some queries have no neighbour.
            return model.predict(queries)

    for radius in 0.002, 0.01:
        ours = partial(predict, nk, radius)
        theirs = {"scikit-learn": partial(predict, neighbors, radius, n_jobs=CORES)}
        np.testing.assert_allclose(ours(), theirs["scikit-learn"](), atol=1e-12)
        yield Job(f"RadiusNeighborsRegressor({radius}) on 67,000 cities", ours, theirs, 3)

    def within(radius: float) -> Any:
        return nk.Index(cities.rows).within(cities.queries, radius)

    def by_napf(radius: float, leaf: int) -> Any:
        tree = napf.KDT(cities.rows, leaf_size=leaf, nthread=CORES)
        return tree.radius_search(cities.queries, radius**2, True, nthread=CORES)

    for radius in 0.002, 0.02:
        if list(map(len, within(radius)[0])) != list(map(len, by_napf(radius, 16)[0])):
            raise AssertionError("napf found other rows")
        theirs = {f"napf: {leaf}": partial(by_napf, radius, leaf) for leaf in (16, 32)}
        yield Job(f"cities within {radius}", partial(within, radius), theirs, 2)


def batches() -> Iterator[Job]:
    for name, at_least in ("embeddings", 7), ("fashion", 18):
        workload = load(name)
        theirs = {one: run for one, run in peers.flat(workload).items() if "faiss" in one}
        yield Job(f"10,000 queries to {name}", _search(workload), theirs, at_least)


GROUPS = few_queries, few_rows, wide_rows, sparse_rows, points, batches


def one_off() -> None:
    """Small indexes, few queries and radius predictions, each with its build."""
    for group in GROUPS:
        for job in group():
            report_speedup(*job)


SUITES = [one_off]
