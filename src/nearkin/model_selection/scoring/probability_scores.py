"""The scores and curves that need every class's probability, computed one class at a time.

ROC AUC and average precision are not means over the rows. Each comes with its influence function,
which says how far each row moves it. The bootstrap can then resample it like a mean (the
infinitesimal jackknife).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.stats import norm

from nearkin._utils.arrays import Floats, Positions
from nearkin.model_selection.scoring.predictions import EncodedTargets, Predictions, class_columns

_MAX_CURVE_POINTS = 200  # Enough for a figure.

_N_CALIBRATION_BINS = 10


class Ranking(NamedTuple):
    """How one class's probability ranks its own rows, the positives, above the others.

    The `thresholds` are the distinct probabilities of the positives, in ascending order.
    """

    is_positive: NDArray[np.bool_]
    thresholds: Floats
    n_passed: Positions  # For each row, the number of thresholds below its probability.
    n_reached: Positions  # The number at or below it.

    @classmethod
    def of(cls, probabilities: Floats, is_positive: NDArray[np.bool_]) -> "Ranking":
        """Rank rows, of which some are positive and some are not."""
        thresholds = np.unique(probabilities[is_positive])
        n_passed = np.searchsorted(thresholds, probabilities, "left")
        n_reached = np.searchsorted(thresholds, probabilities, "right")
        return cls(is_positive, thresholds, n_passed, n_reached)

    def _rows_by_threshold(self, n_thresholds: Positions) -> Positions:
        """Count the rows beyond each threshold, from some rows' `n_passed` or `n_reached`."""
        counts = np.bincount(n_thresholds, minlength=len(self.thresholds) + 1)
        return len(n_thresholds) - np.cumsum(counts)[:-1]

    def roc_auc(self) -> tuple[float, Floats]:
        """Give the AUC and each row's influence on it, from DeLong's placement values."""
        is_negative = ~self.is_positive
        own_thresholds = self.n_passed[self.is_positive]
        negatives_passed = self.n_passed[is_negative]
        negatives_reached = self.n_reached[is_negative]
        # A row's placement is the share of the other class that it is rightly ranked against.
        # A tie counts half.
        n_wrong = self._rows_by_threshold(negatives_passed) / 2
        n_wrong += self._rows_by_threshold(negatives_reached) / 2
        of_positives = 1 - n_wrong[own_thresholds] / len(negatives_passed)
        n_lower = np.append(0, np.cumsum(np.bincount(own_thresholds)))
        n_wrong = (n_lower[negatives_passed] + n_lower[negatives_reached]) / 2
        of_negatives = 1 - n_wrong / len(own_thresholds)

        auc = float(of_positives.mean())
        influence = np.empty(len(is_negative))
        influence[self.is_positive] = (of_positives - auc) / self.is_positive.mean()
        influence[is_negative] = (of_negatives - auc) / is_negative.mean()
        return auc, influence

    def _positive_counts(self) -> tuple[Positions, Positions]:
        """Count the true positives and the predicted positives at each threshold."""
        n_true = self._rows_by_threshold(self.n_reached[self.is_positive])
        return n_true, self._rows_by_threshold(self.n_reached)

    def average_precision(self) -> tuple[float, Floats]:
        """Give the mean precision at the positive rows, and each row's influence on it."""
        n_true, n_predicted = self._positive_counts()
        precisions = n_true / n_predicted
        own_thresholds = self.n_passed[self.is_positive]
        average = float(precisions[own_thresholds].mean())

        # A row moves the precision at each threshold that it reaches, and a positive adds its own.
        slopes = np.bincount(own_thresholds) / n_predicted
        influence = -np.append(0, np.cumsum(slopes * precisions))[self.n_reached]
        influence[self.is_positive] += (np.cumsum(slopes) + precisions - average)[own_thresholds]
        return average, influence / self.is_positive.mean()

    def precision_recall_curve(self) -> Floats:
        """Give the columns precision, recall and threshold, by ascending threshold."""
        n_true, n_predicted = self._positive_counts()
        curve = np.column_stack([n_true / n_predicted, n_true / n_true[0], self.thresholds])
        kept = np.linspace(0, len(curve) - 1, min(len(curve), _MAX_CURVE_POINTS))
        return curve[kept.round().astype(np.intp)]


