"""Gaps and numbers as people spell them. What is ambiguous is refused, never guessed."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.tables.frames import Column

# These mean a gap among numbers and dates. Among categories, they are categories.
_MISSING_MARKERS = {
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
_FORMATTED_NUMBER = re.compile(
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
_TIME_OF_DAY = re.compile(r"([0-9]{1,2}):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))?")


def is_missing(text: str) -> bool:
    """Tell whether a cell among numbers or dates stands for a missing one."""
    return text.lower() in _MISSING_MARKERS or not text.strip(_DASHES)


def parse_number(text: str, decimal: str) -> float | None:
    """Read a number under one decimal mark. A percentage is a fraction, and a time is seconds."""
    if decimal == "." and _PLAIN_NUMBER.fullmatch(text):
        return float(text)
    if clock := _TIME_OF_DAY.fullmatch(text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3] or 0)
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return np.inf
    parts = _FORMATTED_NUMBER.fullmatch(text) if len(text) < 64 else None
    if not parts or not (digits := _DIGITS[decimal].fullmatch(parts["digits"])):
        return None
    signs = "".join(parts[name] or "" for name in ("open", "sign", "inner", "close")).lstrip("+")
    if signs != "()" and (len(signs) > 1 or signs in ("(", ")")):
        return None
    exponent = int(parts["exponent"] or 0) - 2 * bool(parts["percent"])
    value = float(f"{re.sub('[^0-9]', '', digits[1])}.{digits[2] or 0}e{exponent}")
    return -value if signs else value


def count_decimal_marks(texts: Iterable[str]) -> dict[str, int]:
    """Count the cells that are numbers under one decimal mark alone."""
    clues: dict[str, int] = {}
    for text in texts:
        if "," in text or "." in text:
            marks = [mark for mark in ".," if parse_number(text, mark) is not None]
            if len(marks) == 1:
                clues[marks[0]] = clues.get(marks[0], 0) + 1
    return clues


def locate_text(column: Column, text: str) -> str:
    """Name the first cell that holds a text."""
    texts, inverse = column.cells
    return column.place(int(np.argmax(inverse == texts.index(text))))


def number_cells(column: Column) -> list[float | None]:
    """Read each distinct cell as a number, NaN for a gap, or None."""
    texts, hint = column.cells[0], column.hints.decimal
    has_commas = any("," in text for text in texts)
    clues = count_decimal_marks(texts) if has_commas or hint != "." else {".": 1}
    decimal = max(clues, key=lambda mark: (clues[mark], mark)) if clues else hint
    numbers = [np.nan if is_missing(text) else parse_number(text, decimal or ".") for text in texts]
    if len(clues) > 1 and all(
        number is not None or parse_number(text, "." if decimal == "," else ",") is not None
        for text, number in zip(texts, numbers, strict=True)
    ):
        odd = texts[numbers.index(None)]
        raise ValueError(
            f"Found {odd!r} in {locate_text(column, odd)}, whose other numbers have {decimal!r} as "
            "the decimal mark; write them all one way."
        )
    marked = [text for text in texts if "," in text or ("." in text and not is_missing(text))]
    # Points in every number are decimals as surely as any file shows.
    is_plain = not has_commas and len(marked) in (0, sum(not is_missing(text) for text in texts))
    if decimal is None and None not in numbers and not is_plain:
        unclear = marked[0]
        raise ValueError(
            f"In {unclear!r}, in {locate_text(column, unclear)}, the mark could be for decimals or "
            "thousands; pass --decimal with ',' or '.'."
        )
    return numbers


def require_parsed(column: Column, values: list[Any], kind: str) -> None:
    """Name the first cell that could not be read, whose value is None."""
    texts, inverse = column.cells
    for row in np.flatnonzero(np.array([value is None for value in values], bool)[inverse])[:1]:
        raise ValueError(
            f"Found {texts[inverse[row]]!r} in {column.place(row)}, which holds {kind}s; correct or "
            "empty that cell, or give the column another kind, such as category."
        )


def as_numbers(column: Column) -> Floats:
    """Read a column of numbers, with NaN for gaps."""
    if column.values.dtype.kind in "fiub":
        numbers = column.values.astype(np.float64)
    else:
        values = number_cells(column)
        require_parsed(column, values, "number")
        texts, inverse = column.cells
        bare = [
            text
            for text, value in zip(texts, values, strict=True)
            if "%" not in text and abs(value or 0) > 1
        ]
        if bare and any("%" in text for text in texts):
            raise ValueError(
                f"Found {bare[0]!r} in {locate_text(column, bare[0])}, among percentages; add its % "
                "sign."
            )
        numbers = np.array(values, np.float64)[inverse]
    for row in np.flatnonzero(np.abs(numbers) > _LARGEST)[:1]:
        raise ValueError(
            f"Found infinity, or a number beyond {_LARGEST:g}, in {column.place(row)}; replace it "
            "or leave the cell empty."
        )
    return numbers + 0.0
