"""Memory-mapped rows stay on disk, and give the same answers."""

import tracemalloc

import numpy as np
import oracle
import pytest
from samples import rows_and_queries

import nearkin as nk


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("shape", ["low rank", "repeated"])
def test_only_codes_are_kept(tmp_path, metric, shape):
    rows, queries = rows_and_queries(np.random.default_rng(0), "low rank", 9000, 9, 256, np.float32)
    rows = rows[np.arange(9000) // 3] if shape == "repeated" else rows
    np.save(tmp_path / "rows.npy", rows)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    nk.Index(mapped, metric, copy=False)  # Compiles.
    tracemalloc.start()
    index = nk.Index(mapped, metric, copy=False)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < rows.nbytes / 3
    assert index.algorithm == "va_file"
    oracle.assert_nearest(index.search(queries, 5), oracle.distances(queries, rows, metric), 5)
