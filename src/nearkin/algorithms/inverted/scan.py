"""Searching the inverted lists.

A query adds up an upper bound of the rows' overlaps in float32. The k rows that look best are
measured, which gives a limit; then so is every row that may be within it. Where the common terms
alone cannot bring a row that close, only the rows on the query's lists are ever looked at.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.algorithms.inverted.overlaps import estimate, needed
from nearkin.algorithms.inverted.postings import RUN_ROWS, Lists
from nearkin.algorithms.inverted.terms import COSINE, JACCARD, MANHATTAN, NO_TERM, Weighed
from nearkin.algorithms.sparse_rows import Lines, Sparse, measure_pair
from nearkin.metrics.base import FLOAT32, Metric
from nearkin.simd.across import first_bits, lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.lanes import Lanes, convert, filled, minimum
from nearkin.simd.loads import load, prefetch, store

# With more entries than one for so many rows, going through all the rows is quicker.
ROWS_FOR_AN_ENTRY = 6


class Workspace(NamedTuple):
    """Scratch space for a block of queries."""

    overlaps: Floats32  # All zero between queries; NaN marks a row that has been offered.
    strangers: NDArray[np.int64]  # A bit for each row that shares no term with the query.
    met_rows: NDArray[np.uint32]  # The rows on the query's lists,
    met_overlaps: Floats32  # and what those lists add up to.
    spans: NDArray[np.uint64]  # Where each of those lists starts and stops, in `Lists.rows`.
    common_slots: NDArray[np.int64]
    common_weights: Floats32
    lines: Lines


@inlined
def _gain(lists: Lists, own: Lanes, weight: float) -> Lanes:
    return minimum(own, weight) if lists.kind == MANHATTAN else own * weight


@inlined
def _add_listed(
    lists: Lists, weighed: Weighed, start: int, stop: int, space: Workspace
) -> tuple[int, int, float]:
    """Add a query's lists to the overlaps, and note its common terms.

    Give the numbers of entries and of common terms, and the most that their codes add to any row.
    """
    common, n_entries, n_common, most = lists.common, 0, 0, 0.0
    for at in range(start, stop):
        term, first, size = weighed.terms[at], 0, 0
        if term != NO_TERM:
            first, size = lists.starts[term], lists.starts[term + 1] - lists.starts[term]
        if size >= common.fewest_rows:
            slot, weight = common.slots[term], weighed.weights[at]
            space.common_slots[n_common], space.common_weights[n_common] = slot, weight
            size, n_common = common.n_heavy[slot], n_common + 1
            most += _gain(lists, common.tops[slot], weight)
        space.spans[at - start, 0], space.spans[at - start, 1] = 2 * first, 2 * (first + size)
        for line in range(3):
            prefetch(lists.rows, 8 * first + line * CACHE_LINE)
        n_entries += size
    for at in range(stop - start):
        weight, entry = weighed.weights[start + at], space.spans[at, 0]
        while entry < space.spans[at, 1]:
            own = lists.weights[entry + np.uint64(1)]
            space.overlaps[lists.rows[entry]] += _gain(lists, own, weight)
            entry += np.uint64(2)
    return n_entries, n_common, most


@inlined
def _take_met(lists: Lists, n_terms: int, space: Workspace) -> int:
    """Move the overlaps that are not zero to the list of rows met, and give their number."""
    count = np.uint64(0)
    for at in range(n_terms):
        entry = space.spans[at, 0]
        while entry < space.spans[at, 1]:
            row = lists.rows[entry]
            overlap, space.overlaps[row] = space.overlaps[row], 0.0
            space.met_rows[count], space.met_overlaps[count] = row, overlap
            count, entry = count + np.uint64(overlap > 0), entry + np.uint64(2)
    return int(np.int64(count))


@inlined
def _met_with(space: Workspace, first: int, n_met: int, least: float) -> int:
    """Give a bit for each of a run of the rows met whose overlap is `least` or more."""
    passed = row_bits(load(space.met_overlaps, first, RUN_ROWS) >= least)[0]
    return int(passed & first_bits(n_met - first))


@inlined
def _likeliest_met(
    lists: Lists, n_met: int, query: int, size: float, likeliest: Collector, space: Workspace
) -> None:
    slope, floor = needed(lists, likeliest.worst_distances[query], size, 0.0)
    for first in range(0, n_met if likeliest.k else 0, RUN_ROWS):
        passed = _met_with(space, first, n_met, slope * lists.smallest_size + floor)
        while passed:
            at = first + lowest_bit(passed)
            passed &= passed - 1
            row, overlap = int(np.int64(space.met_rows[at])), space.met_overlaps[at]
            own_size = lists.sizes[row] if slope else 0.0
            if overlap >= slope * own_size + floor:
                likeliest.add(query, estimate(lists, overlap, size + own_size), row)
                slope, floor = needed(lists, likeliest.worst_distances[query], size, 0.0)


@inlined
def _enough(lists: Lists, first: int, overlaps: Lanes, slope: float, floor: float) -> int:
    """Give a bit for each row of a run whose overlap is at least what `needed` asks."""
    if slope:
        return row_bits(load(lists.sizes, first, RUN_ROWS) * slope + floor <= overlaps)[0]
    return row_bits(overlaps >= floor)[0]


@inlined
def _likeliest_of_all(
    lists: Lists, n_common: int, query: int, size: float, likeliest: Collector, space: Workspace
) -> None:
    """Complete all the overlaps, and collect the rows that they suggest are nearest."""
    (slope, floor), codes = (
        needed(lists, likeliest.worst_distances[query], size, 0.0),
        lists.common.codes,
    )
    for first in range(0, lists.sizes.shape[0], RUN_ROWS):
        overlaps = load(space.overlaps, first, RUN_ROWS)
        for at in range(n_common):
            slot = space.common_slots[at]
            own = convert(load(codes, slot * codes.shape[1] + first, RUN_ROWS), np.float32)
            step, weight = lists.common.steps[slot], space.common_weights[at]
            if lists.kind == MANHATTAN:
                overlaps = overlaps + minimum(own * step, weight)
            else:
                overlaps = overlaps + own * (step * weight)
        store(space.overlaps, first, overlaps)
        passed = _enough(lists, first, overlaps, slope, floor) if likeliest.k else 0
        passed = passed & row_bits(overlaps > 0.0)[0] if passed else 0
        while passed:
            row = first + lowest_bit(passed)
            passed &= passed - 1
            distance = estimate(lists, space.overlaps[row], size + lists.sizes[row])
            likeliest.add(query, distance, row)
            slope, floor = needed(lists, likeliest.worst_distances[query], size, 0.0)


@inlined
def _offer_likeliest(
    metric: Metric,
    rows: Sparse,
    queries: Sparse,
    query: int,
    likeliest: Collector,
    collector: Collector,
    space: Workspace,
) -> None:
    for place in range(likeliest.k):
        row = likeliest.rows[query, place]
        if row != NO_ROW:
            for line in range(3):
                prefetch(rows.values, 8 * rows.starts[row] + line * CACHE_LINE)
                prefetch(rows.columns, 4 * rows.starts[row] + line // 2 * CACHE_LINE)
    for place in range(likeliest.k):
        row = likeliest.rows[query, place]
        if row != NO_ROW and space.overlaps[row] == space.overlaps[row]:
            space.overlaps[row] = np.nan
            collector.add(query, measure_pair(metric, rows, row, queries, query, space.lines), row)


@inlined
def _completed(lists: Lists, n_common: int, row: int, overlap: float, space: Workspace) -> float:
    for at in range(n_common):
        slot = space.common_slots[at]
        own = np.float32(lists.common.codes[slot, row]) * lists.common.steps[slot]
        overlap += _gain(lists, own, space.common_weights[at])
    return overlap


@inlined
def _offer_all(
    metric: Metric,
    lists: Lists,
    rows: Sparse,
    queries: Sparse,
    query: int,
    size: float,
    margin: float,
    collector: Collector,
    space: Workspace,
) -> None:
    """Measure every row whose complete overlap may be enough, and clear the overlaps."""
    n_rows, (slope, floor) = (
        rows.starts.shape[0] - 1,
        needed(lists, collector.worst_distances[query], size, margin),
    )
    # A row that shares no term is at 1 or more, but two empty sets are equal.
    strangers_are_far = lists.kind == COSINE or (lists.kind == JACCARD and size > 0)
    for sharing in range(1, -1, -1):  # Rows with a shared term usually rule the others out.
        for first in range(0, n_rows, RUN_ROWS):
            overlaps = load(space.overlaps, first, RUN_ROWS)
            passed = _enough(lists, first, overlaps, slope, floor) & first_bits(n_rows - first)
            if sharing:
                store(space.overlaps, first, filled(np.float32(0), 1, RUN_ROWS))
                space.strangers[first // RUN_ROWS] = (
                    passed & row_bits(overlaps == 0.0)[0] if passed else 0
                )
            strangers = space.strangers[first // RUN_ROWS]
            passed &= ~strangers if sharing else strangers
            if passed and not sharing and strangers_are_far:
                passed &= collector.wanted(query, 1.0, first)
            while passed:
                row = first + lowest_bit(passed)
                passed &= passed - 1
                distance = measure_pair(metric, rows, row, queries, query, space.lines)
                collector.add(query, distance, row)
                slope, floor = needed(lists, collector.worst_distances[query], size, margin)
        if slope * lists.smallest_size + floor > 0:
            break


@kernel
def scan(
    metric: Metric,
    lists: Lists,
    rows: Sparse,
    queries: Sparse,
    weighed: Weighed,
    likeliest: Collector,
    collector: Collector,
    space: Workspace,
) -> None:
    """Fill `collector`. `likeliest` admits the same rows, but reports their positions."""
    n_rows, n_queries = rows.starts.shape[0] - 1, queries.starts.shape[0] - 1
    for query in range(n_queries):
        start, stop, size = queries.starts[query], queries.starts[query + 1], weighed.sizes[query]
        for at in range(stop, queries.starts[minimum(query + 2, n_queries)]):
            prefetch(lists.starts, 8 * np.int64(weighed.terms[at]))
        n_entries, n_common, most = _add_listed(lists, weighed, start, stop, space)
        margin, is_settled = 2 * (stop - start + 16) * FLOAT32.unit, False
        if n_entries * ROWS_FOR_AN_ENTRY <= n_rows:
            n_met = _take_met(lists, stop - start, space)
            _likeliest_met(lists, n_met, query, size, likeliest, space)
            _offer_likeliest(metric, rows, queries, query, likeliest, collector, space)
            slope, floor = needed(lists, collector.worst_distances[query], size, margin)
            is_settled = most < slope * lists.smallest_size + floor
            for first in range(0, n_met if is_settled else 0, RUN_ROWS):
                passed = _met_with(space, first, n_met, slope * lists.smallest_size + floor - most)
                while passed:
                    at = first + lowest_bit(passed)
                    passed &= passed - 1
                    row, overlap = int(np.int64(space.met_rows[at])), space.met_overlaps[at]
                    least = slope * lists.sizes[row] + floor if slope else floor
                    is_due = overlap + most >= least and space.overlaps[row] == 0
                    if is_due and _completed(lists, n_common, row, overlap, space) >= least:
                        distance = measure_pair(metric, rows, row, queries, query, space.lines)
                        collector.add(query, distance, row)
                        slope, floor = needed(lists, collector.worst_distances[query], size, margin)
            for at in range(0 if is_settled else n_met):
                space.overlaps[space.met_rows[at]] += space.met_overlaps[at]
        if is_settled:
            for place in range(likeliest.k):
                space.overlaps[minimum(likeliest.rows[query, place], n_rows - 1)] = 0.0
        else:
            _likeliest_of_all(lists, n_common, query, size, likeliest, space)
            _offer_likeliest(metric, rows, queries, query, likeliest, collector, space)
            _offer_all(metric, lists, rows, queries, query, size, margin, collector, space)
