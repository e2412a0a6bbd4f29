"""Long jobs say how far they are, to whoever listens."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")

# Takes the job's name, the steps done, and their total if that is known.
Listener = Callable[[str, int, int | None], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def progress_listener(listener: Listener) -> Iterator[None]:
    """Hear of the jobs that this thread runs."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(job: str, done: int, total: int | None = None) -> None:
    """Say how far a job is; it is over when `done` equals `total`."""
    if (listener := _listener.get()) is not None:
        listener(job, done, total)


def tracked(job: str, items: Sequence[Item]) -> Iterator[Item]:
    """Go through `items` as the steps of a job."""
    for done, item in enumerate(items):
        report(job, done, len(items))
        yield item
    report(job, len(items), len(items))
