"""The scores that `evaluate` is asked for by scikit-learn's names, on pooled predictions."""

import contextlib
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from nearkin._utils.arrays import Floats, Positions
from nearkin.model_selection.evaluation.predictions import EncodedTargets, Predictions
from nearkin.model_selection.scoring.probability_scores import positive_class
from nearkin.model_selection.scoring.probability_store import class_columns

_N_RESAMPLES = 200  # Each is a call of scikit-learn's metric.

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
    values = np.full(1 + _N_RESAMPLES, np.nan)
    counts = np.ones(len(distinct), np.int64)
    for number in range(len(values)):
        with contextlib.suppress(ValueError):
            values[number] = score(np.repeat(np.arange(len(clusters)), counts[clusters]))
        counts = rng.multinomial(len(distinct), chances)
    return values
