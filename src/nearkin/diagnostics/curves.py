"""Validation, bias-variance and learning curves: the error by k and by the number of rows."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, TableLike, TargetsLike, check_count
from nearkin._utils.progress import as_job
from nearkin.diagnostics.sample import MAX_QUERIES, Sample
from nearkin.estimators.docstrings import documented
from nearkin.storage.objects import stored

Counts = NDArray[np.int64]

# The limits below keep a diagnostic quick on large data.
_MAX_K = 200
_N_VALIDATION_KS = 40

# For `bias_variance`.
_N_BIAS_VARIANCE_KS = 12
_MAX_DEFAULT_TRAIN_SIZE = 2048
_MIN_TEST_ROWS = 20
_MAX_TEST_ROWS = 1000
_MAX_TEST_PROBABILITIES = 1 << 16

# For `learning_curve`.
_N_TRAIN_SIZES = 8
_MAX_REPEATS = 5


def _sample_with_targets(X: TableLike, y: TargetsLike, metric: Any, task: str | None) -> Sample:
    if y is None and not isinstance(X, Sample):
        raise ValueError("This needs y, a target for each row.")
    return Sample.of(X, y, metric, task)


def _log_spaced(first: int, last: int, count: int) -> Counts:
    """Give up to `count` different whole numbers, evenly spaced on a log scale."""
    return np.unique(np.geomspace(first, last, count).round().astype(np.int64))


def _checked_ks(given: Iterable[int] | None, max_k: int, default_count: int) -> Counts:
    if given is None:
        return _log_spaced(1, min(math.ceil(max_k / 2), _MAX_K), default_count)
    ks = np.unique([check_count(k, "each k") for k in given])
    if not len(ks) or ks[-1] > max_k:
        raise ValueError(
            f"ks must hold numbers from 1 to {max_k}, the rows that can be searched; got {ks}."
        )
    return ks


def measure_of(sample: Sample) -> str:
    """Name the error that the curves show."""
    return "mean squared error" if sample.classes is None else "error rate"


@stored
class ValidationCurve(NamedTuple):
    """The error at each k."""

    ks: Counts
    training: Floats  # Each row counts among its own neighbours.
    validation: Floats  # Each row is left out of its own neighbours.
    best_k: int
    # The least and the largest k within a standard error of the best.
    good_range: tuple[int, int]
    measure: str


@documented()
@as_job("Scoring each k")
def validation_curve(
    X: TableLike,
    y: TargetsLike,
    metric: Any = "euclidean",
    ks: Iterable[int] | None = None,
    task: str | None = None,
) -> ValidationCurve:
    """Measure the training error and the leave-one-out error at each k.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    y : array-like
    metric : str or callable, default="euclidean"
    ks : sequence of int, optional
        By default, from 1 to half the rows, or 200.
    $task

    Returns
    -------
    named tuple
        ``ks``, ``training``, ``validation``, ``best_k``, the name of the ``measure``, and
        ``good_range``: a smaller k overfits, and a larger one underfits.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> curve = nk.diagnostics.validation_curve(*load_iris(return_X_y=True), ks=[1, 19, 70])
    >>> curve.training.round(2), curve.best_k
    (array([0.  , 0.02, 0.07]), 19)
    """
    return error_at_each_k(_sample_with_targets(X, y, metric, task), MAX_QUERIES, ks)


def error_at_each_k(sample: Sample, n_queries: int, ks: Iterable[int] | None) -> ValidationCurve:
    """Give the validation curve of a sample's first rows, which are searched among all its rows."""
    ks = _checked_ks(ks, sample.size - 1, _N_VALIDATION_KS)
    queries = sample.head(n_queries)
    losses = sample.losses(ks, queries, leave_one_out=True)
    validation = losses.mean(axis=0)
    training = sample.losses(ks, queries).mean(axis=0)

    best = int(validation.argmin())
    standard_error = losses[:, best].std() / np.sqrt(queries.size)
    good_ks = ks[validation <= validation[best] + standard_error]  # The one-standard-error rule.
    good_range = (int(good_ks[0]), int(good_ks[-1]))
    return ValidationCurve(ks, training, validation, int(ks[best]), good_range, measure_of(sample))


@stored
class BiasVariance(NamedTuple):
    """The bias-variance decomposition at each k: of the squared error, or of the Brier score."""

    ks: Counts
    bias: Floats  # Squared, and including the noise, which no resampling can tell from it.
    variance: Floats
    error: Floats
    train_size: int


