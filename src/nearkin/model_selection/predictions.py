"""A model's predictions for test rows, in the form in which they are scored."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from nearkin._utils.arrays import Floats, Positions
from nearkin.estimators.classifiers import predicts_argmax
from nearkin.estimators.probabilities import probability_blocks
from nearkin.predict.classes import encode_labels


class EncodedTargets(NamedTuple):
    """The target of each row: a value, or a class number."""

    values: NDArray[Any]
    classes: NDArray[Any] | None  # The sorted labels, or None for regression.

    @classmethod
    def of(cls, y: NDArray[Any], is_classifier: bool) -> "EncodedTargets":
        """Number a classifier's labels; a regressor's values stay as they are."""
        if not is_classifier:
            return cls(y, None)
        classes, numbers = encode_labels(y)
        return cls(numbers, classes)

    @property
    def is_classification(self) -> bool:
        """Whether the values are class numbers."""
        return self.classes is not None

    def take(self, rows: Positions | slice) -> "EncodedTargets":
        """Select rows, keeping all the classes."""
        return EncodedTargets(self.values[rows], self.classes)

    def decode(self, values: NDArray[Any]) -> NDArray[Any]:
        """Turn class numbers back into labels."""
        return values if self.classes is None else self.classes[values]


class Predictions(NamedTuple):
    """A predicted value or class number for each test row."""

    values: NDArray[Any]
    true_class_probabilities: Floats | None = None  # For the log loss.


def concatenate_predictions(by_split: Sequence[Predictions]) -> Predictions:
    """Pool one model's predictions over the splits."""
    values = np.concatenate([one.values for one in by_split])
    probabilities: list[Any] = [one.true_class_probabilities for one in by_split]
    if probabilities[0] is None:
        return Predictions(values)
    return Predictions(values, np.concatenate(probabilities))


def predict_test_rows(model: BaseEstimator, X: Any, truth: EncodedTargets) -> Predictions:
    """Predict with a fitted model, whose classes may be only some of those of `truth`."""
    classes = truth.classes
    if classes is None:
        return Predictions(np.ravel(model.predict(X)))
    # scikit-learn hides this method by raising from a descriptor, as in a pipeline that ends in an
    # SVM. From Python 3.12 on, `isinstance` with a protocol does not notice that.
    if not hasattr(model, "predict_proba"):
        return Predictions(np.searchsorted(classes, model.predict(X)))

    class_of_column = np.searchsorted(classes, model.classes_)
    column_of_class = np.full(len(classes), -1)
    column_of_class[class_of_column] = np.arange(len(class_of_column))
    true_columns = column_of_class[truth.values]

    predicted = np.empty(len(true_columns), np.intp)
    of_true_class = np.empty(len(true_columns))
    for block, (probabilities,) in probability_blocks(model, X):
        of_true_class[block] = probabilities[np.arange(len(probabilities)), true_columns[block]]
        predicted[block] = class_of_column[probabilities.argmax(axis=1)]
    of_true_class[true_columns < 0] = 0.0  # The model was fitted on no row of that class.
    if not predicts_argmax(model):
        predicted = np.searchsorted(classes, model.predict(X))
    return Predictions(predicted, of_true_class)
