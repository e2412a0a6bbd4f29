"""Searching only the rows that `allow` lets each query find."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats, Ids, Positions
from nearkin.algorithms.collector import NO_ROW
from nearkin.explain.neighbor_weights import capped
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.filters.parse import resolve_filters
from nearkin.index.filters.per_query import QueryFilters
from nearkin.index.filters.plan import Plan, plan_for_matrix
from nearkin.index.labels import LabeledIndex
from nearkin.index.search.ties import LeaveOneOutIds, Neighborhoods, has_open_tie
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.predict import PredictParams, predict
from nearkin.predict.shared_search import SharedSearch
from nearkin.predict.training_set import TrainingSet

_SPARE_ROWS = 16  # Found beyond the k-th, so that few ties need a second search.


class Allowed(NamedTuple):
    """The rows that some queries of a call may find. With neither ids nor a matrix, all rows."""

    ids: Ids | None = None  # For all the queries.
    matrix: Any = None  # (query of the call, id)
    queries: Positions = np.empty(0, np.intp)  # The number of each query in the call.

    @classmethod
    def of(cls, allow: Any, index: FrozenIndex, n_queries: int) -> "Allowed":
        """Check the user's `allow`, which takes the forms that `Index.search` does."""
        if allow is None:
            return EVERY_ROW
        found = resolve_filters(LabeledIndex(index), n_queries, allow, None, lambda _, ids: ids)
        assert found is not None
        if not isinstance(found, Plan):
            return cls(found.ids, None, np.arange(n_queries))
        assert found.own is not None
        return cls(None, found.own.matrix, np.arange(n_queries))

    def take(self, positions: Positions | slice) -> "Allowed":
        """Narrow to some of the queries."""
        return self if self is EVERY_ROW else self._replace(queries=self.queries[positions])

    def filters(self, index: FrozenIndex) -> QueryFilters:
        """Give the matrix's rows for these queries."""
        return QueryFilters(index, self.matrix[self.queries])


EVERY_ROW = Allowed()


def nearest_rows(
    index: FrozenIndex, queries: Any, k: int, allowed: Allowed, own_ids: Ids | None
) -> tuple[Floats, Ids]:
    """Give each query's k nearest allowed rows other than its own, padded with `NO_ROW`."""
    size = k + (own_ids is not None)
    if allowed.matrix is not None:
        plan = plan_for_matrix(index, allowed.filters(index))
        distances, ids = plan.nearest(index, queries, size)
    else:
        if allowed.ids is not None:
            index = index.restricted(allowed.ids).exactly()
        shape = queries.shape[0], size
        distances, ids = np.full(shape, np.inf), np.full(shape, NO_ROW)
        if count := min(size, index.n_rows):
            distances[:, :count], ids[:, :count] = index.nearest(queries, count)
    if own_ids is None:
        return distances, ids
    others = np.argsort(ids == own_ids[:, None], axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, others, 1), np.take_along_axis(ids, others, 1)


class AllowedSearch(SharedSearch):
    """A search in which each query gets what a training set of only its allowed rows would give.

    The queries of a batch have as many rows to find, as far as k goes.
    """

    def __init__(
        self,
        training_set: TrainingSet,
        queries: Any,
        all_params: Sequence[PredictParams],
        allowed: Allowed,
        own_ids: Ids | None,
    ) -> None:
        super().__init__(training_set, queries, all_params)
        self._allowed = allowed
        self._own_ids = own_ids

    @cached_property
    def batches(self) -> list[NeighborBatch]:
        if self._allowed.ids is None:
            return list(self._under_own_filters())
        return list(self._among(self._allowed.ids, np.arange(self.n_queries)))

    def _by_k(self, positions: Positions, counts: Ids) -> Iterator[tuple[int, Positions]]:
        """Split queries by their k, given how many rows each may find."""
        if not counts.all():
            raise ValueError(
                f"allow leaves query {self._allowed.queries[positions[counts.argmin()]]} no row "
                "to be predicted from; allow it some rows, or leave that query out."
            )
        all_k = np.minimum(counts, self._k)
        for k in np.unique(all_k).tolist():
            yield k, np.flatnonzero(all_k == k)

    def _among(self, ids: Ids, positions: Positions) -> Iterator[NeighborBatch]:
        """Search one set of rows, for the queries at some positions."""
        whole = self.training_set
        index = whole.weighted_rows.restricted(ids).exactly()
        narrowed = replace(
            whole, index=index, class_weight=None, has_zero_weight=False, _last_totals=[]
        )
        counts = np.full(len(positions), index.n_rows)
        left_out = None
        if self._own_ids is not None:
            own_ids = self._own_ids[positions]
            is_held = index.holds(own_ids)
            representatives = np.full(len(positions), -1)
            slots = np.searchsorted(index.ids(), own_ids[is_held])
            representatives[is_held] = index.representatives()[slots]
            left_out = LeaveOneOutIds(own_ids, representatives)
            counts -= is_held
        for k, some in self._by_k(positions, counts):
            own = None if left_out is None else left_out.part(some)
            for found in index.neighborhoods(self._queries[positions[some]], k, True, own):
                placed = found._replace(queries=positions[some][found.queries])
                batch = narrowed.batch(placed, k, self._queries)
                yield replace(batch, class_weights=whole.class_weights)

    def _under_own_filters(self) -> Iterator[NeighborBatch]:
        index = self.training_set.weighted_rows
        size = self._k + _SPARE_ROWS
        distances, ids = nearest_rows(index, self._queries, size, self._allowed, self._own_ids)
        sizes = (ids != NO_ROW).astype(np.int64)
        counts = sizes.sum(axis=1)
        for k, some in self._by_k(np.arange(self.n_queries), counts):
            is_tied = has_open_tie(distances[some], ids[some], distances[some, k - 1])
            for query in some[is_tied, None]:
                yield from self._among(self._allowed.take(query).filters(index).ids_of(0), query)
            if len(done := some[~is_tied]):
                tables = distances[done], ids[done], sizes[done], counts[done]
                found = Neighborhoods(done, *tables, np.full(len(done), np.inf))
                yield self.training_set.batch(found.nearest(k), k, self._queries)

    def values(self, params: PredictParams) -> Floats:
        values = np.empty((self.n_queries, self.training_set.n_outputs))
        for batch in self.batches:
            own = predict(batch, capped(params, batch))
            values[batch.neighborhoods.queries] = np.column_stack(own)
        return values

    def probabilities(self, params: PredictParams) -> list[Floats]:
        result = [np.zeros((self.n_queries, count)) for count in self.training_set.n_classes]
        for batch in self.batches:
            predict(batch, capped(params, batch), result)
        return result
