"""When a process starts to use the float32 filter."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
from algorithm_helpers import algorithm_of

import nearkin as nk
from nearkin.algorithms.brute import first_use
from nearkin.algorithms.brute.filtered import FilteredScan

ROWS = np.random.default_rng(0).random((300, 8))


@pytest.fixture
def filtering(monkeypatch):
    """Start as a new process would, and watch the filtered scans."""
    monkeypatch.setattr(first_use, "_LOADING_WORK", 4 * first_use._MIN_CALL_WORK)
    monkeypatch.setattr(first_use, "_work_done", Counter())
    scan = FilteredScan._scan_step
    with mock.patch.object(FilteredScan, "_scan_step", autospec=True, side_effect=scan) as spy:
        yield spy


def search(n_queries, k):
    return nk.Index(ROWS, algorithm="brute").search(np.resize(ROWS + 0.1, (n_queries, 8)), k)


def test_tiny_calls_are_filtered_once_they_have_added_up_and_keep_their_answers(filtering):
    answers = [search(20, 5) for _ in range(3)]
    assert not filtering.called
    np.testing.assert_array_equal(search(20, 5), answers[0])
    assert filtering.called


def test_a_large_call_is_filtered_at_once(filtering):
    search(1000, 5)
    assert filtering.called


def test_a_tiny_index_gets_a_tree_only_once_the_process_has_earned_it(filtering):
    def algorithm_after_a_search():
        index = nk.Index(ROWS[:, :3])
        index.search(ROWS[:, 3:6], 5)
        return algorithm_of(index)._algorithm.name

    assert [algorithm_after_a_search() for _ in range(5)][::4] == ["brute", "kd_tree"]


def test_calls_for_most_of_the_rows_earn_no_filter(filtering):
    search(1000, 200)
    assert not filtering.called
