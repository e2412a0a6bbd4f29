"""Compensated sums against exact rational arithmetic."""

from fractions import Fraction

import numba
import numpy as np
import pytest

from nearkin.simd.compensated_sums import add_product

pytestmark = pytest.mark.simd


def test_a_dot_product_is_correctly_rounded_in_any_order():
    @numba.njit
    def dot(left, right):
        high = low = 0.0
        for at in range(len(left)):
            high, low = add_product(high, low, left[at], right[at])
        return high + low

    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, 200)) * 10.0 ** rng.integers(-3, 4, (2, 200))
    # The last term cancels most of the sum, so that plain summation loses digits.
    left[-1] = -(1 - 1e-6) * (left[:-1] @ right[:-1]) / right[-1]
    exact = float(sum(Fraction(a) * Fraction(b) for a, b in zip(left, right, strict=True)))
    assert left @ right != exact
    for _ in range(20):
        order = rng.permutation(200)
        assert dot(left[order], right[order]) == exact
