"""One-to-one matching with the least total distance, in memory that is linear in the rows.

It starts from each query's nearest few rows. A query may also take no listed row, at the distance
of its last listed one. No other row is nearer than that, so the total is a lower bound. If no query
takes that option, the matching is optimal. Otherwise the queries that came near it list more rows.

If the lists get too long, column generation takes over: it scans the further rows, and keeps only
those that would lower the total at the current dual prices.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import blocks
from nearkin.joining.search import UNMATCHED, Mask, Matches, Search
from nearkin.simd.compiler import inlined, kernel

_MAX_PAIRS, _MAX_PAIRS_PER_QUERY = 1 << 20, 32  # The lists hold at most the larger of these.
_GROWTH = 4
_GREEDY_QUERIES = 128  # Queries that are still short of matches then get them so many at a time.
_MAX_SCANNED = 1 << 29  # Column generation gives up before it has scanned more pairs.
_NEW_PAIRS = 32  # The most that one query gains in a scan.
_TOLERANCE = 1e-13  # For the rounding of prices, as a share of the highest.


class _Heap(NamedTuple):
    """A binary min-heap of rows, in which a row's key can fall."""

    rows: Positions
    places: Positions  # Of each row in `rows`.
    keys: Floats  # Of each row.


@inlined
def _sift_up(heap: _Heap, row: int, place: int) -> None:
    while place and heap.keys[heap.rows[(place - 1) // 2]] > heap.keys[row]:
        parent = heap.rows[(place - 1) // 2]
        heap.rows[place], heap.places[parent] = parent, place
        place = (place - 1) // 2
    heap.rows[place], heap.places[row] = row, place


@inlined
def _pop(heap: _Heap, size: int) -> None:
    """Remove the first row, which leaves `size`."""
    row, place = heap.rows[size], 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and heap.keys[heap.rows[child + 1]] < heap.keys[heap.rows[child]]:
            child += 1
        if heap.keys[heap.rows[child]] >= heap.keys[row]:
            break
        heap.rows[place], heap.places[heap.rows[child]] = heap.rows[child], place
        place = child
    heap.rows[place], heap.places[row] = row, place


class _State(NamedTuple):
    """A matching with its dual prices. A *slot* is one of the matches that a query may have."""

    pairs: Positions  # Of each slot, or `UNMATCHED`.
    costs: Floats  # Of each slot: its pair's distance plus its row's price.
    holders: Positions  # The slot of each row, or `UNMATCHED`.
    prices: Floats  # Of each row.
    via_slots: Positions  # How the current path reaches each row,
    via_pairs: Positions
    reached: Positions  # and a list of those rows.
    is_settled: NDArray[np.bool_]


@kernel
def _augment_all(
    starts: Positions,
    rows: Positions,
    distances: Floats,
    fallbacks: Floats,
    k: int,
    state: _State,
    heap: _Heap,
) -> None:
    """Add each slot along a shortest augmenting path, as Jonker and Volgenant (1987) do."""
    for source in range(len(state.pairs)):
        slot, length, size, n_reached = source, 0.0, 0, 0
        # The best path so far ends at a free row, or else at a slot that gives up its row.
        best, last_row, last_slot = np.inf, UNMATCHED, source
        while True:
            query = slot // k
            base = length - state.costs[slot]
            if base + fallbacks[query] < best:
                best, last_row, last_slot = base + fallbacks[query], UNMATCHED, slot
            for pair in range(starts[query], starts[query + 1]):
                if base + distances[pair] >= best:
                    break
                row = rows[pair]
                key = base + distances[pair] + state.prices[row]
                if key >= best or key >= heap.keys[row] or state.is_settled[row]:
                    continue
                state.via_slots[row], state.via_pairs[row] = slot, pair
                if state.holders[row] == UNMATCHED:
                    best, last_row = key, row
                    continue
                if heap.keys[row] == np.inf:
                    state.reached[n_reached], heap.places[row] = row, size
                    n_reached, size = n_reached + 1, size + 1
                heap.keys[row] = key
                _sift_up(heap, row, heap.places[row])
            if size == 0 or heap.keys[heap.rows[0]] >= best:
                break
            row = heap.rows[0]
            size -= 1
            _pop(heap, size)
            state.is_settled[row] = True
            slot, length = state.holders[row], heap.keys[row]

        state.costs[source] = best
        for at in range(n_reached):
            row = state.reached[at]
            if state.is_settled[row]:
                state.prices[row] += best - heap.keys[row]
                state.costs[state.holders[row]] += best - heap.keys[row]
            heap.keys[row], state.is_settled[row] = np.inf, False
        row = last_row
        if row == UNMATCHED and last_slot != source:
            row, state.pairs[last_slot] = rows[state.pairs[last_slot]], UNMATCHED
        while row != UNMATCHED:
            slot = state.via_slots[row]
            given_up = state.pairs[slot]
            state.holders[row], state.pairs[slot] = slot, state.via_pairs[row]
            row = UNMATCHED if slot == source else rows[given_up]


class Solution(NamedTuple):
    """The best matching among some pairs, and the dual values that prove it."""

    matches: Matches
    costs: Floats  # Of each query. Only a pair whose distance and price add up to less would help.
    prices: Floats  # Of each row.


def solve(found: Matches, fallbacks: Floats, k: int, n_rows: int) -> Solution:
    """Give each query up to k of its pairs, at the least total. Each one less costs a fallback."""
    n_slots = k * len(fallbacks)
    state = _State(
        pairs=np.full(n_slots, UNMATCHED),
        costs=np.zeros(n_slots),
        holders=np.full(n_rows, UNMATCHED),
        prices=np.zeros(n_rows),
        via_slots=np.empty(n_rows, np.intp),
        via_pairs=np.empty(n_rows, np.intp),
        reached=np.empty(n_rows, np.intp),
        is_settled=np.zeros(n_rows, bool),
    )
    heap = _Heap(np.empty(n_rows, np.intp), np.empty(n_rows, np.intp), np.full(n_rows, np.inf))
    starts = np.searchsorted(found.queries, np.arange(len(fallbacks) + 1))
    _augment_all(starts, found.rows, found.distances, fallbacks, k, state, heap)
    matches = found.take(np.sort(state.pairs[state.pairs != UNMATCHED]))
    return Solution(matches, state.costs.reshape(-1, k).max(axis=1), state.prices)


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
