"""Greedy beam search: expand the nearest node that is not yet expanded, until none is left."""

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.graph.pruning import Edges
from nearkin.algorithms.graph.span_scan import Int64s
from nearkin.algorithms.quantization.approx_codes import ApproxCodes
from nearkin.simd.across import lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.loads import load, prefetch
from nearkin.simd.selection import KEY_LANES, NO_KEY, TAG_MASK, Keys, insert_key, make_key

_VISITED = 1
EXCLUDED = 2


@inlined
def _visit(
    node: int, visited: NDArray[np.uint8], visited_nodes: NDArray[np.int32], count: int
) -> int:
    """Append a node to `visited_nodes` unless it was visited before, without a branch."""
    is_new = visited[np.uint32(node)] == 0
    visited_nodes[count] = node
    visited[np.uint32(node)] |= _VISITED
    return count + is_new


@inlined
def _prefetch_edges(edges: Edges, back_edges: Edges, node: int) -> None:
    for byte in range(0, edges.strides[0], CACHE_LINE):
        prefetch(edges, node * edges.strides[0] + byte)
    if back_edges.shape[1]:
        prefetch(back_edges, node * back_edges.strides[0])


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
    codes: ApproxCodes,
    edges: Edges,
    back_edges: Edges,
    query_codes: ApproxCodes,
    spans: Int64s,
    probes: Keys,
    n_probes: int,
    ef: int,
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
    are scored.

    `back_edges` lead to inserted nodes, and have no columns if there are none.

    During the search, a key's tag is the node shifted left by one, above an "expanded" bit.
    """
    last = beams.shape[1] - 1
    for query in range(n_queries):
        count = scored = 0
        _mark_spans(spans, probes, n_probes, query, visited, _VISITED)
        for position in range(beams.shape[1]):
            key = beams[query, position]
            if key != NO_KEY and n_probes:
                beams[query, position] = key + (key & TAG_MASK)
                _prefetch_edges(edges, back_edges, key & TAG_MASK if position < ef else 0)
            elif key != NO_KEY:
                count = _visit(key & TAG_MASK, visited, visited_nodes, count)
                beams[query, position] = NO_KEY
        while True:
            fetched = count
            position = _first_unexpanded(beams, query, ef)
            if position < ef:
                beams[query, position] |= 1
                node = (beams[query, position] & TAG_MASK) >> 1
                for edge in range(edges.shape[1]):
                    count = _visit(edges[node, edge], visited, visited_nodes, count)
                for edge in range(back_edges.shape[1]):
                    count = _visit(back_edges[node, edge] ^ node, visited, visited_nodes, count)
            elif scored == count:
                break
            for at in range(fetched, count):
                codes.prefetch_row(visited_nodes[at])
            n_passed = 0
            worst = beams[query, last]
            for at in range(scored, fetched):
                score = codes.estimate(visited_nodes[at], query_codes, query)
                passed[n_passed] = make_key(score, visited_nodes[at] << 1)
                n_passed += passed[n_passed] < worst
            for at in range(n_passed):
                insert_key(beams, query, passed[at])
                _prefetch_edges(edges, back_edges, (passed[at] & TAG_MASK) >> 1)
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
