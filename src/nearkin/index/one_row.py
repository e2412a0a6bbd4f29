"""Taking one row, given without the dimension of rows, as a matrix of one row."""

from collections.abc import Sized
from numbers import Integral
from typing import Any

import narwhals as nw
import numpy as np
from scipy import sparse

from nearkin.algorithms.devices import on_host
from nearkin.metrics.series import is_one_series


def as_matrix(data: Any, row_shape: tuple[int, ...]) -> tuple[Any, bool]:
    """Give `data` with a dimension for the rows, and tell whether it was one row of that shape."""
    if isinstance(data, list | tuple):
        is_row = (len(data),) == row_shape and (
            isinstance(data[0], str | bytes) or not isinstance(data[0], Sized)
        )
        return ([list(data)] if is_row else data), is_row
    shape = () if isinstance(data, Integral) else getattr(data, "shape", None)
    if shape is None and hasattr(data, "__array__"):  # As an Arrow array has.
        shape = np.shape(data)
    if shape is None or tuple(shape) != row_shape:
        return data, False
    if sparse.issparse(data):
        return data.reshape(1, -1), True
    if nw.dependencies.is_pandas_like_series(data):  # Its index has the names of the columns.
        return data.to_frame().T.infer_objects(), True
    return np.asanyarray(on_host(data))[None], True


def as_series_matrix(data: Any) -> tuple[Any, bool]:
    """Do what `as_matrix` does for time series, of which one may have any length."""
    return as_matrix(data, (len(data),)) if is_one_series(data) else (data, False)
