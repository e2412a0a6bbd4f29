"""One search scores a grid exactly as refitting does."""

import numpy as np
import pandas as pd
import pytest
from samples import documents
from sklearn import model_selection as splitters
from sklearn.metrics import mean_squared_error, pairwise_distances

import nearkin as nk
from nearkin.index.core.snapshot import Snapshot


def halving(distances):
    return 0.5**distances


DATA = {
    "plain": lambda rng: (rng.normal(size=(60, 3)), ["euclidean", "cosine"]),
    "tied": lambda rng: (rng.integers(0, 3, (70, 3)), ["manhattan"]),
    "duplicates": lambda rng: (rng.integers(0, 5, (3300, 3)), ["euclidean"]),
    "no overlap": lambda rng: (documents(rng, 80, 500, 2), ["cosine"]),
}


def problem(name, is_classifier):
    rng = np.random.default_rng(list(DATA).index(name))
    rows, metrics = DATA[name](rng)
    y = rng.choice(list("aabc"), rows.shape[0]) if is_classifier else rng.normal(size=rows.shape[0])
    aggregates = ["vote"] if is_classifier else ["mean", "median"]
    if name != "no overlap":  # Sparse rows have no linear fit.
        aggregates.append("linear")
    weights = ["uniform", "distance", "distance_squared", "tricube", halving]
    return (
        rows,
        y,
        {"n_neighbors": [4, 1, 9], "weights": weights, "metric": metrics, "aggregate": aggregates},
    )


def estimator_classes(is_classifier):
    if is_classifier:
        return nk.KNeighborsClassifierCV, nk.KNeighborsClassifier
    return nk.KNeighborsRegressorCV, nk.KNeighborsRegressor


def assert_same_results(ours, theirs):
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    keys = [key for key in theirs.cv_results_ if "_test_" in key and not key.startswith("rank")]
    for key in keys:
        np.testing.assert_allclose(
            ours.cv_results_[key], theirs.cv_results_[key], rtol=1e-10, atol=1e-12
        )
    assert keys
    assert ours.best_score_ == pytest.approx(theirs.best_score_)


@pytest.mark.parametrize("is_classifier", [True, False])
@pytest.mark.parametrize("name", DATA)
def test_folds_equal_a_grid_search(name, is_classifier):
    rows, y, grid = problem(name, is_classifier)
    tuned, plain = estimator_classes(is_classifier)
    fixed = (
        {"tie_break": "nearest", "class_weight": "balanced"}
        if is_classifier and name != "plain"
        else {}
    )
    ours = tuned(**grid, cv=3, **fixed).fit(rows, y)
    theirs = splitters.GridSearchCV(plain(**fixed), grid, cv=3, error_score="raise").fit(rows, y)
    assert_same_results(ours, theirs)
    np.testing.assert_array_equal(
        ours.predict(rows[:9]), plain(**ours.best_params_, **fixed).fit(rows, y).predict(rows[:9])
    )


@pytest.mark.parametrize(
    ("is_classifier", "scoring"),
    [
        (True, "neg_log_loss"),
        (True, ["accuracy", "f1_macro"]),
        (False, {"a": "neg_mean_absolute_error", "b": "neg_root_mean_squared_error"}),
        (False, lambda model, X, y, sample_weight: -np.abs(model.predict(X[:3]) - y[:3]).max()),
    ],
)
@pytest.mark.filterwarnings("ignore:The scoring")
def test_any_scoring_with_sample_weights(is_classifier, scoring):
    rows, y, grid = problem("tied", is_classifier)
    tuned, plain = estimator_classes(is_classifier)
    grid = grid | {"weights": ["uniform", "rank"]}
    sample_weight = np.random.default_rng(0).choice([0, 1, 2.5], len(y))
    arguments = {"cv": splitters.ShuffleSplit(2, test_size=0.4, random_state=0), "scoring": scoring}
    arguments["refit"] = list(scoring)[1] if isinstance(scoring, list | dict) else True
    ours = tuned(**grid, **arguments).fit(rows, y, sample_weight)
    theirs = splitters.GridSearchCV(plain(), grid, **arguments, error_score="raise")
    assert_same_results(ours, theirs.fit(rows, y, sample_weight=sample_weight))


@pytest.mark.parametrize("is_classifier", [True, pytest.param(False, marks=pytest.mark.simd)])
@pytest.mark.parametrize("name", ["tied", "no overlap"])
def test_leaving_one_out_equals_refitting_without_it(name, is_classifier):
    rows, y, grid = problem(name, is_classifier)
    tuned, plain = estimator_classes(is_classifier)
    rows = rows[:24]
    y = y[:24]
    grid = grid | {"weights": ["uniform", "distance", "gaussian"]}
    fixed, scoring = (
        ({"class_weight": "balanced"}, None) if is_classifier else ({}, "neg_mean_squared_error")
    )
    results = tuned(**grid, scoring=scoring, **fixed).fit(rows, y).cv_results_
    for parameters, score in zip(results["params"], results["mean_test_score"], strict=True):
        predictions = splitters.cross_val_predict(
            plain(**parameters, **fixed), rows, y, cv=splitters.LeaveOneOut()
        )
        assert score == pytest.approx(
            np.mean(predictions == y) if is_classifier else -mean_squared_error(y, predictions)
        )


