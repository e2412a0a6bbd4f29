"""After `nearkin compile`, a new process compiles nothing: ``make test-compile``."""

import json
from pathlib import Path

import compiled_models
import pytest
from reruns import run_python

from nearkin.simd.cpu import BASELINE, INSTRUCTION_SET


def run(*arguments, **environment):
    return run_python(list(map(str, arguments)), environment).strip()


@pytest.mark.parametrize("name", ["index", "classifier", "auto_regressor"])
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
