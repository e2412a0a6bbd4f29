"""Operators on lanes give NumPy's results, with NumPy's broadcasting."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin.simd.lanes import (
    absolute,
    convert,
    count_bits,
    filled,
    lane_numbers,
    maximum,
    minimum,
    reinterpret,
    where,
)
from nearkin.simd.loads import (
    load,
    load_column,
    store,
)

pytestmark = pytest.mark.simd

WIDTH = 8
ROW = np.array([3, -7, 0, 5, 2, -1, 100, 4])
OTHER = np.array([3, 2, -4, 6, 1, -1, 7, 9])


@numba.njit
def operators(left, right, out):
    a, b = load(left, 0, WIDTH), load(right, 0, WIDTH)
    zeros = b - b
    store(out, 0 * WIDTH, a + b)
    store(out, 1 * WIDTH, a - b)
    store(out, 2 * WIDTH, a * b)
    store(out, 3 * WIDTH, minimum(a, b))
    store(out, 4 * WIDTH, maximum(a, b))
    store(out, 5 * WIDTH, where(a < b, 1, zeros))
    store(out, 6 * WIDTH, where(a <= b, 1, zeros))
    store(out, 7 * WIDTH, where(a > b, 1, zeros))
    store(out, 8 * WIDTH, where(a >= b, 1, zeros))
    store(out, 9 * WIDTH, where(a == b, 1, zeros))
    store(out, 10 * WIDTH, where((a > 0) & (b > 2) | (a < -5), a, b))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_arithmetic_and_comparisons(dtype):
    a, b = ROW.astype(dtype), OTHER.astype(dtype)
    out = np.empty((11, WIDTH), dtype)
    operators(a, b, out)
    assert_array_equal(out[:5], [a + b, a - b, a * b, np.minimum(a, b), np.maximum(a, b)])
    assert_array_equal(out[5:10], [a < b, a <= b, a > b, a >= b, a == b])
    assert_array_equal(out[10], np.where((a > 0) & (b > 2) | (a < -5), a, b))


def test_every_comparison_with_nan_is_false():
    out = np.empty((11, WIDTH))
    operators(np.full(WIDTH, np.nan), OTHER.astype(np.float64), out)
    assert not out[5:10].any()


def test_rows_columns_and_scalars_broadcast():
    @numba.njit
    def broadcast(row, column, out):
        block = load(row, 0, WIDTH) - load_column(column, 0, 1, 3)
        store(out, 0, (1.0 - absolute(block)) / 4.0 + filled(np.float32(2), 3, WIDTH), WIDTH)

    row, column = ROW.astype(np.float32), OTHER[:3].astype(np.float32)
    out = np.empty((3, WIDTH), np.float32)
    broadcast(row, column, out)
    assert_array_equal(out, (1 - np.abs(row - column[:, None])) / 4 + 2)


def test_float64_does_not_fuse_a_multiplication_and_an_addition():
    @numba.njit
    def multiply_add(values, addend, out):
        a = load(values, 0, WIDTH)
        store(out, 0, a * a + addend)

    values = np.full(WIDTH, 1 + 2.0**-30)
    out = np.empty(WIDTH)
    multiply_add(values, -(values[0] * values[0]), out)
    assert not out.any()  # Fused, it would be the product's rounding error, 2**-60.


def test_bit_operations_and_conversions():
    @numba.njit
    def transform(integers, floats, out, wide):
        a, x = load(integers, 0, WIDTH), load(floats, 0, WIDTH)
        store(out, 0 * WIDTH, a >> 1)
        store(out, 1 * WIDTH, a & 6 | 1)
        store(out, 2 * WIDTH, count_bits(a))
        store(out, 3 * WIDTH, lane_numbers(WIDTH))
        store(out, 4 * WIDTH, convert(x, np.int32))
        store(out, 5 * WIDTH, reinterpret(x, np.int32))
        store(out, 6 * WIDTH, convert(convert(a, np.int8), np.int32))
        store(wide, 0, convert(a, np.float64))
        store(wide, WIDTH, convert(x, np.float64))
        return count_bits(integers[6]), absolute(floats[1]), minimum(2, 0.5), maximum(2, 3)

    a, x = (ROW * 3).astype(np.int32), (ROW * 0.7).astype(np.float32)
    out, wide = np.empty((7, WIDTH), np.int32), np.empty((2, WIDTH))
    assert transform(a, x, out, wide) == (int(a[6]).bit_count(), -x[1], 0.5, 3)
    assert_array_equal(out[:4], [a >> 1, a & 6 | 1, np.bitwise_count(a.view(np.uint32)), range(8)])
    assert_array_equal(out[4:], [x.astype(np.int32), x.view(np.int32), a.astype(np.int8)])
    assert_array_equal(wide, [a, x])
