"""Saving and loading: which class a stored name stands for, and what of it is stored."""

import os
from typing import Any

from nearkin.learn.base import NeighborsBase
from nearkin.learn.classifiers import KNeighborsClassifier, RadiusNeighborsClassifier
from nearkin.learn.memory import Memory
from nearkin.learn.outliers import LocalOutlierFactor
from nearkin.learn.regressors import KNeighborsRegressor, RadiusNeighborsRegressor
from nearkin.learn.transformers import KNeighborsTransformer, RadiusNeighborsTransformer
from nearkin.learn.unsupervised import NearestNeighbors
from nearkin.search.index import Index
from nearkin.storage import container
from nearkin.storage.container import ModelFileError
from nearkin.storage.values import Encoder, decode

# Files hold these names, and the keys of each class's state: renaming one needs a migration.
_CLASSES: dict[str, Any] = {
    "Index": Index,
    "Memory": Memory,
    "KNeighborsClassifier": KNeighborsClassifier,
    "KNeighborsRegressor": KNeighborsRegressor,
    "KNeighborsTransformer": KNeighborsTransformer,
    "LocalOutlierFactor": LocalOutlierFactor,
    "NearestNeighbors": NearestNeighbors,
    "RadiusNeighborsClassifier": RadiusNeighborsClassifier,
    "RadiusNeighborsRegressor": RadiusNeighborsRegressor,
    "RadiusNeighborsTransformer": RadiusNeighborsTransformer,
}
_NAMES = {cls: name for name, cls in _CLASSES.items()}


def _describe(value: Any) -> tuple[str, dict[str, Any]] | None:
    if type(value) not in _NAMES:
        return None
    return _NAMES[type(value)], dict(vars(value)) if isinstance(
        value, NeighborsBase
    ) else value.__getstate__()


def _restore(name: str, state: dict[str, Any]) -> Any:
    cls = _CLASSES[name]
    if issubclass(cls, NeighborsBase):
        estimator = cls()  # An argument that is newer than the file keeps its default.
        vars(estimator).update(state)
        return estimator
    value = object.__new__(cls)
    value.__setstate__(state)
    return value


def save(model_or_index: Any, path: str | os.PathLike[str]) -> None:
    """Write an estimator or an index to one checksummed file, which holds no code.

    Rows that were removed or forgotten are left out. If saving fails, a file already at `path` is
    left as it was.

    Parameters
    ----------
    model_or_index : Index or any of nearkin's estimators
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
    if type(model_or_index) not in _NAMES:
        raise TypeError(
            "save takes an Index or one of nearkin's own estimators, then a path; got a "
            f"{type(model_or_index).__name__}."
        )
    encoder = Encoder(_describe)
    container.write(path, encoder.encode(model_or_index, "model_or_index"), encoder.arrays)


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote, on any machine. It gives the same answers as the original.

    Parameters
    ----------
    path : str or path-like
        The file.

    Returns
    -------
    Index or estimator

    Raises
    ------
    ModelFileError
        If the file is not a model file, is damaged, or comes from a newer release.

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
    document, arrays = container.read(path)
    try:
        loaded = decode(document, arrays, _restore)
    except MemoryError:
        raise
    except Exception as error:
        raise ModelFileError(f"{path} does not hold a valid model: {error!r}") from error
    if not isinstance(loaded, Index | NeighborsBase):
        raise ModelFileError(f"{path} holds neither an index nor an estimator.")
    return loaded
