"""Gower's distance, for tables that mix numbers and categories and have missing values."""

import hashlib
from itertools import islice
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from nearkin.metrics.base import PAIRS_AT_ONCE, Queries, Rows
from nearkin.metrics.ratios import MissingValueMetric
from nearkin.metrics.space import Space
from nearkin.simd.compiler import record
from nearkin.simd.lanes import Lanes, absolute, where
from nearkin.simd.loads import load_part

_WEIGHT, _RANGE = 0, 1
_MAX_QUERY_WORDS = 10_000  # Words that only queries had are remembered up to this many.


@record
class Gower(MissingValueMetric):
    """The weighted mean, over shared columns, of |a - b| / range, or of a != b where that is 0."""

    __slots__ = ()

    def term_pair(self, left: Lanes, right: Lanes, column: int) -> tuple[Lanes, Lanes]:
        weights = load_part(self.data, _WEIGHT, column, PAIRS_AT_ONCE)
        ranges = load_part(self.data, _RANGE, column, PAIRS_AT_ONCE)
        differences = absolute(left - right)
        shared = (differences >= 0.0) & (weights > 0.0)
        parts = where(
            ranges > 0.0, differences / ranges * weights, where(differences > 0.0, weights, 0.0)
        )
        return where(shared, parts, 0.0), where(shared, weights, 0.0)

    def combine(
        self, first: float, second: float, rows: Rows, row: int, queries: Queries, query: int
    ) -> float:
        return first / second if second else self.disjoint_distance(rows, row, queries, query)


def _category_code(value: Any) -> float:
    """Give a category a number that needs no vocabulary: its own, or a 59-bit hash of its text."""
    if isinstance(value, Real | np.bool_):
        return float(value)
    digest = int.from_bytes(
        hashlib.blake2b(str(value).encode(errors="surrogatepass"), digest_size=8).digest(), "little"
    )
    return float((2**52 + digest % 2**52) * 2.0 ** (12 + (digest >> 57)))


def _columns(data: Any) -> tuple[list[Any], list[NDArray[Any]], list[bool]] | None:
    """Give a table's names, its columns with NaN for gaps, and which are categories by type."""
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        series = frame.iter_columns()
        columns, kinds = [], []
        for one in series:
            is_number = one.dtype.is_numeric()
            values = (
                one.cast(nw.Float64).to_numpy() if is_number else np.array(one.to_list(), object)
            )
            columns.append(np.where(one.is_null().to_numpy(), np.nan, values))
            kinds.append(one.dtype in (nw.Categorical, nw.Enum, nw.Boolean, nw.String))
        return list(frame.columns), columns, kinds
    table = data if isinstance(data, np.ndarray) else np.array(data, object)
    if table.ndim != 2 or table.dtype.kind not in "OUS":
        return None
    return [], list(table.T.astype(object)), [False] * table.shape[1]


def _has_text(column: NDArray[Any]) -> bool:
    return column.dtype == object and any(isinstance(value, str | bytes) for value in column)


class GowerSpace(Space):
    """Mixed rows. Text, boolean and categorical columns are categories, unless told which are."""

    takes = ("categorical", "ranges", "w")
    allows_nan = True

    def read_columns(self, data: Any) -> None:
        names, columns, kinds = _columns(data) or ([], [], [])
        if "categorical" not in self.parameters:
            positions = [at for at, column in enumerate(columns) if kinds[at] or _has_text(column)]
        else:
            given = list(self.parameters["categorical"])
            if given and all(isinstance(item, bool | np.bool_) for item in given):
                given = np.flatnonzero(given).tolist()
            positions = [
                names.index(item) if isinstance(item, str) and item in names else item
                for item in given
            ]
        for position in positions:
            if not isinstance(position, int | np.integer) or not 0 <= position < np.shape(data)[-1]:
                raise ValueError(
                    f"metric_params['categorical'] names {position!r}, which is not a column of X."
                )
        self.parameters["categorical"] = sorted(map(int, positions))

    def as_numbers(self, data: Any, name: str, is_stored: bool = False) -> Any:
        table = _columns(data)
        if table is None:
            return data
        columns = table[1]
        for position, column in enumerate(columns):
            if column.dtype == object and position in self.parameters["categorical"]:
                numbers = {
                    value: np.nan if value is None else _category_code(value)
                    for value in set(column)
                }
                columns[position] = np.array([numbers[value] for value in column], np.float64)
                words = {
                    number: str(value) for value, number in numbers.items() if abs(number) >= 2**64
                }
                self.spellings.update(
                    words
                    if is_stored
                    else dict(islice(words.items(), max(0, _MAX_QUERY_WORDS - len(self.spellings))))
                )
        return np.column_stack(columns)

    def fit(self, rows: Rows) -> None:
        n_columns = rows.shape[1]
        if "ranges" not in self.parameters:
            highs = np.fmax.reduce(rows, axis=0, initial=-np.inf, dtype=np.float64)
            spans = highs - np.fmin.reduce(rows, axis=0, initial=np.inf, dtype=np.float64)
            spans[self.parameters["categorical"]] = 1.0
            self.parameters["ranges"] = np.where(spans > 0, spans, 1.0)
        self.parameters.setdefault("w", np.ones(n_columns))
        table = np.stack(
            [
                self.column_parameter(key, n_columns, allow_zero=key == "w")
                for key in ("w", "ranges")
            ]
        )
        table[_RANGE, self.parameters["categorical"]] = 0.0
        self.metric = Gower(1.0, table)

    def coordinates(self, rows: NDArray[Any]) -> NDArray[np.float64]:
        weights, ranges = self.metric.data  # A category has no slope.
        return np.asarray(rows * (weights / np.where(ranges > 0, ranges, np.inf)))

    def parts(self, query: Queries, rows: Queries) -> Queries:
        (weights, ranges), differences = self.metric.data, np.nan_to_num(np.abs(rows - query))
        return np.asarray(
            weights
            * np.where(ranges > 0, differences / np.where(ranges > 0, ranges, 1), differences > 0)
        )

    def as_cells(self, rows: NDArray[Any]) -> list[NDArray[Any]]:
        columns = list(rows.T)
        for position in self.parameters["categorical"] if self.spellings else ():
            columns[position] = np.array(
                [self.spellings.get(one, one) for one in columns[position].tolist()], object
            )
        return columns
