"""Parsing numbers and missing values in text cells. An ambiguous cell is an error."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_VALUE, Floats, read_only
from nearkin._utils.messages import for_caller, option
from nearkin.tables.clock import (
    THREE_PARTS,
    TWO_PARTS,
    are_dotted_times,
    clock_clues,
    counts_minutes,
    parse_clock,
)
from nearkin.tables.table import Column, cached_per_column, shortened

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
_DASHES = "-\u2212\u2010\u2011\u2012\u2013\u2014\u2015\u02d7\u2796\ufe58\ufe63\uff0d"
# For str.translate. Locales that write from right to left put an invisible mark before the sign.
MINUS_SIGNS = str.maketrans(_DASHES, "-" * len(_DASHES), "\u200e\u200f\u061c")
_MAX_NUMBER_LENGTH = 63  # Longer text is not tried, which bounds the time that the patterns take.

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
    (?P<sign> [-+] )?
    \s* {_CURRENCY}? \s*
    (?P<inner> [-(] )?                                # $-40, $(40)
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
_SIMPLE_NUMBER = re.compile(
    r"""
    -? [0-9]+
    (?: \. [0-9]+ )?
    (?: [eE] [+-]? [0-9]+ )?
    """,
    re.VERBOSE,
)
# The shapes of the cells that are converted in bulk. Whether such a cell is a number, and with
# which decimal mark, does not depend on its digits.
_DECIMAL_SHAPE = re.compile(
    r"""
    [ ]* [-+\u2212]? [$€£]?
    [01]{1,30} (?: [.,] [01]{1,30} ){0,4}
    (?: [eE] [+-]? [01]{1,2} | % )? [ ]*
    """,
    re.VERBOSE,
)
_CLOCK_SHAPE = re.compile(r"[0-9]{1,2}:[01]1:[01]1(?:\.[01]+)?")
_BULK_SHAPE = re.compile(f"{_DECIMAL_SHAPE.pattern}|{_CLOCK_SHAPE.pattern}", re.VERBOSE)
_BULK_REPLACEMENTS = {**dict.fromkeys(" +$€£", ""), "\u2212": "-", "%": "e-2"}


class NumberStyle(NamedTuple):
    """How a fitted column wrote its numbers: its decimal mark, and the clues from `clock_clues`."""

    decimal: str | None = None
    clock_clues: list[str] | None = None  # None in format 1 models, where 14:30 is always hours.


_UNFITTED = NumberStyle(None, [])


def is_missing(text: str) -> bool:
    """Tell whether a cell in a column of numbers or dates marks a missing value."""
    return text.lower() in _MISSING_MARKERS or not text.strip(_DASHES)


def parse_number(text: str, decimal: str) -> float | None:
    """Parse a number with the given decimal mark, or return None.

    A percentage becomes a fraction, and a time becomes seconds, with 14:30 as hours and minutes.
    """
    if decimal == "." and _SIMPLE_NUMBER.fullmatch(text):
        return float(text)
    if ":" in text:
        return parse_clock(text)
    if not text.isascii():
        text = text.translate(MINUS_SIGNS)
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


def is_number(text: str) -> bool:
    """Tell whether a cell is a number with either decimal mark."""
    return any(parse_number(text, mark) is not None for mark in ".,")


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


def _decimal_mark(column: Column, fitted: str | None) -> tuple[str | None, dict[str, int]]:
    """Return the decimal mark, and how many distinct cells show each mark.

    The cells decide first, then a file's hint, then the fitted mark, and last the default hint.
    """
    texts = column.cells[0]
    decimal = column.hints.decimal
    if fitted and (decimal is None or column.hints.is_assumed):
        decimal = fitted
    has_commas = any("," in text for text in texts)
    mark_counts = count_decimal_marks(texts) if has_commas or decimal != "." else {}
    if mark_counts:
        decimal = max(mark_counts, key=lambda mark: (mark_counts[mark], mark))
    return decimal, mark_counts


def parse_numbers(column: Column, fitted_decimal: str | None = None) -> list[float | None]:
    """Parse each distinct cell: a number, NaN if it is missing, or None if it is not a number."""
    texts = column.cells[0]
    decimal, mark_counts = _decimal_mark(column, fitted_decimal)
    numbers = [np.nan if is_missing(text) else parse_number(text, decimal or ".") for text in texts]
    if len(mark_counts) > 1:
        _check_one_decimal_mark(column, numbers, decimal)
    if decimal is None and None not in numbers:
        _check_unambiguous(column)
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
            f"Found {shortened(unparsed[0])!r} in {locate_text(column, unparsed[0])}, whose other "
            f"numbers have {decimal!r} as the decimal mark; write them all one way."
        )


def _check_unambiguous(column: Column) -> None:
    """Raise for a mark such as that of 1,234, in a column whose decimal mark is unknown."""
    present = [text for text in column.cells[0] if not is_missing(text)]
    marked = [text for text in present if ("," in text or "." in text) and ":" not in text]
    # A point in every number is taken to be a decimal point.
    if any("," in text for text in marked) or 0 < len(marked) < len(present):
        remedy = for_caller(
            python="convert the column to numbers first",
            command_line=f"pass {option('decimal')} with ',' or '.'",
        )
        raise ValueError(
            f"In {marked[0]!r}, in {locate_text(column, marked[0])}, the mark could be for "
            f"decimals or thousands; {remedy}."
        )


def require_parsed(column: Column, values: list[Any], kind: str) -> None:
    """Raise for the first cell that did not parse. `values` has None for those distinct cells."""
    texts, inverse = column.cells
    bad_rows = np.flatnonzero(np.array([value is None for value in values], bool)[inverse])
    if len(bad_rows):
        row = bad_rows[0]
        raise ValueError(
            f"Found {shortened(texts[inverse[row]])!r} in {column.place(row)}, which holds "
            f"{kind}s; correct or empty that cell, or give the column another kind, such as with "
            f"{option('kinds', {column.name: 'category'})}."
        )


class Spellings(NamedTuple):
    """Example cells that show every way in which a column writes numbers."""

    examples: Column
    # The cells of a bucket differ from its example only in their digits.
    buckets: NDArray[np.integer[Any]]  # Each row's bucket.
    cell_of_bucket: NDArray[np.intp]  # Each bucket's index among `examples.cells`.
    counts: NDArray[Any]  # The rows that each of `examples.cells` stands for.
    is_bulk: NDArray[np.bool_] | None  # The rows that are converted in bulk.

    def by_row(self, by_cell: NDArray[Any]) -> NDArray[Any]:
        """Give each row the value of its example's cell."""
        return by_cell[self.cell_of_bucket][self.buckets]


