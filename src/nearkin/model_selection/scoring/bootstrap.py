"""The scores of test predictions, with 95% intervals from a percentile cluster bootstrap.

Rows that are not independent, such as those of one group, form a *cluster* and are resampled
together. Every score is a function of sums over the rows. So the rows' terms are summed once for
each cluster, and a resample is a weighted sum of those sums. The ranking scores are made such sums
by their influence functions; see `ranking.py`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.stats import binomtest

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import blocks
from nearkin.estimators.probabilities import rows_at_once
from nearkin.model_selection.evaluation.predictions import (
    EncodedTargets,
    Predictions,
    as_one_constant,
)
from nearkin.model_selection.scoring.named_scores import SYNONYMS, check_applies, resampled_score
from nearkin.model_selection.scoring.probability_scores import probability_terms, ranked_classes
from nearkin.model_selection.scoring.ranking import auc_score_interval
from nearkin.predict.scoring import r2

_N_RESAMPLES = 1000
_MAX_CLUSTERS = 2000  # More are merged into this many.
_MIN_PROBABILITY = 1e-15

Interval = tuple[float, float]
# From the summed terms, with a row for each resample, to each score in each resample.
_ScoresFromSums = Callable[[Floats], dict[str, Floats]]


def _averaged_terms(truth: EncodedTargets, predictions: Predictions) -> dict[str, Floats]:
    """Give each row's term in each score of probabilities, which is the mean of those terms."""
    probabilities = predictions.true_class_probabilities
    if probabilities is None:
        return {}
    losses = -np.log(np.maximum(probabilities, _MIN_PROBABILITY))
    return {"log_loss": losses, **probability_terms(truth, predictions)}


def _classification_terms(truth: Floats, predicted: Floats, averaged: dict[str, Floats]) -> Any:
    """Give each row's `averaged` terms, its class one-hot, and its class again if predicted."""
    n_rows = len(truth)
    _, classes = np.unique(truth, return_inverse=True)
    one_hot = sparse.csr_array((np.ones(n_rows), (np.arange(n_rows), classes)))
    is_correct = predicted == truth
    columns = [sparse.csr_array(terms[:, None]) for terms in averaged.values()]
    return sparse.hstack([*columns, one_hot, one_hot * is_correct[:, None]])


def _classification_scores(sums: Floats, averaged_names: list[str]) -> dict[str, Floats]:
    class_sizes, n_correct = np.split(sums[:, len(averaged_names) :], 2, axis=1)
    n_rows = class_sizes.sum(axis=1)
    recalls = n_correct / np.maximum(class_sizes, 1)
    scores = {
        "accuracy": n_correct.sum(axis=1) / n_rows,
        "balanced_accuracy": recalls.sum(axis=1) / np.count_nonzero(class_sizes, axis=1),
    }
    for column, name in enumerate(averaged_names):
        scores[name] = sums[:, column] / n_rows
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


@lru_cache(maxsize=1)  # The model and each baseline take the same.
def _resamples(n_clusters: int) -> NDArray[np.int16]:
    """Count how often each resample draws each cluster."""
    chances = np.full(n_clusters, 1 / n_clusters)
    return np.random.default_rng(0).multinomial(n_clusters, chances, _N_RESAMPLES).astype(np.int16)


def _cluster_bootstrap(
    terms: Any, scores_from_sums: _ScoresFromSums, clusters: Positions
) -> dict[str, Floats]:
    """Give each score on the rows as they are, followed by its value in each resample."""
    n_rows = len(clusters)
    clusters = np.unique(clusters, return_inverse=True)[1] % _MAX_CLUSTERS
    sums = sparse.csr_array((np.ones(n_rows), (clusters, np.arange(n_rows)))) @ terms
    n_clusters, n_terms = sums.shape
    counts = np.vstack([np.ones(n_clusters), _resamples(n_clusters)])
    by_block = [
        scores_from_sums(counts[block] @ sums)
        for block in blocks(len(counts), rows_at_once(n_terms))
    ]
    return {name: np.concatenate([scores[name] for scores in by_block]) for name in by_block[0]}


