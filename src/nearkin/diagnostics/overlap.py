"""How much the classes overlap: bounds on the Bayes error, and the classes of neighbours."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats, TableLike, TargetsLike, check_count
from nearkin._utils.progress import as_job
from nearkin.diagnostics.sample import Sample
from nearkin.storage.objects import stored

_MAX_PREDICTED_ROWS = 10_000  # Enough to put a share within a percentage point.
_MAX_OVERLAP_CLASSES = 1000  # The table of shares grows as their square.


def _sparse_probabilities(sample: Sample, k: int) -> sparse.csr_array:
    """Give the leave-one-out probabilities of the first rows, as (row, class)."""
    by_block = sample.leave_one_out_probabilities(k, _MAX_PREDICTED_ROWS)
    return sparse.vstack([sparse.csr_array(shares) for _, shares in by_block], "csr")


@stored
class ErrorBounds(NamedTuple):
    """The Cover-Hart bounds on the Bayes error, which is the lowest possible error rate."""

    lower: float
    upper: float  # The error of 1-NN; in a `Diagnosis`, that of the model if it is lower.


def _cover_hart_bound(error: float, n_classes: int) -> float:
    """Give the lowest Bayes error at which 1-NN can have this error, in the limit of many rows."""
    chance_error = 1 - 1 / max(n_classes, 2)
    return min(chance_error * (1 - math.sqrt(max(1 - error / chance_error, 0))), error)


def tightened(bounds: ErrorBounds, model_error: float, n_classes: int) -> ErrorBounds:
    """Lower the bounds by a model's held-out error, which the Bayes error cannot exceed.

    If the model beats the lower bound, 1-NN was far from its limit of many rows. Both bounds are
    then computed from the model's error instead.
    """
    if model_error <= bounds.lower:
        return ErrorBounds(_cover_hart_bound(model_error, n_classes), model_error)
    return ErrorBounds(bounds.lower, min(bounds.upper, model_error))


@as_job("Bounding the error")
def bayes_error_bounds(X: TableLike, y: TargetsLike, metric: Any = "euclidean") -> ErrorBounds:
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
    probabilities = _sparse_probabilities(sample, 1)
    n_rows, n_classes = probabilities.shape
    error = 1 - float(probabilities[np.arange(n_rows), sample.targets[:n_rows]].mean())
    return ErrorBounds(_cover_hart_bound(error, n_classes), error)


@stored
class Overlap(NamedTuple):
    """The mix of classes among the neighbours of each class."""

    classes: NDArray[Any]
    shares: Floats  # Of each class (column) among the neighbours of each class (row).
    overall: float  # The share of all neighbours that are of another class.


@as_job("Comparing the classes")
def class_overlap(X: TableLike, y: TargetsLike, metric: Any = "euclidean", k: int = 10) -> Overlap:
    """Measure how much the classes overlap, by the classes of each row's neighbours.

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
    probabilities = _sparse_probabilities(sample, check_count(k, "k"))
    n_rows, n_classes = probabilities.shape
    targets = sample.targets[:n_rows]
    one_hot = sparse.csr_array((np.ones(n_rows), (targets, np.arange(n_rows))), (n_classes, n_rows))
    totals = one_hot @ probabilities  # Summed over the rows of each class.
    overall = 1 - float(totals.diagonal().sum()) / n_rows

    sizes = np.bincount(targets, minlength=n_classes)
    n_listed = min(np.count_nonzero(sizes), _MAX_OVERLAP_CLASSES)
    largest = np.sort(np.argsort(-sizes, kind="stable")[:n_listed])
    shares = totals[largest][:, largest].toarray() / sizes[largest, None]
    return Overlap(np.asarray(sample.classes)[largest], shares, overall)