@as_job("Measuring bias and variance")
def bias_variance(
    X: TableLike,
    y: TargetsLike,
    metric: Any = "euclidean",
    ks: Iterable[int] | None = None,
    task: str | None = None,
    train_size: int | None = None,
    n_resamples: int = 20,
) -> BiasVariance:
    """Split the held-out squared error into bias and variance, by refitting on random subsets.

    Subsets that overlap vary less than fresh data would, so a small table understates variance.

    Parameters
    ----------
    X, y, metric, ks, task
        As in `validation_curve`.
    train_size : int, optional
        The rows in each subset; by default half of those not held out, up to 2,048.
    n_resamples : int, default=20

    Returns
    -------
    named tuple of ``ks``, ``bias``, ``variance``, ``error`` and ``train_size``

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> import nearkin as nk
    >>> found = nk.diagnostics.bias_variance(*load_diabetes(return_X_y=True), ks=[1, 50])
    >>> bool(found.variance[0] > 10 * found.variance[1])
    True
    """
    sample = _sample_with_targets(X, y, metric, task)
    n_test = min(sample.size // 4, _max_test_rows(sample))
    n_train = sample.size - n_test
    train_size = _checked_train_size(train_size, n_train)
    rng = np.random.default_rng(0)
    subsets = [
        n_test + rng.choice(n_train, train_size, replace=False)
        for _ in range(check_count(n_resamples, "n_resamples"))
    ]
    return decompose_error(((sample.take(rows), sample.head(n_test)) for rows in subsets), ks)


def _max_test_rows(sample: Sample) -> int:
    n_columns = 1 if sample.classes is None else len(sample.classes)  # Of a prediction.
    return min(_MAX_TEST_ROWS, max(_MIN_TEST_ROWS, _MAX_TEST_PROBABILITIES // n_columns))


def decompose_error(
    splits: Iterable[tuple[Sample, Sample]], ks: Iterable[int] | None
) -> BiasVariance:
    """Split the error of several training sets of one size, each paired with the same test rows."""
    totals: Any = 0.0  # Of the residuals, as (k, row, class).
    squares: Any = 0.0
    n_splits = 0
    for train, all_test in splits:
        ks = _checked_ks(ks, train.size, _N_BIAS_VARIANCE_KS)
        test = all_test.head(_max_test_rows(all_test))
        truth = test.targets[:, None]
        if test.classes is not None:
            truth = truth == np.arange(len(test.classes))  # One-hot.
        search = train.search(ks, test.rows)
        residuals = np.array([search.expected_targets(one) - truth for one in search.all_params])
        totals += residuals
        squares += np.square(residuals).sum(axis=(1, 2))
        n_splits += 1
    errors = squares / (test.size * n_splits)
    bias = np.square(totals / n_splits).sum(axis=(1, 2)) / test.size
    return BiasVariance(np.asarray(ks), bias, np.maximum(errors - bias, 0), errors, train.size)


def _checked_train_size(given: int | None, n_train: int) -> int:
    if given is None:
        return min(n_train // 2, _MAX_DEFAULT_TRAIN_SIZE)
    train_size = check_count(given, "train_size")
    if train_size > n_train:
        raise ValueError(f"train_size may be up to {n_train}, the rows that are not held out.")
    return train_size


@stored
class LearningCurve(NamedTuple):
    """The held-out error at each number of training rows."""

    sizes: Counts
    errors: Floats
    k: int | None  # None if a model was tuned at each size.
    measure: str


@as_job("Scoring each number of rows")
def learning_curve(
    X: TableLike, y: TargetsLike, metric: Any = "euclidean", k: int = 5, task: str | None = None
) -> LearningCurve:
    """Show whether more rows would help.

    Parameters
    ----------
    X, y, metric, task
        As in `validation_curve`.
    k : int, default=5

    Returns
    -------
    named tuple of ``sizes``, ``errors``, ``k`` and the name of the ``measure``

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> import nearkin as nk
    >>> errors = nk.diagnostics.learning_curve(*load_digits(return_X_y=True)).errors
    >>> bool(errors[0] > 0.2 and errors[-1] < 0.03)
    True
    """
    sample = _sample_with_targets(X, y, metric, task)
    test = sample.head(min(sample.size // 4, MAX_QUERIES))
    train = sample.take(slice(test.size, None))
    k = min(check_count(k, "k"), train.size)
    smallest = min(max(2 * k, 10, train.size // 100), train.size)
    sizes = _log_spaced(smallest, train.size, _N_TRAIN_SIZES)
    errors = [_mean_error(train, test, k, size) for size in sizes]
    return LearningCurve(sizes, np.array(errors), k, measure_of(sample))


def _mean_error(train: Sample, test: Sample, k: int, size: int) -> float:
    """Average the test error over up to `_MAX_REPEATS` disjoint training sets of one size."""
    n_repeats = min(train.size // size, _MAX_REPEATS)
    subsets = (train.take(slice(size * number, size * (number + 1))) for number in range(n_repeats))
    return float(np.mean([subset.losses([k], test) for subset in subsets]))
