"""Opening a path, a pipe or a compressed file as an ordinary file that can be read twice."""

import bz2
import codecs
import gzip
import lzma
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple, TextIO

from nearkin.storage.container import MAGIC
from nearkin.tables.table import shortened

STANDARD_INPUT = Path("-")

# A compressed file may expand to the larger of these two sizes, so that it cannot fill the disk.
_MAX_EXPANDED_BYTES = 256 << 20
_MAX_EXPANSION_RATIO = 100

_COPY_BYTES = 1 << 20
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_COMPRESSED_SUFFIXES = (*_DECOMPRESSORS, ".zip")
_ARCHIVE_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError, OSError)
# A format's first bytes. They count for more than the name: standard input has none, and a
# download may have lost its suffix.
_SIGNATURES = {
    b"\x1f\x8b": ".gz",
    **{b"BZh%d1AY&SY" % level: ".bz2" for level in range(1, 10)},
    b"\xfd7zXZ\0": ".xz",
    b"PK\x03\x04": ".zip",
    b"PAR1\x15": ".parquet",
    b"\x93NUMPY": ".npy",
    b"\xd0\xcf\x11\xe0": ".xls",
}
_WORKBOOK_MEMBERS = {"xl/workbook.xml": ".xlsx", "META-INF/manifest.xml": ".ods"}
_UNSUPPORTED_SIGNATURES: dict[bytes | tuple[bytes, ...], str] = {
    b"ARROW1\0": "an Arrow or Feather file",
    b"Obj\x01": "an Avro file",
    b"\x89HDF": "an HDF5 file",
    b"MATLAB 5.0 MAT": "a MATLAB file",
    b"%PDF-": "a PDF file",
    (b"\x80\x04\x95", b"\x80\x05\x95"): "a pickle",
    (b"RDX2\n", b"RDX3\n", b"X\n\0\0"): "an R data file",
    (b"$FL2@", b"$FL3@"): "an SPSS file",
    b"SQLite format 3\0": "an SQLite database",
    b"<stata_dta>": "a Stata file",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
}
# An archive's member is its README or licence if it is named like one, and ends like a document.
_DOCUMENT = re.compile(r"(?:readme|licen)(?:[^.]*|.*\.(?:txt|md|rst|pdf|html?|docx?|rtf))", re.I)

_MAX_CAUSE_LENGTH = 200


class Source(NamedTuple):
    """An uncompressed file, or a folder."""

    path: Path
    name: str  # For messages.
    suffix: str  # That of its format, in lower case.
    encoding: str = "UTF-8"

    @property
    def is_utf8(self) -> bool:
        """Whether text is in UTF-8."""
        return codecs.lookup(self.encoding).name == "utf-8"

    def open_text(self) -> TextIO:
        """Open as text, without a byte order mark and with the line ends as they are."""
        return self.path.open(encoding="utf-8-sig" if self.is_utf8 else self.encoding, newline="")


def display_name(path: Path) -> str:
    """Name an input in a message."""
    return "standard input" if path == STANDARD_INPUT else str(path)


def table_stem(path: Path) -> str:
    """Give an input's name without the suffixes of its format and its compression."""
    if path.suffix.lower() in _COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return "model" if path == STANDARD_INPUT or not path.stem else path.stem


def cause_of(error: object) -> str:
    """Give a library's message, shortened, since it may quote a whole line or header."""
    return shortened(str(error).strip() or "a part is missing", _MAX_CAUSE_LENGTH)


def unsupported(name: object, format_name: str) -> ValueError:
    """Make the error for an input in a format that is recognised, and is not read."""
    return ValueError(
        f"{name} is {format_name}, which is not supported; export its table as CSV or Parquet."
    )


