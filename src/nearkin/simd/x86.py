"""The x86 forms of the byte operations. Each takes one register of totals, and two of bytes."""

from typing import Any

from llvmlite import ir

from nearkin.simd.cpu import INSTRUCTION_SET, NATIVE_BYTES
from nearkin.simd.lanes import call_llvm

_BITS = 8 * NATIVE_BYTES
_SHORTS = ir.VectorType(ir.IntType(16), NATIVE_BYTES // 2)
_NAMES = {128: "llvm.x86.sse2.{}", 256: "llvm.x86.avx2.{}", 512: "llvm.x86.avx512.{}.512"}[_BITS]
_MULTIPLY_BYTES = _NAMES.format("pmaddubs.w" if _BITS == 512 else "pmadd.ub.sw")
_MULTIPLY_SHORTS = _NAMES.format("pmaddw.d" if _BITS == 512 else "pmadd.wd")


def _shorts(value: int) -> Any:
    return _SHORTS([value] * _SHORTS.count)


def emit_products(builder: Any, totals: Any, unsigned: Any, signed: Any) -> Any:
    """Emit ``vpdpbusd``, or else the ``pmaddubsw`` and ``pmaddwd`` that stand for it."""
    if INSTRUCTION_SET.endswith("vnni"):
        # Before LLVM 22 the operands are int32 vectors. LLVM 22 auto-upgrades them to bytes.
        words = [builder.bitcast(operand, totals.type) for operand in (unsigned, signed)]
        return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{_BITS}", totals.type, totals, *words)
    if INSTRUCTION_SET != "portable":
        pairs = call_llvm(builder, _MULTIPLY_BYTES, _SHORTS, unsigned, signed)
        sums = call_llvm(builder, _MULTIPLY_SHORTS, totals.type, pairs, _shorts(1))
        return builder.add(totals, sums)
    # SSE2 multiplies no bytes, so the even and the odd ones are widened, once for a whole tile.
    left, right = builder.bitcast(unsigned, _SHORTS), builder.bitcast(signed, _SHORTS)
    eight = _shorts(8)
    even = builder.and_(left, _shorts(0xFF)), builder.ashr(builder.shl(right, eight), eight)
    odd = builder.lshr(left, eight), builder.ashr(right, eight)
    halves = [call_llvm(builder, _MULTIPLY_SHORTS, totals.type, *pair) for pair in (even, odd)]
    return builder.add(totals, builder.add(*halves))


def emit_differences(builder: Any, totals: Any, left: Any, right: Any) -> Any:
    """Emit ``psadbw``, for int64 totals."""
    sums = call_llvm(builder, _NAMES.format("psad.bw"), totals.type, left, right)
    return builder.add(totals, sums)
