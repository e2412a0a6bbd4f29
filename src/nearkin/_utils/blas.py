"""Keeping BLAS to one thread, since its own would ignore `n_jobs`, spin, and change last bits."""

import contextlib
import threading
from collections.abc import Iterator
from functools import cache

from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)
_lock, _limit, _users = threading.Lock(), contextlib.ExitStack(), []  # type: ignore[var-annotated]


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Hold the limit, which is the whole process's, until its last user is done."""
    with _lock:
        if not _users:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _users.append(None)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                _limit.close()
