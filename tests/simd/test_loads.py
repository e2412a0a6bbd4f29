"""Vector loads and stores against NumPy's indexing."""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin.simd.cpu import CACHE_LINE, REGISTER_BYTES
from nearkin.simd.loads import (
    Scratch,
    aligned_zeros,
    load,
    load_column,
    load_fields,
    load_part,
    load_square,
    load_words,
    prefetch,
    store,
)

pytestmark = pytest.mark.simd

MATRIX = np.arange(1.0, 56.0).reshape(5, 11)


def test_rows_and_columns_at_flat_offsets():
    @numba.njit
    def copy(matrix, out):
        prefetch(matrix, 1 << 40)  # Far out of bounds, which a prefetch allows.
        store(out, 1, load(matrix, 13, 8))
        store(out, 11 + 10, load_column(matrix, 4, 11, 3), 11)

    out = np.zeros_like(MATRIX)
    copy(MATRIX, out)
    expected = np.zeros_like(MATRIX)
    expected[0, 1:9] = MATRIX[1, 2:10]
    expected[1:4, 10] = MATRIX[:3, 4]
    assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_partial_loads_have_zeros_past_the_last_column(dtype):
    @numba.njit
    def copy(matrix, rows, column, out):
        store(out, 0, load_square(matrix, load(rows, 0, 4), column), 4)
        store(out, 16, load_part(matrix, 4, column, 4))

    rows = np.array([3, 0, 4, 3])
    padded = np.pad(MATRIX, ((0, 0), (0, 4)))
    out = np.empty((5, 4), dtype)
    for column in range(11):
        copy(MATRIX.astype(dtype), rows, column, out)
        assert_array_equal(out, padded[[*rows, 4], column : column + 4])


def test_a_strided_array_is_refused():
    with pytest.raises(TypeError, match="C-contiguous"):
        numba.njit(lambda values: store(values, 0, load(values, 0, 4)))(np.zeros(16)[::2])


def test_aligned_zeros():
    for n_columns in range(1, 20):
        array = aligned_zeros((3, n_columns), np.float32)
        assert array.ctypes.data % CACHE_LINE == 0
        assert_array_equal(array, np.zeros((3, n_columns), np.float32), strict=True)


def test_scratch_is_reused_within_a_thread_and_a_shape():
    scratch = Scratch()
    first = scratch.array((4,), np.int32)
    assert scratch.array((4,), np.int32) is first
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: scratch.array((4,), np.int32)).result() is not first
    assert scratch.array((5,), np.int32).shape == (5,)


@pytest.mark.parametrize(
    ("dtype", "word"), [(np.uint8, np.int32), (np.int8, np.int64), (np.int32, np.int32)]
)
def test_words_are_unsigned_bytes_and_the_last_row_repeats(dtype, word):
    @numba.njit
    def copy(matrix, byte, square, single):
        store(square, 0, load_words(matrix, 2, None, byte, square), square.shape[1])
        store(single, 0, load_words(matrix, 1, 1, byte, single))

    matrix = np.random.default_rng(0).integers(0, 256, (5, 76), np.uint8).view(dtype)
    padded = np.pad(matrix.view(np.uint8), ((0, 0), (0, 64))) ^ np.uint8(128 * (dtype == np.int8))
    side = REGISTER_BYTES // np.dtype(word).itemsize
    square, single = np.empty((side, side), word), np.empty(side, word)
    for byte in 0, 64:
        copy(matrix, byte, square, single)
        expected = padded[:, byte : byte + REGISTER_BYTES]
        assert_array_equal(square.view(np.uint8), expected[np.minimum(2 + np.arange(side), 4)])
        assert_array_equal(single.view(np.uint8), expected[1])


def test_fields_are_the_columns_of_a_table():
    @numba.njit
    def copy(table, first, out):
        for at, field in enumerate(load_fields(table, first, 4, 8)):
            store(out, 8 * at, field)

    table, out = np.arange(1, 45, dtype=np.float32).reshape(11, 4), np.empty((4, 8), np.float32)
    for first in 1, 6:
        copy(table, first, out)
        assert_array_equal(out.T, np.pad(table, ((0, 8), (0, 0)))[first : first + 8])
