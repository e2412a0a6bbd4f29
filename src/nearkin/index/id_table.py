"""Values that are kept for each id beside an index, such as targets, own ids and tags."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Ids, Positions


@dataclass(frozen=True, eq=False)
class IdTable:
    """Columns of values for ascending ids, in arrays with room to grow.

    Tables may share arrays. Writes only ever go past `size`, so no table sees a change.
    """

    all_ids: Ids
    columns: tuple[NDArray[Any], ...]
    size: int
    # Holds one item until another table takes the room past `size`. A list's `pop` is atomic.
    free_room: list[bool]

    @classmethod
    def of(cls, ids: Ids, *columns: NDArray[Any]) -> Self:
        """Make a table with no spare room."""
        return cls(ids, columns, len(ids), [])

    @cached_property
    def ids_are_slots(self) -> bool:
        """Whether the ids are 0, 1, and so on."""
        return bool(not self.size or self.all_ids[self.size - 1] == self.size - 1)

    def slots(self, ids: Ids) -> Positions:
        """Find where ids are kept; what is not an id gets an arbitrary valid slot."""
        first, last = self.all_ids[0], self.all_ids[self.size - 1]
        if last - first == self.size - 1:
            slots = ids - first
        else:
            slots = np.searchsorted(self.all_ids[: self.size], ids)
        return np.minimum(np.maximum(slots, 0), self.size - 1)

    def of_ids(self, ids: Ids) -> tuple[NDArray[Any], ...]:
        """Give each column's values for some ids."""
        slots = self.slots(ids) if ids.size else ids
        return tuple(column[slots] for column in self.columns)

    def appended(self, ids: Ids, *columns: NDArray[Any]) -> Self:
        """Add larger ids, in amortised constant time for each."""
        size = self.size + len(ids)
        arrays = [self.all_ids, *self.columns]
        if size > len(self.all_ids) or not self._claim_room():
            spare = max(len(ids), self.size)
            arrays = [
                np.concatenate([old[: self.size], np.zeros((spare, *old.shape[1:]), old.dtype)])
                for old in arrays
            ]
        for array, values in zip(arrays, (ids, *columns), strict=True):
            array[self.size : size] = values
        return type(self)(arrays[0], tuple(arrays[1:]), size, [True])

    def _claim_room(self) -> bool:
        try:
            return self.free_room.pop()
        except IndexError:
            return False

    def shrunk(self, n_live: int, live_ids: Callable[[], Ids]) -> Self:
        """Keep only the live ids, once those are fewer than half."""
        if 2 * n_live >= self.size:
            return self
        kept = live_ids()
        return self.of(kept, *self.of_ids(kept))
