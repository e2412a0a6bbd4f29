"""The same search and predictors on a Dask cluster. It needs the ``distributed`` extra."""

import importlib.util

if not importlib.util.find_spec("distributed"):
    raise ImportError(
        "nearkin.distributed needs Dask: in a clone, run pip install '.[distributed]'."
    )

from nearkin.distributed.estimators import KNeighborsClassifier, KNeighborsRegressor
from nearkin.distributed.index import Index

__all__ = ["Index", "KNeighborsClassifier", "KNeighborsRegressor"]
