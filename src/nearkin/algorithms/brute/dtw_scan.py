"""Brute force under dynamic time warping.

Lower bounds rule most rows out, one at a time. The others wait in a queue for each query, until
there are enough to fill the lanes of the exact routine.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import DenseRows, Floats, Ids, read_only
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    Step,
    as_float64,
    run_query_blocks,
    run_steps,
)
from nearkin.algorithms.brute.dtw_bounds import (
    empty_envelopes,
    envelope_buffer,
    fill_envelope,
    fill_remaining,
    lb_keogh,
    lb_kim,
)
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.metrics.base import Queries, Rows
from nearkin.metrics.dtw import WARP_LANES, WarpLanes, Window, band, cost_limit, warp
from nearkin.metrics.padded_series import series_lengths
from nearkin.simd.across import columns_of, lane, lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import convert, count_bits, filled, maximum, minimum, where
from nearkin.simd.loads import load, load_square, store

_RUN_ROWS = 256  # A *run* of so many rows stays in cache while all of a block's queries visit it.
_MAX_SHORT_LENGTH = 64  # Up to this, LB_Keogh costs less than a mispredicted branch.
_SQUARE = 8  # The side of the blocks in which rows are transposed.
# A block's work in cells, before any pruning. Less is not worth a thread, and more delays Ctrl-C.
_MIN_BLOCK_CELLS, _MAX_BLOCK_CELLS = 1 << 22, 1 << 31
_BLOCK_BYTES = 1 << 20
# The columns of `_Workspace.states`: what is kept of a query from one run of rows to the next.
_LENGTH, _N_QUEUED, _LOW, _HIGH = range(4)


class _Series(NamedTuple):
    window: Window
    rows: Rows
    lengths: Ids


class _Workspace(NamedTuple):
    # For each query.
    states: Ids
    queues: Ids
    envelopes: Floats
    upper_bounds: Floats  # On the k-th distance.
    # For the run and the query at hand.
    run: Ids
    envelope_scratch: Floats
    visits: Ids
    costs: Floats

    @classmethod
    def empty(cls, row_width: int, queries: Queries) -> "_Workspace":
        n_queries, query_width = queries.shape
        return cls(
            np.empty((n_queries, 4), np.int64),
            np.empty((n_queries, WARP_LANES), np.int64),
            empty_envelopes(n_queries, row_width),
            np.empty(n_queries),
            np.empty(_RUN_ROWS, np.int64),
            envelope_buffer(row_width, query_width),
            np.empty(_RUN_ROWS, np.int64),
            np.empty(_RUN_ROWS + WARP_LANES),
        )


@inlined
def _query_length(queries: Queries, query: int) -> int:
    """Count a query's steps, or give 0 if it has a gap."""
    length = n_values = 0
    for step in range(queries.shape[1]):
        is_value = queries[query, step] == queries[query, step]
        n_values += is_value
        length = maximum(length, (step + 1) * is_value)
    return length if n_values == length else 0


@inlined
def _worst_distance(collector: Collector, workspace: _Workspace, query: int) -> float:
    return minimum(collector.worst_distances[query], workspace.upper_bounds[query])


@inlined
def _transpose(series: _Series, queue: Ids, lanes: WarpLanes) -> int:
    """Copy the rows of a full queue to the lanes, and give the length of the longest."""
    longest = 0
    for slot in range(WARP_LANES):
        lanes.lengths[slot] = length = series.lengths[queue[slot]]
        longest = maximum(longest, length)
    for slot in range(0, WARP_LANES, _SQUARE):
        rows = load(queue, slot, _SQUARE)
        for step in range(0, longest, _SQUARE):
            at = step * WARP_LANES + slot
            for column in columns_of(convert(load_square(series.rows, rows, step), np.float64)):
                store(lanes.values, at, column)
                at += WARP_LANES
    return longest


@kernel
def _flush_queue(
    series: _Series,
    values: Floats,
    query: int,
    collector: Collector,
    workspace: _Workspace,
    lanes: WarpLanes,
    count: int,
) -> None:
    """Measure the `count` rows in a query's queue against its `values`; collect the near ones."""
    queue = workspace.queues[query]
    for slot in range(count, WARP_LANES):
        queue[slot] = queue[0]
    longest = _transpose(series, queue, lanes)
    fill_remaining(lanes, longest, values, workspace.envelopes[query])
    limit = cost_limit(_worst_distance(collector, workspace, query), longest + len(values))
    warp(series.window, lanes, values, limit)
    for slot in range(count):
        if lanes.distances[slot] <= _worst_distance(collector, workspace, query):
            collector.add(query, lanes.distances[slot], queue[slot])


