"""Filters that many queries share. The more one is used, the more is built for it.

A filter starts as a mask over the index (pre-filtering). Once its searches have cost about what a
copy of its rows would, those rows get an exact index of their own, and later perhaps a graph. This
is the ski rental rule. Work is counted and not timed, so the same calls always build the same.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import CheckedRows, Floats, Ids
from nearkin._utils.threads import ProcessLock
from nearkin.algorithms.rows import is_on_disk
from nearkin.index.core.frozen import FrozenIndex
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


class _PlannedCopy(NamedTuple):
    """An index on a copy of a filter's rows, to be built once the filter has done some work."""

    work: float
    algorithm: str
    recall: float


def _planned_copies(index: FrozenIndex, n_rows: int, share: float) -> list[_PlannedCopy]:
    """List the copies that would speed up a filter of some share of an index, earliest first."""
    copies = []
    masked_graph_is_faster = not index.is_exact and n_rows * share > _MIN_GRAPH_ROWS
    if share <= _MAX_COPIED_SHARE and not masked_graph_is_faster:
        copies.append(_PlannedCopy(_WORK_PER_COPY * share, "auto", 1.0))
    if not index.is_exact and n_rows >= _MIN_COPIED_GRAPH_ROWS and share <= _MAX_GRAPH_SHARE:
        algorithm = "graph" if index.algorithm == "graph" else "auto"
        copies.append(_PlannedCopy(_WORK_PER_GRAPH, algorithm, index.params.recall))
    return copies


class SharedFilter(UniformFilter):
    """Some ascending live ids of an index, and the best structure so far for searching among them.

    Any thread may search with it. `ids` and `n_rows` never change. The other attributes change only
    under `_lock`, each by one assignment, so that the fast path and edits can read them without it.
    """

    def __init__(self, index: FrozenIndex, ids: Ids) -> None:
        self.ids = ids
        self.n_rows = len(ids)
        self._index = index
        self._copy: FrozenIndex | None = None
        self._masked: FrozenIndex | None = None
        self._work = 0
        self._lock = ProcessLock()

        share = len(ids) / max(index.n_rows, 1)
        is_mapped = any(is_on_disk(segment.rows) for segment in index._snapshot.segments)
        # A small share is copied rather than masked, and rows from a disk must not stay in memory.
        self._keeps_mask = share > MIN_MASKED_SHARE or not is_mapped
        # A copy is in memory and for the CPU, so the user must have put the rows there too.
        may_copy = not (is_mapped or index.is_precomputed) and index.params.device == "cpu"
        self._planned = _planned_copies(index, len(ids), share) if may_copy else []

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
            self._work += _CALL_WORK + n_queries
            if due := [one for one in self._planned if one.work <= self._work]:
                copy = self._index.copy_of(self.ids, due[-1].algorithm, due[-1].recall)
                # The copy may outlast edits, so the filter lets go of the whole index.
                self._copy = self._index = copy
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
        is_reused = self._copy or (self._work and self._keeps_mask)
        if is_reused or n_queries >= _FEW_QUERIES:
            return self._index_for(n_queries).nearest(queries, k)
        with self._lock():
            self._work += _CALL_WORK + n_queries
        allowed = AllowList(self.ids, n_queries)
        return nearest_each(self._index, queries, k, allowed, np.arange(n_queries))

    def try_nearest(self, queries: CheckedRows, k: int) -> tuple[Floats, Ids] | None:
        # The fast path counts no work, so it is only taken once nothing is left to build.
        index = self._copy or self._masked
        return None if index is None or self._planned else index.try_nearest(queries, k)

    def edited(self, edit: Callable[[FrozenIndex], FrozenIndex]) -> "SharedFilter":
        """Give a filter on the edited copy of this one's rows, which keeps the work done so far."""
        planned = self._planned  # Read first: a search may be about to replace both.
        assert self._copy is not None
        copy = edit(self._copy)
        edited = SharedFilter(copy, copy.ids())
        edited._copy, edited._work, edited._planned = copy, self._work, planned
        return edited


class FilterCache:
    """The filters of an index that were used last. Their copies hold no more rows than it does.

    Any thread may use it, with no lock: the list of entries is replaced, and never changed. A race
    can only lose an entry, which is then made again.
    """

    def __init__(self, index: FrozenIndex) -> None:
        self._index = index
        self._entries: list[tuple[object, SharedFilter]] = []  # The most recently used is first.

    def get(self, key: object, ids: Callable[[], Ids]) -> SharedFilter:
        """Give the filter of an equal key, or else make one of ``ids()``.

        A key is the content of a mask or of a list of ids, which is faster to compare than to hash.
        """
        entries = self._entries
        if entries and entries[0][0] == key:
            return entries[0][1]
        entry = next((one for one in entries if one[0] == key), None)
        entry = entry or (key, SharedFilter(self._index, ids()))
        kept = [entry]
        n_copied, n_ids = entry[1].sizes()
        max_ids = max(_IDS_PER_ROW * self._index.n_rows, _MIN_IDS)
        for other in entries[: _MAX_FILTERS - 1]:
            more_copied, more_ids = other[1].sizes()
            fits = n_copied + more_copied <= self._index.n_rows and n_ids + more_ids <= max_ids
            if other is not entry and fits:
                kept.append(other)
                n_copied, n_ids = n_copied + more_copied, n_ids + more_ids
        self._entries = kept
        return entry[1]
