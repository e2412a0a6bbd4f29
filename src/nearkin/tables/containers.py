"""Selecting and replacing parts of the user's data, keeping its container type and its dtypes."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Positions, TableLike
from nearkin.tables.table import Column, Table, to_text

# A column's position, its ascending rows, and their values as a `Column` would hold them.
Cells = tuple[int, Positions, NDArray[Any]]


def count_rows(data: TableLike) -> int:
    """Return the number of rows of an array, a list, a table or a sparse matrix."""
    if isinstance(data, Column):
        return data.n_rows
    return int(data.shape[0]) if hasattr(data, "shape") else len(data)


def take_rows(data: TableLike, positions: NDArray[np.intp]) -> Any:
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


def without_columns(X: TableLike, names: list[str]) -> Any:
    """Drop the named columns that a data frame has. Other containers pass through."""
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    return frame.drop(names, strict=False).to_native() if names and frame is not X else X


def _for_dtype(values: NDArray[Any], is_integer: bool, is_text: bool) -> NDArray[Any]:
    """Convert values to suit a column of text or of integers."""
    if is_text:
        return np.array(list(map(to_text, values)), object)
    return np.rint(values) if is_integer and values.dtype.kind == "f" else values


def filled_arrow(array: Any, rows: Positions, values: NDArray[Any]) -> Any:
    """Replace some cells of an Arrow array. An array of nulls alone may get a new type."""
    import pyarrow as pa
    from pyarrow import compute

    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    kind = array.type
    if pa.types.is_dictionary(kind):
        # Most of Arrow's functions refuse views.
        is_view = pa.types.is_string_view(kind.value_type)
        levels = array.dictionary.cast(pa.large_string()) if is_view else array.dictionary
        filled = filled_arrow(levels.take(array.indices), rows, values)
        levels = pa.concat_arrays([levels.cast(filled.type), filled]).unique().drop_null()
        codes = compute.index_in(filled, levels).cast(kind.index_type)
        return pa.DictionaryArray.from_arrays(codes, levels, ordered=kind.ordered)
    if pa.types.is_string_view(kind):
        return filled_arrow(array.cast(pa.large_string()), rows, values).cast(kind)
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    values = _for_dtype(values, pa.types.is_integer(kind), is_text)
    new = pa.array(list(values) if values.dtype == object else values)
    if len(rows) == len(array) and (
        pa.types.is_null(kind) or (pa.types.is_floating(kind) and values.dtype.kind != "f")
    ):
        return new
    sources = np.arange(len(array))
    sources[rows] = len(array) + np.arange(len(rows))
    return pa.concat_arrays([array, new.cast(kind)]).take(sources)


def _like_objects(numbers: NDArray[Any], cells: list[Any]) -> NDArray[Any]:
    """Convert floats to `Decimal` or `int`, if all the column's other cells have that type."""
    types = set(map(type, cells))
    if types == {Decimal}:
        step = Decimal(1).scaleb(min(cell.as_tuple().exponent for cell in cells))
        return np.array([round(Decimal(one) / step) * step for one in numbers], object)
    return np.array(list(map(round, numbers)), object) if types == {int} else numbers


def _filled_pandas(series: Any, rows: Positions, values: NDArray[Any]) -> Any:
    wrapped = nw.from_native(series, series_only=True)
    own, pandas = wrapped.dtype, nw.get_native_namespace(wrapped)
    if own == nw.Categorical and isinstance(series.dtype, pandas.ArrowDtype):
        # pandas would make its dictionary again, in another order.
        array = pandas.arrays.ArrowExtensionArray(filled_arrow(wrapped.to_arrow(), rows, values))
        return pandas.Series(array, series.index)
    if series.dtype != object:
        values = _for_dtype(values, own.is_integer(), own == nw.String)
    elif values.dtype.kind == "f":
        values = _like_objects(values, series.dropna().tolist())
    new = pandas.Series(values, dtype=object if values.dtype == object else None)
    is_untyped = series.dtype == object or (own.is_float() and values.dtype.kind != "f")
    if len(rows) == len(series) and is_untyped:
        return new.infer_objects().set_axis(series.index)
    if isinstance(own, nw.Datetime) and own.time_zone:
        new = new.dt.tz_localize("UTC")
    if isinstance(series.dtype, pandas.CategoricalDtype):
        levels = series.cat.categories
        new = new.astype(levels.dtype) if len(levels) else new
        series = series.cat.add_categories(new[~new.isin(levels)].unique())
    filled = series.copy()
    filled.iloc[rows] = new.astype(series.dtype).array
    return filled


def _filled_frame(frame: "nw.DataFrame[Any]", all_cells: Iterable[Cells]) -> Any:
    native = frame.to_native()
    if frame.implementation.is_pandas_like():
        native = native.copy()
        for position, rows, values in all_cells:
            native.isetitem(position, _filled_pandas(native.iloc[:, position], rows, values))
        return native

    import pyarrow as pa

    for position, rows, values in all_cells:
        series = frame[:, position]
        table = pa.table({series.name: filled_arrow(series.to_arrow(), rows, values)})
        filled = nw.from_arrow(table, backend=frame.implementation)[series.name]
        if not frame.implementation.is_pyarrow() and series.dtype in (nw.Categorical, nw.Enum):
            filled = filled.cast(nw.String).cast(series.dtype)
        frame = frame.with_columns(filled)
    return frame.to_native()


def with_cells(
    X: TableLike, all_cells: Iterable[Cells], appended: Mapping[str, NDArray[Any]]
) -> Any:
    """Copy a data frame or an array, with some cells replaced and some columns appended."""
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        frame = nw.from_native(_filled_frame(frame, all_cells), eager_only=True)
        backend: Any = frame.implementation
        columns = [nw.new_series(name, one, backend=backend) for name, one in appended.items()]
        return (frame.with_columns(*columns) if columns else frame).to_native()
    is_numeric = isinstance(X, np.ndarray) and X.dtype.kind in "fiu"
    array = np.array(X, None if is_numeric else object)
    for position, rows, values in all_cells:
        array[rows, position] = _for_dtype(values, array.dtype.kind in "iu", is_text=False)
    return np.column_stack([array, *appended.values()])
