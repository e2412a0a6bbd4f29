"""Metrics on sets: a column is in a row's set if it is not zero."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nearkin._utils.arrays import read_only
from nearkin.metrics.base import FLOAT64, Metric, Queries, Rows, ScalarMetric
from nearkin.metrics.space import Space, level_coordinates
from nearkin.simd.compiler import record
from nearkin.simd.lanes import Lanes, count_bits, where
from nearkin.simd.loads import cell


@record
class SetMetric(ScalarMetric):
    """A ratio of counts, in which 0 / 0 is 0. With any `data`, a column is a byte of 8 bits."""

    __slots__ = ()

    cycles_per_column = 0.5

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        """Return the numerator and denominator, from the sizes of the intersection and the sets."""
        raise NotImplementedError

    def from_counts(self, both: float, left: float, right: float, n_columns: float) -> float:
        """Return the distance of a pair from its counts."""
        numerator, denominator = self.ratio(both, left, right, n_columns)
        return float(numerator / denominator) if numerator else 0.0

    def distance(self, rows: Rows, row: int, queries: Queries, query: int) -> float:
        has_bytes = self.data is not None
        both = left = right = 0
        for column in range(rows.shape[1]):
            value, query_value = cell(rows, row, column), queries[query, column]
            in_left = np.int64(value) if has_bytes else np.int64(value != 0)
            in_right = np.int64(query_value) if has_bytes else np.int64(query_value != 0)
            both += count_bits(in_left & in_right)
            left += count_bits(in_left)
            right += count_bits(in_right)
        n_bits = np.float64(8 * rows.shape[1] if has_bytes else rows.shape[1])
        return self.from_counts(np.float64(both), np.float64(left), np.float64(right), n_bits)


@record
class Matching(SetMetric):
    """Hamming distance on rows of zeros and ones."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        return left + right - both * 2.0, n_columns


@record
class Jaccard(SetMetric):
    """The size of the symmetric difference over that of the union."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        return left + right - both * 2.0, left + right - both


@record
class Dice(SetMetric):
    """The size of the symmetric difference over the sum of the sizes of the sets."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        return left + right - both * 2.0, left + right


@record
class RogersTanimoto(SetMetric):
    """Hamming distance in which a difference counts twice."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        different = left + right - both * 2.0
        return different * 2.0, different + n_columns


@record
class SokalSneath(SetMetric):
    """Jaccard distance in which a difference counts twice."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        twice_different = (left + right - both * 2.0) * 2.0
        return twice_different, twice_different + both


@record
class RussellRao(SetMetric):
    """The fraction of columns that are not in both sets."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        return n_columns - both, n_columns


@record
class Yule(SetMetric):
    """Twice the discordant pairs of columns, over the discordant and the concordant ones."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        discordant = (left - both) * (right - both)
        return discordant * 2.0, discordant + both * (n_columns - left - right + both)


@record
class Hamming(Metric):
    """The fraction of columns that differ, whatever their values."""

    __slots__ = ()

    def term(self, left: Lanes, right: Lanes) -> Lanes:
        return where(left == right, left * 0.0, 1.0)

    def finalize(self, total: float, rows: Rows, row: int, queries: Queries, query: int) -> float:
        return total / rows.shape[1]

    def box_threshold(self, distance: float, size: float, slack: float, n_columns: int) -> float:
        return distance * n_columns * self.error_factor(1, FLOAT64)


class SetSpace(Space):
    """A metric that can be computed by popcounts on bit-packed rows."""

    def __init__(self, name: Any, parameters: Mapping[str, Any], metric: Metric) -> None:
        super().__init__(name, parameters, metric)
        self.is_true_metric = not isinstance(metric, Dice | Yule)
        self.supports_sparse = isinstance(metric, Jaccard)  # The only one that `inverted` searches.
        self.has_box_bounds = isinstance(metric, Hamming)

    def split_coordinates(self, rows: Rows) -> Rows:
        return read_only(np.column_stack([level_coordinates(column) for column in rows.T]))

    def contributions(self, query: Queries, rows: Queries) -> Queries:
        if isinstance(self.metric, Hamming):
            return np.asarray(rows != query, np.float64)
        if isinstance(self.metric, RussellRao):
            return np.asarray((rows == 0) | (query == 0), np.float64)
        return np.asarray((rows == 0) != (query == 0), np.float64)
