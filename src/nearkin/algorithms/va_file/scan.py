"""The scan of a VA-file: filter panels, bound the pairs that pass, and measure a shortlist.

Each stage is a short loop of its own with no branch on the data, so that the CPU overlaps the
memory latency of many pairs. A scan goes through its queries in *runs*, as many at a time as its
buffers have slots. Positions are unsigned, which spares Numba's test for a negative index.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.brute.seeds import seed_cutoff
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.quantization.codes import (
    CLOSED,
    GROW,
    TILE_QUERIES,
    QuantizedQueries,
    QuantizedRows,
    make_panel,
    prefetch_rows,
)
from nearkin.algorithms.va_file.shortlist import Shortlist
from nearkin.metrics.base import PAIRS_AT_ONCE, Metric, Pairs, Queries, Rows
from nearkin.simd.across import first_bits, lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.lanes import Lanes, filled, maximum, minimum
from nearkin.simd.loads import aligned_zeros, load, prefetch, round_up, store

PAIR_BATCH = 256  # The pairs of several queries are measured together, once they are so many.

_CACHED_BYTES = 1 << 22  # Rows that take no more are not worth prefetching.
_MAX_LINES_PER_TILE = 24
_MAX_PREFETCH_BYTES = 1 << 11  # Of a row. The CPU's own prefetcher follows on from there.
_MAX_SINGLE_QUERIES = 2  # So few are quicker in tiles of their own.
_PANELS_PER_CHECK = 16
_WORD_BITS = 64

_unsigned = cast(Callable[[Any], int], np.uint32)  # A kernel takes the result as any other integer.


class Hits(NamedTuple):
    """The pairs of one panel and a run of queries that passed the tile filter."""

    slots: NDArray[np.uint32]
    bits: NDArray[np.int64]  # The rows of the panel that passed.
    rows: NDArray[np.uint32]
    scores: NDArray[np.int32]

    @classmethod
    def empty(cls, n_slots: int, panel_rows: int) -> "Hits":
        """Allocate for every pair, and one more for a branchless loop to write ahead."""
        size = n_slots * panel_rows + 1
        slots, rows, scores = np.empty((3, size), np.uint32)
        return cls(slots, np.empty(size, np.int64), rows, scores.view(np.int32))


class TileResults(NamedTuple):
    """What the tiles computed, by slot and row: for the first panels, or else the one at hand.

    As in `brute`, the rows with the lowest totals in the first panels are *seeds*. Their upper
    bounds give each query a tight bound before any row is shortlisted.
    """

    n_kept: int  # The panels whose results are kept.
    scores: NDArray[np.int32]
    totals: Floats32  # NaN for a row that is left out.
    rows: NDArray[np.uint32]  # The row in each column.

    @classmethod
    def empty(cls, n_slots: int, n_kept: int, panel_rows: int) -> "TileResults":
        """Allocate the buffers."""
        n_columns = round_up(n_kept * panel_rows, _WORD_BITS)
        shape = n_slots, max(n_columns, panel_rows) + CACHE_LINE // 4  # Not a power of two.
        scores, totals = aligned_zeros((2, *shape), np.int32)
        totals = totals.view(np.float32)
        totals[:, n_kept * panel_rows : n_columns] = np.nan
        return cls(n_kept, scores, totals, np.empty(n_columns, np.uint32))


class ScanParams(NamedTuple):
    """How a scan relates codes to distances, and the budget after which it abandons a query."""

    panel_step: int  # Between the panels visited.
    code_scale: float  # From a bound on the metric's norm to one on the distance of codes.
    norm_ratio: float  # By how much the two norms can differ; about 1 if they are the same.
    bound_cycles: float  # The cost of bounding one pair,
    measure_cycles: float  # and of measuring it.
    initial_budget: float  # Cycles that a query may spend on bounds and measurements,
    budget_per_row: float  # and how many more for each row scanned.
    may_speculate: bool  # See `Shortlist.speculate`.


class Workspace(NamedTuple):
    """Scratch space for a run of queries, and the outcome of every query."""

    hits: Hits
    tiles: TileResults
    shortlist: Shortlist
    pairs: Pairs
    due: NDArray[np.uint32]  # The slots whose candidates are about to be measured.
    cycles_spent: NDArray[np.float64]  # By slot.
    abandoned: NDArray[np.bool_]  # Over budget, so brute force is cheaper.
    mispredicted: NDArray[np.bool_]  # A speculative bound was too small.


class _Visit(NamedTuple):
    """A panel, as a run of queries meets it."""

    first_query: int
    n_queries: int
    panel: int
    held_at: int  # Where `panels` has it.
    allowed: int  # A bit for each of its rows that is not left out.
    column: int  # Where its rows begin in `TileResults`.
    keeps_totals: bool  # If so, they are not compared with the thresholds yet.


@inlined
def _list_hits(passes: tuple[int, ...], allowed: int, hits: Hits, slot: int, count: int) -> int:
    """Add to the `count` listed slots those from `slot` on for which some row passes."""
    for passed in passes:
        hits.slots[np.uint64(count)], hits.bits[np.uint64(count)] = slot, passed & allowed
        count += passed & allowed != 0
        slot += 1
    return count


@inlined
def _filter_tile(
    row_codes: QuantizedRows,
    query_codes: QuantizedQueries,
    workspace: Workspace,
    visit: _Visit,
    slot: int,
    height: Lanes,
    count: int,
) -> int:
    """Run one tile, and give the new number of listed slots."""
    tiles, query = workspace.tiles, visit.first_query + slot
    width = tiles.scores.shape[1]
    scores = row_codes.tile_scores(query_codes, visit.held_at, query, height)
    if not row_codes.is_projected():  # Then these are the full-width scores.
        store(tiles.scores, slot * width + visit.column, scores, width)
    totals = row_codes.tile_totals(query_codes, visit.held_at, query, scores)
    if visit.keeps_totals:
        store(tiles.totals, slot * width + visit.column, totals, width)
        return count
    passes = row_codes.tile_passes(query_codes, visit.held_at, query, totals)
    return _list_hits(passes, visit.allowed, workspace.hits, slot, count)


@inlined
def _filter_panel(
    row_codes: QuantizedRows,
    query_codes: QuantizedQueries,
    workspace: Workspace,
    visit: _Visit,
    next_panel: int,
) -> int:
    """List the slots for which some row of a panel passes, and give their number."""
    _, depth, panel_rows = row_codes.panels.shape
    n_tiles = (visit.n_queries + TILE_QUERIES - 1 - _MAX_SINGLE_QUERIES) // TILE_QUERIES
    count = 0
    if row_codes.makes_panels:  # Transposing reads in an order that the CPU does not foresee.
        prefetch_rows(row_codes.packed_codes, next_panel * panel_rows, panel_rows)
    if n_tiles or row_codes.makes_panels:
        prefetch_rows(row_codes.row_stats, next_panel * panel_rows, panel_rows)
    if n_tiles:
        # Each tile prefetches its share of the next panel, and of this one's full-width codes.
        panel_bytes = depth * row_codes.panels.strides[1]
        codes_bytes = panel_rows * row_codes.packed_codes.strides[0]
        panel_lines = minimum(panel_bytes // (n_tiles * CACHE_LINE) + 1, _MAX_LINES_PER_TILE)
        codes_lines = minimum(codes_bytes // (n_tiles * CACHE_LINE) + 1, _MAX_LINES_PER_TILE)
        # Codes with kept panels are few enough to stay in the cache.
        if workspace.tiles.n_kept or row_codes.makes_panels:
            panel_lines = codes_lines = 0
        for tile in range(n_tiles):
            for line in range(tile * panel_lines, (tile + 1) * panel_lines):
                prefetch(row_codes.panels, next_panel * panel_bytes + line * CACHE_LINE)
            for line in range(tile * codes_lines, (tile + 1) * codes_lines):
                prefetch(row_codes.packed_codes, visit.panel * codes_bytes + line * CACHE_LINE)
            whole = filled(0, TILE_QUERIES, 1)
            slot = tile * TILE_QUERIES
            count = _filter_tile(row_codes, query_codes, workspace, visit, slot, whole, count)
    for slot in range(n_tiles * TILE_QUERIES, visit.n_queries):
        single = filled(0, 1, 1)
        count = _filter_tile(row_codes, query_codes, workspace, visit, slot, single, count)
    return count


@inlined
def _note_kept_rows(tiles: TileResults, visit: _Visit, panel_rows: int) -> None:
    """Record which rows a panel's kept totals belong to, and blank out those that are left out."""
    for offset in range(panel_rows):
        tiles.rows[np.uint64(visit.column + offset)] = visit.panel * panel_rows + offset
    left_out = ~visit.allowed & first_bits(panel_rows)
    while left_out:
        column = np.uint64(visit.column + lowest_bit(left_out))
        left_out &= left_out - 1
        for slot in range(np.uint64(visit.n_queries)):
            tiles.totals[slot, column] = np.nan


