"""Rows of float16 and of bytes, and packed bits, stay small and give their float64 answers."""

import tracemalloc

import numpy as np
import oracle
import pandas as pd
import pytest

import nearkin as nk

RNG = np.random.default_rng(0)
BITS = RNG.random((700, 128)) < 0.3


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.uint8])
def test_compact_rows_stay_small_in_memory_on_disk_and_in_the_file(dtype, tmp_path):
    rows = np.random.default_rng(0).integers(0, 100, (2000, 500)).astype(dtype)
    tracemalloc.start()
    index = nk.Index(rows, algorithm="brute")
    assert tracemalloc.get_traced_memory()[1] < 1.5 * rows.nbytes
    tracemalloc.stop()
    index.add(rows[:1500].tolist())  # Whole numbers that fit take the rows' dtype.
    nk.save(index, tmp_path / "index.nk")
    assert (tmp_path / "index.nk").stat().st_size < 1.8 * rows.nbytes
    assert nk.load(tmp_path / "index.nk", mmap=True).get([3]).dtype == dtype
    np.save(tmp_path / "rows.npy", rows)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    on_disk = nk.Index(mapped, algorithm="brute", copy=False)
    assert np.shares_memory(on_disk._frozen._snapshot.rows(), mapped)


def test_a_row_that_does_not_fit_the_dtype_keeps_its_values():
    index = nk.Index(np.array([[200]], np.uint8))
    index.add(np.array([[-3]], np.int8))
    index.add([[0.1]])
    assert index.get([0, 1, 2]).ravel().tolist() == [200, -3, 0.1]


@pytest.mark.simd
def test_every_float16_is_read_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    rows = np.column_stack([values, np.arange(len(values)) % 2000]).astype(np.float16)
    queries = np.array([[1e-9, 0.0], [-7e4, 3.0]])
    found = nk.Index(rows, algorithm="brute").search(queries, len(rows))
    oracle.assert_nearest(found, oracle.distances(queries, rows), len(rows))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_float16_that_is_not_finite_is_refused(bad):
    with pytest.raises(ValueError, match="row 1, column 0"):
        nk.Index(np.array([[1], [bad]], np.float16))


@pytest.mark.parametrize(
    ("algorithm", "metric", "dtype"), [("graph", "cosine", "f2"), ("lsh", "euclidean", "u1")]
)
def test_approximate_search_of_compact_rows_equals_that_of_floats(algorithm, metric, dtype):
    rows = np.random.default_rng(0).integers(0, 200, (3000, 12)).astype(dtype)
    small, large = (nk.Index(one, metric, None, algorithm, 0.9) for one in (rows, np.float32(rows)))
    np.testing.assert_array_equal(small.search(rows[:50], 5), large.search(rows[:50], 5))


def test_estimators_compute_with_compact_rows_as_with_floats():
    rows = np.random.default_rng(0).integers(0, 256, (150, 3)).astype(np.uint8)
    y = rows.sum(axis=1)
    small, large = (
        nk.KNeighborsRegressor(aggregate="linear").fit(one, y) for one in (rows, rows.astype(float))
    )
    for queries in rows[:9], None:
        np.testing.assert_array_equal(small.predict(queries), large.predict(queries))
    (why,), (expected,) = small.explain(rows[:1]), large.explain(rows[:1])
    np.testing.assert_array_equal(why.contributions, expected.contributions)


@pytest.mark.simd
@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize(("n_bits", "word"), [(8, "u1"), (72, "u1"), (128, "u8"), (64, "i8")])
def test_packed_bits_give_the_answers_of_the_bits(metric, n_bits, word):
    bits = BITS[:, :n_bits]
    packed = np.packbits(bits, axis=1).view(word)
    index = nk.Index(packed[:650], metric, {"packed": True})
    matrix = oracle.distances(bits[650:], bits[:650], metric)
    oracle.assert_nearest(index.search(packed[650:], 9), matrix, 9)
    oracle.assert_within(index.within(packed[650:], 0.35), matrix, 0.35)
    for query in range(12):
        oracle.assert_nearest(index.search(packed[[650 + query]], 9), matrix[[query]], 9)
    few = np.broadcast_to(np.arange(650) < 9, matrix.shape)
    oracle.assert_nearest(index.search(packed[650:660], 3, allow=few[:10]), matrix[:10, :9], 3)


@pytest.mark.simd
@pytest.mark.parametrize("n_bits", [992, 1000, 2104])
def test_long_rows_of_set_bits_overflow_no_count(n_bits):
    bits = np.random.default_rng(0).random((77, n_bits)) < np.linspace(0.98, 1.001, 77)[:, None]
    packed = np.packbits(bits, axis=1)
    found = nk.Index(packed, "hamming", {"packed": True}).search(packed[-7:], 77)
    oracle.assert_nearest(found, oracle.distances(bits[-7:], bits, "hamming"), 77)


def test_hashes_are_a_flat_list_and_one_is_a_query(tmp_path):
    hashes = [2**63 + 1, 5, 2**64 - 1]
    nk.save(nk.Index(hashes, "hamming", {"packed": True}), tmp_path / "index.nk")
    index = nk.load(tmp_path / "index.nk")
    assert index.get([0, 1, 2]).tolist() == hashes
    assert [part.tolist() for part in index.search(4, 2)] == [[1 / 64, 3 / 64], [1, 0]]
    assert index.search([4], 1)[1].tolist() == [[1]]


@pytest.mark.parametrize(("query", "message"), [([[0.5]], "integers"), ([[256]], "no uint8")])
def test_what_is_no_packed_row_is_refused(query, message):
    with pytest.raises(ValueError, match=message):
        nk.Index(np.zeros((2, 1), np.uint8), "hamming", {"packed": True}).search(query, 1)


def test_an_estimator_takes_packed_bits():
    y = BITS[:, 0]
    packed = nk.KNeighborsClassifier(metric="hamming", metric_params={"packed": True})
    packed.fit(np.packbits(BITS, axis=1), y)
    plain = nk.KNeighborsClassifier(metric="hamming").fit(BITS, y)
    np.testing.assert_array_equal(packed.predict_proba(None), plain.predict_proba(None))
    (why,) = packed.explain(np.packbits(~BITS[:1], axis=1))
    np.testing.assert_allclose(why.contributions.sum(axis=1), why.distances)


def test_hashes_in_a_data_frame_are_saved_and_explained(tmp_path):
    hashes = pd.DataFrame({"hash": np.array([2**63 + 1, 5], np.uint64)})
    nk.save(nk.Index(hashes, "hamming", {"packed": True}), tmp_path / "index.nk")
    assert nk.load(tmp_path / "index.nk").search(hashes, 1)[1].tolist() == [[0], [1]]
    model = nk.KNeighborsClassifier(2, metric="hamming", metric_params={"packed": True})
    (why,) = model.fit(hashes, [0, 1]).explain(hashes[:1])
    assert [why.columns[at] for at in why.contributions[1].nonzero()[0]] == ["hash[0]", "hash[7]"]
