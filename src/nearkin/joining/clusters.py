"""The clusters of a self-join, by average linkage (UPGMA) along the pairs within the limit.

Two clusters merge only if the mean distance between their rows is within the limit too. So one
pair, or a chain of pairs, cannot join rows that are mostly far apart.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.hashes import mix_bits
from nearkin._utils.threads import blocks
from nearkin.index import concatenated_ranges
from nearkin.joining.search import Matches, Search

_SAMPLE_ROWS = 8  # The mean distance between large clusters is taken over so many rows of each.
# A cluster this many times the size of another hardly changes by taking it in. So it takes in all
# such at once, which bounds the number of rounds.
_ABSORBING_RATIO = 8
_BLOCK_LINKS = 1 << 11


def _merged(labels: Positions, firsts: Positions, seconds: Positions) -> Positions:
    """Merge pairs of clusters. A cluster's label is its first row."""
    graph = sparse.coo_array((np.ones(len(firsts), bool), (firsts, seconds)), (len(labels),) * 2)
    components = connected_components(graph, directed=False)[1][labels]
    _, first_rows, inverse = np.unique(components, return_index=True, return_inverse=True)
    return first_rows[inverse]


def _mean_distances(
    search: Search, labels: Positions, firsts: Positions, seconds: Positions
) -> Floats:
    members, sizes = np.argsort(labels, kind="stable"), np.bincount(labels, minlength=len(labels))
    starts = np.cumsum(sizes) - sizes
    means = np.empty(len(firsts))
    for block in blocks(len(firsts), _BLOCK_LINKS):
        ends = np.array([firsts[block], seconds[block]])
        # Beside a small cluster, more rows of the other are taken.
        taken = np.minimum(
            sizes[ends], np.maximum(_SAMPLE_ROWS**2 // sizes[ends[::-1]], _SAMPLE_ROWS)
        )
        counts = taken[0] * taken[1]
        links = np.repeat(np.arange(len(counts)), counts)
        steps = np.array(np.divmod(concatenated_ranges(0 * counts, counts), taken[1, links]))
        own = ends[:, links]
        pairs = members[starts[own] + steps * sizes[own] // taken[:, links]]
        means[block] = np.bincount(links, search.between(*pairs)) / counts
    return means


def _agglomerate(search: Search, labels: Positions, links: Matches, limit: float) -> Positions:
    """Merge reciprocal nearest clusters, a round at a time, until no linked two are near enough."""
    n_rows = len(labels)
    firsts, seconds, means = links
    is_changed = np.bincount(labels, minlength=n_rows) > 1
    while True:
        firsts, seconds = np.sort([labels[firsts], labels[seconds]], axis=0)
        keys, kept = np.unique(firsts * n_rows + seconds, return_index=True)
        is_between = firsts[kept] != seconds[kept]
        keys, kept = keys[is_between], kept[is_between]
        firsts, seconds, means = firsts[kept], seconds[kept], means[kept]
        is_stale = is_changed[firsts] | is_changed[seconds]
        means[is_stale] = _mean_distances(search, labels, firsts[is_stale], seconds[is_stale])
        # Hashes break ties. By position, evenly spaced rows would merge only one pair a round.
        order = np.lexsort((mix_bits(keys.astype(np.uint64)), means))
        order = order[means[order] <= limit]
        if not len(order):
            return labels
        firsts, seconds, means = firsts[order], seconds[order], means[order]
        places, best = np.arange(len(order)), np.full(n_rows, len(order))
        for ends in firsts, seconds:
            np.minimum.at(best, ends, places)
        sizes = np.bincount(labels, minlength=n_rows)
        wants_first, wants_second = best[firsts] == places, best[seconds] == places
        is_merged = wants_first & wants_second
        is_merged |= wants_first & (sizes[firsts] * _ABSORBING_RATIO <= sizes[seconds])
        is_merged |= wants_second & (sizes[seconds] * _ABSORBING_RATIO <= sizes[firsts])
        labels = _merged(labels, firsts[is_merged], seconds[is_merged])
        is_changed = np.bincount(labels, minlength=n_rows) != sizes


def find_clusters(search: Search, limit: float) -> Positions:
    """Give each row's cluster. They are numbered from 0, in the order of their first rows."""
    links = search.few_nearest.take(search.few_nearest.distances <= limit)
    copies = links.take(links.distances == 0)
    labels = _merged(np.arange(search.n_rows), copies.queries, copies.rows)
    searched = np.full(search.n_rows, search.n_few)  # The most rows that each row has listed.
    while True:
        labels = _agglomerate(search, labels, links, limit)
        # The rows of a large cluster may list only each other, so its first row looks further.
        sizes = np.bincount(labels, minlength=search.n_rows)
        (crowded,) = np.nonzero(sizes > searched)
        if not len(crowded):
            return np.unique(labels, return_inverse=True)[1]
        searched[crowded] = 2 ** np.ceil(np.log2(2 * sizes[crowded]))
        parts: list[Matches] = []
        for count in np.unique(searched[crowded]).tolist():
            parts += search.in_blocks(crowded[searched[crowded] == count], count)
        links = Matches.merged(parts)
        links = links.take(links.distances <= limit)
