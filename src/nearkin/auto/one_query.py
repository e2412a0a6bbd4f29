"""The fast path of a member for one query: the kernels of `predict`, with less set-up around them.

For one query, `weigh` takes far longer to copy, pad and sort its tables than to run its kernels.
Here a smaller k is only a smaller count, and rows at distinct distances need no sorting. The
answers are those of a batch, bit for bit.
"""

import math
import threading
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from nearkin._utils.arrays import Floats, Ids
from nearkin.algorithms.collector import NO_ROW
from nearkin.auto.metric.embedding import Softmax
from nearkin.index import DenseBuffer, Neighborhoods, PreparedCall
from nearkin.predict.local_linear import (
    LocalPoints,
    Workspace,
    check_has_coordinates,
    check_ridge,
    fill_factors,
    make_workspace,
)
from nearkin.predict.neighbor_targets import NeighborTargets
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.predict import PredictParams, vote_or_average, with_weights
from nearkin.predict.shared_search import SharedSearch
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.weights import (
    DISTANCE_POWERS,
    SMOOTHING_KERNELS,
    Weighting,
    fill_inverse_distances,
    share_rank_weights,
)

_MAX_WORKSPACES = 16  # Enough for the members of a few models, or for a few threads.


def _rank_weights(weighting: Weighting, ranked: Floats, bandwidth: float) -> Floats | None:
    """Weigh the sorted distances of one query, or give None where the general path is needed."""
    if ranked.item(-1) == math.inf:
        return None
    if isinstance(weighting, Softmax):
        return weighting(ranked)
    if callable(weighting):  # The user's own function needs checks.
        return None
    if (power := DISTANCE_POWERS.get(weighting)) is not None:
        weights = np.empty(ranked.shape)
        fill_inverse_distances(ranked, power, weights, 1)
        return weights
    if weighting in SMOOTHING_KERNELS and bandwidth < math.inf:
        return SMOOTHING_KERNELS[weighting](ranked / bandwidth)
    return None


@lru_cache(maxsize=_MAX_WORKSPACES)
def _workspace(thread: int, n_points: int, n_columns: int) -> Workspace:
    """Give a thread's workspace for a local linear fit. Making one takes as long as the fit."""
    return make_workspace(n_points, n_columns)


def _local_points(batch: NeighborBatch) -> LocalPoints:
    """Give `batch.points`. If no two rows are equally far, they are distinct and in order."""
    index, found = batch.index, batch.neighborhoods
    assert index is not None
    assert batch.queries is not None
    ids, distances = found.entries[0], found.distances[0]
    by_id = ids.argsort()
    ascending = ids[by_id]
    has_set_or_padding = ascending.item(0) < 0 or ascending.item(-1) == NO_ROW
    if has_set_or_padding or np.count_nonzero(distances[1:] == distances[:-1]):
        return batch.points
    check_has_coordinates(index)
    points = np.ascontiguousarray(index.space.coordinates(index.rows_of(ascending)) + 0.0)
    query = np.array(index.space.coordinates(batch.queries), order="C")
    return LocalPoints(points, np.arange(len(ids))[None], by_id.argsort()[None], query, None)


def _prepare_search(training_set: TrainingSet, key: tuple[int, ...]) -> PreparedCall | None:
    """Chain the steps that find the neighbourhood of one dense query, if the index has them."""
    index = training_set.weighted_rows
    buffer = DenseBuffer(index.n_features, index.space.allows_nan)
    search = index.neighborhood_steps(buffer.blocks[0], key[0], n_spare=1)
    if search is None:
        return None
    found, ranked, steps = search
    distances, entries, sizes, counts = found.distances, found.entries, found.sizes, found.counts

    def read(_: int) -> tuple[Neighborhoods, Floats]:
        count = counts.item()
        is_found = count < distances.shape[1] and sizes.item(count)
        further = np.array([distances.item(count) if is_found else math.inf])
        tables = distances[:, :count].copy(), entries[:, :count].copy(), sizes[:, :count].copy()
        return Neighborhoods(found.queries, *tables, counts.copy(), further), ranked.copy()

    return PreparedCall(buffer, [steps], read)


class OneQuerySearch(SharedSearch):
    """A search for one dense query that leaves no row out. It belongs to one call.

    An infinite distance, or the user's own weights, takes the general path.
    """

    _ranked: Floats | None = None  # The distances of the nearest rows, as many as the largest k.
    _points: LocalPoints | None = None

    def neighborhoods(self) -> Iterator[Neighborhoods]:
        result = self.training_set.run_prepared((self._k,), self._queries, _prepare_search)
        if result is None:
            return super().neighborhoods()
        found, self._ranked = result
        return iter([found])

    def _weights(self, params: PredictParams) -> tuple[Ids, Floats] | None:
        """Give the number of entries that count, and what `nearest_weights` gives each entry."""
        (batch,) = self.batches
        found = batch.neighborhoods
        if self._ranked is None:
            self._ranked = found.ranked_distances(self._k)
        ranked = self._ranked[:, : params.n_neighbors]
        n_found = found.counts.item()
        counts, count = found.counts, n_found
        if params.n_neighbors < self._k:
            counts = found.distances[0, :n_found].searchsorted(ranked[:, -1], "right")
            count = counts.item()
        bandwidth = found.next_distances.item() if count == n_found else found.distances.item(count)
        by_rank = _rank_weights(params.weights, ranked, bandwidth)
        if by_rank is None:
            return None
        weights = np.zeros(found.sizes.shape)
        share_rank_weights(found.distances, found.sizes, counts, by_rank, weights, 1)
        return counts, weights

    def _fit_plane(self, weights: Floats, ridge: float) -> None:
        """Do what `local_linear_weights` does, in place."""
        (batch,) = self.batches
        if self._points is None:
            self._points = _local_points(batch)
        points, (order,), slots, query, _ = self._points
        workspace = _workspace(threading.get_ident(), len(order), points.shape[1])
        ordered = (weights * batch.entry_weights).take(order, axis=1)
        factors = np.ones(weights.shape)
        fill_factors(points, slots, ordered, query, check_ridge(ridge), workspace, factors)
        weights[0][order] *= factors[0]

    def _weigh(self, params: PredictParams) -> list[NeighborTargets] | None:
        """Give what `weigh` does, or None for the general path."""
        weighed = self._weights(params)
        if weighed is None:
            return None
        counts, weights = weighed
        if params.aggregate == "linear":
            self._fit_plane(weights, params.ridge)
        return with_weights(self.batches[0], counts, weights)

    def values(self, params: PredictParams) -> Floats:
        if (by_output := self._weigh(params)) is None:
            return super().values(params)
        return np.array(vote_or_average(self.batches[0], by_output, params)).T

    def probabilities(self, params: PredictParams) -> list[Floats]:
        if (by_output := self._weigh(params)) is None:
            return super().probabilities(params)
        result = [np.zeros((1, count)) for count in self.training_set.n_classes]
        vote_or_average(self.batches[0], by_output, params, result)
        return result
