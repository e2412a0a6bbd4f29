"""Reading a sheet of a workbook."""

import datetime
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pyarrow as pa
from python_calamine import CalamineSheet, CalamineWorkbook, CellError
from xlsxwriter.utility import xl_rowcol_to_cell

from nearkin._utils.arrays import MAX_EXACT_INTEGER
from nearkin._utils.messages import option
from nearkin.io.batches import Batch, check_cell_count, concatenate
from nearkin.io.detect.header import Record
from nearkin.io.detect.layout import Block, find_layout, read_head, table_batches
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.source import Source, refusing_damage
from nearkin.tables.table import name_key, to_text

Range = tuple[tuple[int, int], tuple[int, int]]  # The row and column of its first and last cell.

_FORMAT_NAME = "a workbook"
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def _cell_text(value: Any) -> str:
    if isinstance(value, CellError):
        return value.value
    return value.isoformat() if isinstance(value, datetime.date) else to_text(value)


def _records(rows: list[list[Any]]) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        yield number, [] if row.count("") == len(row) else list(map(_cell_text, row))


def _ods_merges(path: Path, sheet_name: str) -> list[Range]:
    """Find the merged cells of an ODS file, which Calamine does not read."""
    with zipfile.ZipFile(path) as archive:
        content = archive.read("content.xml")
    if b"covered-table-cell" not in content:
        return []

    def count(element: ElementTree.Element, name: str) -> int:
        return int(element.get(f"{_ODS_TABLE}number-{name}", 1))

    tables = ElementTree.fromstring(content).iter(f"{_ODS_TABLE}table")
    table = next(one for one in tables if one.get(f"{_ODS_TABLE}name") == sheet_name)
    merges = []
    top = 0
    for row in table.iter(f"{_ODS_TABLE}table-row"):
        left = 0
        for cell in row:
            height, width = count(cell, "rows-spanned"), count(cell, "columns-spanned")
            if height > 1 or width > 1:
                merges.append(((top, left), (top + height - 1, left + width - 1)))
            left += count(cell, "columns-repeated")
        top += count(row, "rows-repeated")
    return merges


