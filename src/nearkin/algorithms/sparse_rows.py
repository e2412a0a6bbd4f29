"""Sparse rows: their canonical form, the form that kernels take, and their exact distance."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import MAX_EXACT_INTEGER, SparseRows
from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.metrics.base import Metric
from nearkin.simd.across import first_bits, lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import absolute, count_bits, filled, maximum
from nearkin.simd.loads import load, store

_MAX_SHORT_ROW = 512  # Ranking by counting is quadratic, so a longer row is left to SciPy.
_MASK_BITS = 64
_FLOATS = np.float32, np.float64
_MIN_VALUES = 1 << 16  # Fewer are left to SciPy, as they are not worth loading a kernel.
_BLOCK_ROWS = 1 << 12
_WINDOW = 32  # The columns of a `PaddedRow` that are compared at once.
_NO_COLUMN = 2**31 - 1


@kernel
def _sort_short_rows(
    starts: NDArray[Any],
    columns: NDArray[Any],
    values: NDArray[Any],
    old_columns: NDArray[Any],
    old_values: NDArray[Any],
) -> None:
    """Put each value at its column's rank; of a repeated column, the earlier value comes first."""
    for row in range(starts.shape[0] - 1):
        start = np.uint64(starts[row])
        size = starts[row + 1] - starts[row]
        if size > _MAX_SHORT_ROW:
            continue
        for at in range(np.uint64(size)):
            old_columns[at], old_values[at] = columns[start + at], values[start + at]
        for at in range(size):
            column, slot = old_columns[at], start
            for first in range(0, size, _MASK_BITS):
                lanes = load(old_columns, first, _MASK_BITS)
                smaller = row_bits(lanes < column)[0] & first_bits(size - first)
                repeats = row_bits(lanes == column)[0] & first_bits(maximum(at - first, 0))
                slot += np.uint64(count_bits(smaller | repeats))
            columns[slot], values[slot] = column, old_values[at]


def canonical_csr(matrix: SparseRows, n_jobs: int | None) -> SparseRows:
    """Sort a valid CSR matrix of our own by column, and add up repeated columns.

    For text, SciPy's sort would be much of the time of a build, so short rows are sorted here.
    """
    if matrix.nnz >= _MIN_VALUES and matrix.dtype in _FLOATS and not matrix.has_sorted_indices:
        values = matrix.data
        columns = matrix.indices
        starts = matrix.indptr

        def sort(block: slice) -> None:
            scratch = (
                np.zeros(_MAX_SHORT_ROW, columns.dtype),
                np.empty(_MAX_SHORT_ROW, values.dtype),
            )
            _sort_short_rows(starts[block.start : block.stop + 1], columns, values, *scratch)

        run_each(sort, blocks(matrix.shape[0], _BLOCK_ROWS), n_jobs)
        matrix = sparse.csr_array(
            (values, columns, starts), matrix.shape
        )  # Resets the cached flags.
    matrix.sum_duplicates()  # This sorts too, if any long row needs it.
    return matrix


class CSRRows(NamedTuple):
    """CSR rows as kernels take them."""

    starts: NDArray[np.int64]
    columns: NDArray[np.int32]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, matrix: SparseRows) -> "CSRRows":
        """Convert a canonical CSR matrix."""
        columns = np.require(matrix.indices, np.int32, ["C", "W"])
        values = np.require(matrix.data, np.float64, ["C", "W"])
        return cls(matrix.indptr.astype(np.int64), columns, values)

    def part(self, rows: slice) -> "CSRRows":
        """View some rows, whose starts still point into all the values."""
        return CSRRows(self.starts[rows.start : rows.stop + 1], self.columns, self.values)


@kernel
def canonicalize(matrix: CSRRows, n_columns: int, scratch: CSRRows, n_rows: int) -> bool:
    """Sort the first rows of an unchecked matrix by column, where they are short.

    Give True if they need the full validation: if they are malformed, still unsorted, repeat a
    column, or hold a zero, a NaN or a huge value.
    """
    starts, columns, values = matrix
    is_unusual = starts[0] != 0 or starts[n_rows] > columns.shape[0]
    for row in range(n_rows):
        is_unusual |= starts[row] > starts[row + 1]
    if is_unusual:
        return True
    for is_retry in range(2):
        if is_retry:
            _sort_short_rows(starts[: n_rows + 1], columns, values, scratch.columns, scratch.values)
        is_unusual = False
        for row in range(n_rows):
            last = np.int64(-1)
            for at in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
                size = absolute(values[at])
                is_unusual |= (columns[at] <= last) | (not (size > 0) & (size < MAX_EXACT_INTEGER))
                last = np.int64(columns[at])
            is_unusual |= last >= n_columns
        if not is_unusual:
            break
    return is_unusual


