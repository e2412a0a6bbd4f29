"""Filters that many queries share. The more one is used, the more is built for it.

A filter starts as a mask over the index (pre-filtering). Once its searches have cost about what a
copy of its rows would, those rows get an exact index of their own, and later perhaps a graph. This
is the ski rental rule. Work is counted and not timed, so the same calls always build the same.
"""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Floats, Ids, read_only
from nearkin._utils.threads import ProcessLock
from nearkin.algorithms.rows import is_on_disk
from nearkin.index.core.frozen import FrozenIndex, IdList
from nearkin.index.filters.base import UniformFilter
from nearkin.index.filters.per_query import MIN_MASKED_SHARE, AllowList, nearest_each

# The `applications` benchmarks bear on the constants of this module.
# The unit of work is one query of a large batch. Each call counts as this many more, because it
# reads all the rows however few its queries are.
_CALL_WORK = 128
# A first call with fewer queries post-filters. Under a mask, an approximate search would have to
# learn its recall anew, which so few queries cannot show, for a filter that may never come again.
_FEW_QUERIES = 8
_WORK_PER_COPY = 2000  # Indexing a row costs as much as scanning it for so many queries.
_WORK_PER_GRAPH = 32_768
# Above these shares of the index, a copy or a graph of the allowed rows saves little over a mask.
_MAX_COPIED_SHARE = 0.5
_MAX_GRAPH_SHARE = 0.7
# A masked graph costs in inverse proportion to the share allowed. It beats an exact scan of the
# allowed rows where their number times their share is above this.
_MIN_GRAPH_ROWS = 12_000
_MIN_COPIED_GRAPH_ROWS = 5000  # Fewer rows are scanned quickly enough without a graph.
_MAX_FILTERS = 32  # In a `FilterCache`, which compares a call's filter with each of them.
# The filters in a cache hold at most so many ids for each row of the index, or else `_MIN_IDS`.
_IDS_PER_ROW, _MIN_IDS = 8, 1 << 23


class Edit(NamedTuple):
    """An edit of an index, with the arguments of `FrozenIndex.edited`."""

    before: FrozenIndex
    after: FrozenIndex
    removed: IdList
    rows: CheckedRows | None
    ids: IdList

    @property
    def drops_masks(self) -> bool:
        """Whether the segments may have changed. A mask must not keep the old ones in memory."""
        return not self.after.shares_steps_with(self.before)

    def part(self, is_removed: NDArray[np.bool_], is_added: NDArray[np.bool_]) -> "Edit":
        """Narrow the edit to some of its removed and added ids."""
        rows = read_only(self.rows[is_added]) if self.rows is not None and is_added.any() else None
        removed, ids = np.array(self.removed, np.int64), np.array(self.ids, np.int64)
        return Edit(self.before, self.after, removed[is_removed], rows, ids[is_added])


class _PlannedCopy(NamedTuple):
    """An index on a copy of a filter's rows, to be built once the filter has done some work."""

    work: float
    algorithm: str
    recall: float


def _planned_copies(
    index: FrozenIndex, n_rows: int, share: float, is_remade: bool
) -> list[_PlannedCopy]:
    """List the copies that would speed up a filter of some share of an index, earliest first.

    A filter that edits have dropped before is worth a copy at any share, since a copy outlasts
    them.
    """
    copies = []
    masked_graph_is_faster = not index.is_exact and n_rows * share > _MIN_GRAPH_ROWS
    if is_remade or (share <= _MAX_COPIED_SHARE and not masked_graph_is_faster):
        copies.append(_PlannedCopy(_WORK_PER_COPY * share, "auto", 1.0))
    if (
        not index.is_exact
        and n_rows >= _MIN_COPIED_GRAPH_ROWS
        and (is_remade or share <= _MAX_GRAPH_SHARE)
    ):
        algorithm = "graph" if index.algorithm == "graph" else "auto"
        copies.append(_PlannedCopy(_WORK_PER_GRAPH, algorithm, index.params.recall))
    return copies


