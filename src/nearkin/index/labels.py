"""The user's own ids and tags for the rows of an index.

Inside an index, a row's id is always the order in which it was added. The ids that the user chose
are called *own ids*. They and the tags are kept in tables beside the index, by that inner id.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_EXACT_INTEGER, CheckedRows, Ids, Positions, read_only
from nearkin._utils.background import Claim
from nearkin._utils.threads import cached_property
from nearkin.algorithms.collector import NO_ROW
from nearkin.index.core.edits import MAX_SMALL_EDIT
from nearkin.index.core.frozen import FrozenIndex, IdList, first_false
from nearkin.index.filters.shared import Edit, FilterCache, SharedFilter
from nearkin.index.validation import LISTABLE, as_array

Keys = NDArray[Any]  # Own ids or tags: int64, uint64, or objects that are text.

_UNKNOWN_TAG = -1  # The code of a tag that no row has.
_MAX_TAG_FILTERS = 4096  # Each edit copies the dict of cached filters, so their number is capped.
# New own ids wait in a dict until there are this many, or one for so many of the sorted ones.
_MIN_UNSORTED, _SORTED_PER_UNSORTED = 4096, 64


def _is_whole(value: object) -> bool:
    """Tell whether a value is a whole number that 64 bits hold, and that no float has rounded."""
    if isinstance(value, float | np.floating):
        return bool(abs(float(value)) < MAX_EXACT_INTEGER and value == int(value))
    return isinstance(value, Integral | np.bool_) and -(2**63) <= int(value) < 2**64


def is_one_key(values: Any) -> bool:
    """Tell one id or tag from a collection of them."""
    is_scalar = isinstance(values, str) or not isinstance(values, Iterable)
    return is_scalar or getattr(values, "ndim", None) == 0


def checked_keys(values: Any, name: str, takes_booleans: bool = False) -> Keys:
    """Copy one or several whole numbers, or texts, into a flat array. Errors call them `name`."""
    one = values[0] if type(values) is list and len(values) == 1 else values
    if type(one) is str or (type(one) in (int, np.int64) and -(2**63) <= one < 2**63):
        return np.array([one], object if type(one) is str else np.int64)  # The usual single edit.
    if not isinstance(values, (str, int, list, np.generic, np.ndarray)):
        if isinstance(values, set | frozenset):
            raise ValueError(f"{name} is a set, which has no order; pass a list.")
        if isinstance(values, LISTABLE):
            values = list(values)
        elif hasattr(values, "as_py"):  # NumPy would read an Arrow text as its bytes.
            values = values.as_py()
    keys = np.array(values, object) if isinstance(values, str | list | tuple) else as_array(values)
    if keys.ndim > 1:
        raise ValueError(f"{name} must be a flat list; got the shape {keys.shape}.")
    keys = keys.ravel()
    if not takes_booleans and len(keys) and isinstance(keys[0], bool | np.bool_):
        raise ValueError(f"{name} holds booleans; for a mask, pass index.ids[mask].")
    if keys.dtype.kind in "iub":
        return keys.astype(np.uint64 if keys.dtype == np.uint64 else np.int64)
    items = keys.tolist() if keys.dtype.kind not in "mM" else list(keys)
    kinds = set(map(type, items))
    if items and all(issubclass(kind, str) for kind in kinds):
        return np.array(list(map(str, items)), object)
    if not (kinds <= {int} and all(map(_is_whole, (min(items, default=0), max(items, default=0))))):
        odd = [one for one in items if not (isinstance(one, str) or _is_whole(one))]
        odd += [one for one in items if isinstance(one, str)]
        if odd:
            raise ValueError(f"{name} must be all whole numbers or all text; found {odd[0]!r}.")
        items = list(map(int, items))
    is_unsigned = max(items, default=0) >= 2**63
    if is_unsigned and min(items) < 0:
        raise ValueError(f"{name} mixes {min(items)} and {max(items)}, which no 64-bit type holds.")
    return np.array(items, np.uint64 if is_unsigned else np.int64)


def checked_tags(values: Any) -> Keys:
    """Do what `checked_keys` does for tags, which may also be booleans."""
    return checked_keys(values, "tags", True)


def _hashes(keys: Keys) -> Ids:
    """Give a number for each key. It is the key's own bits, unless that is text."""
    if keys.dtype == object:
        return np.fromiter(map(hash, keys), np.int64, len(keys))
    return keys.view(np.int64)


def check_no_repeats(keys: Keys) -> None:
    """Refuse an id that is given twice."""
    if len(keys) > MAX_SMALL_EDIT:  # Sorting is several times quicker than making a set.
        hashes = np.sort(_hashes(keys))
        if (hashes[1:] != hashes[:-1]).all():
            return
    if len(keys) > 1 and len(set(items := keys.tolist())) < len(items):
        repeated = next(key for key, count in Counter(items).items() if count > 1)
        raise ValueError(f"The id {repeated!r} is given more than once.")


