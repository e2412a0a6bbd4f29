"""Cases drawn from a seed, of every size, metric and method, each against its fastest peer.

``python -m benchmarks.suites.random_workloads SEED COUNT`` draws other cases. Indexes are built
before the timing. In some cases, rows are added and the oldest removed before each call, and that
is timed too. A peer that cannot be edited is then built again.
"""

import itertools
import math
import sys
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn import neighbors

import nearkin as nk
from benchmarks.support.data import load
from benchmarks.support.harness import timed
from benchmarks.support.peers import CORES

Call = Callable[[Any], Any]

_SEED, _N_CASES = 0, 80
_MAX_VALUES = 40_000_000
_SECONDS = 0.12  # For each entrant, beyond its first two calls.
_MIN_SECONDS, _MIN_RATIO = 1e-3, 0.7  # A shorter call may be behind its peer, down to this ratio.
_HOPELESS = 3  # A slow peer is not called again if it took so many times as long as another.
_TINY_SHARE, _MIN_TINY_ROWS, _MAX_TINY_ROWS = 0.2, 10, 300
_EDITED_SHARE, _MAX_EDITED_ROWS, _MAX_EDITS = 0.3, 100_000, 150
_PRODUCTS = ("euclidean", "cosine", "inner_product")
_OTHER_METRICS = (
    *("manhattan", "chebyshev", "minkowski", "sqeuclidean", "seuclidean", "mahalanobis"),
    *("correlation", "canberra", "braycurtis", "nan_euclidean", "hamming", "jaccard", "haversine"),
)
_METHODS = (*["search"] * 3, "within", "graph", "classify", "regress", "radius_regress", "outliers")
_REAL = ("cities", "flights", "fashion", "embeddings", "tfidf", "names")
_SYNTHETIC = ("gaussian", "clusters", "low rank", "integers")


class Case(NamedTuple):
    method: str
    metric: str
    data: str
    n_rows: int
    n_columns: int
    n_queries: int
    k: int
    n_edited: int  # The rows that are added, and as many removed, before each call.
    seed: int

    def __str__(self) -> str:
        edits = f", {self.n_edited} edited between calls" if self.n_edited else ""
        return (
            f"{self.method}, {self.metric}, {self.data} {self.n_rows:,} x {self.n_columns:,}, "
            f"{self.n_queries:,} a call, k={self.k}{edits}"
        )


class Entrant(NamedTuple):
    call: Call
    edit: Callable[[Any, np.ndarray], Any] | None = None  # Takes new rows, and the ids to remove.


Entrants = dict[str, Callable[[Any], Entrant]]  # Each builds on some rows.


@cache
def _real(name: str) -> Any:
    return load(name).rows


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> int:
    return round(float(np.exp(rng.uniform(np.log(low), np.log(max(low, high))))))


