"""Atomic file writes."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Resolve `path`, and raise if a file cannot be written there."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is a folder or a device; name a file.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the folder {target.parent} is read-only.")
    return target


def sync_folder(folder: Path) -> None:
    """Make a folder's list of files last through a power cut, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_file(source: Path, target: Path) -> None:
    """Rename a file atomically, over any that has the new name."""
    try:
        source.replace(target)
    except PermissionError as error:
        raise PermissionError(
            error.errno,
            "Cannot replace a file that is protected or, on Windows, open in a program or loaded "
            "with mmap=True. It is unchanged; close it, or write to another path",
            str(target),
        ) from error


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a temporary file that atomically replaces `path` once it is written and synced."""
    target = check_destination(path)
    temporary = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.partial")
    try:
        with temporary.open("x+b") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace_file(temporary, target)
    except OSError as error:
        if error.filename is not None:
            raise
        raise OSError(f"Cannot write {path} ({error}); is its disk full?") from error
    finally:
        temporary.unlink(missing_ok=True)
