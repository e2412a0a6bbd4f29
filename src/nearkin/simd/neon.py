"""The Arm (NEON) forms of the byte operations, each on one register, and of mask extraction."""

from typing import Any

from llvmlite import ir

from nearkin.simd.cpu import INSTRUCTION_SET
from nearkin.simd.lanes import call_llvm, shuffle, type_suffix

_BYTES = ir.VectorType(ir.IntType(8), 16)
_SHORTS = ir.VectorType(ir.IntType(16), 8)
_WORDS = ir.VectorType(ir.IntType(32), 4)
_HAS_DOT_PRODUCT = INSTRUCTION_SET != "neon"


def _call(builder: Any, operation: str, result: Any, *operands: Any) -> Any:
    """Emit an operation whose result's type settles those of its operands."""
    name = f"llvm.aarch64.neon.{operation}.{type_suffix(result)}"
    return call_llvm(builder, name, result, *operands)


def _dot(builder: Any, operation: str, totals: Any, left: Any, right: Any) -> Any:
    name = f"llvm.aarch64.neon.{operation}.v4i32.v16i8"
    return call_llvm(builder, name, _WORDS, totals, left, right)


def _widening_pair_sums(builder: Any, operation: str, values: Any) -> Any:
    result = ir.VectorType(ir.IntType(2 * values.type.element.width), values.type.count // 2)
    name = f"llvm.aarch64.neon.{operation}.{type_suffix(result)}.{type_suffix(values.type)}"
    return call_llvm(builder, name, result, values)


def emit_products(builder: Any, totals: Any, unsigned: Any, signed: Any) -> Any:
    """Emit ``usdot`` or ``sdot``, or else ``smull``, ``smlal`` and ``sadalp``."""
    if _HAS_DOT_PRODUCT:
        operation = "usdot" if INSTRUCTION_SET == "neon_i8mm" else "sdot"
        return _dot(builder, operation, totals, unsigned, signed)
    # The even and the odd bytes are separated once for a whole tile.
    halves = [
        _call(builder, "smull", _SHORTS, *(shuffle(builder, v, v, at) for v in (unsigned, signed)))
        for at in (range(0, 16, 2), range(1, 16, 2))
    ]
    return builder.add(totals, _widening_pair_sums(builder, "saddlp", builder.add(*halves)))


def emit_byte_sums(builder: Any, totals: Any, values: Any) -> Any:
    """Add its unsigned bytes to each lane: by ``udot`` with ones, or else by pairwise sums."""
    if _HAS_DOT_PRODUCT and totals.type == _WORDS:
        return _dot(builder, "udot", totals, values, _BYTES([1] * 16))
    while values.type != totals.type:
        values = _widening_pair_sums(builder, "uaddlp", values)
    return builder.add(totals, values)


def emit_differences(builder: Any, totals: Any, left: Any, right: Any) -> Any:
    """Emit ``uabd``, and sum its bytes into int32 or int64 totals."""
    return emit_byte_sums(builder, totals, _call(builder, "uabd", _BYTES, left, right))


def emit_mask_bits(builder: Any, rows: list[Any]) -> list[Any]:
    """Pack each row of a mask, of 8, 16, 32 or 64 lanes, into an integer of as many bits.

    NEON has no movemask. Each lane becomes a byte that holds its bit, and three rounds of pairwise
    sums (``addp``) join each eight. All the rows share those rounds.
    """
    width = rows[0].type.count
    if width == 8:
        pairs = zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)
        parts = [shuffle(builder, low, high, range(16)) for low, high in pairs]
    else:
        starts = range(0, width, 16)
        parts = [shuffle(builder, row, row, range(at, at + 16)) for row in rows for at in starts]
    bits = _BYTES([1, 2, 4, 8, 16, 32, 64, -128] * 2)
    parts = [builder.and_(builder.sext(part, _BYTES), bits) for part in parts]
    for _ in range(3):
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [_call(builder, "addp", _BYTES, low, high) for low, high in pairs]
    per_part = 128 // width
    words = [builder.bitcast(part, ir.VectorType(ir.IntType(width), per_part)) for part in parts]
    return [
        builder.extract_element(words[row // per_part], ir.IntType(32)(row % per_part))
        for row in range(len(rows))
    ]
