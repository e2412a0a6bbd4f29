"""One shared pool of threads that run kernels on blocks of work."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from numbers import Integral
from typing import TypeVar

import joblib

from nearkin._utils.progress import report

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=os.cpu_count(), thread_name_prefix="nearkin")


if hasattr(os, "register_at_fork"):  # A forked child inherits the pool without its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def check_n_jobs(n_jobs: object) -> None:
    """Raise unless `n_jobs` is None or a non-zero integer."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(
            f"n_jobs must be None (all cores), a number of threads, or negative to count back "
            f"from all cores; got {n_jobs!r}."
        )


@cache
def _usable_cores() -> int:
    return int(joblib.cpu_count())  # It obeys CPU affinity and container quotas.


def thread_count(n_jobs: int | None) -> int:
    """Turn `n_jobs` into a number of threads."""
    if n_jobs is None:
        # joblib sets this in its workers so that they do not oversubscribe the machine.
        allowed = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        limit = int(allowed) if allowed.isdecimal() else 0
        return min(limit, _usable_cores()) if limit else _usable_cores()
    return int(n_jobs) if n_jobs > 0 else max(1, _usable_cores() + 1 + int(n_jobs))


def run_each(task: Callable[[Item], object], items: Sequence[Item], n_jobs: int | None) -> None:
    """Call `task` on every item, on this thread and the pool's.

    An error or Ctrl-C stops the work as soon as the running tasks return.
    """
    if len(items) == 1:
        task(items[0])
        return
    # A cancelled worker stays in the pool's queue for a while, so only this list holds the task.
    pending = [partial(task, item) for item in reversed(items)]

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

    n_workers = min(thread_count(n_jobs), len(items)) - 1
    workers = [_pool().submit(work) for _ in range(n_workers)]
    try:
        work()
    finally:
        started = [worker for worker in workers if not worker.cancel()]
        wait(started)
    for worker in started:
        worker.result()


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
