"""The user's own ids and tags for the rows of an index.

Inside an index, a row's id is always the order in which it was added. The ids that the user chose
are called *own ids*. They and the tags are kept in tables beside the index, by that inner id.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_EXACT_INTEGER, CheckedRows, Ids, Positions, read_only
from nearkin._utils.threads import ProcessLock
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.filters.shared import FilterCache, SharedFilter
from nearkin.index.validation import LISTABLE, as_array

Keys = NDArray[Any]  # Own ids or tags: int64, uint64, or objects that are text.

_UNKNOWN_TAG = -1  # The code of a tag that no row has.
_MAX_TAG_FILTERS = 4096  # Each edit goes through the cached filters, so their number is capped.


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


def check_no_repeats(keys: Collection[int | str]) -> None:
    """Refuse an id that is given twice."""
    if len(set(keys)) < len(keys):
        repeated = next(key for key, count in Counter(keys).items() if count > 1)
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
    check_no_repeats(keys.tolist())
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


@dataclass(frozen=True, eq=False)
class IdTable:
    """Columns of values for ascending ids, in arrays with spare capacity for appending.

    A table's first `size` slots never change, so any thread may read it. Tables may share arrays:
    the first append to a table writes past `size` in place, and any other makes a copy.
    """

    all_ids: Ids
    columns: tuple[NDArray[Any], ...]
    size: int
    # Holds one item until an append claims the spare capacity. A list's `pop` is atomic.
    unclaimed: list[bool]

    @classmethod
    def of(cls, ids: Ids, *columns: NDArray[Any]) -> Self:
        """Make a table with no spare capacity."""
        return cls(ids, columns, len(ids), [])

    @cached_property
    def ids_are_slots(self) -> bool:
        """Whether the ids are 0, 1, and so on, so that an id is also its position."""
        return bool(not self.size or self.all_ids[self.size - 1] == self.size - 1)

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

    def appended(self, ids: Ids, *columns: NDArray[Any]) -> Self:
        """Add larger ids, in amortised constant time for each."""
        size = self.size + len(ids)
        arrays = [self.all_ids, *self.columns]
        if size > len(self.all_ids) or not self._claim_capacity():
            spare = max(len(ids), self.size)
            arrays = [
                np.concatenate([old[: self.size], np.zeros((spare, *old.shape[1:]), old.dtype)])
                for old in arrays
            ]
        for array, values in zip(arrays, (ids, *columns), strict=True):
            array[self.size : size] = values
        return type(self)(arrays[0], tuple(arrays[1:]), size, [True])

    def _claim_capacity(self) -> bool:
        try:
            return self.unclaimed.pop()
        except IndexError:
            return False

    def shrunk(self, n_live: int, live_ids: Callable[[], Ids]) -> Self:
        """Drop the entries of removed rows, once they are more than half of the table."""
        if 2 * n_live >= self.size:
            return self
        kept = live_ids()
        return self.of(kept, *self.of_ids(kept))


class OwnIds(IdTable):
    """The user's id for each inner id."""

    def keys_of(self, ids: Ids) -> Keys:
        """Give the user's ids for some inner ones."""
        return self.columns[0][ids] if self.ids_are_slots else self.of_ids(ids)[0]

    def with_keys(self, ids: Ids, keys: Keys) -> "OwnIds":
        """Add the user's ids of new rows."""
        known = self.columns[0][: self.size]
        dtype = _joint_dtype(keys, known.dtype, lambda: known, "ids")
        is_alike = dtype == known.dtype
        table = self if is_alike else self.of(self.all_ids[: self.size], known.astype(dtype))
        return table.appended(ids, keys.astype(dtype))


