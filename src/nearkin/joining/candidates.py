"""The candidates of each query: the rows that are worth measuring by the evidence distance.

In small tables, every row is a candidate. Otherwise the candidates are the rows whose *bags*, the
TF-IDF vectors of all their cells, are nearest by cosine distance.

That search reads the posting list of each of a query's terms, so its time grows with the product of
the two tables' rows. In large tables, a query therefore keeps only its rarest terms, whose lists
fit a *budget* of postings. This is a form of prefix filtering (Chaudhuri et al., 2006). The rows
that those terms find are then ranked by their whole bags. The budget is calibrated on a sample.
"""

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import Floats, Ids, Mask, Positions, SparseRows
from nearkin._utils.progress import tracked
from nearkin._utils.threads import blocks
from nearkin.algorithms.recall.calibration import recall_lower_bound
from nearkin.joining.distances import Points
from nearkin.joining.records import Records
from nearkin.joining.search import Matches, RowIndex, usable_rows

# Every pair is measured up to this many pairs, and this many pairs times fields.
_MAX_ALL_PAIRS, _MAX_ALL_CELLS = 1 << 19, 1 << 23
# Otherwise the queries share about so many candidates for each field, within these bounds. The
# benchmark suites `join` and `linkage` measure the time and the accuracy that follow.
_CANDIDATES_PER_FIELD, _MIN_CANDIDATES, _MAX_CANDIDATES = 1 << 19, 3, 32
_MAX_LARGE_CANDIDATES = 10  # Where the queries are too many for `_MAX_CANDIDATES`.
_BLOCK_QUERIES = 1 << 15

# A budget must find a row that is as near as the full search's, for this share of the queries that
# have a row within this distance. The suite `large_linkage` bears on the constants from here on.
_RECALL, _NEAR = 0.995, 0.5
_MIN_BUDGET, _BUDGET_GROWTH = 1 << 13, 2**0.5
_ROWS_PER_CANDIDATE = 4  # So many rows are ranked by their whole bags.
# A budget pays if it is this share of the full search's postings, less so many for each ranked row.
_MAX_BUDGET_SHARE, _POSTINGS_PER_ROW = 0.25, 400
# The sample grows by this many queries at a time, until as many are near a row. It takes at most
# one query in `_MIN_SAMPLE_STEP`.
_SAMPLE_QUERIES, _MIN_SAMPLE_STEP = 2000, 12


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
        most = _MAX_CANDIDATES if n_queries <= _BLOCK_QUERIES else _MAX_LARGE_CANDIDATES
        self.count = min(max(n_shared, _MIN_CANDIDATES), most)  # The usual number for a query.

        self._term_counts = np.bincount(views[1], minlength=bags.shape[1])
        self._group_shares = np.ones(n_queries)  # Of the rows, which have each query's tag.
        if row_tags is not None and self._tags is not None:
            ordered = np.sort(row_tags)
            sizes = ordered.searchsorted(self._tags, "right") - ordered.searchsorted(self._tags)
            self._group_shares = np.maximum(sizes, 1) / n_rows
        self.budget = None if self.are_all_rows else self._calibrated_budget()

    def of_every_query(self) -> Matches:
        """Give the usual number of candidates for each query."""
        parts = blocks(len(self._usable), _BLOCK_QUERIES)
        return Matches.merged(
            [
                self._find(self._usable[part], self.count, None, self.budget)
                for part in tracked("Searching", parts)
            ]
        )

    def of(self, queries: Positions, count: int, allow: Mask | None) -> Matches:
        """Give `count` candidates for some ascending queries, among the rows that `allow` marks."""
        budget = self.budget if allow is None else None  # The rare terms' rows may all be left out.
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
            found = found.take(np.argsort(found.queries - cosines / 2, kind="stable"))
            found = found.take(found.ranks() <= count)
        return found._replace(queries=queries[found.queries])

    def _least_distances(self, queries: Positions, budget: float | None) -> Floats:
        """Give the evidence distance of each query's nearest candidate."""
        records, found = self._records, self._find(queries, self.count, None, budget)
        pairs = self.first_query + found.queries, found.rows
        least = np.full(len(queries), np.inf)
        distances = records.distances(*pairs, records.first_weights)
        np.minimum.at(least, np.searchsorted(queries, found.queries), distances)
        return least

    def _near_sample(self) -> tuple[Positions, Floats]:
        """Give some queries for which the full search finds a near row, and its distance."""
        step = max(len(self._usable) // _SAMPLE_QUERIES, _MIN_SAMPLE_STEP)
        least = np.full(self.n_queries, np.inf)
        for first in tracked("Sampling", range(0, step - _MIN_SAMPLE_STEP + 1, _MIN_SAMPLE_STEP)):
            queries = self._usable[first::step]
            least[queries] = self._least_distances(queries, None)
            if np.count_nonzero(least < _NEAR) >= _SAMPLE_QUERIES:
                break
        return np.flatnonzero(least < _NEAR), least[least < _NEAR]

    def _calibrated_budget(self) -> float | None:
        """Give the least budget that reaches the recall, or None if no budget is known to pay."""
        if recall_lower_bound(np.ones(len(self._usable) // _MIN_SAMPLE_STEP)) < _RECALL:
            return None  # No sample could confirm the recall.
        sample = self._usable[:: 1 + len(self._usable) // _SAMPLE_QUERIES]
        postings = self._records.bags[self.first_query + sample].sign() @ self._term_counts
        max_budget = _MAX_BUDGET_SHARE * np.mean(postings * self._group_shares[sample])
        max_budget -= _POSTINGS_PER_ROW * _ROWS_PER_CANDIDATE * self.count
        if max_budget < _MIN_BUDGET:
            return None
        queries, least = self._near_sample()
        budget = float(_MIN_BUDGET)
        while budget <= max_budget:
            is_found = self._least_distances(queries, budget) <= least
            if recall_lower_bound(is_found.astype(float)) >= _RECALL:
                return budget
            budget *= _BUDGET_GROWTH
        return None
