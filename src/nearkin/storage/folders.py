"""The folder that holds a cluster's model: a manifest, and a file for each shard.

The shards of one fit share a random *fit id*, which is in their files and in those files' names. So
a new model's shards are written beside the old one's, and replacing the manifest switches from one
to the other. A file that replaces another of its name holds the same rows.
"""

import contextlib
import os
import re
import secrets
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nearkin._utils.files import check_destination, replace_file, sync_folder
from nearkin.storage.container import ModelFileError
from nearkin.storage.documents import checking, read_value, write_value
from nearkin.storage.objects import check_keys
from nearkin.storage.stored_names import IN_FOLDERS, MANIFEST_KEYS, SHARD_KEYS

# Part of the model file format: the names of the files.
MANIFEST = "manifest.nk"
_FIT_ID = "[0-9a-f]{16}"
_REPLACEABLE = re.compile(rf"shard-{_FIT_ID}-\d+\.nk|\.shards\.{_FIT_ID}\.partial")
_SHARE_IT = "The client and all the workers must share that folder, at the same path."


def new_fit_id() -> str:
    """Make the id that tells one fit's shards from any other's."""
    return secrets.token_hex(8)


class ShardFile(NamedTuple):
    """The file of one shard. The client names it, and a worker writes or reads it."""

    folder: Path
    fit_id: str
    number: int

    @property
    def path(self) -> Path:
        """Where the file is."""
        return self.folder / f"shard-{self.fit_id}-{self.number}.nk"

    def write(self, rows: Any) -> None:
        """Write the shard's index or training set into a folder that the client has made."""
        if not self.folder.is_dir():
            raise FileNotFoundError(
                f"A worker on {socket.gethostname()} cannot see {self.folder}. {_SHARE_IT}"
            )
        write_value(self.path, dict(zip(SHARD_KEYS, (self.fit_id, self.number, rows), strict=True)))

    def check_exists(self) -> None:
        """Refuse a file that the client cannot find."""
        if not (re.fullmatch(_FIT_ID, self.fit_id) and self.path.is_file()):
            raise ModelFileError(
                f"{self.folder} lacks the shard {self.path.name}. Copy or save the whole folder "
                "again."
            )

    def read(self, mmap: bool) -> Any:
        """Read what `write` wrote, from a file that the client has found."""
        if not self.path.is_file():
            raise FileNotFoundError(
                f"A worker on {socket.gethostname()} cannot see {self.path}. {_SHARE_IT} If "
                "another model has been saved there since, load the folder again."
            )
        stored = read_value(self.path, mmap)
        with checking(self.path):
            check_keys("shard", stored, SHARD_KEYS)
            fit_id, number, rows = (stored[key] for key in SHARD_KEYS)
            is_own = bool(fit_id == self.fit_id and number == self.number)
        if not is_own:
            raise ModelFileError(
                f"{self.path} holds another shard than its name says. Copy or save the whole "
                "folder again."
            )
        return rows


def _replaceable_entries(folder: Path) -> list[Path]:
    """List the shards in a folder, and what a killed save has left. Refuse anyone else's folder."""
    entries = list(folder.iterdir())
    ours = [entry for entry in entries if _REPLACEABLE.fullmatch(entry.name)]
    if entries and not (ours or (folder / MANIFEST).exists()):
        raise FileExistsError(
            f"Cannot write {folder}: it holds other files, and no model. Name a new or an empty "
            "folder."
        )
    return ours


def _remove(entry: Path) -> None:
    """Remove what no model needs. If that fails, the next save tries again."""
    if entry.is_dir():
        shutil.rmtree(entry, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            entry.unlink()


def _move_into(folder: Path, files: list[Path], old: list[Path]) -> None:
    """Move files into a folder, the last of which is the manifest, and remove the old model's."""
    moved = [folder / file.name for file in files]
    try:
        for source, target in zip(files, moved, strict=True):
            if target.name == MANIFEST:
                sync_folder(folder)
            replace_file(source, target)
    finally:
        # Ctrl-C may come between any two lines, so ask the disk which model the folder holds.
        is_switched = not files[-1].exists() and files[-1].parent.exists()
        if is_switched:
            sync_folder(folder)
        kept, dropped = (moved, old) if is_switched else (old, moved[:-1])
        for entry in set(dropped) - set(kept):
            _remove(entry)


@contextlib.contextmanager
def _temporary_folder(parent: Path) -> Iterator[Path]:
    # Unlike those of `tempfile`, it has the usual permissions, which a new model's folder keeps.
    folder = parent / f".shards.{new_fit_id()}.partial"
    folder.mkdir()
    try:
        yield folder
    finally:
        _remove(folder)


def write_folder(path: str | os.PathLike[str], name: str, model: Any) -> None:
    """Write a model of a class in `IN_FOLDERS`. If that fails, `path` stays as it was."""
    folder = Path(path).absolute()  # Workers have other working directories.
    exists = folder.exists()
    if exists and not folder.is_dir():
        raise FileExistsError(
            f"Cannot write {path}: it is a file, and a cluster's model is a folder. Name a folder."
        )
    check_destination(folder / MANIFEST if exists else folder)
    old = _replaceable_entries(folder) if exists else []
    # An existing folder may be all that the workers share with the client.
    with _temporary_folder(folder if exists else folder.parent) as temporary:
        manifest = dict(zip(MANIFEST_KEYS, (name, model._manifest_state()), strict=True))
        write_value(temporary / MANIFEST, manifest)
        files = [*model._write_shards(temporary), temporary / MANIFEST]
        if exists:
            _move_into(folder, files, old)
        else:
            sync_folder(temporary)
            temporary.rename(folder)
            sync_folder(folder.parent)


def read_manifest(folder: Path) -> tuple[str, dict[str, Any]]:
    """Give the stored name of a folder's class, and its state with the keys checked."""
    path = folder / MANIFEST
    if not path.is_file():
        raise ModelFileError(f"{folder} is not the folder of a model: it has no {MANIFEST}.")
    manifest = read_value(path)
    with checking(path):
        check_keys("manifest", manifest, MANIFEST_KEYS)
        name, state = (manifest[key] for key in MANIFEST_KEYS)
        entry = IN_FOLDERS[name]
        fitted = [] if state.keys().isdisjoint(entry.fitted.split()) else entry.fitted.split()
        check_keys(name, state, [*entry.keys.split(), *fitted])
    return name, state
