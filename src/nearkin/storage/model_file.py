"""Saving a model or an index to a model file, and loading it."""

import os
import pkgutil
from pathlib import Path
from typing import Any

from nearkin._utils.progress import as_job
from nearkin.storage.container import ModelFileError
from nearkin.storage.documents import read_value, write_value
from nearkin.storage.folders import read_manifest, write_folder
from nearkin.storage.objects import name_in_files
from nearkin.storage.stored_names import ESTIMATORS, IN_FOLDERS, TREES

_MODEL_NAMES = ("Index", *TREES, *ESTIMATORS)
_NAMES_IN_FOLDERS = {entry.path: name for name, entry in IN_FOLDERS.items()}


@as_job("Saving")
def save(model_or_index: Any, path: str | os.PathLike[str]) -> None:
    """Write an estimator or an index to one checksummed file, which holds no code.

    Rows that were removed or forgotten are left out. If saving fails, a file already at `path` is
    left as it was.

    A model from `nearkin.distributed` becomes a folder, in which the workers write a file for each
    shard. They and the client must share it at the same path. It too is replaced whole or not at
    all.

    Parameters
    ----------
    model_or_index : Index, KDTree, BallTree or any of nearkin's estimators
        What to save. A callable metric or weighting cannot be stored, and is refused.
    path : str or path-like
        Where to write. A folder must be new, be empty or hold an earlier model.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import nearkin as nk
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nk.save(nk.Index([[0], [1]]), pathlib.Path(folder, "rows.nk"))
    ...     len(nk.load(pathlib.Path(folder, "rows.nk")))
    2
    """
    cls = type(model_or_index)
    if name := _NAMES_IN_FOLDERS.get(f"{cls.__module__}:{cls.__qualname__}"):
        write_folder(path, name, model_or_index)
    elif name_in_files(cls) in _MODEL_NAMES:
        write_value(path, model_or_index)
    else:
        raise TypeError(
            "save takes an Index or one of nearkin's own estimators, then a path; got a "
            f"{cls.__name__}."
        )


@as_job("Loading")
def load_file(path: str | os.PathLike[str], mmap: bool = False) -> Any:
    """Do what `load` does, but refuse a folder."""
    if Path(path).is_dir():
        raise ModelFileError(
            f"{path} is a folder, and not a model file. If it holds a cluster's model, open it in "
            "Python with nearkin.load."
        )
    loaded = read_value(path, mmap)
    if name_in_files(type(loaded)) not in _MODEL_NAMES:
        hint = " If it is part of a cluster's model, load its folder." * isinstance(loaded, dict)
        raise ModelFileError(f"{path} holds neither an index nor an estimator.{hint}")
    return loaded


@as_job("Loading")
def load(path: str | os.PathLike[str], mmap: bool = False) -> Any:
    """Read what `save` wrote, on any machine.

    An exact model gives the same answers as the original, though on another machine the last
    digits of powers, sines and an Auto model's results can differ. An approximate one keeps its
    recall, but a few of its answers can differ on another kind of CPU, or if the original had been
    edited or had tuned itself to its queries.

    A cluster's model opens on the workers of the current Dask client, however many they are. Each
    reads its own shards, and all of them are checked before this returns.

    Parameters
    ----------
    path : str or path-like
        The file, or the folder of a cluster's model.
    mmap : bool, default=False
        Whether to leave arrays of 1 MiB or more on disk, memory-mapped. Processes then share one
        copy of the rows, and of any graph and codes. The file must not be written over in place
        while the model is in use.

    Returns
    -------
    Index or estimator

    Raises
    ------
    ModelFileError
        If the file is not a model file, is damaged, comes from a newer release, or has a key too
        many or too few. Also if a folder lacks a shard, or has a wrong one.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import nearkin as nk
    >>> model = nk.KNeighborsRegressor(1).fit([[0], [1]], [5, 7])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nk.save(model, pathlib.Path(folder, "model.nk"))
    ...     nk.load(pathlib.Path(folder, "model.nk")).predict([[0.9]])
    array([7.])
    """
    if not Path(path).is_dir():
        return load_file(path, mmap)
    folder = Path(path).absolute()  # Workers have other working directories.
    name, state = read_manifest(folder)
    return pkgutil.resolve_name(IN_FOLDERS[name].path)._from_folder(state, folder, mmap)
