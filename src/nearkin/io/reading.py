"""Reading CSV, TSV, xlsx, Parquet, JSON Lines and ``.npy`` files, a chunk of rows at a time."""

import codecs
import csv
import datetime
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import clevercsv
import numpy as np
import pyarrow as pa
import python_calamine
from pyarrow import parquet

from nearkin.io.header import Grid, Record, find_grid
from nearkin.tables.cells import count_decimal_marks
from nearkin.tables.dates import date_order_examples
from nearkin.tables.table import ParseHints, Table, as_table, name_key, to_text

_SAMPLE_BYTES = 1 << 16
_CHUNK_ROWS = 20_000
_CHUNK_CELLS = 1 << 21
_TEXT_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_MAX_MESS_RATIO = 100.0  # No limit: charset_normalizer's default is meant for prose.
_DELIMITERS = [",", ";", "\t", "|"]
_HEADER_LINES = 50
_MAX_CELL_LENGTH = 1 << 30


class Dialect(NamedTuple):
    """The user's options for reading a file. None means that it is detected."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    sheet: str | None = None

    def checked(self) -> "Dialect":
        """Validate and normalise the encoding and the delimiter."""
        delimiter = "\t" if self.delimiter in ("tab", "\\t") else self.delimiter
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError(f"--delimiter must be one character, or tab; got {delimiter!r}.")
        try:
            encoding = self.encoding and codecs.lookup(self.encoding).name
            "".encode(encoding or "ascii")  # Refuses codecs such as hex.
        except LookupError:
            raise ValueError(f"No encoding is called {self.encoding!r}.") from None
        return self._replace(
            delimiter=delimiter, encoding="utf-8-sig" if encoding == "utf-8" else encoding
        )


class Chunk(NamedTuple):
    """Consecutive rows of a file."""

    original: Any  # An Arrow table of the cells as they were written.
    table: Table


def _chunk_rows(n_columns: int) -> int:
    return max(1, min(_CHUNK_ROWS, _CHUNK_CELLS // max(n_columns, 1)))


def _chunk(original: Any, numbers: Iterable[int], has_names: bool = True, **fields: Any) -> Chunk:
    row_numbers = np.fromiter(numbers, np.int64)
    columns = [
        replace(one, row_numbers=row_numbers, **fields) for one in as_table(original).columns
    ]
    return Chunk(original, Table(columns, has_names))


def _grid_chunks(grid: Grid, dialect: Dialect, hints: ParseHints) -> Iterator[Chunk]:
    day_first = hints.day_first if dialect.day_first is None else dialect.day_first
    hints = ParseHints(dialect.decimal or hints.decimal, day_first)
    is_first = True
    while (rows := list(islice(grid.rows, _chunk_rows(len(grid.names))))) or is_first:
        columns = (
            zip(*(cells for _, cells in rows), strict=True) if rows else [[]] * len(grid.names)
        )
        original = pa.table([pa.array(cells, pa.string()) for cells in columns], grid.names)
        yield _chunk(original, (number for number, _ in rows), grid.has_names, hints=hints)
        is_first = False


def _encoding(path: Path) -> str:
    with path.open("rb") as file:  # ASCII says nothing of what follows it.
        blocks = iter(lambda: b"".join(file.readlines(_SAMPLE_BYTES)), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    if len(sample) % 2 and b"\0" in sample:  # Complete the last UTF-16 code unit.
        sample += b"\0"
    best = charset_normalizer.from_bytes(
        sample, threshold=_MAX_MESS_RATIO, cp_isolation=_TEXT_ENCODINGS
    ).best()
    if best is None:
        raise ValueError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252; if it is text, pass --encoding."
        )
    return best.encoding.replace("utf_8", "utf_8_sig")


def _text_records(lines: Iterable[str], delimiter: str, path: Path) -> Iterator[Record]:
    csv.field_size_limit(_MAX_CELL_LENGTH)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            yield number, cells
    except csv.Error as error:
        raise ValueError(
            f"Row {number + 1} of {path} has a stray or unclosed quote ({error})."
        ) from None


def _delimiters(sample: str, expected: Collection[str]) -> list[str]:
    """List the delimiters that set an expected name apart from others, or else all."""
    keys = set(map(name_key, expected))
    lines = sample.splitlines()[:_HEADER_LINES]
    fitting = [
        mark
        for mark in _DELIMITERS
        if any(
            mark in line and keys & {name_key(cell.strip(' "')) for cell in line.split(mark)}
            for line in lines
        )
    ]
    return fitting or _DELIMITERS


def _sniff_delimiter(sample: str, expected: Collection[str]) -> str:
    candidates = _delimiters(sample, expected)
    sniffed = clevercsv.Detector().detect(sample, candidates, method="consistency")
    return (sniffed and sniffed.delimiter) or candidates[0]


def _read_delimited(path: Path, dialect: Dialect, expected: Collection[str]) -> Iterator[Chunk]:
    with path.open(encoding=dialect.encoding or _encoding(path), newline="") as file:
        sample = "".join(file.readlines(_SAMPLE_BYTES // 4))
        file.seek(0)
        if "\0" in sample:
            raise ValueError(
                f"{path} holds NUL bytes, so it is not a table in text; save it as CSV."
            )
        delimiter = dialect.delimiter or _sniff_delimiter(sample, expected)
        grid = find_grid(_text_records(file, delimiter, path), expected, str(path))
        cells = {cell for _, cells in grid.head for cell in cells}
        yield from _grid_chunks(
            grid, dialect, infer_hints(cells, "." if delimiter == "," else None)
        )


def _sheet_text(value: Any) -> str:
    return value.isoformat() if isinstance(value, datetime.date) else to_text(value)


def _read_workbook(path: Path, dialect: Dialect, expected: Collection[str]) -> Iterator[Chunk]:
    book = python_calamine.CalamineWorkbook.from_path(path)
    sheet_of = cache(partial(book.get_sheet_by_name, load_merged_cells=False))
    names = [
        name for name in book.sheet_names if dialect.sheet in (None, name) and sheet_of(name).height
    ]
    if len(names) != 1:
        listed = ", ".join(map(repr, book.sheet_names))
        raise ValueError(
            f"{path} has the sheets {listed}; pass --sheet with the one that holds the table."
        )
    rows = sheet_of(names[0]).to_python(skip_empty_area=False)
    records = ((number, list(map(_sheet_text, row))) for number, row in enumerate(rows, 1))
    yield from _grid_chunks(find_grid(records, expected, str(path)), dialect, ParseHints())


def _json_records(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line) if line.strip() else None
            except ValueError:
                record = line
            if isinstance(record, dict):
                yield number, record
            elif record is not None:
                raise ValueError(
                    f"Line {number} of {path} is not a JSON object; each row needs a line of its "
                    "own."
                )


def _json_column(values: list[Any], types: set[type]) -> Any:
    for allowed, arrow_type in (
        ({bool}, pa.bool_()),
        ({int}, pa.int64()),
        ({int, float}, pa.float64()),
    ):
        if types and types <= allowed:
            return pa.array(values, arrow_type)
    texts = (
        json.dumps(one) if isinstance(one, list | dict) else None if one is None else to_text(one)
        for one in values
    )
    return pa.array(texts, pa.string())


def _read_json_lines(path: Path, dialect: Dialect, expected: Collection[str]) -> Iterator[Chunk]:
    encoding = dialect.encoding or _encoding(path)
    types: dict[str, set[type]] = {}
    for _, record in _json_records(path, encoding):  # A key may first appear on any line.
        for name, value in record.items():
            seen = types.setdefault(name, set())
            if value is not None:
                is_long = type(value) is int and abs(value) > 2**53
                seen.add(str if is_long else type(value))
    if not types:
        raise ValueError(f"{path} is empty.")
    records = _json_records(path, encoding)
    hints = ParseHints(dialect.decimal or ".", dialect.day_first)
    while rows := list(islice(records, _chunk_rows(len(types)))):
        columns = {
            name: _json_column([row.get(name) for _, row in rows], kinds)
            for name, kinds in types.items()
        }
        yield _chunk(pa.table(columns), (number for number, _ in rows), hints=hints)


def _read_parquet(path: Path, dialect: Dialect, expected: Collection[str]) -> Iterator[Chunk]:
    with path.open("rb") as stream:
        file = parquet.ParquetFile(stream)
        hints = ParseHints(dialect.decimal or ".", dialect.day_first)
        if file.metadata.num_rows:
            batches = file.iter_batches(_chunk_rows(len(file.schema_arrow)))
        else:
            batches = [file.schema_arrow.empty_table()]
        first = 1
        for batch in batches:
            yield _chunk(pa.table(batch), range(first, first + batch.num_rows), hints=hints)
            first += batch.num_rows


def mapped_array(path: Path) -> Any:
    """Memory-map a ``.npy`` file."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(
            f"{path} is not a whole .npy file of numbers, text or dates ({error})."
        ) from None


