"""Input validation: whatever the caller passes becomes a checked array, or a clear error."""

from collections.abc import Iterator, KeysView, Sized, ValuesView
from numbers import Integral
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import (
    MAX_EXACT_INTEGER,
    CheckedRows,
    Floats,
    Ids,
    RowsLike,
    SparseRows,
    float_dtype,
    is_compact,
    read_only,
    stored_dtype,
)
from nearkin._utils.messages import for_caller, option
from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.collector import NO_ROW
from nearkin.algorithms.devices import on_host
from nearkin.algorithms.sparse_rows import canonical_csr
from nearkin.index.ordinary_values import passes_in_one_pass
from nearkin.metrics.base import Rows
from nearkin.metrics.custom import PrecomputedSpace
from nearkin.metrics.padded_series import is_one_series
from nearkin.metrics.space import Space
from nearkin.tables.table import Column, Table

_BLOCK_VALUES = 1 << 17  # So many values are copied and then checked while still in the cache.
_MAX_SPARSE = 2**31 - 1  # The most rows or columns of a sparse matrix, whose indices are int32.

# Collections of ids that are turned into a list, as NumPy would take most for a single object.
LISTABLE = (set, frozenset, range, KeysView, ValuesView, Iterator)


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"Found array with dim {len(shape)} and shape {shape} for {name}, which must be 2D, a "
            "row for each sample. Reshape your data with reshape(1, -1) for one row or reshape(-1, "
            "1) for one column."
        )
    if shape[1] == 0:
        raise ValueError(
            f"Found array with 0 feature(s) (shape={shape}) while a minimum of 1 is required."
        )


def _check_kind(dtype: np.dtype[Any], name: str) -> None:
    if dtype.kind == "c":
        raise ValueError(f"Complex data not supported; {name} must hold real numbers.")
    if dtype.kind in "mM":
        raise ValueError(f"{name} holds dates or durations; convert them to numbers first.")


def _cell(data: RowsLike, name: str, row: int, column: int) -> str:
    """Say where a cell is, for an error message."""
    names = getattr(data, "column_names", getattr(data, "columns", None))
    return (
        f"row {row}, column {column}{'' if names is None else f' ({list(names)[column]!r})'} of "
        f"{option(name)}"
    )


def _numbers_from_objects(matrix: NDArray[Any], data: RowsLike, name: str) -> Floats:
    """Convert cell by cell, so that an error can name its cell. None and pandas' NA become NaN."""
    numbers = np.empty(matrix.shape)
    for (row, column), value in np.ndenumerate(matrix.astype(object)):
        try:
            numbers[row, column] = (
                np.nan if value is None or type(value).__name__ == "NAType" else float(value)
            )
        except (TypeError, ValueError, OverflowError) as error:
            kind = TypeError if isinstance(value, dict | list | set | tuple) else ValueError
            raise kind(
                f"Found {value!r} in {_cell(data, name, row, column)}; encode or drop it ({error})."
            ) from None
    return numbers


def _as_dense(data: RowsLike, source: RowsLike, name: str) -> NDArray[Any]:
    """View `data` as a 2-d array of real numbers, without copying where it is one.

    `source` is what the user passed, before any encoding. Errors take column names from it.
    """
    if type(data) is np.ndarray:
        matrix = data
    elif np.ma.isMaskedArray(data):
        matrix = np.ma.filled(data.astype(np.float64), np.nan)
    else:
        try:
            matrix = np.asarray(on_host(data))
        except ValueError as error:
            raise ValueError(f"The rows of {name} must all have the same length.") from error
    _check_shape(matrix.shape, name)
    if matrix.dtype.kind in "fiub":
        return matrix
    _check_kind(matrix.dtype, name)
    try:
        return matrix.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        return _numbers_from_objects(matrix, source, name)


def _is_bad(values: NDArray[Any], space: Space) -> NDArray[np.bool_]:
    """Mark infinities, values so large that distances overflow, and NaN unless it is allowed."""
    sizes = np.abs(values)
    limit = np.float64(space.max_value)
    return sizes > limit if space.allows_nan else ~(sizes <= limit)


