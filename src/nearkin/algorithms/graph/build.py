"""Building the graph without searching it: dense products between nearby IVF lists, then pruning.

Every step writes each node's own row from fixed inputs, so threads cannot change the result.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.graph.ivf import (
    MAX_SPAN,
    group_by_list,
    train_centroids,
)
from nearkin.algorithms.graph.pruning import (
    AdjacencyLists,
    Edges,
    connect_unreachable,
    robust_prune,
    symmetrize,
)
from nearkin.algorithms.graph.span_scan import CodePanels, Int64s, scanning_step
from nearkin.algorithms.quantization.approx_codes import ApproxCodes, ApproxCodeSet
from nearkin.algorithms.quantization.codes import slice_codes
from nearkin.algorithms.recall.calibration import held_out_count
from nearkin.simd.loads import aligned_zeros
from nearkin.simd.selection import NO_KEY, TAG_MASK, empty_keys

_BUILD_NPROBE = 24  # A node's candidate edges come from so many of its nearest lists.
_BLOCK_NODES = 8192
ALPHA = 1.2  # Vamana's alpha, here a ratio of squared distances.
_SPARE_SLOTS = 3  # Of each node, for `connect_unreachable`.


class Partition(NamedTuple):
    """The rows as nodes, numbered list by list, the most central first and the held-out last."""

    positions: Int64s  # Of each node's row.
    starts: Int64s  # Of each IVF list, and of the held-out nodes.
    probed_lists: NDArray[np.int32]  # Each node's nearest lists.


def partition_rows(routing_codes: ApproxCodes, width: int, params: BuildParams) -> Partition:
    """Hold some rows out for the calibration, and cluster the others into IVF lists."""
    rng = params.rng()
    n_rows = len(routing_codes.packed_codes)
    held_out, others = np.split(rng.permutation(n_rows), [held_out_count(n_rows)])
    others.sort()
    centroids = train_centroids(routing_codes, width, others, rng, params.n_jobs)
    nearest = centroids.nearest(routing_codes, _BUILD_NPROBE, params.n_jobs)
    order, starts = group_by_list(nearest[others, 0])
    positions = np.concatenate([others[order], held_out])
    # Empty lists get no number, so the list before each stands in for it.
    is_used = np.bincount(nearest[others, 0] & TAG_MASK, minlength=centroids.count) > 0
    list_numbers = np.maximum(np.cumsum(is_used) - 1, 0).astype(np.int32)
    return Partition(positions, starts, list_numbers[nearest[positions] & TAG_MASK])


def _find_candidates(
    routing_codes: ApproxCodes, partition: Partition, count: int, n_jobs: int | None
) -> AdjacencyLists:
    """List each node's `count` nearest in the lists that it probes, and its list's central node."""
    _, starts, probed_lists = partition
    panels = CodePanels.of(routing_codes)
    candidates = np.empty((len(probed_lists), count + 1), np.int32)
    # A huge list is cut into spans, of which a node probes just one.
    n_spans = -(-np.diff(starts) // MAX_SPAN)
    first_spans = np.cumsum(n_spans) - n_spans
    span_lists = np.repeat(np.arange(len(n_spans)), n_spans)
    span_offsets = (np.arange(len(span_lists)) - first_spans[span_lists]) * MAX_SPAN
    span_starts = np.append(starts[span_lists] + span_offsets, starts[-1])
    spans = np.column_stack([span_starts[:-1], span_starts[1:]])

    def rank(block: slice) -> None:
        nodes = np.arange(block.start, block.stop)
        lists = probed_lists[block]
        probed_spans = first_spans[lists] + nodes[:, None] % n_spans[lists]
        is_listed = nodes < starts[-1]
        probed_spans[is_listed, 0] = np.searchsorted(span_starts, nodes[is_listed], "right") - 1
        keys = empty_keys(len(nodes), count)
        codes = slice_codes(routing_codes, block)
        scanning_step(panels, spans, probed_spans, lists.shape[1], codes, keys)(len(nodes))
        nearest = np.where(keys == NO_KEY, nodes[:, None], keys & TAG_MASK)
        candidates[block, :-1] = nearest[:, :count]
        candidates[block, -1] = starts[lists[:, 0]]

    run_each(rank, balanced_blocks(len(probed_lists), 1024, _BLOCK_NODES, n_jobs), n_jobs)
    return AdjacencyLists.of(candidates)


def build_edges(
    node_codes: ApproxCodeSet, partition: Partition, degree: int, n_jobs: int | None
) -> Edges:
    """Give each node up to `degree` edges. The codes are in the order of the nodes."""
    starts = partition.starts
    n_nodes = len(partition.positions)
    n_listed = int(starts[-1])
    candidates = _find_candidates(node_codes.routing_codes, partition, degree + degree // 4, n_jobs)

    # Prune the candidates, add the reverse edges, and prune again.
    edges = aligned_zeros((n_nodes, degree), np.int32)
    prune = partial(robust_prune, node_codes.search_codes, alpha=ALPHA, n_jobs=n_jobs)
    max_degree = degree - _SPARE_SLOTS
    prune(candidates, edges, max_degree=min(max_degree, degree * 3 // 4), keep_pruned=False)
    prune(symmetrize(edges[:n_listed]), edges, max_degree=max_degree, keep_pruned=True)

    is_reached = np.zeros(n_nodes, bool)
    stack = np.empty(n_nodes, np.int32)
    connect_unreachable(edges, 0, n_listed, is_reached, stack, starts[:-1])
    # The held-out nodes only take spare slots, so the graph without them can still be searched.
    connect_unreachable(edges, n_listed, n_nodes, is_reached, stack, starts[:0])
    return edges
