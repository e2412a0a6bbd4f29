"""Small edits go into a journal, large rebuilds onto a thread, and new rows into a graph."""

import copy
import gc
import multiprocessing
import os
import threading
import time
import weakref
from functools import cache

import numpy as np
import oracle
import pytest
from algorithm_helpers import manifold
from numba.core.compiler_lock import global_compiler_lock
from scipy.spatial.distance import cdist

import nearkin as nk
from nearkin._utils.background import BackgroundTask
from nearkin.index.core import edits
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.search import searches
from nearkin.simd.chain import Chain

ROWS = np.random.default_rng(0).normal(size=(6000, 4))
QUERIES = np.random.default_rng(1).normal(size=(20, 4))


@pytest.fixture
def early_merges(monkeypatch):
    for name, value in {"MAX_WORK": 20_000, "_MIN_DUE": 300, "_MAX_CATCH_UP": 100}.items():
        monkeypatch.setattr(edits, name, value)
    monkeypatch.setattr(edits, "_MAX_JOURNAL_ROWS", 128)


def assert_exact(index, rows=ROWS):
    matrix = oracle.distances(QUERIES, rows[index.ids])
    oracle.assert_nearest(
        index.search(np.tile(QUERIES, (15, 1)), 5), np.tile(matrix, (15, 1)), 5, index.ids
    )
    for at in range(len(QUERIES)):
        oracle.assert_nearest(index.search(QUERIES[[at]], 5), matrix[[at]], 5, index.ids)
        oracle.assert_within(index.within(QUERIES[[at]], 0.7), matrix[[at]], 0.7, index.ids)


def slide(index, steps, rows=ROWS):
    """Add the next row and remove the oldest, so many times."""
    for new in range(first := index._frozen.next_id, first + steps):
        index.add(rows[new])
        index.remove(new - len(index) + 1)
    return index


def test_a_prepared_search_outlasts_edits(monkeypatch):
    index = slide(nk.Index(ROWS[:3000]), 20)
    assert_exact(index)
    monkeypatch.setattr(Chain, "__init__", None)
    monkeypatch.setattr(edits.Journal, "snapshot", None)
    for step in range(100):
        slide(index, 1).update(1000 + step, ROWS[5000 + step])
        assert index.search(ROWS[[5000 + step]], 5)[1][0, 0] == 1000 + step
        assert index.search(ROWS[[3020 + step]], 5)[1][0, 0] == 3020 + step
        assert index.search(ROWS[[20 + step]], 5)[0][0, 0] > 0


def test_each_version_keeps_its_answers_and_can_be_edited_again():
    index = slide(nk.Index(ROWS[:1000]), 20)
    versions = [index._frozen]
    for _ in range(5):
        versions.append(slide(index, 150)._frozen)
    for steps, frozen in enumerate(versions):
        old = nk.index.unfreeze(frozen)
        assert old.ids.tolist() == list(range(20 + 150 * steps, 1020 + 150 * steps))
        assert_exact(old)
        assert_exact(slide(old, 3))
    assert_exact(slide(index, 3))


def test_an_edit_during_a_prepared_search_is_not_seen_in_part(monkeypatch):
    index = slide(nk.Index(ROWS[:1000]), 20)
    assert_exact(index)
    before, search = index.search(QUERIES[:1], 5), searches.Searches.try_nearest

    def with_an_edit(self, *arguments):
        monkeypatch.undo()
        index.update(before[1][0, 0], ROWS[0] + 50)
        return search(self, *arguments)

    monkeypatch.setattr(searches.Searches, "try_nearest", with_an_edit)
    np.testing.assert_array_equal(index.search(QUERIES[:1], 5), before)
    assert before[1][0, 0] not in index.search(QUERIES[:1], 5)[1]


