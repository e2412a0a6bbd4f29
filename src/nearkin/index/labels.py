"""Ids that the user chose. Inside an index, a row's id is still the order in which it was added."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, ValuesView
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_EXACT_INTEGER, Ids, Positions, read_only
from nearkin._utils.threads import ProcessLock
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.filters.shared import Filter, FilterCache

Keys = NDArray[Any]  # Own ids or tags: int64, uint64, or objects that are text.


def _is_whole(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return bool(abs(float(value)) < MAX_EXACT_INTEGER and value == int(value))
    return isinstance(value, Integral | np.bool_) and -(2**63) <= int(value) < 2**64


def is_one_key(values: Any) -> bool:
    """Tell one id or tag from a collection of them."""
    is_scalar = isinstance(values, str) or not isinstance(values, Iterable)
    return is_scalar or getattr(values, "ndim", None) == 0


def checked_keys(values: Any, name: str) -> Keys:
    """Give one or several whole numbers, or texts, as a flat array of our own."""
    if not isinstance(values, (str, int, list, np.generic, np.ndarray)):
        if isinstance(values, set | frozenset):
            raise ValueError(f"{name} is a set, which has no order; pass a list.")
        if isinstance(values, range | KeysView | ValuesView | Iterator):
            values = list(values)
        elif hasattr(values, "as_py"):  # NumPy would read an Arrow text as its bytes.
            values = values.as_py()
    keys = np.array(values, object if isinstance(values, list | tuple) else None, ndmin=1)
    if keys.ndim > 1:
        raise ValueError(f"{name} must be a flat list; got the shape {keys.shape}.")
    if name == "ids" and len(keys) and isinstance(keys[0], bool | np.bool_):
        raise ValueError("ids holds booleans; for a mask, pass index.ids[mask].")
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


def check_same_kind(keys: Keys, dtype: np.dtype[Any], name: str) -> None:
    """Refuse text where the index has numbers, and the other way round."""
    if len(keys) and (keys.dtype.kind == "O") != (dtype.kind == "O"):
        kind = "text" if dtype.kind == "O" else "whole numbers"
        raise ValueError(f"The index's {name} are {kind}; got {keys[:1].tolist()[0]!r}.")


def _with_top_bit(keys: Keys) -> list[int]:
    """Give a number that int64 and uint64 do not both hold, if there is one."""
    return list(keys[keys.astype(np.int64) < 0][:1].tolist())


def joint_dtype(
    keys: Keys, dtype: np.dtype[Any], known: Callable[[], Keys], name: str
) -> np.dtype[Any]:
    """Give the dtype that holds new keys and the `known` ones, which are of `dtype`."""
    check_same_kind(keys, dtype, name)
    if keys.dtype == dtype or not len(keys) or not _with_top_bit(keys):
        return dtype
    if clashing := _with_top_bit(known()):
        raise ValueError(
            f"The index's {name} would mix {clashing[0]} and {_with_top_bit(keys)[0]}, which no "
            "64-bit type holds."
        )
    return keys.dtype


def check_no_repeats(keys: Collection[Any]) -> None:
    """Refuse an id that is given twice."""
    if len(set(keys)) < len(keys):
        repeated = next(key for key, count in Counter(keys).items() if count > 1)
        raise ValueError(f"The id {repeated!r} is given more than once.")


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


class OwnIds(IdTable):
    """The user's id for each of the index's."""

    def keys_of(self, ids: Ids) -> Keys:
        """Give the user's ids."""
        return self.columns[0][ids] if self.ids_are_slots else self.of_ids(ids)[0]

    def with_keys(self, ids: Ids, keys: Keys) -> "OwnIds":
        """Add the user's ids of new rows."""
        known = self.columns[0][: self.size]
        dtype = joint_dtype(keys, known.dtype, lambda: known, "ids")
        is_alike = dtype == known.dtype
        table = self if is_alike else self.of(self.all_ids[: self.size], known.astype(dtype))
        return table.appended(ids, keys.astype(dtype))


class IdDirectory:
    """Finds rows by their own ids. It reads each `OwnIds` of one index only where that is new.

    An entry may be out of date, so the index has the last word on whether its row is there.
    """

    def __init__(self) -> None:
        self._id_by_key: dict[Any, int] = {}
        self._next_id = 0
        self._lock = ProcessLock()

    def _find(
        self, own_ids: OwnIds, index: FrozenIndex, keys: Keys
    ) -> tuple[Ids, NDArray[np.bool_]]:
        with self._lock():
            if len(self._id_by_key) > 2 * own_ids.size:  # Most entries are of removed rows.
                self._id_by_key, self._next_id = {}, 0
            ids = own_ids.all_ids[: own_ids.size]
            new = slice(np.searchsorted(ids, self._next_id), len(ids))
            pairs = zip(own_ids.columns[0][new].tolist(), ids[new].tolist(), strict=True)
            self._id_by_key.update(pairs)
            self._next_id = max(self._next_id, index.next_id)
            found = np.array([self._id_by_key.get(key, -1) for key in keys.tolist()], np.int64)
        return found, index.holds(found)

    def look_up(self, own_ids: OwnIds, index: FrozenIndex, keys: Keys) -> Ids:
        """Give the index's id for each of the user's, refusing an unknown one."""
        ids, is_held = self._find(own_ids, index, keys)
        if not is_held.all():
            raise ValueError(f"No row has the id {keys[~is_held].tolist()[0]!r}.")
        return ids

    def check_unused(self, own_ids: OwnIds, index: FrozenIndex, keys: Keys) -> None:
        """Refuse an id that a row has already."""
        _, is_held = self._find(own_ids, index, keys)
        if is_held.any():
            used = keys[is_held].tolist()[0]
            raise ValueError(f"A row has the id {used!r} already; use update to replace it.")


