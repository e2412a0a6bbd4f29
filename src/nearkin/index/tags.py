"""A tag for each row, and the filter of each tag that has been searched."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nearkin._utils.arrays import Ids, Positions, read_only
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.filters.shared import Filter
from nearkin.index.id_table import IdTable
from nearkin.index.own_ids import Keys, check_same_kind, joint_dtype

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
