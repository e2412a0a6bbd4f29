"""Checking and copying a large matrix of floats in one pass, where NumPy takes three."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_EXACT_INTEGER, DenseRows, read_only
from nearkin._utils.threads import balanced_blocks, map_each
from nearkin.simd.compiler import kernel
from nearkin.simd.lanes import absolute

# A smaller matrix is not worth loading a kernel. The `one_off` benchmark bears on these.
MIN_VALUES = 1 << 19
# Blocks span several huge pages, since two threads that first touch one page both wait for it.
_MAX_BLOCK_VALUES = 1 << 22


@kernel
def _copy_and_check(values: NDArray[Any], target: NDArray[Any]) -> bool:
    """Tell whether all values are ordinary, and copy them unless the target is empty."""
    limit = np.float32(MAX_EXACT_INTEGER)
    n_ordinary = np.int32(0)
    if target.shape[0]:
        for at in range(np.uint64(values.shape[0])):
            target[at] = values[at]
            n_ordinary = np.int32(n_ordinary + (absolute(values[at]) < limit))
    else:
        for at in range(np.uint64(values.shape[0])):
            n_ordinary = np.int32(n_ordinary + (absolute(values[at]) < limit))
    return bool(n_ordinary == values.shape[0])


def passes_in_one_pass(matrix: DenseRows, copy_to: DenseRows | None, n_jobs: int | None) -> bool:
    """Tell whether a matrix suits the kernel, and holds no NaN, infinity or very large value.

    If so, it has been copied to any `copy_to`, which must be of its own dtype if that is a float.
    """
    if matrix.size < MIN_VALUES or matrix.dtype not in (np.float32, np.float64):
        return False
    if not (matrix.flags.c_contiguous and matrix.flags.aligned):
        return False
    values = read_only(np.asarray(matrix).reshape(-1))
    target = np.empty(0, matrix.dtype) if copy_to is None else copy_to.reshape(-1)
    parts = balanced_blocks(len(values), MIN_VALUES, _MAX_BLOCK_VALUES, n_jobs)
    return all(map_each(lambda part: _copy_and_check(values[part], target[part]), parts, n_jobs))
