"""Writing Arrow tables as CSV, TSV, xlsx, Parquet or JSON Lines, safe from formula injection."""

import contextlib
import datetime
import io
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import xlsxwriter
from pyarrow import compute, parquet

from nearkin._utils.files import atomic_write
from nearkin.io.cell_values import (
    UnwritableCellError,
    cell_text,
    convert_cells,
    json_text,
    python_values,
    with_json_as_text,
)
from nearkin.tables.table import to_text

Writer = Callable[[Iterable[pa.Table], IO[bytes]], None]

# Text that a spreadsheet would evaluate. Signed numbers and lone dashes are exempt.
_FORMULA = re.compile(r"(?!\s*[-+][-$€£]?[0-9.,\s]*(?:[eE][-+]?[0-9]+)?[%€]?$|-inf$|-+$)\s*[-+=@]")
# Text that cannot match `_FORMULA`. Arrow tests this in bulk, so few cells reach Python.
_HARMLESS = r"^(?:[^-+=@\s\pZ\pC]|-[0-9.]+$|$)"
# Results that may be infinite, which JSON Lines shows as null.
_UNBOUNDED_COLUMN = re.compile("(?:lower|upper|distance)(?:_[0-9]+)?(?:_new)*")

_NUMBER = re.compile(r"(?!-0$)-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]*[1-9])?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9]{2}:[0-9]{2})?")
_FIRST_DATE = "1900-03-01"  # Excel has a 29 February 1900, so programs disagree on earlier dates.
_MAX_COLUMN_WIDTH = 40
# Excel's limits.
_SHEET_ROWS = 1 << 20
_SHEET_COLUMNS = 1 << 14
_SHEET_CHARACTERS = 32767  # In UTF-16 code units.


def _text(text: str) -> pa.Scalar:
    return pa.scalar(text, pa.large_string())


def _float_texts(column: pa.ChunkedArray) -> pa.Array:
    """Write float64 cells as `cell_text` does, but in bulk.

    Arrow's text differs only for very small and very large numbers, so those go through Python.
    """
    values = column.to_numpy()  # With NaN for a null.
    texts = pa.array(values, from_pandas=True).cast(pa.large_string())
    sizes = np.abs(values)
    is_extreme = ((sizes > 0) & (sizes < 1e-4)) | (sizes >= 1e9)
    others = pa.array(map(cell_text, values[is_extreme].tolist()), pa.large_string())
    return compute.replace_with_mask(texts, is_extreme, others)


def _column_texts(column: pa.ChunkedArray, name: str, first_row: int) -> pa.Array:
    """Write a column's cells as text. A missing cell stays null, unlike an empty text."""
    if column.type in (pa.string(), pa.large_string()) or pa.types.is_integer(column.type):
        return column.cast(pa.large_string()).combine_chunks()
    if column.type == pa.float64():
        return _float_texts(column)
    if column.type == pa.bool_():
        return compute.if_else(column.combine_chunks(), _text("True"), _text("False"))
    texts = convert_cells(cell_text, python_values(column), name, first_row)
    is_null = compute.is_null(column, nan_is_null=True).to_numpy()
    return pa.array(texts, pa.large_string(), mask=is_null)


def _without_formulas(texts: pa.Array) -> pa.Array:
    """Put an apostrophe before each text that a spreadsheet would evaluate."""
    is_doubtful = compute.invert(compute.match_substring_regex(texts, _HARMLESS)).fill_null(False)
    doubtful = texts.filter(is_doubtful).to_pylist()
    if not doubtful:
        return texts
    escaped = ["'" + text if _FORMULA.match(text) else text for text in doubtful]
    return compute.replace_with_mask(texts, is_doubtful, pa.array(escaped, pa.large_string()))


