"""Piecewise-linear encoding of numbers, so that a distance can stretch each part of a range.

Weighted columns use a `PiecewiseLinearBasis`, which bends at quantiles. The networks use
`fit_knots`, which also bends where the target jumps.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Floats32
from nearkin.simd.compiler import kernel
from nearkin.storage.objects import stored

_MAX_WIDTHS = 1e4  # Beyond this many bins, float32 would no longer tell near values apart.

_N_KNOT_BINS = 16
_MAX_SPLITS = 6
_MAX_RUNS = 256  # More distinct values are merged into runs, as every pair of runs is tested.
_MAX_SEGMENTS = 8  # Each adds up to four knots, and so slots to every table of the networks.
_MIN_SEGMENT_ROWS = 8  # The mean of fewer residuals is too far from normal for a z-test.
_MIN_SQUARED_Z = 25.0  # Noise alone hardly reaches this, in any of the segments that are tried.
_MAX_TARGETS = 3  # Only the commonest classes are searched for jumps, which bounds the time.


def bin_edges(ordered: Floats, n_bins: int) -> Floats:
    """Cut a sorted column at its quantiles, into at most `n_bins` bins."""
    distinct = np.unique(ordered)
    if len(distinct) <= n_bins + 1:
        return distinct
    edges = np.unique(np.quantile(ordered, np.linspace(0, 1, n_bins + 1), method="nearest"))
    if len(edges) <= n_bins // 2:  # One value fills most rows: divide the others too.
        more = np.quantile(distinct, np.linspace(0, 1, n_bins + 3 - len(edges)), method="nearest")
        edges = np.union1d(edges, more)
    return edges


@stored
class PiecewiseLinearBasis(NamedTuple):
    """A basis function for each bin, which rises from 0 to 1 across it. Arrays are (number, bin).

    The outer two go on for one more bin width and are then clipped, so that an extreme value has a
    bounded effect on a distance. A number with fewer bins is padded with functions that are 0.
    """

    starts: Floats
    widths: Floats
    lows: Floats  # Each function is clipped to the range from its low to its high.
    highs: Floats
    means: Floats  # Over the training rows.
    rank_coefficients: Floats  # These combine a number's functions into its standardised rank.
    value_coefficients: Floats  # These combine them into its standard score.

    @classmethod
    def of(
        cls, numbers: Floats, n_bins: int, more_edges: tuple[float, ...] = ()
    ) -> "PiecewiseLinearBasis":
        """Fit to each column of numbers. The bins are cut again at the quantiles `more_edges`."""
        basis = cls(*np.zeros((len(cls._fields), numbers.shape[1], n_bins + len(more_edges))))
        basis.widths[:] = 1.0
        for number, ordered in enumerate(np.sort(numbers.T, axis=1)):
            edges = bin_edges(ordered, n_bins)
            if more_edges:
                edges = np.union1d(edges, np.quantile(ordered, more_edges, method="nearest"))
            if len(edges) < 2:
                continue
            starts, stops = edges[:-1], edges[1:]
            widths = stops - starts
            used = np.s_[number, : len(widths)]
            basis.starts[used] = starts
            basis.widths[used] = widths
            basis.highs[used] = 1.0
            basis.lows[number, 0] = -1.0
            basis.highs[number, len(widths) - 1] = 2.0

            clipped = np.clip(ordered, starts[:, None], stops[:, None])
            values = (clipped - starts[:, None]) / widths[:, None]
            basis.means[used] = values.mean(axis=1)
            ranks = np.searchsorted(ordered, edges) + np.searchsorted(ordered, edges, "right")
            rank_steps = np.diff(ranks)
            value_steps = widths / widths.max()
            basis.rank_coefficients[used] = rank_steps / (rank_steps @ values).std()
            basis.value_coefficients[used] = value_steps / (value_steps @ values).std()
        return basis

    def spanning(self, number: int, least: float, most: float) -> "PiecewiseLinearBasis":
        """Give a copy that clips one number one bin width beyond `least` and `most`.

        The range is never narrower than that of `of`. Values inside it keep their coordinates.
        """
        n_used = np.count_nonzero(self.highs[number])
        if not n_used:
            return self
        first, last = (number, 0), (number, n_used - 1)
        with np.errstate(over="ignore"):
            low = (least - self.starts[first]) / self.widths[first] - 1
            high = (most - self.starts[last]) / self.widths[last] + 1
        lows, highs = self.lows.copy(), self.highs.copy()
        lows[first] = np.clip(low, -_MAX_WIDTHS, -1.0)
        highs[last] = np.clip(high, 2.0, _MAX_WIDTHS)
        return self._replace(lows=lows, highs=highs)

    def is_clipped(self, numbers: Floats, margins: Floats) -> NDArray[np.bool_]:
        """Tell which values lie beyond the range of the basis, as (number, row).

        `margins` widens each number's range on both sides, by that share of its length.
        """
        is_used = self.highs > 0
        lowest = np.where(is_used, self.starts + self.lows * self.widths, np.inf).min(axis=1)
        highest = np.where(is_used, self.starts + self.highs * self.widths, -np.inf).max(axis=1)
        with np.errstate(over="ignore", invalid="ignore"):
            slack = np.where(margins > 0, margins * (highest - lowest), 0)
            is_beyond = (numbers < lowest - slack) | (numbers > highest + slack)
        return np.asarray(is_beyond & (lowest < highest)).T

    def transform(self, numbers: Floats) -> Floats32:
        """Give the centred value of each basis function, as (number, bin, row)."""
        with np.errstate(over="ignore"):
            values = (numbers.T[:, None] - self.starts[:, :, None]) / self.widths[:, :, None]
        np.clip(values, self.lows[:, :, None], self.highs[:, :, None], out=values)
        return np.ascontiguousarray(values - self.means[:, :, None], np.float32)


@kernel
def _add_products(basis_values: Floats32, coefficients: Floats32, totals: Floats32) -> None:
    n_numbers, n_bins, n_rows = basis_values.shape
    for number in range(n_numbers):
        for position in range(n_bins):
            coefficient = coefficients[number, position]
            for row in range(n_rows):
                totals[number, row] += basis_values[number, position, row] * coefficient


def combine_basis(basis_values: Floats32, coefficients: Floats) -> Floats32:
    """Give each number's weighted sum of its basis values, as (number, row).

    Unlike a matrix product, this gives a row the same bits in any batch.
    """
    n_numbers, n_bins, n_rows = basis_values.shape
    if coefficients.shape != (n_numbers, n_bins):
        raise ValueError("The stored coefficients do not fit the stored basis.")
    totals = np.zeros((n_numbers, n_rows), np.float32)
    _add_products(basis_values, np.array(coefficients, np.float32, order="C"), totals)
    return totals


def change_points(numbers: Floats, residuals: Floats32) -> Floats:
    """Give the values on both sides of each jump in the mean of some (row, target) residuals.

    This is circular binary segmentation (Olshen et al., 2004). It tests segments against all the
    other rows, and so finds one odd value as well as a threshold.
    """
    values, value_numbers = np.unique(numbers, return_inverse=True)
    run_of_value = np.arange(len(values)) * min(len(values), _MAX_RUNS) // len(values)
    runs = run_of_value[value_numbers]
    sizes = np.bincount(runs)
    scores = residuals[:, :_MAX_TARGETS].T.astype(np.float64)
    scores /= np.maximum(scores.std(axis=1, keepdims=True), 1e-6)
    sums = np.array([np.bincount(runs, own) for own in scores])

    # A segment goes from one boundary between runs to another.
    n_before = np.append(0, np.cumsum(sizes))
    n_inside = n_before - n_before[:, None]
    is_tested = (n_inside >= _MIN_SEGMENT_ROWS) & (n_inside <= len(runs) - _MIN_SEGMENT_ROWS)
    precisions = is_tested / np.where(is_tested, n_inside * (1 - n_inside / len(runs)), 1)
    boundaries: list[int] = []
    for _ in range(_MAX_SEGMENTS):
        sums -= sizes * sums.sum(axis=1, keepdims=True) / len(runs)
        before = np.pad(np.cumsum(sums, axis=1), ((0, 0), (1, 0)))
        inside = before[:, None] - before[:, :, None]
        squared_z = np.square(inside).max(axis=0) * precisions
        start, stop = divmod(int(squared_z.argmax()), len(n_before))
        if squared_z[start, stop] < _MIN_SQUARED_Z:
            break
        sums[:, start:stop] -= (
            sizes[start:stop] * inside[:, start, stop, None] / n_inside[start, stop]
        )
        boundaries += [one for one in (start, stop) if 0 < one < len(sizes)]
    above = np.searchsorted(run_of_value, boundaries)
    return values[np.union1d(above - 1, above)]


def best_splits(numbers: Floats, targets: Floats32) -> Floats:
    """Give the values on both sides of the thresholds that best split some (row, target) targets.

    This is binary segmentation. Unlike `change_points`, it tries every gap between two values, and
    so finds the very threshold of a rule.
    """
    values, value_numbers = np.unique(numbers, return_inverse=True)
    scores = (
        targets[:, :_MAX_TARGETS].T / np.maximum(targets.std(axis=0), 1e-6)[:_MAX_TARGETS, None]
    )
    n_before = np.append(0, np.cumsum(np.bincount(value_numbers)))
    sums = np.array([np.append(0, np.cumsum(np.bincount(value_numbers, own))) for own in scores])

    def best_of(start: int, stop: int) -> tuple[float, int, int, int]:
        counts = n_before[start : stop + 1] - n_before[start]
        own = sums[:, start : stop + 1] - sums[:, start, None]
        squares = np.square(own - own[:, -1:] * (counts / counts[-1])).sum(axis=0)
        is_tested = np.minimum(counts, counts[-1] - counts) >= _MIN_SEGMENT_ROWS
        squared_z = is_tested * squares / np.maximum(counts * (1 - counts / counts[-1]), 1)
        return squared_z.max(), start, start + int(squared_z.argmax()), stop

    segments, splits = [best_of(0, len(values))], np.empty(0, np.intp)
    while len(splits) < _MAX_SPLITS and max(segments)[0] >= _MIN_SQUARED_Z:
        _, start, split, stop = segments.pop(segments.index(max(segments)))
        segments += [best_of(start, split), best_of(split, stop)]
        splits = np.append(splits, split)
    return values[np.union1d(splits - 1, splits)]


def fit_knots(numbers: Floats, targets: Floats32, residuals: Floats32) -> Floats:
    """Give one column's ascending knots. The residuals are those of a smooth additive model."""
    quantiles = bin_edges(np.sort(numbers), _N_KNOT_BINS)
    jumps = change_points(numbers, residuals), best_splits(numbers, targets)
    return np.unique(np.concatenate([quantiles, *jumps]))
