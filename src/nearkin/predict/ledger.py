"""Each id's labels and sample weight."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats


@dataclass(frozen=True, eq=False)
class Targets:
    """The labels and mass of each id. Writes only ever go past `size`, so a table is immutable."""

    all_ids: NDArray[np.int64]
    all_labels: Floats  # A column for each output.
    all_masses: Floats
    size: int
    written: list[int]  # The size of the largest table on these arrays.

    @classmethod
    def of(cls, ids: NDArray[np.int64], labels: Floats, masses: Floats) -> "Targets":
        """Make a table of ascending ids."""
        return cls(ids, labels, masses, len(ids), [len(ids)])

    def slots(self, ids: NDArray[np.int64]) -> NDArray[np.intp]:
        """Find where ids are kept; what is not an id gets some slot."""
        first, last = self.all_ids[0], self.all_ids[self.size - 1]
        slots = (
            ids - first
            if last - first == self.size - 1
            else np.searchsorted(self.all_ids[: self.size], ids)
        )
        return np.minimum(np.maximum(slots, 0), self.size - 1)

    def of_ids(self, ids: NDArray[np.int64]) -> tuple[Floats, Floats]:
        """Give the labels and masses of ids."""
        slots = self.slots(ids) if ids.size else ids
        return self.all_labels[slots], self.all_masses[slots]

    def appended(self, ids: NDArray[np.int64], labels: Floats, masses: Floats) -> "Targets":
        """Add larger ids, in amortised constant time for each."""
        size, written = self.size + len(ids), self.written
        arrays: list[NDArray[Any]] = [self.all_ids, self.all_labels, self.all_masses]
        if size > len(self.all_ids) or written[0] != self.size:
            spare = max(len(ids), self.size)
            arrays = [
                np.concatenate([old[: self.size], np.zeros((spare, *old.shape[1:]), old.dtype)])
                for old in arrays
            ]
            written = [0]
        for array, values in zip(arrays, (ids, labels, masses), strict=True):
            array[self.size : size] = values
        written[0] = size
        return Targets(arrays[0], arrays[1], arrays[2], size, written)
