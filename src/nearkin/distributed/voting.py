"""From the shards' merged rows to answers, through the kernels of the plain predictors."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.algorithms.collector import NO_ROW
from nearkin.distributed.shard import Nearest, Within
from nearkin.estimators.classifiers import are_right
from nearkin.index.ties import Neighborhoods
from nearkin.predict.averages import AGGREGATES
from nearkin.predict.group_totals import NO_GROUPS, NeighborTargets
from nearkin.predict.targets import as_number_targets
from nearkin.predict.vote import NO_PROBABILITIES, ClassWeights, vote
from nearkin.predict.weights import Weights, nearest_shares


class Electorate(NamedTuple):
    """Neighbourhoods whose entries number the labels and masses that come with them."""

    neighbors: Neighborhoods
    labels: Floats
    masses: Floats

    def ballots(self, k: int, weights: Weights) -> NeighborTargets:
        """Weigh the k nearest."""
        near = self.neighbors.nearest(k)
        targets = self.labels[near.entries], self.masses[near.entries]
        return NeighborTargets(
            near.counts, near.entries, near.distances, nearest_shares(weights, near, k), *targets
        )


def _of_nearest(found: Nearest, queries: NDArray[np.intp]) -> Electorate:
    distances, ids, labels, masses = Nearest._make(values[queries] for values in found)
    sizes, entries = (ids != NO_ROW).astype(np.int64), np.arange(ids.size).reshape(ids.shape)
    neighbors = Neighborhoods(
        queries, distances, entries, sizes, sizes.sum(axis=1), np.full(len(ids), np.inf)
    )
    return Electorate(neighbors, labels.ravel(), masses.ravel())


def _of_ties(parts: tuple[Within, ...]) -> list[Electorate]:
    """Lay the flat lists out as tables, one for queries of each order of length."""
    owners, distances, labels, masses, sizes = map(
        np.concatenate, list(zip(*parts, strict=True))[:-1]
    )
    order, next_distances = (
        np.lexsort((distances, owners)),
        np.min([part.next_distances for part in parts], axis=0),
    )
    queries, starts, counts = np.unique(owners[order], return_index=True, return_counts=True)
    electorates = []
    for magnitude in np.unique(np.frexp(counts)[1]):
        some = np.frexp(counts)[1] == magnitude
        places = np.arange(counts[some].max())
        is_used, entries = (
            places < counts[some, None],
            order.take(starts[some, None] + places, mode="clip"),
        )
        tables = np.where(is_used, distances[entries], np.inf), entries, sizes[entries] * is_used
        electorates.append(
            Electorate(
                Neighborhoods(queries[some], *tables, counts[some], next_distances[queries[some]]),
                labels,
                masses,
            )
        )
    return electorates


def electorates(found: Nearest, edges: Floats, *ties: Within) -> list[Electorate]:
    """Cover each query of a block once: by its nearest rows, or by all within its tied edge."""
    (untied,) = np.nonzero(np.isnan(edges) | (not ties))
    return [_of_nearest(found, untied)] * bool(len(untied)) + (_of_ties(ties) if ties else [])


class Poll(NamedTuple):
    """How ballots become an answer."""

    aggregate: str
    classes: NDArray[Any] | None
    class_factors: ClassWeights
    tie_break: str

    def answers(
        self, voters: list[Electorate], k: int, weights: Weights, with_probabilities: bool = False
    ) -> Any:
        """Give a block's amounts or labels, or its probabilities."""
        n_queries = sum(len(one.neighbors.counts) for one in voters)
        answers = np.empty(n_queries)
        probabilities = np.zeros(
            (n_queries, len(self.classes) if with_probabilities and self.classes is not None else 0)
        )
        for one in voters:
            ballots, queries = one.ballots(k, weights), one.neighbors.queries
            if self.classes is None:
                answers[queries] = AGGREGATES[self.aggregate](ballots, NO_GROUPS)
                continue
            shares = probabilities[queries] if with_probabilities else NO_PROBABILITIES
            answers[queries] = vote(ballots, NO_GROUPS, self.tie_break, self.class_factors, shares)
            if with_probabilities:
                probabilities[queries] = shares
        if with_probabilities:
            return probabilities
        return answers if self.classes is None else self.classes[answers.astype(np.intp)]

    def losses(
        self, voters: list[Electorate], truth: Any, rules: list[tuple[int, Weights]]
    ) -> Floats:
        """Give a block's summed 0/1 loss or squared error under each (k, weights)."""
        found = [self.answers(voters, *rule) for rule in rules]
        if self.classes is None:
            amounts = as_number_targets(truth, len(truth), "score")
            return np.array([np.square(one - amounts).sum() for one in found])
        return np.array([np.sum(~are_right(one, truth)) for one in found], np.float64)
