"""Inputs on which other libraries go wrong."""

import tracemalloc

import numpy as np
import oracle
import pytest
from samples import documents
from scipy import sparse

import nearkin as nk

each_algorithm = pytest.mark.parametrize(
    "algorithm", ["auto", "brute", "kd_tree", "va_file", "ball_tree"]
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@each_algorithm
def test_a_column_of_timestamps(rng, algorithm):
    data = rng.normal(size=(2100, 16))
    data[:, 3] = 1.7e9 + rng.uniform(0, 60, 2100)
    found = nk.Index(data[100:], algorithm=algorithm).search(data[:100], 10)
    oracle.assert_nearest(found, oracle.distances(data[:100], data[100:]), 10)


@each_algorithm
@pytest.mark.parametrize(("metric", "n_columns"), [("euclidean", 64), ("cosine", 16)])
def test_float32_far_from_the_origin_alone_and_in_a_batch(rng, algorithm, metric, n_columns):
    rows, queries = (rng.random((2, 2100, n_columns)) + 1000).astype(np.float32)
    index = nk.Index(rows, metric, algorithm=algorithm)
    matrix = oracle.distances(queries[:100], rows, metric)
    oracle.assert_nearest(index.search(queries[:100], 10), matrix, 10)
    oracle.assert_nearest([part[:100] for part in index.search(queries, 10)], matrix, 10)


@each_algorithm
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_self_distances_are_zero(rng, algorithm, metric):
    rows = rng.normal(100, 10, (1000, 32))
    distances, ids = nk.Index(rows, metric, algorithm=algorithm).search(rows, 1)
    assert not distances.any()
    np.testing.assert_array_equal(ids[:, 0], np.arange(1000))


@each_algorithm
@pytest.mark.parametrize("scale", [1e160, 1e-170, 1e297, 1e-310])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "minkowski"])
@pytest.mark.parametrize("n_rows", [10, 300])
def test_extreme_scales_even_beside_an_ordinary_column(algorithm, scale, metric, n_rows):
    rows = np.column_stack([np.arange(n_rows) * scale, np.ones(n_rows)])
    index = nk.Index(rows, metric, {"p": 40} if metric == "minkowski" else None, algorithm)
    distances, ids = index.search([[7.2 * scale, 1]] * 3, 2)
    assert ids.tolist() == [[7, 8]] * 3
    np.testing.assert_allclose(distances[0] / scale, [0.2, 0.8], rtol=1e-9)


@pytest.mark.parametrize("scale", [1e160, 1e-170])
@pytest.mark.parametrize(
    ("metric", "parameters"),
    [("seuclidean", {"V": [1]}), ("mahalanobis", {"VI": [[1]]}), ("nan_euclidean", None)],
)
def test_extreme_scales_under_other_metrics(scale, metric, parameters):
    distances, ids = nk.Index(np.arange(10)[:, None] * scale, metric, parameters).search(
        [[7.2 * scale]], 2
    )
    assert ids.tolist() == [[7, 8]]
    np.testing.assert_allclose(distances[0] / scale, [0.2, 0.8])


@each_algorithm
def test_cosine_ignores_each_rows_scale(rng, algorithm):
    rows = rng.normal(size=(400, 5))
    queries = rng.normal(size=(9, 5))
    scaled = rows * 10.0 ** rng.integers(-290, 290, (400, 1))
    distances, ids = nk.Index(scaled, "cosine", algorithm=algorithm).search(queries * 1e-200, 5)
    expected = oracle.nearest(oracle.distances(queries, rows, "cosine"), 5)
    np.testing.assert_array_equal(ids, expected[1])
    np.testing.assert_allclose(distances, expected[0], atol=1e-14)


def test_a_scale_that_overflows_is_named():
    with pytest.raises(ValueError, match=r"1e\+305 in row 1, column 0.*scale"):
        nk.Index([[0], [1e305]])


@pytest.mark.parametrize("n_rows", [2000, 6000])
@pytest.mark.parametrize("weights", ["uniform", "distance", "rank", "tricube"])
def test_row_order_changes_no_bit_of_a_prediction(rng, n_rows, weights):
    rows = rng.integers(0, 4, (n_rows, 4))
    queries = rng.integers(0, 8, (300, 4)) / 2
    labels = rng.integers(0, 3, n_rows)
    targets = rng.normal(size=n_rows)
    order = rng.permutation(n_rows)
    models = [(nk.KNeighborsClassifier(weights=weights), labels, "predict_proba")]
    models += [
        (nk.KNeighborsRegressor(weights=weights, aggregate=a), targets, "predict")
        for a in ("mean", "median", "mode")
    ]
    for model, y, method in models:
        expected = getattr(model.fit(rows, y), method)(queries)
        np.testing.assert_array_equal(
            getattr(model.fit(rows[order], y[order]), method)(queries), expected
        )


