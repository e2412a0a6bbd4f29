"""Gower's (1971) distance, for tables that mix numbers and categories and have missing values."""

import datetime
import hashlib
from collections.abc import Mapping
from functools import partial
from itertools import islice
from numbers import Real
from types import UnionType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_EXACT_INTEGER, MAX_VALUE, Floats
from nearkin.metrics.base import FLOAT64, MAX_FLOAT, PAIRS_AT_ONCE, Queries, Rows
from nearkin.metrics.ratios import MissingValueMetric
from nearkin.metrics.space import Space, level_coordinates, with_missing_last
from nearkin.simd.compiler import record
from nearkin.simd.lanes import Lanes, absolute, maximum, minimum, where
from nearkin.simd.loads import load_part
from nearkin.tables.cells import as_numbers, parse_number
from nearkin.tables.conversion import RawColumns, as_column, raw_columns
from nearkin.tables.dates import EPOCH, as_dates
from nearkin.tables.kinds import holds_numbers
from nearkin.tables.table import Column, to_text, with_whole_bounds

# The rows of `Gower.data`, which has a column for each of the table's. The lower bound in
# `filter_sum` adds each difference times its slope. No column adds more than its cap.
_WEIGHT, _RANGE, _SLOPE, _CAP = range(4)
# The texts of categories that only queries have are kept for explanations, until there are this
# many texts in all. The limit keeps a long-running process from growing without end.
_MAX_CATEGORY_TEXTS = 10_000


_MIN_HASHED_CODE = 2**64  # A smaller category code is a number that stands for itself.
# Part of the model file format: the level of rank r has the code -(2**64 + r * this), which no
# hash has. This is the spacing of floats there.
_RANK_STEP = 2.0**12


def _category_code(value: Any) -> float:
    """Encode a category without a vocabulary (feature hashing).

    A number is its own code. Anything else gets a 59-bit hash of its text, packed in the mantissa
    and exponent of a float of at least `_MIN_HASHED_CODE`.
    """
    # Part of the model file format: stored rows hold these codes.
    if isinstance(value, Real | np.bool_):
        return float(value)
    digest = int.from_bytes(
        hashlib.blake2b(str(value).encode(errors="surrogatepass"), digest_size=8).digest(), "little"
    )
    return float((2**52 + digest % 2**52) * 2.0 ** (12 + (digest >> 57)))


class _CategoryCodes(NamedTuple):
    """Whether a categorical column was fitted as numbers, text or both.

    A later cell may be the number 1 or the text "1". Either gets the code that the fitted rows
    used.
    """

    has_numbers: bool = False
    hashes: frozenset[float] = frozenset()

    @classmethod
    def of(cls, codes: Floats) -> "_CategoryCodes":
        """Summarise a column of codes."""
        sizes = np.abs(codes, dtype=np.float64)
        hashes = frozenset(np.unique(codes[sizes >= _MIN_HASHED_CODE]).tolist())
        return cls(bool((sizes < _MIN_HASHED_CODE).any()), hashes)

    @property
    def is_text(self) -> bool:
        """Whether the column holds text alone."""
        return bool(self.hashes) and not self.has_numbers

    def code(self, value: Any) -> float:
        """Encode a cell."""
        code = np.nan if value is None else _category_code(value)
        if self.is_text and abs(code) < _MIN_HASHED_CODE:
            return _category_code(to_text(value))
        if self.has_numbers and isinstance(value, str) and code not in self.hashes:
            number = {"true": 1.0, "false": 0.0}.get(value.lower(), parse_number(value, "."))
            if number is not None and abs(number) < MAX_EXACT_INTEGER:
                return number
        return code


def _level_code(rank_codes: Mapping[str, float], value: Any) -> float:
    """Encode a cell of an ordered category. An undeclared level is hashed."""
    if isinstance(value, float) and abs(value) >= _MIN_HASHED_CODE:  # It is a code already.
        return value
    text = with_whole_bounds(to_text(value))
    return rank_codes.get(text) or (_category_code(text) if text else np.nan)


def _holds(column: NDArray[Any], types: type | UnionType) -> bool:
    """Tell whether any cell is an object of one of some types."""
    return column.dtype == object and any(isinstance(value, types) for value in column)


