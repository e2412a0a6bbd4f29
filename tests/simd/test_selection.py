"""Quickselect, and sorted lists of keys."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin.simd.selection import (
    NO_KEY,
    TAG_MASK,
    clear_keys,
    empty_keys,
    insert_key,
    make_key,
    score_of,
    select,
)

pytestmark = pytest.mark.simd

KEYS = {
    "random": np.random.default_rng(0).normal(size=60),
    "ascending": np.arange(60.0),
    "descending": -np.arange(60.0),
    "constant": np.zeros(60),
    "three values": np.arange(60.0) % 3,
}


@numba.njit
def run_select(keys, order, start, stop, rank):
    select(keys, order, start, stop, rank)


@pytest.mark.parametrize("name", KEYS)
def test_select_splits_a_range_at_every_rank(name):
    original = KEYS[name]
    for rank in range(5, 56):
        keys = original.copy()
        order = np.arange(60)
        run_select(keys, order, 5, 55, rank)
        assert_array_equal(np.sort(keys[5:rank]), np.sort(original[5:55])[: rank - 5])
        assert_array_equal(keys, original[order])
        assert_array_equal([*order[:5], *np.sort(order[5:55]), *order[55:]], range(60))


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
