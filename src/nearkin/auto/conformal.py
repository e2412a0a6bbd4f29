"""Smoothed probabilities and conformal bounds, from the errors on held-out rows."""

import math
from numbers import Real
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from nearkin._utils.arrays import Floats
from nearkin.storage.objects import stored


def choose_smoothing(truths: Floats, priors: Floats, sample_weight: Floats) -> float:
    """Give the prior's share that minimises log loss, from what each gave the true classes.

    One more row counts as having had no vote for its class, so no class is ever impossible.
    """

    def loss(share: float) -> float:
        blended = (1 - share) * truths + share * priors
        return float(
            -np.dot(sample_weight / sample_weight.mean(), np.log(blended)) - math.log(share)
        )

    return float(minimize_scalar(loss, bounds=(1e-6, 1), method="bounded").x)


@stored
class ConformalScores(NamedTuple):
    """How wrong the blend was on each held-out row."""

    scores: Floats  # Ascending: 1 less the true class's probability, or a miss over its scale.
    smoothing: float = 0.0  # For classes.
    typical_variance: float = 0.0  # For amounts.
    # Ascending: each one's distance to its nearest row, where fitted rows' own would mislead.
    isolations: Floats | None = None

    @classmethod
    def for_classes(
        cls, truths: Floats, priors: Floats, sample_weight: Floats
    ) -> "ConformalScores":
        """Calibrate on the shares that the vote and the prior gave to the true classes."""
        share = choose_smoothing(truths, priors, sample_weight)
        return cls(np.sort(1 - ((1 - share) * truths + share * priors)), share)

    @classmethod
    def for_amounts(cls, misses: Floats, variances: Floats) -> "ConformalScores":
        """Calibrate on the misses, and on the targets' variance around each row."""
        scaling = cls(misses, typical_variance=float(np.median(variances)) + 1e-12)
        return scaling._replace(scores=np.sort(np.abs(misses) / scaling.scales(variances)))

    def scales(self, variances: Floats) -> Floats:
        """Give the unit of a miss; a few neighbours that agree are not wholly trusted."""
        return np.sqrt(variances + self.typical_variance / 2)

    def bound(self, coverage: object) -> float:
        """Give the score that a new row stays within, with at least that probability."""
        if not (isinstance(coverage, Real) and 0 < float(coverage) < 1):
            raise ValueError(
                f"coverage must be a share between 0 and 1, such as 0.9; got {coverage!r}."
            )
        rank = math.ceil((len(self.scores) + 1) * float(coverage) - 1e-9)
        return float(self.scores[max(rank, 1) - 1]) if rank <= len(self.scores) else math.inf
