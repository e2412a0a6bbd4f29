"""One search for the largest k, which then serves many sets of parameters."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats, Ids
from nearkin.index.search.ties import LeaveOneOutIds, Neighborhoods
from nearkin.predict.all_k import predict_many
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.predict import PredictParams, predict_probabilities, predict_values
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.weights import needs_bandwidth


class SharedSearch:
    """The neighbours of checked queries, enough for each of `all_params`.

    Each set of parameters gets exactly the predictions that a search of its own would give.
    """

    def __init__(
        self,
        training_set: TrainingSet,
        queries: Any,
        all_params: Sequence[PredictParams],
        left_out: LeaveOneOutIds | None = None,
    ) -> None:
        self.training_set = training_set
        self.all_params = all_params
        self.n_queries = int(queries.shape[0])
        self._queries = queries
        self._left_out = left_out
        self._k = max(params.n_neighbors for params in all_params)

    def leaving_out(self, ids: Ids) -> "SharedSearch":
        """Give the search in which each query does not find the row of its id. k is capped."""
        training_set = self.training_set
        max_k = training_set.weighted_rows.n_rows - 1
        if max_k < 1:
            raise ValueError("Leaving a row out takes two rows or more that have some weight.")
        all_params = [
            one._replace(n_neighbors=min(one.n_neighbors, max_k)) for one in self.all_params
        ]
        return SharedSearch(training_set, self._queries, all_params, training_set.left_out(ids))

    def neighborhoods(self) -> Iterator[Neighborhoods]:
        """Search, holding one batch of results at a time."""
        find_next = any(needs_bandwidth(params.weights) for params in self.all_params)
        index = self.training_set.weighted_rows
        return index.neighborhoods(self._queries, self._k, find_next, self._left_out)

    def batch(self, neighborhoods: Neighborhoods) -> NeighborBatch:
        """Look up the targets of any part of what `neighborhoods` gave."""
        return self.training_set.batch(neighborhoods, self._k, self._queries, self._left_out)

    @cached_property
    def batches(self) -> list[NeighborBatch]:
        """All the neighbours, which are searched for on first use and then kept."""
        return list(map(self.batch, self.neighborhoods()))

    def all_values(self) -> Floats:
        """Give the values or class numbers under all the parameters, as (query, params, output)."""
        values = np.empty((self.n_queries, len(self.all_params), self.training_set.n_outputs))
        for found in self.neighborhoods():
            values[found.queries] = predict_many(self.batch(found), self.all_params)
        return values

    def values(self, params: PredictParams) -> Floats:
        """Give the values or class numbers, with a column for each output."""
        return predict_values(self.batches, params, self.n_queries, self.training_set.n_outputs)

    def probabilities(self, params: PredictParams) -> list[Floats]:
        """Give the probabilities of each output."""
        n_classes = self.training_set.n_classes
        return predict_probabilities(self.batches, params, self.n_queries, n_classes)

    def expected_targets(self, params: PredictParams) -> Floats:
        """Give a regressor's values, or the probabilities of a classifier's first output."""
        return self.probabilities(params)[0] if self.training_set.classes else self.values(params)
