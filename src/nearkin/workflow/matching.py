"""The nearest rows of one file to those of another."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nearkin._utils.arrays import Floats, Ids
from nearkin._utils.progress import report
from nearkin._utils.threads import blocks
from nearkin.index.index import Index
from nearkin.io.arrays import mapped_array
from nearkin.io.dialect import Dialect
from nearkin.io.libsvm import LABEL, with_width
from nearkin.io.reading import Chunk, read_chunks, read_whole
from nearkin.io.source import display_name
from nearkin.metrics import allows_nan
from nearkin.tables.cells import as_numbers
from nearkin.tables.dates import as_dates
from nearkin.tables.encodings import CategoryEncoding, DateEncoding, NumberEncoding, VectorEncoding
from nearkin.tables.schema import Schema
from nearkin.tables.table import Column, Table
from nearkin.workflow.predict import with_columns

_BLOCK_RESULTS = 1 << 16


class Matcher:
    """An index of a file's rows."""

    metric: str
    used: list[str]  # The names of the columns that distances are measured on.
    left_out: dict[str, str]  # The kind of each other column.
    _index: Index
    _dialect: Dialect

    def _encode_queries(self, table: Table) -> Any:
        """Turn a chunk of the file of queries into rows that the index takes."""
        raise NotImplementedError

    def _cells(self, ids: Any) -> dict[str, Any]:
        """Give the original cells of some rows, by column, to show beside the results."""
        return {}

    @property
    def n_columns(self) -> int:
        """The number of columns that distances are measured on."""
        return len(self.used)

    def _query_chunks(self, queries: Path) -> Iterator[Any]:
        """Yield the queries, as rows that the index takes."""
        for chunk in read_chunks(queries, self._dialect, self.used):
            if not chunk.original.num_rows:
                raise ValueError(f"{display_name(queries)} has no rows.")
            if chunk.matrix is not None:
                raise ValueError("The queries are a LIBSVM file, so the data must be one too.")
            yield self._encode_queries(chunk.table)

    def nearest(self, queries: Path, k: int) -> Iterator[Any]:
        """Yield a row for each neighbour of each query."""
        if k > len(self._index):
            raise ValueError(f"-k {k} is more than the {len(self._index)} rows to search.")
        n_done = 0
        for encoded in self._query_chunks(queries):
            for block in blocks(encoded.shape[0], max(1, _BLOCK_RESULTS // k)):
                report("Searching", n_done)
                distances, ids = self._index.search(encoded[block], k)
                yield self._result_table(distances, ids, n_done)
                n_done += len(ids)
        report("Searching", n_done, n_done)

    def _result_table(self, distances: Floats, ids: Ids, first_query: int) -> Any:
        queries, ranks = np.indices(ids.shape).reshape(2, -1)
        results = {
            "query": first_query + queries,
            "rank": ranks + 1,
            "row": ids.ravel(),
            "distance": distances.ravel(),
        }
        cells = {
            f"{name}_data" if name in results else name: values
            for name, values in self._cells(ids.ravel()).items()
        }
        return with_columns(pa.table(results), cells)


class _ArrayMatcher(Matcher):
    """Searches a memory-mapped array of floats, without copying it."""

    def __init__(self, array: Any, dialect: Dialect, metric: str | None) -> None:
        self.metric = metric or "euclidean"
        self.left_out = {}
        self._dialect = dialect
        self.used = [f"x{position}" for position in range(array.shape[1])]
        self._index = Index(array, self.metric, copy=False)

    def _encode_queries(self, table: Table) -> Any:
        return np.column_stack([as_numbers(column) for column in table.columns])


class _SparseMatcher(Matcher):
    """Searches the rows of a LIBSVM file."""

    def __init__(self, whole: Chunk, dialect: Dialect, metric: str | None) -> None:
        self.metric = metric or "euclidean"
        self.used = []
        self.left_out = {LABEL: "the label"}
        self._dialect = dialect
        self._matrix = whole.matrix
        self._labels = whole.original[LABEL]
        self._index = Index(self._matrix, self.metric)

    @property
    def n_columns(self) -> int:
        return int(self._matrix.shape[1])

    def _query_chunks(self, queries: Path) -> Iterator[Any]:
        matrix = read_whole(queries, self._dialect).matrix
        if matrix is None:
            raise ValueError("The data is a LIBSVM file, so the queries must be one too.")
        if matrix.shape[1] > self.n_columns:  # Such columns are zero in the data, and still count.
            self._matrix = with_width(self._matrix, matrix.shape[1])
            self._index = Index(self._matrix, self.metric)
        yield with_width(matrix, self.n_columns)

    def _cells(self, ids: Any) -> dict[str, Any]:
        return {LABEL: self._labels.take(ids)}


class _TableMatcher(Matcher):
    """Searches numbers as they are, mixed columns by Gower, or text by TF-IDF."""

    def __init__(
        self, whole: Chunk, dialect: Dialect, metric: str | None, kinds: Mapping[str, str]
    ) -> None:
        self._dialect = dialect
        self._original = whole.original
        table = whole.table
        self._schema = _matching_schema(table, kinds)
        self.used = list(self._schema.encodings)
        kind_of = {name: one.kind for name, one in self._schema.column_types.items()}
        self.left_out = {name: kind for name, kind in kind_of.items() if name not in self.used}
        self._is_text = kind_of[self.used[0]] == "text"

        non_numeric = [name for name in self.used if kind_of[name] not in ("number", "vector")]
        self.metric = metric or ("cosine" if self._is_text else "gower")
        if non_numeric and not self._is_text and self.metric not in ("gower", "hamming"):
            raise ValueError(
                f"--metric {metric} needs numbers, and the column {non_numeric[0]!r} is a "
                f"{kind_of[non_numeric[0]]}; use gower, or --ignore it."
            )
        rows = self._encode(table)
        if metric is None and not non_numeric and not np.isnan(rows).any():
            self.metric = "euclidean"
        self._index = Index(rows, self.metric, self._metric_params())

    def _metric_params(self) -> dict[str, Any] | None:
        if self.metric != "gower":
            return None
        categorical = []
        position = 0
        for encoding in self._schema.encodings.values():
            if isinstance(encoding, CategoryEncoding):
                categorical.append(position)
            position += len(encoding.fill) if isinstance(encoding, VectorEncoding) else 1
        return {"categorical": categorical}

    def _numbers(self, column: Column) -> Any:
        """Give a column as numbers, vectors, category codes or days, with NaN where missing."""
        encoding = self._schema.encodings[column.name]
        if isinstance(encoding, CategoryEncoding):
            codes, _ = encoding.encode(column).codes[0]
            return np.where(column.missing_mask(), np.nan, codes)
        if isinstance(encoding, DateEncoding):
            since_epoch = as_dates(column, encoding.day_first) - np.datetime64(0, "us")
            return since_epoch / np.timedelta64(1, "D")
        assert isinstance(encoding, NumberEncoding | VectorEncoding)
        return encoding.parse(column)

    def _encode(self, table: Table) -> Any:
        if self._is_text:
            return self._schema.encode(table).vectors[0]
        columns = [table.column(name) for name in self.used]
        numbers = [self._numbers(column) for column in columns]
        if not allows_nan(self.metric):
            reason = f"{self.metric} distance takes no gaps; pass --metric nan_euclidean or gower"
            for column, values in zip(columns, numbers, strict=True):
                parsed = Column(column.name, values, row_numbers=column.row_numbers)
                parsed.require_no_missing(reason)
        return np.column_stack(numbers)

    def _encode_queries(self, table: Table) -> Any:
        if table.has_names and self._schema.has_names:
            for name in self.used:
                if table.find(name) is None:
                    raise ValueError(
                        f"The queries have no column {name!r}; add it, or pass --ignore {name!r} "
                        "to match on the others."
                    )
        return self._encode(self._schema.align_columns(table, "the data"))

    def _cells(self, ids: Any) -> dict[str, Any]:
        cells = self._original.take(ids)
        return dict(zip(cells.column_names, cells.columns, strict=True))


def _matching_schema(table: Table, kinds: Mapping[str, str]) -> Schema:
    """Fit a schema that uses all the columns but text, or else the first column of text."""
    numeric = []
    if not table.has_names:  # A column that is constant here still adds to a query's distance.
        numeric = [column.name for column in table.columns if column.values.dtype != object]
    schema = Schema.of(table, {**dict.fromkeys(numeric, "number"), **kinds})
    schema.require_columns()
    texts = [name for name, one in schema.column_types.items() if one.kind == "text"]
    used = [name for name in schema.encodings if name not in texts] or texts[:1]
    encodings = {name: schema.encodings[name] for name in used}
    return Schema(schema.column_types, encodings, table.shape[1], table.has_names)


def _file_matcher(
    data: Path, dialect: Dialect, metric: str | None, kinds: Mapping[str, str]
) -> Matcher:
    whole = read_whole(data, dialect)
    if not whole.original.num_rows:
        raise ValueError(f"{display_name(data)} has no rows.")
    # The data settles what the queries leave open.
    dialect = dialect._replace(remembered=whole.file_format)
    if whole.matrix is None:
        return _TableMatcher(whole, dialect, metric, kinds)
    if kinds:
        raise ValueError("--ignore and --kind name columns, which a LIBSVM file does not have.")
    return _SparseMatcher(whole, dialect, metric)


def matcher_for(
    data: Path, dialect: Dialect, metric: str | None, kinds: Mapping[str, str]
) -> Matcher:
    """Index a file."""
    report("Reading", 0)
    array = None
    if data.suffix.lower() == ".npy" and data.is_file() and not kinds:
        array = mapped_array(data)
    matcher: Matcher
    if array is not None and array.ndim == 2 and array.dtype.kind == "f":
        matcher = _ArrayMatcher(array, dialect, metric)
    else:
        matcher = _file_matcher(data, dialect, metric, kinds)
    report("Reading", 1, 1)
    return matcher
