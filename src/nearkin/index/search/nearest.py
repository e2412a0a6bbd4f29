"""The k nearest rows of a snapshot, with its groups of identical rows spelled out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.progress import as_job
from nearkin.algorithms.base import Block, SearchRequest, run_query_blocks
from nearkin.algorithms.batches import BATCH_RESULTS
from nearkin.algorithms.collector import Collector
from nearkin.index.core.duplicates import add_members
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.validation import check_enough_distances


@as_job("Searching")
def nearest(
    snapshot: Snapshot,
    queries: NDArray[Any],
    k: int,
    bounds: NDArray[np.float64] | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Give the distances and ids of each query's k nearest rows, sorted by both."""
    request = SearchRequest(min(k, snapshot.n_distinct), bounds=bounds)
    distinct = snapshot.find(queries, request)
    if snapshot.config.is_precomputed:
        check_enough_distances(distinct.rows, k)
    groups = snapshot.duplicate_sets
    if groups is None:
        return distinct.distances, distinct.rows

    # A row outside the k nearest groups comes after each of their representatives.
    def expand(block: Block, collector: Collector) -> None:
        own = distinct.distances[block], distinct.rows[block]
        add_members(*own, groups, collector, len(collector.rows))

    size = max(1, BATCH_RESULTS // (32 * k))
    n_jobs = snapshot.config.params.n_jobs
    found = run_query_blocks(expand, queries.shape[0], SearchRequest(k), size, size, n_jobs)
    return found.distances, found.rows
