"""Byte dot products (VNNI) and sums of absolute differences (SAD), for each instruction set."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from nearkin.simd.cpu import INSTRUCTION_SET, REGISTER_BYTES
from nearkin.simd.lanes import broadcast_type, call_llvm, map_rows, shuffle

_BYTES = ir.VectorType(ir.IntType(8), REGISTER_BYTES)
_SHORTS = ir.VectorType(ir.IntType(16), REGISTER_BYTES // 2)
_BITS = 8 * REGISTER_BYTES


def _x86_name(operation: str) -> str:
    return f"llvm.x86.avx512.{operation}.512" if _BITS == 512 else f"llvm.x86.avx2.{operation}"


def _by_register(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Apply `emit` to each register-wide slice of its operands, and concatenate the results."""

    def emit_row(builder: Any, *vectors: Any) -> Any:
        lanes = _BITS // vectors[0].type.element.width
        parts = [
            emit(builder, *(shuffle(builder, v, v, range(at, at + lanes)) for v in vectors))
            for at in range(0, vectors[0].type.count, lanes)
        ]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [shuffle(builder, low, high, range(2 * low.type.count)) for low, high in pairs]
        return parts[0]

    return emit_row


def _sum_adjacent(builder: Any, values: Any, count: int) -> Any:
    """Sum each group of `count` adjacent lanes into one lane."""
    total = shuffle(builder, values, values, range(0, values.type.count, count))
    for start in range(1, count):
        indices = range(start, values.type.count, count)
        total = builder.add(total, shuffle(builder, values, values, indices))
    return total


def _emit_products(builder: Any, totals: Any, unsigned: Any, signed: Any) -> Any:
    if INSTRUCTION_SET.endswith("vnni"):
        # Before LLVM 22 the operands are int32 vectors. LLVM 22 auto-upgrades them to bytes.
        name = f"llvm.x86.avx512.vpdpbusd.{_BITS}"
        return call_llvm(builder, name, totals.type, totals, unsigned, signed)
    unsigned, signed = builder.bitcast(unsigned, _BYTES), builder.bitcast(signed, _BYTES)
    if INSTRUCTION_SET == "portable":
        products = builder.mul(
            builder.zext(unsigned, ir.VectorType(ir.IntType(16), REGISTER_BYTES)),
            builder.sext(signed, ir.VectorType(ir.IntType(16), REGISTER_BYTES)),
        )
        wide = builder.sext(products, ir.VectorType(ir.IntType(32), REGISTER_BYTES))
        return builder.add(totals, _sum_adjacent(builder, wide, 4))
    multiply_bytes = "pmaddubs.w" if _BITS == 512 else "pmadd.ub.sw"
    multiply_shorts = "pmaddw.d" if _BITS == 512 else "pmadd.wd"
    pairs = call_llvm(builder, _x86_name(multiply_bytes), _SHORTS, unsigned, signed)
    ones = _SHORTS([1] * _SHORTS.count)
    return builder.add(
        totals, call_llvm(builder, _x86_name(multiply_shorts), totals.type, pairs, ones)
    )


def _emit_differences(builder: Any, totals: Any, left: Any, right: Any) -> Any:
    left, right = builder.bitcast(left, _BYTES), builder.bitcast(right, _BYTES)
    if INSTRUCTION_SET != "portable":
        return builder.add(
            totals, call_llvm(builder, _x86_name("psad.bw"), totals.type, left, right)
        )
    larger = builder.icmp_unsigned(">", left, right)
    differences = builder.sub(
        builder.select(larger, left, right), builder.select(larger, right, left)
    )
    wide = builder.zext(differences, ir.VectorType(ir.IntType(16), REGISTER_BYTES))
    return builder.add(totals, builder.zext(_sum_adjacent(builder, wide, 8), totals.type))


@intrinsic
def add_byte_products(typing: Any, totals: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each int32 lane the dot product of its four unsigned and four signed bytes.

    The unsigned bytes must not exceed `cpu.MAX_UNSIGNED_CODE`. Totals wrap around.
    """
    result = broadcast_type(totals.dtype, totals, unsigned, signed)
    return result(totals, unsigned, signed), map_rows(_by_register(_emit_products), None)


@intrinsic
def add_byte_differences(typing: Any, totals: Any, left: Any, right: Any) -> Any:
    """Add to each int64 lane the absolute differences of its eight pairs of unsigned bytes."""
    result = broadcast_type(totals.dtype, totals, left, right)
    return result(totals, left, right), map_rows(_by_register(_emit_differences), None)
