"""Reading a Parquet file, or a folder of them that may be partitioned as ``year=2024/``."""

import base64
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from nearkin.io.batches import Batch, rows_per_batch
from nearkin.io.cell_values import Levels
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.source import Source, refusing_damage, unsupported

PARQUET_SUFFIXES = (".parquet", ".pq")

_BUFFER_BYTES = 1 << 16
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# These formats keep deleted and replaced rows in their files, and a log that says which are live.
_TABLE_LOGS = {
    "_delta_log": "a Delta Lake table",
    "metadata/*.metadata.json*": "an Iceberg table",
    ".hoodie": "a Hudi table",
}
_PERIOD = re.compile(r"period\[[0-9]*(?P<unit>\w+)(?:-(?P<end>\w+))?\]")  # Such as period[Q-DEC].
_PERIOD_UNITS = {"H": "h", "min": "m", "T": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}
_MONTHS = "JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC"
_DAYS = "SUN MON TUE WED THU FRI SAT"

_log = logging.getLogger(__name__)


def _refuse_logged_tables(folder: Path, files: list[Path]) -> None:
    """Refuse a folder that is, holds, or is a partition of, a table with a transaction log."""
    root = folder.resolve()
    while "=" in root.name or root.name == "data":
        root = root.parent
    inner = {parent for path in files for parent in path.parents if parent.is_relative_to(folder)}
    for one in root, *sorted(inner):
        for pattern, format_name in _TABLE_LOGS.items():
            if any(one.glob(pattern)):
                raise unsupported(one, format_name)


def _is_parquet(path: Path) -> bool:
    """Tell by a file's suffix, or else by its first bytes, as Hive names a file ``000000_0``."""
    with path.open("rb") as file:
        return path.suffix.lower() in PARQUET_SUFFIXES or file.read(4) == b"PAR1"


def parquet_files(folder: Path) -> list[Path]:
    """List a folder's Parquet files, without hidden ones such as those in ``_temporary/``."""
    visible = []
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        is_hidden = any(part.startswith((".", "_")) and "=" not in part for part in parts)
        if path.is_file() and not is_hidden:
            visible.append(path)
    _refuse_logged_tables(folder, visible)
    files = list(filter(_is_parquet, visible))
    if not files:
        raise ValueError(f"{folder} is not a folder with .parquet files in it.")
    if others := sorted(set(visible) - set(files)):
        more = f", and {len(others) - 1:,} more" if len(others) > 1 else ""
        _log.warning("Left out %s, which is not a Parquet file%s.", others[0], more)
    return files


def partition_keys(path: Path, folder: Path) -> dict[str, str | None]:
    """Give the columns that a file's path under `folder` sets, as ``year=2024/`` does.

    The values stay text, so that 007 keeps its zeros.
    """
    keys = {}
    for part in path.relative_to(folder).parts[:-1]:
        name, sign, value = part.partition("=")
        if name and sign:
            keys[unquote(name)] = None if value == _NULL_PARTITION else unquote(value)
    return keys


def _period_starts(column: pa.ChunkedArray, unit: str, end: str | None) -> pa.Array:
    """Give the first instant of pandas' periods, which are stored as counts from 1970."""
    stored = pa.chunked_array([getattr(one, "storage", one) for one in column.chunks], pa.int64())
    counts = stored.fill_null(0).to_numpy()
    if unit in ("Y", "A", "Q"):
        last_month = _MONTHS.split().index(end or "DEC")
        counts, unit = counts * (3 if unit == "Q" else 12) + last_month - 11, "M"
    elif unit == "W":  # With weeks that end on Sunday, number 0 starts on 22 December 1969.
        counts, unit = counts * 7 - 10 + _DAYS.split().index(end or "SUN"), "D"
    elif unit == "B":  # Weekdays are counted, from a Thursday.
        counts, unit = counts + (counts + 3) // 5 * 2, "D"
    starts = counts.astype(f"datetime64[{_PERIOD_UNITS.get(unit, unit)}]")
    starts = starts.astype("datetime64[D]" if unit in ("M", "D") else "datetime64[us]")
    return pa.array(starts, mask=stored.is_null().to_numpy())


def _as_pandas_declares(
    table: pa.Table, first_row: int, n_rows: int, unusable_indexes: set[str]
) -> pa.Table:
    """Turn periods into dates, and add a named ``RangeIndex``, which only the metadata holds.

    A file that holds part of a frame may declare the whole frame's range. So a range is used only
    if it has the file's `n_rows`, and otherwise its name is added to `unusable_indexes`.
    """
    metadata = table.schema.pandas_metadata or {}
    for column in metadata.get("columns", []):
        name = column.get("field_name")
        period = _PERIOD.fullmatch(str(column.get("numpy_type")))
        if period and name in table.column_names and not pa.types.is_temporal(table[name].type):
            starts = _period_starts(table[name], period["unit"], period["end"])
            table = table.set_column(table.column_names.index(name), name, starts)
    for index in metadata.get("index_columns", []):
        if isinstance(index, dict) and index.get("name") not in (None, *table.column_names):
            labels = range(index["start"], index["stop"], index["step"])
            if len(labels) == n_rows:
                values = pa.array(labels[first_row : first_row + table.num_rows], pa.int64())
                table = table.add_column(0, str(index["name"]), values)
            else:
                unusable_indexes.add(str(index["name"]))
    return table.replace_schema_metadata()