def number_spellings(column: Column) -> Spellings:
    """Pick examples, so that a long column need not be parsed cell by cell.

    There is one for each shape that can be converted in bulk, and one for each other distinct cell.
    A short column is its own examples.
    """
    if column.arrow is None:
        texts, inverse = column.cells
        return Spellings(column, inverse, np.arange(len(texts)), np.bincount(inverse), None)
    return _bulk_spellings(column)


@cached_per_column
def _bulk_spellings(column: Column) -> Spellings:
    assert column.arrow is not None
    buckets = column.arrow.buckets(_BULK_SHAPE)
    order = np.argsort(buckets.first_rows)  # So that an error names the first bad cell.
    examples = column.take(buckets.first_rows[order])
    cell_of_bucket = examples.cells[1][np.argsort(order)]
    counts = np.bincount(cell_of_bucket, buckets.counts)
    return Spellings(examples, buckets.inverse, cell_of_bucket, counts, buckets.shape_rows())


def has_percent_signs(column: Column) -> bool:
    """Tell whether any cell has a % sign."""
    if column.dtype != object:
        return False
    examples = column if column.arrow is None else number_spellings(column).examples
    return any("%" in text for text in examples.cells[0])


def has_dotted_times(column: Column, is_expected: bool = False) -> bool:
    """Tell whether a column of text holds times such as 18.00.00."""
    if not any(text.count(".") == 2 for text in number_spellings(column).examples.cells[0]):
        return False
    return are_dotted_times([text for text in column.cells[0] if not is_missing(text)], is_expected)


def _with_colons(column: Column, style: NumberStyle) -> Column:
    """Rewrite a column of times such as 18.00.00 with colons. Any other passes through."""
    if not has_dotted_times(column, not THREE_PARTS.isdisjoint(style.clock_clues or [])):
        return column
    texts, inverse = column.cells
    times = ["" if is_missing(text) else text.replace(".", ":") for text in texts]
    return replace(column, data=np.array(times, object)[inverse])


def are_equal_numbers(column: Column, texts: Iterable[str]) -> list[bool]:
    """Mark the distinct cells that are the same number as one of `texts`, in any spelling."""

    def number(text: str, marks: str) -> float | None:
        found = (parse_number(text, mark) for mark in marks if ":" not in text)
        return next((one for one in found if one is not None), None)

    wanted = {number(text, ".,") for text in texts} - {None}
    decimal = _decimal_mark(column, None)[0] if wanted and column.dtype == object else "."
    marks = ",." if decimal == "," else ".,"
    return [bool(wanted) and number(text, marks) in wanted for text in column.cells[0]]


def number_style(column: Column) -> NumberStyle:
    """Return what a model must remember of a column, to read later cells alike."""
    if column.dtype != object:
        return _UNFITTED
    examples = number_spellings(_with_colons(column, _UNFITTED)).examples
    decimal, _ = _decimal_mark(examples, None)
    return NumberStyle(decimal, sorted(clock_clues(examples.cells[0])))


