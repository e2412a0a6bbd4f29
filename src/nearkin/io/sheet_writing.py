"""Writing Arrow tables as an xlsx workbook. No cell is a formula, and none is rounded or cut."""

import contextlib
import datetime
import io
import math
import re
import tempfile
from collections.abc import Iterable
from decimal import Decimal
from typing import IO, Any

import numpy as np
import xlsxwriter

from nearkin.io.plain_cells import UnwritableCellError, cell_text, convert_cells, plain_values

_NUMBER = re.compile(r"(?!-0$)-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]*[1-9])?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9]{2}:[0-9]{2})?")
_FIRST_DATE = "1900-03-01"  # Excel has a 29 February 1900, so programs disagree on earlier dates.
_MAX_COLUMN_WIDTH = 40
# Excel's limits.
_SHEET_ROWS = 1 << 20
_SHEET_COLUMNS = 1 << 14
_SHEET_CHARACTERS = 32767  # In UTF-16 code units.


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


def _sheet_values(column: Any, name: str, first_row: int) -> list[Any]:
    values = convert_cells(_sheet_value, plain_values(column), name, first_row)
    # Empty text is a blank cell, unless the column has nulls to tell it from.
    return values if column.null_count else [None if one == "" else one for one in values]


class _SheetWriter:
    """Writes rows to a new worksheet."""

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


def _append_table(sheet: _SheetWriter, table: Any) -> None:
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


def write_workbook(tables: Iterable[Any], file: IO[bytes]) -> None:
    """Write one sheet, with the names in its first row."""
    archive = io.BytesIO()  # In memory, as XlsxWriter leaves its archive open if a write fails.
    with (
        tempfile.TemporaryDirectory() as folder,
        xlsxwriter.Workbook(archive, {"constant_memory": True, "tmpdir": folder}) as book,
    ):
        sheet = _SheetWriter(book)
        for table in tables:
            _append_table(sheet, table)
    file.write(archive.getbuffer())