def _dates_as_seconds(column: NDArray[np.object_], name: str) -> Floats:
    """Convert dates, or text that spells them, to seconds since 1970."""
    cells = as_column(column, name)
    if cells.dtype.kind == "f":  # Seconds already, or all missing.
        return cells.values
    return (as_dates(cells) - EPOCH) / np.timedelta64(1, "s")


def _seconds_as_dates(seconds: Floats) -> NDArray[np.datetime64]:
    """Undo `_dates_as_seconds`."""
    return EPOCH + np.round(1e6 * seconds.astype(np.float64)).astype("timedelta64[us]")


def _durations_as_seconds(column: NDArray[np.object_]) -> NDArray[np.object_]:
    """Convert the cells that are durations."""
    if not _holds(column, datetime.timedelta):
        return column
    seconds = [
        one.total_seconds() if isinstance(one, datetime.timedelta) else one for one in column
    ]
    return np.array(seconds, object)


@record
class Gower(MissingValueMetric):
    """The weighted mean of |a - b| / range over the columns present in both rows.

    A categorical column has a range of 0, and contributes a != b instead. An ordered one has the
    range of its levels' codes. Its cap makes an undeclared level, whose code is far off, differ.
    """

    __slots__ = ()

    def term_pair(self, left: Lanes, right: Lanes, column: int) -> tuple[Lanes, Lanes]:
        weights = load_part(self.data, _WEIGHT, column, PAIRS_AT_ONCE)
        ranges = load_part(self.data, _RANGE, column, PAIRS_AT_ONCE)
        differences = absolute(left - right)
        shared = (differences >= 0.0) & (weights > 0.0)
        caps = load_part(self.data, _CAP, column, PAIRS_AT_ONCE)
        scaled = minimum(differences / ranges * weights, caps)
        contributions = where(ranges > 0.0, scaled, where(differences > 0.0, weights, 0.0))
        return where(shared, contributions, 0.0), where(shared, weights, 0.0)

    def combine(
        self, first: float, second: float, rows: Rows, row: int, queries: Queries, query: int
    ) -> float:
        return first / second if second else self.disjoint_distance(rows, row, queries, query)

    def filter_sum(self, total: Lanes, left: Lanes, right: Lanes, column: int) -> Lanes:
        terms = maximum(absolute(left - right) * self.data[_SLOPE, column], 0.0)  # NaN becomes 0.
        return total + minimum(terms, self.data[_CAP, column])

    def box_threshold(self, distance: float, size: float, slack: float, n_columns: int) -> float:
        total = distance * size + n_columns * FLOAT64.tiny * (1 + size)
        return total * self.error_factor(n_columns, FLOAT64)


def _column_positions(selection: Any, names: list[Any]) -> list[Any]:
    """Turn a boolean mask, names or positions into positions. Unknown names pass through."""
    items = list(selection)
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        return np.flatnonzero(items).tolist()
    return [
        names.index(item) if isinstance(item, str) and item in names else item for item in items
    ]


