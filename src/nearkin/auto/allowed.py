"""Predicting each query from only the rows that `allow` lets it find."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import CheckedRows, Floats, Ids, Positions
from nearkin._utils.threads import cached_property
from nearkin.explain.neighbor_weights import capped
from nearkin.index import Filter, FilterFactory, FrozenIndex, NoFilter, filter_factory
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.predict import PredictParams, predict
from nearkin.predict.shared_search import SharedSearch
from nearkin.predict.training_set import TrainingSet


class Allowed(NamedTuple):
    """The checked `allow` of a call, for some of its queries. It fits every member's index."""

    factory: FilterFactory
    queries: Positions  # The position of each query in the call.

    @classmethod
    def of(cls, allow: Any, index: FrozenIndex, n_queries: int) -> "Allowed":
        """Check the user's `allow`, which takes the forms that `Index.search` does."""
        if allow is None:
            return EVERY_ROW
        return cls(filter_factory(index, n_queries, allow), np.arange(n_queries))

    def take(self, positions: Positions | slice) -> "Allowed":
        """Narrow to some of the queries."""
        return self if self is EVERY_ROW else self._replace(queries=self.queries[positions])

    def filter(self, index: FrozenIndex) -> Filter:
        """Give the filter with which these queries search a member's index."""
        return self.factory(index, self.queries)


EVERY_ROW = Allowed(lambda index, _: NoFilter(index), np.empty(0, np.intp))


class AllowedSearch(SharedSearch):
    """A search in which each query gets what a training set of only its allowed rows would give.

    A query that may find fewer than k rows is predicted from all of them. It belongs to one call.
    """

    def __init__(
        self,
        training_set: TrainingSet,
        queries: CheckedRows,
        all_params: Sequence[PredictParams],
        allowed: Allowed,
        own_ids: Ids | None,
    ) -> None:
        super().__init__(training_set, queries, all_params)
        self._allowed = allowed
        self._own_ids = own_ids

    @cached_property
    def batches(self) -> list[NeighborBatch]:
        whole, queries = self.training_set, self._queries
        narrowed_to = cache(whole.narrowed_to)
        allowed = self._allowed.filter(whole.weighted_rows)
        is_answered = np.zeros(self.n_queries, bool)
        batches = []
        for found, k, index in allowed.neighborhoods(queries, self._k, self._own_ids):
            is_answered[found.queries] = True
            batch = narrowed_to(index).batch(found, k, queries)
            batches.append(replace(batch, class_weights=whole.class_weights))
        if not is_answered.all():
            raise ValueError(
                f"allow leaves query {self._allowed.queries[is_answered.argmin()]} no row to be "
                "predicted from; allow it some rows, or leave that query out."
            )
        return batches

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