@contextmanager
def _opened(path: Path, source: Source, **options: Any) -> Iterator[Any]:
    file_name = source.name if path == source.path else str(path)
    with path.open("rb") as stream, refusing_damage(file_name, "a Parquet file"):
        # In nanoseconds, which are the default, an INT96 date after 2262 would overflow.
        yield parquet.ParquetFile(
            stream,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",
            **options,
        )


def _lost_categories(file: Any) -> dict[str, bool]:
    """Map the categories that Arrow would read as their values to whether they are ordered."""
    if stored := (file.metadata.metadata or {}).get(b"ARROW:schema"):
        fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))
        declared = {
            one.name: one.type.ordered for one in fields if pa.types.is_dictionary(one.type)
        }
    else:
        declared = {
            column["name"]: column["metadata"]["ordered"]
            for column in (file.schema_arrow.pandas_metadata or {}).get("columns", [])
            if column.get("pandas_type") == "categorical"
        }
    return {
        one.name: bool(declared[one.name])
        for one in file.schema_arrow
        if one.name in declared and (pa.types.is_primitive(one.type) or one.type == pa.string())
    }


def _lost_levels(paths: Collection[Path], source: Source) -> dict[str, Levels]:
    """Read the levels of all the files' `_lost_categories`.

    Levels of text keep their stored order. That of others cannot be read, so they are sorted.
    """
    found: dict[str, Levels] = {}
    for path in paths:
        with _opened(path, source) as file:
            found |= {name: Levels([], flag) for name, flag in _lost_categories(file).items()}
    for path in paths if found else []:
        with _opened(path, source) as file:
            names = [name for name in found if name in file.schema_arrow.names]
        with _opened(path, source, read_dictionary=names) as file:
            for batch in file.iter_batches(columns=names):
                for name in names:
                    is_text = pa.types.is_dictionary(batch[name].type)
                    new = batch[name].dictionary if is_text else batch[name].unique().drop_null()
                    values = list(dict.fromkeys([*found[name].values, *new.to_pylist()]))
                    found[name] = found[name]._replace(values=values if is_text else sorted(values))
    return found


def _file_tables(
    path: Path, keys: dict[str, str | None], source: Source, unusable_indexes: set[str]
) -> Iterator[pa.Table]:
    """Yield an empty table that has the file's schema, and then the rows in batches."""

    def completed(table: pa.Table, first_row: int) -> pa.Table:
        for column in table.columns:
            if not pa.types.is_primitive(column.type) and not pa.types.is_decimal(column.type):
                column.validate(full=True)  # Arrow does not check that the text it reads is UTF-8.
        table = _as_pandas_declares(table, first_row, file.metadata.num_rows, unusable_indexes)
        for name, value in keys.items():
            if name not in table.column_names:
                column = pa.repeat(pa.scalar(value, pa.string()), table.num_rows)
                table = table.append_column(name, column)
        return table

    with _opened(path, source) as file:
        yield completed(file.schema_arrow.empty_table(), 0)
        size = rows_per_batch(len(file.schema_arrow))
        first_row = 0
        for batch in file.iter_batches(size):
            yield completed(pa.Table.from_batches([batch], file.schema_arrow), first_row)
            first_row += batch.num_rows


def read_parquet(source: Source, dialect: Dialect, expected: Collection[str]) -> Iterator[Batch]:
    """Read a file or a folder. The files of a folder may have different columns."""
    if source.path.is_dir():
        files = {path: partition_keys(path, source.path) for path in parquet_files(source.path)}
        file_format = FileFormat("a folder of Parquet files")
    else:
        files = {source.path: dict(dialect.partition_keys)}
        file_format = FileFormat("Parquet")
    unusable_indexes: set[str] = set()
    schemas = [
        next(_file_tables(path, keys, source, unusable_indexes)).schema
        for path, keys in files.items()
    ]
    for name in sorted(unusable_indexes):
        _log.warning(
            "Left out the index %r, as the Parquet metadata gives it another number of rows; to "
            "keep it, write the frame with index=True.",
            name,
        )
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    categories = _lost_levels(files, source)
    n_rows = 0
    for path, keys in files.items():
        for table in _file_tables(path, keys, source, unusable_indexes):
            if table.schema != schema:
                tables = [schema.empty_table(), table]
                table = pa.concat_tables(tables, promote_options="permissive").cast(schema)
            for name, levels in categories.items():
                position = schema.names.index(name)
                table = table.set_column(position, name, levels.encoded(table[name]))
            yield Batch(table, np.arange(n_rows, n_rows + table.num_rows) + 1, file_format)
            n_rows += table.num_rows
