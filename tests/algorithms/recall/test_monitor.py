"""The recall holds on queries that are unlike the rows, and checking it costs little."""

import copy
import multiprocessing
import os
import pickle
from functools import cache

import numpy as np
import pytest
from algorithm_helpers import ROWS, built, manifold
from scipy.spatial.distance import cdist

import nearkin as nk
from nearkin.algorithms.recall import monitor
from nearkin.algorithms.recall.drift import DriftDetector
from nearkin.index.search.monitored import MonitoredSearches

RECALL = 0.9  # That of `built`.


@cache
def source(name):
    """Give 2,000 queries, and their 100 least distances."""
    rng = np.random.default_rng(1)
    like = manifold(2000, seed=2)
    queries = {
        "like": like,
        "shifted": like + 8 * rng.normal(size=40),
        "noisy": like + 9 * rng.normal(size=like.shape),
        # At k = 10 the graph's calibrated ef gives ordinary queries far more than the recall.
        # So it takes queries this far out to fall clearly short of it.
        "random": 100 * rng.normal(size=like.shape),
        "central": 0.1 * like,
    }[name]
    return queries, np.sort(cdist(queries, ROWS))[:, :100]


def stream(*names):
    return map(np.vstack, zip(*map(source, names), strict=True))


def answers(index, queries, k, size):
    calls = np.split(queries, range(size, len(queries), size))
    return np.vstack([index.search(call, k)[0] for call in calls])


def recalls(distances, truth):
    return (distances <= truth[:, [distances.shape[1] - 1]] * (1 + 1e-9)).mean(axis=1)


@pytest.mark.parametrize("algorithm", ["graph", "lsh"])
@pytest.mark.parametrize(
    ("k", "size", "few_values"),
    [(1, 1, 0), (10, 1, 1 << 30), (10, 50, 0), (100, 2000, 1 << 30), (10, 10_000, 0)],
)
def test_each_source_of_a_changing_stream_gets_the_recall(
    algorithm, k, size, few_values, monkeypatch
):
    monkeypatch.setattr(monitor, "_FEW_VALUES", few_values)
    queries, truth = stream("like", "shifted", "central", "noisy", "random")
    by_source = recalls(answers(built(algorithm), queries, k, size), truth).reshape(5, -1)
    assert (by_source.mean(axis=1) >= RECALL - 0.01).all(), by_source.mean(axis=1)


@pytest.mark.parametrize("algorithm", ["graph", "lsh"])
def test_those_sources_fall_short_at_the_calibrated_ef(algorithm):
    queries, truth = source("random")
    unchecked = built(algorithm)._frozen._searches.for_own_rows()
    assert recalls(unchecked.nearest(queries, 10)[0], truth).mean() < RECALL - 0.03


@pytest.fixture
def checked(monkeypatch):
    """List the sizes of the batches that are searched exactly."""
    sizes = []

    class Counted(monitor._Batch):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            sizes.append(self.size)

    monkeypatch.setattr(monitor, "_Batch", Counted)
    return sizes


@pytest.mark.parametrize("size", [1, 20_000])
def test_once_settled_few_queries_are_checked(size, checked):
    index = built("graph")
    index.search(source("like")[0], 10)
    assert sum(checked) <= 3 * 256
    checked.clear()
    answers(index, manifold(20_000, seed=3), 10, size)
    assert 0 < sum(checked) < 20_000 / 200


def test_the_effort_falls_again_with_easy_queries():
    index = built("graph")
    effort_factors = []
    for name in "like", "random", "like":
        index.search(source(name)[0], 10)
        effort_factors.append(index._frozen._monitors.of(10).effort_factor)
    assert effort_factors[0] == effort_factors[2] < effort_factors[1]


@pytest.mark.parametrize("size", [1, 37])
def test_the_same_calls_give_the_same_answers(size):
    queries, _ = stream("like", "noisy")
    alone = nk.Index(ROWS, algorithm="graph", recall=RECALL, n_jobs=1)
    np.testing.assert_array_equal(
        *(answers(one, queries, 10, size) for one in (alone, built("graph")))
    )


def test_calibrating_is_saved_and_queries_are_not(tmp_path, checked):
    queries, truth = source("random")
    index = built("graph").calibrate(queries[:1000])
    checked.clear()
    assert recalls(answers(index, queries[1000:], 10, 1), truth[1000:]).mean() >= RECALL - 0.01
    assert sum(checked) <= 16
    index.search(queries[:3], 7)  # These wait for their check.
    nk.save(index, tmp_path / "index.nk")
    for saved in (tmp_path / "index.nk").read_bytes(), pickle.dumps(index):
        assert queries[0].tobytes() not in saved
    effort_factor = index._frozen._monitors.of(10).effort_factor
    assert effort_factor > monitor.BASE_EFFORT_FACTOR
    for other in nk.load(tmp_path / "index.nk"), copy.copy(index):
        assert other._frozen._monitors.of(10).effort_factor == effort_factor


