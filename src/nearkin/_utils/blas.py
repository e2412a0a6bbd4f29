"""Limiting BLAS to one thread: its own threads ignore `n_jobs`, busy-wait and change rounding."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_ACCELERATE_SINGLE_THREADED = 1

_controller = cache(ThreadpoolController)
_lock = threading.Lock()
_limit = contextlib.ExitStack()
_n_users = 0


@cache
def _accelerate() -> Any:
    """Give Apple's BLAS, which threadpoolctl does not know, if it can be limited: from macOS 15."""
    if sys.platform == "darwin":
        library = ctypes.CDLL("/System/Library/Frameworks/Accelerate.framework/Accelerate")
        return library if hasattr(library, "BLASSetThreading") else None
    return None


@contextlib.contextmanager
def single_threaded_accelerate() -> Iterator[None]:
    """Limit Apple's BLAS to one thread, for calls from this thread only."""
    library = _accelerate()
    with contextlib.ExitStack() as restoring:
        if library:
            restoring.callback(library.BLASSetThreading, library.BLASGetThreading())
            library.BLASSetThreading(_ACCELERATE_SINGLE_THREADED)
        yield


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so it is reference-counted."""
    global _n_users
    with _lock:
        if _n_users == 0:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _n_users += 1
    try:
        with single_threaded_accelerate():
            yield
    finally:
        with _lock:
            _n_users -= 1
            if _n_users == 0:
                _limit.close()