def _one_for_each_row(keys: Keys, name: str, n_rows: int) -> Keys:
    if len(keys) != n_rows:
        raise ValueError(
            f"{name} must have an entry for each of the {n_rows} rows; got {len(keys)}."
        )
    return keys


def checked_own_ids(ids: Any, n_rows: int) -> Keys:
    """Check that there is an id for each of some rows, and that all differ."""
    keys = _one_for_each_row(checked_keys(ids, "ids"), "ids", n_rows)
    check_no_repeats(keys)
    return keys


def checked_labels(ids: Any, tags: Any, n_rows: int) -> tuple[Keys | None, Keys | None]:
    """Check the own ids and the tags of new rows, if they are given."""
    return (
        None if ids is None else checked_own_ids(ids, n_rows),
        None if tags is None else _one_for_each_row(checked_tags(tags), "tags", n_rows),
    )


def _check_same_kind(keys: Keys, dtype: np.dtype[Any], name: str) -> None:
    """Refuse text where the index has numbers, and the other way round."""
    if len(keys) and (keys.dtype.kind == "O") != (dtype.kind == "O"):
        kind = "text" if dtype.kind == "O" else "whole numbers"
        raise ValueError(f"The index's {name} are {kind}; got {keys[:1].tolist()[0]!r}.")


def _with_top_bit(keys: Keys) -> list[int]:
    """List the first number that only one of int64 and uint64 holds, if there is such a number."""
    return list(keys[keys.astype(np.int64) < 0][:1].tolist())


def _joint_dtype(
    keys: Keys, dtype: np.dtype[Any], known: Callable[[], Keys], name: str
) -> np.dtype[Any]:
    """Give the dtype that holds both new keys and the `known` ones, which are of `dtype`."""
    _check_same_kind(keys, dtype, name)
    if keys.dtype == dtype or not len(keys) or not _with_top_bit(keys):
        return dtype
    if clashing := _with_top_bit(known()):
        raise ValueError(
            f"The index's {name} would mix {clashing[0]} and {_with_top_bit(keys)[0]}, which no "
            "64-bit type holds."
        )
    return keys.dtype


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
        new = _hashes(table.columns[0][start : table.size])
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
        hashes = _hashes(keys)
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
            dtype = _joint_dtype(keys, known.dtype, lambda: known[:start], "ids")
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


