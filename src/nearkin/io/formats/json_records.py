"""Reading JSON Lines, a JSON array, and the forms that pandas writes."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from nearkin._utils.arrays import MAX_EXACT_INTEGER
from nearkin.io.batches import MAX_BATCH_OBJECTS, Batch, check_cell_count, rows_per_batch
from nearkin.io.cell_values import Levels, json_array
from nearkin.io.detect.header import MAX_TITLE_ROWS, find_header
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.source import Source, refusing_damage
from nearkin.tables.table import ParseHints, name_key, shortened, to_text

Rows = Iterable[tuple[int, Any]]  # Each row's number, and its object or array.

_MAX_DEPTH = 100  # Well within Python's recursion limit.
_MAX_ROW_DIGITS = 7  # A longer number as a row's key is a Unix time or an id.
_HINTS = ParseHints(has_unix_times=True)  # By default, pandas writes a date as Unix time.
# For each type of column that may be a declared category, the kinds that its levels may have.
_LEVEL_KINDS = {"string": {"str"}, "int64": {"int"}, "double": {"int", "float"}}
# A column gets the first type that allows all its kinds of value. If none does, it is `JsonType`.
_ARROW_TYPES = [
    ({"bool"}, pa.bool_()),
    ({"int"}, pa.int64()),
    ({"int", "float"}, pa.float64()),
    ({"ints"}, pa.list_(pa.int64())),
    ({"ints", "floats"}, pa.list_(pa.float64())),
]


class _RepeatedKeyError(ValueError):
    """An object has a key twice, of which ``json`` would keep the last value."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        twice = next(key for key, n in Counter(key for key, _ in pairs).items() if n > 1)
        raise _RepeatedKeyError(f"the key {shortened(twice)!r} is repeated")
    return values


_decode = json.JSONDecoder(object_pairs_hook=_object).decode


def _kind(value: Any) -> str:
    """Classify a value for `_ARROW_TYPES`. An integer that a float would round is ``long``."""
    if type(value) is int and abs(value) > MAX_EXACT_INTEGER:
        return "long"
    if type(value) is list:
        types = set(map(type, value)) - {type(None)}
        has_long = int in types and any(
            abs(item) > MAX_EXACT_INTEGER for item in value if type(item) is int
        )
        if types <= {int, float} and not has_long:
            return "floats" if float in types else "ints"
    return type(value).__name__


def _is_too_deep(value: Any) -> bool:
    """Tell whether lists and objects nest so deeply that writing them would overflow the stack."""
    level = [value]
    for _ in range(_MAX_DEPTH):
        items = (item for one in level for item in (one.values() if type(one) is dict else one))
        if not (level := [item for item in items if type(item) in (list, dict)]):
            return False
    return True


def _column(values: list[Any], kinds: set[str]) -> pa.Array:
    for allowed, arrow_type in _ARROW_TYPES:
        if kinds and kinds <= allowed:
            return pa.array(values, arrow_type)
    return pa.array(values, pa.string()) if kinds <= {"str"} else json_array(values)


def _line_rows(source: Source) -> Rows:
    with source.open_text() as file:
        for number, line in enumerate(file, 1):
            line = line.strip().lstrip("\ufeff")
            if not line:
                continue
            try:
                yield number, _decode(line)
            except (ValueError, RecursionError) as error:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise ValueError(
                    f"Line {number} of {source.name} is not a JSON object ({cause}); each row "
                    "needs a line of its own."
                ) from None


def _is_json_lines(source: Source) -> bool:
    """Tell whether the first line is a row, and not a whole document or the start of one."""
    with source.open_text() as file:
        lines = list(islice(filter(str.strip, file), 2))
    if len(lines) < 2:
        is_array = "".join(lines).lstrip().startswith("[")
        return source.suffix in (".jsonl", ".ndjson") and not is_array
    try:
        json.loads(lines[0])
    except (ValueError, RecursionError):
        return lines[0].strip() != "{" and lines[1].lstrip().startswith("{") and "[" not in lines[0]
    return True


