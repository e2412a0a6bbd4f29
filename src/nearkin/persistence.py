"""Saving and loading: which class a stored name stands for, and what of it is stored."""

import inspect
import os
from typing import Any

from sklearn import model_selection

from nearkin.auto import archive, blend, calibration, descent, guides, members, ramps, views
from nearkin.auto.estimators import AutoClassifier, AutoRegressor
from nearkin.learn.base import Estimator
from nearkin.learn.buckets import Buckets
from nearkin.learn.classifiers import KNeighborsClassifier, RadiusNeighborsClassifier
from nearkin.learn.hashing import LSHClassifier, LSHRegressor
from nearkin.learn.memory import Memory
from nearkin.learn.outliers import LocalOutlierFactor
from nearkin.learn.regressors import KNeighborsRegressor, RadiusNeighborsRegressor
from nearkin.learn.transformers import KNeighborsTransformer, RadiusNeighborsTransformer
from nearkin.learn.unsupervised import NearestNeighbors
from nearkin.search.index import Index
from nearkin.search.lsh.families import Family
from nearkin.selection.grid import KNeighborsClassifierCV, KNeighborsRegressorCV
from nearkin.selection.splits import TimeSplit
from nearkin.selection.sweep import Rule
from nearkin.storage import container
from nearkin.storage.container import ModelFileError
from nearkin.storage.values import Encoder, decode
from nearkin.tables import encodings
from nearkin.tables.kinds import Reading
from nearkin.tables.schema import Schema

_ESTIMATORS = [
    AutoClassifier,
    AutoRegressor,
    KNeighborsClassifier,
    KNeighborsClassifierCV,
    KNeighborsRegressor,
    KNeighborsRegressorCV,
    KNeighborsTransformer,
    LocalOutlierFactor,
    LSHClassifier,
    LSHRegressor,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
    RadiusNeighborsTransformer,
]
# These are stored as their constructor's arguments.
_RECORDS: list[Any] = [
    *(archive.Archive, blend.Blend, calibration.Calibration, descent.Scales, guides.Guides),
    *(members.Amounts, members.Member, ramps.Ramps, views.LearnedView, views.PlainView),
    *(encodings.CategoryEncoding, encodings.DateEncoding, encodings.NumberEncoding),
    *(encodings.SentenceEncoding, encodings.TermEncoding, Reading, Rule, Schema, TimeSplit),
    *(Buckets, Family),
]
_SPLITTER_NAMES = (
    "GroupKFold GroupShuffleSplit KFold LeaveOneGroupOut LeaveOneOut LeavePGroupsOut LeavePOut "
    "PredefinedSplit RepeatedKFold RepeatedStratifiedKFold ShuffleSplit StratifiedGroupKFold "
    "StratifiedKFold StratifiedShuffleSplit TimeSeriesSplit"
)
_RECORDS += [getattr(model_selection, name) for name in _SPLITTER_NAMES.split()]

# Files hold these names, and the keys of each class's state: renaming one needs a migration.
_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in [Index, Memory, *_ESTIMATORS, *_RECORDS]}


def _describe(value: Any) -> tuple[str, dict[str, Any]] | None:
    cls = type(value)
    if _CLASSES.get(cls.__name__) is not cls:
        return None
    if cls in _RECORDS:
        nested = getattr(value, "cvargs", {})  # Where repeated splitters keep their n_splits.
        names = inspect.signature(cls).parameters
        return cls.__name__, {
            name: nested[name] if name in nested else getattr(value, name) for name in names
        }
    return cls.__name__, value.__getstate__()


def _restore(name: str, state: dict[str, Any]) -> Any:
    cls = _CLASSES[name]
    if cls in _RECORDS:
        return cls(**state)
    if cls in _ESTIMATORS:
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
    if type(model_or_index) not in (Index, *_ESTIMATORS):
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
    if not isinstance(loaded, Index | Estimator):
        raise ModelFileError(f"{path} holds neither an index nor an estimator.")
    return loaded
