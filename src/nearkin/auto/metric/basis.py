"""Numbers as sums of ramps, so that a distance can stretch each part of a column's range."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Floats32
from nearkin.storage.objects import stored


def _knots(ordered: Floats, n_ramps: int) -> Floats:
    values = np.unique(ordered)
    if len(values) <= n_ramps + 1:
        return values
    knots = np.unique(np.quantile(ordered, np.linspace(0, 1, n_ramps + 1), method="nearest"))
    if len(knots) <= n_ramps // 2:  # One value fills most rows: divide the others too.
        more = np.quantile(values, np.linspace(0, 1, n_ramps + 3 - len(knots)), method="nearest")
        knots = np.union1d(knots, more)
    return knots


@stored
class PiecewiseLinearBasis(NamedTuple):
    """A ramp rises from 0 to 1 between two quantiles. Each array is (number, ramp).

    The outermost ramps go on for one more of their widths, which bounds a far-off query's pull.
    """

    starts: Floats
    widths: Floats
    lows: Floats
    highs: Floats
    means: Floats
    by_rank: Floats  # The heights that make a number its standardised rank,
    by_value: Floats  # and its standardised value.

    @classmethod
    def of(cls, numbers: Floats, n_ramps: int) -> "PiecewiseLinearBasis":
        """Place the ramps of each column of numbers."""
        ramps = cls(*np.zeros((7, numbers.shape[1], n_ramps)))
        ramps.widths[:] = 1.0
        for number, ordered in enumerate(np.sort(numbers.T, axis=1)):
            knots = _knots(ordered, n_ramps)
            if len(knots) < 2:
                continue
            used, widths = (number, slice(len(knots) - 1)), np.diff(knots)
            ramps.starts[used], ramps.widths[used], ramps.highs[used] = knots[:-1], widths, 1.0
            ramps.lows[number, 0], ramps.highs[number, len(widths) - 1] = -1.0, 2.0
            rises = (
                np.clip(ordered, knots[:-1, None], knots[1:, None]) - knots[:-1, None]
            ) / widths[:, None]
            ramps.means[used] = rises.mean(axis=1)
            ranks = np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")
            for heights, steps in (
                (ramps.by_rank, np.diff(ranks)),
                (ramps.by_value, widths / widths.max()),
            ):
                heights[used] = steps / (steps @ rises).std()
        return ramps

    def beyond(self, numbers: Floats) -> NDArray[np.bool_]:
        """Tell which values are past the ramps' ends, as (number, row)."""
        lowest = np.where(self.highs > 0, self.starts + self.lows * self.widths, np.inf).min(axis=1)
        highest = np.where(self.highs > 0, self.starts + self.highs * self.widths, -np.inf).max(
            axis=1
        )
        return np.asarray(((numbers < lowest) | (numbers > highest)) & (lowest < highest)).T

    def rises(self, numbers: Floats) -> Floats32:
        """Give how far up each ramp each row is, less the mean, as (number, ramp, row)."""
        starts, widths, lows, highs, means = (array[:, :, None] for array in self[:5])
        with np.errstate(over="ignore"):
            rises = (numbers.T[:, None] - starts) / widths
        return np.ascontiguousarray(np.clip(rises, lows, highs, out=rises) - means, np.float32)


def heights_at(rises: Floats32, heights: Floats) -> Floats32:
    """Add each number's ramps up, as (number, row), with the same bits in any batch."""
    totals = np.zeros((len(rises), rises.shape[2]), np.float32)
    for ramp in range(rises.shape[1]):
        totals += rises[:, ramp] * heights[:, ramp, None].astype(np.float32)
    return totals
