"""Arrow cells as Python values and as text, with every digit kept."""

import json
import math
from collections.abc import Callable
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
from pyarrow import compute

from nearkin.tables.table import shortened, to_text

ArrowColumn: TypeAlias = pa.Array | pa.ChunkedArray

_UNIT_EXPONENTS = {"s": 0, "ms": -3, "us": -6, "ns": -9}


class UnwritableCellError(ValueError):
    """The output format cannot hold a cell. The message is a phrase, such as "infinity"."""


class JsonType(pa.ExtensionType):
    """JSON values that share no Arrow type, such as records, or numbers among text."""

    def __init__(self) -> None:
        super().__init__(pa.string(), "nearkin.json")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: Any, serialized: bytes) -> "JsonType":
        return cls()


class Levels(NamedTuple):
    """The levels that a file declares for a category."""

    values: list[Any]
    is_ordered: bool = False

    def encoded(self, cells: ArrowColumn) -> pa.Array:
        """Make a dictionary array of cells. One that is not a level raises `ValueError`."""
        cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        levels = pa.array(self.values, cells.type)
        codes = compute.index_in(cells, levels)
        if codes.null_count > cells.null_count:
            stray = cells.filter(codes.is_null()).drop_null()[0].as_py()
            raise ValueError(f"{shortened(str(stray))!r} is not a declared level")
        return pa.DictionaryArray.from_arrays(codes, levels, ordered=self.is_ordered)


def json_array(values: list[Any]) -> pa.Array:
    """Store values as JSON text, so that JSON output gives them back unchanged."""
    texts = [None if one is None else json.dumps(one, ensure_ascii=False) for one in values]
    return pa.ExtensionArray.from_storage(JsonType(), pa.array(texts, pa.string()))


def with_json_as_text(table: pa.Table) -> pa.Table:
    """Turn a table's columns of JSON values into text."""
    for position, field in enumerate(table.schema):
        if isinstance(field.type, JsonType):
            values = python_values(table.column(position))
            texts = [None if value is None else cell_text(value) for value in values]
            table = table.set_column(position, field.name, pa.array(texts, pa.string()))
    return table


def _iso_texts(array: pa.Array) -> list[Any]:
    """Write dates, times or timestamps in ISO 8601."""
    # Python's datetime has neither nanoseconds nor years beyond 9999.
    texts = array.cast(pa.string())
    texts = compute.replace_substring_regex(texts, r"\.0+(Z|[+-][0-9]{4})?$", r"\1")
    texts = compute.replace_substring_regex(texts, r"(\.[0-9]{6})000", r"\1")
    if getattr(array.type, "tz", None):
        texts = compute.replace_substring(texts, "Z", "+0000")
        texts = compute.replace_substring_regex(texts, "([0-9]{2})$", r":\1")
    return texts.to_pylist()


def _zoned_iso_texts(array: pa.Array) -> list[Any]:
    """Write local times with their UTC offsets.

    If an offset has seconds, as some before 1900 do, write all the times in UTC instead.
    """
    local = compute.local_timestamp(array).cast(pa.int64())
    offsets = compute.subtract(local, array.cast(pa.int64())).drop_null().to_numpy()
    if (offsets % (60 * 10 ** -_UNIT_EXPONENTS[array.type.unit])).any():
        array = array.cast(pa.timestamp(array.type.unit, "UTC"))
    return _iso_texts(array)


def _seconds(array: pa.Array) -> list[Any]:
    exponent = _UNIT_EXPONENTS[array.type.unit]
    counts = array.cast(pa.int64()).to_pylist()
    return [None if one is None else Decimal(one).scaleb(exponent).normalize() for one in counts]


def _lists(array: pa.Array) -> list[Any]:
    items = iter(python_values(compute.list_flatten(array)))
    lengths = compute.list_value_length(array).to_pylist()
    return [None if length is None else list(islice(items, length)) for length in lengths]


def _records(array: pa.Array) -> list[Any]:
    names = [field.name for field in array.type]
    fields = list(map(python_values, array.flatten()))
    return [
        {name: values[row] for name, values in zip(names, fields, strict=True)}
        if is_valid
        else None
        for row, is_valid in enumerate(array.is_valid().to_pylist())
    ]


def python_values(array: ArrowColumn) -> list[Any]:
    """Convert to None, booleans, numbers, decimals, text, bytes, lists and dicts.

    A date or a time becomes ISO 8601 text, and a duration its seconds.
    """
    if isinstance(array, pa.ChunkedArray):
        return [value for chunk in array.chunks for value in python_values(chunk)]
    kind = array.type
    if isinstance(kind, JsonType):
        return [text and json.loads(text) for text in array.storage.to_pylist()]
    if pa.types.is_dictionary(kind):
        return python_values(array.dictionary_decode())
    if pa.types.is_duration(kind):
        return _seconds(array)
    if pa.types.is_timestamp(kind) and kind.tz:
        return _zoned_iso_texts(array)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
        return _iso_texts(array)
    if pa.types.is_float32(kind):  # By way of its shortest digits, so that 0.1 stays 0.1.
        return array.cast(pa.string()).cast(pa.float64()).to_pylist()
    if pa.types.is_map(kind):
        return _lists(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return _lists(array)
    return _records(array) if pa.types.is_struct(kind) else array.to_pylist()


def _decoded(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise UnwritableCellError("bytes that are not text") from None


def json_text(value: Any, is_strict: bool = True) -> str:
    """Write one of `python_values` as JSON. Strict JSON has null for NaN, and refuses infinity."""
    if isinstance(value, list):
        return f"[{', '.join(json_text(item, is_strict) for item in value)}]"
    if isinstance(value, dict):
        pairs = (f"{json_text(key)}: {json_text(item, is_strict)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, float) and math.isfinite(value):
        return repr(value)
    if isinstance(value, float) and is_strict:
        if math.isinf(value):
            raise UnwritableCellError("infinity")
        return "null"
    if isinstance(value, Decimal):
        return f"{value:f}"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    return json.encoder.encode_basestring(cell_text(value))


def cell_text(value: Any) -> str:
    """Write one of `python_values` as the text of a cell. A missing value is empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | Decimal):
        return json_text(value, is_strict=False)
    return _decoded(value) if isinstance(value, bytes) else to_text(value)


def convert_cells(
    convert: Callable[[Any], Any], values: list[Any], name: str, first_row: int
) -> list[Any]:
    """Convert each value of a column. If one cannot be written, raise an error that names it."""
    results: list[Any] = []
    try:
        for value in values:
            results.append(convert(value))
    except UnwritableCellError as error:
        raise ValueError(
            f"Row {first_row + len(results)} of the column {name!r} has {error}, which this format "
            "cannot hold; write .parquet instead."
        ) from None
    return results
