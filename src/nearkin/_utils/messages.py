"""Naming an option in a message, in the way that the caller would write it.

A message says ``f"pass {option('kinds', {name: 'category'})}"``. A Python caller reads the
parameter. The command line sets its own spelling while a command runs, so its user reads the flag.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Writes an option, from its parameter's name and a value. A value of None means the name alone.
Spelling = Callable[[str, object], str]

_spelling: ContextVar[Spelling | None] = ContextVar("spelling", default=None)  # None for Python.


def option(name: str, value: object = None) -> str:
    """Write the parameter `name`, set to `value` if one is given, as the caller would."""
    if spelling := _spelling.get():
        return spelling(name, value)
    return name if value is None else f"{name}={value!r}"


def for_caller(*, python: str, command_line: str) -> str:
    """Choose between two phrases, for advice that only one kind of caller can follow."""
    return command_line if _spelling.get() else python


def current_spelling() -> Spelling | None:
    """Give the spelling in use, so that a task in another process can use it too."""
    return _spelling.get()


@contextmanager
def using_spelling(spelling: Spelling | None) -> Iterator[None]:
    """Write options with `spelling` inside the block, on this thread and its pool's tasks."""
    token = _spelling.set(spelling)
    try:
        yield
    finally:
        _spelling.reset(token)
