"""Choosing the delimiter and the quote of a text file."""

import csv
import re
from collections import Counter
from collections.abc import Collection

import clevercsv
import pyarrow as pa
from pyarrow import compute

from nearkin.io.detect.header import MAX_TITLE_ROWS, is_value
from nearkin.io.dialect import NO_QUOTE, SPACES, Dialect
from nearkin.io.source import Source
from nearkin.io.text import open_lines
from nearkin.tables.table import name_key

DELIMITER_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n?', re.IGNORECASE)  # Excel's sep=; line.

_DELIMITERS = [",", ";", "\t", "|"]
_SAMPLE_CHARACTERS = 1 << 14
_LIST = re.compile(r"\[[-+.,0-9eE ]+\]|\{[-+.,0-9eE ]+\}")
_LONG_WORD = re.compile(r"""([^\s,;|'"]{32})[^\s,;|'"]+""")


def has_regular_quotes(text: str, delimiter: str, quote: str) -> bool:
    """Tell whether each cell that opens with the quote also closes with it."""
    if not quote or quote not in text:
        return True
    mark = rf"\x{{{ord(quote):x}}}"
    ends = rf"\x{{{ord(delimiter):x}}}\r\n"
    cell = f"(?:{mark}(?:[^{mark}]|{mark}{mark})*{mark}|[^{mark}{ends}][^{ends}]*)?"
    return compute.match_substring_regex(pa.scalar(text), f"^{cell}(?:[{ends}]{cell})*$").as_py()


def split_at_spaces(line: str, quote: str) -> list[str]:
    """Split a line at runs of spaces and tabs that are outside quotes."""
    if not quote or quote not in line:
        return re.findall(r"\S+", line, re.ASCII)
    mark = re.escape(quote)
    pattern = rf"{mark}((?:[^{mark}]|{mark}{mark})*){mark}(?!\S)|(\S+)"
    pairs = re.findall(pattern, line, re.ASCII)
    return [unquoted or quoted.replace(2 * quote, quote) for quoted, unquoted in pairs]


def _even_delimiters(lines: list[str]) -> list[str]:
    """Give the delimiters that split the first row like all the others.

    CleverCSV favours many cells, so it would split at the commas inside cells and leave the
    header as a title.
    """
    even = []
    for delimiter in _DELIMITERS:
        widths = [len(row) for row in csv.reader(lines, delimiter=delimiter) if row]
        # The sample may end inside the last row.
        if len(widths) > 2 and set(widths[:-1]) == {widths[0]} != {1}:
            even.append(delimiter)
    return even


