"""Converting data frames, Arrow tables, arrays, lists and records to a `Table` or a `Column`."""

import datetime
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from graphlib import CycleError, TopologicalSorter
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import MAX_EXACT_INTEGER, TableLike
from nearkin.tables.records import Record, as_records, is_series, record_columns
from nearkin.tables.table import MIN_BULK_ROWS, Column, Table, column_name, to_text, to_utc

if TYPE_CHECKING:
    from nearkin.tables.arrow import ArrowText

_CATEGORICAL_DTYPES = (nw.Categorical, nw.Enum)
# The dtype of a record's column whose cells all have one of the commonest types.
_CELL_DTYPES = {str: np.dtype("O"), int: np.dtype("i8"), float: np.dtype("f8"), bool: np.dtype("?")}
_MIN_ORDERED_LEVELS = 3  # Two levels are only the same or different.


def _normalize_values(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Convert to a dtype that `Column` holds. Objects that are all numbers become floats."""
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported; the column {name!r} must hold real numbers.")
    if values.dtype.kind == "M":
        return values.astype("datetime64[us]")
    if values.dtype.kind == "m":
        return np.asarray(values / np.timedelta64(1, "s"))
    if values.dtype.kind in "fiub":
        return values
    values = values.astype(object)
    types = set(map(type, values)) - {type(None)}
    if any(kind.__name__ == "Series" for kind in types):  # Of pandas or Polars, as a vector.
        cells = (
            np.asarray(cell) if nw.dependencies.is_into_series(cell) else cell for cell in values
        )
        return np.fromiter(cells, object, len(values))
    if types and bool not in types and all(issubclass(kind, Real | Decimal) for kind in types):
        numbers = values.astype(np.float64)
        # Integers beyond 2**53, such as long identifiers, would lose digits as floats.
        is_large = np.abs(numbers) >= MAX_EXACT_INTEGER
        would_round = is_large.any() and not any(
            isinstance(cell, float) and cell == cell for cell in values
        )
        return values if would_round else numbers
    return values


def _series_values(series: nw.Series[Any], dtype: nw.dtypes.DType) -> NDArray[Any]:
    """Convert a series to an array: of its own dtype if that loses nothing, or else of objects."""
    if isinstance(dtype, nw.Datetime):
        if dtype.time_zone:
            series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return np.asarray(series.to_numpy())
    if dtype.is_float() and (values := np.asarray(series.to_numpy())).dtype != object:
        return values
    has_nulls = series.null_count() > 0
    if isinstance(dtype, nw.Boolean) and not has_nulls:
        return np.asarray(series.to_numpy(), bool)
    is_native_integer = dtype.is_integer() and not isinstance(dtype, nw.Int128 | nw.UInt128)
    if is_native_integer and not has_nulls:
        values = np.asarray(series.to_numpy())
        if values.dtype != object:
            return values
    is_null = series.is_null().to_numpy() if has_nulls else np.zeros(len(series), bool)
    try:
        return _series_objects(series, is_null, None)
    except OverflowError:  # Python has no date after the year 9999.
        if dtype != nw.Date:
            raise
        return np.asarray(series.to_numpy())


def _series_objects(
    series: nw.Series[Any], is_null: NDArray[np.bool_], missing: float | None
) -> NDArray[np.object_]:
    values = np.fromiter(series.to_list(), object, len(series))
    values[is_null] = missing
    return values


def _bulk_data(series: nw.Series[Any]) -> "NDArray[Any] | ArrowText | None":
    """Return a series of text in Arrow, or one of vectors as a matrix; otherwise None."""
    if series.dtype not in (nw.String, nw.List, nw.Array):
        return None
    native = series.to_native()
    if series.implementation.is_pandas_like() and native.dtype == object:
        return None  # Its cells may be of any types.
    from nearkin.tables.arrow import ArrowText, list_matrix

    array = native if series.implementation.is_pyarrow() else series.to_arrow()
    return ArrowText(array) if series.dtype == nw.String else list_matrix(array)


def _order(levels: list[Any]) -> list[str]:
    return list(map(to_text, levels)) if len(levels) >= _MIN_ORDERED_LEVELS else []


def _declared_order(series: nw.Series[Any]) -> list[str]:
    """Give the levels of an ordered categorical or of an enum, and none for any other series."""
    dtype = series.dtype
    if isinstance(dtype, nw.Enum):  # Of Polars, or ordered in pandas.
        return _order(list(dtype.categories))
    if dtype != nw.Categorical or series.implementation.is_polars():
        return []
    if series.implementation.is_pandas_like() and not hasattr(
        series.to_native().dtype, "pyarrow_dtype"
    ):
        return []
    import pyarrow as pa

    array = series.to_native() if series.implementation.is_pyarrow() else series.to_arrow()
    if not array.type.ordered:
        return []
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    # A chunk may list only the levels that it uses, so each of its steps is one constraint.
    sorter: TopologicalSorter[Any] = TopologicalSorter()
    for levels in dict.fromkeys(tuple(chunk.dictionary.to_pylist()) for chunk in chunks):
        for at, level in enumerate(levels):
            sorter.add(level, *levels[max(at - 1, 0) : at])
    try:
        return _order(list(sorter.static_order()))
    except CycleError:
        raise ValueError(
            f"The parts of the column {series.name!r} declare different orders for its levels; "
            "give it one order, or none."
        ) from None


def as_column(values: Any, name: str) -> Column:
    """View a series, an array or a list as a column."""
    if isinstance(values, Column):
        return values
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        if len(values) >= MIN_BULK_ROWS and (data := _bulk_data(series)) is not None:
            return Column(name, data)
        dtype = series.dtype
        data = _normalize_values(_series_values(series, dtype), name)
        if isinstance(dtype, _CATEGORICAL_DTYPES):
            return Column(name, data, is_categorical=True, order=_declared_order(series))
        return Column(name, data)
    array = np.array(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one value for each row; got shape {array.shape}.")
    if np.ma.is_masked(values):
        array = array.astype(object)
        array[np.ma.getmaskarray(values)] = None
    return Column(name, _normalize_values(array, name))


def _short_pandas_columns(frame: nw.DataFrame[Any], names: list[str]) -> list[Any]:
    """Give a `Column` for each column of NumPy numbers or of text, and a series for any other.

    For a few rows, converting the whole frame once is far quicker than making each column a series.
    """
    pandas, native = nw.get_native_namespace(frame), frame.to_native()
    dtypes = native.dtypes.tolist()
    cells = native.to_numpy(object).T
    cells_or_none = np.where(pandas.isna(cells), None, cells)
    columns: list[Any] = []
    for position, (name, dtype) in enumerate(zip(names, dtypes, strict=True)):
        is_categorical = isinstance(dtype, pandas.CategoricalDtype)
        kind = dtype.kind if isinstance(dtype, np.dtype) else None
        if kind in ("f", "i", "u", "b"):
            columns.append(Column(name, cells[position].astype(dtype)))
        elif kind == "M":
            columns.append(native.iloc[:, position].to_numpy())
        elif isinstance(dtype, pandas.ArrowDtype) and getattr(
            dtype.pyarrow_dtype, "ordered", False
        ):
            columns.append(native.iloc[:, position])
        elif dtype.kind == "O" and set(map(type, cells_or_none[position])) <= {str, type(None)}:
            order = _order(dtype.categories.tolist()) if is_categorical and dtype.ordered else []
            columns.append(Column(name, cells_or_none[position], is_categorical, order=order))
        else:
            columns.append(native.iloc[:, position])
    return columns


def _split_columns(X: TableLike) -> tuple[tuple[int, ...], list[str] | None, list[Any]]:
    """Return the shape of dense rows, their column names if they have any, and their columns."""
    frame = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, nw.DataFrame):
        labels: list[Any] = frame.columns
        names = list(map(column_name, labels))
        has_names = labels != list(range(len(labels)))
        is_short = frame.implementation.is_pandas() and len(frame) < MIN_BULK_ROWS
        columns = _short_pandas_columns(frame, names) if is_short else list(frame.iter_columns())
        return frame.shape, names if has_names else None, columns
    if fields := getattr(getattr(X, "dtype", None), "names", None):  # A structured array.
        return (*X.shape, len(fields)), list(fields), [X[field] for field in fields]
    array = np.array(X, object) if isinstance(X, list | tuple) else X
    if not np.ma.isMaskedArray(array):
        array = np.asarray(array)
    return array.shape, None, list(array.T) if array.ndim == 2 else []


def _record_values(cells: Sequence[Any], name: str) -> NDArray[Any]:
    """Convert the cells under one key to the array that a data frame of them would give."""
    if len(cells) == 1 or len(set(map(type, cells))) == 1:
        dtype = _CELL_DTYPES.get(type(cells[0]))
        try:
            if dtype is not None:
                return np.array(cells, dtype)
        except OverflowError:  # An integer has more than 64 bits.
            pass
        if isinstance(cells[0], np.generic):
            return _normalize_values(np.array(cells), name)
    present = set(map(type, cells)) - {type(None)}
    if present and all(issubclass(one, datetime.date) for one in present):
        return np.array(list(map(to_utc, cells)), "datetime64[us]")
    return _normalize_values(np.fromiter(cells, object, len(cells)), name)


def records_as_table(records: Sequence[Record], required: Collection[str] | None = None) -> Table:
    """Convert records. Each must have the keys `required`, and by default all that any has."""
    columns = []
    for key, cells in record_columns(records, required).items():
        name = column_name(key)
        columns.append(Column(name, _record_values(cells, name)))
    return Table(columns)


def as_table(X: TableLike) -> Table:
    """View dense rows as a table."""
    if isinstance(X, Table):
        return X
    if sparse.issparse(X):
        raise ValueError("X is sparse, but a table with columns of their own is needed here.")
    if (records := as_records(X)) is not None:
        return records_as_table(records)
    if is_series(X):
        raise ValueError(
            f"X is a Series of {len(X):,} cells. If it is one column, pass X.to_frame(). If it is "
            "one row, its labels must be the names of a fitted model's columns."
        )
    shape, names, columns = _split_columns(X)
    if len(shape) != 2:
        raise ValueError(
            f"X must be a 2D table with rows of one length; got shape {shape}. Reshape your data "
            "with reshape(-1, 1) for one column or reshape(1, -1) for one row."
        )
    if not columns:
        raise ValueError(
            f"Found array with 0 feature(s) (shape={shape}) while a minimum of 1 is required."
        )
    has_names = names is not None
    if names is None:
        names = [f"x{position}" for position in range(len(columns))]
    return Table(list(map(as_column, columns, names)), has_names)


class RawColumns(NamedTuple):
    """The columns of mixed rows. Numbers become floats, and all other cells stay as they are."""

    labels: list[Any]  # Empty unless the rows are a data frame.
    values: list[NDArray[Any]]  # float64 or objects. A data frame's nulls are NaN.
    is_nominal: list[bool]  # Whether the dtype is categorical, boolean or string.
    orders: Mapping[int, list[str]] = {}  # By position, the levels of each ordered category.


def raw_columns(X: TableLike) -> RawColumns | None:
    """Split a data frame, or 2D rows of objects or text, into columns; otherwise return None.

    Gower's distance hashes the text of a category, so it cannot use `as_table`, which converts
    dates, durations and decimals.
    """
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        array = X if isinstance(X, np.ndarray) else np.array(X, object)
        if array.ndim != 2 or array.dtype.kind not in "OUS":
            return None
        return RawColumns([], list(array.T.astype(object)), [False] * array.shape[1])
    orders: dict[int, list[str]] = {}
    columns = RawColumns(list(frame.columns), [], [], orders)
    for position, series in enumerate(frame.iter_columns()):
        dtype = series.dtype
        is_null = series.is_null().to_numpy()
        if dtype.is_numeric():
            columns.values.append(np.where(is_null, np.nan, series.cast(nw.Float64).to_numpy()))
        else:
            columns.values.append(_series_objects(series, is_null, np.nan))
        columns.is_nominal.append(dtype in (*_CATEGORICAL_DTYPES, nw.Boolean, nw.String))
        if dtype in _CATEGORICAL_DTYPES and (order := _declared_order(series)):
            orders[position] = order
    return columns