class GowerSpace(Space):
    """Rows of mixed columns. By default, text, boolean and categorical ones are the categories.

    `encode` adds to `category_texts` from any thread, without a lock. A code always has the same
    text, and no entry is removed.
    """

    parameter_names = ("categorical", "dates", "levels", "ranges", "w")
    allows_nan = True
    keeps_compact_rows = False
    has_box_bounds = True
    _codes: Mapping[int, _CategoryCodes] = {}  # By position, from `fit` on.
    _rank_codes: Mapping[int, dict[str, float]] = {}  # Of the levels of each ordered column.

    def infer_columns(self, data: Any) -> None:
        labels, columns, is_nominal, orders = raw_columns(data) or RawColumns([], [], [])
        if "categorical" not in self.parameters:
            self.parameters["categorical"] = [
                at
                for at, column in enumerate(columns)
                if is_nominal[at] or _holds(column, str | bytes)
            ]
        categorical = self._check_positions("categorical", data, labels)
        dates = [
            at
            for at, one in enumerate(columns)
            if at not in categorical and _holds(one, datetime.date | np.datetime64)
        ]
        if dates or "dates" in self.parameters:
            self.parameters.setdefault("dates", dates)
            dates = self._check_positions("dates", data, labels)
            self.parameters["categorical"] = [at for at in categorical if at not in dates]
        if declared := {at: orders[at] for at in orders if at in self.parameters["categorical"]}:
            self.parameters.setdefault("levels", declared)
        if "levels" in self.parameters:
            self._check_levels(data, labels)

    def _check_levels(self, data: Any, labels: list[Any]) -> None:
        """Key the levels by position, and give each its code. Their columns become categorical."""
        given = self.parameters["levels"]
        if not isinstance(given, Mapping):
            raise ValueError(
                f"metric_params['levels'] must be a dict from columns to lists; got {given!r}."
            )
        positions = self._check_positions("levels", data, labels)
        levels = {}
        for at, (key, own) in zip(_column_positions(given, labels), given.items(), strict=True):
            levels[int(at)] = texts = (
                [with_whole_bounds(to_text(one)) for one in own] if np.ndim(own) == 1 else []
            )
            if not 2 <= len(texts) == len(set(texts)):
                raise ValueError(
                    f"metric_params['levels'][{key!r}] must list two or more different levels, "
                    f"from the lowest; got {own!r}."
                )
        self.parameters["levels"] = levels
        self.parameters["categorical"] = sorted({*self.parameters["categorical"], *positions})
        self._rank_codes = {
            at: {text: -(_MIN_HASHED_CODE + rank * _RANK_STEP) for rank, text in enumerate(texts)}
            for at, texts in levels.items()
        }

    def _check_positions(self, key: str, data: Any, labels: list[Any]) -> list[int]:
        """Turn a parameter that selects columns into their sorted positions."""
        positions = _column_positions(self.parameters[key], labels)
        for position in positions:
            if not isinstance(position, int | np.integer) or not 0 <= position < np.shape(data)[-1]:
                raise ValueError(
                    f"metric_params[{key!r}] names {position!r}, which is not a column of X."
                )
        self.parameters[key] = sorted(map(int, positions))
        return self.parameters[key]

    def read_column(self, column: Column, position: int) -> NDArray[Any]:
        is_category = position in self.parameters["categorical"]
        if not is_category or column.dtype != object or holds_numbers(column):
            return as_numbers(column)
        texts, inverse = column.cells
        if {text.lower() for text in texts} <= {"true", "false", ""}:
            return np.array([text.lower() == "true" if text else np.nan for text in texts])[inverse]
        return np.array([text or None for text in texts], object)[inverse]

    def for_fingerprints(self, rows: Floats) -> Floats:
        is_hash = np.abs(rows) >= _MIN_HASHED_CODE
        return np.where(is_hash, rows.view(np.uint64) % np.uint64(2**24), rows)

    def encode(self, data: Any, name: str, is_stored: bool = False) -> Any:
        table = raw_columns(data)
        has_text = self._rank_codes or any(codes.is_text for codes in self._codes.values())
        if table is None and not (has_text and isinstance(data, np.ndarray) and data.ndim == 2):
            return data
        columns = list(data.T) if table is None else table.values
        for position, column in enumerate(columns):
            if position in self.parameters["categorical"]:
                columns[position] = self._encode_categories(column, position, is_stored)
            elif column.dtype == object and position in self.parameters.get("dates", ()):
                label = table.labels[position] if table and table.labels else position
                columns[position] = _dates_as_seconds(column, str(label))
            elif column.dtype == object:
                columns[position] = _durations_as_seconds(column)
        return np.column_stack(columns)

    def _encode_categories(self, column: NDArray[Any], position: int, is_stored: bool) -> Floats:
        """Encode a column, and store the text of each hashed code for `decode_columns`."""
        known = self._codes.get(position, _CategoryCodes())
        rank_codes = self._rank_codes.get(position)
        if column.dtype != object and not (
            (known.is_text or rank_codes)
            and (np.abs(column, dtype=np.float64) < _MIN_HASHED_CODE).any()
        ):
            return column
        cells = column.tolist()
        code_of = partial(_level_code, rank_codes) if rank_codes else known.code
        codes = {value: code_of(value) for value in set(cells)}
        texts = {
            code: to_text(value) if isinstance(value, Real) else str(value)
            for value, code in codes.items()
            if abs(code) >= _MIN_HASHED_CODE and code != value
        }
        if not is_stored:
            n_free = max(0, _MAX_CATEGORY_TEXTS - len(self.category_texts))
            texts = dict(islice(texts.items(), n_free))
        self.category_texts.update(texts)
        return np.array([codes[value] for value in cells], np.float64)

    def fit(self, rows: Rows) -> None:
        n_columns = rows.shape[1]
        if "ranges" not in self.parameters:
            highs = np.fmax.reduce(rows, axis=0, initial=-np.inf, dtype=np.float64)
            spans = highs - np.fmin.reduce(rows, axis=0, initial=np.inf, dtype=np.float64)
            spans[self.parameters["categorical"]] = 1.0
            self.parameters["ranges"] = np.where(spans > 0, spans, 1.0)
        self.parameters.setdefault("w", np.ones(n_columns))
        weights = self.column_parameter("w", n_columns, allow_zero=True)
        ranges = self.column_parameter("ranges", n_columns, allow_zero=False)
        with np.errstate(over="ignore"):
            slopes = np.minimum(weights / ranges, MAX_FLOAT)
        slopes[slopes < FLOAT64.tiny] = 0.0
        table = np.stack([weights, ranges, slopes, np.full(n_columns, np.inf)])
        for position in self.parameters["categorical"]:
            table[_RANGE:, position] = 0.0, np.inf, weights[position]
        for position, codes in self._rank_codes.items():
            span = (len(codes) - 1) * _RANK_STEP
            slope = weights[position] / span
            table[_RANGE:_CAP, position] = span, slope if slope >= FLOAT64.tiny else 0.0
        self.metric = Gower(1.0, table)
        self._codes = {at: _CategoryCodes.of(rows[:, at]) for at in self.parameters["categorical"]}

    def coordinates(self, rows: NDArray[Any]) -> NDArray[np.float64]:
        weights, ranges = self.metric.data[:_SLOPE]
        # Categories become 0, as their codes have no order.
        points = np.asarray(rows * (weights / np.where(ranges > 0, ranges, np.inf)))
        for at in self._rank_codes:  # An undeclared level goes in the middle.
            shares = (-rows[:, at] - _MIN_HASHED_CODE) / ranges[at]
            points[:, at] = weights[at] * np.where(shares < 0, 0.5, shares)
        return points

    def split_coordinates(self, rows: Rows) -> Rows:
        with np.errstate(over="ignore", invalid="ignore"):
            coordinates = np.clip(rows * self.metric.data[_SLOPE], -MAX_VALUE, MAX_VALUE)
        for position in self.parameters["categorical"]:
            weight = self.metric.data[_WEIGHT, position]
            coordinates[:, position] = weight * level_coordinates(rows[:, position])
        return with_missing_last(coordinates)

    def contributions(self, query: Queries, rows: Queries) -> Queries:
        weights, ranges = self.metric.data[:_SLOPE]
        differences = np.nan_to_num(np.abs(rows - query))
        scaled = differences / np.where(ranges > 0, ranges, 1)
        parts = weights * np.where(ranges > 0, scaled, differences > 0)
        return np.asarray(np.minimum(parts, self.metric.data[_CAP]))

    def as_given(self, rows: Any) -> Any:
        columns = self.decode_columns(rows)
        if all(column.dtype == rows.dtype for column in columns):
            return rows
        return np.column_stack([np.fromiter(column, object, len(column)) for column in columns])

    def decode_columns(self, rows: NDArray[Any]) -> list[NDArray[Any]]:
        columns = list(rows.T)
        for position in self.parameters.get("dates", ()):
            columns[position] = _seconds_as_dates(columns[position])
        if not self.category_texts:
            return columns
        for position in self.parameters["categorical"]:
            codes = columns[position].tolist()
            columns[position] = np.array(
                [self.category_texts.get(code, code) for code in codes], object
            )
        return columns
