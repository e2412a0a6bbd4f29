"""Small operations on blocks of checked rows: picking, sampling, stacking and transposing."""

import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, DenseRows, is_compact, read_only, stored_dtype
from nearkin._utils.lazy_rows import LazyRows
from nearkin.algorithms.base import as_float64
from nearkin.metrics.base import Rows

_MIN_ON_DISK_COLUMNS = 32  # The codes of narrower rows are hardly smaller than the rows.
_MIN_SAMPLED = 32
_SAMPLE_VALUES = 1 << 22


def is_on_disk(rows: CheckedRows) -> bool:
    """Tell whether rows are a memory-mapped file's, and wide enough for codes to save memory."""
    owner = rows
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, mmap.mmap) and rows.shape[1] >= _MIN_ON_DISK_COLUMNS


def are_bytes(rows: Rows) -> bool:
    """Tell whether rows are int8 or uint8, and so can be their own byte codes."""
    return bool(rows.dtype.itemsize == 1)


def like_rows(queries: DenseRows, rows: Rows) -> Rows:
    """Give queries as they are if they are floats like the rows, and otherwise as float64.

    Kernels are then compiled for two dtypes of queries at most, and few queries are copied.
    """
    is_alike = queries.dtype == rows.dtype and queries.flags.c_contiguous and queries.flags.aligned
    return (
        read_only(queries.view())
        if is_alike and not is_compact(rows.dtype)
        else as_float64(queries)
    )


def pick_rows(rows: CheckedRows, positions: NDArray[np.intp]) -> Any:
    """Copy some rows; for narrow dense ones, `take` is several times faster than indexing."""
    return rows.take(positions, axis=0) if isinstance(rows, np.ndarray) else rows[positions]


def pick_lazily(rows: Rows, positions: NDArray[np.integer]) -> Any:
    """Give some rows as `LazyRows`, for code that only reads blocks and samples of them."""
    return LazyRows(len(positions), lambda own: rows[positions[own]])


def sample_size(rows: Rows, max_size: int) -> int:
    """Give how many rows to sample for column statistics: fewer where rows are very wide."""
    return min(max_size, max(_MIN_SAMPLED, _SAMPLE_VALUES // rows.shape[1]))


def sample_rows(rows: Rows, count: int, rng: np.random.Generator) -> Rows:
    """Draw up to `count` distinct rows, in random order."""
    return read_only(rows[rng.choice(rows.shape[0], min(count, rows.shape[0]), replace=False)])


def stack_rows(parts: list[Any], empty_rows: CheckedRows) -> Any:
    """Join blocks of stored rows, which are of the same kind as the empty block `empty_rows`."""
    if len(parts) < 2:
        return read_only(parts[0] if parts else empty_rows)
    if sparse.issparse(empty_rows):
        return sparse.vstack(parts, "csr")
    return read_only(np.concatenate(parts, dtype=stored_dtype(np.result_type(*parts))))


def keep_columns(rows: CheckedRows, columns: NDArray[np.int64]) -> Any:
    """Set all but some columns to zero, keeping the shape and any zeros stored in those."""
    is_kept = np.isin(np.arange(rows.shape[1]), columns)
    if isinstance(rows, np.ndarray):
        return rows * is_kept
    kept = is_kept[rows.indices]
    starts = np.concatenate([[0], np.cumsum(kept)])[rows.indptr]
    return sparse.csr_array((rows.data[kept], rows.indices[kept], starts), rows.shape)


def coprime_step(n_panels: int) -> int:
    """Give a step that visits every panel once, modulo `n_panels`, spread by the golden ratio.

    Rows that are sorted by class or by time then shrink the worst distance as fast as shuffled
    ones.
    """
    step = max(1, round(0.618 * n_panels))
    while math.gcd(step, n_panels) != 1:
        step += 1
    return step


def write_panels(panels: NDArray[Any], first_row: int, table: NDArray[Any]) -> None:
    """Transpose a table, padded to whole panels, into the panels from `first_row` on.

    A *panel* is a run of rows, transposed so that a scan takes one column of them all at once.
    """
    _, depth, panel_rows = panels.shape
    by_panel = table.reshape(-1, panel_rows, table.shape[1])[:, :, :depth]
    first = first_row // panel_rows
    panels[first : first + len(by_panel)] = by_panel.transpose(0, 2, 1)
