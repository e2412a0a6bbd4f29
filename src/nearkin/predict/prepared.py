"""The fast path for predicting one row: the kernels of `predict`, chained after the search."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.algorithms.base import Step
from nearkin.index import DenseBuffer, Neighborhoods, PreparedCall
from nearkin.predict.averages import AVERAGE_KERNELS
from nearkin.predict.neighbor_targets import NeighborTargets
from nearkin.predict.predict import PredictParams
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.vote import NO_PROBABILITIES, VoteTable, fill_votes
from nearkin.predict.weights import (
    DISTANCE_POWERS,
    fill_inverse_distances,
    share_rank_weights,
)
from nearkin.simd.compiler import kernel
from nearkin.simd.lanes import minimum

# A search finds one row beyond the k-th, to see whether they tie. If so, it is made again for this
# many.
SPARE_ROWS_FOR_TIES = 48


class FastPathParams(NamedTuple):
    """The `PredictParams` of a prediction that kernels alone can make."""

    k: int
    power: int  # The weights are 1/d to this power.
    aggregate: str
    tie_break: str


def fast_path_key(params: PredictParams) -> tuple[int, int, str, str] | None:
    """Give the fields of `FastPathParams`, or None for parameters that need the general path.

    The parameters need not have been checked: invalid ones never get the key of valid ones.
    """
    k, weights, aggregate, _, tie_break, radius = params
    if (
        (type(k) is int or isinstance(k, np.integer))
        and (weights is None or isinstance(weights, str))
        and isinstance(aggregate, str)
        and isinstance(tie_break, str)
        and weights in DISTANCE_POWERS
        and aggregate != "linear"
        and radius is None
    ):
        return int(k), DISTANCE_POWERS[weights], aggregate, tie_break
    return None


def aggregate_step(
    neighbors: NeighborTargets,
    training_set: TrainingSet,
    aggregate: str,
    tie_break: str,
    as_probabilities: bool,
    max_targets: int,
) -> tuple[Floats, Step]:
    """Give an array for one query's value or probabilities, and the step that fills it.

    The entries, less any tie sets, have up to `max_targets` distinct targets. Probabilities must be
    zeroed before each run.
    """
    sets, value = training_set.set_totals[0], np.zeros(1)
    if aggregate in AVERAGE_KERNELS:
        return value, partial(AVERAGE_KERNELS[aggregate], neighbors, sets, value)
    n_classes = training_set.n_classes
    probabilities = np.zeros((1, n_classes[0])) if as_probabilities else NO_PROBABILITIES
    table = VoteTable.empty(max_targets + len(sets.targets))
    voting = training_set.class_weights[0], tie_break == "nearest", table
    step = partial(fill_votes, neighbors, sets, *voting, value, probabilities)
    return probabilities[0] if as_probabilities else value, step


def _reader(
    output: Floats, training_set: TrainingSet, as_probabilities: bool
) -> Callable[[int], NDArray[Any]]:
    """Give the function that turns the output of `aggregate_step` into a prediction."""
    labels = training_set.classes[0].labels if training_set.classes else output
    probabilities = output[None]

    def read_probabilities(_: int) -> NDArray[Any]:
        result = probabilities.copy()
        probabilities.fill(0.0)
        return result

    def read_label(_: int) -> NDArray[Any]:
        winner = int(output[0])
        return labels[winner : winner + 1].copy()

    if as_probabilities:
        return read_probabilities
    return read_label if training_set.classes else lambda _: output.copy()


@kernel
def _look_up_targets(
    ids: NDArray[np.int64],
    targets: Floats,
    sample_weight: Floats,
    neighbors: NeighborTargets,
    n_queries: int,
) -> None:
    for query in range(n_queries):
        for entry in range(neighbors.counts[query]):
            row = neighbors.entries[query, entry]
            if row >= 0:
                slot = row - ids[0]  # This is right unless the ids have gaps.
                if not (0 <= slot < ids.shape[0] and ids[slot] == row):
                    # A row of a later edit may be missing. That result is thrown away.
                    slot = minimum(np.searchsorted(ids, row), ids.shape[0] - 1)
                neighbors.targets[query, entry] = targets[slot, 0]
                neighbors.sample_weight[query, entry] = sample_weight[slot]


def target_buffers(found: Neighborhoods) -> NeighborTargets:
    """Allocate the weights and targets that steps fill in for the entries of a search."""
    weights, targets, sample_weight = np.zeros((3, *found.entries.shape))
    return NeighborTargets(
        found.counts, found.entries, found.distances, weights, targets, sample_weight
    )


def look_up_step(training_set: TrainingSet, neighbors: NeighborTargets) -> Step:
    """Give the step that fills in the targets and sample weights of the entries."""
    store = training_set.store
    columns = store.all_ids, store.all_targets, store.all_sample_weight
    return partial(_look_up_targets, *columns, neighbors)


def prepare_prediction(
    training_set: TrainingSet, params: FastPathParams, as_probabilities: bool, n_spare: int
) -> PreparedCall | None:
    """Chain the steps that predict one dense row, if the training set and its index have them."""
    index = training_set.weighted_rows
    can_weigh = index.space.is_distance or not params.power
    if index.is_sparse or training_set.is_2d or not (can_weigh and 0 < params.k <= index.n_rows):
        return None
    buffer = DenseBuffer(index.n_features, index.space.allows_nan)
    search = index.neighborhood_steps(buffer.blocks[0], params.k, n_spare)
    if search is None:
        return None
    found, ranked, steps = search
    neighbors = target_buffers(found)
    weights = neighbors.weights
    rank_weights = np.empty(ranked.shape)
    steps += [
        look_up_step(training_set, neighbors),
        partial(fill_inverse_distances, ranked, params.power, rank_weights),
        partial(
            share_rank_weights, found.distances, found.sizes, found.counts, rank_weights, weights
        ),
    ]
    output, step = aggregate_step(
        neighbors, training_set, params.aggregate, params.tie_break, as_probabilities, weights.size
    )
    return PreparedCall(buffer, [[*steps, step]], _reader(output, training_set, as_probabilities))
