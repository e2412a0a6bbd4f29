"""What every metric provides: its one exact distance, and a cheap screen that rules rows out."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.simd.across import columns_of, lane
from nearkin.simd.compiler import record
from nearkin.simd.lanes import Lanes, convert, filled, minimum
from nearkin.simd.loads import load, load_square

Rows = NDArray[np.float32] | NDArray[np.float64]
Queries = NDArray[np.float64]

# Sums outside this range may have lost digits to underflow, or have overflowed.
MIN_SAFE_TOTAL = 2.0**-900
MAX_FLOAT = float(np.finfo(np.float64).max)

PAIRS_AT_ONCE = 8


class Precision(NamedTuple):
    """The rounding of the floats in which a screen is computed."""

    unit: float  # The largest relative error of one operation.
    tiny: float  # The smallest normal number.


FLOAT32 = Precision(2.0**-24, 2.0**-126)
FLOAT64 = Precision(2.0**-53, 2.0**-1022)


class Pairs(NamedTuple):
    """A list of (query, row) pairs to measure, with room for their distances."""

    queries: NDArray[np.int64]
    rows: NDArray[np.int64]
    distances: NDArray[np.float64]

    @classmethod
    def empty(cls, capacity: int) -> "Pairs":
        """Make room for `capacity` pairs."""
        size = capacity + PAIRS_AT_ONCE
        return cls(np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size))


class _Parameters(NamedTuple):
    p: float = 2.0
    data: Any = None  # Whatever else the metric needs: weights, a matrix, a function.


@record
class Metric(_Parameters):
    """A metric as kernels see it: by default, one term for each column, folded into a total.

    Terms are computed in float64 and folded from the first column to the last, never fused. A
    SIMD lane holds a pair of its own, so vectors and scalars give the same bits.

    A metric that is a p-norm also has a *screen*, a sum that grows with the norm and may be
    computed sloppily: a pair within a given reach never screens above the `cutoff` of that reach.
    """

    __slots__ = ()

    # Whether the p-norm applies to the rows once they are scaled to length 1.
    on_unit_rows = False
    # Roughly the cycles that measuring one column takes, for weighing algorithms up.
    cycles_per_column = 0.5

    def term(self, left: Lanes, right: Lanes) -> Lanes:
        """Give what one column contributes."""
        raise NotImplementedError

    def accumulate(self, total: Lanes, term: Lanes) -> Lanes:
        """Take one more term into a total."""
        return total + term

    def finalize(self, total: float, rows: Rows, row: int, queries: Queries, query: int) -> float:
        """Turn a pair's total into its distance."""
        return total

    def distance(self, rows: Rows, row: int, queries: Queries, query: int) -> float:
        """Measure one pair."""
        total = 0.0
        for column in range(rows.shape[1]):
            total = self.accumulate(
                total, self.term(np.float64(rows[row, column]), queries[query, column])
            )
        return self.finalize(total, rows, row, queries, query)

    def measure(self, rows: Rows, queries: Queries, pairs: Pairs, count: int) -> None:
        """Measure the first `count` of `pairs`."""
        for padding in range(count, count + PAIRS_AT_ONCE):  # Spare lanes repeat a real pair.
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

    def screen(self, total: Lanes, left: Lanes, right: Lanes) -> Lanes:
        """Take one more column into a screen."""
        return self.accumulate(total, self.term(left, right))

    def from_screen(
        self, total: float, rows: Rows, row: int, queries: Queries, query: int
    ) -> float:
        """Give the distance of a pair that was screened in float64, first column to last."""
        return self.finalize(total, rows, row, queries, query)

    def reach(self, distance: float, n_columns: int) -> float:
        """Give the largest p-norm of a pair that is reported at `distance`, to a relative error."""
        return distance

    def cutoff(self, reach: float, slack: float, n_columns: int, precision: Precision) -> float:
        """Bound the screen of a pair within `reach` whose differences are each off by `slack`."""
        raise NotImplementedError

    def error_factor(self, n_columns: int, precision: Precision) -> float:
        """Give a factor that covers the relative error of a screen and of a measurement."""
        return 1.0 + 4.0 * (n_columns + 8) * precision.unit


@record
class ScalarMetric(Metric):
    """A metric with no vector form, whose `distance` measures each pair."""

    __slots__ = ()

    cycles_per_column = 4.0

    def measure_lanes(
        self, rows: Rows, queries: Queries, pairs: Pairs, first: int, stop: int
    ) -> None:
        for pair in range(first, stop):
            pairs.distances[pair] = self.distance(
                rows, pairs.rows[pair], queries, pairs.queries[pair]
            )
