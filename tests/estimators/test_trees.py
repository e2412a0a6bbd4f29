"""`KDTree` and `BallTree`, against a scan of all the distances."""

import pickle
import tracemalloc

import numpy as np
import oracle
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

import nearkin as nk

RNG = np.random.default_rng(0)
ROWS, QUERIES = RNG.random((700, 2)), RNG.random((40, 2))


def all_distances(queries, rows, metric):
    return (
        haversine_distances(queries, rows)
        if metric == "haversine"
        else cdist(queries, rows, metric)
    )


@pytest.mark.simd
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
def test_counts_include_a_row_at_exactly_the_radius(metric):
    rng = np.random.default_rng(1)
    for n_rows in 1, 32, 33, 513, 9000:  # Up to three levels of boxes.
        rows, queries = rng.normal(size=(n_rows, 3)), rng.normal(size=(30, 3))
        distances = oracle.distances(queries, rows, metric)
        radii = distances[np.arange(30), rng.integers(n_rows, size=30)]
        tree = nk.KDTree(rows, metric=metric)
        for own in radii, np.nextafter(radii, 0):
            counts = tree.query_radius(queries, own, count_only=True)
            np.testing.assert_array_equal(counts, (distances <= own[:, None]).sum(axis=1))


@pytest.mark.parametrize("metric", ["haversine", "mahalanobis", "seuclidean", "sqeuclidean"])
def test_counts_under_an_embedded_metric_agree_with_the_reported_distances(metric):
    rows = np.vstack([ROWS, [-1, np.pi] * np.ones((1, 2)) + ROWS[:50] * [0, 1]])
    queries = np.vstack([QUERIES, rows[:10], np.column_stack([np.ones(10), ROWS[:10, 1]])])
    tree = nk.BallTree(rows, metric=metric)
    distances = tree.query(queries, len(rows))[0]
    for rank in 0, 1, 300, -1:  # The last queries are at the antipodes of some rows.
        for factor in 1, 1 - 2.0**-52, 1 - 1e-9, 1 + 1e-6:
            radii = distances[:, rank] * factor
            counts = tree.query_radius(queries, radii, count_only=True)
            np.testing.assert_array_equal(counts, (distances <= radii[:, None]).sum(axis=1))


@pytest.mark.parametrize("metric", ["euclidean", "haversine", "cosine"])
@pytest.mark.parametrize(
    "rows", [ROWS, RNG.integers(0, 9, (3000, 2)) / 8], ids=["apart", "repeats"]
)
def test_counts_and_pair_counts(metric, rows):
    if metric == "cosine":  # SciPy's is not exactly 0 from a row to itself, nor defined at 0.
        rows = rows + 0.1
    queries = QUERIES if metric == "cosine" else np.vstack([QUERIES, rows[:5]])
    distances = all_distances(queries, rows, metric)
    radii = [0.3, 0, np.inf, 0.01, 0.3, 5]
    tree = nk.BallTree(rows, metric=metric)
    for radius in radii:
        counts = tree.query_radius(queries, radius, count_only=True)
        assert counts.dtype == np.int64
        np.testing.assert_array_equal(counts, (distances <= radius).sum(axis=1))
    expected = [(distances <= radius).sum() for radius in radii]
    assert tree.two_point_correlation(queries, radii).tolist() == expected
    assert tree.two_point_correlation(queries[:0], radii).tolist() == [0] * len(radii)


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_counts_hold_where_squares_overflow_or_underflow(scale):
    counts = nk.KDTree(ROWS * scale).query_radius(QUERIES * scale, 0.3 * scale, count_only=True)
    np.testing.assert_array_equal(counts, (cdist(QUERIES, ROWS) <= 0.3).sum(axis=1))


