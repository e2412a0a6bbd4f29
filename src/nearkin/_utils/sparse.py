"""`scipy.sparse`, imported on first use. It takes half as long to import as Numba does."""

import importlib
import sys
from typing import Any


def issparse(value: object) -> bool:
    """Tell whether a value is a sparse matrix. None can exist before SciPy's module is imported."""
    check = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return check is not None and check(value)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # Tools look for names such as `__path__` in every module.
        raise AttributeError(name)
    value = globals()[name] = getattr(importlib.import_module("scipy.sparse"), name)
    return value
