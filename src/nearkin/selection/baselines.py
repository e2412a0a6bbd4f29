"""What a model has to beat: one constant answer, and a linear model."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, StandardScaler

from nearkin.tables.schema import Features

_MOST_ROWS = 100_000
_MOST_DENSE_COLUMNS = 1000
_MOST_COEFFICIENTS = 5_000_000


def constant_baseline(y: NDArray[Any], is_classifier: bool) -> Any:
    """Fit the commonest class, with the classes' shares for probabilities, or the mean."""
    return (DummyClassifier() if is_classifier else DummyRegressor()).fit(np.zeros(len(y)), y)


class LinearBaseline:
    """Logistic or ridge regression on standardised numbers, one-hot levels and TF-IDF."""

    def __init__(self, features: Features, y: NDArray[Any], is_classifier: bool) -> None:
        rows = np.lexsort((y, features.hashes()))[:: -(-len(y) // _MOST_ROWS)]
        features, y = features.take(rows), y[rows]
        self._scaler = make_pipeline(MaxAbsScaler(), StandardScaler()).fit(self._numbers(features))
        self._columns: Any = slice(None)
        matrix, n_classes = self._matrix(features), len(set(y)) if is_classifier else 1
        if matrix.shape[1] * n_classes > _MOST_COEFFICIENTS:
            uses = np.asarray((matrix != 0).sum(axis=0)).ravel()
            self._columns = np.argsort(-uses, kind="stable")[: 1 + _MOST_COEFFICIENTS // n_classes]
            matrix = matrix[:, self._columns]
        if is_classifier:
            self._model = LogisticRegression(max_iter=300) if n_classes > 1 else DummyClassifier()
        else:
            self._model = (
                Ridge()
                if sparse.issparse(matrix) or len(y) < 3
                else RidgeCV(10.0 ** np.arange(-2, 4))
            )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            warnings.filterwarnings("ignore", "The number of unique classes")
            self._model.fit(matrix, y)

    @staticmethod
    def _numbers(features: Features) -> NDArray[np.float64]:
        return np.column_stack([features.numbers, np.zeros(features.n_rows)])  # Never empty.

    def _matrix(self, features: Features) -> Any:
        parts = [
            self._scaler.transform(self._numbers(features)),
            features.indicators(),
            *features.blocks,
        ]
        if sum(part.shape[1] for part in parts if sparse.issparse(part)) > _MOST_DENSE_COLUMNS:
            return sparse.hstack([sparse.csr_array(part) for part in parts], "csr")[
                :, self._columns
            ]
        return np.hstack([part.toarray() if sparse.issparse(part) else part for part in parts])[
            :, self._columns
        ]

    @property
    def classes_(self) -> NDArray[Any]:
        """The sorted labels."""
        return self._model.classes_

    def predict(self, features: Features) -> NDArray[Any]:
        """Give classes or amounts."""
        return self._model.predict(self._matrix(features))

    def predict_proba(self, features: Features) -> NDArray[np.float64]:
        """Give the classes' probabilities."""
        return self._model.predict_proba(self._matrix(features))
