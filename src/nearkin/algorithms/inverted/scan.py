"""Searching the posting lists, a term at a time.

A query accumulates an upper bound of the rows' overlaps in float32. The k rows that look best, the
*seeds*, are measured, which gives a worst distance; then so is every row that may be within it.

As in MaxScore, the common terms are non-essential when the sum of their largest weights cannot
bring a row within that distance. Then only the rows *touched* by the query's posting lists are ever
looked at.

Each metric follows from two rows' *sizes*, and an *overlap* that only shared terms add to.

metric     size               overlap             distance
cosine     unused             dot product         1 - overlap
Euclidean  sum of squares     dot product         sqrt(sizes - 2 overlap)
Manhattan  sum of weights     sum of minima       sizes - 2 overlap
Jaccard    number of terms    terms in common     1 - overlap / (sizes - overlap)
product    0, or see below    dot product         -overlap

Under the inner product, a query has the size 1 if its weights are so large that some may have been
cut. Its overlaps then bound nothing.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.algorithms.inverted.postings import RUN_ROWS, PostingLists
from nearkin.algorithms.inverted.terms import (
    COSINE,
    EUCLIDEAN,
    INNER_PRODUCT,
    JACCARD,
    MANHATTAN,
    MIN_WEIGHT,
    NO_TERM,
    TermWeights,
)
from nearkin.algorithms.sparse_rows import (
    AlignedValues,
    CSRRows,
    PaddedRow,
    measure_sparse_pair,
    pad_row,
    shared_product,
)
from nearkin.metrics.base import FLOAT32, Metric
from nearkin.metrics.cosine import are_safe_squares, cosine_from_sums
from nearkin.simd.across import first_bits, lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.lanes import Lanes, convert, filled, maximum, minimum
from nearkin.simd.loads import load, prefetch, store

# With fewer rows than this for each posting read, a pass over all the rows is quicker.
MIN_ROWS_PER_POSTING = 6
_MIN_OVERLAP = MIN_WEIGHT**2  # Of two rows that share a term.


@inlined
def min_overlap(
    postings: PostingLists, distance: float, size: float, margin: float
) -> tuple[float, float]:
    """Give the overlap that a row needs to be within `distance` of a query of `size`.

    It is ``slope * the row's size + intercept``, less a relative `margin` for rounding.
    """
    if postings.kind == COSINE:
        return 0.0, (1.0 - distance) - margin
    if postings.kind == JACCARD:
        share = maximum((1.0 - distance) / (2.0 - minimum(distance, 1.0)) - margin, 0.0)
        return share, share * size
    if postings.kind == INNER_PRODUCT:
        product = -np.inf if size else -distance * postings.scale * postings.scale
        return 0.0, minimum(product, product * (1.0 - margin))
    norm_bound = distance * postings.scale * (1.0 + margin) + MIN_WEIGHT
    half = 0.5 * (1.0 - margin)
    sum_bound = norm_bound * norm_bound if postings.kind == EUCLIDEAN else norm_bound
    return half, half * size - 0.5 * sum_bound


@inlined
def distance_from_overlap(postings: PostingLists, overlap: float, sizes: float) -> float:
    """Give the distance that an overlap suggests, for two rows whose sizes add up to `sizes`."""
    if postings.kind == COSINE:
        return 1.0 - overlap
    if postings.kind == JACCARD:
        return 1.0 - overlap / (sizes - overlap)
    if postings.kind == INNER_PRODUCT:
        return -overlap / postings.scale / postings.scale
    rest = maximum(sizes - 2.0 * overlap, 0.0)
    return (math.sqrt(rest) if postings.kind == EUCLIDEAN else rest) / postings.scale


class Workspace(NamedTuple):
    """Scratch space for a block of queries."""

    overlaps: Floats32  # All zero between queries; NaN marks a row that has been measured.
    no_overlap_rows: NDArray[np.int64]  # A bit for each row that shares no term with the query.
    touched_rows: NDArray[np.uint32]  # The rows on the query's lists,
    touched_overlaps: Floats32  # and what those lists add up to.
    spans: NDArray[np.uint64]  # Where each of those lists starts and stops, in `PostingLists.rows`.
    common_slots: NDArray[np.int64]
    common_weights: Floats32
    aligned: AlignedValues
    query: PaddedRow  # The query at hand.
    has_negative_rows: bool  # A negative value is another term than a positive one of its column.


@inlined
def _term_overlap(postings: PostingLists, row_weight: Lanes, weight: float) -> Lanes:
    return minimum(row_weight, weight) if postings.kind == MANHATTAN else row_weight * weight


@inlined
def _accumulate_postings(
    postings: PostingLists, term_weights: TermWeights, start: int, stop: int, workspace: Workspace
) -> tuple[int, int, float]:
    """Add a query's posting lists to the overlaps, and note its common terms.

    Give the numbers of postings and of common terms, and the most that the common terms' codes add
    to any row.
    """
    common = postings.common
    n_postings = 0
    n_common = 0
    common_bound = 0.0
    for at in range(start, stop):
        term = term_weights.terms[at]
        first = 0
        size = 0
        if term != NO_TERM:
            first = postings.starts[term]
            size = postings.starts[term + 1] - postings.starts[term]
        if size >= common.min_rows:
            slot, weight = common.slots[term], term_weights.weights[at]
            workspace.common_slots[n_common], workspace.common_weights[n_common] = slot, weight
            size = common.n_heavy[slot]
            n_common = n_common + 1
            common_bound += _term_overlap(postings, common.max_weights[slot], weight)
        workspace.spans[at - start, 0] = 2 * first
        workspace.spans[at - start, 1] = 2 * (first + size)
        for line in range(3):
            prefetch(postings.rows, 8 * first + line * CACHE_LINE)
        n_postings += size
    for at in range(stop - start):
        weight = term_weights.weights[start + at]
        entry, end = workspace.spans[at, 0], workspace.spans[at, 1]
        while entry < end:
            row_weight = postings.weights[entry + np.uint64(1)]
            workspace.overlaps[postings.rows[entry]] += _term_overlap(postings, row_weight, weight)
            entry += np.uint64(2)
    return n_postings, n_common, common_bound


@inlined
def _gather_touched(
    postings: PostingLists, n_terms: int, n_postings: int, workspace: Workspace
) -> int:
    """Move the overlaps to the list of touched rows, and give its length.

    A row that is on several lists is listed again, with an overlap of 0. Leaving it out would make
    each store's address wait for the last load.
    """
    count = np.uint64(0)
    for takes_long in range(2):  # The best seeds are on short lists, so those come first.
        for at in range(n_terms):
            entry, end = workspace.spans[at, 0], workspace.spans[at, 1]
            is_long = np.int64(end - entry) * n_terms > n_postings  # Over half the mean length.
            if is_long != takes_long:
                continue
            while entry < end:
                row = postings.rows[entry]
                overlap, workspace.overlaps[row] = workspace.overlaps[row], 0.0
                workspace.touched_rows[count], workspace.touched_overlaps[count] = row, overlap
                count = count + np.uint64(1)
                entry = entry + np.uint64(2)
    return int(np.int64(count))


@inlined
def _touched_mask(workspace: Workspace, first: int, n_touched: int, required: float) -> int:
    """Give a bit for each of a run of touched rows whose overlap is `required` or more."""
    overlaps = load(workspace.touched_overlaps, first, RUN_ROWS)
    passed = row_bits(overlaps >= maximum(required, _MIN_OVERLAP))[0]
    return int(passed & first_bits(n_touched - first))


@inlined
def _seed_from_touched(
    postings: PostingLists,
    n_touched: int,
    query: int,
    size: float,
    seeds: Collector,
    workspace: Workspace,
) -> None:
    """Collect the touched rows that their partial overlaps suggest are nearest."""
    if seeds.k == 0:
        return
    slope, intercept = min_overlap(postings, seeds.worst_distances[query], size, 0.0)
    for first in range(0, n_touched, RUN_ROWS):
        passed = _touched_mask(
            workspace, first, n_touched, slope * postings.smallest_size + intercept
        )
        while passed:
            at = first + lowest_bit(passed)
            passed &= passed - 1
            row = int(np.int64(workspace.touched_rows[at]))
            overlap = workspace.touched_overlaps[at]
            row_size = postings.sizes[row] if slope else 0.0
            if overlap >= slope * row_size + intercept:
                seeds.add(query, distance_from_overlap(postings, overlap, size + row_size), row)
                slope, intercept = min_overlap(postings, seeds.worst_distances[query], size, 0.0)


@inlined
def _overlap_mask(
    postings: PostingLists, first: int, overlaps: Lanes, slope: float, intercept: float
) -> int:
    """Give a bit for each row of a run whose overlap is ``slope * size + intercept`` or more."""
    if slope:
        return row_bits(load(postings.sizes, first, RUN_ROWS) * slope + intercept <= overlaps)[0]
    return row_bits(overlaps >= intercept)[0]


@inlined
def _seed_from_all(
    postings: PostingLists,
    n_common: int,
    query: int,
    size: float,
    seeds: Collector,
    workspace: Workspace,
) -> None:
    """Add the common terms to all the overlaps, and collect the rows that look nearest."""
    slope, intercept = min_overlap(postings, seeds.worst_distances[query], size, 0.0)
    codes = postings.common.codes
    for first in range(0, postings.sizes.shape[0], RUN_ROWS):
        overlaps = load(workspace.overlaps, first, RUN_ROWS)
        for at in range(n_common):
            slot = workspace.common_slots[at]
            row_weight = convert(load(codes, slot * codes.shape[1] + first, RUN_ROWS), np.float32)
            step = postings.common.steps[slot]
            weight = workspace.common_weights[at]
            if postings.kind == MANHATTAN:
                overlaps = overlaps + minimum(row_weight * step, weight)
            else:
                overlaps = overlaps + row_weight * (step * weight)
        store(workspace.overlaps, first, overlaps)
        passed = _overlap_mask(postings, first, overlaps, slope, intercept) if seeds.k else 0
        if passed:
            passed &= row_bits(overlaps > 0.0)[0]
        while passed:
            row = first + lowest_bit(passed)
            passed &= passed - 1
            distance = distance_from_overlap(
                postings, workspace.overlaps[row], size + postings.sizes[row]
            )
            seeds.add(query, distance, row)
            slope, intercept = min_overlap(postings, seeds.worst_distances[query], size, 0.0)


@inlined
def _measure_row(
    metric: Metric,
    kind: int,
    rows: CSRRows,
    row: int,
    queries: CSRRows,
    query: int,
    workspace: Workspace,
) -> float:
    """Give a row's exact distance. Only a metric that is no product needs a merge of columns."""
    if kind in (COSINE, INNER_PRODUCT):
        product, square = shared_product(rows, row, workspace.query)
        if kind == INNER_PRODUCT:
            return 0.0 - product
        if are_safe_squares(square, workspace.query.square[0]):
            return cosine_from_sums(product, square, workspace.query.square[0])
    return measure_sparse_pair(metric, rows, row, queries, query, workspace.aligned)


