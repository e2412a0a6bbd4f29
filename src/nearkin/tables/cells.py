"""Parsing numbers and missing values in text cells. An ambiguous cell is an error."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from nearkin._utils.arrays import MAX_VALUE, Floats
from nearkin.tables.errors import AmbiguousCellError
from nearkin.tables.table import Column

# Missing values in a column of numbers or dates. In a categorical column, they are levels.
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
_MAX_NUMBER_LENGTH = 63

_CURRENCY = r"""
    (?: (?:[A-Z]{1,2})? [$€£¥₹₩₽₺₪]                  # $, US$
      | USD | EUR | GBP | CHF | JPY | CAD | AUD | INR
      | kr\.? | zł
    )
"""
_FORMATTED_NUMBER = re.compile(
    rf"""
    '?                                               # A spreadsheet's mark for text.
    (?P<open> \( )?                                  # Accountants write -40 as (40).
    (?P<sign> [{_DASHES}+] )?
    \s* {_CURRENCY}? \s*
    (?P<inner> [{_DASHES}(] )?                       # $-40, $(40)
    (?P<digits> [.,]? [0-9] (?: [0-9.,'\u2019\s]* [0-9.] )? )
    (?: [eE] (?P<exponent> [+-]? [0-9]{{1,3}} ) )?
    \s* (?: (?P<percent> % ) | {_CURRENCY} )?
    (?P<close> [)-] )?                               # (40), 40-
    """,
    re.VERBOSE,
)


def _digits_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    return re.compile(
        rf"""
        (?P<integer>
            [0-9]*                                   # No separators,
          | [1-9] [0-9]{{0,2}}                       # or a leading group and then:
            (?: (?: [{thousands}] [0-9]{{2}} )*      # pairs, as in India's 12,34,567,
                [{thousands}'\u2019\s] [0-9]{{3}}    # and groups of three.
            )+
        )
        (?: [{decimal}] (?P<fraction> [0-9]* ) )?
        """,
        re.VERBOSE,
    )


_DIGITS = {".": _digits_pattern(".", ","), ",": _digits_pattern(",", ".")}
_PLAIN_NUMBER = re.compile(
    r"""
    -? [0-9]+
    (?: \. [0-9]+ )?
    (?: [eE] [+-]? [0-9]+ )?
    """,
    re.VERBOSE,
)
_TIME_OF_DAY = re.compile(
    r"""
    (?P<hours> [0-9]{1,2} )
    : (?P<minutes> [0-5][0-9] )
    (?: : (?P<seconds> [0-5][0-9] (?: \.[0-9]+ )? ) )?
    """,
    re.VERBOSE,
)


def is_missing(text: str) -> bool:
    """Tell whether a cell in a column of numbers or dates marks a missing value."""
    return text.lower() in _MISSING_MARKERS or not text.strip(_DASHES)


def parse_number(text: str, decimal: str) -> float | None:
    """Parse a number with the given decimal mark, or return None.

    A percentage becomes a fraction, and a time of day becomes seconds.
    """
    if decimal == "." and _PLAIN_NUMBER.fullmatch(text):
        return float(text)
    if time := _TIME_OF_DAY.fullmatch(text):
        return int(time["hours"]) * 3600 + int(time["minutes"]) * 60 + float(time["seconds"] or 0)
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return np.inf
    parts = _FORMATTED_NUMBER.fullmatch(text) if len(text) <= _MAX_NUMBER_LENGTH else None
    if not parts or not (digits := _DIGITS[decimal].fullmatch(parts["digits"])):
        return None
    signs = "".join(parts[name] or "" for name in ("open", "sign", "inner", "close")).lstrip("+")
    if signs != "()" and (len(signs) > 1 or signs in ("(", ")")):
        return None
    exponent = int(parts["exponent"] or 0)
    if parts["percent"]:
        exponent -= 2
    integer = re.sub("[^0-9]", "", digits["integer"])
    value = float(f"{integer}.{digits['fraction'] or 0}e{exponent}")
    return -value if signs else value


def count_decimal_marks(texts: Iterable[str]) -> dict[str, int]:
    """Count, for each decimal mark, the cells that parse with that mark only."""
    clues: dict[str, int] = {}
    for text in texts:
        if "," in text or "." in text:
            marks = [mark for mark in ".," if parse_number(text, mark) is not None]
            if len(marks) == 1:
                clues[marks[0]] = clues.get(marks[0], 0) + 1
    return clues


def locate_text(column: Column, text: str) -> str:
    """Describe the position of the first cell that holds `text`, for an error message."""
    texts, inverse = column.cells
    return column.place(int(np.argmax(inverse == texts.index(text))))


def parse_numbers(column: Column) -> list[float | None]:
    """Parse each distinct cell: a number, NaN if it is missing, or None if it is not a number."""
    texts = column.cells[0]
    decimal = column.hints.decimal
    has_commas = any("," in text for text in texts)
    mark_counts = count_decimal_marks(texts) if has_commas or decimal != "." else {}
    if mark_counts:
        decimal = max(mark_counts, key=lambda mark: (mark_counts[mark], mark))
    numbers = [np.nan if is_missing(text) else parse_number(text, decimal or ".") for text in texts]
    if len(mark_counts) > 1:
        _check_one_decimal_mark(column, numbers, decimal)
    if decimal is None and None not in numbers:
        _check_unambiguous(column, has_commas)
    return numbers


def _check_one_decimal_mark(
    column: Column, numbers: list[float | None], decimal: str | None
) -> None:
    """Raise if the cells that did not parse are all numbers with the other decimal mark."""
    other = "." if decimal == "," else ","
    pairs = zip(column.cells[0], numbers, strict=True)
    unparsed = [text for text, number in pairs if number is None]
    if all(parse_number(text, other) is not None for text in unparsed):
        raise ValueError(
            f"Found {unparsed[0]!r} in {locate_text(column, unparsed[0])}, whose other numbers "
            f"have {decimal!r} as the decimal mark; write them all one way."
        )


def _check_unambiguous(column: Column, has_commas: bool) -> None:
    """Raise for a mark such as that of 1,234, in a column whose decimal mark is unknown."""
    present = [text for text in column.cells[0] if not is_missing(text)]
    marked = [text for text in present if "," in text or "." in text]
    # A point in every number is taken to be a decimal point.
    if has_commas or 0 < len(marked) < len(present):
        raise AmbiguousCellError(
            f"In {marked[0]!r}, in {locate_text(column, marked[0])}, the mark could be for "
            "decimals or thousands",
            python_remedy="convert the column to numbers first",
            cli_remedy="pass --decimal with ',' or '.'",
        )


def require_parsed(column: Column, values: list[Any], kind: str) -> None:
    """Raise for the first cell that did not parse. `values` has None for those distinct cells."""
    texts, inverse = column.cells
    bad_rows = np.flatnonzero(np.array([value is None for value in values], bool)[inverse])
    if len(bad_rows):
        row = bad_rows[0]
        raise ValueError(
            f"Found {texts[inverse[row]]!r} in {column.place(row)}, which holds {kind}s; correct "
            "or empty that cell, or give the column another kind, such as category."
        )


def _check_percent_signs(column: Column, values: list[float | None]) -> None:
    """Raise for a number such as 15 in a column that has 12%."""
    texts = column.cells[0]
    if not any("%" in text for text in texts):
        return
    for text, value in zip(texts, values, strict=True):
        if "%" not in text and abs(value or 0) > 1:
            raise ValueError(
                f"Found {text!r} in {locate_text(column, text)}, among percentages; add its % sign."
            )


def as_numbers(column: Column) -> Floats:
    """Convert a column to floats, with NaN for missing values."""
    if column.values.dtype.kind in "fiub":
        numbers = column.values.astype(np.float64)
    else:
        values = parse_numbers(column)
        require_parsed(column, values, "number")
        _check_percent_signs(column, values)
        numbers = np.array(values, np.float64)[column.cells[1]]
    too_large = np.flatnonzero(np.abs(numbers) > MAX_VALUE)
    if len(too_large):
        raise ValueError(
            f"Found infinity, or a number beyond {MAX_VALUE:g}, in {column.place(too_large[0])}; "
            "replace it or leave the cell empty."
        )
    return numbers + 0.0  # Turns -0.0 into 0.0, so that equal values hash alike.
