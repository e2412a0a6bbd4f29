"""The pairs that pass a panel's tiles, on their way to the shortlist.

Each stage is a short loop of its own with no branch on the data, so that the CPU overlaps the long
waits of many pairs.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.quantization.codes import TILE_QUERIES, Probes, Sieve
from nearkin.simd.across import lowest_bit
from nearkin.simd.compiler import inlined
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
