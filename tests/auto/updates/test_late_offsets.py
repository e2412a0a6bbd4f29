"""Levels, words and values that come only with `partial_fit`."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nearkin as nk
from nearkin.auto.updates import late_offsets

WORDS = np.array([f"word{number}" for number in range(40)])


def table(n_rows, seed, n_levels=5, **columns):
    rng = np.random.default_rng(seed)
    codes = rng.integers(n_levels, size=n_rows)
    X = pd.DataFrame({"x": rng.normal(size=n_rows), "shop": [f"s{code}" for code in codes]})
    return X.assign(**columns), X["x"].to_numpy() + codes % 3 + rng.normal(0, 0.3, n_rows)


def two_levels(column="shop", values=("north", "south"), n_rows=400, seed=1, **columns):
    X, _ = table(n_rows, seed, **columns)
    return X.assign(**{column: np.resize(values, n_rows)}), np.resize([100.0, -100.0], n_rows)


def sentences(n_rows, seed, last=""):
    words = np.random.default_rng(seed).choice(WORDS, (n_rows, 5))
    return [" ".join([*own, last]) for own in words]


@pytest.fixture(scope="module")
def fitted():
    return nk.AutoRegressor().fit(*table(400, 0))


@pytest.fixture(scope="module")
def extended(fitted):
    return copy.copy(fitted).partial_fit(*two_levels())


@pytest.mark.parametrize("n_levels", [1, 2, 5, 60])
def test_new_levels_get_their_own_targets(n_levels):
    model = nk.AutoRegressor().fit(*table(400, 0, n_levels))
    old, _ = table(50, 3, n_levels)
    before = model.predict(old)
    model.partial_fit(*two_levels())
    queries, truth = two_levels(n_rows=50, seed=2)
    assert_allclose(model.predict(queries), truth, atol=1)
    assert_allclose(model.predict(old), before, atol=0.1)


def test_new_levels_of_a_column_without_weight():
    X, _ = table(400, 0)
    model = nk.AutoRegressor().fit(X, 3 * X["x"])
    assert model.column_weights_["shop"] < 0.05
    queries, truth = two_levels(n_rows=50, seed=2)
    assert_allclose(model.partial_fit(*two_levels()).predict(queries), truth, atol=1)


def test_a_new_level_keeps_the_effect_of_the_other_columns(fitted):
    X, _ = table(400, 1, shop="north")
    model = copy.copy(fitted).partial_fit(X[:300], X["x"][:300] + 6)
    assert np.abs(model.predict(X[300:]) - X["x"][300:] - 6).mean() < 0.15


@pytest.mark.parametrize("labels", [("high", "low"), ("new", "newer")])
def test_a_classifier_learns_new_levels(labels):
    X, y = table(400, 0)
    model = nk.AutoClassifier().fit(X, np.where(y > 1, "high", "low"))
    model.partial_fit(two_levels()[0], np.resize(labels, 400))
    assert (
        model.predict(two_levels(n_rows=100, seed=2)[0]) == np.resize(labels, 100)
    ).mean() > 0.95


def test_levels_that_come_a_row_at_a_time_move_the_rows_seldom(fitted, monkeypatch):
    moves = []
    move = late_offsets.with_moved_rows
    monkeypatch.setattr(late_offsets, "with_moved_rows", lambda *it: moves.append(1) or move(*it))
    model = copy.copy(fitted)
    X, y = two_levels(n_rows=300)
    for row in range(300):
        model.partial_fit(X[row : row + 1], y[row : row + 1])
    queries, truth = two_levels(n_rows=50, seed=2)
    assert_allclose(model.predict(queries), truth, atol=1)
    assert 0 < len(moves) / len(model._output().members) < 25


def test_a_later_level_joins_the_earlier_ones(extended):
    model = copy.copy(extended).partial_fit(table(200, 4, shop="west")[0], np.full(200, 40.0))
    queries, _ = two_levels(values=("north", "south", "west"), n_rows=30, seed=2)
    assert_allclose(model.predict(queries), [100, -100, 40] * 10, atol=1)


def test_new_levels_without_an_effect_change_no_distance():
    X, y = table(600, 0, 1)
    X["shop"] = np.resize(["a", "b", "c"], 600)
    model = nk.AutoRegressor().fit(X[:400], y[:400])
    model.partial_fit(X[400:].assign(shop=np.resize(["d", "e"], 200)), y[400:])
    assert model._output().schema.late_encodings["shop"].offsets.shape == (2, 0)


@pytest.mark.parametrize("columns", [["note"], ["x", "note"]])
def test_new_words_are_learned(columns):
    X, y = table(300, 0, note=sentences(300, 0))
    model = nk.AutoRegressor().fit(X[columns], y + 3 * X["note"].str.contains("word1"))
    for word, target in ("superb", 100), ("dire", -100):
        model.partial_fit(table(200, 1, note=sentences(200, 1, word))[0][columns], [target] * 200)
    for word, target in ("superb", 100), ("dire", -100):
        queries, _ = table(30, 2, note=sentences(30, 2, word))
        assert_allclose(model.predict(queries[columns]), target, atol=5)


def test_a_constant_that_becomes_a_number_is_learned():
    model = nk.AutoRegressor().fit(*table(300, 0, dose=0.0))
    old, _ = table(30, 3)
    before = model.predict(old)
    doses = np.random.default_rng(0).uniform(20, 120, 500)
    X, y = table(500, 1, dose=doses)
    model.partial_fit(X[:400], (y + doses)[:400])
    assert np.abs(model.predict(X[400:]) - (y + doses)[400:]).mean() < 3
    assert_allclose(model.predict(old.assign(dose=0)), before, atol=0.1)
    assert_allclose(model.predict(old), before, atol=0.1)
    assert "dose" in model.explain(X[400:401])[0].columns


def test_a_learned_level_is_not_far_out(fitted, extended):
    queries = pd.DataFrame({"x": 0.1, "shop": ["north", "west"]})
    assert fitted.far_out(queries).tolist() == [True, True]
    assert extended.far_out(queries).tolist() == [False, True]


def test_offsets_are_saved_and_pickled(extended, tmp_path):
    nk.save(extended, tmp_path / "model.nk")
    more = table(50, 4, shop="west")[0], np.full(50, 40.0)
    queries, _ = two_levels(values=("north", "south", "west", "s1"), n_rows=40, seed=2)
    expected = copy.copy(extended).partial_fit(*more).predict(queries)
    for loaded in nk.load(tmp_path / "model.nk"), pickle.loads(pickle.dumps(extended)):
        assert_array_equal(loaded.predict(queries), extended.predict(queries))
        assert_array_equal(loaded.partial_fit(*more).predict(queries), expected)


def test_gower_tells_new_levels_apart():
    model = nk.KNeighborsRegressor(metric="gower").fit(*table(400, 0)).partial_fit(*two_levels())
    queries, truth = two_levels(n_rows=50, seed=2)
    assert_allclose(model.predict(queries), truth)
