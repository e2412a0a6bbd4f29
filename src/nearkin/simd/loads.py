"""Vector loads and stores on C-contiguous arrays, addressed by flat element offsets.

Under ``NUMBA_BOUNDSCHECK=1`` every load and store here is checked, like ordinary indexing.
Numba has no float16 on the CPU, so such rows are passed as bits, and widened as they are loaded.
"""

import math
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload
from numpy.typing import DTypeLike, NDArray

from nearkin.simd.across import lane
from nearkin.simd.cpu import CACHE_LINE, CONVERTS_FLOAT16, REGISTER_BYTES
from nearkin.simd.lanes import LanesType, call_llvm, height_of, shuffle, splat, type_suffix

# A record, so that a kernel which reads it as an ordinary number does not compile.
_BITS = np.dtype([("float16", np.uint16)], align=True)

# Returns an array of a shape and dtype: `aligned_zeros`, or the `array` of a `Scratch`.
Allocator = Callable[[tuple[int, ...], type], NDArray[Any]]

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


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


def round_up(count: int, multiple: int) -> int:
    """Round `count` up to a multiple."""
    return -(-count // multiple) * multiple


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate zeros aligned to a cache line, so that no full-width load straddles two lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + CACHE_LINE, np.uint8)
    start = -buffer.__array_interface__["data"][0] % CACHE_LINE
    return buffer[start : start + size].view(dtype).reshape(shape)


class Scratch(threading.local):
    """A thread-local buffer, reused while its shape is unchanged. Only a new one is zeroed.

    Where the allocator returns freed pages at once, as on Dask's workers, allocating for each
    block would double the time of a build.
    """

    def __init__(self) -> None:
        self.array: Allocator = lru_cache(maxsize=1)(aligned_zeros)


class _ArrayAccess:
    """Emits vector loads and stores on one array."""

    def __init__(self, context: Any, builder: Any, numba_type: Any, array: Any) -> None:
        if numba_type.layout != "C":
            raise TypeError(f"lanes need a C-contiguous array, not {numba_type}")
        self.context = context
        self.builder = builder
        self.array = context.make_array(numba_type)(context, builder, array)
        self.is_float16 = is_float16(numba_type)
        dtype = types.uint16 if self.is_float16 else numba_type.dtype
        self.element = context.get_data_type(dtype)
        self.alignment = dtype.bitwidth // 8

    def pointer(self, at: Any, width: int, used: Any = None) -> Any:
        builder = self.builder
        if self.context.enable_boundscheck:
            last = builder.add(at, builder.sub(used or _INT64(width), _INT64(1)))
            for offset in at, last:
                cgutils.do_boundscheck(self.context, builder, offset, self.array.nitems)
        start = builder.gep(self.array.data, [at])
        return builder.bitcast(start, ir.VectorType(self.element, width).as_pointer())

    def load(self, at: Any, width: int) -> Any:
        return self.builder.load(self.pointer(at, width), align=self.alignment)

    def store(self, at: Any, row: Any) -> None:
        self.builder.store(row, self.pointer(at, row.type.count), align=self.alignment)

    def load_row_parts(self, rows: list[Any], column: Any, width: int) -> Any:
        """Load `width` columns of each row of a matrix, with zeros past the last column."""
        builder = self.builder
        n_columns = builder.extract_value(self.array.shape, 1)
        starts = [builder.add(builder.mul(row, n_columns), column) for row in rows]
        return self.load_parts(starts, builder.sub(n_columns, column), width)

    def load_parts(self, starts: list[Any], remaining: Any, width: int) -> Any:
        """Load `width` elements from each start, with zeros after the first `remaining`."""
        builder = self.builder
        row_type = ir.VectorType(self.element, width)
        block = cgutils.alloca_once(builder, ir.ArrayType(row_type, len(starts)))
        fits = builder.icmp_signed(">=", remaining, _INT64(width))
        with builder.if_else(fits, likely=True) as (whole, partial):
            with whole:
                parts = [self.load(start, width) for start in starts]
                builder.store(cgutils.pack_array(builder, parts), block)
            with partial:
                numbers = ir.VectorType(_INT32, width)(list(range(width)))
                limit = splat(builder, builder.trunc(remaining, _INT32), width)
                # LLVM 22 dropped the alignment argument, and auto-upgrades calls that have it.
                rest = _INT32(self.alignment), builder.icmp_signed("<", numbers, limit)
                name = f"llvm.masked.load.{type_suffix(row_type)}.p0"
                pointers = [self.pointer(start, width, remaining) for start in starts]
                parts = [
                    call_llvm(builder, name, row_type, pointer, *rest, row_type(None))
                    for pointer in pointers
                ]
                builder.store(cgutils.pack_array(builder, parts), block)
        if not self.is_float16:
            return builder.load(block)
        loaded = cgutils.unpack_tuple(builder, builder.load(block), len(starts))
        return cgutils.pack_array(builder, [emit_widened(builder, part) for part in loaded])


