"""Searching in consecutive batches, which bounds the memory of intermediate results."""

from collections.abc import Callable, Iterator

import numpy as np

from nearkin._utils.arrays import CheckedRows, Positions
from nearkin._utils.threads import blocks
from nearkin.algorithms.base import SearchRequest, SearchResult
from nearkin.algorithms.rows import pick_rows

# Work on results goes in batches of about this many.
BATCH_RESULTS = 1 << 20

_FIRST_BATCH = 256  # A small first batch shows what capacity the others need.
# A result with more padding than this is cut into tables of these widths, each the narrowest that
# its queries fit. The `one_off` benchmark times predictions from such tables.
_MAX_PADDING = 1 << 15
_WIDTHS = np.ceil(1.4 ** np.arange(6, 100)).astype(np.int64)


Find = Callable[[CheckedRows, SearchRequest], SearchResult]


def find_in_batches(
    find: Find, queries: CheckedRows, request: SearchRequest, size: int
) -> SearchResult:
    """Answer `request` by calling `find` on up to `size` queries at a time."""
    n_queries = queries.shape[0]
    if 0 < n_queries <= size:
        return find(queries, request)
    result = SearchResult.empty(n_queries, request.capacity)
    for batch in blocks(n_queries, max(1, size)):
        result.fill(batch, find(queries[batch], request.part(batch)))
    return result


def _narrowed(
    positions: Positions, result: SearchResult
) -> Iterator[tuple[Positions, SearchResult]]:
    """Yield the queries whose rows all fitted, in tables that are not much wider than they need."""
    capacity = result.rows.shape[1]
    fits = result.counts <= capacity
    if result.rows.size - result.counts.sum(where=fits) <= _MAX_PADDING:
        if fits.all():
            yield positions, result
        elif fits.any():
            yield positions[fits], result.part(fits)
        return
    widths = np.where(fits, np.minimum(_WIDTHS[_WIDTHS.searchsorted(result.counts)], capacity), 0)
    for width in np.unique(widths[fits]).tolist():
        (some,) = np.nonzero(widths == width)
        narrow = result._replace(distances=result.distances[:, :width], rows=result.rows[:, :width])
        yield positions[some], narrow.part(some)


def radius_batches(
    find: Find, n_rows: int, queries: CheckedRows, request: SearchRequest
) -> Iterator[tuple[Positions, SearchResult]]:
    """Yield each query once, in batches, with every row that is within its radius.

    The first batch has the request's capacity for each query, and later ones what the last batch
    needed. A query that finds more rows than that is searched again, with a capacity that fits
    them.
    """

    def run(positions: Positions, capacity: int) -> SearchResult:
        some = queries if len(positions) == n_queries else pick_rows(queries, positions)
        return find(some, request.part(positions)._replace(capacity=min(capacity, n_rows)))

    n_queries = queries.shape[0]
    expected = request.capacity
    done = 0
    size = n_queries if n_queries <= 4 * _FIRST_BATCH else _FIRST_BATCH
    size = min(size, max(1, BATCH_RESULTS // expected))
    while done < n_queries:
        positions = np.arange(done, min(done + size, n_queries))
        result = run(positions, expected)
        yield from _narrowed(positions, result)
        fits = result.counts <= expected
        # Round up to powers of two, so that few searches serve all the queries that overflowed.
        capacities = 1 << np.frexp(result.counts[~fits] - 1)[1].astype(np.int64)
        for capacity in sorted(set(capacities.tolist())):
            overflowed = positions[~fits][capacities == capacity]
            for batch in blocks(len(overflowed), max(1, BATCH_RESULTS // capacity)):
                yield from _narrowed(overflowed[batch], run(overflowed[batch], capacity))
        done += len(positions)
        if done < n_queries:
            expected = 8 + int(1.25 * np.percentile(result.counts, 90))
            size = max(1, BATCH_RESULTS // expected)
