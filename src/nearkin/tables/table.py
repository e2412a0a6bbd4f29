"""`Table` and `Column`: the one form in which the library holds mixed columns."""

import datetime
import difflib
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import SparseRows
from nearkin._utils.threads import cached_property

if TYPE_CHECKING:
    from nearkin.tables.arrow import ArrowText

Result = TypeVar("Result")

MIN_BULK_ROWS = 500  # With fewer, Arrow's cost for each call outweighs its speed.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|[^\W_A-Za-z0-9]+")
_WHOLE_BOUND = re.compile(r"(?<=[0-9])\.0(?=[,\])])")
_MAX_NAMES_LISTED = 12
_SCALAR_TYPES = str, np.generic, type(None)


class ParseHints(NamedTuple):
    """How to parse an ambiguous cell, if the column's other cells do not settle it."""

    decimal: str | None = "."  # For 1,234 and 1.234.
    day_first: bool | None = None  # For 01/02/2024.
    is_assumed: bool = False  # If no file gave these hints, those of a fitted column overrule them.
    has_unix_times: bool = False  # Whether a number in a column of dates counts from 1970.


def normalize_text(text: str) -> str:
    """Normalise Unicode, case and whitespace."""
    # Part of the model file format, through the keys of categories.
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def column_name(label: Any) -> str:
    """Give the name of a data frame's column in a `Table`, where the label 0 becomes ``x0``."""
    return f"x{label}" if isinstance(label, int) else str(label)


def with_whole_bounds(level: str) -> str:
    """Spell ``(1.0, 2.0]`` as ``(1, 2]``. pandas gives either, by whether a column has a gap."""
    return _WHOLE_BOUND.sub("", level) if level.startswith(("(", "[")) else level


def name_key(name: str) -> str:
    """Normalise a column name, for matching when no name is exactly the same."""
    return normalize_text(re.sub("[_\ufeff\u200b]", " ", name))


def name_words(name: str) -> list[str]:
    """Split a name such as ``pickup_lat``, ``pickupLat`` or ``Lat (deg)`` into lower-case words."""
    return [word.lower() for word in _WORD.findall(name)]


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


def to_utc(date: Any) -> Any:
    """Convert a time that has a zone to UTC. Any other value passes through."""
    if getattr(date, "tzinfo", None) is None:
        return date
    # NumPy, unlike datetime, can hold an instant just before the year 1 or after 9999.
    return np.datetime64(date.replace(tzinfo=None), "us") - np.timedelta64(date.utcoffset())


def shortened(text: str, length: int = 60) -> str:
    """Cut text that would swamp a message."""
    return text if len(text) <= length else text[: length - 3] + "..."


@dataclass(frozen=True, eq=False)
class Column:
    """A named array of numbers, booleans, dates or objects. NaN, NaT and None are missing.

    Its data never changes. What is derived from the data is cached without a lock: threads that
    race compute equal results, and either is kept.
    """

    name: str
    # An array of values, text in Arrow, or a matrix of vectors. `values` converts the last two.
    data: "NDArray[Any] | ArrowText"
    is_categorical: bool = False  # Whether the source had a categorical dtype.
    row_numbers: NDArray[np.int64] | None = None  # For error messages; by default, positions.
    hints: ParseHints = ParseHints(is_assumed=True)  # noqa: RUF009
    is_parsed: bool = False  # True for what `Encoding.parse` gave, where 1.5 may have been 150%.
    order: Sequence[str] = ()  # The levels from the lowest, if the source declared their order.
    is_identifier: bool = False  # Whether its file's format says that it names the rows.

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return len(self.data)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of `values`, found without converting the data."""
        if isinstance(self.data, np.ndarray) and self.data.ndim == 1:
            return self.data.dtype
        return np.dtype(object)

    @property
    def arrow(self) -> "ArrowText | None":
        """The text in Arrow, if it is there and long enough to parse in bulk."""
        if isinstance(self.data, np.ndarray) or len(self.data) < MIN_BULK_ROWS:
            return None
        return self.data

    @property
    def matrix(self) -> NDArray[Any] | None:
        """The vectors, if they are held as a matrix. A missing one is a row of NaN."""
        return self.data if isinstance(self.data, np.ndarray) and self.data.ndim == 2 else None

    @property
    def values(self) -> NDArray[Any]:
        """A value for each row."""
        data = self.data
        return data if isinstance(data, np.ndarray) and data.ndim == 1 else self._converted

    @cached_property
    def _converted(self) -> NDArray[Any]:
        if not isinstance(self.data, np.ndarray):
            return self.data.to_numpy()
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
        if len(self.data) == 1 and isinstance(cell := self.values[0], _SCALAR_TYPES):
            return [to_text(cell).strip()], np.zeros(1, np.intp)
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
    """Cache a function's result on its column, as `cached_property` does for a method."""

    @wraps(function)
    def cached(column: Column) -> Result:
        if function.__name__ not in column.__dict__:
            column.__dict__[function.__name__] = function(column)
        return column.__dict__[function.__name__]

    return cached


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of equal length. A table never changes."""

    columns: Sequence[Column]
    has_names: bool = True  # If not, the names are x0, x1 and so on.

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self.columns[0].n_rows, len(self.columns)

    @property
    def names(self) -> list[str]:
        """The names of the columns."""
        return [column.name for column in self.columns]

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


FeatureRows: TypeAlias = Table | SparseRows  # Rows before they are encoded.
