"""Reading NumPy's ``.npy`` files."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nearkin.io.batch import BLOCK_ROWS, Batch
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.source import Source
from nearkin.tables.table import as_table

_BLOCK_CELLS = 1 << 21


def mapped_array(path: Path) -> Any:
    """Memory-map a ``.npy`` file."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(
            f"{path} is not a whole .npy file of numbers, text or dates ({error})."
        ) from None


def read_array(source: Source, dialect: Dialect, expected: Collection[str]) -> Iterator[Batch]:
    """Read an array of one or two dimensions, or one with fields."""
    array = mapped_array(source.path)
    array = array[:, None] if array.ndim == 1 and not array.dtype.names else array
    size = min(BLOCK_ROWS, _BLOCK_CELLS // as_table(array[:0]).shape[1] + 1)
    for first in range(0, max(len(array), 1), size):
        table = as_table(array[first : first + size].astype(array.dtype.newbyteorder("=")))
        cells = pa.table({column.name: column.values for column in table.columns})
        row_numbers = np.arange(first, first + cells.num_rows) + 1
        yield Batch(cells, row_numbers, FileFormat("a NumPy array"), table.has_names)
