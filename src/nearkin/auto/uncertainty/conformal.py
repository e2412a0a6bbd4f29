"""Split conformal prediction, and the smoothing of probabilities, from held-out errors."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import ndtri, stdtrit

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.messages import option
from nearkin.auto.uncertainty.intervals import (
    NO_EXPONENTS,
    NO_GROWTH,
    UNBOUNDED,
    Bounds,
    Exponents,
    Growth,
    fit_exponents,
    fit_growth,
    growth_factors,
    log_factors,
    power_law,
    with_either_drift,
)

_RANK_TOLERANCE = 1e-9  # So that a rank that is whole but for rounding is not rounded up.
_MIN_GROUPS_FOR_MARGIN = 3  # With fewer, Student's quantile would make intervals uselessly wide.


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


def conformal_quantile(scores: Floats, level: float) -> float:
    """Give the sorted score that a new row stays within, with a probability of at least `level`."""
    rank = max(math.ceil((len(scores) + 1) * level - _RANK_TOLERANCE), 1)
    return float(scores[rank - 1]) if rank <= len(scores) else math.inf


class ConformalScores(NamedTuple):
    """The nonconformity scores of some held-out rows, and what else was measured on those rows.

    Its coverage holds for queries like those rows. It is immutable.
    """

    # Ascending. The fallback for a class without `class_scores`, or for too few `signed_scores`.
    scores: Floats
    smoothing: float = 0.0  # For classification.
    median_variance: float = 0.0  # For regression: the median local variance.
    # Ascending: each held-out row's distance to its nearest row. If these are set, remoteness is
    # judged against them, and not against the distances among the training rows.
    held_out_nn_distances: Floats | None = None
    # By label, ascending: 1 − the class's probability, in the rows of that class.
    class_scores: Mapping[Any, Floats] = {}
    # Ascending: residual / the spread on its side. `scores` holds their absolute values.
    signed_scores: Floats | tuple[()] = ()
    exponents_below: Exponents = NO_EXPONENTS
    exponents_above: Exponents = NO_EXPONENTS
    # The target's bounds when the exponents were fitted, in standard scores. They stay the same
    # even if `partial_fit` later brings targets beyond them.
    spread_bounds: Bounds = UNBOUNDED
    growth: Growth = NO_GROWTH  # Of the spreads, for rows that were held out by time.
    slopes: Mapping[str, float] = {}  # For such rows too: the target's standard score per unit.

    def max_class_scores(self, labels: NDArray[Any], coverage: float) -> Floats:
        """Give the score up to which each class is in a set (Mondrian conformal prediction)."""
        by_class = [self.class_scores.get(label, self.scores) for label in labels.tolist()]
        return np.array([conformal_quantile(scores, coverage) for scores in by_class])

    def keeping_classes(self, labels: NDArray[Any]) -> "ConformalScores":
        """Give a copy that has scores for only these labels, so that a forgotten label is gone."""
        kept = [label for label in labels.tolist() if label in self.class_scores]
        return self._replace(class_scores={label: self.class_scores[label] for label in kept})

    def residual_scales(self, variances: Floats) -> Floats:
        """Give a first guess at each residual's size, from the local variance of the targets.

        It is above 0 even where all the neighbours agree.
        """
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
            quantile = conformal_quantile(signed, level)
        else:
            quantile = -conformal_quantile(-signed[::-1], 1 - level)
        if math.isfinite(quantile):
            return quantile
        # There are too few rows for a one-sided quantile, so the errors are taken to be symmetric.
        return float(np.sign(level - 0.5)) * conformal_quantile(self.scores, abs(2 * level - 1))


def calibrate_classifier(
    labels: NDArray[Any], classes: Positions, votes: Floats, priors: Floats, smoothing: float
) -> ConformalScores:
    """Score each class on its own held-out rows.

    `labels` and `classes` give each held-out row's class, as the user wrote it and as a number.
    `votes` gives the share of the vote that this class got. `priors` has an entry for each class.
    """
    scores = 1 - smooth(votes, priors[classes], smoothing)
    # A class without votes has only its smoothed prior, which an edit may lower. So such rows get
    # the worst possible score, and the coverage then holds whatever the prior becomes.
    scores[votes == 0] = 1.0

    order = np.lexsort((scores, classes))
    _, starts = np.unique(classes[order], return_index=True)
    by_class = np.split(scores[order], starts[1:])
    class_scores = dict(zip(labels[order[starts]].tolist(), by_class, strict=True))
    # Any other class has no scores, and so is in every set.
    return ConformalScores(np.empty(0), smoothing, class_scores=class_scores)


def _without_scores(variances: Floats) -> ConformalScores:
    """Start a regressor's calibration from the local variances of its held-out rows."""
    return ConformalScores(np.empty(0), median_variance=float(np.median(variances)) + 1e-12)


def held_out_scales(variances: Floats) -> Floats:
    """Give `ConformalScores.residual_scales` of held-out rows, before they are calibrated."""
    return _without_scores(variances).residual_scales(variances)


class Lookahead(NamedTuple):
    """For each row that was held out by time, how far ahead it was predicted."""

    origins: Positions  # The number of the forecast origin, which is the row's fold.
    horizons: Floats  # The time since the last row that predicted it, or 0 if that is not known.


def _few_groups_margin(n_groups: int) -> float:
    """Give the factor that widens intervals which were calibrated on few groups.

    The rows of a group err together, so the sample size is really the number of groups. The factor
    is the ratio of Student's 90% prediction interval to the normal one.
    """
    t = stdtrit(max(n_groups, _MIN_GROUPS_FOR_MARGIN) - 1, 0.95)
    return float(t / ndtri(0.95) * np.sqrt(1 + 1 / n_groups))


def calibrate_regressor(
    targets: Floats,
    predictions: Floats,
    variances: Floats,
    bounds: Bounds,
    lookahead: Lookahead | None,
    n_groups: int | None,
) -> ConformalScores:
    """Score each held-out row by its signed residual, over the spread on that side.

    Everything is in standard scores of the target. `variances` are the rows' local variances.
    `lookahead` is given if rows were held out by time, and `n_groups` if by group.
    """
    predictions = predictions.clip(*bounds)
    residuals = targets - predictions
    result = _without_scores(variances)

    scales = result.residual_scales(variances)
    logs = log_factors(scales, predictions, bounds)
    if lookahead is not None:
        growth = fit_growth(lookahead.horizons, np.abs(residuals) / scales)
        result = result._replace(growth=growth)
        residuals = residuals / growth_factors(lookahead.horizons, growth)
        residuals = with_either_drift(residuals, scales, lookahead.origins)
        logs = np.broadcast_to(logs, (2, *logs.shape))
    sizes = np.abs(residuals) / scales
    result = result._replace(
        exponents_below=fit_exponents(logs[residuals < 0], sizes[residuals < 0]),
        exponents_above=fit_exponents(logs[residuals > 0], sizes[residuals > 0]),
        spread_bounds=bounds,
    )

    below, above = result.spreads(predictions, variances)
    scores = np.ravel(residuals / np.where(residuals < 0, below, above))
    if n_groups is not None:
        scores *= _few_groups_margin(n_groups)
    return result._replace(scores=np.sort(np.abs(scores)), signed_scores=np.sort(scores))
