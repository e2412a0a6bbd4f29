"""Cosine distance and the inner product on a few sparse rows, summed exactly along posting lists.

A query's columns are ascending. So adding its posting lists in float64, one after another, sums
each row's product in column order, and gives the bits of the dense sum. Unlike the bounds in
`scan`, these need no second measurement, which on few rows is most of a search. But no list is
skipped, and each query passes over all the rows. The `one_off` benchmark bears on the constants.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Floats32, Ids, SparseRows
from nearkin._utils.threads import cached_property
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    Step,
    run_query_blocks,
)
from nearkin.algorithms.brute.seeds import most_seeds, seed_cutoff
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.inverted.algorithm import InvertedIndex
from nearkin.algorithms.inverted.postings import RUN_ROWS
from nearkin.algorithms.inverted.terms import NO_TERM, slot_of
from nearkin.algorithms.sparse_rows import CSRRows
from nearkin.metrics.base import Metric
from nearkin.metrics.cosine import are_safe_squares, cosine_from_sums
from nearkin.simd.across import lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import convert, count_bits, filled, minimum, where
from nearkin.simd.loads import aligned_zeros, load, round_up, store

_MAX_ROWS, _MAX_VALUES = 2048, 1 << 17
_MAX_SIZE = 2.0**200  # Within this and its inverse, no row's sums overflow or underflow.
_SLOTS_PER_VALUE = 4
_COSINE_MARGIN = 2.0**-20  # Far more than the rounding of a cosine.
_MIN_BLOCK, _MAX_BLOCK, _BLOCK_RESULTS = 256, 4096, 1 << 15
_SEEDS, _SHARING, _OTHERS = range(3)  # The order in which a query's rows are collected.


class _Lists(NamedTuple):
    """A posting list for each slot of a hash table of columns. An empty slot has an empty list."""

    is_cosine: bool
    table: NDArray[np.uint32]
    starts: NDArray[np.uint32]
    rows: NDArray[np.uint32]
    values: Floats
    squares: Floats  # Each row's squared length.
    factors: Floats  # From a row's product to its *total*, which rises with its distance.


class _Workspace(NamedTuple):
    """The buffers of one query, padded to whole runs of rows."""

    products: Floats  # All zero between queries.
    totals: Floats32  # Rounded, and NaN unless the product is positive.
    seeds: Ids  # A bit for each row.


@kernel
def _fill_lists(matrix: CSRRows, lists: _Lists, slots: NDArray[np.uint32]) -> None:
    """Invert the rows by a counting sort."""
    for at in range(slots.shape[0]):
        slot = slots[at] = slot_of(lists.table, matrix.columns[at])
        lists.table[slot, 0] = matrix.columns[at]
        lists.starts[slot] += 1
    for slot in range(lists.table.shape[0]):
        lists.starts[slot + 1] += lists.starts[slot]
    for row in range(lists.squares.shape[0]):
        square = 0.0
        for at in range(matrix.starts[row], matrix.starts[row + 1]):
            entry = lists.starts[slots[at]] = lists.starts[slots[at]] - 1
            lists.rows[entry], lists.values[entry] = row, matrix.values[at]
            square += matrix.values[at] * matrix.values[at]
        lists.squares[row] = square
        lists.factors[row] = -1.0 / math.sqrt(square) if lists.is_cosine and square else -1.0


@inlined
def _add_products(lists: _Lists, queries: CSRRows, query: int, products: Floats) -> float:
    """Add up a query's product with every row, and give its squared length."""
    square = 0.0
    for at in range(np.uint64(queries.starts[query]), np.uint64(queries.starts[query + 1])):
        slot, value = np.uint64(slot_of(lists.table, queries.columns[at])), queries.values[at]
        square += value * value
        for entry in range(lists.starts[slot], lists.starts[slot + np.uint64(1)]):
            products[lists.rows[entry]] += lists.values[entry] * value
    return square


@inlined
def _choose_cutoff(lists: _Lists, workspace: _Workspace, k: int) -> np.float32:
    """Write the totals, and give the highest that a seed may have."""
    size, count = workspace.totals.shape[0], 0
    for first in range(0, size, RUN_ROWS):
        exact = load(workspace.products, first, RUN_ROWS) * load(lists.factors, first, RUN_ROWS)
        totals = convert(exact, np.float32)
        store(workspace.totals, first, where(totals < 0.0, totals, np.float32(np.nan)))
        count += count_bits(row_bits(totals < 0.0)[0])
    return seed_cutoff(workspace.totals, 0, size, k) if count > most_seeds(k) else np.float32(0)


