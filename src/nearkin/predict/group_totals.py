"""The labels behind each entry of a neighbourhood, as kernels read them.

A label is a float64 whatever the task: a target value, or the number of a class.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.simd.compiler import kernel, record
from nearkin.simd.sums import add_product


@record
class GroupTotals(NamedTuple):
    """The distinct labels of each group of identical rows, in ascending order, and their mass.

    A row's *mass* is its sample weight. A group then costs a query a look-up or a binary search,
    however many rows it has.
    """

    starts: NDArray[np.int64]  # Where each group's labels begin, and where the last one's end.
    labels: Floats
    masses: Floats
    running_masses: Floats  # Within the group, up to and including each label.
    by_mass: NDArray[np.int64]  # Each group's positions, from the heaviest label down.
    sums: Floats  # Of mass times label and of mass, each as a high and a low part, for each group.

    def first_above(self, group: int, label: float) -> int:
        """Find the position of a group's first label that is larger than `label`."""
        low, high = self.starts[group], self.starts[group + 1]
        while low < high:
            middle = (low + high) >> 1
            if self.labels[middle] <= label:
                low = middle + 1
            else:
                high = middle
        return int(low)


def _empty_tally(n_groups: int, n_labels: int) -> GroupTotals:
    labels, masses, running_masses = np.zeros((3, n_labels))
    starts, by_mass = np.zeros(n_groups + 1, np.int64), np.zeros(n_labels, np.int64)
    return GroupTotals(starts, labels, masses, running_masses, by_mass, np.zeros((n_groups, 4)))


NO_GROUPS = _empty_tally(0, 0)


@kernel
def _count(starts: NDArray[np.int64], labels: Floats, masses: Floats, tally: GroupTotals) -> None:
    at = -1
    for group in range(starts.shape[0] - 1):
        total = total_low = mass = mass_low = own = own_low = 0.0
        for member in range(starts[group], starts[group + 1]):
            if member == starts[group] or labels[member] != labels[member - 1]:
                at += 1
                own = own_low = 0.0
            own, own_low = add_product(own, own_low, masses[member], 1.0)
            mass, mass_low = add_product(mass, mass_low, masses[member], 1.0)
            total, total_low = add_product(total, total_low, masses[member], labels[member])
            tally.labels[at], tally.masses[at] = labels[member], own + own_low
            tally.running_masses[at] = mass + mass_low
        tally.starts[group + 1] = at + 1
        tally.sums[group, 0], tally.sums[group, 1] = total, total_low
        tally.sums[group, 2], tally.sums[group, 3] = mass, mass_low


def tally_groups(starts: NDArray[np.int64], labels: Floats, masses: Floats) -> GroupTotals:
    """Tally the labels and masses of rows that come group by group, from the `starts` given."""
    owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    order = np.argsort(labels)  # Two sorts of this kind take a third of the time of `lexsort`.
    order = order[np.argsort(owners[order], kind="stable")]
    labels = labels[order]
    is_new = np.concatenate([[True], (labels[1:] != labels[:-1]) | (owners[1:] != owners[:-1])])
    tally = _empty_tally(len(starts) - 1, int(is_new.sum()))
    _count(starts, labels, masses[order], tally)
    tally.by_mass[:] = np.lexsort((-tally.masses, owners[is_new]))
    return tally


class NeighborTargets(NamedTuple):
    """The entries of a batch of neighbourhoods, for one output."""

    counts: NDArray[np.int64]
    entries: NDArray[np.int64]  # ``~g`` for group g of the tally.
    distances: Floats
    shares: Floats  # For each row of the entry.
    labels: Floats  # Of the entries that are single rows, as are the masses.
    masses: Floats
