"""Array type aliases, limits and checks that every layer shares."""

from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Floats32 = NDArray[np.float32]
Positions = NDArray[np.intp]
Ids = NDArray[np.int64]
Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Rows or queries that have passed validation.
DenseRows = NDArray[Any]  # Two-dimensional, of a dtype that `stored_dtype` gives.
SparseRows: TypeAlias = Any  # A `csr_array` with sorted columns, each at most once in a row.
CheckedRows: TypeAlias = DenseRows | SparseRows

# What a user passes. Many libraries' types qualify, so these names inform the reader and not mypy.
RowsLike: TypeAlias = Any  # An array, a sparse matrix, a data frame or nested lists of numbers.
TableLike: TypeAlias = Any  # The same, whose columns may also hold text, dates and categories.
TargetsLike: TypeAlias = Any  # A label or a number for each row and output.

# The largest magnitude allowed in data. Such values can be added and subtracted without overflow.
MAX_VALUE = 1e300


_COMPACT_DTYPES = frozenset(map(np.dtype, (np.float16, np.int8, np.uint8)))

MAX_EXACT_INTEGER = 2.0**53  # A float64 may round an integer beyond this.


def is_compact(dtype: np.dtype[Any]) -> bool:
    """Tell whether rows of a dtype are stored as they are, in fewer bytes than float32."""
    return dtype in _COMPACT_DTYPES


def float_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Give float32 if it holds every value of a dtype, and otherwise float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Give the dtype in which dense rows are stored."""
    return dtype if is_compact(dtype) else float_dtype(dtype)


def widened(rows: CheckedRows) -> CheckedRows:
    """Give compact rows as float32, in which arithmetic does not wrap, and others as they are."""
    return read_only(rows.astype(np.float32)) if is_compact(rows.dtype) else rows


def read_only(array: Any) -> Any:
    """Mark an array as read-only, so that Numba compiles one signature for it and not two."""
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
    return array


def strided_sample(rows: CheckedRows, max_size: int) -> CheckedRows:
    """Give up to `max_size` rows, at equal steps from the first."""
    return rows[:: -(-rows.shape[0] // max_size)]


def check_n_features(n_given: int, n_expected: int, name: str, owner: str) -> None:
    """Raise if the input `name` has the wrong number of columns, in scikit-learn's words."""
    if n_given != n_expected:
        raise ValueError(
            f"{name} has {n_given} features, but {owner} is expecting {n_expected} features as "
            "input."
        )


def check_count(value: object, name: str) -> int:
    """Refuse anything but a whole number from 1 up."""
    if type(value) is not int and (not isinstance(value, Integral) or isinstance(value, bool)):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    count = int(value)
    if count < 1:
        raise ValueError(f"{name} must be at least 1; got {value}.")
    return count
