"""What the neighbours say of the labels: the best possible error, overlap, and odd rows."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats, Positions
from nearkin.diagnostics.sample import MAX_SEARCHED, Sample
from nearkin.estimators.outliers import LocalOutlierFactor
from nearkin.index.validation import check_count

_MAX_SCORED, _MAX_CHECKED = 10_000, 20_000
_MAX_OVERLAPPING = 1000
_SUSPECT_MISS, _OUTLYING = 4.0, 1.5


class ErrorBounds(NamedTuple):
    """Between which the best possible error rate lies."""

    lower: float
    upper: float  # The error of 1-NN.


def bayes_error_bounds(X: Any, y: Any, metric: Any = "euclidean") -> ErrorBounds:
    """Bound the error that no classifier can beat, from that of 1-NN (Cover and Hart, 1967).

    The lower bound holds in the limit of many rows. With few rows for their dimension, 1-NN does
    worse than in the limit, and a better model may go below it.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    y : array-like of labels
    metric : str or callable, default="euclidean"

    Returns
    -------
    named tuple of ``lower`` and ``upper``

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.diagnostics.bayes_error_bounds([[0], [1], [8], [9]], ["a", "a", "b", "b"])
    ErrorBounds(lower=0.0, upper=0.0)
    """
    sample = Sample.of(X, y, metric, "classification")
    shares = sample.left_out_answers(1, _MAX_SCORED)
    error = 1 - float(shares[np.arange(shares.shape[0]), sample.targets[: shares.shape[0]]].mean())
    chance = 1 - 1 / max(shares.shape[1], 2)
    return ErrorBounds(min(chance * (1 - math.sqrt(max(1 - error / chance, 0))), error), error)


class Overlap(NamedTuple):
    """Whose neighbours each class has."""

    classes: NDArray[Any]
    shares: Floats  # Of each class (column) among the neighbours of each class (row).
    overall: float  # The share of all neighbours that are of another class.


def class_overlap(X: Any, y: Any, metric: Any = "euclidean", k: int = 10) -> Overlap:
    """Measure how much the classes mingle.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    y : array-like of labels
    metric : str or callable, default="euclidean"
    k : int, default=10

    Returns
    -------
    named tuple of ``classes`` (the 1,000 largest at most), ``shares`` and ``overall``

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.diagnostics.class_overlap([[0], [1], [8], [9]], ["a", "a", "b", "b"], k=2).shares
    array([[0.5, 0.5],
           [0.5, 0.5]])
    """
    sample = Sample.of(X, y, metric, "classification")
    shares = sample.left_out_answers(check_count(k, "k"), _MAX_SCORED)
    own = sample.targets[: shares.shape[0]]
    totals = (
        sparse.csr_array((np.ones(len(own)), (own, np.arange(len(own)))), shares.shape[::-1])
        @ shares
    )
    sizes = np.bincount(own, minlength=shares.shape[1])
    shown = np.sort(
        np.argsort(-sizes, kind="stable")[: min(np.count_nonzero(sizes), _MAX_OVERLAPPING)]
    )
    table = totals[shown][:, shown].toarray() / sizes[shown, None]
    return Overlap(
        np.asarray(sample.classes)[shown], table, 1 - float(totals.diagonal().sum()) / len(own)
    )


class Suspects(NamedTuple):
    """Rows whose target is at odds with their neighbours', the oddest first."""

    rows: Positions
    targets: NDArray[Any]
    suggested: NDArray[Any]
    scores: Floats  # The suggested class's lead in the vote, or the miss in typical misses.
    n_checked: int


def suspect_labels(
    X: Any,
    y: Any,
    metric: Any = "euclidean",
    k: int = 10,
    task: str | None = None,
    max_rows: int = _MAX_CHECKED,
) -> Suspects:
    """Rank the rows that their neighbours outvote, or whose amount they miss by far.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    y : array-like
    metric : str or callable, default="euclidean"
    k : int, default=10
    task : {"classification", "regression"}, optional
        By default, words and a few whole numbers are classes.
    max_rows : int, default=20_000
        How many rows to check.

    Returns
    -------
    named tuple of ``rows``, ``targets``, ``suggested``, ``scores`` and ``n_checked``

    Examples
    --------
    >>> import nearkin as nk
    >>> found = nk.diagnostics.suspect_labels([[x] for x in range(8)], list("aaabaaaa"), k=3)
    >>> found.rows, found.suggested
    (array([3]), array(['a'], dtype='<U1'))
    """
    sample = Sample.of(X, y, metric, task, max(check_count(max_rows, "max_rows"), MAX_SEARCHED))
    answers = sample.left_out_answers(check_count(k, "k"), max_rows)
    own = sample.targets[: answers.shape[0]]
    if sample.classes is None:
        misses, suggested = np.abs(answers - own), answers
        scores = misses / (1.4826 * np.median(misses) or misses.mean() or 1.0)
        is_suspect = scores > _SUSPECT_MISS
    else:
        scores = answers.max(axis=1).toarray() - answers[np.arange(len(own)), own]
        is_suspect, own, suggested = (
            scores > 1e-9,
            sample.classes[own],
            sample.classes[answers.argmax(axis=1)],
        )
    order = np.flatnonzero(is_suspect)[np.argsort(-scores[is_suspect], kind="stable")]
    return Suspects(sample.positions[order], own[order], suggested[order], scores[order], len(own))


class Outliers(NamedTuple):
    """Rows in far emptier surroundings than their neighbours are, the loneliest first."""

    rows: Positions
    scores: Floats  # Local outlier factors, where 1 is ordinary.
    n_checked: int


def outliers(
    X: Any, metric: Any = "euclidean", k: int = 20, max_rows: int = _MAX_CHECKED
) -> Outliers:
    """Rank the rows whose local outlier factor is above 1.5.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    metric : str or callable, default="euclidean"
    k : int, default=20
    max_rows : int, default=20_000
        How many rows to check.

    Returns
    -------
    named tuple of ``rows``, ``scores`` and ``n_checked``

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.diagnostics.outliers([[0], [1], [2], [3], [50]], k=2).rows
    array([4])
    """
    sample = Sample.of(X, None, metric, most=max(check_count(max_rows, "max_rows"), 2))
    detector = LocalOutlierFactor(min(check_count(k, "k"), sample.size - 1), metric=sample.metric)
    scores = -detector.fit(sample.rows).negative_outlier_factor_.astype(np.float64)
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > _OUTLYING)]
    return Outliers(sample.positions[order], scores[order], sample.size)
