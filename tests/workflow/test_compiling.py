"""`nearkin compile`: after it, a new process that uses the model compiles nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import compiled_models
import numpy as np
import pytest

import nearkin as nk
from nearkin.cli import main
from nearkin.index import recording_indexes
from nearkin.simd import baseline
from nearkin.simd.cpu import BASELINE, INSTRUCTION_SET
from nearkin.storage.stored_names import ESTIMATORS, TREES
from nearkin.tables.containers import take_rows
from nearkin.workflow import compiling


def run(*arguments, **environment):
    finished = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


@pytest.mark.parametrize("name", ["index", "classifier", "auto_regressor"])
@pytest.mark.usefixtures("quick_tuning")
def test_a_users_work_needs_no_kernel_that_the_command_has_not_loaded(name, tmp_path):
    path = compiled_models.save(name, tmp_path)
    assert run(compiled_models.__file__, "list_missed_kernels", name, path) == ""


def test_nothing_compiles_from_a_read_only_folder_on_this_cpu_or_on_another(tmp_path):
    path = compiled_models.save("lsh", tmp_path)  # It has few kernels, so this is quick.
    content, cache = path.read_bytes(), {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    work = compiled_models.__file__, "list_compiled_functions", "lsh", path
    assert run(*work, **cache) != ""

    summary = json.loads(run("-m", "nearkin", "compile", path, "--json", **cache))
    assert summary["instruction_set"] == INSTRUCTION_SET
    assert len(list(Path(summary["folder"]).iterdir())) == 2 * summary["kernels"]
    assert path.read_bytes() == content
    assert run(*work, **cache) == ""
    assert run(*work, **cache, NUMBA_CPU_NAME=BASELINE[0], NUMBA_CPU_FEATURES=BASELINE[1]) == ""


@pytest.mark.parametrize("name", sorted({*ESTIMATORS, *TREES} - {"KNNImputer"}))
@pytest.mark.usefixtures("quick_tuning")
def test_every_kind_of_model_takes_the_queries_that_are_made_up_for_it(name):
    # The command passes over a query that is refused, so a wrong one would go unnoticed.
    rows, cls = compiled_models.numbers(60, 3, 0), getattr(nk, name)
    with recording_indexes() as indexes:
        model = cls(rows) if name in TREES else cls().fit(rows, rows[:, 0] > 0)
    model = getattr(model, "best_estimator_", model)
    queries = compiling._learned_rows(model, next(iter(indexes.values()), None))
    assert compiling._calls(model)[0](take_rows(queries, np.arange(3))) is not None


def test_the_command_refuses_a_model_that_is_not_fitted(tmp_path, capsys):
    nk.save(nk.NearestCentroid(), path := tmp_path / "model.nk")
    assert main(["compile", str(path)]) == 2
    assert "NearestCentroid that is not fitted" in capsys.readouterr().err


def test_the_command_refuses_where_nothing_could_be_kept(monkeypatch, capsys):
    monkeypatch.setattr(baseline, "writable_folder", lambda: None)
    assert main(["compile", "model.nk"]) == 2
    assert "set NUMBA_CACHE_DIR" in capsys.readouterr().err


def test_the_command_refuses_a_file_that_is_no_model(tmp_path, capsys):
    (path := tmp_path / "table.csv").write_text("a,b\n1,2\n")
    assert main(["compile", str(path)]) == 2
    assert "table.csv" in capsys.readouterr().err


def test_a_worker_that_fails_is_reported():
    with pytest.raises(OSError, match=r"Could not compile for other CPUs: .*no_such_kernel"):
        baseline.compile_for_baseline(
            [baseline.LoadedKernel("nearkin.simd.chain", "no_such_kernel", ())]
        )
