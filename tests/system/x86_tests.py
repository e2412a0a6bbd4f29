"""The kernel tests again, for each x86 instruction set that this CPU runs: ``make test-x86``."""

import pytest
from llvmlite import binding
from reruns import run_kernel_tests, run_python

from nearkin.simd.cpu import INSTRUCTION_SET, IS_X86, X86_TARGETS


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
