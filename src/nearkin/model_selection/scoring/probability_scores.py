"""The scores and curves that need every class's probability, from one class at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.model_selection.evaluation.predictions import EncodedTargets, Predictions
from nearkin.model_selection.scoring.probability_store import class_columns
from nearkin.model_selection.scoring.ranking import Ranking

_N_CALIBRATION_BINS = 10


class Curves(NamedTuple):
    """What `Evaluation` keeps for plots, by label."""

    calibration: dict[Any, Floats]
    precision_recall: dict[Any, Floats]


def positive_class(truth: EncodedTargets) -> int | None:
    """Give the number of the class that is scored, if there are two.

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
    """Give the classes whose AUC and average precision, each against the rest, are averaged."""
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
    """Give, for each score, a term for each row. The score is their mean."""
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
    """Give the mean probability, the share of positives and the rows, in bins by quantile."""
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
