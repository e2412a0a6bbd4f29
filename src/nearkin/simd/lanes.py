"""A small matrix held in SIMD registers, with NumPy's operators and broadcasting.

A value of shape (height, width) is `height` LLVM vectors, each of which LLVM spreads over as many
registers as the CPU needs. A (1, w) row, an (h, 1) column and a scalar broadcast as in NumPy, and a
scalar takes the other operand's dtype.

float32 is used only to filter rows, so it may use fused multiply-add (FMA). float64 produces the
reported distances, which must be reproducible, so it never does.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# The annotation for these values, which exist in compiled code only.
Lanes: TypeAlias = Any

_INT32 = ir.IntType(32)


class LanesType(types.Type):
    """The Numba type of a (height, width) block of `dtype` in registers."""

    def __init__(self, dtype: Any, height: int, width: int) -> None:
        self.dtype = dtype
        self.height = height
        self.width = width
        super().__init__(f"Lanes({dtype}, {height}, {width})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        row = ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), lanes.width)
        super().__init__(manager, lanes, ir.ArrayType(row, lanes.height))


def shuffle(builder: Any, first: Any, second: Any, indices: Any) -> Any:
    """Emit a shuffle: the lanes at `indices` in the concatenation of `first` and `second`."""
    indices = list(indices)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(indices))(indices))


def splat(builder: Any, value: Any, width: int) -> Any:
    """Emit a vector of `width` copies of a scalar."""
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT32(0))
    return shuffle(builder, single, single, [0] * width)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def type_suffix(value_type: Any) -> str:
    """Return a type's suffix in the names of LLVM intrinsics, such as ``v8f32``."""
    if isinstance(value_type, ir.VectorType):
        return f"v{value_type.count}{value_type.element.intrinsic_name}"
    return str(value_type.intrinsic_name)


def broadcast_type(dtype: Any, *operands: Any) -> LanesType:
    """Return the type of an elementwise result."""
    blocks = [operand for operand in operands if isinstance(operand, LanesType)]
    height, width = max(block.height for block in blocks), max(block.width for block in blocks)
    return LanesType(dtype, height, width)


def height_of(height: Any) -> int:
    """Read a height that is given as a constant, or as other lanes of that height."""
    return int(height.height if isinstance(height, LanesType) else height.literal_value)


