"""The driver answers each query once, however it cuts them, and results merge by (distance, id)."""

import numpy as np
import oracle
import pytest

from nearkin.algorithms import base
from nearkin.algorithms.base import SearchRequest, SearchResult, merge_results, run_query_blocks
from nearkin.algorithms.brute.precomputed import _collect
from nearkin.algorithms.collector import MAX_SORTED_LIST

MATRIX = np.random.default_rng(0).integers(0, 9, (50, 300)) / 2


def run(request, n_queries, min_block, max_block, n_jobs, reorder=None):
    """Select among the distances in `MATRIX`; give the result, and the blocks that were run."""
    blocks = []

    def search_block(block, collector):
        blocks.append(np.arange(n_queries)[block].tolist())
        _collect(MATRIX[block], collector)

    result = run_query_blocks(
        search_block, n_queries, request, min_block, max_block, n_jobs, reorder
    )
    return result, sorted(blocks)


def reverse(slices):
    return np.arange(slices[-1].stop)[::-1].copy()


@pytest.mark.parametrize("reorder", [None, reverse])
@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize("k", [5, MAX_SORTED_LIST + 1])
def test_blocks_cover_each_query_once(k, n_jobs, reorder):
    result, blocks = run(SearchRequest(k), 50, 2, 7, n_jobs, reorder)
    oracle.assert_nearest((result.distances, result.rows), MATRIX, k)
    assert sorted(np.concatenate(blocks)) == list(range(50))
    assert max(map(len, blocks)) <= 7
    longest = max(blocks, key=len)
    assert longest == sorted(longest, reverse=reorder is reverse)


@pytest.mark.parametrize("reorder", [None, reverse])
def test_each_query_keeps_its_own_radius(reorder):
    radii = np.arange(50) / 10
    result, _ = run(SearchRequest(300, radii), 50, 2, 7, 3, reorder)
    np.testing.assert_array_equal(result.counts, (radii[:, None] >= MATRIX).sum(axis=1))


@pytest.mark.parametrize(("n_queries", "n_jobs"), [(1, None), (8, 3), (20, 1)])
def test_one_block_needs_no_planning_threads_or_reordering(n_queries, n_jobs, monkeypatch):
    monkeypatch.delattr(base, "balanced_blocks")
    monkeypatch.delattr(base, "run_each")
    result, blocks = run(SearchRequest(4), n_queries, 8, 20, n_jobs, pytest.fail)
    assert blocks == [list(range(n_queries))]
    oracle.assert_nearest((result.distances, result.rows), MATRIX[:n_queries], 4)


def test_the_largest_block_size_outranks_the_smallest():
    _, blocks = run(SearchRequest(4), 5, 100, 2, 1)
    assert blocks == [[0, 1], [2, 3], [4]]


def test_no_queries_run_no_block():
    result, blocks = run(SearchRequest(4), 0, 8, 20, None, reverse)
    assert blocks == []
    assert result.rows.shape == (0, 4)


def test_an_error_in_a_block_reaches_the_caller():
    def search_block(block, collector):
        if block.start > 20:
            raise ArithmeticError

    with pytest.raises(ArithmeticError):
        run_query_blocks(search_block, 50, SearchRequest(1), 2, 7, 3)


@pytest.mark.parametrize("k", [1, 20, 1000])
@pytest.mark.boundscheck
def test_merged_results_are_ordered_by_distance_and_then_id(k):
    rng = np.random.default_rng(0)
    matrix = rng.integers(0, 4, (9, 60)).astype(float)
    results = []
    for ids in np.split(rng.permutation(60), [1, 40]):
        ids, size = np.sort(ids), min(k, len(ids))
        results.append(result := SearchResult.empty(len(matrix), size))
        result.distances[:], positions = oracle.nearest(matrix[:, ids], size)
        result.rows[:] = ids[positions]
    oracle.assert_nearest(merge_results(results, SearchRequest(k))[:2], matrix, k)
