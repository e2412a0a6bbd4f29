"""How the error moves with k and with the number of rows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.diagnostics.sample import MAX_ASKED, Sample
from nearkin.index.validation import check_count

Counts = NDArray[np.int64]

_MAX_K = 200
_RESAMPLED_ROWS, _RESAMPLED_ANSWERS = 2048, 1 << 16


def _targets_sample(X: Any, y: Any, metric: Any, task: str | None) -> Sample:
    if y is None and not isinstance(X, Sample):
        raise ValueError("This needs y, a target for each row.")
    return Sample.of(X, y, metric, task)


def _ks(given: Iterable[int] | None, most: int, count: int) -> Counts:
    if given is None:
        return np.unique(
            np.geomspace(1, min(-(-most // 2), _MAX_K), count).round().astype(np.int64)
        )
    ks = np.unique([check_count(k, "each k") for k in given])
    if not len(ks) or ks[-1] > most:
        raise ValueError(
            f"ks must hold numbers from 1 to {most}, the rows that can be searched; got {ks}."
        )
    return ks


def _measure(sample: Sample) -> str:
    return "mean squared error" if sample.classes is None else "error rate"


class ValidationCurve(NamedTuple):
    """The error at each k."""

    ks: Counts
    training: Floats  # Each row counts among its own neighbours.
    validation: Floats  # It is left out.
    best_k: int
    # The least and the largest k within a standard error of the best.
    good_range: tuple[int, int]
    measure: str


def validation_curve(
    X: Any,
    y: Any,
    metric: Any = "euclidean",
    ks: Iterable[int] | None = None,
    task: str | None = None,
) -> ValidationCurve:
    """Set training error against leave-one-out error, by k.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    y : array-like
    metric : str or callable, default="euclidean"
    ks : sequence of int, optional
        By default, from 1 to half the rows, or 200.
    task : {"classification", "regression"}, optional
        By default, words and a few whole numbers are classes.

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
    sample = _targets_sample(X, y, metric, task)
    ks, asked = _ks(ks, sample.size - 1, 40), sample.part(slice(MAX_ASKED))
    losses = sample.losses(ks, asked, leaves_out=True)
    errors = losses.mean(axis=0)
    best = int(errors.argmin())
    good = ks[errors <= errors[best] + losses[:, best].std() / np.sqrt(asked.size)]
    training = sample.losses(ks, asked).mean(axis=0)
    return ValidationCurve(
        ks, training, errors, int(ks[best]), (int(good[0]), int(good[-1])), _measure(sample)
    )


class BiasVariance(NamedTuple):
    """The parts of the squared error at each k. For classes, it is that of the probabilities."""

    ks: Counts
    bias: Floats  # Squared, and including the noise, which no resampling can tell from it.
    variance: Floats
    error: Floats
    train_size: int


def bias_variance(
    X: Any,
    y: Any,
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
    sample = _targets_sample(X, y, metric, task)
    n_outputs = 1 if sample.classes is None else len(sample.classes)
    n_asked = min(sample.size // 4, 1000, max(20, _RESAMPLED_ANSWERS // n_outputs))
    asked, n_others = sample.part(slice(n_asked)), sample.size - n_asked
    size = (
        min(n_others // 2, _RESAMPLED_ROWS)
        if train_size is None
        else check_count(train_size, "train_size")
    )
    if size > n_others:
        raise ValueError(f"train_size may be up to {n_others}, the rows that are not held out.")
    ks, rng = _ks(ks, size, 12), np.random.default_rng(0)
    truth = (
        asked.targets[:, None]
        if sample.classes is None
        else asked.targets[:, None] == np.arange(n_outputs)
    )
    mean_misses, errors = np.zeros((len(ks), n_asked, n_outputs)), np.zeros(len(ks))
    for _ in range(check_count(n_resamples, "n_resamples")):
        resample = sample.part(n_asked + rng.choice(n_others, size, replace=False))
        search = resample.search(ks, asked.rows)
        for place, params in enumerate(search.all_params):
            misses = search.expected_targets(params) - truth
            mean_misses[place] += misses / n_resamples
            errors[place] += np.square(misses).sum() / (n_asked * n_resamples)
    bias = np.square(mean_misses).sum(axis=(1, 2)) / n_asked
    return BiasVariance(ks, bias, np.maximum(errors - bias, 0), errors, size)


class LearningCurve(NamedTuple):
    """The held-out error at each number of training rows."""

    sizes: Counts
    errors: Floats
    k: int
    measure: str


def learning_curve(
    X: Any, y: Any, metric: Any = "euclidean", k: int = 5, task: str | None = None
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
    sample = _targets_sample(X, y, metric, task)
    n_asked = min(sample.size // 4, MAX_ASKED)
    n_others, k = sample.size - n_asked, min(check_count(k, "k"), sample.size - n_asked)
    sizes = np.unique(
        np.geomspace(min(max(2 * k, 10, n_others // 100), n_others), n_others, 8)
        .round()
        .astype(np.int64)
    )
    errors = [
        # Small sizes are averaged over several disjoint sets of rows.
        np.mean(
            [
                sample.part(slice(first, first + size)).losses([k], sample.part(slice(n_asked)))
                for first in range(n_asked, sample.size - size + 1, size)[:5]
            ]
        )
        for size in sizes
    ]
    return LearningCurve(sizes, np.array(errors), k, _measure(sample))
