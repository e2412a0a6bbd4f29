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

DELIMITER_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n?', re.IGNORECASE)  # Excel's.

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
    return [plain or quoted.replace(2 * quote, quote) for quoted, plain in pairs]


def _even_delimiters(lines: list[str]) -> list[str]:
    """Give the delimiters that split the first row like all the others.

    The sniffer favours many cells, so it would split at the commas inside cells and leave the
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
    """Leave out comments, empty lines, and what stands above an early one, as a title may."""
    gaps = [at for at, line in enumerate(lines[: min(10, len(lines) // 2)]) if not line.strip()]
    lines = lines[max(gaps, default=0) :]
    return [line for line in lines if line.strip() and not line.startswith("#")]


def _is_aligned(lines: list[str], sniffed: str, quote: str, expected: Collection[str]) -> bool:
    """Tell whether spaces divide the lines into equally many cells, with numbers or names."""
    lines = _below_titles(lines)
    rows = [split_at_spaces(line, quote) for line in lines]
    if not rows:
        return False
    width, count = Counter(map(len, reversed(rows))).most_common(1)[0]
    if width < 2 or count < 0.8 * (len(rows) - 1):
        return False
    if sniffed == "\t":
        # Tabs alone are the delimiter, unless several spaces, or more tabs in some rows, pad cells.
        n_padded = sum(bool(re.search(r"\S  +\S", line)) for line in lines)
        n_tabs = {line.rstrip("\r\n").count("\t") for line in lines}
        has_extra_tabs = count == len(rows) and len(n_tabs) > 1 and min(n_tabs) >= width - 1
        if len(rows[0]) != width or not (has_extra_tabs or 2 * n_padded > len(lines)):
            return False
    elif sniffed:
        unquoted = re.sub('"[^"]*"', "", "\n".join(lines)).split()
        if any(sniffed in word and not is_value(word) for word in unquoted):
            return False
    keys = set(map(name_key, expected))
    if count == len(rows) > 2 and keys and keys <= set(map(name_key, rows[0])):
        return True
    body = [row for row in rows[1:] if len(row) == width] or rows
    n_values = [sum(map(is_value, column)) for column in zip(*body, strict=False)]
    # Under one word, cells such as "31 Dec 2024" are one column.
    has_one_name = len(rows[0]) == 1 and len(rows) > 1 and all(map(is_value, rows[1][:1]))
    is_sentence = len(rows[0]) == 1 and not all(map(is_value, body[0]))
    return 2 * max(n_values) > len(body) and not has_one_name and not is_sentence


def _fits_remembered(lines: list[str], dialect: Dialect, expected: Collection[str]) -> bool:
    """Tell whether an earlier file's delimiter gives the expected names, or as many columns."""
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
    """Tell whether quotes would join lines that each have all their tabs."""
    lines = [line for line in re.split("[\r\n]+", text) if line]
    n_tabs = {line.count("\t") for line in lines}
    if len(n_tabs) > 1 or n_tabs == {0} or '"' not in text:
        return False
    return sum(1 for _ in csv.reader(lines, delimiter="\t")) < len(lines)


def _tab_quote(source: Source, dialect: Dialect) -> str:
    """Many TSV files have no quoting, so any quote that breaks its rules makes all of them text."""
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


def sniff(source: Source, dialect: Dialect, expected: Collection[str]) -> tuple[str, str]:
    """Give the delimiter and the quote, unless the user has."""
    with source.open_text() as file:
        lines = file.readlines(_SAMPLE_CHARACTERS)
        lines += [line for _ in range(3 - len(lines)) if (line := file.readline())]
    sample = "".join(lines)
    if "\0" in sample:
        raise ValueError(
            f"{source.name} holds NUL bytes, so it is not a table in text; save it as CSV."
        )
    delimiter = dialect.delimiter
    if delimiter is None and lines and (declared := DELIMITER_LINE.fullmatch(lines[0])):
        delimiter = declared[1]
    if delimiter is None and source.suffix in (".tsv", ".tab") and "\t" in sample:
        delimiter = "\t"
    remembered = dialect.remembered
    if delimiter is None and remembered.delimiter and _fits_remembered(lines, dialect, expected):
        delimiter = remembered.delimiter

    masked = [_LIST.sub("0", line) for line in lines]  # The commas of a vector are no delimiter.
    masked = [_LONG_WORD.sub(r"\1", line) for line in masked]  # The sniffer is quadratic in those.
    candidates = [delimiter] if delimiter else _even_delimiters(masked)
    candidates = candidates or _even_delimiters(_below_titles(masked)) or _DELIMITERS
    sniffed = clevercsv.Detector().detect("".join(masked), candidates, method="consistency")
    if delimiter is None:
        delimiter = sniffed.delimiter if sniffed else ""
        if source.suffix != ".tsv" and _is_aligned(
            lines, delimiter, dialect.quote or '"', expected
        ):
            delimiter = SPACES
        delimiter = delimiter or ("\t" if source.suffix == ".tsv" else ",")

    if dialect.quote is not None:
        return delimiter, dialect.quote
    # An apostrophe that opens a cell, as in '007 or '90s, is no quote unless it closes it too.
    is_single = "'" in (sniffed and sniffed.quotechar, remembered.quote) and '"' not in sample
    if is_single and "'" in sample and has_regular_quotes(sample, delimiter, "'"):
        return delimiter, "'"
    return delimiter, _tab_quote(source, dialect) if delimiter == "\t" else '"'
