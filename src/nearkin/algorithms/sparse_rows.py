"""Putting sparse rows in canonical form, which for text is much of the time of a build."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.base import SearchRequest
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.metrics.base import Metric
from nearkin.simd.across import first_bits, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import count_bits
from nearkin.simd.loads import load

_LONGEST = 64
_FLOATS = np.float32, np.float64
_MIN_VALUES, _BLOCK_ROWS = 1 << 16, 1 << 13


@kernel
def _sort_short_rows(
    starts: NDArray[Any],
    columns: NDArray[Any],
    values: NDArray[Any],
    held_columns: NDArray[Any],
    held_values: NDArray[Any],
) -> None:
    """Put each value at its column's rank; of a repeated column, the earlier value comes first."""
    for row in range(starts.shape[0] - 1):
        start, size = np.uint64(starts[row]), starts[row + 1] - starts[row]
        if size > _LONGEST:
            continue
        for at in range(np.uint64(size)):
            held_columns[at], held_values[at] = columns[start + at], values[start + at]
        held, used = load(held_columns, 0, _LONGEST), first_bits(size)
        for at in range(size):
            column = held_columns[at]
            before = row_bits(held < column)[0] & used | row_bits(held == column)[0] & first_bits(
                at
            )
            place = start + np.uint64(count_bits(before))
            columns[place], values[place] = column, held_values[at]


def canonical(matrix: Any, n_jobs: int | None) -> Any:
    """Sort a valid CSR matrix of our own by column, and add up repeated columns."""
    if matrix.nnz >= _MIN_VALUES and matrix.dtype in _FLOATS and not matrix.has_sorted_indices:
        values, columns, starts = matrix.data, matrix.indices, matrix.indptr

        def sort(block: slice) -> None:
            held = np.zeros(_LONGEST, columns.dtype), np.empty(_LONGEST, values.dtype)
            _sort_short_rows(starts[block.start : block.stop + 1], columns, values, *held)

        run_each(sort, blocks(matrix.shape[0], _BLOCK_ROWS), n_jobs)
        matrix = sparse.csr_array((values, columns, starts), matrix.shape)  # It forgets its flags.
    matrix.sum_duplicates()  # This sorts too, if any long row needs it.
    return matrix


class Sparse(NamedTuple):
    """CSR rows as kernels take them."""

    starts: NDArray[np.int64]
    columns: NDArray[np.int32]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, matrix: Any) -> "Sparse":
        """Convert a canonical CSR matrix."""
        columns, values = (
            np.require(matrix.indices, np.int32, ["C", "W"]),
            np.require(matrix.data, np.float64, ["C", "W"]),
        )
        return cls(matrix.indptr.astype(np.int64), columns, values)


Lines = NDArray[np.float64]  # Room for the values of the two longest rows, twice.


def lines_for(longest_row: int, queries: Sparse) -> Lines:
    """Make room to line any pair up."""
    return np.empty((2, 1, longest_row + int(np.diff(queries.starts).max())))


@inlined
def measure_pair(
    metric: Metric, rows: Sparse, row: int, queries: Sparse, query: int, lines: Lines
) -> float:
    """Line two rows' values up, and measure them as dense rows: zeros add nothing."""
    at, stop = rows.starts[row], rows.starts[row + 1]
    query_at, query_stop = queries.starts[query], queries.starts[query + 1]
    count = 0
    while at < stop and query_at < query_stop:
        in_row = rows.columns[at] <= queries.columns[query_at]
        in_query = rows.columns[at] >= queries.columns[query_at]
        lines[0, 0, count] = rows.values[at] * in_row
        lines[1, 0, count] = queries.values[query_at] * in_query
        at, query_at, count = at + in_row, query_at + in_query, count + 1
    for rest in range(at, stop):
        lines[0, 0, count], lines[1, 0, count] = rows.values[rest], 0.0
        count += 1
    for rest in range(query_at, query_stop):
        lines[0, 0, count], lines[1, 0, count] = 0.0, queries.values[rest]
        count += 1
    return metric.distance(lines[0, :, :count], 0, lines[1, :, :count], 0)


@kernel
def _measure(
    metric: Metric,
    rows: Sparse,
    queries: Sparse,
    candidates: NDArray[np.int64],
    collector: Collector,
    lines: Lines,
) -> None:
    for query in range(candidates.shape[0]):
        for place in range(candidates.shape[1]):
            row = candidates[query, place]
            distance = (
                np.inf if row == NO_ROW else measure_pair(metric, rows, row, queries, query, lines)
            )
            if row != NO_ROW and distance <= collector.worst_distances[query]:
                collector.add(query, distance, row)


def measure_sparse_candidates(
    metric: Metric,
    rows: Sparse,
    queries: Sparse,
    candidates: NDArray[np.int64],
    request: SearchRequest,
) -> Collector:
    """Collect from a block of queries' candidates, among which `NO_ROW` is nothing."""
    collector, real = request.collector(len(candidates)), candidates[candidates != NO_ROW]
    longest = int((rows.starts[real + 1] - rows.starts[real]).max(initial=0))
    _measure(metric, rows, queries, candidates, collector, lines_for(longest, queries))
    return collector
