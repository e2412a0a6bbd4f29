"""Numba's disk cache, with one self-contained file for each compiled signature.

Numba numbers a function's cache files through a shared index. Two processes that compile different
signatures at once can take the same number, after which one loads the other's code. It also misses
edits outside a kernel's own file, and the bounds-check setting. Naming each file by a hash of
everything that shaped it cures all three.

This relies on Numba's private names. If they are missing or have changed, kernels are compiled in
each process, without a cache.
"""

import contextlib
import functools
import hashlib
import inspect
import pickle
import zlib
from pathlib import Path
from typing import Any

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


def _environment_digest(package: Path) -> bytes:
    digest = hashlib.sha256(f"{numba.__version__} {numba.config.BOUNDSCHECK}".encode())
    # A kernel may inline a function or freeze a constant of any module, so every file counts.
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


_ENVIRONMENT = _environment_digest(_PACKAGE)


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
        def __init__(self, cache_path: str, filename_base: str) -> None:
            super().__init__(cache_path, filename_base, None)
            self._prefix = filename_base

        def _name(self, key: Any) -> str:
            digest = hashlib.sha256(_ENVIRONMENT + repr(key).encode()).hexdigest()
            return f"{self._prefix}.{digest[:20]}.nbc"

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
            self._cache_file = FilePerKey(self.cache_path, self._impl.filename_base)

    return KernelCache


def enable_cache(dispatcher: Any) -> None:
    """Cache a Numba function's machine code on disk, where that is possible."""
    cache_class = _cache_class()
    if cache_class is None or not hasattr(dispatcher, "_cache"):
        return
    # RuntimeError: no cache folder is writable. The others: Numba's internals have changed.
    with contextlib.suppress(RuntimeError, AttributeError, TypeError):
        dispatcher._cache = cache_class(dispatcher.py_func)
