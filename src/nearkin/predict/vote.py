"""The weighted vote, which gives a classifier's answer and probabilities, and a regressor's mode.

Votes are counted in a small hash table, so the cost of a query depends on its number of neighbours,
and not on the number of classes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.predict.classes import NO_CLASS_WEIGHTS, ClassWeights
from nearkin.predict.neighbor_targets import NeighborTargets, TieSetTotals
from nearkin.simd.compensated_sums import add_product
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import maximum, minimum

# Totals that differ by less than this, relatively, are tied.
TIE_TOLERANCE = 2.0**-40
# The columns of `VoteTable.totals`. The votes are a double-double sum.
TARGET, VOTES, VOTES_LOW, DISTANCE = range(4)
NO_PROBABILITIES = np.empty((0, 0))

_SMALL_TABLE = 1024  # A table of up to this many targets is cheaper than counting them.


class VoteTable(NamedTuple):
    """The *candidates*: the targets that have votes for the current query."""

    buckets: NDArray[np.int64]  # Open addressing: a candidate's number, or -1.
    slots: NDArray[np.int64]  # Where each candidate is in `buckets`.
    totals: Floats

    @classmethod
    def empty(cls, capacity: int) -> "VoteTable":
        """Make a table that holds up to `capacity` candidates."""
        buckets = np.empty(4 << capacity.bit_length(), np.int64)
        buckets[:] = -1
        return cls(buckets, np.empty(capacity, np.int64), np.empty((capacity, 4)))


@inlined
def _find_or_insert(table: VoteTable, count: int, target: float) -> int:
    """Give the number of a target's candidate, which is `count` if it is new."""
    buckets, slots, totals = table
    bits = np.float64(target).view(np.int64)
    slot = ((bits ^ bits >> 32) * 0x2545F4914F6CDD1D >> 32) & (buckets.shape[0] - 1)
    while buckets[slot] >= 0:
        if totals[buckets[slot], TARGET] == target:
            return int(buckets[slot])
        slot = (slot + 1) & (buckets.shape[0] - 1)
    buckets[slot] = count
    slots[count] = slot
    totals[count, TARGET] = target
    totals[count, VOTES] = totals[count, VOTES_LOW] = totals[count, DISTANCE] = 0.0
    return count


@inlined
def _add_vote(
    totals: Floats, candidate: int, weight: float, sample_weight: float, distance: float
) -> None:
    totals[candidate, VOTES], totals[candidate, VOTES_LOW] = add_product(
        totals[candidate, VOTES], totals[candidate, VOTES_LOW], weight, sample_weight
    )
    totals[candidate, DISTANCE] += weight * sample_weight * distance


@inlined
def _widest_set(neighbors: NeighborTargets, sets: TieSetTotals, query: int) -> tuple[int, int]:
    """Find the tie set with the most distinct targets. Give its entry, or -1, and its contenders.

    The contenders are its heaviest targets, which could win with no vote from another entry. There
    is one, and one more for each target that is subtracted from the set, as in leave-one-out.
    """
    widest = -1
    most_targets = 0
    n_contenders = 1
    for entry in range(neighbors.counts[query]):
        tie_set = ~neighbors.entries[query, entry]
        weight = neighbors.weights[query, entry]
        n_targets = sets.starts[tie_set + 1] - sets.starts[tie_set] if tie_set >= 0 else 1
        if weight < 0:
            n_contenders += n_targets
        elif tie_set >= 0 and weight > 0 and n_targets > most_targets:
            widest = entry
            most_targets = n_targets
    return widest, minimum(n_contenders, most_targets)


@inlined
def _total_votes(
    neighbors: NeighborTargets, sets: TieSetTotals, query: int, table: VoteTable, winner_only: bool
) -> int:
    """Total a query's votes, and give the number of candidates.

    With `winner_only`, the widest tie set adds only its contenders as candidates, and is looked up
    last for the votes of all candidates.
    """
    counts, entries, distances, weights, targets, sample_weight = neighbors
    widest, n_contenders = _widest_set(neighbors, sets, query) if winner_only else (-1, 0)
    count = 0
    for entry in range(counts[query]):
        weight = weights[query, entry]
        if weight == 0:
            continue
        tie_set = ~entries[query, entry]
        start, stop = (sets.starts[tie_set], sets.starts[tie_set + 1]) if tie_set >= 0 else (0, 1)
        if entry == widest:
            stop = start + n_contenders
        for at in range(start, stop):
            if tie_set >= 0:
                target = sets.targets[sets.heaviest_first[at]]
                own_weight = sets.sample_weight[sets.heaviest_first[at]]
            else:
                target = targets[query, entry]
                own_weight = sample_weight[query, entry]
            candidate = _find_or_insert(table, count, target)
            count += candidate == count
            own_weight = 0.0 if entry == widest else own_weight
            _add_vote(table.totals, candidate, weight, own_weight, distances[query, entry])
    if widest >= 0:
        tie_set = ~entries[query, widest]
        weight = weights[query, widest]
        distance = distances[query, widest]
        for candidate in range(count):
            target = table.totals[candidate, TARGET]
            at = sets.first_above(tie_set, target) - 1
            if at >= sets.starts[tie_set] and sets.targets[at] == target:
                _add_vote(table.totals, candidate, weight, sets.sample_weight[at], distance)
    return count


