"""One line of text that is overwritten in place, on a terminal or under a notebook's cell."""

import contextlib
import importlib
import os
import sys
from typing import Any, Protocol, TextIO

_SEPARATOR = " > "
_DEFAULT_WIDTH = 80


class StatusLine(Protocol):
    """A place for the names of the running jobs."""

    def show(self, jobs: list[str], seconds: int) -> None:
        """Replace the line. The outermost job comes first."""

    def erase(self) -> None:
        """Remove the line, if it is there."""


def _status(jobs: list[str], seconds: int, width: int = sys.maxsize) -> str:
    """Join jobs, leaving out the middle ones, and then the outermost, until they fit."""
    text = f"{_SEPARATOR.join(jobs)}: {seconds:,} s"
    if len(text) <= width or len(jobs) == 1:
        return text[:width]
    return _status(jobs[:-2] + jobs[-1:], seconds, width)


class TerminalLine:
    """It needs only the carriage return, which every terminal knows."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._shown = ""

    def _width(self) -> int:
        """Give the room in a line. One that fills the last column may wrap."""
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
    """An output of the running cell, which is updated through IPython's display id."""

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
