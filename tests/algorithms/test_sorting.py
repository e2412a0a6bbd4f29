"""The counting sort is stable."""

import numpy as np
import pytest

from nearkin.algorithms.sorting import bucket_buffer, counting_sort, sort_found
from nearkin.simd.compiler import kernel

SORT_FOUND = kernel(sort_found)


@pytest.mark.parametrize("dtype", [np.int64, np.uint32])
def test_counting_sort_equals_a_stable_sort(dtype):
    keys = np.random.default_rng(0).choice([1, 2, 5], 200).astype(dtype)
    order = np.empty(200, dtype)
    starts = counting_sort(keys, 8, order)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(starts, np.searchsorted(np.sort(keys), np.arange(9)))


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("count", [1, 2, 47, 300])
def test_sort_found_equals_a_lexical_sort(count, by_id):
    rng = np.random.default_rng(0)
    spread = rng.normal(size=count)
    for distances in spread, spread.round(), spread**99, np.where(spread > 1, np.inf, spread):
        rows = rng.permutation(count) ** 4
        result = np.empty(count), np.empty(count, np.int64)
        SORT_FOUND(distances, rows, by_id, bucket_buffer(count), *result)
        order = np.argsort(rows) if by_id else np.lexsort((rows, distances))
        np.testing.assert_array_equal(result, (distances[order], rows[order]))
