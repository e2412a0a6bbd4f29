"""Dask's collections as blocks of rows."""

from typing import Any

import dask.array as da
import numpy as np
from dask import delayed
from scipy import sparse

from nearkin.distributed.runners import Runner

_BLOCK_BYTES = 1 << 27  # Dask's default size of a chunk.


def column_names(data: Any) -> list[Any] | None:
    """Give a data frame's column names, or None for an array."""
    return list(data.columns) if hasattr(data, "columns") else None


def as_array(data: Any, name: str, n_dimensions: int, counter: Runner | None) -> Any:
    """Give a Dask array whose blocks hold whole rows.

    A data frame's blocks have unknown lengths. If a `counter` is given, it computes them.
    """
    if sparse.issparse(data):
        raise ValueError(f"{name} is sparse, and a cluster searches dense rows only.")
    if hasattr(data, "to_dask_array"):
        data = data.to_dask_array()
    elif not isinstance(data, da.Array):
        data = np.asarray(data)
        block_rows = max(1, _BLOCK_BYTES * len(data) // max(data.nbytes, 1))
        data = da.from_array(data, (block_rows, *data.shape[1:]), name=False)
    if data.ndim != n_dimensions:
        raise ValueError(f"{name} must have {n_dimensions} dimensions; got shape {data.shape}.")
    if n_dimensions == 2 and data.numblocks[1] > 1:
        data = data.rechunk({1: -1})
    if counter is None or not np.isnan(data.shape[0]):
        return data
    sizes = counter.compute(list(map(delayed(len), block_tasks(data))))
    return da.Array(data.dask, data.name, (tuple(sizes), *data.chunks[1:]), meta=data)


def aligned(values: Any, name: str, rows: Any, runner: Runner) -> Any:
    """Give one value for each row as a Dask array, with the same blocks as `rows`."""
    values = as_array(values, name, 1, runner)
    if len(values) != len(rows):
        raise ValueError(f"{name} has {len(values)} values for {len(rows)} rows.")
    return values.rechunk((rows.chunks[0],))


def block_tasks(array: Any, for_later: bool = False) -> list[Any]:
    """Give a task for each block. With `for_later`, the tasks stay valid once the array is gone."""
    # Optimising drops the futures of a persisted array, and Dask then frees its blocks with it.
    return list(array.to_delayed(optimize_graph=not for_later).ravel())


def joined(parts: list[Any], queries: Any, tail: tuple[int, ...], dtype: Any) -> Any:
    """Make a lazy array of one result for each block of queries."""
    arrays = [
        da.from_delayed(part, (size, *tail), dtype)
        for part, size in zip(parts, queries.chunks[0], strict=True)
    ]
    return da.concatenate(arrays)
