"""Radius searches in batches, whose memory is bounded although their results are not."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import blocks
from nearkin.algorithms.base import SearchRequest, SearchResult

# Work on results goes in batches of about this many.
BATCH_RESULTS = 1 << 20

_FIRST_BATCH = 1024


def radius_batches(
    find: Callable[[Any, SearchRequest], SearchResult],
    n_rows: int,
    queries: Any,
    request: SearchRequest,
) -> Iterator[tuple[NDArray[np.intp], SearchResult]]:
    """Yield each query once, in batches, with everything that is within its radius.

    Room is made for the request's capacity, and then for what earlier batches needed. A query that
    finds more is run again, with room for its count.
    """

    def run(positions: NDArray[np.intp], capacity: int) -> SearchResult:
        return find(
            queries[positions], request.part(positions)._replace(capacity=min(capacity, n_rows))
        )

    n_queries = queries.shape[0]
    expected = request.capacity
    done = 0
    size = min(_FIRST_BATCH, max(1, BATCH_RESULTS // expected))
    while done < n_queries:
        positions = np.arange(done, min(done + size, n_queries))
        result = run(positions, expected)
        fits = result.counts <= expected
        if fits.any():
            yield positions[fits], result if fits.all() else result.part(fits)
        capacities = 1 << np.frexp(result.counts[~fits] - 1)[1].astype(np.int64)
        for capacity in np.unique(capacities).tolist():
            crowded = positions[~fits][capacities == capacity]
            for batch in blocks(len(crowded), max(1, BATCH_RESULTS // capacity)):
                yield crowded[batch], run(crowded[batch], capacity)
        done += len(positions)
        if done < n_queries:
            expected = 8 + int(1.25 * np.percentile(result.counts, 90))
            size = max(1, BATCH_RESULTS // expected)
