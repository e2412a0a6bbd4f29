"""The linear model that k-NN has to beat."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.dummy import DummyClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, StandardScaler

from nearkin.tables.schema import Features, stack_columns

MAX_LINEAR_CLASSES = 2000
_MAX_ROWS, _MAX_ROWS_TIMES_CLASSES = 100_000, 1 << 25
_MAX_DENSE_COLUMNS = 1000
_MAX_COEFFICIENTS = 5_000_000


def _matrices(learned: Features, held: Features, n_classes: int) -> list[Any]:
    """Join standardised numbers, one-hot levels and TF-IDF, keeping the columns most used."""

    def numbers(features: Features) -> NDArray[np.float64]:
        return np.column_stack([features.numbers, np.zeros(features.n_rows)])  # Never empty.

    scaler, matrices = make_pipeline(MaxAbsScaler(), StandardScaler()).fit(numbers(learned)), []
    for features in learned, held:
        parts = [scaler.transform(numbers(features)), features.one_hot(), *features.vectors]
        matrices.append(stack_columns(parts, _MAX_DENSE_COLUMNS))
    if matrices[0].shape[1] * n_classes <= _MAX_COEFFICIENTS:
        return matrices
    uses = np.asarray((matrices[0] != 0).sum(axis=0)).ravel()
    columns = np.argsort(-uses, kind="stable")[: 1 + _MAX_COEFFICIENTS // n_classes]
    return [matrix[:, columns] for matrix in matrices]


def _best_strength(matrix: Any, y: NDArray[Any]) -> float:
    """Choose C on a quarter of the rows: vectors of length 1 need a far weaker penalty."""
    is_held = np.arange(len(y)) % 4 == 0
    if len(set(y[~is_held])) < 2:
        return 1.0
    model, scores = LogisticRegression(max_iter=300, warm_start=True), {}
    for strength in 1.0, 10.0, 100.0:
        model.set_params(C=strength).fit(matrix[~is_held], y[~is_held])
        scores[strength] = model.score(matrix[is_held], y[is_held])
    return max(scores, key=scores.__getitem__)


def linear_baseline(
    learned: Features, held: Features, y: NDArray[Any], is_classifier: bool
) -> tuple[Any, Any]:
    """Fit logistic or ridge regression, and give it with the held-out rows in its own terms."""
    most = min(_MAX_ROWS, _MAX_ROWS_TIMES_CLASSES // (len(set(y)) if is_classifier else 1))
    rows = np.lexsort((y, learned.hashes()))[:: -(-len(y) // most)]
    y = y[rows]
    n_classes = len(set(y)) if is_classifier else 1
    matrix, asked = _matrices(learned.take(rows), held, n_classes)
    if is_classifier:
        model = LogisticRegression(max_iter=300) if n_classes > 1 else DummyClassifier()
    elif sparse.issparse(matrix) or len(y) < 3:
        model = Ridge()
    else:
        model = RidgeCV(10.0 ** np.arange(-2, 4))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        warnings.filterwarnings("ignore", "The number of unique classes")
        if learned.vectors and n_classes > 1:
            model.C = _best_strength(matrix, y)
        return model.fit(matrix, y), asked
