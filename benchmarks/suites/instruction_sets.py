"""The automatic choice on each x86 instruction set, and the portable form against scikit-learn."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from llvmlite.binding import get_host_cpu_features
from sklearn.neighbors import NearestNeighbors

import nearkin as nk
from benchmarks.support.data import Workload
from benchmarks.support.harness import K, checked_search, race, report_ratio, report_speedup
from nearkin.simd.cpu import INSTRUCTION_SET, X86_TARGETS

_ROOT = Path(__file__).parents[2]
# Rows, columns, the rank of the rows, and the metric: on both sides of each change of algorithm.
_CASES = [
    *((4000, width, width, "euclidean") for width in (6, 8, 12, 32, 128)),
    (6000, 30, 4, "euclidean"),
    *((20_000, width, width, "euclidean") for width in (6, 8, 10, 16, 128)),
    *((60_000, width, width, "euclidean") for width in (8, 12)),
    (20_000, 30, 5, "euclidean"),
    (20_000, 256, 20, "cosine"),
    *((20_000, width, width, "manhattan") for width in (5, 8, 64)),
    *((20_000, width, width, "chebyshev") for width in (8, 24)),
]


def _gaussian(n_rows: int, n_columns: int, rank: int, metric: str) -> Workload:
    """Draw rows, and a fifth as many queries, from a Gaussian in a subspace."""
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(n_columns, rank)))[0].T
    rows, queries = np.split(np.float32(rng.normal(size=(n_rows * 6 // 5, rank)) @ axes), [n_rows])
    return Workload(rows, rows[:, 0], queries, queries[:, 0], metric)


def _choices() -> None:
    for case in _CASES:
        workload = _gaussian(*case)
        few = workload._replace(queries=workload.queries[:200])
        entrants = {"auto": checked_search(workload)}
        whole = race(entrants)["auto"]
        for algorithm in "brute", "kd_tree", "va_file":
            # Leave out an algorithm that is beaten on the first 200 queries alone.
            if race({algorithm: checked_search(few, algorithm=algorithm)})[algorithm] < whole:
                entrants[algorithm] = checked_search(workload, algorithm=algorithm)
        chosen = nk.Index(workload.rows, workload.metric).algorithm
        entrants.setdefault(chosen, checked_search(workload, algorithm=chosen))
        report_ratio("{:,} × {}, rank {}, {}: ".format(*case) + chosen, entrants, 1.3)


def _against_scikit_learn() -> None:
    blas = os.environ.get("OPENBLAS_CORETYPE", "this CPU")
    for case in (20_000, 16, 16), (20_000, 128, 128), (20_000, 256, 20):
        workload = _gaussian(*case, "euclidean")

        def theirs(workload: Workload = workload) -> None:
            NearestNeighbors(n_neighbors=K).fit(workload.rows).kneighbors(workload.queries)

        work = "{:,} × {}, rank {}".format(*case) + f", BLAS for {blas}"
        report_speedup(work, checked_search(workload), {"scikit-learn": theirs}, 1)


def _run_as(form: str, job: Callable[[], None], **settings: str) -> None:
    """Run a function of this module in a process that compiles for an instruction set."""
    name, features = X86_TARGETS[form]
    host = get_host_cpu_features()
    if not all(host.get(flag[1:]) for flag in features.split(",")):
        print(f"This CPU cannot run {form}.")
        return
    settings |= {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    environment = {"NEARKIN_BENCH_SECONDS": "0.3", **os.environ, **settings}
    command = [sys.executable, "-m", "benchmarks.suites.instruction_sets", job.__name__]
    subprocess.run(command, cwd=_ROOT, env=environment, check=True)


def _suite_for(form: str) -> Callable[[], None]:
    def suite() -> None:
        _run_as(form, _choices)

    suite.__name__ = f"auto_{form}"
    suite.__doc__ = f"The automatic choice against each algorithm, compiled for {form}."
    return suite


def portable() -> None:
    """The portable form against scikit-learn, with BLAS for SSE, for AVX2 and for this CPU."""
    blas = ["Nehalem", *(["Haswell"] if get_host_cpu_features().get("avx2") else [])]
    for core in dict.fromkeys([*blas, os.environ.get("OPENBLAS_CORETYPE", blas[-1])]):
        _run_as("portable", _against_scikit_learn, OPENBLAS_CORETYPE=core)


SUITES = [*map(_suite_for, X86_TARGETS), portable]

if __name__ == "__main__":
    print(f"{INSTRUCTION_SET} kernels", flush=True)
    globals()[sys.argv[1]]()
