"""Cross-lane operations: mask extraction, horizontal reductions, shifts and transposition."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nearkin.simd.cpu import IS_ARM
from nearkin.simd.lanes import LanesType, call_llvm, map_rows, shuffle, type_suffix
from nearkin.simd.neon import emit_mask_bits

_INT64 = ir.IntType(64)


@intrinsic
def row_bits(typing: Any, mask: Any) -> Any:
    """Pack each row of a mask into an int64 whose bit i is lane i, like x86's movemask."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, arguments[0], mask.height)
        if IS_ARM and mask.width in (8, 16, 32, 64):
            words = emit_mask_bits(builder, rows)
        else:
            words = [builder.bitcast(row, ir.IntType(mask.width)) for row in rows]
        return cgutils.pack_array(builder, [builder.zext(word, _INT64) for word in words])

    return types.UniTuple(types.int64, mask.height)(mask), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """Count the trailing zeros of a non-zero int64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return types.int64(types.int64), generate


@intrinsic
def first_bits(typing: Any, count: Any) -> Any:
    """Return an int64 with its lowest `count` bits set; all bits if `count` is 64 or more."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        low_bits = builder.sub(builder.shl(_INT64(1), arguments[0]), _INT64(1))
        is_partial = builder.icmp_signed("<", arguments[0], _INT64(64))
        return builder.select(is_partial, low_bits, _INT64(-1))

    return types.int64(types.int64), generate


@intrinsic
def lane(typing: Any, values: Any, position: Any) -> Any:
    """Read one lane of a row."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(builder.extract_value(arguments[0], 0), arguments[1])

    return values.dtype(values, types.int64), generate


def _reduction(for_integers: str, for_floats: str) -> Any:
    @intrinsic
    def reduce(typing: Any, values: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            row = builder.extract_value(arguments[0], 0)
            is_float = isinstance(values.dtype, types.Float)
            operation = for_floats if is_float else for_integers
            name = f"llvm.vector.reduce.{operation}.{type_suffix(row.type)}"
            start = [row.type.element(-0.0)] if operation == "fadd" else []
            result = call_llvm(builder, name, row.type.element, *start, row)
            if is_float:
                result.fastmath.update(["reassoc", "nnan"])
            return result

        return values.dtype(values), generate

    return reduce


# Horizontal reductions of one row. LLVM chooses the order, so no reported distance may use them.
lane_sum = _reduction("add", "fadd")
lane_min = _reduction("smin", "fmin")
lane_max = _reduction("smax", "fmax")


@intrinsic
def shift_in(typing: Any, before: Any, values: Any) -> Any:
    """Move `values` up by one lane, filling the first with the last lane of `before`."""
    indices = range(values.width - 1, 2 * values.width - 1)
    generate = map_rows(
        lambda builder, low, high: shuffle(builder, low, high, indices), values.dtype
    )
    return values(before, values), generate


@intrinsic
def columns_of(typing: Any, square: Any) -> Any:
    """Transpose a square block whose side is a power of two, into a tuple of rows."""
    side = square.width

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, arguments[0], side)
        span = 1
        while span < side:  # Swap the off-diagonal corners of every 2 span by 2 span block.
            upper = [side + i - span if i & span else i for i in range(side)]
            lower = [side + i if i & span else i + span for i in range(side)]
            rows = [
                shuffle(builder, rows[i & ~span], rows[i | span], lower if i & span else upper)
                for i in range(side)
            ]
            span *= 2
        return cgutils.pack_array(builder, [cgutils.pack_array(builder, [row]) for row in rows])

    return types.UniTuple(LanesType(square.dtype, 1, side), side)(square), generate
