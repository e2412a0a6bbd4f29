"""The filter of `brute` for a few queries to wide rows: dot products with the rows as they are.

Centring and transposing a row for the tiles costs as much as thirty dot products. So here the
queries are transposed instead, and the rows are read once, where they lie. Each thread takes some
of the rows. Without centring, the rounding error can be large beside the distances. A scan that
finds so gives up, and the tiles answer.

A pair passes unless ``offset(row) * size(query) - factor(row) * product`` exceeds its threshold:

metric     offset         factor    size  threshold, for a bound t on the squared norm
Euclidean  |x|^2          2         1     t - |q|^2
cosine     2              2 / |x|   |q|   t |q|
product    0              1         |q|   the bound itself

The offsets, and |q|^2, are lowered by the rounding error.
"""

from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import DenseRows, Floats, Floats32
from nearkin._utils.threads import balanced_blocks, map_each
from nearkin.algorithms import costs
from nearkin.algorithms.base import (
    BuildParams,
    SearchRequest,
    SearchResult,
    as_float64,
    empty_pairs,
    merge_results,
)
from nearkin.algorithms.brute.tiles import product_error
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.rows import write_panels
from nearkin.metrics.base import FLOAT32, PAIRS_AT_ONCE, Metric, Pairs, Queries, Rows
from nearkin.simd.across import first_bits, lane_sum, lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import Lanes, convert, filled, minimum, square_root, where
from nearkin.simd.loads import (
    aligned_zeros,
    kernel_rows,
    load,
    load_column,
    load_part,
    prefetch,
    round_up,
    store,
)
from nearkin.simd.products import TILE_ROWS

# The `one_off` benchmark bears on these. With more queries, or fewer rows or columns, tiles win.
_MAX_QUERIES, _MIN_ROWS, _MIN_COLUMNS = 256, 1024, 64
_MIN_ROWS_PER_QUERY = 16  # This scan has no seeds, which matter more where the rows are few.
_MIN_PART_WORK = 1 << 22  # In pairs times columns; less is not worth a thread.
_MAX_PASSING_SHARE = 1 / 16

_LANES = 16  # The queries of a panel, and the columns that are read at once.
# A squared length outside this range may have underflowed or overflowed. Such a row always passes.
_MIN_SQUARE, _MAX_SQUARE = 2.0**-60, 2.0**60


class _Targets(NamedTuple):
    """The queries as the filter takes them."""

    panels: Floats32  # (panel, column, query)
    lengths: Floats
    is_cosine: bool


class _Workspace(NamedTuple):
    """The buffers of one thread."""

    values: Floats32  # (run of columns, row of a tile, column), so that a tile needs one pointer.
    offsets: Floats32  # The terms of those rows.
    factors: Floats32
    sizes: Floats32  # The terms of the queries, padded to whole panels.
    thresholds: Floats32
    pairs: Pairs
    max_pairs: float  # That may be measured,
    max_share: float  # besides this share of those scanned.


@inlined
def _row_terms(
    metric: Metric, targets: _Targets, squares: Lanes, error: float
) -> tuple[Lanes, Lanes]:
    """Give the offsets and the factors of some rows."""
    ones = filled(np.float32(1), 1, _LANES)
    if metric.is_inner_product():
        offsets, factors = square_root(squares) * -error, ones
    elif targets.is_cosine:
        offsets, factors = ones * (2 - 2 * error), ones * 2 / square_root(squares)
    else:
        offsets, factors = squares * (1 - error), ones * 2
    return where((squares > _MIN_SQUARE) & (squares < _MAX_SQUARE), offsets, -np.inf), factors


@inlined
def _query_terms(
    metric: Metric, targets: _Targets, query: int, distance: float, n_columns: int
) -> tuple[float, float]:
    """Give a query's size, and its threshold for the rows within `distance`."""
    length, bound = targets.lengths[query], metric.norm_bound(distance, n_columns)
    if metric.is_inner_product():
        return length, bound
    threshold = metric.filter_threshold(bound, 0.0, n_columns, FLOAT32)
    if targets.is_cosine:
        return length, threshold * length
    return 1.0, threshold - length * length * (1 - product_error(n_columns))


@inlined
def _load_rows(
    metric: Metric, rows: Rows, first: int, count: int, targets: _Targets, workspace: _Workspace
) -> None:
    """Write the rows of a tile as float32, and their terms."""
    for slot in range(count):
        squares = filled(np.float32(0), 1, _LANES)
        for column in range(0, rows.shape[1], _LANES):
            part = convert(load_part(rows, first + slot, column, _LANES), np.float32)
            store(workspace.values, column * TILE_ROWS + slot * _LANES, part)
            squares = squares + part * part
        workspace.offsets[slot] = lane_sum(squares)
    squares = load(workspace.offsets, 0, _LANES)
    offsets, factors = _row_terms(metric, targets, squares, product_error(rows.shape[1]))
    store(workspace.offsets, 0, offsets)
    store(workspace.factors, 0, factors)