def _fields(texts: pa.Array, delimiter: str, is_only_column: bool) -> pa.Array:
    """Escape formulas, and quote the texts that need it.

    In a column that has nulls, an empty text is quoted, so that it can be told from them.
    """
    texts = _without_formulas(texts)
    pattern = f'["\r\n{re.escape(delimiter)}]|^ '  # Some readers drop an unquoted leading space.
    if texts.null_count or is_only_column:
        pattern += "|^$"
    needs_quotes = compute.match_substring_regex(texts, pattern)
    if needs_quotes.true_count:
        doubled = compute.replace_substring(texts, '"', '""')
        quoted = compute.binary_join_element_wise(_text('"'), doubled, _text('"'), _text(""))
        texts = compute.if_else(needs_quotes, quoted, texts)
    return texts.fill_null('""' if is_only_column else "")


def _write_lines(columns: list[pa.Array], file: IO[bytes], delimiter: str) -> None:
    fields = [_fields(texts, delimiter, len(columns) == 1) for texts in columns]
    lines = compute.binary_join_element_wise(*fields, _text(delimiter))
    file.write(b"\r\n".join([*lines.cast(pa.large_binary()).to_pylist(), b""]))


def write_delimited(tables: Iterable[pa.Table], file: IO[bytes], delimiter: str = ",") -> None:
    """Write UTF-8 text, with an apostrophe before any cell that would be read as a formula."""
    n_rows = 0
    for table in tables:
        names = table.column_names
        if not n_rows:
            _write_lines([pa.array([name], pa.large_string()) for name in names], file, delimiter)
            n_rows = 1
        pairs = zip(table.columns, names, strict=True)
        columns = [_column_texts(column, name, n_rows + 1) for column, name in pairs]
        _write_lines(columns, file, delimiter)
        n_rows += table.num_rows
    file.flush()


def to_json_value(value: Any) -> Any:
    """Convert to a value that strict JSON can hold: NaN and infinity to null, dates to text."""
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return list(map(to_json_value, value))
    if hasattr(value, "item") and not isinstance(value, np.datetime64):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else to_text(value)


def _json_members(column: pa.ChunkedArray, name: str, first_row: int) -> list[str]:
    values = python_values(column)
    if _UNBOUNDED_COLUMN.fullmatch(name) and pa.types.is_floating(column.type):
        values = list(map(to_json_value, values))
    key = json_text(name)
    return [f"{key}: {text}" for text in convert_cells(json_text, values, name, first_row)]


