"""Reading text: detecting its encoding, and splitting it into lines or blocks of lines."""

import codecs
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import chardet
import numpy as np

from nearkin._utils.messages import option
from nearkin.io.source import Source

_BLOCK_BYTES = 1 << 23
_READ_BYTES = 1 << 16
_MAX_CELL_LINES = 1000  # A block grows by at most this to close a quote, which may be a stray one.
_LINE_END = re.compile(rb"\r?\n|\r(?=.)", re.DOTALL)  # A last CR may yet be followed by an LF.

_log = logging.getLogger(__name__)


def with_encoding(source: Source, encoding: str | None, max_bytes: int | None) -> Source:
    """Set the given encoding, or else detect it from the first `max_bytes` (None for all)."""
    if encoding is not None:
        return source._replace(encoding=encoding)
    with source.path.open("rb") as file:
        data = file.read(max_bytes)
    # chardet would widen ASCII to Windows-1252, but the unread rest is more likely to be UTF-8.
    found = chardet.detect(data, max_bytes=len(data) or 1, prefer_superset=not data.isascii())
    encoding = found["encoding"]
    if encoding is None:
        raise ValueError(
            f"{source.name} is not a table in a known format; if it is text, pass "
            f"{option('encoding')}."
        )
    if codecs.lookup(encoding).name in ("ascii", "utf-8", "utf-8-sig"):
        return source
    _log.warning(
        f"Read %s as %s; if that is wrong, pass {option('encoding')}.", source.name, encoding
    )
    return source._replace(encoding=encoding)


class LineReader:
    """Reads UTF-8 by lines or by blocks, from one shared position.

    A line keeps its end, which may be LF, CRLF or CR. Blocks stay bytes, for Arrow to parse. A
    reader belongs to one pass over a file.
    """

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._buffer = b""
        self._position = 0

    def _line(self) -> bytes:
        while not (end := _LINE_END.search(self._buffer, self._position)):
            more = self._read(max(_READ_BYTES, len(self._buffer) - self._position))
            if not more:
                break
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
        start = self._position
        self._position = end.end() if end else len(self._buffer)
        return self._buffer[start : self._position]

    def lines(self) -> Iterator[str]:
        """Yield the lines that have not been read."""
        return map(bytes.decode, iter(self._line, b""))

    def blocks(self, quote: str) -> Iterator[bytes]:
        """Yield whole lines, a block at a time. Where it can, a block ends outside quotes."""
        while True:
            parts = [self._buffer[self._position :][:_BLOCK_BYTES]]
            self._position += len(parts[0])
            parts += [self._read(_BLOCK_BYTES - len(parts[0])), self._line()]
            if not any(parts):
                return
            n_quotes = sum(_count(part, quote) for part in parts)
            while n_quotes % 2 and parts[-1] and len(parts) < _MAX_CELL_LINES:
                parts.append(self._line())
                n_quotes += _count(parts[-1], quote)
            yield b"".join(parts)


def _count(data: bytes, quote: str) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(quote))) if quote else 0


@contextmanager
def open_lines(source: Source) -> Iterator[LineReader]:
    """Open a text file as UTF-8. A file that is UTF-8 already is not checked for invalid bytes."""
    if not source.is_utf8:
        with source.open_text() as text:
            yield LineReader(lambda size: text.read(size).encode())
        return
    with source.path.open("rb") as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        yield LineReader(file.read)
