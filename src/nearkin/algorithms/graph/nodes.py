"""The two orders of a graph's nodes: one for the build and the model file, and one for search."""

from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.threads import blocks
from nearkin.algorithms.graph.pruning import Edges
from nearkin.algorithms.graph.span_scan import Int64s
from nearkin.simd.loads import aligned_zeros
from nearkin.storage.objects import check_keys
from nearkin.storage.stored_names import GRAPH_KEYS

_BLOCK_NODES = 8192


class GraphArrays(NamedTuple):
    """What a model file holds of a graph."""

    positions: Int64s  # Of each node's row.
    starts: Int64s  # The first node of each IVF list, and of the held-out nodes, which come last.
    edges: Edges


def checked_graph(state: dict[str, Any], n_rows: int) -> GraphArrays:
    """Check a stored graph."""
    check_keys("graph", state, GRAPH_KEYS)
    positions = np.array(state["positions"], np.int64)
    starts = np.array(state["starts"], np.int64)
    edges = np.array(state["edges"], np.int32, order="C")
    if not (
        np.array_equal(np.sort(positions), np.arange(n_rows))
        and starts.ndim == 1
        and len(starts) > 1
        and starts[0] == 0
        and (starts[1:] > starts[:-1]).all()
        and starts[-1] < n_rows
        and edges.ndim == 2
        and len(edges) == n_rows
        and 0 <= edges.min() <= edges.max() < n_rows
    ):
        raise ValueError("The stored graph does not fit the stored rows.")
    return GraphArrays(positions, starts, edges)


def _reordered(positions: Int64s, edges: Edges, order: Int64s) -> tuple[Int64s, Edges]:
    """Give the node ``order[i]`` the number i."""
    numbers = np.empty(len(order), np.int32)
    numbers[order] = np.arange(len(order))
    new_edges = aligned_zeros(edges.shape, np.int32)
    for block in blocks(len(order), _BLOCK_NODES):
        new_edges[block] = numbers[edges[order[block]]]
    return positions[order], new_edges


class Nodes(NamedTuple):
    """A graph whose held-out nodes end the IVF lists nearest to them, so that scans find them."""

    positions: Int64s
    starts: Int64s
    edges: Edges
    held_out: Int64s  # In their stored order.

    @classmethod
    def of(cls, graph: GraphArrays, held_out_lists: Int64s) -> tuple["Nodes", Int64s]:
        """Move the held-out nodes into their lists. Also give each node's stored number."""
        sizes = np.diff(graph.starts)
        lists = np.append(np.repeat(np.arange(len(sizes)), sizes), held_out_lists)
        order = np.argsort(lists, kind="stable")
        positions, edges = _reordered(graph.positions, graph.edges, order)
        starts = np.append(0, np.cumsum(np.bincount(lists)))
        return cls(positions, starts, edges, np.argsort(order)[graph.starts[-1] :]), order

    def stored(self) -> GraphArrays:
        """Undo `of`."""
        listed = np.delete(np.arange(len(self.positions)), self.held_out)
        positions, edges = _reordered(self.positions, self.edges, np.append(listed, self.held_out))
        return GraphArrays(positions, np.searchsorted(listed, self.starts), edges)
