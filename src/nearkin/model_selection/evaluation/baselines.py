"""The baselines that k-NN has to beat: a constant, and a linear model."""

import math
import warnings
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, StandardScaler

from nearkin._utils.arrays import Floats, Positions
from nearkin.model_selection.evaluation.predictions import (
    EncodedTargets,
    Predictions,
    predict_test_rows,
)
from nearkin.model_selection.scoring.probability_store import ConstantProbabilities
from nearkin.tables.schema import Features, stack_columns
from nearkin.tables.table import Table

_MAX_LINEAR_CLASSES = 2000
_MAX_ROWS = 100_000
_MAX_ROWS_TIMES_CLASSES = 1 << 25
_MAX_DENSE_COLUMNS = 1000
_MAX_COEFFICIENTS = 5_000_000


def numeric_kinds(rows: Any) -> dict[Any, str] | None:
    """Give `kinds` that read every numeric column as a number, as a plain estimator does."""
    if not isinstance(rows, Table):
        return None
    names = [column.name for column in rows.columns if column.values.dtype.kind in "fiub"]
    return dict.fromkeys(names, "number") or None


def baseline_predictions(
    train: Features,
    train_targets: EncodedTargets,
    test: Features,
    test_targets: EncodedTargets,
    store: IO[bytes],
) -> dict[str, Predictions]:
    """Fit each baseline on the training rows, and predict the test rows."""
    y = train_targets.values
    truth = test_targets.values
    if train_targets.classes is None:
        return {
            "mean": Predictions(np.full(len(truth), y.mean())),
            "linear": _linear_predictions(train, y, test, test_targets, store),
        }
    n_classes = len(train_targets.classes)
    priors = np.bincount(y, minlength=n_classes) / len(y)
    commonest = np.full(len(truth), priors.argmax())
    probabilities = ConstantProbabilities(priors, len(truth))
    baselines = {"majority": Predictions(commonest, priors[truth], [probabilities])}
    if n_classes <= _MAX_LINEAR_CLASSES:
        numbered = EncodedTargets(truth, np.arange(n_classes))  # It is fitted on class numbers.
        baselines["linear"] = _linear_predictions(train, y, test, numbered, store)
    return baselines


def _linear_predictions(
    train: Features, y: NDArray[Any], test: Features, truth: EncodedTargets, store: IO[bytes]
) -> Predictions:
    """Predict by logistic or ridge regression."""
    is_classifier = truth.is_classification
    rows = _subsample(train, y, is_classifier)
    y = y[rows]
    n_classes = len(set(y)) if is_classifier else 1
    X_train, X_test = _design_matrices(train.take(rows), test, n_classes)
    model = _linear_classifier(n_classes) if is_classifier else _linear_regressor(X_train)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        warnings.filterwarnings("ignore", "The number of unique classes")
        if train.vectors and n_classes > 1:
            model.C = _best_c(X_train, y)
        model.fit(X_train, y)
    return predict_test_rows(model, X_test, truth, store)


def _subsample(train: Features, y: NDArray[Any], is_classifier: bool) -> Positions:
    """Choose the rows to fit on by their content, so that their order does not matter."""
    n_classes = len(set(y)) if is_classifier else 1
    max_rows = min(_MAX_ROWS, _MAX_ROWS_TIMES_CLASSES // n_classes)
    step = math.ceil(len(y) / max_rows)
    return np.lexsort((y, train.hashes()))[::step]


def _design_matrices(train: Features, test: Features, n_classes: int) -> tuple[Any, Any]:
    """Join standardised numbers, one-hot levels and TF-IDF; if too wide, keep the densest."""

    def numbers(features: Features) -> Floats:
        return np.column_stack([features.numbers, np.zeros(features.n_rows)])  # Never empty.

    scaler = make_pipeline(MaxAbsScaler(), StandardScaler()).fit(numbers(train))

    def matrix(features: Features) -> Any:
        matrices = [scaler.transform(numbers(features)), features.one_hot(), *features.vectors]
        return stack_columns(matrices, _MAX_DENSE_COLUMNS)

    X_train, X_test = matrix(train), matrix(test)
    if X_train.shape[1] * n_classes <= _MAX_COEFFICIENTS:
        return X_train, X_test
    n_nonzero = np.asarray((X_train != 0).sum(axis=0)).ravel()
    columns = np.argsort(-n_nonzero, kind="stable")[: 1 + _MAX_COEFFICIENTS // n_classes]
    return X_train[:, columns], X_test[:, columns]


def _linear_classifier(n_classes: int) -> BaseEstimator:
    return LogisticRegression(max_iter=300) if n_classes > 1 else DummyClassifier()


def _linear_regressor(X: Any) -> BaseEstimator:
    if sparse.issparse(X) or X.shape[0] < 3:
        return Ridge()
    return RidgeCV(10.0 ** np.arange(-2, 4))


def _best_c(X: Any, y: NDArray[Any]) -> float:
    """Choose C on a quarter of the rows: vectors of length 1 need a far weaker penalty."""
    is_validation = np.arange(len(y)) % 4 == 0
    if len(set(y[~is_validation])) < 2:
        return 1.0
    model = LogisticRegression(max_iter=300, warm_start=True)
    scores = {}
    for c in 1.0, 10.0, 100.0:
        model.set_params(C=c).fit(X[~is_validation], y[~is_validation])
        scores[c] = model.score(X[is_validation], y[is_validation])
    return max(scores, key=scores.__getitem__)
