"""Maximum inner product search at any scale, by graph, and in the estimators."""

import numpy as np
import oracle
import pytest

import nearkin as nk

RNG = np.random.default_rng(0)
AXES = RNG.normal(size=(12, 40))
ROWS = RNG.normal(size=(5000, 12)) @ AXES * RNG.lognormal(0, 0.5, (5000, 1))
QUERIES = RNG.normal(size=(400, 12)) @ AXES


@pytest.mark.parametrize("algorithm", ["brute", "va_file"])
@pytest.mark.parametrize("row_scale", [1e-200, 1e-30, 1, 1e140])
def test_rows_and_queries_of_any_scale(algorithm, row_scale):
    rows = ROWS[:900] * row_scale
    rows[5], rows[6], rows[7] = 0, rows[6] * 1e-40, ROWS[7] * 1e145
    queries = QUERIES[:14] * np.logspace(-300, 145, 14)[:, None]
    queries[0] = 0
    index = nk.Index(rows, "inner_product", algorithm=algorithm)
    matrix = oracle.distances(queries, rows, "inner_product")
    oracle.assert_nearest(index.search(queries, 5), matrix, 5)
    assert not np.signbit(index.search(queries[:1], 5)[0]).any()


@pytest.mark.parametrize("algorithm", ["brute", "va_file"])
def test_products_that_are_all_negative(algorithm):
    rows, queries = np.abs(ROWS), -np.abs(QUERIES[:20])
    found = nk.Index(rows, "inner_product", algorithm=algorithm).search(queries, 5)
    oracle.assert_nearest(found, oracle.distances(queries, rows, "inner_product"), 5)


def test_a_graph_reaches_the_recall_without_exact_search_and_is_saved(tmp_path):
    index = nk.Index(ROWS, "inner_product", algorithm="graph", recall=0.9)
    nk.save(index, tmp_path / "index.nk")
    distances, ids = index.search(QUERIES * 1000, 10)
    matrix = oracle.distances(QUERIES * 1000, ROWS, "inner_product")
    np.testing.assert_array_equal(distances, np.take_along_axis(matrix, ids, 1))
    assert 0.89 < np.mean(distances <= np.sort(matrix)[:, [9]]) < 1
    np.testing.assert_array_equal(nk.load(tmp_path / "index.nk").search(QUERIES * 1000, 10)[1], ids)


def test_estimators_vote_by_the_largest_products():
    rows, y = ROWS[:300], np.arange(300.0)
    matrix = oracle.distances(rows, rows, "inner_product")
    model = nk.KNeighborsRegressor(3, metric="inner_product").fit(rows, y)
    np.testing.assert_allclose(model.predict(rows), oracle.nearest(matrix, 3)[1].mean(axis=1))
    np.fill_diagonal(matrix, np.inf)
    np.testing.assert_allclose(model.predict(None), oracle.nearest(matrix, 3)[1].mean(axis=1))
    oracle.assert_nearest(model.kneighbors(), matrix, 3)
    (why,) = model.explain(rows[:1])
    np.testing.assert_allclose(why.contributions, -rows[why.ids] * rows[0])
    by_radius = nk.RadiusNeighborsRegressor(-1.0, metric="inner_product").fit(rows, y)
    assert by_radius.predict(rows[:1]) == pytest.approx(y[rows @ rows[0] >= 1].mean())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nk.KNeighborsRegressor(weights="distance"), "true distance"),
        (nk.KNeighborsClassifier(weights="tricube"), "true distance"),
        (nk.KNeighborsRegressorCV(weights=["uniform", "distance"]), "true distance"),
        (nk.LocalOutlierFactor(), "true distance"),
        (nk.NearestNeighbors(algorithm="kd_tree"), "cannot search"),
        (nk.NearestNeighbors(algorithm="lsh", recall=0.9), "cannot search"),
    ],
    ids=repr,
)
def test_what_needs_a_true_distance_refuses_it(model, message):
    with pytest.raises(ValueError, match=message):
        model.set_params(metric="inner_product").fit(ROWS[:99], np.arange(99) % 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda rows, y: nk.condense(rows, y, "inner_product"),
        lambda rows, y: nk.diagnostics.concentration(rows, "inner_product"),
        lambda rows, y: nk.diagnostics.intrinsic_dimension(rows, "inner_product"),
        lambda rows, y: nk.distributed.KNeighborsClassifier(
            metric="inner_product", weights="distance"
        ).fit(rows, y),
        lambda rows, y: nk.distributed.KNeighborsRegressor(
            metric="inner_product", weights="tricube"
        ).fit(rows, y),
    ],
)
def test_functions_and_clusters_refuse_it_too(call):
    with pytest.raises(ValueError, match="true distance"):
        call(ROWS[:99], np.arange(99) % 2)


def test_far_out_goes_by_a_querys_direction_alone():
    model = nk.KNeighborsRegressor(metric="inner_product").fit(ROWS[:500], np.arange(500))
    unlike = np.linalg.svd(AXES)[2][12:]  # At right angles to every row.
    for scale in 1e-3, 1, 1e3:
        assert model.far_out(QUERIES * scale).mean() < 0.05
        assert model.far_out(unlike * scale).all()


def test_values_whose_products_overflow_are_refused():
    with pytest.raises(ValueError, match=r"beyond 1e\+150"):
        nk.Index([[1e200]], "inner_product")
