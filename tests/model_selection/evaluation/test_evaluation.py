"""`evaluate` reports scikit-learn's scores of rows that nothing was chosen on."""

from typing import ClassVar
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sample_tables import customers, reviews, tiers
from sklearn import metrics
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.datasets import load_diabetes, load_wine
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin as nk
from nearkin.model_selection.evaluation.nested import evaluate_on_fewest_splits


def test_class_scores():
    X, y = load_wine(return_X_y=True)
    cv = KFold(3, shuffle=True, random_state=0)
    model = nk.KNeighborsClassifier(40)
    y = np.array(["c", "a", "b"])[y]
    result = nk.evaluate(model, X, y, cv=cv)
    probabilities = cross_val_predict(model, X, y, cv=cv, method="predict_proba")
    predicted = result.classes[probabilities.argmax(axis=1)]
    assert result.scores == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted),
            "log_loss": -np.log(
                np.maximum(probabilities[y[:, None] == result.classes], 1e-15)
            ).mean(),
            "roc_auc": metrics.roc_auc_score(y, probabilities, multi_class="ovr"),
            "average_precision": metrics.average_precision_score(y, probabilities),
            "brier_score": metrics.brier_score_loss(y, probabilities),
        }
    )
    np.testing.assert_array_equal(result.confusion_matrix, metrics.confusion_matrix(y, predicted))
    precision, recall, _, rows = metrics.precision_recall_fscore_support(y, predicted)
    assert result.per_class["b"] == {
        "precision": precision[1],
        "recall": recall[1],
        "rows": rows[1],
    }
    assert result.baselines["majority"]["accuracy"] < 0.41
    assert result.baselines["linear"]["accuracy"] > 0.95
    assert "balanced accuracy" in repr(result)
    assert not hasattr(model, "classes_")


def test_regression_scores():
    X, y = load_diabetes(return_X_y=True)
    result = nk.evaluate(nk.KNeighborsRegressor(), X, y)
    pair = y[result.rows], result.predictions
    expected = [
        metrics.r2_score(*pair),
        metrics.root_mean_squared_error(*pair),
        metrics.mean_absolute_error(*pair),
    ]
    assert list(result.scores.values()) == pytest.approx(expected)
    assert result.baselines["mean"]["r2"] < 0
    assert result.baselines["linear"]["r2"] > 0.45


def test_scores_and_intervals_ignore_row_order():
    X, y = load_diabetes(return_X_y=True)
    result = nk.evaluate(nk.KNeighborsRegressor(), X, y)
    order = np.argsort(y)
    again = nk.evaluate(nk.KNeighborsRegressor(), X[order], y[order])
    assert again.scores == pytest.approx(result.scores)
    assert again.intervals["r2"] == pytest.approx(result.intervals["r2"])


def test_the_interval_of_independent_rows_is_the_binomial_one():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2))
    y = rng.integers(0, 2, 400)
    low, high = nk.evaluate(nk.KNeighborsClassifier(), X, y).intervals["accuracy"]
    assert high - low == pytest.approx(2 * 1.96 * 0.5 / 20, rel=0.15)


def test_the_interval_widens_for_groups():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2))
    y = rng.integers(0, 2, 400)
    groups = np.repeat(np.arange(40), 10)
    result = nk.evaluate(nk.KNeighborsClassifier(), X[groups], y[groups], groups=groups)
    assert np.diff(result.intervals["accuracy"]) > 0.25
    assert result.scores["accuracy"] < 0.75


def test_tuning_on_noise_scores_as_noise():
    rng = np.random.default_rng(0)
    result = nk.evaluate(
        nk.AutoClassifier(), rng.normal(size=(120, 60)), rng.permutation(120) % 2, cv=3
    )
    assert result.scores["accuracy"] < 0.62


class Spy(RegressorMixin, BaseEstimator):
    seen: ClassVar = []

    def fit(self, X, y, groups=None, time=None):
        self.seen.append((X[:, 0], groups, time))
        return self

    def predict(self, X):
        return np.zeros(len(X))


@pytest.fixture
def keyed_rows():
    """Give rows whose first column is their group or time, with targets and that column."""
    keys = np.random.default_rng(0).integers(0, 20, 100)
    return np.column_stack([keys, np.arange(100)]), np.arange(100.0), keys


def test_the_models_own_tuning_is_told_of_times(keyed_rows):
    X, y, times = keyed_rows
    result = nk.evaluate(Spy(), X, y, time=times)
    train_times, _, given_times = Spy.seen.pop()
    assert train_times.max() < times[result.rows].min()
    np.testing.assert_array_equal(given_times, train_times)


def test_the_models_own_tuning_is_told_of_groups(keyed_rows):
    X, y, groups = keyed_rows
    result = nk.evaluate(Spy(), X, y, groups=groups, cv=0.3)
    train_groups, given_groups, _ = Spy.seen.pop()
    assert not set(train_groups) & set(groups[result.rows])
    assert len(set(given_groups)) == len(set(train_groups))


