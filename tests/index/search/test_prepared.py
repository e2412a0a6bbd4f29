"""Small searches and predictions, which are prepared, against the oracle and against batches."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import oracle
import pytest
from samples import documents, rows_and_queries
from scipy import sparse

import nearkin as nk
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.search import prepared
from nearkin.predict.training_set import TrainingSet
from nearkin.simd import chain

SIZES = [1, 1, 2, 3, 1, 5, 6, 7, 8, 13, 3]  # Each tile shape, and buffers with stale queries.


@pytest.fixture(autouse=True)
def prepare_at_once(monkeypatch):
    monkeypatch.setattr(prepared, "CALLS_BEFORE_PREPARING", 0)


@pytest.fixture
def only_prepared(monkeypatch):
    """Give a function after which the general path fails."""

    def forbid():
        monkeypatch.setattr(Snapshot, "find", None)
        monkeypatch.setattr(TrainingSet, "search", None)

    return forbid


def sample(shape, n_rows, n_columns):
    return rows_and_queries(np.random.default_rng(0), shape, n_rows, sum(SIZES), n_columns)


def in_small_calls(index, queries, k):
    parts = [index.search(part, k) for part in np.split(queries, np.cumsum(SIZES)[:-1])]
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def nearest(queries, rows, k, metric="euclidean"):
    distances = oracle.distances(queries, rows, metric)
    ids = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return [np.take_along_axis(distances, ids, 1), ids]


@pytest.mark.simd
@pytest.mark.parametrize(
    ("algorithm", "metric", "n_rows"),
    [
        ("kd_tree", "euclidean", 700),
        ("kd_tree", "cosine", 700),
        ("brute", "euclidean", 700),
        ("brute", "euclidean", 100),
        ("va_file", "euclidean", 700),
        ("va_file", "manhattan", 700),
    ],
)
def test_every_size_of_call_equals_the_oracle(algorithm, metric, n_rows, only_prepared):
    rows, queries = sample("gaussian", n_rows, 21)
    index = nk.Index(rows, metric, algorithm=algorithm)
    only_prepared()
    for k in 1, 9:
        expected = nearest(queries, rows, k, metric)
        np.testing.assert_array_equal(in_small_calls(index, queries, k), expected)


@pytest.mark.parametrize("n_queries", [1025, 8192])
def test_a_tree_prepares_calls_of_thousands_of_queries(n_queries, only_prepared):
    rows, queries = rows_and_queries(np.random.default_rng(0), "gaussian", 150, n_queries, 3)
    index = nk.Index(rows, algorithm="kd_tree", n_jobs=3)
    only_prepared()
    np.testing.assert_array_equal(index.search(queries, 4), nearest(queries, rows, 4))


@pytest.mark.parametrize("algorithm", ["kd_tree", "brute", "va_file"])
def test_a_radius_query_by_query(algorithm, only_prepared):
    rows, queries = sample("grid", 3000, 6)
    index = nk.Index(rows, algorithm=algorithm)
    index.remove(np.arange(0, 3000, 7))
    matrix = oracle.distances(queries, rows[index.ids])
    # This radius takes in most rows. `va_file` leaves that to brute force, on the general path.
    oracle.assert_within(index.within(queries[[3]], 9.0), matrix[[3]], 9.0, index.ids)
    only_prepared()
    for query, radius in enumerate([0.0, 1.0, 0.5, 1.1 if algorithm == "va_file" else 9.0, 1.5]):
        found = index.within(queries[[query]], radius)
        oracle.assert_within(found, matrix[[query]], radius, index.ids)


def test_a_radius_for_several_queries_to_few_rows(only_prepared):
    rows, queries = sample("grid", 500, 10)
    index = nk.Index(rows)
    only_prepared()
    oracle.assert_within(index.within(queries, 2.5), oracle.distances(queries, rows), 2.5)


def with_reversed_columns(matrix):
    order = np.lexsort((-matrix.indices, matrix.tocoo().row))
    return sparse.csr_matrix(
        (matrix.data[order], matrix.indices[order], matrix.indptr), matrix.shape
    )


@pytest.mark.parametrize(
    "metric", [pytest.param("cosine", marks=pytest.mark.boundscheck), "euclidean", "manhattan"]
)
@pytest.mark.parametrize(("n_columns", "signed"), [(40, True), (30_000, False)])
def test_sparse_calls_of_every_size_after_edits(metric, n_columns, signed, only_prepared):
    rng = np.random.default_rng(0)
    rows = documents(rng, 700, n_columns, 4, signed)
    rows = sparse.vstack([rows[:300], rows], "csr")
    queries = sparse.vstack([documents(rng, sum(SIZES) - 9, n_columns, 4, True), rows[:9]], "csr")
    index = nk.Index(rows[:900], metric)
    index.add(rows[900:])
    index.remove(np.arange(0, 1000, 7))
    matrix = oracle.distances(queries, rows[index.ids], metric)
    only_prepared()
    for part in np.split(np.arange(sum(SIZES)), np.cumsum(SIZES)[:-1]):
        unsorted = with_reversed_columns(queries[part])
        for given in queries[part], unsorted:
            oracle.assert_nearest(index.search(given, 6), matrix[part], 6, index.ids)
        assert (unsorted.indices == with_reversed_columns(queries[part]).indices).all()


@pytest.mark.boundscheck
@pytest.mark.parametrize(
    ("part", "values", "message"),
    [
        ("data", [1, np.nan, 1], "NaN"),
        ("data", [1, 2**53 + 1, 1], "digits"),
        ("indices", [0, 4, 1], "indices"),
        ("indices", [0, -1, 1], "indices"),
        ("indices", [0, 2**32 + 2, 1], "indices"),
        ("indptr", [0, 9, 3], "non-decreasing"),
        ("indptr", [0, 2, 5], "index pointer"),
    ],
)
def test_bad_sparse_queries_get_the_general_errors(part, values, message):
    index = nk.Index(sparse.eye_array(4, format="csr"))
    queries = sparse.csr_array([[1.0, 0, 1, 0], [0, 1, 0, 0]])
    index.search(queries, 2)
    setattr(queries, part, np.array(values))
    with pytest.raises(ValueError, match=message):
        index.search(queries, 2)


def test_repeated_columns_and_stored_zeros_in_sparse_queries():
    rows = sparse.eye_array(4, format="csr")
    for values, columns in ([1.0, 2, 2], [0, 3, 3]), ([0.0, 0, 0], [0, 1, 2]):
        query = sparse.csr_array((values, columns, [0, 3]), (1, 4))
        found = nk.Index(rows, "cosine").search(query, 3)
        oracle.assert_nearest(found, oracle.distances(query.toarray(), rows.toarray(), "cosine"), 3)


@pytest.mark.parametrize("algorithm", ["kd_tree", "va_file"])
def test_edits_and_identical_rows(algorithm, only_prepared):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 6, (3300, 4)).astype(float)
    queries = rng.integers(0, 6, (sum(SIZES), 4))
    index = nk.Index(rows[:3000], algorithm=algorithm)
    index.add(rows[3000:])
    index.remove(np.arange(0, 3300, 3))
    only_prepared()
    distances, positions = nearest(queries.astype(float), rows[index.ids], 7)
    found = in_small_calls(index, queries, 7)
    np.testing.assert_array_equal(found, [distances, index.ids[positions]])


@pytest.mark.boundscheck
@pytest.mark.parametrize("metric", [pytest.param("euclidean", marks=pytest.mark.simd), "manhattan"])
def test_a_graph_answers_alike_in_calls_of_any_size(metric, only_prepared):
    rows, queries = (
        part @ np.random.default_rng(1).normal(size=(10, 130))
        for part in sample("gaussian", 8500, 10)
    )
    whole = nk.Index(rows, metric, algorithm="graph", recall=0.9, algorithm_params={"ef": 9})
    edited = copy.copy(whole)
    edited.remove(np.arange(0, 8500, 9))
    edited.add(queries[:20] + 0.01)
    many = np.tile(queries, (6, 1))
    expected = [np.array(index.search(many, 5))[:, : len(queries)] for index in (whole, edited)]
    only_prepared()
    for index, own in zip((whole, edited), expected, strict=True):
        np.testing.assert_array_equal(in_small_calls(index, queries, 5), own)


@pytest.mark.parametrize(
    ("query", "k", "message"),
    [
        ([[np.nan, 0]], 1, "NaN"),
        ([[np.inf, 0]], 1, "infinity"),
        ([[2**53 + 1, 0]], 1, "digits"),
        ([[0]], 1, "features"),
        ([[0, 0]], 0, "at least 1"),
        ([[0, 0]], 4, "more than"),
    ],
)
def test_bad_input_gets_the_usual_error(query, k, message):
    index = nk.Index([[0, 0], [1, 1], [2, 2]])
    index.search(np.zeros((1, 2)), 1)
    with pytest.raises(ValueError, match=message):
        index.search(np.array(query), k)
    assert index.search(np.array([[2.0**60, 2.0**60]]), 1)[0] == pytest.approx(2**60.5)


def test_threads_never_share_a_buffer(only_prepared):
    rows, queries = sample("gaussian", 3000, 5)
    index = nk.Index(rows, algorithm="kd_tree")
    only_prepared()
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: in_small_calls(index, queries, 4), range(40)):
            np.testing.assert_array_equal(found, nearest(queries, rows, 4))


MODELS = [
    nk.KNeighborsRegressor(4),
    nk.KNeighborsRegressor(5, weights="distance", aggregate="median"),
    nk.KNeighborsClassifier(4, tie_break="nearest"),
    nk.KNeighborsClassifier(6, weights="distance_squared", class_weight="balanced"),
]


@pytest.mark.parametrize("model", MODELS, ids=range(len(MODELS)))
@pytest.mark.parametrize("kind", ["distinct", "identical", "tied"])
def test_one_row_is_predicted_as_in_a_batch(model, kind, only_prepared):
    rng = np.random.default_rng(0)
    rows, queries = sample("gaussian", 4000, 3)
    if kind == "identical":
        rows = rows[rng.integers(0, 700, 4000)]
    if kind == "tied":
        rows, queries = rows.round(), queries.round()
    model = copy.deepcopy(model).set_params(algorithm="kd_tree")
    model.fit(rows, rng.integers(3, 7, 4000), rng.integers(0, 3, 4000))
    model.forget(np.arange(2100) * 3 // 2)  # The ids that are left have gaps.
    methods = ["predict", "predict_proba"] if hasattr(model, "classes_") else ["predict"]
    expected = {name: getattr(model, name)(np.tile(queries, (6, 1)))[:50] for name in methods}
    if kind == "distinct":
        only_prepared()
    for own in model, pickle.loads(pickle.dumps(model)):
        for name in methods:
            found = np.concatenate([getattr(own, name)(row[None]) for row in queries])
            np.testing.assert_array_equal(found, expected[name])


def test_calls_that_cycle_through_many_keys_seldom_prepare(monkeypatch):
    monkeypatch.setattr(prepared, "CALLS_BEFORE_PREPARING", 8)
    pool, prepared_keys = prepared.PreparedCalls(), []
    for call in range(20_000):
        pool.run(call % 1000, None, lambda _, key: prepared_keys.append(key), None)
    assert len(prepared_keys) < 20_000 / 7


def traced(calls):
    """Give the bytes that some calls leave allocated, and their peak."""
    tracemalloc.start()
    calls()
    sizes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return sizes


def test_all_prepared_searches_and_threads_share_one_copy_of_the_rows():
    rows = np.random.default_rng(0).random((2000, 1000), np.float32)
    nk.Index(rows[:300], algorithm="brute").search(rows[:1], 1)  # Compiling holds memory too.
    index = nk.Index(rows, algorithm="brute")

    def search_for_every_k():
        with ThreadPoolExecutor(4) as pool:
            for k, (_, ids) in enumerate(pool.map(index.search, [rows[:1]] * 31, range(1, 32)), 1):
                assert ids.shape == (1, k)

    assert traced(search_for_every_k)[0] < 1.5 * rows.nbytes
    assert len(index._frozen._searches.calls._calls) == 31
    panels = index._frozen._snapshot.segments[0].algorithm._panels
    assert panels.numbers.tolist() == list(range(len(panels.values)))  # No search writes to them.


def test_prepared_searches_stay_within_their_budget():
    rows = np.random.default_rng(0).random((100, 1000))
    index = nk.Index(rows)
    queries = np.tile(rows, (2, 1))  # Their buffer takes 1.6 MB for each k.
    index.search(queries, 1)

    def search_for_every_k():
        for k in range(2, 40):
            index.search(queries, k)

    assert traced(search_for_every_k)[1] < prepared.MAX_POOL_BYTES + 4 * queries.nbytes


def test_callers_on_many_threads_whose_calls_are_each_split_among_threads(only_prepared):
    rows, queries = rows_and_queries(np.random.default_rng(0), "gaussian", 3000, 90, 60)
    index = nk.Index(rows, algorithm="kd_tree", n_jobs=3)
    expected = nearest(queries, rows, 4)
    only_prepared()
    sizes = [90, 89, 85] * 10
    spy = mock.patch.object(chain, "_run_all", wraps=chain._run_all)
    with spy as run_all, ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda size: index.search(queries[:size], 4), sizes):
            np.testing.assert_array_equal(found, [part[: len(found[0])] for part in expected])
    assert len(run_all.call_args_list) == len(sizes)
