"""Searches for a few queries at a time, with all that can be done once done beforehand.

Like a prepared statement, a prepared search has its buffers allocated and its kernels
chained. It runs the same steps as `Algorithm.find`. Wherever it gives None, the caller takes the
general path, which also reports any error.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Ids, read_only
from nearkin._utils.threads import balanced_blocks, map_each
from nearkin.algorithms.base import SearchRequest, Step
from nearkin.algorithms.collector import MAX_SORTED_LIST, Collector
from nearkin.index.duplicates import add_members
from nearkin.index.snapshot import Snapshot
from nearkin.index.validation import MAX_EXACT_INTEGER
from nearkin.metrics.base import Queries
from nearkin.metrics.custom import FunctionSpace
from nearkin.simd.chain import Chain
from nearkin.simd.compiler import kernel
from nearkin.simd.lanes import absolute

MAX_PREPARED_QUERIES = 256
# Preparing takes about as long as this many searches save. An edit starts the count again.
CALLS_BEFORE_PREPARING = 8
_MAX_SIZES = 32  # Of pairs of k and a number of queries, that are kept prepared.
_MAX_BUFFER_VALUES = 1 << 18


@kernel
def _start(queries: Queries, allows_nan: bool, collector: Collector, n_queries: int) -> bool:
    """Clear the collector, and tell whether any value needs the general path's checks."""
    collector.clear(n_queries)
    is_unusual = False
    for query in range(n_queries):
        for column in range(np.uint64(queries.shape[1])):
            size = absolute(queries[np.uint64(query), column])
            is_unusual |= (size >= MAX_EXACT_INTEGER) | ((size != size) & (not allows_nan))
    return is_unusual


def search_steps(snapshot: Snapshot, queries: Queries, collector: Collector) -> list[Step] | None:
    """Give the steps that collect the nearest representatives of all the segments."""
    steps: list[Step] = [partial(_start, queries, snapshot.config.space.allows_nan, collector)]
    for segment in snapshot.segments:
        own = collector if segment.ids_are_positions else collector._replace(id_map=segment.id_map)
        more = segment.algorithm.steps(queries, own)
        if more is None:
            return None
        steps += more
    return steps


class PreparedSearch:
    """A search for the k nearest rows of up to so many queries, for one thread at a time."""

    def __init__(self, snapshot: Snapshot, k: int, max_queries: int) -> None:
        self._queries = np.zeros((max_queries, snapshot.config.n_features))
        collector = SearchRequest(min(k, snapshot.n_distinct)).collector(max_queries)
        steps = search_steps(snapshot, read_only(self._queries.view()), collector)
        if steps is not None and snapshot.groups is not None:
            found = collector.distances, collector.rows
            collector = SearchRequest(k).collector(max_queries)
            steps.append(partial(add_members, *found, snapshot.groups, collector))
        self.is_possible = steps is not None
        self._chain = Chain(steps or [])
        self._distances = collector.distances[:, :k]
        self._ids = collector.rows[:, :k]

    def run(self, queries: NDArray[Any], n_queries: int) -> tuple[Floats, Ids] | None:
        """Search for real queries of the index's width."""
        if n_queries == len(self._queries):  # Slices would take a third of a short search's time.
            self._queries[...] = queries
            distances, ids = self._distances, self._ids
        else:
            self._queries[:n_queries] = queries
            distances, ids = self._distances[:n_queries], self._ids[:n_queries]
        if self._chain.run(n_queries):
            return None
        return distances.copy(), ids.copy()


class PreparedSearches:
    """The prepared searches of a snapshot. A thread takes one that is idle, or makes another."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._n_calls = 0
        self._idle: dict[tuple[int, int], list[PreparedSearch]] = {}
        config = snapshot.config
        # A user's function is left to the general path, which passes its exceptions on.
        self._is_possible = not (config.is_sparse or isinstance(config.space, FunctionSpace))
        self._min_block = min((one.algorithm.min_block for one in snapshot.segments), default=1)

    def nearest(self, queries: NDArray[Any], k: int) -> tuple[Floats, Ids] | None:
        """Search for a matrix of real queries of the index's width, and any integer k."""
        n_queries = len(queries)
        if n_queries > self._min_block:
            return self._nearest_on_threads(queries, k)
        return self._nearest_here(queries, k)

    def _nearest_here(self, queries: NDArray[Any], k: int) -> tuple[Floats, Ids] | None:
        n_queries = len(queries)
        size = k, n_queries if n_queries < 3 else 1 << (n_queries - 1).bit_length()
        try:
            idle = self._idle[size]
            search = idle.pop()
        except LookupError:
            if not self._is_worth_preparing(*size):
                return None
            search = PreparedSearch(self._snapshot, *size)
            if not search.is_possible:
                self._is_possible = False
                return None
            if len(self._idle) >= _MAX_SIZES:
                self._idle = {}
            idle = self._idle.setdefault(size, [])
        found = search.run(queries, n_queries)
        idle.append(search)
        return found

    def _nearest_on_threads(self, queries: NDArray[Any], k: int) -> tuple[Floats, Ids] | None:
        if not self._is_worth_preparing(k, len(queries)):
            return None
        n_jobs = self._snapshot.config.params.n_jobs
        blocks = balanced_blocks(len(queries), self._min_block, MAX_PREPARED_QUERIES, n_jobs)
        parts = map_each(lambda block: self._nearest_here(queries[block], k), blocks, n_jobs)
        found = [part for part in parts if part is not None]
        if len(found) < len(parts):
            return None
        distances, ids = map(np.concatenate, zip(*found, strict=True))
        return distances, ids

    def _is_worth_preparing(self, k: int, n_queries: int) -> bool:
        snapshot = self._snapshot
        self._n_calls += 1
        return (
            self._is_possible
            and self._n_calls > CALLS_BEFORE_PREPARING
            and 0 < k <= min(MAX_SORTED_LIST, snapshot.n_rows)
            and 0 < n_queries <= MAX_PREPARED_QUERIES
            and n_queries * (snapshot.config.n_features + k) <= _MAX_BUFFER_VALUES
        )
