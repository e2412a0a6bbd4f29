"""What ``algorithm="auto"`` picks, by the cost model and by trial trees on samples.

The choice depends on the number of queries, which `DeferredBuild` counts. The `auto` and `one_off`
benchmarks bear on the constants here.
"""

import math
from functools import partial

import numpy as np

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, Floats, widened
from nearkin._utils.threads import cached_property
from nearkin.algorithms import costs
from nearkin.algorithms.base import (
    USUAL_K,
    Algorithm,
    AlgorithmSpec,
    BuildParams,
)
from nearkin.algorithms.brute.algorithm import BruteForce
from nearkin.algorithms.brute.bit_scan import is_binary
from nearkin.algorithms.brute.filtered import FilteredScan
from nearkin.algorithms.brute.first_use import has_earned_kernels
from nearkin.algorithms.brute.row_dots import suits_row_dots
from nearkin.algorithms.brute.unfiltered import UnfilteredScan
from nearkin.algorithms.deferred import DeferredBuild, Plan
from nearkin.algorithms.kd_tree.algorithm import KDTree
from nearkin.algorithms.kd_tree.build import LEAF_ROWS
from nearkin.algorithms.quantization.dot_codes import OFFSET
from nearkin.algorithms.quantization.pca import may_project
from nearkin.algorithms.quantization.scaler import QUICK_SAMPLE_ROWS, fit_scaler
from nearkin.algorithms.rows import are_bytes, is_on_disk, sample_rows
from nearkin.algorithms.va_file.algorithm import VAFile
from nearkin.metrics.base import Rows
from nearkin.metrics.binary import SetSpace
from nearkin.metrics.space import Space

# Up to this many rows, a query takes microseconds whatever the algorithm.
MAX_BRUTE_ROWS = 2048

_MAX_TINY_ROWS = 512  # Up to this many, a query takes microseconds without even a filter.
_MAX_SMALL_TREE_COLUMNS = 6  # So few columns need no trial to show that a tree is the faster.
_NARROW_SCAN_FACTOR = 1.8  # On so few columns, a scan takes this many times its counted cycles.
# On few rows, codes must also save this much, as their kernels may have to be compiled.
_FIRST_USE_CYCLES = 1e6
_READING_QUERIES = 6  # A call that makes no panels still reads the rows, at this cost in queries.
_TRIAL_QUERIES = 32
_MIN_GRAPH_NODES = 250  # About the fewest nodes that a query of a good graph scores.
_MAX_TREE_COLUMNS = 8192  # Beyond this, even a trial tree takes too much memory.
# Measuring every row takes this many times as long as testing every leaf of a tree in cache.
_UNFILTERED_SCAN_FACTOR = 1.6
_MAX_UNTRIED_COLUMNS = 32  # On more, a tree may measure most rows; see `Metric.has_loose_filter`.
_COORDINATE_CYCLES = 40  # For each value, to make `Space.split_coordinates`.
_FIRST_TRIAL_ROWS = 500
_TRIAL_GROWTH = 4
# Byte codes win a close call, since a single query reads only a quarter of the bytes in them.
_CODES_DISCOUNT = 0.95
_CODE_TRIAL_QUERIES, _CODE_TRIAL_ROWS = 16, 256
_MIN_CODE_TRIAL_WORK = 1 << 28  # In pairs times columns. Less takes hardly longer than the trial.
_QUERY_LEVELS = 127  # The steps to either side of 0 in a query's byte code.
_SCAN, _CODES, _PROJECTED_CODES, _TREE = range(4)  # The ranks of the plans.


class _TrialTrees:
    """K-d trees on ever larger samples of the rows. Racing threads would count the same tests."""

    def __init__(self, rows: Rows, space: Space, params: BuildParams) -> None:
        self._rows, self._space, self._params = rows, space, params
        self._tests_by_size: dict[int, float] = {}

    def _tests_per_query(self, n_sampled: int) -> float:
        """Count the nodes and leaves that a query tests in a tree of some of the rows."""
        if n_sampled not in self._tests_by_size:
            params = self._params
            sample = widened(sample_rows(self._rows, n_sampled + _TRIAL_QUERIES, params.rng()))
            tree = KDTree.build(sample[_TRIAL_QUERIES:], self._space, params)
            self._tests_by_size[n_sampled] = tree.count_tests(sample[:_TRIAL_QUERIES], USUAL_K)
        return self._tests_by_size[n_sampled]

    def is_cheaper(self, cycles: float) -> bool:
        """Tell whether a k-d tree of all the rows answers a query in fewer cycles.

        It extrapolates the work of the trial trees to all the rows, and stops once the best and
        the worst extrapolation agree on the answer.
        """
        metric = self._params.metric
        n_rows, n_columns = self._rows.shape
        affordable_tests = cycles / costs.tree_test_cycles(metric, n_rows, n_columns)
        if n_columns > _MAX_TREE_COLUMNS or metric.is_inner_product() or affordable_tests < 1:
            return False
        n_sampled = _FIRST_TRIAL_ROWS
        previous_tests = 0.0
        while True:
            tests = self._tests_per_query(n_sampled)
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


