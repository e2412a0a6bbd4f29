"""Progress reporting for long jobs, through a callback."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")

# Called with the job's name, the steps done, and their total if that is known.
Listener = Callable[[str, int, int | None], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def progress_listener(listener: Listener) -> Iterator[None]:
    """Send the progress of jobs in this context to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(job: str, done: int, total: int | None = None) -> None:
    """Report a job's progress. The job is finished when `done` equals `total`."""
    if (listener := _listener.get()) is not None:
        listener(job, done, total)


def tracked(job: str, items: Sequence[Item]) -> Iterator[Item]:
    """Iterate over `items`, reporting each as one step of a job."""
    for done, item in enumerate(items):
        report(job, done, len(items))
        yield item
    report(job, len(items), len(items))
