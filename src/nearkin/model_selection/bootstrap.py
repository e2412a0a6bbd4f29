"""The scores of test predictions, with 95% intervals from a percentile cluster bootstrap.

Rows that are not independent, such as those of one group, form a *cluster* and are resampled
together. Every score is a function of sums over the rows. So the rows' terms are summed once for
each cluster, and a resample is a weighted sum of those sums.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.stats import binomtest

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import blocks
from nearkin.estimators.probabilities import rows_at_once
from nearkin.model_selection.predictions import EncodedTargets, Predictions
from nearkin.predict.scoring import r2

_N_RESAMPLES = 1000
_MAX_CLUSTERS = 2000  # More are merged into this many.
_MIN_PROBABILITY = 1e-15

Interval = tuple[float, float]
# From the summed terms, with a row for each resample, to each score in each resample.
_ScoresFromSums = Callable[[Floats], dict[str, Floats]]


def _classification_terms(truth: Floats, predictions: Predictions) -> Any:
    """Give each row's log loss, its class one-hot, and its class again if it was predicted."""
    n_rows = len(truth)
    probabilities = predictions.true_class_probabilities
    if probabilities is None:
        losses = np.zeros(n_rows)
    else:
        losses = -np.log(np.maximum(probabilities, _MIN_PROBABILITY))
    _, classes = np.unique(truth, return_inverse=True)
    one_hot = sparse.csr_array((np.ones(n_rows), (np.arange(n_rows), classes)))
    is_correct = predictions.values == truth
    return sparse.hstack(
        [sparse.csr_array(losses[:, None]), one_hot, one_hot * is_correct[:, None]]
    )


def _classification_scores(sums: Floats, has_probabilities: bool) -> dict[str, Floats]:
    class_sizes, n_correct = np.split(sums[:, 1:], 2, axis=1)
    n_rows = class_sizes.sum(axis=1)
    recalls = n_correct / np.maximum(class_sizes, 1)
    scores = {
        "accuracy": n_correct.sum(axis=1) / n_rows,
        "balanced_accuracy": recalls.sum(axis=1) / np.count_nonzero(class_sizes, axis=1),
    }
    if has_probabilities:
        scores["log_loss"] = sums[:, 0] / n_rows
    return scores


def _regression_terms(truth: Floats, predictions: Predictions) -> Any:
    """Give each row's 1, squared and absolute residual, and centred target with its square."""
    residuals = predictions.values - truth
    centered = truth - truth.mean()
    columns = [np.ones(len(truth)), residuals**2, np.abs(residuals), centered, centered**2]
    return sparse.csr_array(np.column_stack(columns))


def _regression_scores(sums: Floats) -> dict[str, Floats]:
    mse, mae, mean, mean_square = (sums[:, 1:] / sums[:, :1]).T
    variance = mean_square - mean**2
    is_varied = variance > 1e-12 * mean_square  # Any less is rounding.
    return {"r2": r2(mse, np.where(is_varied, variance, 0)), "rmse": np.sqrt(mse), "mae": mae}


def _cluster_bootstrap(
    terms: Any, scores_from_sums: _ScoresFromSums, clusters: Positions
) -> dict[str, Floats]:
    """Give each score on the rows as they are, followed by its value in each resample."""
    n_rows = len(clusters)
    clusters = np.unique(clusters, return_inverse=True)[1] % _MAX_CLUSTERS
    sums = sparse.csr_array((np.ones(n_rows), (clusters, np.arange(n_rows)))) @ terms
    n_clusters, n_terms = sums.shape
    rng = np.random.default_rng(0)
    counts = rng.multinomial(n_clusters, np.full(n_clusters, 1 / n_clusters), _N_RESAMPLES)
    counts = np.vstack([np.ones(n_clusters), counts])
    by_block = [
        scores_from_sums(counts[block] @ sums)
        for block in blocks(len(counts), rows_at_once(n_terms))
    ]
    return {name: np.concatenate([scores[name] for scores in by_block]) for name in by_block[0]}


def _including_wilson_interval(interval: Interval, accuracy: float, n_rows: int) -> Interval:
    """Widen an interval to Wilson's: the bootstrap's has no width at an accuracy of 0 or 1."""
    low, high = binomtest(round(accuracy * n_rows), n_rows).proportion_ci(method="wilson")
    return float(min(low, interval[0])), float(max(high, interval[1]))


def score_predictions(
    truth: EncodedTargets, predictions: Predictions, clusters: Positions
) -> tuple[dict[str, float], dict[str, Interval]]:
    """Give the scores and their 95% intervals; `clusters` numbers each row's cluster."""
    scores_from_sums: _ScoresFromSums
    if truth.is_classification:
        terms = _classification_terms(truth.values, predictions)
        has_probabilities = predictions.true_class_probabilities is not None
        scores_from_sums = partial(_classification_scores, has_probabilities=has_probabilities)
    else:
        terms = _regression_terms(truth.values, predictions)
        scores_from_sums = _regression_scores

    scores = {}
    intervals = {}
    for name, values in _cluster_bootstrap(terms, scores_from_sums, clusters).items():
        scores[name] = float(values[0])
        low, high = np.quantile(values[1:], [0.025, 0.975])
        intervals[name] = (float(low), float(high))
    if truth.is_classification:
        intervals["accuracy"] = _including_wilson_interval(
            intervals["accuracy"], scores["accuracy"], len(truth.values)
        )
    return scores, intervals
