"""Linking new nodes into a built graph, as FreshDiskANN does (Singh and others, 2021).

A search for a new node gives its candidates, and RobustPrune chooses its edges among them. Its
neighbours then get edges back to it. Those go into free slots of a second table, and replace no
edge. So the graph as it was can still be searched, by leaving the newer nodes out.
"""

import numpy as np

from nearkin.algorithms.graph.build import ALPHA
from nearkin.algorithms.graph.pruning import AdjacencyLists, Edges, robust_prune
from nearkin.algorithms.graph.span_scan import CodePanels, scanning_step
from nearkin.algorithms.quantization.approx_codes import ApproxCodes, ApproxCodeSet
from nearkin.algorithms.quantization.codes import slice_codes
from nearkin.simd.compiler import kernel
from nearkin.simd.selection import NO_KEY, TAG_MASK, Keys, empty_keys

# The `edits` benchmarks bear on these.
BACK_EDGES = 16  # The slots of each node. They fill one cache line.
INSERTION_EF = 24
BATCH_NODES = 256
_BATCH_CANDIDATES = 16


@kernel
def _add_back_edges(edges: Edges, back_edges: Edges, first: int, stop: int) -> None:
    """Link each new node's neighbours to it. A slot holds the XOR of its two ends, or 0 if free."""
    for node in range(first, stop):
        for position in range(edges.shape[1]):
            other = edges[node, position]
            is_linked = False
            for back in range(edges.shape[1]):
                is_linked |= edges[other, back] == node
            if other == node or is_linked:
                continue
            for slot in range(back_edges.shape[1]):
                if back_edges[other, slot] == 0:
                    back_edges[other, slot] = other ^ node
                    break


def _nearest_in_batch(codes: ApproxCodes) -> Keys:
    """Give each new node the nearest of the others, which a search cannot find yet."""
    count = len(codes.packed_codes)
    keys = empty_keys(count, _BATCH_CANDIDATES)
    whole, probes = np.array([[0, count]]), np.zeros((count, 1), np.int64)
    scanning_step(CodePanels.of(codes), whole, probes, 1, codes, keys)(count)
    return keys


def link_nodes(
    node_codes: ApproxCodeSet, edges: Edges, back_edges: Edges, new: slice, found: Keys
) -> None:
    """Give edges to the `new` nodes, whose codes are in place, and to their neighbours.

    `found` holds the keys of the older nodes that a search found for each of them.
    """
    in_batch = _nearest_in_batch(slice_codes(node_codes.routing_codes, new))
    keys = np.hstack([found, np.where(in_batch == NO_KEY, NO_KEY, in_batch + new.start)])
    nodes = np.arange(new.start, new.stop)[:, None]
    candidates = np.where(keys == NO_KEY, nodes, keys & TAG_MASK).astype(np.int32)
    robust_prune(
        node_codes.search_codes,
        AdjacencyLists.of(candidates),
        edges,
        max_degree=edges.shape[1] * 3 // 4,
        alpha=ALPHA,
        keep_pruned=True,
        n_jobs=1,
        first_node=new.start,
    )
    _add_back_edges(edges, back_edges, new.start, new.stop)
