"""Rows to check by hand: those whose target differs from their neighbours', and outliers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import (
    CheckedRows,
    Floats,
    Positions,
    TableLike,
    TargetsLike,
    check_count,
)
from nearkin._utils.progress import as_job, tracked
from nearkin.algorithms.config import SearchParams
from nearkin.diagnostics.sample import Sample
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.outliers import LocalOutlierFactor
from nearkin.index import FrozenIndex
from nearkin.storage.objects import stored

MIN_SUSPECT_Z_SCORE = 4.0  # Normal noise exceeds this in about one row of 16,000.

_MAX_SEARCHED_ROWS = 100_000
# For normal residuals, from a quantile of their absolute values to their standard deviation.
_MEDIAN_TO_STD = 1.4826
_NINTH_DECILE_TO_STD = 0.608
# The rows are binned by their prediction, and each bin needs enough rows for its ninth decile.
_MAX_BINS = 20
_MIN_BIN_ROWS = 100
_DEFAULT_MAX_ROWS = 20_000
_MIN_SUSPECT_MARGIN = 1e-9  # More than rounding.
_MIN_OUTLIER_FACTOR = 1.5  # As under `LocalOutlierFactor`'s default contamination.


class Votes(NamedTuple):
    """For each row, the vote of its neighbours."""

    winners: NDArray[np.intp]  # Class numbers.
    own_shares: Floats  # Of the row's own class.
    margins: Floats  # The winner's share, minus the own class's.


class Residuals(NamedTuple):
    """For each row, its neighbours' median target, and its own robust z-score about that."""

    medians: Floats
    scales: Floats
    z_scores: Floats


def _by_part(
    measure: Callable[[Sample, int, int], Floats], sample: Sample, k: int, count: int
) -> Floats:
    """Give three figures for each of the first `count` rows, from its own part of the sample.

    The parts have a bounded size, so the time is linear in the rows in any dimension.
    """
    count = min(count, sample.size)
    n_parts = math.ceil(sample.size / _MAX_SEARCHED_ROWS)
    result = np.empty((count, 3))
    for first in tracked("Checking the targets", range(min(n_parts, count))):
        part = sample.take(slice(first, None, n_parts))
        checked = result[first::n_parts]
        checked[:] = measure(part, min(k, part.size - 1), len(checked))
    return result


def _part_votes(sample: Sample, k: int, count: int) -> Floats:
    by_block = []
    for block, shares in sample.leave_one_out_probabilities(k, count):
        own = shares[np.arange(len(shares)), sample.targets[block]]
        by_block.append(np.column_stack([shares.argmax(axis=1), own, shares.max(axis=1) - own]))
    return np.vstack(by_block)


def neighbor_votes(sample: Sample, k: int, count: int) -> Votes:
    """Take the leave-one-out vote on each of the first `count` rows."""
    winners, own_shares, margins = _by_part(_part_votes, sample, k, count).T
    return Votes(winners.astype(np.intp), own_shares, margins)


def nearest_others(
    rows: CheckedRows, metric: Any, queries: NDArray[np.intp], k: int
) -> NDArray[np.int64]:
    """Give the positions of the k nearest other rows, for the rows at the positions `queries`."""
    index = FrozenIndex.build(rows, metric, None, SearchParams())
    _, found = index.nearest_others(index.validate(rows[queries]), queries, k)
    return found


def _part_medians(sample: Sample, k: int, count: int) -> Floats:
    targets = sample.targets[nearest_others(sample.rows, sample.metric, np.arange(count), k)]
    medians = np.median(targets, axis=1)
    deviations = _MEDIAN_TO_STD * np.median(np.abs(targets - medians[:, None]), axis=1)
    return np.column_stack([medians, deviations, np.abs(sample.targets[:count] - medians)])


