"""Imports and the compile cache, each in a fresh process."""

import collections
import os
import subprocess
import sys

import numba
import pytest

from nearkin.metrics.base import Metric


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


def test_importing_loads_no_plotting_or_file_library():
    script = """
import sys, nearkin as nk
nk.Index, nk.AutoClassifier, nk.KNeighborsClassifier, nk.load, nk.diagnostics
names = {"matplotlib", "jinja2", "typer", "rs_chardet", "python_calamine", "xlsxwriter"}
print(*names & set(sys.modules))
"""
    assert output(run(script)) == ""


def test_an_index_of_dense_rows_loads_neither_the_compiler_nor_other_libraries(tmp_path):
    script = f"""
import sys, numpy as np, nearkin as nk
rows = np.random.default_rng(0).random((1000, 3))
nk.save(nk.Index(rows), {str(tmp_path / "index.nk")!r})
nk.load({str(tmp_path / "index.nk")!r}).search(rows[:100], 3)
names = {{"scipy.sparse", "scipy.linalg", "sklearn", "joblib", "pyarrow", "numba.np.arraymath"}}
print(*names & set(sys.modules))
"""
    output(run(script))  # This one may compile.
    assert output(run(script)) == ""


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


@pytest.mark.parametrize("is_pool_started", [False, True])
def test_a_thread_searches_after_the_main_thread_has_returned(is_pool_started):
    script = f"""
import threading, numpy as np, nearkin as nk
rows = np.random.default_rng(0).random((3000, 40), np.float32)
index = nk.Index(rows, algorithm="brute", n_jobs=3)
index.search(rows[: {3000 if is_pool_started else 5}], 1)

def search():
    threading.main_thread().join()
    print(np.array_equal(index.search(rows, 1)[1][:, 0], np.arange(3000)))

threading.Thread(target=search).start()
"""
    assert output(run(script)) == "True"


def test_a_users_own_named_tuples_keep_their_fields_in_numba():
    assert {"distance", "measure"} <= set(vars(Metric))  # Both are methods of a record.
    edge = collections.namedtuple("Edge", ["distance", "measure"])(2.0, 3.0)
    assert numba.njit(lambda edge: edge.distance + edge.measure)(edge) == 5
