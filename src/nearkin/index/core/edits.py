"""Edits that take constant time, and merges that do not hold them up.

A new snapshot takes time in proportion to its rows. So small edits go into a `Journal`, much as an
LSM tree's go into its memtable. A full journal is applied to its snapshot as one edit. If that
calls for a large rebuild, a `Merge` does it on another thread, while the edits go on.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import CheckedRows, DenseRows, Ids, read_only
from nearkin._utils.background import BackgroundTask
from nearkin.algorithms.brute.unfiltered import UnfilteredScan
from nearkin.algorithms.config import IndexConfig
from nearkin.index.core.segment import Segment
from nearkin.index.core.snapshot import Snapshot

# The `edits` benchmarks bear on the constants of this module.
# Every search measures all of a journal's rows, and applying it takes about a millisecond. These
# sizes balance the two.
_JOURNAL_VALUES, MIN_JOURNAL_ROWS, _MAX_JOURNAL_ROWS = 1 << 15, 128, 512
_MAX_ENTRIES = 4096  # Of a journal: its added rows and its removals together.
MAX_SMALL_EDIT = 32  # Up to this many ids are looked up one by one, and more of them as arrays.

MAX_WORK = 1 << 21  # Of the rebuilds in one call, as `Snapshot.work` counts: a few milliseconds.
_WORK_PER_ADDED, _WORK_PER_REMOVED = 8, 3  # A call with many rows may do this many times theirs.
_MAX_WAIT_SECONDS = 0.01  # For a merge, for each row that a call edits.
# A merge's result is taken after one edit for each so much of its work. That much work takes about
# a tenth of the wait above.
_WORK_PER_EDIT = 100_000
_MIN_DUE = 512  # The fewest edits after which a merge's result is taken.
# A call applies this many changed rows to a merge's result itself, besides the rows that it was
# given. Any more are applied on another thread.
_MAX_CATCH_UP = 512


class Changes(NamedTuple):
    """What some edits come to. Any old row of a `changed` id goes, and the `rows` come in."""

    changed: Ids  # Ascending, and including `ids`.
    rows: CheckedRows
    ids: Ids  # Ascending.


class Merge(NamedTuple):
    """A rebuild on another thread, and the ids that have changed since it began.

    Its result is taken after a set number of edits, and not when it is ready. So the same calls
    always give the same index. The later half of those edits each wait a little for it, which slows
    a writer that is too quick, without making any one call long.
    """

    task: BackgroundTask[Snapshot]
    n_due: int
    n_edits: int = 0
    changed: tuple[Ids, ...] = ()

    def wait(self, n_earlier: int, n_rows: int) -> None:
        """Hold up an edit of some rows, which follows `n_earlier` that are not counted yet."""
        if 2 * (self.n_edits + n_earlier + n_rows) > self.n_due:
            self.task.wait(n_rows * _MAX_WAIT_SECONDS)


def _caught_up(merged: Snapshot, current: Snapshot, changed: Ids, max_work: float) -> Snapshot:
    """Give a merge's result the rows that the changed ids have now."""
    ids = changed[current.holds(changed)]
    return merged.edited(changed, current.rows_of(ids), ids, max_work)


