"""What ``algorithm="auto"`` picks, by the cost model and by trial trees on samples.

The `auto` benchmark compares its choice with every algorithm, and so bears on the constants here.
"""

import math

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, widened
from nearkin._utils.threads import cached_property
from nearkin.algorithms import costs
from nearkin.algorithms.base import (
    Algorithm,
    AlgorithmSpec,
    BuildParams,
)
from nearkin.algorithms.brute.algorithm import BruteForce
from nearkin.algorithms.brute.bit_scan import is_binary
from nearkin.algorithms.brute.filtered import FilteredScan
from nearkin.algorithms.kd_tree.algorithm import KDTree
from nearkin.algorithms.kd_tree.build import LEAF_ROWS
from nearkin.algorithms.rows import is_on_disk, sample_rows
from nearkin.algorithms.va_file.algorithm import VAFile
from nearkin.metrics.base import Metric, Rows
from nearkin.metrics.binary import SetSpace
from nearkin.metrics.inner_product import InnerProductSpace
from nearkin.metrics.space import NormSpace, Space

# Up to this many rows, a query takes microseconds whatever the algorithm.
MAX_BRUTE_ROWS = 2048

_MAX_UNFILTERED_ROWS = 512  # Up to this many, a tree is not built at once, however few the columns.
_MAX_SMALL_TREE_COLUMNS = 6  # So few columns need no trial to show that a tree is the faster.
_TRIAL_QUERIES = 32
_TRIAL_K = 10
_MIN_GRAPH_NODES = 250  # About the fewest nodes that a query of a good graph scores.
_MAX_TREE_COLUMNS = 8192  # Beyond this, even a trial tree takes too much memory.
_FIRST_TRIAL_ROWS = 500
_TRIAL_GROWTH = 4
# Byte codes win a close call, since a single query reads only a quarter of the bytes in them.
_CODES_ALLOWANCE = 1.1


def _is_narrow(rows: Rows, params: BuildParams) -> bool:
    return rows.shape[1] <= _MAX_SMALL_TREE_COLUMNS and not params.metric.is_inner_product()


class _FewRows(FilteredScan):
    """Brute force on few rows, which turns to a k-d tree for a large batch on few columns.

    Only such a batch is worth building the tree and compiling its search.
    """

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._rows, self._params)

    def for_large_batches(self) -> Algorithm:
        return self._tree if _is_narrow(self._rows, self._params) else super().for_large_batches()


def _tests_per_query(rows: Rows, n_sampled: int, params: BuildParams) -> float:
    """Count the nodes and leaves that a query tests in a tree of some of the rows."""
    sample = widened(sample_rows(rows, n_sampled + _TRIAL_QUERIES, params.rng()))
    return KDTree(sample[_TRIAL_QUERIES:], params).count_tests(sample[:_TRIAL_QUERIES], _TRIAL_K)


def _tree_is_cheaper(rows: Rows, params: BuildParams, scan_cycles: float) -> bool:
    """Tell whether a k-d tree answers a query in fewer cycles than `scan_cycles`.

    It counts the work of trial trees on ever larger samples, and extrapolates that to all the rows.
    It stops once the best and the worst extrapolation agree on the answer.
    """
    n_rows, n_columns = rows.shape
    if n_columns > _MAX_TREE_COLUMNS or params.metric.is_inner_product():
        return False
    scan_cycles -= costs.tree_build_cycles(n_rows, n_columns) / costs.expected_queries(n_rows)
    affordable_tests = scan_cycles / costs.tree_test_cycles(params.metric, n_rows, n_columns)
    n_sampled = _FIRST_TRIAL_ROWS
    previous_tests = 0.0
    while True:
        tests = _tests_per_query(rows, n_sampled, params)
        # Work grows as a power of the rows, whose exponent falls as the tree deepens.
        if previous_tests:
            max_exponent = min(max(math.log(tests / previous_tests, _TRIAL_GROWTH), 0), 1)
            min_exponent = max_exponent / 2
        else:
            min_exponent, max_exponent = 0.0, 1.0
        growth = n_rows / n_sampled
        if tests * growth**max_exponent <= affordable_tests:
            return True
        if tests * growth**min_exponent >= affordable_tests:
            return False
        # A larger trial would cost more than the wrong choice could.
        if growth < 4 * _TRIAL_GROWTH:
            # After one trial, the share of the tree that was tested is all there is to go by.
            share = min(tests * LEAF_ROWS / (n_sampled + LEAF_ROWS), 1)
            exponent = 0.75 * max_exponent if previous_tests else share**2
            return bool(tests * growth**exponent <= affordable_tests)
        n_sampled *= _TRIAL_GROWTH
        previous_tests = tests


