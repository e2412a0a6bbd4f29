"""Each diagnostic meets a case whose answer is known in closed form."""

import math

import numpy as np
import pytest
from sample_tables import customers, tiers
from samples import documents, two_gaussians
from scipy.stats import norm
from sklearn.tree import DecisionTreeClassifier

from nearkin import AutoOutlierDetector, diagnostics, evaluate


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_spread_of_gaussian_and_uniform_distances(rng):
    data, uniform = diagnostics.concentration(rng.normal(size=(3000, 200)))
    assert data.spread == pytest.approx(math.sqrt(1 / 400), rel=0.06)
    assert uniform.spread == pytest.approx(math.sqrt(7 / 20 / 200), rel=0.06)


def test_contrast_on_a_circle():
    angles = np.arange(100) * 2 * np.pi / 100
    on_circle = diagnostics.concentration(np.column_stack([np.cos(angles), np.sin(angles)])).data
    assert on_circle.contrast == pytest.approx(1 / math.sin(math.pi / 100) - 1)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_curved_manifold_of_five_dimensions_in_a_hundred_columns(rng, metric):
    angles = rng.uniform(0, 2 * np.pi, (8000, 5))
    rows = (
        np.hstack([np.cos(angles), np.sin(angles)]) @ np.linalg.qr(rng.normal(size=(100, 10)))[0].T
    )
    assert diagnostics.intrinsic_dimension(np.vstack([rows, rows[:3000]]), metric) == pytest.approx(
        5, abs=0.3
    )


def test_hubness_on_a_line(rng):
    # A row is the nearest of 0, 1 or 2 others, with the probabilities 1/4, 1/2 and 1/4.
    on_line = diagnostics.hubness(rng.random((5000, 1)), k=1)
    assert on_line.never == pytest.approx(0.25, abs=0.02)
    assert abs(on_line.skewness) < 0.05


def test_the_center_of_a_star_is_a_hub():
    star = diagnostics.hubness(np.vstack([np.eye(50), np.zeros(50)]), k=1)
    assert (star.hubs[0], star.counts[0]) == (50, 50)
    assert star.skewness > 6


@pytest.mark.parametrize("gap", [1, 2, 4])
def test_the_bayes_error_of_two_gaussians_is_within_the_bounds(rng, gap):
    lower, upper = diagnostics.bayes_error_bounds(*two_gaussians(rng, 20_000, gap))
    assert lower < norm.cdf(-gap / 2) < upper < 2.2 * lower


def test_overlap_is_the_prior_where_classes_coincide(rng):
    labels = rng.choice(list("abc"), 9000, p=[0.2, 0.3, 0.5])
    found = diagnostics.class_overlap(rng.random((9000, 2)) + 5 * (labels == "c")[:, None], labels)
    np.testing.assert_allclose(found.shares, [[0.4, 0.6, 0], [0.4, 0.6, 0], [0, 0, 1]], atol=0.02)
    assert found.overall == pytest.approx(0.24, abs=0.02)


def test_variance_is_the_noise_over_k_and_bias_and_variance_add_up(rng):
    found = diagnostics.bias_variance(
        rng.random((30_000, 2)),
        2 * rng.normal(size=30_000),
        ks=[1, 4, 16],
        train_size=400,
        n_resamples=50,
    )
    np.testing.assert_allclose(found.variance, 4 / found.ks, rtol=0.08)
    np.testing.assert_allclose(found.bias, 4, rtol=0.12)
    np.testing.assert_allclose(found.bias + found.variance, found.error)


def test_bias_when_every_row_is_a_neighbor(rng):
    rows = rng.random((9000, 1))
    assert diagnostics.bias_variance(
        rows, rows[:, 0], ks=[300], train_size=300
    ).bias == pytest.approx(1 / 12, rel=0.1)


def test_training_and_validation_error_on_noise(rng):
    curve = diagnostics.validation_curve(
        rng.random((3000, 2)), rng.normal(size=3000), ks=[1, 2, 5, 100]
    )
    np.testing.assert_allclose(curve.training, 1 - 1 / curve.ks, atol=0.07)
    np.testing.assert_allclose(curve.validation, 1 + 1 / curve.ks, rtol=0.08)
    assert (curve.best_k, curve.good_range) == (100, (100, 100))


def test_the_learning_curve_of_a_line(rng):
    rows = rng.random((12_000, 1))
    curve = diagnostics.learning_curve(rows, rows[:, 0], k=1)
    np.testing.assert_allclose(curve.errors * 2 * curve.sizes**2, 1, atol=0.35)


def test_flipped_labels_are_the_only_suspects(rng):
    rows, labels = two_gaussians(rng, 500, 12)
    labels[[5, 77]] = 1 - labels[[5, 77]]
    found = diagnostics.suspect_labels(rows, labels)
    assert sorted(found.rows) == [5, 77]
    assert (found.suggested != found.targets).all()


