"""Reading text whose cells are split by a delimiter or by spaces.

Arrow parses the rows in bulk. It can neither fill a short row nor report a stray quote, so the
first rows, and any block that has such a row, go through the ``csv`` module.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
from pyarrow import compute
from pyarrow import csv as arrow_csv

from nearkin._utils.messages import option
from nearkin.io.batches import Batch, check_cell_count
from nearkin.io.detect.delimiter import DELIMITER_LINE, Syntax, detect_syntax, split_at_spaces
from nearkin.io.detect.header import Record, is_value
from nearkin.io.detect.layout import Block, find_layout, read_head, table_batches
from nearkin.io.dialect import NO_QUOTE, SPACES, Dialect, FileFormat
from nearkin.io.source import Source
from nearkin.io.text import LineReader, open_lines

_MAX_CELL_LENGTH = 1 << 30  # The csv module's own limit, 131,072, would refuse long texts.
_PART_BYTES = 1 << 20  # What one of Arrow's threads parses.
_NO_RECORD = re.compile(r" *(?:```\w*)?[\r\n]*")  # An empty line, or the fence of a Markdown block.
_RULE = re.compile(r"(?=[-=:|+ ]*\r?$)(?=.*[-=]{3})[|+ ]*[-=:]+[|+ ]+[-=:].*\n?")  # |---|---|
_COUNTS_LINE = re.compile(r"[0-9]{1,12} ([0-9]{1,6})\s*")  # word2vec's numbers of rows and columns.


def _all_quotes_enclose_cells(data: bytes, delimiter: str, quote: str) -> bool:
    """Test quickly for the usual case, in which quotes alternately open and close cells."""
    codes = np.frombuffer(data, np.uint8)
    positions = np.flatnonzero(codes == ord(quote))
    # A doubled quote counts as one that closes and one that opens.
    is_boundary = np.zeros(256, bool)
    is_boundary[list(f"{delimiter}{quote}\r\n".encode())] = True
    before = codes.take(positions[0::2] - 1, mode="clip")
    after = codes.take(positions[1::2] + 1, mode="clip")
    return bool(
        len(before) == len(after) and is_boundary[before].all() and is_boundary[after].all()
    )


class _DelimitedParser:
    """Parses an open file from its current position, and counts the records.

    It belongs to one pass over the file.
    """

    def __init__(self, reader: LineReader, syntax: Syntax, source: str) -> None:
        self._reader = reader
        self._syntax = syntax
        self._delimiter = syntax.delimiter
        self._quote = syntax.quote
        self._source = source
        self._n_records = 0

    def head(self, preamble: re.Pattern[str]) -> list[Record]:
        """Read the first records. The first line counts as empty if it matches `preamble`."""
        lines = self._reader.lines()
        first = next(lines, "")
        return read_head(
            self._records(chain(["\n" if preamble.fullmatch(first) else first], lines))
        )

    def blocks(self, width: int, check_count: Callable[[int], None], kept: int) -> Iterator[Block]:
        """Read the records after the head, in blocks.

        Most records have `width` cells, of which the first `kept` are the table's. `check_count` is
        called with the number of records so far, before memory is spent on filling short ones.
        """
        for data in self._reader.blocks(self._quote):
            columns = self._parse_in_bulk(data, width)
            if columns is None:
                records = list(self._block_records(data.decode()))
                check_count(self._n_records)
                yield Block.of(records, kept)
                continue
            first = self._n_records + 1
            self._n_records += len(columns[0])
            check_count(self._n_records)
            yield Block(columns, np.arange(first, self._n_records + 1))

    def _block_records(self, text: str) -> Iterator[Record]:
        """Parse a block. If it ends inside a quoted cell, read on to the end of that record."""
        lines = io.StringIO(text, newline="")
        for record in self._records(chain(lines, self._reader.lines())):
            yield record
            if lines.tell() == len(text):
                return

    def _has_space_before_quote(self, text: str) -> bool:
        """Tell whether a space stands between a delimiter and a quote, as in ``1, "a, b"``."""
        if not self._quote or f" {self._quote}" not in text:
            return False
        ends = re.escape(self._delimiter) + r"\r\n"
        mark = re.escape(self._quote)
        cell_start = f"(?<![^{ends}])"
        opened = f"{mark}(?:[^{mark}]|{mark}{mark})*"
        unquoted = re.sub(cell_start + opened, "", text)
        # A line may end inside the cell.
        spaced = rf"{cell_start} +{opened}(?:{mark}(?![^{ends}])|\Z)"
        return re.search(spaced, unquoted) is not None

    def _records(self, lines: Iterable[str]) -> Iterator[Record]:
        lines = iter(lines)
        unescaped = self._syntax.unescaped
        for line in lines:
            self._n_records += 1
            # The reader takes further lines only while it is inside quotes.
            further = (unescaped(self._quote + one)[1:] for one in lines)
            reader = csv.reader(
                chain([unescaped(line)], further),
                delimiter=self._delimiter,
                quotechar=self._quote or None,
                quoting=csv.QUOTE_MINIMAL if self._quote else csv.QUOTE_NONE,
                skipinitialspace=self._has_space_before_quote(line),
                strict=True,
            )
            try:
                cells = next(reader)
            except csv.Error as error:
                raise ValueError(
                    f"Row {self._n_records} of {self._source} has a stray or unclosed quote "
                    f"({error}); correct it, or pass {option('quote')} none if quotes are part of "
                    "the text."
                ) from None
            yield (
                self._n_records,
                [] if _NO_RECORD.fullmatch(line) or _RULE.fullmatch(line) else cells,
            )

    def _has_standard_quoting(self, data: bytes) -> bool:
        """Tell whether Arrow reads a block's quotes as the ``csv`` module does."""
        if not self._quote or _all_quotes_enclose_cells(data, self._delimiter, self._quote):
            return True
        text = data.decode()
        if self._has_space_before_quote(text):
            return False
        return Syntax(self._delimiter, self._quote).is_regular(text)

    def _parse_in_bulk(self, data: bytes, width: int) -> list[pa.Array] | None:
        """Parse a block with Arrow. Give None if it needs the ``csv`` module instead."""
        if self._syntax.is_escaped:
            data = self._syntax.unescaped(data.decode()).encode()
        if not self._delimiter.isascii() or not self._has_standard_quoting(data):
            return None
        names = list(map(str, range(width)))
        is_quoted = bool(self._quote) and self._quote.encode() in data
        # Threads take parts of the block. A part must not end between a quoted CR and its LF.
        part_size = len(data) + 1 if is_quoted and b"\r" in data else _PART_BYTES
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(data),
                arrow_csv.ReadOptions(block_size=part_size, column_names=names),
                arrow_csv.ParseOptions(
                    delimiter=self._delimiter,
                    quote_char=self._quote or False,
                    newlines_in_values=is_quoted,
                    ignore_empty_lines=False,
                ),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        # In one column, Arrow does not tell a blank line from spaces or nothing in quotes.
        if width == 1 and compute.any(compute.equal(compute.ascii_trim(table[0], " "), "")).as_py():
            return None
        return table.columns


