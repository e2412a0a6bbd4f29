"""An Auto classifier that decides by cost, and its evaluation."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin as nk
from nearkin.estimators.decisions import decide

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(500, 2))
GRADES = np.array(["good", "fair", "bad"])[
    np.digitize(ROWS[:, 0] + RNG.normal(size=500), [0.5, 1.7])
]
X, Y, QUERIES, TRUTH = ROWS[:300], GRADES[:300], ROWS[300:], GRADES[300:]
COSTS = {"bad": 10, "fair": 2}


def cheapest(probabilities, classes, costs):
    """Add up the expected cost of each answer, and take the least."""
    expected = [
        sum(
            probabilities[:, at] * costs.get(true, 1)
            for at, true in enumerate(classes)
            if true != said
        )
        for said in classes
    ]
    return np.asarray(classes)[np.argmin(expected, axis=0)]


def mean_cost(truth, predictions, costs=COSTS):
    return np.mean([costs.get(a, 1) * (a != b) for a, b in zip(truth, predictions, strict=True)])


@pytest.fixture(scope="module")
def model():
    return nk.AutoClassifier(costs=COSTS).fit(X, Y)


@pytest.fixture(scope="module")
def without_costs():
    return nk.AutoClassifier().fit(X, Y)


def test_only_the_decision_moves(model, without_costs):
    probabilities = model.predict_proba(QUERIES)
    assert_array_equal(probabilities, without_costs.predict_proba(QUERIES))
    predictions = model.predict(QUERIES)
    assert_array_equal(predictions, cheapest(probabilities, model.classes_, COSTS))
    assert mean_cost(TRUTH, predictions) < 0.8 * mean_cost(TRUTH, without_costs.predict(QUERIES))
    own = cheapest(model.predict_proba(None), model.classes_, COSTS)
    assert_array_equal(model.predict(None), own)


def test_of_equally_costly_classes_the_likelier_wins():
    probabilities = np.array([[0.1, 0.9], [0.5, np.nextafter(0.5, 1)]])
    assert decide(probabilities, np.array([9.0, 1.0])).tolist() == [1, 0]
    assert decide(probabilities, np.array([3.0, 3.0])).tolist() == [1, 1]
    assert decide(probabilities, np.zeros(2)).tolist() == [1, 1]


def test_balanced_costs_follow_the_weights_and_the_edits():
    def check(y, weights):
        costs = {label: 1 / weights[y == label].sum() for label in set(y)}
        expected = cheapest(model.predict_proba(QUERIES), model.classes_, costs)
        assert_array_equal(model.predict(QUERIES), expected)

    weights = np.where(Y == "fair", 3.0, 1.0)
    model = nk.AutoClassifier(costs="balanced").fit(X, Y, weights)
    check(Y, weights)
    model.partial_fit(QUERIES[:9], ["awful"] * 9)
    check(np.append(Y, ["awful"] * 9), np.append(weights, np.ones(9)))
    model.forget(np.flatnonzero(Y == "good")[:150])
    check(np.append(Y, ["awful"] * 9)[model.ids_], np.append(weights, np.ones(9))[model.ids_])


def test_costs_stay_with_their_labels_as_classes_come_and_go(model, tmp_path):
    edited = copy.copy(model).partial_fit(QUERIES[:20], ["awful"] * 20)  # It sorts first.
    edited.forget(np.flatnonzero(Y == "fair"))
    nk.save(edited, tmp_path / "model.nk")
    expected = cheapest(edited.predict_proba(QUERIES), ["awful", "bad", "good"], COSTS)
    for one in edited, nk.load(tmp_path / "model.nk"), pickle.loads(pickle.dumps(edited)):
        assert one.costs == COSTS
        assert_array_equal(one.predict(QUERIES), expected)


def test_a_class_that_comes_later_may_be_declared():
    is_early = Y != "bad"
    model = nk.AutoClassifier(costs=COSTS).partial_fit(X[is_early], Y[is_early], classes=["bad"])
    model.partial_fit(X[~is_early], Y[~is_early])
    expected = cheapest(model.predict_proba(QUERIES), model.classes_, COSTS)
    assert_array_equal(model.predict(QUERIES), expected)


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({"Bad": 2}, "names 'Bad', which is not among the classes 'bad', 'fair', 'good'"),
        ({"bad": -1}, "the cost -1"),
        ({"bad": np.nan}, "the cost nan"),
        ({"bad": "10"}, "the cost '10'"),
        ([1, 2, 3], "must be 'balanced', or a dict"),
        ("auto", "must be 'balanced', or a dict"),
    ],
)
def test_bad_costs_are_refused(costs, message):
    with pytest.raises(ValueError, match=message):
        nk.AutoClassifier(costs=costs).fit(X, Y)
    with pytest.raises(ValueError, match=message):
        nk.evaluate(nk.AutoClassifier(costs=costs), X, Y)


def test_sets_abstentions_and_explanations_go_by_the_decision(model, without_costs):
    predictions, probabilities = model.predict(QUERIES), model.predict_proba(QUERIES)
    pairs = zip(model.predict_set(QUERIES), without_costs.predict_set(QUERIES), strict=True)
    for prediction, (own, others) in zip(predictions, pairs, strict=True):
        assert own[0] == prediction
        assert len(set(own)) == len(own)
        assert set(others[1:]) <= set(own) <= {prediction, *others}

    own = probabilities[np.arange(200), np.searchsorted(model.classes_, predictions)]
    abstaining = model.predict_or_abstain(QUERIES, 0.3, on_far_out=False)
    assert_array_equal(abstaining, np.where(own < 0.3, None, predictions))

    likeliest = without_costs.predict(QUERIES[:40])
    assert (likeliest != predictions[:40]).any()
    for why, said, other in zip(model.explain(QUERIES[:40]), predictions, likeliest, strict=False):
        text = " ".join(why.sentences())
        assert why.prediction == said
        assert (f"missing {said} costs {COSTS.get(said)}, and missing {other}" in text) == (
            said != other
        )
        assert "drawn" not in text


def test_evaluate_gives_the_mean_cost_beside_baselines_that_decide_by_cost(model):
    result = nk.evaluate(model, QUERIES, TRUTH, cv="prefit")
    assert_array_equal(result.predictions, model.predict(QUERIES))
    assert result.scores["mean_cost"] == pytest.approx(mean_cost(TRUTH, result.predictions))
    low, high = result.intervals["mean_cost"]
    assert low < result.scores["mean_cost"] < high
    assert "mean cost" in repr(result)

    constant = min(model.classes_, key=lambda label: mean_cost(Y, [label] * len(Y)))
    assert constant != "good"
    expected = mean_cost(TRUTH, [constant] * 200)
    assert result.baselines["majority"]["mean_cost"] == pytest.approx(expected)
    linear = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, Y)
    said = cheapest(linear.predict_proba(QUERIES), linear.classes_, COSTS)
    assert result.baselines["linear"]["mean_cost"] == pytest.approx(mean_cost(TRUTH, said))


def test_without_costs_there_is_no_mean_cost(without_costs):
    assert "mean_cost" not in nk.evaluate(without_costs, QUERIES, TRUTH, cv="prefit").scores


def test_a_fold_may_lack_a_class_with_a_cost_even_in_a_pipeline():
    y, costs = np.append(Y[:99], "fraud"), COSTS | {"fraud": 50}
    model = make_pipeline(StandardScaler(), nk.AutoClassifier(costs=costs))
    result = nk.evaluate(model, X[:100], y, cv=2)
    expected = mean_cost(result.truth, result.predictions, costs)
    assert result.scores["mean_cost"] == pytest.approx(expected)
    assert model[-1].costs == costs


def test_the_balanced_mean_cost_is_the_balanced_error():
    result = nk.evaluate(nk.AutoClassifier(costs="balanced"), X, Y, cv=2)
    for scores in result.scores, *result.baselines.values():
        assert_allclose(scores["mean_cost"], 1 - scores["balanced_accuracy"])


def test_the_last_known_class_is_chosen_by_cost_too():
    table = pd.DataFrame({"day": np.repeat(np.arange(20), 5), "x": ROWS[:100, 0]})
    y = np.tile(["bad", "good", "good", "good", "good"], 20)
    result = nk.evaluate(nk.AutoClassifier(costs={"bad": 10}), table, y, time="day")
    assert result.baselines["last known"]["mean_cost"] == pytest.approx(0.8)  # Every good row.


def test_a_mean_cost_of_zero_has_an_interval():
    rows = np.arange(60.0)[:, None]
    y = np.where(rows[:, 0] < 30, "good", "bad")
    model = nk.AutoClassifier(costs={"bad": 2}).fit(rows, y)
    result = nk.evaluate(model, [[1.5], [2.5], [57.5], [58.5]], y[[0, 0, -1, -1]], cv="prefit")
    assert result.scores["mean_cost"] == 0 < result.intervals["mean_cost"][1]
