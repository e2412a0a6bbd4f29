"""The segments of an index at one moment. An edit makes a new snapshot.

This is the logarithmic method of Bentley and Saxe (1980), which makes a static structure dynamic.
Segments shrink geometrically from the oldest to the newest. New rows form a segment, which merges
with those before it until that holds again, so a row is rebuilt a logarithmic number of times.
A graph takes new rows itself, and is rebuilt once it has doubled.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Ids, read_only
from nearkin._utils.progress import as_job
from nearkin._utils.threads import cached_property
from nearkin.algorithms.auto_select import MAX_BRUTE_ROWS
from nearkin.algorithms.base import SearchRequest, SearchResult, Step, find_in_parts, steps_in_parts
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.config import IndexConfig
from nearkin.algorithms.recall.calibration import BASE_EFFORT_FACTOR
from nearkin.algorithms.rows import stack_rows
from nearkin.algorithms.sparse_rows import CSRRows
from nearkin.index.core.duplicates import DuplicateSets
from nearkin.index.core.segment import Segment
from nearkin.metrics.base import Queries, Rows
from nearkin.metrics.custom import FunctionSpace
from nearkin.metrics.padded_series import padded_to, trimmed

_SIZE_RATIO = 4  # A segment merges with the newer ones unless it has over so many times their rows.
# A segment is rebuilt once it has had this many rows for each live one. Removed rows cost an
# approximate search more, as they take up places among its candidates.
_MAX_STALENESS, _MAX_APPROXIMATE_STALENESS = 2.0, 1.4
# The work of building on a row is its number of values plus this, and several times that for a
# graph.
_ROW_WORK, _GRAPH_WORK = 32, 8
# A segment of so few values is always merged: copying it costs less than searching one more.
_SMALL_VALUES = 1 << 15
# With fewer of a segment's rows allowed than one in this many, they are copied and scanned.
MAX_MASK_RATIO = 16
_MAX_SOLO_SCAN = 256  # The most rows outside the largest segment, for `suits_solo`.


class _JoinedSets(NamedTuple):
    """The duplicate sets of several segments, and all of them together."""

    parts: list[DuplicateSets]
    whole: DuplicateSets


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Immutable segments, each with some live ids: those that have not been removed.

    Ids ascend from one segment to the next, unless an update has put an old id in a new segment.
    """

    config: IndexConfig
    segments: tuple[Segment, ...] = ()
    next_id: int = 0
    # What an earlier snapshot joined. Most edits leave the segments' duplicate sets as they were.
    _inherited: _JoinedSets | None = field(default=None, repr=False)

    @cached_property
    def n_rows(self) -> int:
        """The number of live ids."""
        return sum(segment.n_live for segment in self.segments)

    @cached_property
    def n_distinct(self) -> int:
        """The most results that `find` can give, which counts a duplicate set once."""
        return sum(segment.n_distinct for segment in self.segments)

    @cached_property
    def duplicate_sets(self) -> DuplicateSets | None:
        """The sets of identical rows that `find` reports once each, if there are any."""
        parts = self._sets_by_segment()
        if len(parts) < 2:
            return parts[0] if parts else None
        known = self._inherited
        if known and len(known.parts) == len(parts) and all(map(operator.is_, known.parts, parts)):
            return known.whole
        sizes = np.concatenate([np.diff(part.starts) for part in parts])
        return DuplicateSets.of(np.concatenate([part.members for part in parts]), sizes)

    def with_segments(self, segments: Iterable[Segment], next_id: int = 0) -> "Snapshot":
        """Give a snapshot of other segments, which inherits any duplicate sets joined so far."""
        whole = vars(self).get("duplicate_sets")  # None unless a search has needed them.
        inherited = _JoinedSets(self._sets_by_segment(), whole) if whole else self._inherited
        return Snapshot(self.config, tuple(segments), max(self.next_id, next_id), inherited)

    def _sets_by_segment(self) -> list[DuplicateSets]:
        return [segment.duplicate_sets for segment in self.segments if segment.duplicate_sets]

    @cached_property
    def is_nonnegative(self) -> bool:
        """Whether sparse rows hold no negative value."""
        return all(segment.is_nonnegative for segment in self.segments)

    @cached_property
    def is_exact(self) -> bool:
        """Whether every segment is searched exactly."""
        return all(segment.algorithm.is_exact for segment in self.segments)

    @cached_property
    def is_ascending(self) -> bool:
        """Whether the ids ascend from each segment to the next."""
        return all(older.id_list[-1] < newer.id_list[0] for older, newer in pairwise(self.segments))

    def _by_id(self, values: Any) -> Any:
        """Sort by id some values that are given segment by segment, one for each live id."""
        if self.is_ascending:
            return values
        ids = _join_ids(segment.live_ids() for segment in self.segments)
        return read_only(values[np.argsort(ids, kind="stable")])

    def ids(self) -> Ids:
        """Give the live ids, ascending."""
        ids = _join_ids(segment.live_ids() for segment in self.segments)
        return ids if self.is_ascending else np.sort(ids, kind="stable")

    def holds(self, ids: Ids) -> NDArray[np.bool_]:
        """Tell which ids are live."""
        is_live = np.zeros(ids.shape, bool)
        for segment in self.segments:
            is_live |= segment.positions_of(ids)[1]
        return is_live

    def oldest(self, count: int) -> Ids:
        """Give the `count` lowest live ids."""
        first = self.segments[0]
        is_in_first = count <= first.n_live and self.is_ascending
        return (first.live_ids() if is_in_first else self.ids())[:count]

    def representatives(self) -> Ids:
        """Give, for each live id, the id under which `find` reports its row."""
        return self._by_id(_join_ids(segment.live_representatives() for segment in self.segments))

    def rows(self) -> Rows:
        """Give the row of each live id."""
        parts = [segment.live_rows() for segment in self.segments]
        return self._by_id(stack_rows(parts, self.config.empty_rows))

    def rows_of(self, ids: Ids) -> Rows:
        """Give the rows of live ids, which must be ascending."""
        if not len(ids):
            return self.config.empty_rows
        if self.is_ascending:
            cuts = np.searchsorted(ids, [segment.id_list[0] for segment in self.segments[1:]])
            parts = np.split(ids, cuts)
        else:
            parts = [ids[segment.positions_of(ids)[1]] for segment in self.segments]
        rows = stack_rows(list(map(Segment.rows_of, self.segments, parts)), self.config.empty_rows)
        return rows if self.is_ascending else read_only(rows[np.argsort(np.concatenate(parts))])

    def with_effort_factor(self, effort_factor: int) -> "Snapshot":
        """Apply an effort factor to every approximate segment."""
        if effort_factor == BASE_EFFORT_FACTOR:
            return self
        return self.with_segments(
            segment.with_effort_factor(effort_factor) for segment in self.segments
        )

    def find(self, queries: CheckedRows, request: SearchRequest) -> SearchResult:
        """Search every segment, and merge the results.

        A duplicate set is reported once, under the id of its representative. So the request may ask
        for `n_distinct` results at most.
        """
        if len(self.segments) == 1:
            (segment,) = self.segments
            if len(id_map := segment.search_map):
                request = request._replace(id_map=id_map)
            return segment.algorithm.find(queries, request)
        parts = [(one.algorithm, one.search_map, one.n_distinct) for one in self.segments]
        return find_in_parts(parts, queries, request)

    def steps(self, queries: Queries | CSRRows, collector: Collector) -> list[Step] | None:
        """Give the steps that collect the representatives of all the segments, if each has any."""
        # A user's function is left to `find`, which passes its exceptions on.
        if isinstance(self.config.space, FunctionSpace):
            return None
        if self.config.is_sparse != isinstance(queries, CSRRows):
            return None
        parts = [(segment.algorithm, segment.search_map) for segment in self.segments]
        return steps_in_parts(parts, queries, collector)

    def expect(self, n_queries: int) -> None:
        """Build whatever so many queries earn, before they come in smaller batches."""
        for segment in self.segments:
            segment.algorithm.for_queries(n_queries)

    @property
    def suits_solo(self) -> bool:
        """Whether queries are searched as quickly one at a time as in a batch."""
        return any(
            segment.algorithm.suits_solo and self.n_rows - segment.n_live <= _MAX_SOLO_SCAN
            for segment in self.segments[:1]
        )

    def work(self, n_rows: int, like: CheckedRows) -> int:
        """Estimate the work of building on so many rows, as wide as these or as the snapshot's."""
        samples = [like, *(segment.rows for segment in self.segments[:1])]
        width = max(rows.size // max(rows.shape[0], 1) for rows in samples)
        return n_rows * (width + _ROW_WORK) * (_GRAPH_WORK if self.config.may_be_approximate else 1)

    def _first_to_merge(self, rows: CheckedRows, max_work: float) -> int:
        """Give the first segment that should be merged with all the newer ones and `rows`."""
        first, n_newer = len(self.segments), rows.shape[0]
        for position in reversed(range(len(self.segments))):
            segment = self.segments[position]
            if self.work(n_newer + segment.n_live, rows) > max_work:
                break
            is_outgrown = segment.n_live <= _SIZE_RATIO * n_newer or self._is_small(segment)
            if (n_newer and is_outgrown) or _is_stale(segment):
                first = position
            n_newer += segment.n_live
        is_affordable = self.work(self.n_rows + rows.shape[0], rows) <= max_work
        return 0 if is_affordable and self._lacks_space(first, rows.shape[0]) else first

    def _lacks_space(self, first: int, n_new: int) -> bool:
        """Tell whether the oldest segment leaves the newer ones too little of a memory budget."""
        config = self.config
        if not config.has_budget:
            return False
        kept, merged = self.segments[:first], self.segments[first:]
        needs = [max(one.max_bytes, config.least_bytes(one.n_live)) for one in kept]
        if n_merged := n_new + sum(one.n_live for one in merged):
            needs.append(config.least_bytes(n_merged))
        return len(needs) > 1 and sum(needs) > config.max_bytes

    @cached_property
    def merge_work(self) -> int:
        """The work that `merged` would do, which is 0 if nothing should be rebuilt."""
        no_rows = self.config.empty_rows
        due = self.segments[self._first_to_merge(no_rows, math.inf) :]
        return self.work(sum(segment.n_live for segment in due), no_rows)

    def merged(self) -> "Snapshot":
        """Do the rebuilds that edits have put off."""
        no_ids = np.empty(0, np.int64)
        return self.added(self.config.empty_rows, no_ids)

    def edited(self, changed: Ids, rows: Rows, ids: Ids, max_work: float = math.inf) -> "Snapshot":
        """Remove any rows of the `changed` ids, and do what `added` does."""
        masked = self._without(changed)
        result = masked.added(rows, ids, max_work)
        if self.segments and result.segments and not masked.segments:  # As `built` would.
            result.segments[0].algorithm.finish_building()
        return result.narrowed() if self.config.space.is_series else result

    def added(self, rows: Rows, ids: Ids, max_work: float = math.inf) -> "Snapshot":
        """Add checked rows under ascending free ids, and rebuild what `max_work` allows."""
        if len(ids) and rows.shape[1] != self.config.n_features:  # Only series may differ.
            rows = trimmed(rows)
            width = max(rows.shape[1], self.config.n_features)
            return self._padded_to(width).added(padded_to(rows, width), ids, max_work)
        next_id = int(ids[-1]) + 1 if len(ids) else 0
        is_online = bool(self.segments) and len(ids) <= MAX_BRUTE_ROWS
        first = self._first_to_merge(rows, max_work)
        kept, merged = list(self.segments[:first]), self.segments[first:]
        if kept and len(ids) and (extended := kept[0].extended(rows, ids)):
            kept[0], ids = extended, ids[:0]
        parts = [(segment.live_rows(), segment.live_ids()) for segment in merged]
        if parts := [*parts, (rows, ids)] if len(ids) else parts:
            rows = stack_rows([part for part, _ in parts], self.config.empty_rows)
            ids = _join_ids(part for _, part in parts)
            if len(parts) > 1 and (ids[1:] < ids[:-1]).any():
                order = np.argsort(ids, kind="stable")
                rows, ids = read_only(rows[order]), ids[order]
            kept.append(self.built(rows, ids, kept, is_online))
        return self.with_segments(kept, next_id)

    def narrowed(self) -> "Snapshot":
        """Build a snapshot of series again, if it has padding that no live row needs."""
        if not self.n_rows or any(segment.reaches_last_column for segment in self.segments):
            return self
        rows = trimmed(self.rows())
        config = IndexConfig(self.config.space, self.config.params, rows[:0].copy())
        return Snapshot(config, (), self.next_id).added(rows, self.ids())

    def beside(self, changed: Ids, rows: Rows, ids: Ids) -> "Snapshot":
        """Do what `edited` does, but rebuild nothing: the new rows are scanned on their own."""
        masked = self._without(changed)
        newest = [Segment.build(rows, ids, self.config.brute_force)] if len(ids) else []
        return masked.with_segments([*masked.segments, *newest])

    def _without(self, ids: Ids) -> "Snapshot":
        """Mask any rows of some ascending ids, none of which is ever given out again."""
        segments = []
        for segment in self.segments:
            own = slice(*np.searchsorted(ids, (segment.id_list[0], segment.id_list[-1] + 1)))
            positions, is_held = segment.positions_of(ids[own])
            if is_held.any():
                segment = segment.without(positions[is_held])
            if segment.n_live:
                segments.append(segment)
        return self.with_segments(segments, int(ids[-1]) + 1 if len(ids) else 0)

    def restricted(self, ids: Ids) -> "Snapshot":
        """Keep only some ids; removed ones stay out.

        Each segment is masked or, if few of its rows are kept, copied for a brute-force scan.
        """
        config = self.config.brute_force
        segments = []
        for segment in self.segments:
            positions, is_held = segment.positions_of(ids)
            live = np.zeros(len(segment.id_list), bool)
            live[positions[is_held]] = True
            segment = segment.keeping(live)
            if segment.n_live * MAX_MASK_RATIO > segment.n_ever:
                segments.append(segment)
            elif segment.n_live:
                rows = read_only(segment.live_rows())
                segments.append(Segment.build(rows, segment.live_ids(), config))
        return Snapshot(config, tuple(segments), self.next_id)

    def _padded_to(self, width: int) -> "Snapshot":
        """Build the snapshot again with its series padded to a greater length."""
        config = self.config
        if width == config.n_features:
            return self
        config = IndexConfig(config.space, config.params, padded_to(config.empty_rows, width))
        return Snapshot(config, (), self.next_id).added(self.rows(), self.ids())

    def _is_small(self, segment: Segment) -> bool:
        return segment.n_live < MAX_BRUTE_ROWS and segment.rows.size <= _SMALL_VALUES

    def bytes_beside(self, segments: Iterable[Segment]) -> float:
        """Give what some segments leave of the memory budget."""
        return self.config.max_bytes - sum(segment.max_bytes for segment in segments)

    @as_job("Building the index")
    def built(
        self, rows: Rows, ids: Ids, older: Sequence[Segment], is_online: bool = False
    ) -> Segment:
        """Build a segment. A small one beside an older one is scanned by brute force.

        An edit defers no build: it may run in the background, which the next search does not.
        """
        is_first = not older
        worth_building = is_first or len(ids) > MAX_BRUTE_ROWS
        config = self.config.for_small_calls if is_online and is_first else self.config
        config = config if worth_building else config.brute_force
        segment = Segment.build(rows, ids, config, max_bytes=self.bytes_beside(older))
        if self.segments:
            segment.algorithm.finish_building()
        return segment


def _is_stale(segment: Segment) -> bool:
    """Tell whether so many rows were removed or inserted that a segment should be built again."""
    most = _MAX_STALENESS if segment.algorithm.is_exact else _MAX_APPROXIMATE_STALENESS
    return segment.n_ever >= most * segment.n_live or 2 * segment.n_inserted >= segment.n_ever


def _join_ids(parts: Iterable[Ids]) -> Ids:
    return np.concatenate([np.empty(0, np.int64), *parts])
