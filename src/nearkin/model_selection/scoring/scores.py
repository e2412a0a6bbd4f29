"""The names of the scores, and the formulas of those that follow from a mean over the rows.

The CV estimators average the rows' terms for each set of parameters, and `evaluate` for each
bootstrap resample. Both take the formulas from here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.predict.scoring import r2

# How a table or a sentence names each score.
SCORE_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "mean_cost": "mean cost",
    "log_loss": "log loss",
    "roc_auc": "AUC",
    "average_precision": "average precision",
    "brier_score": "Brier score",
    "r2": "R²",
    "rmse": "RMSE",
    "mae": "MAE",
}


# From scikit-learn's name of a score to ours, and the sign that the score has there.
SKLEARN_NAMES = {
    "accuracy": ("accuracy", 1),
    "roc_auc_ovr": ("roc_auc", 1),
    "neg_log_loss": ("log_loss", -1),
    "neg_brier_score": ("brier_score", -1),
    "r2": ("r2", 1),
    "neg_mean_squared_error": ("mse", -1),
    "neg_root_mean_squared_error": ("rmse", -1),
    "neg_mean_absolute_error": ("mae", -1),
}


class MeanScore(NamedTuple):
    """A score that is a function of the mean of one term for each row."""

    # From the predictions and the truth, whose last axis is the output, to the rows' terms.
    terms: Callable[[Floats, Floats], NDArray[Any]]
    # From the mean term and the variance of the truth to the score.
    from_mean: Callable[[Floats, Floats | float], Floats] = lambda mean, variance: mean


def _are_correct(predicted: Floats, truth: Floats) -> NDArray[Any]:
    return (predicted == truth).all(axis=-1, keepdims=True)


def _squared_errors(predicted: Floats, truth: Floats) -> Floats:
    return np.square(predicted - truth)


CLASSIFICATION_SCORES = {"accuracy": MeanScore(_are_correct)}
REGRESSION_SCORES = {
    "r2": MeanScore(_squared_errors, r2),
    "mse": MeanScore(_squared_errors),
    "rmse": MeanScore(_squared_errors, lambda mean, variance: np.sqrt(mean)),
    "mae": MeanScore(lambda predicted, truth: np.abs(predicted - truth)),
}
