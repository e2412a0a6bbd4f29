"""How a predictor gets its ballots: from the k nearest rows, or from those within a radius."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Tags

from nearkin.learn.base import OnlineMixin
from nearkin.learn.lookups import KNeighborsMixin, RadiusNeighborsMixin, checked_k
from nearkin.learn.memory import Memory
from nearkin.learn.tallies import Ballots, Floats, Tally
from nearkin.learn.weights import Weights, check_weights, nearest_shares, needs_width, radius_shares
from nearkin.search.checks import checked_radii
from nearkin.search.neighbourhoods import (
    Neighbourhoods,
    Selves,
    nearest_neighbourhoods,
    radius_neighbourhoods,
)

WEIGHTS_PARAMETER = """weights : str or callable, default="uniform"
        ``"uniform"``, ``"distance"`` (1/d), ``"distance_squared"`` (1/d²), ``"triangular"``,
        ``"epanechnikov"``, ``"tricube"``, ``"gaussian"``, ``"rank"``, or a function from an array
        of sorted distances to an array of weights."""

Batch = tuple[slice | NDArray[np.intp], list[tuple[Ballots, Tally]]]


class Predictor(OnlineMixin):
    """An estimator whose answer is made from its neighbours' targets."""

    weights: Weights

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_weights(self.weights)

    def _weighed(
        self, memory: Memory, queries: Any, selves: Selves | None
    ) -> Iterator[tuple[Neighbourhoods, Floats]]:
        """Yield neighbourhoods, with the share of each of their rows."""
        raise NotImplementedError

    def _batches(self, memory: Memory, X: Any) -> tuple[int, Iterator[Batch]]:
        """Give the number of queries, and their ballots; a later batch overrides an earlier one."""
        check_weights(self.weights)
        queries, selves = self._queries(memory, X)
        weighed = self._weighed(memory, queries, selves)
        return queries.shape[0], (
            (some.queries, memory.ballots(some, shares)) for some, shares in weighed
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class NearestPredictor(KNeighborsMixin, Predictor):
    """A predictor on the k nearest rows, and on all that tie with the k-th."""

    def _weighed(
        self, memory: Memory, queries: Any, selves: Selves | None
    ) -> Iterator[tuple[Neighbourhoods, Floats]]:
        k = checked_k(self.n_neighbors, memory, queries.shape[0], selves is not None)
        for neighbours in nearest_neighbourhoods(
            memory.voters, queries, k, needs_width(self.weights), selves
        ):
            yield neighbours, nearest_shares(self.weights, neighbours, k)


class RadiusPredictor(RadiusNeighborsMixin, Predictor):
    """A predictor on the rows within a radius."""

    def _weighed(
        self, memory: Memory, queries: Any, selves: Selves | None
    ) -> Iterator[tuple[Neighbourhoods, Floats]]:
        radii = checked_radii(self.radius, queries.shape[0])
        for neighbours in (
            radius_neighbourhoods(memory.voters, queries, radii, selves)
            if memory.voters.n_rows
            else ()
        ):
            yield neighbours, radius_shares(self.weights, neighbours, radii[neighbours.queries])
