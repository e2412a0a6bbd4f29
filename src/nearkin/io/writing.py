"""Writing Arrow tables as CSV, TSV, xlsx, Parquet or JSON Lines, safe from formula injection."""

import contextlib
import csv
import datetime
import io
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import xlsxwriter
from pyarrow import parquet

from nearkin._utils.files import atomic_write
from nearkin.tables.table import to_text

Writer = Callable[[Iterable[Any], IO[bytes]], None]

# Text that a spreadsheet would evaluate. Signed numbers and plain dashes are exempt.
_FORMULA = re.compile(r"(?!\s*[-+][-$€£]?[0-9.,\s]*(?:[eE][-+]?[0-9]+)?[%€]?$|-inf$|-+$)\s*[-+=@]")
_SHEET_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?")
_SHEET_DATE = re.compile(
    r"(?:19|2[0-9])[0-9]{2}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9]{2}:[0-9]{2})?"
)
_MAX_COLUMN_WIDTH = 40
# Excel's limits.
_SHEET_ROWS = 1 << 20
_SHEET_COLUMNS = 1 << 14
_SHEET_CHARACTERS = 32767


def _records(tables: Iterable[Any]) -> Iterator[Iterable[Any]]:
    """Yield the names, and then each row."""
    for number, table in enumerate(tables):
        if not number:
            yield table.column_names
        columns = (
            one.to_numpy() if one.type == "float32" else one.to_pylist() for one in table.columns
        )
        yield from zip(*columns, strict=True)


def _escaped_text(value: Any) -> str:
    text = to_text(value)
    return "'" + text if _FORMULA.match(text) else text


def write_delimited(tables: Iterable[Any], file: IO[bytes], delimiter: str = ",") -> None:
    """Write UTF-8 text, with an apostrophe before any cell that would be read as a formula."""
    text = io.TextIOWrapper(file, "utf-8", newline="")
    try:
        csv.writer(text, delimiter=delimiter).writerows(
            map(_escaped_text, record) for record in _records(tables)
        )
    finally:
        text.detach()


def to_json_value(value: Any) -> Any:
    """Convert to a value that strict JSON can hold: NaN and infinity to null, dates to text."""
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_json_value, value))
    if hasattr(value, "item") and not isinstance(value, np.datetime64):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else to_text(value)


def write_json_lines(tables: Iterable[Any], file: IO[bytes]) -> None:
    """Write an object for each row."""
    for table in tables:
        for row in table.to_pylist():
            file.write(json.dumps(to_json_value(row), ensure_ascii=False).encode() + b"\n")


def _write_parquet(tables: Iterable[Any], file: IO[bytes]) -> None:
    tables = iter(tables)
    first = next(tables)
    with parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _sheet_date(text: str) -> datetime.datetime | None:
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text) if _SHEET_DATE.fullmatch(text) else None
    return None


class _SheetWriter:
    """Writes cells to a new worksheet, as numbers and dates where their text allows."""

    def __init__(self, book: xlsxwriter.Workbook) -> None:
        self._sheet = book.add_worksheet()
        self._date_format = book.add_format({"num_format": "yyyy-mm-dd"})
        self._datetime_format = book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        self._widths: dict[int, int] = {}

    def write(self, row: int, column: int, value: Any) -> None:
        text = to_text(value)
        if row >= _SHEET_ROWS or column >= _SHEET_COLUMNS or len(text) > _SHEET_CHARACTERS:
            raise ValueError(
                f"A sheet holds {_SHEET_ROWS:,} rows of {_SHEET_COLUMNS:,} cells of "
                f"{_SHEET_CHARACTERS:,} characters; write .csv or .parquet instead."
            )
        if row < 2:  # A date that does not fit its column shows as ####.
            self._widen(column, len(text))
        is_data = row > 0  # The header stays text.
        if isinstance(value, bool):
            self._sheet.write_boolean(row, column, value)
        elif is_data and (
            _SHEET_NUMBER.fullmatch(text) or (isinstance(value, float) and math.isfinite(value))
        ):
            self._sheet.write_number(row, column, float(text))
        elif is_data and (date := _sheet_date(text)):
            has_time = len(text) > len("2024-12-31")
            style = self._datetime_format if has_time else self._date_format
            self._sheet.write_datetime(row, column, date, style)
        elif text:
            self._sheet.write_string(row, column, text)

    def _widen(self, column: int, length: int) -> None:
        self._widths[column] = max(self._widths.get(column, 10), min(length, _MAX_COLUMN_WIDTH))
        self._sheet.set_column(column, column, self._widths[column] + 2)


def _write_workbook(tables: Iterable[Any], file: IO[bytes]) -> None:
    archive = io.BytesIO()  # In memory, as XlsxWriter leaves its archive open if a write fails.
    with (
        tempfile.TemporaryDirectory() as folder,
        xlsxwriter.Workbook(archive, {"constant_memory": True, "tmpdir": folder}) as book,
    ):
        sheet = _SheetWriter(book)
        for row, record in enumerate(_records(tables)):
            for column, value in enumerate(record):
                sheet.write(row, column, value)
    file.write(archive.getbuffer())


_WRITERS: dict[str, Writer] = {
    ".csv": write_delimited,
    ".tsv": partial(write_delimited, delimiter="\t"),
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
    ".jsonl": write_json_lines,
}


def write_file(tables: Iterable[Any], path: Path) -> int:
    """Write one or more tables atomically, in the suffix's format, and return the row count."""
    if path.suffix.lower() not in _WRITERS:
        raise ValueError(f"Cannot write {path}: its name must end in {', '.join(_WRITERS)}.")
    sizes = []

    def counted() -> Iterator[Any]:
        for table in tables:
            sizes.append(table.num_rows)
            yield table

    with atomic_write(path) as file:
        _WRITERS[path.suffix.lower()](counted(), file)
    return sum(sizes)
