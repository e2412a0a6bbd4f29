"""The arrays of a large model file are memory-mapped."""

import numpy as np
from samples import rows_and_queries

import nearkin as nk
from nearkin.algorithms.rows import is_on_disk
from nearkin.storage import container


def test_a_large_model_file_is_mapped_and_can_be_saved_over(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_MIN_MAPPED_BYTES", 100_000)
    rows, queries = rows_and_queries(np.random.default_rng(0), "gaussian", 3000, 9, 40)
    nk.save(model := nk.KNeighborsRegressor().fit(rows, rows[:, 0]), tmp_path / "model.nk")
    loaded = nk.load(tmp_path / "model.nk")
    assert is_on_disk(loaded._fitted().index.rows())
    nk.save(loaded.partial_fit(queries + 99, queries[:, 0]), tmp_path / "model.nk")
    for one in loaded, nk.load(tmp_path / "model.nk"):
        np.testing.assert_array_equal(one.predict(queries), model.predict(queries))