@inlined
def _rule_out(
    rows: Rows, first: int, panels: Floats32, panel: int, workspace: _Workspace
) -> tuple[int, ...]:
    """Give each row of a tile a bit for each query of a panel that it is too far from."""
    n_panels, n_columns, _ = panels.shape
    # Meanwhile the next tile's rows are fetched, at an even pace.
    ahead, step = (first + TILE_ROWS) * rows.strides[0], TILE_ROWS * rows.strides[1] // n_panels + 1
    products = filled(np.float32(0), TILE_ROWS, _LANES)
    for run in range(0, n_columns, _LANES):
        for column in range(_LANES):
            at = panel * n_columns + run + column
            prefetch(rows, ahead + at * step)
            values = load_column(workspace.values, run * TILE_ROWS + column, _LANES, products)
            products = products + values * load(panels, at * _LANES, _LANES)
    offsets = load_column(workspace.offsets, 0, 1, products)
    factors = load_column(workspace.factors, 0, 1, products)
    totals = offsets * load(workspace.sizes, panel * _LANES, _LANES) - factors * products
    return row_bits(totals > load(workspace.thresholds, panel * _LANES, _LANES))


@kernel
def _scan_rows(
    metric: Metric,
    rows: Rows,
    start: int,
    stop: int,
    targets: _Targets,
    queries: Queries,
    collector: Collector,
    workspace: _Workspace,
) -> bool:
    """Collect from the rows between `start` and `stop`; tell whether few enough of them passed."""
    (n_queries, n_columns), pairs = queries.shape, workspace.pairs
    for query in range(n_queries):
        terms = _query_terms(metric, targets, query, collector.worst_distances[query], n_columns)
        workspace.sizes[query], workspace.thresholds[query] = terms
    count = n_measured = 0
    for first in range(start, stop, TILE_ROWS):
        size = minimum(TILE_ROWS, stop - first)
        _load_rows(metric, rows, first, size, targets, workspace)
        allowed = collector.allowed_mask(first, size)
        for panel in range(targets.panels.shape[0]):
            in_use, slot = first_bits(minimum(n_queries - panel * _LANES, _LANES)), 0
            for ruled_out in _rule_out(rows, first, targets.panels, panel, workspace):
                passed = in_use & ~ruled_out & -(allowed >> slot & 1)
                while passed:
                    pairs.queries[count] = panel * _LANES + lowest_bit(passed)
                    pairs.rows[count] = first + slot
                    count += 1
                    passed &= passed - 1
                slot += 1  # noqa: SIM113
        if count < PAIRS_AT_ONCE and first + size < stop:  # They wait to fill a vector.
            continue
        n_measured += count
        if n_measured > workspace.max_pairs + workspace.max_share * (first - start) * n_queries:
            return False
        metric.measure(rows, queries, pairs, count)
        for pair in range(count):
            query = pairs.queries[pair]
            collector.add(query, pairs.distances[pair], pairs.rows[pair])
            distance = collector.worst_distances[query]
            workspace.thresholds[query] = _query_terms(metric, targets, query, distance, n_columns)[
                1
            ]
        count = 0
    return True


def suits_row_dots(metric: Metric, n_rows: int, n_columns: int) -> bool:
    """Tell whether this filter takes a few queries to rows of some shape."""
    is_product = metric.has_product_form() or metric.is_inner_product()
    return is_product and n_rows >= _MIN_ROWS and n_columns >= _MIN_COLUMNS


def find_by_row_dots(
    rows: Rows, params: BuildParams, queries: DenseRows, request: SearchRequest
) -> SearchResult | None:
    """Answer `request`, or give None if this filter does not suit it."""
    metric, n_queries = params.metric, len(queries)
    n_rows, n_columns = rows.shape
    max_queries = min(_MAX_QUERIES, n_rows // _MIN_ROWS_PER_QUERY)
    if not (0 < n_queries <= max_queries and suits_row_dots(metric, n_rows, n_columns)):
        return None
    queries = as_float64(queries)
    with np.errstate(over="ignore", under="ignore"):
        squares = (queries * queries).sum(axis=1)
    if not _MIN_SQUARE < squares.min() <= squares.max() < _MAX_SQUARE:
        return None
    padded = np.zeros((round_up(n_queries, _LANES), round_up(n_columns, _LANES)), np.float32)
    padded[:n_queries, :n_columns] = queries
    panels = aligned_zeros((len(padded) // _LANES, padded.shape[1], _LANES), np.float32)
    write_panels(panels, 0, padded)
    targets = _Targets(panels, np.sqrt(squares), metric.on_unit_rows)
    max_pairs = 2 * n_queries * (64 + costs.expected_insertions(n_rows, request.capacity))

    def search(part: slice) -> SearchResult | None:
        collector = request.collector(n_queries)
        values = aligned_zeros((padded.shape[1] // _LANES, TILE_ROWS, _LANES), np.float32)
        offsets, factors, sizes, thresholds = np.zeros((4, len(padded)), np.float32)
        pairs = empty_pairs(n_queries * TILE_ROWS + PAIRS_AT_ONCE)
        limits = max_pairs, _MAX_PASSING_SHARE
        workspace = _Workspace(values, offsets, factors, sizes, thresholds, pairs, *limits)
        scanned = kernel_rows(rows), part.start, part.stop
        if not _scan_rows(metric, *scanned, targets, queries, collector, workspace):
            return None
        result = SearchResult.empty(n_queries, request.capacity)
        result.put(slice(0, n_queries), collector)
        return result

    min_part = max(_MIN_ROWS, _MIN_PART_WORK // panels.size)
    parts = balanced_blocks(n_rows, min_part, n_rows, params.n_jobs)
    results = list(filter(None, map_each(search, parts, params.n_jobs)))
    return merge_results(results, request) if len(results) == len(parts) else None
