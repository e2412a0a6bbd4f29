"""Elementary functions of lanes."""

import math

import numba
import numpy as np
import pytest

from nearkin.simd.compiler import kernel
from nearkin.simd.elementary import (
    APPROX_POWER_EXCESS,
    APPROX_POWER_GROWTH,
    approx_power,
    exp_of_negative,
    small_sine,
)
from nearkin.simd.lanes import square_root
from nearkin.simd.loads import (
    load,
    store,
)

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


@numba.njit
def powers(values, p, out):
    for at in range(0, len(values), 8):
        store(out, at, approx_power(load(values, at, 8), p))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("p", [0.1, 0.5, 1.5, 3.0, 20.0])
def test_the_stated_bound_holds_and_is_not_loose(dtype, p):
    limits = np.finfo(dtype)
    exponents = np.random.default_rng(0).uniform(limits.minexp, limits.maxexp - 1, 40_000)
    values = np.concatenate([2**exponents, np.linspace(0.5, 4, 8000), [limits.tiny] * 8])
    values = values.astype(dtype)
    out = np.empty_like(values)
    powers(values, p, out)
    with np.errstate(over="ignore"):
        exact = values.astype(np.float64) ** p
        bound = APPROX_POWER_EXCESS * (APPROX_POWER_GROWTH * values.astype(np.float64)) ** p
        assert (out <= (bound + limits.tiny).astype(dtype)).all()
    # The logarithm is too low by at most 0.087, which the power multiplies by p.
    in_range = (exact > 16.0 * limits.tiny) & (exact < limits.max / 2)
    assert (out[in_range] >= exact[in_range] * 2 ** (-0.087 * p)).all()
