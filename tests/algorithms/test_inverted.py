"""Sparse rows give the answers of their dense form, and are never made dense."""

import tracemalloc

import numpy as np
import oracle
import pytest
from algorithm_helpers import snapshot_of
from samples import documents
from scipy import sparse

import nearkin as nk
from nearkin.algorithms.inverted.correlation import add_repeatedly

METRICS = ["cosine", "euclidean", "manhattan", "jaccard", "inner_product", "correlation"]


@pytest.mark.parametrize("metric", [pytest.param(METRICS[0], marks=pytest.mark.simd), *METRICS[1:]])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(
    ("n_rows", "n_columns", "length"), [(1, 5, 2), (65, 9000, 3), (700, 30, 2), (4500, 300, 9)]
)
def test_search_equals_the_oracle(metric, signed, n_rows, n_columns, length):
    """Products with few rows are summed exactly, unless the algorithm is named."""
    rng = np.random.default_rng(0)
    rows = documents(rng, n_rows, n_columns, length, signed).astype(np.float32)
    queries = sparse.vstack(
        [documents(rng, 10, n_columns, length, True), rows[:3], 0 * rows[:1]], "csr"
    )
    matrix = oracle.distances(queries, rows, metric)
    has_two_ways = metric in ("cosine", "inner_product") and n_rows < 1000
    for algorithm in ["auto", "inverted"] if has_two_ways else ["auto"]:
        index = nk.Index(rows, metric, algorithm=algorithm)
        assert index.algorithm == "inverted"
        for k in {1, min(10, n_rows), min(300, n_rows), n_rows}:
            oracle.assert_nearest(index.search(queries, k), matrix, k)
        for radii in matrix[:, 0], np.sort(matrix)[:, min(5, n_rows - 1)]:
            oracle.assert_within(index.within(queries, radii), matrix, radii)
        allowed = np.arange(0, n_rows, 2)
        k = min(10, len(allowed))
        found = index.search(queries.toarray(), k, allow=allowed)
        oracle.assert_nearest(found, matrix[:, allowed], k, allowed)


@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
@pytest.mark.parametrize(("scale", "query_scale"), [(1e55, 1e55), (1e-55, 1e-55), (1, 1e-170)])
def test_few_rows_beyond_the_range_of_float32_and_queries_that_underflow(
    metric, scale, query_scale
):
    rng = np.random.default_rng(3)
    rows, queries = (
        documents(rng, 200, 30, 5, True) * scale,
        documents(rng, 20, 30, 5) * query_scale,
    )
    expected = nk.Index(rows.toarray(), metric).search(queries.toarray(), 7)
    np.testing.assert_array_equal(nk.Index(rows, metric).search(queries, 7), expected)


