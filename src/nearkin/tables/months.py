"""Months and quarters as people write them: 2011Q3, Jul-11, 201107, 2011.5, or in two columns.

A month is counted from January of the year 0, so July 2011 is ``12 * 2011 + 6``.
"""

import re
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.tables.cells import as_numbers, is_missing
from nearkin.tables.table import Column, Table, name_words

MONTH_NAME = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
YEARS = (1700, 2100)  # A number outside these is not taken for a year.

_ABBREVIATIONS = "janfebmaraprmayjunjulaugsepoctnovdec"
_YEAR = "(?P<year>(?:1[7-9]|20)[0-9]{2})"
_MONTH = "(?P<month>0?[1-9]|1[0-2])"
_NAME = f"(?P<name>{MONTH_NAME})"
_QUARTER = "(?P<quarter>[1-4])"
_SPELLINGS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        "(?P<year>[12][0-9]{3})-(?P<month>0[1-9]|1[0-2])",
        f"{_YEAR}(?:[-/]|[- ]?m){_MONTH}",
        f"{_MONTH}[-/]{_YEAR}",
        f"{_YEAR}[-/ ]?{_NAME}",
        f"{_NAME}[-/ ]?{_YEAR}",
        f"{_YEAR}[-/ ]?q{_QUARTER}",
        f"q{_QUARTER}[-/ ]?{_YEAR}",
    )
]
_MAX_LENGTH = len("September. 2011")
_YEAR_SPAN = re.compile("([0-9]{4})[-/]([0-9]{2})")
_DIGITS = re.compile("[0-9]{4,6}(?:[.,][0-9]+)?")
# The number in these is a year or a day, and only the whole column shows which.
_SHORT_SPELLINGS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (f"{_NAME}[-/ ]?['\u2019]?(?P<year>[0-9]{{2}})", f"(?P<year>[0-9]{{2}})-{_NAME}")
]

_LAST_NUMBERS = {"month": 12, "quarter": 4, "week": 53, "day": 31}
# Part of the model file format: how many of each unit make a year.
_PER_YEAR = {"month": 12, "quarter": 4, "week": 52.18, "day": 366}
_UNITS = {
    "year": "year yr yyyy jahr jaar ano año anno annee année",
    "month": "month mo mon mth mnth mm monat maand mes mês mese mois",
    "quarter": "quarter qtr q quartal trimestre",
    "week": "week wk woche semana semaine",
    "day": "day dd tag dag dia día giorno jour",
}
_UNIT_OF_WORD = {word: unit for unit, words in _UNITS.items() for word in words.split()}
_TIME_WORDS = {"date", "datum", "time", "period", "ym", "yyyymm", "yearmon", "yearmonth"}
_AMOUNT_NAME = re.compile("price|cost|amount|salary|income|rent\\b|fee|pay|sales")
_CODE_NAME = re.compile(r"zip|post|plz|code|\b(?:pin|id|no|nr|number|sku)\b")
_FIRST_ROWS = 100  # These rule out most columns, which saves a pass over all the rows.
_MIN_NAMED_MONTHS = 3
_MIN_UNNAMED_MONTHS = 20  # With fewer, the pattern may be chance.
_MIN_DENSITY = 0.5  # Of the months between the first and the last, those that must occur.
_DECIMAL_TOLERANCE = 0.09  # In months. A year with two decimals is off by up to 0.08.

# For a column of years, the unit and the name of each column that tells where in the year a row is.
YearParts = dict[str, str]


def full_year(year: int) -> int:
    """Map a two-digit year to 1969-2068, as POSIX does."""
    return year if year > 99 else year + (1900 if year >= 69 else 2000)


def _month_of_name(name: str) -> int:
    return _ABBREVIATIONS.index(name[:3].lower()) // 3


def _parse(text: str, spellings: Iterable[re.Pattern[str]]) -> int | None:
    if len(text) > _MAX_LENGTH:
        return None
    match = next(filter(None, (pattern.fullmatch(text) for pattern in spellings)), None)
    if match is None:
        return None
    parts = match.groupdict()
    if "name" in parts:
        month = _month_of_name(parts["name"])
    else:
        month = int(parts["month"]) - 1 if "month" in parts else 3 * (int(parts["quarter"]) - 1)
    return 12 * full_year(int(parts["year"])) + month


