"""Dask's collections as blocks of rows, and the client that computes them."""

import atexit
import logging
from functools import cache
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, default_client
from scipy import sparse

_BLOCK_BYTES = 1 << 27
_LOOPBACK = "127.0.0.1:0"


@cache
def _own_client() -> Any:
    # Kernels release the GIL, so threads serve as well as processes, and need no main guard.
    # Dask serves status pages even with no dashboard, by default on every interface.
    client = Client(
        processes=False,
        dashboard_address=_LOOPBACK,
        worker_dashboard_address=_LOOPBACK,
        scheduler_kwargs={"dashboard": False},
    )
    # Dask would log the loss of each shard as the program ends.
    atexit.register(logging.getLogger("distributed").setLevel, logging.CRITICAL)
    return client


def client_for(client: Any) -> Any:
    """Give the client passed, or the current one, or that of a local cluster started now."""
    try:
        return client or default_client()
    except ValueError:
        if _own_client().status != "running":
            _own_client.cache_clear()
        return _own_client()


def column_names(data: Any) -> list[Any] | None:
    """Give a data frame's names."""
    return list(data.columns) if hasattr(data, "columns") else None


def as_array(data: Any, name: str, n_dimensions: int, with_sizes: bool) -> Any:
    """Give a Dask array that is cut between rows only; `with_sizes` counts any unknown blocks."""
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
    if with_sizes and np.isnan(data.shape[0]):
        data = data.copy().compute_chunk_sizes()
    return data.rechunk({1: -1}) if n_dimensions == 2 and data.numblocks[1] > 1 else data


def aligned(values: Any, name: str, rows: Any) -> Any:
    """Cut a value for each row as the rows are cut."""
    values = as_array(values, name, 1, with_sizes=True)
    if len(values) != len(rows):
        raise ValueError(f"{name} has {len(values)} values for {len(rows)} rows.")
    return values.rechunk((rows.chunks[0],))


def block_tasks(array: Any, for_later: bool = False) -> list[Any]:
    """Give a task for each block; those `for_later` may outlive the array."""
    # Optimising drops the futures of a persisted array, and Dask then frees its blocks with it.
    return list(array.to_delayed(optimize_graph=not for_later).ravel())


def joined(parts: list[Any], queries: Any, tail: tuple[int, ...], dtype: Any) -> Any:
    """Make a lazy array of one result for each block of queries."""
    arrays = [
        da.from_delayed(part, (size, *tail), dtype)
        for part, size in zip(parts, queries.chunks[0], strict=True)
    ]
    return da.concatenate(arrays)
