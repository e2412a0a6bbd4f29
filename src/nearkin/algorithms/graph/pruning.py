"""Choosing each node's edges by Vamana's RobustPrune, and making every node reachable."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Int64s
from nearkin.algorithms.quantization.approx_codes import ApproxCodes
from nearkin.algorithms.quantization.codes import read_only_codes
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.loads import prefetch
from nearkin.simd.selection import TAG_MASK, Keys, empty_keys, make_key, score_of

Edges = NDArray[np.int32]  # A row for each node, padded with the node itself.

_MAX_CANDIDATES = 512  # A hub has very many reverse edges; only so many of the nearest are tried.


class AdjacencyLists(NamedTuple):
    """A list of nodes for each node, in CSR form."""

    starts: Int64s
    nodes: NDArray[np.int32]

    @classmethod
    def of(cls, table: Edges) -> "AdjacencyLists":
        """View a table that has a row for each node."""
        return cls(np.arange(len(table) + 1) * table.shape[1], table.reshape(-1))


@inlined
def _insert_by_distance(codes: ApproxCodes, node: int, other: int, keys: Keys, count: int) -> int:
    """Add a candidate to the `count` sorted ones, unless too many are nearer. Give their number."""
    key = make_key(codes.estimate(other, codes, node), other)
    if other != node and (count < keys.shape[1] or key < keys[0, count - 1]):
        position = count - (count == keys.shape[1])
        count = position + 1
        while position and keys[0, position - 1] > key:
            keys[0, position] = keys[0, position - 1]
            position -= 1
        keys[0, position] = key
    return count


@kernel
def _robust_prune(
    codes: ApproxCodes,
    candidates: AdjacencyLists,
    first_node: int,
    alpha: np.float32,
    max_degree: int,
    keep_pruned: bool,
    keeps_own: bool,
    keys: Keys,
    edges: Edges,
) -> None:
    starts, nodes = candidates
    for listed in range(edges.shape[0]):
        node, own = first_node + listed, edges[listed]
        if listed + 1 < edges.shape[0]:
            for at in range(starts[listed + 1], starts[listed + 2]):
                codes.prefetch_row(nodes[at])
            for edge in range(max_degree if keeps_own else 0):
                codes.prefetch_row(edges[listed + 1, edge])
        count = n_own = 0
        while keeps_own and n_own < max_degree and own[n_own] != node:
            n_own += 1
        for at in range(starts[listed] - n_own, starts[listed + 1]):
            is_own = at < starts[listed]
            other = own[at - starts[listed] + n_own] if is_own else nodes[at]
            is_repeat = False
            for edge in range(np.uint64(0 if is_own else n_own)):
                is_repeat |= own[edge] == other
            if not is_repeat:
                count = _insert_by_distance(codes, node, other, keys, count)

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
                    if alpha * codes.estimate(own[edge], codes, other) <= score_of(key):
                        is_occluded = True
                        break
            if is_occluded:
                keys[1, n_pruned] = other
                n_pruned += 1
            else:
                own[degree] = other
                degree += 1
        for position in range(degree, own.shape[0]):
            is_filled = keep_pruned and position < max_degree and position - degree < n_pruned
            own[position] = keys[1, position - degree] if is_filled else node


def robust_prune(
    codes: ApproxCodes,
    candidates: AdjacencyLists,
    first_node: int,
    edges: Edges,
    *,
    max_degree: int,
    alpha: float,
    keep_pruned: bool = True,
    keeps_own: bool = False,
) -> None:
    """Write up to `max_degree` edges into each row of `edges`, whose nodes start at `first_node`.

    Candidates are taken nearest first. One is pruned if its squared distance to the node is at
    least `alpha` times that to a neighbour already chosen. With `keep_pruned`, the nearest pruned
    candidates fill the slots that are left. With `keeps_own`, a node's present edges are candidates
    too.
    """
    rules = np.float32(alpha), max_degree, keep_pruned, keeps_own
    keys = empty_keys(2, _MAX_CANDIDATES)
    _robust_prune(read_only_codes(codes), candidates, first_node, *rules, keys, edges)


@kernel
def _list_sources(edges: Edges, spans: Int64s, ends: Int64s, nodes: NDArray[np.int32]) -> None:
    """Count the edges into each node in `ends`. Given `nodes`, write their sources before those."""
    for span in range(spans.shape[0]):
        for node in range(spans[span, 0], spans[span, 1]):
            for other in edges[node]:
                if other == node:
                    break
                if nodes.shape[0]:
                    ends[other] -= 1
                    nodes[ends[other]] = node
                else:
                    ends[other] += 1


def reverse_edges(edges: Edges, spans: Int64s) -> AdjacencyLists:
    """List, for each node, those in some spans that point to it."""
    starts = np.zeros(len(edges) + 1, np.int64)
    _list_sources(edges, spans, starts, np.empty(0, np.int32))
    nodes = np.empty(np.cumsum(starts, out=starts)[-1], np.int32)
    _list_sources(edges, spans, starts, nodes)
    return AdjacencyLists(starts, nodes)


@inlined
def _link(edges: Edges, source: int, target: int, max_degree: int) -> bool:
    """Add an edge in the first free slot below `max_degree`, and say whether there was one."""
    for position in range(max_degree):
        if edges[source, position] == source:
            edges[source, position] = target
            return True
    return False


@inlined
def _mark_reachable(
    edges: Edges, node: int, is_reached: NDArray[np.bool_], stack: NDArray[np.int32]
) -> None:
    stack[0] = node
    is_reached[node] = True
    height = 1
    while height:
        height -= 1
        for target in edges[stack[height]]:
            if not is_reached[target]:
                prefetch(edges, target * edges.strides[0])
                stack[height] = target
                is_reached[target] = True
                height += 1


@kernel
def connect_unreachable(
    edges: Edges,
    spans: Int64s,
    starts_are_entries: bool,
    is_reached: NDArray[np.bool_],
    stack: NDArray[np.int32],
) -> None:
    """Make the nodes of some spans reachable from the entries, and from those reached before.

    An unreachable node gets a back edge from each reachable neighbour that has a free slot. Failing
    that, it gets one from the node before it, whose last slot is reserved for this.
    """
    for is_entry in range(int(starts_are_entries), -1, -1):
        for span in range(spans.shape[0]):
            for node in range(spans[span, 0], spans[span, 0] + 1 if is_entry else spans[span, 1]):
                if is_reached[node]:
                    continue
                is_linked = is_entry == 1
                for other in edges[node, : 0 if is_entry else edges.shape[1]]:
                    if other != node and is_reached[other]:
                        is_linked |= _link(edges, other, node, edges.shape[1] - 1)
                if not is_linked:
                    _link(edges, node - 1, node, edges.shape[1])
                _mark_reachable(edges, node, is_reached, stack)


@kernel
def renumber_edges(
    edges: Edges, numbers: NDArray[np.int32], first: int, stop: int, renumbered: Edges
) -> None:
    """Copy the edges of some nodes under new `numbers`, in which -1 stands for a removed node.

    An edge to a removed node is led on to the first of that node's own neighbours that is new here.
    """
    for old_node in range(first, stop):
        node = numbers[old_node]
        if node < 0:
            continue
        own, degree, has_lost = renumbered[node], 0, False
        for edge in range(np.uint64(edges.shape[1])):
            other = np.uint32(edges[old_node, edge])
            own[np.uint64(degree)] = number = numbers[other]
            degree += (number >= 0) & (other != old_node)
            has_lost |= number < 0
        for other in edges[old_node, : edges.shape[1] if has_lost else 0]:
            for onward in edges[other, : edges.shape[1] if numbers[other] < 0 else 0]:
                is_new = numbers[onward] >= 0 and onward != old_node
                for edge in range(degree):
                    is_new &= own[edge] != numbers[onward]
                if is_new:
                    own[degree] = numbers[onward]
                    degree += 1
                    break
        for edge in range(degree, own.shape[0]):
            own[edge] = node