def test_a_change_of_source_is_noticed_while_the_first_is_still_being_checked():
    queries, truth = source("random")
    index = built("lsh")
    answers(index, source("shifted")[0][:530], 10, 1)
    assert not index._frozen._monitors.of(10).is_settled
    assert recalls(answers(index, queries, 10, 1), truth).mean() >= RECALL - 0.01


def test_checks_go_on_across_edits():
    queries, truth = source("random")
    index, distances = built("graph"), []
    for query in queries[:400]:
        distances.append(index.search(query, 10)[0])
        index.remove(index.add([[1e6] * 40]))
    assert recalls(np.array(distances), truth[:400]).mean() >= RECALL - 0.02


def test_one_row_predictions_and_radii_keep_the_recall_too():
    queries, truth = source("random")
    y = np.arange(len(ROWS))
    model = nk.KNeighborsRegressor(1, algorithm="graph", recall=RECALL).fit(ROWS, y)
    for query in source("like")[0][:1100]:
        model.predict(query[None])
    found = np.concatenate([model.predict(query[None]) for query in queries]).astype(int)
    assert np.mean(np.linalg.norm(ROWS[found] - queries, axis=1) <= truth[:, 0] + 1e-9) >= 0.89
    ids = built("graph").within(queries, truth[:, 4] + 1e-9)[1]
    assert sum(map(len, ids)) >= 0.89 * 5 * len(queries)


@pytest.mark.parametrize("share", [0.002, 0.1, 0.6, 0.9])
@pytest.mark.parametrize("is_correlated", [False, True])
def test_the_recall_holds_under_any_filter(share, is_correlated):
    queries = source("like")[0][:600]
    matrix = cdist(queries, ROWS)
    scores = matrix if is_correlated else np.random.default_rng(0).random(matrix.shape)
    masks = scores >= np.quantile(scores, 1 - share, axis=1, keepdims=True)
    for allow in masks, masks[0]:
        distances, _ = built("graph").search(queries, 10, allow=allow)
        assert recalls(distances, np.sort(np.where(allow, matrix, np.inf))).mean() >= RECALL - 0.01


def test_the_recall_holds_for_filters_and_indexes_that_get_few_queries_each():
    queries = source("random")[0][:100]
    matrix = cdist(queries, ROWS)
    masks = np.repeat(np.random.default_rng(0).random((20, len(ROWS))) < 0.9, 5, axis=0)
    index = built("lsh")
    filtered = [index.search(one, 10, mask)[0] for one, mask in zip(queries, masks, strict=True)]
    assert recalls(np.array(filtered), np.sort(np.where(masks, matrix, np.inf))).mean() >= RECALL
    first = [built("lsh").search(one, 10)[0] for one in queries]
    assert recalls(np.array(first), np.sort(matrix)).mean() >= RECALL


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_check_and_an_edit_can_search_and_edit():
    index, queries = built("graph"), source("like")[0][:20]
    index.search(queries, 10)

    def in_child():
        index.add(ROWS[:1])
        index.search(queries, 10)

    in_child()  # So that the child need not compile.
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    with index._frozen._monitors.of(10)._lock(), index._edit_lock():
        child.start()
    child.join(60)
    assert child.exitcode == 0


def watched(reference, distances):
    detector = DriftDetector.empty()
    detector.restart(reference, 1.0)
    detector.next_check_after(len(distances))
    return detector.watch(distances[:, None], 0)


@pytest.mark.simd
def test_the_detector_is_quick_after_a_shift_and_quiet_without():
    rng = np.random.default_rng(0)
    reference = rng.normal(size=1024)
    assert watched(reference, rng.normal(size=50_000)) == 50_000
    assert watched(reference, rng.normal(100, size=1000)) <= 5
    assert watched(reference, rng.normal(-1, size=1000)) < 80
    assert watched(reference, rng.normal(100 * (rng.random(1000) < 0.1))) < 400
    assert watched(np.zeros(256), np.zeros(50_000)) == 50_000
    assert watched(np.zeros(256), np.ones(1000)) <= 5


def test_a_single_query_does_a_bounded_share_of_the_checks(monkeypatch):
    monkeypatch.setattr(monitor, "_FEW_VALUES", 0)
    index, search, work = built("graph"), MonitoredSearches._search, []

    def counted(self, k, expands_sets, queries, effort_factor):
        work[-1] += len(queries) * min(1, effort_factor / monitor.BASE_EFFORT_FACTOR / 16)
        return search(self, k, expands_sets, queries, effort_factor)

    monkeypatch.setattr(MonitoredSearches, "_search", counted)
    for query in next(stream("like", "random")):
        work.append(0)
        index.search(query, 10)
    assert index._frozen._monitors.of(10).effort_factor > monitor.BASE_EFFORT_FACTOR
    assert 1 <= max(work) <= monitor._CHECKS + 1  # The last is the query's own search.
