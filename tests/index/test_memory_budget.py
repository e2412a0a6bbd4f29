"""`memory=` bounds what an index holds, and the answers keep their promises."""

import gc
import re
import tracemalloc

import numpy as np
import oracle
import pytest
from algorithm_helpers import algorithm_of, manifold, recall_of, snapshot_of
from scipy import sparse

import nearkin as nk
from nearkin.algorithms.budget import checked_memory, size_text

N_ROWS = 20_000
ROWS, QUERIES = manifold(N_ROWS, 160), manifold(300, 160, seed=1)
# Rows whose variance falls slowly from column to column, so that wider codes always keep more.
SPREAD = np.float32(np.random.default_rng(0).normal(size=(N_ROWS, 160)) * 0.98 ** np.arange(160))


def held_after(work):
    """Give the result of some work, and the bytes that it leaves allocated."""
    work()  # Compiles.
    tracemalloc.start()
    result = work()
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return result, held


def within(bytes_per_row, metric="euclidean", rows=ROWS, **arguments):
    arguments = {"algorithm": "graph", "recall": 0.9, "copy": False} | arguments
    return nk.Index(rows, metric, memory=bytes_per_row * len(rows), **arguments)


def layout_of(index):
    return algorithm_of(index).approximate.nodes.layout


@pytest.mark.parametrize(
    ("bytes_per_row", "bits", "has_full_codes", "degree"),
    [
        (500, 8, True, 32),
        (250, 8, False, 32),
        (190, 8, False, 16),
        (90, 4, False, 0),
    ],
)
def test_a_smaller_budget_drops_codes_then_edges_then_bits(
    bytes_per_row, bits, has_full_codes, degree, tmp_path
):
    index, held = held_after(lambda: within(bytes_per_row))
    layout = layout_of(index)
    assert (layout.bits, layout.has_full_codes, layout.degree) == (bits, has_full_codes, degree)
    assert held <= bytes_per_row * N_ROWS
    assert 0.89 < recall_of(index, QUERIES, ROWS, 10) < 1
    nk.save(index, tmp_path / "index.nk")
    loaded = nk.load(tmp_path / "index.nk", mmap=True)
    np.testing.assert_equal(loaded.search(QUERIES, 10), index.search(QUERIES, 10))
    one_by_one = [loaded.search(query, 10)[1] for query in QUERIES[:20]]
    np.testing.assert_equal(one_by_one, index.search(QUERIES, 10)[1][:20])


@pytest.mark.parametrize("metric", ["cosine", "manhattan", "inner_product"])
def test_few_bits_serve_every_metric(metric):
    rows = ROWS[:6000, :50].copy()
    index, queries = within(75, metric, rows), QUERIES[:100, :50]
    assert layout_of(index).bits < 8
    distances, ids = index.search(queries, 5)
    matrix = oracle.distances(queries, rows, metric)
    np.testing.assert_array_equal(distances, np.take_along_axis(matrix, ids, 1))
    assert 0.88 < np.mean(distances <= np.sort(matrix)[:, [4]]) < 1


@pytest.mark.parametrize("recall", [0.9, 1.0])
def test_a_budget_that_is_too_small_is_refused_with_the_least_that_will_do(recall):
    with pytest.raises(ValueError, match="'100kB' is too little for 20,000 rows") as refusal:
        nk.Index(ROWS, recall=recall, memory="100kB")
    (least,) = re.findall(r"would do is memory='(.*)'", str(refusal.value))
    with pytest.raises(ValueError, match="too little"):
        nk.Index(ROWS, recall=recall, memory=0.98 * checked_memory(least))
    index, held = held_after(lambda: nk.Index(ROWS, recall=recall, memory=least, copy=False))
    assert held <= checked_memory(least)
    assert recall_of(index, QUERIES, ROWS, 10) > recall - 0.01
    with pytest.raises(ValueError, match="too little for 21,000 rows"):
        index.add(ROWS[:1000])
    assert len(index) == N_ROWS


