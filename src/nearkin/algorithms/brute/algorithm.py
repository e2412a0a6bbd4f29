"""What ``algorithm="brute"`` builds for each kind of metric and rows."""

import numpy as np

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, read_only
from nearkin.algorithms.base import Algorithm, AlgorithmSpec, BuildParams
from nearkin.algorithms.brute.bit_scan import BitScan
from nearkin.algorithms.brute.dtw_scan import DTWScan
from nearkin.algorithms.brute.filtered import FilteredScan
from nearkin.algorithms.brute.precomputed import Precomputed, PythonScan
from nearkin.algorithms.brute.unfiltered import UnfilteredScan
from nearkin.algorithms.inverted.algorithm import InvertedIndex
from nearkin.algorithms.inverted.exact_products import ExactProducts, suits_exact_products
from nearkin.metrics.binary import SetSpace
from nearkin.metrics.custom import Compiled, FunctionSpace, PrecomputedSpace
from nearkin.metrics.dtw import DTWSpace
from nearkin.metrics.space import Space


class BruteForce(AlgorithmSpec):
    """Exact search under any metric, by the scan that suits it."""

    name = "brute"
    takes_sparse_rows = True
    runs_on_gpu = True

    @classmethod
    def supports(cls, space: Space) -> bool:
        return True

    @classmethod
    def build(cls, rows: CheckedRows, space: Space, params: BuildParams, **_: int) -> Algorithm:
        if isinstance(space, PrecomputedSpace):
            return Precomputed(rows.shape[0])
        if isinstance(space, FunctionSpace):
            if not isinstance(space.metric, Compiled):
                return PythonScan(rows, space)
            return UnfilteredScan(read_only(np.ascontiguousarray(rows, np.float64)), params)
        if sparse.issparse(rows):
            is_small = suits_exact_products(rows, params.metric)
            return (ExactProducts if is_small else InvertedIndex)(rows, params)
        if space.has_scan_filter:
            return FilteredScan(rows, params)
        if isinstance(space, DTWSpace):
            return DTWScan(rows, params, space.window)
        if isinstance(space, SetSpace):
            return BitScan(rows, params)
        return UnfilteredScan(rows, params)
