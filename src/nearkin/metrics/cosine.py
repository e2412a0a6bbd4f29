"""Cosine distance, which is filtered as the Euclidean distance between unit-length rows."""

import math

import numpy as np

from nearkin.metrics.base import FLOAT64, PAIRS_AT_ONCE, Pairs, Queries, Rows, sum_error
from nearkin.metrics.norms import Euclidean
from nearkin.simd.across import columns_of, lane
from nearkin.simd.compiler import inlined, record
from nearkin.simd.lanes import absolute, convert, filled, maximum, minimum
from nearkin.simd.loads import cell, load, load_square

# The product of two squared lengths in this range neither overflows nor underflows.
_MIN_SAFE, _MAX_SAFE = 2.0**-450, 2.0**450


@inlined
def cosine_error(n_columns: int) -> float:
    """Bound the absolute error of a reported cosine distance, and of scaling rows to length 1."""
    return sum_error(n_columns, FLOAT64)


@inlined
def _largest_magnitude(rows: Rows, row: int) -> float:
    largest = 0.0
    for column in range(rows.shape[1]):
        largest = maximum(largest, absolute(cell(rows, row, column)))
    return largest


@inlined
def cosine_from_sums(product: float, left_square: float, right_square: float) -> float:
    """Give the distance of two rows, from their product and their squared lengths."""
    # sqrt(x * x) is exactly x, so the distance from a row to itself is exactly 0.
    distance = 1.0 - product / math.sqrt(left_square * right_square)
    return float(minimum(maximum(distance, 0.0), 2.0))


@inlined
def are_safe_squares(left_square: float, right_square: float) -> bool:
    """Tell whether two squared lengths need no rescaling."""
    smaller, larger = minimum(left_square, right_square), maximum(left_square, right_square)
    return bool(smaller >= _MIN_SAFE and larger <= _MAX_SAFE)


@inlined
def _rescaled_cosine(rows: Rows, row: int, queries: Queries, query: int) -> float:
    """Measure a pair with a huge, tiny or zero row, dividing each row by its largest value."""
    left_scale, right_scale = _largest_magnitude(rows, row), _largest_magnitude(queries, query)
    if left_scale == 0.0 or right_scale == 0.0:
        return 1.0
    product = left_square = right_square = 0.0
    for column in range(rows.shape[1]):
        left, right = cell(rows, row, column) / left_scale, queries[query, column] / right_scale
        product += left * right
        left_square += left * left
        right_square += right * right
    return cosine_from_sums(product, left_square, right_square)


@record
class Cosine(Euclidean):
    """One minus the cosine of the angle between two rows; a zero row is at 1 from everything."""

    __slots__ = ()

    on_unit_rows = True
    cycles_per_column = 1.0

    def distance(self, rows: Rows, row: int, queries: Queries, query: int) -> float:
        product = left_square = right_square = 0.0
        for column in range(rows.shape[1]):
            left, right = cell(rows, row, column), queries[query, column]
            product += left * right
            left_square += left * left
            right_square += right * right
        if are_safe_squares(left_square, right_square):
            return cosine_from_sums(product, left_square, right_square)
        return _rescaled_cosine(rows, row, queries, query)

    def measure_lanes(
        self, rows: Rows, queries: Queries, pairs: Pairs, first: int, stop: int
    ) -> None:
        row_lanes = load(pairs.rows, first, PAIRS_AT_ONCE)
        query_lanes = load(pairs.queries, first, PAIRS_AT_ONCE)
        products = left_squares = right_squares = filled(0.0, 1, PAIRS_AT_ONCE)
        for column in range(0, rows.shape[1], PAIRS_AT_ONCE):
            lefts = columns_of(convert(load_square(rows, row_lanes, column), np.float64))
            rights = columns_of(load_square(queries, query_lanes, column))
            for offset in range(PAIRS_AT_ONCE):
                left, right = lefts[offset], rights[offset]
                products = products + left * right
                left_squares = left_squares + left * left
                right_squares = right_squares + right * right
        for pair in range(first, stop):
            at = pair - first
            left_square, right_square = lane(left_squares, at), lane(right_squares, at)
            if are_safe_squares(left_square, right_square):
                distance = cosine_from_sums(lane(products, at), left_square, right_square)
            else:
                distance = _rescaled_cosine(rows, pairs.rows[pair], queries, pairs.queries[pair])
            pairs.distances[pair] = distance

    def from_filter_sum(
        self, total: float, rows: Rows, row: int, queries: Queries, query: int
    ) -> float:
        return self.distance(rows, row, queries, query)

    def norm_bound(self, distance: float, n_columns: int) -> float:
        return math.sqrt(2.0 * (distance + cosine_error(n_columns)))
