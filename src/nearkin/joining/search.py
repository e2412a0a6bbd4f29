"""The search of a join: each query's nearest rows, under `same` and `max_distance`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import Floats, Ids, Mask, Positions
from nearkin._utils.threads import blocks, cached_property
from nearkin.index import Index, search_flat
from nearkin.joining.distances import Points
from nearkin.joining.keys import NO_TAG

UNMATCHED = -1
FEW_ROWS = 8  # The nearest rows of each query that limits, clusters and assignments start from.

_BLOCK_RESULTS = 1 << 18  # Pairs that are searched for at once, which bounds the memory.
# Under a limit on the distance, few of a large k may be needed, so k grows by steps.
_K_GROWTH = 8


class Matches(NamedTuple):
    """Pairs of a query and a row, by query and then by distance and row."""

    queries: Positions
    rows: Positions  # A query without a match is there once, with `UNMATCHED`.
    distances: Floats

    @classmethod
    def merged(cls, parts: list["Matches"]) -> "Matches":
        """Concatenate parts that have no query in common, and sort them by query."""
        nothing = cls(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))
        whole = cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))
        return whole.take(np.argsort(whole.queries, kind="stable"))

    @classmethod
    def sorted(cls, queries: Positions, rows: Positions, distances: Floats) -> "Matches":
        """Put pairs in order."""
        return cls(queries, rows, distances).take(np.lexsort((rows, distances, queries)))

    def with_unmatched(self, block: slice) -> "Matches":
        """Add each query of a block that has no pair."""
        is_unmatched = np.ones(block.stop - block.start, bool)
        is_unmatched[self.queries - block.start] = False
        queries = block.start + np.flatnonzero(is_unmatched)
        blank = Matches(queries, np.full(len(queries), UNMATCHED), np.full(len(queries), np.nan))
        return Matches.merged([self, blank])

    def split(self, size: int) -> list["Matches"]:
        """Split between queries, into parts of about `size` pairs."""
        starts = np.unique(np.searchsorted(self.queries, self.queries[:: max(size, 1)])).tolist()
        return [self.take(slice(*run)) for run in pairwise([*starts, None])]

    def take(self, selection: Any) -> "Matches":
        """Select pairs."""
        return Matches(*(values[selection] for values in self))

    def ranks(self) -> Positions:
        """Number each query's pairs from 1."""
        positions = np.arange(len(self.queries))
        is_first = np.diff(self.queries, prepend=-1) != 0
        return positions - np.maximum.accumulate(positions * is_first) + 1

    def at_rank(self, rank: int, n_queries: int, missing: float) -> Floats:
        """Give each query's distance of one rank, or `missing` if it has fewer pairs."""
        result = np.full(n_queries, missing)
        found = self.take(self.ranks() == rank)
        result[found.queries] = found.distances
        return result


