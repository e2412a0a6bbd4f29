"""Prototype selection: `edit` drops noisy rows, and `condense` keeps those at class boundaries."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin._utils.arrays import Positions, RowsLike
from nearkin._utils.hashes import content_hashes
from nearkin._utils.progress import as_job
from nearkin.algorithms.config import SearchParams
from nearkin.estimators.neighbors.classifiers import KNeighborsClassifier
from nearkin.index import FrozenIndex, Index
from nearkin.metrics import require_distance
from nearkin.predict.classes import encode_labels
from nearkin.predict.targets import as_label_targets, single_output
from nearkin.tables.containers import count_rows

# `condense` looks at this many nearest kept rows. If all of them tie, it keeps the row to be safe.
_TIES_SEEN = 4
# It checks rows in batches, which grow while they add at most this share to the kept rows.
_ADDED_SHARE = 0.02
_MIN_CHECKED, _MAX_CHECKED = 8, 8192


def _class_numbers(X: RowsLike, y: ArrayLike, owner: str) -> Positions:
    return encode_labels(single_output(as_label_targets(y, count_rows(X), owner)))[1]


@as_job("Editing")
def edit(
    X: RowsLike, y: ArrayLike, k: int = 5, metric: Any = "euclidean", metric_params: Any = None
) -> Positions:
    """Drop the rows that their k nearest others outvote (Wilson, 1972).

    A class that would vanish is kept whole.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix of shape (n_rows, n_columns)
    y : array-like of labels
    k : int, default=5
    metric, metric_params
        As in `Index`.

    Returns
    -------
    ndarray of int
        The positions of the rows to keep, ascending.

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.edit([[x] for x in [0, 1, 2, 3, 10, 11, 12]], list("abaabbb"), k=3)
    array([0, 2, 3, 4, 5, 6])
    """
    classes = _class_numbers(X, y, "edit")
    model = KNeighborsClassifier(k, metric=metric, metric_params=metric_params, tie_break="nearest")
    is_kept = model.fit(X, classes).predict(None) == classes
    return np.flatnonzero(is_kept | (np.bincount(classes, is_kept)[classes] == 0))


def _distinct_rows(hashes: NDArray[np.uint64], classes: Positions) -> Positions:
    """Pick a row with the commonest label from each duplicate set, in the order of the hashes."""
    order = np.lexsort((classes, hashes))
    is_first = np.append(True, (np.diff(hashes[order]) != 0) | (np.diff(classes[order]) != 0))
    firsts, sizes = order[is_first], np.diff(np.append(np.flatnonzero(is_first), len(order)))
    firsts = firsts[np.lexsort((-sizes, hashes[firsts]))]
    return firsts[np.unique(hashes[firsts], return_index=True)[1]]


@as_job("Condensing")
def condense(
    X: RowsLike, y: ArrayLike, metric: Any = "euclidean", metric_params: Any = None
) -> Positions:
    """Keep enough rows for 1-NN to classify all of them rightly (Hart, 1968).

    Of identical rows with different labels, the commonest label wins. Noisy rows are all kept, so
    `edit` first where labels are noisy.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix of shape (n_rows, n_columns)
    y : array-like of labels
    metric, metric_params
        As in `Index`. Parameters that are estimated come from all the rows.

    Returns
    -------
    ndarray of int
        The positions of the rows to keep, ascending.

    Examples
    --------
    >>> import nearkin as nk
    >>> len(nk.condense([[x] for x in [0, 1, 2, 3, 10, 11, 12]], list("aaaabbb")))
    2
    """
    require_distance(metric, "condense")  # A kept row must be its own nearest.
    classes = _class_numbers(X, y, "condense")
    whole = FrozenIndex.build(X, metric, metric_params, SearchParams(algorithm="brute"))
    if whole.is_precomputed or not len(classes):
        raise ValueError("condense needs some rows, and not precomputed distances.")
    rows = whole.rows()
    waiting = _distinct_rows(content_hashes(rows), classes)
    kept = waiting[np.unique(classes[waiting], return_index=True)[1]]
    index = Index(rows[kept], metric, whole.metric_params())
    size = _MIN_CHECKED
    n_right = 0
    waiting = waiting[~np.isin(waiting, kept)]
    # Cycle through the other rows, until all have been classified rightly since the last addition.
    while n_right < len(waiting):
        checked, waiting = np.split(waiting, [size])
        distances, ids = index.search(rows[checked], min(_TIES_SEEN, len(kept)))
        is_nearest = distances == distances[:, :1]
        is_wrong = (is_nearest & (classes[kept[ids]] != classes[checked, None])).any(axis=1)
        is_wrong |= is_nearest[:, -1] & (len(kept) > _TIES_SEEN)
        index.add(rows[checked[is_wrong]])
        kept = np.append(kept, checked[is_wrong])
        waiting = np.append(waiting, checked[~is_wrong])
        n_right = 0 if is_wrong.any() else n_right + len(checked)
        # Rows that are added together may make each other redundant, so add few at a time.
        is_few = is_wrong.sum() <= max(1, _ADDED_SHARE * len(kept))
        size = min(2 * size, _MAX_CHECKED) if is_few else max(size // 2, _MIN_CHECKED)
    return np.sort(kept)