def test_counting_takes_no_memory_for_the_rows_found():
    rows = np.random.default_rng(0).random((20_000, 2))
    tree = nk.KDTree(rows)
    tree.query_radius(rows[:1], 2, count_only=True)
    tracemalloc.start()
    counts = tree.query_radius(rows, 2, count_only=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (counts == len(rows)).all()
    assert peak < 200 * len(rows)


@pytest.mark.parametrize("cls", [nk.KDTree, nk.BallTree])
def test_queries_give_scikit_learns_shapes(cls):
    tree, distances = cls(ROWS), cdist(QUERIES, ROWS)
    found, positions = tree.query(QUERIES, 3)
    np.testing.assert_array_equal(found, np.sort(distances)[:, :3])
    np.testing.assert_array_equal(tree.query(QUERIES.tolist(), 3, False), positions)
    positions, found = tree.query_radius(QUERIES, 0.1, True, sort_results=True)
    for query, unsorted in enumerate(tree.query_radius(QUERIES, 0.1)):
        np.testing.assert_array_equal(unsorted, np.flatnonzero(distances[query] <= 0.1))
        np.testing.assert_array_equal(found[query], np.sort(distances[query, unsorted]))
        np.testing.assert_array_equal(found[query], distances[query, positions[query]])


def test_columns_of_other_names_go_by_position_and_the_rows_are_copied():
    rows = ROWS.copy()
    tree = nk.BallTree(pd.DataFrame(rows, columns=["lat", "lon"], copy=False))
    rows[:] = 0
    assert tree.query(pd.DataFrame(ROWS[[7]], columns=["y", "x"]))[1] == 7
    np.testing.assert_array_equal(tree.data, ROWS)
    assert not tree.data.flags.writeable


def test_the_same_columns_in_another_order_go_by_name(tmp_path):
    table = pd.DataFrame(ROWS, columns=["lat", "lon"])
    tree = nk.KDTree(table)
    nk.save(tree, tmp_path / "tree.nk")
    swapped = table.loc[[7], ["lon", "lat"]]
    for one in tree, nk.load(tmp_path / "tree.nk"), pickle.loads(pickle.dumps(tree)):
        assert one.query(swapped)[1] == 7
        assert one.query_radius(swapped, 0)[0].tolist() == [7]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nk.KDTree(ROWS[:0]), "0 sample"),
        (lambda: nk.KDTree(ROWS, leaf_size=0), "leaf_size"),
        (lambda: nk.KDTree(ROWS, metric="precomputed"), "metric must be"),
        (lambda: nk.KDTree(ROWS, metric="euclidean", V=3), "takes nothing"),
        (lambda: nk.KDTree(sparse.csr_array(ROWS)), "Sparse"),
        (lambda: nk.KDTree(ROWS, sample_weight=0 * ROWS[:, 0]), "zero in every row"),
        (lambda: nk.KDTree(ROWS).query(QUERIES, 701), "only 700 rows"),
        (lambda: nk.KDTree(ROWS).query(QUERIES[0]), "must be 2D"),
        (lambda: nk.KDTree(ROWS).query(QUERIES * np.nan), "NaN"),
        (lambda: nk.KDTree(ROWS).query(QUERIES[:, :1]), "KDTree is expecting 2"),
        (lambda: nk.KDTree(ROWS).query_radius(QUERIES, 1, True, True), "cannot both"),
        (lambda: nk.KDTree(ROWS).query_radius(QUERIES, [1, 2]), "each of 40 queries"),
        (lambda: nk.KDTree(ROWS).two_point_correlation(QUERIES, [[1]]), "flat list"),
        (lambda: nk.KDTree(ROWS).kernel_density(QUERIES, 0), "h must be"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("cls", [nk.KDTree, nk.BallTree])
def test_a_tree_is_saved_with_its_metric_and_weights(cls, tmp_path):
    tree = cls(ROWS, metric="minkowski", p=1, sample_weight=ROWS[:, 0])
    expected = tree.kernel_density(QUERIES, 0.1)
    nk.save(tree, tmp_path / "tree.nk")
    for copy in nk.load(tmp_path / "tree.nk"), pickle.loads(pickle.dumps(tree)):
        assert type(copy) is cls
        np.testing.assert_array_equal(copy.kernel_density(QUERIES, 0.1), expected)


@pytest.mark.parametrize("arguments", [{}, {"metric": "manhattan"}, {"p": 1}])
def test_an_estimator_searches_under_the_metric_of_its_tree(arguments):
    tree = nk.KDTree(ROWS, p=1)
    model = nk.KNeighborsRegressor(1, **arguments).fit(tree, np.arange(len(ROWS)))
    assert (model.effective_metric_, model.n_features_in_) == ("manhattan", 2)
    np.testing.assert_array_equal(
        model.predict(QUERIES), cdist(QUERIES, ROWS, "cityblock").argmin(1)
    )


def test_an_estimator_refuses_a_tree_of_another_metric():
    with pytest.raises(ValueError, match="The tree has metric='euclidean'"):
        nk.NearestNeighbors(metric="chebyshev").fit(nk.KDTree(ROWS))


@pytest.mark.parametrize("include_self", [False, True])
def test_a_graph_is_made_from_a_tree(include_self):
    graphs = [nk.kneighbors_graph(X, 2, include_self=include_self) for X in (ROWS, nk.KDTree(ROWS))]
    assert (graphs[0] != graphs[1]).nnz == 0


def test_a_cv_estimator_asks_for_the_rows_of_a_tree():
    tree, y = nk.KDTree(ROWS), ROWS[:, 0]
    with pytest.raises(TypeError, match=r"Pass tree\.data"):
        nk.KNeighborsRegressorCV().fit(tree, y)
    assert nk.KNeighborsRegressorCV().fit(tree.data, y).best_estimator_.n_samples_fit_ == len(y)
