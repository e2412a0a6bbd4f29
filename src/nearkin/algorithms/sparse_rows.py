"""Putting sparse rows in canonical form, which for text is much of the time of a build."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.threads import blocks, run_each
from nearkin.simd.across import first_bits, row_bits
from nearkin.simd.compiler import kernel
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