@pytest.mark.parametrize("scoring", ["accuracy", "balanced_accuracy"])
def test_one_search_for_each_metric_and_fold(monkeypatch, scoring):
    rows, y, grid = problem("plain", True)
    searches = []
    find = Snapshot.find
    monkeypatch.setattr(Snapshot, "find", lambda *arguments: searches.append(1) or find(*arguments))
    nk.KNeighborsClassifierCV(**grid, cv=4, scoring=scoring).fit(rows, y)
    assert len(searches) == 2 * 4


def test_several_outputs_and_precomputed_distances():
    rows, y, _ = problem("plain", False)
    matrix = pairwise_distances(rows)
    targets = np.column_stack([y, y**2])
    grid = {"n_neighbors": [2, 5]}
    ours = nk.KNeighborsRegressorCV(**grid, weights="uniform", metric="precomputed", cv=3).fit(
        matrix, targets
    )
    theirs = splitters.GridSearchCV(nk.KNeighborsRegressor(), grid, cv=3).fit(rows, targets)
    np.testing.assert_allclose(
        ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"]
    )


@pytest.mark.parametrize("cv", [None, 3, 0.3, splitters.LeaveOneGroupOut()])
def test_groups_are_held_out_whole(cv):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 4)
    rows = rng.normal(size=(60, 2))[groups]
    y = rng.integers(0, 2, 60)[groups]
    assert nk.KNeighborsClassifierCV([1]).fit(rows, y).best_score_ == 1
    assert nk.KNeighborsClassifierCV([1], cv=cv).fit(rows, y, groups=groups).best_score_ < 0.8


def test_a_k_beyond_the_rows_scores_nan():
    model = nk.KNeighborsRegressorCV([2, 3, 50], weights="uniform").fit([[0], [1], [2]], [0, 1, 3])
    np.testing.assert_array_equal(
        np.isnan(model.cv_results_["mean_test_score"]), [False, True, True]
    )
    with pytest.raises(ValueError, match="n_samples=2"):
        model.fit([[0], [1]], [0, 1])
    assert model.best_estimator_.n_samples_fit_ == 3


def test_a_fault_is_named_by_its_row_in_the_whole():
    rows = np.where(np.arange(20) == 17, np.nan, 1.0)[:, None]
    with pytest.raises(ValueError, match="row 17"):
        nk.KNeighborsRegressorCV(cv=2).fit(rows, np.arange(20))


def test_a_named_column_of_times_is_no_feature():
    rng = np.random.default_rng(0)
    days = np.datetime64("2024-01-01") + np.repeat(np.arange(60), 4)
    table = pd.DataFrame({"x": rng.normal(size=240), "day": days})
    model = nk.KNeighborsRegressorCV([1, 100], cv=nk.TimeSplit("day"))
    model.fit(table, rng.normal(size=240))
    assert model.feature_names_in_.tolist() == ["x"]
    assert model.predict(table).shape == (240,)


def test_a_time_split_tunes_without_its_test_rows():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(100, 2))
    y = rng.normal(size=100)
    times = rng.permutation(100)
    first = nk.KNeighborsRegressorCV(cv=nk.TimeSplit(times)).fit(rows, y)
    second = nk.KNeighborsRegressorCV(cv=nk.TimeSplit()).fit(
        rows, y + 9 * (times >= 80), groups=times
    )
    np.testing.assert_array_equal(
        first.cv_results_["mean_test_score"], second.cv_results_["mean_test_score"]
    )
    older = nk.KNeighborsRegressor(**first.best_params_).fit(rows[times < 80], y[times < 80])
    assert first.test_score_ == pytest.approx(older.score(rows[times >= 80], y[times >= 80]))


@pytest.mark.parametrize(
    "cv", [None, splitters.RepeatedKFold(n_splits=2, n_repeats=2, random_state=1), nk.TimeSplit()]
)
def test_saving(tmp_path, cv):
    rows, y, _ = problem("plain", True)
    model = nk.KNeighborsClassifierCV(range(1, 6), cv=cv).fit(rows, y)
    nk.save(model, tmp_path / "model.nk")
    loaded = nk.load(tmp_path / "model.nk")
    np.testing.assert_array_equal(loaded.predict_proba(rows), model.predict_proba(rows))
    assert (loaded.best_params_, repr(loaded.cv)) == (model.best_params_, repr(cv))


def test_a_scoring_function_may_use_the_whole_estimator():
    rows = np.random.default_rng(0).random((40, 2))
    y = rows[:, 0] > 0.5

    def scoring(model, X, truth):
        on_other_rows = model.predict_proba(rows[:5] / 2)[:, 1].sum()
        return (
            model.score(X, truth) - model.n_neighbors + on_other_rows + model.kneighbors(X)[0].sum()
        )

    ours = nk.KNeighborsClassifierCV([1, 4], weights="distance", cv=2, scoring=scoring).fit(rows, y)
    plain = nk.KNeighborsClassifier(weights="distance")
    theirs = splitters.GridSearchCV(plain, {"n_neighbors": [1, 4]}, cv=2, scoring=scoring).fit(
        rows, y
    )
    np.testing.assert_allclose(*(one.cv_results_["mean_test_score"] for one in (ours, theirs)))


def test_a_scoring_function_that_abstains_also_leaves_each_row_out():
    rng = np.random.default_rng(0)
    rows, y = rng.random((60, 2)), rng.integers(0, 3, 60)

    def scoring(model, X, truth):
        return np.mean(model.predict_or_abstain(X, 0.0, on_far_out=False) == truth)

    model = nk.KNeighborsClassifierCV(1, weights="uniform", scoring=scoring).fit(rows, y)
    assert model.best_score_ == nk.KNeighborsClassifier(1).fit(rows, y).score(None, y)
