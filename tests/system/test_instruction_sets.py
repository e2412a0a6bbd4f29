"""The kernel tests again, for each instruction set that this CPU runs, and with bounds checks."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

from nearkin.simd.cpu import INSTRUCTION_SET

_AVX2 = "sse2 ssse3 sse4.1 sse4.2 popcnt avx avx2 fma bmi bmi2"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl avx512cd"
X86_FORMS = {
    "portable": ("x86-64", "sse2"),
    "avx2": ("haswell", _AVX2),
    "avx2_vnni": ("haswell", f"{_AVX2} avxvnni"),
    "avx512": ("skylake-avx512", _AVX512),
    "avx512_vnni": ("cascadelake", f"{_AVX512} avx512vnni"),
}


def run_python(arguments, environment):
    root = Path(__file__).parents[2]
    environment = os.environ | environment
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=root,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


# A marker that is lost would shrink these runs without failing any test.
MIN_TESTS = {"simd": 146, "byte_product": 15, "simd or boundscheck": 157}


def run_kernel_tests(environment, markers):
    output = run_python(
        ["-m", "pytest", "-qx", "-p", "no:cacheprovider", "-m", markers, "tests"], environment
    )
    assert int(re.search(r"(\d+) passed", output)[1]) >= MIN_TESTS[markers]


@pytest.mark.parametrize("form", X86_FORMS)
def test_each_instruction_set(form):
    name, features = X86_FORMS[form]
    if platform.machine() not in ("x86_64", "AMD64") or not all(
        map(get_host_cpu_features().get, features.split())
    ):
        pytest.skip(f"this CPU cannot run {form}")
    if form == INSTRUCTION_SET:
        pytest.skip("the other tests run on this instruction set")
    environment = {
        "NUMBA_CPU_NAME": name,
        "NUMBA_CPU_FEATURES": ",".join(f"+{f}" for f in features.split()),
    }
    assert (
        run_python(
            ["-c", "from nearkin.simd import cpu; print(cpu.INSTRUCTION_SET)"], environment
        ).strip()
        == form
    )
    # These two differ from the forms beside them in the byte product alone.
    run_kernel_tests(environment, "byte_product" if form in ("avx2_vnni", "avx512") else "simd")


def test_with_bounds_checks():
    run_kernel_tests({"NUMBA_BOUNDSCHECK": "1"}, "simd or boundscheck")


def test_bounds_checks_cover_vector_loads_and_stores():
    script = """
import numba, numpy as np, pytest
from nearkin.simd.loads import load, store
copy = numba.njit(lambda values, source, target: store(values, target, load(values, source, 8)))
copy(np.zeros(16), 8, 0)
for offsets in (9, 0), (0, 9), (-1, 0):
    pytest.raises(IndexError, copy, np.zeros(16), *offsets)
"""
    run_python(["-c", script], {"NUMBA_BOUNDSCHECK": "1"})
