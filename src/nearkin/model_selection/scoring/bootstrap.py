"""The scores of test predictions, with 95% intervals from a percentile cluster bootstrap.

Rows that are not independent, such as those of one group, form a *cluster* and are resampled
together. Every standard score is a function of sums over the rows. So the rows' terms are summed
once for each cluster, and a resample is a weighted sum of those sums. The ranking scores are made
such sums by their influence functions; see `probability_scores.py`.

Any other score that the user names is computed by scikit-learn's scorer, once for each resample.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import blocks, cached_property
from nearkin.estimators.decisions import BALANCED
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
from nearkin.model_selection.scoring.scores import (
    CLASSIFICATION_SCORES,
    REGRESSION_SCORES,
    SKLEARN_NAMES,
)

_N_RESAMPLES = 1000
_N_SCORER_RESAMPLES = 200  # Fewer, because each is a call of scikit-learn's scorer.
_MAX_CLUSTERS = 2000  # More are merged into this many, which bounds the table of resamples.
_MIN_PROBABILITY = 1e-15  # Keeps the log loss finite.
_REPORTED_REGRESSION_SCORES = ("r2", "rmse", "mae")

Interval = tuple[float, float]
# From the summed terms, with a row for each resample, to each score in each resample.
_ScoresFromSums = Callable[[Floats], dict[str, Floats]]

# scikit-learn's scorers for these take the label 1 as positive, so they are remade with ours.
_BINARY_METRICS = {
    "f1": metrics.f1_score,
    "jaccard": metrics.jaccard_score,
    "precision": metrics.precision_score,
    "recall": metrics.recall_score,
}


def _averaged_terms(truth: EncodedTargets, predictions: Predictions) -> dict[str, Floats]:
    """Give each row's term in each of a classifier's scores that is the mean of such terms."""
    predicted, true = predictions.values[:, None], truth.values[:, None]
    terms = {name: one.terms(predicted, true)[:, 0] for name, one in CLASSIFICATION_SCORES.items()}
    if (costs := truth.class_costs()) is not None:
        terms["mean_cost"] = costs[truth.values] * ~terms["accuracy"]
    if (probabilities := predictions.true_class_probabilities) is not None:
        terms["log_loss"] = -np.log(np.maximum(probabilities, _MIN_PROBABILITY))
        terms |= probability_terms(truth, predictions)
    return terms


def _classification_terms(truth: Floats, averaged: dict[str, Floats]) -> sparse.csr_array:
    """Give a row of terms for each test row.

    The columns are the `averaged` terms, the true class one-hot, and the same one-hot columns
    again, which are 0 where the prediction is wrong. The last two parts give each class's recall.
    """
    n_rows = len(truth)
    _, classes = np.unique(truth, return_inverse=True)
    one_hot = sparse.csr_array((np.ones(n_rows), (np.arange(n_rows), classes)))
    columns = [sparse.csr_array(terms[:, None]) for terms in averaged.values()]
    return sparse.hstack([*columns, one_hot, one_hot * averaged["accuracy"][:, None]])


def _classification_scores(sums: Floats, averaged_names: list[str]) -> dict[str, Floats]:
    class_sizes, n_correct = np.split(sums[:, len(averaged_names) :], 2, axis=1)
    n_rows = class_sizes.sum(axis=1)
    means = {name: sums[:, column] / n_rows for column, name in enumerate(averaged_names)}
    recalls = n_correct / np.maximum(class_sizes, 1)
    balanced = recalls.sum(axis=1) / np.count_nonzero(class_sizes, axis=1)
    return {"accuracy": means["accuracy"], "balanced_accuracy": balanced, **means}


def _regression_terms(truth: Floats, predicted: Floats) -> sparse.csr_array:
    """Give a row of terms for each test row: 1, the centred target, its square, and each error."""
    centered = truth - truth.mean()
    errors = [
        REGRESSION_SCORES[name].terms(predicted, truth) for name in _REPORTED_REGRESSION_SCORES
    ]
    return sparse.csr_array(np.column_stack([np.ones(len(truth)), centered, centered**2, *errors]))


def _regression_scores(sums: Floats) -> dict[str, Floats]:
    mean, mean_square, *mean_errors = (sums[:, 1:] / sums[:, :1]).T
    variance = mean_square - mean**2
    variance = np.where(variance > 1e-12 * mean_square, variance, 0)  # Any less is rounding.
    return {
        name: REGRESSION_SCORES[name].from_mean(mean_error, variance)
        for name, mean_error in zip(_REPORTED_REGRESSION_SCORES, mean_errors, strict=True)
    }


@lru_cache(maxsize=2)  # The model and each baseline use the same, for one or two clusterings.
def _resamples(n_clusters: int) -> NDArray[np.int16]:
    """Count how often each resample draws each cluster."""
    chances = np.full(n_clusters, 1 / n_clusters)
    return np.random.default_rng(0).multinomial(n_clusters, chances, _N_RESAMPLES).astype(np.int16)


def _cluster_bootstrap(
    terms: sparse.csr_array, scores_from_sums: _ScoresFromSums, clusters: Positions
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
    """Widen an interval to cover Wilson's, as the bootstrap's has no width at 0 or 1."""
    low, high = binomtest(round(accuracy * n_rows), n_rows).proportion_ci(method="wilson")
    return float(min(low, interval[0])), float(max(high, interval[1]))


def _including_newcombe_interval(interval: Interval, auc: float, truth: EncodedTargets) -> Interval:
    """Widen an AUC's interval to cover Newcombe's. The bootstrap's has no width at an AUC of 1."""
    class_sizes = np.bincount(truth.values)[ranked_classes(truth)]
    low, high = auc_score_interval(auc, class_sizes, len(truth.values))
    return min(low, interval[0]), max(high, interval[1])