class _AlignedParser(_DelimitedParser):
    """Parses columns that are aligned by spaces."""

    def _records(self, lines: Iterable[str]) -> Iterator[Record]:
        for line in lines:
            self._n_records += 1
            line = self._syntax.unescaped(line)
            cells = [] if _RULE.fullmatch(line) else split_at_spaces(line, self._quote)
            # The mark of a comment is no cell. Before values alone, it is a word with its vector.
            if cells[:1] == ["#"] and not all(map(is_value, cells[1:])):
                cells = [f"# {cells[1]}", *cells[2:]]
            yield self._n_records, cells

    def _parse_in_bulk(self, data: bytes, width: int) -> list[pa.Array] | None:
        text = data.decode()
        if (self._quote and self._quote in text) or "#" in text:
            return None
        lines = pa.array(io.StringIO(text, newline=""), pa.string())
        rows = compute.ascii_split_whitespace(compute.ascii_trim_whitespace(lines))
        if (rows.value_lengths().to_numpy() != width).any() or width == 1:
            return None
        return [compute.list_element(rows, position) for position in range(width)]


def _refuse_short_rows(block: Block, width: int, source: str) -> None:
    """Refuse a short row of space-separated cells, as nothing shows which cell is missing."""
    row = compute.index(block.columns[width - 1], "").as_py() if len(block.columns) >= width else 0
    if 0 <= row < len(block.row_numbers):
        raise ValueError(
            f"Row {block.row_numbers[row]} of {source} has fewer than {width} cells between its "
            f"spaces; write NA for a missing value, or pass {option('delimiter')}."
        )


