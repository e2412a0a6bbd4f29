"""From the predictions for held-out rows to their `ConformalScores`."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from nearkin._utils.arrays import Floats, Positions
from nearkin.auto.target_scaler import TargetScaler
from nearkin.auto.tuning.folds import CVPlan
from nearkin.auto.tuning.selection import Selection, TuningData, class_priors
from nearkin.auto.uncertainty.conformal import ConformalScores, choose_smoothing, smooth
from nearkin.auto.uncertainty.horizon import fit_growth, growth_factors, with_either_drift
from nearkin.auto.uncertainty.intervals import Bounds, find_bounds
from nearkin.auto.uncertainty.spread import fit_exponents, log_factors

_MIN_GROUPS_FOR_MARGIN = 3


def calibrate_classifier(
    data: TuningData,
    y: NDArray[Any],
    selection: Selection,
    more_rows: Positions,
    more_votes: Floats,
) -> ConformalScores:
    """Score each class on its own held-out rows: the selection's, and `calibration_votes`."""
    classes = data.targets.astype(np.intp)
    priors = class_priors(data)

    rows = selection.validation_rows
    votes = selection.predictions
    # The further rows favour rare classes, so they would bias the log loss.
    smoothing = choose_smoothing(votes, priors[classes[rows]], data.sample_weight[rows])

    rows = np.append(rows, more_rows)
    votes = np.append(votes, more_votes)
    scores = 1 - smooth(votes, priors[classes[rows]], smoothing)
    # Rows without a vote tie at the prior. As the worst score, they stay in when edits lower that.
    scores[votes == 0] = 1.0

    by_class = np.lexsort((scores, classes[rows]))
    _, starts = np.unique(classes[rows[by_class]], return_index=True)
    labels = y[rows[by_class[starts]]].tolist()
    class_scores = dict(zip(labels, np.split(scores[by_class], starts[1:]), strict=True))
    # Any other class has no scores, and so is in every set.
    return ConformalScores(np.empty(0), smoothing, class_scores=class_scores)


def _unscored(variances: Floats) -> ConformalScores:
    return ConformalScores(np.empty(0), median_variance=float(np.median(variances)) + 1e-12)


def held_out_bounds(
    data: TuningData, y: Floats, selection: Selection, scaler: TargetScaler
) -> Bounds:
    """Find the bounds of a regressor's targets, in their own units."""
    predictions = selection.predictions * scaler.scale + scaler.center
    residuals = y[selection.validation_rows] - predictions
    scales = _unscored(selection.variances).residual_scales(selection.variances)
    return find_bounds(y[data.sample_weight > 0], predictions, residuals, scales)


class Lookahead(NamedTuple):
    """Where each validation row of a plan by time lies."""

    origins: Positions  # Its fold.
    horizons: Floats  # Its distance from the last row that predicts it, or 0 if that is not known.

    @classmethod
    def of(cls, plan: CVPlan, times: Floats | None) -> "Lookahead":
        """Measure a plan by `times`, which are in the units of the time column."""
        sizes = [len(fold.validation_rows) for fold in plan.folds]
        origins = np.repeat(np.arange(len(sizes)), sizes)
        if times is None:
            return cls(origins, np.zeros(len(origins)))
        by_fold = [
            times[fold.validation_rows] - np.fmax.reduce(times[fold.searched_rows])
            for fold in plan.folds
        ]
        return cls(origins, np.fmax(np.concatenate(by_fold), 0))


def _few_groups_margin(n_groups: int) -> float:
    """Give Student's 90% prediction interval over the normal one: a group's rows err together."""
    t = stdtrit(max(n_groups, _MIN_GROUPS_FOR_MARGIN) - 1, 0.95)
    return float(t / ndtri(0.95) * np.sqrt(1 + 1 / n_groups))


def calibrate_regressor(
    data: TuningData,
    selection: Selection,
    scaler: TargetScaler,
    bounds: Bounds,
    lookahead: Lookahead | None,
    n_groups: int | None,
) -> ConformalScores:
    """Score rows by their signed residuals, over the spread on that side of the prediction."""
    lower, upper = scaler.standardize(np.array(bounds)).tolist()
    predictions = selection.predictions.clip(lower, upper)
    residuals = data.targets[selection.validation_rows] - predictions
    result = _unscored(selection.variances)

    scales = result.residual_scales(selection.variances)
    logs = log_factors(scales, predictions, (lower, upper))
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
        spread_bounds=(lower, upper),
    )

    below, above = result.spreads(predictions, selection.variances)
    scores = np.ravel(residuals / np.where(residuals < 0, below, above))
    if n_groups is not None:
        scores *= _few_groups_margin(n_groups)
    return result._replace(scores=np.sort(np.abs(scores)), signed_scores=np.sort(scores))