@pytest.mark.parametrize(("bytes_per_row", "algorithm"), [(30, "brute"), (250, "va_file")])
def test_an_exact_index_keeps_to_a_budget(bytes_per_row, algorithm):
    def asked():
        index = within(bytes_per_row, algorithm="auto", recall=1)
        oracle.assert_nearest(
            index.search(QUERIES[:30], 5), oracle.distances(QUERIES[:30], ROWS), 5
        )
        return index

    index, held = held_after(asked)
    assert index.algorithm == algorithm
    assert held <= bytes_per_row * N_ROWS


def test_edits_and_filters_keep_to_the_budget():
    new = manifold(50, 160, seed=2)
    rows, allowed = np.vstack([ROWS, new]), np.arange(100, N_ROWS, 3)

    def edited():
        index = within(70)
        for row in range(50):
            index.remove(row)
            index.add(new[row])
        assert recall_of(index, QUERIES, rows[50:], 10, ids=index.ids) > 0.89
        assert recall_of(index, QUERIES, rows[allowed], 10, ids=allowed, allow=allowed) > 0.89
        return index

    assert held_after(edited)[1] <= 70 * N_ROWS + 2 * allowed.nbytes + (1 << 18)  # And the journal.


def test_a_growing_index_takes_smaller_codes_to_stay_within_its_budget():
    index = nk.Index(SPREAD[:15_000], algorithm="graph", recall=0.9, memory=15_000 * 90)
    code_bits = layout_of(index).bits * layout_of(index).n_axes
    for block in np.split(SPREAD[15_000:], 2):
        index.add(block)
        assert sum(segment.max_bytes for segment in snapshot_of(index).segments) <= 15_000 * 90
    merged = snapshot_of(index).merged().segments[0].algorithm.approximate.nodes.layout
    assert merged.bits * merged.n_axes < code_bits
    assert recall_of(index, SPREAD[:200, ::-1], SPREAD, 10) > 0.89


def test_an_estimator_takes_a_budget_and_keeps_it_in_its_file(tmp_path):
    y = ROWS[:, 0] > 0
    model = nk.KNeighborsClassifier(algorithm="graph", recall=0.95, memory="1.5MB").fit(ROWS, y)
    exact = nk.KNeighborsClassifier().fit(ROWS, y)
    assert np.mean(model.predict(QUERIES) == exact.predict(QUERIES)) > 0.95
    nk.save(model.forget([0]), tmp_path / "model.nk")
    loaded = nk.load(tmp_path / "model.nk")
    assert loaded.memory == "1.5MB"
    with pytest.raises(ValueError, match="too little"):
        loaded.partial_fit(ROWS, y)


@pytest.mark.parametrize(
    ("text", "n_bytes"),
    [("320MB", 320e6), (" 1.5 GiB", 1.5 * 2**30), ("64k", 64e3), ("900", 900), (np.int64(7), 7)],
)
def test_sizes_are_read_and_written(text, n_bytes):
    assert checked_memory(text) == n_bytes
    assert n_bytes <= checked_memory(size_text(n_bytes)) <= 1.01 * n_bytes


def test_every_size_that_a_refusal_can_name_is_read_in_full():
    sizes = [digits * 10**power for digits in range(100, 1000) for power in range(10)]
    assert [checked_memory(size_text(size)) for size in sizes] == sizes


@pytest.mark.parametrize("memory", ["lots", "1,5GB", "320 Mb", "-1MB", -1, np.nan, True, [1]])
def test_what_is_no_size_is_refused(memory):
    with pytest.raises(ValueError, match="memory must be"):
        nk.Index([[0.0]], memory=memory)


@pytest.mark.parametrize(
    "arguments", [{"metric": "hamming"}, {"algorithm": "kd_tree"}, {"X": sparse.eye_array(3)}]
)
def test_a_budget_is_refused_where_it_could_not_be_kept(arguments):
    with pytest.raises(ValueError, match="memory= needs"):
        nk.Index(**{"X": np.eye(3), "memory": "1GB"} | arguments)
