"""The neighbour models of a blend: a plain estimator on each view, read under several rules."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nearkin._utils.arrays import Floats
from nearkin.auto.metric.embedding import Embedding
from nearkin.estimators.base import training_set_of
from nearkin.estimators.classifiers import KNeighborsClassifier
from nearkin.estimators.regressors import KNeighborsRegressor
from nearkin.index.ties import LeaveOneOutIds
from nearkin.predict.predict import PredictParams
from nearkin.predict.shared_search import SharedSearch
from nearkin.predict.training_set import TrainingSet
from nearkin.storage.objects import stored
from nearkin.tables.schema import Features

# How the scatter of the targets around a query is measured, which scales its interval.
LOCAL_VARIANCE_PARAMS = PredictParams(30, "gaussian", "mean", 1.0)


def shared_search(
    training_set: TrainingSet,
    queries: Any,
    all_params: Sequence[PredictParams],
    left_out: LeaveOneOutIds | None = None,
) -> SharedSearch:
    """Search as every Auto model does: k is capped at the rows, and ties go to the nearer class."""
    max_k = training_set.weighted_rows.n_rows - (0 if left_out is None else 1)
    if max_k < 1:
        raise ValueError("Every row has been forgotten or has no weight; learn some rows first.")
    all_params = [
        params._replace(n_neighbors=min(params.n_neighbors, max_k), tie_break="nearest")
        for params in all_params
    ]
    return SharedSearch(training_set, training_set.index.validate(queries), all_params, left_out)


def expected_targets(search: SharedSearch) -> Iterator[Floats]:
    """Yield the probabilities or the outputs under each of a search's sets of parameters."""
    return map(search.expected_targets, search.all_params)


@stored
class EnsembleMember(NamedTuple):
    """One view's rows, and the share of the blend that each of its rules has."""

    embedding: Embedding
    model: KNeighborsClassifier | KNeighborsRegressor
    all_params: list[PredictParams]
    shares: list[float]

    def search(self, features: Features, *extra: PredictParams) -> SharedSearch:
        """Search once for the member's sets of parameters, and any `extra` ones after them."""
        queries = self.embedding.coordinates(features)
        return shared_search(training_set_of(self.model), queries, [*self.all_params, *extra])
