"""Showing what a wait of over a second is for, on a terminal or in a notebook.

A *job* is a named piece of work, and jobs nest. The main thread's outermost `job` starts a *wait*,
whose status line a background thread draws. `report` and `tracked` only add to a wait, so a
generator that is never finished cannot leave a line behind.
"""

import contextlib
import contextvars
import functools
import importlib
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, Protocol, TextIO, TypeVar

_SEPARATOR = " > "
_DEFAULT_WIDTH = 80

Item = TypeVar("Item")
Arguments = ParamSpec("Arguments")

_DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.1


class StatusLine(Protocol):
    """A place for the names of the running jobs."""

    def show(self, jobs: list[str], seconds: int) -> None:
        """Replace the line. The outermost job comes first."""

    def erase(self) -> None:
        """Remove the line, if it is there."""


def _status(jobs: list[str], seconds: int, width: int = sys.maxsize) -> str:
    """Join the jobs' names into a line. While it is too long, leave out the last but one."""
    text = f"{_SEPARATOR.join(jobs)}: {seconds:,} s"
    if len(text) <= width or len(jobs) == 1:
        return text[:width]
    return _status(jobs[:-2] + jobs[-1:], seconds, width)


class TerminalLine:
    """A status line on a terminal. It changes under the lock of its `_Wait`.

    It needs only the carriage return, which every terminal knows.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._shown = ""

    def _width(self) -> int:
        """Give the usable width. A line that fills the last column may wrap."""
        try:
            return (os.get_terminal_size(self._stream.fileno()).columns or _DEFAULT_WIDTH) - 1
        except (OSError, ValueError, AttributeError):
            return _DEFAULT_WIDTH - 1

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # A closed terminal must not end the work.
            self._stream.write(text)
            self._stream.flush()

    def show(self, jobs: list[str], seconds: int) -> None:
        text = _status(jobs, seconds, self._width())
        if text != self._shown:
            self._write(f"\r{text.ljust(min(len(self._shown), self._width()))}")
            self._shown = text

    def erase(self) -> None:
        if self._shown:
            self._shown = ""
            self._write(f"\r{' ' * self._width()}\r")


class NotebookLine:
    """A status line under a notebook's cell. It changes under the lock of its `_Wait`.

    It is an output of the running cell, which is updated through IPython's display id.
    """

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown = ""

    def _replace(self, text: str) -> None:
        if text == self._shown:
            return
        self._shown = text
        if self._handle is None:
            display = importlib.import_module("IPython.display").display
            self._handle = display({"text/plain": text}, raw=True, display_id=True)
        else:
            self._handle.update({"text/plain": text}, raw=True)

    def show(self, jobs: list[str], seconds: int) -> None:
        self._replace(_status(jobs, seconds))

    def erase(self) -> None:
        self._replace("")


class _Wait:
    """The jobs that are running, the outermost first.

    Any thread may change the jobs, each time by one atomic operation on a dict or a set. The line
    changes under `lock`. That is no `ProcessLock`, since it must be reentrant; a forked child drops
    the whole wait.
    """

    def __init__(self, line: StatusLine) -> None:
        self.jobs: dict[str, tuple[int, int | None]] = {}  # The steps done, and their total.
        self.blocks: set[str] = set()  # The jobs that last until their ``with`` block ends.
        self.lock = threading.RLock()  # Held while the line is drawn, and while it must not be.
        self.quiet_since = self._start = time.monotonic()
        self.line = line
        self.context = contextvars.copy_context()  # It tells a notebook which cell is running.

    def draw(self) -> None:
        with self.lock:
            now = time.monotonic()
            if self is _wait and now - self.quiet_since >= _DELAY_SECONDS:
                jobs = [_described(name, *steps) for name, steps in self.jobs.copy().items()]
                self.line.show(list(filter(None, jobs)) or ["Working"], int(now - self._start))


_wait: _Wait | None = None
_has_started = threading.Event()


def _described(name: str, done: int, total: int | None) -> str:
    if total is None:
        return f"{name} ({done:,} rows)" if done else name
    return f"{name} ({done + 1:,} of {total:,})" if total > 1 else name


def _keep_drawing() -> None:
    while _has_started.wait():
        time.sleep(_REFRESH_SECONDS)
        _has_started.clear()
        if (wait := _wait) is not None:
            _has_started.set()
            wait.context.run(wait.draw)


@functools.cache
def _start_drawing() -> None:
    with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
        threading.Thread(target=_keep_drawing, name="nearkin-progress", daemon=True).start()


def _forget_wait() -> None:
    global _wait, _has_started
    _wait, _has_started = None, threading.Event()


if hasattr(os, "register_at_fork"):  # A forked child inherits the locks without their threads.
    os.register_at_fork(after_in_child=_forget_wait)


@contextlib.contextmanager
def _listed(wait: _Wait, name: str) -> Iterator[None]:
    if name in wait.jobs:
        yield
        return
    try:
        wait.jobs[name] = 0, None
        wait.blocks.add(name)
        yield
    finally:
        wait.blocks.discard(name)
        wait.jobs.pop(name, None)


@contextlib.contextmanager
def _waiting(line: StatusLine, name: str) -> Iterator[None]:
    global _wait
    wait = _Wait(line)
    wait.jobs[name] = 0, None
    wait.blocks.add(name)
    try:
        _wait = wait
        _start_drawing()
        _has_started.set()
        yield
    finally:
        _wait = None
        with wait.lock:
            line.erase()


def _is_notebook() -> bool:
    """Tell whether this is a Jupyter kernel. Only a kernel's shell has that attribute."""
    ipython = sys.modules.get("IPython")
    get_shell = getattr(ipython, "get_ipython", None)  # It is missing while IPython is imported.
    return get_shell is not None and hasattr(get_shell(), "kernel")


