"""Time series as rows: each starts in the first column, and NaN fills the row after its end."""

from collections.abc import Sized
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import DenseRows, RowsLike, float_dtype, read_only
from nearkin._utils.messages import option


def _is_series(item: object) -> bool:
    is_sized = isinstance(item, Sized) and not isinstance(item, str | bytes)
    return is_sized and getattr(item, "ndim", 1) > 0


def _items(data: RowsLike) -> Any:
    """Give the items of a list, of a column or of a 1-d array, and None for anything else."""
    if isinstance(data, list | tuple):
        return data
    is_column = nw.dependencies.is_into_series(data) or len(getattr(data, "shape", ())) == 1
    return np.asanyarray(data) if is_column and not sparse.issparse(data) else None


def is_one_series(data: RowsLike) -> bool:
    """Tell whether `data` is a flat run of values, and not several series."""
    items = _items(data)
    return items is not None and len(items) > 0 and not _is_series(items[0])


def _without_channels(values: NDArray[Any], n_dimensions: int, name: str) -> NDArray[Any]:
    """Drop an axis of one channel, which aeon puts before the steps and tslearn after them."""
    if values.ndim == n_dimensions:
        return values
    if values.ndim != n_dimensions + 1 or 1 not in values.shape[-2:]:
        raise ValueError(
            f"The dtw metric takes series with one number at each step; found shape {values.shape} "
            f"in {name}."
        )
    return values.reshape(*values.shape[:-2], values.shape[-2] * values.shape[-1])


def _as_array(series: Any) -> NDArray[Any]:
    if np.ma.isMaskedArray(series):
        return np.ma.filled(series.astype(np.float64), np.nan)
    return np.asarray(series)


def _nested_column(data: RowsLike, name: str) -> Any:
    """Give the column of a table that has a series in each cell, or None for any other rows."""
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame) and len(frame):
        nested = [dtype in (nw.Object, nw.List, nw.Array) for dtype in frame.schema.dtypes()]
        columns = [frame[:, at].to_native() for at in np.flatnonzero(nested).tolist()]
    elif isinstance(data, np.ndarray) and data.dtype == object and data.ndim == 2 and len(data):
        columns = list(data.T)
    else:
        return None
    columns = [column for column in map(_items, columns) if _is_series(column[0])]
    if columns and data.shape[1] > 1:
        raise ValueError(
            f"{name} has {data.shape[1]} columns, and {len(columns)} with a series in each cell. "
            "The dtw metric takes one series for each row; pass that column alone."
        )
    return columns[0] if columns else None


def as_rectangle(data: RowsLike, name: str) -> Any:
    """Pad a list or a column of series to one length. A table of numbers passes through."""
    if isinstance(data, np.ndarray) and data.ndim > 2:
        return _without_channels(data, 2, name)
    items = _items(data)
    if items is None:
        items = _nested_column(data, name)
    if items is None or not len(items) or not _is_series(items[0]):
        return data
    series = [
        _without_channels(_as_array(item), 1, f"row {row} of {name}")
        for row, item in enumerate(items)
    ]
    dtypes = {values.dtype for values in series}
    if any(dtype.kind in "mM" for dtype in dtypes):
        raise ValueError(f"{name} holds dates or durations; convert them to numbers first.")
    # As objects, long integers and text reach validation unchanged, which names their cells.
    dtype = np.result_type(*dtypes) if all(one.kind == "f" for one in dtypes) else object
    matrix = np.full((len(series), max(map(len, series))), np.nan, dtype)
    for row, values in zip(matrix, series, strict=True):
        row[: len(values)] = values
    return matrix


def padded_to(rows: DenseRows, width: int) -> NDArray[Any]:
    """Give checked series in rows of at least `width` columns."""
    if rows.shape[1] >= width:
        return rows
    padded = np.full((len(rows), width), np.nan, float_dtype(rows.dtype))
    padded[:, : rows.shape[1]] = rows
    return read_only(padded)


def trimmed(rows: DenseRows) -> NDArray[Any]:
    """Drop the last columns of checked series, as far as they hold only padding."""
    if not len(rows) or not np.isnan(rows[:, -1]).all():
        return rows
    return read_only(rows[:, : series_lengths(rows).max()].copy())


def check_padding(rows: DenseRows, name: str) -> None:
    """Refuse NaN before a series' last value, and a series with no value."""
    is_missing = np.isnan(rows)
    if not is_missing.any():
        return
    has_gap = (is_missing[:, :-1] > is_missing[:, 1:]).any(axis=1)
    if has_gap.any():
        row = has_gap.argmax()
        raise ValueError(
            f"Found NaN in row {row}, column {is_missing[row].argmax()} of {option(name)}, before "
            "the end of that series. Under the dtw metric, NaN may only pad the end; fill the gap "
            "in, or leave that step out."
        )
    if is_missing[:, 0].any():
        raise ValueError(
            f"The series in row {is_missing[:, 0].argmax()} of {name} has no values; drop the row."
        )


def series_lengths(rows: DenseRows) -> NDArray[np.int64]:
    """Count the steps of each checked series."""
    lengths = np.full(len(rows), rows.shape[1], np.int64)
    (shorter,) = np.nonzero(np.isnan(rows[:, -1]))
    if len(shorter):
        lengths[shorter] = np.isnan(rows).argmax(axis=1)[shorter]
    return lengths


def without_padding(row: NDArray[Any]) -> NDArray[np.float64]:
    """Copy the values of one checked series."""
    return np.array(row[~np.isnan(row)], np.float64)