@inlined
def _bound_by_seeds(
    row_codes: QuantizedRows,
    query_codes: QuantizedQueries,
    norm_ratio: float,
    workspace: Workspace,
    visit: _Visit,
) -> None:
    """Bound each query's k-th distance by the largest upper bound among its seeds."""
    tiles, shortlist = workspace.tiles, workspace.shortlist
    n_columns = tiles.rows.shape[0]
    for slot in range(_unsigned(visit.n_queries)):
        query, start = _unsigned(visit.first_query + slot), slot * tiles.totals.shape[1]
        cutoff = seed_cutoff(tiles.totals, start, start + n_columns, shortlist.k)
        bound = np.float32(-np.inf)
        n_seeds = 0
        for first in range(0, n_columns, _WORD_BITS):
            seeds = row_bits(load(tiles.totals, start + first, _WORD_BITS) <= cutoff)[0]
            while seeds:
                column = np.uint64(first + lowest_bit(seeds))
                seeds &= seeds - 1
                row, score = tiles.rows[column], tiles.scores[slot, column]
                upper = np.float32(row_codes.bounds(query_codes, query, row, score)[1] * norm_ratio)
                if upper < np.inf:
                    bound = maximum(bound, upper)
                    n_seeds += 1
        if n_seeds >= shortlist.k:
            shortlist.lower_limit(slot, bound)
            row_codes.set_threshold(query_codes, query, shortlist.code_bounds[slot])