def auc_score_interval(auc: float, n_positives: Positions, n_rows: int) -> tuple[float, float]:
    """Give Newcombe's 95% score interval for the mean AUC of classes of these sizes.

    Unlike the bootstrap, it stays wide when a class's few rows happen to agree.
    """
    n_pairs = n_positives * (n_rows - n_positives)
    factor = norm.ppf(0.975) ** 2 * (1 / n_pairs).sum() / len(n_pairs) ** 2

    def excess(value: float) -> float:
        shape = (1 - value) / (2 - value) + value / (1 + value)
        return float(
            (value - auc) ** 2 - factor * value * (1 - value) * (1 + (n_rows / 2 - 1) * shape)
        )

    inside = min(max(auc, 1e-14), 1 - 1e-14)  # At 0 and 1 the variance vanishes.
    low = brentq(excess, 0, inside) if excess(0) > 0 > excess(inside) else auc
    high = brentq(excess, inside, 1) if excess(1) > 0 > excess(inside) else auc
    return float(low), float(high)


class Curves(NamedTuple):
    """What `Evaluation` keeps for plots, by label."""

    calibration: dict[Any, Floats]
    precision_recall: dict[Any, Floats]


def positive_class(truth: EncodedTargets) -> int | None:
    """Give the class number of the positive class, if there are two classes.

    It is that of the label 1 or True, as in scikit-learn, and otherwise the rarer class.
    """
    if truth.classes is None or len(truth.classes) != 2:
        return None
    labels = truth.classes.tolist()
    if 1 in labels:
        return int(labels.index(1))
    first_size, second_size = np.bincount(truth.values, minlength=2)
    return 0 if first_size < second_size else 1


def ranked_classes(truth: EncodedTargets) -> NDArray[np.intp]:
    """Give the classes over which the one-against-rest AUC and average precision are averaged."""
    present = np.unique(truth.values)
    if len(present) < 2:
        return present[:0]
    positive = positive_class(truth)
    return present if positive is None else np.array([positive])


def _columns(
    truth: EncodedTargets, predictions: Predictions
) -> Iterator[tuple[Floats, NDArray[np.bool_]]]:
    """Yield each class's probability in every row, and which rows are of that class."""
    assert truth.classes is not None
    for number, column in enumerate(class_columns(predictions.probabilities, len(truth.classes))):
        yield column, truth.values == number


def probability_terms(truth: EncodedTargets, predictions: Predictions) -> dict[str, Floats]:
    """Give the rows' terms whose means are the AUC, average precision and Brier score."""
    ranked = set(ranked_classes(truth).tolist())
    auc_terms, precision_terms, squared_errors = np.zeros((3, len(truth.values)))
    for number, (probabilities, is_positive) in enumerate(_columns(truth, predictions)):
        squared_errors += (probabilities - is_positive) ** 2
        if number in ranked:
            ranking = Ranking.of(probabilities, is_positive)
            auc, influence = ranking.roc_auc()
            auc_terms += auc + influence
            precision, influence = ranking.average_precision()
            precision_terms += precision + influence
    terms = {}
    if ranked:
        terms["roc_auc"] = auc_terms / len(ranked)
        terms["average_precision"] = precision_terms / len(ranked)
    # As in scikit-learn, only one of two classes counts.
    terms["brier_score"] = squared_errors if positive_class(truth) is None else squared_errors / 2
    return terms


def _calibration_curve(probabilities: Floats, is_positive: NDArray[np.bool_]) -> Floats:
    """Bin the rows by quantile; give each bin's mean probability, share of positives and size."""
    edges = np.quantile(probabilities, np.linspace(0, 1, _N_CALIBRATION_BINS + 1))
    _, bins = np.unique(np.searchsorted(edges[1:-1], probabilities), return_inverse=True)
    sizes = np.bincount(bins)
    means = np.bincount(bins, probabilities) / sizes
    return np.column_stack([means, np.bincount(bins, is_positive) / sizes, sizes])


def class_curves(truth: EncodedTargets, predictions: Predictions) -> Curves:
    """Give the curves of each class that has a row."""
    curves = Curves({}, {})
    if truth.classes is None or not predictions.probabilities:
        return curves
    columns = _columns(truth, predictions)
    for label, (probabilities, is_positive) in zip(truth.classes.tolist(), columns, strict=True):
        if is_positive.any():
            ranking = Ranking.of(probabilities, is_positive)
            curves.calibration[label] = _calibration_curve(probabilities, is_positive)
            curves.precision_recall[label] = ranking.precision_recall_curve()
    return curves
