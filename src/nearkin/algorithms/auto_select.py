"""What ``"auto"`` picks for a p-norm, from a count of work on samples."""

import math

from nearkin.algorithms import costs
from nearkin.algorithms.base import BuildParams, SearchRequest
from nearkin.algorithms.kd_tree.algorithm import KDTree
from nearkin.algorithms.rows import is_on_disk, sample_rows
from nearkin.metrics.base import Rows

# Up to this many rows, a query takes microseconds whatever the algorithm.
MAX_BRUTE_ROWS = 2048

_PROBE_QUERIES, _PROBE_K = 32, 10
_MIN_GRAPH_NODES = 250
_MAX_TREE_COLUMNS = 8192  # Beyond this, even the probe takes too much memory.
_FIRST_PROBE_ROWS, _PROBE_GROWTH = 500, 4


def _tests_per_query(rows: Rows, n_sampled: int, settings: BuildParams) -> float:
    """Count the nodes and leaves that a query tests in a tree of some of the rows."""
    sample = sample_rows(rows, n_sampled + _PROBE_QUERIES, settings.rng())
    collector = SearchRequest(_PROBE_K).collector(_PROBE_QUERIES)
    tree = KDTree(sample[_PROBE_QUERIES:], settings)
    return tree.collect(sample[:_PROBE_QUERIES], collector) / _PROBE_QUERIES


def _tree_is_cheaper(rows: Rows, settings: BuildParams, scan_cycles: float) -> bool:
    """Try trees of ever more rows, until the growth of their work leaves no doubt."""
    n_rows, n_columns = rows.shape
    if n_columns > _MAX_TREE_COLUMNS:
        return False
    scan_cycles -= costs.tree_build_cycles(n_rows, n_columns) / costs.expected_queries(n_rows)
    affordable_tests = scan_cycles / costs.tree_test_cycles(settings.metric, n_rows, n_columns)
    n_sampled, previous = _FIRST_PROBE_ROWS, 0.0
    while True:
        tests = _tests_per_query(rows, n_sampled, settings)
        # Work grows as a power of the rows, whose exponent falls as the tree deepens.
        exponent = min(max(math.log(tests / previous, _PROBE_GROWTH), 0), 1) if previous else 1.0
        growth = n_rows / n_sampled
        if tests * growth**exponent <= affordable_tests:
            return True
        if tests * growth ** (exponent / 2 if previous else 0.0) >= affordable_tests:
            return False
        if previous and growth < 4 * _PROBE_GROWTH:
            # A further probe would cost more than a close call can.
            return bool(tests * growth ** (0.75 * exponent) <= affordable_tests)
        n_sampled, previous = n_sampled * _PROBE_GROWTH, tests


def choose_algorithm(rows: Rows, settings: BuildParams) -> str:
    """Name the algorithm that a count of work on samples shows to be the cheapest."""
    n_rows, n_columns = rows.shape
    if n_rows <= MAX_BRUTE_ROWS:
        return "brute"
    scan = "va_file" if settings.metric.p in (1, 2) else "brute"
    if is_on_disk(rows):  # A tree would copy the rows into memory.
        return scan
    scan_cycles = costs.scan_cycles(scan, settings.metric, n_rows, n_columns, _PROBE_K)
    return "kd_tree" if _tree_is_cheaper(rows, settings, scan_cycles) else scan


def graph_may_pay(rows: Rows, settings: BuildParams) -> bool:
    """Tell whether an exact query costs twice what one on a good graph would."""
    (n_rows, n_columns), metric = rows.shape, settings.metric
    code_bytes = min(n_columns, 32 + n_columns // 4)
    enough = 2 * costs.graph_cycles(metric, code_bytes, n_columns, 0, _MIN_GRAPH_NODES, _PROBE_K)
    if n_rows <= MAX_BRUTE_ROWS or costs.exact_cycles(metric, n_rows, n_columns, _PROBE_K) < enough:
        return False
    building = costs.tree_build_cycles(n_rows, n_columns) / costs.expected_queries(n_rows)
    return not _tree_is_cheaper(rows, settings, enough + building)
