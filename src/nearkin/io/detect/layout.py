"""Finding the table among the records of a sheet or a text file, and extracting its rows.

A record is a row as the file has it: a title, the header, or data. The first records are the head,
from which the layout is found.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from nearkin._utils.messages import option
from nearkin.io.batches import Batch
from nearkin.io.cell_values import ArrowColumn
from nearkin.io.detect.decimals_and_dates import find_notation
from nearkin.io.detect.header import MAX_TITLE_ROWS, Record, find_header
from nearkin.io.dialect import SPACES, Dialect, FileFormat
from nearkin.tables.cells import MINUS_SIGNS
from nearkin.tables.table import ParseHints, name_key, shortened

# The head of a file, in which the layout is found, ends at either of these sizes.
_HEAD_RECORDS = 1000
_HEAD_CELLS = 100_000
_PADDING = " \t\r\n\xa0\ufeff"
_FRACTION = re.compile(r"\s*-?[0-9]*\.[0-9]+")

_log = logging.getLogger(__name__)


def _truncated(cells: list[str], width: int) -> list[str]:
    """Keep `width` cells, and then the first filled cell beyond them, for an error to quote."""
    if len(cells) <= width:
        return cells
    return [*cells[:width], next((cell for cell in cells[width:] if cell.strip(_PADDING)), "")]


class Block(NamedTuple):
    """Consecutive records, stored as one Arrow array of text for each position in a record."""

    columns: list[ArrowColumn]
    row_numbers: NDArray[np.int64]
    lengths: NDArray[np.int64] | None = None  # Cells in each record; None if all are full.

    @classmethod
    def of(cls, records: list[Record], width: int) -> "Block":
        """Gather the records that have any cell. A short one is padded with empty cells.

        A long one is truncated, so that it does not widen all the others.
        """
        records = [(number, _truncated(cells, width)) for number, cells in records if cells]
        columns = zip_longest(*(cells for _, cells in records), fillvalue="")
        row_numbers = np.array([number for number, _ in records], np.int64)
        lengths = np.array([len(cells) for _, cells in records], np.int64)
        return cls([pa.array(cells, pa.string()) for cells in columns], row_numbers, lengths)

    def is_shorter(self, width: int) -> NDArray[np.bool_]:
        """Mark the records that have fewer than `width` cells."""
        if self.lengths is None:
            return np.full(len(self.row_numbers), len(self.columns) < width)
        return self.lengths < width


class Layout(NamedTuple):
    """Where the table is among the records."""

    n_titles: int  # The records above the header, or above the data if there is no header.
    header: list[str] | None  # With a cell for each position in a record.
    kept: list[int]  # The positions in a record that are columns of the table.
    names: list[str]
    has_names: bool  # If not, the names are x0, x1 and so on.
    rows: list[Record]  # The first rows of data.
    lower_header: range = range(0)  # The numbers of a header's rows below its first.

    @property
    def width(self) -> int:
        """The number of positions up to the last column."""
        return self.kept[-1] + 1


def read_head(records: Iterable[Record]) -> list[Record]:
    """Take the head of a file: its first records that are not empty."""
    head: list[Record] = []
    n_cells = 0
    for number, cells in records:
        # A lone pair of quotes is how a missing value is written in a table of one column.
        if "".join(cells).strip() or (head and cells == [""]):
            head.append((number, cells))
            n_cells += len(cells)
        if len(head) >= _HEAD_RECORDS or (n_cells >= _HEAD_CELLS and len(head) > MAX_TITLE_ROWS):
            break
    return head


def _has_row_names(header: list[str], rows: list[Record]) -> bool:
    """Tell whether each row starts with a unique name that has no header cell, as R writes."""
    return (
        len(rows) > 1
        and all(len(cells) == len(header) + 1 and cells[0].strip() for _, cells in rows)
        and all(cells[-1].strip() for _, cells in rows)
        and len({cells[0] for _, cells in rows}) == len(rows)
        and not all(_FRACTION.fullmatch(cells[0]) for _, cells in rows)
    )


def _filled_positions(rows: list[Record]) -> set[int]:
    return {at for _, cells in rows for at, cell in enumerate(cells) if cell.strip()}


def _layout_without_header(n_titles: int, rows: list[Record], dialect: Dialect) -> Layout:
    """Name the columns as the user or an earlier file did, or else x0, x1 and so on."""
    filled = _filled_positions(rows)
    # The first row sets the width, so that a longer one is an error.
    width = max(len(cells) for _, cells in rows[: max(1, len(rows) // 2)])
    known = dialect.remembered
    if dialect.names is not None:
        known = FileFormat(names=dialect.names)
    kept = list(range(width))
    if not known.names_for(width):  # Otherwise an empty column at either end is a column of gaps.
        kept = kept[min(filled) : max(filled) + 1]
    if names := known.names_for(len(kept)):
        return Layout(n_titles, None, kept, list(names), True, rows)
    names = tuple(f"x{position}" for position in range(len(kept)))
    return Layout(n_titles, None, kept, list(names), False, rows)


def _joined_names(upper: list[str], lower: list[str]) -> list[str]:
    """Add the labels of a header's next row to the names that stand over several columns.

    Such a name is repeated, or is followed by empty cells.
    """
    pairs = list(zip_longest(upper, (cell.strip() for cell in lower), fillvalue=""))
    tops = [name for name, _ in pairs]
    for position in range(1, len(tops)):
        tops[position] = tops[position] or tops[position - 1]
    names = [name if any(pair) else "" for name, pair in zip(tops, pairs, strict=True)]
    counts = Counter(names)
    return [
        " - ".join(filter(None, [name, label])) if counts[name] > 1 or not name else name
        for name, (_, label) in zip(names, pairs, strict=True)
    ]


def find_layout(
    head: list[Record], dialect: Dialect, expected: Collection[str], source: str
) -> Layout:
    """Find the header and the columns. A column with no name and no cells is left out."""
    if not head:
        raise ValueError(f"{source} is empty.")
    position, n_header_rows = find_header(head, dialect, expected, source)
    if not n_header_rows:
        return _layout_without_header(position, head[position:], dialect)
    first_number, cells = head[position]
    lower_header = range(first_number + 1, first_number + n_header_rows)
    header = labels = [cell.strip() for cell in cells]
    rows = [record for record in head if record[0] >= lower_header.stop]
    for number, cells in head:
        if number in lower_header:
            labels = _joined_names(labels, cells)
    if _has_row_names(header, rows):
        header, labels = ["", *header], ["", *labels]
    header = header + [""] * (len(labels) - len(header))
    filled = _filled_positions(rows)
    kept = [at for at, name in enumerate(labels) if name or at in filled]
    names = [labels[at] or f"unnamed {count}" for count, at in enumerate(kept, 1)]
    # NumPy writes its header as a comment, but "# of rooms" is a name.
    uncommented = names[0].removeprefix("# ")
    if dialect.delimiter == SPACES or name_key(uncommented) in map(name_key, expected):
        names[0] = uncommented
    if len(set(names)) < len(names) and dialect.names is None:
        twice = next(name for name, count in Counter(names).items() if count > 1)
        raise ValueError(
            f"{source} has two columns named {shortened(twice)!r}; rename or delete one, or pass "
            f"{option('header', False)} if row {first_number} is data, or {option('header_rows')} "
            "if the header has several rows."
        )
    return Layout(position, header, kept, names, True, rows, lower_header)


def _rows_equal_to(columns: list[ArrowColumn], cells: list[str]) -> NDArray[np.bool_]:
    """Mark the rows that hold these cells, apart from padding and a byte order mark."""
    is_equal = np.ones(len(columns[0]), bool)
    for column, cell in zip(columns, cells, strict=True):
        trimmed = compute.utf8_trim(column, _PADDING)
        is_equal &= compute.equal(trimmed, cell).to_numpy(zero_copy_only=False)
        if not is_equal.any():
            break
    return is_equal


def _table_columns(block: Block, layout: Layout, source: str) -> list[ArrowColumn]:
    """Select the table's columns, and raise for a filled cell outside them."""
    kept = set(layout.kept)
    extras = []
    for position, column in enumerate(block.columns):
        if position not in kept and not (is_empty := _rows_equal_to([column], [""])).all():
            row = int(np.argmin(is_empty))
            extras.append((block.row_numbers[row], column[row].as_py()))
    if extras:
        number, cell = min(extras, key=lambda extra: extra[0])
        owner = "the header has" if layout.header else "the first rows have"
        raise ValueError(
            f"Row {number} of {source} has {shortened(cell)!r} where {owner} no column; a cell "
            "that holds the delimiter needs quotes around it."
        )
    empty = pa.repeat("", len(block.row_numbers))
    return [block.columns[at] if at < len(block.columns) else empty for at in layout.kept]


