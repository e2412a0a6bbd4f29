"""Filters that many queries share. The more one is used, the more is built for it.

A filter starts as a mask over the index. Once its searches have cost about what a copy of its rows
would, those get an exact index of their own, and later perhaps a graph. This is the ski rental
rule, on counted work, so the same calls always build the same.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats, Ids
from nearkin._utils.threads import ProcessLock
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.filters.per_query import MIN_MASKED_SHARE, SameFilter, nearest_each

# Work is counted in queries of a batch. A call adds this, as it reads the rows for a few alone.
_CALL_WORK = 128
_FEW_QUERIES = 8
_WORK_PER_COPY = 2000  # Indexing a row costs as much as scanning it for so many queries.
_WORK_PER_GRAPH = 32_768
_MAX_COPIED_SHARE = 0.5
_MAX_GRAPH_SHARE = 0.7
# A masked graph costs in inverse proportion to the share allowed. It beats an exact scan of the
# allowed rows where their number times their share is above this.
_MIN_GRAPH_ROWS = 12_000
_MIN_COPIED_GRAPH_ROWS = 5000
_MAX_FILTERS = 32
# The ids that the remembered filters may hold in all: for each row of the index, or at least.
_IDS_PER_ROW, _MIN_IDS = 8, 1 << 23


class Filter:
    """Some ascending ids of an index, and the best structure so far for searching among them."""

    def __init__(self, index: FrozenIndex, ids: Ids) -> None:
        self.n_rows = len(ids)
        self.copy: FrozenIndex | None = None
        self.ids = ids
        self._index = index
        self._masked: FrozenIndex | None = None
        self._work = 0
        self._lock = ProcessLock()

        share = len(ids) / max(index.n_rows, 1)
        # Restricting to so few rows reads them into memory, where those from a disk must not stay.
        self._keeps_mask = share > MIN_MASKED_SHARE or not index.is_on_disk
        graph_pays = not index.is_exact and len(ids) * share > _MIN_GRAPH_ROWS
        # The work from which each copy pays, its algorithm and its recall.
        self._copies: list[tuple[float, str, float]] = []
        if index.has_copyable_rows and share <= _MAX_COPIED_SHARE and not graph_pays:
            self._copies.append((_WORK_PER_COPY * share, "auto", 1.0))
        suits_graph = len(ids) >= _MIN_COPIED_GRAPH_ROWS and share <= _MAX_GRAPH_SHARE
        if index.has_copyable_rows and suits_graph and not index.is_exact:
            algorithm = "graph" if index.algorithm == "graph" else "auto"
            self._copies.append((_WORK_PER_GRAPH, algorithm, index.params.recall))

    def sizes(self) -> tuple[int, int]:
        """Give the numbers of copied rows and of ids that it keeps in memory."""
        n_mapped = 0 if self._masked is None else self._index.n_rows
        return 0 if self.copy is None else self.n_rows, self.n_rows + n_mapped

    def allowed_rows(self, n_queries: int) -> FrozenIndex:
        """Count a call, and give the index in which to search."""
        self._work += _CALL_WORK + n_queries
        if self._copies and self._copies[0][0] <= self._work:
            with self._lock():
                due = [copy for copy in self._copies if copy[0] <= self._work]
                if due:
                    # The copy may outlast edits, which must not keep the old index alive.
                    self.copy = self._index = self._index.copy_of(self.ids, *due[-1][1:])
                    self._masked = None
                    self._copies = self._copies[len(due) :]
        if self.copy is not None:
            return self.copy
        masked = self._masked or self._index.restricted(self.ids).with_fresh_monitors()
        if self._keeps_mask:
            self._masked = masked
        return masked

    def nearest(self, queries: Any, k: int) -> tuple[Floats, Ids]:
        """Give the k nearest allowed rows."""
        n_queries = queries.shape[0]
        if (self._work and self._keeps_mask) or n_queries >= _FEW_QUERIES or self.copy is not None:
            return self.allowed_rows(n_queries).nearest(queries, k)
        # So few queries could not show the recall of a mask that may never come again.
        self._work += _CALL_WORK + n_queries
        filters = SameFilter(self.ids, n_queries)
        return nearest_each(self._index, queries, k, filters, np.arange(n_queries))

    def nearest_if_plain(self, queries: Any, k: Any) -> tuple[Floats, Ids] | None:
        """Do what `FrozenIndex.nearest_if_plain` does, once nothing is left to build."""
        index = self.copy or self._masked
        return None if index is None or self._copies else index.nearest_if_plain(queries, k)

    def with_copy(self, copy: FrozenIndex) -> "Filter":
        """Give the filter that goes on with an edited copy."""
        edited = Filter(copy, copy.ids())
        edited.copy, edited._work, edited._copies = copy, self._work, self._copies
        return edited


class FilterCache:
    """The filters that were used last, whose copies have no more rows in all than the index."""

    def __init__(self, index: FrozenIndex) -> None:
        self._index = index
        self._entries: list[tuple[object, Filter]] = []  # The latest first. Replaced, not changed.

    def get(self, content: object, ids: Callable[[], Ids]) -> Filter:
        """Give the filter of an equal `content`, or make one. Comparing is faster than hashing."""
        entries = self._entries
        if entries and entries[0][0] == content:
            return entries[0][1]
        entry = next((one for one in entries if one[0] == content), None)
        entry = entry or (content, Filter(self._index, ids()))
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