UNKNOWN_TAG = -1
_MAX_FILTERS = 4096


@dataclass(frozen=True, eq=False)
class Tags:
    """The tags of an index's rows, as codes. An edit makes new ones."""

    codes: IdTable
    no_tags: Keys  # Empty, of the tags' dtype.
    # These two are shared with later edits, which add to them or make their own.
    code_by_tag: dict[Any, int] = field(default_factory=dict)
    new_codes: Iterator[int] = field(default_factory=itertools.count)
    filters: dict[int, Filter] = field(default_factory=dict)  # A cache, by code.

    @classmethod
    def of(cls, ids: Ids, tags: Keys) -> "Tags":
        """Tag the rows of ascending ids."""
        empty = cls(IdTable.of(ids[:0], ids[:0]), tags[:0])
        return replace(empty, codes=IdTable.of(ids, empty._new_codes(tags)))

    def _new_codes(self, tags: Keys) -> Ids:
        for tag in dict.fromkeys(tags.tolist()):
            self.code_by_tag.setdefault(tag, next(self.new_codes))
        return self.codes_of(tags)

    def codes_of(self, tags: Keys) -> Ids:
        """Give the code of each tag, or `UNKNOWN_TAG`."""
        known = self.code_by_tag
        if known:
            check_same_kind(tags, self.no_tags.dtype, "tags")
        return np.array([known.get(tag, UNKNOWN_TAG) for tag in tags.tolist()], np.int64)

    def tags_of(self, ids: Ids) -> Keys:
        """Give the tags of some rows."""
        tag_by_code = {code: tag for tag, code in list(self.code_by_tag.items())}
        (codes,) = self.codes.of_ids(ids)
        return np.array(list(map(tag_by_code.__getitem__, codes.tolist())), self.no_tags.dtype)

    def members(self, index: FrozenIndex, codes: Ids) -> tuple[Ids, Ids]:
        """List the live ids of ascending codes: where each one's run starts, and the runs."""
        size = self.codes.size
        own_codes = self.codes.columns[0][:size]
        is_wanted = own_codes == codes[0] if len(codes) == 1 else np.isin(own_codes, codes)
        ids, own_codes = self.codes.all_ids[:size][is_wanted], own_codes[is_wanted]
        if index.n_rows < size:
            is_live = index.holds(ids)
            ids, own_codes = ids[is_live], own_codes[is_live]
        order = np.argsort(own_codes, kind="stable")
        return np.append(np.searchsorted(own_codes[order], codes), len(ids)), ids[order]

    def new_filter(self, index: FrozenIndex, code: int, ids: Ids) -> Filter:
        """Make the filter of a tag, and keep it if there is room."""
        made = Filter(index, ids)
        has_room = code != UNKNOWN_TAG and len(self.filters) < _MAX_FILTERS
        return self.filters.setdefault(code, made) if has_room else made

    def added(self, ids: Ids, tags: Keys, rows: Any) -> "Tags":
        """Tag new rows."""
        all_ids = self.codes.all_ids[: self.codes.size]
        dtype = joint_dtype(tags, self.no_tags.dtype, lambda: self.tags_of(all_ids), "tags")
        codes = self.codes.appended(ids, self._new_codes(tags))
        return replace(self, codes=codes, no_tags=np.empty(0, dtype)).edited(
            ids, lambda copy, at: copy.added(read_only(rows[at]), ids[at])
        )

    def removed(self, ids: Ids, index: FrozenIndex) -> "Tags":
        """Drop the tags of rows that `index` no longer has."""
        tags = self.edited(ids, lambda copy, at: copy.removed(ids[at]))
        codes = self.codes.shrunk(index.n_rows, index.ids)
        if codes is self.codes:
            return tags
        used = set(codes.columns[0].tolist())
        known = {tag: code for tag, code in self.code_by_tag.copy().items() if code in used}
        filters = {code: one for code, one in tags.filters.items() if code in used}
        return replace(tags, codes=codes, code_by_tag=known, filters=filters)

    def edited(self, ids: Ids, edit: Callable[[FrozenIndex, Positions], FrozenIndex]) -> "Tags":
        """Keep the filters that have a copy, after ``edit(copy, positions in ids)`` on each."""
        filters = {code: one for code, one in self.filters.copy().items() if one.copy is not None}
        (codes,) = self.codes.of_ids(ids)
        for code in filters.keys() & set(codes.tolist()):
            copy = filters[code].copy
            assert copy is not None
            filters[code] = filters[code].with_copy(edit(copy, np.flatnonzero(codes == code)))
        return replace(self, filters=filters)