@kernel
def _put_likely_first(
    series: _Series, run: Ids, values: Floats, k: int, envelope: Floats, workspace: _Workspace
) -> float:
    """Copy a run to `workspace.visits`, with rows that are likely to be near at the front.

    The run is dealt into `WARP_LANES` subsets, and the nearest row of each, measured without
    warping, goes first. Give an upper bound on the k-th distance: for series of equal length, no
    warping is one of the paths. `envelope` is overwritten.
    """
    _, rows, lengths = series
    visits, costs = workspace.visits, workspace.costs
    zero = int(np.int64(0))  # A literal would compile the kernel a second time.
    fill_envelope(values, zero, zero, rows.shape[1], workspace.envelope_scratch, envelope)
    for at in range(np.uint64(len(run))):
        visits[at] = row = run[at]
        costs[at] = lb_keogh(rows, row, lengths[np.uint64(row)], envelope, np.inf)
    store(costs, len(run), filled(np.inf, 1, WARP_LANES))
    least, offsets = load(costs, 0, WARP_LANES), filled(0, 1, WARP_LANES)
    for at in range(WARP_LANES, len(run), WARP_LANES):
        offsets = where(load(costs, at, WARP_LANES) < least, at, offsets)
        least = minimum(load(costs, at, WARP_LANES), least)
    for subset in range(WARP_LANES):
        best = subset + lane(offsets, subset)
        visits[best], visits[subset] = run[subset], run[best]
    if k == 0 or lengths[run[0]] != len(values) or lengths[run[-1]] != len(values):
        return np.inf
    kth_cost = np.inf
    for subset in range(WARP_LANES):
        n_as_near = count_bits(row_bits(least <= lane(least, subset))[0])
        kth_cost = minimum(kth_cost, lane(least, subset) if n_as_near >= k else np.inf)
    return np.sqrt(cost_limit(np.sqrt(kth_cost), 2 * len(values))) if k <= WARP_LANES else np.inf


@inlined
def _near_rows(series: _Series, run: Ids, values: Floats, envelope: Floats, limit: float) -> int:
    """Give a bit for each of up to 64 rows that no bound rules out."""
    _, rows, lengths = series
    bits = 0
    for at in range(len(run)):
        row: Any = np.uint64(run[at])
        is_near = lb_kim(rows, row, lengths[row], values) <= limit
        if is_near or rows.shape[1] <= _MAX_SHORT_LENGTH:
            is_near &= lb_keogh(rows, row, lengths[row], envelope, limit) <= limit
        bits |= is_near << at
    return bits


@inlined
def _scan_run(
    series: _Series,
    run: Ids,
    queries: Queries,
    query: int,
    collector: Collector,
    workspace: _Workspace,
    lanes: WarpLanes,
    is_last: bool,
) -> None:
    """Queue the rows of a run that no bound rules out, and measure each queue that fills."""
    window, rows, lengths = series
    state, queue = workspace.states[query], workspace.queues[query]
    values, envelope = queries[query, : state[_LENGTH]], workspace.envelopes[query]
    count = state[_N_QUEUED]
    # The shortest and the longest row have the bands that reach furthest.
    shortest = band(window, lengths[run[0]], len(values))
    longest = band(window, lengths[run[-1]], len(values))
    low, high = minimum(shortest[0], longest[0]), maximum(shortest[1], longest[1])
    if low != state[_LOW] or high != state[_HIGH]:
        if count:  # The queued rows need the old envelope, so measure them first.
            _flush_queue(series, values, query, collector, workspace, lanes, count)
            count = 0
        if len(run) > WARP_LANES and _worst_distance(collector, workspace, query) == np.inf:
            workspace.upper_bounds[query] = _put_likely_first(
                series, run, values, collector.k, envelope, workspace
            )
            run = workspace.visits[: len(run)]
        fill_envelope(values, low, high, rows.shape[1], workspace.envelope_scratch, envelope)
        state[_LOW], state[_HIGH] = low, high
    for first in range(0, len(run), WARP_LANES):
        worst = _worst_distance(collector, workspace, query)
        limit = cost_limit(worst, rows.shape[1] + len(values))
        bits = _near_rows(series, run[first : first + WARP_LANES], values, envelope, limit)
        while bits:
            queue[count] = run[first + lowest_bit(bits)]
            bits &= bits - 1
            count += 1
            if count == WARP_LANES:
                _flush_queue(series, values, query, collector, workspace, lanes, count)
                count = 0
    if count and is_last:
        _flush_queue(series, values, query, collector, workspace, lanes, count)
    state[_N_QUEUED] = count


