"""Byte dot products, sums of absolute differences (SAD) and population counts, into totals."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from nearkin.simd import neon, portable, x86
from nearkin.simd.cpu import (
    HAS_LANE_POPCOUNT,
    INSTRUCTION_SET,
    IS_ARM,
    IS_X86,
    NATIVE_BYTES,
    REGISTER_BYTES,
)
from nearkin.simd.lanes import broadcast_type, emit_unary, map_rows, shuffle

# The lanes in which `add_byte_differences` is quickest.
DIFFERENCE_WORD: type[np.signedinteger[Any]] = np.int32 if IS_ARM else np.int64
DIFFERENCE_LANES = REGISTER_BYTES // np.dtype(DIFFERENCE_WORD).itemsize

# Where `cpu.MAX_UNSIGNED_CODE` is 127, `add_byte_products` can still take all 256 values of a byte.
# NEON without I8MM takes them as signed. x86 without VNNI takes them beside small signed bytes.
MULTIPLIES_SIGNED_BYTES = INSTRUCTION_SET in ("neon", "neon_dotprod")
MAX_CODE_BESIDE_WHOLE_BYTES = 63 if INSTRUCTION_SET in ("avx2", "avx512") else 127

# Where summing a lane's bytes takes as long as counting their bits, each byte keeps its own count.
_COUNTS_BY_BYTE = not (IS_ARM or HAS_LANE_POPCOUNT)
MAX_COUNTED_WORDS = 255 // 8 if _COUNTS_BY_BYTE else 1 << 25

_FORM: Any = neon if IS_ARM else x86 if IS_X86 else portable
_BYTES = ir.VectorType(ir.IntType(8), NATIVE_BYTES)
_WORDS = ir.VectorType(ir.IntType(32), NATIVE_BYTES // 4)


def _by_register(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Apply `emit` to each register of the totals, with the other operands' bytes for it."""

    def emit_row(builder: Any, *vectors: Any) -> Any:
        lanes = 8 * NATIVE_BYTES // vectors[0].type.element.width
        parts = []
        for at in range(0, vectors[0].type.count, lanes):
            totals, *others = (shuffle(builder, v, v, range(at, at + lanes)) for v in vectors)
            parts.append(emit(builder, totals, *(builder.bitcast(v, _BYTES) for v in others)))
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [shuffle(builder, low, high, range(2 * low.type.count)) for low, high in pairs]
        return parts[0]

    return emit_row


@intrinsic
def add_byte_products(typing: Any, totals: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each int32 lane the dot product of its four unsigned and four signed bytes.

    The unsigned bytes must not exceed `cpu.MAX_UNSIGNED_CODE`. Totals wrap around.
    """
    result = broadcast_type(totals.dtype, totals, unsigned, signed)
    return result(totals, unsigned, signed), map_rows(_by_register(_FORM.emit_products), None)


@intrinsic
def add_byte_differences(typing: Any, totals: Any, left: Any, right: Any) -> Any:
    """Add to each lane the absolute differences of its pairs of unsigned bytes.

    The lanes are int64 or `DIFFERENCE_WORD`.
    """
    result = broadcast_type(totals.dtype, totals, left, right)
    return result(totals, left, right), map_rows(_by_register(_FORM.emit_differences), None)


@intrinsic
def add_bit_counts(typing: Any, counts: Any, values: Any) -> Any:
    """Count the set bits of int32 lanes, into counts that only `total_bit_counts` can read.

    Those start at 0, and take up to `MAX_COUNTED_WORDS` calls.
    """

    def emit(builder: Any, counts: Any, values: Any) -> Any:
        if HAS_LANE_POPCOUNT:
            return builder.add(
                counts, emit_unary("ctpop", builder, builder.bitcast(values, _WORDS))
            )
        by_byte = emit_unary("ctpop", builder, values)
        if IS_ARM:
            return neon.emit_byte_sums(builder, counts, by_byte)
        return builder.add(counts, builder.bitcast(by_byte, _WORDS))

    result = broadcast_type(counts.dtype, counts, values)
    return result(counts, values), map_rows(_by_register(emit), None)


@intrinsic
def total_bit_counts(typing: Any, counts: Any) -> Any:
    """Give each lane's number of bits, from the result of `add_bit_counts`."""

    def emit(builder: Any, counts: Any) -> Any:
        if not _COUNTS_BY_BYTE:
            return counts
        ones = _BYTES([1] * NATIVE_BYTES)
        return _FORM.emit_products(builder, _WORDS(None), builder.bitcast(counts, _BYTES), ones)

    return counts(counts), map_rows(_by_register(emit), None)
