"""A model's predictions for test rows, in the form in which they are scored."""

from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from nearkin._utils.arrays import Floats, Positions
from nearkin.estimators.neighbors.classifiers import predicts_argmax
from nearkin.estimators.probabilities import probability_blocks
from nearkin.model_selection.scoring.probability_store import (
    ConstantProbabilities,
    ProbabilityBlock,
    keep_probabilities,
)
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
    probabilities: Sequence[ProbabilityBlock] = ()  # Of every class, by blocks of rows.


def concatenate_predictions(by_split: Sequence[Predictions]) -> Predictions:
    """Pool one model's predictions over the splits."""
    values = np.concatenate([one.values for one in by_split])
    probabilities: list[Any] = [one.true_class_probabilities for one in by_split]
    if probabilities[0] is None:
        return Predictions(values)
    row_blocks = [block for one in by_split for block in one.probabilities]
    return Predictions(values, np.concatenate(probabilities), row_blocks)


def as_one_constant(pooled: Predictions) -> Predictions | None:
    """Give the first split's guess to all the rows, if each of several splits has a constant one.

    A fold with more of a class leaves less of it to train on. Pooled, the folds' constants
    therefore rank the rows worse than chance, although none of them ranks any.
    """
    blocks = [one for one in pooled.probabilities if isinstance(one, ConstantProbabilities)]
    if len(blocks) < 2:
        return None
    n_rows = len(pooled.values)
    return pooled._replace(
        values=np.full(n_rows, pooled.values[0]), probabilities=[blocks[0]._replace(n_rows=n_rows)]
    )


def predict_test_rows(
    model: BaseEstimator, X: Any, truth: EncodedTargets, store: IO[bytes]
) -> Predictions:
    """Predict with a fitted model, whose classes may be only some of those of `truth`."""
    classes = truth.classes
    if classes is None:
        return Predictions(np.ravel(model.predict(X)))
    # scikit-learn hides this method by raising from a descriptor, as in a pipeline that ends in an
    # SVM. From Python 3.12 on, `isinstance` with a protocol does not notice that.
    if not hasattr(model, "predict_proba"):
        return Predictions(np.searchsorted(classes, model.predict(X)))

    class_of_column = np.searchsorted(classes, model.classes_)
    predicted = np.empty(len(truth.values), np.intp)
    of_true_class = np.empty(len(truth.values))
    row_blocks = []
    for block, (probabilities,) in probability_blocks(model, X):
        by_class = np.zeros((len(classes), len(probabilities)))
        by_class[class_of_column] = probabilities.T
        row_blocks.append(keep_probabilities(store, by_class))
        of_true_class[block] = by_class[truth.values[block], np.arange(len(probabilities))]
        predicted[block] = class_of_column[probabilities.argmax(axis=1)]
    if not predicts_argmax(model):
        predicted = np.searchsorted(classes, model.predict(X))
    return Predictions(predicted, of_true_class, row_blocks)