def _score_and_interval(values: Floats) -> tuple[float, Interval]:
    """Give the first value as the score, and the middle 95% of the others as its interval."""
    resampled = values[1:][~np.isnan(values[1:])]
    low, high = np.quantile(resampled, [0.025, 0.975]) if len(resampled) else (np.nan, np.nan)
    return float(values[0]), (float(low), float(high))


def _standard_scores(
    truth: EncodedTargets, predictions: Predictions, clusters: Positions
) -> tuple[dict[str, float], dict[str, Interval]]:
    """Give the scores that every evaluation reports, and their intervals."""
    scores_from_sums: _ScoresFromSums
    if truth.is_classification:
        averaged = _averaged_terms(truth, predictions)
        terms = _classification_terms(truth.values, averaged)
        scores_from_sums = partial(_classification_scores, averaged_names=list(averaged))
    else:
        terms = _regression_terms(truth.values, predictions.values)
        scores_from_sums = _regression_scores

    scores = {}
    intervals = {}
    for name, values in _cluster_bootstrap(terms, scores_from_sums, clusters).items():
        if name in ("roc_auc", "average_precision"):
            # Their resamples are linear approximations, which can pass 0 or 1.
            values = values.clip(0, 1)
        scores[name], intervals[name] = _score_and_interval(values)
    if "accuracy" in scores:
        intervals["accuracy"] = _including_wilson_interval(
            intervals["accuracy"], scores["accuracy"], len(truth.values)
        )
    if (costs := truth.class_costs()) is not None:
        # With no miss, the bootstrap's interval has no width. A miss costs at least the least cost.
        low, high = intervals["mean_cost"]
        least = float(costs[truth.values].min() * (1 - intervals["accuracy"][0]))
        intervals["mean_cost"] = low, max(high, least)
    if "roc_auc" in scores:
        intervals["roc_auc"] = _including_newcombe_interval(
            intervals["roc_auc"], scores["roc_auc"], truth
        )
    return scores, intervals


