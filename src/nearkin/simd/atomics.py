"""Atomic operations on a word of an int64 array, for threads that work together inside kernels."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nearkin.simd.cpu import IS_ARM, IS_X86
from nearkin.simd.lanes import call_llvm


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(data, [arguments[1]])


@intrinsic
def load_acquire(typing: Any, words: Any, at: Any) -> Any:
    """Read a word. What its writer wrote before it is then visible too."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _pointer(context, builder, signature, arguments)
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(words, types.int64), generate


@intrinsic
def compare_and_swap(typing: Any, words: Any, at: Any, expected: Any, value: Any) -> Any:
    """Write a word if it has the expected value, and tell whether it had."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _pointer(context, builder, signature, arguments)
        return builder.extract_value(builder.cmpxchg(pointer, *arguments[2:], "seq_cst"), 1)

    return types.boolean(words, types.int64, types.int64, types.int64), generate


@intrinsic
def spin_hint(typing: Any) -> Any:
    """Tell the CPU that this thread is waiting in a loop."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if IS_X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif IS_ARM:
            # `yield` takes no time on a core with one thread, so `isb` is the usual pause.
            call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))

    return types.void(), generate
