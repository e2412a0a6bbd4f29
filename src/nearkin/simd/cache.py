"""Numba's disk cache, with one self-contained file for each compiled signature.

Numba numbers a function's cache files through a shared index. Two processes that compile different
signatures at once can take the same number, after which one loads the other's code. It also misses
edits outside a kernel's own file, and the bounds-check setting. Naming each file by a hash of
everything that shaped it cures all three.

A kernel can inline a function or freeze a constant of any module that its own module imports,
directly or not. It can also inline the methods of the records that it is called with. The hash
covers the source of those modules and of no others, so most edits compile nothing again.

This relies on Numba's private names. If they are missing or have changed, kernels are compiled in
each process, without a cache.
"""

import contextlib
import functools
import hashlib
import inspect
import pickle
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numba

_PACKAGE = Path(__file__).parent.parent

# The methods of Numba's `IndexDataCacheFile` that are called or overridden, and their parameters.
_EXPECTED_METHODS = {
    "__init__": ["self", "cache_path", "filename_base", "source_stamp"],
    "save": ["self", "key", "data"],
    "load": ["self", "key"],
    "_save_data": ["self", "name", "data"],
    "_dump": ["self", "obj"],
    "_load_data": ["self", "name"],
}


# Imports inside a function are left out: a kernel sees only the globals of its module.
_IMPORT = re.compile(rb"\nfrom (nearkin[\w.]*) import (\([^)]*\)|.*)")


class _Source(NamedTuple):
    """The hash of a module's file, and each of its imports as ``(module, names)``."""

    digest: bytes
    imports: list[tuple[bytes, bytes]]


def _read_sources(package: Path) -> dict[str, _Source]:
    sources = {}
    for path in package.rglob("*.py"):
        text = path.read_bytes()
        name = ".".join(path.parts[len(package.parts) - 1 :])[:-3].removesuffix(".__init__")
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
    """Hash all that shapes a kernel of `module`. Numba's `key` starts with the argument types."""
    digest = hashlib.sha256(f"{numba.__version__} {numba.config.BOUNDSCHECK} {key!r}".encode())
    for name in sorted(_reachable_modules({module, *_record_modules(key[0])})):
        digest.update(_SOURCES[name].digest)
    return digest.hexdigest()


@functools.cache
def _cache_class() -> type | None:
    """Subclass Numba's function cache, or return None if its classes are not as expected."""
    try:
        from numba.core.caching import FunctionCache, IndexDataCacheFile
    except ImportError:
        return None
    for name, parameters in _EXPECTED_METHODS.items():
        method = getattr(IndexDataCacheFile, name, None)
        if method is None or list(inspect.signature(method).parameters) != parameters:
            return None

    class FilePerKey(IndexDataCacheFile):
        def __init__(self, cache_path: str, filename_base: str, module: str) -> None:
            super().__init__(cache_path, filename_base, None)
            self._module = module
            self._prefix = filename_base

        def _name(self, key: Any) -> str:
            return f"{self._prefix}.{_digest(self._module, key)[:20]}.nbc"

        def save(self, key: Any, data: Any) -> None:
            with contextlib.suppress(OSError):  # A full disk only means compiling again.
                payload = self._dump(data)
                self._save_data(self._name(key), (zlib.crc32(payload), payload))

        def load(self, key: Any) -> Any:
            try:
                checksum, payload = self._load_data(self._name(key))
                # A power cut can leave a hole in the machine code, which pickle would not notice.
                return pickle.loads(payload) if zlib.crc32(payload) == checksum else None
            except Exception:  # A missing or damaged file is compiled and written again.
                return None

    class KernelCache(FunctionCache):
        def __init__(self, function: Any) -> None:
            super().__init__(function)
            # Numba's own index must not stay in use under another name: it could load stale code.
            if not isinstance(vars(self).get("_cache_file"), IndexDataCacheFile):
                raise AttributeError("_cache_file")
            self._cache_file = FilePerKey(
                self.cache_path, self._impl.filename_base, function.__module__
            )

    return KernelCache


def enable_cache(dispatcher: Any) -> None:
    """Cache a Numba function's machine code on disk, where that is possible."""
    cache_class = _cache_class()
    if cache_class is None or not hasattr(dispatcher, "_cache"):
        return
    # RuntimeError: no cache folder is writable. The others: Numba's internals have changed.
    with contextlib.suppress(RuntimeError, AttributeError, TypeError):
        dispatcher._cache = cache_class(dispatcher.py_func)
