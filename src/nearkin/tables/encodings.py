"""Encoders that turn one column into numbers, category codes or vectors."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

from nearkin._utils.arrays import Floats
from nearkin.storage.objects import stored
from nearkin.tables.cells import (
    NumberStyle,
    as_numbers,
    has_percent_signs,
    is_missing,
    number_style,
)
from nearkin.tables.dates import as_dates, infer_day_first
from nearkin.tables.encoded_column import EncodedColumn as EncodedColumn
from nearkin.tables.kinds import BOOLEAN_WORDS, IDEOGRAPHS
from nearkin.tables.table import Column, normalize_text
from nearkin.tables.text_encodings import SentenceEncoding as SentenceEncoding
from nearkin.tables.vectors import as_vectors

UNSEEN = -1  # The code of a level that was not in the training rows.

_WHOLE_NUMBER = re.compile(r"^(-?[0-9]+)\.0$")  # pandas writes 7.0 in a column with NaN.
_MAX_TERMS = 100_000
_MIN_TEXTS_TO_PRUNE = 1000
# Part of the model file format: these two decide the features of a vector.
_MAX_LENGTH_AS_NUMBERS = 64
_MIN_LENGTH_AS_VECTOR = 16
_UNIT_TOLERANCE = 0.01  # Embeddings are often saved with few digits.
_DAYS_IN_YEAR = 365.2425  # Part of the model file format.


def _median(numbers: Floats) -> float:
    present = numbers[~np.isnan(numbers)]
    return float(np.median(present)) if len(present) else 0.0


def _impute(
    numbers: list[Floats], fills: list[float], has_missing_indicator: bool
) -> EncodedColumn:
    missing = np.isnan(numbers[0])
    if np.count_nonzero(missing):
        numbers = [np.where(missing, fill, one) for one, fill in zip(numbers, fills, strict=True)]
    return EncodedColumn(
        numbers, [(missing.astype(np.int32), 2)] if has_missing_indicator else [], []
    )


@stored
@dataclass(frozen=True, eq=False)
class NumberEncoding:
    """Median imputation, with a missing indicator if the training rows had missing values."""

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
        return cls(_median(numbers), has_gaps, has_percent_signs(column), *number_style(column))

    def parse(self, column: Column) -> Floats:
        """Convert a column to floats, reading ambiguous cells as the fitted ones were read."""
        return as_numbers(column, NumberStyle(self.decimal, self.clock_clues))

    def encode(self, column: Column) -> EncodedColumn:
        """Encode a column."""
        numbers = self.parse(column)
        if has_percent_signs(column) != self.had_percent_signs:
            bare = _median(numbers) if self.had_percent_signs else self.fill
            percentage = self.fill if self.had_percent_signs else _median(numbers)
            if abs(bare) > 1 >= abs(percentage):
                raise ValueError(
                    f"The column {column.name!r} was fitted "
                    f"{'with' if self.had_percent_signs else 'without'} % signs, and 12% is read "
                    "as 0.12; write it the same way here."
                )
        return _impute([numbers], [self.fill], self.has_missing_indicator)


def _date_numbers(dates: NDArray[np.datetime64]) -> list[Floats]:
    days = (dates - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    whole_days = np.floor(days)
    season = 2 * np.pi * whole_days / _DAYS_IN_YEAR
    weekday = (whole_days + 3) % 7  # 1970-01-01 was a Thursday.
    # Part of the model file format: stored fills and weights follow these features and their order.
    return [days, np.cos(season), np.sin(season), weekday, days - whole_days]


@stored
@dataclass(frozen=True, eq=False)
class DateEncoding:
    """The day number, the time of year as a cosine and a sine, the weekday and the time of day."""

    fills: list[float]
    has_missing_indicator: bool
    day_first: bool | None

    @classmethod
    def fit(cls, column: Column) -> "DateEncoding":
        """Fit to a training column."""
        dates = as_dates(column)
        fills = list(map(_median, _date_numbers(dates)))
        return cls(fills, bool(np.isnat(dates).any()), infer_day_first(column))

    def encode(self, column: Column) -> EncodedColumn:
        """Encode a column."""
        return _impute(
            _date_numbers(as_dates(column, self.day_first)), self.fills, self.has_missing_indicator
        )


def category_keys(column: Column, is_boolean: bool = False) -> list[str]:
    """Normalise each distinct cell, so that spellings of one category have the same key."""
    # Part of the model file format: stored levels are these keys.
    keys = [_WHOLE_NUMBER.sub(r"\1", normalize_text(text)) for text in column.cells[0]]
    return (
        ["" if is_missing(key) else BOOLEAN_WORDS.get(key, key) for key in keys]
        if is_boolean
        else keys
    )


@stored
@dataclass(frozen=True, eq=False)
class CategoryEncoding:
    """An integer code for each level, from 0 for the most frequent. Empty is a level too."""

    levels: list[str]
    is_boolean: bool

    @classmethod
    def fit(cls, column: Column, is_boolean: bool) -> "CategoryEncoding":
        """Fit to a training column."""
        counts: Counter[str] = Counter()
        keys = category_keys(column, is_boolean)
        for key, count in zip(keys, np.bincount(column.cells[1]), strict=True):
            counts[key] += count
        return cls(sorted(counts, key=lambda key: (-counts[key], key)), is_boolean)

    @cached_property
    def _codes(self) -> dict[str, int]:
        # pandas reads 007 as 7, so 7 is an alias of 007 unless that is ambiguous.
        bare = [level.lstrip("0") if level.isdecimal() else level for level in self.levels]
        counts = Counter(bare)
        aliases = {key: code for code, key in enumerate(bare) if key and counts[key] == 1}
        return aliases | {level: code for code, level in enumerate(self.levels)}

    def _code(self, key: str) -> int:
        # pandas reads a cell such as NA as missing, so an unseen one falls back to the empty level.
        return self._codes.get(key, self._codes.get("", UNSEEN) if is_missing(key) else UNSEEN)

    def knows(self, key: str) -> bool:
        """Tell whether one of `category_keys` has a code."""
        return self._code(key) != UNSEEN

    def encode(self, column: Column) -> EncodedColumn:
        """Encode a column."""
        codes = np.array(list(map(self._code, category_keys(column, self.is_boolean))), np.int32)
        return EncodedColumn([], [(codes[column.cells[1]], len(self.levels))], [])


def _make_vectorizer(**arguments: Any) -> CountVectorizer:
    # Part of the model file format: stored terms were made by this token pattern and these options.
    return CountVectorizer(
        strip_accents="unicode",
        ngram_range=(1, 2),
        token_pattern=rf"[{IDEOGRAPHS}]|[^\W{IDEOGRAPHS}]+",
        **arguments,
    )


def words_of(texts: list[str]) -> list[list[str]]:
    """Give each text's distinct words, sorted, as `TfidfEncoding` spells them."""
    analyze = _make_vectorizer().build_analyzer()
    return [sorted({term for term in analyze(text) if " " not in term}) for text in texts]


