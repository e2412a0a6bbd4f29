"""Quickselect against sorting."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin.simd.partition import select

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
