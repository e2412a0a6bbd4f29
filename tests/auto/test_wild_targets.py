"""A target far beyond all the others spoils nothing else, and a constant one is covered."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nearkin as nk
from nearkin.auto.wild_targets import wild_factors
from nearkin.io.dialect import Dialect
from nearkin.tables.schema import Schema, as_rows
from nearkin.workflow.fitting import Job, fit_file


def sample(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 3))
    return X, 1.5 * X[:, 0] + np.sin(2 * X[:, 1]) + rng.normal(0, 0.3, n_rows)


X, Y = sample(400, 0)
QUERIES, TRUTH = sample(1500, 1)


def with_value(values, rows, value):
    result = np.array(values, float)
    result[rows] = value
    return result


def rmse(model):
    return np.sqrt(np.mean((model.predict(QUERIES) - TRUTH) ** 2))


def coverage(model, queries=QUERIES, truth=TRUTH):
    low, high = model.predict_interval(queries).T
    return np.mean((low <= truth) & (truth <= high))


def found(y, rows=X):
    table = as_rows(rows)
    return list(wild_factors(y, np.ones(len(y)), lambda: Schema.of(table).encode(table)))


@pytest.fixture(scope="module")
def clean():
    return nk.AutoRegressor().fit(X, Y)


@pytest.mark.parametrize("value", [60, 99999, 3.4e38, -1e300])
def test_one_wild_target_leaves_the_other_answers_good(clean, value):
    model = nk.AutoRegressor().fit(X, pd.Series(with_value(Y, 17, value), name="yield"))
    assert rmse(model) < 1.1 * rmse(clean)
    assert coverage(model) > 0.87
    assert model.notes_["yield"].endswith(f": {value:g} in row 17")
    assert np.median(np.abs(model.predict(None) - Y)) < 0.3
    (why,) = model.explain(X[17:18] + 0.01)
    assert why.shares @ why.targets == pytest.approx(why.prediction)
    assert np.ptp(model.predict_interval([[np.nan, *X[17, 1:]]])) < 10


def test_a_wild_target_still_answers_for_its_own_row():
    model = nk.AutoRegressor(n_neighbors=1, aggregate="mean").fit(X, with_value(Y, 17, 99999))
    assert model.predict(X[17:18]) == pytest.approx(99999)


def test_a_wild_target_takes_no_bound_away():
    model = nk.AutoRegressor().fit(X, with_value(np.maximum(Y, 0), 17, -999))
    assert model.predict_interval(QUERIES).min() == 0
    for why in model.explain(X[17] + QUERIES[:5] / 100):
        assert why.shares @ why.targets == pytest.approx(why.prediction, abs=1e-12)


def test_a_wild_target_that_is_added_is_named_until_it_is_forgotten(clean):
    model = copy.copy(clean).partial_fit([[0, 0, 0]], [1e9])
    assert rmse(model) < 1.01 * rmse(clean)
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded.notes_["target"].endswith("1e+09 in row 400")
    assert_array_equal(loaded.predict(QUERIES), model.predict(QUERIES))
    assert loaded.forget([400]).notes_ == {}
    assert_array_equal(loaded.predict_interval(QUERIES), clean.predict_interval(QUERIES))


def test_a_new_regime_gets_its_weight_back(clean):
    model = copy.copy(clean)
    for step in range(8):
        model.partial_fit([[3.5, 3.5, step / 10]], [1000 + step])
        assert step or model.notes_
    assert model.notes_ == {}
    assert_array_equal(model._output().training_set.store.of_ids(model.ids_)[1], 1)


def test_each_of_several_targets_has_its_own_note():
    model = nk.AutoRegressor().fit(X[:60], np.column_stack([Y, with_value(Y, 5, 1e6)])[:60])
    assert list(model.notes_) == ["target 1"]


def test_a_file_names_its_own_row(tmp_path):
    y = with_value(with_value(Y, 17, 99999), 3, np.nan)[:60]
    pd.DataFrame({"x": X[:60, 0], "y": y}).to_csv(tmp_path / "a.csv", index=False)
    fitted = fit_file(tmp_path / "a.csv", Job("y", is_scored=False), Dialect())
    assert "99999 in row 17" in fitted.target_sentence()
    assert "99999 in row 17" in fitted.to_dict()["target_note"]


def test_several_wild_targets_are_found():
    assert found(with_value(Y, [3, 90, 200], [1e4, -999, 1e30])) == [3, 90, 200]
    # A marker is wild even if its rows are adjacent, as those of one outage are.
    assert found(with_value(Y, [5, 6, 7], -999), np.arange(400)[:, None] / 2) == [5, 6, 7]


def test_rows_of_a_rare_kind_are_not_wild():
    y = with_value(Y, [3, 90, 200], [900, 1000, 1100])
    assert found(y) == [3, 90, 200]
    assert found(y, pd.DataFrame({"x": X[:, 0], "is_mansion": y > 100})) == []
    assert found(y, np.column_stack([X, X[:, 0] + y / 10])) == []


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.lognormal(0, 1.5, 400),
        lambda rng: rng.pareto(2, 400),
        lambda rng: rng.standard_t(3, 400),
        lambda rng: rng.poisson(0.2, 400) * 1.0,
        lambda rng: (rng.random(400) < 0.01) * 1.0,
        lambda rng: (rng.random(400) < 0.1) * rng.exponential(1000, 400),
    ],
)
def test_a_heavy_tail_is_seldom_wild(draw):
    assert sum(bool(found(draw(np.random.default_rng(seed)))) for seed in range(200)) <= 3


@pytest.mark.parametrize("value", [0.1, -1e9 / 3])
def test_a_constant_target_is_always_covered(value):
    model = nk.AutoRegressor().fit(X, np.full(len(X), value))
    assert_array_equal(model.predict_interval(QUERIES), value)


def test_a_target_without_noise_is_always_covered():
    values = np.array([0.1, 0.7, 1 / 3])
    levels, asked = (np.digitize(rows[:, :1], [-0.5, 0.5]) for rows in (X, QUERIES))
    model = nk.AutoRegressor().fit(levels, values[levels[:, 0]])
    assert coverage(model, asked, values[asked[:, 0]]) == 1
    assert_allclose(np.diff(model.predict_interval(asked)), 0, atol=1e-9)