class SharedFilter(UniformFilter):
    """Some ascending live ids of an index, and the best structure so far for searching among them.

    Any thread may search with it. Its rows never change. The other attributes change only
    under `_lock`, each by one assignment, so that the fast path and edits can read them without it.
    """

    def __init__(self, index: FrozenIndex, ids: Ids, lost_work: int = 0) -> None:
        """Make a filter. `lost_work` is that of an equal one, which an edit has dropped."""
        self._ids: Ids | None = ids  # None once an edit has changed the copy.
        self.n_rows = len(ids)
        self._index = index
        self._copy: FrozenIndex | None = None
        self._masked: FrozenIndex | None = None
        self.work = lost_work
        self._lock = ProcessLock()

        share = len(ids) / max(index.n_rows, 1)
        is_mapped = any(is_on_disk(segment.rows) for segment in index._snapshot.segments)
        # A small share is copied rather than masked, and rows from a disk must not stay in memory.
        self._keeps_mask = (share > MIN_MASKED_SHARE or not is_mapped) and not index.has_budget
        # A copy is in memory and for the CPU, so the user must have put the rows there too.
        may_copy = not (is_mapped or index.is_precomputed) and index.params.device == "cpu"
        may_copy = may_copy and not index.has_budget
        self._planned = _planned_copies(index, len(ids), share, lost_work > 0) if may_copy else []

    @property
    def ids(self) -> Ids:
        """The allowed ids, ascending."""
        return self._index.ids() if self._ids is None else self._ids

    @property
    def has_copy(self) -> bool:
        """Whether the allowed rows have an index of their own."""
        return self._copy is not None

    def sizes(self) -> tuple[int, int]:
        """Give the numbers of copied rows and of ids that the filter keeps in memory."""
        n_mapped = 0 if self._masked is None else self._index.n_rows
        return self.n_rows if self.has_copy else 0, self.n_rows + n_mapped

    def _index_for(self, n_queries: int) -> FrozenIndex:
        if not self._planned and (final := self._copy or self._masked):
            return final  # Nothing is left to build, so the work need not be counted.
        with self._lock():
            self.work += _CALL_WORK + n_queries
            if due := [one for one in self._planned if one.work <= self.work]:
                built = self._index.copy_of(self.ids, due[-1].algorithm, due[-1].recall)
                # The copy may outlast edits, so the filter lets go of the whole index.
                self._copy = self._index = built
                self._masked = None
                self._planned = self._planned[len(due) :]
            if self._copy is not None:
                return self._copy
            masked = self._masked or self._index.restricted(self.ids).with_fresh_monitors()
            if self._keeps_mask:
                self._masked = masked
            return masked

    def _search(self, queries: CheckedRows, k: int) -> tuple[Floats, Ids]:
        n_queries = queries.shape[0]
        is_reused = self._copy or (self.work and self._keeps_mask)
        # Under a memory budget no mask is kept, and so each would have to learn its recall anew.
        must_post_filter = self._index.has_budget and not self._index.is_exact
        if (is_reused or n_queries >= _FEW_QUERIES) and not must_post_filter:
            return self._index_for(n_queries).nearest(queries, k)
        with self._lock():
            self.work += _CALL_WORK + n_queries
        allowed = AllowList(self.ids, n_queries)
        return nearest_each(self._index, queries, k, allowed, np.arange(n_queries))

    def try_nearest(self, queries: CheckedRows, k: int) -> tuple[Floats, Ids] | None:
        # The fast path counts no work, so it is only taken once nothing is left to build.
        index = self._copy or self._masked
        return None if index is None or self._planned else index.try_nearest(queries, k)

    def holds(self, ids: IdList) -> NDArray[np.bool_]:
        """Tell which ids the filter allows."""
        if self._ids is None or not self.n_rows:
            return np.array(self._index.holds(ids) if self.n_rows else [False] * len(ids), bool)
        return np.asarray(self._ids.take(self._ids.searchsorted(ids), mode="clip") == ids)

    def after(self, edit: Edit | None) -> "SharedFilter | None":
        """Give the filter after any edit of its own rows, or None if it has no copy to edit."""
        edited = copy.copy(self)  # A search may be replacing its attributes.
        if edited._copy is None or edit is None:
            return None if edited._copy is None else self
        edited._copy = edited._index = edited._copy.edited(edit.removed, edit.rows, edit.ids)
        edited._ids, edited.n_rows = None, edited._copy.n_rows
        return edited


class FilterCache:
    """The filters of an index that were used last. Their copies hold no more rows than it does.

    Any thread may use it, with no lock: the list of entries is replaced, and never changed. A race
    can only lose an entry, which is then made again.
    """

    # The most recently used is first. A number is the work of a filter that an edit has dropped.
    _entries: Sequence[tuple[object, SharedFilter | int]] = ()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get(self, key: object, index: FrozenIndex, ids: Callable[[], Ids]) -> SharedFilter:
        """Give the filter of an equal key, or else make one of ``ids()``.

        A key is the content of a mask, as bytes, or of a list of ids. It is faster to compare than
        to hash.
        """
        entries = self._entries
        entry: tuple[object, SharedFilter | int] = key, 0
        for one in entries:
            if one[0] == key:
                entry = one
                break
        found = entry[1]
        if isinstance(found, int):
            found = SharedFilter(index, ids(), found)
        elif entry is entries[0]:
            return found
        kept: list[tuple[object, SharedFilter | int]] = [(key, found)]
        n_copied, n_ids = found.sizes()
        max_ids = 0 if index.has_budget else max(_IDS_PER_ROW * index.n_rows, _MIN_IDS)
        for other in entries[: _MAX_FILTERS - 1]:
            more_copied, more_ids = (0, 0) if isinstance(other[1], int) else other[1].sizes()
            fits = n_copied + more_copied <= index.n_rows and n_ids + more_ids <= max_ids
            if other is not entry and fits:
                kept.append(other)
                n_copied, n_ids = n_copied + more_copied, n_ids + more_ids
        self._entries = kept
        return found

    def after(self, edit: Edit, has_own_ids: bool) -> "FilterCache":
        """Give the cache of the edited index. No filter in it allows a row with a new id."""
        entries: list[tuple[object, SharedFilter | int]] = []
        has_lost_rows = (
            edit.after.n_rows - edit.before.n_rows < edit.after.next_id - edit.before.next_id
        )
        for key, one in self._entries:
            if isinstance(one, SharedFilter):
                is_removed = one.holds(edit.removed) if len(edit.removed) else np.zeros(0, bool)
                own = edit.part(is_removed, one.holds(edit.ids)) if is_removed.any() else None
                if has_own_ids and has_lost_rows and (own or isinstance(key, bytes)):
                    continue  # A list now names a missing row, and a mask means other rows.
                if own or edit.drops_masks:
                    one = one.after(own) or one.work
            entries.append((key, one))
        cache = FilterCache()
        cache._entries = entries
        return cache
