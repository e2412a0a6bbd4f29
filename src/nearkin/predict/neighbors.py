"""The one type in which a batch of neighbours reaches a prediction."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.index import FrozenIndex, Neighborhoods
from nearkin.predict.classes import ClassWeights
from nearkin.predict.local_linear import LocalPoints, local_points
from nearkin.predict.neighbor_targets import GroupTotals


@dataclass(eq=False)
class NeighborBatch:
    """The neighbours of some queries, with all that is known of them. Lists go by output."""

    neighborhoods: Neighborhoods
    k: int | None  # What they were searched for; None if by radius, or if they hold spare rows.
    targets: list[Floats]  # Of each entry that is a single row, as is the sample weight.
    sample_weight: Floats
    group_totals: list[GroupTotals]
    class_weights: list[ClassWeights]
    n_classes: tuple[int, ...]  # Empty for regression.
    # Only the local linear fit needs the rows: the index that was searched, and all the queries.
    index: FrozenIndex | None = None
    queries: Any = None
    _last_narrowed: "NeighborBatch | None" = field(default=None, init=False, repr=False)

    def nearest(self, k: int) -> "NeighborBatch":
        """Give the batch that a search for a smaller k would have found."""
        narrowed = self._last_narrowed
        if narrowed is None or narrowed.k != k:
            neighborhoods = self.neighborhoods.nearest(k)
            width = neighborhoods.entries.shape[1]
            narrowed = self._last_narrowed = replace(
                self,
                neighborhoods=neighborhoods,
                k=k,
                targets=[targets[:, :width].copy() for targets in self.targets],
                sample_weight=self.sample_weight[:, :width].copy(),
            )
        return narrowed

    @cached_property
    def entry_weights(self) -> Floats:
        """The sample weight of each entry, which for a group is that of all its rows."""
        entries = self.neighborhoods.entries
        totals = self.group_totals[0].sums[:, 2:].sum(axis=1)
        if not len(totals):
            return self.sample_weight
        return np.where(entries < 0, totals.take(~entries, mode="clip"), self.sample_weight)

    @cached_property
    def points(self) -> LocalPoints:
        """The coordinates of the neighbours and the queries, which serve any smaller k too."""
        if self.index is None:
            raise ValueError("aggregate='linear' needs the neighbours' rows.")
        return local_points(self.index, self.queries, self.neighborhoods)
