"""Predicting one row in a single call of chained kernels, which are those of `predict`."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, read_only
from nearkin.algorithms.base import Step
from nearkin.predict.averages import AVERAGE_KERNELS
from nearkin.predict.classes import ClassWeights
from nearkin.predict.neighbor_targets import GroupTotals, NeighborTargets
from nearkin.predict.predict import PredictParams
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.vote import NO_PROBABILITIES, VoteTable, fill_votes
from nearkin.predict.weights import (
    DISTANCE_POWERS,
    distance_power,
    fill_inverse_distances,
    share_rank_weights,
)
from nearkin.simd.chain import Chain
from nearkin.simd.compiler import kernel


def suits_kernels(training_set: TrainingSet, params: PredictParams) -> bool:
    """Tell whether kernels alone can weigh the neighbours and predict."""
    return (
        params.radius is None
        and distance_power(params.weights) is not None
        and params.aggregate != "linear"
        and not training_set.is_2d
        and (training_set.index.space.is_distance or not distance_power(params.weights))
    )


class RowAggregate:
    """The step from one row's weighted neighbours to its prediction, and the result."""

    def __init__(
        self,
        neighbors: NeighborTargets,
        groups: GroupTotals,
        class_weights: ClassWeights,
        params: PredictParams,
        labels: NDArray[Any] | None,
        as_probabilities: bool,
    ) -> None:
        self._labels = labels
        self._value = np.zeros(1)
        self._probabilities = NO_PROBABILITIES
        if as_probabilities and labels is not None:
            self._probabilities = np.zeros((1, len(labels)))
        self.step: Step
        if params.aggregate in AVERAGE_KERNELS:
            self.step = partial(AVERAGE_KERNELS[params.aggregate], neighbors, groups, self._value)
        else:
            table = VoteTable.empty(neighbors.entries.shape[1] + len(groups.targets))
            by_distance = params.tie_break == "nearest"
            results = self._value, self._probabilities
            self.step = partial(
                fill_votes, neighbors, groups, class_weights, by_distance, table, *results
            )

    def take(self) -> NDArray[Any]:
        """Give what the step found, as `predict` or `predict_proba` does."""
        if self._probabilities is not NO_PROBABILITIES:
            probabilities = self._probabilities.copy()
            self._probabilities.fill(0.0)
            return probabilities
        if self._labels is None:
            return self._value.copy()
        winner = int(self._value[0])
        return self._labels[winner : winner + 1].copy()


@kernel
def _look_up_targets(
    ids: NDArray[np.int64],
    targets: Floats,
    sample_weight: Floats,
    neighbors: NeighborTargets,
    n_queries: int,
) -> None:
    has_gaps = ids[-1] - ids[0] >= ids.shape[0]
    for query in range(n_queries):
        for entry in range(neighbors.counts[query]):
            row = neighbors.entries[query, entry]
            if row >= 0:
                slot = np.searchsorted(ids, row) if has_gaps else row - ids[0]
                neighbors.targets[query, entry] = targets[slot, 0]
                neighbors.sample_weight[query, entry] = sample_weight[slot]


class _PreparedPrediction:
    def __init__(self, query: Floats, steps: list[Step], aggregate: RowAggregate) -> None:
        self._query = query
        self._chain = Chain([*steps, aggregate.step])
        self._aggregate = aggregate

    def run(self, row: NDArray[Any]) -> NDArray[Any] | None:
        self._query[...] = row
        return None if self._chain.run(1) else self._aggregate.take()


def prepare_prediction(
    training_set: TrainingSet, key: tuple[PredictParams, bool, object]
) -> _PreparedPrediction | None:
    """Chain the steps for some parameters, and for values or probabilities, if kernels suffice."""
    params, as_probabilities, _ = key
    index = training_set.weighted_rows
    if not (suits_kernels(training_set, params) and 0 < params.n_neighbors <= index.n_rows):
        return None
    query = np.zeros((1, index.n_features))
    search = index.neighborhood_steps(read_only(query.view()), params.n_neighbors)
    if search is None:
        return None
    found, ranked, steps = search
    weights, targets, sample_weight = np.zeros((3, *found.entries.shape))
    neighbors = NeighborTargets(
        found.counts, found.entries, found.distances, weights, targets, sample_weight
    )
    store = training_set.store
    ids = store.all_ids[: store.size]
    rank_weights = np.empty(ranked.shape)
    steps += [
        partial(_look_up_targets, ids, store.all_targets, store.all_sample_weight, neighbors),
        partial(fill_inverse_distances, ranked, DISTANCE_POWERS[params.weights], rank_weights),
        partial(
            share_rank_weights, found.distances, found.sizes, found.counts, rank_weights, weights
        ),
    ]
    labels = training_set.classes[0].labels if training_set.classes else None
    (groups,), (class_weights,) = training_set.group_totals, training_set.class_weights
    aggregate = RowAggregate(neighbors, groups, class_weights, params, labels, as_probabilities)
    return _PreparedPrediction(query, steps, aggregate)
