"""Rows of float16, for which Numba has no type on the CPU. Kernels widen them as they load."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from nearkin.simd.cpu import CONVERTS_FLOAT16

# A record, so that a kernel which reads it as an ordinary number does not compile.
_BITS = np.dtype([("float16", np.uint16)], align=True)


def kernel_rows(rows: Any) -> Any:
    """Give rows in a form that `cell` and the loads of rows take, without a copy."""
    return rows.view(_BITS) if rows.dtype == np.float16 else rows


def is_float16(array_type: Any) -> bool:
    """Tell whether a Numba array type is what `kernel_rows` makes of float16."""
    return isinstance(array_type.dtype, types.Record)


def emit_widened(builder: Any, bits: Any) -> Any:
    """Emit the conversion of a vector of float16 bits to float32."""
    width = bits.type.count
    floats = ir.VectorType(ir.FloatType(), width)
    if CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), width)), floats)
    # LLVM would call a library routine that Numba does not link.
    words = ir.VectorType(ir.IntType(32), width)
    wide = builder.sext(bits, words)
    magnitudes = builder.shl(builder.and_(wide, words([0x7FFF] * width)), words([13] * width))
    scaled = builder.fmul(builder.bitcast(magnitudes, floats), floats([2.0**112] * width))
    is_finite = builder.icmp_signed("<", magnitudes, words([0x7C00 << 13] * width))
    special = builder.or_(magnitudes, words([0x7F800000] * width))
    result = builder.select(is_finite, builder.bitcast(scaled, words), special)
    signs = builder.and_(wide, words([-(2**31)] * width))
    return builder.bitcast(builder.or_(result, signs), floats)
