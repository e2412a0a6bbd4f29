"""One checksummed file that holds a JSON document and arrays, written atomically.

The file is `MAGIC`, a little-endian uint32 version, the document as a ``.npy`` array of UTF-8,
one ``.npy`` member for each array, and a checksum of all that. Members start at multiples of 64.
"""

import hashlib
import json
import math
import mmap as mapping
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from nearkin._utils.files import atomic_write
from nearkin._utils.lazy_rows import LazyRows
from nearkin._utils.threads import blocks, map_each
from nearkin.simd.loads import aligned_zeros

MAGIC = b"\x89NEARKIN\r\n\x1a\n"
FORMAT_VERSION = 3

_ALIGNMENT = 64
_DIGEST_BYTES = 32
_WRITTEN_BYTES = 1 << 22  # Of rows that are fetched as they are written.
# Part of the model file format: from format 3 on, a file of more bytes than the first is hashed in
# chunks of the second.
_MAX_SHA_BYTES, _CHUNK_BYTES = 1 << 24, 1 << 23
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


def _mapped(file: IO[bytes]) -> mapping.mmap:
    """Map a whole file, in huge pages where Linux can, since a search reads it at random."""
    mapped = mapping.mmap(file.fileno(), 0, access=mapping.ACCESS_READ)
    with suppress(AttributeError, OSError):
        mapped.madvise(mapping.MADV_HUGEPAGE)
    return mapped


def _digest(mapped: mapping.mmap, size: int, version: int) -> bytes:
    """Give the checksum of a file's first bytes.

    It is their SHA-256, by which any release can tell a newer file from a damaged one. That is too
    slow for a large file, where it is the SHA-256 of the XXH3 hashes of its chunks.
    """
    with memoryview(mapped)[:size] as data:
        if version < 3 or size <= _MAX_SHA_BYTES:
            return hashlib.sha256(data).digest()
        chunks = blocks(size, _CHUNK_BYTES)
        hashes = map_each(lambda one: xxhash.xxh3_128_digest(data[one]), chunks, None, "Checking")
    return hashlib.sha256(b"".join(hashes)).digest()


def _write_member(file: IO[bytes], array: NDArray[Any] | LazyRows) -> None:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    if not isinstance(array, LazyRows):
        np.lib.format.write_array(file, array, allow_pickle=False)
        return
    header = np.lib.format.header_data_from_array_1_0(array[:1]) | {"shape": array.shape}
    np.lib.format.write_array_header_1_0(file, header)
    for block in blocks(len(array), max(1, _WRITTEN_BYTES // array[:1].nbytes)):
        file.write(array[block].data)


def write(
    path: str | os.PathLike[str], document: Any, arrays: Sequence[NDArray[Any] | LazyRows]
) -> None:
    """Write a file, leaving any earlier one at `path` as it was if that fails."""
    text = np.frombuffer(json.dumps(document, allow_nan=False).encode(), np.uint8)
    with atomic_write(path) as file:
        file.write(MAGIC + FORMAT_VERSION.to_bytes(4, "little"))
        for array in text, *arrays:
            _write_member(file, array)
        file.flush()
        with _mapped(file) as mapped:
            digest = _digest(mapped, file.tell(), FORMAT_VERSION)
        file.write(digest)


def _read_member(file: IO[bytes], end: int, mapped: mapping.mmap | None) -> NDArray[Any]:
    """Read an array. A large one starts at a cache line, or stays in the file if that is mapped."""
    start = file.tell()
    if np.lib.format.read_magic(file) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        offset = file.tell()
        size = math.prod(shape) * dtype.itemsize
        if offset + size > end:
            raise ValueError("an array reaches past the end")
        if size >= _MIN_MAPPED_BYTES and not (is_fortran or dtype.hasobject):
            if mapped is not None:
                file.seek(offset + size)
                return np.ndarray(shape, dtype, mapped, offset)
            data = aligned_zeros((size,), np.uint8)
            file.readinto(data)  # type: ignore[attr-defined]
            return data.view(dtype).reshape(shape)
    file.seek(start)
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_members(
    file: IO[bytes], start: int, end: int, mapped: mapping.mmap | None
) -> list[NDArray[Any]]:
    """Read every array between two offsets, in this machine's byte order."""
    members = []
    file.seek(start)
    while file.tell() < end:
        file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
        array = _read_member(file, end, mapped)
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
        file.seek(max(end, 0))
        mapped = _mapped(file)
        if end < start or _digest(mapped, end, version) != file.read():
            raise ModelFileError(
                f"{path} is damaged or cut short: its checksum does not match. Copy or save it "
                "again."
            )
        if not 1 <= version <= FORMAT_VERSION:
            raise ModelFileError(
                f"{path} has format version {version}, from a newer release; this one reads up to "
                f"{FORMAT_VERSION}. Upgrade nearkin."
            )
        if not mmap:
            mapped.close()
        try:
            members = _read_members(file, start, end, mapped if mmap else None)
            return json.loads(members[0].tobytes()), members[1:]
        except Exception as error:
            raise ModelFileError(f"{path} is not laid out as a model file: {error}") from error
