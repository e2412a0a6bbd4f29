"""The filter of `brute` for a few queries to wide rows: dot products with the rows as they are.

Centring and transposing a row for the tiles costs as much as thirty dot products. So here the
lanes of a vector are columns, and the rows are read once, where they lie. Each thread takes some of
the rows. Without centring, the rounding error can be large beside the distances. A scan that finds
so gives up, and the tiles answer.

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
from nearkin.metrics.base import FLOAT32, Metric, Pairs, Queries, Rows
from nearkin.simd.across import lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import CACHE_LINE, FLOAT32_LANES
from nearkin.simd.lanes import Lanes, convert, filled, minimum, square_root, where
from nearkin.simd.loads import (
    aligned_zeros,
    kernel_rows,
    load,
    load_part,
    prefetch,
    round_up,
    store,
)
from nearkin.simd.products import row_sums, stack

# The `one_off` benchmark bears on these. With more queries, or fewer rows or columns, tiles win.
_MAX_QUERIES, _MIN_ROWS, _MIN_COLUMNS = 64, 1024, 64
_MIN_PART_WORK = 1 << 22  # In pairs times columns; less is not worth a thread.
_MAX_PASSING_SHARE = 1 / 16

_TILE_ROWS, _TILE_QUERIES = 3, 4  # Their sums, with one vector of each, fill 16 registers.
_RUN_ROWS, _RUN_LANES = 63, 64  # The rows whose products are tested together.
# A squared length outside this range may have underflowed or overflowed. Such a row always passes.
_MIN_SQUARE, _MAX_SQUARE = 2.0**-60, 2.0**60


class _Targets(NamedTuple):
    """The queries as the filter takes them."""

    values: Floats32  # Padded to whole tiles and vectors.
    lengths: Floats
    is_cosine: bool


class _Workspace(NamedTuple):
    """The buffers of one thread, for one run of rows."""

    products: Floats32  # (query, row)
    squares: Floats32
    pairs: Pairs
    max_pairs: float  # That may be measured,
    max_share: float  # besides this share of those scanned.


@inlined
def _row_part(rows: Rows, row: int, column: int) -> Lanes:
    return convert(load_part(rows, row, column, FLOAT32_LANES), np.float32)


@inlined
def _row_parts(rows: Rows, row: int, column: int) -> tuple[Lanes, Lanes, Lanes]:
    """Load one vector of each row of a tile. Past the last row, that one is repeated."""
    last = rows.shape[0] - 1
    return (
        _row_part(rows, minimum(row, last), column),
        _row_part(rows, minimum(row + 1, last), column),
        _row_part(rows, minimum(row + 2, last), column),
    )


@inlined
def _add_products(
    sums: tuple[Lanes, ...], parts: tuple[Lanes, ...], values: Floats32, at: int
) -> tuple[Lanes, Lanes, Lanes]:
    """Add to each row's sums its products with one vector of each query of a tile."""
    width = values.shape[1]
    first, second = load(values, at, FLOAT32_LANES), load(values, at + width, FLOAT32_LANES)
    at += 2 * width
    third, fourth = load(values, at, FLOAT32_LANES), load(values, at + width, FLOAT32_LANES)
    targets = stack((first, second, third, fourth))
    return sums[0] + targets * parts[0], sums[1] + targets * parts[1], sums[2] + targets * parts[2]


