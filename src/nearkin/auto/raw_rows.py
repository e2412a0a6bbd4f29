"""The training rows as the user gave them, by id."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin.storage.objects import stored
from nearkin.tables.cells import as_numbers
from nearkin.tables.dates import as_dates
from nearkin.tables.schema import Schema
from nearkin.tables.table import Column, Table


def _kept(column: Column, schema: Schema) -> NDArray[Any]:
    """Give a column's values in a form that needs no guessing to read again, and can be saved."""
    kind = schema.column_types[column.name].kind
    if kind == "number":
        is_single = column.values.dtype == np.float32
        return column.values.copy() if is_single else as_numbers(column)
    if kind == "date":
        return as_dates(column, getattr(schema.encodings[column.name], "day_first", None)).copy()
    texts, places = column.cells
    return np.array(texts, object)[places]


def _joined(parts: list[Any]) -> Any:
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


@stored
class RawRows(NamedTuple):
    """Runs of rows, each less than half as long as the one before, so that adding is cheap."""

    names: list[str]  # Of the columns kept; empty for a sparse matrix.
    runs: list[list[Any]]  # Each has the ids, and then each column's values or the matrix.

    @classmethod
    def of(cls, schema: Schema) -> "RawRows":
        """Start with no rows. Columns that the user asked to ignore are not kept."""
        return cls(
            [name for name, (kind, _) in schema.column_types.items() if kind != "ignore"], []
        )

    def added(self, ids: NDArray[np.int64], rows: Any, schema: Schema) -> "RawRows":
        """Add conformed rows."""
        values = [_kept(rows.column(name), schema) for name in self.names] or [rows]
        runs, new = list(self.runs), [ids, *values]
        while runs and len(runs[-1][0]) <= 2 * len(new[0]):
            new = [_joined(list(pair)) for pair in zip(runs.pop(), new, strict=True)]
        return self._replace(runs=[*runs, new])

    def without(self, ids: Any) -> "RawRows":
        """Drop rows."""
        kept = [~np.isin(run[0], ids) for run in self.runs]
        runs = zip(self.runs, kept, strict=True)
        return self._replace(
            runs=[run if mask.all() else [one[mask] for one in run] for run, mask in runs]
        )

    def rows(self, schema: Schema, wanted: NDArray[np.int64] | None = None) -> Any:
        """Give the rows of some ids, or all in the order of theirs; ignored columns are empty."""
        runs = self.runs
        if wanted is not None:
            runs = [
                [one[places] for one in run]
                for run in runs
                for places in [np.flatnonzero(np.isin(run[0], wanted))]
            ]
        ids, *values = (_joined(list(parts)) for parts in zip(*runs, strict=True))
        if wanted is not None:
            values = [one[np.searchsorted(ids, wanted)] for one in values]
        if not self.names:
            return values[0]
        kept, empty = dict(zip(self.names, values, strict=True)), np.full(len(ids), None)
        columns = [Column(name, kept.get(name, empty)) for name in schema.column_types]
        return Table(columns, schema.has_names)
