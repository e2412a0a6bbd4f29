"""The other libraries, each building and answering every query, on all cores, at its best."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import joblib
import numpy as np
from sklearn.neighbors import NearestNeighbors

from benchmarks.support.data import Workload
from benchmarks.support.harness import K

Peers = dict[str, Callable[[], Any]]

CORES = joblib.cpu_count()

# scikit-learn limits every BLAS that its first search finds loaded. faiss's passes that limit on to
# OpenMP, which would leave scikit-learn one core; so search once before faiss is imported.
NearestNeighbors(n_neighbors=1, algorithm="brute").fit(np.eye(2)).kneighbors(np.eye(2))


def scikit_learn(
    workload: Workload, estimator: Any = NearestNeighbors, **arguments: Any
) -> Callable[[], Any]:
    # On unit rows, Euclidean distance ranks like cosine and has the faster kernel.
    arguments = {
        "metric": workload.metric.replace("cosine", "euclidean"),
        "n_jobs": CORES,
        **arguments,
    }
    return lambda: (
        estimator(n_neighbors=K, **arguments).fit(workload.rows).kneighbors(workload.queries)
    )


def flat(workload: Workload) -> Peers:
    import faiss

    kinds = {
        "euclidean": faiss.METRIC_L2,
        "cosine": faiss.METRIC_INNER_PRODUCT,
        "inner_product": faiss.METRIC_INNER_PRODUCT,
        "manhattan": faiss.METRIC_L1,
    }

    def search(query_block: int) -> Any:
        faiss.cvar.distance_compute_blas_query_bs = query_block
        index = faiss.IndexFlat(workload.rows.shape[1], kinds[workload.metric])
        index.add(workload.rows)
        return index.search(workload.queries, K)

    blocks = [4096] if workload.metric == "manhattan" else [4096, 1024]
    peers: Peers = {f"faiss: {block}": partial(search, block) for block in blocks}
    if workload.metric == "inner_product":
        return peers
    if workload.metric != "manhattan" and importlib.util.find_spec("sklearnex"):
        from sklearnex.neighbors import NearestNeighbors as IntelNeighbors

        peers["scikit-learn-intelex"] = scikit_learn(workload, IntelNeighbors, algorithm="brute")
    return peers | {"scikit-learn": scikit_learn(workload, algorithm="brute")}


def trees(workload: Workload) -> Peers:
    import napf
    from pykdtree.kdtree import KDTree
    from scipy.spatial import cKDTree

    rows, queries = workload.rows, workload.queries
    searches = {
        "napf": lambda leaf: napf.KDT(rows, leaf_size=leaf, nthread=CORES).knn_search(
            queries, K, nthread=CORES
        ),
        "pykdtree": lambda leaf: KDTree(rows, leafsize=leaf).query(queries, K),
        "cKDTree": lambda leaf: cKDTree(rows, leaf, balanced_tree=False).query(
            queries, K, workers=CORES
        ),
    }
    return {
        f"{name}: {leaf}": partial(search, leaf)
        for name, search in searches.items()
        for leaf in (10, 16, 32)
    }


def sparse_products(workload: Workload) -> Peers:
    from sparse_dot_topn import sp_matmul_topn

    return {
        "sparse_dot_topn": lambda: sp_matmul_topn(
            workload.queries, workload.rows.T.tocsr(), K, sort=True, n_threads=CORES
        )
    }


def binary_flat(workload: Workload) -> Peers:
    import faiss

    def search(use_heap: bool) -> Any:
        index = faiss.IndexBinaryFlat(workload.rows.shape[1])
        index.use_heap = use_heap
        index.add(np.packbits(workload.rows, axis=1))
        return index.search(np.packbits(workload.queries, axis=1), K)

    return {"faiss: heap": partial(search, True), "faiss: counting": partial(search, False)}


def matrix_product(workload: Workload) -> Peers:
    """The float32 product alone, with no selection of neighbours."""

    def multiply() -> None:
        products = np.empty((1000, len(workload.rows)), np.float32)
        for block in np.split(workload.queries, len(workload.queries) // 1000):
            np.matmul(block, workload.rows.T, out=products)

    return {"BLAS product": multiply}


def river_stream(rows: np.ndarray, labels: np.ndarray, window: int) -> Callable[[], list[Any]]:
    from river import neighbors

    records = [dict(enumerate(row)) for row in rows.tolist()]

    def run() -> list[Any]:
        model = neighbors.KNNClassifier(5, neighbors.LazySearch(window_size=window), weighted=False)
        predictions = []
        for record, label in zip(records, labels.tolist(), strict=True):
            predictions.append(model.predict_one(record))
            model.learn_one(record, label)
        return predictions

    return run
