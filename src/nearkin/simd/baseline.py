"""Compiling the kernels that this process has loaded again, for every CPU of its instruction set.

Numba fixes its target when it is imported, so new processes do that. Each runs this module.
"""

import importlib
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from numba.core import serialize
from numba.core.dispatcher import Dispatcher

from nearkin._utils.threads import map_each, thread_count
from nearkin.simd.cache import KernelCache, writable_folder
from nearkin.simd.cpu import BASELINE, INSTRUCTION_SET

_MAX_PROCESSES = 4  # Each takes some 300 MB.


class LoadedKernel(NamedTuple):
    """A kernel, and one list of argument types that it has been called with."""

    module: str
    name: str
    signature: tuple[Any, ...]


def loaded_kernels() -> list[LoadedKernel]:
    """List the kernels that this process has compiled or read from the cache."""
    return [
        LoadedKernel(module_name, name, signature)
        for module_name, module in sorted(sys.modules.copy().items())
        if module_name.startswith("nearkin.")
        for name, value in vars(module).copy().items()
        if isinstance(value, Dispatcher) and value.py_func.__module__ == module_name
        for signature in value.signatures
    ]


def checked_folder() -> Path:
    """Give the folder of the cache, or refuse if kernels for other CPUs cannot be put there."""
    if BASELINE is None:
        raise OSError(
            f"This CPU lacks a feature that others of the instruction set {INSTRUCTION_SET} have. "
            "Compile on another machine, or unset NUMBA_CPU_NAME and NUMBA_CPU_FEATURES."
        )
    if (folder := writable_folder()) is None:
        raise OSError("No cache folder can be written; set NUMBA_CACHE_DIR to one that can.")
    return folder


def _run_worker(kernels: list[LoadedKernel]) -> None:
    assert BASELINE is not None
    name, features = BASELINE
    finished = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=serialize.dumps(kernels),
        env=os.environ
        | {
            "NUMBA_CPU_NAME": name,
            "NUMBA_CPU_FEATURES": features,
            "PYTHONPATH": os.pathsep.join(sys.path),
        },
        capture_output=True,
    )
    if finished.returncode:
        lines = finished.stderr.decode(errors="replace").splitlines()
        reason = lines[-1] if lines else f"exit code {finished.returncode}"
        raise OSError(f"Could not compile for other CPUs: {reason}")


def compile_for_baseline(kernels: list[LoadedKernel]) -> None:
    """Put the kernels into the cache for the baseline of this instruction set."""
    count = min(thread_count(None), _MAX_PROCESSES, len(kernels))
    map_each(_run_worker, [kernels[first::count] for first in range(count)], count)


def _work(kernels: list[LoadedKernel]) -> None:
    KernelCache.is_baseline = True
    for module, name, signature in kernels:
        dispatcher = getattr(importlib.import_module(module), name)
        dispatcher.compile(signature)
        if dispatcher._cache.load_overload(signature, dispatcher.targetctx) is None:
            sys.exit(f"{name} was not saved in {writable_folder()}; is its disk full?")


if __name__ == "__main__":
    _work(pickle.load(sys.stdin.buffer))
