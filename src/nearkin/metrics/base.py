"""The compiled side of a metric: its exact distance, and a cheap sum for filtering rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import DenseRows
from nearkin.simd.across import columns_of, lane
from nearkin.simd.compiler import inlined, record
from nearkin.simd.cpu import REGISTER_BYTES
from nearkin.simd.lanes import Lanes, convert, filled, minimum
from nearkin.simd.loads import cell, load, load_square

# What kernels take: dense rows of any stored dtype, and queries as float64.
Rows = DenseRows
Queries = NDArray[np.float64]

# Sums outside this range may have lost digits to underflow, or have overflowed.
MIN_SAFE_TOTAL = 2.0**-900
MAX_FLOAT = float(np.finfo(np.float64).max)

PAIRS_AT_ONCE = REGISTER_BYTES // 8  # One register of float64; a larger square would spill.


class Precision(NamedTuple):
    """The rounding errors of the float type in which a filter sum is computed."""

    unit: float  # The unit roundoff: the largest relative error of one operation.
    tiny: float  # The smallest normal number.


FLOAT32 = Precision(2.0**-24, 2.0**-126)
FLOAT64 = Precision(2.0**-53, 2.0**-1022)


@inlined
def sum_error(n_terms: int, precision: Precision) -> float:
    """Bound the relative error of a sum of non-negative terms (Higham, 4.2), with room to spare."""
    return 4.0 * (n_terms + 8) * precision.unit


class Pairs(NamedTuple):
    """A buffer of (query, row) pairs to measure, and of their distances."""

    queries: NDArray[np.int64]
    rows: NDArray[np.int64]
    distances: NDArray[np.float64]


class _Parameters(NamedTuple):
    p: float = 2.0
    data: Any = None  # Any other parameter: weights, a matrix or a function.


@record
class Metric(_Parameters):
    """A metric as kernels see it. By default it accumulates one term per column into a total.

    Terms are computed in float64 and accumulated from the first column to the last, without FMA.
    Each SIMD lane holds a different pair, so vector and scalar code give the same bits.

    A p-norm also has a *filter sum*: the norm before its root is taken, which may be computed in
    low precision. For a pair within a distance d, it never exceeds
    `filter_threshold` of `norm_bound` of d, so a search may skip any row whose
    filter sum is larger. Any other metric whose terms grow as a row moves away from the query can
    give a filter sum and a `box_threshold`, which is all that a k-d tree needs.
    """

    __slots__ = ()

    # Whether the p-norm applies to the rows once they are scaled to length 1.
    on_unit_rows = False
    # The approximate cost of measuring one column, for the model that chooses an algorithm.
    cycles_per_column = 0.5

    def term(self, left: Lanes, right: Lanes) -> Lanes:
        """Return one column's term."""
        raise NotImplementedError

    def accumulate(self, total: Lanes, term: Lanes) -> Lanes:
        """Add a term to a total."""
        return total + term

    def finalize(self, total: float, rows: Rows, row: int, queries: Queries, query: int) -> float:
        """Turn a pair's total into its distance."""
        return total

    def distance(self, rows: Rows, row: int, queries: Queries, query: int) -> float:
        """Return the exact distance of one pair."""
        total = 0.0
        for column in range(rows.shape[1]):
            total = self.accumulate(
                total, self.term(cell(rows, row, column), queries[query, column])
            )
        return self.finalize(total, rows, row, queries, query)

    def measure(self, rows: Rows, queries: Queries, pairs: Pairs, count: int) -> None:
        """Compute the exact distances of the first `count` of `pairs`."""
        for padding in range(count, count + PAIRS_AT_ONCE):  # Unused lanes repeat pair 0.
            pairs.rows[padding], pairs.queries[padding] = pairs.rows[0], pairs.queries[0]
        for first in range(0, count, PAIRS_AT_ONCE):
            self.measure_lanes(rows, queries, pairs, first, minimum(first + PAIRS_AT_ONCE, count))

    def measure_lanes(
        self, rows: Rows, queries: Queries, pairs: Pairs, first: int, stop: int
    ) -> None:
        """Measure up to `PAIRS_AT_ONCE` pairs, one in each lane."""
        row_lanes = load(pairs.rows, first, PAIRS_AT_ONCE)
        query_lanes = load(pairs.queries, first, PAIRS_AT_ONCE)
        totals = filled(0.0, 1, PAIRS_AT_ONCE)
        for column in range(0, rows.shape[1], PAIRS_AT_ONCE):
            left = convert(load_square(rows, row_lanes, column), np.float64)
            for terms in columns_of(self.term(left, load_square(queries, query_lanes, column))):
                totals = self.accumulate(totals, terms)
        for pair in range(first, stop):
            row, query = pairs.rows[pair], pairs.queries[pair]
            pairs.distances[pair] = self.finalize(
                lane(totals, pair - first), rows, row, queries, query
            )

    def filter_sum(self, total: Lanes, left: Lanes, right: Lanes, column: int) -> Lanes:
        """Add one column to a filter sum."""
        return self.accumulate(total, self.term(left, right))

    def has_product_form(self) -> bool:
        """Tell whether the filter sum is that of squared differences."""
        return False

    def is_inner_product(self) -> bool:
        """Tell whether the distance is minus the inner product, which has filters of its own."""
        return False

    def from_filter_sum(
        self, total: float, rows: Rows, row: int, queries: Queries, query: int
    ) -> float:
        """Return a pair's exact distance, given its filter sum in float64 and column order."""
        return self.finalize(total, rows, row, queries, query)

    def has_loose_filter(self) -> bool:
        """Tell whether a k-d tree's filter sum may pass many rows that are too far."""
        return False

    def norm_bound(self, distance: float, n_columns: int) -> float:
        """Bound the p-norm of a pair that is reported at `distance`, up to a relative error."""
        return distance

    def filter_threshold(
        self, norm_bound: float, slack: float, n_columns: int, precision: Precision
    ) -> float:
        """Bound the filter sum of a pair whose p-norm is at most `norm_bound`.

        `slack` is the largest absolute error of the difference in any one column.
        """
        return np.inf

    def query_size(self, queries: Queries, query: int) -> float:
        """Return what `box_threshold` needs to know of a query."""
        return 0.0

    def box_threshold(self, distance: float, size: float, slack: float, n_columns: int) -> float:
        """Bound the float64 filter sum of a pair within `distance`, and so of its row's box."""
        return self.filter_threshold(
            self.norm_bound(distance, n_columns), slack, n_columns, FLOAT64
        )

    def error_factor(self, n_columns: int, precision: Precision) -> float:
        """Return a factor that covers the relative error of a filter sum and of a distance."""
        return 1.0 + sum_error(n_columns, precision)


@record
class ScalarMetric(Metric):
    """A metric with no SIMD form: `distance` is called for each pair."""

    __slots__ = ()

    cycles_per_column = 4.0

    def measure_lanes(
        self, rows: Rows, queries: Queries, pairs: Pairs, first: int, stop: int
    ) -> None:
        for pair in range(first, stop):
            pairs.distances[pair] = self.distance(
                rows, pairs.rows[pair], queries, pairs.queries[pair]
            )
