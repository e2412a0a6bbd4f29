"""Running several kernels, on arguments that never change, in one call from Python.

Calling a kernel takes microseconds: Numba finds its arguments' types, converts them, and releases
and retakes the GIL. A `Chain` does the first two once, and the third once for all its kernels.

Each kernel's converted arguments are kept in a *closure*: the address of a small function that
loads them and calls the kernel, the kernel's address, and then the arguments.

`ParallelChains` runs a few short chains side by side. Waking a thread and giving it the GIL can
take longer than a small search. So, as in OpenMP, a worker that has run a chain spins for about a
tenth of a millisecond, watching a shared array, the *board*, for the next one.
"""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from nearkin._utils.threads import submit
from nearkin.simd.atomics import compare_and_swap, load_acquire, spin_hint
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.loads import aligned_zeros

_INT64 = ir.IntType(64)
_INVOKER = ir.FunctionType(_INT64, [_INT64, _INT64])  # Of a closure's address and the count.
_NO_WORDS = np.empty(0, np.int64)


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
def _write_closure(typing: Any, buffer: Any, address: Any, arguments: Any) -> Any:
    """Write a closure if it fits the buffer, and give its size in words."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        closure_type = ir.LiteralStructType([_INT64, _INT64, values[2].type])
        invoker = _define_invoker(context, builder.module, closure_type, arguments)
        words = context.make_array(buffer)(context, builder, values[0])
        size = _INT64(-(-context.get_abi_sizeof(closure_type) // 8))
        with builder.if_then(builder.icmp_signed(">=", words.nitems, size)):
            fields = builder.ptrtoint(invoker, _INT64), *values[1:]
            pointer = builder.bitcast(words.data, closure_type.as_pointer())
            builder.store(cgutils.make_anonymous_struct(builder, fields), pointer, align=8)
        return size

    return types.int64(buffer, types.int64, arguments), generate


@kernel
def _fill_closure(buffer: NDArray[np.int64], address: int, arguments: tuple[Any, ...]) -> int:
    return _write_closure(buffer, address, arguments)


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
def run_chain_at(address: int, count: int) -> bool:
    """Run the chain whose `Chain.address` this is, from inside a kernel."""
    while _word_at(address) and not _invoke(_word_at(address), count):
        address += 8
    return bool(_word_at(address) != 0)


@kernel
def _run_chain(address: int, count: int) -> bool:
    return run_chain_at(address, count)


@cache
def _entry_point(function: Any, signature: tuple[Any, ...]) -> Any:
    """Compile a kernel, and give the function that calls it without finding its arguments' types.

    This is cached, as Numba takes its global lock even for a kernel that is compiled already.
    """
    return function.compile(signature)


def _type_key(value: Any) -> Any:
    """Give all that decides a value's Numba type, in a small part of the time of `numba.typeof`."""
    if isinstance(value, tuple):
        return type(value), *map(_type_key, value)
    if isinstance(value, np.ndarray):
        flags = value.flags
        return value.dtype, value.ndim, flags.c_contiguous, flags.f_contiguous, flags.writeable
    return (int, value < 2**63) if type(value) is int else type(value)


# For a kernel and the key of its arguments: its address, and the function that fills its closure.
_compiled: dict[Any, tuple[int, Any]] = {}


def _compile(function: Any, arguments: tuple[Any, ...]) -> tuple[int, Any]:
    argument_types = numba.typeof(arguments)
    signature = (*argument_types, types.int64)
    function.compile(signature)
    compiled = function.overloads[signature]
    if compiled.signature.return_type not in (types.none, types.boolean):
        raise TypeError(f"A kernel in a chain returns None or a bool, unlike {function.__name__}.")
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return address, _entry_point(_fill_closure, (types.int64[::1], types.int64, argument_types))


def _closure(step: Any) -> NDArray[np.int64]:
    key = step.func, _type_key(step.args)
    address, fill = _compiled.get(key) or _compiled.setdefault(key, _compile(step.func, step.args))
    closure = np.empty(fill(_NO_WORDS, address, step.args), np.int64)
    fill(closure, address, step.args)
    return closure