@inlined
def _filter_kept_totals(
    row_codes: QuantizedRows, query_codes: QuantizedQueries, workspace: Workspace, visit: _Visit
) -> int:
    """Do what `_filter_panel` does, for a panel whose totals were kept."""
    kept = workspace.tiles.totals
    count = 0
    for slot in range(visit.n_queries):
        totals = row_codes.load_totals(kept, slot * kept.shape[1] + visit.column)
        passes = row_codes.tile_passes(query_codes, visit.held_at, visit.first_query + slot, totals)
        count = _list_hits(passes, visit.allowed, workspace.hits, slot, count)
    return count


@inlined
def _score_pairs(
    row_codes: QuantizedRows,
    query_codes: QuantizedQueries,
    workspace: Workspace,
    visit: _Visit,
    n_listed: int,
) -> int:
    """Turn the listed slots into pairs with full-width scores, and give their number."""
    hits = workspace.hits
    first_row = visit.panel * row_codes.panels.shape[2]
    hit, count = np.uint64(0), np.uint64(n_listed)
    while hit < count:
        slot, bits = hits.slots[hit], hits.bits[hit]
        # A query's other rows go to the back of the list, which avoids a branch on their number.
        hits.slots[count], hits.bits[count] = slot, bits & (bits - 1)
        count += np.uint64(bits & (bits - 1) != 0)
        row = hits.rows[hit] = _unsigned(first_row + lowest_bit(bits))
        if row_codes.is_projected():
            query = _unsigned(visit.first_query + slot)
            hits.scores[hit] = row_codes.full_score(query_codes, query, row)
        else:
            column = np.uint64(visit.column + lowest_bit(bits))
            hits.scores[hit] = workspace.tiles.scores[slot, column]
        hit += np.uint64(1)
    return int(np.int64(count))


