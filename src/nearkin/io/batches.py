"""What the reader of each format yields."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.io.dialect import FileFormat
from nearkin.io.source import Source
from nearkin.tables.table import ParseHints

BLOCK_CHARACTERS = 1 << 22  # Of text that is parsed at once.
BLOCK_ROWS = 20_000  # Of rows that are held as Python objects at once.

# A table may have the larger of these numbers of cells. Most formats need not write empty ones.
_MAX_CELLS = 2_000_000
_MAX_CELLS_PER_BYTE = 100


class Batch(NamedTuple):
    """Consecutive rows of a file. A reader yields at least one batch, which may have no rows."""

    cells: Any  # An Arrow table.
    row_numbers: NDArray[np.int64]  # As a spreadsheet or an editor shows them.
    file_format: FileFormat
    has_names: bool = True
    hints: ParseHints = ParseHints()
    categorical: frozenset[str] = frozenset()  # The columns that the file declares to be so.
    matrix: Any = None  # The sparse rows of a LIBSVM file.


def check_cell_count(source: Source, n_rows: int, n_columns: int) -> None:
    """Refuse a table that would take far more time and memory than its file suggests."""
    if n_rows * n_columns > max(_MAX_CELLS, _MAX_CELLS_PER_BYTE * source.path.stat().st_size):
        raise ValueError(
            f"{source.name} reaches {n_rows:,} rows by {n_columns:,} columns, which is over the "
            f"limit of {_MAX_CELLS:,} cells and {_MAX_CELLS_PER_BYTE} for each of its bytes; "
            "delete any cells far outside the table, or save sparse data as LIBSVM."
        )