def _including_wilson_interval(interval: Interval, accuracy: float, n_rows: int) -> Interval:
    """Widen an interval to Wilson's: the bootstrap's has no width at an accuracy of 0 or 1."""
    low, high = binomtest(round(accuracy * n_rows), n_rows).proportion_ci(method="wilson")
    return float(min(low, interval[0])), float(max(high, interval[1]))


def _including_newcombe_interval(interval: Interval, auc: float, truth: EncodedTargets) -> Interval:
    """Widen an AUC's interval to Newcombe's, for the same reason."""
    class_sizes = np.bincount(truth.values)[ranked_classes(truth)]
    low, high = auc_score_interval(auc, class_sizes, len(truth.values))
    return min(low, interval[0]), max(high, interval[1])


def _score_and_interval(values: Floats) -> tuple[float, Interval]:
    """Summarise a score on the rows as they are, followed by its value in each resample."""
    resampled = values[1:][~np.isnan(values[1:])]
    low, high = np.quantile(resampled, [0.025, 0.975]) if len(resampled) else (np.nan, np.nan)
    return float(values[0]), (float(low), float(high))


def _standard_scores(
    truth: EncodedTargets, predictions: Predictions, clusters: Positions
) -> tuple[dict[str, float], dict[str, Interval]]:
    scores_from_sums: _ScoresFromSums
    if truth.is_classification:
        averaged = _averaged_terms(truth, predictions)
        terms = _classification_terms(truth.values, predictions.values, averaged)
        scores_from_sums = partial(_classification_scores, averaged_names=list(averaged))
    else:
        terms = _regression_terms(truth.values, predictions)
        scores_from_sums = _regression_scores

    scores = {}
    intervals = {}
    for name, values in _cluster_bootstrap(terms, scores_from_sums, clusters).items():
        if name in ("roc_auc", "average_precision"):  # An influence function knows no limits.
            values = values.clip(0, 1)
        scores[name], intervals[name] = _score_and_interval(values)
    if "accuracy" in scores:
        intervals["accuracy"] = _including_wilson_interval(
            intervals["accuracy"], scores["accuracy"], len(truth.values)
        )
    if "roc_auc" in scores:
        intervals["roc_auc"] = _including_newcombe_interval(
            intervals["roc_auc"], scores["roc_auc"], truth
        )
    return scores, intervals


def _is_alike_for_all_constants(name: str) -> bool:
    """Tell whether every constant guess has the same score, which is that of chance."""
    return name.startswith("roc_auc") or name in ("average_precision", "balanced_accuracy")


def score_predictions(
    truth: EncodedTargets,
    predictions: Predictions,
    clusters: Positions,
    scoring: Sequence[str],
    is_baseline: bool = False,
) -> tuple[dict[str, float], dict[str, Interval]]:
    """Give the scores and their 95% intervals, with those that `scoring` names first.

    `clusters` numbers each row's cluster. A score that is undefined is an error for the model, and
    NaN for a baseline.
    """
    scores, intervals = _standard_scores(truth, predictions, clusters)
    constant = as_one_constant(predictions)
    if constant is not None:
        chance_scores, chance_intervals = _standard_scores(truth, constant, clusters)
        for name in filter(_is_alike_for_all_constants, chance_scores):
            scores[name], intervals[name] = chance_scores[name], chance_intervals[name]
    for name in scoring:
        standard_name, sign = SYNONYMS.get(name, (name, 1))
        if standard_name in scores:
            low, high = sorted(sign * bound for bound in intervals[standard_name])
            scores[name] = sign * scores[standard_name]
            intervals[name] = (low, high)
            continue
        if not is_baseline:
            check_applies(name, truth, predictions)
        scored = constant if constant and _is_alike_for_all_constants(name) else predictions
        values = resampled_score(name, truth, scored, clusters)
        scores[name], intervals[name] = _score_and_interval(values)
    names = [*scoring, *scores]
    return {name: scores[name] for name in names}, {name: intervals[name] for name in names}
