"""Rough cycles for each unit of search work, from which choices are made without timing."""

import math

from nearkin.metrics.base import Metric

_CACHE_BYTES = 1 << 24


def expected_queries(n_rows: int) -> float:
    """Guess how many queries a build will serve, for weighing build work against search work."""
    return min(n_rows / 5, 20_000)


def float_filter_cycles(n_columns: int) -> float:
    """Cost one pair in a tile of `brute`."""
    return (n_columns + 3) / 24


def code_filter_cycles(n_columns: int) -> float:
    """Cost one pair in a tile of `va_file`."""
    return (n_columns + 12) / 144


def full_bound_cycles(n_columns: int) -> float:
    """Cost the full-width bound of a pair that passed a tile of `va_file`."""
    return 30 + n_columns / 32


def projection_cycles(n_columns: int, width: int) -> float:
    """Cost projecting one row on principal axes."""
    return n_columns * width / 28


def measure_cycles(metric: Metric, n_columns: int) -> float:
    """Cost measuring one pair exactly and adding it to the collector."""
    return 50 + n_columns * metric.cycles_per_column


def expected_insertions(n_rows: int, k: int) -> float:
    """Give the expected number of rows that enter the k nearest, in a scan in random order."""
    return k * math.log(1 + n_rows / k)


def scan_cycles(algorithm: str, metric: Metric, n_rows: int, n_columns: int, k: int) -> float:
    """Cost one query of `brute` or `va_file`."""
    if algorithm == "brute":
        pair = float_filter_cycles(n_columns) * (1 if metric.p in (1, 2, math.inf) else 4)
        return n_rows * pair + (64 + expected_insertions(n_rows, k)) * measure_cycles(
            metric, n_columns
        )
    # Manhattan takes two instructions for Euclidean's one; Euclidean may get by on leading axes.
    pair = code_filter_cycles(
        2 * n_columns if metric.p == 1 else min(n_columns, 32 + n_columns // 4)
    )
    return n_rows * pair + (64 + expected_insertions(n_rows, k)) * full_bound_cycles(0)


def tree_test_cycles(metric: Metric, n_rows: int, n_columns: int) -> float:
    """Cost testing one node or leaf of `kd_tree`, which waits on memory beyond the cache."""
    waiting = min(max(math.sqrt(8 * n_rows * n_columns / _CACHE_BYTES), 1.0), 3.0)
    return 30 + waiting * n_columns * (4 if metric.p in (1, 2, math.inf) else 12)


def tree_build_cycles(n_rows: int, n_columns: int) -> float:
    """Cost what building a `kd_tree` takes beyond building a scan."""
    return n_rows * (8 * math.log2(n_rows) + 4 * n_columns)


def _rerank_cycles(metric: Metric, n_columns: int, k: int) -> float:
    """Cost fetching a query's final candidates and measuring them exactly."""
    return 1.3 * k * (n_columns + measure_cycles(metric, n_columns))


def exact_cycles(metric: Metric, n_rows: int, n_columns: int, k: int) -> float:
    """Cost a whole query of `va_file`, which an approximate one has to beat."""
    # Tiles rarely get by on as few axes as `scan_cycles` hopes.
    scan = 1.5 * scan_cycles("va_file", metric, n_rows, n_columns, k)
    return scan + _rerank_cycles(metric, n_columns, k)


def graph_cycles(
    metric: Metric, code_bytes: int, n_columns: int, n_scanned: float, n_scored: float, k: int
) -> float:
    """Cost one query of `graph`, which waits on memory for each code."""
    routing = 8 * n_columns + n_scanned * code_filter_cycles(code_bytes)
    return routing + n_scored * (40 + code_bytes / 8) + _rerank_cycles(metric, n_columns, k)
