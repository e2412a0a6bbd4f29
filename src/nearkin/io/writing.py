"""Writing Arrow tables as CSV, TSV, xlsx, Parquet or JSON Lines, safe from formula injection."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from nearkin._utils.files import atomic_write
from nearkin.io.plain_cells import (
    cell_text,
    convert_cells,
    json_text,
    plain_values,
    with_json_as_text,
)
from nearkin.io.sheet_writing import write_workbook
from nearkin.tables.table import to_text

Writer = Callable[[Iterable[Any], IO[bytes]], None]

# Text that a spreadsheet would evaluate. Signed numbers and plain dashes are exempt.
_FORMULA = re.compile(r"(?!\s*[-+][-$€£]?[0-9.,\s]*(?:[eE][-+]?[0-9]+)?[%€]?$|-inf$|-+$)\s*[-+=@]")
# For Arrow: text that `_FORMULA` need not judge, as it starts harmlessly or is a plain number.
_HARMLESS = r"^(?:[^-+=@\s\pZ\pC]|-[0-9.]+$|$)"
# Results that may be infinite, which JSON Lines shows as null.
_UNBOUNDED_COLUMN = re.compile("(?:lower|upper|distance)(?:_[0-9]+)?(?:_new)*")


def _text(text: str) -> Any:
    return pa.scalar(text, pa.large_string())


def _float_texts(column: Any) -> Any:
    """Spell float64 cells as `cell_text` does. Arrow differs only where one has an exponent."""
    values = column.to_numpy()  # With NaN for a null.
    texts = pa.array(values, from_pandas=True).cast(pa.large_string())
    sizes = np.abs(values)
    is_extreme = ((sizes > 0) & (sizes < 1e-4)) | (sizes >= 1e9)
    others = pa.array(map(cell_text, values[is_extreme].tolist()), pa.large_string())
    return compute.replace_with_mask(texts, is_extreme, others)


def _column_texts(column: Any, name: str, first_row: int) -> Any:
    """Spell a column's cells. Those that are missing, and not empty text, are null."""
    if column.type in (pa.string(), pa.large_string()) or pa.types.is_integer(column.type):
        return column.cast(pa.large_string()).combine_chunks()
    if column.type == pa.float64():
        return _float_texts(column)
    if column.type == pa.bool_():
        return compute.if_else(column.combine_chunks(), _text("True"), _text("False"))
    texts = convert_cells(cell_text, plain_values(column), name, first_row)
    is_null = compute.is_null(column, nan_is_null=True).to_numpy()
    return pa.array(texts, pa.large_string(), mask=is_null)


def _without_formulas(texts: Any) -> Any:
    is_doubtful = compute.invert(compute.match_substring_regex(texts, _HARMLESS)).fill_null(False)
    doubtful = texts.filter(is_doubtful).to_pylist()
    if not doubtful:
        return texts
    escaped = ["'" + text if _FORMULA.match(text) else text for text in doubtful]
    return compute.replace_with_mask(texts, is_doubtful, pa.array(escaped, pa.large_string()))


def _fields(texts: Any, delimiter: str, is_only_column: bool) -> Any:
    """Guard and quote text as fields. Beside nulls, empty text is quoted to tell it from them."""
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


def _write_lines(columns: list[Any], file: IO[bytes], delimiter: str) -> None:
    fields = [_fields(texts, delimiter, len(columns) == 1) for texts in columns]
    lines = compute.binary_join_element_wise(*fields, _text(delimiter))
    file.write(b"\r\n".join([*lines.cast(pa.large_binary()).to_pylist(), b""]))


def write_delimited(tables: Iterable[Any], file: IO[bytes], delimiter: str = ",") -> None:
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


def _json_members(column: Any, name: str, first_row: int) -> list[str]:
    values = plain_values(column)
    if _UNBOUNDED_COLUMN.fullmatch(name) and pa.types.is_floating(column.type):
        values = list(map(to_json_value, values))
    key = json_text(name)
    return [f"{key}: {text}" for text in convert_cells(json_text, values, name, first_row)]


def write_json_lines(tables: Iterable[Any], file: IO[bytes]) -> None:
    """Write an object for each row."""
    n_rows = 0
    for table in tables:
        pairs = zip(table.columns, table.column_names, strict=True)
        columns = [_json_members(column, name, n_rows + 1) for column, name in pairs]
        lines = (f"{{{', '.join(members)}}}\n" for members in zip(*columns, strict=True))
        file.write("".join(lines).encode())
        n_rows += table.num_rows


def _write_parquet(tables: Iterable[Any], file: IO[bytes]) -> None:
    tables = map(with_json_as_text, tables)
    first = next(tables)
    with parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


_WRITERS: dict[str, Writer] = {
    ".csv": write_delimited,
    ".tsv": partial(write_delimited, delimiter="\t"),
    ".xlsx": write_workbook,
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
