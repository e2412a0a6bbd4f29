"""A model file is read into memory, or memory-mapped on request."""

import shutil

import numpy as np
from samples import rows_and_queries

import nearkin as nk
from nearkin.algorithms.rows import is_on_disk

ROWS, QUERIES = rows_and_queries(np.random.default_rng(0), "gaussian", 3000, 9, 60)


def test_a_loaded_model_is_unaffected_when_its_file_is_copied_over(tmp_path):
    nk.save(index := nk.Index(ROWS), tmp_path / "index.nk")
    nk.save(nk.Index(ROWS + 1), tmp_path / "other.nk")
    loaded = nk.load(tmp_path / "index.nk")
    shutil.copyfile(tmp_path / "other.nk", tmp_path / "index.nk")
    np.testing.assert_array_equal(loaded.search(QUERIES, 3), index.search(QUERIES, 3))


def test_a_mapped_model_file_can_be_saved_over(tmp_path):
    nk.save(model := nk.KNeighborsRegressor().fit(ROWS, ROWS[:, 0]), tmp_path / "model.nk")
    loaded = nk.load(tmp_path / "model.nk", mmap=True)
    assert is_on_disk(loaded._fitted().index.rows())
    nk.save(loaded.partial_fit(QUERIES + 99, QUERIES[:, 0]), tmp_path / "model.nk")
    for one in loaded, nk.load(tmp_path / "model.nk"):
        np.testing.assert_array_equal(one.predict(QUERIES), model.predict(QUERIES))
