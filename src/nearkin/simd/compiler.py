"""The decorators that compile Python: `kernel`, `inlined` and `record`."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core import event
from numba.extending import models, overload_method, register_jitable, register_model, typeof_impl

from nearkin._utils.progress import job
from nearkin.simd.cache import enable_cache
from nearkin.simd.pipeline import InlinedCompiler, KernelCompiler

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record", bound=type)

# Kernels allocate nothing, so they need no reference counts; division by zero follows IEEE 754.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINED = {**_OPTIONS, "forceinline": True, "pipeline_class": InlinedCompiler}


class _CompileReporter(event.Listener):
    """Shows the compiling of our functions as a job. It changes under Numba's compiler lock."""

    def __init__(self) -> None:
        self._jobs: list[ExitStack] = []

    def on_start(self, compiling: Any) -> None:
        self._jobs.append(stack := ExitStack())
        if str(compiling.data["dispatcher"].py_func.__module__).startswith("nearkin."):
            stack.enter_context(job("Compiling for first use"))

    def on_end(self, compiling: Any) -> None:
        if self._jobs:  # This module may be imported while something else compiles.
            self._jobs.pop().close()


event.register("numba:compile", _CompileReporter())


def kernel(function: Function) -> Function:
    """Compile `function` on first use, cached on disk, to run without the GIL."""
    dispatcher = numba.njit(nogil=True, pipeline_class=KernelCompiler, **_OPTIONS)(function)
    enable_cache(dispatcher)
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Make `function` callable from kernels, which inline it."""
    return cast(Function, register_jitable(**_INLINED)(function))


class RecordType(types.NamedTuple):
    """The Numba type of a record. Methods on it cannot shadow fields of users' named tuples."""


register_model(RecordType)(models.TupleModel)

# Numba registers a method for all of `RecordType`, so every record shares one namespace.
_methods: dict[str, tuple[str, inspect.Signature]] = {}  # By name: (first class, signature).
_fields: dict[str, str] = {}  # By name: a class that has the field.


def record(cls: Record) -> Record:
    """Make the methods of a named tuple class callable from kernels.

    The class is part of a kernel's signature, so a kernel is compiled once for each class that it
    is called with, with that class's methods inlined. Across all records, methods of one name must
    have the same parameters, and no field may have a method's name; otherwise this is a TypeError.
    """
    fields = cast(Any, cls)._fields
    signatures = {
        name: inspect.signature(member)
        for name, member in vars(cls).items()
        if inspect.isfunction(member) and not name.startswith("_")
    }
    _check_names(cls.__name__, fields, signatures)
    typeof_impl.register(cls, _type_of_record)
    for name in fields:
        _fields.setdefault(name, cls.__name__)
    for name, signature in signatures.items():
        if name not in _methods:
            _methods[name] = cls.__name__, signature
            _register_method(name, signature)
    return cls


def _check_names(
    class_name: str, fields: tuple[str, ...], signatures: dict[str, inspect.Signature]
) -> None:
    for name in fields:
        if name in signatures:
            raise _name_clash(name, class_name, class_name)
        if name in _methods:
            raise _name_clash(name, class_name, _methods[name][0])
    for name, signature in signatures.items():
        if name in _fields:
            raise _name_clash(name, _fields[name], class_name)
        if name in _methods:
            first_class, first_signature = _methods[name]
            if _parameters(signature) != _parameters(first_signature):
                raise TypeError(
                    f"{class_name}.{name} and {first_class}.{name} have different parameters, but "
                    "kernels know one signature for each method name; align them or rename one."
                )


def _name_clash(name: str, field_class: str, method_class: str) -> TypeError:
    return TypeError(
        f"The method {method_class}.{name} would hide the field {field_class}.{name} in kernels; "
        "rename one."
    )


def _parameters(signature: inspect.Signature) -> list[tuple[Any, ...]]:
    """Describe the parameters without their annotations, which Numba ignores."""
    return [(one.name, one.kind, one.default) for one in signature.parameters.values()]


def _type_of_record(value: Any, context: Any) -> RecordType:
    return RecordType([typeof_impl(field, context) for field in value], type(value))


def _register_method(name: str, signature: inspect.Signature) -> None:
    def select(self: Any, *args: Any) -> Any:
        return getattr(self.instance_class, name, None)

    select.__signature__ = signature  # type: ignore[attr-defined]
    overload_method(RecordType, name, strict=False, jit_options=_INLINED)(select)