def _one_for_each_row(values: Any, name: str, n_rows: int) -> Keys:
    keys = checked_keys(values, name)
    if len(keys) != n_rows:
        raise ValueError(
            f"{name} must have an entry for each of the {n_rows} rows; got {len(keys)}."
        )
    return keys


def checked_labels(ids: Any, tags: Any, n_rows: int) -> tuple[Keys | None, Keys | None]:
    """Check the own ids and the tags of new rows, if they are given."""
    keys = None if ids is None else _one_for_each_row(ids, "ids", n_rows)
    if keys is not None:
        check_no_repeats(keys.tolist())
    return keys, None if tags is None else _one_for_each_row(tags, "tags", n_rows)


@dataclass(frozen=True, eq=False)
class LabeledIndex:
    """An edit makes new contents. Their methods take the ids of `frozen`, and not the user's."""

    frozen: FrozenIndex
    own_ids: OwnIds | None = None
    tags: Tags | None = None

    @classmethod
    def of(cls, frozen: FrozenIndex, keys: Keys | None, tags: Keys | None) -> "LabeledIndex":
        """Give an index's rows, in the order of their ids, what `checked_labels` gave."""
        return cls(
            frozen,
            None if keys is None else OwnIds.of(frozen.ids(), keys),
            None if tags is None else Tags.of(frozen.ids(), tags),
        )

    @cached_property
    def filters(self) -> FilterCache:
        """The filters that were given as `allow`."""
        return FilterCache(self.frozen)

    @cached_property
    def live_ids(self) -> Ids:
        """The ids of `frozen`, ascending."""
        return read_only(self.frozen.ids())

    def reported(self, ids: Ids) -> Keys:
        """Give ids as the user knows them."""
        return ids if self.own_ids is None else self.own_ids.keys_of(ids)

    def with_frozen(self, frozen: FrozenIndex) -> "LabeledIndex":
        """Give the same rows under another search, with no filters built yet."""
        return replace(self, frozen=frozen, tags=self.tags and replace(self.tags, filters={}))

    def added(self, rows: Any, keys: Keys | None, tags: Keys | None) -> "LabeledIndex":
        """Add checked rows. They need ids and tags if the other rows have them."""
        if not self.frozen.n_rows and (keys is not None or tags is not None):
            self._check_given(keys, tags, may_be_first=True)
            return self.of(self.frozen.added(rows), keys, tags)
        self._check_given(keys, tags, may_be_first=False)
        own_ids, new_tags = self.own_ids, self.tags
        ids = np.arange(self.frozen.next_id, self.frozen.next_id + rows.shape[0])
        if own_ids is not None and keys is not None:
            own_ids = own_ids.with_keys(ids, keys)
        if new_tags is not None and tags is not None:
            new_tags = new_tags.added(ids, tags, rows)
        return LabeledIndex(self.frozen.added(rows), own_ids, new_tags)

    def _check_given(self, keys: Keys | None, tags: Keys | None, may_be_first: bool) -> None:
        for name, known, given in ("ids", self.own_ids, keys), ("tags", self.tags, tags):
            if known is not None and given is None:
                raise ValueError(f"The index was built with {name}, so pass {name}= for new rows.")
            if known is None and given is not None and not may_be_first:
                raise ValueError(f"The index was built without {name}=, so new rows take none.")

    def removed(self, ids: Ids) -> "LabeledIndex":
        """Remove ascending ids."""
        frozen = self.frozen.removed(ids)
        own_ids = self.own_ids and self.own_ids.shrunk(frozen.n_rows, frozen.ids)
        return LabeledIndex(frozen, own_ids, self.tags and self.tags.removed(ids, frozen))

    def updated(self, ids: Ids, rows: Any) -> "LabeledIndex":
        """Replace the rows of ascending ids."""

        def update(index: FrozenIndex, positions: Any) -> FrozenIndex:
            return index.removed(ids[positions]).added(read_only(rows[positions]), ids[positions])

        frozen = update(self.frozen, slice(None))
        return LabeledIndex(frozen, self.own_ids, self.tags and self.tags.edited(ids, update))

    def state(self) -> dict[str, Any]:
        """Give what a model file holds, which has nothing of removed rows."""
        return self.frozen.state() | {
            "own_ids": self.own_ids and self.own_ids.keys_of(self.live_ids),
            "tags": self.tags and self.tags.tags_of(self.live_ids),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "LabeledIndex":
        """Check what `state` gave."""
        frozen = FrozenIndex.from_state(state)
        return cls.of(frozen, *checked_labels(state["own_ids"], state["tags"], frozen.n_rows))
