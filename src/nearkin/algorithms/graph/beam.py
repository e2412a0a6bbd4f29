"""Greedy beam search: expand the nearest node that is not yet expanded, until none is left."""

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.graph.ivf import Numbers
from nearkin.algorithms.graph.pruning import Edges
from nearkin.algorithms.quantization.approx_codes import Sketch
from nearkin.simd.across import lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.loads import load, prefetch
from nearkin.simd.ranking import KEY_LANES, NO_KEY, TAG_BITS, Keys, insert_key, make_key


@inlined
def _visit(node: int, seen: NDArray[np.uint8], trail: NDArray[np.int32], count: int) -> int:
    """Add a node to the trail unless it was seen, without a branch."""
    trail[count], is_new, seen[np.uint32(node)] = node, seen[np.uint32(node)] == 0, 1
    return count + is_new


@inlined
def _fetch_edges(edges: Edges, node: int) -> None:
    for byte in range(0, edges.strides[0], CACHE_LINE):
        prefetch(edges, node * edges.strides[0] + byte)


@inlined
def _first_waiting(beams: Keys, query: int, width: int) -> int:
    """Find the first of `width` keys whose lowest bit, the mark of expansion, is clear."""
    for first in range(0, width, KEY_LANES):
        waiting = row_bits((load(beams, query * beams.shape[1] + first, KEY_LANES) & 1) == 0)[0]
        if waiting:
            return int(first + lowest_bit(waiting))
    return width


@inlined
def _mark(spans: Numbers, asked: Numbers, query: int, seen: NDArray[np.uint8], mark: int) -> None:
    for place in range(asked.shape[1]):
        span = asked[query, place]
        for node in range(np.uint64(spans[span, 0]), np.uint64(spans[span, 1])):
            seen[node] = mark


@kernel
def search_beams(
    sketch: Sketch,
    edges: Edges,
    probes: Sketch,
    spans: Numbers,
    asked: Numbers,
    width: int,
    seen: NDArray[np.uint8],
    trail: NDArray[np.int32],
    passed: Keys,
    beams: Keys,
) -> int:
    """Improve each query's beam until its `width` best nodes are expanded; count those scored.

    A beam starts with the best nodes of the spans `asked`, which need no second look. If there are
    none, its keys are on another scale, and are scored again. Nodes marked in `seen` stay out. A
    node's neighbours are fetched one step before they are scored, which hides the wait for memory.
    """
    total, last = 0, beams.shape[1] - 1
    for query in range(beams.shape[0]):
        count = scored = 0
        _mark(spans, asked, query, seen, 1)
        for place in range(beams.shape[1]):
            key = beams[query, place]
            if key != NO_KEY and asked.shape[1]:
                beams[query, place] = key + (key & TAG_BITS)
                _fetch_edges(edges, key & TAG_BITS if place < width else 0)
            elif key != NO_KEY:
                beams[query, place], count = NO_KEY, _visit(key & TAG_BITS, seen, trail, count)
        while True:
            fetched, place = count, _first_waiting(beams, query, width)
            if place < width:
                beams[query, place] |= 1
                node = (beams[query, place] & TAG_BITS) >> 1
                for edge in range(edges.shape[1]):
                    count = _visit(edges[node, edge], seen, trail, count)
            elif scored == count:
                break
            for at in range(fetched, count):
                sketch.fetch(trail[at])
            n_passed, worst = 0, beams[query, last]
            for at in range(scored, fetched):
                passed[n_passed] = make_key(
                    sketch.estimate(trail[at], probes, query), trail[at] << 1
                )
                n_passed += passed[n_passed] < worst
            for at in range(n_passed):
                insert_key(beams, query, passed[at])
                _fetch_edges(edges, (passed[at] & TAG_BITS) >> 1)
            scored = fetched
        for at in range(count):
            seen[np.uint32(trail[at])] = 0
        _mark(spans, asked, query, seen, 0)
        for place in range(beams.shape[1]):
            key = beams[query, place]
            beams[query, place] = key if key == NO_KEY else key & ~TAG_BITS | (key & TAG_BITS) >> 1
        total += count
    return total
