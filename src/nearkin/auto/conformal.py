"""Split conformal prediction, and the smoothing of probabilities, from held-out errors."""

import math
from numbers import Real
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from nearkin._utils.arrays import Floats
from nearkin.storage.objects import stored


def smooth(probabilities: Floats, priors: Floats, smoothing: float) -> Floats:
    """Shrink probabilities towards the class priors, which get the weight `smoothing`."""
    return (1 - smoothing) * probabilities + smoothing * priors


def _choose_smoothing(probabilities: Floats, priors: Floats, sample_weight: Floats) -> float:
    """Give the smoothing that minimises log loss, from the values for each row's true class.

    The loss includes one imaginary row whose class got no vote, so the smoothing is never 0.
    """

    def loss(smoothing: float) -> float:
        logs = np.log(smooth(probabilities, priors, smoothing))
        return float(-np.dot(sample_weight / sample_weight.mean(), logs) - math.log(smoothing))

    return float(minimize_scalar(loss, bounds=(1e-6, 1), method="bounded").x)


@stored
class ConformalScores(NamedTuple):
    """The nonconformity scores of the held-out rows, and what else was measured on those rows."""

    # Ascending: 1 − the true class's probability, or |residual| / `residual_scales`.
    scores: Floats
    smoothing: float = 0.0  # For classification.
    median_variance: float = 0.0  # For regression: the median local variance.
    # Ascending. If set, novelty is judged against these, and not the training rows' own distances.
    held_out_nn_distances: Floats | None = None

    @classmethod
    def for_classification(
        cls, probabilities: Floats, priors: Floats, sample_weight: Floats
    ) -> "ConformalScores":
        """Score rows by the unsmoothed probability and the prior of their true classes."""
        smoothing = _choose_smoothing(probabilities, priors, sample_weight)
        return cls(np.sort(1 - smooth(probabilities, priors, smoothing)), smoothing)

    @classmethod
    def for_regression(cls, residuals: Floats, variances: Floats) -> "ConformalScores":
        """Score rows by their residuals, normalised by the local variances of the target."""
        unscored = cls(np.empty(0), median_variance=float(np.median(variances)) + 1e-12)
        scores = np.abs(residuals) / unscored.residual_scales(variances)
        return unscored._replace(scores=np.sort(scores))

    def residual_scales(self, variances: Floats) -> Floats:
        """Give the expected size of a residual, which is above 0 even if the neighbours agree."""
        # Part of the model file format: the stored scores were divided by this.
        return np.sqrt(variances + self.median_variance / 2)

    def quantile(self, coverage: object) -> float:
        """Give the score that a new row stays within, with a probability of at least `coverage`."""
        if not (isinstance(coverage, Real) and 0 < float(coverage) < 1):
            raise ValueError(
                f"coverage must be a share between 0 and 1, such as 0.9; got {coverage!r}."
            )
        rank = math.ceil((len(self.scores) + 1) * float(coverage) - 1e-9)
        if rank > len(self.scores):
            return math.inf
        return float(self.scores[max(rank, 1) - 1])
