"""An exact index builds a structure once its queries have earned it, and not before."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
from algorithm_helpers import algorithm_of, manifold

import nearkin as nk
from nearkin.algorithms import costs
from nearkin.algorithms.kd_tree.algorithm import KDTree
from nearkin.index.core.snapshot import Snapshot

POINTS = np.random.default_rng(0).random((21_000, 3))
ROWS, QUERIES = POINTS[:20_000], POINTS[20_000:]


@pytest.fixture(autouse=True)
def use_one_cost_model(monkeypatch):
    monkeypatch.setattr(costs, "SPEEDS", costs.SPEEDS_OF["avx512_vnni"])


def in_use(index):
    return algorithm_of(index).for_queries(0)


@pytest.mark.parametrize("metric", ["euclidean", "canberra"])
def test_a_tree_waits_for_enough_queries(metric):
    index = nk.Index(ROWS, metric)
    assert index.algorithm == "kd_tree"
    assert algorithm_of(index)._algorithm.name == "brute"
    for n_queries, expected in (1, "brute"), (1000, "kd_tree"):
        distances, ids = index.search(QUERIES[:n_queries], 5)
        assert algorithm_of(index)._algorithm.name == expected
        matrix = oracle.distances(QUERIES[:n_queries][:20], ROWS, metric)
        oracle.assert_nearest((distances[:20], ids[:20]), matrix, 5)


def levels(n_rows, n_columns):
    """Rows among which a tree skips nothing."""
    return np.random.default_rng(0).integers(5, size=(n_rows, n_columns)).astype(np.float32)


@pytest.mark.parametrize(
    ("metric", "n_rows", "expected"),
    [("canberra", 3000, "kd_tree"), ("canberra", 60_000, "brute"), ("braycurtis", 3000, "brute")],
)
def test_a_tree_that_skips_nothing_needs_the_cache_and_a_tight_filter(metric, n_rows, expected):
    assert nk.Index(levels(n_rows, 100), metric).algorithm == expected


def test_a_few_queries_do_not_pay_for_the_coordinates_of_a_tree():
    rows = levels(10_000, 20)
    index = nk.Index(rows, "hamming")
    index.search(rows[:20], 5)
    assert (in_use(index).name, index.algorithm) == ("brute", "kd_tree")


def test_codes_come_before_their_projection():
    rows = manifold(20_000, 256)
    index = nk.Index(rows)
    assert in_use(index).name == "brute"
    index.search(rows[:200], 3)
    assert in_use(index).quantizer.pca is None
    assert algorithm_of(index).for_queries(20_000).quantizer.pca is not None


def test_a_large_k_earns_no_projection():
    index = nk.Index(manifold(20_000, 256))
    assert algorithm_of(index).for_queries(20_000, 250).quantizer.pca is None


def test_a_kept_index_scans_for_a_batch_on_which_its_codes_rule_little_out():
    deferred = algorithm_of(nk.Index(np.random.default_rng(0).normal(size=(2500, 3000))))
    assert deferred.finish_building().name == deferred.for_queries(5, 10).name == "va_file"
    assert deferred.for_queries(500, 200).name == "brute"


def test_a_small_index_gets_codes_for_a_large_batch():
    rows = manifold(4000, 200)
    index = nk.Index(rows[:1500])
    distances, ids = index.search(rows[1500:], 2)
    assert in_use(index).name == index.algorithm == "va_file"
    oracle.assert_nearest(
        (distances[:50], ids[:50]), oracle.distances(rows[1500:1550], rows[:1500]), 2
    )


@pytest.mark.parametrize(("rank", "expected"), [(3072, "brute"), (8, "va_file")])
def test_a_batch_gets_no_codes_that_would_rule_little_out(rank, expected):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((1400, rank), np.float32)
    if rank < 3072:
        rows = rows @ rng.standard_normal((rank, 3072), np.float32)
    assert algorithm_of(nk.Index(rows)).for_queries(5000).name == expected


def test_single_queries_earn_a_tree_and_then_the_fast_path(monkeypatch):
    index = nk.Index(ROWS)
    matrix = oracle.distances(QUERIES[:80], ROWS)
    for query in range(80):
        if query == 70:
            monkeypatch.setattr(Snapshot, "find", None)
        oracle.assert_nearest(index.search(QUERIES[[query]], 3), matrix[[query]], 3)
    assert in_use(index).name == "kd_tree"


def test_an_edit_builds_its_segment_at_once():
    index = nk.Index(ROWS[:3000])
    index.add(ROWS[3000:])
    assert in_use(index).name == "kd_tree"


def test_so_does_an_edit_that_replaces_every_row():
    index = nk.Index(ROWS[:3000])
    index.update(np.arange(3000), ROWS[3000:6000])
    assert in_use(index).name == "kd_tree"


@pytest.mark.parametrize(("rank", "expected"), [(1500, "brute"), (2, "kd_tree")])
def test_wide_rows_with_no_filter_get_a_tree_only_if_it_rules_some_out(rank, expected):
    rng = np.random.default_rng(0)
    rows = rng.random((4000, rank), np.float32)
    if rank == 2:
        rows = rows @ rng.random((rank, 1500), np.float32)
    assert nk.Index(rows, "braycurtis").algorithm == expected


def test_a_few_wide_rows_get_no_codes_that_would_rule_little_out():
    rows = np.random.default_rng(0).standard_normal((240, 1500), np.float32)
    assert algorithm_of(nk.Index(rows)).for_queries(3000, 5).name == "brute"


def test_a_small_search_does_not_wait_for_a_build(monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()
    build, builds = KDTree.build, []

    def slow_build(*arguments):
        builds.append(None)
        has_begun.set()
        may_end.wait(60)
        return build(*arguments)

    monkeypatch.setattr(KDTree, "build", slow_build)
    index = nk.Index(ROWS)
    matrix = oracle.distances(QUERIES[:200], ROWS)
    with ThreadPoolExecutor(2) as pool:
        batches = [pool.submit(index.search, QUERIES, 3) for _ in range(2)]
        has_begun.wait(60)
        oracle.assert_nearest(index.search(QUERIES[:200], 3), matrix, 3)
        assert not any(batch.done() for batch in batches)
        may_end.set()
    for batch in batches:
        oracle.assert_nearest([part[:200] for part in batch.result()], matrix, 3)
    assert len(builds) == 1
