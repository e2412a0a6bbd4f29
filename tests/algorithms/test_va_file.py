"""The VA-file uses its codes where they pay, and is exact either way."""

import numpy as np
import oracle
import pytest
from algorithm_helpers import algorithm_of
from samples import rows_and_queries

import nearkin as nk
from nearkin.algorithms.base import SearchRequest
from nearkin.algorithms.va_file import algorithm as va_file


def va_file_of(rows, metric="euclidean"):
    return algorithm_of(nk.Index(rows, metric, algorithm="va_file"))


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


def test_queries_are_abandoned_where_codes_rule_little_out():
    rng = np.random.default_rng(3)
    data = rng.normal(size=(9030, 40)) + 1e5 * rng.choice([-1, 1], (9030, 1)) * rng.normal(size=40)
    rows, queries = data[:9000], data[9000:]
    assert len(va_file_of(rows).find_by_codes(queries, SearchRequest(5))[1]) == 30
    oracle.assert_nearest(
        nk.Index(rows, algorithm="va_file").search(queries, 5), oracle.distances(queries, rows), 5
    )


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


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_wrong_speculative_bound_is_noticed(metric, is_sorted, monkeypatch):
    """Rows stored by cluster make the first panels a misleading sample."""
    rng = np.random.default_rng(4)
    reruns = []
    find_by_codes = va_file.VAFile.find_by_codes
    clustered = np.repeat(2 * rng.normal(size=(120, 32)), 100, axis=0) + rng.normal(
        size=(12000, 32)
    )
    rows = clustered if is_sorted else rng.permutation(clustered)
    queries = clustered[::60] + 0.1

    def recording(self, queries, request, may_speculate=True):
        if not may_speculate:
            reruns.extend(queries)
        return find_by_codes(self, queries, request, may_speculate)

    monkeypatch.setattr(va_file, "_MIN_SPECULATIVE_RESULTS", 1)
    monkeypatch.setattr(va_file, "_MAX_SEEDED_BYTES", 0)
    monkeypatch.setattr(va_file.VAFile, "find_by_codes", recording)
    found = nk.Index(rows, metric, algorithm="va_file").search(queries, 40)
    oracle.assert_nearest(found, oracle.distances(queries, rows, metric), 40)
    assert (len(reruns) > 10) == is_sorted


@pytest.mark.simd
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize(
    ("n_rows", "shape"), [(70, "gaussian"), (1500, "grid"), (1500, "gaussian")]
)
def test_seeds_among_masked_rows_for_several_runs_of_queries(n_rows, shape, metric):
    rng = np.random.default_rng(1)
    rows, queries = rows_and_queries(rng, shape, n_rows, 53, 20, np.float32)
    rows[5] *= 1e30  # Its upper bound is infinite.
    index = nk.Index(rows, metric, algorithm="va_file")
    index.remove(np.flatnonzero(rng.random(n_rows) < 0.4))
    matrix = oracle.distances(queries, rows[index.ids], metric)
    for k in 1, 7, 30:
        oracle.assert_nearest(index.search(queries, k), matrix, k, index.ids)


def test_a_large_k_with_guessed_bounds():
    rows, queries = rows_and_queries(np.random.default_rng(5), "gaussian", 9000, 40, 20, np.float32)
    found = nk.Index(rows, algorithm="va_file").search(queries, 600)
    oracle.assert_nearest(found, oracle.distances(queries, rows), 600)


def test_wide_rows_without_structure_are_not_abandoned():
    """A fifth of the rows may pass the upper bounds, but few pass the nearest rows' distances."""
    rng = np.random.default_rng(7)
    rows, queries = rows_and_queries(rng, "gaussian", 4000, 12, 1500, np.float32)
    found, abandoned = va_file_of(rows).find_by_codes(queries, SearchRequest(10))
    assert not len(abandoned)
    oracle.assert_nearest((found.distances, found.rows), oracle.distances(queries, rows), 10)
