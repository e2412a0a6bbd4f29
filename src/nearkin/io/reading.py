"""Reading a table in any format, whole or a chunk of rows at a time."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from nearkin._utils.arrays import SparseRows
from nearkin._utils.messages import option
from nearkin._utils.progress import as_job
from nearkin.io.batches import Batch, concatenate, rows_per_batch
from nearkin.io.cell_values import python_values, with_json_as_text
from nearkin.io.detect.decimals_and_dates import find_table_notation
from nearkin.io.detect.header import is_value
from nearkin.io.dialect import SPACES, Dialect, FileFormat
from nearkin.io.formats.arff import read_arff
from nearkin.io.formats.delimited import looks_like_word_vectors, read_delimited, read_word_vectors
from nearkin.io.formats.json_records import read_json
from nearkin.io.formats.libsvm import looks_like_libsvm, read_libsvm, with_width
from nearkin.io.formats.npy import read_array
from nearkin.io.formats.parquet import PARQUET_SUFFIXES, read_parquet
from nearkin.io.formats.workbook import read_workbook
from nearkin.io.source import Source, cause_of, display_name, open_source, unsupported
from nearkin.io.text import with_encoding
from nearkin.tables.conversion import as_column, as_table
from nearkin.tables.table import FeatureRows, Table, normalize_text, to_text

# The last argument holds column names to expect, which help to tell a header from a title.
Reader = Callable[[Source, Dialect, Collection[str]], Iterator[Batch]]

_SAMPLE_CHARACTERS = 1 << 16

_BINARY_READERS: dict[str, Reader] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], read_workbook),
    **dict.fromkeys(PARQUET_SUFFIXES, read_parquet),
    ".npy": read_array,
}
_TEXT_READERS: dict[str, Reader] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json),
    **dict.fromkeys([".libsvm", ".svm", ".svmlight"], read_libsvm),
    ".arff": read_arff,
}
_TEXT_FORMATS = ("text", "LIBSVM")  # Their readers find the decimal mark and date order themselves.
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"(?:[^"\\]|\\.)*"\s*:|\s*\[\s*\[')
_ARFF_START = re.compile(r"(?:\s|%[^\n]*\n)*@relation\s", re.IGNORECASE)
_TS_START = re.compile(  # Its tags may come in any order.
    r"(?:\s|[#%@][^\n]*\n)*@(?:problemname|classlabel|targetlabel|frequency)\s", re.IGNORECASE
)

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?")
_MIN_ROWS_FOR_TOTAL = 3  # Two rows to add up, and their total.


class Chunk(NamedTuple):
    """Consecutive rows of a file, both as written and as a `Table`."""

    original: pa.Table  # The cells as they were written.
    table: Table  # The same cells, ready to be parsed.
    file_format: FileFormat
    matrix: SparseRows | None = None  # Only for a LIBSVM file, whose `table` holds the labels.

    @property
    def features(self) -> FeatureRows:
        """The sparse matrix if there is one, and otherwise the table."""
        return self.table if self.matrix is None else self.matrix

    def take(self, rows: slice) -> "Chunk":
        """Select rows."""
        matrix = None if self.matrix is None else self.matrix[rows]
        return Chunk(self.original[rows], self.table.take(rows), self.file_format, matrix)


def _text_reader(source: Source, dialect: Dialect) -> Reader:
    """Choose the reader of a text file by its suffix, or else by its first lines."""
    if source.suffix in _TEXT_READERS:
        return _TEXT_READERS[source.suffix]
    with source.open_text() as file:
        lines = file.readlines(_SAMPLE_CHARACTERS)
    sample = "".join(lines)
    if _TS_START.match(sample):
        raise unsupported(source.name, "a .ts or .tsf file of sktime or aeon")
    if dialect.delimiter in (None, SPACES) and looks_like_word_vectors(lines):
        return read_word_vectors
    if dialect.delimiter is not None or source.suffix == ".tsv":
        return read_delimited
    if _JSON_START.match(sample):
        return read_json
    if _ARFF_START.match(sample):
        return read_arff
    if looks_like_libsvm(lines, is_expected=dialect.remembered.first_index is not None):
        return read_libsvm
    return read_delimited


def _with_notation(batches: Iterator[Batch], dialect: Dialect) -> Iterator[Batch]:
    """Add the decimal mark and the date order that text cells show, in a format such as JSON."""
    found = None
    for batch in batches:
        if found is None and batch.cells.num_rows and batch.file_format.format not in _TEXT_FORMATS:
            found = find_table_notation(batch.cells)
        if found is None:
            yield batch
            continue
        decimal = batch.file_format.decimal or found.decimal
        day_first = found.day_first if batch.hints.day_first is None else batch.hints.day_first
        mark = decimal or dialect.remembered.decimal or "."
        hints = batch.hints._replace(decimal=mark, day_first=day_first)
        yield batch._replace(hints=hints, file_format=batch.file_format._replace(decimal=decimal))


def _with_options(batch: Batch, dialect: Dialect, source: str) -> Batch:
    """Apply the user's options that hold for every format: names, decimal mark and date order."""
    cells = batch.cells
    names = dialect.names
    if names is not None and len(names) != cells.num_columns:
        raise ValueError(
            f"{option('names')} lists {len(names)} names, and {source} has {cells.num_columns} "
            "columns."
        )
    if names is not None and batch.matrix is None:
        cells = cells.rename_columns(list(names))
        batch = batch._replace(cells=cells, has_names=True)
    orders = [dialect.day_first, batch.hints.day_first, dialect.remembered.day_first]
    day_first = next((order for order in orders if order is not None), None)
    hints = batch.hints._replace(
        decimal=dialect.decimal or batch.hints.decimal, day_first=day_first
    )
    file_format = batch.file_format._replace(
        decimal=dialect.decimal or batch.file_format.decimal,
        day_first=day_first,
        names=tuple(cells.column_names),
    )
    return batch._replace(hints=hints, file_format=file_format)