@functools.lru_cache(maxsize=1)  # Small searches cannot afford a system call each.
def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty()


def _status_line_for(stream: TextIO) -> StatusLine | None:
    """Give a new line where somebody is watching, and None for a pipe, a file or a worker."""
    is_notebook = _is_notebook()
    try:
        if not is_notebook and not _is_terminal(stream):
            return None
    except (AttributeError, TypeError, ValueError):  # It is None, closed, or no real stream.
        return None
    if os.environ.get("NEARKIN_PROGRESS") == "0" or multiprocessing.parent_process():
        return None
    if is_notebook:
        return NotebookLine()
    return None if os.environ.get("TERM") == "dumb" else TerminalLine(stream)


_NOT_SHOWN = contextlib.nullcontext()


def job(name: str = "") -> contextlib.AbstractContextManager[None]:
    """Name the work of a ``with`` block, which must not hold a ``yield``."""
    if (wait := _wait) is not None:
        return _listed(wait, name)
    line = _status_line_for(sys.stderr)
    if line is None or threading.current_thread() is not threading.main_thread():
        return _NOT_SHOWN
    return _waiting(line, name)


def as_job(name: str) -> Callable[[Callable[Arguments, Item]], Callable[Arguments, Item]]:
    """Make each call of a function a `job`."""

    def decorate(function: Callable[Arguments, Item]) -> Callable[Arguments, Item]:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Item:
            with job(name):
                return function(*args, **kwargs)

        return run

    return decorate


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Take the status line away while something else is printed, and for a second after."""
    if (wait := _wait) is None:
        yield
        return
    with wait.lock:
        wait.line.erase()
        yield
        wait.quiet_since = time.monotonic()


def report(name: str, done: int, total: int | None = None) -> None:
    """Report the steps done of a `total`, or else the rows done. A job ends at its total."""
    if (wait := _wait) is None:
        return
    if done != total:
        wait.jobs[name] = done, total
    elif name in wait.blocks:
        wait.jobs[name] = 0, None
    else:
        wait.jobs.pop(name, None)


def tracked(name: str, items: Sequence[Item]) -> Iterator[Item]:
    """Iterate over `items`, reporting each as one step of a job."""
    for done, item in enumerate(items):
        report(name, done, len(items))
        yield item
    report(name, len(items), len(items))