def _sheet_rows(sheet: CalamineSheet, merges: list[Range], source: str) -> list[list[Any]]:
    """Give the cells from A1 on. A merged value is copied to its cells, unless it is a title."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    n_unmerged = sum(map(len, rows))
    for (top, left), (bottom, right) in merges:
        if top >= len(rows) or left >= len(rows[top]):
            continue
        value = rows[top][left]
        if right > left and isinstance(value, str) and rows[top].count("") >= len(rows[top]) - 1:
            continue
        for row in rows[top : bottom + 1]:
            width = len(row[left : right + 1])
            row[left : right + 1] = [value] * width
            n_unmerged -= max(width, 1)
        if n_unmerged < 0:
            raise ValueError(f"{source} has merged cells that overlap; unmerge them.")
    return rows


def _choose_sheet(
    source: Source, dialect: Dialect, expected: Collection[str]
) -> tuple[str, list[list[Any]]]:
    """Give the name and the rows of the sheet that holds the table.

    That is the sheet that the user named, or the only one with cells, or the one that has the most
    `expected` columns.
    """
    is_ods = source.suffix == ".ods"
    with source.path.open("rb") as file, refusing_damage(source.name, _FORMAT_NAME):
        book = CalamineWorkbook.from_filelike(file)
    sheets = {}
    for name in book.sheet_names:
        if dialect.sheet not in (None, name):
            continue
        with refusing_damage(source.name, _FORMAT_NAME):
            sheet = book.get_sheet_by_name(name, load_merged_cells=not is_ods)
            if not sheet.height or sheet.end is None:
                continue
            merges = _ods_merges(source.path, name) if is_ods else sheet.merged_cell_ranges
        check_cell_count(source, sheet.end[0] + 1, sheet.end[1] + 1)
        sheets[name] = _sheet_rows(sheet, merges or [], source.name)
    names = list(sheets)
    if len(names) > 1:
        keys = set(map(name_key, expected))
        n_found = dict.fromkeys(names, 0)
        for name, rows in sheets.items():
            with suppress(ValueError):  # A sheet of notes need not be a table.
                layout = find_layout(read_head(_records(rows)), dialect, expected, source.name)
                if layout.header and layout.rows:
                    n_found[name] = len(keys.intersection(map(name_key, layout.names)))
        names = [name for name in names if n_found[name] == max(n_found.values())]
    if not sheets and dialect.sheet is None:
        raise ValueError(f"{source.name} is empty.")
    if len(names) != 1:
        listed = ", ".join(map(repr, book.sheet_names))
        raise ValueError(
            f"{source.name} has the sheets {listed}; pass {option('sheet')} with the one that "
            "holds the table."
        )
    return names[0], sheets[names[0]]


def _uncalculated_formula(path: Path, sheet_name: str) -> str | None:
    """Find a formula of an xlsx file that has no stored value, which Calamine reads as a gap."""
    with zipfile.ZipFile(path) as archive:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        sheet = next(one for one in book.iterfind(".//{*}sheet") if one.get("name") == sheet_name)
        link_id = next(value for key, value in sheet.items() if key.endswith("}id"))
        target = next(link.attrib["Target"] for link in links if link.get("Id") == link_id)
        member = target[1:] if target.startswith("/") else f"xl/{target}"
        content = archive.read(member)
        if b"</f>" not in content and b":f>" not in content:
            return None
        stored = {}
        with archive.open(member) as file:
            for _, element in ElementTree.iterparse(file):
                if element.tag.endswith("}c") and element.find("{*}f") is not None:
                    value = element.findtext("{*}v")
                    if value is None or (not value and element.get("t") != "str"):
                        return element.get("r", "?")
                    stored[element.get("r", "?")] = value
                elif element.tag.endswith("}row"):
                    element.clear()
    # XlsxWriter stores 0 for every formula, and asks the spreadsheet to calculate them on opening.
    is_stale = book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    return next(iter(stored)) if is_stale and set(stored.values()) == {"0"} else None


def _refuse_errors(rows: list[list[Any]], first_row: int, place: str) -> None:
    for row in range(first_row, len(rows)):
        for column, value in enumerate(rows[row]):
            if isinstance(value, CellError):
                raise ValueError(
                    f"The cell {xl_rowcol_to_cell(row, column)} of {place} holds the error "
                    f"{value.value}; correct or empty that cell."
                )


def _number_column(values: list[Any]) -> pa.Array | None:
    """Give a column as numbers if every cell is a number or empty, and otherwise None."""
    numbers = [None if value == "" else value for value in values]
    present = [number for number in numbers if number is not None]
    if not present or not all(type(number) in (int, float) for number in present):
        return None
    column = pa.array([None if one is None else float(one) for one in numbers], pa.float64())
    is_whole = all(abs(number) < MAX_EXACT_INTEGER and number % 1 == 0 for number in present)
    return column.cast(pa.int64()) if is_whole else column


def read_workbook(source: Source, dialect: Dialect, expected: Collection[str]) -> Iterator[Batch]:
    """Read a whole sheet. A column of numbers stays numbers, and any other becomes text."""
    name, rows = _choose_sheet(source, dialect, expected)
    place = f"the sheet {name!r} of {source.name}"
    with refusing_damage(source.name, _FORMAT_NAME):
        cell = _uncalculated_formula(source.path, name) if source.suffix == ".xlsx" else None
    if cell:
        raise ValueError(
            f"The cell {cell} of {place} holds a formula with no stored value; open the workbook "
            "in a spreadsheet, recalculate it and save it."
        )
    head = read_head(_records(rows))
    layout = find_layout(head, dialect, expected, source.name)
    _refuse_errors(rows, head[layout.n_titles][0] - 1, place)
    rest = Block.of([one for one in _records(rows) if one[0] > head[-1][0]], layout.width)
    file_format = FileFormat(_FORMAT_NAME, decimal=".", sheet=name)
    whole = concatenate(
        list(table_batches(layout, lambda: [rest], file_format, dialect, source.name))
    )
    cells = whole.cells
    decimal = None
    for index, position in enumerate(layout.kept):
        values = [rows[number - 1][position] for number in whole.row_numbers]
        if (numbers := _number_column(values)) is not None:
            cells = cells.set_column(index, layout.names[index], numbers)
        elif any(type(value) is float and value % 1 for value in values):
            decimal = "."  # A number among text has become text, with a point.
    yield whole._replace(cells=cells, file_format=whole.file_format._replace(decimal=decimal))
