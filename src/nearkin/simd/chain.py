"""Running several kernels, on arguments that never change, in one call from Python.

Calling a kernel takes microseconds: Numba finds its arguments' types, converts them, and releases
and retakes the GIL. A `Chain` does the first two once, and the third once for all its kernels.

Each kernel's converted arguments are kept in a *closure*: the address of a small function that
loads them and calls the kernel, the kernel's address, and then the arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from nearkin.simd.compiler import inlined, kernel

_INT64 = ir.IntType(64)
_INVOKER = ir.FunctionType(_INT64, [_INT64, _INT64])  # Of a closure's address and the count.
_NO_ROOM = np.empty(0, np.int64)


def _define_invoker(context: Any, module: Any, closure_type: Any, arguments: Any) -> Any:
    """Emit the function that calls a closure's kernel, and is not 0 if that is true or raises."""
    invoker = ir.Function(module, _INVOKER, module.get_unique_name("invoke"))
    invoker.linkage = "internal"
    builder = ir.IRBuilder(invoker.append_basic_block())
    address, count = invoker.args
    closure = builder.load(builder.inttoptr(address, closure_type.as_pointer()), align=8)
    values = cgutils.unpack_tuple(builder, builder.extract_value(closure, 2), len(arguments))
    # The result is zeroed first, and is wide enough for a bool or for None, which is a null.
    argument_types = (*arguments, types.int64)
    callee_type = context.call_conv.get_function_type(types.int64, argument_types)
    callee = builder.inttoptr(builder.extract_value(closure, 1), callee_type.as_pointer())
    status, result = context.call_conv.call_function(
        builder, callee, types.int64, argument_types, [*values, count]
    )
    builder.ret(builder.or_(result, builder.zext(status.is_error, _INT64)))
    return invoker


@intrinsic
def _write_closure(typing: Any, room: Any, address: Any, arguments: Any) -> Any:
    """Write a closure if there is room for it, and give its size in words."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        closure_type = ir.LiteralStructType([_INT64, _INT64, values[2].type])
        invoker = _define_invoker(context, builder.module, closure_type, arguments)
        words = context.make_array(room)(context, builder, values[0])
        size = _INT64(-(-context.get_abi_sizeof(closure_type) // 8))
        with builder.if_then(builder.icmp_signed(">=", words.nitems, size)):
            fields = builder.ptrtoint(invoker, _INT64), *values[1:]
            pointer = builder.bitcast(words.data, closure_type.as_pointer())
            builder.store(cgutils.make_anonymous_struct(builder, fields), pointer, align=8)
        return size

    return types.int64(room, types.int64, arguments), generate


@kernel
def _fill_closure(room: NDArray[np.int64], address: int, arguments: tuple[Any, ...]) -> int:
    return _write_closure(room, address, arguments)


@intrinsic
def _invoke(typing: Any, closure: Any, count: Any) -> Any:
    """Call the closure at an address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first_word = builder.load(builder.inttoptr(values[0], _INT64.as_pointer()))
        return builder.call(builder.inttoptr(first_word, _INVOKER.as_pointer()), values)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _word_at(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], _INT64.as_pointer()))

    return types.int64(types.int64), generate


@inlined
def run_listed(address: int, count: int) -> bool:
    """Do what `Chain.run` does, given `Chain.address`."""
    while _word_at(address) and not _invoke(_word_at(address), count):
        address += 8
    return bool(_word_at(address) != 0)


@kernel
def _run_chain(address: int, count: int) -> bool:
    return run_listed(address, count)


def _closure(step: Any) -> NDArray[np.int64]:
    signature = (*numba.typeof(step.args), types.int64)
    step.func.compile(signature)
    compiled = step.func.overloads[signature]
    if compiled.signature.return_type not in (types.none, types.boolean):
        raise TypeError(f"A kernel in a chain returns None or a bool, unlike {step.func.__name__}.")
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    closure = np.empty(_fill_closure(_NO_ROOM, address, step.args), np.int64)
    _fill_closure(closure, address, step.args)
    return closure


class Chain:
    """Kernels that are each given, by `partial`, all their arguments but a last integer.

    ``run(count)`` calls them in turn until one returns True or raises, and tells whether one did.
    The chain must be kept for as long as `run` is used, as it keeps the arguments alive.
    """

    def __init__(self, steps: Sequence[Callable[[int], object]]) -> None:
        self._steps = list(steps)
        self._closures = list(map(_closure, steps))
        self._list = np.array([*(closure.ctypes.data for closure in self._closures), 0], np.int64)
        self.address = self._list.ctypes.data  # Of the closures' addresses, which end with a 0.
        entry_point = _run_chain.compile((types.int64, types.int64))  # type: ignore[attr-defined]
        self.run: Callable[[int], bool] = partial(entry_point, self.address)