@inlined
def _measure_seeds(
    metric: Metric,
    kind: int,
    rows: CSRRows,
    queries: CSRRows,
    query: int,
    seeds: Collector,
    collector: Collector,
    workspace: Workspace,
) -> None:
    """Measure the seeds that are not yet marked with NaN, and mark them."""
    for position in range(seeds.k):
        row = seeds.rows[query, position]
        if row != NO_ROW:
            for line in range(3):
                prefetch(rows.values, 8 * rows.starts[row] + line * CACHE_LINE)
                prefetch(rows.columns, 4 * rows.starts[row] + line // 2 * CACHE_LINE)
    for position in range(seeds.k):
        row = seeds.rows[query, position]
        if row != NO_ROW and workspace.overlaps[row] == workspace.overlaps[row]:
            workspace.overlaps[row] = np.nan
            distance = _measure_row(metric, kind, rows, row, queries, query, workspace)
            collector.add(query, distance, row)


@inlined
def _add_common_terms(
    postings: PostingLists, n_common: int, row: int, overlap: float, workspace: Workspace
) -> float:
    """Complete one row's overlap with the codes of the query's common terms."""
    for at in range(n_common):
        slot = workspace.common_slots[at]
        row_weight = np.float32(postings.common.codes[slot, row]) * postings.common.steps[slot]
        overlap += _term_overlap(postings, row_weight, workspace.common_weights[at])
    return overlap


@inlined
def _measure_touched(
    metric: Metric,
    postings: PostingLists,
    rows: CSRRows,
    queries: CSRRows,
    query: int,
    size: float,
    margin: float,
    n_touched: int,
    n_common: int,
    common_bound: float,
    collector: Collector,
    workspace: Workspace,
) -> None:
    """Measure every touched row whose overlap may be enough, once the common terms are added."""
    slope, intercept = min_overlap(postings, collector.worst_distances[query], size, margin)
    for first in range(0, n_touched, RUN_ROWS):
        min_partial = slope * postings.smallest_size + intercept - common_bound
        passed = _touched_mask(workspace, first, n_touched, min_partial)
        while passed:
            at = first + lowest_bit(passed)
            passed &= passed - 1
            row = int(np.int64(workspace.touched_rows[at]))
            overlap = workspace.touched_overlaps[at]
            required = slope * postings.sizes[row] + intercept if slope else intercept
            if (
                overlap + common_bound >= required
                and workspace.overlaps[row] == 0
                and _add_common_terms(postings, n_common, row, overlap, workspace) >= required
            ):
                distance = _measure_row(metric, postings.kind, rows, row, queries, query, workspace)
                collector.add(query, distance, row)
                worst_distance = collector.worst_distances[query]
                slope, intercept = min_overlap(postings, worst_distance, size, margin)


@inlined
def _measure_all(
    metric: Metric,
    postings: PostingLists,
    rows: CSRRows,
    queries: CSRRows,
    query: int,
    size: float,
    margin: float,
    collector: Collector,
    workspace: Workspace,
) -> None:
    """Measure every row whose complete overlap may be enough, and clear the overlaps."""
    n_rows = rows.starts.shape[0] - 1
    slope, intercept = min_overlap(postings, collector.worst_distances[query], size, margin)
    # Under cosine and Jaccard distance, a row that shares no term with the query is at 1 or more.
    # The exception is an empty query under Jaccard distance, which equals an empty row.
    # Under the inner product, such a row is at 0 or more.
    is_product = postings.kind == INNER_PRODUCT
    far = 0.0 if is_product else 1.0
    no_overlap_is_far = (
        is_product or postings.kind == COSINE or (postings.kind == JACCARD and size > 0)
    )
    no_overlap_rows_tie = no_overlap_is_far and not workspace.has_negative_rows
    for at in range(queries.starts[query], queries.starts[query + 1]):
        no_overlap_rows_tie &= queries.values[at] >= 0
    for has_overlap in range(1, -1, -1):  # Rows with a shared term usually rule the others out.
        for first in range(0, n_rows, RUN_ROWS):
            overlaps = load(workspace.overlaps, first, RUN_ROWS)
            passed = _overlap_mask(postings, first, overlaps, slope, intercept)
            passed &= first_bits(n_rows - first)
            if has_overlap:
                store(workspace.overlaps, first, filled(np.float32(0), 1, RUN_ROWS))
                workspace.no_overlap_rows[first // RUN_ROWS] = (
                    passed & row_bits(overlaps == 0.0)[0] if passed else 0
                )
            no_overlap_rows = workspace.no_overlap_rows[first // RUN_ROWS]
            passed &= ~no_overlap_rows if has_overlap else no_overlap_rows
            if passed and not has_overlap and no_overlap_is_far:
                passed &= collector.competitive_mask(query, far, first)
            while passed:
                row = first + lowest_bit(passed)
                passed &= passed - 1
                distance = far
                if has_overlap or not no_overlap_rows_tie:
                    distance = _measure_row(
                        metric, postings.kind, rows, row, queries, query, workspace
                    )
                collector.add(query, distance, row)
                if not has_overlap and no_overlap_is_far:  # This row may have filled the result.
                    passed &= collector.competitive_mask(query, far, first)
                slope, intercept = min_overlap(
                    postings, collector.worst_distances[query], size, margin
                )
        if slope * postings.smallest_size + intercept > 0:
            break


@kernel
def scan(
    metric: Metric,
    postings: PostingLists,
    rows: CSRRows,
    queries: CSRRows,
    term_weights: TermWeights,
    seeds: Collector,
    collector: Collector,
    workspace: Workspace,
    n_queries: int,
) -> None:
    """Fill `collector`. `seeds` allows the same rows, but reports their positions."""
    n_rows = rows.starts.shape[0] - 1
    for query in range(n_queries):
        start = queries.starts[query]
        stop = queries.starts[query + 1]
        size = term_weights.sizes[query]
        pad_row(queries, query, workspace.query)
        for at in range(stop, queries.starts[minimum(query + 2, n_queries)]):
            prefetch(postings.starts, 8 * np.int64(term_weights.terms[at]))
        n_postings, n_common, common_bound = _accumulate_postings(
            postings, term_weights, start, stop, workspace
        )
        margin = 2 * (stop - start + 16) * FLOAT32.unit
        is_pruned = False
        if n_postings * MIN_ROWS_PER_POSTING <= n_rows:
            n_touched = _gather_touched(postings, stop - start, n_postings, workspace)
            _seed_from_touched(postings, n_touched, query, size, seeds, workspace)
            _measure_seeds(metric, postings.kind, rows, queries, query, seeds, collector, workspace)
            slope, intercept = min_overlap(postings, collector.worst_distances[query], size, margin)
            is_pruned = common_bound < slope * postings.smallest_size + intercept
            if is_pruned:
                _measure_touched(
                    metric,
                    postings,
                    rows,
                    queries,
                    query,
                    size,
                    margin,
                    n_touched,
                    n_common,
                    common_bound,
                    collector,
                    workspace,
                )
            else:
                for at in range(n_touched):
                    workspace.overlaps[workspace.touched_rows[at]] += workspace.touched_overlaps[at]
        if is_pruned:  # Only the seeds' marks are left to clear.
            for position in range(seeds.k):
                workspace.overlaps[minimum(seeds.rows[query, position], n_rows - 1)] = 0.0
        else:
            _seed_from_all(postings, n_common, query, size, seeds, workspace)
            _measure_seeds(metric, postings.kind, rows, queries, query, seeds, collector, workspace)
            _measure_all(metric, postings, rows, queries, query, size, margin, collector, workspace)