def _is_by_column(document: dict[str, Any], expected: Collection[str], source: str) -> bool:
    """Tell pandas' default form, ``{column: {row: cell}}``, from ``{row: {column: cell}}``."""
    inner_keys = {key for values in document.values() for key in values}
    if all(map(str.isdigit, inner_keys)):
        return True
    if all(map(str.isdigit, document)):
        return False
    keys = set(map(name_key, expected))
    is_outer = not keys.isdisjoint(map(name_key, document))
    is_inner = not keys.isdisjoint(map(name_key, inner_keys))
    if is_outer == is_inner:
        raise ValueError(
            f"The keys of {source} could name its columns or its rows; write it with "
            "to_json(orient='records')."
        )
    return is_outer


def _keyed_rows(rows: dict[str, dict[str, Any]]) -> list[Any]:
    """List the rows of a dict. Its keys become a column, unless they look like row numbers."""
    are_row_numbers = all(key.isdigit() and len(key) <= _MAX_ROW_DIGITS for key in rows)
    if are_row_numbers or any("index" in row for row in rows.values()):
        return list(rows.values())
    return [{"index": key, **row} for key, row in rows.items()]


def _named_rows(names: list[Any], rows: Iterable[Any], source: str) -> list[Any]:
    """Turn rows that are arrays into objects whose keys are `names`."""
    if len(set(map(str, names))) < len(names):
        raise ValueError(f"{source} has two columns of one name; rename or delete one.")
    keys = list(map(str, names))
    try:
        # A row that is no array is kept or refused later. Zipping would take its keys or letters.
        return [
            dict(zip(keys, row, strict=True)) if isinstance(row, list | tuple) else row
            for row in rows
        ]
    except ValueError:
        raise ValueError(f"The columns of {source} are not equally long.") from None


def _document_rows(document: Any, expected: Collection[str], source: str) -> list[Any]:
    """Give the rows of a whole document, in any form that pandas' ``to_json(orient=)`` writes."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise ValueError(f"{source} holds one JSON value, and not a table.")
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        named = _named_rows(document["columns"], document["data"], source)
        index: Any = document.get("index")
        is_keyed = isinstance(index, list) and all(isinstance(row, dict) for row in named)
        if is_keyed and len(index) == len(set(map(str, index))) == len(named):
            return _keyed_rows(dict(zip(map(str, index), named, strict=True)))
        return named
    values = list(document.values())
    tables = [one for one in values if isinstance(one, list) and one and isinstance(one[0], dict)]
    if len(tables) == 1:  # As in {"schema": ..., "data": [...]}.
        return tables[0]
    if tables:
        raise ValueError(f"{source} holds several arrays of objects; save the one that you need.")
    if values and all(isinstance(one, list) for one in values):
        return _named_rows(list(document), zip(*values, strict=True), source)
    if not values or not all(isinstance(one, dict) for one in values):
        return [document]
    if not _is_by_column(document, expected, source):
        return _keyed_rows(document)
    rows: dict[str, dict[str, Any]] = {}
    for name, cells in document.items():
        for key, cell in cells.items():
            rows.setdefault(key, {})[name] = cell
    return _keyed_rows(rows)


def _with_header(
    rows: list[Any], dialect: Dialect, expected: Collection[str], source: str
) -> list[Any]:
    """Turn arrays into objects, if the first array is a header."""
    head = rows[:MAX_TITLE_ROWS]
    if not head or not all(isinstance(row, list) and row for row in head):
        return rows
    records = [(number, list(map(to_text, row))) for number, row in enumerate(head, 1)]
    are_strings = all(isinstance(cell, str) for cell in head[0])
    position, n_rows = find_header(records, dialect, expected, source) if are_strings else (0, 0)
    return _named_rows(rows[0], rows[n_rows:], source) if n_rows and not position else rows


def _declared_levels(document: Any) -> dict[str, Levels]:
    """Give the categories that a Table Schema declares, as ``to_json(orient="table")`` writes."""
    try:
        return {
            field["name"]: Levels(field["constraints"]["enum"], field.get("ordered") is True)
            for field in document["schema"]["fields"]
            if "enum" in field.get("constraints", ())
        }
    except (LookupError, TypeError, AttributeError):  # It has no such schema.
        return {}


def _load(source: Source) -> Any:
    with source.open_text() as file:
        text = file.read()
    try:
        return _decode(text) if text.strip() else []
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source.name} is not valid JSON: {error}.") from None


def _as_objects(rows: Rows, source: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Give each row as an object. The cells of an array are named x0, x1 and so on."""
    width = None
    for count, (number, row) in enumerate(rows):
        if not count and isinstance(row, list):
            width = len(row)
        if width is None and isinstance(row, dict):
            yield number, row
        elif isinstance(row, list) and len(row) == width:
            yield number, {f"x{position}": cell for position, cell in enumerate(row)}
        elif row is not None:
            wanted = "a JSON object" if width is None else f"an array of {width} cells"
            raise ValueError(f"Row {number} of {source} is not {wanted}.")