@contextmanager
def refusing_damage(name: str, format_name: str) -> Iterator[None]:
    """Turn a library's error into one that names the file.

    On damaged bytes, libraries raise errors of any class. Only those of the system pass through.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise ValueError(f"{name} cannot be read as {format_name}: {cause_of(error)}") from None


def _check_expansion(source: Source, n_bytes: int) -> None:
    if n_bytes > max(_MAX_EXPANDED_BYTES, _MAX_EXPANSION_RATIO * source.path.stat().st_size):
        raise ValueError(
            f"{source.name} expands to more than {_MAX_EXPANDED_BYTES >> 20} MiB and "
            f"{_MAX_EXPANSION_RATIO} times its size, which is the limit; if you trust it, "
            "unpack it or save it as CSV first."
        )


def _format_suffix(source: Source) -> str:
    """Give the suffix of the format that the first bytes show, or else that of the name."""
    with source.path.open("rb") as file:
        start = file.read(16)
    if start.startswith(MAGIC):
        raise ValueError(f"{source.name} is a nearkin model, and a table is needed here.")
    for signature, format_name in _UNSUPPORTED_SIGNATURES.items():
        if start.startswith(signature):
            raise unsupported(source.name, format_name)
    shown = [suffix for signature, suffix in _SIGNATURES.items() if start.startswith(signature)]
    if shown != [".zip"]:
        return shown[0] if shown else source.suffix
    with zipfile.ZipFile(source.path) as archive:
        _check_expansion(source, sum(member.file_size for member in archive.infolist()))
        members = archive.namelist()
    return next((suffix for name, suffix in _WORKBOOK_MEMBERS.items() if name in members), ".zip")


def _table_member(archive: zipfile.ZipFile, name: str) -> str:
    """Give an archive's one file, apart from hidden files, a README and a licence."""
    visible = [
        member.filename
        for member in archive.infolist()
        if not member.is_dir() and not PurePath(member.filename).name.startswith(".")
    ]
    members = [one for one in visible if not _DOCUMENT.fullmatch(PurePath(one).name)] or visible
    if len(members) != 1:
        listed = ", ".join(map(repr, members[:10])) or "no table"
        raise ValueError(f"{name} holds {listed}; unpack it, and name the one table to read.")
    return members[0]


def _decompressed(source: Source, inner_name: str, copy: Path) -> Source:
    with ExitStack() as stack:
        if source.suffix == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(source.path))
            inner_name = _table_member(archive, source.name)
            stream: IO[bytes] = stack.enter_context(archive.open(inner_name))
        else:
            stream = stack.enter_context(_DECOMPRESSORS[source.suffix](source.path))
        file = stack.enter_context(copy.open("wb"))
        while block := stream.read(_COPY_BYTES):
            file.write(block)
            _check_expansion(source, file.tell())
    return Source(copy, source.name, PurePath(inner_name).suffix.lower())


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    """Open an input. A pipe or a compressed file is first copied to a temporary file."""
    source = Source(path, display_name(path), path.suffix.lower())
    is_stdin = path == STANDARD_INPUT
    if not is_stdin and not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if not is_stdin and path.is_dir():
        yield source._replace(suffix=".parquet")
        return
    with ExitStack() as stack:

        def temporary_path() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nearkin-")), "data")

        if is_stdin or not path.is_file():
            source = source._replace(path=temporary_path())
            pipe = sys.stdin.buffer if is_stdin else stack.enter_context(path.open("rb"))
            with source.path.open("wb") as file:
                shutil.copyfileobj(pipe, file, _COPY_BYTES)
        try:
            source = source._replace(suffix=_format_suffix(source))
            if source.suffix in _COMPRESSED_SUFFIXES:
                inner_name = path.stem if path.suffix.lower() == source.suffix else path.name
                source = _decompressed(source, inner_name, temporary_path())
                source = source._replace(suffix=_format_suffix(source))
        except PermissionError:
            raise
        except _ARCHIVE_ERRORS as error:
            raise ValueError(f"{source.name} cannot be unpacked: {cause_of(error)}.") from None
        if source.suffix in (*_COMPRESSED_SUFFIXES, ".tar"):
            raise ValueError(f"{source.name} holds an archive; unpack it, and name the table.")
        yield source
