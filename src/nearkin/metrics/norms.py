"""The p-norms of a difference: Manhattan, Euclidean, Chebyshev and Minkowski."""

import math

import numpy as np

from nearkin.metrics.base import (
    FLOAT64,
    MAX_FLOAT,
    MIN_SAFE_TOTAL,
    Metric,
    Precision,
    Queries,
    Rows,
    ScalarMetric,
)
from nearkin.simd.compiler import inlined, record
from nearkin.simd.elementary import APPROX_POWER_EXCESS, APPROX_POWER_GROWTH, approx_power
from nearkin.simd.lanes import Lanes, absolute, maximum, minimum
from nearkin.simd.loads import cell


@inlined
def _rescaled_norm(p: float, rows: Rows, row: int, queries: Queries, query: int) -> float:
    """Measure a pair whose sum overflowed or underflowed, scaled by its largest difference."""
    largest = total = 0.0
    for column in range(rows.shape[1]):
        largest = maximum(largest, absolute(cell(rows, row, column) - queries[query, column]))
    if largest == 0.0:
        return 0.0
    for column in range(rows.shape[1]):
        total += (absolute(cell(rows, row, column) - queries[query, column]) / largest) ** p
    return float(largest * total ** (1.0 / p))


@record
class Manhattan(Metric):
    """The sum of absolute differences."""

    __slots__ = ()

    def term(self, left: Lanes, right: Lanes) -> Lanes:
        return absolute(left - right)

    def filter_threshold(
        self, norm_bound: float, slack: float, n_columns: int, precision: Precision
    ) -> float:
        return (norm_bound + slack * n_columns) * self.error_factor(n_columns, precision)


@record
class Euclidean(Metric):
    """The root of the sum of squared differences."""

    __slots__ = ()

    def term(self, left: Lanes, right: Lanes) -> Lanes:
        difference = left - right
        return difference * difference

    def finalize(self, total: float, rows: Rows, row: int, queries: Queries, query: int) -> float:
        if MIN_SAFE_TOTAL <= total <= MAX_FLOAT:
            return math.sqrt(total)
        return _rescaled_norm(2.0, rows, row, queries, query)

    def has_product_form(self) -> bool:
        return True

    def filter_threshold(
        self, norm_bound: float, slack: float, n_columns: int, precision: Precision
    ) -> float:
        norm_bound += slack * math.sqrt(n_columns)
        return (norm_bound * norm_bound + n_columns * precision.tiny) * self.error_factor(
            n_columns, precision
        )


@record
class SquaredEuclidean(Euclidean):
    """The sum of squared differences, which is filtered as its root is."""

    __slots__ = ()

    def finalize(self, total: float, rows: Rows, row: int, queries: Queries, query: int) -> float:
        return total

    def norm_bound(self, distance: float, n_columns: int) -> float:
        return math.sqrt(distance + n_columns * FLOAT64.tiny)  # Each square may have underflowed.


@record
class Chebyshev(Metric):
    """The largest absolute difference."""

    __slots__ = ()

    def term(self, left: Lanes, right: Lanes) -> Lanes:
        return absolute(left - right)

    def accumulate(self, total: Lanes, term: Lanes) -> Lanes:
        return maximum(total, term)

    def filter_threshold(
        self, norm_bound: float, slack: float, n_columns: int, precision: Precision
    ) -> float:
        return (norm_bound + slack) * self.error_factor(1, precision)


@record
class Minkowski(ScalarMetric):
    """The p-th root of the sum of the p-th powers of absolute differences, for any other p > 0."""

    __slots__ = ()

    cycles_per_column = 40.0

    def term(self, left: Lanes, right: Lanes) -> Lanes:
        return absolute(left - right) ** self.p

    def finalize(self, total: float, rows: Rows, row: int, queries: Queries, query: int) -> float:
        if MIN_SAFE_TOTAL <= total <= MAX_FLOAT:
            distance = total ** (1.0 / self.p)
        else:
            distance = _rescaled_norm(self.p, rows, row, queries, query)
        return float(minimum(distance, MAX_FLOAT))

    def filter_sum(self, total: Lanes, left: Lanes, right: Lanes, column: int) -> Lanes:
        return total + approx_power(absolute(left - right), self.p)

    def from_filter_sum(
        self, total: float, rows: Rows, row: int, queries: Queries, query: int
    ) -> float:
        return self.distance(rows, row, queries, query)

    def norm_bound(self, distance: float, n_columns: int) -> float:
        return np.inf if distance == MAX_FLOAT else distance

    def filter_threshold(
        self, norm_bound: float, slack: float, n_columns: int, precision: Precision
    ) -> float:
        norm_bound = norm_bound * APPROX_POWER_GROWTH
        slack = (slack + precision.tiny) * APPROX_POWER_GROWTH
        if self.p >= 1.0:
            total = (norm_bound + slack * n_columns ** (1.0 / self.p)) ** self.p
        else:  # No triangle inequality, but the powers are subadditive.
            total = norm_bound**self.p + n_columns * slack**self.p
        total = total * APPROX_POWER_EXCESS + n_columns * precision.tiny
        return float(total * self.error_factor(n_columns, precision))


def p_norm(p: float) -> Metric:
    """Return the p-norm metric for an exponent above 0."""
    return {1.0: Manhattan, 2.0: Euclidean, math.inf: Chebyshev}.get(p, Minkowski)(float(p))
