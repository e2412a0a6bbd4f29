"""Sparse rows give the answers of their dense form, and are never made dense."""

import tracemalloc

import numpy as np
import oracle
import pytest
from algorithm_helpers import snapshot_of
from samples import documents
from scipy import sparse

import nearkin as nk

METRICS = ["cosine", "euclidean", "manhattan", "jaccard"]


@pytest.mark.parametrize("metric", [pytest.param(METRICS[0], marks=pytest.mark.simd), *METRICS[1:]])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(
    ("n_rows", "n_columns", "length"), [(1, 5, 2), (65, 9000, 3), (700, 30, 2), (4500, 300, 9)]
)
def test_search_equals_the_oracle(metric, signed, n_rows, n_columns, length):
    rng = np.random.default_rng(0)
    rows = documents(rng, n_rows, n_columns, length, signed).astype(np.float32)
    queries = sparse.vstack(
        [documents(rng, 10, n_columns, length, True), rows[:3], 0 * rows[:1]], "csr"
    )
    matrix = oracle.distances(queries, rows, metric)
    index = nk.Index(rows, metric)
    assert index.algorithm == "inverted"
    for k in {1, min(10, n_rows), min(300, n_rows), n_rows}:
        oracle.assert_nearest(index.search(queries, k), matrix, k)
    for radii in matrix[:, 0], np.sort(matrix)[:, min(5, n_rows - 1)]:
        oracle.assert_within(index.within(queries, radii), matrix, radii)
    allowed = np.arange(0, n_rows, 2)
    k = min(10, len(allowed))
    oracle.assert_nearest(
        index.search(queries.toarray(), k, allow=allowed), matrix[:, allowed], k, allowed
    )


@pytest.mark.parametrize("metric", METRICS)
def test_values_of_any_scale(metric):
    rng = np.random.default_rng(1)
    rows = documents(rng, 4500, 40, 6, signed=True)
    rows.data *= 10.0 ** rng.choice([-200, -30, 0, 0, 0, 30, 200], rows.nnz)
    found = nk.Index(rows, metric).search(rows[:20], 5)
    for actual, expected in zip(
        found, nk.Index(rows.toarray(), metric).search(rows[:20], 5), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("metric", METRICS)
def test_a_billion_columns_take_no_memory(metric):
    narrow = documents(np.random.default_rng(2), 300, 1000, 8)
    wide = sparse.csr_array((narrow.data, narrow.indices * 1_000_000, narrow.indptr), (300, 10**9))
    expected = nk.Index(narrow, metric).search(narrow, 3)
    tracemalloc.start()
    found = nk.Index(wide, metric).search(wide, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(found, expected)
    assert peak < 20e6


def test_dense_and_sparse_mix():
    rows = documents(np.random.default_rng(3), 50, 20, 4)
    matrix = oracle.distances(rows, rows)
    for index in (
        nk.Index(rows[:30]),
        nk.Index(rows[:30].toarray()),
        nk.Index(rows[:30].toarray(), algorithm="inverted"),
    ):
        index.add(rows[30:40].toarray())
        index.add(sparse.coo_matrix(rows[40:]))
        oracle.assert_nearest(index.search(rows, 4), matrix, 4)


def test_refusals():
    rows = sparse.csr_array([[0, 1.0], [np.nan, 0]])
    with pytest.raises(ValueError, match="NaN in row 1, column 0"):
        nk.Index(rows)
    with pytest.raises(ValueError, match="'chebyshev' not valid for sparse"):
        nk.Index(rows[:1], "chebyshev")
    with pytest.warns(UserWarning, match="cannot search sparse"):
        assert nk.Index(rows[:1], algorithm="kd_tree").algorithm == "inverted"


@pytest.mark.parametrize("metric", [pytest.param(METRICS[0], marks=pytest.mark.simd), *METRICS[1:]])
def test_skipping_common_terms_loses_no_row(metric):
    """Near copies settle on the lists alone; for others, common terms decide the last places."""
    rng = np.random.default_rng(4)
    sources = documents(rng, 1500, 600, 7)
    rows = sources[rng.integers(0, 1500, 9000)] + documents(rng, 9000, 600, 1)
    rows.data *= rng.lognormal(0, 0.3, rows.nnz) * np.log(3 + rows.indices)
    queries = sparse.vstack([rows[:30], sources[:10]], "csr")
    index = nk.Index(rows, metric)
    matrix = oracle.distances(queries, rows, metric)
    for k in 1, 3, 8, 40:
        oracle.assert_nearest(index.search(queries, k), matrix, k)
    radii = np.sort(matrix)[:, 3]
    oracle.assert_within(index.within(queries, radii), matrix, radii)


@pytest.mark.simd
@pytest.mark.parametrize("longest", [64, 80])
def test_unsorted_and_repeated_columns(longest):
    rng = np.random.default_rng(5)
    starts = np.append(0, np.cumsum(rng.integers(0, longest + 1, 2500)))
    values = rng.integers(-2, 4, starts[-1]) * 1.0
    columns = rng.integers(0, 90, starts[-1])
    rows = sparse.csr_array((values, columns, starts), (2500, 90))
    stored = snapshot_of(nk.Index(rows)).rows()
    assert (stored != sparse.csr_array(rows.toarray())).nnz == 0
    assert stored.data.all()
    assert sparse.csr_array((stored.data, stored.indices, stored.indptr)).has_canonical_format
    np.testing.assert_array_equal(rows.indices, columns)
