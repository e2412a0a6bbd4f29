"""Work that outlasts a call: a task on a thread of its own, and a right that is taken once."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from numba.core.compiler_lock import global_compiler_lock

Result = TypeVar("Result")

# A task holds Numba's lock while it loads a kernel. A child that is forked just then could never
# load one, so a fork waits for the lock.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class Claim:
    """A right that only the first taker gets, such as to write into an array's spare capacity.

    Any thread may take it, with no lock, as a list's `pop` is atomic.
    """

    __slots__ = ("_left",)

    def __init__(self) -> None:
        self._left = [True]

    def take(self) -> bool:
        """Tell whether the caller is the first to ask."""
        try:
            return self._left.pop()
        except IndexError:
            return False


class BackgroundTask(Generic[Result]):
    """A function without side effects, which starts at once on a daemon thread.

    Any thread may wait for it. A forked child lacks the thread, and so starts the function again.
    """

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function = function
        self._results: list[Result] = []
        self._threads: dict[int, threading.Thread] = {}  # By process.
        self.wait(0.0)

    def _run(self) -> None:
        try:
            self._results.append(self._function())
        except Exception:  # `result` runs the function again, where the caller gets the error.
            return

    def wait(self, seconds: float | None) -> None:
        """Wait until the function has returned, or for so many seconds."""
        if self._results:
            return
        thread = self._threads.get(os.getpid())
        if thread is None:
            thread = threading.Thread(target=self._run, name="nearkin-merge", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Python is shutting down, or allows no more threads.
                return
            self._threads[os.getpid()] = thread
        thread.join(seconds)

    def result(self) -> Result:
        """Wait for the function's result."""
        self.wait(None)
        if not self._results:
            self._results.append(self._function())
        return self._results[0]
