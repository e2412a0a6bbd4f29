"""Threads, forks, imports and the compile cache."""

import collections
import multiprocessing
import os
import subprocess
import sys
import threading

import numba
import numpy as np
import pytest

import nearkin as nk
from nearkin._utils.threads import balanced_blocks, run_each, thread_count


def run(script, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def output(process):
    text = process.communicate()[0]
    assert process.returncode == 0
    return text.strip()


def test_importing_compiles_nothing_and_loads_no_search_of_scikit_learns():
    script = """
import sys
from numba.core import event
with event.install_recorder("numba:compile") as compiled:
    import nearkin
print(len(compiled.buffer), list({"sklearn.neighbors", "matplotlib", "polars"} & set(sys.modules)))
"""
    assert output(run(script)) == "0 []"


SEARCH = """
import nearkin
from nearkin.algorithms.brute.unfiltered import _measure_all
distances, _ = nearkin.Index([[3.0, 4.0]], {metric!r}).search([[0, 0]], 1)
print(distances.item(), len(_measure_all.stats.cache_hits))
"""


def test_processes_that_fill_one_cache_at_once_keep_their_own_code(tmp_path):
    for hits in 0, 1:
        processes = [
            run(SEARCH.format(metric=metric), NUMBA_CACHE_DIR=str(tmp_path))
            for metric in ("l1", "l2")
        ]
        assert [output(process) for process in processes] == [f"7.0 {hits}", f"5.0 {hits}"]


def test_with_no_writable_cache_folder(tmp_path):
    (tmp_path / "file").touch()
    environment = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert output(run(SEARCH.format(metric="l2"), **environment)) == "5.0 0"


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


def test_a_users_own_named_tuples_keep_their_fields_in_numba():
    edge = collections.namedtuple("Edge", ["distance", "reach"])(2.0, 3.0)
    assert numba.njit(lambda edge: edge.distance + edge.reach)(edge) == 5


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
@pytest.mark.parametrize(("smallest", "largest"), [(0, 1), (8, 64), (500, 64)])
def test_blocks_cover_every_item_once(count, smallest, largest):
    parts = [range(count)[block] for block in balanced_blocks(count, smallest, largest, 3)]
    assert [item for part in parts for item in part] == list(range(count))
    assert all(0 < len(part) <= largest for part in parts)