def map_rows(emit_row: Callable[..., Any], scalar_dtype: Any) -> Callable[..., Any]:
    """Build a code generator that calls `emit_row(builder, *vectors)` on broadcast operands."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = signature.return_type

        def rows_of(value: Any, numba_type: Any) -> list[Any]:
            if not isinstance(numba_type, LanesType):
                scalar = context.cast(builder, value, numba_type, scalar_dtype)
                return [splat(builder, scalar, result.width)] * result.height
            rows = cgutils.unpack_tuple(builder, value, numba_type.height)
            if numba_type.width != result.width:
                rows = [shuffle(builder, row, row, [0] * result.width) for row in rows]
            return list(rows) * (result.height // numba_type.height)

        operands = map(rows_of, arguments, signature.args)
        rows = [emit_row(builder, *vectors) for vectors in zip(*operands, strict=True)]
        return cgutils.pack_array(builder, rows)

    return generate


def _shared_dtype(*operands: Any) -> Any:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, LanesType)}
    return dtypes.pop() if len(dtypes) == 1 else None


def _is_float(value: Any) -> bool:
    return not isinstance(getattr(value.type, "element", value.type), ir.IntType)


def _arithmetic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        if not _is_float(left):
            return getattr(builder, name)(left, right)
        flags = ["contract"] if isinstance(left.type.element, ir.FloatType) else []
        return getattr(builder, f"f{name}")(left, right, flags=flags)

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        compare = builder.fcmp_ordered if _is_float(left) else builder.icmp_signed
        return compare(symbol, left, right)

    return emit


def _selection(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        return builder.select(_comparison(symbol)(builder, left, right), left, right)

    return emit


def _define_binary(function: Any, emit: Callable[..., Any], result_dtype: Any = None) -> None:
    def infer(left: Any, right: Any) -> LanesType | None:
        dtype = _shared_dtype(left, right)
        return None if dtype is None else broadcast_type(result_dtype or dtype, left, right)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        generate = map_rows(emit, _shared_dtype(*signature.args))
        return generate(context, builder, signature, arguments)

    type_callable(function)(lambda context: infer)
    for operands in (LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType):
        lower_builtin(function, *operands)(lower)


_define_binary(operator.add, _arithmetic("add"))
_define_binary(operator.sub, _arithmetic("sub"))
_define_binary(operator.mul, _arithmetic("mul"))
_define_binary(operator.truediv, ir.IRBuilder.fdiv)
_define_binary(operator.and_, ir.IRBuilder.and_)
_define_binary(operator.or_, ir.IRBuilder.or_)
_define_binary(operator.xor, ir.IRBuilder.xor)
_define_binary(operator.rshift, ir.IRBuilder.ashr)
_define_binary(operator.lt, _comparison("<"), types.boolean)
_define_binary(operator.le, _comparison("<="), types.boolean)
_define_binary(operator.gt, _comparison(">"), types.boolean)
_define_binary(operator.ge, _comparison(">="), types.boolean)
_define_binary(operator.eq, _comparison("=="), types.boolean)


def _min_or_max(symbol: str) -> Any:
    @intrinsic
    def choose(typing: Any, left: Any, right: Any) -> Any:
        dtype = _shared_dtype(left, right)
        if dtype is not None:
            result = broadcast_type(dtype, left, right)
            return result(left, right), map_rows(_selection(symbol), dtype)
        scalar = typing.unify_types(left, right)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _selection(symbol)(builder, *arguments)

        return scalar(scalar, scalar), generate

    return choose


# These take scalars too, and compile far faster than Numba's `min` and `max`.
minimum = _min_or_max("<")
maximum = _min_or_max(">")


def emit_unary(name: str, builder: Any, value: Any) -> Any:
    """Emit an LLVM intrinsic whose result has the type of its one operand."""
    return call_llvm(builder, f"llvm.{name}.{type_suffix(value.type)}", value.type, value)


def _unary(name: str) -> Any:
    @intrinsic
    def apply(typing: Any, values: Any) -> Any:
        if isinstance(values, LanesType):
            return values(values), map_rows(partial(emit_unary, name), None)
        return values(values), lambda _, builder, __, operands: emit_unary(name, builder, *operands)

    return apply


# These take lanes or a scalar.
absolute = _unary("fabs")  # Of floats.
square_root = _unary("sqrt")  # Correctly rounded.
count_bits = _unary("ctpop")  # The set bits of integers (popcount).


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """Pick `chosen` in the lanes where `mask` holds and `other` elsewhere."""
    dtype = _shared_dtype(chosen, other)
    result = broadcast_type(dtype, mask, chosen, other)
    return result(mask, chosen, other), map_rows(ir.IRBuilder.select, dtype)


@intrinsic(prefer_literal=True)
def filled(typing: Any, value: Any, height: Any, width: Any) -> Any:
    """Make a block with `value` in every lane, in its dtype. `height` may be other lanes."""
    dtype = types.unliteral(value)
    result = LanesType(dtype, height_of(height), width.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row = splat(builder, arguments[0], result.width)
        return cgutils.pack_array(builder, [row] * result.height)

    return result(dtype, height, width), generate


@intrinsic(prefer_literal=True)
def lane_numbers(typing: Any, width: Any) -> Any:
    """Make the int32 row 0, 1, ..., width - 1."""
    count = width.literal_value
    row = ir.VectorType(_INT32, count)(list(range(count)))
    result = LanesType(types.int32, 1, count)
    return result(width), lambda _, builder, *__: cgutils.pack_array(builder, [row])


@intrinsic
def convert(typing: Any, values: Any, dtype: Any) -> Any:
    """Convert lanes to a NumPy scalar type; floats truncate."""
    source, target = values.dtype, dtype.dtype
    widens = target.bitwidth > source.bitwidth
    if isinstance(source, types.Float):
        resize = "fpext" if widens else "fptrunc"
        operation = resize if isinstance(target, types.Float) else "fptosi"
    else:
        extend, to_float = ("sext", "sitofp") if source.signed else ("zext", "uitofp")
        resize = extend if widens else "trunc"
        operation = to_float if isinstance(target, types.Float) else resize
    result = LanesType(target, values.height, values.width)
    return result(values, dtype), _cast_rows(operation)


def _cast_rows(operation: str) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row_type = context.get_value_type(signature.return_type).element
        rows = cgutils.unpack_tuple(builder, arguments[0], signature.return_type.height)
        return cgutils.pack_array(builder, [getattr(builder, operation)(r, row_type) for r in rows])

    return generate


@intrinsic
def reinterpret(typing: Any, values: Any, dtype: Any) -> Any:
    """Bit-cast each lane to another NumPy scalar type of the same size."""
    return LanesType(dtype.dtype, values.height, values.width)(values, dtype), _cast_rows("bitcast")
