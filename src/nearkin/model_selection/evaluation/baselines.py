"""The baselines that k-NN has to beat: a constant, a linear model, and two naive forecasts."""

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
SEASONAL_NAIVE = "seasonal naive"

# The lengths of a season that are tried, in steps: the quarters, months, weeks and days of a year,
# the days of a week, and the hours and half hours of a day or a week.
_SEASONS = (4, 7, 12, 24, 48, 52, 168, 336, 364)
_MIN_SEASON_PAIRS = 8
_MAX_SEASON_PAIRS = 20_000  # It bounds the time of the search.
# The change over one season must be below this share of that over the lags beside it. About one
# random walk in twenty passes too, which only adds a baseline.
_MAX_SEASON_RATIO = 0.9
# A multiple of a season is one too. So it must do clearly better, and recur more often.
_MULTIPLE_RATIO = 0.8
_MIN_CYCLES, _MIN_MULTIPLE_CYCLES = 2, 3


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


def series_numbers(
    all_codes: NDArray[np.int32], all_n_levels: list[int], times: Positions
) -> Positions | None:
    """Number each row's series, by the first category in whose levels no time occurs twice."""
    n_times = len(np.unique(times))
    if n_times == len(times):
        return None
    for codes, n_levels in zip(all_codes.T, all_n_levels, strict=True):
        is_repeated = 2 * n_levels <= len(times) <= n_levels * n_times
        if is_repeated and len(np.unique(times * (n_levels + 1) + codes)) == len(times):
            return codes.astype(np.intp)
    return None


def _season(targets: EncodedTargets, train: Positions, times: Positions, series: Positions) -> int:
    """Find the length of the training rows' season, in steps of time, or give 0 for none.

    A trend or a random walk changes more over a longer lag. Targets with a season change less over
    a whole one than over a somewhat shorter or longer lag: their variogram dips there.
    """
    y = targets.values[train]
    if targets.classes is not None:
        y = y == np.bincount(y).argmax()
    order = np.argsort(y)  # So that rounding does not depend on row order.
    stride = times.max() + 2 * max(_SEASONS)  # No lag leads from one series into the next.
    keys, cells = np.unique((series * stride + times)[train[order]], return_inverse=True)
    means = np.bincount(cells, y[order]) / np.bincount(cells)
    starts = np.linspace(0, len(keys) - 1, min(len(keys), _MAX_SEASON_PAIRS)).astype(np.intp)

    def change(lag: int) -> tuple[float, int]:
        """Give the mean size of the change over a lag, apart from drift, and its count of pairs."""
        ends = np.searchsorted(keys, keys[starts] + lag).clip(max=len(keys) - 1)
        changes = (means[ends] - means[starts])[keys[ends] == keys[starts] + lag]
        if len(changes) < _MIN_SEASON_PAIRS:
            return math.nan, 1
        return float(np.abs(changes - np.median(changes)).mean()), len(changes)

    best, least = 0, math.inf
    for season in _SEASONS:
        is_multiple = best > 0 and season % best == 0
        if np.ptp(times[train]) + 1 < season * (
            _MIN_MULTIPLE_CYCLES if is_multiple else _MIN_CYCLES
        ):
            continue
        whole, n_pairs = change(season)
        beside = np.min([change(round(season * share))[0] for share in (0.7, 1.3)])
        ratio = min(_MAX_SEASON_RATIO, 1 - 2 / math.sqrt(n_pairs))  # Few pairs dip by chance.
        if whole < ratio * beside and whole < least * (_MULTIPLE_RATIO if is_multiple else 1):
            best, least = season, whole
    return best


def naive_forecasts(
    targets: EncodedTargets,
    split: Split,
    times: Positions,
    series: Positions | None,
    store: IO[bytes],
) -> dict[str, Predictions]:
    """Repeat each series' last known value, and its last season if there are seasons.

    `times` are from `time_steps`. A row whose series was not learned goes by the whole table.
    """
    whole = np.zeros(len(times), np.intp)
    if series is None:
        series = whole
    forecasts = {LAST_KNOWN: _last_known(targets, split, times, [whole, series], store)}
    if season := _season(targets, split[0], times, series):
        phases = times % season
        poolings = [whole, phases, series, series * season + phases]
        forecasts[SEASONAL_NAIVE] = _last_known(targets, split, times, poolings, store)
    return forecasts


def _last_rows(
    split: Split, times: Positions, poolings: list[Positions]
) -> tuple[Positions, Positions, Positions]:
    """Give the training rows at the last time of each pool, their pools, and each test row's pool.

    Each of `poolings` numbers a pool for each row, or is negative. A test row gets its pool in the
    last of them where that has training rows.
    """
    train, test = split
    all_rows, all_keys = [], []
    test_keys = np.zeros(len(test), np.intp)
    first_key = 0
    for pools in poolings:
        rows = train[pools[train] >= 0]
        distinct, keys = np.unique(pools[rows], return_inverse=True)
        last_times = np.full(len(distinct), -1)
        np.maximum.at(last_times, keys, times[rows])
        is_last = times[rows] == last_times[keys]
        all_rows.append(rows[is_last])
        all_keys.append(first_key + keys[is_last])
        is_learned = np.isin(pools[test], distinct)
        test_keys[is_learned] = first_key + np.searchsorted(distinct, pools[test[is_learned]])
        first_key += len(distinct)
    return np.concatenate(all_rows), np.concatenate(all_keys), test_keys


def _last_known(
    targets: EncodedTargets,
    split: Split,
    times: Positions,
    poolings: list[Positions],
    store: IO[bytes],
) -> Predictions:
    """Predict the mean or the class shares at the last training time of each row's pool."""
    train, test = split
    rows, keys, test_keys = _last_rows(split, times, poolings)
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
