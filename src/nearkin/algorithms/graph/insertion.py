"""Linking new nodes into a built graph, as FreshDiskANN does (Singh and others, 2021).

A search for a new node gives its candidates, and RobustPrune chooses its edges among them. Its
neighbours then get edges back to it. Those go into free slots of a second table, and replace no
edge. So the graph as it was can still be searched, by leaving the newer nodes out.
"""

from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import read_only
from nearkin.algorithms.graph.beam import SplitEdges
from nearkin.algorithms.graph.build import ALPHA
from nearkin.algorithms.graph.pruning import AdjacencyLists, Edges, robust_prune
from nearkin.algorithms.graph.span_scan import whole_scan_step
from nearkin.algorithms.quantization.approx_codes import ApproxCodes, ApproxCodeSet
from nearkin.algorithms.quantization.codes import take_codes
from nearkin.metrics.base import Rows
from nearkin.simd.compiler import kernel
from nearkin.simd.loads import aligned_zeros
from nearkin.simd.selection import NO_KEY, TAG_MASK, Keys, empty_keys

# The `edits` benchmarks bear on these.
BACK_EDGES = 16  # The slots of each node. They fill one cache line.
INSERTION_EF = 24
BATCH_NODES = 256
_BATCH_CANDIDATES = 16  # A new node's candidate neighbours from its own batch.


@kernel
def _add_back_edges(edges: Edges, back_edges: Edges, n_built: int, first: int, stop: int) -> None:
    """Link each new node's neighbours to it. `edges` are those of the inserted nodes.

    A slot holds the XOR of the edge's two ends. So a free slot, which is 0, reads as an edge from a
    node to itself. Only a neighbour of the same batch may already point to the new node.
    """
    for node in range(first, stop):
        for other in edges[node - n_built]:
            is_linked = other == node
            for back in range(edges.shape[1] if other >= first else 0):
                is_linked |= edges[other - n_built, back] == node
            for slot in range(0 if is_linked else back_edges.shape[1]):
                if back_edges[other, slot] == 0:
                    back_edges[other, slot] = other ^ node
                    break


class Insertions(NamedTuple):
    """What inserted nodes add to a graph, in arrays of a fixed capacity.

    The built nodes' arrays are never written, so they may be a mapped file's. An inserted node's
    number is also its row's position. Space that is never written takes no memory.
    """

    rows: Rows
    codes: ApproxCodeSet
    edges: Edges
    back_edges: Edges

    @classmethod
    def empty(cls, like: Rows, codes: ApproxCodeSet, edges: Edges, capacity: int) -> "Insertions":
        """Allocate for so many rows like these, beside the codes and edges of the built nodes."""
        back_shape = (len(edges) + capacity, BACK_EDGES) if capacity else (0, 0)
        return cls(
            aligned_zeros((capacity, like.shape[1]), like.dtype),
            codes.zeros_like(capacity),
            aligned_zeros((capacity, edges.shape[1]), np.int32),
            aligned_zeros(back_shape, np.int32),
        )

    def beside(self, built: Edges) -> SplitEdges:
        """Give all the edges, as a search takes them."""
        return SplitEdges(built, read_only(self.edges.view()), self.back_edges)

    def insert(
        self, built: ApproxCodes, start: int, codes: ApproxCodeSet, width: int, found: Keys
    ) -> None:
        """Give the nodes from the `start`-th inserted one on their codes and edges.

        `built` are the search codes of the built nodes. `found` holds the keys of the older nodes
        that a search found for each new one.
        """
        n_built, count = len(built.row_stats), len(found)
        own = slice(start, start + count)
        self.codes.put(own, codes)
        in_batch = empty_keys(count, _BATCH_CANDIDATES)  # A search cannot find these yet.
        whole_scan_step(codes.routing_codes, width, codes.routing_codes, in_batch)(count)
        first = n_built + start
        keys = np.hstack([found, np.where(in_batch == NO_KEY, NO_KEY, in_batch + first)])
        new = np.arange(first, first + count)[:, None]
        candidates = np.hstack([new, np.where(keys == NO_KEY, new, keys & TAG_MASK)])

        # Prune on one small table of the codes of all the nodes involved. The new ones come last.
        nodes, numbers = np.unique(candidates, return_inverse=True)
        n_old = np.searchsorted(nodes, n_built)
        table = take_codes(built, nodes)
        newer = take_codes(self.codes.search_codes, nodes[n_old:] - n_built)
        table.packed_codes[n_old:], table.row_stats[n_old:] = newer
        edges = self.edges[own]
        listed = AdjacencyLists.of(numbers.astype(np.int32))
        max_degree = edges.shape[1] * 3 // 4
        robust_prune(table, listed, len(nodes) - count, edges, max_degree=max_degree, alpha=ALPHA)
        edges[:] = nodes[edges]
        _add_back_edges(self.edges, self.back_edges, n_built, first, first + count)
