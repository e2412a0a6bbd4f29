"""Numba's disk cache, with one self-contained file for each compiled signature.

Numba numbers a function's cache files through a shared index. Two processes that compile different
signatures at once can take the same number, after which one loads the other's code. It also misses
edits outside a kernel's own file, and the bounds-check setting. Naming each file by a hash of
everything that shaped it cures all three.
"""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile


def _environment_digest() -> bytes:
    digest = hashlib.sha256(f"{numba.__version__} {numba.config.BOUNDSCHECK}".encode())
    # A kernel may inline a function or freeze a constant of any module, so every file counts.
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


_ENVIRONMENT = _environment_digest()


class _FilePerKey(IndexDataCacheFile):
    def _name(self, key: Any) -> str:
        digest = hashlib.sha256(_ENVIRONMENT + repr(key).encode()).hexdigest()
        return str(self._index_name).removesuffix("nbi") + f"{digest[:20]}.nbc"

    def save(self, key: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk costs a compilation, not the answer.
            self._save_data(self._name(key), data)

    def load(self, key: Any) -> Any:
        with contextlib.suppress(OSError):
            return self._load_data(self._name(key))


def enable_cache(dispatcher: Any) -> None:
    """Keep a Numba function's machine code on disk, if any cache folder is writable."""
    try:
        cache = FunctionCache(dispatcher.py_func)
    except RuntimeError:
        return
    cache._cache_file = _FilePerKey(cache.cache_path, cache._impl.filename_base, None)
    dispatcher._cache = cache
