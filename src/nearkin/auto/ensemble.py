"""A member of an ensemble: one embedding, searched once for several sets of parameters."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Ids
from nearkin.auto.allowed import EVERY_ROW, Allowed, AllowedSearch
from nearkin.auto.metric.embedding import Embedding
from nearkin.auto.tuning.cases import FAMILIAR
from nearkin.estimators.neighbors.base import training_set_of
from nearkin.estimators.neighbors.classifiers import KNeighborsClassifier
from nearkin.estimators.neighbors.regressors import KNeighborsRegressor
from nearkin.index import LeaveOneOutIds
from nearkin.predict.predict import PredictParams
from nearkin.predict.shared_search import SharedSearch
from nearkin.predict.training_set import TrainingSet
from nearkin.storage.objects import stored
from nearkin.tables.schema import Features

PlainModel = KNeighborsClassifier | KNeighborsRegressor

# How the variance of the target around a query is estimated, which scales its interval.
# Part of the model file format: a regressor's stored conformal scores were normalised with it.
LOCAL_VARIANCE_PARAMS = PredictParams(30, "gaussian", "mean", 1.0)


@stored
@dataclass(frozen=True)
class Softmax:
    """The weights exp(−sharpness × distance), under which a learned distance was trained."""

    sharpness: float

    def __call__(self, distances: Floats) -> Floats:
        return np.exp((distances[:, :1] - distances) * self.sharpness)

    def __str__(self) -> str:
        return f"softmax({self.sharpness:g})"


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


@stored
class EnsembleMember(NamedTuple):
    """The k-NN models of an ensemble that have the same embedding."""

    embedding: Embedding
    model: PlainModel  # It holds the embedded rows. Its own k, weights and aggregate are not used.
    all_params: list[PredictParams]
    weights: list[float]  # Of each of `all_params`. They sum to 1 over the members of a case.
    case: int = FAMILIAR  # Of the queries that it answers.

    def search(
        self, features: Features, allowed: Allowed, *extra_params: PredictParams
    ) -> SharedSearch:
        """Search once for the member's sets of parameters, and any extra ones after them.

        Queries do not find the rows of their `own_ids`.
        """
        training_set, own_ids = training_set_of(self.model), features.own_ids
        queries = self.embedding.transform(features)
        search = shared_search(training_set, queries, [*self.all_params, *extra_params])
        if allowed is not EVERY_ROW:
            queries = training_set.index.validate(queries)
            return AllowedSearch(training_set, queries, search.all_params, allowed, own_ids)
        return search if own_ids is None else search.leaving_out(own_ids)

    def added(
        self, features: Features, outputs: NDArray[Any], sample_weight: Floats, **fit_params: Any
    ) -> "EnsembleMember":
        """Give a member with more rows. `fit_params` go to the model's `partial_fit`."""
        model = copy.copy(self.model)
        rows = self.embedding.transform(features)
        model.partial_fit(rows, outputs, sample_weight=sample_weight, **fit_params)
        return self._replace(model=model)

    def removed(self, ids: Ids) -> "EnsembleMember":
        """Give a member without some rows."""
        return self._replace(model=copy.copy(self.model).forget(ids))


@stored
class TargetScaler(NamedTuple):
    """The mean and the standard deviation of the training targets."""

    center: float
    scale: float

    @classmethod
    def of(cls, y: Floats) -> "TargetScaler":
        """Fit to targets."""
        ordered = np.sort(y)  # So that rounding does not depend on row order.
        # Dividing by the largest magnitude first keeps the variance from overflowing.
        magnitude = float(np.abs(ordered).max()) or 1.0
        scaled = ordered / magnitude
        return cls(float(scaled.mean() * magnitude), float(scaled.std() * magnitude) or 1.0)

    def standardize(self, y: Floats) -> Floats:
        """Give the standard scores of targets."""
        return (y - self.center) / self.scale

    def outputs(self, y: Floats) -> Floats:
        """Give the two outputs that a member learns: the target, and its squared standard score."""
        # Part of the model file format: the members store these two columns as their targets.
        return np.column_stack([y, self.standardize(y) ** 2])

    def variances(self, means: Floats) -> Floats:
        """Give the variance of the standard score z, E[z²] − E[z]², from means of `outputs`."""
        return np.maximum(means[:, 1] - self.standardize(means[:, 0]) ** 2, 0)
