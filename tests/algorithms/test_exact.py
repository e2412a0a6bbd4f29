"""Every algorithm, norm and dtype gives the oracle's answer, bit for bit."""

from itertools import product

import numpy as np
import oracle
import pytest
from algorithm_helpers import snapshot_of
from samples import SHAPES, rows_and_queries

import nearkin as nk

ALGORITHMS = ["brute", "kd_tree", "va_file", "ball_tree"]
# The first five have SIMD filters of their own.
NORMS = [
    ("euclidean", {}),
    ("manhattan", {}),
    ("cosine", {}),
    ("chebyshev", {}),
    ("minkowski", {"p": 3}),
    ("minkowski", {"p": 1.2}),
    ("minkowski", {"p": 0.5}),
]
DTYPES = {"float32": ["f4", "u2", "i2"], "float64": ["f8", "i8", "i4"]}
# Around the edges of tiles, panels, leaves, nodes, words and cache lines.
ROW_COUNTS = [1, 2, 17, 32, 33, 63, 193, 255, 256, 257, 511, 513, 1025]
COLUMN_COUNTS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65]
QUERY_COUNTS = [1, 3, 4, 5, 6, 7, 13]
K_VALUES = [1, 2, 7, 8, 9, 16, 17, 256, 257, 10_000]


def searches():
    for (number, norm), stored_as, algorithm in product(enumerate(NORMS), DTYPES, ALGORITHMS):
        marks = []
        if stored_as == "float32" and algorithm != "ball_tree" and number < 5:
            # The other two filter sums are tried in one algorithm, as compiling each is slow.
            is_repeated = number < 3 or algorithm == "kd_tree"
            marks = [pytest.mark.simd if is_repeated else pytest.mark.boundscheck]
        elif stored_as == "float32" and number < 3:
            marks = [pytest.mark.boundscheck]
        name = "-".join([norm[0], *map(str, norm[1].values()), stored_as, algorithm])
        yield pytest.param(*norm, DTYPES[stored_as], algorithm, marks=marks, id=name)
    for stored_as, algorithm in product(DTYPES, ["brute", "va_file"]):
        marks = [pytest.mark.simd] if stored_as == "float32" else []
        name = f"inner_product-{stored_as}-{algorithm}"
        yield pytest.param("inner_product", {}, DTYPES[stored_as], algorithm, marks=marks, id=name)
    # Each compact dtype compiles its own kernels, so each meets only some of them.
    for metric, dtype, algorithm in [
        ("euclidean", "f2", "brute"),
        ("cosine", "f2", "va_file"),
        ("manhattan", "f2", "kd_tree"),
        ("inner_product", "i1", "va_file"),
        ("euclidean", "u1", "va_file"),
    ]:
        marks = [pytest.mark.simd] if (dtype, algorithm) == ("f2", "brute") else []
        name = f"{metric}-{dtype}-{algorithm}"
        yield pytest.param(metric, {}, [dtype] * 3, algorithm, marks=marks, id=name)


@pytest.mark.parametrize(("metric", "parameters", "dtypes", "algorithm"), list(searches()))
def test_search_equals_the_oracle(metric, parameters, dtypes, algorithm):
    rng = np.random.default_rng(0)
    for shape in [*SHAPES] * 4:
        n_rows, n_queries, n_columns = (
            int(rng.choice(sizes)) for sizes in (ROW_COUNTS, QUERY_COUNTS, COLUMN_COUNTS)
        )
        dtype = rng.choice(dtypes, p=[0.7, 0.15, 0.15])
        rows, queries = rows_and_queries(rng, shape, n_rows, n_queries, n_columns, dtype)
        if dtype == "f4" and rng.random() < 0.3:
            queries = queries * (1 + 1e-9 * rng.normal(size=queries.shape))
        matrix = oracle.distances(queries, rows, metric, **parameters)
        index = nk.Index(rows, metric, parameters, algorithm)
        k = min(int(rng.choice(K_VALUES)), n_rows)
        oracle.assert_nearest(index.search(queries, k), matrix, k)

        radii = matrix[np.arange(n_queries), rng.integers(0, n_rows, n_queries)]
        oracle.assert_within(index.within(queries, radii), matrix, radii)

        allowed = np.flatnonzero(rng.random(n_rows) < rng.choice([0.03, 0.5]))
        if k := min(k, len(allowed)):
            oracle.assert_nearest(
                index.search(queries, k, allow=allowed), matrix[:, allowed], k, allowed
            )


def deep_searches():
    """Give every metric and shape. Other instruction sets run each shape under one metric."""
    metrics = ["euclidean", "cosine", "manhattan", "inner_product"]
    for (row, metric), (column, shape) in product(enumerate(metrics), enumerate(SHAPES)):
        marks = pytest.mark.simd if (row - column) % len(metrics) == 0 else pytest.mark.boundscheck
        yield pytest.param(metric, shape, marks=marks)


@pytest.mark.parametrize(("metric", "shape"), list(deep_searches()))
def test_deep_trees_principal_axes_and_threads(metric, shape):
    rows, queries = rows_and_queries(np.random.default_rng(1), shape, 9001, 40, 67, np.float32)
    matrix = oracle.distances(queries, rows, metric)
    true_distances, true_ids = oracle.nearest(matrix, 10)
    repeated = np.tile(queries, (14, 1))
    for algorithm in "auto", "brute", "kd_tree", "va_file":
        if (metric, algorithm) == ("inner_product", "kd_tree"):
            continue
        distances, ids = nk.Index(rows, metric, algorithm=algorithm, n_jobs=3).search(repeated, 10)
        for part in slice(40), slice(-40, None):
            np.testing.assert_array_equal(distances[part], true_distances, strict=True)
            np.testing.assert_array_equal(ids[part], true_ids)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_k_up_to_all_the_rows(algorithm):
    rows, queries = rows_and_queries(np.random.default_rng(4), "grid", 3000, 5, 12)
    found = nk.Index(rows, algorithm=algorithm).search(queries, 3000)
    oracle.assert_nearest(found, oracle.distances(queries, rows), 3000)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("k", [1, 10, 300, 2500])
def test_identical_rows_are_stored_once_and_all_reported(algorithm, k):
    rows, queries = rows_and_queries(np.random.default_rng(5), "grid", 2500, 9, 5)
    index = nk.Index(rows, algorithm=algorithm)
    matrix = oracle.distances(queries, rows)
    assert snapshot_of(index).n_distinct == len(np.unique(rows, axis=0))
    oracle.assert_nearest(index.search(queries, k), matrix, k)
    oracle.assert_within(index.within(queries, 1.0), matrix, 1.0)


def test_within_over_many_batches_of_uneven_queries():
    rng = np.random.default_rng(7)
    rows = rng.random((400, 2))
    queries = rng.random((1500, 2))
    radii = rng.random(1500) ** 4
    oracle.assert_within(
        nk.Index(rows).within(queries, radii), oracle.distances(queries, rows), radii
    )