def _scales_by_prediction(predictions: Floats, errors: Floats) -> Floats:
    """Give each row a robust scale of the errors, from the rows with a similar prediction."""
    n_bins = int(np.clip(len(predictions) // _MIN_BIN_ROWS, 1, _MAX_BINS))
    edges = np.quantile(predictions, np.arange(1, n_bins) / n_bins)
    bins = np.searchsorted(edges, predictions)
    centers, scales = [], []
    for number in np.unique(bins):
        own = errors[bins == number]
        centers.append(np.median(predictions[bins == number]))
        scales.append(_NINTH_DECILE_TO_STD * np.quantile(own, 0.9, method="lower"))
    # Where nearly every prediction is exact, as among mostly zeros, the quantile is 0.
    largest = errors.max() or 1.0
    root_mean_square = largest * np.sqrt(np.square(errors / largest).mean()) or 1.0
    return np.interp(predictions, centers, [scale or root_mean_square for scale in scales])


def neighbor_residuals(sample: Sample, k: int, count: int) -> Residuals:
    """Compare each of the first `count` values with its neighbours', as a Hampel filter does.

    A wrong value does not move the median, so its neighbours are not blamed for it. The deviation
    among k values is often far too small by chance, so the scale is at least that of all the rows
    with a similar median.
    """
    medians, deviations, errors = _by_part(_part_medians, sample, k, count).T
    scales = np.maximum(deviations, _scales_by_prediction(medians, errors))
    return Residuals(medians, scales, errors / scales)


def _highest_above(scores: NDArray[Any], threshold: float) -> Positions:
    """Give the positions of the scores above a threshold, the highest first."""
    above = np.flatnonzero(scores > threshold)
    return above[np.argsort(-scores[above], kind="stable")]


@stored
class Suspects(NamedTuple):
    """Rows whose target disagrees with their neighbours', the highest score first."""

    rows: Positions
    targets: NDArray[Any]
    suggested: NDArray[Any]
    scores: Floats  # The suggested class's margin of probability, or a robust z-score.
    n_checked: int


@documented()
@as_job("Checking the targets")
def suspect_labels(
    X: TableLike,
    y: TargetsLike,
    metric: Any = "euclidean",
    k: int = 10,
    task: str | None = None,
    max_rows: int | None = None,
) -> Suspects:
    """Rank the rows that leave-one-out k-NN misclassifies, or predicts with a large residual.

    A value is compared with the median of its neighbours, in units of the usual residual among
    similar rows. More than 100,000 rows are split at random into parts, each searched alone.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix
    y : array-like
    metric : str or callable, default="euclidean"
    k : int, default=10
    $task
    max_rows : int, optional
        How many rows to check; by default all.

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
    sample = Sample.of(X, y, metric, task, max_rows=None)
    k = check_count(k, "k")
    n_checked = min(
        sample.size if max_rows is None else check_count(max_rows, "max_rows"), sample.size
    )
    targets = sample.targets[:n_checked]
    if sample.classes is None:
        suggested, _, scores = neighbor_residuals(sample, k, n_checked)
        order = _highest_above(scores, MIN_SUSPECT_Z_SCORE)
    else:
        winners, _, scores = neighbor_votes(sample, k, n_checked)
        order = _highest_above(scores, _MIN_SUSPECT_MARGIN)
        suggested = sample.classes[winners]
        targets = sample.classes[targets]
    return Suspects(
        sample.positions[order], targets[order], suggested[order], scores[order], n_checked
    )


@stored
class Outliers(NamedTuple):
    """Rows whose local density is far below their neighbours', the highest score first."""

    rows: Positions
    scores: Floats  # Local outlier factors, where 1 is ordinary.
    n_checked: int


@as_job("Looking for outliers")
def outliers(
    X: TableLike, metric: Any = "euclidean", k: int = 20, max_rows: int = _DEFAULT_MAX_ROWS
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
    sample = Sample.of(X, None, metric, max_rows=max(check_count(max_rows, "max_rows"), 2))
    detector = LocalOutlierFactor(min(check_count(k, "k"), sample.size - 1), metric=sample.metric)
    scores = -detector.fit(sample.rows).negative_outlier_factor_.astype(np.float64)
    order = _highest_above(scores, _MIN_OUTLIER_FACTOR)
    return Outliers(sample.positions[order], scores[order], sample.size)
