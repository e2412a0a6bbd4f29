"""How many byte operations a second the CPU can do, and the share of that in a search."""

from functools import cache

import numba
import numpy as np

from benchmarks.support.data import Workload
from benchmarks.support.harness import race
from benchmarks.support.peers import CORES
from nearkin._utils.arrays import read_only
from nearkin._utils.threads import run_each
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.va_file.algorithm import VAFile
from nearkin.metrics import make_space
from nearkin.simd.byte_ops import DIFFERENCE_WORD, add_byte_differences, add_byte_products
from nearkin.simd.cpu import REGISTER_BYTES, TILE_REGISTERS
from nearkin.simd.loads import aligned_zeros, load, load_column, store

_HEIGHT = 6
_DEPTH = 64
_REPEATS = 200_000


@cache
def peak(metric_p: float) -> float:
    """Time a tile that never leaves the first-level cache and tests nothing, on all cores."""
    add, word = (
        (add_byte_differences, DIFFERENCE_WORD) if metric_p == 1 else (add_byte_products, np.int32)
    )
    lanes = REGISTER_BYTES * TILE_REGISTERS // np.dtype(word).itemsize

    @numba.njit(nogil=True)
    def spin(panel, queries):
        totals = load(panel, 0, lanes) + load_column(queries, 0, 1, _HEIGHT)
        for _ in range(_REPEATS):
            for step in range(_DEPTH):
                query_words = load_column(queries, step * _HEIGHT, 1, _HEIGHT)
                totals = add(totals, load(panel, step * lanes, lanes), query_words)
        store(panel, 0, totals, lanes)

    def run(_) -> None:
        spin(aligned_zeros((_DEPTH * lanes,), word), np.arange(_DEPTH * _HEIGHT, dtype=word))

    taken = race({"peak": lambda: run_each(run, range(CORES), CORES)})["peak"]
    return CORES * _REPEATS * _DEPTH * _HEIGHT * REGISTER_BYTES * TILE_REGISTERS / taken


def print_share(workload: Workload, seconds: float) -> None:
    """Print the share of the peak in the tiles that a search runs, and in tiles of every column."""
    rows = read_only(np.array(workload.rows, np.float32, order="C"))
    params = BuildParams(make_space(workload.metric, None).metric, n_jobs=None, seed=0)
    width = VAFile(rows, params).quantizer.row_codes.panels[0, :, 0].nbytes
    pairs = len(workload.rows) * len(workload.queries)
    rate = peak(1 if workload.metric == "manhattan" else 2)
    print(
        f"  {pairs * width / seconds / rate:.0%} of the peak of {rate / 1e9:.0f} billion byte "
        f"pairs a second, on {width} bytes; {pairs * workload.rows.shape[1] / seconds / rate:.0%} "
        "counting every column"
    )
