"""The byte operations in generic LLVM, for a CPU that is neither x86 nor Arm."""

from typing import Any

from llvmlite import ir

from nearkin.simd.lanes import shuffle


def _add_adjacent(builder: Any, totals: Any, values: Any) -> Any:
    """Add to each lane of the totals its run of adjacent values, sign-extended."""
    count = values.type.count // totals.type.count
    for start in range(count):
        picked = shuffle(builder, values, values, range(start, values.type.count, count))
        totals = builder.add(totals, builder.sext(picked, totals.type))
    return totals


def emit_products(builder: Any, totals: Any, unsigned: Any, signed: Any) -> Any:
    """Add the products of two vectors of bytes to the totals."""
    shorts = ir.VectorType(ir.IntType(16), unsigned.type.count)
    products = builder.mul(builder.zext(unsigned, shorts), builder.sext(signed, shorts))
    return _add_adjacent(builder, totals, products)


def emit_differences(builder: Any, totals: Any, left: Any, right: Any) -> Any:
    """Add the absolute differences of two vectors of bytes to the totals."""
    larger = builder.icmp_unsigned(">", left, right)
    differences = builder.sub(
        builder.select(larger, left, right), builder.select(larger, right, left)
    )
    shorts = ir.VectorType(ir.IntType(16), left.type.count)
    return _add_adjacent(builder, totals, builder.zext(differences, shorts))
