"""The search under the evidence distance: learned field weights, and a penalty for hubs.

1. Each query gets some candidates, from `candidates.py`.
2. `learn_weights` weighs the fields, by the candidates that are clearly matches.
3. The candidates are measured by the evidence distance.
4. A *hub* is a row that is near many queries. If rows seldom have more than one match, a hub's
   distance is raised for every query but its nearest.
"""

import numpy as np

from nearkin._utils.arrays import Floats, Ids, Mask, Positions
from nearkin.index import concatenated_ranges
from nearkin.joining.candidates import Candidates
from nearkin.joining.records import DECIMALS, Records, mean_distances
from nearkin.joining.search import FEW_ROWS, Matches, Search

_MAX_LEARNED_QUERIES = 4000
_N_ROUNDS = 2
_CLEAR_RATIO = 0.8  # Lowe's ratio test: a match is clear if it is this much nearer than the next.
_NOISE = 0.02  # A floor for distances in that test, and for the variance of a similarity.
_N_RUNNERS_UP = 3
# Where few rows have a match, most clear pairs are false, and would teach their own chance
# agreements. So a match must also be near, and a weight grows by a bounded factor.
_MAX_MATCH_DISTANCE, _MAX_FACTOR = 0.3, 2.0
_MAX_COPY_DISTANCE = 0.4  # A runner-up that is further than this is no copy of the query.
# Runners-up often share a town too, yet another town tells against a match. So a field keeps this
# much of its weight, unless it starts lower because sources seldom agree on it. The rows of a
# self-join have one source, so there it keeps more.
_MIN_FACTOR, _MIN_SELF_JOIN_FACTOR = 0.3, 0.5
_PRIOR_PAIRS = 20  # A field's first weight counts as much as this many clear pairs.
# The hub penalty rises from 0 to 1 between these two shares of distinct rows among the clear
# matches. With fewer than `_MIN_CLEAR` such matches, there is no penalty.
_EXCLUSIVE_SHARES, _MIN_CLEAR = [0.8, 0.9], 50


def _is_clear(found: Matches) -> Mask:
    """Mark the pairs that are much nearer than any other pair of the same query."""
    is_first = found.ranks() == 1
    following = np.append(np.where(is_first[1:], 1.0, found.distances[1:]), 1.0)
    return is_first & (found.distances + _NOISE < _CLEAR_RATIO * (following + _NOISE))


def _nearest_by_row(found: Matches, n_rows: int) -> Floats:
    nearest = np.ones(n_rows)
    np.minimum.at(nearest, found.rows, found.distances)
    return nearest


def learn_weights(records: Records, found: Matches, first_query: int) -> Floats:
    """Weigh each field by how well it tells clear matches from their runners-up.

    This is hard expectation-maximisation. The clear, mutually nearest pairs are taken for matches,
    a diagonal linear discriminant gives the weights, and the pairs are ranked again. `first_query`
    is the position of the first query among the records. The weights are (side of a pair, field).
    """
    similarities, rarities = records.compare(first_query + found.queries, found.rows)
    weights = first = records.first_weights
    is_self_join = first_query == 0
    min_factor = _MIN_SELF_JOIN_FACTOR if is_self_join else _MIN_FACTOR

    def moments(pairs: Positions) -> tuple[Floats, Floats, Floats]:
        """Give each field's total rarity, and the mean and variance of its similarity."""
        values, shares = similarities[pairs], rarities[pairs]
        totals = shares.sum(axis=0, dtype=np.float64) + 1e-9
        means = (shares * values).sum(axis=0) / totals
        return totals, means, (shares * (values - means) ** 2).sum(axis=0) / totals

    for _ in range(_N_ROUNDS):
        distances, _ = mean_distances(similarities, rarities, weights)
        order = np.lexsort((distances, found.queries))
        ranked = found._replace(distances=distances).take(order)
        nearest = _nearest_by_row(ranked, records.bags.shape[0])
        is_match = _is_clear(ranked) & (ranked.distances == nearest[ranked.rows])
        is_match &= ranked.distances < _MAX_MATCH_DISTANCE
        if is_self_join:  # There, a near runner-up is often one more copy.
            is_match &= np.append(ranked.distances[1:], 1) > _MAX_COPY_DISTANCE
        is_runner_up = np.isin(ranked.queries, ranked.queries[is_match]) & ~is_match
        is_runner_up &= ranked.ranks() <= 1 + _N_RUNNERS_UP
        if not is_runner_up.any():
            break
        counts, means, variances = moments(order[is_match])
        factors = np.maximum(means - moments(order[is_runner_up])[1], 0.01) / (variances + _NOISE)
        factors /= np.average(factors, weights=counts * first)
        factors = np.clip(factors, min_factor * (first == 1), _MAX_FACTOR)
        weights = first * (counts * factors + _PRIOR_PAIRS) / (counts + _PRIOR_PAIRS)
    return weights


