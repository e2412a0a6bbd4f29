"""Memory-mapped rows stay on disk, and give the same answers."""

import tracemalloc

import numpy as np
import oracle
import pytest
from samples import rows_and_queries

import nearkin as nk
from nearkin.algorithms.rows import is_on_disk
from nearkin.storage import container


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
    assert kept < rows.nbytes / 3 and index.algorithm == "va_file"
    oracle.assert_nearest(index.search(queries, 5), oracle.distances(queries, rows, metric), 5)


def test_a_large_model_file_is_mapped_and_can_be_saved_over(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_MIN_MAPPED_BYTES", 100_000)
    rows, queries = rows_and_queries(np.random.default_rng(0), "gaussian", 3000, 9, 40)
    nk.save(model := nk.KNeighborsRegressor().fit(rows, rows[:, 0]), tmp_path / "model.nk")
    loaded = nk.load(tmp_path / "model.nk")
    assert is_on_disk(loaded._fitted().index.rows())
    nk.save(loaded.partial_fit(queries + 99, queries[:, 0]), tmp_path / "model.nk")
    for one in loaded, nk.load(tmp_path / "model.nk"):
        np.testing.assert_array_equal(one.predict(queries), model.predict(queries))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "gpu"}, "'cpu', 'cuda'"),
        ({"device": "cuda", "metric": "manhattan"}, "Euclidean or cosine"),
    ],
)
def test_what_no_device_does_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        nk.Index([[0]], **arguments)
