"""The candidates of each query: the rows that are worth measuring by the evidence distance.

In small tables, every row is a candidate. Otherwise the candidates are the rows whose *bags*, the
TF-IDF vectors of all their cells, are nearest by cosine distance.

The time of that search grows with the product of the two tables' rows. In large tables, a query
therefore keeps only its rarest terms, until their posting lists add up to a *budget*. This is a
form of prefix filtering (Chaudhuri et al., 2006). The rows that those terms find are then ranked by
their whole bags. The budget is calibrated on a random sample of the queries.
"""

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import Floats, Ids, Mask, Positions, SparseRows
from nearkin._utils.progress import tracked
from nearkin._utils.threads import blocks
from nearkin.algorithms.recall.calibration import can_confirm_recall, recall_lower_bound
from nearkin.joining.distances import Points
from nearkin.joining.records import Records
from nearkin.joining.search import Matches, RowIndex, usable_rows

# Every pair is measured up to this many pairs, and this many pairs times fields.
_MAX_ALL_PAIRS, _MAX_ALL_CELLS = 1 << 19, 1 << 23
# Otherwise the queries share about so many candidates for each field, within these bounds. The
# benchmark suites `join` and `linkage` measure the time and the accuracy that follow.
_CANDIDATES_PER_FIELD, _MIN_CANDIDATES, _MAX_CANDIDATES = 1 << 19, 3, 32
_MANY_QUERIES, _MAX_CANDIDATES_IF_MANY = 1 << 15, 10
_BLOCK_TERMS = 1 << 22  # Queries with so many terms are searched at once, which bounds the memory.

# A budget must reach this recall of the rows that whole bags find within this distance. The suite
# `large_linkage` bears on the constants from here on.
_RECALL, _NEAR = 0.995, 0.5
_MIN_BUDGET, _BUDGET_GROWTH = 1 << 13, 2**0.5
_ROWS_PER_CANDIDATE = 4  # So many rows are ranked by their whole bags.
_POSTINGS_PER_ROW = 400  # Ranking one row takes as long as reading this many postings.
_MAX_COST_SHARE = 0.25  # A budget must cost at most this share of the postings of whole bags.
_SAMPLE_QUERIES = 2000  # The sample is complete when so many of its queries have a near row.
_MAX_SAMPLE_SHARE = 1 / 12


def rarest_terms(bags: SparseRows, counts: Positions, budgets: Floats) -> SparseRows:
    """Keep each bag's terms, from the rarest on, until their `counts` add up to its budget."""
    owners = np.repeat(np.arange(bags.shape[0]), np.diff(bags.indptr))
    costs = counts[bags.indices]
    order = np.argsort(owners * (counts.max() + 1) + costs, kind="stable")
    spent = np.append(0, np.cumsum(costs[order]))
    is_kept = np.empty(len(order), bool)
    is_kept[order] = spent[:-1] - spent[bags.indptr[owners]] < budgets[owners]
    starts = np.append(0, np.cumsum(is_kept))[bags.indptr]
    return sparse.csr_array((bags.data[is_kept], bags.indices[is_kept], starts), bags.shape)


