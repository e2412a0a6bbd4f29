"""Byte dot products and sums of absolute differences against NumPy, up to the extreme codes."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin.simd import byte_ops, portable
from nearkin.simd.byte_ops import (
    DIFFERENCE_WORD,
    MAX_COUNTED_WORDS,
    add_bit_counts,
    add_byte_differences,
    add_byte_products,
    total_bit_counts,
)
from nearkin.simd.cpu import MAX_UNSIGNED_CODE, REGISTER_BYTES
from nearkin.simd.loads import (
    load,
    load_column,
    store,
)

pytestmark = [pytest.mark.simd, pytest.mark.byte_product]


@pytest.fixture(params=["native", "portable"])
def n_bytes(request, monkeypatch):
    """More than one register, so that operands are split and joined."""
    if request.param == "native":
        return 2 * REGISTER_BYTES
    monkeypatch.setattr(byte_ops, "_FORM", portable)
    return 8 * REGISTER_BYTES  # A width of its own, as Numba keeps each signature's generator.


def test_byte_products(n_bytes):
    width = n_bytes // 4

    @numba.njit
    def multiply(totals, unsigned, signed, out):
        columns = load_column(signed, 0, 1, 3)
        products = add_byte_products(load(totals, 0, width), load(unsigned, 0, width), columns)
        store(out, 0, products, width)

    rng = np.random.default_rng(0)
    unsigned = rng.integers(0, MAX_UNSIGNED_CODE, (width, 4), np.uint8, endpoint=True)
    unsigned[:2] = MAX_UNSIGNED_CODE
    signed = np.array([[127] * 4, [-128] * 4, [5, -90, 0, 33]], np.int8)
    totals = rng.integers(-1000, 1000, width, np.int32)
    totals[0] = np.iinfo(np.int32).max  # Totals wrap around.
    out = np.empty((3, width), np.int32)
    multiply(totals, unsigned.view(np.int32), signed.view(np.int32), out)
    assert_array_equal(out, totals + signed.astype(np.int32) @ unsigned.astype(np.int32).T)


@pytest.mark.parametrize("word", dict.fromkeys([np.int64, DIFFERENCE_WORD]))
def test_byte_differences(word, n_bytes):
    size = np.dtype(word).itemsize
    width = n_bytes // size

    @numba.njit
    def subtract(totals, left, right, out):
        sums = add_byte_differences(
            load(totals, 0, width), load(left, 0, width), load_column(right, 0, 1, 3)
        )
        store(out, 0, sums, width)

    rng = np.random.default_rng(0)
    left = rng.integers(0, 256, (width, size), np.uint8)
    right = rng.integers(0, 256, (3, size), np.uint8)
    left[0] = right[1] = 255
    left[1] = right[0] = 0
    totals = np.arange(width, dtype=word) << (4 * size + 1)
    out = np.empty((3, width), word)
    subtract(totals, left.view(word), right.view(word), out)
    assert_array_equal(out, totals + np.abs(left.astype(int) - right[:, None]).sum(axis=2))


def test_bit_counts():
    @numba.njit
    def count(values, totals):
        counts = load(totals, 0, 16)
        for word in range(len(values)):
            counts = add_bit_counts(counts, load(values, 16 * word, 16))
        store(totals, 0, total_bit_counts(counts))

    shape = min(MAX_COUNTED_WORDS, 100), 16
    values = np.random.default_rng(0).integers(0, 2**32, shape, np.uint32)
    values[:, :2] = 0, 2**32 - 1
    totals, expected = np.zeros(16, np.int32), np.bitwise_count(values).sum(axis=0)
    count(values.view(np.int32), totals)
    assert_array_equal(totals, expected)
