"""`Encoding`, which reads a fitted column, and its kinds for numbers, dates, levels and vectors."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions, read_only
from nearkin._utils.threads import cached_property
from nearkin.storage.objects import stored
from nearkin.tables.cells import (
    NumberStyle,
    as_numbers,
    has_percent_signs,
    is_missing,
    number_style,
)
from nearkin.tables.dates import (
    EPOCH,
    POSIX_LAST_YEAR,
    as_dates,
    infer_day_first,
    infer_last_year,
    with_last_year,
)
from nearkin.tables.kinds import BOOLEAN_WORDS
from nearkin.tables.table import Column, cached_per_column, normalize_text, with_whole_bounds
from nearkin.tables.vectors import as_vectors

UNSEEN = -1  # The code of a level that was not in the training rows.

_WHOLE_NUMBER = re.compile(r"^(-?[0-9]+)\.0$")  # pandas writes 7.0 in a column with NaN.
# Part of the model file format: these two decide the features of a vector.
_MAX_LENGTH_AS_NUMBERS = 64
_MIN_LENGTH_AS_VECTOR = 16
_SIMPLE_NUMBER = {mark: re.compile(rf"-?[0-9]+(?:[{mark}]([0-9]+))?") for mark in ".,"}
_MAX_ENCODED_CELLS = 256  # For each category. They take about 100 kB.
_MAX_DECIMALS = 15  # A float64 holds no more.
_UNIT_TOLERANCE = 0.01  # Embeddings are often saved with few digits.
_DAYS_IN_YEAR = 365.2425  # Part of the model file format.


def _category_key(text: str) -> str:
    # Part of the model file format: stored levels are these keys.
    key = normalize_text(text)
    return _WHOLE_NUMBER.sub(r"\1", key) if key.endswith(".0") else key


def category_keys(column: Column, is_boolean: bool = False) -> list[str]:
    """Normalise each distinct cell, so that spellings of one category have the same key."""
    keys = list(map(_category_key, column.cells[0]))
    return (
        ["" if is_missing(key) else BOOLEAN_WORDS.get(key, key) for key in keys]
        if is_boolean
        else keys
    )


def erased(keys: list[str], positions: Positions) -> list[str]:
    """Replace some levels or terms with placeholders, so that the others keep their positions."""
    result = list(keys)
    for position in positions.tolist():
        result[position] = f" {position}"  # No level or term starts with a space.
    return result


class EncodedColumn(NamedTuple):
    """The features that one column is encoded as."""

    numbers: list[Floats]
    codes: list[tuple[NDArray[np.int32], int]]  # Each with its number of levels.
    vectors: list[Any]  # Each a sparse or dense matrix.
    missing: NDArray[np.bool_] | None = None  # Marks the missing cells, if there are any.


def missing_rows(column: Column, is_missing_cell: list[bool]) -> NDArray[np.bool_] | None:
    """Give `EncodedColumn.missing`, from a flag for each distinct cell."""
    return np.array(is_missing_cell)[column.cells[1]] if any(is_missing_cell) else None


class Encoding:
    """Reads a column as the fitted one was read, and refuses cells that do not fit.

    Each subclass is immutable, and is for one kind of column. This class itself stands for a column
    that a model does not use, and gives no features.

    A *key* is a normalised level of a category, or a word of a text.
    """

    is_ordered: ClassVar[bool] = False  # Whether `read` gives each row a place on one scale.
    is_time: ClassVar[bool] = False  # Whether that scale is time, whatever the column's name.
    is_text: ClassVar[bool] = False  # Whether a cell is free text, which `read` cannot take.
    can_hold_groups: ClassVar[bool] = False  # Whether `group_keys` applies.
    order: Sequence[str] = ()  # The keys of an ordered category's levels, from the lowest.
    decimal: str | None = None  # The decimal mark of numbers that were fitted as text.

    def read(self, column: Column) -> NDArray[Any]:
        """Give numbers, days, ranks, category codes or a matrix of vectors, with NaN for a gap.

        The result may be read-only.
        """
        raise TypeError(f"The column {column.name!r} cannot be read as numbers.")

    def encode(self, column: Column) -> EncodedColumn:
        """Give a model's features, with the gaps filled."""
        return EncodedColumn([], [], [])

    @property
    def hides_gaps(self) -> bool:
        """Whether `encode` fills a gap with a median, and has no feature that tells it did."""
        return not getattr(self, "has_missing_indicator", True)

    def parse(self, column: Column) -> NDArray[Any]:
        """Give values that a model file can hold, and that are not ambiguous when read again."""
        texts, inverse = column.cells
        return np.array(texts, object)[inverse]

    def reads_as_is(self, column: Column) -> bool:
        """Tell whether `read` gives a column's own values, so that it can take them back."""
        return False

    def count_decimals(self, column: Column) -> int | None:
        """Give the most decimal places, if a column is numbers written as text such as -1.25."""
        return None

    def note(self, column: Column) -> str:
        """Tell the user what `encode` loses of a column, if anything."""
        return ""

    def group_keys(self, column: Column) -> tuple[list[Any], Positions]:
        """Give values that are equal within a group, or None for a gap, and each row's index."""
        numbers, inverse = np.unique(self.read(column), return_inverse=True)
        return [None if np.isnan(number) else number for number in numbers.tolist()], inverse

    @property
    def vocabulary(self) -> list[str]:
        """The fitted levels or terms, in the order of their features; empty for other kinds."""
        return []

    def keys(self, column: Column) -> list[list[str]]:
        """Give the keys of each distinct cell."""
        # An empty cell has none, since a query may lack an unused column.
        return [[key] if key else [] for key in category_keys(column)]

    def knows(self, key: str) -> bool:
        """Tell whether a key has a feature."""
        return False

    @property
    def has_exact_levels(self) -> bool:
        """Whether some levels keep their spelling, because their keys would be the same."""
        return False

    def unseen_keys(self, column: Column) -> list[list[str]]:
        """Give the keys of each distinct cell that have no feature."""
        return [[key for key in keys if not self.knows(key)] for keys in self.keys(column)]

    def count_keys(self, column: Column) -> NDArray[np.int64]:
        """Count the rows that have each entry of `vocabulary`."""
        return np.zeros(0, np.int64)

    def without(self, positions: Positions) -> "Encoding":
        """Erase some entries of `vocabulary`. The others keep their positions."""
        return self