def _with_notation(
    file_format: FileFormat, rows: list[Record], rest: Iterable[Block], dialect: Dialect
) -> FileFormat:
    """Add the decimal mark and the date order."""
    first_cells = (cell for _, cells in rows for cell in cells)
    found = find_notation(first_cells, (one for block in rest for one in block.columns))
    default = "." if file_format.delimiter == "," else None
    decimal = dialect.decimal or file_format.decimal or found.decimal or dialect.remembered.decimal
    return file_format._replace(decimal=decimal or default, day_first=found.day_first)


def _holds_only_dashes(cells: list[str]) -> bool:
    """Tell whether a row is all dashes, as a row of units is when the columns have none."""
    return len(cells) > 1 and not "".join(cells).translate(MINUS_SIGNS).strip("- ")


class _RowCount:
    """Counts rows of one kind, for a note at the end of a file. It belongs to one pass."""

    def __init__(self) -> None:
        self._count = 0
        self._first = 0

    def add(self, row_numbers: NDArray[np.int64]) -> None:
        if len(row_numbers) and not self._count:
            self._first = row_numbers[0]
        self._count += len(row_numbers)

    def note(self, message: str, source: str) -> None:
        """Log a message whose ``{}`` stands for the rows, if there are any."""
        rows = f"row {self._first}"
        if self._count > 1:
            rows += f" and {self._count - 1:,} more"
        if self._count:
            _log.warning("%s", message.format(f"{rows} of {source}"))


