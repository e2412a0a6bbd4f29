"""The shared thread pool, and the splitting of work into blocks."""

import multiprocessing
import os
import sys
import threading

import numpy as np
import pytest

import nearkin as nk
from nearkin._utils.threads import balanced_blocks, run_each, thread_count


def test_thread_counts(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = thread_count(None)
    assert [thread_count(n_jobs) for n_jobs in (3, -1, -2, -999)] == [
        3,
        cores,
        max(cores - 1, 1),
        1,
    ]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert (thread_count(None), thread_count(-1)) == (1, cores)


def test_one_job_stays_on_the_calling_thread():
    threads = set()
    run_each(lambda _: threads.add(threading.get_ident()), range(100), 1)
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_failure_stops_the_remaining_work(failure):
    done = []

    def task(item):
        if item == 3:
            raise failure
        done.append(threading.Event().wait(0.001))

    with pytest.raises(failure):
        run_each(task, range(5000), 2)
    assert len(done) < 2500


@pytest.mark.parametrize("count", [0, 1, 7, 8, 100, 1001])
@pytest.mark.parametrize(("min_size", "max_size"), [(0, 1), (8, 64), (500, 64)])
def test_blocks_cover_every_item_once(count, min_size, max_size):
    parts = [range(count)[block] for block in balanced_blocks(count, min_size, max_size, 3)]
    assert [item for part in parts for item in part] == list(range(count))
    assert all(0 < len(part) <= max_size for part in parts)


def _search_in_child(index, rows, expected):
    sys.exit(0 if np.array_equal(index.search(rows, 2)[1], expected) else 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_searches_with_threads_of_its_own():
    rows = np.random.default_rng(0).normal(size=(5000, 3))
    index = nk.Index(rows, n_jobs=2)
    child = multiprocessing.get_context("fork").Process(
        target=_search_in_child, args=(index, rows, index.search(rows, 2)[1]), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