def looks_like_month(text: str) -> bool:
    """Tell whether a cell is a month or a quarter with a year of four digits."""
    return _parse(text, _SPELLINGS) is not None


def looks_like_short_month(text: str) -> bool:
    """Tell whether a cell is like Jul-11, which may be a month or a day."""
    return _parse(text, _SHORT_SPELLINGS) is not None


def parse_month(text: str) -> int | None:
    """Parse a cell of a date column as a month, or as the first month of a quarter."""
    return _parse(text, _SPELLINGS + _SHORT_SPELLINGS)


def first_days(months: Floats) -> NDArray[np.datetime64]:
    """Give the date on which each month starts, or NaT for NaN."""
    return (months - 12 * 1970).astype("datetime64[M]").astype("datetime64[us]")


def _density(values: NDArray[np.generic]) -> float:
    """Give the share of the whole numbers in their range that distinct `values` take."""
    return len(values) / (float(np.ptp(values)) + 1)


def are_short_months(texts: Iterable[str]) -> bool:
    """Tell whether cells such as Jul-11 are months rather than days, by which leaves fewer gaps."""
    months = np.array(list({_parse(text, _SHORT_SPELLINGS) for text in texts} - {None}))
    if len(months) < 2:
        return False
    numbers = months // 12 % 100
    if not 1 <= numbers.min() <= numbers.max() <= 31:
        return True
    return _density(months) > _density(months % 12 * 31 + numbers)


def are_year_spans(texts: Iterable[str]) -> bool:
    """Tell whether cells are all like 2010/11 and 2011/12: seasons or tax years, and not months."""
    spans = (_YEAR_SPAN.fullmatch(text) for text in texts if not is_missing(text))
    return all(span and (int(span[1]) + 1) % 100 == int(span[2]) for span in spans)


def _numbers_as_months(numbers: Floats) -> Floats | None:
    present = numbers[~np.isnan(numbers)]
    if not len(present):
        return None
    if YEARS[0] <= present.min() and present.max() <= YEARS[1]:
        return np.floor(12 * numbers + _DECIMAL_TOLERANCE)
    are_years = YEARS[0] <= present.min() // 100 and present.max() // 100 <= YEARS[1]
    if are_years and np.isin(present % 100, np.arange(1, 13)).all():
        return numbers // 100 * 12 + numbers % 100 - 1
    return None


def number_as_month(text: str) -> float | None:
    """Read one cell as `cells_as_months` would, if it were alone in its column."""
    if not _DIGITS.fullmatch(text):
        return None
    months = _numbers_as_months(np.array([float(text.replace(",", "."))]))
    return None if months is None else float(months[0])


def _are_digits(column: Column) -> bool:
    return all(is_missing(text) or _DIGITS.fullmatch(text) for text in column.cells[0])


def cells_as_months(column: Column) -> Floats | None:
    """Read a column as months, if its cells are all like 201107 or all like 2011.5."""
    # The first cell rules out most columns of dates, whose distinct cells are slow to list.
    if column.dtype == object and not (_are_digits(column.take(slice(1))) and _are_digits(column)):
        return None
    return _numbers_as_months(as_numbers(column))


def _are_on_months(years: Floats) -> bool:
    """Tell whether decimal years all fall on the start of a month, or all on its middle."""
    offsets = (12 * years + _DECIMAL_TOLERANCE) % 1
    return any(((offsets - start) % 1 <= 2 * _DECIMAL_TOLERANCE).all() for start in (0, 0.5))