def _batches(
    rows: Callable[[], Rows], file_format: FileFormat, source: Source, declared: dict[str, Levels]
) -> Iterator[Batch]:
    """Read the rows twice: first to find the columns and their types, and then to convert them."""
    kinds: dict[str, set[str]] = {}
    widest = 1
    n_rows = 0
    for number, row in _as_objects(rows(), source.name):  # A key may first appear in any row.
        n_rows += 1
        n_values = len(kinds)
        for name, value in row.items():
            seen = kinds.setdefault(name, set())
            if value is not None:
                seen.add(kind := _kind(value))
                if kind in ("list", "dict") and _is_too_deep(value):
                    raise ValueError(
                        f"Row {number} of {source.name} nests more than {_MAX_DEPTH} levels deep, "
                        "which is the limit; flatten it."
                    )
            if type(value) is list:
                n_values += len(value)
        widest = max(widest, n_values)
    if not kinds:
        raise ValueError(f"{source.name} is empty.")
    check_cell_count(source, n_rows, len(kinds))
    if any({"float", "str"} <= seen for seen in kinds.values()):
        file_format = file_format._replace(decimal=".")  # Those numbers become text, with a point.
    has_names = not isinstance(next(iter(rows()))[1], list)
    objects = _as_objects(rows(), source.name)
    while block := list(islice(objects, rows_per_batch(widest, MAX_BATCH_OBJECTS))):
        columns = {
            name: _column([row.get(name) for _, row in block], column_kinds)
            for name, column_kinds in kinds.items()
        }
        for name in declared.keys() & columns.keys():
            allowed = _LEVEL_KINDS.get(str(columns[name].type), set())
            with refusing_damage(source.name, "JSON with a schema"):
                if allowed and set(map(_kind, declared[name].values)) <= allowed:
                    columns[name] = declared[name].encoded(columns[name])
        row_numbers = np.array([number for number, _ in block], np.int64)
        yield Batch(pa.table(columns), row_numbers, file_format, has_names, _HINTS)


def read_json(source: Source, dialect: Dialect, expected: Collection[str]) -> Iterator[Batch]:
    """Read JSON Lines a block at a time, or any other JSON whole."""
    if _is_json_lines(source):
        file_format = FileFormat("JSON Lines", source.encoding)
        return _batches(partial(_line_rows, source), file_format, source, {})
    document = _load(source)
    rows = _document_rows(document, expected, source.name)
    rows = _with_header(rows, dialect, expected, source.name)
    file_format = FileFormat("JSON", source.encoding)
    return _batches(lambda: enumerate(rows, 1), file_format, source, _declared_levels(document))
