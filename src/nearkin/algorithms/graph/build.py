"""Building the graph without searching it: dense products between nearby cells, then pruning.

Every step writes each node's own row from fixed inputs, so threads cannot change the result.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.graph.ivf import (
    MAX_SPAN,
    CodePanels,
    Int64s,
    group_by_list,
    scan_probed_spans,
    train_centroids,
)
from nearkin.algorithms.graph.pruning import (
    AdjacencyLists,
    Edges,
    connect_unreachable,
    robust_prune,
    symmetrize,
)
from nearkin.algorithms.quantization.approx_codes import ApproxCodes, ApproxCodeSet, all_picked
from nearkin.algorithms.recall.calibration import held_out_count
from nearkin.simd.loads import aligned_zeros
from nearkin.simd.ranking import NO_KEY, TAG_BITS, empty_keys

_BUILD_NPROBE = 24
_BLOCK_NODES = 8192
_ALPHA = 1.2
_SPARE_SLOTS = 3


class GraphArrays(NamedTuple):
    """Nodes are numbered cell by cell, the most central first; the held-out rows come last."""

    positions: Int64s  # Of each node's row.
    starts: Int64s  # Of each cell, and of the held-out rows.
    edges: Edges


def _candidates(
    routing_codes: ApproxCodes, starts: Int64s, probed: Int64s, count: int, n_jobs: int | None
) -> Edges:
    """Give each node its nearest in the cells that it probes, and its first cell's entry."""
    panels = CodePanels.of(routing_codes)
    candidates = np.empty((len(probed), count + 1), np.int32)
    n_spans = -(-np.diff(starts) // MAX_SPAN)
    first_spans = np.cumsum(n_spans) - n_spans
    cells = np.repeat(np.arange(len(n_spans)), n_spans)
    span_starts = np.append(
        starts[cells] + (np.arange(len(cells)) - first_spans[cells]) * MAX_SPAN, starts[-1]
    )

    def rank(block: slice) -> None:
        nodes = np.arange(block.start, block.stop)
        own = probed[block]
        spans = first_spans[own] + nodes[:, None] % n_spans[own]
        is_placed = nodes < starts[-1]
        spans[is_placed, 0] = np.searchsorted(span_starts, nodes[is_placed], "right") - 1
        keys = empty_keys(len(nodes), count)
        query_codes = ApproxCodes(routing_codes.packed_codes[block], routing_codes.row_stats[block])
        scan_probed_spans(panels, sliding_window_view(span_starts, 2), spans, query_codes, keys)
        candidates[block, :-1] = np.where(keys == NO_KEY, nodes[:, None], keys & TAG_BITS)[
            :, :count
        ]
        candidates[block, -1] = starts[own[:, 0]]

    run_each(rank, balanced_blocks(len(probed), 1024, _BLOCK_NODES, n_jobs), n_jobs)
    return candidates


def build_graph(
    code_set: list[ApproxCodeSet], width: int, degree: int, params: BuildParams
) -> GraphArrays:
    """Build on the one item of `code_set`, which is replaced by the same codes in node order."""
    rng = params.rng()
    n_jobs = params.n_jobs
    n_rows = len(code_set[0].routing_codes.packed_codes)
    held, others = np.split(rng.permutation(n_rows), [held_out_count(n_rows)])
    others.sort()
    centroids = train_centroids(code_set[0].routing_codes, width, others, rng, n_jobs)
    probed = centroids.nearest(code_set[0].routing_codes, _BUILD_NPROBE, n_jobs)
    order, starts = group_by_list(probed[others, 0])
    positions = np.concatenate([others[order], held])
    # Cells that won no row have no number, so the nearest cell that did stands in for them.
    is_used = np.bincount(probed[others, 0] & TAG_BITS, minlength=centroids.count) > 0
    probed = np.maximum(np.cumsum(is_used) - 1, 0).astype(np.int32)[probed[positions] & TAG_BITS]
    code_set[0] = routing_codes, search_codes, _ = all_picked(code_set[0], positions)

    candidates = AdjacencyLists.of(
        _candidates(routing_codes, starts, probed, degree + degree // 4, n_jobs)
    )
    edges = aligned_zeros((n_rows, degree), np.int32)
    n_placed = len(others)
    max_degree = degree - _SPARE_SLOTS
    robust_prune(
        search_codes,
        candidates,
        edges,
        max_degree=min(max_degree, degree * 3 // 4),
        alpha=_ALPHA,
        keep_pruned=False,
        n_jobs=n_jobs,
    )
    robust_prune(
        search_codes,
        symmetrize(edges[:n_placed]),
        edges,
        max_degree=max_degree,
        alpha=_ALPHA,
        keep_pruned=True,
        n_jobs=n_jobs,
    )
    scratch = np.zeros(n_rows, bool), np.empty(n_rows, np.int32)
    connect_unreachable(edges, 0, n_placed, *scratch, starts[:-1])
    # The held-out rows only take spare slots, so the graph without them can still be searched.
    connect_unreachable(edges, n_placed, n_rows, *scratch, starts[:0])
    return GraphArrays(positions, starts, edges)
