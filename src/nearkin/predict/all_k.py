"""The mean or the vote for every k in one pass, where a row's weight does not depend on k."""

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.predict.group_totals import NeighborTargets
from nearkin.predict.vote import DISTANCE, LABEL, VOTES, VOTES_LOW, ClassWeights, elect
from nearkin.simd.compiler import inlined, kernel

_EARLIER_VOTES, _EARLIER_DISTANCE, _TIED_VOTES = range(3)


@inlined
def _tied_run(ballots: NeighborTargets, query: int, first: int, power: int) -> tuple[int, float]:
    """Give where the rows as far as entry `first` end, and the weight of each."""
    distance, nearest = ballots.distances[query, first], ballots.distances[query, 0]
    stop = first + 1
    while stop < ballots.counts[query] and ballots.distances[query, stop] == distance:
        stop += 1
    ratio = nearest / distance if power and distance != nearest else 1.0
    return stop, ratio * ratio if power == 2 else ratio


@kernel
def _means(ballots: NeighborTargets, power: int, ks: NDArray[np.int64], answers: Floats) -> None:
    for query in range(answers.shape[0]):
        first = done = 0
        total = weight = 0.0
        origin = ballots.labels[query, 0]  # Keeps the digits of targets with a large offset.
        while done < ks.shape[0]:
            stop, share = _tied_run(ballots, query, first, power)
            tied_total = tied_weight = 0.0
            for entry in range(first, stop):
                mass = share * ballots.masses[query, entry]
                tied_total += mass * (ballots.labels[query, entry] - origin)
                tied_weight += mass
            while done < ks.shape[0] and ks[done] <= stop:
                part = (ks[done] - first) / (stop - first) if ks[done] < stop else 1.0
                mean = (total + part * tied_total) / (weight + part * tied_weight)
                answers[query, done] = origin + mean
                done += 1
            first, total, weight = stop, total + tied_total, weight + tied_weight


@kernel
def _votes(
    ballots: NeighborTargets,
    power: int,
    ks: NDArray[np.int64],
    class_factors: ClassWeights,
    by_distance: bool,
    candidate_of: NDArray[np.int64],
    running: Floats,
    totals: Floats,
    answers: Floats,
) -> None:
    for query in range(answers.shape[0]):
        first = done = count = 0
        while done < ks.shape[0]:
            stop, share = _tied_run(ballots, query, first, power)
            distance = ballots.distances[query, first]
            for entry in range(first, stop):
                label = np.int64(ballots.labels[query, entry])
                if candidate_of[label] < 0:
                    candidate_of[label], totals[count, LABEL] = count, label
                    running[count, _EARLIER_VOTES] = running[count, _EARLIER_DISTANCE] = 0.0
                    running[count, _TIED_VOTES] = totals[count, VOTES_LOW] = 0.0
                    count += 1
                running[candidate_of[label], _TIED_VOTES] += share * ballots.masses[query, entry]
            while done < ks.shape[0] and ks[done] <= stop:
                part = (ks[done] - first) / (stop - first)
                for one in range(count):
                    tied = part * running[one, _TIED_VOTES]
                    totals[one, VOTES] = running[one, _EARLIER_VOTES] + tied
                    totals[one, DISTANCE] = running[one, _EARLIER_DISTANCE] + tied * distance
                answers[query, done] = elect(totals, count, class_factors, query, by_distance)[0]
                done += 1
            for one in range(count):
                running[one, _EARLIER_VOTES] += running[one, _TIED_VOTES]
                running[one, _EARLIER_DISTANCE] += running[one, _TIED_VOTES] * distance
                running[one, _TIED_VOTES] = 0.0
            first = stop
        for one in range(count):
            candidate_of[np.int64(totals[one, LABEL])] = -1


def running_means(ballots: NeighborTargets, power: int, ks: NDArray[np.int64]) -> Floats:
    """Give a column of means for each of the ascending `ks`; entries must be single rows."""
    answers = np.empty((len(ballots.counts), len(ks)))
    _means(ballots, power, ks, answers)
    return answers


def running_votes(
    ballots: NeighborTargets,
    power: int,
    ks: NDArray[np.int64],
    n_classes: int,
    class_factors: ClassWeights,
    tie_break: str,
) -> Floats:
    """Give a column of winners for each of the ascending `ks`; entries must be single rows."""
    answers = np.empty((len(ballots.counts), len(ks)))
    most = min(n_classes, ballots.entries.shape[1])
    scratch = np.full(n_classes, -1), np.empty((most, 3)), np.empty((most, 4))
    _votes(ballots, power, ks, class_factors, tie_break == "nearest", *scratch, answers)
    return answers
