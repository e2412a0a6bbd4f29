"""The weighted vote, which gives a classifier's answer and probabilities, and a regressor's mode.

Votes are counted in a small hash table, so a query costs by its neighbours and not by the classes.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.predict.group_totals import GroupTotals, NeighborTargets
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import maximum, minimum
from nearkin.simd.sums import add_product

# Totals that differ by less than this, relatively, are a draw.
DRAW = 2.0**-40

# The columns of a candidate's totals.
LABEL, VOTES, VOTES_LOW, DISTANCE = range(4)

_FEW_LABELS = 1024
NO_PROBABILITIES = np.empty((0, 0))


class ClassWeights(NamedTuple):
    """What each class's votes are multiplied by; any of the arrays may be empty."""

    by_class: Floats
    # For leave-one-out: each query's own class, and the factor that this has without the query.
    own_classes: Floats = np.empty(0)
    own_factors: Floats = np.empty(0)

    def of(self, classes: NDArray[Any], query: int | None = None) -> Floats:
        """Look up the factors of some class numbers."""
        if not len(self.by_class):
            return np.ones(len(classes))
        factors = self.by_class[classes.astype(np.intp)]
        if query is not None and len(self.own_classes):
            factors[classes == self.own_classes[query]] = self.own_factors[query]
        return factors


NO_FACTORS = ClassWeights(np.empty(0))


def check_tie_break(tie_break: object) -> None:
    """Refuse an unknown way to settle a draw."""
    if tie_break not in ("first", "nearest"):
        raise ValueError(f"tie_break must be 'first' or 'nearest'; got {tie_break!r}.")


class Candidates(NamedTuple):
    """The labels that have votes for the current query."""

    table: NDArray[np.int64]  # Open addressing: a candidate's number, or -1.
    slots: NDArray[np.int64]  # Where each candidate is in the table.
    totals: Floats

    @classmethod
    def empty(cls, capacity: int) -> "Candidates":
        """Make room for so many labels."""
        table = np.empty(4 << capacity.bit_length(), np.int64)
        table[:] = -1
        return cls(table, np.empty(capacity, np.int64), np.empty((capacity, 4)))


@inlined
def _enter(candidates: Candidates, count: int, label: float) -> int:
    """Give the number of a label's candidate, which is `count` if it is new."""
    table, slots, totals = candidates
    bits = np.float64(label).view(np.int64)
    slot = ((bits ^ bits >> 32) * 0x2545F4914F6CDD1D >> 32) & (table.shape[0] - 1)
    while table[slot] >= 0:
        if totals[table[slot], LABEL] == label:
            return int(table[slot])
        slot = (slot + 1) & (table.shape[0] - 1)
    table[slot], slots[count] = count, slot
    totals[count, LABEL] = label
    totals[count, VOTES] = totals[count, VOTES_LOW] = totals[count, DISTANCE] = 0.0
    return count


@inlined
def _credit(totals: Floats, candidate: int, share: float, mass: float, distance: float) -> None:
    high, low = add_product(totals[candidate, VOTES], totals[candidate, VOTES_LOW], share, mass)
    totals[candidate, VOTES], totals[candidate, VOTES_LOW] = high, low
    totals[candidate, DISTANCE] += share * mass * distance


@inlined
def _count_votes(
    ballots: NeighborTargets,
    tally: GroupTotals,
    query: int,
    candidates: Candidates,
    leaders_only: bool,
) -> int:
    """Total a query's votes, and give the number of candidates.

    With `leaders_only`, the group with the most labels enters just its heaviest ones, since the
    others cannot win without votes from elsewhere.
    """
    counts, entries, distances, shares, labels, masses = ballots
    largest, most_labels, n_leaders = -1, 0, 1
    for place in range(counts[query] if leaders_only else 0):
        group = ~entries[query, place]
        n_labels = tally.starts[group + 1] - tally.starts[group] if group >= 0 else 1
        if shares[query, place] < 0:  # Each label taken back out may be a leader.
            n_leaders += n_labels
        elif group >= 0 and shares[query, place] > 0 and n_labels > most_labels:
            largest, most_labels = place, n_labels

    count = 0
    for place in range(counts[query]):
        group, share = ~entries[query, place], shares[query, place]
        start, stop = (tally.starts[group], tally.starts[group + 1]) if group >= 0 else (0, 1)
        if place == largest and n_leaders < most_labels:
            stop = start + n_leaders
        for at in range(start, stop if share else start):
            label = tally.labels[tally.by_mass[at]] if group >= 0 else labels[query, place]
            mass = tally.masses[tally.by_mass[at]] if group >= 0 else masses[query, place]
            candidate = _enter(candidates, count, label)
            count += candidate == count
            _credit(
                candidates.totals,
                candidate,
                share,
                0.0 if place == largest else mass,
                distances[query, place],
            )

    for candidate in range(count if largest >= 0 else 0):
        group, label = ~entries[query, largest], candidates.totals[candidate, LABEL]
        at = tally.first_above(group, label) - 1
        if at >= tally.starts[group] and tally.labels[at] == label:
            share, distance = shares[query, largest], distances[query, largest]
            _credit(candidates.totals, candidate, share, tally.masses[at], distance)
    return count


