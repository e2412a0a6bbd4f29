"""The scan of a `va_file`: sift panels, bound the survivors, and measure a shortlist."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.collector import Collector
from nearkin.algorithms.quantization.codes import GROW, TILE_QUERIES, Probes, Sieve
from nearkin.algorithms.va_file.shortlist import Shortlist
from nearkin.metrics.base import Metric, Pairs, Queries, Rows
from nearkin.simd.across import lowest_bit
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.lanes import minimum
from nearkin.simd.loads import aligned_zeros, prefetch

_MAX_LINES_PER_TILE = 24


class Hits(NamedTuple):
    """Room for every pair of a panel and a block of queries."""

    tile_scores: NDArray[np.int32]  # (query, row of the panel)
    queries: NDArray[np.int64]
    bits: NDArray[np.int64]  # The rows of the panel that passed.
    rows: NDArray[np.int64]
    scores: NDArray[np.int32]

    @classmethod
    def empty(cls, n_queries: int, panel_rows: int) -> "Hits":
        """Make the room, and one place more for a loop to write ahead."""
        size = n_queries * panel_rows + 1
        queries, bits, rows = np.empty((3, size), np.int64)
        tile_scores = aligned_zeros((n_queries, panel_rows), np.int32)
        return cls(tile_scores, queries, bits, rows, np.empty(size, np.int32))


@inlined
def sift_panel(
    sieve: Sieve, probes: Probes, hits: Hits, panel: int, next_panel: int, admitted: int
) -> int:
    """List the queries for which some row of a panel passes, and give their number."""
    _, depth, panel_rows = sieve.panels.shape
    n_tiles = probes.aims.shape[0] // TILE_QUERIES
    # Each tile fetches its share of the next panel, and of this one's full-width codes.
    panel_bytes, codes_bytes = depth * sieve.panels.strides[1], panel_rows * sieve.words.strides[0]
    panel_lines = minimum(panel_bytes // (n_tiles * CACHE_LINE) + 1, _MAX_LINES_PER_TILE)
    codes_lines = minimum(codes_bytes // (n_tiles * CACHE_LINE) + 1, _MAX_LINES_PER_TILE)
    for byte in range(0, panel_rows * sieve.facts.strides[0], CACHE_LINE):
        prefetch(sieve.facts, next_panel * panel_rows * sieve.facts.strides[0] + byte)
    count = 0
    for tile in range(n_tiles):
        for line in range(tile * panel_lines, (tile + 1) * panel_lines):
            prefetch(sieve.panels, next_panel * panel_bytes + line * CACHE_LINE)
        for line in range(tile * codes_lines, (tile + 1) * codes_lines):
            prefetch(sieve.words, panel * codes_bytes + line * CACHE_LINE)
        query = tile * TILE_QUERIES
        for passed in sieve.sift(probes, panel, query, hits.tile_scores):
            hits.queries[count], hits.bits[count] = query, passed & admitted
            count += passed & admitted != 0
            query += 1
    return count


@inlined
def score_pairs(sieve: Sieve, probes: Probes, hits: Hits, panel: int, count: int) -> int:
    """Turn the listed queries into pairs with full-width scores, and give their number."""
    first, hit = panel * sieve.panels.shape[2], 0
    while hit < count:
        query, bits = hits.queries[hit], hits.bits[hit]
        # A query's other rows go to the back of the list, which spares a branch on their number.
        hits.queries[count], hits.bits[count] = query, bits & (bits - 1)
        count += bits & (bits - 1) != 0
        slot = lowest_bit(bits)
        hits.rows[hit] = first + slot
        hits.scores[hit] = sieve.full_score(probes, query, first + slot, hits.tile_scores)
        hit += 1
    return count


@inlined
def keep_within_reach(
    sieve: Sieve, probes: Probes, hits: Hits, reaches: NDArray[np.float32], count: int
) -> int:
    """Bound each pair, move those within reach to the front, and give their number."""
    kept = 0
    for hit in range(count):
        query, row, score = hits.queries[hit], hits.rows[hit], hits.scores[hit]
        hits.queries[kept], hits.rows[kept], hits.scores[kept] = query, row, score
        kept += sieve.bounds(probes, query, row, score)[0] <= reaches[query]
    return kept


_PANELS_BETWEEN_REVIEWS = 16


class Plan(NamedTuple):
    """How a scan relates codes to distances, and when it gives a query up."""

    step: int  # Between the panels visited.
    stretch: float  # From a metric's reach to the distance of codes.
    looseness: float  # The ratio of that to the least distance of codes at the same reach.
    bound_cycles: float
    measure_cycles: float
    starting_credit: float  # Cycles that a query may spend on bounds and measurements,
    credit_per_row: float  # and how many more for each row scanned.
    may_guess: bool


class Workspace(NamedTuple):
    """Scratch space, and the account of each query."""

    hits: Hits
    pairs: Pairs
    spent: NDArray[np.float64]
    given_up: NDArray[np.bool_]
    guessed_wrong: NDArray[np.bool_]


@inlined
def _shortlist_hits(
    sieve: Sieve, probes: Probes, shortlist: Shortlist, plan: Plan, space: Workspace, count: int
) -> bool:
    """Shortlist the pairs that pass the second bound too, and say whether a list is crowded."""
    hits, crowded = space.hits, False
    for hit in range(count):
        space.spent[hits.queries[hit]] += plan.bound_cycles
    for hit in range(keep_within_reach(sieve, probes, hits, shortlist.reaches, count)):
        query, row = hits.queries[hit], hits.rows[hit]
        lower, upper = sieve.bounds(probes, query, row, hits.scores[hit])
        if lower <= shortlist.reaches[query]:  # An earlier pair may have shrunk the reach.
            shortlist.enlist(query, row, lower, np.float32(upper * plan.looseness))
            sieve.aim(probes, query, shortlist.reaches[query])
            crowded |= shortlist.counts[query] >= shortlist.crowded
    return crowded


@inlined
def _reach_of(metric: Metric, plan: Plan, limit: float, n_columns: int) -> np.float32:
    return np.float32(metric.reach(limit, n_columns) * plan.stretch * GROW)


@kernel
def scan(
    metric: Metric,
    sieve: Sieve,
    rows: Rows,
    plan: Plan,
    probes: Probes,
    queries: Queries,
    collector: Collector,
    shortlist: Shortlist,
    space: Workspace,
) -> None:
    """Fill the collector, except for the queries that it marks as given up or guessed wrong."""
    n_panels, _, panel_rows = sieve.panels.shape
    n_queries, n_columns = queries.shape
    reaches, hits, pairs = shortlist.reaches, space.hits, space.pairs
    for query in range(n_queries):
        reaches[query] = _reach_of(metric, plan, collector.worst_distances[query], n_columns)
        sieve.aim(probes, query, reaches[query])

    n_active = n_queries
    for visit in range(1, n_panels + 1):
        panel = visit * plan.step % n_panels
        first = panel * panel_rows
        admitted = collector.allowed_mask(first, minimum(panel_rows, rows.shape[0] - first))
        count = sift_panel(sieve, probes, hits, panel, (panel + plan.step) % n_panels, admitted)
        count = score_pairs(sieve, probes, hits, panel, count)
        crowded = _shortlist_hits(sieve, probes, shortlist, plan, space, count)
        last = visit == n_panels
        is_due = visit % _PANELS_BETWEEN_REVIEWS == 0 or visit & (visit - 1) == 0
        if not (crowded or last or is_due):
            continue

        credit = plan.starting_credit + plan.credit_per_row * visit * panel_rows
        for query in range(n_queries):
            if space.given_up[query]:
                continue
            if plan.may_guess and is_due:
                shortlist.guess(query, visit / n_panels)
                sieve.aim(probes, query, reaches[query])
            settle = last
            if shortlist.counts[query] >= shortlist.crowded:
                shortlist.thin_out(query)
                if 3 * shortlist.counts[query] > 2 * shortlist.crowded:
                    settle = True
                    space.spent[query] += shortlist.counts[query] * plan.measure_cycles
            if space.spent[query] > credit and not last:
                space.given_up[query] = True
                probes.aims[query, 0], probes.aims[query, 1] = -np.inf, 0.0
                n_active -= 1
            elif settle:
                # First the rows known to be within reach: their distances rule out most others.
                known_reach = reach = reaches[query]
                for known in range(1, -1, -1):
                    count = 0
                    for at in range(shortlist.counts[query]):
                        pairs.queries[count], pairs.rows[count] = query, shortlist.rows[query, at]
                        due = (shortlist.uppers[query, at] <= known_reach) == known
                        count += due & (shortlist.lowers[query, at] <= reaches[query])
                    metric.measure(rows, queries, pairs, count)
                    for pair in range(count):
                        collector.add(query, pairs.distances[pair], pairs.rows[pair])
                    reach = _reach_of(metric, plan, collector.worst_distances[query], n_columns)
                    reaches[query] = minimum(reaches[query], reach)
                shortlist.counts[query] = 0
                space.guessed_wrong[query] = reach > shortlist.guesses[query]
                sieve.aim(probes, query, reaches[query])

        if 4 * n_active < n_queries:  # The few that remain would bear the cost of every tile.
            for query in range(n_queries):
                space.given_up[query] = True
            return
