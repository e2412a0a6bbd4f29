"""The queries that `nearkin compile` makes up, and what it refuses."""

import compiled_models
import numpy as np
import pytest

import nearkin as nk
from nearkin.cli import main
from nearkin.index import recording_indexes
from nearkin.simd import baseline
from nearkin.storage.stored_names import ESTIMATORS, TREES
from nearkin.tables.containers import take_rows
from nearkin.workflow import compiling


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