@dataclass(eq=False)
class Tags:
    """The tag of each row, as an integer code. An edit makes a new object.

    The dicts only gain entries, each by one atomic operation, so they need no lock. Edits add to
    `code_by_tag` and `lost_work`, which they share with earlier versions. Searches add to
    `filters`.
    """

    codes: IdTable
    dtype: np.dtype[Any]  # Of the tags.
    code_by_tag: dict[int | str, int] = field(default_factory=dict)
    unused_codes: Iterator[int] = field(default_factory=itertools.count)
    filters: dict[int, SharedFilter] = field(default_factory=dict)  # A cache, by code.
    lost_work: dict[int, int] = field(default_factory=dict)  # Of the filters that edits dropped.

    @classmethod
    def of(cls, ids: Ids, tags: Keys) -> "Tags":
        """Tag the rows of ascending ids."""
        empty = cls(IdTable.of(ids[:0], ids[:0]), tags.dtype)
        return replace(empty, codes=IdTable.of(ids, empty._assign_codes(tags)))

    def _assign_codes(self, tags: Keys) -> Ids:
        """Give the code of each tag, making one for any that is new."""
        for tag in dict.fromkeys(tags.tolist()):
            self.code_by_tag.setdefault(tag, next(self.unused_codes))
        return self.codes_of(tags)

    def codes_of(self, tags: Keys) -> Ids:
        """Give the code of each tag. An unknown tag gets a code that no row has."""
        known = self.code_by_tag
        if known:
            _check_same_kind(tags, self.dtype, "tags")
        return np.array([known.get(tag, _UNKNOWN_TAG) for tag in tags.tolist()], np.int64)

    def tags_of(self, ids: Ids) -> Keys:
        """Give the tags of some rows."""
        tag_by_code = {code: tag for tag, code in self.code_by_tag.copy().items()}
        (codes,) = self.codes.of_ids(ids)
        return np.array(list(map(tag_by_code.__getitem__, codes.tolist())), self.dtype)

    def members(self, index: FrozenIndex, codes: Ids) -> tuple[Ids, Ids]:
        """List the live ids of ascending codes. Code i has ``ids[starts[i] : starts[i + 1]]``."""
        size = self.codes.size
        row_codes = self.codes.columns[0][:size]
        is_wanted = row_codes == codes[0] if len(codes) == 1 else np.isin(row_codes, codes)
        ids, row_codes = self.codes.all_ids[:size][is_wanted], row_codes[is_wanted]
        if index.n_rows < size:
            is_live = np.array(index.holds(ids), bool)
            ids, row_codes = ids[is_live], row_codes[is_live]
        order = np.argsort(row_codes, kind="stable")
        starts = np.append(np.searchsorted(row_codes[order], codes), len(ids))
        return starts, ids[order]

    def filter_of(self, code: int, index: FrozenIndex, ids: Ids) -> SharedFilter:
        """Make a tag's filter, and keep it unless the cache is full."""
        made = SharedFilter(index, ids, self.lost_work.get(code, 0))
        is_kept = code != _UNKNOWN_TAG and len(self.filters) < _MAX_TAG_FILTERS
        return self.filters.setdefault(code, made) if is_kept else made

    def edited(self, edit: Edit, tags: Keys | None) -> "Tags":
        """Follow an edit of the index. `tags` are those of its new rows, or None to keep theirs."""
        table, dtype = self.codes, self.dtype
        ids = np.array(edit.ids, np.int64)
        if tags is None:
            (codes,) = table.of_ids(ids)
        else:
            all_ids = table.all_ids[: table.size]
            dtype = _joint_dtype(tags, dtype, lambda: self.tags_of(all_ids), "tags")
            codes = self._assign_codes(tags)
            n_old = int(ids.searchsorted(edit.before.next_id))
            if n_old and (table.of_ids(ids[:n_old])[0] != codes[:n_old]).any():
                table = IdTable.of(all_ids, table.columns[0][: table.size].copy())
                table.columns[0][table.slots(ids[:n_old])] = codes[:n_old]
            table = table.appended(ids[n_old:], codes[n_old:])

        filters = self._filters_after(edit, codes)
        known, lost_work = self.code_by_tag, self.lost_work
        if (shrunk := table.shrunk(edit.after)) is not table:
            used = set(np.unique(shrunk.columns[0]).tolist())
            known = {tag: code for tag, code in known.copy().items() if code in used}
            filters = {code: one for code, one in filters.items() if code in used}
            lost_work = {}
        return Tags(shrunk, dtype, known, self.unused_codes, filters, lost_work)

    def _filters_after(self, edit: Edit, added_codes: Ids) -> dict[int, SharedFilter]:
        filters = self.filters.copy()
        if not filters:
            return filters
        (removed_codes,) = self.codes.of_ids(np.array(edit.removed, np.int64))
        touched = {*removed_codes.tolist(), *added_codes.tolist()}
        for code in list(filters) if edit.drops_masks else touched & filters.keys():
            own = edit.part(removed_codes == code, added_codes == code) if code in touched else None
            if after := filters[code].after(own):
                filters[code] = after
            else:
                self.lost_work[code] = filters.pop(code).work
        return filters


