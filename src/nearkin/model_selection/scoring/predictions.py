"""A model's predictions for test rows, in the form in which they are scored.

Probabilities are written by blocks of rows and read back class by class, because a class's AUC
needs its probability in every row of every split. With many classes they would not all fit in
memory, so beyond a few megabytes they go to a temporary file.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator

from nearkin._utils.arrays import Floats, Positions, TableLike
from nearkin._utils.threads import blocks
from nearkin.estimators.decisions import Costs, class_costs, class_costs_of, decide
from nearkin.estimators.neighbors.classifiers import decides_from_probabilities
from nearkin.estimators.probabilities import probability_blocks
from nearkin.predict.classes import encode_labels

# These two bound the memory of the store, and of one read from it, at 16 MB each.
_MAX_BYTES_IN_MEMORY = 1 << 24
_MAX_VALUES_READ = 1 << 21
# A sparse matrix is kept instead, where the rows average at most this many nonzero probabilities.
_MAX_SPARSE_PER_ROW = 32


def probability_store() -> IO[bytes]:
    """Open the temporary file for the probabilities of one evaluation, which one thread uses."""
    return tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)


class StoredProbabilities(NamedTuple):
    """The probabilities of some rows. Those of each class lie together in the store."""

    store: IO[bytes]
    offset: int
    n_rows: int

    @classmethod
    def write(cls, store: IO[bytes], by_class: Floats) -> "StoredProbabilities":
        """Append an array of shape (class, row)."""
        offset = store.seek(0, os.SEEK_END)
        store.write(np.ascontiguousarray(by_class, np.float64).data)
        return cls(store, offset, by_class.shape[1])

    def read(self, classes: slice) -> Floats:
        """Give some consecutive classes, as (class, row)."""
        class_bytes = self.n_rows * np.dtype(np.float64).itemsize
        self.store.seek(self.offset + classes.start * class_bytes)
        data = self.store.read((classes.stop - classes.start) * class_bytes)
        return np.frombuffer(data).reshape(-1, self.n_rows)


class ConstantProbabilities(NamedTuple):
    """Probabilities that are the same in every row."""

    priors: Floats
    n_rows: int

    def read(self, classes: slice) -> Floats:
        """Give some consecutive classes, as (class, row)."""
        priors = self.priors[classes, None]
        return np.broadcast_to(priors, (len(priors), self.n_rows))


class SparseProbabilities(NamedTuple):
    """Probabilities that are nearly all 0, as those of a few neighbours among many classes are."""

    by_class: sparse.csr_array
    n_rows: int

    def read(self, classes: slice) -> Floats:
        """Give some consecutive classes, as (class, row)."""
        return self.by_class[classes].toarray()


ProbabilityBlock = StoredProbabilities | ConstantProbabilities | SparseProbabilities


def keep_probabilities(store: IO[bytes], by_class: Floats) -> ProbabilityBlock:
    """Keep an array of shape (class, row), in the store unless it is small in sparse form."""
    n_classes, n_rows = by_class.shape
    if n_classes > _MAX_SPARSE_PER_ROW >= np.count_nonzero(by_class) / n_rows:
        return SparseProbabilities(sparse.csr_array(by_class), n_rows)
    return StoredProbabilities.write(store, by_class)


def class_columns(row_blocks: Sequence[ProbabilityBlock], n_classes: int) -> Iterator[Floats]:
    """Yield each class's probability in all the rows."""
    n_rows = sum(block.n_rows for block in row_blocks)
    for classes in blocks(n_classes, max(1, _MAX_VALUES_READ // n_rows)):
        yield from np.hstack([block.read(classes) for block in row_blocks])


class EncodedTargets(NamedTuple):
    """The target of each row: a value, or a class number."""

    values: NDArray[Any]
    classes: NDArray[Any] | None  # The sorted labels, or None for regression.
    costs: Costs = None  # The model's, by which the baselines decide too.

    @classmethod
    def of(cls, y: NDArray[Any], is_classifier: bool, costs: Costs = None) -> "EncodedTargets":
        """Number a classifier's labels; a regressor's values stay as they are."""
        if not is_classifier:
            return cls(y, None)
        classes, numbers = encode_labels(y)
        return cls(numbers, classes, costs)

    @property
    def is_classification(self) -> bool:
        """Whether the values are class numbers."""
        return self.classes is not None

    def take(self, rows: Positions | slice) -> "EncodedTargets":
        """Select rows, keeping all the classes."""
        return self._replace(values=self.values[rows])

    def class_costs(self) -> Floats | None:
        """Give the cost of missing each class, or None. Balanced costs go by these rows."""
        if self.classes is None:
            return None
        totals = np.bincount(self.values, minlength=len(self.classes))
        return class_costs(self.costs, self.classes, totals)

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
    """Replace the constant predictions of several splits by the first one's; else give None.

    A test fold with more of a class leaves less of it to train on, and so gets a lower constant
    probability for it. Pooled, those constants would rank the rows worse than chance.
    """
    by_split = [one for one in pooled.probabilities if isinstance(one, ConstantProbabilities)]
    if len(by_split) < 2:
        return None
    n_rows = len(pooled.values)
    return pooled._replace(
        values=np.full(n_rows, pooled.values[0]),
        probabilities=[by_split[0]._replace(n_rows=n_rows)],
    )


def predict_test_rows(
    model: BaseEstimator,
    X: TableLike,
    truth: EncodedTargets,
    store: IO[bytes],
    costs: Floats | None = None,
) -> Predictions:
    """Predict with a fitted model, whose classes may be only some of those of `truth`.

    `costs`, one for each class of `truth`, make a baseline decide by them.
    """
    classes = truth.classes
    if classes is None:
        return Predictions(np.ravel(model.predict(X)))
    # scikit-learn hides this method by raising from a descriptor, as in a pipeline that ends in an
    # SVM. From Python 3.12 on, `isinstance` with a protocol does not notice that.
    if not hasattr(model, "predict_proba"):
        return Predictions(np.searchsorted(classes, model.predict(X)))

    class_of_column = np.searchsorted(classes, model.classes_)
    own_costs = class_costs_of(model) if costs is None else costs[class_of_column]
    predicted = np.empty(len(truth.values), np.intp)
    of_true_class = np.empty(len(truth.values))
    row_blocks = []
    for block, (probabilities,) in probability_blocks(model, X):
        by_class = np.zeros((len(classes), len(probabilities)))
        by_class[class_of_column] = probabilities.T
        row_blocks.append(keep_probabilities(store, by_class))
        of_true_class[block] = by_class[truth.values[block], np.arange(len(probabilities))]
        predicted[block] = class_of_column[decide(probabilities, own_costs)]
    if costs is None and not decides_from_probabilities(model):
        predicted = np.searchsorted(classes, model.predict(X))
    return Predictions(predicted, of_true_class, row_blocks)
