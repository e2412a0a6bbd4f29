"""The estimators, their explanations and the figure of an alignment, under metric="dtw"."""

import dtw_oracle
import numpy as np
import oracle
import pandas as pd
import pytest
from dtw_oracle import padded, walks
from matplotlib.figure import Figure
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold, LeaveOneOut

import nearkin as nk

RNG = np.random.default_rng(0)
ROWS, QUERIES = walks(RNG, 60, 8, 16), walks(RNG, 10, 4, 24)
Y = RNG.integers(0, 3, 60)
MATRIX, SQUARE = dtw_oracle.distances(QUERIES, ROWS, 2), dtw_oracle.distances(ROWS, ROWS, 2)
DTW = {"metric": "dtw", "metric_params": {"window": 2}}


def dense(result):
    return result.toarray() if hasattr(result, "toarray") else result


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (nk.KNeighborsClassifier(weights="tricube"), "predict_proba"),
        (nk.KNeighborsRegressor(weights="distance"), "predict"),
        (nk.RadiusNeighborsClassifier(30.0, weights="distance"), "predict_proba"),
        (nk.RadiusNeighborsRegressor(30.0), "predict"),
        (nk.NearestNeighbors(), "kneighbors"),
        (nk.KNeighborsTransformer(), "transform"),
        (nk.RadiusNeighborsTransformer(radius=5.0), "transform"),
        (nk.LocalOutlierFactor(5, novelty=True), "score_samples"),
    ],
    ids=repr,
)
def test_each_answers_as_on_the_oracles_distances(model, method, tmp_path):
    expected = getattr(clone(model).set_params(metric="precomputed").fit(SQUARE, Y), method)(MATRIX)
    model = clone(model).set_params(**DTW).fit(ROWS, Y)
    nk.save(model, tmp_path / "model.nk")
    for one in model, nk.load(tmp_path / "model.nk"):
        np.testing.assert_array_equal(dense(getattr(one, method)(QUERIES)), dense(expected))


def test_a_frame_with_a_series_in_each_cell_is_a_list_of_series(tmp_path):
    series = [np.sin(np.arange(10 + row % 7) * (1 + row % 2)) + row / 99 for row in range(40)]
    frame, labels = pd.DataFrame({"dim_0": list(map(pd.Series, series))}), np.arange(40) % 2
    expected = nk.KNeighborsClassifier(metric="dtw").fit(series, labels).kneighbors(series)
    model = nk.KNeighborsClassifier(metric="dtw").fit(frame[:30], labels[:30])
    nk.save(model.partial_fit(frame[30:], labels[30:]), tmp_path / "model.nk")
    np.testing.assert_array_equal(nk.load(tmp_path / "model.nk").kneighbors(frame), expected)
    assert model.explain(frame[:1])[0].ids[0] == 0
    tuned = [
        nk.KNeighborsClassifierCV([1, 3], metric="dtw").fit(X, labels) for X in (frame, series)
    ]
    assert tuned[0].best_score_ == tuned[1].best_score_
    scores = [nk.evaluate(model, X, labels).scores for X in (frame, series, padded(series))]
    assert scores[0] == scores[1] == scores[2]
    assert nk.join(frame[::7], frame[::7], metric="dtw")["row"].tolist() == list(range(6))


def test_ties_share_a_vote():
    model = nk.KNeighborsClassifier(1, metric="dtw")
    model.fit([[0, 1, 1], [0, 0, 0, 1], [0, 1], [1, 0]], list("abbc"))
    for _ in range(20):  # Later calls are prepared.
        assert model.predict_proba(np.array([[0, 0, 1, np.nan]])).tolist() == [[1 / 3, 2 / 3, 0]]
    with pytest.raises(ValueError, match="row 0, column 1 of X"):
        model.predict_proba(np.array([[0, np.nan, 1, 1]]))


def test_series_are_learned_one_at_a_time():
    model = nk.KNeighborsRegressor(3, **DTW)
    for series, target in zip(ROWS, Y, strict=True):
        model.partial_fit([series], [target])
    oracle.assert_nearest(model.kneighbors(QUERIES), MATRIX, 3)
    oracle.assert_nearest(model.kneighbors(), SQUARE + np.diag(np.full(60, np.inf)), 3)


