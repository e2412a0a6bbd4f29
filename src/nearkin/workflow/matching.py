"""The nearest rows of one file to those of another."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nearkin._utils.progress import report
from nearkin._utils.threads import blocks
from nearkin.index.index import Index
from nearkin.io.reading import Dialect, mapped_array, read_chunks, read_whole
from nearkin.metrics import allows_nan
from nearkin.tables.cells import as_numbers
from nearkin.tables.dates import as_dates
from nearkin.tables.encodings import CategoryEncoding, DateEncoding
from nearkin.tables.schema import Schema
from nearkin.tables.table import Column, Table
from nearkin.workflow.predict import with_columns

_BLOCK_RESULTS = 1 << 16


class Matcher:
    """An index of a file's rows."""

    metric: str
    used: list[str]
    left_out: dict[str, str]
    _index: Index
    _dialect: Dialect

    def _points(self, table: Table) -> Any:
        raise NotImplementedError

    def _cells(self, ids: Any) -> dict[str, Any]:
        return {}

    def nearest(self, queries: Path, k: int) -> Iterator[Any]:
        """Yield a row for each neighbour of each query."""
        if k > len(self._index):
            raise ValueError(f"-k {k} is more than the {len(self._index)} rows to search.")
        done = 0
        for _, table in read_chunks(queries, self._dialect, self.used):
            if not table.shape[0]:
                raise ValueError(f"{queries} has no rows.")
            points = self._points(table)
            for block in blocks(table.shape[0], max(1, _BLOCK_RESULTS // k)):
                report("Searching", done)
                distances, ids = self._index.search(points[block], k)
                numbers, ranks = np.indices(ids.shape).reshape(2, -1)
                found = {
                    "query": done + numbers,
                    "rank": ranks + 1,
                    "row": ids.ravel(),
                    "distance": distances.ravel(),
                }
                cells = {
                    f"{name}_data" if name in found else name: own
                    for name, own in self._cells(ids.ravel()).items()
                }
                yield with_columns(pa.table(found), cells)
                done += len(ids)
        report("Searching", done, done)


class _ArrayMatcher(Matcher):
    """Searches an array of floats where it lies on disk."""

    def __init__(self, array: Any, dialect: Dialect, metric: str | None) -> None:
        self.metric, self._dialect, self.left_out = metric or "euclidean", dialect, {}
        self.used = [f"x{position}" for position in range(array.shape[1])]
        self._index = Index(array, self.metric, copy=False)

    def _points(self, table: Table) -> Any:
        return np.column_stack([as_numbers(column) for column in table.columns])


class _TableMatcher(Matcher):
    """Searches numbers as they are, mixed columns by Gower, or text by TF-IDF."""

    def __init__(
        self, data: Path, dialect: Dialect, metric: str | None, kinds: Mapping[str, str]
    ) -> None:
        (self._original, table), self._dialect = read_whole(data, dialect), dialect
        if not table.shape[0]:
            raise ValueError(f"{data} has no rows.")
        # A column of numbers that is constant here still tells a query's distance.
        plain = {
            one.name: "number"
            for one in table.columns
            if not table.has_names and one.values.dtype != object
        }
        self._schema = schema = Schema.of(table, {**plain, **kinds})
        texts = [name for name, (kind, _) in schema.column_types.items() if kind == "text"]
        self.used = [name for name in schema.encodings if name not in texts] or texts[:1]
        self.left_out = {
            name: kind for name, (kind, _) in schema.column_types.items() if name not in self.used
        }
        schema.require_columns()
        self._is_text = self.used[0] in texts
        self._schema = Schema(
            schema.column_types,
            {name: schema.encodings[name] for name in self.used},
            *table.shape[1:],
            table.has_names,
        )

        others = [name for name in self.used if schema.column_types[name].kind != "number"]
        self.metric = metric or ("cosine" if self._is_text else "gower")
        if others and not self._is_text and self.metric not in ("gower", "hamming"):
            raise ValueError(
                f"--metric {metric} needs numbers, and the column {others[0]!r} is a "
                f"{schema.column_types[others[0]].kind}; use gower, or --ignore it."
            )
        rows = self._coordinates(table)
        if metric is None and not others and not np.isnan(rows).any():
            self.metric = "euclidean"
        levels = [
            at
            for at, name in enumerate(self.used)
            if isinstance(schema.encodings[name], CategoryEncoding)
        ]
        self._index = Index(
            rows, self.metric, {"categorical": levels} if self.metric == "gower" else None
        )

    def _numbers(self, column: Column) -> Any:
        encoding = self._schema.encodings[column.name]
        if isinstance(encoding, CategoryEncoding):
            return np.where(column.missing_mask(), np.nan, encoding.encode(column).codes[0][0])
        if isinstance(encoding, DateEncoding):
            return (as_dates(column, encoding.day_first) - np.datetime64(0, "us")) / np.timedelta64(
                1, "D"
            )
        return as_numbers(column)

    def _coordinates(self, table: Table) -> Any:
        if self._is_text:
            return self._schema.encode(table).vectors[0]
        columns = [table.column(name) for name in self.used]
        numbers = [self._numbers(column) for column in columns]
        for column, values in (
            zip(columns, numbers, strict=True) if not allows_nan(self.metric) else ()
        ):
            reason = f"{self.metric} distance takes no gaps; pass --metric nan_euclidean or gower"
            Column(column.name, values, row_numbers=column.row_numbers).require_no_missing(reason)
        return np.column_stack(numbers)

    def _points(self, table: Table) -> Any:
        if table.has_names and self._schema.has_names:
            for name in [name for name in self.used if table.find(name) is None][:1]:
                raise ValueError(
                    f"The queries have no column {name!r}; add it, or pass --ignore {name!r} to "
                    "match on the others."
                )
        return self._coordinates(self._schema.align_columns(table, "the data"))

    def _cells(self, ids: Any) -> dict[str, Any]:
        cells = self._original.take(ids)
        return dict(zip(cells.column_names, cells.columns, strict=True))


def matcher_for(
    data: Path, dialect: Dialect, metric: str | None, kinds: Mapping[str, str]
) -> Matcher:
    """Index a file."""
    report("Reading", 0)
    array = (
        mapped_array(data)
        if data.suffix.lower() == ".npy" and data.is_file() and not kinds
        else None
    )
    is_plain = array is not None and array.ndim == 2 and array.dtype.kind == "f"
    matcher = (
        _ArrayMatcher(array, dialect, metric)
        if is_plain
        else _TableMatcher(data, dialect, metric, kinds)
    )
    report("Reading", 1, 1)
    return matcher
