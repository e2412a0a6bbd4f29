"""Greedy beam search: expand the nearest node that is not yet expanded, until none is left."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Int64s
from nearkin.algorithms.graph.pruning import Edges
from nearkin.algorithms.quantization.approx_codes import ApproxCodes, SplitCodes
from nearkin.simd.across import lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.loads import load, prefetch
from nearkin.simd.selection import KEY_LANES, NO_KEY, TAG_MASK, Keys, insert_key, make_key

_VISITED = 1
EXCLUDED = 2


class SplitEdges(NamedTuple):
    """The edges of the built nodes, and in arrays of their own those that insertions made."""

    built: Edges
    inserted: Edges  # From the inserted nodes.
    back: Edges  # To the inserted nodes, from any node. It has no columns if there are none.


@inlined
def _visit(
    table: Edges,
    row: int,
    flip: int,
    visited: NDArray[np.uint8],
    visited_nodes: NDArray[np.int32],
    count: int,
) -> int:
    """Append the unvisited nodes of one row of edges, each XOR `flip`, without a branch."""
    for edge in range(np.uint64(table.shape[1])):
        node = np.uint32(table[np.uint64(row), edge] ^ flip)
        mark = visited[node]
        visited_nodes[np.uint64(count)] = node
        visited[node] = mark | _VISITED
        count += mark == 0
    return count


@inlined
def _locate(edges: SplitEdges, node: int) -> tuple[Edges, int]:
    """Give the table that holds a node's own edges, and its row there."""
    n_built = edges.built.shape[0]
    return (edges.built, node) if node < n_built else (edges.inserted, node - n_built)


@inlined
def _prefetch_edges(edges: SplitEdges, node: int) -> None:
    table, row = _locate(edges, node)
    size = edges.built.strides[0]
    for byte in range(row * size, (row + 1) * size, CACHE_LINE):
        prefetch(table, byte)
    if edges.back.shape[1]:
        prefetch(edges.back, node * edges.back.strides[0])


@inlined
def _first_unexpanded(beams: Keys, query: int, ef: int) -> int:
    """Find the first of `ef` keys whose lowest bit, the mark of expansion, is clear."""
    for first in range(0, ef, KEY_LANES):
        pending = row_bits((load(beams, query * beams.shape[1] + first, KEY_LANES) & 1) == 0)[0]
        if pending:
            return int(first + lowest_bit(pending))
    return ef


@inlined
def _mark_spans(
    spans: Int64s, probes: Keys, n_probes: int, query: int, visited: NDArray[np.uint8], mark: int
) -> None:
    """Set or clear the visited mark of every node in a query's probed spans."""
    for position in range(n_probes):
        if probes[query, position] != NO_KEY:
            span = probes[query, position] & TAG_MASK
            for node in range(np.uint64(spans[span, 0]), np.uint64(spans[span, 1])):
                visited[node] = visited[node] & EXCLUDED | mark


@kernel
def search_beams(
    codes: SplitCodes,
    edges: SplitEdges,
    query_codes: ApproxCodes,
    spans: Int64s,
    probes: Keys,
    n_probes: int,
    ef: int,
    width: int,
    visited: NDArray[np.uint8],
    visited_nodes: NDArray[np.int32],
    passed: Keys,
    beams: Keys,
    n_scored: Int64s,
    n_queries: int,
) -> None:
    """Improve each query's beam until its `ef` best nodes are expanded; count the nodes scored.

    A beam starts with the best nodes of the first `n_probes` spans in `probes`, whose nodes are not
    scored again. With no probes, its keys came from other codes, and are scored again. Nodes that
    are `EXCLUDED` in `visited` stay out. A node's neighbours are prefetched one step before they
    are scored. The search ends early if `visited_nodes` is full.

    During the search, a key's tag is the node shifted left by one, above an "expanded" bit.
    """
    last = beams.shape[1] - 1
    max_count = visited_nodes.shape[0] - 1 - edges.built.shape[1] - edges.back.shape[1]
    for query in range(n_queries):
        count = scored = 0
        _mark_spans(spans, probes, n_probes, query, visited, _VISITED)
        for position in range(beams.shape[1]):
            key = beams[query, position]
            if key != NO_KEY and n_probes:
                beams[query, position] = key + (key & TAG_MASK)
                _prefetch_edges(edges, key & TAG_MASK if position < ef else 0)
            elif key != NO_KEY:
                visited[key & TAG_MASK], visited_nodes[count] = _VISITED, key & TAG_MASK
                count += 1
                beams[query, position] = NO_KEY
        while True:
            fetched = count
            n_expanded = 0
            while n_expanded < width and count <= max_count:
                position = _first_unexpanded(beams, query, ef)
                if position >= ef:
                    break
                beams[query, position] |= 1
                node = (beams[query, position] & TAG_MASK) >> 1
                table, row = _locate(edges, node)
                count = _visit(table, row, 0, visited, visited_nodes, count)
                count = _visit(edges.back, node, node, visited, visited_nodes, count)
                n_expanded += 1
            if not n_expanded and scored == count:
                break
            for at in range(fetched, count):
                codes.prefetch_row(visited_nodes[at])
            # No address in this loop depends on a score, so that the CPU overlaps the nodes.
            for at in range(np.uint64(fetched - scored)):
                node = visited_nodes[np.uint64(scored) + at]
                passed[at] = make_key(codes.estimate(node, query_codes, query), node << 1)
            n_passed = 0
            worst = beams[query, last]
            for at in range(np.uint64(fetched - scored)):
                key = passed[at]
                passed[np.uint64(n_passed)] = key
                n_passed += key < worst
            for at in range(n_passed):
                insert_key(beams, query, passed[at])
                _prefetch_edges(edges, (passed[at] & TAG_MASK) >> 1)
            scored = fetched
        for at in range(count):
            visited[np.uint32(visited_nodes[at])] = 0
        _mark_spans(spans, probes, n_probes, query, visited, 0)
        for position in range(beams.shape[1]):
            key = beams[query, position]
            beams[query, position] = (
                key if key == NO_KEY else key & ~TAG_MASK | (key & TAG_MASK) >> 1
            )
        n_scored[query] = count