@inlined
def pick_winner(
    totals: Floats, count: int, class_weights: ClassWeights, query: int, by_distance: bool
) -> tuple[float, float]:
    """Apply the class weights to the totals; give the winning target, or NaN, and its votes.

    A tie goes to the lowest target or, `by_distance`, to the one with the nearer neighbours.
    """
    by_class, own_classes, own_weights = class_weights
    most = 0.0
    for candidate in range(count):
        votes = maximum(totals[candidate, VOTES] + totals[candidate, VOTES_LOW], 0.0)
        mean_distance = maximum(totals[candidate, DISTANCE] / votes, 0.0) if by_distance else 0.0
        target = totals[candidate, TARGET]
        if own_classes.shape[0] and own_classes[query] == target:
            votes *= own_weights[query]
        elif by_class.shape[0]:
            votes *= by_class[np.int64(target)]
        totals[candidate, VOTES] = votes
        totals[candidate, DISTANCE] = mean_distance
        most = maximum(most, votes)
    enough = most * (1 - TIE_TOLERANCE)
    closest = winner = np.inf
    for candidate in range(count):
        if totals[candidate, VOTES] >= enough:
            closest = minimum(closest, totals[candidate, DISTANCE])
    for candidate in range(count):
        is_close = totals[candidate, DISTANCE] <= closest * (1 + TIE_TOLERANCE)
        if is_close and totals[candidate, VOTES] >= enough:
            winner = minimum(winner, totals[candidate, TARGET])
    return winner if most else np.nan, most


@kernel
def fill_votes(
    neighbors: NeighborTargets,
    sets: TieSetTotals,
    class_weights: ClassWeights,
    by_distance: bool,
    table: VoteTable,
    winners: Floats,
    probabilities: Floats,
    n_queries: int,
) -> None:
    """Write each query's winning target, and its probabilities if that array has rows."""
    buckets, slots, totals = table
    winner_only = probabilities.shape[0] == 0 and class_weights.by_class.shape[0] == 0
    for query in range(n_queries):
        count = _total_votes(neighbors, sets, query, table, winner_only)
        winner, most = pick_winner(totals, count, class_weights, query, by_distance)
        winners[query] = winner
        total = total_low = 0.0
        for candidate in range(count):
            buckets[slots[candidate]] = -1
            total, total_low = add_product(total, total_low, totals[candidate, VOTES], 1.0)
        if probabilities.shape[0] and most:
            largest = most / (total + total_low)
            has_earlier_tie = False
            for candidate in range(count):
                target = totals[candidate, TARGET]
                probability = totals[candidate, VOTES] / (total + total_low)
                probabilities[query, np.int64(target)] = probability
                has_earlier_tie |= target < winner and probability == largest
            # A tie's winner gets one more unit in the last place, so that it is the argmax.
            probabilities[query, np.int64(winner)] = largest + has_earlier_tie * largest * 2.0**-52


def _max_candidates(neighbors: NeighborTargets, sets: TieSetTotals, winner_only: bool) -> int:
    """Bound the number of candidates that `_total_votes` makes for any query."""
    numbers = np.maximum(~neighbors.entries, -1)
    n_targets = np.where(numbers < 0, 1, sets.starts[numbers + 1] - sets.starts[numbers])
    n_targets[neighbors.weights == 0] = 0
    totals = n_targets.sum(axis=1)
    if winner_only:
        totals = 2 * (totals - np.where(neighbors.weights > 0, n_targets, 0).max(axis=1))
    return int(totals.max()) + 1


def vote(
    neighbors: NeighborTargets,
    sets: TieSetTotals,
    tie_break: str = "first",
    class_weights: ClassWeights = NO_CLASS_WEIGHTS,
    probabilities: Floats = NO_PROBABILITIES,
) -> Floats:
    """Give each query's winning target, or NaN if nothing votes; fill zeroed `probabilities`."""
    capacity = neighbors.entries.shape[1] + len(sets.targets)
    if len(sets.targets) > _SMALL_TABLE:
        winner_only = not len(probabilities) and not len(class_weights.by_class)
        capacity = min(capacity, _max_candidates(neighbors, sets, winner_only))
    winners = np.empty(len(neighbors.counts))
    by_distance = tie_break == "nearest"
    table = VoteTable.empty(capacity)
    fill_votes(
        neighbors, sets, class_weights, by_distance, table, winners, probabilities, len(winners)
    )
    return winners
