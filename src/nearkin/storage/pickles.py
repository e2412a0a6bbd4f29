"""Reading pickles of release 0.1, which name each class by a module that has since moved."""

import copyreg
import os
from pathlib import Path
from typing import Any

from joblib import numpy_pickle

import nearkin
from nearkin.storage.objects import class_of, restore
from nearkin.storage.stored_names import IN_PICKLES


def _record_reader(name: str) -> type:
    """Give a stand-in for a record's old class. Once pickle fills it, it is today's record."""
    keys = IN_PICKLES[name].keys.split()

    class Reader:
        def __new__(cls, *fields: Any) -> Any:
            if fields:  # A named tuple.
                return restore(name, dict(zip(keys, fields, strict=True)))
            return super().__new__(cls)

        def __setstate__(self, attributes: dict[str, Any]) -> None:
            # Any other attribute is a cached property.
            record = restore(name, {key: attributes[key] for key in keys})
            self.__dict__ = vars(record)
            self.__class__ = type(record)

    return Reader


class _Discarded:
    """Stands for an object that was only ever the value of a cached property."""

    def __new__(cls, *fields: Any) -> "_Discarded":
        return super().__new__(cls)


def _reconstruct(cls: Any, base: type, state: Any) -> Any:
    """Do what protocols 0 and 1 ask of `copyreg`, where a named tuple's class is a stand-in."""
    if base is tuple and not issubclass(cls, tuple):
        return cls(*state)
    return copyreg._reconstructor(cls, base, state)  # type: ignore[attr-defined]


class _Unpickler(numpy_pickle.NumpyUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("copy_reg", "copyreg") and name == "_reconstructor":
            return _reconstruct
        # The Dask estimators share their names with the `KNeighbors*` ones, and have not moved.
        if module.startswith("nearkin.") and not module.startswith("nearkin.distributed"):
            if name in IN_PICKLES:
                is_record = IN_PICKLES[name].kind == "record"
                return _record_reader(name) if is_record else class_of(name)
            if name in ("Frame", "Multiplier"):
                return _Discarded
            if name in nearkin.__all__:
                return getattr(nearkin, name)
        return super().find_class(module, name)


def load_pickle(path: str | os.PathLike[str]) -> Any:
    """Read a pickle that holds models of any release, 0.1 included.

    Pickles of later releases also open with `pickle.load`. Like that function, this one runs
    whatever code the file names, so use it only on files that you trust.

    Parameters
    ----------
    path : str or path-like
        A file from `pickle.dump` or `joblib.dump`.

    Returns
    -------
    object
        What was pickled, such as a model or a pipeline with a model in it.

    Examples
    --------
    >>> import pathlib, pickle, tempfile
    >>> import nearkin as nk
    >>> model = nk.KNeighborsRegressor(1).fit([[0], [1]], [5, 7])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.pickle")
    ...     _ = path.write_bytes(pickle.dumps(model))
    ...     nk.load_pickle(path).predict([[0.9]])
    array([7.])
    """
    name = os.fspath(path)
    with (
        Path(path).open("rb") as file,
        numpy_pickle._validate_fileobject_and_memmap(file, name) as (decompressed, _),
    ):
        return _Unpickler(name, decompressed, ensure_native_byte_order=True).load()
