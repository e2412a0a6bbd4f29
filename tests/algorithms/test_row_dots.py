"""Dot products with the rows as they are give exact answers, or give up."""

import numpy as np
import oracle
import pytest
from samples import SHAPES, rows_and_queries

import nearkin as nk
from nearkin._utils.arrays import read_only
from nearkin.algorithms.base import BuildParams, SearchRequest
from nearkin.algorithms.brute import row_dots
from nearkin.metrics import make_space


def find(rows, queries, metric, request):
    params = BuildParams(make_space(metric, None).metric, n_jobs=2, seed=0)
    return row_dots.find_by_row_dots(read_only(rows.copy()), params, queries, request)


@pytest.mark.parametrize(
    "metric", [pytest.param("euclidean", marks=pytest.mark.simd), "cosine", "inner_product"]
)
def test_rows_of_every_shape_and_of_extreme_lengths(metric, monkeypatch):
    monkeypatch.setattr(row_dots, "_MAX_PASSING_SHARE", 1.0)  # It never gives up,
    monkeypatch.setattr(row_dots, "_MIN_PART_WORK", 1)  # and takes two threads.
    n_answered = 0
    for shape in SHAPES:
        rows, queries = rows_and_queries(np.random.default_rng(0), shape, 2100, 37, 70)
        rows[:4] = queries[0] * np.array([[0], [1e-40], [1e40], [1 + 1e-12]])
        if found := find(rows, queries, metric, SearchRequest(6)):
            oracle.assert_nearest(found[:2], oracle.distances(queries, rows, metric), 6)
            n_answered += 1
    assert n_answered > len(SHAPES) / 2


def test_a_radius_and_a_mask():
    rows, queries = rows_and_queries(np.random.default_rng(1), "gaussian", 1500, 5, 64)
    index = nk.Index(rows, algorithm="brute")
    index.remove(np.arange(0, 1500, 3))
    matrix = oracle.distances(queries, rows[index.ids])
    radius = float(np.sort(matrix[0])[20])
    oracle.assert_within(index.within(queries, radius), matrix, radius, index.ids)
    oracle.assert_nearest(index.search(queries, 4), matrix, 4, index.ids)


def test_rows_far_from_the_origin_are_left_to_the_tiles():
    rows, queries = rows_and_queries(np.random.default_rng(2), "gaussian", 2000, 5, 64)
    assert find(rows, queries, "euclidean", SearchRequest(3))
    assert find(rows + 1e5, queries + 1e5, "euclidean", SearchRequest(3)) is None
