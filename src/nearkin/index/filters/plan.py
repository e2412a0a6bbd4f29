"""Filters that differ between the queries of a call, and which of those queries share one."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, Floats, Ids, Positions
from nearkin._utils.progress import job
from nearkin._utils.threads import cached_property
from nearkin.algorithms.collector import NO_ROW
from nearkin.index.core.duplicates import concatenated_ranges
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.filters.base import (
    Filter,
    FilteredNeighborhoods,
    NoFilter,
    padding,
    queries_by_k,
    too_few_rows,
)
from nearkin.index.filters.per_query import AllowMatrix, nearest_each
from nearkin.index.filters.shared import SharedFilter
from nearkin.index.labels.labeled import Tags
from nearkin.index.search.radius import RadiusResult
from nearkin.index.search.ties import Neighborhoods, has_open_tie

# The `applications` benchmarks bear on these three.
_MIN_SHARING_QUERIES = 16  # Fewer queries with equal rows of a matrix do not repay a mask.
# Where a call has more than a few tags that have no filter yet, a tag with at most so many pairs of
# a row and a query gets none: measuring those pairs is cheaper.
_FEW_TAGS, _MAX_LISTED_PAIRS = 8, 1024
_SPARE_ROWS = 16  # Found beyond the k-th, so that few ties need a second search.


@dataclass(frozen=True, eq=False)
class FilterPlan(Filter):
    """The queries of one call, split into those that share a filter and those with their own."""

    index: FrozenIndex
    n_queries: int
    shared: list[tuple[Positions, SharedFilter]]
    matrix: AllowMatrix | None = None  # It has a row for every query, and serves those in no list.

    @cached_property
    def _which_shared(self) -> Positions:
        """For each query, the position of its filter in `shared`, or -1."""
        which = np.full(self.n_queries, -1)
        for at, (positions, _) in enumerate(self.shared):
            which[positions] = at
        return which

    def _alone(self, query: int) -> NoFilter:
        """Give an exact search of the rows that one query may find."""
        at = self._which_shared[query]
        ids = self.matrix.ids_of(query) if self.matrix and at < 0 else self.shared[at][1].ids
        return NoFilter(self.index.restricted(ids).exactly())

    def counts(self, n_queries: int) -> Ids:
        counts = self.matrix.counts.copy() if self.matrix else np.zeros(n_queries, np.int64)
        for positions, shared in self.shared:
            counts[positions] = shared.n_rows
        return counts

    def check_enough_rows(self, k: int) -> None:
        counts = self.counts(self.n_queries)
        if len(counts) and int(counts.min()) < k:
            raise too_few_rows(k, counts.min(), f"allowed for query {counts.argmin()}")

    def _nearest(self, queries: CheckedRows, k: int) -> tuple[Floats, Ids]:
        if self.matrix is None:
            distances, ids = padding(self.n_queries, k)
        else:
            unshared = np.flatnonzero(self._which_shared < 0)
            distances, ids = nearest_each(self.index, queries, k, self.matrix, unshared)
        for positions, shared in self.shared:
            distances[positions], ids[positions] = shared.nearest(queries[positions], k)
        return distances, ids

    def _uniform_filters(self) -> Iterator[tuple[Positions, Filter]]:
        """Yield every query once, in lists whose queries may all find the same rows."""
        yield from self.shared
        for query in np.flatnonzero(self._which_shared < 0).tolist():
            yield np.array([query]), self._alone(query)

    def within(self, queries: CheckedRows, radii: Floats) -> RadiusResult:
        parts = []
        with job("Searching"):
            for positions, uniform in self._uniform_filters():
                found = uniform.within(queries[positions], radii[positions])
                parts += [(positions[some], part) for some, part in found.parts()]
        return RadiusResult.of(self.n_queries, parts)

    def neighborhoods(
        self, queries: CheckedRows, k: int, own_ids: Ids | None = None
    ) -> Iterator[FilteredNeighborhoods]:
        distances, ids = self.nearest(queries, k + _SPARE_ROWS, own_ids)
        sizes = (ids != NO_ROW).astype(np.int64)
        counts = sizes.sum(axis=1)
        for capped_k, positions in queries_by_k(counts, k):
            kth_distances = distances[positions, capped_k - 1]
            is_tied = has_open_tie(distances[positions], ids[positions], kth_distances)
            for one in positions[is_tied, None]:
                own_id = None if own_ids is None else own_ids[one]
                for again in self._alone(one[0]).neighborhoods(queries[one], k, own_id):
                    yield again._replace(neighborhoods=again.neighborhoods._replace(queries=one))
            if len(done := positions[~is_tied]):
                tables = distances[done], ids[done], sizes[done], counts[done]
                found = Neighborhoods(done, *tables, np.full(len(done), np.inf))
                yield FilteredNeighborhoods(found.nearest(capped_k), capped_k, self.index)


def plan_for_matrix(index: FrozenIndex, allowed: AllowMatrix) -> FilterPlan:
    """Let the queries whose rows of the matrix are equal share a filter, if they are many."""
    counts = allowed.counts
    # Equal rows have equal counts, so only the rows with a common count are compared.
    values, n_alike = np.unique(counts, return_counts=True)
    candidates = np.flatnonzero(np.isin(counts, values[n_alike >= _MIN_SHARING_QUERIES]))
    is_sparse = sparse.issparse(allowed.matrix)
    by_content = defaultdict(list)
    for query in candidates.tolist():
        row = allowed.ids_of(query) if is_sparse else np.packbits(allowed.matrix[query])
        by_content[row.tobytes()].append(query)
    shared = [
        (np.array(positions), SharedFilter(index, allowed.ids_of(positions[0])))
        for positions in by_content.values()
        if len(positions) >= _MIN_SHARING_QUERIES
    ]
    return FilterPlan(index, len(counts), shared, allowed)


def plan_for_tags(index: FrozenIndex, tags: Tags, codes: Ids, allowed: Ids | None) -> FilterPlan:
    """Plan for queries that have a tag's code each, and may also be limited to `allowed` ids.

    The queries of a tag share its filter. The rows of many small tags go into one sparse matrix.
    """
    distinct, tag_of_query, n_queries = np.unique(codes, return_inverse=True, return_counts=True)
    by_tag = np.split(np.argsort(tag_of_query, kind="stable"), np.cumsum(n_queries)[:-1])
    cached = tags.filters if allowed is None else {}
    is_new = np.array([code not in cached for code in distinct.tolist()], bool)
    shared = [(by_tag[tag], cached[int(distinct[tag])]) for tag in np.flatnonzero(~is_new)]
    (new,) = np.nonzero(is_new)
    if not len(new):
        return FilterPlan(index, len(codes), shared)

    starts, ids = tags.members(index, distinct[new])
    if allowed is not None:
        is_allowed = np.isin(ids, allowed)
        starts, ids = np.append(0, np.cumsum(is_allowed))[starts], ids[is_allowed]
    sizes = np.diff(starts)
    is_listed = (sizes * n_queries[new] <= _MAX_LISTED_PAIRS) & (len(new) > _FEW_TAGS)
    for at in np.flatnonzero(~is_listed).tolist():
        own, code = ids[starts[at] : starts[at + 1]].copy(), int(distinct[new[at]])
        made = tags.filter_of(code, index, own) if allowed is None else SharedFilter(index, own)
        shared.append((by_tag[new[at]], made))
    if not is_listed.any():
        return FilterPlan(index, len(codes), shared)

    run_of_tag = np.full(len(distinct), -1)  # Which run of `ids` a tag has, if it is listed.
    run_of_tag[new[is_listed]] = np.flatnonzero(is_listed)
    runs = run_of_tag[tag_of_query]
    counts = np.where(runs >= 0, sizes[runs], 0)
    columns = ids[concatenated_ranges(starts[runs], counts)]
    matrix = sparse.csr_array(
        (np.ones(len(columns), bool), columns, np.append(0, np.cumsum(counts))),
        (len(codes), index.next_id),
    )
    return FilterPlan(index, len(codes), shared, AllowMatrix(index, matrix, is_all_live=True))
