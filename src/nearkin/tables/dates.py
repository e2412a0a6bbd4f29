"""Parsing dates in text cells. An ambiguous date is an error."""

import contextlib
import datetime
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from dateutil import parser as date_parser
from numpy.typing import NDArray

from nearkin.tables.cells import as_numbers, is_missing, locate_text, require_parsed
from nearkin.tables.errors import AmbiguousCellError
from nearkin.tables.table import Column

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)

_NUMERIC_DATE = re.compile(  # 1.2.10 is a version, and 01.02.10 a date.
    r"(?!(?:[0-9]\.[0-9]{1,2}|[0-9]{2}\.[0-9])\.[0-9]{2}(?![0-9]))"
    r"([0-9]{1,2})([-/.])([0-9]{1,2})\2([0-9]{4}|[0-9]{2})(?![0-9.])"
)

_OTHER_DATE = re.compile(
    r"[12][0-9]{3}(?:([-/.])[0-9]{1,2}\1[0-9]{1,2}(?![0-9.])|-(?:0[1-9]|1[0-2])$)"
    rf"|(?:[a-z]+,? )?(?:[0-9]{{1,2}}(?:st|nd|rd|th|\.)?[- /]?{_MONTH},?[- /]?[0-9]{{2,4}}"
    rf"|{_MONTH}[- ](?:[0-9]{{1,2}}(?:st|nd|rd|th)?,? )?[0-9]{{4}})",
    re.IGNORECASE,
)


def date_order_examples(texts: Iterable[str]) -> dict[bool, str]:
    """Map True to a cell that must be day-first, and False to one that must be month-first."""
    clues = {}
    for text in texts:
        if (date := _NUMERIC_DATE.match(text)) and (int(date[1]) > 12) != (int(date[3]) > 12):
            clues[int(date[1]) > 12] = text
    return clues


def looks_like_date(text: str) -> bool:
    """Tell whether a cell has the format of a date, with day and month in either order."""
    return len(text) < 48 and bool(_NUMERIC_DATE.match(text) or _OTHER_DATE.match(text))


def infer_day_first(column: Column) -> bool | None:
    """Tell whether a column's dates are day-first, from its cells or its hints; None if unknown."""
    clues = date_order_examples(column.cells[0]) if column.values.dtype == object else {}
    if len(clues) > 1:
        raise ValueError(
            f"Found {clues[True]!r} in {locate_text(column, clues[True])} and {clues[False]!r} in "
            "the same column; write its dates in one order."
        )
    return next(iter(clues), column.hints.day_first)


class _FixedCenturyInfo(date_parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Map a two-digit year to 1969-2068, as POSIX does. dateutil would use today's date."""
        return year if century_specified or year > 99 else year + (1900 if year >= 69 else 2000)


_PARSER = date_parser.parser(_FixedCenturyInfo())


def _utc_offset(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError("A zone's abbreviation can mean several zones.")
    return offset


def _could_start_with_year(date: re.Match[str]) -> bool:
    """Tell whether a date is like 24-03-15, which has a possible year at each end."""
    first, separator, _, last = date.groups()
    return separator == "-" and len(first) == len(last) == 2 and int(last) <= 31


def _parse_date(column: Column, text: str, day_first: bool | None) -> datetime.datetime | None:
    numeric = _NUMERIC_DATE.match(text)
    if numeric and day_first is None and numeric[2] != "." and int(numeric[1]) != int(numeric[3]):
        raise AmbiguousCellError(
            f"{text!r}, in {locate_text(column, text)}, could start with the day or the month",
            python_remedy="write dates as 2024-12-31, or convert the column to datetimes first, "
            "such as with pandas.to_datetime(column, format='%d/%m/%Y')",
            cli_remedy="write dates as 2024-12-31, or pass --day-first or --month-first",
        )
    if numeric and _could_start_with_year(numeric):
        raise ValueError(
            f"{text!r}, in {locate_text(column, text)}, could start or end with the year; write "
            "dates as 2024-12-31."
        )
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text)
    with contextlib.suppress(ValueError, OverflowError):
        if looks_like_date(text):
            text = re.sub("(?:GMT|UTC)(?=[+-])", "", text)  # dateutil would invert the sign.
            is_day_first = bool(numeric) and day_first is not False
            return _PARSER.parse(
                text, datetime.datetime(2000, 1, 1), tzinfos=_utc_offset, dayfirst=is_day_first
            )
    return None


def as_dates(column: Column, default_day_first: bool | None = None) -> NDArray[np.datetime64]:
    """Convert a column to dates, with NaT for missing values. Zoned times become UTC."""
    if column.values.dtype.kind == "M":
        return column.values
    day_first = infer_day_first(column)
    if day_first is None:
        day_first = default_day_first
    texts, inverse = column.cells
    dates: list[Any] = [
        "NaT" if is_missing(text) else _parse_date(column, text, day_first) for text in texts
    ]
    require_parsed(column, dates, "date")
    naive = [
        date.astimezone(datetime.UTC).replace(tzinfo=None)
        if getattr(date, "tzinfo", None)
        else date
        for date in dates
    ]
    return np.array(naive, "datetime64[us]")[inverse]


def as_times(column: Column) -> NDArray[Any]:
    """Convert a time column to dates or numbers, raising for a missing value."""
    instants: NDArray[Any] = column.values
    if instants.dtype == object:
        is_dates = any(map(looks_like_date, column.cells[0]))
        instants = as_dates(column) if is_dates else as_numbers(column)
    parsed = Column(column.name, instants, row_numbers=column.row_numbers)
    parsed.require_no_missing("every row needs a time")
    return instants