@inlined
def _keep_within_bound(
    row_codes: QuantizedRows,
    query_codes: QuantizedQueries,
    workspace: Workspace,
    first_query: int,
    count: int,
) -> int:
    """Move the pairs whose lower bound is within their query's to the front, and count them."""
    hits = workspace.hits
    # In one loop, each store's address would wait for a square root.
    for hit in range(np.uint64(count)):
        slot, row, score = hits.slots[hit], hits.rows[hit], hits.scores[hit]
        lower = row_codes.bounds(query_codes, _unsigned(first_query + slot), row, score)[0]
        hits.bits[hit] = lower <= workspace.shortlist.code_bounds[slot]
    kept = np.uint64(0)
    for hit in range(np.uint64(count)):
        hits.slots[kept] = hits.slots[hit]
        hits.rows[kept] = hits.rows[hit]
        hits.scores[kept] = hits.scores[hit]
        kept += np.uint64(hits.bits[hit])
    return int(np.int64(kept))


@inlined
def _shortlist_hits(
    row_codes: QuantizedRows,
    query_codes: QuantizedQueries,
    scan_params: ScanParams,
    workspace: Workspace,
    first_query: int,
    count: int,
) -> bool:
    """Shortlist the pairs that pass the full-width bound too; say whether any list is full."""
    hits, shortlist = workspace.hits, workspace.shortlist
    for hit in range(np.uint64(count)):
        workspace.cycles_spent[hits.slots[hit]] += scan_params.bound_cycles
    if row_codes.is_projected():  # Most fail, so they are first dropped without a branch.
        count = _keep_within_bound(row_codes, query_codes, workspace, first_query, count)
    is_full = False
    for hit in range(np.uint64(count)):
        slot, row = hits.slots[hit], hits.rows[hit]
        query = _unsigned(first_query + slot)
        lower, upper = row_codes.bounds(query_codes, query, row, hits.scores[hit])
        if lower <= shortlist.code_bounds[slot]:  # An earlier pair may have shrunk the bound.
            # Unlike the other order of its arguments, this turns NaN into infinity.
            upper = minimum(upper * scan_params.norm_ratio, np.inf)
            position = _unsigned(row_codes.positions[row]) if row_codes.positions.shape[0] else row
            shortlist.add_candidate(slot, position, lower, np.float32(upper))
            row_codes.set_threshold(query_codes, query, shortlist.code_bounds[slot])
            is_full |= shortlist.counts[slot] >= shortlist.max_count
    return is_full


@inlined
def _allowed_mask(row_codes: QuantizedRows, collector: Collector, first: int, count: int) -> int:
    """Give a bit for each of some consecutive codes whose rows the collector takes."""
    positions, id_map = row_codes.positions, collector.id_map
    if not (positions.shape[0] and id_map.shape[0]):
        return collector.allowed_mask(first, count)
    bits = 0
    for offset in range(count):
        bits |= (id_map[positions[first + offset]] >= 0) << offset
    return bits


@inlined
def _code_bound(
    metric: Metric, scan_params: ScanParams, distance: float, n_columns: int
) -> np.float32:
    """Convert a distance under the metric to a bound on the distance of codes."""
    return np.float32(metric.norm_bound(distance, n_columns) * scan_params.code_scale * GROW)


@inlined
def _collect_pairs(
    metric: Metric, rows: Rows, queries: Queries, collector: Collector, pairs: Pairs, count: int
) -> None:
    """Measure and collect the first pairs, fetching each vector's rows during the one before."""
    size = rows.strides[0]
    for padding in range(count, count + PAIRS_AT_ONCE):
        pairs.rows[padding], pairs.queries[padding] = pairs.rows[0], pairs.queries[0]
    for first in range(-PAIRS_AT_ONCE, count, PAIRS_AT_ONCE):
        stop = minimum(first + PAIRS_AT_ONCE, count)
        if rows.shape[0] * size > _CACHED_BYTES:
            for pair in range(stop, minimum(stop + PAIRS_AT_ONCE, count)):
                for byte in range(0, minimum(size, _MAX_PREFETCH_BYTES), CACHE_LINE):
                    prefetch(rows, pairs.rows[pair] * size + byte)
        if first >= 0:
            metric.measure_lanes(rows, queries, pairs, first, stop)
    for pair in range(np.uint64(count)):
        query = _unsigned(pairs.queries[pair])
        if pairs.distances[pair] <= collector.worst_distances[query]:
            collector.add(query, pairs.distances[pair], pairs.rows[pair])


