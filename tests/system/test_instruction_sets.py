"""The kernel tests again, for each instruction set that this CPU runs, and with bounds checks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

from nearkin.simd.cpu import INSTRUCTION_SET, IS_X86, X86_TARGETS, arm_instruction_set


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
MIN_TESTS = {"simd": 173, "byte_product": 18, "simd or boundscheck": 232}


def run_kernel_tests(environment, markers):
    marked = re.compile(rf"mark\.({markers.replace(' or ', '|')})")
    # Collecting the other files would take as long as some of these runs.
    tests = sorted(Path(__file__).parents[1].rglob("test_*.py"))
    files = [path for path in tests if marked.search(path.read_text("utf-8"))]
    arguments = ["-m", "pytest", "-qx", "-p", "no:cacheprovider", "-m", markers, *files]
    output = run_python(arguments, environment)
    assert int(re.search(r"(\d+) passed", output)[1]) >= MIN_TESTS[markers]


@pytest.mark.parametrize("form", X86_TARGETS)
def test_each_instruction_set(form):
    name, features = X86_TARGETS[form]
    flags = [flag[1:] for flag in features.split(",")]
    if not IS_X86 or not all(map(binding.get_host_cpu_features().get, flags)):
        pytest.skip(f"this CPU cannot run {form}")
    if form == INSTRUCTION_SET:
        pytest.skip("the other tests run on this instruction set")
    environment = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    assert (
        run_python(
            ["-c", "from nearkin.simd import cpu; print(cpu.INSTRUCTION_SET)"], environment
        ).strip()
        == form
    )
    # These two differ from the forms beside them in the byte product alone.
    run_kernel_tests(environment, "byte_product" if form in ("avx2_vnni", "avx512") else "simd")


@pytest.mark.parametrize(
    ("triple", "name", "flags", "expected"),
    [
        ("aarch64-unknown-linux-gnu", "generic", "", "neon"),
        ("aarch64-unknown-linux-gnu", "cortex-a72", "+neon,+crc", "neon"),
        ("aarch64-unknown-linux-gnu", "a64fx", "+neon,+sve", "neon"),
        ("aarch64-unknown-linux-gnu", "generic", "+dotprod", "neon_dotprod"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+lse", "neon_dotprod"),
        ("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon,+sve", "neon_i8mm"),
        ("aarch64-unknown-linux-gnu", "neoverse-v2", "+neon,+sve,+sve2", "neon_i8mm"),
        ("arm64-apple-darwin", "apple-m1", "", "neon_dotprod"),
        ("arm64-apple-darwin", "apple-m2", "", "neon_i8mm"),
        ("aarch64-pc-windows-msvc", "oryon-1", "+neon", "neon_i8mm"),
    ],
)
def test_an_arm_cpu_gets_the_dot_products_that_its_name_implies(triple, name, flags, expected):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    assert arm_instruction_set(triple, name, flags) == expected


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
