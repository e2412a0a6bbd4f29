"""Coordinates in which a cell lies the further out, the more unusual it is for its column.

The unit is a column's typical deviation. Under the Laplace distribution, a share p of the values
lies more than log(1/p) such units out. So that is about how far out a rare level is put.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import CheckedRows, Floats, SparseRows
from nearkin.metrics.base import MAX_FLOAT
from nearkin.storage.objects import stored
from nearkin.tables.schema import Features, stack_columns

# The benchmark suite `outliers` bears on these constants. Its results change little around them.
_WINSORIZED_QUANTILE = 0.95  # Larger deviations are clipped, so that wild cells hide no others.
_MAX_TRIMMED_VALUES = 5  # So that a few wild cells do not widen their column's range.
_LEVEL_LENGTH = 0.5**0.5  # Two common levels are then one unit apart, as are a flag's 0 and 1.
# Part of the model file format: the next three decide the coordinates of new rows.
_COMMON_SHARE = 1 / 3  # Rarity is measured from here, and passes one unit at an eighth of the rows.
# So many units out, a number's coordinate turns from linear to logarithmic. One skewed column then
# does not decide every score.
_LINEAR_UNITS = 4.0
# The levels after so many share one coordinate, which keeps the rows dense. Each of them has too
# few rows to make up a neighbourhood.
_MAX_LEVELS = 24
_MAX_DENSE_COLUMNS = 400  # With more levels than this, a sparse search is quicker.


def _rarity(shares: Any) -> Any:
    """Give the units by which something stands out, if only a share of the rows have it."""
    return np.maximum(1, np.log(_COMMON_SHARE / shares))


def _n_trimmed(n_rows: int) -> int:
    """Give how many cells, at each end, count as beyond their column's range."""
    return min(_MAX_TRIMMED_VALUES, n_rows // 100)


def _compressed(values: Floats, units: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.asarray(np.arcsinh((values / units).clip(-MAX_FLOAT, MAX_FLOAT)))


def _fit_number(values: Floats) -> tuple[float, float, float, float, float]:
    """Give one number's fields of `NumberScales`, up to `reaches`, from its present values."""
    ordered = np.sort(values)
    if not len(ordered) or ordered[0] == ordered[-1]:
        return 0.0, np.inf, 0.0, 0.0, np.inf
    median = float(np.median(ordered))
    # Values at the median are left out, or a column of mostly zeros would have a tiny unit.
    deviations = np.abs(ordered[ordered != median] - median)
    limit = np.quantile(deviations, _WINSORIZED_QUANTILE, method="lower")
    typical = np.minimum(deviations, limit).mean()
    n_trimmed = _n_trimmed(len(ordered))
    low, high = ordered[n_trimmed], ordered[-1 - n_trimmed]
    unit = typical / _rarity(len(deviations) / len(ordered))
    return median, unit, low, high, max(median - low, high - median, typical)


@stored
class NumberScales(NamedTuple):
    """How each number becomes a coordinate. One that never varied has an infinite unit."""

    medians: Floats
    units: Floats
    lows: Floats  # These two are the ends of the trimmed range.
    highs: Floats
    reaches: Floats  # From the median to the further end.
    weights: Floats  # The numbers of one column, such as those of a date, count as one together.

    @classmethod
    def of(cls, features: Features) -> "NumberScales":
        """Fit to the numbers of encoded rows."""
        names = features.sources[0]
        columns = zip(features.numbers.T, ~features.missing_matrix(names).T, strict=True)
        fitted = [_fit_number(values[is_present]) for values, is_present in columns]
        medians, units, lows, highs, reaches = np.reshape(fitted, (-1, 5)).T.copy()
        counts = Counter(name for name, unit in zip(names, units, strict=True) if unit < np.inf)
        weights = np.array([max(counts[name], 1) ** -0.5 for name in names])
        return cls(medians, units, lows, highs, reaches, weights)

    def transform(self, numbers: Floats, n_fitted: int) -> Floats:
        """Give the coordinates of numbers, as (row, number).

        A value beyond its column's range is moved further out. Without that, the natural tail of a
        skewed column would outrank an impossible value in a bounded one, such as the month 40.
        """
        numbers = np.where(np.isnan(numbers), self.medians, numbers)
        inner = _LINEAR_UNITS * _compressed(numbers - self.medians, _LINEAR_UNITS * self.units)
        excess = _compressed(numbers - numbers.clip(self.lows, self.highs), self.reaches)
        return np.asarray(self.weights * (inner + _rarity(1 / n_fitted) * excess))


def _lengths_by_rank(ranks: Any, n_rows: int) -> Floats:
    """Give how far out a level lies, if so many rows have one that is about as rare.

    As with numbers, the few cells beyond the column's range are moved further out.
    """
    is_beyond = ranks <= _n_trimmed(n_rows)
    return np.asarray(_LEVEL_LENGTH * _rarity(ranks / n_rows) * np.where(is_beyond, 2, 1))


def _level_lengths(codes: NDArray[np.int32], n_levels: int) -> Floats:
    """Give how far out each level of a category lies. The last entry is for an unseen level.

    That follows from the share of the rows whose level is at most twice as frequent. So no level is
    rare among many that are about equally frequent, however few rows each has.
    """
    counts = np.bincount(codes, minlength=n_levels + 1).clip(1)
    ranks = np.searchsorted(np.sort(counts[codes]), 2 * counts, "right").clip(1)
    return _lengths_by_rank(ranks, len(codes))


def _one_hot(codes: NDArray[np.int32], lengths: Floats) -> SparseRows:
    """Give each level of a category an axis, and put its cells at that level's length."""
    axes = (codes % len(lengths)).clip(max=_MAX_LEVELS)  # Codes count from the most frequent.
    shape = len(codes), min(len(lengths), _MAX_LEVELS + 1)
    return sparse.csr_array((lengths[codes], axes, np.arange(len(codes) + 1)), shape)


def _with_radii(features: Features, centers: Mapping[str, Floats]) -> Features:
    """Add a number for each long vector: its distance from the centre, or NaN if it is missing.

    The distances between such vectors differ so little that the other columns would drown them.
    """
    number_names, category_names, vector_names = features.sources
    vectors = dict(zip(vector_names, features.vectors, strict=True))
    for name, center in centers.items():
        radii = np.linalg.norm(vectors[name] - center, axis=1)
        features = features.with_number(np.where(features.missing.get(name, False), np.nan, radii))
    return features._replace(sources=([*number_names, *centers], category_names, vector_names))


@stored
class OutlierScaling(NamedTuple):
    """Turns encoded rows into coordinates. A sparse matrix stays as it is."""

    n_fitted: int
    numbers: NumberScales
    level_lengths: list[Floats]  # For each category.
    centers: dict[str, Floats]  # By name, for each column of long vectors.

    @classmethod
    def of(cls, features: Features) -> "OutlierScaling":
        """Fit to all the rows of a table."""
        lengths = list(map(_level_lengths, features.codes.T, features.n_levels))
        centers = {
            name: np.median(vectors, axis=0).astype(np.float64)
            for name, vectors in zip(features.sources[2], features.vectors, strict=True)
            if not sparse.issparse(vectors)
        }
        numbers = NumberScales.of(_with_radii(features, centers))
        return cls(features.n_rows, numbers, lengths, centers)

    @property
    def novel_length(self) -> float:
        """How far out a novel cell lies: as far as a level that only one fitted row has."""
        return float(_lengths_by_rank(1, self.n_fitted))

    def _parts(self, features: Features) -> list[Any]:
        """Give a matrix of coordinates for all the numbers, each category and each vector."""
        numbers = self.numbers.transform(_with_radii(features, self.centers).numbers, self.n_fitted)
        return [numbers, *map(_one_hot, features.codes.T, self.level_lengths), *features.vectors]

    def transform(self, features: Features) -> CheckedRows:
        """Give the coordinates of rows, as one matrix."""
        return stack_columns(self._parts(features), _MAX_DENSE_COLUMNS, np.float64)

    def sources(self, features: Features, constants: list[str]) -> tuple[list[str], SparseRows]:
        """Name the columns, and mark the one that each coordinate comes from, in a row for each.

        The `constants` have no coordinate, and come last.
        """
        first = features.take(slice(1))
        names = [name for of_kind in _with_radii(first, self.centers).sources for name in of_kind]
        numbers, *others = self._parts(first)
        widths = [1] * numbers.shape[1] + [part.shape[1] for part in others]
        positions = {name: at for at, name in enumerate(dict.fromkeys(names + constants))}
        columns = np.repeat([positions[name] for name in names], widths)
        entries = np.ones(len(columns)), columns, np.arange(len(columns) + 1)
        return list(positions), sparse.csr_array(entries, (len(columns), len(positions)))
