"""Split conformal prediction, and the smoothing of probabilities, from held-out errors."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from nearkin._utils.arrays import Floats
from nearkin._utils.messages import option
from nearkin.auto.uncertainty.horizon import NO_GROWTH, Growth
from nearkin.auto.uncertainty.intervals import UNBOUNDED, Bounds
from nearkin.auto.uncertainty.spread import NO_EXPONENTS, Exponents, log_factors, power_law
from nearkin.storage.objects import stored

_RANK_TOLERANCE = 1e-9


def check_coverage(coverage: object) -> float:
    """Refuse a conformal level that is not strictly between 0 and 1."""
    if not (isinstance(coverage, Real) and 0 < float(coverage) < 1):
        raise ValueError(
            f"{option('coverage')} must be a share between 0 and 1, such as 0.9; got {coverage!r}."
        )
    return float(coverage)


def smooth(probabilities: Floats, priors: Floats, smoothing: float) -> Floats:
    """Shrink probabilities towards the class priors, which get the weight `smoothing`."""
    return (1 - smoothing) * probabilities + smoothing * priors


def choose_smoothing(probabilities: Floats, priors: Floats, sample_weight: Floats) -> float:
    """Give the smoothing that minimises log loss, from the values for each row's true class.

    The loss includes one imaginary row whose class got no vote, so the smoothing is never 0.
    """

    def loss(smoothing: float) -> float:
        logs = np.log(smooth(probabilities, priors, smoothing))
        return float(-np.dot(sample_weight / sample_weight.mean(), logs) - math.log(smoothing))

    return float(minimize_scalar(loss, bounds=(1e-6, 1), method="bounded").x)


def _quantile(scores: Floats, level: float) -> float:
    """Give the sorted score that a new row stays within, with a probability of at least `level`."""
    rank = max(math.ceil((len(scores) + 1) * level - _RANK_TOLERANCE), 1)
    return float(scores[rank - 1]) if rank <= len(scores) else math.inf


@stored
class ConformalScores(NamedTuple):
    """The nonconformity scores of some held-out rows, and what else was measured on those rows.

    It holds for queries that are like those rows. `calibration.py` makes it.
    """

    # Ascending. They serve wherever `class_scores` or `signed_scores` has no answer.
    scores: Floats
    smoothing: float = 0.0  # For classification.
    median_variance: float = 0.0  # For regression: the median local variance.
    # Ascending. If set, novelty is judged against these, and not the training rows' own distances.
    held_out_nn_distances: Floats | None = None
    # By label, ascending: 1 − the class's probability, in the rows of that class.
    class_scores: Mapping[Any, Floats] = {}
    # Ascending: residual / the spread on its side. `scores` holds their absolute values.
    signed_scores: Floats | tuple[()] = ()
    exponents_below: Exponents = NO_EXPONENTS
    exponents_above: Exponents = NO_EXPONENTS
    # In standard scores. The exponents were fitted with these, so they outlast a lifted bound.
    spread_bounds: Bounds = UNBOUNDED
    growth: Growth = NO_GROWTH  # Of the spreads, for rows that were held out by time.
    slopes: Mapping[str, float] = {}  # Likewise: by column, in standard scores of the target.
    # For queries of each case in `cases.py` but the familiar one, if the model tells them apart.
    by_case: Mapping[int, "ConformalScores"] = {}

    def max_class_scores(self, labels: NDArray[Any], coverage: float) -> Floats:
        """Give the score up to which each class is in a set (Mondrian conformal prediction)."""
        by_class = [self.class_scores.get(label, self.scores) for label in labels.tolist()]
        return np.array([_quantile(scores, coverage) for scores in by_class])

    def keeping_classes(self, labels: NDArray[Any]) -> "ConformalScores":
        """Drop the scores, and the label, of every other class."""
        kept = [label for label in labels.tolist() if label in self.class_scores]
        return self._replace(
            class_scores={label: self.class_scores[label] for label in kept},
            by_case={case: one.keeping_classes(labels) for case, one in self.by_case.items()},
        )

    def residual_scales(self, variances: Floats) -> Floats:
        """Give a first guess at a residual's size, which is above 0 even if neighbours agree."""
        # Part of the model file format: the stored scores were divided by this.
        return np.sqrt(variances + self.median_variance / 2)

    def spreads(self, predictions: Floats, variances: Floats) -> tuple[Floats, Floats]:
        """Give the relative size of residuals below, and above, predicted standard scores."""
        scales = self.residual_scales(variances)
        logs = log_factors(scales, predictions, self.spread_bounds)
        below = scales * power_law(logs, self.exponents_below)
        above = scales * power_law(logs, self.exponents_above)
        return below, above

    def signed_quantile(self, level: float) -> float:
        """Give a quantile of the signed scores, rounded away from their median."""
        signed = np.asarray(self.signed_scores)
        if level >= 0.5:
            quantile = _quantile(signed, level)
        else:
            quantile = -_quantile(-signed[::-1], 1 - level)
        if math.isfinite(quantile):
            return quantile
        # Too few rows to tell this side from the other, so the two are taken to be alike.
        return float(np.sign(level - 0.5)) * _quantile(self.scores, abs(2 * level - 1))