def _bad_value(value: Any, where: str, space: Space) -> ValueError:
    if np.isfinite(value):
        return ValueError(
            f"Found {value:.3g} in {where}; the scale is beyond {space.max_value:g}, where "
            "distances overflow. Rescale the data."
        )
    if np.isnan(value):
        other = for_caller(python="metric='nan_euclidean'", command_line="a model that takes gaps")
        return ValueError(f"Found NaN in {where}; fill it in, drop the row, or use {other}.")
    return ValueError(f"Found infinity in {where}; replace it or drop the row.")


def _rounded_integer(value: Any, where: str) -> ValueError:
    return ValueError(
        f"Found {value} in {where}, which has more digits than a float holds. Subtract an offset, "
        "or convert it to a float if rounding does no harm."
    )


def _is_rounded(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) != float(value)


def _check_integers(matrix: NDArray[Any], source: RowsLike, name: str) -> None:
    """Refuse an integer that a float would round.

    The large cells are read again from `source`, as `matrix` may have rounded them already.
    """
    frame = nw.from_native(source, eager_only=True, pass_through=True)
    if frame is source:
        cells = np.array(source, object) if isinstance(source, list | tuple) else np.asarray(source)
        if cells.dtype.kind == "f":
            return
    is_large = (matrix >= MAX_EXACT_INTEGER) | (matrix <= -MAX_EXACT_INTEGER)
    for column in np.flatnonzero(is_large.any(axis=0)).tolist():
        if frame is source:
            values = cells[:, column]
        elif frame[:, column].dtype.is_integer() or frame[:, column].dtype == nw.Object:
            values = frame[:, column].to_list()
        else:
            continue
        for row in np.flatnonzero(is_large[:, column]).tolist():
            if _is_rounded(values[row]):
                raise _rounded_integer(values[row], _cell(source, name, row, column))


def _are_ordinary(values: NDArray[Any]) -> bool:
    """Tell quickly whether all values are finite, and too small to be rounded integers."""
    if values.dtype == np.float16:  # NumPy compares these slowly.
        return bool((values.view(np.uint16) & 0x7FFF).max() < 0x7C00)
    return -MAX_EXACT_INTEGER < float(values.min()) <= float(values.max()) < MAX_EXACT_INTEGER


