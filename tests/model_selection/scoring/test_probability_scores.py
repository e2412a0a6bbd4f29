"""The scores of probabilities, and those asked for by name, equal scikit-learn's."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import KFold, cross_val_predict

import nearkin as nk
from nearkin.model_selection.scoring import predictions as stored_predictions
from nearkin.model_selection.scoring.predictions import EncodedTargets, Predictions
from nearkin.model_selection.scoring.probability_scores import Ranking, probability_terms

CV = KFold(3)  # Not shuffled, so the held-out rows are in their own order.
RNG = np.random.default_rng(0)
IS_RARE = RNG.random(900) < 0.12
X = RNG.normal(size=(900, 2)) + IS_RARE[:, None]
LABELS = np.where(IS_RARE, "bad", "good")
MODEL = nk.KNeighborsClassifier(15)  # Its probabilities tie.


@pytest.fixture(scope="module")
def result():
    return nk.evaluate(MODEL, X, LABELS, cv=CV)


@pytest.fixture(scope="module")
def risks():
    return cross_val_predict(MODEL, X, LABELS, cv=CV, method="predict_proba")[:, 0]


def test_of_two_named_classes_the_rarer_is_scored(result, risks):
    assert result.positive_class == "bad"
    assert "average precision for bad" in repr(result)
    assert result.scores["roc_auc"] == pytest.approx(metrics.roc_auc_score(IS_RARE, risks))
    expected = metrics.average_precision_score(IS_RARE, risks)
    assert result.scores["average_precision"] == pytest.approx(expected)
    assert result.scores["brier_score"] == pytest.approx(metrics.brier_score_loss(IS_RARE, risks))


def test_the_label_1_is_scored_even_if_it_is_common(risks):
    result = nk.evaluate(MODEL, X, (~IS_RARE).astype(int), cv=CV)
    expected = metrics.average_precision_score(~IS_RARE, (1 - risks).round(9))
    assert result.scores["average_precision"] == pytest.approx(expected)


def test_the_baselines_have_every_score_and_its_interval(result):
    assert result.baselines["majority"]["roc_auc"] == pytest.approx(0.5)
    assert result.baselines["linear"]["roc_auc"] > 0.8
    for baseline, scores in result.baselines.items():
        assert list(scores) == list(result.scores)
        for name, (low, high) in result.baseline_intervals[baseline].items():
            assert low <= scores[name] <= high


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("roc_auc", metrics.roc_auc_score),
        ("average_precision", metrics.average_precision_score),
        ("brier_score", metrics.brier_score_loss),
    ],
)
def test_an_interval_is_that_of_a_plain_bootstrap(result, risks, name, metric):
    resamples = np.random.default_rng(1).integers(0, len(X), (400, len(X)))
    values = [metric(IS_RARE[rows], risks[rows]) for rows in resamples]
    low, high = np.quantile(values, [0.025, 0.975])
    assert result.intervals[name] == pytest.approx((low, high), abs=0.15 * (high - low))


@pytest.mark.parametrize(
    ("method", "metric"),
    [
        (Ranking.roc_auc, metrics.roc_auc_score),
        (Ranking.average_precision, metrics.average_precision_score),
    ],
)
def test_a_rows_influence_is_the_slope_of_the_score_by_its_weight(method, metric):
    is_positive = IS_RARE[:60]
    probabilities = X[:60, 0].round()
    score, influence = method(Ranking.of(probabilities, is_positive))
    nudged = [
        metric(is_positive, probabilities, sample_weight=1 + 1e-6 * row) for row in np.eye(60)
    ]
    assert_allclose(influence, (np.array(nudged) - score) / 1e-6 * 60, atol=1e-4)


def test_a_perfect_auc_on_three_positives_is_uncertain():
    rows = np.append(np.linspace(0, 1, 57), [9, 9.1, 9.2])[:, None]
    result = nk.evaluate(nk.KNeighborsClassifier(1), rows, rows[:, 0] > 5)
    assert result.scores["roc_auc"] == 1
    assert result.intervals["roc_auc"][0] < 0.8


def test_rows_of_one_class_have_no_auc():
    model = nk.KNeighborsClassifier().fit(X[:500], LABELS[:500])
    rows = X[500:][~IS_RARE[500:]]
    result = nk.evaluate(model, rows, ["good"] * len(rows), cv="prefit")
    assert list(result.scores) == ["accuracy", "balanced_accuracy", "log_loss", "brier_score"]


def test_the_calibration_curve():
    model = LogisticRegression()
    risks = cross_val_predict(model, X, IS_RARE, cv=CV, method="predict_proba")[:, 1]
    shares, means = calibration_curve(IS_RARE, risks, n_bins=10, strategy="quantile")
    curve = nk.evaluate(model, X, IS_RARE, cv=CV).calibration_curves[True]
    assert_allclose(curve, np.column_stack([means, shares, np.full(10, 90)]))


def test_the_precision_recall_curve(result, risks):
    precisions, recalls, thresholds = metrics.precision_recall_curve(IS_RARE, risks)
    expected = np.column_stack([precisions[:-1], recalls[:-1], thresholds])
    curve = result.precision_recall_curves["bad"]
    assert_allclose(curve, expected[np.isin(thresholds, risks[IS_RARE])])


def test_a_pickle_keeps_the_curves(result):
    again = pickle.loads(pickle.dumps(result))
    assert again.to_dict() == result.to_dict()
    assert_allclose(again.calibration_curves["bad"], result.calibration_curves["bad"])


def test_memory_does_not_grow_with_rows_times_classes(monkeypatch):
    monkeypatch.setattr(stored_predictions, "_MAX_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(stored_predictions, "_MAX_VALUES_READ", 10_000)
    rng = np.random.default_rng(0)
    truth = EncodedTargets(np.arange(3000) % 300, np.arange(300))
    probabilities = rng.dirichlet(np.ones(300), 3000)
    tracemalloc.start()
    with stored_predictions.probability_store() as store:
        blocks = [
            stored_predictions.StoredProbabilities.write(store, block.T)
            for block in np.split(probabilities, 30)
        ]
        terms = probability_terms(truth, Predictions(truth.values, None, blocks))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < probabilities.nbytes / 8
    expected = metrics.roc_auc_score(truth.values, probabilities, multi_class="ovr")
    assert terms["roc_auc"].mean() == pytest.approx(expected)


def test_a_few_neighbors_among_many_classes():
    y = np.arange(900) % 50
    rows = X + y[:, None]
    probabilities = cross_val_predict(MODEL, rows, y, cv=CV, method="predict_proba")
    scores = nk.evaluate(MODEL, rows, y, cv=CV).scores
    expected = metrics.roc_auc_score(y, probabilities, multi_class="ovr")
    assert scores["roc_auc"] == pytest.approx(expected)
    assert scores["brier_score"] == pytest.approx(metrics.brier_score_loss(y, probabilities))


def test_named_scores_come_first(result):
    named = nk.evaluate(MODEL, X, LABELS, cv=CV, scoring=["f1", "neg_log_loss"])
    assert list(named.scores) == ["f1", "neg_log_loss", *result.scores]
    expected = metrics.f1_score(LABELS, named.predictions, pos_label="bad")
    assert named.scores["f1"] == pytest.approx(expected)
    assert named.intervals["f1"][0] < expected < named.intervals["f1"][1]
    assert named.baselines["majority"]["f1"] == 0
    low, high = result.intervals["log_loss"]
    assert named.intervals["neg_log_loss"] == (-high, -low)
    assert "f1" in repr(named)


def test_a_named_score_of_probabilities():
    y = np.digitize(X[:150, 0] + X[150:300, 0], [-1, 0, 1])
    probabilities = cross_val_predict(MODEL, X[:150], y, cv=CV, method="predict_proba")
    result = nk.evaluate(MODEL, X[:150], y, cv=CV, scoring="top_k_accuracy")
    expected = metrics.top_k_accuracy_score(y, probabilities)
    assert result.scores["top_k_accuracy"] == pytest.approx(expected)


def test_a_named_score_of_a_regressor():
    name = "neg_median_absolute_error"
    result = nk.evaluate(nk.KNeighborsRegressor(), X[:, :1], X[:, 1], cv=CV, scoring=name)
    assert result.scores[name] == pytest.approx(-np.median(np.abs(result.predictions - X[:, 1])))


@pytest.mark.parametrize(
    ("model", "scoring", "message"),
    [
        (MODEL, "auc", "get_scorer_names"),
        (MODEL, "r2", "'r2' does not apply"),
        (RidgeClassifier(), "neg_log_loss", "no probabilities"),
    ],
)
def test_a_score_that_does_not_apply_is_refused(model, scoring, message):
    with pytest.raises(ValueError, match=message):
        nk.evaluate(model, X, LABELS, cv=CV, scoring=scoring)


def test_the_majority_baseline_scores_chance_although_its_guess_differs_by_fold(monkeypatch):
    monkeypatch.setattr("nearkin.model_selection.scoring.bootstrap._N_SCORER_RESAMPLES", 10)
    y = np.repeat(list("abcabc"), [14, 3, 3, 6, 17, 17])
    scoring = ["roc_auc_ovo", "roc_auc_ovr_weighted"]
    result = nk.evaluate(MODEL, X[:60], y, cv=CV, scoring=scoring)
    majority = result.baselines["majority"]
    for name in "roc_auc", *scoring:
        assert majority[name] == pytest.approx(0.5)
    assert majority["average_precision"] == pytest.approx(1 / 3)
    assert majority["balanced_accuracy"] == pytest.approx(1 / 3)
    # The other scores are still those of each fold's own training rows.
    shares = cross_val_predict(DummyClassifier(), X[:60], y, cv=CV, method="predict_proba")
    assert majority["log_loss"] == pytest.approx(metrics.log_loss(y, shares))
    guesses = result.classes[shares.argmax(axis=1)]
    assert majority["accuracy"] == pytest.approx(metrics.accuracy_score(y, guesses))