def _below_titles(lines: list[str]) -> list[str]:
    """Leave out comments, empty lines, and any title above an empty line near the top."""
    gaps = [at for at, line in enumerate(lines[: min(10, len(lines) // 2)]) if not line.strip()]
    lines = lines[max(gaps, default=0) :]
    return [line for line in lines if line.strip() and not line.startswith("#")]


def _tabs_are_padding(lines: list[str], rows: list[list[str]], width: int) -> bool:
    """Tell whether tabs only align the cells. `rows` are the `lines`, split at any white space.

    The signs of that are runs of spaces in most lines, or more tabs in some lines than in others.
    """
    if len(rows[0]) != width:
        return False
    n_padded = sum(bool(re.search(r"\S  +\S", line)) for line in lines)
    n_tabs = {line.rstrip("\r\n").count("\t") for line in lines}
    is_even = all(len(row) == width for row in rows)
    return 2 * n_padded > len(lines) or (is_even and len(n_tabs) > 1 and min(n_tabs) >= width - 1)


def _is_only_in_values(lines: list[str], mark: str) -> bool:
    """Tell whether, outside quotes, a mark occurs only inside values such as 1,5."""
    words = re.sub('"[^"]*"', "", "\n".join(lines)).split()
    return all(is_value(word) for word in words if mark in word)


def _has_column_of_values(rows: list[list[str]], width: int) -> bool:
    """Tell whether one of the columns holds mostly values, and is not part of a longer cell."""
    body = [row for row in rows[1:] if len(row) == width] or rows
    if len(rows[0]) == 1:
        # Under a single name, "31 Dec 2024" is one cell, and so is a sentence with a number in it.
        starts_with_value = len(rows) > 1 and all(map(is_value, rows[1][:1]))
        if starts_with_value or not all(map(is_value, body[0])):
            return False
    n_values = [sum(map(is_value, column)) for column in zip(*body, strict=False)]
    return 2 * max(n_values) > len(body)


def _is_aligned(lines: list[str], sniffed: str, quote: str, expected: Collection[str]) -> bool:
    """Tell whether the columns are separated by runs of spaces, and not by `sniffed`.

    Most lines must split into equally many cells, under the `expected` names or with a column of
    values. Otherwise they could be sentences.
    """
    lines = _below_titles(lines)
    rows = [split_at_spaces(line, quote) for line in lines]
    if not rows:
        return False
    width, count = Counter(map(len, reversed(rows))).most_common(1)[0]
    if width < 2 or count < 0.8 * (len(rows) - 1):
        return False
    if sniffed == "\t" and not _tabs_are_padding(lines, rows, width):
        return False
    if sniffed not in ("", "\t") and not _is_only_in_values(lines, sniffed):
        return False
    keys = set(map(name_key, expected))
    if count == len(rows) > 2 and keys and keys <= set(map(name_key, rows[0])):
        return True
    return _has_column_of_values(rows, width)


def _fits_remembered(lines: list[str], dialect: Dialect, expected: Collection[str]) -> bool:
    """Tell whether an earlier file's delimiter gives the expected names, or its column count."""
    remembered = dialect.remembered
    quote = remembered.quote or '"'
    lines = [line for line in lines[:MAX_TITLE_ROWS] if line.strip()]
    if remembered.delimiter == SPACES:
        rows = [split_at_spaces(line, quote) for line in lines]
    else:
        rows = list(csv.reader(lines, delimiter=remembered.delimiter or ",", quotechar=quote))
    keys = set(map(name_key, expected))
    if keys and any(keys <= set(map(name_key, row)) for row in rows):
        return True
    others = set(_DELIMITERS) - {remembered.delimiter}
    return all(
        remembered.names_for(len(row))
        and not any(others & set(cell) and not is_value(cell.strip()) for cell in row)
        for row in rows
    )


def _joins_rows(text: str) -> bool:
    """Tell whether reading quotes would join lines, although each line is a whole row."""
    lines = [line for line in re.split("[\r\n]+", text) if line]
    n_tabs = {line.count("\t") for line in lines}
    if len(n_tabs) > 1 or n_tabs == {0} or '"' not in text:
        return False
    return sum(1 for _ in csv.reader(lines, delimiter="\t")) < len(lines)


def _tab_quote(source: Source, dialect: Dialect) -> str:
    """Give the quote of a tab-separated file, for which the whole file is read.

    Many such files have no quoting. So if any quote breaks the rules of CSV, all quotes are taken
    as text.
    """
    is_quoting_needed = False
    with open_lines(source) as reader:
        for block in reader.blocks('"'):
            if b'"' not in block:
                continue
            text = block.decode()
            if not has_regular_quotes(text, "\t", '"') or _joins_rows(text):
                return NO_QUOTE
            is_quoting_needed |= bool(re.search(r'(?m)(?:^|\t)"(?:[^"\t\n]*[\t\n]|[^"]+"")', text))
            is_quoting_needed |= text.startswith('"') or '"""' in text
    if dialect.remembered.quote == NO_QUOTE and not is_quoting_needed:
        return NO_QUOTE
    return '"'


def _first_lines(source: Source) -> list[str]:
    """Read a sample of the file, of three lines at least. Refuse a binary file."""
    with source.open_text() as file:
        lines = file.readlines(_SAMPLE_CHARACTERS)
        lines += [line for _ in range(3 - len(lines)) if (line := file.readline())]
    if any("\0" in line for line in lines):
        raise ValueError(
            f"{source.name} holds NUL bytes, so it is not a table in text; save it as CSV."
        )
    return lines


def _known_delimiter(
    source: Source, lines: list[str], dialect: Dialect, expected: Collection[str]
) -> str | None:
    """Give the delimiter that the user, the file, its suffix or an earlier file states, if any."""
    if dialect.delimiter is not None:
        return dialect.delimiter
    if lines and (declared := DELIMITER_LINE.fullmatch(lines[0])):
        return declared[1]
    if source.suffix in (".tsv", ".tab") and any("\t" in line for line in lines):
        return "\t"
    if dialect.remembered.delimiter and _fits_remembered(lines, dialect, expected):
        return dialect.remembered.delimiter
    return None


def _sniff(lines: list[str], known_delimiter: str | None) -> tuple[str, str]:
    """Ask CleverCSV for the delimiter and the quote. Each is empty if it finds none."""
    lines = [_LIST.sub("0", line) for line in lines]  # The commas of a vector are no delimiter.
    lines = [_LONG_WORD.sub(r"\1", line) for line in lines]  # It takes quadratic time on those.
    if known_delimiter:
        candidates = [known_delimiter]
    else:
        candidates = _even_delimiters(lines) or _even_delimiters(_below_titles(lines))
    found = clevercsv.Detector().detect(
        "".join(lines), candidates or _DELIMITERS, method="consistency"
    )
    return (found.delimiter, found.quotechar) if found else ("", "")


def _guessed_delimiter(
    source: Source, lines: list[str], sniffed: str, dialect: Dialect, expected: Collection[str]
) -> str:
    """Choose between CleverCSV's delimiter, runs of spaces, and the usual one for the suffix."""
    if source.suffix == ".tsv":
        return sniffed or "\t"
    if _is_aligned(lines, sniffed, dialect.quote or '"', expected):
        return SPACES
    return sniffed or ","


def _guessed_quote(
    source: Source, sample: str, delimiter: str, sniffed: str, dialect: Dialect
) -> str:
    """Choose between the double quote, the apostrophe, and no quoting at all."""
    may_be_apostrophe = "'" in (sniffed, dialect.remembered.quote) and '"' not in sample
    # An apostrophe that opens a cell, as in '007 or '90s, is no quote unless it closes it too.
    if may_be_apostrophe and "'" in sample and has_regular_quotes(sample, delimiter, "'"):
        return "'"
    return _tab_quote(source, dialect) if delimiter == "\t" else '"'


def detect_delimiter_and_quote(
    source: Source, dialect: Dialect, expected: Collection[str]
) -> tuple[str, str]:
    """Give the delimiter and the quote. The user's own choice of either is kept."""
    lines = _first_lines(source)
    delimiter = _known_delimiter(source, lines, dialect, expected)
    sniffed_delimiter, sniffed_quote = _sniff(lines, delimiter)
    if delimiter is None:
        delimiter = _guessed_delimiter(source, lines, sniffed_delimiter, dialect, expected)
    if dialect.quote is not None:
        return delimiter, dialect.quote
    return delimiter, _guessed_quote(source, "".join(lines), delimiter, sniffed_quote, dialect)
