"""Parsing dates in text cells. An ambiguous date is an error."""

import contextlib
import datetime
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from dateutil import parser as date_parser
from numpy.typing import NDArray

from nearkin._utils.arrays import read_only
from nearkin._utils.messages import for_caller, option
from nearkin.tables.cells import (
    MINUS_SIGNS,
    as_numbers,
    has_dotted_times,
    is_missing,
    locate_text,
    require_parsed,
)
from nearkin.tables.months import (
    MONTH_NAME,
    are_short_months,
    cells_as_months,
    first_days,
    full_year,
    looks_like_month,
    looks_like_short_month,
    number_as_month,
    parse_month,
)
from nearkin.tables.table import Column, cached_per_column, shortened, to_utc

EPOCH = np.datetime64(0, "us")

_NUMERIC_DATE = re.compile(  # 1.2.10 is a version, and 01.02.10 a date.
    r"(?!(?:[0-9]\.[0-9]{1,2}|[0-9]{2}\.[0-9])\.[0-9]{2}(?![0-9]))"
    r"([0-9]{1,2})([-/.])([0-9]{1,2})\2([0-9]{4}|[0-9]{2})(?![0-9.])"
)

_OTHER_DATE = re.compile(
    r"[12][0-9]{3}([-/.])[0-9]{1,2}\1[0-9]{1,2}(?![0-9.])"
    rf"|(?:[a-z]+,? )?(?:[0-9]{{1,2}}(?:st|nd|rd|th|\.)?[- /]?{MONTH_NAME},?[- /]?[0-9]{{2,4}}"
    rf"|{MONTH_NAME}[- ](?:[0-9]{{1,2}}(?:st|nd|rd|th)?,? )?[0-9]{{4}})",
    re.IGNORECASE,
)

# ISO 8601's basic format, such as 20241231. pandas writes it with a point in a column with gaps.
_COMPACT_DATE = re.compile(r"([0-9]{8})(?:\.0)?")
_FIRST_COMPACT_DATE, _LAST_COMPACT_DATE = 1800_01_01, 2100_12_31

# For each unit of Unix time, the counts that give a date from 1970 or so to 2128.
_UNIX_TIME_SIZES = {"s": (1e8, 5e9), "ms": (5e9, 5e12), "us": (5e12, 5e15), "ns": (5e15, 5e18)}
_MILLISECONDS_IN_DAY = 86_400_000
_YEAR_10000 = 2.6e14  # In milliseconds.
_COMPACT_TIME = re.compile(r"(?:19|20)[0-9]{2}(?:0[1-9]|1[0-2])[0-3][0-9](?:[0-5][0-9]){1,3}")

# Part of the model file format: older models read a two-digit year as one of 1969 to 2068.
POSIX_LAST_YEAR = 2068
_LAST_BIRTH_YEAR = 2029
_BIRTH_NAME = re.compile(r"(?i)birth|(?<![a-z])(?:dob|born)(?![a-z])")
_MAX_YEARS_ACROSS = 20  # Two-digit years this near, such as 60 and 75, are of one century.
_MIN_CENTURY_GAP = 4  # A year or two can be absent by chance, so that shows no end of a century.
_FOUR_DIGITS = re.compile(r"(?<!:\d\d[+-])(?<!:\d\d [+-])[0-9]{4}")  # But no zone, as in +0100.

_YEAR_FIRST = re.compile(r"[0-9]{4}[-/.]([0-9]{1,2})")
_DAY_AND_MONTH_NAME = re.compile(
    rf"(?:[a-z]+,? )?([0-9]{{1,2}})[a-z.]*[- /]?{MONTH_NAME}", re.IGNORECASE
)

