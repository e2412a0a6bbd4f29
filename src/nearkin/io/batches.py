"""The batch of rows that the reader of each format yields, and the limits on its size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nearkin._utils.arrays import SparseRows
from nearkin.io.dialect import FileFormat
from nearkin.io.source import Source
from nearkin.tables.table import ParseHints

# These bound a reader's memory. The benchmark suite `reading` measures that, and its speed.
_MAX_BATCH_ROWS = 20_000
_MAX_BATCH_CELLS = 1 << 21
MAX_BATCH_OBJECTS = 1 << 20  # For a reader that holds each cell as a Python object.

# A table may have the larger of these two numbers of cells. Most formats do not write empty cells,
# so a small file can describe a huge table.
_MAX_CELLS = 2_000_000
_MAX_CELLS_PER_BYTE = 100


class Batch(NamedTuple):
    """Consecutive rows of a file. A reader yields at least one batch, which may have no rows."""

    cells: pa.Table
    row_numbers: NDArray[np.int64]  # As a spreadsheet or an editor shows them.
    file_format: FileFormat
    has_names: bool = True
    hints: ParseHints = ParseHints()
    identifier: str | None = None  # The column that the format sets aside to name the rows.
    matrix: SparseRows | None = None  # The sparse rows of a LIBSVM file.


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Join the cells and row numbers of batches. The other fields are those of the last batch."""
    return batches[-1]._replace(
        cells=pa.concat_tables(batch.cells for batch in batches),
        row_numbers=np.concatenate([batch.row_numbers for batch in batches]),
    )


def rows_per_batch(n_columns: int, max_cells: int = _MAX_BATCH_CELLS) -> int:
    """Give the number of rows to hold in memory at once. A wide table gets fewer."""
    return min(_MAX_BATCH_ROWS, max_cells // max(n_columns, 1) + 1)


def check_cell_count(source: Source, n_rows: int, n_columns: int) -> None:
    """Refuse a table that would take far more time and memory than its file suggests."""
    if n_rows * n_columns > max(_MAX_CELLS, _MAX_CELLS_PER_BYTE * source.path.stat().st_size):
        raise ValueError(
            f"{source.name} reaches {n_rows:,} rows by {n_columns:,} columns, which is over the "
            f"limit of {_MAX_CELLS:,} cells and {_MAX_CELLS_PER_BYTE} for each of its bytes; "
            "delete any cells far outside the table, or save sparse data as LIBSVM."
        )
