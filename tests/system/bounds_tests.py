"""The kernel tests again, with bounds checks: ``make test-bounds``."""

from reruns import run_kernel_tests, run_python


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
