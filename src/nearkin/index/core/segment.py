"""Rows that were indexed together by one algorithm, with their ids."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Ids, Positions, read_only
from nearkin.algorithms.base import Algorithm
from nearkin.algorithms.config import IndexConfig
from nearkin.algorithms.rows import pick_rows
from nearkin.algorithms.sorting import counting_sort
from nearkin.index.core.duplicates import DuplicateSets, find_duplicates
from nearkin.metrics.base import Rows


class _Deduplication(NamedTuple):
    """Which stored row each id of a segment has, where identical rows are stored once."""

    stored: Positions  # The stored row of each id.
    by_stored: Positions  # The positions of the ids, sorted by their stored row.


@dataclass(frozen=True, eq=False)
class Segment:
    """Immutable rows under one algorithm.

    Removing rows makes a new segment, which shares the algorithm and masks them in `live`.
    """

    rows: Rows  # Each distinct row once, if `deduplication` is set.
    ids: Ids  # Ascending.
    deduplication: _Deduplication | None
    algorithm: Algorithm
    n_live: int
    live: NDArray[np.bool_] | None = None  # For each of `ids`, or None if all are live.

    @classmethod
    def build(
        cls,
        rows: Rows,
        ids: Ids,
        config: IndexConfig,
        state: dict[str, Any] | None = None,
    ) -> "Segment":
        """Build on checked rows, with the `state` of an approximate search if one was saved."""
        firsts = None if config.is_precomputed else find_duplicates(rows, config.build_params)
        deduplication = None
        if firsts is not None:
            is_first = firsts == np.arange(len(firsts))
            stored = (np.cumsum(is_first) - 1)[firsts]
            rows = read_only(pick_rows(rows, np.flatnonzero(is_first)))
            deduplication = _Deduplication(stored, np.empty(len(stored), np.int64))
            counting_sort(stored, rows.shape[0], deduplication.by_stored)
        return cls(rows, read_only(ids), deduplication, config.build(rows, state), len(ids))

    def keeping(self, live: NDArray[np.bool_]) -> "Segment":
        """Give the segment with a new mask of live ids."""
        return replace(self, live=live, n_live=int(np.count_nonzero(live)))

    def with_effort_factor(self, effort_factor: int) -> "Segment":
        """Give the segment with an effort factor applied, if its algorithm is approximate."""
        algorithm = self.algorithm.with_effort_factor(effort_factor)
        return self if algorithm is self.algorithm else replace(self, algorithm=algorithm)

    def holds(self, ids: Ids) -> NDArray[np.bool_]:
        """Tell which ids are live in the segment."""
        positions = np.minimum(np.searchsorted(self.ids, ids), len(self.ids) - 1)
        is_held = self.ids[positions] == ids
        return np.asarray(is_held if self.live is None else is_held & self.live[positions])

    def _live(self, values: NDArray[Any]) -> NDArray[Any]:
        """Keep the values of the live ids, given a value for each of `ids`."""
        return values if self.live is None else values[self.live]

    def live_ids(self) -> Ids:
        """Give the live ids, ascending."""
        return self._live(self.ids)

    def live_rows(self) -> Rows:
        """Give the row of each live id."""
        if self.deduplication is None:
            return self._live(self.rows)
        return self.rows[self._live(self.deduplication.stored)]

    def rows_of(self, ids: Ids) -> Rows:
        """Give the rows of some of the segment's ids."""
        positions = np.searchsorted(self.ids, ids)
        return self.rows[
            positions if self.deduplication is None else self.deduplication.stored[positions]
        ]

    def live_representatives(self) -> Ids:
        """Give, for each live id, the id under which a search reports its row."""
        if self.deduplication is None:
            return self.live_ids()
        return self.id_map[self._live(self.deduplication.stored)]

    @cached_property
    def _members(self) -> tuple[Ids, Ids]:
        """The live ids sorted by their stored row, and how many of them each stored row has."""
        assert self.deduplication is not None
        stored, positions = self.deduplication
        if self.live is not None:
            positions = positions[self.live[positions]]
        return self.ids[positions], np.bincount(stored[positions], minlength=self.rows.shape[0])

    @cached_property
    def id_map(self) -> Ids:
        """The id under which a search reports each stored row: its lowest live id, or else -1."""
        if self.deduplication is None:
            return self.ids if self.live is None else read_only(np.where(self.live, self.ids, -1))
        members, sizes = self._members
        lowest = np.full(len(sizes), -1)
        lowest[sizes > 0] = members[(np.cumsum(sizes) - sizes)[sizes > 0]]
        return read_only(lowest)

    @cached_property
    def duplicate_sets(self) -> DuplicateSets | None:
        """The stored rows that have several live ids, if any do."""
        if self.deduplication is None or self._members[1].max() < 2:
            return None
        members, sizes = self._members
        return DuplicateSets.of(members[np.repeat(sizes > 1, sizes)], sizes[sizes > 1])

    @cached_property
    def n_distinct(self) -> int:
        """The number of stored rows that have a live id."""
        return (
            self.n_live if self.deduplication is None else int(np.count_nonzero(self._members[1]))
        )

    @cached_property
    def is_nonnegative(self) -> bool:
        """Whether no row holds a negative value."""
        return bool(self.rows.min() >= 0)

    @cached_property
    def reaches_last_column(self) -> bool:
        """Whether any live row is a series that needs no padding."""
        return not np.isnan(self.rows[self.id_map >= 0, -1]).all()

    @cached_property
    def ids_are_positions(self) -> bool:
        """Whether `id_map` is 0, 1, ..., so that a search can do without it."""
        is_whole = self.deduplication is None and self.live is None
        return bool(is_whole and self.ids[-1] == len(self.ids) - 1)
