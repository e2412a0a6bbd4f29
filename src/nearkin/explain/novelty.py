"""Novelty detection by the distance to the nearest training row."""

from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import norm

from nearkin._utils.arrays import CheckedRows, Floats, Ids, strided_sample
from nearkin._utils.hashes import content_hashes
from nearkin.index import FrozenIndex

# A query is far out if its remoteness is above this.
FAR_OUT = 0.99

_MAX_REFERENCE_ROWS = 2000  # So 20 sampled distances lie beyond `FAR_OUT`.
# Each index's reference distances. Any thread may fill an entry without a lock: all get the same.
_references: WeakKeyDictionary[FrozenIndex, Floats] = WeakKeyDictionary()


def _comparable(index: FrozenIndex, queries: CheckedRows, distances: Floats) -> Floats:
    """Divide an inner product by the query's length, which does not affect its neighbours."""
    if index.space.is_distance:
        return distances
    if sparse.issparse(queries):
        lengths = norm(queries.astype(np.float64), axis=1)
    else:
        lengths = np.hypot.reduce(queries, axis=1, dtype=np.float64, initial=0.0)
    return np.asarray(distances / np.where(lengths > 0, lengths, 1.0))


def _reference_distances(index: FrozenIndex) -> Floats:
    """Sample the distance from a row to its nearest different row, sorted."""
    rows, ids = index.rows(), index.ids()
    _, distinct = np.unique(content_hashes(rows), return_index=True)
    if len(distinct) < 2:
        return np.zeros(1)
    if len(distinct) < len(ids):
        index = index.restricted(np.sort(ids[distinct]))
    sample = strided_sample(distinct, _MAX_REFERENCE_ROWS)
    distances, _ = index.nearest_others(rows[sample], ids[sample], 1)
    return np.sort(_comparable(index, rows[sample], distances[:, 0]))


def remoteness(index: FrozenIndex, queries: CheckedRows, own_ids: Ids | None = None) -> Floats:
    """Give each query's remoteness: the quantile of its distance to the nearest row.

    The quantile is among the distances from each training row to its own nearest different row. If
    the queries are training rows, `own_ids` leaves each out of its own search.
    """
    if index.n_rows < (1 if own_ids is None else 2):
        return np.ones(queries.shape[0])
    if own_ids is None:
        distances, _ = index.nearest(queries, 1)
    else:
        distances, _ = index.nearest_others(queries, own_ids, 1)
    return remoteness_at(index, _comparable(index, queries, distances[:, 0]))


def remoteness_at(index: FrozenIndex, nearest: Floats, reference: Floats | None = None) -> Floats:
    """Give the `remoteness` of queries whose nearest rows are at these distances.

    `reference` may give other sorted distances to compare with, such as those of held-out rows.
    """
    if not index.n_rows:
        return np.ones(len(nearest))
    if reference is None:
        if index not in _references:
            _references[index] = _reference_distances(index)
        reference = _references[index]
    # On evenly spaced rows all the distances are equal, so allow for rounding.
    return np.searchsorted(reference, nearest * (1 - 1e-6 * np.sign(nearest))) / len(reference)
