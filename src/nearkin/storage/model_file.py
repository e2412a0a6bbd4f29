"""Saving a model or an index to a model file, and loading it."""

import os
from typing import Any

from nearkin._utils.progress import as_job
from nearkin.storage import container
from nearkin.storage.container import ModelFileError
from nearkin.storage.objects import known_keys, name_in_files, restore, state_of
from nearkin.storage.stored_names import ESTIMATORS, IN_FILES, TREES
from nearkin.storage.values import Encoder, decode

_MODEL_NAMES = ("Index", *TREES, *ESTIMATORS)


def _describe(value: Any) -> tuple[str, dict[str, Any]] | None:
    name = name_in_files(type(value))
    if name is None:
        return None
    state = state_of(name, value)
    unknown = sorted(state.keys() - set(known_keys(IN_FILES[name])))
    if unknown:
        raise TypeError(
            f"Cannot save the attribute {unknown[0]!r} of a {type(value).__name__}: a model file "
            "holds only what nearkin put there. Delete it, or pickle the model."
        )
    return name, state


def _restore(name: str, state: dict[str, Any]) -> Any:
    if name not in IN_FILES:
        raise ValueError(f"No class is stored under the name {name!r}.")
    return restore(name, state)


@as_job("Saving")
def save(model_or_index: Any, path: str | os.PathLike[str]) -> None:
    """Write an estimator or an index to one checksummed file, which holds no code.

    Rows that were removed or forgotten are left out. If saving fails, a file already at `path` is
    left as it was.

    Parameters
    ----------
    model_or_index : Index, KDTree, BallTree or any of nearkin's estimators
        What to save. A callable metric or weighting cannot be stored, and is refused.
    path : str or path-like
        Where to write.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import nearkin as nk
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nk.save(nk.Index([[0], [1]]), pathlib.Path(folder, "rows.nk"))
    ...     len(nk.load(pathlib.Path(folder, "rows.nk")))
    2
    """
    if name_in_files(type(model_or_index)) not in _MODEL_NAMES:
        raise TypeError(
            "save takes an Index or one of nearkin's own estimators, then a path; got a "
            f"{type(model_or_index).__name__}."
        )
    encoder = Encoder(_describe)
    container.write(path, encoder.encode(model_or_index, "model_or_index"), encoder.arrays)


@as_job("Loading")
def load(path: str | os.PathLike[str], mmap: bool = False) -> Any:
    """Read what `save` wrote, on any machine.

    An exact model gives the same answers as the original, though on another machine the last
    digits of powers, sines and an Auto model's results can differ. An approximate one keeps its
    recall, but a few of its answers can differ on another kind of CPU, or if it was saved with rows
    removed.

    Parameters
    ----------
    path : str or path-like
        The file.
    mmap : bool, default=False
        Whether to leave arrays of 1 MiB or more on disk, memory-mapped. The file must then not be
        written over in place while the model is in use.

    Returns
    -------
    Index or estimator

    Raises
    ------
    ModelFileError
        If the file is not a model file, is damaged, comes from a newer release, or has a key too
        many or too few.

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
    document, arrays = container.read(path, mmap)
    try:
        loaded = decode(document, arrays, _restore)
    except MemoryError:
        raise
    except Exception as error:
        raise ModelFileError(f"{path} does not hold a valid model: {error!r}") from error
    if name_in_files(type(loaded)) not in _MODEL_NAMES:
        raise ModelFileError(f"{path} holds neither an index nor an estimator.")
    return loaded
