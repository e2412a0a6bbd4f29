"""The parts of tuning equal plain float64 versions of them."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax
from sklearn.linear_model import Ridge

from nearkin.auto.metric.loss import RowBatch, loss_gradient
from nearkin.auto.metric.ridge import fit_ridges
from nearkin.auto.tuning.selection import HeldOutModels, Truth, greedy_ensemble_selection


def plain_loss(left, right, log_mismatches, queries, references, p, running_mse):
    """The loss of `nca`; `running_mse` is 0 for classes."""
    powers = (np.abs(left[:, :, None] - right[:, None]) ** p).sum(axis=0)
    differs = queries.codes[:, :, None] != references.codes[:, None]
    powers += (differs * np.exp(p * log_mismatches)[:, None, None]).sum(axis=0)
    logits = np.log(references.sample_weight) - powers ** (1 / p)
    logits[queries.clusters[:, None] == references.clusters] = -np.inf
    weights = softmax(logits, axis=1)
    if running_mse:
        residuals = weights @ references.targets - queries.targets
        losses = 9 * np.sqrt(1 + residuals**2 / (9 * (running_mse + 1e-4)))
    else:
        is_same_class = queries.targets[:, None] == references.targets
        losses = -np.log((weights * is_same_class).sum(axis=1) + 0.02)
    return np.average(losses, weights=queries.sample_weight)


def random_batch(rng, n_rows):
    return RowBatch(
        coordinates=rng.normal(size=(4, n_rows)).astype(np.float32),
        codes=rng.integers(0, 3, (2, n_rows)).astype(np.float32),
        targets=rng.integers(0, 3, n_rows).astype(np.float32),
        sample_weight=rng.uniform(0.2, 1, n_rows).astype(np.float32),
        clusters=rng.integers(0, 9, n_rows),
    )


@pytest.mark.simd
@pytest.mark.parametrize("is_regression", [False, True])
@pytest.mark.parametrize("p", [1, 2])
def test_the_gradient_equals_finite_differences(p, is_regression):
    rng = np.random.default_rng(0)
    queries = random_batch(rng, 8)
    references = random_batch(rng, 64)
    mismatches = np.array([0.7, 1.3], np.float32)
    *gradients, running_mse = loss_gradient(queries, references, mismatches, p, is_regression)
    variables = [queries.coordinates, references.coordinates, np.log(mismatches)]
    variables = [one.astype(float) for one in variables]
    for variable, gradient in zip(variables, gradients, strict=True):
        expected = np.zeros(variable.shape)
        for cell in np.ndindex(variable.shape):
            for step in 1e-6, -1e-6:
                variable[cell] += step
                loss = plain_loss(*variables, queries, references, p, running_mse)
                expected[cell] += loss / (2 * step)
                variable[cell] -= step
        np.testing.assert_allclose(gradient, expected, atol=1e-5)


@pytest.mark.parametrize("n_sparse", [30, 700, 1100], ids=["primal", "dual", "iterative"])
def test_masked_ridges_equal_scikit_learns(n_sparse, monkeypatch):
    monkeypatch.setattr("nearkin.auto.metric.ridge._TOLERANCE", 1e-9)
    rng = np.random.default_rng(0)
    dense_part = rng.normal(2, 1, (200, 6))
    sparse_part = sparse.random_array((200, n_sparse), density=6 / n_sparse, rng=rng, format="csr")
    targets = rng.normal(5, 1, (200, 3))
    masks = rng.random((200, 3)) < 0.7
    penalties = np.array([1, 10, 100.0])
    parts = [dense_part.astype(np.float32), sparse_part.astype(np.float32)]
    by_part = fit_ridges(parts, targets.astype(np.float32), masks.astype(np.float32), penalties)
    coefficients = np.vstack(by_part)
    design = np.hstack([dense_part, sparse_part.toarray()])
    for fit, mask in enumerate(masks.T):
        expected = Ridge(penalties[fit]).fit(design[mask], targets[mask, fit]).coef_
        np.testing.assert_allclose(coefficients[:, fit], expected, atol=2e-3)


def selected(answers, candidates, search_costs, is_regression=True):
    zeros, answers = np.zeros(len(answers)), np.array(answers)[:, :, None]
    models = HeldOutModels(*map(np.array, (candidates, answers, search_costs)), zeros, zeros)
    truth = Truth(np.full((2, 1), 0.0 if is_regression else 0.5), np.ones(2), is_regression)
    return greedy_ensemble_selection(models, truth, 8, n_rows=10_000)


def test_ensemble_selection_cancels_opposite_errors_and_skips_a_bad_model():
    assert selected([[1.0, 1], [-2, -2], [9, -9]], [0, 1, 2], [0.0] * 3) == {0: 2, 1: 1}


def test_a_small_gain_is_taken_only_from_a_search_that_is_paid_for():
    answers = [[1.0, 0.1], [1, -0.1]]
    assert selected(answers, [0, 0], [50.0, 50]) == {0: 1, 1: 1}
    assert selected(answers, [0, 1], [50.0, 50]) == {0: 1}


def test_classes_are_selected_for_by_log_loss():
    # The first has the lower squared error, and gives one row's class no vote at all.
    assert selected([[1.0, 0], [0.25, 0.25]], [0, 1], [1e4, 1e4], is_regression=False) == {1: 1}