def write_json_lines(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    """Write an object for each row."""
    n_rows = 0
    for table in tables:
        pairs = zip(table.columns, table.column_names, strict=True)
        columns = [_json_members(column, name, n_rows + 1) for column, name in pairs]
        lines = (f"{{{', '.join(members)}}}\n" for members in zip(*columns, strict=True))
        file.write("".join(lines).encode())
        n_rows += table.num_rows


def _write_parquet(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    tables = map(with_json_as_text, tables)
    first = next(tables)
    with parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


class _ExactFloat(float):
    """A float that XlsxWriter writes with all its digits. It would keep 16, and some need 17."""

    def __format__(self, _: str) -> str:
        return float.__repr__(self).removesuffix(".0")


def _checked_text(text: str) -> str:
    if 2 * len(text) > _SHEET_CHARACTERS and len(text.encode("utf-16-le")) > 2 * _SHEET_CHARACTERS:
        raise UnwritableCellError(f"more than {_SHEET_CHARACTERS:,} UTF-16 characters")
    return text


def _sheet_value(value: Any) -> Any:
    """Convert a cell to a number or a date if that reads back the same, and otherwise to text."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, float) and not math.isinf(value):
        return None if math.isnan(value) else _ExactFloat(value)
    text = cell_text(value)
    # A decimal's zeros at the end belong to its column's type, and not to the value.
    digits = text.rstrip("0").rstrip(".") if isinstance(value, Decimal) and "." in text else text
    if _NUMBER.fullmatch(digits) and np.format_float_positional(float(digits), trim="-") == digits:
        return _ExactFloat(digits)
    if _DATE.fullmatch(text) and text >= _FIRST_DATE:
        with contextlib.suppress(ValueError):
            has_time = len(text) > len(_FIRST_DATE)
            return (datetime.datetime if has_time else datetime.date).fromisoformat(text)
    return _checked_text(text)


def _sheet_values(column: pa.ChunkedArray, name: str, first_row: int) -> list[Any]:
    values = convert_cells(_sheet_value, python_values(column), name, first_row)
    # Empty text is a blank cell, unless the column has nulls to tell it from.
    return values if column.null_count else [None if one == "" else one for one in values]


class _SheetWriter:
    """Writes rows to a new worksheet. It belongs to one call of `_write_workbook`."""

    def __init__(self, book: xlsxwriter.Workbook) -> None:
        self._sheet = book.add_worksheet()
        self._date_format = book.add_format({"num_format": "yyyy-mm-dd"})
        self._datetime_format = book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        self._widths: dict[int, int] = {}
        self.n_rows = 0

    def append(self, values: Iterable[Any]) -> None:
        for column, value in enumerate(values):
            if self.n_rows < 2:  # A date that does not fit its column shows as ####.
                self._widen(column, len(str(value)))
            self._write(self.n_rows, column, value)
        self.n_rows += 1

    def _write(self, row: int, column: int, value: Any) -> None:
        if isinstance(value, bool):
            self._sheet.write_boolean(row, column, value)
        elif isinstance(value, float):
            self._sheet.write_number(row, column, value)
        elif isinstance(value, datetime.datetime):
            self._sheet.write_datetime(row, column, value, self._datetime_format)
        elif isinstance(value, datetime.date):
            self._sheet.write_datetime(row, column, value, self._date_format)
        elif value is None:
            return
        elif value.startswith("<r>") and value.endswith("</r>"):
            # XlsxWriter would take it for the XML of rich text, and write it unescaped.
            if self._sheet.write_rich_string(row, column, value[0], value[1], value[2:]):
                raise ValueError(
                    f"Row {row + 1}, column {column + 1} is too long for a sheet; write .parquet "
                    "instead."
                )
        else:
            self._sheet.write_string(row, column, value)

    def _widen(self, column: int, length: int) -> None:
        self._widths[column] = max(self._widths.get(column, 10), min(length, _MAX_COLUMN_WIDTH))
        self._sheet.set_column(column, column, self._widths[column] + 2)


def _append_table(sheet: _SheetWriter, table: pa.Table) -> None:
    names = table.column_names
    if not sheet.n_rows:
        sheet.append(convert_cells(_checked_text, [name], name[:40], 1)[0] for name in names)
    if sheet.n_rows + table.num_rows > _SHEET_ROWS or len(names) > _SHEET_COLUMNS:
        raise ValueError(
            f"A sheet holds {_SHEET_ROWS:,} rows of {_SHEET_COLUMNS:,} cells; write .csv or "
            ".parquet instead."
        )
    pairs = zip(table.columns, names, strict=True)
    columns = [_sheet_values(column, name, sheet.n_rows + 1) for column, name in pairs]
    for values in zip(*columns, strict=True):
        sheet.append(values)


def _write_workbook(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    """Write one sheet, under a header. No cell becomes a formula, and none is rounded or cut."""
    archive = io.BytesIO()  # In memory, as XlsxWriter leaves its archive open if a write fails.
    with (
        tempfile.TemporaryDirectory() as folder,
        xlsxwriter.Workbook(archive, {"constant_memory": True, "tmpdir": folder}) as book,
    ):
        sheet = _SheetWriter(book)
        for table in tables:
            _append_table(sheet, table)
    file.write(archive.getbuffer())


WRITERS: dict[str, Writer] = {
    ".csv": write_delimited,
    ".tsv": partial(write_delimited, delimiter="\t"),
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
    ".jsonl": write_json_lines,
}


def check_table_suffix(path: Path) -> None:
    """Refuse a name whose suffix is not that of a format that can be written."""
    if path.suffix.lower() not in WRITERS:
        raise ValueError(f"Cannot write {path}: its name must end in {', '.join(WRITERS)}.")


def write_file(tables: Iterable[pa.Table], path: Path) -> int:
    """Write one or more tables atomically, in the suffix's format, and return the row count."""
    check_table_suffix(path)
    sizes = []

    def counted() -> Iterator[pa.Table]:
        for table in tables:
            sizes.append(table.num_rows)
            yield table

    with atomic_write(path) as file:
        WRITERS[path.suffix.lower()](counted(), file)
    return sum(sizes)
