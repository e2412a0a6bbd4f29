"""Choosing a graph's edges without searching it: dense products between IVF lists, then pruning.

Every step writes each node's own row from fixed inputs, so threads cannot change the result.
"""

from functools import partial

import numpy as np

from nearkin._utils.arrays import Int64s
from nearkin._utils.threads import balanced_blocks, map_each
from nearkin.algorithms.graph.geometry import Geometry
from nearkin.algorithms.graph.ivf import MAX_SPAN, Centroids, Lists
from nearkin.algorithms.graph.pruning import (
    AdjacencyLists,
    Edges,
    connect_unreachable,
    reverse_edges,
    robust_prune,
)
from nearkin.algorithms.graph.span_scan import scanning_step
from nearkin.algorithms.quantization.approx_codes import ApproxCodes, ApproxCodeSet
from nearkin.algorithms.quantization.codes import slice_codes
from nearkin.simd.loads import aligned_zeros
from nearkin.simd.selection import NO_KEY, TAG_MASK, empty_keys

_BUILD_NPROBE = 24  # A node's candidate edges come from so many of its nearest lists.
_BLOCK_NODES = 8192
ALPHA = 1.2  # Vamana's alpha, here a ratio of squared distances.
_SPARE_SLOTS = 3  # Of each node, for `connect_unreachable`.


class _CandidateFinder:
    """Lists a node's nearest nodes in the lists that it probes. No held-out node is among them."""

    def __init__(self, codes: ApproxCodes, width: int, lists: Lists) -> None:
        self._codes, self._width, self._lists = codes, width, lists
        # A huge list is cut into spans, of which a node probes just one.
        starts, ends = lists.spans(with_held_out=False).T
        self._n_spans = -(-(ends - starts) // MAX_SPAN)
        self._first_spans = np.cumsum(self._n_spans) - self._n_spans
        owners = np.repeat(np.arange(len(starts)), self._n_spans)
        firsts = starts[owners] + (np.arange(len(owners)) - self._first_spans[owners]) * MAX_SPAN
        self._spans = np.column_stack([firsts, np.minimum(firsts + MAX_SPAN, ends[owners])])

    def find(self, block: slice, nearest_lists: Int64s, count: int) -> AdjacencyLists:
        """Give each node's `count` nearest, and the central node of its own list."""
        nodes = np.arange(block.start, block.stop)[:, None]
        probed = self._first_spans[nearest_lists] + nodes % self._n_spans[nearest_lists]
        # The node's own span goes first.
        own = np.searchsorted(self._spans[:, 0], nodes, "right") - 1
        probed = np.hstack([own, np.where(probed == own, NO_KEY, probed)])
        keys = empty_keys(len(nodes), count)
        queries = slice_codes(self._codes, block)
        step = scanning_step(
            self._codes, self._width, self._spans, probed, probed.shape[1], queries, keys
        )
        step(len(nodes))
        nearest = np.where(keys == NO_KEY, nodes, keys & TAG_MASK)[:, :count]
        central = self._lists.starts[self._lists.lists_of(nodes)]
        return AdjacencyLists.of(np.hstack([nearest, central], dtype=np.int32))


def build_edges(
    codes: ApproxCodeSet,
    geometry: Geometry,
    lists: Lists,
    centroids: Centroids,
    degree: int,
    n_jobs: int | None,
) -> Edges:
    """Give each node up to `degree` edges. The codes are in the order of the nodes."""
    n_nodes = len(lists.positions)
    routing_codes = geometry.for_edges(codes.routing_codes)
    is_one_part = codes.search_codes is codes.routing_codes
    prune = partial(robust_prune, routing_codes if is_one_part else codes.search_codes, alpha=ALPHA)
    finder = _CandidateFinder(routing_codes, centroids.width, lists)
    edges = aligned_zeros((n_nodes, degree), np.int32)
    max_degree = degree - _SPARE_SLOTS
    slices = balanced_blocks(n_nodes, 1024, _BLOCK_NODES, n_jobs)

    def link_to_nearest(block: slice) -> None:
        own_codes = geometry.for_lists(slice_codes(codes.routing_codes, block))
        nearest_lists = centroids.nearest(own_codes, _BUILD_NPROBE) & TAG_MASK
        candidates = finder.find(block, nearest_lists, degree + degree // 4)
        most = min(max_degree, degree * 3 // 4)
        prune(candidates, block.start, edges[block], max_degree=most, keep_pruned=False)

    def link_back(block: slice) -> None:
        candidates = reverse._replace(starts=reverse.starts[block.start : block.stop + 1])
        prune(candidates, block.start, edges[block], max_degree=max_degree, keeps_own=True)

    map_each(link_to_nearest, slices, n_jobs, "Finding neighbours")
    listed = lists.spans(with_held_out=False)
    reverse = reverse_edges(edges, listed)
    map_each(link_back, slices, n_jobs, "Linking neighbours")

    is_reached = np.zeros(n_nodes, bool)
    stack = np.empty(n_nodes, np.int32)
    connect_unreachable(edges, listed, True, is_reached, stack)
    # The held-out nodes only take spare slots, so the graph without them can still be searched.
    held_out = np.column_stack([listed[:, 1], lists.starts[1:]])
    connect_unreachable(edges, held_out, False, is_reached, stack)
    return edges
