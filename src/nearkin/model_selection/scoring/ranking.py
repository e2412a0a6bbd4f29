"""How well one class's probability ranks its rows above the others: ROC AUC and average precision.

Neither is a mean over rows. Each comes with its influence function, which says how far each row
moves it, so that the bootstrap can resample it as one (the infinitesimal jackknife).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.stats import norm

from nearkin._utils.arrays import Floats, Positions

_MAX_CURVE_POINTS = 200


class Ranking(NamedTuple):
    """The rows, counted against the distinct probabilities of the positive ones, ascending."""

    is_positive: NDArray[np.bool_]
    thresholds: Floats
    # For each row, the number of thresholds that it is above, and at or above.
    n_passed: Positions
    n_reached: Positions

    @classmethod
    def of(cls, probabilities: Floats, is_positive: NDArray[np.bool_]) -> "Ranking":
        """Rank rows, of which some are positive and some are not."""
        thresholds = np.unique(probabilities[is_positive])
        n_passed = np.searchsorted(thresholds, probabilities, "left")
        n_reached = np.searchsorted(thresholds, probabilities, "right")
        return cls(is_positive, thresholds, n_passed, n_reached)

    def _rows_by_threshold(self, n_thresholds: Positions) -> Positions:
        """Turn some rows' `n_passed` or `n_reached` into a number of rows for each threshold."""
        counts = np.bincount(n_thresholds, minlength=len(self.thresholds) + 1)
        return len(n_thresholds) - np.cumsum(counts)[:-1]

    def roc_auc(self) -> tuple[float, Floats]:
        """Give the AUC and each row's influence on it, from DeLong's placement values."""
        is_negative = ~self.is_positive
        own_thresholds = self.n_passed[self.is_positive]
        negatives_passed = self.n_passed[is_negative]
        negatives_reached = self.n_reached[is_negative]
        # The share of the other class that each row is ranked right against; a tie counts half.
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
