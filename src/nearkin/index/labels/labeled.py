"""An index with its own ids, its tags and its cached filters, and the edits of them all."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nearkin._utils.arrays import CheckedRows, Ids, read_only
from nearkin._utils.threads import cached_property
from nearkin.index.core.frozen import FrozenIndex, IdList, first_false
from nearkin.index.filters.shared import Edit, FilterCache, SharedFilter
from nearkin.index.labels.keys import Keys, check_same_kind, checked_labels, joint_dtype
from nearkin.index.labels.tables import IdTable, OwnIds

_UNKNOWN_TAG = -1  # The code of a tag that no row has.
_MAX_TAG_FILTERS = 4096  # Each edit copies the dict of cached filters, so their number is capped.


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
            check_same_kind(tags, self.dtype, "tags")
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
            dtype = joint_dtype(tags, dtype, lambda: self.tags_of(all_ids), "tags")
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
        before.release_snapshot()  # Cached filters keep the version that they were made on.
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
        return self._edited((), rows, frozen.next_ids(rows.shape[0]), keys, tags)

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
