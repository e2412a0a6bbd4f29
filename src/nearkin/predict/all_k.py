"""Predictions under many parameters from one batch, with every k in one pass where that can be.

That pass keeps running sums, so it needs a mean or a vote, and weights that do not depend on k.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.predict.class_weights import ClassWeights
from nearkin.predict.neighbor_targets import NeighborTargets
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.predict import PredictParams, predict
from nearkin.predict.vote import DISTANCE, TARGET, VOTES, VOTES_LOW, pick_winner
from nearkin.predict.weights import distance_power, inverse_distance
from nearkin.simd.compiler import inlined, kernel

# A class's running sums: over the nearer rows, and over those at the current distance.
_NEARER_VOTES, _NEARER_DISTANCE, _TIED_VOTES = range(3)


@inlined
def _tied_run(neighbors: NeighborTargets, query: int, first: int, power: int) -> tuple[int, float]:
    """Give where the rows as far as entry `first` end, and the weight of each."""
    distance = neighbors.distances[query, first]
    stop = first + 1
    while stop < neighbors.counts[query] and neighbors.distances[query, stop] == distance:
        stop += 1
    return stop, inverse_distance(distance, neighbors.distances[query, 0], power)


@kernel
def _fill_running_means(
    neighbors: NeighborTargets, power: int, ks: NDArray[np.int64], means: Floats
) -> None:
    for query in range(means.shape[0]):
        first = done = 0
        total = divisor = 0.0
        origin = neighbors.targets[query, 0]  # Keeps the digits of targets with a large offset.
        while done < ks.shape[0]:
            stop, weight = _tied_run(neighbors, query, first, power)
            tied_total = tied_divisor = 0.0
            for entry in range(first, stop):
                own = weight * neighbors.sample_weight[query, entry]
                tied_total += own * (neighbors.targets[query, entry] - origin)
                tied_divisor += own
            while done < ks.shape[0] and ks[done] <= stop:
                part = (ks[done] - first) / (stop - first) if ks[done] < stop else 1.0
                mean = (total + part * tied_total) / (divisor + part * tied_divisor)
                means[query, done] = origin + mean
                done += 1
            first = stop
            total += tied_total
            divisor += tied_divisor


@kernel
def _fill_running_votes(
    neighbors: NeighborTargets,
    power: int,
    ks: NDArray[np.int64],
    class_weights: ClassWeights,
    by_distance: bool,
    candidate_of: NDArray[np.int64],
    running: Floats,
    totals: Floats,
    winners: Floats,
) -> None:
    for query in range(winners.shape[0]):
        first = done = count = 0
        while done < ks.shape[0]:
            stop, weight = _tied_run(neighbors, query, first, power)
            distance = neighbors.distances[query, first]
            for entry in range(first, stop):
                target = np.int64(neighbors.targets[query, entry])
                if candidate_of[target] < 0:
                    candidate_of[target] = count
                    totals[count, TARGET] = target
                    running[count, _NEARER_VOTES] = running[count, _NEARER_DISTANCE] = 0.0
                    running[count, _TIED_VOTES] = totals[count, VOTES_LOW] = 0.0
                    count += 1
                own = weight * neighbors.sample_weight[query, entry]
                running[candidate_of[target], _TIED_VOTES] += own
            while done < ks.shape[0] and ks[done] <= stop:
                part = (ks[done] - first) / (stop - first)
                for one in range(count):
                    tied = part * running[one, _TIED_VOTES]
                    totals[one, VOTES] = running[one, _NEARER_VOTES] + tied
                    totals[one, DISTANCE] = running[one, _NEARER_DISTANCE] + tied * distance
                winner, _ = pick_winner(totals, count, class_weights, query, by_distance)
                winners[query, done] = winner
                done += 1
            for one in range(count):
                running[one, _NEARER_VOTES] += running[one, _TIED_VOTES]
                running[one, _NEARER_DISTANCE] += running[one, _TIED_VOTES] * distance
                running[one, _TIED_VOTES] = 0.0
            first = stop
        for one in range(count):
            candidate_of[np.int64(totals[one, TARGET])] = -1


def _running(
    batch: NeighborBatch, output: int, power: int, tie_break: str, ks: NDArray[np.int64]
) -> Floats:
    """Give a column of means or winners for each of the ascending `ks`."""
    found = batch.neighborhoods
    unused = np.empty((0, 0))
    neighbors = NeighborTargets(
        found.counts,
        found.entries,
        found.distances,
        unused,
        batch.targets[output],
        batch.sample_weight,
    )
    predictions = np.empty((len(found.counts), len(ks)))
    if not batch.n_classes:
        _fill_running_means(neighbors, power, ks, predictions)
        return predictions
    n_candidates = min(batch.n_classes[output], found.entries.shape[1])
    _fill_running_votes(
        neighbors,
        power,
        ks,
        batch.class_weights[output],
        tie_break == "nearest",
        np.full(batch.n_classes[output], -1),
        np.empty((n_candidates, 3)),
        np.empty((n_candidates, 4)),
        predictions,
    )
    return predictions


def _allows_running_sums(batch: NeighborBatch) -> bool:
    """Tell whether every entry is one row, at a finite distance of 0 or more."""
    found = batch.neighborhoods
    furthest = found.distances[np.arange(len(found.counts)), found.counts - 1]
    return bool(
        not len(batch.group_totals[0].targets)
        and found.sizes.max() <= 1
        and found.distances[:, 0].min() >= 0
        and furthest.max() < np.inf
    )


def predict_many(batch: NeighborBatch, all_params: Sequence[PredictParams]) -> Floats:
    """Give what `predict` would under each of `all_params`, as (query, params, output)."""
    n_outputs = len(batch.targets)
    predictions = np.empty((len(batch.neighborhoods.counts), len(all_params), n_outputs))
    allows_running_sums = _allows_running_sums(batch)
    passes: dict[tuple[int, str], list[int]] = defaultdict(list)
    # In order of k, since a batch keeps the last one that it was narrowed to.
    for number, params in sorted(enumerate(all_params), key=lambda pair: pair[1].n_neighbors):
        power = distance_power(params.weights)
        if allows_running_sums and power is not None and params.aggregate in ("mean", "vote"):
            passes[power, params.tie_break].append(number)
        else:
            for output, own in enumerate(predict(batch, params)):
                predictions[:, number, output] = own
    for (power, tie_break), numbers in passes.items():
        ks = np.array([all_params[number].n_neighbors for number in numbers], np.int64)
        for output in range(n_outputs):
            predictions[:, numbers, output] = _running(batch, output, power, tie_break, ks)
    return predictions