@inlined
def elect(
    totals: Floats, count: int, class_factors: ClassWeights, query: int, by_distance: bool
) -> tuple[float, float]:
    """Turn the candidates' totals into final votes; give the winner and the most votes."""
    (by_class, own_classes, own_factors), most = class_factors, 0.0
    for candidate in range(count):
        votes = maximum(totals[candidate, VOTES] + totals[candidate, VOTES_LOW], 0.0)
        mean_distance = maximum(totals[candidate, DISTANCE] / votes, 0.0) if by_distance else 0.0
        label = totals[candidate, LABEL]
        if own_classes.shape[0] and own_classes[query] == label:
            votes *= own_factors[query]
        elif by_class.shape[0]:
            votes *= by_class[np.int64(label)]
        totals[candidate, VOTES], totals[candidate, DISTANCE] = votes, mean_distance
        most = maximum(most, votes)

    enough, closest, winner = most * (1 - DRAW), np.inf, np.inf
    for candidate in range(count):
        if totals[candidate, VOTES] >= enough:
            closest = minimum(closest, totals[candidate, DISTANCE])
    for candidate in range(count):
        is_close = totals[candidate, DISTANCE] <= closest * (1 + DRAW)
        if is_close and totals[candidate, VOTES] >= enough:
            winner = minimum(winner, totals[candidate, LABEL])
    return winner if most else np.nan, most


@kernel
def count_ballots(
    ballots: NeighborTargets,
    tally: GroupTotals,
    class_factors: ClassWeights,
    by_distance: bool,
    candidates: Candidates,
    winners: Floats,
    probabilities: Floats,
) -> None:
    """Fill in what `vote` gives."""
    table, slots, totals = candidates
    leaders_only = probabilities.shape[0] == 0 and class_factors.by_class.shape[0] == 0
    for query in range(winners.shape[0]):
        count = _count_votes(ballots, tally, query, candidates, leaders_only)
        winner, most = elect(totals, count, class_factors, query, by_distance)
        winners[query], total, total_low = winner, 0.0, 0.0
        for candidate in range(count):
            table[slots[candidate]] = -1
            total, total_low = add_product(total, total_low, totals[candidate, VOTES], 1.0)
        if probabilities.shape[0] and most:
            largest, is_overtaken = most / (total + total_low), False
            for candidate in range(count):
                label = totals[candidate, LABEL]
                probability = totals[candidate, VOTES] / (total + total_low)
                probabilities[query, np.int64(label)] = probability
                is_overtaken |= label < winner and probability == largest
            # A draw's winner gets the last bit, so that it is the argmax.
            probabilities[query, np.int64(winner)] = largest + is_overtaken * largest * 2.0**-52


def _most_candidates(ballots: NeighborTargets, tally: GroupTotals, leaders_only: bool) -> int:
    """Bound the number of labels that `_count_votes` enters for any query."""
    groups = np.maximum(~ballots.entries, -1)
    n_labels = np.where(groups < 0, 1, tally.starts[groups + 1] - tally.starts[groups]) * (
        ballots.shares != 0
    )
    totals = n_labels.sum(axis=1)
    if leaders_only:
        totals = 2 * (totals - (n_labels * (ballots.shares > 0)).max(axis=1))
    return int(totals.max()) + 1


def vote(
    ballots: NeighborTargets,
    tally: GroupTotals,
    tie_break: str = "first",
    class_factors: ClassWeights = NO_FACTORS,
    probabilities: Floats = NO_PROBABILITIES,
) -> Floats:
    """Give each query's winning label, or NaN if nothing votes; fill zeroed `probabilities`."""
    capacity = ballots.entries.shape[1] + len(tally.labels)
    if len(tally.labels) > _FEW_LABELS:
        capacity = min(
            capacity,
            _most_candidates(
                ballots, tally, not (len(probabilities) or len(class_factors.by_class))
            ),
        )
    candidates, winners = Candidates.empty(capacity), np.empty(len(ballots.counts))
    count_ballots(
        ballots, tally, class_factors, tie_break == "nearest", candidates, winners, probabilities
    )
    return winners