def table_batches(
    layout: Layout,
    read_rest: Callable[[], Iterable[Block]],
    file_format: FileFormat,
    dialect: Dialect,
    source: str,
) -> Iterator[Batch]:
    """Yield the table's rows, without empty ones and repeats of the header.

    `read_rest` gives the records after the head. It may be called twice.
    """
    if lower := layout.lower_header:
        _log.warning("Read rows %s to %s of %s as the header.", lower[0] - 1, lower[-1], source)
    if layout.header and len(layout.rows) > 1 and _holds_only_dashes(layout.rows[0][1]):
        _log.warning("Left out row %s of %s, which holds only dashes.", layout.rows[0][0], source)
        layout = layout._replace(rows=layout.rows[1:])
    file_format = _with_notation(file_format, layout.rows, read_rest(), dialect)
    file_format = file_format._replace(
        header=layout.header is not None, header_rows=len(lower) + 1, title_rows=layout.n_titles
    )
    hints = ParseHints(file_format.decimal, file_format.day_first)
    n_rows = 0  # Those that are not empty, with any repeats of the header.
    ends: list[int] = []  # The numbers of the first and the last of those.
    short, repeated = _RowCount(), _RowCount()
    for block in chain([Block.of(layout.rows, layout.width)], read_rest()):
        columns = _table_columns(block, layout, source)
        is_kept = np.ones(len(block.row_numbers), bool)
        if len(columns) > 1:
            is_kept = ~_rows_equal_to(columns, [""] * len(columns))
        if is_kept.any():
            filled = block.row_numbers[is_kept]
            ends = [ends[0] if ends else filled[0], filled[-1]]
            n_rows += len(filled)
        if layout.header is not None:  # Where files were concatenated, the header comes again.
            is_header = _rows_equal_to(columns, [layout.header[at] for at in layout.kept])
            repeated.add(block.row_numbers[is_header])
            is_kept &= ~is_header
        short.add(block.row_numbers[is_kept & block.is_shorter(layout.width)])
        cells = pa.table(columns, layout.names)
        if not is_kept.all():
            cells = cells.filter(is_kept)
        yield Batch(cells, block.row_numbers[is_kept], file_format, layout.has_names, hints)
    if ends and (n_empty := ends[1] - ends[0] + 1 - n_rows):
        noun = "row" if n_empty == 1 else "rows"
        _log.warning("Left out %s empty %s between others in %s.", f"{n_empty:,}", noun, source)
    repeated.note("The header comes again in {}, and was left out there.", source)
    short.note("There are too few cells in {}; the last columns were left empty there.", source)
