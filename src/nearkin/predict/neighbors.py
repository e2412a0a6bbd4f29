"""A batch of neighbours with their targets: what every prediction is made from."""

from dataclasses import dataclass, field, replace

import numpy as np

from nearkin._utils.arrays import CheckedRows, Floats
from nearkin._utils.threads import cached_property
from nearkin.index import FrozenIndex, Neighborhoods
from nearkin.predict.classes import ClassWeights
from nearkin.predict.local_linear import LocalPoints, local_points
from nearkin.predict.neighbor_targets import TieSetTotals


@dataclass(eq=False)
class NeighborBatch:
    """The neighbours of some queries, with their targets. Each list has an item for each output.

    It belongs to one call, on one thread.
    """

    neighborhoods: Neighborhoods
    k: int | None  # The k of the search; None for a radius, or if they hold more rows than k.
    targets: list[Floats]  # These two hold a value for each entry that is a single row.
    sample_weight: Floats
    set_totals: list[TieSetTotals]
    class_weights: list[ClassWeights]
    n_classes: tuple[int, ...]  # Empty for regression.
    # Only the local linear fit needs the rows: the index that was searched, and all the queries.
    index: FrozenIndex | None = None
    queries: CheckedRows | None = None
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
        """The sample weight of each entry, which for a tie set is that of all its rows."""
        entries = self.neighborhoods.entries
        totals = self.set_totals[0].sums[:, 2:].sum(axis=1)
        if not len(totals):
            return self.sample_weight
        return np.where(entries < 0, totals.take(~entries, mode="clip"), self.sample_weight)

    @cached_property
    def points(self) -> LocalPoints:
        """The coordinates of the neighbours and the queries, which serve any smaller k too."""
        if self.index is None or self.queries is None:
            raise ValueError("aggregate='linear' needs the neighbours' rows.")
        return local_points(self.index, self.queries, self.neighborhoods)
