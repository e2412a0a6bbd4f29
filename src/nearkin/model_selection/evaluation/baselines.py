"""The baselines that k-NN has to beat: a constant, a linear model, and the last known value."""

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

from nearkin._utils.arrays import Floats, Positions, TableLike
from nearkin._utils.threads import blocks
from nearkin.estimators.decisions import decide
from nearkin.estimators.probabilities import rows_at_once
from nearkin.model_selection.scoring.predictions import (
    ConstantProbabilities,
    EncodedTargets,
    Predictions,
    keep_probabilities,
    predict_test_rows,
)
from nearkin.model_selection.splits.cv_splits import Split
from nearkin.tables.schema import Features, stack_columns
from nearkin.tables.table import Table

# These bound the time and the memory of the linear baseline.
_MAX_LINEAR_CLASSES = 2000
_MAX_ROWS = 100_000
_MAX_ROWS_TIMES_CLASSES = 1 << 25
_MAX_DENSE_COLUMNS = 1000
_MAX_COEFFICIENTS = 5_000_000

LAST_KNOWN = "last known"


def numeric_kinds(rows: TableLike) -> dict[Any, str] | None:
    """Give `kinds` that read every numeric column as a number, as `KNeighbors*` estimators do."""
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
    costs = train_targets.class_costs()
    constant = np.repeat(decide(priors[None], costs), len(truth))
    probabilities = ConstantProbabilities(priors, len(truth))
    baselines = {"majority": Predictions(constant, priors[truth], [probabilities])}
    if n_classes <= _MAX_LINEAR_CLASSES:
        numbered = EncodedTargets(truth, np.arange(n_classes))  # It is fitted on class numbers.
        baselines["linear"] = _linear_predictions(train, y, test, numbered, store, costs)
    return baselines


def _linear_predictions(
    train: Features,
    y: NDArray[Any],
    test: Features,
    truth: EncodedTargets,
    store: IO[bytes],
    costs: Floats | None = None,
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
    return predict_test_rows(model, X_test, truth, store, costs)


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
    """Choose the penalty C on a held-out quarter: unit vectors need a far weaker one than 1."""
    is_validation = np.arange(len(y)) % 4 == 0
    if len(set(y[~is_validation])) < 2:
        return 1.0
    model = LogisticRegression(max_iter=300, warm_start=True)
    scores = {}
    for c in 1.0, 10.0, 100.0:
        model.set_params(C=c).fit(X[~is_validation], y[~is_validation])
        scores[c] = model.score(X[is_validation], y[is_validation])
    return max(scores, key=scores.__getitem__)


def series_numbers(features: Features, times: Positions) -> Positions | None:
    """Number each row's series, by the first category in whose levels no time occurs twice."""
    n_times = len(np.unique(times))
    if n_times == len(times):
        return None
    for codes, n_levels in zip(features.codes.T, features.n_levels, strict=True):
        is_repeated = 2 * n_levels <= len(times) <= n_levels * n_times
        if is_repeated and len(np.unique(times * (n_levels + 1) + codes)) == len(times):
            return codes.astype(np.intp)
    return None


def _last_rows(
    split: Split, times: Positions, groups: Positions
) -> tuple[Positions, Positions, Positions]:
    """Give the training rows at each group's last time, their groups, and each test row's group.

    The groups are renumbered from 1. Number 0 stands for the whole table, and serves the test rows
    whose own group has no training row.
    """
    train, test = split
    grouped = train[groups[train] >= 0]
    rows = np.append(train, grouped)
    keys = np.append(np.zeros(len(train), np.intp), groups[grouped] + 1)
    last_times = np.full(groups.max() + 2, -1)
    np.maximum.at(last_times, keys, times[rows])
    is_last = times[rows] == last_times[keys]
    test_keys = groups[test] + 1
    return rows[is_last], keys[is_last], np.where(last_times[test_keys] < 0, 0, test_keys)


def last_known_predictions(
    targets: EncodedTargets,
    split: Split,
    times: Positions,
    groups: Positions | None,
    store: IO[bytes],
) -> Predictions:
    """Predict the mean or the class shares at the last training time of each row's group."""
    train, test = split
    rows, keys, test_keys = _last_rows(
        split, times, np.full(len(times), -1) if groups is None else groups
    )
    y = targets.values
    sizes = np.bincount(keys)[test_keys]
    if targets.classes is None:
        order = np.argsort(y[rows])  # So that rounding does not depend on row order.
        return Predictions(np.bincount(keys[order], y[rows[order]])[test_keys] / sizes)

    n_classes = len(targets.classes)
    priors = np.bincount(y[train], minlength=n_classes) / len(train)
    costs = targets.take(train).class_costs()
    counts = sparse.csr_array((np.ones(len(rows)), (keys, y[rows])), (keys.max() + 1, n_classes))
    predicted, of_true_class, row_blocks = np.empty(len(test), np.intp), np.empty(len(test)), []
    for block in blocks(len(test), rows_at_once(n_classes)):
        # One imaginary row with the overall shares keeps the log loss finite.
        shares = (counts[test_keys[block]].toarray() + priors) / (sizes[block, None] + 1)
        predicted[block] = decide(shares, costs)
        of_true_class[block] = shares[np.arange(len(shares)), y[test[block]]]
        row_blocks.append(keep_probabilities(store, shares.T))
    return Predictions(predicted, of_true_class, row_blocks)
