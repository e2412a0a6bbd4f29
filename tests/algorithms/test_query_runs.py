"""Many queries to few rows, which go through a chain in short runs."""

from unittest import mock

import numpy as np
import oracle
import pytest
from samples import rows_and_queries

import nearkin as nk
from nearkin.algorithms import query_runs
from nearkin.algorithms.brute import first_use
from nearkin.algorithms.va_file.algorithm import VAFile


@pytest.fixture
def runs(monkeypatch):
    monkeypatch.setattr(query_runs, "_MIN_QUERIES", 100)
    monkeypatch.setattr(first_use, "_LOADING_WORK", 0)
    with mock.patch.object(query_runs, "_search_runs", wraps=query_runs._search_runs) as spy:
        yield spy


@pytest.mark.boundscheck
@pytest.mark.parametrize(
    ("algorithm", "k"), [("brute", 1), ("brute", 90), ("va_file", 3), ("kd_tree", 4)]
)
def test_answers_equal_the_oracle(algorithm, k, runs):
    rows, queries = rows_and_queries(np.random.default_rng(0), "grid", 300, 203, 40)
    index = nk.Index(rows, algorithm=algorithm, n_jobs=2)
    index.remove(np.arange(0, 300, 9))
    matrix = oracle.distances(queries, rows[index.ids])
    for given in queries, np.asfortranarray(queries, np.int16):
        oracle.assert_nearest(index.search(given, k, index.ids), matrix, k, index.ids)
    assert runs.called


def test_queries_that_the_codes_cannot_serve_are_searched_again(runs):
    rng = np.random.default_rng(1)
    rows, queries = rng.normal(size=(3000, 40)), rng.normal(size=(200, 40))
    for far in rows[1000:], queries[120:]:  # Codes cannot tell apart the rows of a far cluster.
        far[:, 0] += 1e6
    index = nk.Index(rows, algorithm="va_file", n_jobs=1)
    with mock.patch.object(VAFile, "_find", autospec=True, side_effect=VAFile._find) as rest:
        oracle.assert_nearest(index.search(queries, 2), oracle.distances(queries, rows), 2)
    assert runs.called and rest.called