def test_a_model_that_tunes_by_time_is_evaluated_by_time(keyed_rows):
    X, y, times = keyed_rows
    model = nk.KNeighborsRegressorCV(cv=nk.TimeSplit(times))
    assert "newest" in nk.evaluate(model, X, y).method


@pytest.mark.parametrize("is_auto", [False, True])
def test_a_fitted_model_is_never_scored_on_its_own_rows(is_auto):
    X, spend = customers(200)
    X = X if is_auto else X[["noise", "rate"]]
    y = tiers(spend)
    model = (nk.AutoClassifier() if is_auto else nk.KNeighborsClassifier(1)).fit(X[:150], y[:150])
    result = nk.evaluate(model, X, y, cv="prefit")
    assert list(result.rows) == list(range(150, 200))
    assert "leaving out 150" in result.method
    assert result.scores["accuracy"] == model.score(X[150:], y[150:])
    with pytest.raises(ValueError, match="these very rows"):
        nk.evaluate(model, X[:100], y[:100], cv="prefit")


def test_rows_that_repeat_by_chance_still_count():
    X = np.random.default_rng(0).integers(0, 3, (600, 2))
    model = nk.KNeighborsClassifier().fit(X[:400], X[:400, 0])
    assert len(nk.evaluate(model, X[400:], X[400:, 0], cv="prefit").rows) == 200


def test_a_pipeline_on_a_list_of_texts():
    frame, is_good = reviews(100)
    model = make_pipeline(TfidfVectorizer(), nk.KNeighborsClassifier(metric="cosine"))
    result = nk.evaluate(model, list(frame["review"]), is_good)
    assert result.baselines["linear"]["accuracy"] > 0.7


def test_a_pipeline_that_hides_predict_proba_has_no_log_loss():
    model = make_pipeline(StandardScaler(), RidgeClassifier())
    result = nk.evaluate(model, *load_wine(return_X_y=True))
    assert list(result.scores) == ["accuracy", "balanced_accuracy"]


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), nk.KNeighborsRegressorCV([1, 100], weights="uniform")),
        GridSearchCV(nk.KNeighborsRegressor(), {"n_neighbors": [1, 100]}, cv=GroupKFold(3)),
    ],
    ids=["pipeline", "GridSearchCV"],
)
def test_an_inner_search_keeps_the_groups_of_a_named_column_together(model):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 4)
    table = pd.DataFrame({"x": rng.normal(size=60)[groups], "who": [f"p{one}" for one in groups]})
    result = nk.evaluate(model, table, rng.normal(size=60)[groups], groups="who")
    assert result.scores["r2"] > -0.4  # k=1 would give -1.


@pytest.mark.parametrize(
    ("n_rows", "n_rare", "n_groups", "method", "n_scored"),
    [
        (1200, 600, None, "5 folds", 1200),
        (2400, 1200, None, "2 of 4 folds", 1200),
        (4400, 0, None, "1 of 4 folds", 1100),
        (4400, 1200, None, "1 of 4 folds", 1100),
        (4400, 160, None, "3 of 4 folds", 3300),
        (4400, 40, None, "5 folds", 4400),
        (4400, 0, 100, "5 folds by group", 4400),
        (4400, 0, 2200, "2 of 4 folds by group", 2200),
    ],
)
def test_folds_are_skipped_once_enough_rows_of_each_class_are_scored(
    n_rows, n_rare, n_groups, method, n_scored
):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 2))
    y = rng.permutation(n_rows) < n_rare if n_rare else rng.normal(size=n_rows)
    groups = n_groups and np.arange(n_rows) % n_groups
    model = RidgeClassifier() if n_rare else Ridge()
    result = evaluate_on_fewest_splits(model, X, y, groups, None)
    assert (result.method, len(set(result.rows))) == (method, n_scored)
    if n_groups:
        assert np.isin(groups, groups[result.rows]).sum() == n_scored


def test_a_notebook_shows_a_table_for_each_case_and_labels_stay_text():
    years = np.arange(1950, 2020)[:, None]
    by_case = nk.evaluate(nk.KNeighborsRegressor(2), years, np.arange(70.0))
    labels = np.where(np.arange(70) % 3, "plain", "<b>&</b>")
    marked = nk.evaluate(nk.KNeighborsClassifier(), years, labels, cv=KFold(2))
    assert len(by_case.others) == 1
    assert "average precision for <b>&</b>" in repr(marked)
    for result in by_case, marked:
        page = ElementTree.fromstring(f"<body>{result._repr_html_()}</body>")
        for part, (heading, one) in zip(page, result.by_case(), strict=True):
            assert [[cell.text or "" for cell in row] for row in part.iter("tr")] == one.table()
            assert part.find("p").text.startswith(heading if result.others else "Scored on 70")


def test_time_is_refused_beside_a_prefit_model():
    X = np.arange(40.0)[:, None]
    model = nk.KNeighborsRegressor().fit(X[:20], X[:20, 0])
    with pytest.raises(ValueError, match="do not pass cv"):
        nk.evaluate(model, X[20:], X[20:, 0], cv="prefit", time=X[20:, 0])
