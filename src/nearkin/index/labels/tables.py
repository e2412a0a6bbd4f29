"""Values that are kept for each inner id, and the look-up from own ids to inner ones."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Ids, Positions
from nearkin._utils.background import Claim
from nearkin.algorithms.collector import NO_ROW
from nearkin.index.core.edits import MAX_SMALL_EDIT
from nearkin.index.core.frozen import FrozenIndex, IdList
from nearkin.index.labels.keys import Keys, joint_dtype, key_hashes

# New own ids wait in a dict until there are this many, or one for so many of the sorted ones.
_MIN_UNSORTED, _SORTED_PER_UNSORTED = 4096, 64


@dataclass(eq=False)
class IdTable:
    """Columns of values for ascending ids, in arrays with spare capacity for appending.

    A table's first `size` slots never change, so any thread may read it. Tables may share arrays:
    the first append to a table writes past `size` in place, and any other makes a copy.
    """

    all_ids: Ids  # A spare slot holds `NO_ROW`, so the whole array ascends.
    columns: tuple[NDArray[Any], ...]
    size: int
    spare: Claim = field(default_factory=Claim)

    @classmethod
    def of(cls, ids: Ids, *columns: NDArray[Any]) -> Self:
        """Make a table with no spare capacity."""
        return cls(ids, columns, len(ids))

    @property
    def ids_are_slots(self) -> bool:
        """Whether the ids are 0, 1, and so on, so that an id is also its position."""
        return not self.size or self.all_ids.item(self.size - 1) == self.size - 1

    def slots(self, ids: Ids) -> Positions:
        """Give the position of each id. One that the table lacks gets any valid position."""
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

    def appended(self, ids: IdList, *values: Any) -> Self:
        """Add larger ids and their values, in amortised constant time for each."""
        start, stop = self.size, self.size + len(ids)
        all_ids, columns = self.all_ids, self.columns
        if stop > len(all_ids) or not self.spare.take():
            capacity = max(stop, 2 * start)
            all_ids = _with_capacity(all_ids[:start], capacity)
            all_ids[start:] = NO_ROW
            columns = tuple(_with_capacity(column[:start], capacity) for column in columns)
        new: int | slice = slice(start, stop)
        if stop == start + 1 and isinstance(values[0], (float, int, str)):
            new, ids = start, ids[0]  # type: ignore[assignment]
        all_ids[new] = ids
        for column, own in zip(columns, values):  # noqa: B905  # The keyword would double the time.
            column[new] = own
        return type(self)(all_ids, columns, stop, Claim())

    def shrunk(self, index: FrozenIndex) -> Self:
        """Drop the entries of rows that an index has lost, once they are over half of the table."""
        if 2 * index.n_rows >= self.size:
            return self
        kept = index.ids()
        return self.of(kept, *self.of_ids(kept))


def _with_capacity(array: NDArray[Any], capacity: int) -> NDArray[Any]:
    larger = np.zeros((capacity, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


@dataclass(eq=False)
class OwnIds:
    """The user's id for each inner id, and the way back.

    Most keys are found by a binary search among their sorted hashes. The newest are in a dict,
    which later versions share and add to. It is kept small, as a large one takes long to grow.
    """

    table: IdTable  # Its one column holds the keys.
    hashes: Ids  # Of the keys in the table's first slots, sorted.
    slots: Positions  # Of those.
    unsorted: dict[int | str, int] = field(default_factory=dict)  # The slot of each later key.

    @classmethod
    def of(cls, ids: Ids, keys: Keys) -> "OwnIds":
        """Give ascending inner ids their keys."""
        return cls(IdTable.of(ids, keys), ids[:0], ids[:0]).sorted()

    def sorted(self) -> "OwnIds":
        """Give the same ids with all their hashes sorted, and so with a dict of their own."""
        start, table = len(self.hashes), self.table
        new = key_hashes(table.columns[0][start : table.size])
        order = np.argsort(new)
        if not start:
            return OwnIds(table, new[order], order)
        places = np.searchsorted(self.hashes, new[order])
        hashes = np.insert(self.hashes, places, new[order])
        return OwnIds(table, hashes, np.insert(self.slots, places, start + order))

    def keys_of(self, ids: Ids) -> Keys:
        """Give the user's ids for some inner ones, all of which are in the table."""
        all_ids, (keys,), size = self.table.all_ids, self.table.columns, self.table.size
        first = all_ids.item(0) if size else 0
        if size and all_ids.item(size - 1) - first >= size:
            return keys.take(all_ids.searchsorted(ids), mode="clip")
        return keys.take(ids - first if first else ids, mode="clip")

    def _id_of(self, key: int | str) -> int:
        """Give the latest inner id of a key, or -1."""
        table, hashes = self.table, self.hashes
        slot = self.unsorted.get(key, table.size)
        if slot >= table.size:  # Any such slot is a later version's.
            code = hash(key) if isinstance(key, str) else key - 2**64 * (key >= 2**63)
            slot, at = -1, int(hashes.searchsorted(code))
            while at < len(hashes) and hashes.item(at) == code:
                if table.columns[0].item(self.slots.item(at)) == key:
                    slot = max(slot, self.slots.item(at))
                at += 1
        return table.all_ids.item(slot) if slot >= 0 else -1

    def find(self, keys: Keys) -> list[int]:
        """Give the latest inner id of each key, or -1. The row of that id may have been removed."""
        (known,), last = self.table.columns, len(self.hashes) - 1
        if len(keys) <= MAX_SMALL_EDIT or last < 1 or keys.dtype != known.dtype:
            return list(map(self._id_of, keys.tolist()))
        hashes = key_hashes(keys)
        at = np.minimum(self.hashes.searchsorted(hashes), last)
        slots = self.slots[at]
        ids = np.where(known[slots] == keys, self.table.all_ids[slots], -1)
        is_unsure = self.hashes[np.minimum(at + 1, last)] == hashes  # Several slots have the hash.
        if self.unsorted:
            is_unsure |= np.fromiter(
                map(self.unsorted.__contains__, keys.tolist()), bool, len(keys)
            )
        ids[is_unsure] = list(map(self._id_of, keys[is_unsure].tolist()))
        return list(ids.tolist())

    def with_keys(self, ids: IdList, keys: Keys) -> "OwnIds":
        """Add the user's ids of new rows."""
        table = self.table
        start, (known,) = table.size, table.columns
        if keys.dtype != known.dtype:
            dtype = joint_dtype(keys, known.dtype, lambda: known[:start], "ids")
            if dtype != known.dtype:
                table = IdTable.of(table.all_ids[:start], known[:start].astype(dtype))
            keys = keys.astype(dtype)
        table = table.appended(ids, keys.item() if len(keys) == 1 else keys)
        added = OwnIds(table, self.hashes, self.slots, self.unsorted)
        most = max(_MIN_UNSORTED, len(self.hashes) // _SORTED_PER_UNSORTED)
        # Only the version that wrote to the shared arrays may write to the shared dict.
        if table.columns is not self.table.columns or table.size - len(self.hashes) > most:
            return added.sorted()
        for slot, key in enumerate(keys.tolist(), start):
            self.unsorted[key] = slot
        return added

    def shrunk(self, index: FrozenIndex) -> "OwnIds":
        """Do what `IdTable.shrunk` does."""
        table = self.table.shrunk(index)
        if table is self.table:
            return self
        whole = self.sorted()
        new_slots = np.full(self.table.size, -1, np.int64)
        new_slots[self.table.slots(table.all_ids) if table.size else []] = np.arange(table.size)
        slots = new_slots[whole.slots]
        return OwnIds(table, whole.hashes[slots >= 0], slots[slots >= 0])
