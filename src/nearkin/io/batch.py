"""What the reader of each format yields."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.io.dialect import FileFormat
from nearkin.tables.table import ParseHints

BLOCK_CHARACTERS = 1 << 22  # Of text that is parsed at once.
BLOCK_ROWS = 20_000  # Of rows that are held as Python objects at once.


class Batch(NamedTuple):
    """Consecutive rows of a file. A reader yields at least one batch, which may have no rows."""

    cells: Any  # An Arrow table.
    row_numbers: NDArray[np.int64]  # As a spreadsheet or an editor shows them.
    file_format: FileFormat
    has_names: bool = True
    hints: ParseHints = ParseHints()
    categorical: frozenset[str] = frozenset()  # The columns that the file declares to be so.
    matrix: Any = None  # The sparse rows of a LIBSVM file.
