"""The k nearest rows of a snapshot, with its duplicate sets expanded into their rows."""

from nearkin._utils.arrays import CheckedRows, Floats, Ids
from nearkin._utils.progress import as_job
from nearkin.algorithms.base import Block, SearchRequest, run_query_blocks
from nearkin.algorithms.batches import BATCH_RESULTS
from nearkin.algorithms.collector import Collector
from nearkin.index.core.duplicates import add_members
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.validation import check_enough_distances


@as_job("Searching")
def nearest(
    snapshot: Snapshot, queries: CheckedRows, k: int, bounds: Floats | None = None
) -> tuple[Floats, Ids]:
    """Give the distances and ids of each query's k nearest rows, sorted by both."""
    request = SearchRequest(min(k, snapshot.n_distinct), bounds=bounds)
    distinct = snapshot.find(queries, request)
    if snapshot.config.is_precomputed:
        check_enough_distances(distinct.rows, k)
    sets = snapshot.duplicate_sets
    if sets is None:
        return distinct.distances, distinct.rows

    # The k nearest sets hold the k nearest rows: any other row follows all k representatives.
    def expand(block: Block, collector: Collector) -> None:
        own = distinct.distances[block], distinct.rows[block]
        add_members(*own, sets, collector, len(collector.rows))

    size = max(1, BATCH_RESULTS // (32 * k))
    n_jobs = snapshot.config.params.n_jobs
    found = run_query_blocks(expand, queries.shape[0], SearchRequest(k), size, size, n_jobs)
    return found.distances, found.rows


def without_own_rows(distances: Floats, ids: Ids, own_ids: Ids) -> tuple[Floats, Ids]:
    """Drop one result of each query: its own row if it found that, and otherwise the last."""
    is_other = ids != own_ids[:, None]
    is_other[is_other.all(axis=1), -1] = False
    shape = len(ids), ids.shape[1] - 1
    return distances[is_other].reshape(shape), ids[is_other].reshape(shape)