def test_class_names_do_not_decide_a_tied_vote_by_nearest(rng):
    rows = rng.normal(size=(500, 3))
    queries = rng.normal(size=(300, 3))
    labels = rng.integers(0, 2, 500)
    for tie_break, changes in ("nearest", False), ("first", True):
        model = nk.KNeighborsClassifier(4, tie_break=tie_break)
        before = model.fit(rows, labels).predict(queries)
        after = 1 - model.fit(rows, 1 - labels).predict(queries)
        assert (before != after).any() == changes
        np.testing.assert_array_equal(model.predict_proba(queries).argmax(axis=1), 1 - after)


def test_exact_matches_take_all_the_weight():
    assert (
        nk.KNeighborsRegressor(3, weights="distance")
        .fit([[0], [0], [1]], [1, 3, 50])
        .predict([[0]])
        == 2
    )


@pytest.mark.parametrize(
    "weights", ["triangular", "epanechnikov", "tricube", lambda d: 1 - d / d.max()]
)
@pytest.mark.parametrize("further", [[], [[5, 5]]])
def test_equally_far_neighbors_share_equally_at_a_kernels_edge(weights, further):
    rows = [[1, 0], [0, 1], [-1, 0], [0, -1], *further]
    model = nk.KNeighborsClassifier(4, weights=weights).fit(rows, range(len(rows)))
    np.testing.assert_array_equal(model.predict_proba([[0, 0]])[0, :4], 0.25)


def widest_neighborhood(model, queries):
    index = model._fitted().weighted_rows
    batches = index.neighborhoods(index.validate(queries), model.n_neighbors)
    return max(batch.counts.max() for batch in batches)


def test_200_000_identical_rows_reach_the_prediction_as_one_group(rng):
    rows = rng.normal(size=(300_000, 3))
    targets = rng.normal(size=300_000)
    copies = rng.permutation(300_000)[:200_000]
    rows[copies] = 0
    targets[copies[:9]] = 0.125
    model = nk.KNeighborsRegressor().fit(rows, targets)
    queries = np.zeros((1000, 3))
    assert widest_neighborhood(model, queries) == 1
    np.testing.assert_array_equal(model.kneighbors(queries)[1], [np.sort(copies)[:5]] * 1000)
    for aggregate, expected in (
        ("mean", targets[copies].mean()),
        ("median", np.median(targets[copies])),
        ("mode", 0.125),
    ):
        np.testing.assert_allclose(
            model.set_params(aggregate=aggregate).predict(queries), expected, rtol=1e-9
        )


def test_overwriting_the_training_data_changes_nothing(rng):
    rows = rng.normal(size=(300, 4))
    labels = rng.normal(size=300)
    sample_weight = rng.random(300)
    queries = rng.normal(size=(50, 4))
    model = nk.KNeighborsRegressor().fit(rows, labels, sample_weight)
    expected = model.predict(queries)
    rows[:] = 0
    labels[:] = 0
    sample_weight[:] = 1
    np.testing.assert_array_equal(model.predict(queries), expected)


@pytest.mark.parametrize(
    ("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")]
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_value_that_is_not_finite_is_located(value, word, dtype):
    rows = np.zeros((70_000, 4), dtype)
    rows[69_000, 2] = rows[69_999, 0] = value
    with pytest.raises(ValueError, match=f"{word} in row 69000, column 2 of X"):
        nk.Index(rows)
    with pytest.raises(ValueError, match=f"{word} in row 69000, column 2 of Q"):
        nk.Index(rows[:5]).search(rows, 1)


def test_k_above_the_number_of_rows():
    with pytest.raises(ValueError, match="k=4 is more than the 3 rows"):
        nk.Index(np.eye(3)).search(np.eye(3), 4)
    with pytest.raises(ValueError, match="n_neighbors = 5, n_samples_fit = 3"):
        nk.KNeighborsClassifier().fit(np.eye(3), [0, 1, 2]).predict(np.eye(3))


@each_algorithm
def test_no_queries_and_any_memory_layout(rng, algorithm):
    rows = rng.normal(size=(400, 6))
    queries = rng.normal(size=(9, 6))
    index = nk.Index(rows, algorithm=algorithm)
    matrix = oracle.distances(queries, rows)
    assert [part.shape for part in index.search(queries[:0], 3)] == [(0, 3), (0, 3)]
    assert [part.shape for part in index.within(queries[:0], 3)] == [(0,), (0,)]
    layouts = [
        np.asfortranarray,
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: np.broadcast_to(array, array.shape),
        lambda array: array.astype(">f8"),
        np.ndarray.tolist,
    ]
    for layout in layouts:
        for copy in True, False:
            oracle.assert_nearest(
                nk.Index(layout(rows), algorithm=algorithm, copy=copy).search(layout(queries), 3),
                matrix,
                3,
            )