def erased(keys: list[str], positions: NDArray[np.intp]) -> list[str]:
    """Overwrite some levels or terms, so that the others keep their positions."""
    result = list(keys)
    for position in positions.tolist():
        result[position] = f" {position}"  # No level or term starts with a space.
    return result


@stored
@dataclass(frozen=True, eq=False)
class TfidfEncoding:
    """Sublinear TF-IDF of unigrams and bigrams, normalised to length 1."""

    terms: list[str]
    idf: Floats

    @classmethod
    def fit(cls, column: Column) -> "TfidfEncoding":
        """Fit to a training column."""
        texts = column.cells[0]
        vectorizer = _make_vectorizer(binary=True)
        if not any(map(vectorizer.build_analyzer(), texts)):
            return cls([""], np.ones(1))
        counts = np.asarray(vectorizer.fit_transform(texts).sum(axis=0)).ravel()
        kept = np.argsort(-counts, kind="stable")[:_MAX_TERMS]
        if len(texts) >= _MIN_TEXTS_TO_PRUNE and counts.max() > 1:
            kept = kept[counts[kept] > 1]
        idf = 1 + np.log((1 + len(texts)) / (1 + counts[kept]))
        return cls(vectorizer.get_feature_names_out()[kept].tolist(), idf)

    @cached_property
    def _vectorizer(self) -> CountVectorizer:
        return _make_vectorizer(vocabulary=self.terms, dtype=np.float64)

    @cached_property
    def _term_set(self) -> frozenset[str]:
        return frozenset(self.terms)

    def knows(self, key: str) -> bool:
        """Tell whether a word is among the terms."""
        return key in self._term_set

    def encode(self, column: Column) -> EncodedColumn:
        """Encode a column."""
        texts, inverse = column.cells
        counts = sparse.csr_array(self._vectorizer.transform(texts))
        counts.data = (1 + np.log(counts.data)) * self.idf[counts.indices]
        return EncodedColumn([], [], [normalize(counts).astype(np.float32)[inverse]])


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
class VectorEncoding:
    """A short vector as separate numbers, a long one as a whole, and one in between as both.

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

    def parse(self, column: Column) -> NDArray[Any]:
        """Convert a column to a new matrix, with a row of NaN for a missing vector."""
        return _rounded(as_vectors(column, len(self.fill)))

    def encode(self, column: Column) -> EncodedColumn:
        """Encode a column."""
        matrix = self.parse(column)
        missing = np.isnan(matrix[:, 0])
        matrix[missing] = self.fill
        encoded = EncodedColumn([], [], [])
        if len(self.fill) <= _MAX_LENGTH_AS_NUMBERS:
            encoded.numbers.extend(matrix.T)
        elif not self.has_equal_norms:  # Cosine distance and the trend see only the direction.
            encoded.numbers.append(_norms(matrix))
        if len(self.fill) >= _MIN_LENGTH_AS_VECTOR:
            encoded.vectors.append((matrix / self.scale).astype(np.float32, copy=False))
        if self.has_missing_indicator:
            encoded.codes.append((missing.astype(np.int32), 2))
        return encoded


Encoding = (
    NumberEncoding
    | DateEncoding
    | CategoryEncoding
    | TfidfEncoding
    | SentenceEncoding
    | VectorEncoding
)


def fit_encoding(column: Column, kind: str, text_encoder: Any) -> Encoding:
    """Fit the encoding for a column whose kind is in `USED_KINDS`."""
    if kind in ("category", "boolean"):
        return CategoryEncoding.fit(column, kind == "boolean")
    if kind == "vector":
        return VectorEncoding.fit(column)
    if kind == "text":
        return (
            TfidfEncoding.fit(column)
            if text_encoder is None
            else SentenceEncoding.fit(text_encoder)
        )
    return (DateEncoding if kind == "date" else NumberEncoding).fit(column)
