"""Cross-lane operations against NumPy."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin.simd.across import (
    columns_of,
    first_bits,
    lane,
    lane_max,
    lane_min,
    lane_sum,
    lowest_bit,
    row_bits,
    shift_in,
)
from nearkin.simd.loads import (
    load,
    load_column,
    load_square,
    store,
)

pytestmark = pytest.mark.simd

VALUES = np.random.default_rng(0).permutation(64) - 30


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_reductions_and_shifts(dtype):
    @numba.njit
    def reduce(values, out):
        row = load(values, 16, 16)
        store(out, 0, shift_in(load(values, 0, 16), row))
        return lane_sum(row), lane_min(row), lane_max(row), lane(row, 5)

    row = VALUES[16:32]
    out = np.empty(16, dtype)
    assert reduce(VALUES.astype(dtype), out) == (row.sum(), row.min(), row.max(), row[5])
    assert_array_equal(out, VALUES[15:31])


@pytest.mark.parametrize(("height", "width"), [(6, 1), (3, 8), (1, 16), (6, 16), (3, 32), (3, 64)])
def test_a_mask_packs_into_one_integer_per_row(height, width):
    @numba.njit
    def pack(values):
        return row_bits(load(values, 0, width) <= load_column(values, 40, 1, height))

    mask = VALUES[:width] <= VALUES[40 : 40 + height, None]
    expected = mask @ 2 ** np.arange(width, dtype=np.uint64)
    assert_array_equal(pack(VALUES), expected.view(np.int64))


def test_bits_of_an_integer():
    bits = numba.njit(lambda word, count: (lowest_bit(word), first_bits(count)))
    for position in range(64):
        assert bits(-1 << position, position) == (position, 2**position - 1)
    assert bits(1, 64) == bits(1, 1000) == (0, -1)


def test_transposition():
    @numba.njit
    def transpose(matrix, rows, out):
        for position, column in enumerate(columns_of(load_square(matrix, load(rows, 0, 8), 0))):
            store(out, position * 8, column)

    matrix = VALUES.reshape(8, 8)
    out = np.empty_like(matrix)
    transpose(matrix, np.arange(8), out)
    assert_array_equal(out, matrix.T)
