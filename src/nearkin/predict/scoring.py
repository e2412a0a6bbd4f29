"""Accuracy and R², as every estimator and report computes them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin._utils.arrays import Floats
from nearkin.predict.targets import as_sample_weight, as_targets


def are_correct(predicted: NDArray[Any], y: ArrayLike) -> NDArray[np.bool_]:
    """Tell which rows have all their labels right, refusing labels of another type."""
    if not len(predicted):
        return np.empty(0, bool)
    truth = as_targets(y, len(predicted), "score").reshape(len(predicted), -1)
    predicted = predicted.reshape(len(truth), -1)
    is_same_type = isinstance(truth[0, 0], str) == isinstance(predicted[0, 0], str)
    if truth.shape != predicted.shape or not is_same_type:
        raise ValueError(
            f"y, with rows such as {truth[0]}, is not like the fitted labels, such as "
            f"{predicted[0]}."
        )
    return np.asarray((predicted == truth).all(axis=1))


def accuracy(predicted: NDArray[Any], y: ArrayLike, sample_weight: ArrayLike | None) -> float:
    """Score any labels; scikit-learn refuses dates, bytes and several multi-class outputs."""
    if not len(predicted):
        raise ValueError("X has no rows to score.")
    weights = as_sample_weight(sample_weight, len(predicted))
    return float(np.average(are_correct(predicted, y), weights=weights))


def r2(mean_squared_errors: Floats, variances: Floats | float) -> Floats:
    """Give R². As in scikit-learn, a constant target scores 1 with no error, and else 0."""
    is_varied = np.greater(variances, 0)
    explained = 1 - mean_squared_errors / np.where(is_varied, variances, 1)
    return np.where(is_varied, explained, mean_squared_errors == 0)
