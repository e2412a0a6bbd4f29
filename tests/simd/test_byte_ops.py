"""Byte dot products and sums of absolute differences against NumPy, up to the extreme codes."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin.simd.byte_ops import add_byte_differences, add_byte_products
from nearkin.simd.cpu import MAX_UNSIGNED_CODE, REGISTER_BYTES
from nearkin.simd.loads import (
    load,
    load_column,
    store,
)

pytestmark = [pytest.mark.simd, pytest.mark.byte_product]

N_BYTES = 2 * REGISTER_BYTES  # More than one register, so that operands are split and joined.
WORDS = N_BYTES // 4
LONGS = N_BYTES // 8


def test_byte_products():
    @numba.njit
    def multiply(totals, unsigned, signed, out):
        columns = load_column(signed, 0, 1, 3)
        products = add_byte_products(load(totals, 0, WORDS), load(unsigned, 0, WORDS), columns)
        store(out, 0, products, WORDS)

    rng = np.random.default_rng(0)
    unsigned = rng.integers(0, MAX_UNSIGNED_CODE, (WORDS, 4), np.uint8, endpoint=True)
    unsigned[:2] = MAX_UNSIGNED_CODE
    signed = np.array([[127] * 4, [-128] * 4, [5, -90, 0, 33]], np.int8)
    totals = rng.integers(-1000, 1000, WORDS, np.int32)
    totals[0] = np.iinfo(np.int32).max  # Totals wrap around.
    out = np.empty((3, WORDS), np.int32)
    multiply(totals, unsigned.view(np.int32), signed.view(np.int32), out)
    assert_array_equal(out, totals + signed.astype(np.int32) @ unsigned.astype(np.int32).T)


def test_byte_differences():
    @numba.njit
    def subtract(totals, left, right, out):
        sums = add_byte_differences(
            load(totals, 0, LONGS), load(left, 0, LONGS), load_column(right, 0, 1, 3)
        )
        store(out, 0, sums, LONGS)

    rng = np.random.default_rng(0)
    left = rng.integers(0, 256, (LONGS, 8), np.uint8)
    right = rng.integers(0, 256, (3, 8), np.uint8)
    left[0] = right[1] = 255
    left[1] = right[0] = 0
    totals = np.arange(LONGS) << 33
    out = np.empty((3, LONGS), np.int64)
    subtract(totals, left.view(np.int64), right.view(np.int64), out)
    assert_array_equal(out, totals + np.abs(left.astype(int) - right[:, None]).sum(axis=2))
