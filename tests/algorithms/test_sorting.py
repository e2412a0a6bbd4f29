"""The counting sort is stable."""

import numpy as np
import pytest

from nearkin.algorithms.sorting import counting_sort


@pytest.mark.parametrize("dtype", [np.int64, np.uint32])
def test_counting_sort_equals_a_stable_sort(dtype):
    keys = np.random.default_rng(0).choice([1, 2, 5], 200).astype(dtype)
    order = np.empty(200, dtype)
    starts = counting_sort(keys, 8, order)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(starts, np.searchsorted(np.sort(keys), np.arange(9)))