def test_predicting_takes_no_memory_for_each_class(rng):
    rows = rng.normal(size=(15_000, 2))
    model = nk.KNeighborsClassifier(weights="distance").fit(rows, np.arange(15_000) % 1500)
    model.predict(rows)
    tracemalloc.start()
    predicted = model.predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(predicted, np.arange(15_000) % 1500)
    assert peak < 15_000 * 1500 * 8 / 10


@pytest.mark.parametrize("weights", ["uniform", "distance", "triangular", "rank"])
def test_a_row_that_shares_no_column_is_infinitely_far_and_has_no_vote(weights):
    model = nk.KNeighborsClassifier(3, weights=weights, metric="nan_euclidean")
    model.fit([[np.nan, 1], [np.nan, 2], [5, np.nan]], ["a", "a", "b"])
    assert model.kneighbors([[0, np.nan]])[0][0, 1:].tolist() == [np.inf, np.inf]
    assert model.predict_proba([[0, np.nan]]).tolist() == [[0, 1]]
    np.testing.assert_allclose(model.predict_proba([[np.nan, np.nan]]), [[2 / 3, 1 / 3]])


@pytest.mark.parametrize("metric", ["cosine", "jaccard"])
def test_a_text_with_no_known_word_gets_the_class_prior_from_one_group(rng, metric):
    rows = documents(rng, 3000, 500, 9)
    labels = rng.choice(3, 3000, p=[0.1, 0.2, 0.7])
    kept = np.diff(rows.indptr) > 0
    model = nk.KNeighborsClassifier(metric=metric).fit(rows[kept], labels[kept])
    unknown = sparse.csr_array((4, 500))
    np.testing.assert_allclose(
        model.predict_proba(unknown), [np.bincount(labels[kept]) / kept.sum()] * 4
    )
    assert widest_neighborhood(model, unknown) <= 6


@pytest.mark.parametrize("metric", ["cosine", "jaccard"])
def test_untidy_sparse_rows_count_as_tidy_and_stay_untouched(metric):
    parts = [1.0, 2.0, 0.0, 3.0, 4.0, -4.0, 5.0], [2, 0, 1, 2, 1, 1, 0], [0, 4, 7]
    untidy = sparse.csr_matrix(parts, (2, 3))
    matrix = oracle.distances([[2, 0, 4], [5, 0, 0]], [[2, 0, 4], [5, 0, 0]], metric)
    oracle.assert_nearest(nk.Index(untidy, metric).search(untidy, 2), matrix, 2)
    assert (untidy.data.tolist(), untidy.indices.tolist(), untidy.indptr.tolist()) == parts


def test_no_row_in_the_radius_gives_nan_even_for_integer_targets():
    with pytest.warns(UserWarning, match="no neighbors"):
        predicted = nk.RadiusNeighborsRegressor(1).fit([[0], [1]], [3, 4]).predict([[9], [0]])
    np.testing.assert_array_equal(predicted, [np.nan, 3.5])


@pytest.mark.parametrize(("n_rows", "n_copies"), [(300, 30), (3000, 1500)])
def test_identical_rows_make_no_outliers_of_their_neighbors(rng, n_rows, n_copies):
    rows = rng.normal(size=(n_rows, 2))
    rows[:n_copies] = 0.1
    scores = nk.LocalOutlierFactor().fit(rows).negative_outlier_factor_
    without = nk.LocalOutlierFactor().fit(rows[n_copies - 1 :]).negative_outlier_factor_
    assert scores[:n_copies].min() > -1.5
    assert not ((scores[n_copies:] < -1.5) & (without[1:] > -1.4)).any()
    assert (
        nk.LocalOutlierFactor(3).fit(np.ones((9, 2))).negative_outlier_factor_.tolist() == [-1] * 9
    )


def test_haversine_given_degrees():
    with pytest.raises(ValueError, match=r"48\.85 in row 0, column 0.*radians"):
        nk.Index([[48.85, 2.35]], "haversine")
    with pytest.raises(ValueError, match="radians"):
        nk.Index([[0.85, 0.04]], "haversine").search([[1.29, 103.85]], 1)


def test_balancing_finds_a_rare_class(rng):
    labels = rng.random(8000) < 0.03
    rows = rng.normal(size=(8000, 2)) + labels[:, None]

    def share_found(class_weight):
        model = nk.KNeighborsClassifier(25, class_weight=class_weight).fit(
            rows[:4000], labels[:4000]
        )
        return model.predict(rows[4000:][labels[4000:]]).mean()

    assert share_found(None) < 0.1
    assert share_found("balanced") > 0.6
