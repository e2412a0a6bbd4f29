"""An approximate power in five vector instructions, for filtering.

A float's bits, read as an integer, are a piecewise-linear logarithm that never exceeds the true one
(Mitchell, 1962). Scaling them raises the float to a power; reading them back overshoots by at most
2 / (e ln 2) = 1.0615.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from nearkin.simd.lanes import Lanes, convert, maximum, minimum, reinterpret

# For x >= the smallest normal number t: approx_power(x, p) <= EXCESS * (GROWTH * x) ** p + t.
APPROX_POWER_EXCESS = 1.07
APPROX_POWER_GROWTH = 1.0 + 2.0**-13  # Covers rounding the bits to a float.


def approx_power(values: Lanes, p: float) -> Lanes:
    """Approximate ``values ** p`` for non-negative lanes, in kernels only."""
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
