"""How a predictor gets its ballots: from the k nearest rows, or from those within a radius."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags

from nearkin._utils.arrays import Floats
from nearkin.estimators.base import OnlineMixin, edit_lock
from nearkin.estimators.neighbors_mixins import KNeighborsMixin, RadiusNeighborsMixin, checked_k
from nearkin.estimators.reasons import Reasoning
from nearkin.explain.attribution import FAR_OUT, remoteness
from nearkin.explain.explain_plain import explain_plain
from nearkin.explain.explanation import Explanations
from nearkin.index.ties import (
    LeaveOneOutIds,
    Neighborhoods,
    nearest_neighborhoods,
    radius_neighborhoods,
)
from nearkin.index.validation import checked_radii
from nearkin.predict.group_totals import GroupTotals, NeighborTargets
from nearkin.predict.local_linear import Surroundings, check_linear
from nearkin.predict.online import OnlineBuffer
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.vote import ClassWeights
from nearkin.predict.weights import (
    Weights,
    check_weights,
    nearest_shares,
    needs_width,
    radius_shares,
)

WEIGHTS_PARAMETER = """weights : str or callable, default="uniform"
        ``"uniform"``, ``"distance"`` (1/d), ``"distance_squared"`` (1/d²), ``"triangular"``,
        ``"epanechnikov"``, ``"tricube"``, ``"gaussian"``, ``"rank"``, or a function from an array
        of sorted distances to an array of weights."""

RIDGE_PARAMETER = """ridge : float, default=0.3
        The penalty on the slopes of ``aggregate="linear"``, whatever the units of the data."""


class Batch(NamedTuple):
    """All that decides the answers of some queries."""

    queries: slice | NDArray[np.intp]  # Positions among all the queries.
    outputs: list[tuple[NeighborTargets, GroupTotals]]
    class_factors: list[ClassWeights]


class Predictor(Reasoning, OnlineMixin):
    """An estimator whose answer is made from its neighbours' targets."""

    weights: Weights
    aggregate: str
    ridge: float
    _AGGREGATES: tuple[str, ...]

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._check_rule()

    def _check_rule(self) -> None:
        """Check the parameters that may be changed between a fit and a prediction."""
        check_weights(self.weights)
        if not isinstance(self.aggregate, str) or self.aggregate not in self._AGGREGATES:
            raise ValueError(
                f"aggregate must be one of {', '.join(self._AGGREGATES)}; got {self.aggregate!r}."
            )

    def _attributes(self, memory: TrainingSet) -> dict[str, Any]:
        if self.aggregate == "linear":
            check_linear(memory.snapshot, self.ridge)
        return super()._attributes(memory)

    def _streamed(self, X: Any, as_probabilities: bool = False) -> Any:
        """Give the prediction for one row, if a stream can."""
        return None

    def _search(
        self, memory: TrainingSet, queries: Any, selves: LeaveOneOutIds | None
    ) -> Iterator[Neighborhoods]:
        raise NotImplementedError

    def _shares(self, neighbors: Neighborhoods) -> Floats:
        """Give the share of each row of each entry."""
        raise NotImplementedError

    def _batch(self, around: Surroundings, neighbors: Neighborhoods) -> Batch:
        """Weigh `neighbors`, which are those of `around` or the nearest of them."""
        memory, shares = around.memory, self._shares(neighbors)
        if self.aggregate == "linear":
            check_linear(memory.snapshot, self.ridge)
            shares = around.tilted(shares, self.ridge)
        return Batch(neighbors.queries, memory.ballots(neighbors, shares), around.class_factors())

    def _surroundings(self, memory: TrainingSet, X: Any) -> tuple[int, Iterator[Surroundings]]:
        queries, selves = self._queries(memory, X)
        found = self._search(memory, queries, selves)
        return queries.shape[0], (Surroundings(memory, queries, selves, some) for some in found)

    def _batches(self, memory: TrainingSet, X: Any) -> tuple[int, Iterator[Batch]]:
        """Give the number of queries, and their ballots."""
        self._check_rule()
        n_queries, found = self._surroundings(memory, X)
        return n_queries, (self._batch(around, around.neighbors) for around in found)

    def _answers(self, batch: Batch, output: int) -> Floats:
        """Give each query's amount or class number, or NaN if it has no neighbour."""
        raise NotImplementedError

    def _all_answers(self, memory: TrainingSet, X: Any) -> Floats:
        n_queries, batches = self._batches(memory, X)
        answers = np.empty((n_queries, memory.n_outputs))
        answers[:] = np.nan
        for batch in batches:
            for output in range(memory.n_outputs):
                answers[batch.queries, output] = self._answers(batch, output)
        return answers

    def _explain(self, X: Any, output: int) -> Explanations:
        return explain_plain(self, X, output)

    def _far_out(self, X: Any) -> NDArray[np.bool_]:
        if X is None:
            raise ValueError("This takes rows to compare with the fitted ones, and not None.")
        memory = self._fitted()
        return remoteness(memory, self._queries(memory, X)[0]) > FAR_OUT

    def _training_data(self) -> tuple[Any, NDArray[Any]]:
        memory = self._fitted()
        targets = memory.given_targets()
        return memory.snapshot.rows(), targets if memory.is_2d else targets[:, 0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.sparse = self.aggregate != "linear"
        return tags


class NearestPredictor(KNeighborsMixin, Predictor):
    """A predictor on the k nearest rows, and on all that tie with the k-th."""

    def _rule(self) -> tuple[Any, ...]:
        tie_break = vars(self).get("tie_break")
        return self.n_neighbors, self.weights, self.aggregate, tie_break, self.window

    def _stream(self) -> OnlineBuffer | None:
        held = vars(self).get("_memory")
        return held if type(held) is OnlineBuffer and held.rule == self._rule() else None

    def _streamed(self, X: Any, as_probabilities: bool = False) -> Any:
        stream = self._stream()
        return None if stream is None else stream.answer(X, as_probabilities)

    def _partial_fit(
        self, X: Any, y: Any, sample_weight: ArrayLike | None, classes: Any = None
    ) -> Self:
        with edit_lock(self):
            stream = self._stream() if sample_weight is None else None
            if stream and (classes is None or stream.has_declared(classes)) and stream.learn(X, y):
                self.n_samples_fit_ = stream.n_rows
                return self
            is_first = "_memory" not in vars(self)
            self._check_parameters()
            super()._partial_fit(X, y, sample_weight, classes)
            is_single = type(X) in (list, np.ndarray) and len(X) == 1 and sample_weight is None
            is_plain = is_single and not is_first and not hasattr(self, "feature_names_in_")
            if is_plain and OnlineBuffer.suits(self._fitted(), self._rule()):
                self._memory = OnlineBuffer(self._fitted(), self._rule())
        return self

    def _search(
        self, memory: TrainingSet, queries: Any, selves: LeaveOneOutIds | None
    ) -> Iterator[Neighborhoods]:
        k = checked_k(self.n_neighbors, memory, queries.shape[0], selves is not None)
        return nearest_neighborhoods(memory.voters, queries, k, needs_width(self.weights), selves)

    def _shares(self, neighbors: Neighborhoods) -> Floats:
        return nearest_shares(self.weights, neighbors, int(self.n_neighbors))


class RadiusPredictor(RadiusNeighborsMixin, Predictor):
    """A predictor on the rows within a radius."""

    def _search(
        self, memory: TrainingSet, queries: Any, selves: LeaveOneOutIds | None
    ) -> Iterator[Neighborhoods]:
        radii = checked_radii(self.radius, queries.shape[0])
        if memory.voters.n_rows:
            yield from radius_neighborhoods(memory.voters, queries, radii, selves)

    def _shares(self, neighbors: Neighborhoods) -> Floats:
        radii = checked_radii(self.radius, len(neighbors.counts))
        return radius_shares(self.weights, neighbors, radii)
