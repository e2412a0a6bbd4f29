"""Numbers and dates as people spell them. What is ambiguous is refused, never guessed."""

import contextlib
import datetime
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from dateutil import parser as date_parser
from numpy.typing import NDArray

from nearkin.tables.frames import Column, Spelling

Floats = NDArray[np.float64]

# These mean a gap among numbers and dates. Among categories, they are categories.
_GAPS = {
    "",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "<na>",
    "nan",
    "nat",
    "null",
    "none",
    "missing",
    "?",
    ".",
    "\\n",
}
_DASHES = "-\u2212\u2013\u2014"
_LARGEST = 1e300

_CURRENCY = r"(?:(?:[A-Z]{1,2})?[$€£¥₹₩₽₺₪]|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|kr\.?|zł)"
_DECORATED = re.compile(
    rf"'?(?P<open>\()?(?P<sign>[{_DASHES}+])?\s*{_CURRENCY}?\s*(?P<inner>[{_DASHES}(])?"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,'\u2019\s]*[0-9.])?)(?:[eE](?P<exponent>[+-]?[0-9]{1,3}))?"
    rf"\s*(?:(?P<percent>%)|{_CURRENCY})?(?P<close>[)-])?"
)
_DIGITS = {
    decimal: re.compile(
        rf"([0-9]*|[1-9][0-9]{{0,2}}(?:(?:{re.escape(other)}[0-9]{{2}})*[{other}'\u2019\s][0-9]{{3}})+)"
        rf"(?:{re.escape(decimal)}([0-9]*))?"
    )
    for decimal, other in (".,", ",.")
}
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_CLOCK = re.compile(r"([0-9]{1,2}):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))?")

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


def is_gap(text: str) -> bool:
    """Tell whether a cell among numbers or dates stands for a missing one."""
    return text.lower() in _GAPS or not text.strip(_DASHES)


def read_number(text: str, decimal: str) -> float | None:
    """Read a number under one decimal mark. A percentage is a fraction, and a time is seconds."""
    if decimal == "." and _PLAIN_NUMBER.fullmatch(text):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3] or 0)
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return np.inf
    parts = _DECORATED.fullmatch(text) if len(text) < 64 else None
    if not parts or not (digits := _DIGITS[decimal].fullmatch(parts["digits"])):
        return None
    signs = "".join(parts[name] or "" for name in ("open", "sign", "inner", "close")).lstrip("+")
    if signs != "()" and (len(signs) > 1 or signs in ("(", ")")):
        return None
    exponent = int(parts["exponent"] or 0) - 2 * bool(parts["percent"])
    value = float(f"{re.sub('[^0-9]', '', digits[1])}.{digits[2] or 0}e{exponent}")
    return -value if signs else value


def _day_first_clues(texts: Iterable[str]) -> dict[bool, str]:
    """Give a cell that can only be read day first, and one that can only be read month first."""
    clues = {}
    for text in texts:
        if (date := _NUMERIC_DATE.match(text)) and (int(date[1]) > 12) != (int(date[3]) > 12):
            clues[int(date[1]) > 12] = text
    return clues


def _decimal_clues(texts: Iterable[str]) -> dict[str, int]:
    """Count the cells that are numbers under one decimal mark alone."""
    clues: dict[str, int] = {}
    for text in texts:
        if "," in text or "." in text:
            marks = [mark for mark in ".," if read_number(text, mark) is not None]
            if len(marks) == 1:
                clues[marks[0]] = clues.get(marks[0], 0) + 1
    return clues


def spelling_of(texts: Iterable[str], default_decimal: str | None) -> Spelling:
    """Give the conventions that all the telling cells of a file agree on."""
    texts = [text.strip() for text in texts]
    marks, orders = list(_decimal_clues(texts)), list(_day_first_clues(texts))
    decimal = marks[0] if len(marks) == 1 else default_decimal
    return Spelling(decimal, orders[0] if len(orders) == 1 else None)


def _first_row(column: Column, text: str) -> str:
    texts, places = column.cells
    return column.place(int(np.argmax(places == texts.index(text))))


def number_cells(column: Column) -> list[float | None]:
    """Read each distinct cell as a number, NaN for a gap, or None."""
    texts, hint = column.cells[0], column.spelling.decimal
    has_commas = any("," in text for text in texts)
    clues = _decimal_clues(texts) if has_commas or hint != "." else {".": 1}
    decimal = max(clues, key=lambda mark: (clues[mark], mark)) if clues else hint
    numbers = [np.nan if is_gap(text) else read_number(text, decimal or ".") for text in texts]
    if len(clues) > 1 and all(
        number is not None or read_number(text, "." if decimal == "," else ",") is not None
        for text, number in zip(texts, numbers, strict=True)
    ):
        odd = texts[numbers.index(None)]
        raise ValueError(
            f"Found {odd!r} in {_first_row(column, odd)}, whose other numbers have {decimal!r} as "
            "the decimal mark; write them all one way."
        )
    marked = [text for text in texts if "," in text or ("." in text and not is_gap(text))]
    # Points in every number are decimals as surely as any file shows.
    is_plain = not has_commas and len(marked) in (0, sum(not is_gap(text) for text in texts))
    if decimal is None and None not in numbers and not is_plain:
        unclear = marked[0]
        raise ValueError(
            f"In {unclear!r}, in {_first_row(column, unclear)}, the mark could be for decimals or "
            "thousands; pass --decimal with ',' or '.'."
        )
    return numbers