def draw(rng: np.random.Generator) -> Case:
    """Draw a case that the slowest peer finishes in about a second."""
    method = rng.choice(_METHODS)
    metric = rng.choice(_PRODUCTS, p=[0.6, 0.3, 0.1]) if rng.random() < 0.55 else None
    metric = metric or rng.choice(_OTHER_METRICS)
    data = rng.choice(_REAL + _SYNTHETIC)
    if data in ("tfidf", "names"):
        metric = rng.choice(["cosine", "euclidean", "manhattan"], p=[0.6, 0.2, 0.2])
    if (method, metric) == ("outliers", "nan_euclidean"):  # scikit-learn refuses NaN there.
        method = "search"
    if metric == "haversine":
        data = "places"
    if metric == "inner_product" or method == "graph":
        is_dense = data not in ("tfidf", "names", "places")
        method = method if method == "graph" and metric in _PRODUCTS[:2] and is_dense else "search"
    if data in _SYNTHETIC:
        n_columns = _log_uniform(rng, 2, 128 if metric == "mahalanobis" else 3072)
        most_rows = min(1_000_000, _MAX_VALUES // n_columns)
    else:
        data = "flights" if metric == "mahalanobis" and data != "cities" else data
        most_rows, n_columns = _real(data).shape
    width = 40 if data in ("tfidf", "names") else n_columns
    pair_cost = 4 + width * (1 / 30 if metric in _PRODUCTS else 1) * (
        1 + width * (metric == "mahalanobis")
    )
    if method == "graph":
        most_rows = min(most_rows, 30_000, 6_000_000 // n_columns)
    if method == "outliers":  # Fitting searches for every row.
        most_rows = min(most_rows, int((1e9 / pair_cost) ** 0.5))
    is_edited = method not in ("graph", "outliers") and rng.random() < _EDITED_SHARE
    n_rows = _log_uniform(rng, 100, min(most_rows, _MAX_EDITED_ROWS) if is_edited else most_rows)
    if rng.random() < _TINY_SHARE:
        n_rows = _log_uniform(rng, _MIN_TINY_ROWS, _MAX_TINY_ROWS)
    has_trees = n_columns <= 4 and metric in ("euclidean", "manhattan", "chebyshev", "haversine")
    most_queries = 100_000 if has_trees else min(100_000, 1e9 / (n_rows * pair_cost))
    n_queries = _log_uniform(rng, 1, min(most_queries, _MAX_VALUES / 8 / width))
    k = min(int(rng.choice([1, 5, 10, 10, 50])), n_rows // 2)
    n_edited = min(int(rng.choice([1, 1, 10, 100])), n_rows // 10) * is_edited
    sizes = n_rows, n_columns, n_queries, k, n_edited, int(rng.integers(2**31))
    return Case(str(method), str(metric), str(data), *sizes)


def _rows_and_queries(case: Case, n_queries: int) -> tuple[Any, Any]:
    """Draw the rows, with those that edits will add after them, and the queries."""
    rng = np.random.default_rng(case.seed)
    n_rows = case.n_rows + 2 * _MAX_EDITS * case.n_edited
    shape = count, width = n_rows + n_queries, case.n_columns
    if case.data not in _SYNTHETIC:
        source = _real(case.data)
        rows = source[np.resize(rng.permutation(source.shape[0]), count)]
    elif case.data == "integers":
        rows = rng.integers(0, 12, shape).astype(np.float32)
    else:
        rows = rng.standard_normal(shape, np.float32)
        if case.data == "clusters":
            rows += 3 * rng.standard_normal((50, width), np.float32)[rng.integers(0, 50, count)]
        if case.data == "low rank":
            rank = min(width, 8)
            rows = 0.1 * rows + rows[:, :rank] @ rng.standard_normal((rank, width), np.float32)
    if case.metric in ("hamming", "jaccard"):
        rows = rows > np.median(rows[:1000], axis=0)
    if case.metric == "braycurtis":
        rows = rows - rows.min(axis=0)
    if case.metric == "nan_euclidean":
        rows[:, 1:][rng.random((count, width - 1)) < 0.1] = np.nan
    return rows[:n_rows], rows[n_rows:]


def _metric_params(case: Case, rows: Any) -> dict[str, Any] | None:
    if case.metric == "seuclidean":
        return {"V": rows[:1000].var(axis=0, dtype=float) + 0.01}
    if case.metric == "mahalanobis":
        return {"VI": np.linalg.inv(np.cov(rows, rowvar=False) + 0.01 * np.eye(case.n_columns))}
    return {"p": 3} if case.metric == "minkowski" else None


def _estimator(library: Any, case: Case, radius: float, rows: Any, **arguments: Any) -> Entrant:
    """Fit scikit-learn's estimator for a case, or ours."""
    y = np.arange(case.n_rows) % 7
    name, first, method = {
        "search": ("NearestNeighbors", {"n_neighbors": case.k}, "kneighbors"),
        "within": ("NearestNeighbors", {"radius": radius}, "radius_neighbors"),
        "classify": ("KNeighborsClassifier", {"n_neighbors": case.k}, "predict"),
        "regress": (
            "KNeighborsRegressor",
            {"n_neighbors": case.k, "weights": "distance"},
            "predict",
        ),
        "radius_regress": ("RadiusNeighborsRegressor", {"radius": radius}, "predict"),
        "outliers": ("LocalOutlierFactor", {"n_neighbors": case.k, "novelty": True}, "predict"),
    }[case.method]
    model = getattr(library, name)(**first, metric=case.metric, **arguments).fit(rows, y)

    def edit(new: Any, old: np.ndarray) -> None:
        model.partial_fit(new, old % 7).forget(old)

    return Entrant(getattr(model, method), edit if library is nk else None)


def _index(case: Case, radius: float, rows: Any, **arguments: Any) -> Entrant:
    index = nk.Index(rows, case.metric, **arguments)
    within, search = partial(index.within, radius=radius), partial(index.search, k=case.k)

    def edit(new: Any, old: np.ndarray) -> None:
        index.add(new)
        index.remove(old)

    return Entrant(within if case.method == "within" else search, edit)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def _faiss(case: Case, radius: float) -> Entrants:
    import faiss

    kinds = {
        "euclidean": (faiss.METRIC_L2, radius**2),
        "sqeuclidean": (faiss.METRIC_L2, radius),
        "cosine": (faiss.METRIC_INNER_PRODUCT, 1 - radius),
        "inner_product": (faiss.METRIC_INNER_PRODUCT, None),
        "manhattan": (faiss.METRIC_L1, None),
        "chebyshev": (faiss.METRIC_Linf, None),
    }
    kind, limit = kinds.get(case.metric, (None, None))
    is_binary = case.metric == "hamming"
    if (kind is None and not is_binary) or (case.method == "within" and limit is None):
        return {}
    prepare = {"cosine": _unit, "hamming": partial(np.packbits, axis=1)}.get(
        case.metric, np.asarray
    )

    def build(rows: Any) -> Entrant:
        if is_binary:
            index = faiss.IndexBinaryFlat(8 * -(-case.n_columns // 8))
        else:
            index = faiss.IndexFlat(case.n_columns, kind)
        index.add(prepare(rows))

        def edit(new: Any, old: np.ndarray) -> None:
            index.add(prepare(new))
            index.remove_ids(faiss.IDSelectorRange(0, len(old)))  # It numbers the rest again.

        if case.method == "within":
            return Entrant(lambda some: index.range_search(np.float32(prepare(some)), limit), edit)
        return Entrant(lambda some: index.search(prepare(some), case.k), edit)

    return {"faiss": build}


def _trees(case: Case, radius: float) -> Entrants:
    from pykdtree.kdtree import KDTree
    from scipy.spatial import cKDTree

    p = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf, "minkowski": 3}.get(case.metric)
    if p is None or case.n_columns > 16:
        return {}
    arguments = {"p": p, "workers": CORES if case.n_queries > 200 else 1}

    def scipy_tree(rows: Any) -> Entrant:
        tree = cKDTree(rows, balanced_tree=False)
        if case.method == "within":
            return Entrant(partial(tree.query_ball_point, r=radius, **arguments))
        return Entrant(partial(tree.query, k=case.k, **arguments))

    if case.method == "within" or p != 2:
        return {"cKDTree": scipy_tree}
    return {
        "pykdtree": lambda rows: Entrant(partial(KDTree(rows).query, k=case.k)),
        "cKDTree": scipy_tree,
    }


def _sparse_product(case: Case, rows: Any) -> Entrant:
    from sparse_dot_topn import sp_matmul_topn

    n_threads = CORES if case.n_queries > 16 else None
    arguments = {"top_n": case.k, "n_threads": n_threads, "sort": True}
    return Entrant(partial(sp_matmul_topn, B=rows.T.tocsr(), **arguments))


def _graph_entrants(case: Case, rows: Any, trial: Any) -> Entrants:
    import hnswlib

    from benchmarks.suites.calls import least_ef

    index = nk.Index(rows, case.metric, recall=0.95)
    exact = nk.Index(rows, case.metric)
    kth = exact.search(trial, case.k)[0][:, -1:]
    theirs = hnswlib.Index("l2" if case.metric == "euclidean" else "cosine", case.n_columns)
    theirs.init_index(len(rows), M=16, ef_construction=100)
    theirs.add_items(rows, num_threads=CORES)
    search = partial(theirs.knn_query, k=case.k, num_threads=CORES)

    def recall_at(ef: int) -> float:
        theirs.set_ef(ef)
        found = search(trial)[1]
        found = np.sqrt(found) if case.metric == "euclidean" else found
        return float(np.mean(found <= kth * (1 + 1e-5) + 1e-6))

    recall = min(index.measure_recall(trial, case.k), 0.99)
    theirs.set_ef(least_ef(recall_at, recall, case.k) or 32 * case.k)
    graphs = {
        "nearkin": lambda _: Entrant(partial(index.search, k=case.k)),
        "hnswlib": lambda _: Entrant(search),
    }
    return graphs | _trees(case, 0.0) | _faiss(case, 0.0)


def _entrants(case: Case, rows: Any, trial: Any) -> Entrants:
    """Give nearkin, and then its peers, with the likely fastest first."""
    if case.method == "graph":
        return _graph_entrants(case, rows, trial)
    metric_params, radius = _metric_params(case, rows), 0.0
    if case.method in ("within", "radius_regress"):  # One that holds about k rows.
        nearest = nk.Index(rows, case.metric, metric_params).search(trial[:30], case.k)[0]
        radius = float(np.median(nearest[:, -1]))
    is_search = case.method in ("search", "within")
    ours = _index if is_search else partial(_estimator, nk)
    entrants: Entrants = {"nearkin": partial(ours, case, radius, metric_params=metric_params)}
    if is_search and not sparse.issparse(rows):
        entrants |= _trees(case, radius)
        if case.n_queries * rows.size < 1e10:
            entrants |= _faiss(case, radius)
    elif case.method == "search" and case.metric == "cosine":
        entrants["sparse_dot_topn"] = partial(_sparse_product, case)
    if case.metric != "inner_product":
        n_jobs = CORES if case.n_queries > 1000 else None  # Its threads take milliseconds to start.
        arguments = {"metric_params": metric_params, "n_jobs": n_jobs}
        entrants["scikit-learn"] = partial(_estimator, neighbors, case, radius, **arguments)
    return entrants


def _caller(case: Case, build: Callable[[Any], Entrant], rows: Any) -> Call:
    """Build an entrant, and give a function that makes any edit of the case, and then a call."""
    entrant = build(rows[: case.n_rows])
    if not case.n_edited:
        return entrant.call
    firsts = itertools.count(case.n_edited, case.n_edited)

    def edit_and_call(queries: Any) -> Any:
        stop = (first := next(firsts)) + case.n_rows
        if entrant.edit is None:
            return build(rows[first:stop]).call(queries)
        entrant.edit(rows[stop - case.n_edited : stop], np.arange(first - case.n_edited, first))
        return entrant.call(queries)

    return edit_and_call


def _seconds_a_call(case: Case, call: Call, batches: list[Any], best: float = math.inf) -> float:
    """Give the median time of calls, less the first; or the mean, as a few edits do most work."""
    times: list[float] = []
    most_calls = _MAX_EDITS if case.n_edited else 2000
    while len(times) < most_calls and (len(times) < 3 or sum(times[2:]) < _SECONDS):
        times.append(timed(partial(call, batches[len(times) % len(batches)]))[1])
        if times[0] > max(_SECONDS, _HOPELESS * best):
            return times[0]
        if len(times) == 2 and times[1] > 2 * _SECONDS:
            break
    return float((np.mean if case.n_edited else np.median)(times[1:]))


def run(case: Case) -> dict[str, float]:
    """Give each entrant's time for one call."""
    n_batches = max(1, 600 // case.n_queries)
    rows, queries = _rows_and_queries(case, n_batches * case.n_queries)
    batches = [queries[at * case.n_queries : (at + 1) * case.n_queries] for at in range(n_batches)]
    times: dict[str, float] = {}
    with warnings.catch_warnings(action="ignore"):
        for name, build in _entrants(case, rows[: case.n_rows], queries[:600]).items():
            call = _caller(case, build, rows)
            time.sleep(0.03)  # The last entrant's threads may still be spinning.
            if name == "nearkin":
                _seconds_a_call(case, call, batches)  # Compiles and prepares.
            best = min([*times.values()][1:], default=math.inf)
            times[name] = _seconds_a_call(case, call, batches, best)
    return times


def random_workloads(seed: int = _SEED, n_cases: int = _N_CASES) -> None:
    """Cases drawn from a seed, each beside its fastest peer, the worst first."""
    rng = np.random.default_rng(seed)
    lines = []
    for case in [draw(rng) for _ in range(n_cases)]:
        times = run(case)
        ours = times.pop("nearkin")
        peer = min(times, key=times.__getitem__)
        lines.append((times[peer] / ours, ours, f"{peer} {1e3 * times[peer]:.3g} ms", case))
    print(f"Seed {seed}. Times faster than the fastest peer, and the time of one call:")
    for ratio, ours, theirs, case in sorted(lines):
        verdict = "MISSED" if ratio < (1 if ours > _MIN_SECONDS else _MIN_RATIO) else ""
        print(f"{ratio:8.2f} {verdict:7}{case}: {1e3 * ours:.3g} ms, {theirs}")
    print(f"Geometric mean: {np.exp(np.mean(np.log([line[0] for line in lines]))):.1f}")


SUITES = [random_workloads]

if __name__ == "__main__":
    random_workloads(*map(int, sys.argv[1:]))
