"""A regressor's intervals, quantiles and predictions follow the skew and the bounds of targets."""

import copy
import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import nearkin as nk
from nearkin.auto.uncertainty.conformal import ConformalScores
from nearkin.auto.uncertainty.intervals import find_bounds, fit_exponents

TARGETS = {
    "counts": lambda x, rng: rng.poisson(np.exp(x - 1)),
    "zeros": lambda x, rng: (x + rng.normal(size=len(x)) > 1.2) * rng.lognormal(size=len(x)),
    "prices": lambda x, rng: rng.lognormal(10 + x, 0.5),
    "debts": lambda x, rng: -rng.lognormal(x, 0.5),
    "shares": lambda x, rng: np.clip(rng.normal(0.5 + 0.4 * x, 0.05), 0, 1),
}


def table(name, n_rows, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(n_rows, 2))
    return rows, TARGETS[name](rows[:, 0], rng).astype(float)


@functools.cache
def fitted(name):
    return nk.AutoRegressor(n_jobs=1).fit(*table(name, 1500, seed=0))


@pytest.mark.parametrize("name", TARGETS)
def test_about_a_twentieth_is_missed_on_each_side(name):
    rows, y = table(name, 4000, seed=1)
    low, high = fitted(name).predict_interval(rows).T
    assert np.mean(y < low) == pytest.approx(0.05, abs=0.02)
    assert np.mean(y > high) == pytest.approx(0.05, abs=0.02)


@pytest.mark.parametrize(
    ("name", "lower", "upper"),
    [
        ("counts", 0, math.inf),
        ("zeros", 0, math.inf),
        ("prices", 0, math.inf),
        ("debts", -math.inf, 0),
        ("shares", 0, 1),
    ],
)
def test_nothing_crosses_a_plain_bound(name, lower, upper):
    rows = 2 * table(name, 500, seed=1)[0]
    model = fitted(name)
    answers = np.column_stack([model.predict(rows), model.predict_interval(rows, 0.99)])
    assert lower <= answers.min() <= answers.max() <= upper
    assert model.predict_interval(rows[:1], 0.99999).tolist() == [[lower, upper]]


def test_a_prediction_at_a_bound_is_still_a_weighted_sum_of_targets():
    rows, y = table("shares", 300, seed=0)
    model = nk.AutoRegressor(aggregate="linear", n_neighbors=100).fit(rows, y)
    queries = np.column_stack([np.linspace(-3, 3, 13), np.zeros(13)])
    predictions = model.predict(queries)
    assert (predictions.min(), predictions.max()) == (0, 1)
    explanations = model.explain(queries)
    assert_array_equal([why.prediction for why in explanations], predictions)
    assert_allclose([why.shares @ y[why.ids] for why in explanations], predictions, atol=1e-9)
    assert_allclose([why.shares.sum() for why in explanations], 1)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_an_ordinary_trend_is_followed_beyond_its_targets(noise):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 300)
    y = x + 0.3 + noise * rng.normal(size=300)
    assert y.min() > 0
    model = nk.AutoRegressor().fit(x[:, None], y)
    assert model.predict([[-1]])[0] < y.min() - 0.1
    assert model.predict_interval([[-1]], 0.9999).tolist() == [[-math.inf, math.inf]]


def bounds_around(truth, y):
    return find_bounds(y, truth, y - truth, np.ones(len(y)))


def test_even_spreads_from_zero_are_seldom_taken_for_bounded():
    rng = np.random.default_rng(0)
    n_bounded = 0
    for _ in range(100):
        truth = rng.uniform(0, 10, 200)
        y = truth + rng.normal(0, 0.5, 200)
        n_bounded += bounds_around(truth - y.min(), y - y.min() + 0.01) != (-math.inf, math.inf)
    assert n_bounded <= 3


def test_the_ends_of_a_repeated_grid_are_no_bounds():
    y = np.repeat(np.arange(3.0, 13), 20)
    assert bounds_around(y + np.resize([-1e-7, 1e-7], 200), y) == (-math.inf, math.inf)


def test_ratings_are_bounded_by_their_scale():
    rng = np.random.default_rng(0)
    truth = rng.uniform(1.5, 4.5, 1000)
    assert bounds_around(truth, (truth + rng.normal(size=1000)).round().clip(1, 5)) == (1, 5)