def _refuse_strays(column: Column, values: list[Any], kind: str) -> None:
    texts, places = column.cells
    for row in np.flatnonzero(np.array([value is None for value in values], bool)[places])[:1]:
        raise ValueError(
            f"Found {texts[places[row]]!r} in {column.place(row)}, which holds {kind}s; correct or "
            "empty that cell, or give the column another kind, such as category."
        )


def as_numbers(column: Column) -> Floats:
    """Read a column of numbers, with NaN for gaps."""
    if column.values.dtype.kind in "fiub":
        numbers = column.values.astype(np.float64)
    else:
        values = number_cells(column)
        _refuse_strays(column, values, "number")
        texts, places = column.cells
        bare = [
            text
            for text, value in zip(texts, values, strict=True)
            if "%" not in text and abs(value or 0) > 1
        ]
        if bare and any("%" in text for text in texts):
            raise ValueError(
                f"Found {bare[0]!r} in {_first_row(column, bare[0])}, among percentages; add its % "
                "sign."
            )
        numbers = np.array(values, np.float64)[places]
    for row in np.flatnonzero(np.abs(numbers) > _LARGEST)[:1]:
        raise ValueError(
            f"Found infinity, or a number beyond {_LARGEST:g}, in {column.place(row)}; replace it "
            "or leave the cell empty."
        )
    return numbers + 0.0


def looks_like_date(text: str) -> bool:
    """Tell whether a cell is spelled as a date, in any order of day and month."""
    return len(text) < 48 and bool(_NUMERIC_DATE.match(text) or _OTHER_DATE.match(text))


def day_first_of(column: Column) -> bool | None:
    """Tell whether a column's dates start with the day, if its cells or its file show it."""
    clues = _day_first_clues(column.cells[0]) if column.values.dtype == object else {}
    if len(clues) > 1:
        raise ValueError(
            f"Found {clues[True]!r} in {_first_row(column, clues[True])} and {clues[False]!r} in "
            "the same column; write its dates in one order."
        )
    return next(iter(clues), column.spelling.day_first)


class _Calendar(date_parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Read two digits as 1969 to 2068, as C does, and not by today's date."""
        return year if century_specified or year > 99 else year + (1900 if year >= 69 else 2000)


_PARSER = date_parser.parser(_Calendar())


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError("A zone's abbreviation can mean several zones.")
    return offset


def _read_date(column: Column, text: str, day_first: bool | None) -> datetime.datetime | None:
    numeric = _NUMERIC_DATE.match(text)
    if numeric and day_first is None and numeric[2] != "." and int(numeric[1]) != int(numeric[3]):
        raise ValueError(
            f"{text!r}, in {_first_row(column, text)}, could start with the day or the month; "
            "write dates as 2024-12-31, or pass --day-first or --month-first."
        )
    if (
        numeric
        and numeric[2] == "-"
        and len(numeric[1]) == len(numeric[4]) == 2
        and int(numeric[4]) <= 31
    ):
        raise ValueError(
            f"{text!r}, in {_first_row(column, text)}, could start or end with the year; write "
            "dates as 2024-12-31."
        )
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text)
    with contextlib.suppress(ValueError, OverflowError):
        if looks_like_date(text):
            text = re.sub("(?:GMT|UTC)(?=[+-])", "", text)  # dateutil would turn the sign round.
            is_day_first = bool(numeric) and day_first is not False
            return _PARSER.parse(
                text, datetime.datetime(2000, 1, 1), tzinfos=_zone, dayfirst=is_day_first
            )
    return None


def as_dates(column: Column, usual_day_first: bool | None = None) -> NDArray[np.datetime64]:
    """Read a column of dates, with NaT for gaps. Those with a time zone are moved to UTC."""
    if column.values.dtype.kind == "M":
        return column.values
    day_first, (texts, places) = day_first_of(column), column.cells
    day_first = usual_day_first if day_first is None else day_first
    dates: list[Any] = [
        "NaT" if is_gap(text) else _read_date(column, text, day_first) for text in texts
    ]
    _refuse_strays(column, dates, "date")
    naive = [
        date.astimezone(datetime.UTC).replace(tzinfo=None)
        if getattr(date, "tzinfo", None)
        else date
        for date in dates
    ]
    return np.array(naive, "datetime64[us]")[places]


def as_instants(column: Column) -> NDArray[Any]:
    """Read a column of dates or of numbers, with no gap."""
    instants: NDArray[Any] = column.values
    if instants.dtype == object:
        is_dates = any(map(looks_like_date, column.cells[0]))
        instants = as_dates(column) if is_dates else as_numbers(column)
    Column(column.name, instants, row_numbers=column.row_numbers).refuse_gaps(
        "every row needs a time"
    )
    return instants
