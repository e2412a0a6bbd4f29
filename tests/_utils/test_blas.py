"""Limiting BLAS to one thread."""

import threading
from queue import SimpleQueue

from nearkin._utils import threads


class Accelerate(threading.local):
    """Stands in for Apple's library, where each thread has a setting of its own."""

    setting = 0

    def BLASGetThreading(self):
        return self.setting

    def BLASSetThreading(self, setting):
        self.setting = setting


def test_accelerate_is_limited_on_the_callers_thread_and_on_the_pools(monkeypatch):
    library, on_pool = Accelerate(), SimpleQueue()
    monkeypatch.setattr(threads, "_accelerate", lambda: library)
    with threads.single_threaded_blas():
        with threads.single_threaded_blas():
            threads._Pool().submit(lambda: on_pool.put(library.setting))
        assert (library.setting, on_pool.get(timeout=60)) == (1, 1)
    assert library.setting == 0
