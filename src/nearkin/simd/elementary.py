"""Elementary functions of lanes.

All but `approx_power` take float64, and are good to the last bit or two on every CPU.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from nearkin.simd.compiler import inlined
from nearkin.simd.lanes import (
    Lanes,
    convert,
    maximum,
    minimum,
    reinterpret,
)

# Taylor coefficients, the highest power first.
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_SINE_SERIES = tuple((-1) ** term / math.factorial(2 * term + 1) for term in range(10, -1, -1))

_MIN_EXPONENT = -708.0  # Its exponential is still a normal number.
_LOG2_E = 1 / math.log(2)
# The first has so few bits that its product with a float's exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.1219444005469058e-4
# Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
_ROUNDER = 1.5 * 2.0**52 + 1023

# For x >= the smallest normal number t: approx_power(x, p) <= EXCESS * (GROWTH * x) ** p + t.
APPROX_POWER_EXCESS = 1.07
APPROX_POWER_GROWTH = 1.0 + 2.0**-13  # Covers rounding the bits to a float.


@inlined
def _polynomial(coefficients: tuple[float, ...], values: Lanes) -> Lanes:
    total = values * coefficients[0] + coefficients[1]
    for power in range(2, len(coefficients)):
        total = total * values + coefficients[power]
    return total


@inlined
def exp_of_negative(values: Lanes) -> Lanes:
    """Give the exponential of values up to 0, by Cody and Waite's range reduction.

    Values below -708 count as -708.
    """
    values = maximum(values, _MIN_EXPONENT)
    rounded = values * _LOG2_E + _ROUNDER
    exponents = rounded - _ROUNDER
    remainders = values - exponents * _LN2_HIGH - exponents * _LN2_LOW
    powers_of_two = reinterpret(reinterpret(rounded, np.int64) * (1 << 52), np.float64)
    return _polynomial(_EXP_SERIES, remainders) * powers_of_two


@inlined
def small_sine(angles: Lanes) -> Lanes:
    """Give the sine of angles from 0 to pi / 2."""
    return angles * _polynomial(_SINE_SERIES, angles * angles)


def approx_power(values: Lanes, p: float) -> Lanes:
    """Approximate ``values ** p`` for non-negative lanes, in five vector instructions.

    A float's bits, read as an integer, are a piecewise-linear logarithm that never exceeds the true
    one (Mitchell, 1962). Scaling them raises the float to a power; reading them back overshoots by
    at most 2 / (e ln 2) = 1.0615. This is for filters, and can be called in kernels only.
    """
    raise NotImplementedError


@overload(approx_power, strict=False, jit_options={"forceinline": True})
def _approx_power(values: Any, p: Any) -> Any:
    float_type = np.float32 if values.dtype == types.float32 else np.float64
    int_type = np.int32 if values.dtype == types.float32 else np.int64
    one, infinity = (float(float_type(value).view(int_type)) for value in (1.0, np.inf))

    def implementation(values: Lanes, p: float) -> Lanes:
        bits = (convert(reinterpret(values, int_type), float_type) - one) * p + one
        return reinterpret(convert(minimum(maximum(bits, 0.0), infinity), int_type), float_type)

    return implementation