def test_an_edit_that_fails_after_its_rows_were_written_changes_nothing(monkeypatch):
    index = nk.Index(ROWS[:100], ids=np.arange(100), tags=np.zeros(100, int))
    index.add(ROWS[100], ids=100, tags=0)
    assert_exact(index)
    with monkeypatch.context() as patch:
        patch.setattr(nk.index.labels.labeled.Tags, "edited", None)
        with pytest.raises(TypeError):
            index.upsert([5, 200], QUERIES[:2], [0, 0])
    assert_exact(index)
    index.add(ROWS[101], ids=101, tags=0)
    assert_exact(index)
    with pytest.raises(ValueError, match="No row has the id 200"):
        index.get(200)


@pytest.mark.usefixtures("early_merges")
def test_large_rebuilds_run_on_another_thread_and_free_the_old_rows(monkeypatch):
    index, build, large = nk.Index(ROWS[:2000]), Snapshot.built, []
    oldest = weakref.ref(index._frozen._snapshot.segments[0].algorithm)

    def watched(self, rows, *arguments, **keywords):
        if len(rows) > 1000:
            large.append(threading.current_thread())
        return build(self, rows, *arguments, **keywords)

    monkeypatch.setattr(Snapshot, "built", watched)
    for _ in range(8):
        assert_exact(slide(index, 490))
        assert sum(one.n_ever for one in index._frozen._snapshot.segments) < 2.2 * len(index)
    assert len(large) >= 3
    assert threading.current_thread() not in large
    gc.collect()
    assert oldest() is None


def merging():
    index = nk.Index(ROWS[:2000])
    while not (index._frozen._journal and index._frozen._journal._merge):
        slide(index, 1)
    return index


@pytest.mark.usefixtures("early_merges")
def test_a_merge_that_fails_raises_in_an_edit_that_changes_nothing(monkeypatch):
    def fail(self):
        if is_failing:
            raise MemoryError
        return merged(self)

    is_failing, merged = True, Snapshot.merged
    monkeypatch.setattr(Snapshot, "merged", fail)
    index = merging()
    with pytest.raises(MemoryError):
        for row in ROWS[index._frozen.next_id :]:
            n_rows = len(index)
            index.add(row)
    assert len(index) == n_rows
    assert_exact(index)
    is_failing = False
    assert_exact(slide(index, 10))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.usefixtures("early_merges")
def test_a_child_that_is_forked_during_a_merge_finishes_it(monkeypatch):
    assert_exact(slide(merging(), 400))  # So that the child need not compile.
    parent, may_finish, merged = os.getpid(), threading.Event(), Snapshot.merged
    monkeypatch.setattr(
        Snapshot,
        "merged",
        lambda self: (os.getpid() != parent or may_finish.wait()) and merged(self),
    )
    index = merging()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_exact(slide(index, 400)), daemon=True
    )
    child.start()
    child.join(120)
    may_finish.set()
    assert child.exitcode == 0


@cache
def topics():
    """Give rows in four clusters, one after another, and queries from the last two."""
    centers = 15 * np.random.default_rng(0).normal(size=(4, 40))
    rows = manifold(8000, seed=5) + np.repeat(centers, 2000, axis=0)
    return rows, manifold(600, seed=6) + np.tile(centers[2:], (300, 1))


def recall(index, rows, queries):
    kth = np.sort(cdist(queries, rows[index.ids]))[:, [9]]
    found = np.vstack([index.search(query[None], 10)[0] for query in queries])
    return (found <= kth * (1 + 1e-9)).mean()


@pytest.mark.boundscheck
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_a_graph_finds_inserted_rows_and_its_older_version_is_unchanged(metric):
    rows, queries = manifold(4000, seed=5).astype(np.float32), manifold(200, seed=6)
    index = nk.Index(
        rows[:3000], metric, algorithm="graph", recall=0.9, algorithm_params={"ef": 30}
    )
    old, before = copy.copy(index), index.search(queries, 10)
    for part in np.split(rows[3000:].astype(float), [1, 600, 700]):
        index.add(part)
    index.update(np.arange(0, 100), rows[:100])
    (segment,) = index._frozen._snapshot.segments
    assert segment.n_inserted == 1100
    np.testing.assert_array_equal(old.search(queries, 10), before)
    np.testing.assert_array_equal(index.get(np.arange(4000)), rows)
    matrix = oracle.distances(queries, rows, metric)
    distances, ids = index.search(queries, 10)
    np.testing.assert_array_equal(distances, np.take_along_axis(matrix, ids, 1))
    assert (distances <= np.sort(matrix)[:, [9]]).mean() > 0.95
    assert (index.search(rows[3000:], 1)[1][:, 0] == np.arange(3000, 4000)).mean() > 0.98
    oracle.assert_nearest(index._frozen.exactly().nearest(queries, 10), matrix, 10)


