"""What every filter offers, and the filter that allows all rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import CheckedRows, Floats, Ids, Positions
from nearkin.algorithms.collector import NO_ROW
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.search.nearest import without_own_rows
from nearkin.index.search.radius import RadiusResult
from nearkin.index.search.ties import Neighborhoods


class FilteredNeighborhoods(NamedTuple):
    """The neighbourhoods of some queries under a filter."""

    neighborhoods: Neighborhoods
    k: int  # Lower than the k that was asked for, if these queries may find fewer rows.
    searched: FrozenIndex  # The index whose duplicate sets the entries refer to.


class Filter(ABC):
    """The rows of an index that each query of a call may find, and the searches among them.

    Queries come from the index's `validate`. A query never finds the row of its entry in `own_ids`.
    """

    @abstractmethod
    def counts(self, n_queries: int) -> Ids:
        """Give the number of rows that each query may find."""

    @abstractmethod
    def check_enough_rows(self, k: int) -> None:
        """Raise if a query may find fewer than k rows."""

    @abstractmethod
    def _nearest(self, queries: CheckedRows, k: int) -> tuple[Floats, Ids]:
        """Do what `nearest` does where no row is left out."""

    def nearest(
        self, queries: CheckedRows, k: int, own_ids: Ids | None = None
    ) -> tuple[Floats, Ids]:
        """Give the distances and ids of each query's k nearest allowed rows.

        A query that may find fewer rows is padded with infinity and `NO_ROW`.
        """
        if own_ids is None:
            return self._nearest(queries, k)
        return without_own_rows(*self._nearest(queries, k + 1), own_ids)

    def try_nearest(self, queries: CheckedRows, k: int) -> tuple[Floats, Ids] | None:
        """Do what `FrozenIndex.try_nearest` does, if this filter has a fast path."""
        return None

    @abstractmethod
    def within(self, queries: CheckedRows, radii: Floats) -> RadiusResult:
        """Give the allowed rows within each query's radius, sorted by distance and id."""

    @abstractmethod
    def neighborhoods(
        self, queries: CheckedRows, k: int, own_ids: Ids | None = None
    ) -> Iterator[FilteredNeighborhoods]:
        """Yield each query's k nearest allowed rows, with all that tie with the k-th.

        Every query comes once, with its next larger distance. One that may find no row is skipped.
        """


class UniformFilter(Filter):
    """A filter under which every query may find the same rows."""

    n_rows: int
    _which_rows = "allowed"  # How an error describes them.

    @abstractmethod
    def _index_for(self, n_queries: int) -> FrozenIndex:
        """Give an index of just the allowed rows, in which some queries are to be searched."""

    def _search(self, queries: CheckedRows, k: int) -> tuple[Floats, Ids]:
        """Find the k nearest rows, for a k from 1 to `n_rows`."""
        return self._index_for(queries.shape[0]).nearest(queries, k)

    def counts(self, n_queries: int) -> Ids:
        return np.full(n_queries, self.n_rows)

    def check_enough_rows(self, k: int) -> None:
        if self.n_rows < k:
            raise too_few_rows(k, self.n_rows, self._which_rows)

    def _nearest(self, queries: CheckedRows, k: int) -> tuple[Floats, Ids]:
        if k <= self.n_rows:
            return self._search(queries, k)
        distances, ids = padding(queries.shape[0], k)
        if self.n_rows:
            distances[:, : self.n_rows], ids[:, : self.n_rows] = self._search(queries, self.n_rows)
        return distances, ids

    def within(self, queries: CheckedRows, radii: Floats) -> RadiusResult:
        return self._index_for(len(radii)).within(queries, radii)

    def neighborhoods(
        self, queries: CheckedRows, k: int, own_ids: Ids | None = None
    ) -> Iterator[FilteredNeighborhoods]:
        index = self._index_for(queries.shape[0])
        counts, left_out = self.counts(queries.shape[0]), None
        if own_ids is not None:
            left_out = index.leave_one_out_ids(own_ids)
            counts -= left_out.representatives >= 0
        for capped_k, positions in queries_by_k(counts, k):
            own = None if left_out is None else left_out.part(positions)
            for found in index.neighborhoods(queries[positions], capped_k, True, own):
                placed = found._replace(queries=positions[found.queries])
                yield FilteredNeighborhoods(placed, capped_k, index)


class NoFilter(UniformFilter):
    """Every query may find every row of an index. Immutable."""

    _which_rows = "in the index"

    def __init__(self, index: FrozenIndex) -> None:
        self.n_rows = index.n_rows
        self._index = index

    def _index_for(self, n_queries: int) -> FrozenIndex:
        return self._index


def padding(n_queries: int, k: int) -> tuple[Floats, Ids]:
    """Give the distances and ids of queries that have found nothing yet."""
    return np.full((n_queries, k), np.inf), np.full((n_queries, k), NO_ROW)


def queries_by_k(counts: Ids, k: int) -> Iterator[tuple[int, Positions]]:
    """Cap k at the number of rows that each query may find, and yield the queries of each k > 0."""
    capped = np.minimum(counts, k)
    for one in np.unique(capped[capped > 0]).tolist():
        yield one, np.flatnonzero(capped == one)


def too_few_rows(k: int, count: int, which: str) -> ValueError:
    """Word the error for a k that is above the number of rows."""
    return ValueError(f"k={k} is more than the {count} rows {which}; lower k, or pass ragged=True.")