def test_condensed_series_classify_all_the_others():
    kept = nk.condense(ROWS, Y, **DTW)
    assert len(kept) < 60
    np.testing.assert_array_equal(Y[kept][SQUARE[:, kept].argmin(axis=1)], Y)


def test_a_plane_is_not_fitted_to_series():
    with pytest.raises(ValueError, match="do not line up"):
        nk.KNeighborsRegressor(aggregate="linear", **DTW).fit(ROWS, Y)


@pytest.mark.parametrize("cv", [None, KFold(3)], ids=["leave one out", "folds"])
def test_the_window_is_chosen_as_by_a_grid_search(cv, tmp_path):
    grid = {
        "metric_params": [{"window": 0}, {"window": 0.25}, None],
        "n_neighbors": [1, 4],
        "weights": ["uniform"],
    }
    rows, y = ROWS[:24], [int(one.argmax() > one.argmin()) for one in ROWS[:24]]
    model = nk.KNeighborsClassifierCV(metric="dtw", cv=cv, **grid).fit(rows, y)
    plain = nk.KNeighborsClassifier(metric="dtw")
    expected = GridSearchCV(plain, grid, cv=cv or LeaveOneOut()).fit(rows, y)
    scores = model.cv_results_["mean_test_score"]
    assert np.ptp(scores[::2]) > 0
    np.testing.assert_allclose(scores, expected.cv_results_["mean_test_score"])
    assert model.best_params_.items() >= expected.best_params_.items()
    nk.save(model, tmp_path / "model.nk")
    for one in model, nk.load(tmp_path / "model.nk"):
        assert one.cv_results_["param_metric_params"][::2].tolist() == grid["metric_params"]
        np.testing.assert_array_equal(
            one.kneighbors(QUERIES), expected.best_estimator_.kneighbors(QUERIES)
        )


def test_an_explanation_charges_the_steps_of_the_query():
    model = nk.KNeighborsRegressor(1, metric="dtw").fit([[0, 5, 9], [20, 20]], [1, 2])
    (why,) = model.explain([[0, 3, 5, 5, 9, 8]])
    np.testing.assert_allclose(why.contributions, np.array([[0, 4, 0, 0, 0, 1]]) / np.sqrt(5))
    assert why.largest_differences(0) == "x1 80%, x5 20%"
    explanations = nk.KNeighborsClassifier(3, **DTW).fit(ROWS, Y).explain(QUERIES)
    for why, row in zip(explanations, MATRIX, strict=True):
        np.testing.assert_allclose(why.contributions.sum(axis=1), row[why.ids])
    assert len(explanations.to_frame()) >= 30


def test_the_figure_links_the_matched_steps():
    frame = pd.DataFrame(padded([[0, 5, 0], [3, 3]]), columns=list("abc"))
    model = nk.KNeighborsClassifierCV([1], metric="dtw").fit(frame, ["peak", "flat"])
    query = pd.DataFrame([[0, 0, 4]], columns=list("abc"))
    ax = nk.plot.alignment(model, query, ax=Figure().subplots())
    upper, lower = (line.get_ydata() for line in ax.lines)
    assert upper.tolist() == [0, 0, 4]
    assert np.diff(lower).tolist() == [5, -5] and lower.max() < 0
    links = [[[i, upper[i]], [j, lower[j]]] for i, j in [(0, 0), (1, 0), (2, 1), (2, 2)]]
    np.testing.assert_array_equal(ax.collections[0].get_segments(), links)


def test_the_figure_refuses_what_it_cannot_draw():
    model = nk.KNeighborsRegressor(2, **DTW).fit(ROWS, Y)
    with pytest.raises(ValueError, match="one series; got 10"):
        nk.plot.alignment(model, QUERIES)
    with pytest.raises(ValueError, match="below 2"):
        nk.plot.alignment(model, QUERIES[0], neighbor=2)
    with pytest.raises(ValueError, match="metric='dtw'"):
        nk.plot.alignment(nk.KNeighborsRegressor(1).fit([[0]], [0]), [0])