@inlined
def _is_crowded(workspace: Workspace, slot: int, n_pairs: int) -> bool:
    """Compact a list, and tell whether it is still so long that some rows must be measured."""
    shortlist = workspace.shortlist
    shortlist.take_pairs(slot, 0, np.float32(-np.inf), workspace.pairs, n_pairs)
    return bool(3 * shortlist.counts[slot] > 2 * shortlist.max_count)


@inlined
def _measure_due(
    metric: Metric,
    rows: Rows,
    queries: Queries,
    scan_params: ScanParams,
    collector: Collector,
    workspace: Workspace,
    first_query: int,
    n_due: int,
    budget: float,
) -> None:
    """Measure the candidates of the due slots. The `budget` is infinite at the end of the scan.

    Those with the lowest upper bounds go first, since their distances rule out most others. Before
    the end, the others are measured only if they still crowd their list, and fit the budget.
    """
    shortlist, pairs, spent = workspace.shortlist, workspace.pairs, workspace.cycles_spent
    for takes_all in range(2):
        count = 0
        for at in range(_unsigned(n_due)):
            slot = workspace.due[at]
            is_taken = not takes_all or budget == np.inf or _is_crowded(workspace, slot, count)
            if is_taken and takes_all:
                spent[slot] += shortlist.counts[slot] * scan_params.measure_cycles
            if is_taken and spent[slot] <= budget:
                limit = np.float32(np.inf) if takes_all else shortlist.upper_limits[slot]
                before = count
                count = shortlist.take_pairs(slot, first_query + slot, limit, pairs, count)
                spent[slot] += (count - before) * scan_params.measure_cycles * (1 - takes_all)
            if count >= PAIR_BATCH or (count and at + 1 == n_due):
                _collect_pairs(metric, rows, queries, collector, pairs, count)
                count = 0
        for at in range(_unsigned(n_due)):
            slot = workspace.due[at]
            query = _unsigned(first_query + slot)
            distance = collector.worst_distances[query]
            bound = _code_bound(metric, scan_params, distance, queries.shape[1])
            shortlist.code_bounds[slot] = minimum(shortlist.code_bounds[slot], bound)
            workspace.mispredicted[query] = bound > shortlist.speculative_bounds[slot]


@inlined
def _close_threshold(query_codes: QuantizedQueries, query: int) -> None:
    query_codes.thresholds[query, 0], query_codes.thresholds[query, 1] = CLOSED, 0.0


@inlined
def _review_queries(
    row_codes: QuantizedRows,
    query_codes: QuantizedQueries,
    workspace: Workspace,
    visit: _Visit,
    budget: float,
    share: float,
) -> int:
    """Abandon the queries that are over budget, and count the others.

    Those guess their bounds, if the `share` of the rows that was scanned is given as above 0.
    """
    n_active = 0
    for slot in range(_unsigned(visit.n_queries)):
        query = _unsigned(visit.first_query + slot)
        workspace.abandoned[query] |= workspace.cycles_spent[slot] > budget
        if workspace.abandoned[query]:
            _close_threshold(query_codes, query)
            continue
        n_active += 1
        if share:
            workspace.shortlist.speculate(slot, share)
        row_codes.set_threshold(query_codes, query, workspace.shortlist.code_bounds[slot])
    return n_active


