"""One search for the largest k, which then serves many sets of parameters.

For a mean or a vote under weights that do not depend on k, running sums over the neighbours give
the predictions for every k in one pass.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Floats, Ids
from nearkin._utils.threads import cached_property
from nearkin.index import LeaveOneOutIds, Neighborhoods
from nearkin.predict.classes import ClassWeights
from nearkin.predict.neighbor_targets import NeighborTargets
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.predict import PredictParams, predict, predict_probabilities, predict_values
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.vote import DISTANCE, TARGET, VOTES, VOTES_LOW, pick_winner
from nearkin.predict.weights import distance_power, inverse_distance, needs_bandwidth
from nearkin.simd.compiler import inlined, kernel


class SharedSearch:
    """The neighbours of checked queries, enough for each of `all_params`.

    Each set of parameters gets exactly the predictions that a search of its own would give.
    """

    def __init__(
        self,
        training_set: TrainingSet,
        queries: CheckedRows,
        all_params: Sequence[PredictParams],
        left_out: LeaveOneOutIds | None = None,
    ) -> None:
        self.training_set = training_set
        self.all_params = all_params
        self.n_queries = int(queries.shape[0])
        self._queries = queries
        self._left_out = left_out
        self._k = max(params.n_neighbors for params in all_params)

    def leaving_out(self, ids: Ids) -> "SharedSearch":
        """Give the leave-one-out search of the rows of some ids, with k lowered if rows are few."""
        training_set = self.training_set
        max_k = training_set.weighted_rows.n_rows - 1
        if max_k < 1:
            raise ValueError("Leaving a row out takes two rows or more that have some weight.")
        all_params = [
            one._replace(n_neighbors=min(one.n_neighbors, max_k)) for one in self.all_params
        ]
        return SharedSearch(training_set, self._queries, all_params, training_set.left_out(ids))

    def neighborhoods(self) -> Iterator[Neighborhoods]:
        """Search, holding one batch of results at a time."""
        find_next = any(needs_bandwidth(params.weights) for params in self.all_params)
        index = self.training_set.weighted_rows
        return index.neighborhoods(self._queries, self._k, find_next, self._left_out)

    def batch(self, neighborhoods: Neighborhoods) -> NeighborBatch:
        """Look up the targets of any part of what `neighborhoods` gave."""
        return self.training_set.batch(neighborhoods, self._k, self._queries, self._left_out)

    @cached_property
    def batches(self) -> list[NeighborBatch]:
        """All the neighbours, which are searched for on first use and then kept."""
        return list(map(self.batch, self.neighborhoods()))

    def all_values(self) -> Floats:
        """Give the values or class numbers under all the parameters, as (query, params, output)."""
        values = np.empty((self.n_queries, len(self.all_params), self.training_set.n_outputs))
        for found in self.neighborhoods():
            values[found.queries] = predict_many(self.batch(found), self.all_params)
        return values

    def values(self, params: PredictParams) -> Floats:
        """Give the values or class numbers, with a column for each output."""
        return predict_values(self.batches, params, self.n_queries, self.training_set.n_outputs)

    def probabilities(self, params: PredictParams) -> list[Floats]:
        """Give the probabilities of each output."""
        n_classes = self.training_set.n_classes
        return predict_probabilities(self.batches, params, self.n_queries, n_classes)

    def expected_targets(self, params: PredictParams) -> Floats:
        """Give a regressor's values, or the probabilities of a classifier's first output."""
        return self.probabilities(params)[0] if self.training_set.classes else self.values(params)


# A class's running sums: over the nearer rows, and over those at the current distance.
_NEARER_VOTES, _NEARER_DISTANCE, _TIED_VOTES = range(3)


@inlined
def _tied_run(neighbors: NeighborTargets, query: int, first: int, power: int) -> tuple[int, float]:
    """Find the end of the entries that tie with entry `first`, and give the weight of each."""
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
        not len(batch.set_totals[0].targets)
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