def _counts_minutes(column: Column, fitted: list[str] | None) -> bool:
    """Tell whether times such as 59:59 are minutes and seconds, or raise if that is ambiguous."""
    if fitted is None or not (clues := clock_clues(column.cells[0])):
        return False
    all_clues = {*fitted, *clues}
    is_minutes = counts_minutes(all_clues)
    if TWO_PARTS in fitted:
        was_minutes = bool(counts_minutes(fitted))
        # While all times had two parts, a wrong unit did no harm. Beside h:mm:ss it would.
        with_hours = [text for clue, text in clues.items() if clue in THREE_PARTS]
        if with_hours and THREE_PARTS.isdisjoint(fitted) and is_minutes != was_minutes:
            raise ValueError(
                f"Found {with_hours[0]!r} in {locate_text(column, with_hours[0])}, whose fitted "
                "times could be hours and minutes or minutes and seconds; write all of them as "
                "h:mm:ss, and fit again."
            )
        return was_minutes
    if TWO_PARTS in clues and is_minutes is None:
        text = clues[TWO_PARTS]
        raise ValueError(
            f"{text!r}, in {locate_text(column, text)}, could be hours and minutes or minutes and "
            "seconds; write it as h:mm:ss."
        )
    return bool(is_minutes)


def _check_percent_signs(column: Column, spellings: Spellings, numbers: Floats) -> None:
    """Raise for a number such as 15 in a column that has 12%."""
    is_bare = ["%" not in text for text in spellings.examples.cells[0]]
    if all(is_bare):
        return
    rows = np.flatnonzero(spellings.by_row(np.array(is_bare)) & (np.abs(numbers) > 1))
    if len(rows):
        (text,) = column.take(rows[:1]).cells[0]
        raise ValueError(
            f"Found {shortened(text)!r} in {column.place(rows[0])}, among percentages; add its % "
            "sign."
        )


def _bulk_replacements(examples: Column, decimal: str | None) -> dict[str, str]:
    """Return the replacements that let Arrow parse the cells that are converted in bulk."""
    marks = {".": "", ",": "."} if decimal == "," else {",": ""}
    characters = set("".join(filter(None, examples.values)))
    return {old: new for old, new in (marks | _BULK_REPLACEMENTS).items() if old in characters}


@cached_per_column
def _conversions(column: Column) -> dict[tuple[str | None, bool], Floats]:
    """Give a column's cache of converted numbers, by decimal mark and unit of time."""
    return {}


def _text_numbers(column: Column, style: NumberStyle) -> Floats:
    column = _with_colons(column, style)
    spellings = number_spellings(column)
    examples = spellings.examples
    decimal, _ = _decimal_mark(examples, style.decimal)
    is_minutes = _counts_minutes(examples, style.clock_clues)
    conversions = _conversions(column)
    if (decimal, is_minutes) in conversions:
        return conversions[decimal, is_minutes]

    values = parse_numbers(examples, style.decimal)
    require_parsed(examples, values, "number")
    if is_minutes:
        for at, text in enumerate(examples.cells[0]):
            if ":" in text:
                values[at] = parse_clock(text, is_minutes=True)
    if spellings.is_bulk is not None and spellings.is_bulk.all():
        numbers = np.empty(column.n_rows)
    else:
        numbers = spellings.by_row(np.array(values, np.float64))
    if column.arrow is not None and spellings.is_bulk is not None:
        replacements = _bulk_replacements(examples, decimal)
        is_clock = column.arrow.has_shape(_CLOCK_SHAPE)
        column.arrow.parse_floats(spellings.is_bulk & ~is_clock, replacements, numbers)
        column.arrow.parse_clocks(is_clock, numbers)
    _check_percent_signs(column, spellings, numbers)
    conversions[decimal, is_minutes] = _checked(column, numbers)
    return numbers


def _checked(column: Column, numbers: Floats) -> Floats:
    """Raise for a number that is too large, and turn -0.0 into 0.0 so that it hashes alike."""
    if len(numbers) == 1 and 0 < abs(numbers.item()) <= MAX_VALUE:  # A shortcut for one row.
        return read_only(numbers)
    is_too_large = np.abs(numbers) > MAX_VALUE
    if np.count_nonzero(is_too_large):
        place = column.place(int(is_too_large.argmax()))
        raise ValueError(
            f"Found infinity, or a number beyond {MAX_VALUE:g}, in {place}; "
            "replace it or leave the cell empty."
        )
    numbers += 0.0
    return read_only(numbers)


def as_numbers(column: Column, style: NumberStyle | None = None) -> Floats:
    """Convert a column to floats, with NaN for missing values. `style` is a fitted column's.

    The result is read-only, because it may be cached with the column.
    """
    kind = column.dtype.kind
    if kind in "iub":
        return read_only(column.values.astype(np.float64))
    if kind == "f":
        return _checked(column, column.values.astype(np.float64))
    return _text_numbers(column, style or _UNFITTED)
