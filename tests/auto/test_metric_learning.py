"""The parts of tuning equal plain float64 versions of them."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax
from sklearn.linear_model import Ridge

from nearkin.auto.metric.nca import RowBatch, gradient
from nearkin.auto.metric.ridge import fit_ridges
from nearkin.auto.selection import greedy_ensemble_selection


def soft_loss(left, right, log_weights, anchors, references, p, mean_square):
    gaps = np.abs(left[:, :, None] - right[:, None]) ** p
    unlike = (anchors.levels[:, :, None] != references.levels[:, None]) * np.exp(p * log_weights)[
        :, None, None
    ]
    logits = -((gaps.sum(axis=0) + unlike.sum(axis=0)) ** (1 / p)) + np.log(
        references.sample_weight
    )
    shares = softmax(np.where(anchors.units[:, None] == references.units, -np.inf, logits), axis=1)
    if mean_square:
        misses = shares @ references.targets - anchors.targets
        losses = 9 * np.sqrt(1 + misses**2 / (9 * (mean_square + 1e-4)))
    else:
        losses = -np.log(
            (shares * (anchors.targets[:, None] == references.targets)).sum(axis=1) + 0.02
        )
    return np.average(losses, weights=anchors.sample_weight)


@pytest.mark.simd
@pytest.mark.parametrize("is_regression", [False, True])
@pytest.mark.parametrize("p", [1, 2])
def test_the_gradient_equals_finite_differences(p, is_regression):
    rng = np.random.default_rng(0)

    def side(n_rows):
        parts = (
            rng.normal(size=(4, n_rows)),
            rng.integers(0, 3, (2, n_rows)),
            rng.integers(0, 3, n_rows),
            rng.uniform(0.2, 1, n_rows),
        )
        return RowBatch(*(part.astype(np.float32) for part in parts), rng.integers(0, 9, n_rows))

    anchors, references, weights = side(8), side(64), np.array([0.7, 1.3], np.float32)
    *found, mean_square = gradient(anchors, references, weights, p, is_regression)
    point = [
        one.astype(float) for one in (anchors.coordinates, references.coordinates, np.log(weights))
    ]
    for values, slopes in zip(point, found, strict=True):
        expected = np.zeros(values.shape)
        for cell in np.ndindex(values.shape):
            for step in 1e-6, -1e-6:
                values[cell] += step
                expected[cell] += soft_loss(*point, anchors, references, p, mean_square) / (
                    2 * step
                )
                values[cell] -= step
        np.testing.assert_allclose(slopes, expected, atol=1e-5)


def test_masked_ridges_equal_scikit_learns():
    rng = np.random.default_rng(0)
    dense, levels = (
        rng.normal(2, 1, (200, 6)),
        sparse.random_array((200, 30), density=0.2, rng=rng, format="csr"),
    )
    targets, masks, penalties = (
        rng.normal(5, 1, (200, 3)),
        rng.random((200, 3)) < 0.7,
        np.array([1, 10, 100.0]),
    )
    single = [one.astype(np.float32) for one in (dense, levels, targets, masks)]
    slopes, whole = (
        np.vstack(fit_ridges(single[:2], *single[2:], penalties)),
        np.hstack([dense, levels.toarray()]),
    )
    for fit, mask in enumerate(masks.T):
        np.testing.assert_allclose(
            slopes[:, fit],
            Ridge(penalties[fit]).fit(whole[mask], targets[mask, fit]).coef_,
            atol=2e-3,
        )


def test_a_blend_cancels_opposite_errors_and_skips_a_bad_model():
    errors = np.array([[1.0, 1], [-2, -2], [9, -9]])
    assert greedy_ensemble_selection(errors @ errors.T, 8) == {0: 2, 1: 1}