def _cheapest_scan(metric: Metric, n_rows: int, n_columns: int) -> tuple[type[Algorithm], float]:
    """Give the cheaper of the two scans, and what a query costs with its share of the build."""
    by_floats = costs.scan_cycles(FilteredScan.name, metric, n_rows, n_columns, _TRIAL_K)
    if metric.p not in (1, 2):
        return FilteredScan, by_floats
    by_codes = costs.scan_cycles(VAFile.name, metric, n_rows, n_columns, _TRIAL_K)
    by_codes += costs.code_build_cycles(n_rows, n_columns) / costs.expected_queries(n_rows)
    if by_codes <= _CODES_ALLOWANCE * by_floats:
        return VAFile, by_codes
    return FilteredScan, by_floats


def _choose_for_norm(rows: Rows, params: BuildParams) -> type[Algorithm]:
    """Give the algorithm that a count of work on samples shows to be the cheapest."""
    n_rows, n_columns = rows.shape
    if _is_narrow(rows, params) and n_rows > _MAX_UNFILTERED_ROWS:
        return KDTree
    if n_rows <= MAX_BRUTE_ROWS:
        return _FewRows
    if is_on_disk(rows):  # A tree would copy the rows into memory; codes avoid most reads.
        return VAFile if params.metric.p in (1, 2) else FilteredScan
    scan, scan_cycles = _cheapest_scan(params.metric, n_rows, n_columns)
    return KDTree if _tree_is_cheaper(rows, params, scan_cycles) else scan


def _tree_beats_measuring_all(rows: CheckedRows, space: Space) -> bool:
    """Tell whether a k-d tree suits a metric that `brute` has no filter for.

    Even a tree that rules nothing out is the faster, as its leaves are stored by column.
    """
    if not space.has_box_bounds or sparse.issparse(rows) or is_on_disk(rows):
        return False
    if len(rows) <= _MAX_UNFILTERED_ROWS or rows.shape[1] > _MAX_TREE_COLUMNS:
        return False
    return not (isinstance(space, SetSpace) and is_binary(rows[:_MAX_UNFILTERED_ROWS]).all())


class Auto(AlgorithmSpec):
    """The cheapest exact algorithm. For a recall below 1, see also `graph_may_pay`."""

    name = "auto"
    takes_sparse_rows = True
    runs_on_gpu = True

    @classmethod
    def supports(cls, space: Space) -> bool:
        return True

    @classmethod
    def build(cls, rows: CheckedRows, space: Space, params: BuildParams, **_: int) -> Algorithm:
        if isinstance(space, NormSpace | InnerProductSpace) and not sparse.issparse(rows):
            return _choose_for_norm(rows, params)(rows, params)
        if _tree_beats_measuring_all(rows, space):
            return KDTree.build(rows, space, params)
        return BruteForce.build(rows, space, params)


def graph_may_pay(rows: Rows, params: BuildParams, exact_penalty: int = 1) -> bool:
    """Tell whether a graph is worth building: an exact query costs twice a good graph's."""
    n_rows, n_columns = rows.shape
    metric = params.metric
    code_bytes = costs.likely_code_bytes(n_columns)
    min_cycles = 2 * costs.graph_cycles(
        metric, code_bytes, n_columns, 0, _MIN_GRAPH_NODES, _TRIAL_K
    )
    exact_cycles = exact_penalty * costs.exact_cycles(metric, n_rows, n_columns, _TRIAL_K)
    if n_rows <= MAX_BRUTE_ROWS or exact_cycles < min_cycles:
        return False
    building = costs.tree_build_cycles(n_rows, n_columns) / costs.expected_queries(n_rows)
    # The graph's costs leave out its misses in the cache, and the tree's do not.
    return not _tree_is_cheaper(rows, params, 2 * min_cycles + building)
