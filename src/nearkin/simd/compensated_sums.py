"""Compensated sums: twice float64's precision, so that the order of terms does not show."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from nearkin.simd.compiler import inlined
from nearkin.simd.lanes import call_llvm


@intrinsic
def _fused_multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_llvm(builder, "llvm.fma.f64", arguments[0].type, *arguments)

    return types.float64(types.float64, types.float64, types.float64), generate


@inlined
def add_product(high: float, low: float, left: float, right: float) -> tuple[float, float]:
    """Add ``left * right`` to the sum ``high + low``, accumulating the rounding errors in `low`.

    This is one step of Dot2 (Ogita, Rump and Oishi, 2005): Knuth's TwoSum, and TwoProduct by FMA.
    """
    product = left * right
    total = high + product
    added = total - high
    error = (high - (total - added)) + (product - added)
    return total, low + (error + _fused_multiply_add(left, right, -product))
