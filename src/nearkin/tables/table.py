"""`Table` and `Column`: one representation for data frames, Arrow tables, arrays and lists."""

import datetime
import difflib
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property, wraps
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

if TYPE_CHECKING:
    from nearkin.tables.arrow import ArrowText

Result = TypeVar("Result")

_MIN_BULK_ROWS = 500  # With fewer, Arrow's cost for each call outweighs its speed.
_MAX_NAMES_LISTED = 12
_CATEGORICAL_DTYPES = (nw.Categorical, nw.Enum)


class ParseHints(NamedTuple):
    """How to parse an ambiguous cell, if the column's other cells do not settle it."""

    decimal: str | None = "."  # For 1,234 and 1.234.
    day_first: bool | None = None  # For 01/02/2024.
    is_assumed: bool = False  # True if no file gave them, so that a fitted column knows better.


def normalize_text(text: str) -> str:
    """Normalise Unicode, case and whitespace."""
    # Part of the model file format, through the keys of categories.
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def name_key(name: str) -> str:
    """Normalise a column name, for matching when no name is exactly the same."""
    return normalize_text(re.sub("[_\ufeff\u200b]", " ", name))


def _json_item(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim and value.dtype == np.float32 else value.tolist()
    if isinstance(value, np.floating):
        return float(str(value))  # The shortest digits that identify a float32.
    return value.item() if isinstance(value, np.integer | np.bool_) else to_text(value)


def to_text(value: Any) -> str:
    """Format a cell as text. A missing value is empty, and a whole number has no point."""
    # Part of the model file format, through the keys of categories.
    if isinstance(value, str):
        return str(value)
    if isinstance(value, list | np.ndarray):
        return json.dumps(value, ensure_ascii=False, default=_json_item)
    if value is None or type(value).__name__ in ("NAType", "NaTType") or value != value:
        return ""
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0")
    if isinstance(value, np.datetime64):
        return np.datetime_as_string(value, "auto")
    if isinstance(value, datetime.timedelta):
        return to_text(value.total_seconds())
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


@dataclass(frozen=True, eq=False)
class Column:
    """A named array of numbers, booleans, dates or objects. NaN, NaT and None are missing."""

    name: str
    # The values; or text in Arrow, or a matrix of vectors, which become objects only on demand.
    data: "NDArray[Any] | ArrowText"
    is_categorical: bool = False  # Whether the source had a categorical dtype.
    row_numbers: NDArray[np.int64] | None = None  # For error messages; by default, positions.
    hints: ParseHints = ParseHints(is_assumed=True)  # noqa: RUF009

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return len(self.data)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of `values`, without making them."""
        if isinstance(self.data, np.ndarray) and self.data.ndim == 1:
            return self.data.dtype
        return np.dtype(object)

    @property
    def arrow(self) -> "ArrowText | None":
        """The text in Arrow, if it is there and long enough to parse in bulk."""
        if isinstance(self.data, np.ndarray) or len(self.data) < _MIN_BULK_ROWS:
            return None
        return self.data

    @property
    def matrix(self) -> NDArray[Any] | None:
        """The vectors, if they are held as a matrix. A missing one is a row of NaN."""
        return self.data if isinstance(self.data, np.ndarray) and self.data.ndim == 2 else None

    @cached_property
    def values(self) -> NDArray[Any]:
        """A value for each row."""
        if not isinstance(self.data, np.ndarray):
            return self.data.to_numpy()
        if self.data.ndim == 1:
            return self.data
        vectors = np.fromiter(self.data, object, self.n_rows)
        vectors[self.missing_mask()] = None
        return vectors

    def take(self, rows: Any) -> "Column":
        """Select rows, which keep their row numbers."""
        data = self.data[rows]
        if self.row_numbers is not None:
            numbers = self.row_numbers[rows]
        elif isinstance(rows, slice):
            numbers = np.arange(*rows.indices(self.n_rows))
        elif np.asarray(rows).dtype == bool:
            numbers = np.flatnonzero(rows)
        else:
            numbers = np.asarray(rows, np.int64) % max(self.n_rows, 1)
        return replace(self, data=data, row_numbers=numbers)

    def place(self, row: int) -> str:
        """Describe a cell's position, for an error message."""
        number = row if self.row_numbers is None else self.row_numbers[row]
        return f"row {number} of the column {self.name!r}"

    @cached_property
    def cells(self) -> tuple[list[str], NDArray[np.intp]]:
        """The distinct cells as stripped text, and each row's index among them."""
        values: Iterable[Any]
        if not isinstance(self.data, np.ndarray):
            values, inverse = self.data.distinct()
        elif self.dtype != object:
            values, inverse = np.unique(self.values, return_inverse=True)
        else:
            values, inverse = self._distinct_objects()
        texts: dict[str, int] = {}
        numbers = [texts.setdefault(to_text(value).strip(), len(texts)) for value in values]
        if len(texts) == len(numbers):
            return list(texts), inverse
        return list(texts), np.array(numbers, np.intp)[inverse]

    def _distinct_objects(self) -> tuple[Iterable[Any], NDArray[np.intp]]:
        values: Iterable[Any] = self.values
        try:
            distinct = dict.fromkeys(values)
        except TypeError:
            if any(isinstance(value, dict | set) for value in values):
                raise TypeError(
                    f"The column {self.name!r} holds records or sets, but each argument must be "
                    "a string, a date, a list or a number; flatten the column or ignore it."
                ) from None
            values = list(map(to_text, values))
            distinct = dict.fromkeys(values)
        seen = {value: at for at, value in enumerate(distinct)}
        return seen, np.fromiter(map(seen.__getitem__, values), np.intp, self.n_rows)

    def missing_mask(self) -> NDArray[np.bool_]:
        """Return a mask of the empty cells."""
        if self.matrix is not None:
            return np.isnan(self.matrix[:, 0])
        if self.dtype != object:
            return np.asarray(self.values != self.values)
        texts, inverse = self.cells
        return inverse == (texts.index("") if "" in texts else -1)

    def require_no_missing(self, reason: str) -> None:
        """Raise for the first empty cell, if there is one."""
        empty_rows = np.flatnonzero(self.missing_mask())
        if len(empty_rows):
            raise ValueError(f"Nothing is in {self.place(empty_rows[0])}, but {reason}.")


def cached_per_column(function: Callable[[Column], Result]) -> Callable[[Column], Result]:
    """Keep a function's result with the column, as `cached_property` does."""

    @wraps(function)
    def cached(column: Column) -> Result:
        if function.__name__ not in column.__dict__:
            column.__dict__[function.__name__] = function(column)
        return column.__dict__[function.__name__]

    return cached


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of one length."""

    columns: Sequence[Column]
    has_names: bool = True  # If not, the names are x0, x1 and so on.

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self.columns[0].n_rows, len(self.columns)

    @cached_property
    def _by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    def find(self, name: str) -> Column | None:
        """Look a column up by its name, or else by that name in another case or spacing."""
        if name in self._by_name:
            return self._by_name[name]
        alike = [column for column in self.columns if name_key(column.name) == name_key(name)]
        if len(alike) > 1:
            raise ValueError(
                f"{name!r} could be the column {alike[0].name!r} or {alike[1].name!r}; rename one."
            )
        return alike[0] if alike else None

    def column(self, name: str) -> Column:
        """Look a column up like `find`, or raise with the closest name as a suggestion."""
        if (found := self.find(name)) is not None:
            return found
        names = {name_key(column.name): column.name for column in self.columns}
        if close := difflib.get_close_matches(name_key(name), names, 1):
            raise ValueError(f"The column {name!r} is missing. Did you mean {names[close[0]]!r}?")
        listed = ", ".join(repr(column.name) for column in self.columns[:_MAX_NAMES_LISTED])
        more = ", ..." if len(self.columns) > _MAX_NAMES_LISTED else ""
        raise ValueError(f"The column {name!r} is missing; the table has {listed}{more}.")

    def take(self, rows: Any) -> "Table":
        """Select rows."""
        return replace(self, columns=[column.take(rows) for column in self.columns])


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
    if types and bool not in types and all(issubclass(kind, Real | Decimal) for kind in types):
        numbers = values.astype(np.float64)
        # Integers beyond 2**53, such as long identifiers, would lose digits as floats.
        return values if (np.abs(numbers) >= 2**53).any() and float not in types else numbers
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


def as_column(values: Any, name: str) -> Column:
    """View a series, an array or a list as a column."""
    if isinstance(values, Column):
        return values
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        if len(values) >= _MIN_BULK_ROWS and (data := _bulk_data(series)) is not None:
            return Column(name, data)
        dtype = series.dtype
        data = _normalize_values(_series_values(series, dtype), name)
        return Column(name, data, isinstance(dtype, _CATEGORICAL_DTYPES))
    array = np.array(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one value for each row; got shape {array.shape}.")
    if np.ma.is_masked(values):
        array = array.astype(object)
        array[np.ma.getmaskarray(values)] = None
    return Column(name, _normalize_values(array, name))


def _short_pandas_columns(frame: nw.DataFrame[Any], names: list[str]) -> list[Any]:
    """Give a `Column` for each column of plain numbers or text, and a series for any other.

    One conversion of a few rows takes far less time than a series for each of their columns.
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
        elif dtype.kind == "O" and set(map(type, cells_or_none[position])) <= {str, type(None)}:
            columns.append(Column(name, cells_or_none[position], is_categorical))
        else:
            columns.append(native.iloc[:, position])
    return columns


def _split_columns(X: Any) -> tuple[tuple[int, ...], list[str] | None, list[Any]]:
    """Return the shape of dense rows, their column names if they have any, and their columns."""
    frame = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, nw.DataFrame):
        labels: list[Any] = frame.columns
        names = [f"x{label}" if isinstance(label, int) else str(label) for label in labels]
        has_names = labels != list(range(len(labels)))
        is_short = frame.implementation.is_pandas() and len(frame) < _MIN_BULK_ROWS
        columns = _short_pandas_columns(frame, names) if is_short else list(frame.iter_columns())
        return frame.shape, names if has_names else None, columns
    if fields := getattr(getattr(X, "dtype", None), "names", None):  # A structured array.
        return (*X.shape, len(fields)), list(fields), [X[field] for field in fields]
    array = np.array(X, object) if isinstance(X, list | tuple) else X
    if not np.ma.isMaskedArray(array):
        array = np.asarray(array)
    return array.shape, None, list(array.T) if array.ndim == 2 else []


def as_table(X: Any) -> Table:
    """View dense rows as a table."""
    if isinstance(X, Table):
        return X
    if sparse.issparse(X):
        raise ValueError("X is sparse, but a table with columns of their own is needed here.")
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
    """The columns of mixed rows. Unlike in a `Table`, each cell that is no float is unchanged."""

    labels: list[Any]  # Empty unless the rows are a data frame.
    values: list[NDArray[Any]]  # float64 or objects. A data frame's nulls are NaN.
    is_nominal: list[bool]  # Whether the dtype is categorical, boolean or string.


def raw_columns(X: Any) -> RawColumns | None:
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
    columns = RawColumns(list(frame.columns), [], [])
    for series in frame.iter_columns():
        dtype = series.dtype
        is_null = series.is_null().to_numpy()
        if dtype.is_numeric():
            columns.values.append(np.where(is_null, np.nan, series.cast(nw.Float64).to_numpy()))
        else:
            columns.values.append(_series_objects(series, is_null, np.nan))
        columns.is_nominal.append(dtype in (*_CATEGORICAL_DTYPES, nw.Boolean, nw.String))
    return columns
