"""A cost model: the rough CPU cycles of each unit of search work.

Algorithms are chosen by it and not by timing, so that the same data always gets the same choice.
The `auto` benchmark shows how good those choices are.
"""

import math
from typing import NamedTuple

from nearkin.metrics.base import Metric, ScalarMetric
from nearkin.simd.cpu import INSTRUCTION_SET

_CACHE_BYTES = 1 << 22
_QUERY_CYCLES, _COLLECT_CYCLES = 400, 25  # What a scan spends on any query, and on a row it keeps.
_FINALIZE_CYCLES = 14  # A root, and under cosine distance a division.
_MAX_EXACT_TILE_VALUES = 1 << 19  # Their rows are kept as float64, and must stay in cache.
MIN_BUILD_CYCLES = 1e5  # No structure costs less, for the Python around its kernels.


class Speeds(NamedTuple):
    """How fast an instruction set runs the inner loops."""

    floats: float  # Columns a cycle, in a tile of float32 products,
    codes: float  # of byte products,
    differences: float  # and of byte differences.
    pair_cycles: float  # What any tile takes to test a pair.
    tree_cycles: float  # For each column of a node or a leaf of `kd_tree`.


# Those of x86 are fitted to timings, and those of NEON follow from llvm-mca's estimates.
SPEEDS_OF = {
    "avx512_vnni": Speeds(24, 144, 72, 0.35, 7),
    "avx512": Speeds(24, 50, 72, 0.35, 7),
    "avx2_vnni": Speeds(13, 72, 48, 0.7, 12),
    "avx2": Speeds(13, 36, 48, 0.7, 12),
    "portable": Speeds(5.5, 12, 16, 1.4, 28),
    "neon_i8mm": Speeds(13, 64, 28, 0.9, 14),
    "neon_dotprod": Speeds(10, 48, 20, 1.2, 18),
    "neon": Speeds(6, 8, 8, 1.8, 28),
}
SPEEDS = SPEEDS_OF[INSTRUCTION_SET]

# Part of the model file format: a loaded graph chooses its projection by these on every CPU, as
# its stored calibration holds for that projection only.
REFERENCE_SPEEDS = Speeds(24, 144, 72, 0.35, 7)


def expected_queries(n_rows: int) -> float:
    """Guess how many queries an index will serve if it is kept, to weigh a build against them."""
    return min(n_rows / 5, 20_000)


def float_filter_cycles(n_columns: int) -> float:
    """Give the cycles of one pair in a tile of `brute`."""
    return (n_columns + 3) / SPEEDS.floats


def code_filter_cycles(n_columns: int, speeds: Speeds | None = None) -> float:
    """Give the cycles of one pair in a tile of `va_file`."""
    return (n_columns + 12) / (speeds or SPEEDS).codes


def full_bound_cycles(n_columns: int, speeds: Speeds | None = None) -> float:
    """Give the cycles of the full-width bound of a pair that passed a tile of `va_file`."""
    return 30 + 4.5 * n_columns / (speeds or SPEEDS).codes


def projection_cycles(n_columns: int, width: int, speeds: Speeds | None = None) -> float:
    """Give the cycles of projecting one row on principal axes."""
    return n_columns * width / ((speeds or SPEEDS).floats * 7 / 6)


def measure_cycles(metric: Metric, n_columns: int) -> float:
    """Give the cycles of measuring one pair exactly and adding it to the collector."""
    return 50 + n_columns * metric.cycles_per_column


def expected_insertions(n_rows: int, k: int) -> float:
    """Give the expected number of rows that enter the k nearest, in a scan in random order."""
    return k * math.log(1 + n_rows / k)


