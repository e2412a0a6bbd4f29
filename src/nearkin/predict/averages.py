"""A regressor's weighted mean, median and mode."""

from collections.abc import Callable

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.predict.group_totals import GroupTotals, NeighborTargets
from nearkin.predict.vote import DRAW, vote
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import maximum, minimum
from nearkin.simd.sums import add_product


@kernel
def _means(ballots: NeighborTargets, tally: GroupTotals, means: Floats) -> None:
    counts, entries, _, shares, labels, masses = ballots
    for query in range(means.shape[0]):
        total = total_low = weight = weight_low = 0.0
        for place in range(counts[query]):
            group, share = ~entries[query, place], shares[query, place]
            if group >= 0:
                value, value_low = tally.sums[group, 0], tally.sums[group, 1]
                mass, mass_low = tally.sums[group, 2], tally.sums[group, 3]
            else:
                mass, mass_low = masses[query, place], 0.0
                value, value_low = add_product(0.0, 0.0, mass, labels[query, place])
            total, total_low = add_product(total, total_low + share * value_low, share, value)
            weight, weight_low = add_product(weight, weight_low + share * mass_low, share, mass)
        means[query] = (total + total_low) / (weight + weight_low)


@inlined
def _split_at(
    ballots: NeighborTargets, tally: GroupTotals, query: int, pivot: float
) -> tuple[float, float, float]:
    """Give the weight of the labels up to `pivot`, the largest of them, and the next one."""
    counts, entries, _, shares, labels, masses = ballots
    weight, below, above = 0.0, -np.inf, np.inf
    for place in range(counts[query]):
        group, share = ~entries[query, place], shares[query, place]
        if share == 0:
            continue
        if group >= 0:
            at = tally.first_above(group, pivot)
            if at > tally.starts[group]:
                weight += share * tally.running_masses[at - 1]
                below = maximum(below, tally.labels[at - 1])
            if at < tally.starts[group + 1]:
                above = minimum(above, tally.labels[at])
        elif labels[query, place] <= pivot:
            weight += share * masses[query, place]
            below = maximum(below, labels[query, place])
        else:
            above = minimum(above, labels[query, place])
    return weight, below, above


@inlined
def _first_label_reaching(
    ballots: NeighborTargets, tally: GroupTotals, query: int, low: float, high: float, goal: float
) -> float:
    """Bisect for the smallest label at which the running weight reaches `goal`."""
    while low < high:
        middle = 0.5 * low + 0.5 * high
        weight, below, above = _split_at(
            ballots, tally, query, middle if low < middle < high else low
        )
        low, high = (low, below) if weight >= goal else (above, high)
    return low


@kernel
def _medians(ballots: NeighborTargets, tally: GroupTotals, medians: Floats) -> None:
    for query in range(medians.shape[0]):
        weight, highest, _ = _split_at(ballots, tally, query, np.inf)
        lowest = _split_at(ballots, tally, query, -np.inf)[2]
        lower = _first_label_reaching(ballots, tally, query, lowest, highest, weight * (0.5 - DRAW))
        upper = _first_label_reaching(ballots, tally, query, lower, highest, weight * (0.5 + DRAW))
        middle = lower if lower == upper else 0.5 * lower + 0.5 * upper
        medians[query] = middle if weight > 0 else np.nan


def _run(
    average: Callable[[NeighborTargets, GroupTotals, Floats], None],
) -> Callable[[NeighborTargets, GroupTotals], Floats]:
    def run(ballots: NeighborTargets, tally: GroupTotals) -> Floats:
        answers = np.empty(len(ballots.counts))
        average(ballots, tally, answers)
        return answers

    return run


AVERAGE_KERNELS = {"mean": _means, "median": _medians}

# Each gives NaN for a query with no neighbour.
AGGREGATES: dict[str, Callable[[NeighborTargets, GroupTotals], Floats]] = {
    **{name: _run(average) for name, average in AVERAGE_KERNELS.items()},
    "mode": vote,
    "linear": _run(_means),  # On shares that the fit has changed.
}