def _check_last_row(batches: list[Batch], source: str) -> None:
    """Refuse a last row of totals, which would be learned, scored or matched like any other.

    Such a row has a number, and starts with a word like "Total" that no other row has.
    """
    last = batches[-1]
    if sum(batch.cells.num_rows for batch in batches) < _MIN_ROWS_FOR_TOTAL:
        return
    row = with_json_as_text(last.cells[-1:])
    cells = ((name, to_text(as_column(row[name], name).values[0])) for name in row.column_names)
    filled = ((name, normalize_text(text)) for name, text in cells if text.strip())
    name, word = next(filled, ("", ""))
    if not _TOTAL.fullmatch(word) or not any(is_value(text) for _, text in filled):
        return
    texts = (to_text(one) for batch in batches for one in python_values(batch.cells[name]))
    if sum(normalize_text(text) == word for text in texts) == 1:
        raise ValueError(
            f"The last row of {source} is a total, by row {last.row_numbers[-1]} of the column "
            f"{name!r}; delete it."
        )


def _refusing_totals(batches: Iterator[Batch], source: str) -> Iterator[Batch]:
    """Yield each batch only once the next is read, so that the last is checked before its use."""
    held = [next(batches)]
    for batch in batches:
        if batch.cells.num_rows:
            yield held[-1]
            held = [held[-1], batch]  # The last batch alone may be too short to judge by.
    _check_last_row(held, source)
    yield held[-1]


def _read_batches(path: Path, dialect: Dialect, expected: Collection[str]) -> Iterator[Batch]:
    """Yield the batches of a file in any format."""
    with open_source(path) as source:
        try:
            reader = _BINARY_READERS.get(source.suffix)
            if reader is None:
                source = with_encoding(source, dialect)
                reader = _text_reader(source, dialect)
            batches = _with_notation(reader(source, dialect, expected), dialect)
            for batch in _refusing_totals(batches, source.name):
                yield _with_options(batch, dialect, source.name)
        except UnicodeError as error:
            raise ValueError(
                f"{source.name} is not all text in {source.encoding} ({error}); save it as UTF-8, "
                f"or pass {option('encoding')}."
            ) from None
        except pa.ArrowException as error:
            raise ValueError(
                f"{source.name} cannot be read as a {source.suffix} file: {cause_of(error)}"
            ) from None


def _chunk(batch: Batch, rows: slice) -> Chunk:
    original = batch.cells[rows]
    columns = [
        replace(
            column,
            row_numbers=batch.row_numbers[rows],
            hints=batch.hints,
            is_identifier=column.name == batch.identifier,
        )
        for column in as_table(with_json_as_text(original)).columns
    ]
    matrix = None if batch.matrix is None else batch.matrix[rows]
    return Chunk(original, Table(columns, batch.has_names), batch.file_format, matrix)


def read_chunks(path: Path, dialect: Dialect, expected: Collection[str] = ()) -> Iterator[Chunk]:
    """Yield at least one chunk. `expected` column names help to tell the header from a title."""
    n_rows = 0
    for batch in _read_batches(path, dialect, expected):
        size = rows_per_batch(batch.cells.num_columns)
        for first in range(0, batch.cells.num_rows, size):
            yield _chunk(batch, slice(first, first + size))
        n_rows += batch.cells.num_rows
    if not n_rows:
        yield _chunk(batch, slice(0))


@as_job("Reading")
def read_whole(path: Path, dialect: Dialect, expected: Collection[str] = ()) -> Chunk:
    """Read all the rows."""
    batches = list(_read_batches(path, dialect, expected))
    whole = concatenate(batches)
    if whole.matrix is not None:
        matrices = [batch.matrix for batch in batches if batch.matrix is not None]
        width = max(matrix.shape[1] for matrix in matrices)
        matrices = [with_width(matrix, width) for matrix in matrices]
        whole = whole._replace(matrix=sparse.vstack(matrices, "csr"))
    return _chunk(whole, slice(None))


def concatenate_chunks(chunks: list[Chunk]) -> Chunk:
    """Join the chunks of one table, as `read_whole` would have given it."""
    last, firsts = chunks[-1], [chunk.table.columns[0] for chunk in chunks]
    whole = Batch(
        pa.concat_tables(chunk.original for chunk in chunks),
        np.concatenate([column.row_numbers for column in firsts]),
        last.file_format,
        last.table.has_names,
        firsts[-1].hints,
        identifier=next((one.name for one in last.table.columns if one.is_identifier), None),
    )
    return _chunk(whole, slice(None))


def require_rows(chunk: Chunk, path: Path) -> Chunk:
    """Give the chunk back, or raise if the file has only a header."""
    if not chunk.original.num_rows:
        raise ValueError(f"{display_name(path)} has no rows.")
    return chunk
