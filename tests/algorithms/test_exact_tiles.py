"""Exact tiles give the oracle's bits."""

import numpy as np
import oracle
import pytest
from samples import SHAPES, rows_and_queries

import nearkin as nk
from nearkin._utils.arrays import read_only
from nearkin.algorithms.base import BuildParams, SearchRequest
from nearkin.algorithms.brute.exact_tiles import ExactTiles
from nearkin.algorithms.brute.unfiltered import UnfilteredScan
from nearkin.metrics import make_space

METRICS = [pytest.param("cosine", marks=pytest.mark.simd), "euclidean", "chebyshev"]


def find(kind, rows, queries, metric, k):
    params = BuildParams(make_space(metric, None).metric, n_jobs=1, seed=0)
    return kind(read_only(rows), params).find(queries, SearchRequest(k))[:2]


@pytest.mark.parametrize("metric", METRICS)
def test_rows_of_every_shape(metric):
    for shape, n_rows in zip(SHAPES, [5, 31, 64, 65, 100, 128, 130, 200, 7], strict=True):
        rows, queries = rows_and_queries(np.random.default_rng(0), shape, n_rows, 11, 19)
        matrix = oracle.distances(queries, rows, metric)
        for k in 1, n_rows // 2, n_rows:
            oracle.assert_nearest(find(ExactTiles, rows, queries, metric, k), matrix, k)


@pytest.mark.parametrize("metric", METRICS[:2])
def test_lengths_that_need_rescaling(metric):
    rows, queries = rows_and_queries(np.random.default_rng(2), "gaussian", 40, 6, 9)
    for values in rows, queries:
        values[:3] *= np.array([[0], [1e-170], [1e170]])
    for k in 3, 40:
        expected = find(UnfilteredScan, rows, queries, metric, k)
        np.testing.assert_array_equal(find(ExactTiles, rows, queries, metric, k), expected)


@pytest.mark.parametrize("metric", METRICS[:2])
def test_a_radius_and_removed_rows_in_prepared_calls(metric, monkeypatch):
    rows, queries = rows_and_queries(np.random.default_rng(1), "grid", 90, 6, 70)
    index = nk.Index(rows, metric)
    index.remove(np.arange(0, 90, 3))
    matrix = oracle.distances(queries, rows[index.ids], metric)
    radius = float(np.sort(matrix[0])[20])
    calls, steps = [], ExactTiles.steps
    monkeypatch.setattr(ExactTiles, "steps", lambda *given: calls.append(1) or steps(*given))
    for _ in range(10):
        oracle.assert_within(index.within(queries, radius), matrix, radius, index.ids)
        oracle.assert_nearest(index.search(queries, 25), matrix, 25, index.ids)
    assert calls
