"""Rows that were indexed together by one algorithm, with their ids."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Ids, Positions, read_only
from nearkin._utils.threads import cached_property
from nearkin.algorithms.base import NO_ID_MAP, Algorithm
from nearkin.algorithms.budget import EDIT_BYTES, ID_BYTES
from nearkin.algorithms.config import IndexConfig
from nearkin.algorithms.rows import is_on_disk, pick_rows
from nearkin.algorithms.sorting import counting_sort
from nearkin.index.core.duplicates import DuplicateSets, find_duplicates, has_many_duplicates
from nearkin.metrics.base import Rows


def _as_id_list(ids: Ids) -> Ids | range:
    first, last = int(ids[0]), int(ids[-1])
    return range(first, last + 1) if last - first == len(ids) - 1 else read_only(ids)


def _own_bytes(id_list: Ids | range) -> int:
    return len(id_list) * (EDIT_BYTES + (0 if isinstance(id_list, range) else ID_BYTES))


@dataclass(frozen=True, eq=False)
class Segment:
    """Immutable rows under one algorithm.

    Removing rows makes a new segment, which shares the algorithm and masks them in `live`. The
    *stored rows* are those that the algorithm searches: `rows`, and then any `inserted_rows`.
    """

    rows: Rows  # What the algorithm was built on; each distinct row once, if deduplicated.
    id_list: Ids | range  # Ascending. A range, which takes no memory, if they have no gap.
    algorithm: Algorithm
    n_live: int
    live: NDArray[np.bool_] | None = None  # For each id, or None if all are live.
    stored: Positions | None = None  # The stored row of each id, unless they are in the same order.
    by_stored: Positions | None = None  # If deduplicated: the positions of the ids, by stored row.
    inserted_rows: Rows | None = None
    # The `id_map`, if it need not be computed. An edit derives it from the old segment's. A
    # `Journal` gives the segments of its view a map in which it marks its later removals.
    known_id_map: Ids | None = None

    @classmethod
    def build(
        cls,
        rows: Rows,
        ids: Ids,
        config: IndexConfig,
        state: dict[str, Any] | None = None,
        max_bytes: float = math.inf,
        is_deduplicated: bool | None = None,
    ) -> "Segment":
        """Build on checked rows, within `max_bytes`, or restore from a stored `state`.

        Identical rows are stored once where they are common, unless `is_deduplicated` settles that.
        """
        if is_deduplicated is None:
            may_copy = not (config.is_precomputed or config.has_budget or is_on_disk(rows))
            is_deduplicated = may_copy and has_many_duplicates(rows, config.build_params)
        firsts = find_duplicates(rows, config.build_params) if is_deduplicated else None
        stored = by_stored = None
        if firsts is not None:
            is_first = firsts == np.arange(len(firsts))
            stored, by_stored = (np.cumsum(is_first) - 1)[firsts], np.empty(len(ids), np.int64)
            rows = read_only(pick_rows(rows, np.flatnonzero(is_first)))
            counting_sort(stored, rows.shape[0], by_stored)
        id_list = _as_id_list(ids)
        algorithm = config.build(rows, state, max_bytes - _own_bytes(id_list))
        return cls(rows, id_list, algorithm, len(ids), None, stored, by_stored)

    @property
    def ids(self) -> Ids:
        """All the ids, ascending, live or not."""
        ids = self.id_list
        return np.arange(ids.start, ids.stop) if isinstance(ids, range) else ids

    @property
    def max_bytes(self) -> int:
        """What the segment may hold besides its rows, under a memory budget."""
        return self.algorithm.max_bytes + _own_bytes(self.id_list)

    @property
    def is_deduplicated(self) -> bool:
        """Whether identical rows are stored once."""
        return self.by_stored is not None

    @property
    def n_inserted(self) -> int:
        """The number of rows that `extended` has added, live or not."""
        return 0 if self.inserted_rows is None else len(self.inserted_rows)

    @property
    def n_ever(self) -> int:
        """The number of rows that the segment was ever given."""
        return len(self.id_list) if self.is_deduplicated else self.rows.shape[0] + self.n_inserted

    def keeping(self, live: NDArray[np.bool_]) -> "Segment":
        """Give the segment with a new mask of live ids."""
        n_live = int(np.count_nonzero(live))
        return replace(self, live=live, n_live=n_live, known_id_map=None)

    def without(self, positions: Positions) -> "Segment":
        """Give the segment without the live ids at some positions of `ids`."""
        live = np.ones(len(self.id_list), bool) if self.live is None else self.live.copy()
        live[positions] = False
        segment = self.keeping(live)
        if self.stored is None or self.is_deduplicated:
            return segment
        id_map = self.id_map.copy()
        id_map[self.stored[positions]] = -1
        return replace(segment, known_id_map=read_only(id_map))

    def extended(self, rows: Rows, ids: Ids) -> "Segment | None":
        """Insert rows under ascending ids that are not live, if the algorithm can take them."""
        grown = None if self.is_deduplicated else self.algorithm.extended(rows)
        if grown is None:
            return None
        added = np.arange(self.n_ever, self.n_ever + len(ids))
        if ids[0] > self.id_list[-1]:
            all_ids = np.append(self.ids, ids)
            live = None if self.live is None else np.append(self.live, np.ones(len(ids), bool))
            stored = None if self.stored is None else np.append(self.stored, added)
        else:  # An update brings an old id back, so the removed ones must make way.
            old_ids = self.live_ids()
            places = np.searchsorted(old_ids, ids)
            all_ids, live = np.insert(old_ids, places, ids), None
            stored = np.insert(self.live_stored(), places, added)
        algorithm, inserted = grown
        n_live = self.n_live + len(ids)
        id_map = None if stored is None else read_only(np.append(self.id_map, ids))
        id_list = _as_id_list(all_ids)
        return Segment(self.rows, id_list, algorithm, n_live, live, stored, None, inserted, id_map)

    def with_effort_factor(self, effort_factor: int) -> "Segment":
        """Give the segment with an effort factor applied, if its algorithm is approximate."""
        algorithm = self.algorithm.with_effort_factor(effort_factor)
        if algorithm is self.algorithm:
            return self
        id_map = self.search_map
        return replace(self, algorithm=algorithm, known_id_map=id_map if len(id_map) else None)

    def positions_of(self, ids: Ids) -> tuple[Positions, NDArray[np.bool_]]:
        """Find ids among `ids`, and tell which of them are live there."""
        own = self.id_list
        if isinstance(own, range):
            is_held = (ids >= own.start) & (ids < own.stop)
            positions = np.where(is_held, ids - own.start, 0)
        else:
            positions = np.minimum(np.searchsorted(own, ids), len(own) - 1)
            is_held = own[positions] == ids
        return positions, is_held if self.live is None else is_held & self.live[positions]

    def stored_row_of(self, row_id: int) -> int:
        """Give the stored row of one id, or -1 if it is not live here."""
        ids = self.id_list
        if isinstance(ids, range):
            at = row_id - ids.start
            is_held = 0 <= at < len(ids)
        else:
            at = int(ids.searchsorted(row_id)) if row_id <= ids.item(-1) else 0
            is_held = ids.item(at) == row_id
        if not (is_held and (self.live is None or self.live.item(at))):
            return -1
        return at if self.stored is None else int(self.stored.item(at))

    def _live(self, values: NDArray[Any]) -> NDArray[Any]:
        """Keep the values of the live ids, given a value for each of `ids`."""
        return values if self.live is None else values[self.live]

    def live_ids(self) -> Ids:
        """Give the live ids, ascending."""
        return self._live(self.ids)

    def live_stored(self) -> Positions:
        """Give the stored row of each live id."""
        return self._live(np.arange(len(self.id_list)) if self.stored is None else self.stored)

    def _stored_rows(self, positions: Positions) -> Rows:
        if self.inserted_rows is None:
            return self.rows[positions]
        is_inserted = positions >= len(self.rows)
        rows = self.rows.take(positions, axis=0, mode="clip")
        rows = rows.astype(self.inserted_rows.dtype, copy=False)
        rows[is_inserted] = self.inserted_rows[positions[is_inserted] - len(self.rows)]
        return rows

    def live_rows(self) -> Rows:
        """Give the row of each live id."""
        if self.stored is None and self.inserted_rows is None:
            return self._live(self.rows)
        return self._stored_rows(self.live_stored())

    def rows_of(self, ids: Ids) -> Rows:
        """Give the rows of some of the segment's ids."""
        positions = self.positions_of(ids)[0]
        return self._stored_rows(positions if self.stored is None else self.stored[positions])

    def live_representatives(self) -> Ids:
        """Give, for each live id, the id under which a search reports its row."""
        return self.id_map[self.live_stored()] if self.is_deduplicated else self.live_ids()

    @cached_property
    def _members(self) -> tuple[Ids, Ids]:
        """The live ids sorted by their stored row, and how many of them each stored row has."""
        assert self.stored is not None and self.by_stored is not None
        positions = (
            self.by_stored if self.live is None else self.by_stored[self.live[self.by_stored]]
        )
        sizes = np.bincount(self.stored[positions], minlength=self.rows.shape[0])
        return self.ids[positions], sizes

    @cached_property
    def id_map(self) -> Ids:
        """The id under which a search reports each stored row: its lowest live id, or else -1."""
        if self.known_id_map is not None:
            return self.known_id_map
        is_listed = self.stored is None and self.live is None
        return read_only(self.ids if is_listed else self.new_id_map())

    def new_id_map(self) -> Ids:
        """Give a writable `id_map` of the caller's own, and keep none in the segment."""
        if self.known_id_map is not None:
            return self.known_id_map.copy()
        if self.stored is None:
            id_map = self.ids if isinstance(self.id_list, range) else self.ids.copy()
            if self.live is not None:
                id_map[~self.live] = -1
            return id_map
        lowest = np.full(self.rows.shape[0] + self.n_inserted, -1)
        if self.is_deduplicated:
            members, sizes = self._members
            lowest[sizes > 0] = members[(np.cumsum(sizes) - sizes)[sizes > 0]]
        else:
            lowest[self.live_stored()] = self.live_ids()
        return lowest

    @property
    def search_map(self) -> Ids:
        """The id map for a request. It is empty if the ids are just the stored rows' positions."""
        if self.known_id_map is not None:
            return self.known_id_map
        is_whole = self.stored is None and self.live is None and self.inserted_rows is None
        return NO_ID_MAP if is_whole and self.id_list[-1] == len(self.id_list) - 1 else self.id_map

    @cached_property
    def duplicate_sets(self) -> DuplicateSets | None:
        """The stored rows that have several live ids, if any do."""
        if not self.is_deduplicated or self._members[1].max() < 2:
            return None
        members, sizes = self._members
        return DuplicateSets.of(members[np.repeat(sizes > 1, sizes)], sizes[sizes > 1])

    @cached_property
    def n_distinct(self) -> int:
        """The number of stored rows that have a live id."""
        return int(np.count_nonzero(self._members[1])) if self.is_deduplicated else self.n_live

    @cached_property
    def is_nonnegative(self) -> bool:
        """Whether no row holds a negative value."""
        return bool(self.rows.min() >= 0)

    @cached_property
    def reaches_last_column(self) -> bool:
        """Whether any live row is a series that needs no padding."""
        return not np.isnan(self.rows[self.id_map >= 0, -1]).all()
