"""What the algorithms' tests share. Only this module looks inside an index."""

import copy
from functools import cache

import numpy as np
import oracle
from scipy.spatial.distance import cdist

import nearkin as nk


def snapshot_of(index):
    return index._frozen._snapshot


def algorithm_of(index):
    """Give the algorithm of an index's oldest segment."""
    return snapshot_of(index).segments[0].algorithm


def manifold(n_rows, n_columns=40, seed=0):
    """Clusters in 14 of the dimensions, with a little noise in all."""
    shape = np.random.default_rng(0)
    rng = np.random.default_rng(seed)
    centers = shape.normal(size=(20, 14))
    axes = shape.normal(size=(14, n_columns))
    points = centers[rng.integers(0, 20, n_rows)] + rng.normal(size=(n_rows, 14))
    return (points @ axes + 0.3 * rng.normal(size=(n_rows, n_columns))).astype(np.float32)


ROWS = manifold(6000)
QUERIES = manifold(400, seed=1)


@cache
def _built(algorithm, metric="euclidean"):
    return nk.Index(ROWS, metric, algorithm=algorithm, recall=0.9)


def built(*arguments):
    return copy.copy(_built(*arguments))


def recall_of(index, queries, rows, k, metric="euclidean", ids=None, **allow):
    """Check what an answer promises whatever its recall, and give that."""
    distances, found = index.search(queries, k, **allow)
    matrix = cdist(
        oracle.dense(queries), oracle.dense(rows), metric.replace("manhattan", "cityblock")
    )
    positions = found if ids is None else np.searchsorted(ids, found)
    assert ids is None or np.isin(found, ids).all()
    assert np.diff(np.sort(found)).min(initial=1) > 0
    np.testing.assert_allclose(
        distances, np.take_along_axis(matrix, positions, 1), rtol=1e-9, atol=1e-12
    )
    np.testing.assert_array_equal(np.lexsort((found, distances)), np.indices(found.shape)[1])
    return np.mean(distances <= np.sort(matrix)[:, [k - 1]] * (1 + 1e-9) + 1e-12)