def holds_numbered_months(column: Column) -> bool:
    """Tell whether numbers such as 201107 or 2011.5 are months, and not postcodes or prices.

    All must be valid months. Unless the column is named like a time, they must also run through
    whole years, with few gaps.
    """
    numbers = as_numbers(column)
    if _numbers_as_months(numbers[:_FIRST_ROWS]) is None and not np.isnan(numbers[:1]).all():
        return False
    if (months := cells_as_months(column)) is None:
        return False
    distinct = np.unique(numbers[~np.isnan(numbers)])
    months = np.unique(months[~np.isnan(months)])
    of_year = np.unique(months % 12)
    is_decimal = distinct[0] <= YEARS[1]
    # Whole years stay numbers, even with a few such as 1975.5 among them.
    if is_decimal and (len(of_year) < 4 or not _are_on_months(distinct)):
        return False
    is_quarterly = len(of_year) == 4 and np.ptp(of_year % 3) == 0
    is_dense = _density(months // 3 if is_quarterly else months) >= _MIN_DENSITY
    words = name_words(column.name)
    units = {_UNIT_OF_WORD.get(word) for word in words}
    if _AMOUNT_NAME.search(" ".join(words)) or "week" in units:
        return False
    if units & {"year", "month", "quarter"} or _TIME_WORDS.intersection(words):
        return len(distinct) >= _MIN_NAMED_MONTHS and (is_dense or not is_decimal)
    if len(distinct) < _MIN_UNNAMED_MONTHS or _CODE_NAME.search(" ".join(words)):
        return False
    # Prices often move by quarters, so decimal years need all twelve months.
    return is_dense and (len(of_year) == 12 or (is_quarterly and not is_decimal))


def _part_number(text: str, unit: str) -> float:
    """Give the number, from 1, of a month, quarter, week or day; NaN if the cell is none."""
    if unit == "month" and re.fullmatch(MONTH_NAME, text, re.IGNORECASE):
        return _month_of_name(text) + 1
    match = re.fullmatch(rf"(?:{unit[0]}[a-z]* ?)?([0-9]{{1,2}})(?:\.0)?", text, re.IGNORECASE)
    return int(match[1]) if match and 1 <= int(match[1]) <= _LAST_NUMBERS[unit] else np.nan


def _holds_unit(column: Column, unit: str) -> bool:
    texts = [text for text in column.cells[0] if not is_missing(text)]
    if unit == "year":
        matches = [re.fullmatch(r"([0-9]{4})(?:\.0)?", text) for text in texts]
        return bool(texts) and all(one and YEARS[0] <= int(one[1]) <= YEARS[1] for one in matches)
    numbers = np.array([_part_number(text, unit) for text in texts])
    # Days that end at 7 are weekdays. One NaN makes the largest number NaN.
    return bool(numbers.max(initial=0) > {"day": 7, "week": 5}.get(unit, 0))


def find_year_parts(columns: Collection[Column]) -> dict[str, YearParts]:
    """Find each column of years that has its month and day, its quarter or its week beside it.

    Their names differ only in the unit, as ``YrSold`` and ``MoSold`` do.
    """
    by_stem: dict[frozenset[str], list[tuple[str, Column]]] = {}
    for column in columns:
        spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", column.name)  # `name_words` splits at accents.
        words = set(re.findall(r"[^\W_]+", spaced.lower()))
        units = {_UNIT_OF_WORD[word] for word in words if word in _UNIT_OF_WORD}
        if units:
            stem = frozenset(words - _UNIT_OF_WORD.keys() - {"of", "name", "num", "number", "no"})
            # In "month of year", the shorter unit is the column's.
            by_stem.setdefault(stem, []).append((max(units, key=list(_UNITS).index), column))
    found = {}
    for of_stem in by_stem.values():
        if len(of_stem) < 2:
            continue
        by_name = sorted(of_stem, key=lambda pair: pair[1].name)  # Column order decides nothing.
        names = {unit: column.name for unit, column in by_name if _holds_unit(column, unit)}
        for parts in ("month", "day"), ("month",), ("week",), ("quarter",):
            if names.keys() >= {"year", *parts}:
                found[names["year"]] = {unit: names[unit] for unit in parts}
                break
    return found


def are_year_parts(parts: YearParts, names: Collection[str]) -> bool:
    """Check the units and the columns that a model file gives."""
    return all(unit in _PER_YEAR and name in names for unit, name in parts.items())


def decimal_years(years: Floats, table: Table, parts: YearParts) -> Floats:
    """Add to each year how far into it the row is. A missing part counts as the middle one."""
    n_before = {}
    for unit, name in parts.items():
        texts, inverse = table.column(name).cells
        numbers = np.array([_part_number(text, unit) for text in texts], float)
        n_before[unit] = np.nan_to_num(numbers, nan=_LAST_NUMBERS[unit] // 2)[inverse] - 1
    if n_before.keys() != {"month", "day"}:
        return years + sum(n_before[unit] / _PER_YEAR[unit] for unit in parts)
    # Months differ in length, and consecutive days must be equally far apart.
    january = 12 * np.floor(years.clip(1, 9999))
    days = (first_days(january + n_before["month"]) - first_days(january)) / np.timedelta64(1, "D")
    return years + (days + n_before["day"]) / _PER_YEAR["day"]