# dateutil inverts the sign of an offset that follows a name, so offsets are parsed here.
_OFFSET = re.compile(
    r"""
    (?P<local> .* [0-9] (?: :[0-9]{2} (?: [.,][0-9]+ )? (?: \s*[ap]\.?m\.? )? | \s*[ap]m ) )
    \s* \(? (?P<name> [a-z]{1,5} )? \s*
    (?P<sign> [-+] ) \s* (?P<hours> [0-9]{1,2}? ) (?: :? (?P<minutes> [0-5][0-9] ) )? \)?
    (?: \s+ \(? [a-z][a-z ]* \)? )?                    # +0100 CET, +0100 (CET)
    (?P<year> \s [0-9]{4} )?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_MAX_OFFSET_HOURS = 14

# The shapes of the ISO 8601 cells that are converted in bulk.
_DAY_SHAPE = "1111-[01]1-[01]1"
_TIME_SHAPE = r"[T ][01]1:[01]1(?::[01]1(?:\.[01]{1,6})?)?"
_LOCAL_SHAPE = re.compile(f"{_DAY_SHAPE}(?:{_TIME_SHAPE})?")
_ZONED_SHAPE = re.compile(f"{_DAY_SHAPE}{_TIME_SHAPE}(?:Z|[+-][01]1:?[01]1)")
# `looks_like_date` accepts only the years 1000 to 2999, so later ones are parsed cell by cell.
_END_OF_BULK = np.datetime64("2999-12-30", "us")


def date_order_examples(texts: Iterable[str]) -> dict[bool, str]:
    """Map True to a cell that must be day-first, and False to one that must be month-first."""
    clues = {}
    for text in texts:
        if date := _NUMERIC_DATE.match(text):
            month, day = sorted([int(date[1]), int(date[3])])
            if month <= 12 < day <= 31:
                clues[int(date[1]) == day] = text
    return clues


def looks_like_date(text: str) -> bool:
    """Tell whether a cell has the format of a date, with day and month in either order."""
    return len(text) < 48 and bool(
        _NUMERIC_DATE.match(text) or _OTHER_DATE.match(text) or looks_like_month(text)
    )


def could_be_date(text: str) -> bool:
    """Tell whether a cell looks like a date, or is like Jul-11 and so needs its column's help."""
    return looks_like_date(text) or looks_like_short_month(text)


def _parse_iso_date(text: str) -> datetime.datetime | None:
    compact = _COMPACT_DATE.fullmatch(text)
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(compact[1] if compact else text)
    return None


def count_compact_dates(column: Column) -> int:
    """Count a column's distinct numbers if all are dates such as 20241231, and else give 0."""
    numbers = as_numbers(column)
    if ((numbers < _FIRST_COMPACT_DATE) | (numbers > _LAST_COMPACT_DATE)).any():
        return 0
    texts = [text for text in column.cells[0] if not is_missing(text)]
    are_days = all(_COMPACT_DATE.fullmatch(text) and _parse_iso_date(text) for text in texts)
    return len(texts) if are_days else 0


@cached_per_column
def split_iso_dates(column: Column) -> tuple[NDArray[np.datetime64], Column] | None:
    """Convert the ISO 8601 cells of a long column in bulk; return None for a short column.

    The result is the dates, with NaT for the other rows, and a column of those other rows.
    """
    if column.arrow is None:
        return None
    dates = np.full(column.n_rows, "NaT", "datetime64[us]")
    for shape in _LOCAL_SHAPE, _ZONED_SHAPE:
        mask = column.arrow.has_shape(shape)
        column.arrow.parse_instants(mask, shape is _ZONED_SHAPE, dates)
    dates[dates >= _END_OF_BULK] = np.datetime64("NaT", "us")
    return read_only(dates), column.take(np.isnat(dates))


def infer_day_first(column: Column) -> bool | None:
    """Tell whether a column's dates are day-first, from its cells or its hints; None if unknown."""
    if split := split_iso_dates(column):
        _, column = split
    clues = date_order_examples(column.cells[0]) if column.dtype == object else {}
    if len(clues) > 1:
        raise ValueError(
            f"Found {shortened(clues[True])!r} in {locate_text(column, clues[True])} and "
            f"{shortened(clues[False])!r} in the same column; write its dates in one order."
        )
    return next(iter(clues), column.hints.day_first)


class _FixedCenturyInfo(date_parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Give a two-digit year its century. dateutil would go by today's date."""
        return year if century_specified else full_year(year)


_PARSER = date_parser.parser(_FixedCenturyInfo())


def _only_utc(name: str | None, offset: int | None) -> int | None:
    if offset or (name and offset is None):
        raise ValueError("A zone's abbreviation can mean several zones.")
    return offset


def _split_offset(text: str) -> tuple[str, datetime.timezone | None]:
    """Split an offset from UTC off a date, raising if its meaning is not certain."""
    parts = _OFFSET.fullmatch(text)
    if not parts:
        return text, None
    is_utc = (parts["name"] or "UTC").upper() in ("UTC", "GMT", "UT", "Z")
    # EST+5 is POSIX's name for five hours behind UTC, and CET+1 may be an hour ahead of CET.
    if int(parts["hours"]) > _MAX_OFFSET_HOURS or not (is_utc or parts["minutes"]):
        raise ValueError("This is not clearly an offset from UTC.")
    offset = datetime.timedelta(hours=int(parts["hours"]), minutes=int(parts["minutes"] or 0))
    zone = datetime.timezone(-offset if parts["sign"] == "-" else offset)
    return parts["local"] + (parts["year"] or ""), zone


def _has_fields_in_place(text: str, date: datetime.datetime, is_day_first: bool) -> bool:
    """Tell whether dateutil kept the day and month where they were written.

    It would otherwise accept 32/01/24, by taking 32 for the year.
    """
    if numeric := _NUMERIC_DATE.match(text):
        fields = (date.day, date.month) if is_day_first else (date.month, date.day)
        return fields == (int(numeric[1]), int(numeric[3]))
    if year_first := _YEAR_FIRST.match(text):
        return date.month == int(year_first[1])
    named = _DAY_AND_MONTH_NAME.match(text)
    return not named or date.day == int(named[1])


def _parse_other_date(text: str, is_day_first: bool) -> datetime.datetime | None:
    local, zone = _split_offset(text)
    default = datetime.datetime(2000, 1, 1)
    date = _PARSER.parse(local, default, tzinfos=_only_utc, dayfirst=is_day_first)
    if not _has_fields_in_place(local, date, is_day_first):
        return None
    return date if zone is None else date.replace(tzinfo=zone)


def _could_start_with_year(date: re.Match[str]) -> bool:
    """Tell whether a date is like 24-03-15, which has a possible year at each end."""
    first, separator, _, last = date.groups()
    return separator == "-" and len(first) == len(last) == 2 and int(last) <= 31


def _parse_date(column: Column, text: str, day_first: bool | None) -> datetime.datetime | None:
    if (month := parse_month(text)) is not None:
        return datetime.datetime(month // 12, month % 12 + 1, 1)
    numeric = _NUMERIC_DATE.match(text)
    if numeric and max(int(numeric[1]), int(numeric[3])) > 31:
        return None
    if numeric and day_first is None and numeric[2] != "." and int(numeric[1]) != int(numeric[3]):
        remedy = for_caller(
            python="convert the column to datetimes first, such as with "
            "pandas.to_datetime(column, format='%d/%m/%Y')",
            command_line=f"pass {option('day_first', True)} or {option('day_first', False)}",
        )
        raise ValueError(
            f"{shortened(text)!r}, in {locate_text(column, text)}, could start with the day or "
            f"the month; write dates as 2024-12-31, or {remedy}."
        )
    if numeric and _could_start_with_year(numeric):
        raise ValueError(
            f"{shortened(text)!r}, in {locate_text(column, text)}, could start or end with the "
            "year; write dates as 2024-12-31."
        )
    if date := _parse_iso_date(text):
        return date
    with contextlib.suppress(ValueError, OverflowError):
        if looks_like_date(text):
            is_day_first = bool(numeric) and day_first is not False
            return _parse_other_date(text.translate(MINUS_SIGNS), is_day_first)
    return None


def _parse_cells(column: Column, day_first: bool | None) -> NDArray[np.datetime64]:
    texts, inverse = column.cells
    dates: list[Any] = [
        "NaT" if is_missing(text) else _parse_date(column, text, day_first) for text in texts
    ]
    if None in dates:  # Among months such as 201107, blame the cell that is none.
        months = [date or number_as_month(text) for date, text in zip(dates, texts, strict=True)]
        require_parsed(column, months, "date")
    require_parsed(column, dates, "date")
    return np.array(list(map(to_utc, dates)), "datetime64[us]")[inverse]


def _unix_times(column: Column) -> NDArray[np.datetime64] | None:
    """Convert counts from 1970, if the column may hold them and their size shows their unit."""
    if not column.hints.has_unix_times or column.dtype.kind not in "ifO":
        return None
    texts, inverse = column.cells
    present = list(filter(None, texts))
    if not all(re.fullmatch("-?[1-8]?[0-9]{1,18}", text) for text in present):
        return None
    if all(map(_COMPACT_TIME.fullmatch, present)):  # Such as 202412311830.
        return None
    counts = list(map(int, present))
    size = np.median(np.abs(np.array(counts, float)))
    units = [unit for unit, (low, high) in _UNIX_TIME_SIZES.items() if low <= size < high]
    # Whole days in milliseconds may be in any year. In a finer unit, they have more zeros.
    days, rest = np.divmod(np.array(counts, float), _MILLISECONDS_IN_DAY)
    if size < _YEAR_10000 and not rest.any() and (size < 5e12 or (days % 1000).any()):
        units = ["ms"]
    if not units:
        return None
    dates = np.array([int(text) if text else "NaT" for text in texts], f"datetime64[{units[0]}]")
    return dates.astype("datetime64[us]")[inverse]


def _short_years(column: Column, dates: NDArray[np.datetime64], after: int) -> NDArray[np.int64]:
    """Give each row's year if it is written in two digits, and else 0.

    All are 0 if no date is in a year beyond `after`, which saves a look at the cells.
    """
    if column.dtype != object or not (dates >= np.datetime64(str(after + 1))).any():
        return np.zeros(len(dates), np.int64)
    texts, inverse = column.cells
    is_short = np.array([not _FOUR_DIGITS.search(text) for text in texts])[inverse]
    return np.where(is_short & ~np.isnat(dates), dates.astype("M8[Y]").astype(np.int64) + 1970, 0)


def infer_last_year(column: Column, dates: NDArray[np.datetime64]) -> int:
    """Give the latest year that two digits stand for, from `dates` as POSIX reads the column.

    POSIX would put 68 almost a century after 69. A column with years on both sides of that break
    gets the break in its widest gap instead, if that is wide. A birth is not in the future.
    """
    years = np.unique(_short_years(column, dates, _LAST_BIRTH_YEAR))
    years = years[years > 0]
    if len(years) > 1 and years[0] + 100 - years[-1] <= _MAX_YEARS_ACROSS:
        gaps = np.diff(years, append=years[0] + 100)
        widest = int(gaps.argmax())
        if gaps[widest] >= _MIN_CENTURY_GAP:
            return min(int(years[widest] + gaps[widest] // 2), POSIX_LAST_YEAR)
    return _LAST_BIRTH_YEAR if _BIRTH_NAME.search(column.name) else POSIX_LAST_YEAR


def with_last_year(
    column: Column, dates: NDArray[np.datetime64], last_year: int
) -> NDArray[np.datetime64]:
    """Move the dates whose two-digit year is beyond `last_year` back by a century."""
    if last_year == POSIX_LAST_YEAR:
        return dates
    is_late = _short_years(column, dates, last_year) > last_year
    months = dates.astype("M8[M]")
    return np.where(is_late, months - np.timedelta64(100, "Y") + (dates - months), dates)


def as_dates(column: Column, default_day_first: bool | None = None) -> NDArray[np.datetime64]:
    """Convert a column to dates, with NaT for missing values. Zoned times become UTC.

    A two-digit year is one of 1969 to 2068, as in POSIX; `with_last_year` corrects that.
    """
    if column.dtype.kind == "M":
        return column.values
    if (months := cells_as_months(column)) is not None:
        return first_days(months)
    if (dates := _unix_times(column)) is not None:
        return dates
    day_first = infer_day_first(column)
    if day_first is None:
        day_first = default_day_first
    split = split_iso_dates(column)
    if split is None:
        return _parse_cells(column, day_first)
    iso_dates, others = split
    if not others.n_rows:
        return iso_dates
    dates = iso_dates.copy()
    dates[np.isnat(dates)] = _parse_cells(others, day_first)
    return dates


def as_times(column: Column) -> NDArray[Any]:
    """Convert a time column to dates or numbers, raising for a missing value."""
    instants: NDArray[Any]
    if column.dtype != object:
        instants = column.values
    elif has_dotted_times(column):
        instants = as_numbers(column)
    elif any(map(looks_like_date, column.cells[0])) or are_short_months(column.cells[0]):
        dates = as_dates(column)
        instants = with_last_year(column, dates, infer_last_year(column, dates))
    else:
        instants = as_numbers(column)
    parsed = Column(column.name, instants, row_numbers=column.row_numbers)
    parsed.require_no_missing("every row needs a time")
    return instants