@pytest.mark.parametrize("n_built", [0, 3000])
def test_the_recall_holds_as_topics_come_and_go_and_the_same_calls_agree(n_built):
    rows, queries = topics()
    answers = []
    for n_jobs in 1, 2:
        index = nk.Index(rows[:n_built], algorithm="graph", recall=0.9, n_jobs=n_jobs)
        for row in rows[n_built:3000]:
            index.add(row)
        for _ in range(2):
            assert recall(slide(index, 2500, rows), rows, queries) >= 0.89
        assert index._frozen._snapshot.segments[0].ids[0] > 0  # It was built again.
        answers.append(index.search(queries, 10))
    np.testing.assert_array_equal(*answers)


@pytest.mark.parametrize("n_added", [500, 2500])
def test_a_graph_with_inserted_rows_is_saved_whole(n_added, tmp_path):
    rows, queries = manifold(7000, seed=5), manifold(300, seed=6)
    index = nk.Index(rows[:3500], algorithm="graph", recall=0.9)
    for part in np.split(rows[3500 : 3500 + n_added], 10):
        index.add(part)
    nk.save(index, tmp_path / "index.nk")
    loaded = nk.load(tmp_path / "index.nk")
    np.testing.assert_array_equal(loaded.get(loaded.ids), rows[: 3500 + n_added])
    assert recall(loaded, rows, queries) >= 0.89
    assert recall(slide(loaded, 600, rows), rows, queries) >= 0.89


@pytest.mark.parametrize("n_tags", [1, 10])
def test_a_tag_and_a_reused_list_keep_their_copies_across_edits(n_tags, monkeypatch):
    tags, allow = np.arange(6000) % n_tags, np.arange(0, 3000, 3)
    index = nk.Index(ROWS[:3000], tags=tags[:3000])

    def edit_and_search(new):
        index.add(ROWS[new], tags=tags[new])
        index.remove(new - 3000)
        live = np.arange(new - 2999, new + 1)
        matrix = oracle.distances(QUERIES[:1], ROWS[live])
        for filters, mask in (
            ({"tags": 0}, tags[live] == 0),
            ({"allow": allow}, np.isin(live, allow)),
        ):
            found = index.search(QUERIES[:1], 5, **filters)
            oracle.assert_nearest(found, matrix[:, mask], 5, live[mask])

    for new in range(3000, 3100):
        edit_and_search(new)
    monkeypatch.setattr(nk.index.filters.shared.SharedFilter, "__init__", None)
    for new in range(3100, 3800):
        edit_and_search(new)


def test_upsert_refuses_what_it_cannot_do_and_changes_nothing():
    numbered, tagged = nk.Index(ROWS[:3]), nk.Index(ROWS[:3], ids=list("abc"), tags=[1, 2, 3])
    for index, arguments, message in (
        (numbered, ([0, 3], ROWS[5:7]), "built without ids"),
        (numbered, ([0], ROWS[5:6], [1]), "built without tags"),
        (tagged, (["a", "d"], ROWS[5:7]), "pass tags"),
        (tagged, (["a", "a"], ROWS[5:7]), "more than once"),
        (tagged, ([1], ROWS[5:6], [1]), "are text"),
        (tagged, (["a"], ROWS[5:7]), "an entry for each"),
    ):
        with pytest.raises(ValueError, match=message):
            index.upsert(*arguments)
        np.testing.assert_array_equal(index.get(index.ids), ROWS[:3])
    tagged.upsert("b", ROWS[9])
    assert tagged.search(ROWS[9], 1, tags=2) == (0, "b")