class Search(ABC):
    """Finds the nearest rows for one table of queries. It belongs to one call of a join."""

    n_queries: int
    n_rows: int
    is_self_join: bool
    farthest = np.inf  # No two rows with anything in common are further apart.
    is_exact = True  # Whether `nearest` never misses a row.
    n_few = FEW_ROWS  # Asking for fewer rows than this saves little time.

    @abstractmethod
    def nearest(self, queries: Positions, k: int, allow: Mask | None = None) -> Matches:
        """Give the k nearest rows of ascending queries, or all that they can match if fewer.

        `allow` marks the only rows to consider.
        """

    @abstractmethod
    def between(self, queries: Positions, rows: Positions) -> Floats:
        """Measure distinct pairs of a self-join."""

    def swapped(self) -> "Search | None":
        """Give the search of the queries by the rows, if it has the same distances."""
        return None

    def in_blocks(self, queries: Positions, k: int) -> Iterator[Matches]:
        """Call `nearest` on as many queries at a time as keeps the memory bounded."""
        for block in blocks(len(queries), 1 + _BLOCK_RESULTS // (k + 1)):
            yield self.nearest(queries[block], k)

    @cached_property
    def few_nearest(self) -> Matches:
        """The `n_few` nearest rows of every query."""
        return Matches.merged(list(self.in_blocks(np.arange(self.n_queries), self.n_few)))

    def within(self, k: int, limit: float) -> Iterator[Matches]:
        """Yield up to k matches of every query, for a block of queries at a time."""
        k = min(k, self.n_rows)
        first_k = k if limit == np.inf else min(k, self.n_few)
        for block in blocks(self.n_queries, 1 + _BLOCK_RESULTS // (first_k + 1)):
            parts = self._within(np.arange(block.start, block.stop), first_k, k, limit)
            yield Matches.merged(list(parts)).with_unmatched(block)

    def _within(self, queries: Positions, k: int, max_k: int, limit: float) -> Iterator[Matches]:
        for found in self.in_blocks(queries, k):
            is_kept = found.distances <= limit
            if k < max_k:
                unfinished = found.queries[is_kept & (found.ranks() == k)]
                is_kept &= ~np.isin(found.queries, unfinished)
                yield from self._within(unfinished, min(k * _K_GROWTH, max_k), max_k, limit)
            yield found.take(is_kept)


def usable_rows(n_rows: int, is_empty: Mask | None, tags: Ids | None) -> Positions:
    """List the rows that have something to compare, and a tag if tags must be equal."""
    is_usable = np.ones(n_rows, bool) if tags is None else tags != NO_TAG
    return np.flatnonzero(is_usable if is_empty is None else is_usable & ~is_empty)


class RowIndex:
    """An `Index` of the rows that can be matched. It is built when it is first searched."""

    def __init__(
        self, points: Points, tags: Ids | None, metric: str, metric_params: Any, n_jobs: int | None
    ) -> None:
        self.points, self.tags = points, tags
        self._metric, self._metric_params, self._n_jobs = metric, metric_params, n_jobs
        self.usable = usable_rows(points.rows.shape[0], points.is_empty, tags)

    @cached_property
    def _index(self) -> Index:
        rows = self.points.rows
        return Index(
            rows if len(self.usable) == rows.shape[0] else rows[self.usable],
            self._metric,
            self._metric_params,
            n_jobs=self._n_jobs,
            copy=False,  # A file's rows then stay on disk.
            tags=None if self.tags is None else self.tags[self.usable],
        )

    @cached_property
    def skipping_gaps(self) -> "RowIndex":
        """The same rows, for Euclidean queries that have gaps."""
        return RowIndex(self.points, self.tags, "nan_euclidean", None, self._n_jobs)

    def with_rows(self, points: Points, tags: Ids | None) -> "RowIndex":
        """Give an index of other rows, under the same metric."""
        return RowIndex(points, tags, self._metric, self._metric_params, self._n_jobs)

    def nearest(
        self,
        rows: Any,
        tags: Ids | None,
        queries: Positions,
        k: int,
        is_self_join: bool,
        allow: Mask | None,
    ) -> Matches:
        """Search for some of `rows`, which must be usable. In a self-join, none finds itself."""
        allow = None if allow is None else allow[self.usable]
        n_asked = min(k + is_self_join, len(self.usable) if allow is None else int(allow.sum()))
        if not n_asked or not len(queries):
            return Matches.merged([])
        if tags is None:
            distances, ids = self._index.search(rows[queries], n_asked, allow)
            queries, distances, ids = np.repeat(queries, n_asked), distances.ravel(), ids.ravel()
        else:
            starts, distances, ids = search_flat(
                self._index, rows[queries], n_asked, allow, tags[queries]
            )
            queries = np.repeat(queries, np.diff(starts))
        found = Matches(queries, self.usable[ids], distances)
        if is_self_join:
            found = found.take(found.rows != found.queries)
            found = found.take(found.ranks() <= k)
        # Rows are infinitely far apart if they have no column in common.
        return found.take(found.distances < np.inf)

    def between(self, query_rows: Any, queries: Positions, rows: Positions) -> Floats:
        """Measure distinct pairs of one of `query_rows` and a usable row."""
        if self._metric == "euclidean" and isinstance(query_rows, np.ndarray):
            # A filter for each query costs microseconds, which the default metric can do without.
            differences = np.subtract(query_rows[queries], self.points.rows[rows], dtype=float)
            return np.sqrt(np.einsum("ij,ij->i", differences, differences))
        asked, owners, counts = np.unique(queries, return_inverse=True, return_counts=True)
        positions, distances = np.searchsorted(self.usable, rows), np.empty(len(rows))
        entries = np.ones(len(rows), bool), (owners, positions)
        allow = sparse.csr_array(entries, (len(asked), len(self.usable)))
        _, measured, ids = search_flat(self._index, query_rows[asked], int(counts.max()), allow)
        by_row = np.argsort(np.sort(owners) * len(self.usable) + ids)
        distances[np.argsort(owners * len(self.usable) + positions)] = measured[by_row]
        return distances


class MetricSearch(Search):
    """An exact search, under a metric of `Index`."""

    def __init__(
        self, index: RowIndex, queries: Points, tags: Ids | None, is_self_join: bool
    ) -> None:
        self._index, self._points, self._tags = index, queries, tags
        self.n_queries, self.n_rows = queries.rows.shape[0], index.points.rows.shape[0]
        self.is_self_join = is_self_join
        self._is_usable = np.zeros(self.n_queries, bool)
        self._is_usable[usable_rows(self.n_queries, queries.is_empty, tags)] = True
        self._has_gaps = np.zeros(self.n_queries, bool)
        if queries.gaps is not None:
            self._has_gaps = queries.gaps.scales < 1
        if queries.farthest is not None:
            self.farthest = queries.farthest

    def _expected(self, queries: Positions, distances: Floats) -> Floats:
        """Turn the nan_euclidean distances of queries with gaps into expected Euclidean ones."""
        gaps = self._points.gaps
        assert gaps is not None
        return np.hypot(distances * gaps.scales[queries], gaps.offsets[queries])

    def nearest(self, queries: Positions, k: int, allow: Mask | None = None) -> Matches:
        queries = queries[self._is_usable[queries]]
        has_gaps, rows = self._has_gaps[queries], self._points.rows
        found = self._index.nearest(
            rows, self._tags, queries[~has_gaps], k, self.is_self_join, allow
        )
        if has_gaps.any():
            rest = self._index.skipping_gaps.nearest(
                rows, self._tags, queries[has_gaps], k, self.is_self_join, allow
            )
            rest = rest._replace(distances=self._expected(rest.queries, rest.distances))
            found = Matches.merged([found, rest])
        return found if self.farthest == np.inf else found.take(found.distances < self.farthest)

    def between(self, queries: Positions, rows: Positions) -> Floats:
        distances, has_gaps = np.empty(len(queries)), self._has_gaps[queries]
        if not has_gaps.all():
            pairs = queries[~has_gaps], rows[~has_gaps]
            distances[~has_gaps] = self._index.between(self._points.rows, *pairs)
        if has_gaps.any():
            pairs = queries[has_gaps], rows[has_gaps]
            measured = self._index.skipping_gaps.between(self._points.rows, *pairs)
            distances[has_gaps] = self._expected(queries[has_gaps], measured)
        return distances

    def swapped(self) -> "Search | None":
        if self._has_gaps.any():
            return None
        index = self._index.with_rows(self._points, self._tags)
        return MetricSearch(index, self._index.points, self._index.tags, is_self_join=False)
