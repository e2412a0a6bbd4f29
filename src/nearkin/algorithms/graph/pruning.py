"""Turning candidate neighbours into edges that point in different directions, and reach all."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.graph.ivf import Numbers
from nearkin.algorithms.quantization.approx_codes import Sketch
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.ranking import (
    TAG_BITS,
    Keys,
    empty_keys,
    make_key,
    score_of,
)

Edges = NDArray[np.int32]  # A row for each node, padded with the node itself.

_BLOCK_NODES = 2048
_MAX_CANDIDATES = 512


class Lists(NamedTuple):
    """A list of nodes for each node."""

    starts: Numbers
    nodes: NDArray[np.int32]

    @classmethod
    def of(cls, table: Edges) -> "Lists":
        """View a table."""
        return cls(np.arange(len(table) + 1) * table.shape[1], table.reshape(-1))


@kernel
def _prune(
    sketch: Sketch,
    candidates: Lists,
    first: int,
    stop: int,
    slack: np.float32,
    room: int,
    fills_room: bool,
    keys: Keys,
    edges: Edges,
) -> None:
    starts, nodes = candidates
    for node in range(first, stop):
        count = 0
        for at in range(starts[node + 1], starts[node + 2] if node + 1 < stop else 0):
            sketch.fetch(nodes[at])
        for at in range(starts[node], starts[node + 1]):
            key = make_key(sketch.estimate(nodes[at], sketch, node), nodes[at])
            if nodes[at] != node and (count < keys.shape[1] or key < keys[0, count - 1]):
                place = count - (count == keys.shape[1])
                count = place + 1
                while place and keys[0, place - 1] > key:
                    keys[0, place] = keys[0, place - 1]
                    place -= 1
                keys[0, place] = key

        degree = n_spare = 0
        for place in range(count):
            key = keys[0, place]
            if degree == room or (place and key == keys[0, place - 1]):
                continue
            # A candidate that is much nearer to an earlier edge's end is reached through that.
            other, is_covered = key & TAG_BITS, False
            for edge in range(0 if fills_room and count <= room else degree):
                if slack * sketch.estimate(edges[node, edge], sketch, other) <= score_of(key):
                    is_covered = True
                    break
            if is_covered:
                keys[1, n_spare] = other
                n_spare += 1
            else:
                edges[node, degree] = other
                degree += 1
        for place in range(degree, edges.shape[1]):
            is_filled = fills_room and place < room and place - degree < n_spare
            edges[node, place] = keys[1, place - degree] if is_filled else node


def prune(
    sketch: Sketch,
    candidates: Lists,
    edges: Edges,
    room: int,
    slack: float,
    fills_room: bool,
    n_jobs: int | None,
) -> None:
    """Write up to `room` edges for each listed node; `slack` is a ratio of squared distances."""

    def run(block: slice) -> None:
        keys = empty_keys(2, _MAX_CANDIDATES)
        _prune(
            sketch,
            candidates,
            block.start,
            block.stop,
            np.float32(slack),
            room,
            fills_room,
            keys,
            edges,
        )

    run_each(run, blocks(len(candidates.starts) - 1, _BLOCK_NODES), n_jobs)


@kernel
def _list_both_ways(edges: Edges, ends: Numbers, nodes: NDArray[np.int32]) -> None:
    """Count each node's partners; or, given where its list starts, write them there."""
    for node in range(edges.shape[0]):
        for place in range(edges.shape[1]):
            other = edges[node, place]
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


def both_ways(edges: Edges) -> Lists:
    """List, for each node, those that it points to or that point to it."""
    counts = np.zeros(len(edges), np.int64)
    _list_both_ways(edges, counts, np.empty(0, np.int32))
    starts = np.concatenate([[0], np.cumsum(counts)])
    nodes = np.empty(starts[-1], np.int32)
    _list_both_ways(edges, starts.copy(), nodes)
    return Lists(starts, nodes)


@inlined
def _link(edges: Edges, source: int, target: int, room: int) -> bool:
    for place in range(room):
        if edges[source, place] == source:
            edges[source, place] = target
            return True
    return False


@kernel
def link_back(
    edges: Edges,
    first: int,
    stop: int,
    is_reached: NDArray[np.bool_],
    stack: NDArray[np.int32],
    entries: Numbers,
) -> None:
    """Give each node that no walk from the entries reaches an edge from some that it points to.

    Edges go into spare slots only. Failing that, the node before it has kept its last slot free.
    """
    for turn in range(entries.shape[0] + stop - first):
        is_entry = turn < entries.shape[0]
        node = entries[turn] if is_entry else first + turn - entries.shape[0]
        if is_reached[node]:
            continue
        is_linked = is_entry
        for place in range(0 if is_entry else edges.shape[1]):
            other = edges[node, place]
            if other != node and is_reached[other]:
                is_linked |= _link(edges, other, node, edges.shape[1] - 1)
        if not is_linked:
            _link(edges, node - 1, node, edges.shape[1])
        stack[0], is_reached[node], height = node, True, 1
        while height:
            height -= 1
            source = stack[height]
            for place in range(edges.shape[1]):
                if not is_reached[edges[source, place]]:
                    stack[height], is_reached[edges[source, place]] = edges[source, place], True
                    height += 1