def applied(
    snapshot: Snapshot,
    merge: Merge | None,
    changes: Changes,
    n_edits: int,
    max_work: float,
    max_catch_up: int,
) -> tuple[Snapshot, Merge | None]:
    """Apply some edits, and start, go on with or finish the merge that they call for."""
    snapshot = snapshot.edited(*changes, max_work)
    if merge is not None and snapshot.merge_work:
        merge = merge._replace(
            n_edits=merge.n_edits + n_edits, changed=(*merge.changed, changes.changed)
        )
        if merge.n_edits < merge.n_due:
            return snapshot, merge
        changed = np.unique(np.concatenate(merge.changed))
        catch_up = partial(_caught_up, merge.task.result(), snapshot, changed, max_work)
        if len(changed) > max_catch_up:
            n_due = max(_MAX_CATCH_UP // 2, len(changed) // 32)
            return snapshot, Merge(BackgroundTask(catch_up), n_due)
        snapshot = catch_up()
    if not snapshot.merge_work:
        return snapshot, None
    n_due = max(_MIN_DUE, snapshot.merge_work // _WORK_PER_EDIT)
    return snapshot, Merge(BackgroundTask(snapshot.merged), n_due)


def applied_at_once(
    snapshot: Snapshot, merge: Merge | None, removed: Ids, rows: CheckedRows, ids: Ids
) -> tuple[Snapshot, Merge | None]:
    """Apply one edit that no journal takes. The larger it is, the more it may rebuild."""
    changes = Changes(np.union1d(removed, ids) if len(removed) else ids, rows, ids)
    n_rows = _WORK_PER_ADDED * len(ids) + _WORK_PER_REMOVED * len(removed)
    max_work = max(MAX_WORK, snapshot.work(n_rows, rows))
    n_edits = len(changes.changed)
    if merge is not None:
        merge.wait(0, n_edits)
    return applied(snapshot, merge, changes, n_edits, max_work, _MAX_CATCH_UP + n_edits)


def _journal_rows(config: IndexConfig) -> int:
    most = _MAX_JOURNAL_ROWS // 2 if config.may_be_approximate else _MAX_JOURNAL_ROWS
    return min(max(_JOURNAL_VALUES // config.n_features, MIN_JOURNAL_ROWS), most)


class Journal:
    """Small edits of a snapshot. A *version* is the number of entries that have been made.

    A new row goes into an array that is already allocated, and a removal writes -1 into the id map
    of its segment. `view` is a snapshot over those very arrays, so it always shows the newest
    version, and searches that were prepared on it outlast the edits.

    No lock guards it. An edit first takes its version out of `newest`, which only one thread can
    do, and puts the next one in when it is done. A search of `view` counts only if its version is
    in `newest` both before and after. Otherwise it uses `snapshot`, which any version can make from
    the entries, as those never change.
    """

    def __init__(self, base: Snapshot, merge: Merge | None, dtype: np.dtype[np.generic]) -> None:
        self.newest = {0}
        self._base, self._merge = base, merge
        self._max_entries = min(
            _MAX_ENTRIES, merge.n_due - merge.n_edits if merge else _MAX_ENTRIES
        )
        # For each entry, its id, and the slot of its row or else -1 for a removal.
        self._ids: list[int] = []
        self._slots: list[int] = []
        self._slot_by_id: dict[int, int] = {}  # Of the rows that are live.
        self._n_added = 0
        capacity = _journal_rows(base.config)
        self._rows = np.zeros((capacity, base.config.n_features), dtype)
        self._id_map = np.full(capacity, -1)

        # Removing a duplicate row changes its set, so such a segment keeps its own map.
        maps = [None if one.is_deduplicated else one.new_id_map() for one in base.segments]
        self._segments = list(zip(base.segments, maps, strict=True))[::-1]
        segments = [
            one if id_map is None else replace(one, known_id_map=read_only(id_map.view()))
            for one, id_map in self._segments[::-1]
        ]
        rows, id_map = read_only(self._rows.view()), read_only(self._id_map.view())
        scan = UnfilteredScan(rows, base.config.build_params)
        self.view = base.with_segments(
            [*segments, Segment(rows, id_map, scan, capacity, known_id_map=id_map)]
        )

    def place_of(self, row_id: int) -> tuple[Ids | None, int] | None:
        """Give the id map that holds an id, and its position there, or None if it is not live.

        The map is None in a segment of duplicate sets, from which a journal cannot remove rows.
        """
        slot = self._slot_by_id.get(row_id)
        if slot is not None:
            return self._id_map, slot
        for segment, id_map in self._segments:
            position = segment.stored_row_of(row_id)
            if position >= 0 and (id_map is None or id_map.item(position) == row_id):
                return id_map, position
        return None

    def record(
        self, version: int, removed: Sequence[int], rows: DenseRows | None, ids: Sequence[int]
    ) -> int:
        """Remove live ids, and add rows. Give the new version, or 0 if nothing could be done."""
        slot, n_entries = self._n_added, len(removed) + len(ids)
        stop = slot + len(ids)
        if stop > len(self._rows) or (version and version + n_entries > self._max_entries):
            return 0
        dtype = self._rows.dtype
        if rows is not None and rows.dtype != dtype and not np.can_cast(rows.dtype, dtype):
            return 0
        places = []
        for row_id in removed:
            id_map, position = self.place_of(row_id) or (None, 0)
            if id_map is None:
                return 0
            places.append((row_id, id_map, position))
        if self._merge is not None:
            self._merge.wait(version, n_entries)
        try:
            self.newest.remove(version)
        except KeyError:
            return 0
        for row_id, id_map, position in places:
            id_map[position] = -1
            self._slot_by_id.pop(row_id, None)
            self._ids.append(row_id)
            self._slots.append(-1)
        if rows is not None:
            self._rows[slot:stop] = rows
            for row_id in ids:
                self._id_map[slot] = row_id
                self._slot_by_id[row_id] = slot
                self._ids.append(row_id)
                self._slots.append(slot)
                slot += 1
            self._n_added = stop
        self.newest.add(version + n_entries)
        return version + n_entries

    def _changes(self, version: int) -> Changes:
        latest_first = np.array(self._ids[:version][::-1], np.int64)
        changed, latest = np.unique(latest_first, return_index=True)
        slots = np.array(self._slots[:version][::-1], np.int64)[latest]
        return Changes(changed, read_only(self._rows[slots[slots >= 0]]), changed[slots >= 0])

    def snapshot(self, version: int | None = None) -> Snapshot:
        """Give a version, by default about the newest, as a snapshot that never changes."""
        version = len(self._slots) if version is None else version
        return self._base.beside(*self._changes(version))

    def applied(self, version: int) -> tuple[Snapshot, Merge | None]:
        """Give a version as a snapshot whose rows are merged as far as they can be at once."""
        changes = self._changes(version)
        return applied(self._base, self._merge, changes, version, MAX_WORK, _MAX_CATCH_UP)
