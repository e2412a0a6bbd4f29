"""An ensemble: a weighted average of k-NN models, with the calibration of that average.

The models that use the same embedding form one *member*, and share one search.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Floats, Ids, Positions
from nearkin._utils.threads import balanced_blocks, map_each
from nearkin.auto.allowed import EVERY_ROW, Allowed, AllowedSearch
from nearkin.auto.metric.embedding import Embedding
from nearkin.auto.one_query import OneQuerySearch
from nearkin.auto.uncertainty.conformal import ConformalScores, smooth
from nearkin.estimators.neighbors.base import training_set_of
from nearkin.estimators.neighbors.classifiers import KNeighborsClassifier
from nearkin.estimators.neighbors.regressors import KNeighborsRegressor
from nearkin.index import LeaveOneOutIds
from nearkin.predict.predict import PredictParams
from nearkin.predict.shared_search import SharedSearch
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.vote import TIE_TOLERANCE
from nearkin.storage.objects import stored
from nearkin.tables.containers import take_rows
from nearkin.tables.schema import Features, Schema
from nearkin.tables.table import FeatureRows

MemberModel = KNeighborsClassifier | KNeighborsRegressor

# How the variance of the target around a query is estimated, which scales its interval.
# Part of the model file format: a regressor's stored conformal scores were normalised with it.
LOCAL_VARIANCE_PARAMS = PredictParams(30, "gaussian", "mean", 1.0)
_MAX_SCORE = 1e120
_MIN_THREAD_ROWS = 256  # With fewer queries each, threads would mostly wait for the GIL.

Result = TypeVar("Result")


@stored
class TargetScaler(NamedTuple):
    """Standardises a regressor's targets, by their mean and standard deviation in training."""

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

    def bounded_scores(self, y: Floats) -> Floats:
        """Give standard scores whose squares cannot overflow, however wild a target is."""
        with np.errstate(over="ignore"):
            return self.standardize(y).clip(-_MAX_SCORE, _MAX_SCORE)

    def with_squares(self, y: Floats) -> Floats:
        """Give the two columns that a member learns: the target, and its squared standard score."""
        # Part of the model file format: the members store these two columns as their targets.
        return np.column_stack([y, self.bounded_scores(y) ** 2])

    def variances(self, means: Floats) -> Floats:
        """Give the variance E[z²] − E[z]² of the standard score, from means of `with_squares`."""
        return np.maximum(means[:, 1] - self.standardize(means[:, 0]) ** 2, 0)


class EncodedQueries(NamedTuple):
    """`Queries` whose rows have been encoded by the schema."""

    features: Features
    allowed: Allowed
    own_ids: Ids | None

    @property
    def n_rows(self) -> int:
        """The number of queries."""
        return self.features.n_rows

    def take(self, rows: Positions | slice) -> "EncodedQueries":
        """Select queries."""
        own_ids = None if self.own_ids is None else self.own_ids[rows]
        return EncodedQueries(self.features.take(rows), self.allowed.take(rows), own_ids)


class Queries(NamedTuple):
    """The rows to predict, and the learned rows that each may be predicted from."""

    rows: FeatureRows  # As `Schema.align_columns` gives them.
    allowed: Allowed
    # If the queries are learned rows, their ids. Each is then left out of its own search.
    own_ids: Ids | None = None

    @property
    def n_rows(self) -> int:
        """The number of queries."""
        return int(self.rows.shape[0])

    def take(self, positions: Positions) -> "Queries":
        """Select queries by ascending positions."""
        if len(positions) == self.n_rows:
            return self
        own_ids = None if self.own_ids is None else self.own_ids[positions]
        return Queries(take_rows(self.rows, positions), self.allowed.take(positions), own_ids)

    def encoded(self, schema: Schema) -> EncodedQueries:
        """Encode the rows."""
        return EncodedQueries(schema.encode(self.rows), self.allowed, self.own_ids)


def shared_search(
    training_set: TrainingSet,
    queries: CheckedRows,
    all_params: Sequence[PredictParams],
    left_out: LeaveOneOutIds | None = None,
) -> SharedSearch:
    """Search as every Auto model does: k is capped at the rows, and ties go to the nearer class."""
    max_k = training_set.weighted_rows.n_rows - (0 if left_out is None else 1)
    if max_k < 1:
        raise ValueError("Every row has been forgotten or has no weight; learn some rows first.")
    all_params = [
        PredictParams(min(k, max_k), weights, aggregate, ridge, tie_break="nearest")
        for k, weights, aggregate, ridge, *_ in all_params
    ]
    checked = training_set.index.validate(queries)
    if left_out is None and not training_set.index.is_sparse and checked.shape[0] == 1:
        return OneQuerySearch(training_set, checked, all_params)
    return SharedSearch(training_set, checked, all_params, left_out)


