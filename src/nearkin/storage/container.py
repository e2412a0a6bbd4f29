"""One checksummed file that holds a JSON document and arrays, written atomically.

The file is `MAGIC`, a little-endian uint32 version, the document as a ``.npy`` array of UTF-8,
one ``.npy`` member for each array, and the SHA-256 of all that. Members start at multiples of 64.
"""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.files import atomic_write

MAGIC = b"\x89NEARKIN\r\n\x1a\n"
FORMAT_VERSION = 3

_ALIGNMENT = 64
_DIGEST_BYTES = 32
_CHUNK_BYTES = 1 << 20
_MIN_MAPPED_BYTES = 1 << 20
_MAX_EMPTY_EXTENT = 1 << 24


class ModelFileError(ValueError):
    """A file is not a whole model file that this release can read.

    Examples
    --------
    >>> import nearkin as nk
    >>> issubclass(nk.ModelFileError, ValueError)
    True
    """


def _digest(file: IO[bytes], size: int) -> bytes:
    digest = hashlib.sha256()
    file.seek(0)
    for start in range(0, size, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, size - start)))
    return digest.digest()


def write(path: str | os.PathLike[str], document: Any, arrays: list[NDArray[Any]]) -> None:
    """Write a file, leaving any earlier one at `path` as it was if that fails."""
    text = np.frombuffer(json.dumps(document, allow_nan=False).encode(), np.uint8)
    with atomic_write(path) as file:
        file.write(MAGIC + FORMAT_VERSION.to_bytes(4, "little"))
        for array in text, *arrays:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            np.lib.format.write_array(file, array, allow_pickle=False)
        size = file.tell()
        digest = _digest(file, size)
        file.seek(size)
        file.write(digest)


def _read_member(file: IO[bytes], end: int, mmap: bool) -> NDArray[Any]:
    """Read an array, or with `mmap` map it if it is large."""
    start = file.tell()
    if np.lib.format.read_magic(file) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        offset = file.tell()
        size = math.prod(shape) * dtype.itemsize
        if offset + size > end:
            raise ValueError("an array reaches past the end")
        if mmap and size >= _MIN_MAPPED_BYTES and not (is_fortran or dtype.hasobject):
            array = np.asarray(np.memmap(file, dtype, "r", offset, shape))
            file.seek(offset + size)
            return array
    file.seek(start)
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_members(file: IO[bytes], start: int, end: int, mmap: bool) -> list[NDArray[Any]]:
    """Read every array between two offsets, in this machine's byte order."""
    members = []
    file.seek(start)
    while file.tell() < end:
        file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
        array = _read_member(file, end, mmap)
        # An empty array takes no bytes whatever its shape, from which models size other arrays.
        if math.prod(filter(None, array.shape)) > max(end, _MAX_EMPTY_EXTENT):
            raise ValueError(f"an empty array has the shape {array.shape}")
        members.append(array.astype(array.dtype.newbyteorder("="), copy=False))
    return members


def read(path: str | os.PathLike[str], mmap: bool = False) -> tuple[Any, list[NDArray[Any]]]:
    """Read a file's document and arrays; nothing is parsed before the checksum holds."""
    with Path(path).open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ModelFileError(f"{path} is not a nearkin model file, or its start is damaged.")
        version = int.from_bytes(file.read(4), "little")
        start = file.tell()
        end = file.seek(0, os.SEEK_END) - _DIGEST_BYTES
        if end < start or _digest(file, end) != file.read():
            raise ModelFileError(
                f"{path} is damaged or cut short: its checksum does not match. Copy or save it "
                "again."
            )
        if not 1 <= version <= FORMAT_VERSION:
            raise ModelFileError(
                f"{path} has format version {version}, from a newer release; this one reads up to "
                f"{FORMAT_VERSION}. Upgrade nearkin."
            )
        try:
            members = _read_members(file, start, end, mmap)
            return json.loads(members[0].tobytes()), members[1:]
        except Exception as error:
            raise ModelFileError(f"{path} is not laid out as a model file: {error}") from error
