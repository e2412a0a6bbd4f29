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
    Numbers,
    Panels,
    grouped,
    scan_asked,
    train_centres,
)
from nearkin.algorithms.graph.pruning import Edges, Lists, both_ways, link_back, prune
from nearkin.algorithms.quantization.approx_codes import Sketch, Sketches, all_picked
from nearkin.algorithms.recall.calibration import held_out_count
from nearkin.simd.loads import aligned_zeros
from nearkin.simd.ranking import NO_KEY, TAG_BITS, empty_keys

_PROBED_CELLS = 24
_BLOCK_NODES = 8192
_SLACK = 1.2
_SPARE_SLOTS = 3


class Layout(NamedTuple):
    """Nodes are numbered cell by cell, the most central first; the held-out rows come last."""

    positions: Numbers  # Of each node's row.
    starts: Numbers  # Of each cell, and of the held-out rows.
    edges: Edges


def _candidates(
    routing: Sketch, starts: Numbers, probed: Numbers, count: int, n_jobs: int | None
) -> Edges:
    """Give each node its nearest in the cells that it probes, and its first cell's entry."""
    panels, candidates = Panels.of(routing), np.empty((len(probed), count + 1), np.int32)
    n_spans = -(-np.diff(starts) // MAX_SPAN)
    first_spans = np.cumsum(n_spans) - n_spans
    cells = np.repeat(np.arange(len(n_spans)), n_spans)
    span_starts = np.append(
        starts[cells] + (np.arange(len(cells)) - first_spans[cells]) * MAX_SPAN, starts[-1]
    )

    def rank(block: slice) -> None:
        nodes, own = np.arange(block.start, block.stop), probed[block]
        spans = first_spans[own] + nodes[:, None] % n_spans[own]
        is_placed = nodes < starts[-1]
        spans[is_placed, 0] = np.searchsorted(span_starts, nodes[is_placed], "right") - 1
        keys, probes = (
            empty_keys(len(nodes), count),
            Sketch(routing.words[block], routing.facts[block]),
        )
        scan_asked(panels, sliding_window_view(span_starts, 2), spans, probes, keys)
        candidates[block, :-1] = np.where(keys == NO_KEY, nodes[:, None], keys & TAG_BITS)[
            :, :count
        ]
        candidates[block, -1] = starts[own[:, 0]]

    run_each(rank, balanced_blocks(len(probed), 1024, _BLOCK_NODES, n_jobs), n_jobs)
    return candidates


def build_graph(sketches: list[Sketches], width: int, degree: int, settings: BuildParams) -> Layout:
    """Build on the one item of `sketches`, which is replaced by the same codes in node order."""
    rng, n_jobs, n_rows = settings.rng(), settings.n_jobs, len(sketches[0].routing.words)
    held, others = np.split(rng.permutation(n_rows), [held_out_count(n_rows)])
    others.sort()
    centres = train_centres(sketches[0].routing, width, others, rng, n_jobs)
    probed = centres.nearest(sketches[0].routing, _PROBED_CELLS, n_jobs)
    order, starts = grouped(probed[others, 0])
    positions = np.concatenate([others[order], held])
    # Cells that won no row have no number, so the nearest cell that did stands in for them.
    is_used = np.bincount(probed[others, 0] & TAG_BITS, minlength=centres.count) > 0
    probed = np.maximum(np.cumsum(is_used) - 1, 0).astype(np.int32)[probed[positions] & TAG_BITS]
    sketches[0] = routing, rough, _ = all_picked(sketches[0], positions)

    candidates = Lists.of(_candidates(routing, starts, probed, degree + degree // 4, n_jobs))
    edges, n_placed, room = (
        aligned_zeros((n_rows, degree), np.int32),
        len(others),
        degree - _SPARE_SLOTS,
    )
    prune(rough, candidates, edges, min(room, degree * 3 // 4), _SLACK, False, n_jobs)
    prune(rough, both_ways(edges[:n_placed]), edges, room, _SLACK, True, n_jobs)
    scratch = np.zeros(n_rows, bool), np.empty(n_rows, np.int32)
    link_back(edges, 0, n_placed, *scratch, starts[:-1])
    # The held-out rows only take spare slots, so the graph without them can still be searched.
    link_back(edges, n_placed, n_rows, *scratch, starts[:0])
    return Layout(positions, starts, edges)
