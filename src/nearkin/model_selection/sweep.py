"""What many rules would answer, from one search for the largest k."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.estimators.classifiers import KNeighborsClassifier
from nearkin.estimators.predictors import Batch, NearestPredictor
from nearkin.estimators.regressors import KNeighborsRegressor
from nearkin.index.ties import LeaveOneOutIds, nearest_neighborhoods
from nearkin.predict.all_k import running_means, running_votes
from nearkin.predict.local_linear import Surroundings
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.weights import DISTANCE_POWERS, Weights, needs_width
from nearkin.storage.objects import stored


@stored
class PredictParams(NamedTuple):
    """The parameters that turn a search's result into an answer."""

    n_neighbors: int
    weights: Weights
    aggregate: str
    ridge: float


class _Replay(NearestPredictor):
    """A fitted model that does not search again for the queries that a sweep has searched for."""

    _sweep: "Sweep"

    def _batches(self, memory: TrainingSet, X: Any) -> tuple[int, Iterator[Batch]]:
        if X is not self._sweep.token:
            return super()._batches(memory, X)
        return self._sweep.n_queries, map(self._narrowed, self._sweep.kept())

    def _narrowed(self, around: Surroundings) -> Batch:
        return self._batch(around, around.neighbors.nearest(self.n_neighbors))


class _ReplayClassifier(_Replay, KNeighborsClassifier):
    pass


class _ReplayRegressor(_Replay, KNeighborsRegressor):
    pass


class Sweep:
    """The neighbourhoods of checked queries under a fitted model, wide enough for some rules.

    A replayed model takes `token` for those queries. With `selves`, they leave themselves out.
    """

    def __init__(
        self,
        model: NearestPredictor,
        rules: Sequence[PredictParams],
        queries: Any,
        selves: LeaveOneOutIds | None,
        token: Any = None,
    ) -> None:
        self.memory, self.n_queries, self.token = model._fitted(), queries.shape[0], token
        self._model, self._rules, self._queries, self._selves = model, rules, queries, selves
        self._kept: list[Surroundings] = []

    def search(self) -> Iterator[Surroundings]:
        """Search, a batch at a time."""
        memory, queries, selves = self.memory, self._queries, self._selves
        k = max(rule.n_neighbors for rule in self._rules)
        find_next = any(needs_width(rule.weights) for rule in self._rules)
        for neighbors in nearest_neighborhoods(memory.voters, queries, k, find_next, selves):
            yield Surroundings(memory, queries, selves, neighbors)

    def kept(self) -> list[Surroundings]:
        """Give every batch, searching on the first call only."""
        self._kept = self._kept or list(self.search())
        return self._kept

    def replay(self, rule: PredictParams) -> Any:
        """Give the model as it would have been fitted under `rule`."""
        model = object.__new__(_ReplayClassifier if self.memory.classes else _ReplayRegressor)
        model.__dict__.update(self._model.__getstate__(), **rule._asdict(), _sweep=self)
        return model

    def answers(self, around: Surroundings) -> Floats:
        """Give a batch's amounts or class numbers, by query, rule and output."""
        neighbors, rules, outputs = around.neighbors, self._rules, range(self.memory.n_outputs)
        answers = np.empty((len(neighbors.counts), len(rules), len(outputs)))
        furthest = neighbors.distances[np.arange(len(answers)), neighbors.counts - 1]
        is_plain = (
            self.memory.voters.groups is None
            and not neighbors.has_everyone
            and neighbors.distances[:, 0].min() >= 0
            and furthest.max() < np.inf
        )
        running: dict[int, list[int]] = {}
        others = []
        for number in sorted(range(len(rules)), key=lambda number: rules[number].n_neighbors):
            _, weights, aggregate, _ = rules[number]
            is_named = not callable(weights) and weights in DISTANCE_POWERS
            if is_plain and is_named and aggregate in ("mean", "vote"):
                running.setdefault(DISTANCE_POWERS[weights], []).append(number)
            else:
                others.append(number)

        if running:
            self._fill_running(around, running, answers)
        for k, numbers in groupby(others, lambda number: rules[number].n_neighbors):
            nearest = neighbors.nearest(k)
            for number in numbers:
                model = self.replay(rules[number])
                batch = model._batch(around, nearest)
                for output in outputs:
                    answers[:, number, output] = model._answers(batch, output)
        return answers

    def _fill_running(
        self, around: Surroundings, numbers_by_power: dict[int, list[int]], answers: Floats
    ) -> None:
        memory, factors = self.memory, around.class_factors()
        for output, (ballots, _) in enumerate(memory.ballots(around.neighbors, np.empty((0, 0)))):
            for power, numbers in numbers_by_power.items():
                ks = np.array([self._rules[number].n_neighbors for number in numbers], np.int64)
                if memory.classes:
                    vote = len(memory.classes[output].names), factors[output], self._model.tie_break
                    answers[:, numbers, output] = running_votes(ballots, power, ks, *vote)
                else:
                    answers[:, numbers, output] = running_means(ballots, power, ks)
