"""All that an `Index` holds at one moment: its rows, and any own ids and tags."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from nearkin._utils.arrays import Ids, read_only
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.filters.shared import FilterCache
from nearkin.index.own_ids import Keys, OwnIds, check_no_repeats, checked_keys
from nearkin.index.tags import Tags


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
class Contents:
    """An edit makes new contents. Their methods take the ids of `frozen`, and not the user's."""

    frozen: FrozenIndex
    own_ids: OwnIds | None = None
    tags: Tags | None = None

    @classmethod
    def of(cls, frozen: FrozenIndex, keys: Keys | None, tags: Keys | None) -> "Contents":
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

    def with_frozen(self, frozen: FrozenIndex) -> "Contents":
        """Give the same rows under another search, with no filters built yet."""
        return replace(self, frozen=frozen, tags=self.tags and replace(self.tags, filters={}))

    def added(self, rows: Any, keys: Keys | None, tags: Keys | None) -> "Contents":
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
        return Contents(self.frozen.added(rows), own_ids, new_tags)

    def _check_given(self, keys: Keys | None, tags: Keys | None, may_be_first: bool) -> None:
        for name, known, given in ("ids", self.own_ids, keys), ("tags", self.tags, tags):
            if known is not None and given is None:
                raise ValueError(f"The index was built with {name}, so pass {name}= for new rows.")
            if known is None and given is not None and not may_be_first:
                raise ValueError(f"The index was built without {name}=, so new rows take none.")

    def removed(self, ids: Ids) -> "Contents":
        """Remove ascending ids."""
        frozen = self.frozen.removed(ids)
        own_ids = self.own_ids and self.own_ids.shrunk(frozen.n_rows, frozen.ids)
        return Contents(frozen, own_ids, self.tags and self.tags.removed(ids, frozen))

    def updated(self, ids: Ids, rows: Any) -> "Contents":
        """Replace the rows of ascending ids."""

        def update(index: FrozenIndex, positions: Any) -> FrozenIndex:
            return index.removed(ids[positions]).added(read_only(rows[positions]), ids[positions])

        frozen = update(self.frozen, slice(None))
        return Contents(frozen, self.own_ids, self.tags and self.tags.edited(ids, update))

    def state(self) -> dict[str, Any]:
        """Give what a model file holds, which has nothing of removed rows."""
        return self.frozen.state() | {
            "own_ids": self.own_ids and self.own_ids.keys_of(self.live_ids),
            "tags": self.tags and self.tags.tags_of(self.live_ids),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Contents":
        """Check what `state` gave."""
        frozen = FrozenIndex.from_state(state)
        return cls.of(frozen, *checked_labels(state["own_ids"], state["tags"], frozen.n_rows))
