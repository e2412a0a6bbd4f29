"""A few queries reach the k-d tree's kernel in a few calls."""

import sys
from pathlib import Path

import numpy as np
import oracle
import pytest
from algorithm_helpers import algorithm_of
from samples import rows_and_queries

import nearkin as nk
from nearkin.algorithms.base import SearchRequest

PACKAGE = Path(nk.__file__).parent


@pytest.mark.parametrize("n_queries", [1, 100])
def test_one_block_of_queries_enters_three_files_and_the_allocator(n_queries):
    rows, queries = rows_and_queries(np.random.default_rng(0), "gaussian", 3000, n_queries, 3)
    tree = algorithm_of(nk.Index(rows, algorithm="kd_tree"))
    request = SearchRequest(10)
    tree.find(queries, request)  # Compiles the kernel.
    files = set()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        result = tree.find(queries, request)
    finally:
        sys.setprofile(None)
    assert {path for path in map(Path, files) if path.is_relative_to(PACKAGE)} == {
        PACKAGE / "algorithms/base.py",
        PACKAGE / "algorithms/kd_tree/algorithm.py",
        PACKAGE / "algorithms/query_runs.py",
        PACKAGE / "simd/loads.py",
    }
    oracle.assert_nearest((result.distances, result.rows), oracle.distances(queries, rows), 10)