def present_median(numbers: Floats) -> float:
    """Give the median of the numbers that are not NaN, or 0 if there are none."""
    present = numbers[~np.isnan(numbers)]
    return float(np.median(present)) if len(present) else 0.0


def imputed(
    numbers: list[Floats], fills: list[float], has_missing_indicator: bool
) -> EncodedColumn:
    """Fill the gaps of one column's numbers, which all have them in the same rows."""
    missing = np.isnan(numbers[0])
    codes = [(missing.astype(np.int32), 2)] if has_missing_indicator else []
    if not np.count_nonzero(missing):
        return EncodedColumn(numbers, codes, [])
    numbers = [np.where(missing, fill, one) for one, fill in zip(numbers, fills, strict=True)]
    return EncodedColumn(numbers, codes, [], missing)


@stored
@dataclass(frozen=True, eq=False)
class NumberEncoding(Encoding):
    """Median imputation, with a missing indicator if the training rows had missing values."""

    is_ordered = True
    can_hold_groups = True

    fill: float
    has_missing_indicator: bool
    had_percent_signs: bool
    decimal: str | None = None  # These two are the fields of `NumberStyle`.
    clock_clues: list[str] | None = None

    @classmethod
    def fit(cls, column: Column) -> "NumberEncoding":
        """Fit to a training column."""
        numbers = as_numbers(column)
        has_gaps = bool(np.isnan(numbers).any())
        return cls(
            present_median(numbers), has_gaps, has_percent_signs(column), *number_style(column)
        )

    def read(self, column: Column) -> Floats:
        numbers = as_numbers(column, NumberStyle(self.decimal, self.clock_clues))
        if not column.is_parsed and has_percent_signs(column) != self.had_percent_signs:
            bare = present_median(numbers) if self.had_percent_signs else self.fill
            percentage = self.fill if self.had_percent_signs else present_median(numbers)
            if abs(bare) > 1 >= abs(percentage):  # 0.12 may stand for 12%, but 12 may not.
                raise ValueError(
                    f"The column {column.name!r} was fitted "
                    f"{'with' if self.had_percent_signs else 'without'} % signs, and 12% is read "
                    "as 0.12; write it the same way here."
                )
        return numbers

    def encode(self, column: Column) -> EncodedColumn:
        return imputed([self.read(column)], [self.fill], self.has_missing_indicator)

    def parse(self, column: Column) -> NDArray[Any]:
        numbers = self.read(column)
        return column.values.copy() if column.dtype == np.float32 else numbers

    def reads_as_is(self, column: Column) -> bool:
        return column.dtype != object

    def count_decimals(self, column: Column) -> int | None:
        pattern = _SIMPLE_NUMBER[self.decimal or "."]
        matches = [pattern.fullmatch(text) for text in column.cells[0] if not is_missing(text)]
        first = column.take([int(np.argmin(column.missing_mask()))]).values[0]
        if not isinstance(first, str) or not all(matches):
            return None
        return min(_MAX_DECIMALS, max((len(one[1] or "") for one in matches if one), default=0))