def _loaded_dtype(matrix: Any) -> Any:
    return types.float32 if is_float16(matrix) else matrix.dtype


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, at: Any, width: Any) -> Any:
    """Load a row of `width` consecutive elements."""
    result = LanesType(array.dtype, 1, width.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        access = _ArrayAccess(context, builder, array, arguments[0])
        return cgutils.pack_array(builder, [access.load(arguments[1], result.width)])

    return result(array, types.int64, width), generate


@intrinsic(prefer_literal=True)
def load_column(typing: Any, array: Any, at: Any, stride: Any, height: Any) -> Any:
    """Load a column of `height` elements that lie `stride` apart.

    `height` is a constant or other lanes, so one function can serve tiles of several heights.
    """
    result = LanesType(array.dtype, height_of(height), 1)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        access = _ArrayAccess(context, builder, array, arguments[0])
        steps = [builder.mul(arguments[2], _INT64(i)) for i in range(result.height)]
        cells = [access.load(builder.add(arguments[1], step), 1) for step in steps]
        return cgutils.pack_array(builder, cells)

    return result(array, types.int64, types.int64, height), generate


@intrinsic(prefer_literal=True)
def load_part(typing: Any, matrix: Any, row: Any, column: Any, width: Any) -> Any:
    """Load ``matrix[row, column:column + width]``, with zeros past the last column."""
    result = LanesType(_loaded_dtype(matrix), 1, width.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        access = _ArrayAccess(context, builder, matrix, arguments[0])
        return access.load_row_parts([arguments[1]], arguments[2], result.width)

    return result(matrix, types.int64, types.int64, width), generate


def cell(matrix: Any, row: int, column: int) -> float:
    """Read one value of a matrix of any stored dtype, as a float64."""
    return float(matrix[row, column])


@overload(cell, jit_options={"_nrt": False, "forceinline": True}, strict=False)
def _cell(matrix: Any, row: Any, column: Any) -> Any:
    if is_float16(matrix):
        return lambda matrix, row, column: np.float64(lane(load_part(matrix, row, column, 1), 0))
    return lambda matrix, row, column: np.float64(matrix[row, column])


@intrinsic
def load_square(typing: Any, matrix: Any, rows: Any, column: Any) -> Any:
    """Load ``matrix[rows, column:column + len(rows)]`` for int64 lanes `rows`, zero-padded."""
    side = rows.width

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        numbers = builder.extract_value(arguments[1], 0)
        picked = [builder.extract_element(numbers, _INT32(lane)) for lane in range(side)]
        access = _ArrayAccess(context, builder, matrix, arguments[0])
        return access.load_row_parts(picked, arguments[2], side)

    return LanesType(_loaded_dtype(matrix), side, side)(matrix, rows, types.int64), generate


@intrinsic(prefer_literal=True)
def load_words(typing: Any, matrix: Any, first: Any, height: Any, byte: Any, like: Any) -> Any:
    """Load a register from each of `height` rows of a matrix, as words of the array `like`.

    The rows start at `first`, and the last row stands in for any beyond it. Bytes past the end of
    a row are zero. Then int8 values are raised by 128, so that all bytes are unsigned. A `height`
    of None gives a square.
    """
    width = 8 * REGISTER_BYTES // like.dtype.bitwidth
    result = LanesType(like.dtype, width if height is types.none else height_of(height), width)
    item_bytes = matrix.dtype.bitwidth // 8

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        access = _ArrayAccess(context, builder, matrix, arguments[0])
        n_rows, n_columns = cgutils.unpack_tuple(builder, access.array.shape, 2)
        column, size = builder.udiv(arguments[3], _INT64(item_bytes)), REGISTER_BYTES // item_bytes
        rows = [builder.add(arguments[1], _INT64(step)) for step in range(result.height)]
        is_inside = builder.icmp_signed("<=", builder.add(column, _INT64(size)), n_columns)
        if result.height > 1:
            is_inside = builder.and_(is_inside, builder.icmp_signed("<", rows[-1], n_rows))
        block_type = ir.ArrayType(ir.VectorType(access.element, size), len(rows))
        loaded, spare = (cgutils.alloca_once(builder, block_type) for _ in range(2))
        with builder.if_else(is_inside, likely=True) as (inside, at_edge):
            with inside:
                starts = [builder.add(builder.mul(rows[0], n_columns), column)]
                for _ in rows[1:]:
                    starts.append(builder.add(starts[-1], n_columns))
                builder.store(
                    cgutils.pack_array(builder, [access.load(at, size) for at in starts]), loaded
                )
            with at_edge:  # A loop, as this is rare and should compile quickly.
                last = builder.sub(n_rows, _INT64(1))
                with cgutils.for_range(builder, _INT64(len(rows))) as loop:
                    row = builder.add(rows[0], loop.index)
                    row = builder.select(builder.icmp_signed("<", row, last), row, last)
                    part = builder.extract_value(access.load_row_parts([row], column, size), 0)
                    builder.store(part, builder.gep(spare, [_INT32(0), loop.index]))
                builder.store(builder.load(spare), loaded)
        block = builder.load(loaded)
        parts = cgutils.unpack_tuple(builder, block, result.height)
        if matrix.dtype == types.int8:
            parts = [builder.xor(part, part.type([-128] * REGISTER_BYTES)) for part in parts]
        words = context.get_value_type(result).element
        return cgutils.pack_array(builder, [builder.bitcast(part, words) for part in parts])

    return result(matrix, types.int64, height, types.int64, like), generate


@intrinsic(prefer_literal=True)
def load_fields(typing: Any, table: Any, first: Any, n_fields: Any, width: Any) -> Any:
    """Load `width` rows of a table of `n_fields` columns, as a tuple of a row for each column.

    The rows start at `first`, which must be in the table. Those beyond its end are zero.
    """
    count, result = n_fields.literal_value, LanesType(table.dtype, 1, width.literal_value)
    size = count * result.width

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        access = _ArrayAccess(context, builder, table, arguments[0])
        at = builder.mul(arguments[1], _INT64(count))
        block = access.load_parts([at], builder.sub(access.array.nitems, at), size)
        cells = builder.extract_value(block, 0)
        fields = [shuffle(builder, cells, cells, range(one, size, count)) for one in range(count)]
        return cgutils.pack_array(builder, [cgutils.pack_array(builder, [one]) for one in fields])

    return types.UniTuple(result, count)(table, types.int64, n_fields, width), generate


@intrinsic
def store(typing: Any, array: Any, at: Any, values: Any, stride: Any = 0) -> Any:
    """Store the rows of `values` from offset `at` on, `stride` elements apart."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        access = _ArrayAccess(context, builder, array, arguments[0])
        for i, row in enumerate(cgutils.unpack_tuple(builder, arguments[2], values.height)):
            step = builder.mul(arguments[3], _INT64(i)) if i else _INT64(0)
            access.store(builder.add(arguments[1], step), row)

    return types.void(array, types.int64, values, types.int64), generate


@intrinsic
def store_bytes(typing: Any, array: Any, byte: Any, values: Any) -> Any:
    """Store a row of int8 at a byte offset, in an array of any dtype."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        own = context.make_array(array)(context, builder, arguments[0])
        if context.enable_boundscheck:
            last = builder.add(arguments[1], _INT64(values.width - 1))
            cgutils.do_boundscheck(context, builder, last, builder.mul(own.nitems, own.itemsize))
        row = builder.extract_value(arguments[2], 0)
        start = builder.gep(builder.bitcast(own.data, cgutils.voidptr_t), [arguments[1]])
        builder.store(row, builder.bitcast(start, row.type.as_pointer()), align=1)

    return types.void(array, types.int64, values), generate


@intrinsic
def prefetch(typing: Any, array: Any, byte: Any) -> Any:
    """Prefetch the cache line at a byte offset into L2. An invalid offset does not fault."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [arguments[1]])
        read, second_level, as_data = _INT32(0), _INT32(2), _INT32(1)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, second_level, as_data)

    return types.void(array, types.int64), generate
