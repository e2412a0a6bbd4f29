"""The approximate power keeps the bound that filtering relies on."""

import numba
import numpy as np
import pytest

from nearkin.simd.loads import (
    load,
    store,
)
from nearkin.simd.powers import APPROX_POWER_EXCESS, APPROX_POWER_GROWTH, approx_power

pytestmark = pytest.mark.simd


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
