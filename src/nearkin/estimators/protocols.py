"""What code that takes any of our predictors, such as `evaluate`, may rely on."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import NotFittedError

from nearkin._utils.arrays import TableLike
from nearkin.explain.explanation import Explanations
from nearkin.tables.schema import Schema


def not_fitted_error(estimator: object) -> NotFittedError:
    """Give the error of an estimator that is used before `fit`, in scikit-learn's words."""
    return NotFittedError(
        f"This {type(estimator).__name__} instance is not fitted yet. Call 'fit' with "
        "appropriate arguments before using this estimator."
    )


@runtime_checkable
class Predictor(Protocol):
    """One of our classifiers or regressors, other than those on Dask."""

    def predict(self, X: TableLike) -> NDArray[Any]: ...

    def explain(self, X: TableLike, output: int = 0) -> Explanations: ...

    def far_out(self, X: TableLike) -> NDArray[np.bool_]: ...


class Classifier(Predictor, Protocol):
    """One of our classifiers."""

    @property
    def classes_(self) -> Any: ...

    def predict_proba(self, X: TableLike) -> Any: ...


class FittedPredictor(Predictor, Protocol):
    """A predictor with scikit-learn's fitted attributes."""

    @property
    def n_features_in_(self) -> int: ...

    @property
    def feature_names_in_(self) -> NDArray[Any]: ...


class TrainingData(NamedTuple):
    """The rows that a model has learned, as the user gave them."""

    rows: TableLike
    y: NDArray[Any]
    schema: Schema | None = None  # How the model reads a table, if it does so itself.
    # The fingerprints of rows that the model was tuned on, but dropped by editing or condensing.
    dropped_fingerprints: NDArray[np.uint64] = np.empty(0, np.uint64)


@runtime_checkable
class KeepsRows(Predictor, Protocol):
    """A predictor that can give its training rows back. The LSH predictors cannot."""

    def _training_data(self) -> TrainingData: ...


def training_data_of(model: KeepsRows) -> TrainingData:
    """Give a fitted model's training rows and targets."""
    return model._training_data()