@inlined
def _multiply_run(rows: Rows, first: int, values: Floats32, workspace: _Workspace) -> None:
    """Write the squared lengths of a run of rows, and their products with all the queries."""
    n_columns, size = rows.shape[1], rows.strides[0]
    for offset in range(0, _RUN_ROWS, _TILE_ROWS):
        row = first + offset
        ahead, stop = (row + 2 * _TILE_ROWS) * size, (row + 3 * _TILE_ROWS) * size
        for query in range(0, values.shape[0], _TILE_QUERIES):
            zeros = filled(np.float32(0), _TILE_QUERIES, FLOAT32_LANES)
            sums, column, start = (zeros, zeros, zeros), 0, query * values.shape[1]
            while n_columns - column >= FLOAT32_LANES:  # Then no load needs a mask.
                prefetch(rows, minimum(ahead, stop))
                ahead += CACHE_LINE
                sums = _add_products(sums, _row_parts(rows, row, column), values, start + column)
                column += FLOAT32_LANES
            if column < n_columns:
                sums = _add_products(sums, _row_parts(rows, row, column), values, start + column)
            at = query * _RUN_LANES + offset
            store(workspace.products, at, row_sums(sums[0]), _RUN_LANES)
            store(workspace.products, at + 1, row_sums(sums[1]), _RUN_LANES)
            store(workspace.products, at + 2, row_sums(sums[2]), _RUN_LANES)
        squares = filled(np.float32(0), _TILE_ROWS, FLOAT32_LANES)
        for column in range(0, n_columns, FLOAT32_LANES):
            parts = stack(_row_parts(rows, row, column))
            squares = squares + parts * parts
        store(workspace.squares, offset, row_sums(squares), 1)


@inlined
def _row_terms(
    metric: Metric, targets: _Targets, squares: Lanes, error: float
) -> tuple[Lanes, Lanes]:
    """Give the offsets and the factors of a run of rows."""
    ones = filled(np.float32(1), 1, _RUN_LANES)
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
    pairs, n_columns = workspace.pairs, rows.shape[1]
    error = product_error(n_columns)
    max_pairs = workspace.max_pairs
    for first in range(start, stop, _RUN_ROWS):
        _multiply_run(rows, first, targets.values, workspace)
        allowed = collector.allowed_mask(first, minimum(_RUN_ROWS, stop - first))
        offsets, factors = _row_terms(
            metric, targets, load(workspace.squares, 0, _RUN_LANES), error
        )
        count = 0
        for query in range(queries.shape[0]):
            distance = collector.worst_distances[query]
            size, threshold = _query_terms(metric, targets, query, distance, n_columns)
            products = load(workspace.products, query * _RUN_LANES, _RUN_LANES)
            passed = allowed & ~row_bits(offsets * size - factors * products > threshold)[0]
            while passed:
                pairs.queries[count], pairs.rows[count] = query, first + lowest_bit(passed)
                count += 1
                passed &= passed - 1
        max_pairs += workspace.max_share * _RUN_ROWS * queries.shape[0] - count
        if max_pairs < 0:
            return False
        metric.measure(rows, queries, pairs, count)
        for pair in range(count):
            collector.add(pairs.queries[pair], pairs.distances[pair], pairs.rows[pair])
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
    if not (0 < n_queries <= _MAX_QUERIES and suits_row_dots(metric, n_rows, n_columns)):
        return None
    queries = as_float64(queries)
    with np.errstate(over="ignore", under="ignore"):
        squares = (queries * queries).sum(axis=1)
    if not _MIN_SQUARE < squares.min() <= squares.max() < _MAX_SQUARE:
        return None
    shape = round_up(n_queries, _TILE_QUERIES), round_up(n_columns, FLOAT32_LANES)
    targets = _Targets(aligned_zeros(shape, np.float32), np.sqrt(squares), metric.on_unit_rows)
    targets.values[:n_queries, :n_columns] = queries
    max_pairs = 2 * n_queries * (_RUN_ROWS + costs.expected_insertions(n_rows, request.capacity))

    def search(part: slice) -> SearchResult | None:
        collector = request.collector(n_queries)
        totals = aligned_zeros((1 + shape[0], _RUN_LANES), np.float32)
        pairs = empty_pairs(n_queries * _RUN_ROWS)
        workspace = _Workspace(totals[1:], totals[0], pairs, max_pairs, _MAX_PASSING_SHARE)
        scanned = kernel_rows(rows), part.start, part.stop
        if not _scan_rows(metric, *scanned, targets, queries, collector, workspace):
            return None
        result = SearchResult.empty(n_queries, request.capacity)
        result.put(slice(0, n_queries), collector)
        return result

    min_part = max(_MIN_ROWS, _MIN_PART_WORK // targets.values.size)
    parts = balanced_blocks(n_rows, min_part, n_rows, params.n_jobs)
    results = list(filter(None, map_each(search, parts, params.n_jobs)))
    return merge_results(results, request) if len(results) == len(parts) else None
