"""Compile the scans for an Arm core, on any machine, and print their assembly as JSON.

``python -m benchmarks.support.arm_assembly CORE``. Numba is told that it runs on that core, so
nothing that it compiles here may be called.
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding


class _UncalledKernel:
    """A kernel that does nothing when called, so that structures can be built for their types."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher
        self._numba_type_ = dispatcher._numba_type_  # So that other kernels can call it.

    def __call__(self, *arguments: Any) -> None:
        pass

    def assembly(self, *arguments: Any) -> str:
        import numba

        signature = tuple(map(numba.typeof, arguments))
        self._dispatcher.compile(signature)
        return self._dispatcher.inspect_asm(signature)


def _target(core: str) -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
    os.environ.update(NUMBA_CPU_NAME=core, NUMBA_CPU_FEATURES="")

    from nearkin.simd import compiler

    kernel = compiler.kernel
    compiler.enable_cache = lambda dispatcher: None  # Cached code has no assembly.
    compiler.kernel = lambda function: _UncalledKernel(kernel(function))


def _steps() -> dict[str, Callable[[], Any]]:
    """Give, for each scan, what makes its step."""
    from functools import partial

    from nearkin.algorithms.base import BuildParams, SearchRequest
    from nearkin.algorithms.brute.bit_scan import BitScan
    from nearkin.algorithms.brute.filtered import FilteredScan
    from nearkin.algorithms.graph.span_scan import scanning_step
    from nearkin.algorithms.kd_tree.algorithm import KDTree
    from nearkin.algorithms.quantization.approx_codes import ApproxCodes, ApproxQuantizer
    from nearkin.algorithms.va_file.algorithm import VAFile
    from nearkin.metrics import make_space
    from nearkin.simd.selection import empty_keys

    rows, queries = np.eye(256, 64, dtype=np.float32), np.eye(6, 64)
    codes, spans = ApproxCodes.zeros(256, 64, np.int32), np.zeros((6, 2), np.int64)

    def params(metric: str) -> BuildParams:
        return BuildParams(make_space(metric, None).metric, n_jobs=1, seed=0)

    def last_step(algorithm: Any, metric: str) -> Any:
        return algorithm(rows, params(metric)).steps(queries, SearchRequest(10).collector(6))[-1]

    quantizer = partial(ApproxQuantizer.fit, rows, params("euclidean"))
    return {
        "va_file": partial(last_step, VAFile, "euclidean"),
        "va_file, Manhattan": partial(last_step, VAFile, "manhattan"),
        "brute": partial(last_step, FilteredScan, "euclidean"),
        "brute, Manhattan": partial(last_step, FilteredScan, "manhattan"),
        "brute, Hamming": partial(last_step, BitScan, "hamming"),
        "kd_tree": partial(last_step, KDTree, "euclidean"),
        "graph, lists": partial(scanning_step, codes, 64, spans, spans, 1, codes, empty_keys(6, 8)),
        "graph, projection": lambda: quantizer().encoding_steps(queries)[1][-1],
    }


def main(core: str, *scans: str) -> None:
    _target(core)
    from nearkin.simd.cpu import INSTRUCTION_SET

    steps = {name: make() for name, make in _steps().items() if name in scans}
    assembly = {name: step.func.assembly(*step.args, 1) for name, step in steps.items()}
    json.dump([INSTRUCTION_SET, assembly], sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