@pytest.mark.parametrize("metric", METRICS)
def test_values_of_any_scale(metric):
    rng = np.random.default_rng(1)
    rows = documents(rng, 4500, 40, 6, signed=True)
    largest = 140 if metric == "inner_product" else 200
    rows.data *= 10.0 ** rng.choice([-200, -30, 0, 0, 0, 30, largest], rows.nnz)
    found = nk.Index(rows, metric).search(rows[:20], 5)
    for actual, expected in zip(
        found, nk.Index(rows.toarray(), metric).search(rows[:20], 5), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("metric", METRICS[:-1])  # Correlation depends on the empty columns.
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


@pytest.mark.parametrize(("scale", "query_scale"), [(1, 1e30), (1e-170, 1e-153), (1e140, 1e-140)])
def test_products_of_rows_and_queries_of_other_scales(scale, query_scale):
    rng = np.random.default_rng(5)
    rows, queries = documents(rng, 3000, 200, 5) * scale, documents(rng, 20, 200, 5) * query_scale
    matrix = oracle.distances(queries, rows, "inner_product")
    oracle.assert_nearest(nk.Index(rows, "inner_product").search(queries, 7), matrix, 7)


def test_products_that_would_overflow_are_refused():
    with pytest.raises(ValueError, match=r"row 0, column 1 .* beyond 1e\+150"):
        nk.Index(sparse.csr_array([[0, 1e200]]), "inner_product")


def test_repeated_addition_rounds_as_a_loop_does():
    rng = np.random.default_rng(6)
    for _ in range(3000):
        # Terms of few digits make ties, and totals near a power of two change binade.
        digits = rng.choice([2, 8, 53])
        term = int(rng.integers(-(2**digits), 2**digits)) * 2.0 ** (rng.integers(-55, 3) - digits)
        total = rng.choice([0, 1, -1, rng.normal()]) + int(rng.integers(-999, 999)) * 2.0**-52
        scale, count = rng.choice([1, 1, 2.0**-1020]), int(rng.integers(3000))
        expected = np.cumsum(np.r_[total * scale, np.full(count, term * scale)])[-1]
        assert add_repeatedly(float(total * scale), float(term * scale), count) == expected
    assert add_repeatedly(0.0, 1e308, 99) == np.inf


@pytest.mark.boundscheck
@pytest.mark.parametrize("offset", [0, 1e3, 1e15])
def test_correlation_with_full_constant_and_nearly_constant_rows(offset):
    rng = np.random.default_rng(7)
    rows = documents(rng, 300, 25, 6, signed=True).toarray()
    rows[:20] += offset
    rows[20:23] = [[0.1], [-3], [0]]
    matrix = oracle.distances(rows[:40], rows, "correlation")
    index = nk.Index(rows, "correlation", algorithm="inverted")
    assert index.is_sparse
    oracle.assert_nearest(index.search(rows[:40], 5), matrix, 5)
    for radius in 0.0, 1.0, 2.0:
        oracle.assert_within(index.within(rows[:40], radius), matrix, radius)


def test_correlation_takes_no_time_or_memory_for_each_column():
    narrow = documents(np.random.default_rng(2), 300, 1000, 8)
    shape = 300, 2**31 - 1
    wide = sparse.csr_array((narrow.data, narrow.indices * 2_000_000, narrow.indptr), shape)
    expected = nk.Index(narrow, "cosine").search(narrow, 3)[0]  # The means are next to 0.
    np.testing.assert_allclose(
        nk.Index(wide, "correlation").search(wide, 3)[0], expected, atol=1e-6
    )


@pytest.mark.parametrize("metric", METRICS[-2:])
def test_filters_edits_and_files_under_products_and_correlation(metric, tmp_path):
    rng = np.random.default_rng(8)
    rows, queries = documents(rng, 3000, 400, 4), documents(rng, 12, 400, 4)
    index = nk.Index(rows[:2900], metric)
    index.add(rows[2900:])
    index.remove(np.arange(0, 3000, 7))
    nk.save(index, tmp_path / "index.nk")
    matrix = oracle.distances(queries, rows, metric)
    matrix[:, ::7] = np.inf
    for one in index, nk.load(tmp_path / "index.nk"):
        for query in [*range(12)] * 3:
            oracle.assert_nearest(one.search(queries[[query]], 4), matrix[[query]], 4)
        for share in 0.01, 0.9:
            allowed = rng.random(matrix.shape) < share
            expected = np.where(allowed, matrix, np.inf)
            oracle.assert_nearest(one.search(queries, 4, allow=allowed), expected, 4)


@pytest.mark.parametrize("metric", METRICS[-2:])
@pytest.mark.parametrize("signed", [False, True])
def test_estimators_answer_as_on_the_dense_rows(metric, signed):
    rng = np.random.default_rng(9)
    rows, targets = documents(rng, 500, 900, 2, signed), rng.random(500)
    weights = "rank" if metric == "inner_product" else "tricube"
    ours, dense = (
        nk.KNeighborsRegressor(9, metric=metric, weights=weights).fit(X, targets)
        for X in (rows, rows.toarray())
    )
    for queries in rows[:60], None:
        np.testing.assert_allclose(ours.predict(queries), dense.predict(queries), rtol=1e-12)
    assert ours.explain(rows[1:2])[0].remoteness == dense.explain(rows[1:2])[0].remoteness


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
@pytest.mark.parametrize("longest", [64, 200, 600])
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


@pytest.mark.simd
@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_products_of_rows_longer_and_shorter_than_a_window(metric):
    rng = np.random.default_rng(9)
    densities = rng.choice([0.003, 0.05, 0.08, 0.6], (130, 1))
    dense = rng.normal(size=(130, 400)) * (rng.random((130, 400)) < densities)
    rows, queries = sparse.csr_array(dense[:100]), sparse.csr_array(dense[100:])
    found = nk.Index(rows, metric, algorithm="inverted").search(queries, 30)
    oracle.assert_nearest(found, oracle.distances(queries, rows, metric), 30)