def test_own_ids_whose_hashes_collide(monkeypatch):
    monkeypatch.setattr(nk.index.labels.keys, "hash", len, raising=False)
    monkeypatch.setattr(nk.index.labels.tables, "hash", len, raising=False)
    monkeypatch.setattr(nk.index.labels.tables, "_MIN_UNSORTED", 5)
    keys = [f"row {number}" for number in range(200)]
    index = nk.Index(ROWS[:100], ids=keys[:100])
    for number in range(100, 200):
        index.remove(keys[number - 100])
        index.add(ROWS[[number, number + 1000]], ids=[keys[number], keys[number - 100]])
    expected = np.vstack([ROWS[1100:1200], ROWS[100:200]])
    np.testing.assert_array_equal(index.get(keys), expected)
    with pytest.raises(ValueError, match="No row has the id 'row 999'"):
        index.get([*keys, "row 999"])


@pytest.mark.usefixtures("early_merges")
def test_merges_are_taken_while_every_edit_is_a_large_one():
    rows = np.random.default_rng(2).normal(size=(30_000, 4))
    index = nk.Index(rows[:2000])
    for part in np.split(rows[2000:], 140):
        index.add(part)
        assert len(index._frozen._snapshot.segments) <= 8
    assert_exact(index, rows)


@pytest.mark.parametrize(
    ("metric", "width", "params"),
    [
        ("euclidean", 3, {"algorithm": "kd_tree"}),
        ("euclidean", 40, {"algorithm": "graph", "recall": 0.9, "algorithm_params": {"ef": 30}}),
        ("haversine", 2, {"algorithm": "ball_tree"}),
        ("mahalanobis", 3, {"algorithm": "kd_tree", "metric_params": {"VI": np.eye(3)}}),
    ],
)
def test_a_segment_whose_rows_all_leave_within_one_journal(metric, width, params):
    rows = np.random.default_rng(2).random((330, width))
    index = nk.Index(rows[:300], metric, **params)
    index.add(rows[300:])
    for part in np.split(np.arange(298), range(30, 298, 30)):
        index.remove(part)
    for last in 298, 299:
        index.remove(last)
        fresh = nk.Index(rows[last + 1 :], metric, params.get("metric_params"), "brute")
        distances, ids = fresh.search(rows[0], 5)
        for found in index.search(rows[0], 5), index.within(rows[0], distances[-1]):
            np.testing.assert_array_equal(found, (distances, ids + last + 1))


def test_a_recall_check_that_waits_for_queries_does_not_keep_a_replaced_graph():
    rows, queries = manifold(3000, seed=5), manifold(300, seed=6)
    index = nk.Index(rows[:1000], algorithm="graph", recall=0.9)
    oldest = weakref.ref(index._frozen._snapshot.segments[0].algorithm.approximate)
    for query in queries[:20]:
        index.search(query, 10)
    index.add(rows[1000:])
    gc.collect()
    assert oldest() is None
    assert recall(index, rows, queries) >= 0.89


def test_a_cached_filter_does_not_keep_the_masks_of_its_version():
    index = nk.Index(ROWS[:1000], tags=np.arange(1000) % 50)
    index.remove(0)
    index.search(QUERIES[0], 5, tags=7)
    masks = weakref.ref(index._frozen._snapshot)
    index.remove(1)
    assert masks() is None
    tagged = np.arange(7, 1000, 50)
    matrix = oracle.distances(QUERIES[:1], ROWS[tagged])
    oracle.assert_nearest(index.search(QUERIES[:1], 5, tags=7), matrix, 5, tagged)


def take_numba_lock():
    with global_compiler_lock:
        pass


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_while_a_task_loads_a_kernel_can_load_one():
    def load():
        with global_compiler_lock:
            is_loading.set()
            time.sleep(0.2)

    is_loading = threading.Event()
    BackgroundTask(load)
    is_loading.wait()
    child = multiprocessing.get_context("fork").Process(target=take_numba_lock, daemon=True)
    child.start()
    child.join(10)
    assert child.exitcode == 0