def _days(dates: NDArray[np.datetime64]) -> Floats:
    return (dates - EPOCH) / np.timedelta64(1, "D")


@cached_per_column
def _days_by_reading(column: Column) -> dict[tuple[bool | None, int], Floats]:
    """Give the column's cache of `DateEncoding.read`, by `day_first` and `last_year`."""
    return {}


def _date_features(days: Floats) -> list[Floats]:
    whole_days = np.floor(days)
    season = 2 * np.pi * whole_days / _DAYS_IN_YEAR
    weekday = (whole_days + 3) % 7  # 1970-01-01 was a Thursday.
    # Part of the model file format: stored fills and weights follow these features and their order.
    return [days, np.cos(season), np.sin(season), weekday, days - whole_days]


@stored
@dataclass(frozen=True, eq=False)
class DateEncoding(Encoding):
    """The day number, the time of year as a cosine and a sine, the weekday and the time of day."""

    is_ordered = True
    is_time = True

    fills: list[float]
    has_missing_indicator: bool
    day_first: bool | None
    last_year: int = POSIX_LAST_YEAR  # The latest year that two digits stand for.

    @classmethod
    def fit(cls, column: Column) -> "DateEncoding":
        """Fit to a training column."""
        dates = as_dates(column)
        last_year = infer_last_year(column, dates)
        days = _days(with_last_year(column, dates, last_year))
        fills = list(map(present_median, _date_features(days)))
        return cls(fills, bool(np.isnan(days).any()), infer_day_first(column), last_year)

    def read(self, column: Column) -> Floats:
        known = _days_by_reading(column)  # One prediction reads a query's dates more than once.
        reading = self.day_first, self.last_year
        if reading not in known:
            known[reading] = read_only(_days(self.parse(column)))
        return known[reading]

    def encode(self, column: Column) -> EncodedColumn:
        return imputed(_date_features(self.read(column)), self.fills, self.has_missing_indicator)

    def parse(self, column: Column) -> NDArray[np.datetime64]:
        return with_last_year(column, as_dates(column, self.day_first), self.last_year).copy()


@stored
@dataclass(frozen=True, eq=False)
class OrdinalEncoding(Encoding):
    """The rank of each level of an ordered category. An undeclared level has none, like a gap."""

    is_ordered = True
    can_hold_groups = True

    order: Sequence[str] = ()
    fill: float = 0.0  # The median rank.
    has_missing_indicator: bool = False

    @classmethod
    def fit(cls, column: Column) -> "OrdinalEncoding":
        """Fit to a training column that declares an order."""
        keys = _ordinal_keys(Column(column.name, np.array(column.order, object)))
        encoding = cls(list(dict.fromkeys(filter(None, keys))))
        ranks = encoding.read(column)
        return cls(encoding.order, present_median(ranks), bool(np.isnan(ranks).any()))

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return _positions(self.order)

    def read(self, column: Column) -> Floats:
        ranks = [self._ranks.get(key, np.nan) for key in _ordinal_keys(column)]
        return np.array(ranks, np.float64)[column.cells[1]]

    def encode(self, column: Column) -> EncodedColumn:
        encoded = imputed([self.read(column)], [self.fill], self.has_missing_indicator)
        if encoded.missing is None:
            return encoded
        # An undeclared level is not missing, since `partial_fit` may learn it.
        is_gap = [is_missing(key) and not self.knows(key) for key in _ordinal_keys(column)]
        return encoded._replace(missing=missing_rows(column, is_gap))

    def group_keys(self, column: Column) -> tuple[list[Any], Positions]:
        keys = _ordinal_keys(column)
        keys = [self.order[self._ranks[key]] if self.knows(key) else key for key in keys]
        return [key or None for key in keys], column.cells[1]

    def knows(self, key: str) -> bool:
        return with_whole_bounds(key) in self._ranks