class IdDirectory:
    """A hash table from own ids to inner ids, which is filled when it is first asked.

    All the versions of one `Index` share it, and it changes only under `_lock`. It learns of added
    rows from their `OwnIds`, and is not told of removals, so an id that it gives may not be live.
    """

    def __init__(self) -> None:
        self._id_by_key: dict[int | str, int] = {}
        self._next_id = 0  # Lower ids have been entered already.
        self._lock = ProcessLock()

    def find(self, own_ids: OwnIds, next_id: int, keys: Keys) -> Ids:
        """Give the latest inner id of each key, or -1. `next_id` is that of the index."""
        with self._lock():
            if len(self._id_by_key) > 2 * own_ids.size:  # Most entries are of removed rows.
                self._id_by_key, self._next_id = {}, 0
            ids = own_ids.all_ids[: own_ids.size]
            new = slice(np.searchsorted(ids, self._next_id), len(ids))
            pairs = zip(own_ids.columns[0][new].tolist(), ids[new].tolist(), strict=True)
            self._id_by_key.update(pairs)
            self._next_id = max(self._next_id, next_id)
            return np.array([self._id_by_key.get(key, -1) for key in keys.tolist()], np.int64)


@dataclass(frozen=True, eq=False)
class Tags:
    """The tag of each row, as an integer code. An edit makes a new object.

    The two dicts only gain entries, by an atomic `setdefault`, so they need no lock. Edits add to
    `code_by_tag`, which they share with earlier versions. Searches add to `filters`.
    """

    codes: IdTable
    dtype: np.dtype[Any]  # Of the tags.
    code_by_tag: dict[int | str, int] = field(default_factory=dict)
    unused_codes: Iterator[int] = field(default_factory=itertools.count)
    filters: dict[int, SharedFilter] = field(default_factory=dict)  # A cache, by code.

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
            is_live = index.holds(ids)
            ids, row_codes = ids[is_live], row_codes[is_live]
        order = np.argsort(row_codes, kind="stable")
        starts = np.append(np.searchsorted(row_codes[order], codes), len(ids))
        return starts, ids[order]

    def cached(self, code: int, made: SharedFilter) -> SharedFilter:
        """Keep a tag's new filter, unless the cache is full, and give the one to use."""
        is_kept = code != _UNKNOWN_TAG and len(self.filters) < _MAX_TAG_FILTERS
        return self.filters.setdefault(code, made) if is_kept else made

    def added(self, ids: Ids, tags: Keys, rows: CheckedRows) -> "Tags":
        """Tag new rows."""
        all_ids = self.codes.all_ids[: self.codes.size]
        dtype = _joint_dtype(tags, self.dtype, lambda: self.tags_of(all_ids), "tags")
        codes = self.codes.appended(ids, self._assign_codes(tags))
        return replace(self, codes=codes, dtype=dtype).edited(
            ids, lambda at, copy: copy.added(read_only(rows[at]), ids[at])
        )

    def removed(self, ids: Ids, index: FrozenIndex) -> "Tags":
        """Drop the tags of rows that `index` no longer has."""
        tags = self.edited(ids, lambda at, copy: copy.removed(ids[at]))
        codes = self.codes.shrunk(index.n_rows, index.ids)
        if codes is self.codes:
            return tags
        used = set(codes.columns[0].tolist())
        known = {tag: code for tag, code in self.code_by_tag.copy().items() if code in used}
        filters = {code: one for code, one in tags.filters.items() if code in used}
        return replace(tags, codes=codes, code_by_tag=known, filters=filters)

    def edited(self, ids: Ids, edit: Callable[[Positions, FrozenIndex], FrozenIndex]) -> "Tags":
        """Pass an edit of some rows on to the filters that have a copy, and drop the other filters.

        ``edit(positions, copy)`` gets the positions in `ids` of the rows that have the copy's tag.
        """
        filters = {code: one for code, one in self.filters.copy().items() if one.has_copy}
        (codes,) = self.codes.of_ids(ids)
        for code in filters.keys() & set(codes.tolist()):
            filters[code] = filters[code].edited(partial(edit, np.flatnonzero(codes == code)))
        return replace(self, filters=filters)


