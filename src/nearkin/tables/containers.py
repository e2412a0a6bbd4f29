"""Selecting rows and columns of the user's data, keeping its container type."""

from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin.tables.table import Column, Table


def count_rows(data: Any) -> int:
    """Return the number of rows of an array, a list, a table or a sparse matrix."""
    if isinstance(data, Column):
        return data.n_rows
    return int(data.shape[0]) if hasattr(data, "shape") else len(data)


def take_rows(data: Any, positions: NDArray[np.intp]) -> Any:
    """Select rows by position, keeping the container type. None stays None."""
    if data is None:
        return None
    if isinstance(data, Table | Column):
        return data.take(positions)
    if hasattr(data, "iloc"):
        return data.iloc[positions]
    wrapped = nw.from_native(data, eager_only=True, allow_series=True, pass_through=True)
    if wrapped is not data:
        return wrapped[positions].to_native()
    if isinstance(data, list | tuple):
        return [data[position] for position in positions]
    return (sparse.csr_array(data) if sparse.issparse(data) else np.asarray(data))[positions]


def without_columns(X: Any, names: list[str]) -> Any:
    """Drop the named columns that a data frame has. Other containers pass through."""
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    return frame.drop(names, strict=False).to_native() if names and frame is not X else X