def _ordinal_keys(column: Column) -> list[str]:
    return list(map(with_whole_bounds, category_keys(column)))


def _positions(levels: Sequence[str]) -> dict[str, int]:
    """Map each level to its position."""
    # pandas reads 007 as 7, so 7 is an alias of 007 unless that is ambiguous.
    bare = [level.lstrip("0") if level.isdecimal() else level for level in levels]
    counts = Counter(bare)
    aliases = {key: code for code, key in enumerate(bare) if key and counts[key] == 1}
    return aliases | {level: code for code, level in enumerate(levels)}


@stored
@dataclass(frozen=True, eq=False)
class CategoryEncoding(Encoding):
    """An integer code for each level, from 0 for the most frequent. Empty is a level too.

    If the levels are ordered, their rank is a further feature.
    """

    can_hold_groups = True

    levels: list[str]
    is_boolean: bool
    ranks: OrdinalEncoding | None = None

    @classmethod
    def fit(cls, column: Column, is_boolean: bool) -> "CategoryEncoding":
        """Fit to a training column."""
        counts: Counter[str] = Counter()
        keys = category_keys(column, is_boolean)
        if column.is_categorical and not is_boolean:  # Its declared levels may differ only in case.
            n_spellings = Counter(keys)
            pairs = zip(column.cells[0], keys, strict=True)
            keys = [text if n_spellings[key] > 1 else key for text, key in pairs]
        for key, count in zip(keys, np.bincount(column.cells[1]), strict=True):
            counts[key] += count
        ranks = OrdinalEncoding.fit(column) if column.order and not is_boolean else None
        return cls(sorted(counts, key=lambda key: (-counts[key], key)), is_boolean, ranks)

    @property
    def order(self) -> Sequence[str]:  # type: ignore[override]
        return self.ranks.order if self.ranks else ()

    @cached_property
    def _codes(self) -> dict[str, int]:
        return _positions(self.levels)

    @cached_property
    def has_exact_levels(self) -> bool:
        return any(level != _category_key(level) for level in self.levels if level[:1] != " ")

    def _keys(self, column: Column) -> list[str]:
        keys = category_keys(column, self.is_boolean)
        if not self.has_exact_levels:
            return keys
        pairs = zip(column.cells[0], keys, strict=True)
        return [text if text in self._codes else key for text, key in pairs]

    def _code(self, key: str) -> int:
        if (code := self._codes.get(key)) is not None:
            return code
        # pandas reads a cell such as NA as missing, so an unseen one falls back to the empty level.
        return self._codes.get("", UNSEEN) if is_missing(key) else UNSEEN

    def read(self, column: Column) -> Floats:
        keys = self._keys(column)
        codes = np.array([self._code(key) if key else np.nan for key in keys], np.float64)
        return codes[column.cells[1]]

    @cached_property
    def _encoded_cells(self) -> dict[str, EncodedColumn]:
        """What `encode` gave for columns of one cell. Any thread may add an entry, with no lock."""
        return {}

    def encode(self, column: Column) -> EncodedColumn:
        if column.n_rows != 1 or type(cell := column.values[0]) is not str:
            return self._encode(column)
        # An application asks for one record after another, and their levels repeat.
        if (encoded := self._encoded_cells.get(cell)) is None:
            encoded = self._encode(column)
            is_level = encoded.missing is None and encoded.codes[0][0].item() != UNSEEN
            if is_level and len(self._encoded_cells) < _MAX_ENCODED_CELLS:
                self._encoded_cells[cell] = encoded
        return encoded

    def _encode(self, column: Column) -> EncodedColumn:
        keys = self._keys(column)
        codes = np.array(list(map(self._code, keys)), np.int32)
        numbers = self.ranks.encode(column).numbers if self.ranks else []
        is_gap = [not key or (key not in self._codes and is_missing(key)) for key in keys]
        of_rows = codes[column.cells[1]], len(self.levels)
        return EncodedColumn(numbers, [of_rows], [], missing_rows(column, is_gap))

    def group_keys(self, column: Column) -> tuple[list[Any], Positions]:
        # Going through the code gives all spellings of a level one key, such as 7 and 007.
        keys = [
            self.levels[self._code(key)] if self.knows(key) else key for key in self._keys(column)
        ]
        return [key or None for key in keys], column.cells[1]

    @property
    def vocabulary(self) -> list[str]:
        return self.levels

    def keys(self, column: Column) -> list[list[str]]:
        return [[key] for key in self._keys(column)]

    def knows(self, key: str) -> bool:
        return self._code(key) != UNSEEN

    def count_keys(self, column: Column) -> NDArray[np.int64]:
        ((codes, n_levels),) = self.encode(column).codes
        return np.bincount(codes[codes != UNSEEN], minlength=n_levels)

    def without(self, positions: Positions) -> "CategoryEncoding":
        return replace(self, levels=erased(self.levels, positions))