def test_a_cap_at_which_targets_pile_up_is_a_bound():
    y = np.minimum(np.linspace(40, 60, 100), 57)
    assert bounds_around(y, y) == (-math.inf, 57)


def test_shares_that_stop_short_of_0_and_1_are_bounded():
    rng = np.random.default_rng(0)
    truth = rng.uniform(0.1, 0.9, 1000)
    assert bounds_around(truth, rng.beta(5 * truth, 5 * (1 - truth))) == (0, 1)


def test_a_later_target_beyond_a_bound_lifts_it():
    model = copy.copy(fitted("counts")).partial_fit(np.full((300, 2), 0.5), np.full(300, -7))
    assert model.predict([[0.5, 0.5]])[0] == pytest.approx(-7, abs=0.5)


def test_lifting_a_bound_leaves_the_intervals_as_wide():
    rows, _ = table("prices", 50, seed=1)
    model = copy.copy(fitted("prices")).partial_fit([[-50, 50]], [-1])
    expected = fitted("prices").predict_quantiles(rows.clip(-1, 1), [0.95])
    assert_allclose(model.predict_quantiles(rows.clip(-1, 1), [0.95]), expected, rtol=0.02)


def test_a_few_counts_are_bounded_by_zero():
    y = np.array([0.0, 0, 1, 2, 2, 3, 3, 4, 5, 6])
    assert bounds_around(y, y) == (0, math.inf)


def test_quantiles_of_log_normal_prices_are_near_the_true_ones():
    rows = np.clip(table("prices", 300, seed=1)[0], -1.5, 1.5)
    levels = np.array([0.1, 0.5, 0.9])
    expected = np.exp(10 + rows[:, :1] + 0.5 * norm.ppf(levels))
    errors = np.abs(fitted("prices").predict_quantiles(rows, levels) / expected - 1)
    assert np.median(errors, axis=0).max() < 0.12


@pytest.mark.parametrize("n_rows", [3, 12, 200])
def test_quantiles_rise_and_agree_with_intervals(n_rows):
    model = nk.AutoRegressor().fit(*table("prices", n_rows, seed=0))
    rows, _ = table("prices", 20, seed=1)
    quantiles = model.predict_quantiles(rows, np.arange(1, 1000) / 1000)
    assert (quantiles[:, :-1] <= quantiles[:, 1:]).all()
    assert_array_equal(quantiles[:, [49, 949]], model.predict_interval(rows, 0.9))
    assert_array_equal(quantiles[:, [899, 99]], model.predict_quantiles(rows, [0.9, 0.1]))


def test_signed_quantiles_are_order_statistics():
    signed = np.arange(-9.0, 30)
    scores = ConformalScores(np.sort(np.abs(signed)), signed_scores=signed)
    assert [scores.signed_quantile(level) for level in (0.05, 0.5, 0.95)] == [-8, 10, 28]


def test_too_few_rows_for_each_side_give_a_symmetric_interval():
    signed = np.arange(-2.0, 8)
    scores = ConformalScores(np.sort(np.abs(signed)), signed_scores=signed)
    assert [scores.signed_quantile(level) for level in (0.05, 0.95)] == [-7, 7]


def test_a_power_law_is_recovered():
    rng = np.random.default_rng(0)
    logs = rng.normal(size=(5000, 3))
    sizes = 3 * np.exp(logs @ [-0.4, 0.7, 0]) * rng.exponential(size=5000)
    assert fit_exponents(logs, sizes) == pytest.approx([-0.4, 0.7, 0], abs=0.05)


def test_row_order_threads_and_saving_do_not_change_bounded_intervals(tmp_path):
    rows, y = table("counts", 1500, seed=0)
    nk.save(nk.AutoRegressor(n_jobs=2).fit(rows[::-1], y[::-1]), tmp_path / "model.nk")
    expected = fitted("counts").predict_interval(rows[:99] + 0.1)
    assert_array_equal(nk.load(tmp_path / "model.nk").predict_interval(rows[:99] + 0.1), expected)


@pytest.mark.parametrize("quantiles", [0.5, [10, 90], [0.0, 0.5], [np.nan], ["median"], [[0.5]]])
def test_bad_levels_are_refused(quantiles):
    with pytest.raises(ValueError, match="quantiles must be a list of shares"):
        fitted("counts").predict_quantiles([[0, 0]], quantiles)