class _StoredPredictions:
    """Stands in for the fitted models of all the splits, in a call of scikit-learn's scorer.

    The `X` that it is given holds positions among the held-out rows. It belongs to one call.
    """

    def __init__(self, truth: EncodedTargets, predictions: Predictions) -> None:
        self.classes_ = truth.classes
        self._truth = truth
        self._predictions = predictions
        self._tags = get_tags(DummyClassifier() if truth.is_classification else DummyRegressor())

    def __sklearn_tags__(self) -> Tags:
        return self._tags

    @cached_property
    def _probabilities(self) -> Floats:
        if self.classes_ is None or not self._predictions.probabilities:
            raise ValueError("The model gives no probabilities.")
        columns = class_columns(self._predictions.probabilities, len(self.classes_))
        return np.column_stack(list(columns))

    def predict(self, X: Positions) -> NDArray[Any]:
        return self._truth.decode(self._predictions.values[X])

    @available_if(lambda self: self.classes_ is not None)
    def predict_proba(self, X: Positions) -> Floats:
        return self._probabilities[X]


def _scorer_bootstrap(
    name: str,
    truth: EncodedTargets,
    predictions: Predictions,
    clusters: Positions,
    is_baseline: bool,
) -> Floats:
    """Give a scikit-learn score on the rows as they are, followed by its value in each resample.

    It is NaN where it is undefined, as when a resample lacks a class. If the model's score is
    undefined on the rows as they are, that is an error, with scikit-learn's reason.
    """
    scorer = metrics.get_scorer(name)
    if truth.classes is not None:
        labels = truth.classes.tolist()
        # scikit-learn sorts the labels in every call, which is slow for an array of objects.
        truth = EncodedTargets(truth.values, np.array(labels))
        positive = positive_class(truth)
        if positive is not None and name in _BINARY_METRICS:
            scorer = metrics.make_scorer(_BINARY_METRICS[name], pos_label=labels[positive])
    model = _StoredPredictions(truth, predictions)

    distinct, clusters = np.unique(clusters, return_inverse=True)
    chances = np.full(len(distinct), 1 / len(distinct))
    rng = np.random.default_rng(0)
    values = np.full(1 + _N_SCORER_RESAMPLES, np.nan)
    counts = np.ones(len(distinct), np.int64)
    for number in range(len(values)):
        rows = np.repeat(np.arange(len(clusters)), counts[clusters])
        try:
            # scikit-learn warns of a constant baseline's precision, say, and counts it as 0.
            with warnings.catch_warnings(action="ignore"):
                values[number] = scorer(model, rows, truth.decode(truth.values[rows]))
        except (ValueError, AttributeError) as error:
            if number == 0 and not is_baseline:
                raise ValueError(f"scoring={name!r} does not apply here. {error}") from error
        counts = rng.multinomial(len(distinct), chances)
    return values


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


def _is_chance_for_constants(name: str, truth: EncodedTargets) -> bool:
    """Tell whether a score is that of chance for every constant prediction."""
    if name == "mean_cost":
        return truth.costs == BALANCED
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
        for name in filter(partial(_is_chance_for_constants, truth=truth), chance_scores):
            scores[name], intervals[name] = chance_scores[name], chance_intervals[name]
    for name in scoring:
        standard_name, sign = SKLEARN_NAMES.get(name, (name, 1))
        if standard_name in scores:
            low, high = sorted(sign * bound for bound in intervals[standard_name])
            scores[name] = sign * scores[standard_name]
            intervals[name] = (low, high)
            continue
        scored = constant if constant and _is_chance_for_constants(name, truth) else predictions
        values = _scorer_bootstrap(name, truth, scored, clusters, is_baseline)
        scores[name], intervals[name] = _score_and_interval(values)
    names = [*scoring, *scores]
    return {name: scores[name] for name in names}, {name: intervals[name] for name in names}
