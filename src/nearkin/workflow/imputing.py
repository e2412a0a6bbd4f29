"""The impute command: filling the gaps of a file's table."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nearkin._utils.messages import option
from nearkin._utils.progress import report
from nearkin.estimators.impute.imputer import checked_weights
from nearkin.estimators.impute.table_donors import Fill, TableDonors
from nearkin.io.cell_values import ArrowColumn, JsonType, cell_text, json_array, python_values
from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole, require_rows
from nearkin.tables.cells import is_missing
from nearkin.tables.containers import filled_arrow
from nearkin.tables.table import Table


class Imputed(NamedTuple):
    """A file's cells with their gaps filled, and what to tell the user."""

    cells: pa.Table
    notes: list[str]


def _filled(column: pa.ChunkedArray, fill: Fill) -> ArrowColumn:
    """Put the filled values into a column, which keeps its type."""
    if not isinstance(column.type, JsonType):
        return filled_arrow(column, fill.rows, fill.values)
    values = np.fromiter(python_values(column), object, len(column))
    by_text = {cell_text(value): value for value in values}  # The table saw them as text.
    for row, text in zip(fill.rows, fill.values, strict=True):
        values[row] = by_text.get(text, text)
    return json_array(values.tolist())


def _notes(table: Table, donors: TableDonors, fills: list[Fill]) -> list[str]:
    """Say which gaps were filled and which were left, and name any level that may mean a gap."""
    names = table.names
    filled = ", ".join(f"{len(fill.rows):,} in {names[fill.position]}" for fill in fills)
    notes = [f"Filled gaps: {filled}." if fills else "No gap was filled."]
    n_left = donors.gaps(table).sum(axis=0)
    n_left[[fill.position for fill in fills]] = 0
    left = [f"{n_left[at]:,} in {names[at]} ({donors.kinds[at]})" for at in np.flatnonzero(n_left)]
    if left:
        notes.append(f"Left gaps: {', '.join(left)}.")
    for column, kind in zip(table.columns, donors.kinds, strict=True):
        levels = column.cells[0] if kind == "category" else []
        notes += [
            f"Kept {level!r} as a category of {column.name}; pass {option('missing')} {level!r} to "
            "fill it."
            for level in levels
            if level and is_missing(level) and level not in donors.markers
        ]
    return notes


def impute_file(
    data: Path,
    dialect: Dialect,
    k: int,
    weights: str,
    kinds: Mapping[str, str],
    markers: list[str],
) -> Imputed:
    """Fill each gap from the nearest rows of the same file. Every other cell stays as written."""
    weighting = checked_weights(weights)
    report("Reading", 0)
    whole = read_whole(data, dialect)
    if whole.matrix is not None:
        raise ValueError("A LIBSVM file has no gaps to fill, since a value that it omits is 0.")
    require_rows(whole, data)
    donors = TableDonors.fit(whole.table, kinds, markers, n_jobs=None)
    report("Reading", 1, 1)
    fills = donors.fills(whole.table, k, weighting)
    cells = whole.original
    for fill in fills:
        column = _filled(cells.column(fill.position), fill)
        cells = cells.set_column(fill.position, cells.column_names[fill.position], column)
    return Imputed(cells, _notes(whole.table, donors, fills))
