"""Choosing each node's edges by Vamana's RobustPrune, and making every node reachable."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.graph.span_scan import Int64s
from nearkin.algorithms.quantization.approx_codes import ApproxCodes
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.selection import TAG_MASK, Keys, empty_keys, make_key, score_of

Edges = NDArray[np.int32]  # A row for each node, padded with the node itself.

_BLOCK_NODES = 2048
_MAX_CANDIDATES = 512  # A hub has very many reverse edges; only so many of the nearest are tried.


class AdjacencyLists(NamedTuple):
    """A list of nodes for each node, in CSR form."""

    starts: Int64s
    nodes: NDArray[np.int32]

    @classmethod
    def of(cls, table: Edges) -> "AdjacencyLists":
        """View a table that has a row for each node."""
        return cls(np.arange(len(table) + 1) * table.shape[1], table.reshape(-1))


@kernel
def _robust_prune(
    codes: ApproxCodes,
    candidates: AdjacencyLists,
    first_node: int,
    first: int,
    stop: int,
    alpha: np.float32,
    max_degree: int,
    keep_pruned: bool,
    keys: Keys,
    edges: Edges,
) -> None:
    starts, nodes = candidates
    for listed in range(first, stop):
        node = first_node + listed
        count = 0
        if listed + 1 < stop:
            for at in range(starts[listed + 1], starts[listed + 2]):
                codes.prefetch_row(nodes[at])
        for at in range(starts[listed], starts[listed + 1]):  # An insertion sort by distance.
            key = make_key(codes.estimate(nodes[at], codes, node), nodes[at])
            if nodes[at] != node and (count < keys.shape[1] or key < keys[0, count - 1]):
                position = count - (count == keys.shape[1])
                count = position + 1
                while position and keys[0, position - 1] > key:
                    keys[0, position] = keys[0, position - 1]
                    position -= 1
                keys[0, position] = key

        degree = n_pruned = 0
        for position in range(count):
            key = keys[0, position]
            if degree == max_degree or (position and key == keys[0, position - 1]):
                continue
            # A candidate that is much nearer to a chosen neighbour is reached through that.
            other = key & TAG_MASK
            is_occluded = False
            if not keep_pruned or count > max_degree:
                for edge in range(degree):
                    if alpha * codes.estimate(edges[node, edge], codes, other) <= score_of(key):
                        is_occluded = True
                        break
            if is_occluded:
                keys[1, n_pruned] = other
                n_pruned += 1
            else:
                edges[node, degree] = other
                degree += 1
        for position in range(degree, edges.shape[1]):
            is_filled = keep_pruned and position < max_degree and position - degree < n_pruned
            edges[node, position] = keys[1, position - degree] if is_filled else node


def robust_prune(
    codes: ApproxCodes,
    candidates: AdjacencyLists,
    edges: Edges,
    *,
    max_degree: int,
    alpha: float,
    keep_pruned: bool,
    n_jobs: int | None,
    first_node: int = 0,
) -> None:
    """Write up to `max_degree` edges for each node from `first_node` on that has candidates.

    Candidates are taken nearest first. One is pruned if its squared distance to the node is at
    least `alpha` times that to a neighbour already chosen. With `keep_pruned`, the nearest pruned
    candidates fill the slots that are left.
    """

    def run(block: slice) -> None:
        keys = empty_keys(2, _MAX_CANDIDATES)
        _robust_prune(
            codes,
            candidates,
            first_node,
            block.start,
            block.stop,
            np.float32(alpha),
            max_degree,
            keep_pruned,
            keys,
            edges,
        )

    run_each(run, blocks(len(candidates.starts) - 1, _BLOCK_NODES), n_jobs)


@kernel
def _list_undirected(edges: Edges, ends: Int64s, nodes: NDArray[np.int32]) -> None:
    """Count each node's neighbours in either direction; or, given `nodes`, write them there."""
    for node in range(edges.shape[0]):
        for position in range(edges.shape[1]):
            other = edges[node, position]
            if other == node:
                break
            is_mutual = False
            for back in range(edges.shape[1]):
                is_mutual |= edges[other, back] == node
            if nodes.shape[0]:
                nodes[ends[node]] = other
                if not is_mutual:
                    nodes[ends[other]] = node
            ends[node] += 1
            ends[other] += not is_mutual


def symmetrize(edges: Edges) -> AdjacencyLists:
    """List, for each node, those that it points to or that point to it."""
    counts = np.zeros(len(edges), np.int64)
    _list_undirected(edges, counts, np.empty(0, np.int32))
    starts = np.concatenate([[0], np.cumsum(counts)])
    nodes = np.empty(starts[-1], np.int32)
    _list_undirected(edges, starts.copy(), nodes)
    return AdjacencyLists(starts, nodes)


@inlined
def _link(edges: Edges, source: int, target: int, max_degree: int) -> bool:
    """Add an edge in the first free slot below `max_degree`, and say whether there was one."""
    for position in range(max_degree):
        if edges[source, position] == source:
            edges[source, position] = target
            return True
    return False


@kernel
def connect_unreachable(
    edges: Edges,
    first: int,
    stop: int,
    is_reached: NDArray[np.bool_],
    stack: NDArray[np.int32],
    entries: Int64s,
) -> None:
    """Make the nodes from `first` to `stop` reachable from the `entries`.

    An unreachable node gets a back edge from each reachable neighbour that has a free slot. Failing
    that, it gets one from the node before it, whose last slot is reserved for this.
    """
    for step in range(entries.shape[0] + stop - first):
        is_entry = step < entries.shape[0]
        node = entries[step] if is_entry else first + step - entries.shape[0]
        if is_reached[node]:
            continue
        is_linked = is_entry
        if not is_entry:
            for position in range(edges.shape[1]):
                other = edges[node, position]
                if other != node and is_reached[other]:
                    is_linked |= _link(edges, other, node, edges.shape[1] - 1)
        if not is_linked:
            _link(edges, node - 1, node, edges.shape[1])
        stack[0] = node
        is_reached[node] = True
        height = 1
        while height:
            height -= 1
            source = stack[height]
            for position in range(edges.shape[1]):
                target = edges[source, position]
                if not is_reached[target]:
                    stack[height] = target
                    is_reached[target] = True
                    height += 1