def _norms(matrix: NDArray[Any]) -> Floats:
    return np.sqrt(np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64))


def _rounded(matrix: NDArray[Any]) -> NDArray[Any]:
    """Round long vectors to float32, so that an embedding and its printed digits are equal."""
    is_long = matrix.shape[1] >= _MIN_LENGTH_AS_VECTOR
    rounded: NDArray[Any] = matrix.astype(np.float32 if is_long else np.float64)
    rounded += 0.0  # Turns -0.0 into 0.0, so that equal values hash alike.
    return rounded


@stored
@dataclass(frozen=True, eq=False)
class VectorEncoding(Encoding):
    """Encodes a short vector as separate numbers, a long one whole, and a medium one both ways.

    A whole vector is divided by one scale for the column, so that norms keep their ratios. A
    missing vector becomes the median of each component.
    """

    fill: NDArray[Any]
    has_missing_indicator: bool
    scale: float  # The median norm.
    has_equal_norms: bool

    @classmethod
    def fit(cls, column: Column) -> "VectorEncoding":
        """Fit to a training column."""
        matrix = _rounded(as_vectors(column))
        present = matrix[~np.isnan(matrix[:, 0])]
        if not len(present):
            raise ValueError(f"The column {column.name!r} is empty, so it cannot hold vectors.")
        norms = _norms(present)
        scale = float(np.median(norms)) or float(norms.max()) or 1.0
        has_equal_norms = bool(np.ptp(norms) <= _UNIT_TOLERANCE * scale)
        return cls(np.median(present, axis=0), len(present) < len(matrix), scale, has_equal_norms)

    def read(self, column: Column) -> NDArray[Any]:
        return _rounded(as_vectors(column, len(self.fill)))

    def parse(self, column: Column) -> NDArray[Any]:
        return self.read(column)

    def encode(self, column: Column) -> EncodedColumn:
        matrix = self.read(column)
        missing = np.isnan(matrix[:, 0])
        matrix[missing] = self.fill
        encoded = EncodedColumn([], [], [], missing if missing.any() else None)
        if len(self.fill) <= _MAX_LENGTH_AS_NUMBERS:
            encoded.numbers.extend(matrix.T)
        elif not self.has_equal_norms:  # Cosine distance and the trend see only the direction.
            encoded.numbers.append(_norms(matrix))
        if len(self.fill) >= _MIN_LENGTH_AS_VECTOR:
            encoded.vectors.append((matrix / self.scale).astype(np.float32, copy=False))
        if self.has_missing_indicator:
            encoded.codes.append((missing.astype(np.int32), 2))
        return encoded
