"""Searching the inverted lists.

Each metric here follows from a size of the query, a size of the row, and an *overlap* that only
their shared terms add to. A query adds up an upper bound of every row's overlap in float32. The k
rows that look best are measured, which gives a limit; then so is every row within that limit.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.kernels.across import first_bits, lowest_bit, row_bits
from nearkin.kernels.collector import NO_ROW, Collector
from nearkin.kernels.compiler import inlined, kernel
from nearkin.kernels.lanes import Lanes, convert, filled, maximum, minimum
from nearkin.kernels.memory import load, store
from nearkin.metrics.base import FLOAT32, Metric
from nearkin.search.inverted.lists import (
    COSINE,
    EUCLIDEAN,
    JACCARD,
    MANHATTAN,
    RUN_ROWS,
    SMALLEST_WEIGHT,
    Lists,
    Sparse,
    Weighed,
)
from nearkin.search.inverted.pairs import Lines, measure_pair


class Workspace(NamedTuple):
    """Scratch space for a block of queries."""

    overlaps: NDArray[np.float32]  # All zero between queries.
    strangers: NDArray[np.int64]  # A bit for each row that shares no term with the query.
    dense_slots: NDArray[np.int64]
    dense_weights: NDArray[np.float32]
    lines: Lines


@inlined
def _needed(lists: Lists, limit: float, size: float, margin: float) -> tuple[float, float]:
    """Give a and b such that a row within `limit` has an overlap of at least a * its size + b."""
    if lists.kind == COSINE:
        return 0.0, (1.0 - limit) - margin
    if lists.kind == JACCARD:
        share = maximum((1.0 - limit) / (2.0 - minimum(limit, 1.0)) - margin, 0.0)
        return share, share * size
    reach = limit * lists.scale * (1.0 + margin) + SMALLEST_WEIGHT
    half = 0.5 * (1.0 - margin)
    return half, half * size - 0.5 * (reach * reach if lists.kind == EUCLIDEAN else reach)


@inlined
def _estimate(lists: Lists, overlap: float, sizes: float) -> float:
    """Give the distance that an overlap suggests, for two rows whose sizes add up to `sizes`."""
    if lists.kind == COSINE:
        return 1.0 - overlap
    if lists.kind == JACCARD:
        return 1.0 - overlap / (sizes - overlap)
    rest = maximum(sizes - 2.0 * overlap, 0.0)
    return (math.sqrt(rest) if lists.kind == EUCLIDEAN else rest) / lists.scale


@inlined
def _enough(lists: Lists, first: int, overlaps: Lanes, slope: float, floor: float) -> int:
    """Give a bit for each row of a run whose overlap is at least what `_needed` asks."""
    if slope:
        return row_bits(load(lists.sizes, first, RUN_ROWS) * slope + floor <= overlaps)[0]
    return row_bits(overlaps >= floor)[0]


@inlined
def _add_rare_terms(lists: Lists, weighed: Weighed, start: int, stop: int, space: Workspace) -> int:
    """Add a query's rare terms to the overlaps, note its common ones, and give their number."""
    n_dense = 0
    for at in range(start, stop):
        term, weight = weighed.terms[at], weighed.weights[at]
        if term >= 0 and lists.dense_slots[term] >= 0:
            space.dense_slots[n_dense] = lists.dense_slots[term]
            space.dense_weights[n_dense] = weight
            n_dense += 1
        elif term >= 0:
            for entry in range(np.uint64(lists.starts[term]), np.uint64(lists.starts[term + 1])):
                other = lists.weights[entry]
                gain = minimum(other, weight) if lists.kind == MANHATTAN else other * weight
                space.overlaps[lists.rows[entry]] += gain
    return n_dense


@inlined
def _add_common_terms(lists: Lists, n_dense: int, first: int, space: Workspace) -> Lanes:
    """Complete the overlaps of a run of rows."""
    overlaps = load(space.overlaps, first, RUN_ROWS)
    for at in range(n_dense):
        slot, weight = space.dense_slots[at], space.dense_weights[at]
        codes = convert(
            load(lists.dense, slot * lists.dense.shape[1] + first, RUN_ROWS), np.float32
        )
        if lists.kind == MANHATTAN:
            overlaps = overlaps + minimum(codes * lists.dense_steps[slot], weight)
        else:
            overlaps = overlaps + codes * (lists.dense_steps[slot] * weight)
    store(space.overlaps, first, overlaps)
    return overlaps


@inlined
def _find_likeliest(
    lists: Lists, n_dense: int, query: int, size: float, likeliest: Collector, space: Workspace
) -> None:
    """Complete the overlaps, and collect the rows that they suggest are nearest."""
    slope, floor = _needed(lists, likeliest.limits[query], size, 0.0)
    for first in range(0, lists.sizes.shape[0], RUN_ROWS):
        overlaps = _add_common_terms(lists, n_dense, first, space)
        passed = _enough(lists, first, overlaps, slope, floor) if likeliest.k else 0
        passed = passed & row_bits(overlaps > 0.0)[0] if passed else 0
        while passed:
            row = first + lowest_bit(passed)
            passed &= passed - 1
            likeliest.offer(
                query, _estimate(lists, space.overlaps[row], size + lists.sizes[row]), row
            )
            slope, floor = _needed(lists, likeliest.limits[query], size, 0.0)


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
    n_rows = rows.starts.shape[0] - 1
    for query in range(queries.starts.shape[0] - 1):
        start, stop, size = queries.starts[query], queries.starts[query + 1], weighed.sizes[query]
        n_dense = _add_rare_terms(lists, weighed, start, stop, space)
        _find_likeliest(lists, n_dense, query, size, likeliest, space)
        reach = 0.0 if likeliest.k else np.inf
        for place in range(likeliest.k):
            row = likeliest.rows[query, place]
            distance = (
                np.inf
                if row == NO_ROW
                else measure_pair(metric, rows, row, queries, query, space.lines)
            )
            reach = maximum(reach, distance)

        margin = 2 * (stop - start + 16) * FLOAT32.unit
        slope, floor = _needed(lists, minimum(reach, collector.limits[query]), size, margin)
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
                    collector.offer(
                        query, measure_pair(metric, rows, row, queries, query, space.lines), row
                    )
                    limit = minimum(reach, collector.limits[query])
                    slope, floor = _needed(lists, limit, size, margin)
            if slope * lists.smallest_size + floor > 0:
                break