class Candidates:
    """Lists the candidates of the queries among `records`. It belongs to one call of a join."""

    def __init__(
        self, records: Records, n_rows: int, tags: tuple[Ids, Ids] | None, n_jobs: int | None
    ) -> None:
        """Take the records of the data and then of any queries, and the tags of each table."""
        n_records = records.bags.shape[0]
        self._records, self.is_self_join = records, n_records == n_rows
        self.first_query = 0 if self.is_self_join else n_rows  # Its position among the records.
        self.n_queries = n_queries = n_records - self.first_query
        row_tags = None if tags is None else tags[0]
        self._tags = None if tags is None else tags[1]
        bags, end = records.bags, records.bags.indptr[n_rows]
        views = bags.data[:end], bags.indices[:end], bags.indptr[: n_rows + 1]  # Slicing copies.
        rows = Points(sparse.csr_array(views, (n_rows, bags.shape[1])), records.is_empty[:n_rows])
        self._index = RowIndex(rows, row_tags, "cosine", None, n_jobs)
        self._usable = usable_rows(n_queries, records.is_empty[self.first_query :], self._tags)

        max_pairs = min(_MAX_ALL_PAIRS, _MAX_ALL_CELLS // records.n_fields)
        self.are_all_rows = n_queries * n_rows <= max_pairs
        n_shared = _CANDIDATES_PER_FIELD * records.n_fields // n_queries
        most = _MAX_CANDIDATES if n_queries <= _MANY_QUERIES else _MAX_CANDIDATES_IF_MANY
        self.count = min(max(n_shared, _MIN_CANDIDATES), most)  # The usual number for a query.

        self._term_counts = np.bincount(views[1], minlength=bags.shape[1])
        self._group_shares = np.ones(n_queries)  # The share of the rows that have a query's tag.
        if row_tags is not None and self._tags is not None:
            ordered = np.sort(row_tags)
            sizes = ordered.searchsorted(self._tags, "right") - ordered.searchsorted(self._tags)
            self._group_shares = np.maximum(sizes, 1) / n_rows
        self.budget = None if self.are_all_rows else self._calibrated_budget()

    def of_every_query(self) -> Matches:
        """Give the usual number of candidates for each query."""
        bags = self._records.bags
        parts = blocks(len(self._usable), 1 + _BLOCK_TERMS * bags.shape[0] // max(bags.nnz, 1))
        return Matches.merged(
            [
                self._find(self._usable[part], self.count, None, self.budget)
                for part in tracked("Searching", parts)
            ]
        )

    def of(self, queries: Positions, count: int, allow: Mask | None) -> Matches:
        """Give `count` candidates for some ascending queries, among the rows that `allow` marks."""
        budget = None
        if self.budget is not None and allow is None:  # `allow` may leave out the rare terms' rows.
            budget = self.budget * count / self.count  # So a larger count also finds missed rows.
        return self._find(queries[np.isin(queries, self._usable)], count, allow, budget)

    def _find(
        self, queries: Positions, count: int, allow: Mask | None, budget: float | None
    ) -> Matches:
        """List pairs by query. Their distances mean nothing."""
        if self.are_all_rows:
            found = self._all_pairs(queries, allow)
        else:
            found = self._nearest_bags(queries, count + self.is_self_join, allow, budget)
        return found.take(found.rows != found.queries) if self.is_self_join else found

    def _all_pairs(self, queries: Positions, allow: Mask | None) -> Matches:
        rows = self._index.usable
        rows = rows if allow is None else rows[allow[rows]]
        pairs = np.repeat(queries, len(rows)), np.tile(rows, len(queries))
        found = Matches(*pairs, np.zeros(len(pairs[0])))
        if self._tags is None or self._index.tags is None:
            return found
        return found.take(self._tags[found.queries] == self._index.tags[found.rows])

    def _nearest_bags(
        self, queries: Positions, count: int, allow: Mask | None, budget: float | None
    ) -> Matches:
        tags = None if self._tags is None else self._tags[queries]
        bags, n_asked = self._records.bags[self.first_query + queries], count
        if budget is not None:
            bags = rarest_terms(bags, self._term_counts, budget / self._group_shares[queries])
            n_asked *= _ROWS_PER_CANDIDATE
        found = self._index.nearest(bags, tags, np.arange(len(queries)), n_asked, False, allow)
        if budget is not None:
            cosines = self._records.cosines(self.first_query + queries[found.queries], found.rows)
            found = found.take(np.lexsort((-cosines, found.queries)))
            found = found.take(found.ranks() <= count)
        return found._replace(queries=queries[found.queries])

    def _distances_by_rank(self, queries: Positions, budget: float | None) -> Floats:
        """Give each query's evidence distances to its candidates, ascending and padded with inf."""
        records, found = self._records, self._find(queries, self.count, None, budget)
        pairs = self.first_query + found.queries, found.rows
        distances = np.full((len(queries), self.count + self.is_self_join), np.inf)
        cells = np.searchsorted(queries, found.queries), found.ranks() - 1
        distances[cells] = records.distances(*pairs, records.first_weights)
        return np.sort(distances, axis=1)[:, : self.count]

    def _near_sample(self, drawn: Positions) -> tuple[Positions, Floats]:
        """Give some drawn queries for which whole bags find a near row, and their distances."""
        near, distances = np.empty(0, np.intp), np.empty((0, self.count))
        for block in tracked("Sampling", blocks(len(drawn), _SAMPLE_QUERIES)):
            queries = np.sort(drawn[block])
            own = self._distances_by_rank(queries, None)
            is_near = own[:, 0] < _NEAR
            near = np.append(near, queries[is_near])
            distances = np.vstack([distances, own[is_near]])
            n_expected = len(near) * len(drawn) // block.stop
            if len(near) >= _SAMPLE_QUERIES or not can_confirm_recall(n_expected, _RECALL):
                break
        order = np.argsort(near)
        return near[order], distances[order]

    def _calibrated_budget(self) -> float | None:
        """Give the least budget that reaches the recall, or None if no budget is known to pay."""
        n_drawn = int(_MAX_SAMPLE_SHARE * len(self._usable))
        if not can_confirm_recall(n_drawn, _RECALL):
            return None
        drawn = np.random.default_rng(0).permutation(self._usable)[:n_drawn]
        first = drawn[:_SAMPLE_QUERIES]
        postings = self._records.bags[self.first_query + first].sign() @ self._term_counts
        max_budget = _MAX_COST_SHARE * np.mean(postings * self._group_shares[first])
        max_budget -= _POSTINGS_PER_ROW * _ROWS_PER_CANDIDATE * self.count
        if max_budget < _MIN_BUDGET:
            return None
        queries, expected = self._near_sample(drawn)
        if not can_confirm_recall(len(queries), _RECALL):
            return None
        budget = float(_MIN_BUDGET)
        while budget <= max_budget:
            # Every near row counts, or a query's exact copy would hide the loss of other matches.
            is_found = self._distances_by_rank(queries, budget) <= expected
            if recall_lower_bound(is_found.mean(axis=1, where=expected < _NEAR)) >= _RECALL:
                return budget
            budget *= _BUDGET_GROWTH
        return None
