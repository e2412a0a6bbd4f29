"""The draws of some queries, and how their answers are combined."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import CheckedRows, Floats, Positions
from nearkin.auto.ensemble import EncodedQueries
from nearkin.auto.missing.donors import N_DRAWS, Donors
from nearkin.tables.schema import Features


class Draws(NamedTuple):
    """Completed copies of some queries, each query's in turn. A complete query is its only draw."""

    given: Features  # The queries as they came.
    queries: EncodedQueries  # The draws. Their `missing` marks the cells that were drawn.
    counts: Positions | None = None  # Of each query's draws; None if all are complete.
    optimism: float = 1.0  # As in `Donors`.

    @property
    def starts(self) -> Positions:
        """The position of each query's first draw, and then the number of draws."""
        if self.counts is None:
            return np.arange(self.queries.n_rows + 1)
        return np.append(0, self.counts.cumsum())

    def mean(self, values: NDArray[Any]) -> Floats:
        """Average values that have a row for each draw, to a row for each query."""
        if self.counts is None:
            return values
        totals = np.add.reduceat(values, self.starts[:-1], dtype=np.float64)
        return np.asarray((totals.T / self.counts).T)

    def mean_points(self, points: CheckedRows) -> CheckedRows:
        """Average dense or sparse coordinates, and keep their dtype."""
        if self.counts is None:
            return points
        shares = np.repeat(1 / self.counts, self.counts)
        averages = sparse.csr_array((shares, np.arange(len(shares)), self.starts))
        return (averages @ points).astype(points.dtype)

    def semideviations(self, values: Floats) -> Floats | None:
        """Give the spread of each query's values below their mean, and above it.

        For symmetric values, each is the standard deviation times `optimism`. The result is None
        if every query is complete.
        """
        if self.counts is None:
            return None
        deviations = values - np.repeat(self.mean(values), self.counts)
        sides = np.column_stack([np.minimum(deviations, 0), np.maximum(deviations, 0)])
        return self.optimism * np.sqrt(2 * self.mean(np.square(sides)))

    def plausible_classes(
        self, probabilities: Floats, is_plausible: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Combine the prediction sets of the draws, by a majority vote for each class.

        The sets are calibrated on the rows of each class. So a draw votes on a class by how likely
        it is if that class is the true one, which is in proportion to the class's probability.
        """
        if self.counts is None:
            return is_plausible
        return 2 * self.mean(probabilities * is_plausible) >= self.mean(probabilities)


def drawn_blocks(
    queries: EncodedQueries, donors: Donors, masks: Mapping[str, NDArray[np.bool_]], max_draws: int
) -> Iterator[tuple[slice, Draws]]:
    """Fill the cells that `masks` mark, by column. Yield blocks of about `max_draws` draws."""
    given = queries.features
    unknown = given._replace(missing=masks)
    all_counts = np.where(unknown.missing_matrix(list(masks)).any(axis=1), N_DRAWS, 1)
    _, starts = np.unique((all_counts.cumsum() - 1) // max_draws, return_index=True)
    for start, stop in pairwise([*starts.tolist(), queries.n_rows]):
        block = slice(start, stop)
        own, counts = queries._replace(features=unknown).take(block), all_counts[block]
        if counts.max() == 1:
            yield block, Draws(given.take(block), own)
            continue
        incomplete = own.take(np.flatnonzero(counts > 1))
        drawn = donors.draws(incomplete.features, incomplete.own_ids)
        owners = np.repeat(np.arange(len(counts)), counts)
        copies = own.take(owners)
        # A complete query is paired with any draw, and takes no cell of it.
        sources = drawn.take(np.maximum((counts[owners] > 1).cumsum() - 1, 0))
        features = copies.features.with_cells(sources, copies.features.missing)
        yield (
            block,
            Draws(given.take(block), copies._replace(features=features), counts, donors.optimism),
        )
