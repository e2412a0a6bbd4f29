"""Every algorithm, norm and dtype gives the oracle's answer, bit for bit."""

from itertools import product

import numpy as np
import oracle
import pytest
from samples import SHAPES, rows_and_queries

import nearkin as nk
from nearkin.algorithms.base import SearchRequest
from nearkin.algorithms.va_file import algorithm as va_file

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
DTYPES = {"float32": ["f4", "u1", "i2"], "float64": ["f8", "i8", "i4"]}
# Around the edges of tiles, panels, leaves, nodes, words and cache lines.
ROW_COUNTS = [1, 2, 17, 32, 33, 63, 193, 255, 256, 257, 511, 513, 1025]
COLUMN_COUNTS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65]
QUERY_COUNTS = [1, 3, 4, 5, 6, 7, 13]
K_VALUES = [1, 2, 7, 8, 9, 16, 17, 256, 257, 10_000]


def searches():
    for (number, norm), stored_as, algorithm in product(enumerate(NORMS), DTYPES, ALGORITHMS):
        marks = []
        if stored_as == "float32" and algorithm != "ball_tree" and number < 5:
            marks = [pytest.mark.simd]
        elif stored_as == "float32" and number < 3:
            marks = [pytest.mark.boundscheck]
        name = "-".join([norm[0], *map(str, norm[1].values()), stored_as, algorithm])
        yield pytest.param(*norm, DTYPES[stored_as], algorithm, marks=marks, id=name)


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


@pytest.mark.simd
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_deep_trees_principal_axes_and_threads(metric, shape):
    rows, queries = rows_and_queries(np.random.default_rng(1), shape, 9001, 40, 67, np.float32)
    matrix = oracle.distances(queries, rows, metric)
    repeated = np.tile(queries, (14, 1))
    for algorithm in "auto", "brute", "kd_tree", "va_file":
        distances, ids = nk.Index(rows, metric, algorithm=algorithm, n_jobs=3).search(repeated, 10)
        for part in slice(40), slice(-40, None):
            oracle.assert_nearest((distances[part], ids[part]), matrix, 10)


def va_file_of(rows, metric="euclidean"):
    return nk.Index(rows, metric, algorithm="va_file")._snapshot.segments[0].algorithm


@pytest.mark.simd
@pytest.mark.parametrize(
    "metric",
    [
        *(pytest.param(name, marks=pytest.mark.byte_product) for name in ("euclidean", "cosine")),
        "manhattan",
    ],
)
@pytest.mark.parametrize("shape", ["gaussian", "offset", "low rank"])
def test_codes_answer_ordinary_queries_without_brute_force(shape, metric):
    rows, queries = rows_and_queries(np.random.default_rng(2), shape, 9001, 25, 67, np.float32)
    found, abandoned = va_file_of(rows, metric).find_by_codes(queries, SearchRequest(10))
    answered = np.setdiff1d(np.arange(25), abandoned)
    assert len(answered) >= 20
    matrix = oracle.distances(queries[answered], rows, metric)
    oracle.assert_nearest((found.distances[answered], found.rows[answered]), matrix, 10)


def test_codes_give_up_where_they_rule_little_out():
    rng = np.random.default_rng(3)
    data = rng.normal(size=(9030, 40)) + 1e5 * rng.choice([-1, 1], (9030, 1)) * rng.normal(size=40)
    rows, queries = data[:9000], data[9000:]
    assert len(va_file_of(rows).find_by_codes(queries, SearchRequest(5))[1]) == 30
    oracle.assert_nearest(
        nk.Index(rows, algorithm="va_file").search(queries, 5), oracle.distances(queries, rows), 5
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_k_up_to_all_the_rows(algorithm):
    rows, queries = rows_and_queries(np.random.default_rng(4), "grid", 3000, 5, 12)
    found = nk.Index(rows, algorithm=algorithm).search(queries, 3000)
    oracle.assert_nearest(found, oracle.distances(queries, rows), 3000)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("k", [1, 10, 300, 2500])
def test_identical_rows_are_stored_once_and_all_reported(algorithm, k):
    rows, queries = rows_and_queries(np.random.default_rng(5), "grid", 2500, 9, 5)
    index, matrix = nk.Index(rows, algorithm=algorithm), oracle.distances(queries, rows)
    assert index._snapshot.n_heads == len(np.unique(rows, axis=0))
    oracle.assert_nearest(index.search(queries, k), matrix, k)
    oracle.assert_within(index.within(queries, 1.0), matrix, 1.0)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_rows_too_wide_for_full_range_codes(metric):
    rng = np.random.default_rng(6)
    rows = rng.choice(np.float32([-1, 1]), (30, 140_000))
    found = nk.Index(rows, metric, algorithm="va_file").search(rows[:3], 4)
    for expected, actual in zip(
        nk.Index(rows, metric, algorithm="brute").search(rows[:3], 4), found, strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
    assert found[1][:, 0].tolist() == [0, 1, 2]


def test_within_over_many_batches_of_uneven_queries():
    rng = np.random.default_rng(7)
    rows, queries, radii = rng.random((400, 2)), rng.random((1500, 2)), rng.random(1500) ** 4
    oracle.assert_within(
        nk.Index(rows).within(queries, radii), oracle.distances(queries, rows), radii
    )


@pytest.mark.parametrize(
    ("rank", "n_columns", "metric", "expected"),
    [
        (3, 3, "euclidean", "kd_tree"),
        (2, 30, "euclidean", "kd_tree"),
        (15, 15, "euclidean", "va_file"),
        (60, 60, "manhattan", "va_file"),
        (60, 60, "chebyshev", "brute"),
    ],
)
def test_auto_follows_the_data_and_not_its_width(rank, n_columns, metric, expected):
    rng = np.random.default_rng(8)
    axes = np.linalg.qr(rng.normal(size=(n_columns, rank)))[0].T
    assert nk.Index(rng.normal(size=(60_000, rank)) @ axes, metric).algorithm == expected


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_wrong_guess_of_the_limit_is_noticed(metric, is_sorted, monkeypatch):
    """Rows stored by cluster make the first panels a misleading sample."""
    rng, reruns, find_by_codes = np.random.default_rng(4), [], va_file.VAFile.find_by_codes
    clustered = np.repeat(2 * rng.normal(size=(120, 32)), 100, axis=0) + rng.normal(
        size=(12000, 32)
    )
    rows, queries = clustered if is_sorted else rng.permutation(clustered), clustered[::60] + 0.1

    def noting(self, queries, request, may_speculate=True):
        reruns.extend([] if may_speculate else queries)
        return find_by_codes(self, queries, request, may_speculate)

    monkeypatch.setattr(va_file, "_MIN_SPECULATIVE_QUERIES", 1)
    monkeypatch.setattr(va_file.VAFile, "find_by_codes", noting)
    found = nk.Index(rows, metric, algorithm="va_file").search(queries, 40)
    oracle.assert_nearest(found, oracle.distances(queries, rows, metric), 40)
    assert (len(reruns) > 10) == is_sorted