@dataclass(eq=False)
class LabeledIndex:
    """All that an `Index` holds at one moment: its rows, and any own ids and tags.

    An edit makes a new object, and leaves the answers of this one as they were. Methods take inner
    ids as `ids`, and the user's as `keys`.
    """

    frozen: FrozenIndex
    own_ids: OwnIds | None = None
    tags: Tags | None = None
    filters: FilterCache = field(default_factory=FilterCache)  # Those lately given as `allow`.

    @classmethod
    def of(cls, frozen: FrozenIndex, keys: Keys | None, tags: Keys | None) -> "LabeledIndex":
        """Label an index's rows, in the order of their ids, with what `checked_labels` gave."""
        return cls(
            frozen,
            None if keys is None else OwnIds.of(frozen.ids(), keys),
            None if tags is None else Tags.of(frozen.ids(), tags),
        )

    @cached_property
    def live_ids(self) -> Ids:
        """The inner ids, ascending."""
        return read_only(self.frozen.ids())

    def user_ids(self, ids: Ids) -> Keys:
        """Turn inner ids into those that the user knows."""
        return ids if self.own_ids is None else self.own_ids.keys_of(ids)

    def _inner_ids(self, keys: Keys) -> list[int]:
        """Turn the user's ids into inner ones, which are not live where no row has the key."""
        if self.own_ids is not None:
            return self.own_ids.find(keys)
        return [-1] * len(keys) if keys.dtype == object else list(keys.astype(np.int64).tolist())

    def look_up(self, keys: Keys) -> list[int]:
        """Turn the user's ids into inner ones, in the same order, refusing any that no row has."""
        ids = self._inner_ids(keys)
        if (at := first_false(self.frozen.holds(ids))) is not None:
            raise ValueError(f"No row has the id {keys.item(at)!r}.")
        return ids

    def with_frozen(self, frozen: FrozenIndex) -> "LabeledIndex":
        """Give the same rows as searched by another index, with no filters built yet."""
        tags = self.tags and replace(self.tags, filters={}, lost_work={})
        return LabeledIndex(frozen, self.own_ids, tags)

    def forked(self) -> "LabeledIndex":
        """Give the same rows, to be edited and to have their recall checked apart from these."""
        forked = self.with_frozen(self.frozen.with_fresh_monitors())
        return replace(forked, own_ids=self.own_ids and self.own_ids.sorted())

    def _edited(
        self,
        removed: IdList,
        rows: CheckedRows | None,
        ids: IdList,
        new_keys: Keys | None = None,
        tags: Keys | None = None,
    ) -> "LabeledIndex":
        """Make an edit as `FrozenIndex.edited` does. The last of the `ids` get the `new_keys`."""
        before, own_ids = self.frozen, self.own_ids
        if own_ids is not None and new_keys is not None:
            own_ids = own_ids.with_keys(ids[len(ids) - len(new_keys) :], new_keys)
        after = before.edited(removed, rows, ids)
        if own_ids is not None and len(removed):
            own_ids = own_ids.shrunk(after)
        if self.tags is None and not self.filters:
            return LabeledIndex(after, own_ids, None, FilterCache())
        edit = Edit(before, after, removed, rows, ids)
        all_tags = self.tags and self.tags.edited(edit, tags)
        return LabeledIndex(after, own_ids, all_tags, self.filters.after(edit, own_ids is not None))

    def _check_labels(self, keys: Keys | None, tags: Keys | None) -> None:
        """Refuse new rows that lack the own ids or tags which the others have, or the reverse."""
        for name, known, given in ("ids", self.own_ids, keys), ("tags", self.tags, tags):
            if known is not None and given is None:
                raise ValueError(f"The index was built with {name}, so pass {name}= for new rows.")
            if known is None and given is not None and self.frozen.n_rows:
                raise ValueError(f"The index was built without {name}=, so new rows take none.")

    def added(self, rows: CheckedRows, keys: Keys | None, tags: Keys | None) -> "LabeledIndex":
        """Add rows. They need own ids and tags if the other rows have them, and otherwise none."""
        frozen = self.frozen
        if (keys is None) != (self.own_ids is None) or (tags is None) != (self.tags is None):
            self._check_labels(keys, tags)
        if not frozen.n_rows and (keys is not None or tags is not None):
            return self.of(frozen.added(rows), keys, tags)
        if keys is not None and max(known := self._inner_ids(keys), default=-1) >= 0:
            used = keys[frozen.holds(known)]
            if len(used):
                raise ValueError(
                    f"A row has the id {used.item(0)!r} already; use update or upsert."
                )
        ids = range(frozen.next_id, frozen.next_id + rows.shape[0])
        return self._edited((), rows, ids, keys, tags)

    def removed(self, ids: IdList) -> "LabeledIndex":
        """Remove the rows of ascending live ids."""
        return self._edited(ids, None, ())

    def upserted(self, keys: Keys, rows: CheckedRows, tags: Keys | None) -> "LabeledIndex":
        """Replace the rows of the keys that are in the index, and add the others in their order."""
        found = self._inner_ids(keys)
        is_new = ~np.array(self.frozen.holds(found), bool)
        if len(keys) and is_new.all():
            return self.added(rows, keys, tags)
        if is_new.any():
            self._check_labels(keys, tags)
        elif tags is not None and self.tags is None:
            raise ValueError("The index was built without tags=, so its rows take none.")
        ids = np.array(found, np.int64)
        ids[is_new] = self.frozen.next_id + np.arange(np.count_nonzero(is_new))
        order = np.argsort(ids)
        removed = ids[order[: len(ids) - np.count_nonzero(is_new)]]
        new_keys = keys[is_new] if is_new.any() else None
        tags = None if tags is None else tags[order]
        return self._edited(removed, read_only(rows[order]), ids[order], new_keys, tags)

    def state(self) -> dict[str, Any]:
        """Give what a model file holds, which has nothing of removed rows."""
        return self.frozen.state() | {
            "own_ids": self.own_ids and self.own_ids.keys_of(self.live_ids),
            "tags": self.tags and self.tags.tags_of(self.live_ids),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "LabeledIndex":
        """Check what `state` gave, and build the index again."""
        frozen = FrozenIndex.from_state(state)
        return cls.of(frozen, *checked_labels(state["own_ids"], state["tags"], frozen.n_rows))
