"""Beyond one machine's memory or CPU: rows on disk, and a Dask cluster."""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait
from scipy.optimize import nnls

import nearkin as nk
from benchmarks.support.data import CACHE, Workload, gaussian_mixture, load
from benchmarks.support.harness import (
    K,
    check_answers,
    private_bytes,
    race,
    report,
    report_ratio,
    timed,
    traced,
)


def _build_and_search(rows: np.ndarray, queries: np.ndarray) -> tuple[nk.Index, float, Any]:
    """Give an index of rows that stay where they are, the seconds of its build, and its answers."""
    index, building = timed(partial(nk.Index, rows, "cosine", copy=False))
    return index, building, index.search(queries, K)


def on_disk() -> None:
    """Exact search over 5 million memory-mapped rows; takes 8 GB of disk for a while."""
    n_queries, costs = 2000, {}
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        path = Path(folder, "rows.npy")
        written = np.lib.format.open_memmap(path, "w+", np.float32, (5_000_000 + n_queries, 384))
        gaussian_mixture(len(written), written).flush()
        mapped, before = np.load(path, mmap_mode="r"), private_bytes()
        queries = np.array(mapped[-n_queries:])
        nk.Index(mapped[:10_000], "cosine", copy=False).search(queries, K)
        for size in 500_000, 5_000_000:
            (index, building, found), peak = traced(
                partial(_build_and_search, mapped[:size], queries)
            )
            peak = max(peak, private_bytes() - before)
            check_answers(Workload(mapped[:size], None, queries, None, "cosine"), found, 3)
            costs[size] = race({"search": partial(index.search, queries, K)})["search"] / (
                n_queries * size
            )
            details = (
                f"{peak / 1e6:,.0f} MB; build {building:.1f} s; {1e9 * costs[size]:.2f} ns a pair"
            )
            report(
                f"{size:,} rows on disk, memory over the data",
                details,
                peak / mapped[:size].nbytes,
                at_most=1 / 3,
            )
    report(
        "time for a pair, 5,000,000 rows over 500,000",
        "",
        costs[5_000_000] / costs[500_000],
        at_most=1.5,
    )


def _on_workers(array: np.ndarray, n_blocks: int):
    persisted = da.from_array(array, (-(-len(array) // n_blocks), -1)).persist()
    wait(persisted)
    return persisted


def _fit_costs(rows: np.ndarray, queries: np.ndarray, n_threads: int) -> None:
    """Fit seconds of one thread to pairs, to queries and blocks sent to a shard, and to a call."""
    terms, times = [], []
    for n_rows, n_shards in (20_000, 2), (20_000, 8), (100_000, 2), (100_000, 8), (100_000, 32):
        index = nk.distributed.Index(_on_workers(rows[:n_rows], n_shards), "cosine")
        for n_queries in 2000, 10_000:
            lazy = index.search(_on_workers(queries[:n_queries], 4), K)
            times.append(n_threads * race({"search": partial(dask.compute, *lazy)})["search"])
            terms.append([n_rows * n_queries, n_shards * n_queries, 4 * n_shards, n_threads])
    relative = np.array(terms) / np.array(times)[:, None]
    pair, visit, task, call = costs = nnls(relative, np.ones(len(times)))[0]
    print(
        f"  pair {1e9 * pair:.2f} ns, visit {1e6 * visit:.1f} µs, task {1e3 * task:.1f} ms, call "
        f"{1e3 * call:.0f} ms; worst misfit {np.abs(relative @ costs - 1).max():.0%}"
    )


def cluster() -> None:
    """Two one-thread workers against one two-thread process, and the cost model."""
    workload = load("embeddings")
    with (
        mock.patch.dict(os.environ),  # Dask's OMP_NUM_THREADS=1 must not reach later suites.
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as workers,
        Client(workers),
        dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}),
    ):
        rows, queries = _on_workers(workload.rows, 2), _on_workers(workload.queries, 2)
        entrants = {
            "two workers": lambda: dask.compute(
                *nk.distributed.Index(rows, "cosine").search(queries, K)
            ),
            "one process": lambda: nk.Index(workload.rows, "cosine", n_jobs=2).search(
                workload.queries, K
            ),
        }
        np.testing.assert_array_equal(*(run() for run in entrants.values()))
        report_ratio("embeddings, two workers over one process", entrants, 1.5)
        _fit_costs(workload.rows, workload.queries, 2)


SUITES = [on_disk, cluster]