def likely_code_bytes(n_columns: int) -> int:
    """Guess the width of the codes that a tile compares, which PCA usually makes narrower."""
    return min(n_columns, 32 + n_columns // 4)


def _code_tile_cycles(metric: Metric, n_columns: int, width: int) -> float:
    """Give the cycles of one pair in a tile of `va_file`, on codes of some width."""
    return (n_columns + 6) / SPEEDS.differences if metric.p == 1 else code_filter_cycles(width)


def code_pair_cycles(metric: Metric, n_columns: int, width: int, k: int) -> float:
    """Give the cycles of one pair in `va_file`, with its chance of needing a full-width bound.

    A projection's width is chosen for k=10, where those bounds add about a fifth to the tiles.
    """
    tile = _code_tile_cycles(metric, n_columns, width)
    return tile * (1 + 0.2 * (k / 10) ** 0.7) if width < n_columns else tile


def float_scan_cycles(metric: Metric, n_rows: int, n_columns: int, k: int) -> float:
    """Give the cycles of one query of `brute`, by its filter."""
    work = 1 if metric.p == 2 else 1.6 if metric.p in (1, math.inf) else 8
    tiles = n_rows * (SPEEDS.pair_cycles + work * float_filter_cycles(n_columns))
    n_passing = k + expected_insertions(n_rows // 64, k)  # The seeds, and those after them.
    return _QUERY_CYCLES + tiles + n_passing * (_COLLECT_CYCLES + measure_cycles(metric, n_columns))


def exact_tile_cycles(metric: Metric, n_rows: int, n_columns: int, k: int) -> float:
    """Give the cycles of one query of `ExactTiles`, or infinity if it does not take the rows."""
    if isinstance(metric, ScalarMetric) or (n_rows + 32) * n_columns > _MAX_EXACT_TILE_VALUES:
        return math.inf
    n_operations = 2 if metric.on_unit_rows or metric.is_inner_product() else 3
    row_cycles = _FINALIZE_CYCLES + n_operations * n_columns / SPEEDS.floats
    return _QUERY_CYCLES + n_rows * row_cycles + k * _COLLECT_CYCLES


def brute_cycles(metric: Metric, n_rows: int, n_columns: int, k: int) -> float:
    """Give the cycles of one query of `brute`, in the cheaper of its two ways."""
    shape = metric, n_rows, n_columns, k
    return min(float_scan_cycles(*shape), exact_tile_cycles(*shape))


def panel_cycles(n_rows: int, n_columns: int) -> float:
    """Give the cycles of scaling and transposing the rows, which a call of `brute` does anew."""
    return n_rows * (40 + 1.2 * n_columns)


def code_scan_cycles(metric: Metric, n_rows: int, n_columns: int, width: int, k: int) -> float:
    """Give the cycles of one query of `va_file`, whose tiles compare codes of some width."""
    tiles = n_rows * (SPEEDS.pair_cycles + code_pair_cycles(metric, n_columns, width, k))
    bounds = (2 * k + expected_insertions(n_rows // 64, k)) * full_bound_cycles(0)
    measuring = 2 * k * (_COLLECT_CYCLES + measure_cycles(metric, n_columns))
    return _QUERY_CYCLES + n_columns + tiles + bounds + measuring


def narrow_tree_cycles(metric: Metric, n_columns: int, k: int) -> float:
    """Give the cycles of one query of a small `kd_tree` on few columns."""
    return 2 * n_columns * tree_test_cycles(metric, 0, n_columns) + k * (70 + 2.4 * min(k, 64))


def code_build_cycles(n_rows: int, n_columns: int, width: int) -> float:
    """Give the cycles of encoding the rows for `va_file`, and of any projection to fewer bytes."""
    cycles = 5e5 + n_rows * (120 + 3.5 * n_columns)
    if width < n_columns:  # Fitting the axes costs about as much as projecting so many rows.
        cycles += (n_rows + 30_000) * (n_columns + projection_cycles(n_columns, width))
    return cycles


def tree_test_cycles(metric: Metric, n_rows: int, n_columns: int) -> float:
    """Give the cycles of testing a node or leaf of `kd_tree`, with its waits on memory."""
    waiting = min(max(math.sqrt(8 * n_rows * n_columns / _CACHE_BYTES), 1.0), 3.0)
    column = SPEEDS.tree_cycles * (1 if metric.p in (1, 2, math.inf) else 3)
    return 60 + waiting * n_columns * column


def tree_build_cycles(n_rows: int, n_columns: int) -> float:
    """Give the cycles that building a `kd_tree` takes beyond building a scan."""
    return MIN_BUILD_CYCLES + n_rows * (8 * math.log2(n_rows) + 4 * n_columns)


def _rerank_cycles(metric: Metric, n_columns: int, k: int) -> float:
    """Give the cycles of fetching a query's final candidates and measuring them exactly."""
    return 1.3 * k * (n_columns + measure_cycles(metric, n_columns))


def exact_cycles(metric: Metric, n_rows: int, n_columns: int, k: int) -> float:
    """Give the cycles of a whole query of `va_file`, which an approximate one has to beat."""
    tiles = n_rows * _code_tile_cycles(metric, n_columns, likely_code_bytes(n_columns))
    bounds = (64 + expected_insertions(n_rows, k)) * full_bound_cycles(0)
    # The factor allows for codes that are wider than `likely_code_bytes`, as they often are.
    return 1.5 * (tiles + bounds) + _rerank_cycles(metric, n_columns, k)


def graph_cycles(
    metric: Metric, code_bytes: int, n_columns: int, n_scanned: float, n_scored: float, k: int
) -> float:
    """Give the cycles of one query of `graph`, which waits on memory for each code."""
    routing = 8 * n_columns + n_scanned * code_filter_cycles(code_bytes)
    return routing + n_scored * (40 + code_bytes / 8) + _rerank_cycles(metric, n_columns, k)
