"""The elementary functions of lanes, against the system's maths library."""

import math

import numpy as np
import pytest

from nearkin.simd.compiler import kernel
from nearkin.simd.elementary import exp_of_negative, small_sine, square_root
from nearkin.simd.loads import load, store

pytestmark = pytest.mark.simd


@kernel
def _apply(values, results):
    for at in range(0, values.shape[1], 8):
        size = values.shape[1]
        store(results, at, square_root(load(values, at, 8)))
        store(results, size + at, exp_of_negative(load(values, size + at, 8)))
        store(results, 2 * size + at, small_sine(load(values, 2 * size + at, 8)))


def test_each_function_is_good_to_the_last_bits():
    shares = np.concatenate([np.linspace(0, 1, 4000), np.logspace(-300, 0, 4000)])
    values = np.stack([1e10 * shares, -708 * shares, math.pi / 2 * shares])
    values[1, :2] = -np.inf, -1e5
    results = np.empty_like(values)
    _apply(values, results)
    np.testing.assert_array_equal(results[0], np.sqrt(values[0]))
    np.testing.assert_allclose(results[1], [math.exp(max(x, -708)) for x in values[1]], rtol=5e-16)
    np.testing.assert_allclose(results[2], list(map(math.sin, values[2])), rtol=5e-16)
