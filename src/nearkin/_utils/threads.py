"""One shared pool of threads that run kernels on blocks of work, and the limit on BLAS's threads.

BLAS's own threads ignore `n_jobs`, busy-wait, and change the rounding of results.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from functools import cache, partial
from numbers import Integral
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from nearkin._utils.cores import usable_cores
from nearkin._utils.progress import report

Item = TypeVar("Item")
Result = TypeVar("Result")

_ACCELERATE_SINGLE_THREADED = 1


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


class _Pool:
    """Daemon threads that take jobs from a queue.

    A `ThreadPoolExecutor` takes longer to hand a job over than a small search takes, and refuses
    jobs once the main thread has returned.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle: list[None] = []  # An item for each thread that no job has been promised to.
        self._unstarted = [None] * (os.cpu_count() or 1)

    def submit(self, job: Callable[[], None]) -> None:
        """Queue a job that raises nothing, and start a thread if none is idle."""
        self._jobs.put(job)
        # A list's `pop` is atomic. No thread can start while Python shuts down.
        with contextlib.suppress(IndexError, RuntimeError):
            if self._idle:
                self._idle.pop()
            else:
                self._unstarted.pop()
                threading.Thread(target=self._serve, name="nearkin", daemon=True).start()

    @single_threaded_accelerate()
    def _serve(self) -> None:
        while True:
            self._jobs.get()()
            if self._unstarted:
                self._idle.append(None)


@cache
def _pool() -> _Pool:
    return _Pool()


def submit(job: Callable[[], None]) -> None:
    """Run a job that raises nothing on a thread of the pool, and do not wait for it."""
    _pool().submit(job)


if hasattr(os, "register_at_fork"):  # A forked child inherits the pool without its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


class ProcessLock:
    """A lock that is free in a forked child, which lacks the thread that may have held it."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.Lock] = {}

    def __call__(self) -> threading.Lock:
        """Give this process's lock."""
        return self._by_process.setdefault(os.getpid(), threading.Lock())


class cached_property(functools.cached_property[Result]):  # noqa: TID251
    """The standard decorator as it is from Python 3.12 on, where it takes no lock.

    Python 3.11 holds one lock for all the objects of a class, which a forked child may find taken.
    Two threads may both compute the value, and both get the one that was stored first.
    """

    if not TYPE_CHECKING:  # The base class's types are right.

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))


def check_n_jobs(n_jobs: object) -> None:
    """Raise unless `n_jobs` is None or a non-zero integer."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(
            f"n_jobs must be None (all cores), a number of threads, or negative to count back "
            f"from all cores; got {n_jobs!r}."
        )


_assumed_threads: list[int] = []


@contextlib.contextmanager
def assuming_threads(count: int) -> Iterator[None]:
    """Make the whole process divide its work as a machine with this many cores would."""
    _assumed_threads.append(count)
    try:
        yield
    finally:
        _assumed_threads.pop()


def thread_count(n_jobs: int | None) -> int:
    """Turn `n_jobs` into a number of threads."""
    if _assumed_threads:
        return _assumed_threads[-1]
    if n_jobs is None:
        # joblib sets this in its workers so that they do not oversubscribe the machine.
        allowed = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        limit = int(allowed) if allowed.isdecimal() else 0
        return min(limit, usable_cores()) if limit else usable_cores()
    return int(n_jobs) if n_jobs > 0 else max(1, usable_cores() + 1 + int(n_jobs))


def run_each(task: Callable[[Item], object], items: Sequence[Item], n_jobs: int | None) -> None:
    """Call `task` on every item, on this thread and the pool's.

    An error or Ctrl-C stops the work as soon as the running tasks return.
    """
    if len(items) == 1:
        task(items[0])
        return
    # A job that was not needed stays in the queue for a while, so only this list holds the task.
    pending = [partial(task, item) for item in reversed(items)]
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while True:
                try:
                    call = pending.pop()
                except IndexError:
                    return
                call()
        finally:
            pending.clear()

    def help_out(turn: threading.Lock) -> None:
        if turn.acquire(blocking=False):
            try:
                work()
            except BaseException as error:
                errors.append(error)
            turn.release()

    turns = [threading.Lock() for _ in range(min(thread_count(n_jobs), len(items)) - 1)]
    try:
        for turn in turns:
            submit(partial(copy_context().run, help_out, turn))
        work()
    finally:
        pending.clear()
        for turn in turns:  # This waits for a job that has started, and cancels any other.
            turn.acquire()
    if errors:
        raise errors[0]


def map_each(
    task: Callable[[Item], Result], items: Sequence[Item], n_jobs: int | None, job: str = ""
) -> list[Result]:
    """Run like `run_each` and return the results in order. A named `job` reports progress."""
    results: dict[int, Result] = {}

    def run(position: int) -> None:
        if job:
            report(job, len(results), len(items))
        results[position] = task(items[position])

    run_each(run, range(len(items)), n_jobs)
    if job:
        report(job, len(items), len(items))
    return [results[position] for position in range(len(items))]


def blocks(count: int, size: int) -> list[slice]:
    """Split ``range(count)`` into slices of `size`, the last of which may be shorter."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def balanced_blocks(count: int, min_size: int, max_size: int, n_jobs: int | None) -> list[slice]:
    """Split ``range(count)`` into equal slices, the same number per thread, within size limits."""
    if count <= min(min_size, max_size):
        return blocks(count, max(count, 1))
    n_threads = thread_count(n_jobs)
    n_blocks = -(-count // (max_size * n_threads)) * n_threads
    return blocks(count, min(max_size, max(min_size, -(-count // n_blocks))))


@cache
def _blas_controller() -> Any:
    from threadpoolctl import ThreadpoolController  # An exact search never needs it.

    return ThreadpoolController()


_blas_lock = ProcessLock()  # Guards the two below.
_blas_limit = contextlib.ExitStack()
_n_blas_users = 0


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so it is reference-counted."""
    global _n_blas_users
    with _blas_lock():
        if _n_blas_users == 0:
            _blas_limit.enter_context(_blas_controller().limit(limits=1, user_api="blas"))
        _n_blas_users += 1
    try:
        with single_threaded_accelerate():
            yield
    finally:
        with _blas_lock():
            _n_blas_users -= 1
            if _n_blas_users == 0:
                _blas_limit.close()
