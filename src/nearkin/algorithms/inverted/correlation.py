"""Correlation distance on sparse rows, without making them dense.

Centring turns all the zeros of a row into one number, z. So with s for the centred row less z,
which is sparse, the product of two centred rows of d columns is ``s . s' - d z z'``. That is an
inner product with one more column, by which an inverted index finds candidates. That index
rules rows out by positive products only, so the rows' last column is shifted to be 0 or more.

A candidate's distance must have the bits of the dense rows' distance, which sums over every column
in order. `add_repeatedly` gives those bits for a whole run of zeros in a few steps.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import Floats, SparseRows
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.algorithms.inverted.algorithm import InvertedIndex
from nearkin.algorithms.sparse_rows import CSRRows
from nearkin.algorithms.transformed import FilterAndRefine
from nearkin.metrics.base import FLOAT64
from nearkin.metrics.cosine import are_safe_squares, cosine_error, cosine_from_sums
from nearkin.metrics.inner_product import InnerProduct
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import absolute, maximum, minimum

_FRACTION_BITS = 52
_MIN_JUMP = 8  # Fewer additions are quicker one by one.
# The columns of `CenteredRows.summaries`: a row's first value, the mean of its values less that,
# and its centred values' sum of squares and largest magnitude.
_FIRST, _MEAN, _SQUARE, _LARGEST = range(4)


@inlined
def _binade(value: float) -> int:
    """Give the sign and the exponent of a float. All floats that share them are evenly spaced."""
    return int(np.float64(value).view(np.int64) >> _FRACTION_BITS)


@kernel
def add_repeatedly(total: float, term: float, count: int) -> float:
    """Give the result of ``total += term``, done `count` times, with every rounding.

    Within a binade, each addition but the first moves the total by the same number of floats. (The
    first may differ, as a tie rounds to even.) So all that stay in the binade are done at once.
    """
    while count >= _MIN_JUMP:
        first = total + term
        second = first + term
        if second == first or not math.isfinite(second):
            return second
        count -= 2
        is_steady = _binade(total) == _binade(second)
        total = second
        if is_steady:
            bits = np.float64(second).view(np.int64)
            step = bits - np.float64(first).view(np.int64)
            place = bits & ((1 << _FRACTION_BITS) - 1)
            # The lowest float of a binade is left out, as the spacing below it is finer.
            n_free = (1 << _FRACTION_BITS) - 1 - place if step > 0 else maximum(place - 1, 0)
            n_steps = count
            if float(count) * float(abs(step)) >= n_free:
                n_steps = minimum(count, n_free // abs(step))
            total = float(np.int64(bits + n_steps * step).view(np.float64))
            count -= n_steps
    for _ in range(count):
        total += term
    return total


class CenteredRows(NamedTuple):
    """Sparse rows, with what it takes to centre them as `CorrelationSpace.prepare` does."""

    matrix: CSRRows
    n_columns: int
    summaries: Floats

    @classmethod
    def of(cls, matrix: SparseRows) -> "CenteredRows":
        """Summarise a canonical CSR matrix."""
        rows = cls(CSRRows.of(matrix), int(matrix.shape[1]), np.empty((matrix.shape[0], 4)))
        _summarize(rows)
        return rows


@inlined
def _centered(rows: CenteredRows, row: int, value: float) -> float:
    return float((value - rows.summaries[row, _FIRST]) - rows.summaries[row, _MEAN])


@kernel
def _product(
    rows: CenteredRows, row: int, others: CenteredRows, other: int, is_rescaled: bool | np.bool_
) -> float:
    """Sum the products of two centred rows over all the columns, from the first to the last."""
    left, right = rows.matrix, others.matrix
    left_scale = rows.summaries[row, _LARGEST] if is_rescaled else 1.0
    right_scale = others.summaries[other, _LARGEST] if is_rescaled else 1.0
    of_zeros = (_centered(rows, row, 0.0) / left_scale) * (
        _centered(others, other, 0.0) / right_scale
    )
    at, other_at = left.starts[row], right.starts[other]
    total = 0.0
    n_done = 0
    while True:
        own_column = left.columns[at] if at < left.starts[row + 1] else rows.n_columns
        other_column = (
            right.columns[other_at] if other_at < right.starts[other + 1] else rows.n_columns
        )
        column = minimum(own_column, other_column)
        total = add_repeatedly(total, of_zeros, column - n_done)
        if column == rows.n_columns:
            return total
        value = left.values[at] if own_column == column else 0.0
        other_value = right.values[other_at] if other_column == column else 0.0
        total += (_centered(rows, row, value) / left_scale) * (
            _centered(others, other, other_value) / right_scale
        )
        at += own_column == column
        other_at += other_column == column
        n_done = column + 1


@kernel
def _summarize(rows: CenteredRows) -> None:
    starts, columns, values = rows.matrix
    for row in range(rows.summaries.shape[0]):
        start, stop = starts[row], starts[row + 1]
        first = values[start] if start < stop and columns[start] == 0 else 0.0
        total = 0.0
        n_done = 0
        for at in range(start, stop):
            total = add_repeatedly(total, -first, columns[at] - n_done) + (values[at] - first)
            n_done = columns[at] + 1
        total = add_repeatedly(total, -first, rows.n_columns - n_done)
        rows.summaries[row, _FIRST], rows.summaries[row, _MEAN] = first, total / rows.n_columns
        largest = absolute(_centered(rows, row, 0.0)) if stop - start < rows.n_columns else 0.0
        for at in range(start, stop):
            largest = maximum(largest, absolute(_centered(rows, row, values[at])))
        rows.summaries[row, _LARGEST] = largest
        rows.summaries[row, _SQUARE] = _product(rows, row, rows, row, np.bool_(False))


@inlined
def _distance(rows: CenteredRows, row: int, queries: CenteredRows, query: int) -> float:
    """Do what `Cosine.distance` does for the centred rows."""
    if rows.summaries[row, _LARGEST] == 0.0 or queries.summaries[query, _LARGEST] == 0.0:
        return 1.0
    square, query_square = rows.summaries[row, _SQUARE], queries.summaries[query, _SQUARE]
    is_rescaled = not are_safe_squares(square, query_square)
    if is_rescaled:
        square = _product(rows, row, rows, row, is_rescaled)
        query_square = _product(queries, query, queries, query, is_rescaled)
    return cosine_from_sums(_product(rows, row, queries, query, is_rescaled), square, query_square)


@kernel
def measure_correlations(
    rows: CenteredRows, queries: CenteredRows, candidates: NDArray[np.int64], collector: Collector
) -> None:
    """Add each query's candidates, which are padded with `NO_ROW`, to the collector."""
    for query in range(candidates.shape[0]):
        for slot in range(candidates.shape[1]):
            row = candidates[query, slot]
            if row != NO_ROW:
                collector.add(query, _distance(rows, row, queries, query), row)


