"""Showing the user rows of their own file: the cells as written, the ids, and line numbers."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from nearkin._utils.arrays import Positions
from nearkin.io.cell_values import cell_text, python_values
from nearkin.io.reading import Chunk
from nearkin.tables.table import to_text

# What the row numbers of each format are called. The rows of other formats are counted from 0.
_PLACE_NAMES = {
    **dict.fromkeys(["text", "ARFF", "JSON Lines", "LIBSVM"], "line"),
    "a workbook": "sheet row",
}
_LINE_BREAK = r"\r\n?|\n"
_ID_NAME = re.compile(r"(?i:(?:^|[\W_])id(?:$|[\W_]))|[a-z]I[dD]$")
_MAX_ID_COLUMNS = 2
_MIN_DISTINCT_SHARE = 0.95


def _extra_lines(cells: pa.Table) -> NDArray[np.int64]:
    """Count, for each row, the line breaks in the quoted cells above it."""
    in_header = compute.count_substring_regex(pa.array(cells.column_names), _LINE_BREAK)
    counts = np.zeros(cells.num_rows, np.int64)
    for column in cells.columns:
        counts += compute.count_substring_regex(column, _LINE_BREAK).fill_null(0).to_numpy()
    return np.asarray(np.cumsum(counts) - counts + in_header.to_numpy().sum())


class FileRows(NamedTuple):
    """A file's rows, or those with a target. A method's `rows` are positions among these."""

    cells: pa.Table  # All the file's rows, with or without a target.
    positions: Positions  # In `cells`.
    place_name: str  # "line", "sheet row" or "row".
    places: NDArray[np.integer]  # Each row's number, as an editor or a spreadsheet shows it.

    @classmethod
    def of(cls, whole: Chunk, positions: Positions) -> "FileRows":
        """Select the rows at `positions` of a file."""
        kind = whole.file_format.format
        numbers = whole.table.columns[0].row_numbers
        if kind not in _PLACE_NAMES or numbers is None:
            return cls(whole.original, positions, "row", positions)
        if kind == "text":  # Its reader counts records, as a spreadsheet does.
            numbers = numbers + _extra_lines(whole.original)
        return cls(whole.original, positions, _PLACE_NAMES[kind], numbers[positions])

    def take(self, rows: Positions) -> pa.Table:
        """Give all the cells of some rows, as an Arrow table."""
        return self.cells.take(self.positions[rows])

    def listed(self, rows: Positions, columns: dict[str, Any]) -> pa.Table:
        """Give the cells of some rows, then each one's position and place, and then `columns`."""
        places = {"row": self.positions[rows], self.place_name.replace(" ", "_"): self.places[rows]}
        return with_columns(self.take(rows), places | columns)

    def texts(self, name: str, rows: Positions | slice) -> list[str]:
        """Give the cells of some rows in one column."""
        values = python_values(self.cells.column(name).take(self.positions[rows]))
        return [to_text(one) if isinstance(one, bytes) else cell_text(one) for one in values]

    def id_names(self, kinds: Mapping[str, str]) -> list[str]:
        """Choose the id columns to show, from those that the model left out.

        A column that the user asked to ignore may be private, so it is shown only if its name says
        that it is an id.
        """
        candidates = [
            name
            for name, kind in kinds.items()
            if kind == "identifier" or (kind == "ignore" and _ID_NAME.search(name))
        ]
        candidates.sort(key=lambda name: not _ID_NAME.search(name))
        return list(islice(filter(self._tells_rows_apart, candidates), _MAX_ID_COLUMNS))

    def _tells_rows_apart(self, name: str) -> bool:
        texts = list(filter(None, self.texts(name, slice(None))))
        return len(set(texts)) > _MIN_DISTINCT_SHARE * len(texts)


def with_columns(table: pa.Table, columns: dict[str, Any], suffix: str = "_new") -> pa.Table:
    """Add columns to a table. A name that is already taken gets the `suffix`."""
    named = dict(zip(table.column_names, table.columns, strict=True))
    for name, values in columns.items():
        while name in named:
            name += suffix
        named[name] = values
    return pa.table(named)
