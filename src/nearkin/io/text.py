"""Reading text: detecting its encoding, and splitting it into lines or blocks of lines."""

import codecs
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO

import numpy as np
import rs_chardet
import webencodings

from nearkin._utils.messages import option
from nearkin.io.dialect import Dialect
from nearkin.io.source import Source

_BLOCK_BYTES = 1 << 23
_READ_BYTES = 1 << 16
_MAX_CELL_LINES = 1000  # A block grows by at most this to close a quote, which may be a stray one.
_LINE_END = re.compile(rb"\r?\n|\r(?=.)", re.DOTALL)  # A last CR may yet be followed by an LF.

# The detector takes about 70 ms for a megabyte, so it gets only some parts that are not ASCII.
_SAMPLE_PARTS = 16
_PART_BYTES = 1 << 12
# The bytes that may be inside a character, in UTF-8 and in the East Asian encodings.
_INNER_BYTES = bytes(range(ord("0"), 256))

_log = logging.getLogger(__name__)


def _parts(file: IO[bytes]) -> Iterator[bytes]:
    """Cut a file into short parts, never inside a character."""
    held = bytearray()
    while data := file.read(_PART_BYTES):
        if whole := data.rstrip(_INNER_BYTES):
            yield bytes(held) + whole
            held.clear()
        held += data[len(whole) :]
    yield bytes(held)


def _is_legacy(encoding: str) -> bool:
    """Tell whether an encoding is not one of Unicode's, which show themselves in a file."""
    return not codecs.lookup(encoding).name.startswith(("utf", "ascii"))


def with_encoding(source: Source, dialect: Dialect) -> Source:
    """Set the user's encoding, or else detect it with Firefox's chardetng.

    A few accents fit many legacy encodings, so that of an earlier file wins among those.
    """
    if dialect.encoding is not None:
        return source._replace(encoding=dialect.encoding)
    with source.path.open("rb") as file:
        parts = (part for part in _parts(file) if not part.isascii())
        sample = b"".join(islice(parts, _SAMPLE_PARTS))
    name = rs_chardet.detect_rs_enc_name(sample)
    # The Encoding Standard decodes GBK as its superset, GB18030.
    _, found = webencodings.decode(sample, name.replace("GBK", "gb18030"))
    # Python drops a byte order mark only if the encoding's name leaves the order open.
    encoding = found.codec_info.name.removesuffix("-le").removesuffix("-be")
    if encoding == "utf-8":
        return source
    remembered = dialect.remembered.encoding
    if remembered and _is_legacy(remembered) and _is_legacy(encoding):
        encoding = remembered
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