@dataclass(frozen=True, eq=False)
class LabeledIndex:
    """All that an `Index` holds at one moment: its rows, and any own ids and tags.

    An edit makes a new object, and leaves the answers of this one as they were. Methods take inner
    ids as `ids`, and the user's as `keys`.
    """

    frozen: FrozenIndex
    own_ids: OwnIds | None = None
    tags: Tags | None = None
    directory: IdDirectory = field(default_factory=IdDirectory)

    @classmethod
    def of(cls, frozen: FrozenIndex, keys: Keys | None, tags: Keys | None) -> "LabeledIndex":
        """Label an index's rows, in the order of their ids, with what `checked_labels` gave."""
        return cls(
            frozen,
            None if keys is None else OwnIds.of(frozen.ids(), keys),
            None if tags is None else Tags.of(frozen.ids(), tags),
        )

    @cached_property
    def filters(self) -> FilterCache:
        """The filters that were lately given as `allow`."""
        return FilterCache(self.frozen)

    @cached_property
    def live_ids(self) -> Ids:
        """The inner ids, ascending."""
        return read_only(self.frozen.ids())

    def user_ids(self, ids: Ids) -> Keys:
        """Turn inner ids into those that the user knows."""
        return ids if self.own_ids is None else self.own_ids.keys_of(ids)

    def _inner_ids(self, keys: Keys) -> Ids:
        """Turn the user's ids into inner ones, which are not live where no row has the key."""
        if self.own_ids is not None:
            return self.directory.find(self.own_ids, self.frozen.next_id, keys)
        return np.full(len(keys), -1) if keys.dtype == object else keys.astype(np.int64)

    def look_up(self, keys: Keys) -> Ids:
        """Turn the user's ids into inner ones, in the same order, refusing any that no row has."""
        ids = self._inner_ids(keys)
        is_held = self.frozen.holds(ids)
        if not is_held.all():
            raise ValueError(f"No row has the id {keys[~is_held].tolist()[0]!r}.")
        return ids

    def with_frozen(self, frozen: FrozenIndex) -> "LabeledIndex":
        """Give the same rows as searched by another index, with no filters built yet."""
        return replace(self, frozen=frozen, tags=self.tags and replace(self.tags, filters={}))

    def forked(self) -> "LabeledIndex":
        """Give the same rows, to be edited and to have their recall checked apart from these."""
        return replace(self.with_frozen(self.frozen.with_fresh_monitors()), directory=IdDirectory())

    def added(self, rows: CheckedRows, keys: Keys | None, tags: Keys | None) -> "LabeledIndex":
        """Add rows. They need own ids and tags if the other rows have them, and otherwise none."""
        are_first = not self.frozen.n_rows and (keys is not None or tags is not None)
        for name, known, given in ("ids", self.own_ids, keys), ("tags", self.tags, tags):
            if known is not None and given is None:
                raise ValueError(f"The index was built with {name}, so pass {name}= for new rows.")
            if known is None and given is not None and not are_first:
                raise ValueError(f"The index was built without {name}=, so new rows take none.")
        if are_first:
            return self.of(self.frozen.added(rows), keys, tags)
        own_ids, all_tags = self.own_ids, self.tags
        ids = np.arange(self.frozen.next_id, self.frozen.next_id + rows.shape[0])
        if own_ids is not None and keys is not None:
            is_used = self.frozen.holds(self._inner_ids(keys))
            if is_used.any():
                used = keys[is_used].tolist()[0]
                raise ValueError(f"A row has the id {used!r} already; use update to replace it.")
            own_ids = own_ids.with_keys(ids, keys)
        if all_tags is not None and tags is not None:
            all_tags = all_tags.added(ids, tags, rows)
        return LabeledIndex(self.frozen.added(rows), own_ids, all_tags, self.directory)

    def removed(self, ids: Ids) -> "LabeledIndex":
        """Remove the rows of ascending ids."""
        frozen = self.frozen.removed(ids)
        own_ids = self.own_ids and self.own_ids.shrunk(frozen.n_rows, frozen.ids)
        tags = self.tags and self.tags.removed(ids, frozen)
        return LabeledIndex(frozen, own_ids, tags, self.directory)

    def updated(self, ids: Ids, rows: CheckedRows) -> "LabeledIndex":
        """Replace the rows of ascending ids."""

        def update(at: Positions | slice, index: FrozenIndex) -> FrozenIndex:
            return index.removed(ids[at]).added(read_only(rows[at]), ids[at])

        frozen = update(slice(None), self.frozen)
        tags = self.tags and self.tags.edited(ids, update)
        return LabeledIndex(frozen, self.own_ids, tags, self.directory)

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