def _tree_plan(rows: Rows, space: Space, params: BuildParams) -> Plan:
    """Plan a k-d tree. Its queries count as free, as their cost is known from trials only."""

    def may_build(n_queries: int) -> bool:
        is_tiny = len(rows) <= _MAX_TINY_ROWS
        return not is_tiny or has_earned_kernels(params.metric, n_queries, 1, rows.shape)

    build, cycles = partial(KDTree.build, rows, space, params), costs.tree_build_cycles(*rows.shape)
    return Plan(KDTree.name, _TREE, build, cycles, lambda _: 0, may_build=may_build)


class _TrialCodes:
    """A trial of byte codes on a sample of the rows. Racing threads would get the same."""

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        self._rows, self._params = rows, params

    @cached_property
    def _distances_and_errors(self) -> tuple[Floats, Floats]:
        """For each trial query, its ascending distances and their errors, as (query, row)."""
        sample = sample_rows(self._rows, _CODE_TRIAL_QUERIES + _CODE_TRIAL_ROWS, self._params.rng())
        scaler = fit_scaler(sample, self._params.metric, QUICK_SAMPLE_ROWS)
        scaled = scaler.transform(sample).astype(np.float64)
        queries, others = slice(_CODE_TRIAL_QUERIES), slice(_CODE_TRIAL_QUERIES, None)
        squares = np.einsum("ij,ij->i", scaled, scaled)
        products = np.einsum("qj,rj->qr", scaled[queries], scaled[others])
        distances = np.sqrt(np.abs(squares[queries, None] + squares[others] - 2 * products))
        # Rounding to a step loses a twelfth of its square in each column.
        losses = np.abs(scaled).max(axis=1) * math.sqrt(self._rows.shape[1] / 12)
        errors = losses[queries, None] / _QUERY_LEVELS + losses[others] / (OFFSET - 1)
        order = distances.argsort(axis=1)
        return np.take_along_axis(distances, order, 1), np.take_along_axis(errors, order, 1)

    def suit_call(self, n_queries: int, k: int) -> bool:
        """Tell whether the codes rule out enough rows to beat the float32 tiles.

        They do not where all the rows are nearly equally far, as in thousands of independent
        columns. A few queries gain from them even so, as they read a quarter of the bytes.
        """
        metric, (n_rows, n_columns) = self._params.metric, self._rows.shape
        is_large = n_queries * self._rows.size >= _MIN_CODE_TRIAL_WORK
        has_samples = n_queries > _CODE_TRIAL_QUERIES and n_rows > 4 * _CODE_TRIAL_QUERIES
        if not (is_large and has_samples and metric.has_product_form()) or are_bytes(self._rows):
            return True
        distances, errors = self._distances_and_errors
        n_sampled = distances.shape[1]
        rank = min(k * n_sampled // n_rows, n_sampled - 1)  # It stands for the k-th.
        margins = distances - distances[:, rank, None]
        n_needless = np.count_nonzero((margins > 0) & (margins <= errors))
        needless_cycles = n_needless * (n_columns + costs.measure_cycles(metric, n_columns))
        saved_cycles = costs.float_filter_cycles(n_columns) - costs.code_filter_cycles(n_columns)
        return bool(needless_cycles <= margins.size * saved_cycles)


def _code_plan(rows: Rows, params: BuildParams, trial: _TrialCodes, rank: int) -> Plan:
    """Plan a VA-file of full-width codes, or one that tries a projection too."""
    n_rows, n_columns = rows.shape
    width = n_columns if rank == _CODES else costs.likely_code_bytes(n_columns)
    cycles = costs.code_build_cycles(n_rows, n_columns, width)
    cycles += _FIRST_USE_CYCLES * (n_rows <= MAX_BRUTE_ROWS)

    def query_cycles(k: int) -> float:
        return _CODES_DISCOUNT * costs.code_scan_cycles(params.metric, n_rows, n_columns, width, k)

    build = partial(VAFile, rows, params, may_project=rank == _PROJECTED_CODES)
    return Plan(VAFile.name, rank, build, cycles, query_cycles, trial.suit_call)


def _for_norm(rows: Rows, space: Space, params: BuildParams) -> Algorithm:
    """Start with a scan, and go on to what a count of work shows to be the cheapest."""
    metric = params.metric
    n_rows, n_columns = rows.shape
    is_narrow = n_columns <= _MAX_SMALL_TREE_COLUMNS and not metric.is_inner_product()
    # A tree would copy the rows into memory, and codes avoid most reads from the first query on.
    if n_rows > MAX_BRUTE_ROWS and is_on_disk(rows):
        return (VAFile if metric.p in (1, 2) else FilteredScan)(rows, params)
    trials, trial_codes = _TrialTrees(rows, space, params), _TrialCodes(rows, params)

    def choose(n_queries: float, k: int, current: Plan) -> Plan:
        plans = [current]
        if n_columns > _MAX_SMALL_TREE_COLUMNS and metric.p in (1, 2):
            plans.append(_code_plan(rows, params, trial_codes, _CODES))
        if metric.p == 2 and may_project(n_rows, n_columns):
            plans.append(_code_plan(rows, params, trial_codes, _PROJECTED_CODES))
        best = min(plans, key=lambda plan: plan.cycles_per_query(n_queries, k))
        tree = _tree_plan(rows, space, params)
        building = tree.build_cycles / n_queries
        if is_narrow:
            searching = costs.narrow_tree_cycles(metric, n_columns, k)
            scanning = _NARROW_SCAN_FACTOR * best.cycles_per_query(n_queries, k)
            tree_pays = n_rows > LEAF_ROWS and building + searching < scanning
        else:
            affordable = best.cycles_per_query(n_queries, USUAL_K) - building
            # Trials take milliseconds, so they wait until a tree could halve the time.
            may_pay = n_rows > MAX_BRUTE_ROWS and affordable > building
            tree_pays = may_pay and trials.is_cheaper(affordable)
        return tree if tree_pays else best

    cycles = partial(costs.brute_cycles, metric, n_rows, n_columns)
    scan = Plan(FilteredScan.name, _SCAN, partial(FilteredScan, rows, params), 0.0, cycles)
    call_queries = costs.panel_cycles(n_rows, n_columns) / cycles(USUAL_K)
    if suits_row_dots(metric, n_rows, n_columns):
        call_queries = _READING_QUERIES
    return DeferredBuild(rows, params, scan, choose, call_queries)


def _for_box_bounds(rows: Rows, space: Space, params: BuildParams) -> Algorithm:
    """Start by measuring every row, and go on to a k-d tree.

    While a tree is in cache, it is the faster even if it rules nothing out, as its leaves are
    stored by column. A larger one is read from memory for each query, so a trial must show that it
    skips enough of its leaves. A tree of wide rows needs that trial at any size.
    """
    metric, (n_rows, n_columns) = params.metric, rows.shape
    leaf_cycles = costs.tree_test_cycles(metric, n_rows, n_columns)
    cached_leaf_cycles = costs.tree_test_cycles(metric, LEAF_ROWS, n_columns)
    cycles = _UNFILTERED_SCAN_FACTOR * cached_leaf_cycles * n_rows / LEAF_ROWS
    build = partial(BruteForce.build, rows, space, params)
    scan = Plan(UnfilteredScan.name, _SCAN, build, 0.0, lambda _: cycles)
    trials = _TrialTrees(rows, space, params)
    needs_trial = n_columns > _MAX_UNTRIED_COLUMNS or leaf_cycles * n_rows / LEAF_ROWS > cycles

    def choose(n_queries: float, k: int, current: Plan) -> Plan:
        tree = _tree_plan(rows, space, params)
        tree = tree._replace(build_cycles=tree.build_cycles + _COORDINATE_CYCLES * rows.size)
        affordable = current.cycles_per_query(n_queries, k) - tree.cycles_per_query(n_queries, k)
        tree_pays = affordable > 0 and (not needs_trial or trials.is_cheaper(affordable))
        return tree if tree_pays else current

    return DeferredBuild(rows, params, scan, choose)


def _may_get_tree(rows: CheckedRows, space: Space) -> bool:
    """Tell whether a k-d tree may suit a metric that `brute` has no filter for."""
    if not space.has_box_bounds or sparse.issparse(rows) or is_on_disk(rows):
        return False
    if len(rows) <= _MAX_TINY_ROWS or rows.shape[1] > _MAX_TREE_COLUMNS:
        return False
    return not (isinstance(space, SetSpace) and is_binary(rows[:_MAX_TINY_ROWS]).all())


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
        if space.has_scan_filter and not sparse.issparse(rows):
            return _for_norm(rows, space, params)
        if _may_get_tree(rows, space):
            return _for_box_bounds(rows, space, params)
        return BruteForce.build(rows, space, params)


def graph_may_pay(rows: Rows, space: Space, params: BuildParams, exact_penalty: int = 1) -> bool:
    """Tell whether a graph is worth building: an exact query costs twice a good graph's."""
    n_rows, n_columns = rows.shape
    metric = params.metric
    code_bytes = costs.likely_code_bytes(n_columns)
    min_cycles = 2 * costs.graph_cycles(metric, code_bytes, n_columns, 0, _MIN_GRAPH_NODES, USUAL_K)
    exact_cycles = exact_penalty * costs.exact_cycles(metric, n_rows, n_columns, USUAL_K)
    if n_rows <= MAX_BRUTE_ROWS or exact_cycles < min_cycles:
        return False
    # The graph's costs leave out its misses in the cache, and the tree's do not.
    return not _TrialTrees(rows, space, params).is_cheaper(2 * min_cycles)