@inlined
def _scan_run(
    metric: Metric,
    row_codes: QuantizedRows,
    rows: Rows,
    scan_params: ScanParams,
    query_codes: QuantizedQueries,
    queries: Queries,
    collector: Collector,
    workspace: Workspace,
    first: int,
    n_queries: int,
) -> bool:
    """Do what `scan` does, for one run of queries."""
    panel_rows = row_codes.panels.shape[2]
    n_panels = (rows.shape[0] + panel_rows - 1) // panel_rows
    shortlist, n_kept = workspace.shortlist, workspace.tiles.n_kept
    for slot in range(_unsigned(n_queries)):
        query = _unsigned(first + slot)
        bound = _code_bound(metric, scan_params, collector.worst_distances[query], queries.shape[1])
        shortlist.restart(slot, bound)
        row_codes.set_threshold(query_codes, query, shortlist.code_bounds[slot])
        workspace.cycles_spent[slot] = 0.0
        workspace.abandoned[query] = workspace.mispredicted[query] = False

    n_active = n_queries
    for turn in range(-n_kept, n_panels):  # The kept panels come twice.
        position = turn + n_kept if turn < 0 else turn
        panel = (position + 1) * scan_params.panel_step % n_panels
        first_row = panel * panel_rows
        n_inside = minimum(panel_rows, rows.shape[0] - first_row)
        allowed = _allowed_mask(row_codes, collector, first_row, n_inside)
        held_at = 0 if row_codes.makes_panels else panel
        if row_codes.makes_panels:
            flip = row_codes.word_flip()
            make_panel(row_codes, row_codes.packed_codes, row_codes.row_stats, first_row, flip, 0)
        column = position * panel_rows if turn < n_kept else 0
        visit = _Visit(first, n_queries, panel, held_at, allowed, column, turn < 0)
        if 0 <= turn < n_kept:
            count = _filter_kept_totals(row_codes, query_codes, workspace, visit)
        else:
            next_panel = (panel + scan_params.panel_step) % n_panels
            count = _filter_panel(row_codes, query_codes, workspace, visit, next_panel)
        if turn < 0:
            _note_kept_rows(workspace.tiles, visit, panel_rows)
            if turn == -1:
                _bound_by_seeds(row_codes, query_codes, scan_params.norm_ratio, workspace, visit)
            continue
        count = _score_pairs(row_codes, query_codes, workspace, visit, count)
        is_full = _shortlist_hits(row_codes, query_codes, scan_params, workspace, first, count)

        n_done = turn + 1
        is_last = n_done == n_panels
        budget = scan_params.initial_budget + scan_params.budget_per_row * n_done * panel_rows
        if is_full or is_last:
            n_due = 0
            for slot in range(_unsigned(n_queries)):
                is_due = not workspace.abandoned[_unsigned(first + slot)]
                if is_due and not is_last:
                    is_due = shortlist.counts[slot] >= shortlist.max_count
                    is_due = is_due and _is_crowded(workspace, slot, 0)
                workspace.due[np.uint64(n_due)] = slot
                n_due += is_due
            budget = np.inf if is_last else budget
            _measure_due(
                metric, rows, queries, scan_params, collector, workspace, first, n_due, budget
            )
        is_checkpoint = n_done > n_kept and (n_done % _PANELS_PER_CHECK == 0 or n_done & turn == 0)
        if (is_full or is_checkpoint) and not is_last:
            share = n_done / n_panels if is_checkpoint and scan_params.may_speculate else 0.0
            n_active = _review_queries(row_codes, query_codes, workspace, visit, budget, share)
            if 4 * n_active < n_queries:  # Whole tiles would be computed for these few queries.
                for query in range(first, first + n_queries):
                    workspace.abandoned[query] = True
                break
    return n_active < n_queries


@kernel
def scan(
    metric: Metric,
    row_codes: QuantizedRows,
    rows: Rows,
    scan_params: ScanParams,
    query_codes: QuantizedQueries,
    queries: Queries,
    collector: Collector,
    workspace: Workspace,
    n_queries: int,
) -> bool:
    """Fill the collector, except for the queries that it marks as abandoned or mispredicted.

    Tell whether any was abandoned.
    """
    for spare in range(n_queries, query_codes.thresholds.shape[0]):
        _close_threshold(query_codes, spare)
    n_slots = workspace.due.shape[0]
    has_abandoned = False
    for first in range(0, n_queries, n_slots):
        size = minimum(n_slots, n_queries - first)
        has_abandoned |= _scan_run(
            metric,
            row_codes,
            rows,
            scan_params,
            query_codes,
            queries,
            collector,
            workspace,
            first,
            size,
        )
    return has_abandoned
