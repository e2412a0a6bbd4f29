"""The packed matrix product against NumPy's."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin.simd.products import TILE_ROWS, PackedMatrix

pytestmark = pytest.mark.simd


@pytest.mark.parametrize(("n_columns", "width"), [(1, 1), (7, 32), (20, 45)])
def test_the_product_is_padded_with_zeros_and_independent_of_the_batch(n_columns, width):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(n_columns, width))
    rows = rng.normal(size=(3 * TILE_ROWS, n_columns + 2)).astype(np.float32)
    packed = PackedMatrix(matrix, n_columns + 2, width)
    products = packed.apply(rows)
    np.testing.assert_allclose(products[:, :width], rows[:, :n_columns] @ matrix, atol=1e-5)
    assert not products[:, width:].any()
    batch = rng.permutation(len(rows))[:TILE_ROWS]
    assert_array_equal(packed.apply(rows[batch]), products[batch])