@kernel
def _fill_points(rows: CenteredRows, points: CSRRows, bounds: Floats) -> None:
    starts, columns, values = rows.matrix
    root = math.sqrt(rows.n_columns)
    for row in range(rows.summaries.shape[0]):
        start, stop = starts[row], starts[row + 1]
        points.columns[stop + row] = rows.n_columns
        for at in range(start, stop):
            points.columns[at + row] = columns[at]
        scale = rows.summaries[row, _LARGEST]
        if scale == 0.0:
            continue
        zero = _centered(rows, row, 0.0) / scale
        n_zeros = rows.n_columns - (stop - start)
        total, square = n_zeros * zero, n_zeros * zero * zero
        for at in range(start, stop):
            value = _centered(rows, row, values[at]) / scale
            total += value
            square += value * value
            points.values[at + row] = value - zero
        points.values[stop + row] = -root * zero
        length = math.sqrt(square)
        point_square = 0.0
        for at in range(start + row, stop + row + 1):
            points.values[at] /= length
            point_square += points.values[at] * points.values[at]
        bounds[0, row] = 1.0 + math.sqrt(point_square)
        bounds[1, row] = absolute(total) / (root * length) + (stop - start + 4) * FLOAT64.unit


def _points(rows: CenteredRows) -> tuple[CSRRows, Floats]:
    """Give s and then ``-sqrt(d) * z`` of each row, over the centred row's length.

    Also give two bounds for each: on the length of its point, and on the *residual*, which is the
    cosine between its centred row and a constant one. Only rounding keeps that from being 0.
    """
    n_rows = len(rows.summaries)
    starts = rows.matrix.starts + np.arange(n_rows + 1)
    points = CSRRows(starts, np.empty(starts[-1], np.int32), np.zeros(starts[-1]))
    bounds = np.zeros((2, n_rows))
    _fill_points(rows, points, bounds)
    return points, bounds


def _as_matrix(points: CSRRows, n_columns: int) -> SparseRows:
    matrix = sparse.csr_array(points[::-1], (len(points.starts) - 1, n_columns + 1))
    matrix.eliminate_zeros()
    return matrix


class SparseCorrelation(FilterAndRefine):
    """Exact search on sparse rows under correlation distance."""

    def __init__(self, rows: SparseRows, params: BuildParams) -> None:
        self._centered_rows = CenteredRows.of(rows)
        points, bounds = _points(self._centered_rows)
        lasts = points.starts[1:] - 1
        self._shift = float(points.values[lasts].max())
        points.values[lasts] = self._shift - points.values[lasts]
        inner = InvertedIndex(
            _as_matrix(points, rows.shape[1]), params._replace(metric=InnerProduct())
        )
        super().__init__(rows, params, inner, growth=1.0)
        self._max_length, self._max_residual = bounds.max(axis=1)

    def _embed(self, queries: SparseRows) -> tuple[SparseRows, Floats]:
        points, (lengths, residuals) = _points(CenteredRows.of(queries))
        rounding = 8 * cosine_error(queries.shape[1]) * (1 + lengths * self._max_length)
        errors = rounding + 2 * (lengths * self._max_residual + residuals * self._max_length)
        return _as_matrix(points, queries.shape[1]), errors

    def _inner_distances(self, distances: Floats, points: SparseRows) -> Floats:
        is_last = points.indices == points.shape[1] - 1
        lasts = np.zeros(len(distances))
        lasts[np.searchsorted(points.indptr, np.flatnonzero(is_last), "right") - 1] = points.data[
            is_last
        ]
        return distances - 1.0 - self._shift * lasts

    def _measure(
        self, queries: SparseRows, candidates: NDArray[np.int64], collector: Collector
    ) -> None:
        measure_correlations(self._centered_rows, CenteredRows.of(queries), candidates, collector)
