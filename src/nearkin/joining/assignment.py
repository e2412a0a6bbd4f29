"""One-to-one matching with the least total distance, in memory that is linear in the rows.

It starts from each query's nearest few rows. A query may also take no listed row, at the distance
of its last listed one. No other row is nearer than that, so the total is a lower bound. If no query
takes that option, the matching is optimal. Otherwise the queries that came near it list more rows.

If the lists get too long, column generation takes over: it scans the further rows, and keeps only
those that would lower the total at the current dual prices.
"""

from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats, Mask, Positions
from nearkin._utils.threads import blocks
from nearkin.joining.augmenting_paths import least_matching
from nearkin.joining.search import Matches, Search

_MAX_PAIRS, _MAX_PAIRS_PER_QUERY = 1 << 20, 32  # The lists hold at most the larger of these.
_GROWTH = 4
_GREEDY_QUERIES = 128  # Queries that are still short of matches then get them so many at a time.
_MAX_SCANNED = 1 << 29  # Column generation gives up before it has scanned more pairs.
_NEW_PAIRS = 32  # The most that one query gains in a scan.
_TOLERANCE = 1e-13  # For the rounding of prices, as a share of the highest.


class Solution(NamedTuple):
    """The best matching among some pairs, and the dual values that prove it."""

    matches: Matches
    costs: Floats  # Of each query. Only a pair whose distance and price add up to less would help.
    prices: Floats  # Of each row.


def solve(found: Matches, fallbacks: Floats, k: int, n_rows: int) -> Solution:
    """Give each query up to k of its pairs, at the least total. Each one less costs a fallback."""
    starts = np.searchsorted(found.queries, np.arange(len(fallbacks) + 1))
    chosen, costs, prices = least_matching(
        starts, found.rows, found.distances, fallbacks, k, n_rows
    )
    return Solution(found.take(chosen), costs, prices)


def _penalty(found: Matches, limit: float, n_slots: int) -> float:
    """Give the cost of no match. Without a limit, it is more than any detour can cost."""
    if limit < np.inf:
        return float(np.nextafter(limit, np.inf))  # So a pair at the limit is still taken.
    low, high = found.distances.min(initial=0), found.distances.max(initial=0)
    return float(high + (high - low) * n_slots + 1e-300) * 2


def _n_missing(matches: Matches, n_queries: int, k: int) -> Positions:
    return k - np.bincount(matches.queries, minlength=n_queries)


def _greedy_matches(search: Search, kept: Matches, is_short: Mask, k: int, limit: float) -> Matches:
    """Give the queries that are short of matches the nearest rows that are still free."""
    parts, short = [], np.flatnonzero(is_short)
    n_missing = _n_missing(kept, search.n_queries, k)
    is_free = np.bincount(kept.rows, minlength=search.n_rows) == 0
    for block in blocks(len(short), _GREEDY_QUERIES):
        queries = short[block]
        found = search.nearest(queries, int(n_missing[queries].sum()), is_free)
        found = found.take(found.distances <= limit)
        numbered = found._replace(queries=np.searchsorted(queries, found.queries))
        penalties = np.full(len(queries), _penalty(found, limit, k * len(queries)))
        taken = solve(numbered, penalties, k, search.n_rows).matches
        taken = taken._replace(queries=queries[taken.queries])
        parts.append(taken.take(taken.ranks() <= n_missing[taken.queries]))
        is_free[parts[-1].rows] = False
    return Matches.merged(parts)


def _united(parts: list[Matches]) -> Matches:
    """Put pairs in order, each once."""
    whole = Matches.sorted(*Matches.merged(parts))
    is_new = (np.diff(whole.queries, prepend=-1) != 0) | (np.diff(whole.rows, prepend=-1) != 0)
    return whole.take(is_new)


def _generate_columns(
    search: Search, found: Matches, bounds: Floats, k: int, limit: float
) -> tuple[Matches, bool]:
    """Add pairs until none would lower the total. Any missing one is beyond its query's bound."""
    n_scanned = 0
    while True:
        penalties = np.full(search.n_queries, _penalty(found, limit, search.n_queries * k))
        matches, costs, prices = solve(found, penalties, k, search.n_rows)
        (queries,) = np.nonzero(costs > bounds)
        n_scanned += len(queries) * search.n_rows
        if n_scanned > _MAX_SCANNED or not search.is_exact:
            return matches, not len(queries)
        parts, tolerance = [found], _TOLERANCE * np.abs(costs).max()
        for far in search.in_blocks(queries, search.n_rows):
            gains = costs[far.queries] - prices[far.rows] - far.distances
            (helpful,) = np.nonzero((gains > tolerance) & (far.distances <= limit))
            best = far.take(helpful[np.lexsort((-gains[helpful], far.queries[helpful]))])
            parts.append(best.take(best.ranks() <= _NEW_PAIRS))
        n_known, found = len(found.rows), _united(parts)
        if len(found.rows) == n_known:
            return matches, True


def assign(search: Search, k: int, limit: float) -> tuple[Matches, bool]:
    """Give each query up to k rows of its own, and tell whether the total is known to be least.

    A missing match costs the limit. Without one, as many as possible are made.
    """
    limit, k = min(limit, search.farthest), min(k, search.n_rows)
    if k == 1 and search.n_queries > search.n_rows and (swapped := search.swapped()):
        # A query that stays without a match must list every row, so the smaller table asks.
        (rows, queries, distances), is_optimal = assign(swapped, k, limit)
        return Matches.sorted(queries, rows, distances), is_optimal
    n_queries = search.n_queries
    max_pairs = max(_MAX_PAIRS, _MAX_PAIRS_PER_QUERY * n_queries)
    found, counts = search.few_nearest, np.full(n_queries, search.n_few)
    while True:
        last = np.full(n_queries, -np.inf)
        np.maximum.at(last, found.queries, found.distances)
        is_open = np.bincount(found.queries, minlength=n_queries) == counts
        is_open &= (last <= limit) & (counts < search.n_rows)
        found = found.take(found.distances <= limit)
        penalty = _penalty(found, limit, n_queries * k)
        # One step above the last distance, so that a listed row wins a tie.
        fallbacks = np.where(is_open, np.nextafter(last, np.inf), penalty)
        matches, costs, _ = solve(found, fallbacks, k, search.n_rows)
        is_short = is_open & (_n_missing(matches, n_queries, k) > 0)
        if not is_short.any():
            return matches, True
        is_widened = is_short | (is_open & (costs >= last))
        new_counts = np.where(is_widened, np.minimum(counts * _GROWTH, search.n_rows), counts)
        if len(found.rows) + (new_counts - counts).sum() > max_pairs:
            found = _united([found, _greedy_matches(search, matches, is_short, k, limit)])
            return _generate_columns(search, found, np.where(is_open, last, np.inf), k, limit)
        parts = [found.take(~is_widened[found.queries])]
        for count in np.unique(new_counts[is_widened]).tolist():
            parts += search.in_blocks(np.flatnonzero(is_widened & (new_counts == count)), count)
        found, counts = Matches.merged(parts), new_counts