class Chain:
    """Kernels that are each given, by `partial`, all their arguments but a last integer.

    ``run(count)`` calls them in turn until one returns True or raises, and tells whether one did.
    The chain must be kept for as long as `run` is used, as it keeps the arguments alive.
    """

    def __init__(self, steps: Sequence[Callable[[int], object]]) -> None:
        self.arguments = tuple(step.args for step in cast("Sequence[partial[object]]", steps))
        self._closures = list(map(_closure, steps))
        self._list = np.array([*(closure.ctypes.data for closure in self._closures), 0], np.int64)
        self.address = self._list.ctypes.data  # Of the closures' addresses, which end with a 0.
        entry_point = _entry_point(_run_chain, (types.int64, types.int64))
        self.run: Callable[[int], bool] = partial(entry_point, self.address)


Words = NDArray[np.int64]

MAX_CHAINS = 16
_SPINS = 4000
# A slot of the board takes a cache line: its state, a chain's address, and the count to run it on.
_SLOT, _ADDRESS, _COUNT = 8, 1, 2
_FREE, _POSTED, _TAKEN, _ANSWERED, _UNANSWERED = range(5)


@inlined
def _run_posted(board: Words) -> bool:
    """Run each chain that no other thread has taken, and tell whether there was one."""
    has_run = False
    for at in range(0, board.shape[0], _SLOT):
        if load_acquire(board, at) == _POSTED and compare_and_swap(board, at, _POSTED, _TAKEN):
            has_stopped = run_chain_at(board[at + _ADDRESS], board[at + _COUNT])
            compare_and_swap(board, at, _TAKEN, _UNANSWERED if has_stopped else _ANSWERED)
            has_run = True
    return has_run


@kernel
def _serve(board: Words) -> None:
    n_idle = 0
    while n_idle < _SPINS:
        n_idle = 0 if _run_posted(board) else n_idle + 1
        spin_hint()


@kernel
def _run_all(board: Words, addresses: Words, size: int, count: int) -> bool:
    n_chains = -(-count // size)
    for chain in range(1, n_chains):
        at = chain * _SLOT
        board[at + _ADDRESS] = addresses[chain]
        board[at + _COUNT] = size if chain + 1 < n_chains else count - chain * size
        compare_and_swap(board, at, _FREE, _POSTED)
    has_stopped = run_chain_at(addresses[0], size if n_chains > 1 else count)
    _run_posted(board)
    for at in range(_SLOT, n_chains * _SLOT, _SLOT):
        while load_acquire(board, at) == _TAKEN:
            spin_hint()
        has_stopped |= not compare_and_swap(board, at, _ANSWERED, _FREE)
        compare_and_swap(board, at, _UNANSWERED, _FREE)
    return has_stopped


def _new_board() -> Words:
    return aligned_zeros((MAX_CHAINS * _SLOT,), np.int64)


class _Team:
    """The workers that watch the board. Only the caller that holds `in_use` may post chains on it.

    A forked child makes a new team, and with it a new lock.
    """

    def __init__(self) -> None:
        self.board = _new_board()
        self.in_use = threading.Lock()
        self._workers: list[None] = []

    def gather(self, n_workers: int) -> None:
        """Start workers until this many are watching."""
        for _ in range(n_workers - len(self._workers)):
            self._workers.append(None)
            submit(self._serve)

    def _serve(self) -> None:
        try:
            _serve(self.board)
        finally:
            self._workers.pop()


@cache
def _team() -> _Team:
    team = _Team()
    _serve(team.board)  # Compiles it here, and not on a thread that may outlive the program.
    return team


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_team.cache_clear)


class ParallelChains:
    """Chains for consecutive blocks of `size` items. `run` is as for one `Chain` over them all."""

    def __init__(self, chains: Sequence[Chain], size: int) -> None:
        self._chains, self._size = chains, size
        self._addresses = np.array([chain.address for chain in chains], np.int64)
        self._unwatched_board = _new_board()

    def run(self, count: int) -> bool:
        """Run the chains on the first `count` items, and tell whether any chain stopped early."""
        team = _team()
        if team.in_use.locked():  # Other callers keep the cores busy, so run all the chains here.
            return _run_all(self._unwatched_board, self._addresses, self._size, count)
        with team.in_use:
            team.gather((count - 1) // self._size)
            return _run_all(team.board, self._addresses, self._size, count)
