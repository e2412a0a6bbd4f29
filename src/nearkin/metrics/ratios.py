"""Metrics with a division: Canberra, Bray-Curtis, and those that skip missing values."""

import math

import numpy as np

from nearkin._utils.arrays import CheckedRows, read_only
from nearkin.metrics.base import (
    FLOAT64,
    MIN_SAFE_TOTAL,
    PAIRS_AT_ONCE,
    Metric,
    Pairs,
    Queries,
    Rows,
)
from nearkin.metrics.space import Space, with_missing_last
from nearkin.simd.across import columns_of, lane
from nearkin.simd.compiler import record
from nearkin.simd.lanes import Lanes, absolute, convert, filled, maximum, where
from nearkin.simd.loads import cell, load, load_part, load_square


@record
class Canberra(Metric):
    """The sum of |a - b| / (|a| + |b|), in which 0 / 0 is 0."""

    __slots__ = ()

    cycles_per_column = 1.0

    def term(self, left: Lanes, right: Lanes) -> Lanes:
        size = absolute(left) + absolute(right)
        return where(size > 0.0, absolute(left - right) / size, 0.0)

    def box_threshold(self, distance: float, size: float, slack: float, n_columns: int) -> float:
        return distance * self.error_factor(n_columns, FLOAT64)


@record
class TwoSumMetric(Metric):
    """A metric that accumulates two sums over the columns, and then combines them."""

    __slots__ = ()

    cycles_per_column = 1.0

    def term_pair(self, left: Lanes, right: Lanes, column: int) -> tuple[Lanes, Lanes]:
        """Return both sums' terms for the columns from `column` on. Padding columns hold 0."""
        raise NotImplementedError

    def combine(
        self, first: float, second: float, rows: Rows, row: int, queries: Queries, query: int
    ) -> float:
        """Turn a pair's two sums into its distance."""
        raise NotImplementedError

    def from_filter_sum(
        self, total: float, rows: Rows, row: int, queries: Queries, query: int
    ) -> float:
        first = second = 0.0
        for column in range(0, rows.shape[1], PAIRS_AT_ONCE):
            left = convert(load_part(rows, row, column, PAIRS_AT_ONCE), np.float64)
            right = load_part(queries, query, column, PAIRS_AT_ONCE)
            first_terms, second_terms = self.term_pair(left, right, column)
            for offset in range(PAIRS_AT_ONCE):
                first += lane(first_terms, offset)
                second += lane(second_terms, offset)
        return self.combine(first, second, rows, row, queries, query)

    def measure_lanes(
        self, rows: Rows, queries: Queries, pairs: Pairs, first: int, stop: int
    ) -> None:
        row_lanes = load(pairs.rows, first, PAIRS_AT_ONCE)
        query_lanes = load(pairs.queries, first, PAIRS_AT_ONCE)
        firsts = seconds = filled(0.0, 1, PAIRS_AT_ONCE)
        for column in range(0, rows.shape[1], PAIRS_AT_ONCE):
            left = convert(load_square(rows, row_lanes, column), np.float64)
            first_terms, second_terms = self.term_pair(
                left, load_square(queries, query_lanes, column), column
            )
            for terms in columns_of(first_terms):
                firsts = firsts + terms
            for terms in columns_of(second_terms):
                seconds = seconds + terms
        for pair in range(first, stop):
            sums = lane(firsts, pair - first), lane(seconds, pair - first)
            pairs.distances[pair] = self.combine(
                sums[0], sums[1], rows, pairs.rows[pair], queries, pairs.queries[pair]
            )


@record
class BrayCurtis(TwoSumMetric):
    """The sum of |a - b| over the sum of |a + b|, in which 0 / 0 is 0."""

    __slots__ = ()

    def term_pair(self, left: Lanes, right: Lanes, column: int) -> tuple[Lanes, Lanes]:
        return absolute(left - right), absolute(left + right)

    def combine(
        self, first: float, second: float, rows: Rows, row: int, queries: Queries, query: int
    ) -> float:
        return first / second if first else 0.0

    def filter_sum(self, total: Lanes, left: Lanes, right: Lanes, column: int) -> Lanes:
        return total + absolute(left - right)

    def has_loose_filter(self) -> bool:
        return True

    def query_size(self, queries: Queries, query: int) -> float:
        size = 0.0
        for column in range(queries.shape[1]):
            size += absolute(queries[query, column])
        return size

    def box_threshold(self, distance: float, size: float, slack: float, n_columns: int) -> float:
        # The divisor is at most twice the query's size plus the filter sum.
        growth = self.error_factor(n_columns, FLOAT64)
        ratio = distance * growth + FLOAT64.tiny
        return 2 * size * ratio / (1 - ratio) * growth + FLOAT64.tiny if ratio < 1 else np.inf


