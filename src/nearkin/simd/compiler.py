"""The decorators that compile Python: `kernel`, `inlined` and `record`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import models, overload_method, register_jitable, register_model, typeof_impl

from nearkin.simd.cache import enable_cache

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record", bound=type)

# Kernels allocate nothing, so they need no reference counts; division by zero follows IEEE 754.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINED = {**_OPTIONS, "forceinline": True}


def kernel(function: Function) -> Function:
    """Compile `function` on first use, cached on disk, to run without the GIL."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    enable_cache(dispatcher)
    return cast(Function, dispatcher)


def bound(function: Any, *arguments: Any, then: tuple[Any, ...] = ()) -> Callable[..., Any]:
    """Bind a kernel's leading arguments, so that calls skip Numba's type dispatch.

    The remaining arguments are not checked: they must be of the same types as `then`.
    """
    entry_point = function.compile(tuple(map(numba.typeof, (*arguments, *then))))
    return partial(entry_point, *arguments)


def inlined(function: Function) -> Function:
    """Make `function` callable from kernels, which inline it."""
    return cast(Function, register_jitable(**_INLINED)(function))


class RecordType(types.NamedTuple):
    """The Numba type of a record. Methods on it cannot shadow fields of users' named tuples."""


register_model(RecordType)(models.TupleModel)

_method_names: set[str] = set()


def record(cls: Record) -> Record:
    """Make the methods of a named tuple class callable from kernels.

    The class is part of a kernel's signature, so a kernel is compiled once for each class that it
    meets, with that class's methods inlined. Among all records, methods of one name take the same
    parameters, and no field has a method's name.
    """
    typeof_impl.register(cls, _type_of_record)
    for name, member in vars(cls).items():
        if inspect.isfunction(member) and not name.startswith("_") and name not in _method_names:
            _method_names.add(name)
            _register_method(name, inspect.signature(member))
    return cls


def _type_of_record(value: Any, context: Any) -> RecordType:
    return RecordType([typeof_impl(field, context) for field in value], type(value))


def _register_method(name: str, signature: inspect.Signature) -> None:
    def select(self: Any, *args: Any) -> Any:
        return getattr(self.instance_class, name, None)

    select.__signature__ = signature  # type: ignore[attr-defined]
    overload_method(RecordType, name, strict=False, jit_options=_INLINED)(select)