class RecordSearch(Search):
    """Measures each query's candidates, which are all the rows if the tables are small.

    Otherwise they are the rows with the nearest bags, and a nearer row can be missed.
    """

    farthest = 1.0

    def __init__(
        self,
        records: Records,
        n_rows: int,
        tags: tuple[Ids, Ids] | None,
        n_jobs: int | None,
    ) -> None:
        """Take the records of the data and then of any queries, and the tags of each table."""
        self._candidates = own = Candidates(records, n_rows, tags, n_jobs)
        self._records, self._first_query = records, own.first_query
        self.n_rows, self.n_queries, self.is_self_join = n_rows, own.n_queries, own.is_self_join
        self.is_exact, self.n_few = own.are_all_rows, own.count

        self._weights = records.first_weights
        self._nearest_by_row, self._hub_penalty = np.ones(n_rows), 0.0
        candidates = own.of_every_query()
        if records.has_text and records.n_fields > 1:
            self._learn(candidates)
        found = self._measured(candidates)
        if records.has_text and not self.is_self_join:
            self._fit_hub_penalty(found)
        self._found = self._with_hub_penalty(found)
        self._starts = np.searchsorted(self._found.queries, np.arange(self.n_queries + 1))

    def between(self, queries: Positions, rows: Positions) -> Floats:
        distances = self._records.distances(self._first_query + queries, rows, self._weights)
        return np.minimum(distances, self.farthest)

    def _measured(self, candidates: Matches) -> Matches:
        queries, rows, _ = candidates
        found = Matches.sorted(queries, rows, self.between(queries, rows))
        return found.take(found.distances < self.farthest)

    def _learn(self, candidates: Matches) -> None:
        step = 1 + self.n_queries // _MAX_LEARNED_QUERIES
        sample = self._measured(candidates.take(candidates.queries % step == 0))
        sample = sample.take(sample.ranks() <= FEW_ROWS)
        weights = learn_weights(self._records, sample, self._first_query)
        self._weights = (weights + weights[::-1]) / 2 if self.is_self_join else weights

    def _fit_hub_penalty(self, found: Matches) -> None:
        """Find each row's nearest query, and whether a row seldom has more than one match."""
        clear_rows = found.rows[_is_clear(found) & (found.distances < 0.5)]
        if len(clear_rows) >= _MIN_CLEAR:
            share = len(np.unique(clear_rows)) / len(clear_rows)
            self._hub_penalty = float(np.interp(share, _EXCLUSIVE_SHARES, [0, 1]))
            self._nearest_by_row = _nearest_by_row(found, self.n_rows)

    def _with_hub_penalty(self, found: Matches) -> Matches:
        """Raise each pair's distance in proportion to how much nearer its row is to another query.

        Cross-domain similarity local scaling (Conneau et al., 2018) treats hubs in a similar way.
        """
        if not self._hub_penalty:
            return found
        queries, rows, distances = found
        lead = np.maximum(distances - self._nearest_by_row[rows], 0)
        moved = distances + (self._hub_penalty * lead * (1 - distances)).round(DECIMALS)
        found = Matches.sorted(queries, rows, moved)
        return found.take(found.distances < self.farthest)

    def nearest(self, queries: Positions, k: int, allow: Mask | None = None) -> Matches:
        if allow is None and (self.is_exact or k <= self.n_few):
            counts = np.minimum(self._starts[queries + 1] - self._starts[queries], k)
            return self._found.take(concatenated_ranges(self._starts[queries], counts))
        candidates = self._candidates.of(queries, k + self.n_few, allow)
        found = self._with_hub_penalty(self._measured(candidates))
        return found.take(found.ranks() <= k)