class EnsembleMember(NamedTuple):
    """The k-NN models of an ensemble that have the same embedding."""

    embedding: Embedding
    model: MemberModel  # It holds the embedded rows. Its own k, weights and aggregate are not used.
    all_params: list[PredictParams]
    weights: list[float]  # Of each of `all_params`. They sum to 1 over an ensemble's members.

    def search(self, queries: EncodedQueries, *extra_params: PredictParams) -> SharedSearch:
        """Search once for the member's sets of parameters, and any extra ones after them."""
        features, allowed, own_ids = queries
        training_set = training_set_of(self.model)
        points = self.embedding.transform(features)
        search = shared_search(training_set, points, [*self.all_params, *extra_params])
        if allowed is not EVERY_ROW:
            points = training_set.index.validate(points)
            return AllowedSearch(training_set, points, search.all_params, allowed, own_ids)
        return search if own_ids is None else search.leaving_out(own_ids)

    def added(
        self, features: Features, targets: NDArray[Any], sample_weight: Floats, **fit_params: Any
    ) -> "EnsembleMember":
        """Give a member with more rows. `fit_params` go to the model's `partial_fit`."""
        model = copy.copy(self.model)
        rows = self.embedding.transform(features)
        model.partial_fit(rows, targets, sample_weight=sample_weight, **fit_params)
        return self._replace(model=model)

    def removed(self, ids: Ids) -> "EnsembleMember":
        """Give a member without some rows."""
        return self._replace(model=copy.copy(self.model).forget(ids))


class Ensemble(NamedTuple):
    """A weighted average of k-NN models, tuned and calibrated for the queries of one case.

    It is immutable. An edit copies each member's model before it changes it.
    """

    members: list[EnsembleMember]  # By descending total weight. The first is the *main* member.
    conformal_scores: ConformalScores

    @property
    def embedding(self) -> Embedding:
        """The main member's embedding, by which distances are reported."""
        return self.members[0].embedding

    @property
    def training_set(self) -> TrainingSet:
        """The main member's training set."""
        return training_set_of(self.members[0].model)

    def _on_threads(
        self, answer: Callable[[EncodedQueries], Result], queries: EncodedQueries
    ) -> list[Result]:
        """Answer a part of the queries on each thread. Only half of that work is searching."""
        if queries.n_rows <= _MIN_THREAD_ROWS:
            return [answer(queries)]
        n_jobs = self.training_set.index.params.n_jobs
        parts = balanced_blocks(queries.n_rows, _MIN_THREAD_ROWS, queries.n_rows, n_jobs)
        return map_each(lambda part: answer(queries.take(part)), parts, n_jobs)

    def values(self, queries: EncodedQueries, needs_local_means: bool) -> tuple[Floats, Floats]:
        """Give a regressor's predictions, and the local means of `TargetScaler.with_squares`.

        The local means come from the main member's search. They are 0 unless they are needed.
        """
        by_part = self._on_threads(lambda part: self._values(part, needs_local_means), queries)
        values, local_means = map(np.concatenate, zip(*by_part, strict=True))
        return values, local_means

    def _values(self, queries: EncodedQueries, needs_local_means: bool) -> tuple[Floats, Floats]:
        values = np.zeros(queries.n_rows)
        local_means = np.zeros((queries.n_rows, 2))
        for member in self.members:
            if needs_local_means and member is self.members[0]:
                search = member.search(queries, LOCAL_VARIANCE_PARAMS)
                *all_means, local_means = map(search.values, search.all_params)
            else:
                search = member.search(queries)
                all_means = list(map(search.values, search.all_params))
            weighted = zip(member.weights, all_means, strict=True)
            values += sum(weight * means[:, 0] for weight, means in weighted)
        return values, local_means

    def probabilities(self, queries: EncodedQueries) -> Floats:
        """Give a classifier's probabilities: the averaged votes, smoothed towards the priors."""
        return np.concatenate(self._on_threads(self._probabilities, queries))

    def _probabilities(self, queries: EncodedQueries) -> Floats:
        priors = self.training_set.class_priors(0)
        totals = np.zeros((queries.n_rows, len(priors)))
        first_winners = None
        for member in self.members:
            search = member.search(queries)
            for weight, params in zip(member.weights, search.all_params, strict=True):
                (votes,) = search.probabilities(params)
                if first_winners is None:
                    first_winners = votes.argmax(axis=1)
                totals += weight * votes
        probabilities = smooth(totals, priors, self.conformal_scores.smoothing)
        # The first model has already broken its own ties, in favour of the nearer class.
        assert first_winners is not None
        _break_ties(probabilities, first_winners)
        return probabilities


def _break_ties(probabilities: Floats, preferred: Positions) -> None:
    """Make `argmax` pick the right class where classes tie, by adding one last bit to it.

    That is the row's `preferred` class if it is among the tied ones, and otherwise the first.
    """
    rows = np.arange(len(probabilities))
    highest = probabilities.max(axis=1)
    is_highest = probabilities >= highest[:, None] * (1 - TIE_TOLERANCE)
    winners = np.where(is_highest[rows, preferred], preferred, is_highest.argmax(axis=1))
    has_tie = is_highest.sum(axis=1) > 1
    probabilities[rows, winners] = np.where(has_tie, np.nextafter(highest, 2), highest)
