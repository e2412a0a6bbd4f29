"""The disk cache of kernels, with one self-contained file for each compiled signature.

It replaces Numba's cache, which has these faults:

- It numbers a function's files through a shared index. Two processes that compile different
  signatures at once can take the same number, after which one loads the other's code.
- It misses edits outside a kernel's own file, and the bounds-check setting.
- It does not read a folder that it cannot write.
- It serves only a CPU of exactly the same name and features.
- It imports all of the compiler before it loads a file, which takes as long as importing Numba.

Here each file is named by a hash of everything that shaped it. A kernel can inline a function or
freeze a constant of any module that its own module imports, directly or not. It can also inline the
methods of the records that it is called with. The hash covers the source of those modules and of no
others, so most edits compile nothing again.

This relies on Numba's private names. If those for saving and loading have changed, kernels are
compiled in each process, without a cache.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numba
from numba.core import caching, compiler, serialize

from nearkin._utils.files import atomic_write
from nearkin.simd.cpu import BASELINE

_PACKAGE = Path(__file__).parent.parent

# Imports inside a function are left out: a kernel sees only the globals of its module.
_IMPORT = re.compile(rb"\nfrom (nearkin[\w.]*) import (\([^)]*\)|.*)")


class _Source(NamedTuple):
    """The hash of a module's file, and each of its imports as ``(module, names)``."""

    digest: bytes
    imports: list[tuple[bytes, bytes]]


def _read_sources(package: Path) -> dict[str, _Source]:
    sources = {}
    for folder, subfolders, files in os.walk(package):
        subfolders[:] = set(subfolders) - {"__pycache__"}
        prefix = ".".join(Path(folder).relative_to(package.parent).parts)
        for file in files:
            if file.endswith(".py"):
                text = Path(folder, file).read_bytes()
                name = f"{prefix}.{file[:-3]}".removesuffix(".__init__")
                sources[name] = _Source(hashlib.sha256(text).digest(), _IMPORT.findall(text))
    return sources


# Read at import, so that a later edit cannot file the running code under the new hash.
_SOURCES = _read_sources(_PACKAGE)


@functools.cache
def _direct_imports(module: str) -> set[str]:
    imported = set()
    for parent, names in _SOURCES[module].imports:
        imported.add(parent.decode())
        imported.update(f"{parent.decode()}.{name}" for name in re.findall(r"\w+", names.decode()))
    return imported & _SOURCES.keys()


def _reachable_modules(roots: set[str]) -> set[str]:
    """Give `roots` and all that they import. Code outside the package could reach any module."""
    if not roots <= _SOURCES.keys():
        return set(_SOURCES)
    reached, new = set(), roots
    while new:
        reached |= new
        new = set().union(*map(_direct_imports, new)) - reached
    return reached


def _record_modules(argument_types: Iterable[Any]) -> set[str]:
    """Give the modules that define the named tuples among some Numba types, at any depth."""
    modules = set()
    for one in argument_types:
        if isinstance(one, numba.types.BaseNamedTuple):
            modules.add(one.instance_class.__module__)
        if isinstance(one, numba.types.BaseTuple):
            modules |= _record_modules(one.types)
    return modules


def _digest(module: str, key: Any) -> str:
    """Hash all that shapes a kernel of `module`. The `key` starts with the argument types."""
    versions = sys.implementation.cache_tag, getattr(sys, "abiflags", ""), numba.__version__
    digest = hashlib.sha256(repr((versions, numba.config.BOUNDSCHECK, module, key)).encode())
    for name in sorted(_reachable_modules({module, *_record_modules(key[0])})):
        digest.update(_SOURCES[name].digest)
    return digest.hexdigest()


# Numba chooses a folder for a function's source file. All kernels use that of this file.
@functools.cache
def writable_folder() -> Path | None:
    """Give the folder that new files go to, or None if Numba finds none that it can write."""
    try:
        return Path(caching.CompileResultCacheImpl(_digest).locator.get_cache_path())
    except RuntimeError:
        return None


@functools.cache
def _preferred_folders() -> list[Path]:
    """List the folders that files go to if they can be written, in Numba's order."""
    locators = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
    if numba.config.CACHE_DIR:
        locators = [caching.UserProvidedCacheLocator]
    return [Path(locator(_digest, __file__).get_cache_path()) for locator in locators]


class KernelCache(caching.NullCache):
    """The files of one kernel. Numba calls it under its compiler lock.

    A kernel is compiled for this very CPU. If that file is missing, a file for the baseline of the
    CPU's instruction set serves too. Only a process that sets `is_baseline` writes those.
    """

    is_baseline = False

    def __init__(self, function: Any) -> None:
        self._function = function

    def file_names(self, signature: Any, codegen: Any) -> list[str]:
        """Name the files that could hold a signature, the best first."""
        function = self._function
        triple, *cpu = codegen.magic_tuple()
        targets = [("baseline", cpu)] if self.is_baseline else [("host", cpu)]
        if BASELINE is not None and not self.is_baseline:
            targets.append(("baseline", list(BASELINE)))
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        code = function.__code__.co_firstlineno, function.__code__.co_code, serialize.dumps(cells)
        digests = [_digest(function.__module__, (signature, code, triple, one)) for one in targets]
        return [f"{function.__name__.strip('<>')}.{digest[:24]}.nbc" for digest in digests]

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(AttributeError, TypeError):  # Numba's internals have changed.
            folders = dict.fromkeys(filter(None, [*_preferred_folders(), writable_folder()]))
            for name in self.file_names(signature, context.codegen()):
                for folder in folders:
                    if (parts := _read(folder / name)) is not None:
                        needs_runtime, reduced = parts
                        if needs_runtime:
                            context.refresh()
                        return compiler.CompileResult._rebuild(context, *reduced)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        # A full disk, or a change in Numba's internals, only means compiling again.
        with contextlib.suppress(OSError, AttributeError, TypeError):
            folder = writable_folder()
            if folder is None or result.library.has_dynamic_globals:  # They hold addresses.
                return
            functions = result.library._final_module.functions
            needs_runtime = any(one.name.startswith(("NRT_", "nrt_")) for one in functions)
            payload = serialize.dumps((needs_runtime, result._reduce()))
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / self.file_names(signature, result.codegen)[0]) as file:
                file.write(zlib.crc32(payload).to_bytes(4) + payload)


def _read(path: Path) -> Any:
    """Give what a file holds, or None if it is missing or damaged."""
    try:
        content = path.read_bytes()
        # Pickle would not notice a hole in the machine code.
        is_whole = zlib.crc32(content[4:]).to_bytes(4) == content[:4]
        return pickle.loads(content[4:]) if is_whole else None
    except Exception:
        return None


def enable_cache(dispatcher: Any) -> None:
    """Cache a Numba function's machine code on disk."""
    dispatcher._cache = KernelCache(dispatcher.py_func)