def _read_array(path: Path, dialect: Dialect, expected: Collection[str]) -> Iterator[Chunk]:
    array = mapped_array(path)
    array = array[:, None] if array.ndim == 1 and not array.dtype.names else array
    size = _chunk_rows(as_table(array[:0]).shape[1])
    for first in range(0, max(len(array), 1), size):
        table = as_table(array[first : first + size].astype(array.dtype.newbyteorder("=")))
        original = pa.table({column.name: column.values for column in table.columns})
        yield _chunk(original, range(first + 1, first + 1 + table.shape[0]), table.has_names)


_READERS: dict[str, Callable[[Path, Dialect, Collection[str]], Iterator[Chunk]]] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], _read_workbook),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _read_json_lines),
    **dict.fromkeys([".parquet", ".pq"], _read_parquet),
    ".npy": _read_array,
}


def read_chunks(path: Path, dialect: Dialect, expected: Collection[str] = ()) -> Iterator[Chunk]:
    """Yield at least one chunk. `expected` column names help to tell the header from a title."""
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is not a file." if path.exists() else f"{path} does not exist."
        )
    try:
        yield from _READERS.get(path.suffix.lower(), _read_delimited)(path, dialect, expected)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not text in one encoding ({error}); save it as UTF-8, or pass --encoding."
        ) from None
    except (pa.ArrowException, python_calamine.CalamineError) as error:
        raise ValueError(f"{path} cannot be read as a {path.suffix} file: {error}") from None


def read_whole(path: Path, dialect: Dialect, expected: Collection[str] = ()) -> Chunk:
    """Read all the rows."""
    originals = []
    parts = []
    for original, table in read_chunks(path, dialect, expected):
        originals.append(original)
        parts.append(table.columns[0])
    numbers = np.concatenate([np.asarray(part.row_numbers) for part in parts])
    return _chunk(pa.concat_tables(originals), numbers, table.has_names, hints=parts[0].hints)


def infer_hints(texts: Iterable[str], default_decimal: str | None) -> ParseHints:
    """Infer the decimal mark and the date order, where all unambiguous cells agree."""
    texts = [text.strip() for text in texts]
    marks = list(count_decimal_marks(texts))
    orders = list(date_order_examples(texts))
    decimal = marks[0] if len(marks) == 1 else default_decimal
    return ParseHints(decimal, orders[0] if len(orders) == 1 else None)
