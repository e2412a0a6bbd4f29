"""Sorted lists of packed keys against sorting."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin.simd.ranking import (
    NO_KEY,
    TAG_MASK,
    clear_keys,
    empty_keys,
    insert_key,
    make_key,
    score_of,
)

pytestmark = pytest.mark.simd


@numba.njit
def insert_all(keys, row, scores):
    clear_keys(keys, row)
    for tag in range(len(scores)):
        insert_key(keys, row, make_key(scores[tag], tag))
    return score_of(keys[row, 0])


@pytest.mark.parametrize("length", [1, 8, 20])
@pytest.mark.parametrize("n_scores", [5, 100])
def test_a_list_keeps_the_lowest_scores_and_breaks_ties_by_tag(length, n_scores):
    scores = np.random.default_rng(0).integers(-2, 30, n_scores).astype(np.float32) / 4
    clamped = np.maximum(scores, 0)
    keys = empty_keys(3, length)
    assert keys.shape[1] >= length
    keys[1] = 0
    assert insert_all(keys, 1, scores) == clamped.min()
    expected = np.argsort(clamped, kind="stable")[: keys.shape[1]]
    kept, unused = np.split(keys[1], [len(expected)])
    assert_array_equal(kept & TAG_MASK, expected)
    assert_array_equal((kept >> 32).astype(np.int32).view(np.float32), clamped[expected])
    assert (unused == NO_KEY).all()
    assert (keys[[0, 2]] == NO_KEY).all()