def _check_values(
    matrix: NDArray[Any],
    source: RowsLike,
    name: str,
    space: Space,
    n_jobs: int | None,
    copy_to: Rows | None = None,
) -> None:
    """Refuse NaN, infinity, overflowing scales and rounded integers.

    With `copy_to`, the matrix is copied there in the same pass, a block at a time.
    """
    is_any_value_good = matrix.itemsize == 1 and copy_to is None  # Bytes need not even be read.
    if is_any_value_good or passes_in_one_pass(matrix, copy_to, n_jobs):
        return
    bad_cells: list[tuple[int, int]] = []
    has_large_values = False

    def check(block: slice) -> None:
        nonlocal has_large_values
        values = matrix[block]
        if copy_to is not None:
            copy_to[block] = values
            values = copy_to[block]
        if not _are_ordinary(values):
            has_large_values = True
            rows, columns = np.nonzero(_is_bad(values, space))
            if len(rows):
                bad_cells.append((block.start + rows[0], columns[0]))

    block_size = max(1, _BLOCK_VALUES // matrix.shape[1])
    if len(matrix) > block_size:
        run_each(check, blocks(len(matrix), block_size), n_jobs)
    elif len(matrix):
        check(slice(0, len(matrix)))
    if bad_cells:
        row, column = min(bad_cells)
        raise _bad_value(matrix[row, column], _cell(source, name, row, column), space)
    if has_large_values and not (type(source) is np.ndarray and source.dtype.kind == "f"):
        _check_integers(matrix, on_host(source), name)


def _as_sparse(data: RowsLike, name: str, space: Space, n_jobs: int | None) -> SparseRows:
    """Copy into canonical CSR: sorted, summed, and with no stored zero unless it is a distance."""
    if not space.supports_sparse:
        raise ValueError(
            f"Metric {space.name!r} not valid for sparse input. Use cosine, euclidean, manhattan, "
            f"jaccard, inner_product, correlation or a callable, or pass {name}.toarray()."
        )
    _check_shape(data.shape, name)
    _check_kind(data.dtype, name)
    if max(data.shape) > _MAX_SPARSE:
        raise ValueError(
            f"{name} has shape {data.shape}; sparse data may have up to {_MAX_SPARSE} rows and "
            "columns."
        )
    matrix = sparse.csr_array(data, copy=True)
    matrix.check_format(full_check=True)
    matrix = canonical_csr(matrix, n_jobs)

    def place(at: int) -> str:
        row = np.searchsorted(matrix.indptr, at, "right") - 1
        return _cell(data, name, int(row), matrix.indices[at])

    if matrix.dtype.kind in "iu":
        for at in np.flatnonzero(np.abs(matrix.data) >= MAX_EXACT_INTEGER).tolist():
            if _is_rounded(matrix.data[at]):
                raise _rounded_integer(matrix.data[at], place(at))
    matrix = matrix.astype(float_dtype(matrix.dtype), copy=False)
    low, high = float(matrix.data.min(initial=1)), float(matrix.data.max(initial=1))
    if not (low > 0 or isinstance(space, PrecomputedSpace)):
        matrix.eliminate_zeros()
    if -space.max_value <= low <= high <= space.max_value:
        return matrix
    bad = np.flatnonzero(_is_bad(matrix.data, space))
    if len(bad):
        raise _bad_value(matrix.data[bad[0]], place(bad[0]), space)
    return matrix


def checked_queries(data: RowsLike, name: str, space: Space, n_jobs: int | None) -> CheckedRows:
    """Check rows that are only read. They keep their dtype, and may be the caller's own array."""
    if type(data) is np.ndarray and space.takes_arrays_unchanged:
        matrix = _as_dense(data, data, name)
        _check_values(matrix, data, name, space, n_jobs)
        return matrix
    data = space.as_rectangle(data, name)
    numbers = space.encode(data, name)
    if type(numbers) is not np.ndarray and sparse.issparse(numbers):
        matrix = _as_sparse(numbers, name, space, n_jobs)
    else:
        matrix = _as_dense(numbers, data, name)
        _check_values(matrix, data, name, space, n_jobs)
    space.check(matrix, name)
    return matrix


def stored_rows(
    data: RowsLike, name: str, space: Space, n_jobs: int | None, copy: bool = True
) -> CheckedRows:
    """Check rows that are to be kept: read-only, contiguous, and of their `stored_dtype`."""
    data = space.as_rectangle(data, name)
    numbers = space.encode(data, name, is_stored=True)
    if sparse.issparse(numbers):
        return checked_queries(numbers, name, space, n_jobs)
    matrix = _as_dense(numbers, data, name)
    dtype = stored_dtype(matrix.dtype) if space.keeps_compact_rows else float_dtype(matrix.dtype)
    in_place = (
        not copy and matrix.dtype == dtype and matrix.flags.c_contiguous and matrix.flags.aligned
    )
    rows = matrix.view() if in_place else np.empty(matrix.shape, dtype)
    _check_values(matrix, data, name, space, n_jobs, None if in_place else rows)
    space.check(rows, name)
    return read_only(rows)


def like_stored(rows: CheckedRows, dtype: np.dtype[Any]) -> CheckedRows:
    """Give new rows the dtype of the stored ones, if either is compact and no value changes."""
    if rows.dtype == dtype or not (is_compact(dtype) or is_compact(rows.dtype)):
        return rows
    with np.errstate(invalid="ignore", over="ignore"):
        converted = rows.astype(dtype)
    return converted if np.array_equal(converted, rows, equal_nan=True) else rows


def checked_radii(radius: ArrayLike, n_queries: int, is_distance: bool) -> Floats:
    """Give a radius for each query, from one for all or one for each."""
    if type(radius) is float and radius >= 0:
        return np.full(n_queries, radius)
    radii = np.asarray(radius)
    if radii.dtype.kind not in "fiu" or not (radii >= (0 if is_distance else -np.inf)).all():
        allowed = "a number from 0 up" if is_distance else "a number"
        raise ValueError(f"radius must be {allowed}; got {radius!r}.")
    if radii.shape not in ((), (1,), (n_queries,)):
        raise ValueError(
            f"radius must be one number, or one for each of {n_queries} queries; got shape "
            f"{radii.shape}."
        )
    return np.array(np.broadcast_to(radii, n_queries), np.float64)


def as_array(values: Any) -> NDArray[Any]:
    """Convert ids, tags or a mask to an array, with no text changed."""
    array = np.asarray(values)
    if array.dtype.kind == "U" and not isinstance(values, np.ndarray):
        # NumPy's fixed-width text drops trailing null characters.
        return np.asarray(values, object)
    return array


def checked_ids(ids: Any, name: str) -> Ids:
    """Give one or several integer ids as a flat array of our own, in the order given."""
    values = np.asarray(list(ids) if isinstance(ids, LISTABLE) else ids)
    if values.size and (values.dtype.kind not in "iu" or values.ndim > 1):
        raise ValueError(
            f"{name} must be a flat list of integer ids; got {values.dtype} values of shape "
            f"{values.shape}."
        )
    return values.astype(np.int64).ravel()


def check_enough_distances(found_ids: Ids, k: int) -> None:
    """Refuse a sparse precomputed query that holds fewer than k distances."""
    fewest = np.count_nonzero(found_ids != NO_ROW, axis=1).min(initial=k)
    if fewest < k:
        raise ValueError(
            f"{k} neighbors per samples are required, but some samples have only {fewest} "
            "neighbors in the precomputed graph; use fewer neighbors, or compute the graph with "
            "more."
        )


def as_matrix(data: RowsLike, row_shape: tuple[int, ...]) -> tuple[RowsLike, bool]:
    """Make a single row of the given shape a matrix of one row, and tell whether `data` was one."""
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


def as_series_matrix(data: RowsLike) -> tuple[RowsLike, bool]:
    """Do what `as_matrix` does for time series, where a single row may have any length."""
    return as_matrix(data, (len(data),)) if is_one_series(data) else (data, False)


def column_names(data: RowsLike) -> list[str] | None:
    """Give a data frame's column names, if they are all text and all differ."""
    if isinstance(data, np.ndarray) or not nw.dependencies.is_into_dataframe(data):
        return None
    names = list(getattr(data, "column_names", None) or data.columns)
    are_names = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if are_names else None


def checked_column_names(names: Any, n_features: int, is_series: bool) -> list[str] | None:
    """Check the column names in a model file.

    An index of series is as wide as its longest row, whatever the number of names.
    """
    if names is not None and not (
        isinstance(names, list)
        and all(isinstance(name, str) for name in names)
        and len(set(names)) == len(names)
        and (is_series or len(names) == n_features)
    ):
        raise ValueError("The stored column names do not fit the stored rows.")
    return names


def select_columns(data: RowsLike, names: list[str] | None) -> RowsLike:
    """Give the named columns of a data frame, in that order. Anything else passes through."""
    given = None if names is None else column_names(data)
    if names is None or given is None or given == names:
        return data
    table = Table([Column(name, np.empty(0)) for name in given])
    found = [table.column(name).name for name in names]
    for name, match in zip(names, found, strict=True):
        if match != name and found.count(match) > 1:  # The inexact match is another column's.
            raise ValueError(f"The column {name!r} is missing.")
    return nw.from_native(data, eager_only=True).select(found).to_native()


def select_steps(data: RowsLike, names: list[str] | None) -> RowsLike:
    """Do what `select_columns` does for series, whose columns are time steps.

    An extra column is refused, as it could be either a further step or something unrelated.
    """
    given = None if names is None else column_names(data)
    if names is not None and given is not None and len(given) != len(names):
        raise ValueError(
            f"The data frame has {len(given)} columns, and the index was built on {len(names)}. "
            "Pass the same columns, or an array for series of another length."
        )
    return select_columns(data, names)
