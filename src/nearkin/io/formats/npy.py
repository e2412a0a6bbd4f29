"""Reading NumPy's ``.npy`` files."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nearkin.io.batches import Batch, check_cell_count, rows_per_batch
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.source import Source, refusing_damage
from nearkin.tables.conversion import as_table

_FORMAT_NAME = "a whole .npy file of numbers, text or dates"


def mapped_array(path: Path, name: str | None = None) -> NDArray[Any]:
    """Memory-map a ``.npy`` file. Messages call it `name`, as `path` may be a temporary copy."""
    with refusing_damage(name or str(path), _FORMAT_NAME):
        return np.lib.format.open_memmap(path, "r")


def read_array(source: Source, dialect: Dialect, expected: Collection[str]) -> Iterator[Batch]:
    """Read an array of one or two dimensions, or a structured array with named fields."""
    array = mapped_array(source.path, source.name)
    fields = array.dtype.names
    array = array[:, None] if array.ndim == 1 and not fields else array
    if array.ndim != (1 if fields else 2) or 0 in array.shape[1:]:
        raise ValueError(
            f"{source.name} holds an array of shape {array.shape}; save one with rows and columns."
        )
    n_columns = len(fields) if fields else array.shape[1]
    check_cell_count(source, max(len(array), 1), n_columns)
    size = rows_per_batch(n_columns)
    for first in range(0, max(len(array), 1), size):
        with refusing_damage(source.name, _FORMAT_NAME):
            table = as_table(array[first : first + size].astype(array.dtype.newbyteorder("=")))
            cells = pa.table({column.name: column.values for column in table.columns})
        row_numbers = np.arange(first, first + cells.num_rows) + 1
        yield Batch(cells, row_numbers, FileFormat("a NumPy array"), table.has_names)
