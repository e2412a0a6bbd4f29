"""The neighbors command: a join of one file to another, or to itself.

The *data* are the rows that are searched. They are read whole. The queries come in chunks, unless
their matches depend on each other.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nearkin._utils.arrays import TableLike
from nearkin._utils.messages import option
from nearkin._utils.progress import report
from nearkin.io.dialect import Dialect
from nearkin.io.formats.libsvm import LABEL, with_width
from nearkin.io.formats.npy import mapped_array
from nearkin.io.reading import Chunk, concatenate_chunks, read_chunks, read_whole, require_rows
from nearkin.joining.columns import Pairing
from nearkin.joining.join import Frame, matches_frame
from nearkin.joining.matcher import Matcher, Side
from nearkin.joining.request import JoinRequest, TableNames
from nearkin.tables.cells import as_numbers
from nearkin.tables.conversion import as_table
from nearkin.workflow.saved_models import model_input, with_remembered_format

_BLOCK_CELLS = 1 << 21  # The cells of the output that are held in memory at once.


class _Rows(NamedTuple):
    """Rows of a file."""

    values: TableLike  # What is compared. It is None for the queries of a self-join.
    cells: Frame | None  # What is written beside the results.


class _Files(NamedTuple):
    """All the data, and the queries."""

    data: _Rows
    chunks: Iterator[Any]  # Of the queries; or one None, if `rows_of` needs no chunk.
    rows_of: Callable[[Any], _Rows]  # Converts one of those.


def _query_chunks(path: Path, dialect: Dialect, expected: list[str]) -> Iterator[Chunk]:
    for chunk in read_chunks(path, dialect, expected):
        if require_rows(chunk, path).matrix is not None:
            raise ValueError("The queries are a LIBSVM file, so the data must be one too.")
        yield chunk


def _float_array(path: Path, request: JoinRequest) -> NDArray[Any] | None:
    """Memory-map a ``.npy`` matrix of floats, if no option names its columns. Else give None."""
    is_unchanged = not (request.on or request.same or request.kinds) and request.model is None
    if not (is_unchanged and path.suffix.lower() == ".npy" and path.is_file()):
        return None
    array = mapped_array(path)
    return array if array.ndim == 2 and array.dtype.kind == "f" else None


def _array_files(array: NDArray[Any], queries: Path | None, dialect: Dialect) -> _Files:
    header = as_table(array[:0])

    def rows_of(chunk: Chunk | None) -> _Rows:
        if chunk is None:
            return _Rows(None, None)
        names = Pairing(header, chunk.table, TableNames()).query_names.values()
        return _Rows(np.column_stack([as_numbers(chunk.table.column(n)) for n in names]), None)

    chunks = iter([None]) if queries is None else _query_chunks(queries, dialect, header.names)
    return _Files(_Rows(array, None), chunks, rows_of)


def _libsvm_files(
    data: Chunk, queries: Path | None, dialect: Dialect, request: JoinRequest
) -> _Files:
    if request.on or request.same or request.kinds:
        raise ValueError(
            f"{option('on')}, {option('same')}, {option('ignore')} and {option('kinds')} name "
            "columns, which a LIBSVM file does not have."
        )
    assert data.matrix is not None
    matrix = data.matrix if queries is None else read_whole(queries, dialect).matrix
    if matrix is None:
        raise ValueError("The data is a LIBSVM file, so the queries must be one too.")
    # Columns that only the queries have are zero in the data, and still count.
    width = max(data.matrix.shape[1], matrix.shape[1])
    width = width if request.model is None else request.model.n_features_in_
    labels = nw.from_native(data.original.select([LABEL]), eager_only=True)
    own = _Rows(None if queries is None else with_width(matrix, width), None)
    return _Files(_Rows(with_width(data.matrix, width), labels), iter([None]), lambda _: own)


def _table_files(
    data: Chunk, queries: Path | None, dialect: Dialect, request: JoinRequest
) -> _Files:
    def rows_of(chunk: Chunk) -> _Rows:
        table = chunk.table if request.model is None else model_input(request.model, chunk.table)
        return _Rows(table, nw.from_native(chunk.original, eager_only=True))

    rows = rows_of(data)
    if queries is None:
        return _Files(rows, iter([None]), lambda _: rows._replace(values=None))
    expected = [pair.query for pair in request.on + request.same]
    expected += [] if request.on else data.table.names
    return _Files(rows, _query_chunks(queries, dialect, expected), rows_of)


def _open(data: Path, queries: Path | None, dialect: Dialect, request: JoinRequest) -> _Files:
    if (array := _float_array(data, request)) is not None:
        return _array_files(array, queries, dialect)
    if request.model is not None:
        dialect = with_remembered_format(request.model, dialect)
    expected = [pair.data for pair in request.on + request.same] or dialect.remembered.names
    whole = require_rows(read_whole(data, dialect, expected), data)
    # Where the queries' format is ambiguous, it is taken to be the data's.
    dialect = dialect._replace(remembered=whole.file_format)
    open_files = _table_files if whole.matrix is None else _libsvm_files
    return open_files(whole, queries, dialect, request)


class FileJoin:
    """A join of files, with the data indexed and the queries still to be read.

    It belongs to one command. `tables` consumes the queries, so it can be called only once.
    """

    def __init__(
        self, data: Path, queries: Path | None, dialect: Dialect, request: JoinRequest
    ) -> None:
        report("Reading", 0)
        self._data, chunks, rows_of = _open(data, queries, dialect, request)

        def matcher(rows: _Rows) -> Matcher:
            return Matcher(Side(*self._data), None if rows.values is None else Side(*rows), request)

        chunk = next(chunks)
        first = rows_of(chunk)
        self._matcher = matcher(first)
        if self._matcher.needs_all_queries and (rest := list(chunks)):
            first = rows_of(concatenate_chunks([chunk, *rest]))
            self._matcher = matcher(first)
        self._parts = chain([first], map(rows_of, chunks))
        self._n_queries = 0
        report("Reading", 1, 1)

    def tables(self) -> Iterator[pa.Table]:
        """Yield a row for each match of each query, as Arrow tables."""
        for queries in self._parts:
            first_query = self._n_queries
            frames = {"_data": self._data.cells, "_query": queries.cells}
            width = sum(frame.shape[1] for frame in frames.values() if frame is not None)
            report("Searching", first_query)
            for matches in self._matcher.matches(queries.values):
                self._n_queries = first_query + int(matches.queries[-1]) + 1
                for part in matches.split(_BLOCK_CELLS // (width + 1)):
                    rows = {"_data": part.rows, "_query": part.queries}
                    cells = {
                        key: (one, rows[key]) for key, one in frames.items() if one is not None
                    }
                    yield matches_frame(part, self._matcher.clusters, cells, "pyarrow", first_query)
                report("Searching", self._n_queries)
        report("Searching", self._n_queries, self._n_queries)

    def summary(self) -> str:
        """Say what was compared and, after `tables`, what was found."""
        return self._matcher.summary()
