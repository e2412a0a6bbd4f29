"""Searching under the `allow` and `tags` of a call, each query by the way that suits its filter."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import Floats, Ids, Positions
from nearkin.algorithms.collector import NO_ROW
from nearkin.index.core.duplicates import concatenated_ranges
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.filters.per_query import QueryFilters, nearest_each
from nearkin.index.filters.shared import Filter
from nearkin.index.labels import Tags

_MIN_SHARING_QUERIES = 16
_MAX_LISTED_PAIRS = 1024  # Of a tag's rows and its queries; more are worth a filter.
_FEW_TAGS = 8


class Plan(NamedTuple):
    """The queries of a call by filter: those that share one, and the others."""

    n_queries: int
    shared: list[tuple[Positions, Filter]]
    own: QueryFilters | None = None
    own_positions: Positions = np.empty(0, np.intp)

    def counts(self) -> Ids:
        """Give the number of rows that each query may find."""
        counts = np.zeros(self.n_queries, np.int64) if self.own is None else self.own.counts.copy()
        for positions, shared in self.shared:
            counts[positions] = shared.n_rows
        return counts

    def nearest(self, index: FrozenIndex, queries: Any, k: int) -> tuple[Floats, Ids]:
        """Give each query's k nearest allowed rows, padded with `NO_ROW`."""
        if self.own is None:
            shape = self.n_queries, k
            distances, ids = np.full(shape, np.inf), np.full(shape, NO_ROW)
        else:
            distances, ids = nearest_each(index, queries, k, self.own, self.own_positions)
        for positions, shared in self.shared:
            if count := min(k, shared.n_rows):
                found = shared.nearest(queries[positions], count)
                distances[positions, :count], ids[positions, :count] = found
        return distances, ids

    def indexes(self, index: FrozenIndex) -> Iterator[tuple[Positions, FrozenIndex]]:
        """Yield the positions of some queries, and an index of the rows that they may find."""
        for positions, shared in self.shared:
            yield positions, shared.allowed_rows(len(positions))
        for query in self.own_positions.tolist():
            assert self.own is not None
            yield np.array([query]), index.restricted(self.own.ids_of(query)).exactly()


def plan_for_matrix(index: FrozenIndex, filters: QueryFilters) -> Plan:
    """Let the queries whose rows of the matrix are equal share a filter, if they are many."""
    counts = filters.counts
    values, n_alike = np.unique(counts, return_counts=True)
    by_content = defaultdict(list)
    for query in np.flatnonzero(np.isin(counts, values[n_alike >= _MIN_SHARING_QUERIES])).tolist():
        is_sparse = sparse.issparse(filters.matrix)
        row = filters.ids_of(query) if is_sparse else np.packbits(filters.matrix[query])
        by_content[row.tobytes()].append(query)
    is_own = np.ones(len(counts), bool)
    shared = []
    for positions in by_content.values():
        if len(positions) >= _MIN_SHARING_QUERIES:
            shared.append((np.array(positions), Filter(index, filters.ids_of(positions[0]))))
            is_own[positions] = False
    return Plan(len(counts), shared, filters, np.flatnonzero(is_own))


def plan_for_tags(index: FrozenIndex, tags: Tags, codes: Ids, allowed: Ids | None) -> Plan:
    """Give each tag's queries its filter, narrowed to any `allowed` ids; list small tags' rows."""
    distinct, tag_numbers, n_queries = np.unique(codes, return_inverse=True, return_counts=True)
    by_tag = np.split(np.argsort(tag_numbers, kind="stable"), np.cumsum(n_queries)[:-1])
    cached = tags.filters if allowed is None else {}
    is_new = np.array([code not in cached for code in distinct.tolist()], bool)
    shared = [(by_tag[tag], cached[int(distinct[tag])]) for tag in np.flatnonzero(~is_new)]
    (new,) = np.nonzero(is_new)
    if not len(new):
        return Plan(len(codes), shared)

    starts, ids = tags.members(index, distinct[new])
    if allowed is not None:
        is_allowed = np.isin(ids, allowed)
        starts, ids = np.append(0, np.cumsum(is_allowed))[starts], ids[is_allowed]
    sizes = np.diff(starts)
    is_listed = (sizes * n_queries[new] <= _MAX_LISTED_PAIRS) & (len(new) > _FEW_TAGS)
    for at in np.flatnonzero(~is_listed).tolist():
        own, code = ids[starts[at] : starts[at + 1]].copy(), int(distinct[new[at]])
        made = tags.new_filter(index, code, own) if allowed is None else Filter(index, own)
        shared.append((by_tag[new[at]], made))
    if not is_listed.any():
        return Plan(len(codes), shared)

    runs = np.full(len(distinct), -1)
    runs[new[is_listed]] = np.flatnonzero(is_listed)
    runs = runs[tag_numbers]
    counts = np.where(runs >= 0, sizes[runs], 0)
    columns = ids[concatenated_ranges(starts[runs], counts)]
    matrix = sparse.csr_array(
        (np.ones(len(columns), bool), columns, np.append(0, np.cumsum(counts))),
        (len(codes), index.next_id),
    )
    listed = QueryFilters(index, matrix, is_all_live=True)
    return Plan(len(codes), shared, listed, np.flatnonzero(runs >= 0))