@record
class MissingValueMetric(TwoSumMetric):
    """A metric over the columns present in both rows. The second sum is their total weight."""

    __slots__ = ()

    def query_size(self, queries: Queries, query: int) -> float:
        """Bound the second sum: the weight of the query's own columns, or 1 if it has none."""
        size = 0.0
        for column in range(queries.shape[1]):
            size += 0.0 if math.isnan(queries[query, column]) else self.data[0, column]
        return size if size else 1.0

    def disjoint_distance(self, rows: Rows, row: int, queries: Queries, query: int) -> float:
        """Return the distance of rows with no column in common: inf, or 0 if both are all NaN."""
        for column in range(rows.shape[1]):
            if not (math.isnan(cell(rows, row, column)) and math.isnan(queries[query, column])):
                return np.inf
        return 0.0


@record
class NanEuclidean(MissingValueMetric):
    """Euclidean distance over the shared columns, scaled up to all; `data` is a row of ones."""

    __slots__ = ()

    def term_pair(self, left: Lanes, right: Lanes, column: int) -> tuple[Lanes, Lanes]:
        squares = (left - right) * (left - right)
        shared = squares >= 0.0  # False for NaN.
        counts = where(shared, load_part(self.data, 0, column, PAIRS_AT_ONCE), 0.0)
        return where(shared, squares, 0.0), counts

    def combine(
        self, first: float, second: float, rows: Rows, row: int, queries: Queries, query: int
    ) -> float:
        if second == 0:
            return self.disjoint_distance(rows, row, queries, query)
        if MIN_SAFE_TOTAL <= first <= 2.0**900:
            return math.sqrt(first * (rows.shape[1] / second))
        scale = 2.0**-600 if first < 1 else 2.0**600
        total = 0.0
        for column in range(rows.shape[1]):
            difference = (cell(rows, row, column) - queries[query, column]) / scale
            total += 0.0 if math.isnan(difference) else difference * difference
        return math.sqrt(total * (rows.shape[1] / second)) * scale

    def filter_sum(self, total: Lanes, left: Lanes, right: Lanes, column: int) -> Lanes:
        return total + maximum((left - right) * (left - right), 0.0)  # NaN becomes 0.

    def box_threshold(self, distance: float, size: float, slack: float, n_columns: int) -> float:
        total = distance * distance * (size / n_columns) + n_columns * FLOAT64.tiny
        return total * self.error_factor(n_columns, FLOAT64)


class NanEuclideanSpace(Space):
    """Rows of numbers in which NaN is a missing value."""

    allows_nan = True
    has_box_bounds = True

    def split_coordinates(self, rows: Rows) -> Rows:
        return with_missing_last(rows)

    def fit(self, rows: CheckedRows) -> None:
        self.metric = NanEuclidean(2.0, np.ones((1, rows.shape[1])))


class CanberraSpace(Space):
    """Canberra distance."""

    is_true_metric = True
    has_box_bounds = True

    def split_coordinates(self, rows: Rows) -> Rows:
        # A term depends on the ratio of two values, and is largest where their signs differ.
        sizes = np.abs(rows, dtype=np.float64)
        typical = np.maximum(sizes.mean(axis=0), FLOAT64.tiny)
        return read_only(np.sign(rows) * (1 + np.log1p(4 * (sizes / typical))))

    def contributions(self, query: Queries, rows: Queries) -> Queries:
        sizes = np.abs(rows) + np.abs(query)
        return np.asarray(np.abs(rows - query) / np.where(sizes > 0, sizes, 1))


class BrayCurtisSpace(Space):
    """Bray-Curtis dissimilarity."""

    has_box_bounds = True

    def contributions(self, query: Queries, rows: Queries) -> Queries:
        return np.asarray(np.abs(rows - query))
