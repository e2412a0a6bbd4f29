"""The scores of test predictions, with 95% intervals from a percentile cluster bootstrap.

Rows that are not independent, such as those of one group, form a *cluster* and are resampled
together. Every score is a function of sums over the rows. So the rows' terms are summed once for
each cluster, and a resample is a weighted sum of those sums. The ranking scores are made such sums
by their influence functions; see `probability_scores.py`.
"""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import blocks
from nearkin.estimators.probabilities import rows_at_once
from nearkin.model_selection.scoring.predictions import (
    EncodedTargets,
    Predictions,
    as_one_constant,
    class_columns,
)
from nearkin.model_selection.scoring.probability_scores import (
    auc_score_interval,
    positive_class,
    probability_terms,
    ranked_classes,
)
from nearkin.predict.scoring import r2

_N_RESAMPLES = 1000
_MAX_CLUSTERS = 2000  # More are merged into this many.
_MIN_PROBABILITY = 1e-15

Interval = tuple[float, float]
# From the summed terms, with a row for each resample, to each score in each resample.
_ScoresFromSums = Callable[[Floats], dict[str, Floats]]

_N_SCORER_RESAMPLES = 200  # Each is a call of scikit-learn's metric.
# scikit-learn's names for the scores that are computed anyway, and the sign that they have there.
SYNONYMS = {
    "roc_auc_ovr": ("roc_auc", 1),
    "neg_log_loss": ("log_loss", -1),
    "neg_brier_score": ("brier_score", -1),
    "neg_root_mean_squared_error": ("rmse", -1),
    "neg_mean_absolute_error": ("mae", -1),
}
# Their scorers take the label 1 for the positive class, so they are made anew for any other.
_BINARY_METRICS = {
    "f1": metrics.f1_score,
    "jaccard": metrics.jaccard_score,
    "precision": metrics.precision_score,
    "recall": metrics.recall_score,
}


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


def checked_scoring(scoring: object) -> list[str]:
    """Give `scoring` as a list of scikit-learn's names."""
    if scoring is None:
        return []
    names: list[Any] = list(scoring) if isinstance(scoring, list | tuple) else [scoring]
    for name in names:
        if not isinstance(name, str) or name not in metrics.get_scorer_names():
            raise ValueError(
                "scoring must be a name from sklearn.metrics.get_scorer_names(), such as 'f1', or "
                f"a list of them; got {name!r}."
            )
    return names


class _Replay(BaseEstimator):
    """What a scorer gets for its estimator. `X` holds positions among the held-out rows."""

    def __init__(self, truth: EncodedTargets, predictions: Predictions) -> None:
        self.truth = truth
        self.predictions = predictions

    def predict(self, X: Positions) -> NDArray[Any]:
        return self.truth.decode(self.predictions.values[X])


class _ReplayRegressor(RegressorMixin, _Replay):
    pass


class _ReplayClassifier(ClassifierMixin, _Replay):
    @property
    def classes_(self) -> NDArray[Any]:
        return np.asarray(self.truth.classes)

    @cached_property
    def _probabilities(self) -> Floats:
        if not self.predictions.probabilities:
            raise ValueError("The model gives no probabilities.")
        columns = class_columns(self.predictions.probabilities, len(self.classes_))
        return np.column_stack(list(columns))

    def predict_proba(self, X: Positions) -> Floats:
        return self._probabilities[X]


def _row_scorer(
    name: str, truth: EncodedTargets, predictions: Predictions
) -> Callable[[Positions], float]:
    """Make a function that scores any selection of the held-out rows."""
    scorer = metrics.get_scorer(name)
    replay: _Replay
    if truth.classes is None:
        replay = _ReplayRegressor(truth, predictions)
    else:
        labels = truth.classes.tolist()
        # scikit-learn sorts the labels in every call, which is slow for an array of objects.
        truth = EncodedTargets(truth.values, np.array(labels))
        replay = _ReplayClassifier(truth, predictions)
        positive = positive_class(truth)
        if positive is not None and name in _BINARY_METRICS:
            scorer = metrics.make_scorer(_BINARY_METRICS[name], pos_label=labels[positive])

    def score(rows: Positions) -> float:
        # A constant baseline has no precision, say, which scikit-learn counts as 0.
        with warnings.catch_warnings(action="ignore"):
            return float(scorer(replay, rows, truth.decode(truth.values[rows])))

    return score


def check_applies(name: str, truth: EncodedTargets, predictions: Predictions) -> None:
    """Refuse a score that the model's predictions do not have, with scikit-learn's reason."""
    try:
        _row_scorer(name, truth, predictions)(np.arange(len(truth.values)))
    except (ValueError, AttributeError) as error:
        raise ValueError(f"scoring={name!r} does not apply here. {error}") from error


def resampled_score(
    name: str, truth: EncodedTargets, predictions: Predictions, clusters: Positions
) -> Floats:
    """Give a score on the rows as they are, followed by its value in each resample of clusters.

    It is NaN where it is undefined, as when a resample lacks a class.
    """
    score = _row_scorer(name, truth, predictions)
    distinct, clusters = np.unique(clusters, return_inverse=True)
    chances = np.full(len(distinct), 1 / len(distinct))
    rng = np.random.default_rng(0)
    values = np.full(1 + _N_SCORER_RESAMPLES, np.nan)
    counts = np.ones(len(distinct), np.int64)
    for number in range(len(values)):
        with contextlib.suppress(ValueError):
            values[number] = score(np.repeat(np.arange(len(clusters)), counts[clusters]))
        counts = rng.multinomial(len(distinct), chances)
    return values
