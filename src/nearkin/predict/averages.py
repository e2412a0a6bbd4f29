"""A regressor's weighted mean, median and mode."""

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.predict.neighbor_targets import NeighborTargets, TieSetTotals
from nearkin.predict.vote import TIE_TOLERANCE, vote
from nearkin.simd.compensated_sums import add_product
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import maximum, minimum

AVERAGES = ("mean", "median", "mode")


@kernel
def _fill_means(
    neighbors: NeighborTargets, sets: TieSetTotals, means: Floats, n_queries: int
) -> None:
    counts, entries, _, weights, targets, sample_weight = neighbors
    for query in range(n_queries):
        total = total_low = divisor = divisor_low = 0.0
        for entry in range(counts[query]):
            tie_set = ~entries[query, entry]
            weight = weights[query, entry]
            if tie_set >= 0:
                value, value_low = sets.sums[tie_set, 0], sets.sums[tie_set, 1]
                own, own_low = sets.sums[tie_set, 2], sets.sums[tie_set, 3]
            else:
                own, own_low = sample_weight[query, entry], 0.0
                value, value_low = add_product(0.0, 0.0, own, targets[query, entry])
            total, total_low = add_product(total, total_low + weight * value_low, weight, value)
            divisor, divisor_low = add_product(divisor, divisor_low + weight * own_low, weight, own)
        means[query] = (total + total_low) / (divisor + divisor_low)


@inlined
def _split_at(
    neighbors: NeighborTargets, sets: TieSetTotals, query: int, pivot: float
) -> tuple[float, float, float]:
    """Give the weight of the targets up to `pivot`, the largest of them, and the next one."""
    counts, entries, _, weights, targets, sample_weight = neighbors
    total = 0.0
    below, above = -np.inf, np.inf
    for entry in range(counts[query]):
        tie_set = ~entries[query, entry]
        weight = weights[query, entry]
        if weight == 0:
            continue
        if tie_set >= 0:
            at = sets.first_above(tie_set, pivot)
            if at > sets.starts[tie_set]:
                total += weight * sets.cumulative_weight[at - 1]
                below = maximum(below, sets.targets[at - 1])
            if at < sets.starts[tie_set + 1]:
                above = minimum(above, sets.targets[at])
        elif targets[query, entry] <= pivot:
            total += weight * sample_weight[query, entry]
            below = maximum(below, targets[query, entry])
        else:
            above = minimum(above, targets[query, entry])
    return total, below, above


@inlined
def _quantile(
    neighbors: NeighborTargets,
    sets: TieSetTotals,
    query: int,
    low: float,
    high: float,
    goal: float,
) -> float:
    """Bisect for the smallest target at which the cumulative weight reaches `goal`."""
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = middle if low < middle < high else low
        total, below, above = _split_at(neighbors, sets, query, pivot)
        low, high = (low, below) if total >= goal else (above, high)
    return low


@kernel
def _fill_medians(
    neighbors: NeighborTargets, sets: TieSetTotals, medians: Floats, n_queries: int
) -> None:
    for query in range(n_queries):
        total, highest, _ = _split_at(neighbors, sets, query, np.inf)
        lowest = _split_at(neighbors, sets, query, -np.inf)[2]
        lower = _quantile(neighbors, sets, query, lowest, highest, total * (0.5 - TIE_TOLERANCE))
        upper = _quantile(neighbors, sets, query, lower, highest, total * (0.5 + TIE_TOLERANCE))
        middle = lower if lower == upper else 0.5 * lower + 0.5 * upper
        medians[query] = middle if total > 0 else np.nan


# The linear fit is a mean, under the weights that `local_linear` has adjusted.
AVERAGE_KERNELS = {"mean": _fill_means, "median": _fill_medians, "linear": _fill_means}


def average(aggregate: str, neighbors: NeighborTargets, sets: TieSetTotals) -> Floats:
    """Give each query's average target, or NaN if it has no neighbour."""
    if aggregate == "mode":
        return vote(neighbors, sets)
    averages = np.empty(len(neighbors.counts))
    AVERAGE_KERNELS[aggregate](neighbors, sets, averages, len(averages))
    return averages