@inlined
def _collect(
    lists: _Lists, query: int, square: float, collector: Collector, workspace: _Workspace
) -> None:
    """Collect the seeds, then the other rows with a product, and last those without."""
    n_rows, products = lists.squares.shape[0], workspace.products
    cutoff = _choose_cutoff(lists, workspace, collector.k) if collector.k else np.float32(np.nan)
    far = 1.0 if lists.is_cosine else 0.0  # The distance of a row whose product is 0.
    length, shift = (math.sqrt(square), _COSINE_MARGIN - 1.0) if lists.is_cosine else (1.0, 0.0)
    for stage in range(_SEEDS if collector.k else _SHARING, _OTHERS + 1):
        for first in range(0, n_rows, RUN_ROWS):
            run = first // RUN_ROWS
            if stage == _SEEDS:
                passed = row_bits(load(workspace.totals, first, RUN_ROWS) <= cutoff)[0]
                workspace.seeds[run] = passed
            elif stage == _SHARING:
                own = load(products, first, RUN_ROWS)
                threshold = (collector.worst_distances[query] + shift) * length
                passed = row_bits(own * load(lists.factors, first, RUN_ROWS) <= threshold)[0]
                passed &= ~(row_bits(own == 0.0)[0] | workspace.seeds[run])
            else:
                passed = collector.competitive_mask(query, far, first)
                if passed:
                    passed &= row_bits(load(products, first, RUN_ROWS) == 0.0)[0]
            passed &= collector.allowed_mask(first, minimum(RUN_ROWS, n_rows - first))
            while passed:
                row = first + lowest_bit(passed)
                at = np.uint64(row)  # An unsigned index needs no check for wrapping around.
                passed &= passed - 1
                distance = far - products[at]
                if lists.is_cosine and stage != _OTHERS:
                    distance = cosine_from_sums(products[at], lists.squares[at], square)
                collector.add(query, distance, row)
                if stage == _OTHERS:  # This row may have filled the result.
                    passed &= collector.competitive_mask(query, far, first)


@kernel
def _scan(
    lists: _Lists, queries: CSRRows, collector: Collector, workspace: _Workspace, n_queries: int
) -> bool:
    """Fill the collector, and tell whether a query was too huge or too tiny for that."""
    is_unsafe = False
    for query in range(n_queries):
        square = _add_products(lists, queries, query, workspace.products)
        if are_safe_squares(square, square) or queries.starts[query] == queries.starts[query + 1]:
            _collect(lists, query, square, collector, workspace)
        else:
            is_unsafe = True
        for first in range(0, workspace.products.shape[0], RUN_ROWS):
            store(workspace.products, first, filled(0.0, 1, RUN_ROWS))
    return is_unsafe


def suits_exact_products(rows: SparseRows, metric: Metric) -> bool:
    """Tell whether `ExactProducts` takes some rows, and is the quicker on them."""
    if rows.shape[0] > _MAX_ROWS or len(rows.data) > _MAX_VALUES:
        return False
    sizes = np.abs(rows.data)
    low, high = float(sizes.min(initial=1)), float(sizes.max(initial=1))
    is_product = metric.on_unit_rows or metric.is_inner_product()
    return is_product and low > 1 / _MAX_SIZE and high < _MAX_SIZE


class ExactProducts(Algorithm):
    """Exact search on the rows that `suits_exact_products`."""

    name = InvertedIndex.name
    min_block = _MIN_BLOCK

    def __init__(self, rows: SparseRows, params: BuildParams) -> None:
        super().__init__(rows, params)
        n_rows, n_values = rows.shape[0], len(rows.data)
        n_slots = _SLOTS_PER_VALUE * n_values + 1
        self._lists = _Lists(
            params.metric.on_unit_rows,
            np.full((n_slots, 1), NO_TERM, np.uint32),
            np.zeros(n_slots + 1, np.uint32),
            np.empty(n_values, np.uint32),
            np.empty(n_values),
            np.empty(n_rows),
            aligned_zeros((round_up(n_rows, RUN_ROWS),), np.float64),
        )
        _fill_lists(CSRRows.of(rows), self._lists, np.empty(n_values, np.uint32))

    @cached_property
    def _for_any_scale(self) -> InvertedIndex:
        return InvertedIndex(self._rows, self._params)

    def find(self, queries: SparseRows, request: SearchRequest) -> SearchResult:
        matrix, unanswered = CSRRows.of(queries), []

        def search_block(block: Block, collector: Collector) -> None:
            assert isinstance(block, slice)
            (step,) = self.sparse_steps(matrix.part(block), collector)
            unanswered.append(step(len(collector.rows)))

        max_block = max(1, min(_MAX_BLOCK, _BLOCK_RESULTS // request.capacity))
        result = run_query_blocks(
            search_block, queries.shape[0], request, self.min_block, max_block, self._params.n_jobs
        )
        return self._for_any_scale.find(queries, request) if any(unanswered) else result

    def sparse_steps(self, queries: CSRRows, collector: Collector) -> list[Step]:
        shape = self._lists.factors.shape
        workspace = _Workspace(
            aligned_zeros(shape, np.float64),
            aligned_zeros(shape, np.float32),
            np.zeros(shape[0] // RUN_ROWS, np.int64),
        )
        return [partial(_scan, self._lists, queries, collector, workspace)]
