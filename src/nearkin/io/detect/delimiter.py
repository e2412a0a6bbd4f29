"""Choosing the delimiter and the quoting of a text file."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import pyarrow as pa
from pyarrow import compute

from nearkin._utils.messages import option
from nearkin.io.detect.header import MAX_TITLE_ROWS, is_value
from nearkin.io.dialect import NO_QUOTE, SPACES, Dialect
from nearkin.io.source import Source
from nearkin.io.text import open_lines
from nearkin.tables.table import name_key

DELIMITER_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n?', re.IGNORECASE)  # Excel's sep=; line.

_DELIMITERS = ["\t", "\x01", ",", ";", "|"]  # The first wins a tie. Hive writes \x01.
_SAMPLE_CHARACTERS = 1 << 14
# Text whose marks split nothing: a vector, or a cell in quotes.
_ENCLOSED = re.compile(
    r"""
    \[ [-+.,0-9eE ]+ \] | \{ [-+.,0-9eE ]+ \}
    | (?<! [^\s\x01,;|] ) (?: " (?: \\"(?=[^\s\x01,;|]) | [^"] | "" )*+ " | ' [^'\r\n]*+ ' )
      (?! [^\s\x01,;|] )
    """,
    re.VERBOSE,
)
_INNER_MARK = re.compile(r"[\t\x01;|]|,(?! )")  # A comma before a space is usual in text.


class Syntax(NamedTuple):
    """How the lines of a text file are split into cells."""

    delimiter: str
    quote: str
    is_escaped: bool = False  # Whether a quote inside quotes follows a backslash.

    def is_regular(self, text: str) -> bool:
        """Tell whether each cell that opens with the quote also closes with it."""
        if not self.quote or self.quote not in text:
            return True
        mark = rf"\x{{{ord(self.quote):x}}}"
        ends = rf"\x{{{ord(self.delimiter):x}}}\r\n"
        inside = rf"[^{mark}\\]|\\(?s:.)" if self.is_escaped else f"[^{mark}]|{mark}{mark}"
        cell = f"(?:{mark}(?:{inside})*{mark}|[^{mark}{ends}][^{ends}]*)?"
        pattern = f"^{cell}(?:[{ends}]{cell})*$"
        return compute.match_substring_regex(pa.scalar(text), pattern).as_py()

    def unescaped(self, text: str) -> str:
        """Rewrite the escapes in quoted cells as CSV has them. The last cell may be unclosed."""
        if not self.is_escaped or "\\" not in text:
            return text
        mark, ends = re.escape(self.quote), re.escape(self.delimiter)
        escape = re.compile(rf"\\(\\)|\\({mark})")
        cell = rf"(?s)(?<![^{ends}\r\n]){mark}(?:[^{mark}\\]|\\.)*+"
        return re.sub(cell, lambda found: escape.sub(r"\1\2\2", found[0]), text)


def split_at_spaces(line: str, quote: str) -> list[str]:
    """Split a line at runs of spaces and tabs that are outside quotes."""
    if not quote or quote not in line:
        return re.findall(r"\S+", line, re.ASCII)
    mark = re.escape(quote)
    pattern = rf"{mark}((?:[^{mark}]|{mark}{mark})*){mark}(?!\S)|(\S+)"
    pairs = re.findall(pattern, line, re.ASCII)
    return [unquoted or quoted.replace(2 * quote, quote) for quoted, unquoted in pairs]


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
            if not Syntax("\t", '"').is_regular(text) or _joins_rows(text):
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
            f"{source.name} holds NUL bytes, so it is not a table in a known format; if it is "
            f"text, pass {option('encoding')}, such as utf-16-le."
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


def _splits_evenly(lines: list[str], delimiter: str) -> bool:
    """Tell whether a delimiter splits the first line like all the others."""
    counts = [line.count(delimiter) for line in lines if line.strip()]
    return len(counts) > 2 and set(counts[:-1]) == {counts[0]} != {0}  # The last may be cut off.


def _consistency(lines: list[str], delimiter: str) -> float:
    """Score a delimiter from 0 to 1, by how alike the rows are, and how clean the cells.

    A clean cell is a value, or has no other delimiter in it. This follows the data consistency
    measure of van den Burg, Nazábal and Sutton (2019).
    """
    rows = [line.split(delimiter) for line in lines if delimiter in line]
    if 2 * len(rows) < len(lines) or not rows:
        return 0.0
    n_alike = max(Counter(map(len, rows)).values())
    cells = [cell.strip(" ") for row in rows for cell in row if cell]
    n_clean = sum(not _INNER_MARK.search(cell) or is_value(cell) for cell in cells)
    return n_alike / len(lines) * (n_clean + 0.5) / (len(cells) + 1)


def _sniff(lines: list[str]) -> str:
    """Give the most consistent of the usual delimiters, or nothing if none splits most lines."""
    lines = re.split(r"\r\n?|\n", _ENCLOSED.sub("0", "".join(lines)).rstrip("\r\n"))
    table = _below_titles(lines)
    # A mark that is frequent inside cells may score well, but it does not split the header.
    candidates = [one for one in _DELIMITERS if _splits_evenly(lines, one)]
    candidates = candidates or [one for one in _DELIMITERS if _splits_evenly(table, one)]
    # The later lines are the likeliest to be the table's.
    table = table[min(len(table) // 3, MAX_TITLE_ROWS) :] if len(table) > 3 else table
    scores = {one: _consistency(table, one) for one in candidates or _DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] else ""


def _guessed_delimiter(
    source: Source, lines: list[str], dialect: Dialect, expected: Collection[str]
) -> str:
    """Choose between the sniffed delimiter, runs of spaces, and the usual one for the suffix."""
    sniffed = _sniff(lines)
    if source.suffix == ".tsv":
        return sniffed or "\t"
    if _is_aligned(lines, sniffed, dialect.quote or '"', expected):
        return SPACES
    return sniffed or ","


def _is_quoted_by_apostrophes(sample: str, delimiter: str) -> bool:
    """Tell whether apostrophes enclose cells. One that only opens a cell, as in '007, is text."""
    ends = re.escape(delimiter) + r"\r\n"
    if '"' in sample or not re.search(rf"(?<![^{ends}]) *'[^'\r\n]*'(?![^{ends}])", sample):
        return False
    return any(Syntax(delimiter, "'", escaped).is_regular(sample) for escaped in (False, True))


def _has_escapes(source: Source, standard: Syntax) -> bool:
    """Tell whether backslashes escape quotes, as Spark and R write.

    The first block that has a backslash before a quote decides, wherever in the file it is.
    """
    with open_lines(source) as reader:
        escape = f"\\{standard.quote}".encode()
        blocks = (block for block in reader.blocks(standard.quote) if b"\\" in block)
        text = next((block for block in blocks if escape in block), b"").decode()
    escaped = standard._replace(is_escaped=True)
    if standard.is_regular(text):
        return bool(text) and escaped.is_regular(text)
    return escaped.is_regular(text) or escaped.is_regular(text + standard.quote)  # It may be cut.


def detect_syntax(source: Source, dialect: Dialect, expected: Collection[str]) -> Syntax:
    """Give the delimiter and the quoting. The user's own choice of either is kept."""
    lines = _first_lines(source)
    delimiter = _known_delimiter(source, lines, dialect, expected)
    delimiter = delimiter or _guessed_delimiter(source, lines, dialect, expected)
    quote = dialect.quote
    if quote is None:
        quote = "'" if _is_quoted_by_apostrophes("".join(lines), delimiter) else '"'
    syntax = Syntax(delimiter, quote)
    if quote and _has_escapes(source, syntax):
        return syntax._replace(is_escaped=True)
    if dialect.quote is None and syntax == Syntax("\t", '"'):
        return Syntax(delimiter, _tab_quote(source, dialect))
    return syntax