@inlined
def _next_allowed(order: Ids, at: int, collector: Collector) -> int:
    while at < len(order) and len(collector.id_map) and collector.id_map[order[at]] < 0:
        at += 1
    return at


@kernel
def _scan(
    series: _Series,
    order: Ids,
    queries: Queries,
    collector: Collector,
    workspace: _Workspace,
    lanes: WarpLanes,
    first_query: int,
    n_queries: int,
) -> bool:
    """Search the rows in `order`, which is sorted by length.

    If a query is empty or has a gap, search nothing and give True.
    """
    for query in range(first_query, n_queries):
        state = workspace.states[query]
        state[_LENGTH] = _query_length(queries, query)
        state[_N_QUEUED], state[_LOW], state[_HIGH] = 0, 1, -1  # No envelope has this band.
        workspace.upper_bounds[query] = np.inf
        if not state[_LENGTH]:
            return True
    at = _next_allowed(order, 0, collector)
    while at < len(order):  # A run of rows stays in cache for all the queries.
        count = 0
        while at < len(order) and count < _RUN_ROWS:
            workspace.run[count] = order[at]
            count += 1
            at = _next_allowed(order, at + 1, collector)
        run, is_last = workspace.run[:count], at == len(order)
        for query in range(first_query, n_queries):
            _scan_run(series, run, queries, query, collector, workspace, lanes, is_last)
    return False


def _scratch(rows: Rows, queries: Queries) -> tuple[_Workspace, WarpLanes]:
    width = rows.shape[1]
    return _Workspace.empty(width, queries), WarpLanes.empty(width, queries.shape[1])


def _by_length(positions: Ids, lengths: Ids) -> Ids:
    """Sort rows so that those which share a run or the lanes have similar bands."""
    return positions[np.argsort(lengths[positions], kind="stable")]


def measure_series_candidates(
    window: Window, rows: Rows, queries: DenseRows, candidates: Ids, collector: Collector
) -> None:
    """Search each query among its own candidates, which are padded with `NO_ROW`."""
    series = _Series(window, read_only(rows), series_lengths(rows))
    queries = as_float64(queries)
    scratch = _scratch(rows, queries)
    for query, listed in enumerate(candidates):
        order = _by_length(listed[listed != NO_ROW], series.lengths)
        _scan(series, order, queries, collector, *scratch, query, query + 1)


class DTWScan(Algorithm):
    """Exact search among time series. It keeps nothing but their lengths and an order."""

    name = "brute"

    def __init__(self, rows: Rows, params: BuildParams, window: Window) -> None:
        super().__init__(rows, params)
        n_rows, width = rows.shape
        self._series = _Series(window, rows, series_lengths(rows))
        self._order = _by_length(np.arange(n_rows), self._series.lengths)
        band_width = min(width, 2 * (window.n_steps + int(window.share * width)) + 1)
        query_cells = max(n_rows, WARP_LANES) * width * (band_width + 8)
        self.min_block = max(1, _MIN_BLOCK_CELLS // query_cells)
        self._max_block = _MAX_BLOCK_CELLS // query_cells

    def steps(self, queries: Queries, collector: Collector) -> list[Step]:
        scratch = _scratch(self._rows, queries)
        return [partial(_scan, self._series, self._order, queries, collector, *scratch, 0)]

    def find(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
        def search_block(block: Block, collector: Collector) -> None:
            run_steps(self.steps(as_float64(queries[block]), collector), len(collector.rows))

        query_bytes = 8 * queries.shape[1] + 16 * (self._rows.shape[1] + request.capacity)
        max_block = max(1, min(self._max_block, _BLOCK_BYTES // query_bytes))
        return run_query_blocks(
            search_block, len(queries), request, self.min_block, max_block, self._params.n_jobs
        )