def test_a_planted_value_is_the_first_suspect(rng):
    rows, _ = two_gaussians(rng, 2000, 12)
    targets = rows[:, 1].copy()
    targets[9] += 50
    assert diagnostics.suspect_labels(rows, targets).rows[0] == 9


def test_a_value_is_judged_by_the_errors_at_its_own_level(rng):
    sizes = rng.uniform(0, 6, (5000, 1))
    prices = np.exp(sizes[:, 0] + rng.normal(0, 0.1, 5000))
    cheapest = np.argsort(sizes[:, 0])[:3]  # They are each other's neighbours too.
    prices[cheapest] *= 10
    found = diagnostics.suspect_labels(sizes, prices)
    assert set(found.rows[:3]) == set(cheapest)
    assert found.scores[3] < 6


def test_the_counts_among_mostly_zeros_are_not_all_suspects(rng):
    counts = rng.poisson(0.08, 3000).astype(float)
    counts[7] = 12
    found = diagnostics.suspect_labels(rng.random((3000, 2)), counts, task="regression")
    assert found.rows[0] == 7
    assert len(found.rows) < 0.1 * np.count_nonzero(counts)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_every_row_of_a_large_table_is_checked(rng, task):
    rows, labels = two_gaussians(rng, 120_000, 14)
    flipped = np.arange(0, 120_000, 4001)
    labels[flipped] = 1 - labels[flipped]
    found = diagnostics.suspect_labels(rows, labels, "euclidean", task=task)
    assert (found.n_checked, sorted(found.rows)) == (120_000, list(flipped))
    for metric in None, "euclidean":
        found = diagnostics.suspect_labels(rows[:99], labels[:99], metric, task=task, max_rows=1)
        assert found.n_checked == 1


def test_the_best_possible_error_is_not_above_that_of_the_model(rng):
    rows = rng.normal(size=(400, 31))
    labels = rows[:, 0] > 0
    evaluation = evaluate(DecisionTreeClassifier(max_depth=1), rows, labels)
    error = 1 - evaluation.scores["accuracy"]
    assert diagnostics.bayes_error_bounds(rows, labels).lower > 0.1 > error
    lower, upper = diagnostics.diagnose(rows, labels, evaluation=evaluation).bayes_error_bounds
    assert lower <= upper == error


@pytest.mark.parametrize("metric", [None, "manhattan"])
def test_a_planted_outlier_comes_first(rng, metric):
    rows, _ = two_gaussians(rng, 25_000, 12)
    rows[123] = 6, 30
    found = diagnostics.outliers(rows, metric)
    assert (found.rows[0], found.n_checked) == (123, 25_000)
    rows[::50, 1] = np.arange(100, 600)
    found = diagnostics.outliers(rows, metric, max_rows=500)
    assert (found.rows[0] % 50, found.n_checked) == (0, 500)


def test_the_outliers_of_a_table_are_the_detectors():
    X, _ = customers(300)
    X.loc[X.index[5], "income"] = 1e9
    detector = AutoOutlierDetector()
    expected = np.flatnonzero(detector.fit_predict(X) == -1)
    found = diagnostics.diagnose(X).outliers
    assert (found.rows[0], sorted(found.rows)) == (5, list(expected))
    np.testing.assert_array_equal(found.scores, detector.scores_[found.rows])


@pytest.mark.parametrize(
    ("make_y", "phrase"),
    [
        (lambda rows, noise: rows[:, 0] + noise > 0, "does about as well"),
        (lambda rows, noise: rows.prod(axis=1) > 0, "0.693) and a linear model"),
        (lambda rows, noise: noise, "no reliable signal"),
    ],
    ids=["linear", "xor", "noise"],
)
def test_verdicts(rng, make_y, phrase):
    rows = rng.normal(size=(600, 2))
    y = make_y(rows, rng.normal(size=600))
    assert phrase in " ".join(diagnostics.diagnose(rows, y).verdict)


@pytest.mark.usefixtures("quick_tuning")
def test_a_diagnosis_ignores_row_order():
    X, spend = customers(150)
    y = tiers(spend)
    assert repr(diagnostics.diagnose(X, y)) == repr(diagnostics.diagnose(X[::-1], y[::-1]))


@pytest.mark.parametrize(
    ("make_rows", "metric"),
    [
        (lambda rng: documents(rng, 40, 90, 4), "cosine"),
        (lambda rng: np.ones((40, 2)), "euclidean"),
        (lambda rng: rng.random((6, 1)), "manhattan"),
    ],
    ids=["sparse", "identical", "few"],
)
@pytest.mark.usefixtures("quick_tuning")
def test_unusual_rows_are_diagnosed(rng, make_rows, metric):
    rows = make_rows(rng)
    assert "intrinsic" in repr(diagnostics.diagnose(rows, np.arange(rows.shape[0]) % 2, metric))
