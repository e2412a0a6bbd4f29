"""One plain form for whatever holds a table: a data frame, an Arrow table, an array or lists."""

import datetime
import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

_MAX_NAMES_LISTED = 12


class ParseHints(NamedTuple):
    """How to read a cell that could mean two things, where its column gives no clue."""

    decimal: str | None = "."  # For 1,234 and 1.234.
    day_first: bool | None = None  # For 01/02/2024.


def normalize_text(text: str) -> str:
    """Give the form in which texts that differ in case or spacing alone are equal."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def name_key(name: str) -> str:
    """Give the form in which a column's name is matched when no name is exactly the same."""
    return normalize_text(re.sub("[_\ufeff\u200b]", " ", name))


def to_text(value: Any) -> str:
    """Write a cell as text, in which a gap is empty and a whole number has no point."""
    if isinstance(value, str):
        return str(value)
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
    """Numbers, booleans, dates or objects, with NaN, NaT or None for a gap."""

    name: str
    values: NDArray[Any]
    is_categorical: bool = False  # By the type that it came with.
    row_numbers: NDArray[np.int64] | None = None  # What messages call rows, if not positions.
    hints: ParseHints = ParseHints()  # noqa: RUF009

    def take(self, rows: Any) -> "Column":
        """Pick some rows, which keep their numbers."""
        numbers = np.arange(len(self.values)) if self.row_numbers is None else self.row_numbers
        return replace(self, values=self.values[rows], row_numbers=numbers[rows])

    def place(self, row: int) -> str:
        """Name a cell for a message."""
        number = row if self.row_numbers is None else self.row_numbers[row]
        return f"row {number} of the column {self.name!r}"

    @cached_property
    def cells(self) -> tuple[list[str], NDArray[np.intp]]:
        """The distinct cells as trimmed text, and which of them each row has."""
        values: Iterable[Any]
        if self.values.dtype != object:
            values, inverse = np.unique(self.values, return_inverse=True)
        else:
            try:
                values = seen = {value: at for at, value in enumerate(dict.fromkeys(self.values))}
            except TypeError:
                raise TypeError(
                    f"The column {self.name!r} holds lists or records, but each argument must be "
                    "a string, a date or a number; flatten the column or ignore it."
                ) from None
            inverse = np.fromiter(map(seen.__getitem__, self.values), np.intp, len(self.values))
        texts: dict[str, int] = {}
        numbers = [texts.setdefault(to_text(value).strip(), len(texts)) for value in values]
        return list(texts), np.array(numbers, np.intp)[inverse]

    def gaps(self) -> NDArray[np.bool_]:
        """Tell which cells are empty."""
        if self.values.dtype != object:
            return np.asarray(self.values != self.values)
        texts, inverse = self.cells
        return inverse == (texts.index("") if "" in texts else -1)

    def refuse_gaps(self, reason: str) -> None:
        """Name the first empty cell, if there is one."""
        for row in np.flatnonzero(self.gaps())[:1]:
            raise ValueError(f"Nothing is in {self.place(row)}, but {reason}.")


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of one length."""

    columns: Sequence[Column]
    has_names: bool = True  # Otherwise they are x0, x1 and so on.

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return len(self.columns[0].values), len(self.columns)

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
        """Look a column up, or suggest the nearest name."""
        if (found := self.find(name)) is not None:
            return found
        names = {name_key(column.name): column.name for column in self.columns}
        for close in difflib.get_close_matches(name_key(name), names, 1):
            raise ValueError(f"The column {name!r} is missing. Did you mean {names[close]!r}?")
        listed = ", ".join(repr(column.name) for column in self.columns[:_MAX_NAMES_LISTED])
        more = ", ..." if len(self.columns) > _MAX_NAMES_LISTED else ""
        raise ValueError(f"The column {name!r} is missing; the table has {listed}{more}.")

    def take(self, rows: Any) -> "Table":
        """Pick some rows."""
        return replace(self, columns=[column.take(rows) for column in self.columns])


def _normalize_values(values: NDArray[Any], name: str) -> NDArray[Any]:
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
        # Beyond this, long codes would lose digits.
        return values if (np.abs(numbers) > 2**53).any() and float not in types else numbers
    return values


def _series_values(series: Any) -> NDArray[Any]:
    dtype, gaps = series.dtype, series.is_null().to_numpy()
    if dtype == nw.Datetime and dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if dtype.is_float() or (
        dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128) and not gaps.any()
    ):
        values = np.asarray(series.to_numpy())
        if values.dtype != object:
            return values
    elif dtype == nw.Datetime or (dtype == nw.Boolean and not gaps.any()):
        return np.asarray(series.to_numpy(), bool if dtype == nw.Boolean else None)
    values = np.fromiter(series.to_list(), object, len(series))
    values[gaps] = None
    return values


def as_column(values: Any, name: str) -> Column:
    """View a series, an array or a list as a column."""
    if isinstance(values, Column):
        return values
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        is_categorical = series.dtype in (nw.Categorical, nw.Enum)
        return Column(name, _normalize_values(_series_values(series), name), is_categorical)
    array = np.array(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one value for each row; got shape {array.shape}.")
    if np.ma.is_masked(values):
        array = np.where(np.ma.getmaskarray(values), None, array.astype(object))  # type: ignore[call-overload]
    return Column(name, _normalize_values(array, name))


def as_table(X: Any) -> Table:
    """View dense rows as a table."""
    if isinstance(X, Table):
        return X
    if sparse.issparse(X):
        raise ValueError("X is sparse, but a table with columns of their own is needed here.")
    frame = nw.from_native(X, pass_through=True, allow_series=True)
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    shape: tuple[int, ...]
    if isinstance(frame, nw.DataFrame):
        labels: list[Any] = frame.columns
        shape, has_names = frame.shape, labels != list(range(len(labels)))
        names = (f"x{label}" if isinstance(label, int) else str(label) for label in labels)
        named = list(zip(names, frame.iter_columns(), strict=True))
    elif getattr(getattr(X, "dtype", None), "names", None):
        shape, has_names = (*X.shape, len(X.dtype)), True
        named = [(name, X[name]) for name in X.dtype.names]
    else:
        array = np.array(X, object) if isinstance(X, list | tuple) else X
        array = array if np.ma.isMaskedArray(array) else np.asarray(array)
        shape, has_names = array.shape, False
        named = [("", values) for values in array.T] if array.ndim == 2 else []
    if len(shape) != 2:
        raise ValueError(
            f"X must be a 2D table with rows of one length; got shape {shape}. Reshape your data "
            "with reshape(-1, 1) for one column or reshape(1, -1) for one row."
        )
    if not named:
        raise ValueError(
            f"Found array with 0 feature(s) (shape={shape}) while a minimum of 1 is required."
        )
    columns = [
        as_column(values, name if has_names else f"x{position}")
        for position, (name, values) in enumerate(named)
    ]
    return Table(columns, has_names)
