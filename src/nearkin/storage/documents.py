"""Writing any value that can be stored to one file, and reading it back."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from nearkin.storage import container
from nearkin.storage.container import ModelFileError
from nearkin.storage.objects import check_attributes, known_keys, name_in_files, restore, state_of
from nearkin.storage.stored_names import IN_FILES
from nearkin.storage.values import Encoder, decode


def _describe(value: Any) -> tuple[str, dict[str, Any]] | None:
    name = name_in_files(type(value))
    if name is None:
        return None
    state = state_of(name, value)
    check_attributes(value, state, known_keys(IN_FILES[name]))
    return name, state


def _restore(name: str, state: dict[str, Any]) -> Any:
    if name not in IN_FILES:
        raise ValueError(f"No class is stored under the name {name!r}.")
    return restore(name, state)


@contextlib.contextmanager
def checking(path: str | os.PathLike[str]) -> Iterator[None]:
    """Report any failure to make sense of a file's contents as a `ModelFileError`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ModelFileError(f"{path} does not hold a valid model: {error!r}") from error


def write_value(path: str | os.PathLike[str], value: Any) -> None:
    """Write a value atomically, refusing one that holds code."""
    encoder = Encoder(_describe)
    container.write(path, encoder.encode(value, name=""), encoder.arrays)


def read_value(path: str | os.PathLike[str], mmap: bool = False) -> Any:
    """Read what `write_value` wrote."""
    document, arrays = container.read(path, mmap)
    with checking(path):
        return decode(document, arrays, _restore)
