"""The targets and weights of a batch of neighbours, as the kernels read them.

A target is a float64 whatever the task: a value to average, or the number of a class.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.simd.compensated_sums import add_product
from nearkin.simd.compiler import kernel, record


class NeighborTargets(NamedTuple):
    """The neighbours of a batch, for one output. Each table has a value for each entry."""

    counts: NDArray[np.int64]
    entries: NDArray[np.int64]  # ``~g`` for tie set g of the `TieSetTotals`.
    distances: Floats
    weights: Floats  # Of one row of the entry. It is multiplied by the sample weight later.
    targets: Floats  # These two are read only for the entries that are single rows.
    sample_weight: Floats


@record
class TieSetTotals(NamedTuple):
    """The distinct targets of each tie set of rows, ascending, with their total sample weights.

    A tie set then costs a query a look-up or a binary search, however many rows it has.
    """

    starts: NDArray[np.int64]  # Where each tie set's targets begin, and where the last one's end.
    targets: Floats
    sample_weight: Floats
    cumulative_weight: Floats  # Within the tie set, up to and including each target.
    heaviest_first: NDArray[np.int64]  # Each tie set's positions, by descending sample weight.
    # For each tie set, the weighted sum of its targets and then its weight, both in double-double.
    sums: Floats

    def first_above(self, tie_set: int, target: float) -> int:
        """Find the position of a tie set's first target that is larger than `target`."""
        low, high = self.starts[tie_set], self.starts[tie_set + 1]
        while low < high:
            middle = (low + high) >> 1
            if self.targets[middle] <= target:
                low = middle + 1
            else:
                high = middle
        return int(low)


def _empty_totals(n_sets: int, n_targets: int) -> TieSetTotals:
    return TieSetTotals(
        starts=np.zeros(n_sets + 1, np.int64),
        targets=np.zeros(n_targets),
        sample_weight=np.zeros(n_targets),
        cumulative_weight=np.zeros(n_targets),
        heaviest_first=np.zeros(n_targets, np.int64),
        sums=np.zeros((n_sets, 4)),
    )


NO_TIE_SETS = _empty_totals(0, 0)


@kernel
def _fill_totals(
    starts: NDArray[np.int64], targets: Floats, sample_weight: Floats, totals: TieSetTotals
) -> None:
    at = -1
    for tie_set in range(starts.shape[0] - 1):
        total = total_low = weight = weight_low = own = own_low = 0.0
        for row in range(starts[tie_set], starts[tie_set + 1]):
            if row == starts[tie_set] or targets[row] != targets[row - 1]:
                at += 1
                own = own_low = 0.0
            own, own_low = add_product(own, own_low, sample_weight[row], 1.0)
            weight, weight_low = add_product(weight, weight_low, sample_weight[row], 1.0)
            total, total_low = add_product(total, total_low, sample_weight[row], targets[row])
            totals.targets[at] = targets[row]
            totals.sample_weight[at] = own + own_low
            totals.cumulative_weight[at] = weight + weight_low
        totals.starts[tie_set + 1] = at + 1
        totals.sums[tie_set, 0], totals.sums[tie_set, 1] = total, total_low
        totals.sums[tie_set, 2], totals.sums[tie_set, 3] = weight, weight_low


def total_by_set(starts: NDArray[np.int64], targets: Floats, sample_weight: Floats) -> TieSetTotals:
    """Total the targets of each tie set. The rows of set i begin at ``starts[i]``."""
    sets = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    order = np.argsort(targets)  # Two sorts of this kind take a third of the time of `lexsort`.
    order = order[np.argsort(sets[order], kind="stable")]
    targets = targets[order]
    is_new = np.concatenate([[True], (targets[1:] != targets[:-1]) | (sets[1:] != sets[:-1])])
    totals = _empty_totals(len(starts) - 1, int(is_new.sum()))
    _fill_totals(starts, targets, sample_weight[order], totals)
    totals.heaviest_first[:] = np.lexsort((-totals.sample_weight, sets[is_new]))
    return totals