def _padding(head: list[Record], delimiter: str) -> str:
    """Give the mark that pads the ends of the lines, or nothing.

    A spreadsheet that opens a file at the wrong delimiter saves every line with equally many of
    its own, as in ``a;b,,`` above ``1,5;2,``.
    """
    for mark in {",", ";"} - {delimiter}:
        are_padded = [cells[-1].endswith(mark) for _, cells in head]
        counts = {"".join(cells).count(mark) for _, cells in head}
        if len(counts) == 1 and are_padded[0] and not all(are_padded):
            return mark
    return ""


def _read(
    source: Source,
    dialect: Dialect,
    expected: Collection[str],
    syntax: Syntax,
    preamble: re.Pattern[str],
) -> Iterator[Batch]:
    csv.field_size_limit(_MAX_CELL_LENGTH)
    dialect = dialect._replace(delimiter=syntax.delimiter)
    file_format = FileFormat("text", source.encoding, syntax.delimiter, syntax.quote)
    is_aligned = syntax.delimiter == SPACES
    parser_class = _AlignedParser if is_aligned else _DelimitedParser
    with open_lines(source) as reader:
        head = parser_class(reader, syntax, source.name).head(preamble)
    if padding := _padding(head, syntax.delimiter):
        head = [(number, [*cells[:-1], cells[-1].rstrip(padding)]) for number, cells in head]
    layout = find_layout(head, dialect, expected, source.name)
    width = Counter(len(cells) for _, cells in head).most_common(1)[0][0]
    check_count = partial(check_cell_count, source, n_columns=layout.width)
    check_count(len(head))
    if is_aligned:
        _refuse_short_rows(Block.of(layout.rows, layout.width), len(layout.kept), source.name)

    def read_rest() -> Iterator[Block]:
        with open_lines(source) as reader:
            parser = parser_class(reader, syntax, source.name)
            parser.head(preamble)
            for block in parser.blocks(width, check_count, layout.width):
                if is_aligned:
                    _refuse_short_rows(block, len(layout.kept), source.name)
                if padding and block.columns:
                    block.columns[-1] = compute.utf8_rtrim(block.columns[-1], padding)
                yield block

    yield from table_batches(layout, read_rest, file_format, dialect, source.name)


def read_delimited(source: Source, dialect: Dialect, expected: Collection[str]) -> Iterator[Batch]:
    """Read a CSV or TSV file, or columns that are aligned by spaces."""
    syntax = detect_syntax(source, dialect, expected)
    return _read(source, dialect, expected, syntax, DELIMITER_LINE)


def looks_like_word_vectors(lines: list[str]) -> bool:
    """Tell whether a line with two counts is followed by words, each with that many numbers."""
    counts = _COUNTS_LINE.fullmatch(lines[0]) if lines else None
    rows = (split_at_spaces(line, NO_QUOTE) for line in lines[1:] if line.strip())
    return bool(counts and int(counts[1]) > 1 and set(map(len, rows)) == {int(counts[1]) + 1})


def read_word_vectors(
    source: Source, dialect: Dialect, expected: Collection[str]
) -> Iterator[Batch]:
    """Read the text format of word2vec and fastText, as the columns word, x0, x1 and so on."""
    with source.open_text() as file:
        length = int(file.readline().split()[1])
    names = dialect.names or ("word", *(f"x{position}" for position in range(length)))
    dialect = dialect._replace(header=False, names=names)
    for batch in _read(source, dialect, expected, Syntax(SPACES, NO_QUOTE), _COUNTS_LINE):
        yield batch._replace(identifier=names[0])
