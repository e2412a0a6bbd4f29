"""Reading a Parquet file, or a folder of them that may be partitioned as ``year=2024/``."""

from collections.abc import Collection, Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from nearkin.io.batches import Batch, rows_per_batch
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.source import Source, refusing_damage

_BUFFER_BYTES = 1 << 16
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def parquet_files(folder: Path) -> list[Path]:
    """List a folder's Parquet files, without hidden ones such as those in ``_temporary/``."""
    files = []
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        is_hidden = any(part.startswith((".", "_")) and "=" not in part for part in parts)
        if path.suffix.lower() in (".parquet", ".pq") and path.is_file() and not is_hidden:
            files.append(path)
    if not files:
        raise ValueError(f"{folder} is not a folder with .parquet files in it.")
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


def _with_range_index(table: pa.Table, first_row: int) -> pa.Table:
    """Add a named pandas ``RangeIndex`` as a column. It is stored only in the metadata."""
    for index in (table.schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and index.get("name") not in (None, *table.column_names):
            positions = np.arange(first_row, first_row + table.num_rows)
            values = pa.array(index["start"] + index["step"] * positions)
            table = table.add_column(0, str(index["name"]), values)
    return table.replace_schema_metadata()


def _file_tables(path: Path, keys: dict[str, str | None], source: Source) -> Iterator[pa.Table]:
    """Yield an empty table that has the file's schema, and then the rows in batches."""

    def completed(table: pa.Table, first_row: int) -> pa.Table:
        for column in table.columns:
            if not pa.types.is_primitive(column.type) and not pa.types.is_decimal(column.type):
                column.validate(full=True)  # Arrow does not check that the text it reads is UTF-8.
        table = _with_range_index(table, first_row)
        for name, value in keys.items():
            if name not in table.column_names:
                column = pa.repeat(pa.scalar(value, pa.string()), table.num_rows)
                table = table.append_column(name, column)
        return table

    file_name = source.name if path == source.path else str(path)
    with path.open("rb") as stream, refusing_damage(file_name, "a Parquet file"):
        # In nanoseconds, which are the default, an INT96 date after 2262 would overflow.
        file = parquet.ParquetFile(
            stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us"
        )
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
    schemas = [next(_file_tables(path, keys, source)).schema for path, keys in files.items()]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    n_rows = 0
    for path, keys in files.items():
        for table in _file_tables(path, keys, source):
            if table.schema != schema:
                tables = [schema.empty_table(), table]
                table = pa.concat_tables(tables, promote_options="permissive").cast(schema)
            yield Batch(table, np.arange(n_rows, n_rows + table.num_rows) + 1, file_format)
            n_rows += table.num_rows