def empty_csr(n_rows: int, n_values: int = _MAX_SHORT_ROW) -> CSRRows:
    """Make a buffer of empty rows. Its default size suits the `scratch` of `canonicalize`."""
    return CSRRows(np.zeros(n_rows + 1, np.int64), np.zeros(n_values, np.int32), np.zeros(n_values))


AlignedValues = NDArray[np.float64]  # (row or query, 1, column of their union)


def alignment_buffer(longest_row: int, longest_query: int) -> AlignedValues:
    """Make scratch space for `measure_sparse_pair` that fits any row and query."""
    return np.empty((2, 1, longest_row + longest_query))


@inlined
def measure_sparse_pair(
    metric: Metric, rows: CSRRows, row: int, queries: CSRRows, query: int, aligned: AlignedValues
) -> float:
    """Merge two rows onto the union of their columns, and measure them as dense rows."""
    at, stop = rows.starts[row], rows.starts[row + 1]
    query_at, query_stop = queries.starts[query], queries.starts[query + 1]
    count = 0
    while at < stop and query_at < query_stop:
        in_row = rows.columns[at] <= queries.columns[query_at]
        in_query = rows.columns[at] >= queries.columns[query_at]
        aligned[0, 0, count] = rows.values[at] * in_row
        aligned[1, 0, count] = queries.values[query_at] * in_query
        at = at + in_row
        query_at = query_at + in_query
        count = count + 1
    for rest in range(at, stop):
        aligned[0, 0, count], aligned[1, 0, count] = rows.values[rest], 0.0
        count += 1
    for rest in range(query_at, query_stop):
        aligned[0, 0, count], aligned[1, 0, count] = 0.0, queries.values[rest]
        count += 1
    return metric.distance(aligned[0, :, :count], 0, aligned[1, :, :count], 0)


class PaddedRow(NamedTuple):
    """A buffer for one row, after which come columns beyond any other."""

    columns: NDArray[np.int32]
    values: NDArray[np.float64]
    square: NDArray[np.float64]  # One value: the sum of the squares.

    @classmethod
    def empty(cls, longest: int) -> "PaddedRow":
        """Allocate for a row of up to so many values."""
        size = longest + _WINDOW
        return cls(np.empty(size, np.int32), np.zeros(size), np.empty(1))


@inlined
def pad_row(matrix: CSRRows, row: int, padded: PaddedRow) -> None:
    """Copy a row into the buffer."""
    start, size = np.uint64(matrix.starts[row]), matrix.starts[row + 1] - matrix.starts[row]
    square = 0.0
    for at in range(np.uint64(size)):
        padded.columns[at], padded.values[at] = (
            matrix.columns[start + at],
            matrix.values[start + at],
        )
        square += padded.values[at] * padded.values[at]
    store(padded.columns, size, filled(np.int32(_NO_COLUMN), 1, _WINDOW))
    padded.square[0] = square


@inlined
def shared_product(rows: CSRRows, row: int, other: PaddedRow) -> tuple[float, float]:
    """Give a row's product with another, and its own sum of squares, each summed in column order.

    The bits are those of dense rows, whose zeros add nothing. Each column is looked for in a
    window of the other row's, which unlike a merge has no step that waits for the last.
    """
    product = square = 0.0
    first = np.uint64(0)
    window = load(other.columns, 0, _WINDOW)
    for at in range(np.uint64(rows.starts[row]), np.uint64(rows.starts[row + 1])):
        column, value = rows.columns[at], rows.values[at]
        while other.columns[first + np.uint64(_WINDOW - 1)] < column:
            first += np.uint64(_WINDOW)
            window = load(other.columns, first, _WINDOW)
        matches = row_bits(window == column)[0]
        shared = other.values[first + np.uint64(lowest_bit(matches | 1 << _WINDOW - 1))]
        product += value * (shared * (matches != 0))
        square += value * value
    return product, square


@kernel
def _measure_candidates(
    metric: Metric,
    rows: CSRRows,
    queries: CSRRows,
    candidates: NDArray[np.int64],
    collector: Collector,
    aligned: AlignedValues,
) -> None:
    for query in range(candidates.shape[0]):
        for slot in range(candidates.shape[1]):
            row = candidates[query, slot]
            if row == NO_ROW:
                continue
            distance = measure_sparse_pair(metric, rows, row, queries, query, aligned)
            if distance <= collector.worst_distances[query]:
                collector.add(query, distance, row)


def measure_sparse_candidates(
    metric: Metric,
    rows: CSRRows,
    queries: CSRRows,
    candidates: NDArray[np.int64],
    collector: Collector,
) -> None:
    """Add each query's candidates, which are padded with `NO_ROW`, to the collector."""
    used = candidates[candidates != NO_ROW]
    longest = int((rows.starts[used + 1] - rows.starts[used]).max(initial=0))
    aligned = alignment_buffer(longest, int(np.diff(queries.starts).max()))
    _measure_candidates(metric, rows, queries, candidates, collector, aligned)
