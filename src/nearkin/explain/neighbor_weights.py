"""A prediction as a weight for each training row, with every tie set expanded into its rows."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Ids
from nearkin.algorithms.collector import NO_ROW
from nearkin.index import FrozenIndex
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.predict import PredictParams, weigh
from nearkin.predict.training_set import TrainingSet
from nearkin.storage.objects import stored


@stored
class Tie(NamedTuple):
    """Rows that tie at the k-th distance, and share the weight of the last `n_places` ranks."""

    n_rows: int
    n_places: int
    distance: float


class NeighborWeights(NamedTuple):
    """The rows that count for one query. Their weights make its mean or its probabilities."""

    ids: Ids
    distances: Floats
    weights: Floats
    tie: Tie | None = None

    def heaviest_first(self) -> "NeighborWeights":
        """Sort by descending size of weight, and then by distance."""
        return self.take(np.lexsort((self.distances, -np.abs(self.weights).round(14))))

    def take(self, rows: NDArray[Any] | slice) -> "NeighborWeights":
        """Select rows."""
        return NeighborWeights(self.ids[rows], self.distances[rows], self.weights[rows], self.tie)


_NO_NEIGHBORS = NeighborWeights(np.empty(0, np.int64), np.empty(0), np.empty(0))


def capped(params: PredictParams, batch: NeighborBatch) -> PredictParams:
    """Lower k to the number of rows that a batch's queries could find."""
    if batch.k is None or params.n_neighbors <= batch.k:
        return params
    return params._replace(n_neighbors=batch.k)


def _ids_of_entry(index: FrozenIndex, entry: int) -> Ids:
    """Give the rows of a search result's entry: one id, or if it is negative a whole tie set."""
    if entry >= 0:
        return np.array([entry])
    groups = index.duplicate_sets
    if groups is None or ~entry == len(groups.representatives):  # The tie set of all rows.
        return index.ids()
    return groups.members[groups.starts[~entry] : groups.starts[~entry + 1]]


def _tie(distances: Floats, params: PredictParams) -> Tie | None:
    if params.radius is not None or len(distances) <= params.n_neighbors:
        return None
    n_tied = int(np.count_nonzero(distances == distances.max()))
    n_nearer = len(distances) - n_tied
    return Tie(n_tied, params.n_neighbors - n_nearer, float(distances.max()))


def _of_batch(
    training_set: TrainingSet, batch: NeighborBatch, params: PredictParams, output: int
) -> Iterator[NeighborWeights]:
    neighbors = weigh(batch, params)[output]
    index = training_set.weighted_rows if batch.index is None else batch.index
    for query, count in enumerate(neighbors.counts):
        used = np.flatnonzero(neighbors.entries[query, :count] != NO_ROW)
        members = [_ids_of_entry(index, one) for one in neighbors.entries[query, used]]
        entries = np.repeat(used, list(map(len, members)))
        ids, firsts, id_numbers = np.unique(
            np.concatenate([used[:0], *members]), return_index=True, return_inverse=True
        )
        targets, sample_weight = training_set.store.of_ids(ids)
        totals = np.bincount(id_numbers, neighbors.weights[query, entries], len(ids))
        # A row that is subtracted from its tie set comes twice, with opposite weights.
        is_kept = (np.bincount(id_numbers, minlength=len(ids)) != 2) | (totals != 0)
        weights = totals * sample_weight
        if training_set.classes and len(ids):
            classes = targets[:, output].astype(np.intp)
            weights *= np.bincount(classes, weights)[classes] > 0  # The vote clips at 0 too.
            weights *= batch.class_weights[output].of(classes, query)
        distances = neighbors.distances[query, entries[firsts]][is_kept]
        weights = weights[is_kept] / (weights.sum() or 1)
        yield NeighborWeights(ids[is_kept], distances, weights, _tie(distances, params))


def neighbor_weights(
    training_set: TrainingSet,
    batches: Iterable[NeighborBatch],
    params: PredictParams,
    n_queries: int,
    output: int = 0,
) -> list[NeighborWeights]:
    """Give the rows that count for each query, with their weights, by ascending id."""
    found = [_NO_NEIGHBORS] * n_queries
    for batch in batches:
        own = _of_batch(training_set, batch, capped(params, batch), output)
        for position, weights in zip(batch.neighborhoods.positions(), own, strict=True):
            found[position] = weights
    return found
