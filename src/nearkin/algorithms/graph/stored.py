"""A graph in a model file. The file holds every array that a search reads, as it is in memory.

No array depends on the CPU. A file of format 1 or 2 holds only the lists and the edges. The rest
is then made again, as it is when a graph that has lost rows is saved.
"""

import math
import operator
from typing import Any

import numpy as np

from nearkin._utils.arrays import Int32s, Int64s, Positions
from nearkin._utils.threads import blocks, map_each, run_each
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.graph.geometry import Geometry, InnerProductGeometry, fit_geometry
from nearkin.algorithms.graph.ivf import Centroids, Lists, Partition
from nearkin.algorithms.graph.layout import BYTE_BITS, Layout, fit_axes
from nearkin.algorithms.graph.nodes import NO_EDGES, EdgeMaker, Nodes, assemble, centroids_of_codes
from nearkin.algorithms.graph.pruning import Edges, renumber_edges
from nearkin.algorithms.quantization.approx_codes import (
    ApproxCodes,
    ApproxCodeSet,
    ApproxGridCodes,
    ApproxQuantizer,
)
from nearkin.algorithms.quantization.codes import N_STATS, take_codes
from nearkin.algorithms.quantization.residual_codes import (
    DISTORTIONS,
    WIDTH_MULTIPLE,
    ResidualCodes,
)
from nearkin.algorithms.quantization.scaler import restored_scaler, scaler_state
from nearkin.algorithms.recall.calibration import held_out_count
from nearkin.algorithms.rows import pick_lazily
from nearkin.metrics.base import Rows
from nearkin.simd.byte_ops import DIFFERENCE_WORD
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.loads import aligned_zeros, round_up
from nearkin.simd.selection import TAG_MASK
from nearkin.storage.objects import check_keys, checked_array
from nearkin.storage.stored_names import EARLY_GRAPH_KEYS, GRAPH_KEYS

_BLOCK_NODES = 1 << 16
# The held-out rows are a sample of those that the graph was built on. With a smaller share of them
# left, as after many rounds of removing and saving, it is built again.
_MIN_HELD_OUT_SHARE = 0.6


def _check(fits: Any) -> None:
    if not fits:
        raise ValueError("The stored graph does not fit the stored rows.")


def _are_below(numbers: Any, stop: int, n_jobs: int | None = 1) -> bool:
    """Tell whether integers are all from 0 up to `stop`. As unsigned, a negative one is huge."""
    unsigned = numbers.view(f"u{numbers.itemsize}")
    slices = blocks(len(numbers), _BLOCK_NODES)
    return all(map_each(lambda one: unsigned[one].max(initial=0) < stop, slices, n_jobs))


def _is_permutation(positions: Any) -> bool:
    if not _are_below(positions, len(positions)):
        return False
    is_seen = np.zeros(len(positions), bool)
    for block in blocks(len(positions), _BLOCK_NODES):
        is_seen[positions[block]] = True
    return bool(is_seen.all())


def _ascend_from_zero(starts: Int64s) -> bool:
    return bool(len(starts) > 1 and starts[0] == 0 and (starts[1:] > starts[:-1]).all())


def _renumbering(edges: Edges, new_positions: Int32s, n_jobs: int | None) -> EdgeMaker:
    """Keep the edges of nodes whose rows now have other positions, or -1 if they are gone."""

    def make_edges(codes: ApproxCodeSet, lists: Lists, centroids: Centroids) -> Edges:
        numbers = np.append(lists.nodes_by_position(), np.int32(-1))[new_positions]
        renumbered = aligned_zeros((len(lists.positions), edges.shape[1]), np.int32)
        run_each(
            lambda one: renumber_edges(edges, numbers, one.start, one.stop, renumbered),
            blocks(len(edges), _BLOCK_NODES),
            n_jobs,
        )
        return renumbered

    return make_edges


def with_rows(nodes: Nodes, rows: Rows, kept: Positions, params: BuildParams) -> Nodes | None:
    """Keep only some of a graph's rows, in a given order, or give None if too few are left.

    The lists and the edges stay. All else is computed from the kept rows alone, so that nothing of
    a removed row's values remains, not even in a centroid or a projection.
    """
    lists = nodes.lists
    new_positions = np.full(len(rows), -1, np.int32)
    new_positions[kept] = np.arange(len(kept))
    new_positions = new_positions[lists.positions]
    held_out = new_positions[lists.held_out].astype(np.int64)
    is_listed = new_positions >= 0
    is_listed[lists.held_out] = False
    n_needed = max(1, math.ceil(_MIN_HELD_OUT_SHARE * held_out_count(len(kept))))
    if min(np.count_nonzero(held_out >= 0), np.count_nonzero(is_listed)) < n_needed:
        return None
    sizes = np.add.reduceat(is_listed, lists.starts[:-1], dtype=np.int64)
    coarse_starts, their_lists = nodes.centroids.coarse_starts, lists.lists_of(lists.held_out)
    is_left = held_out >= 0
    partition = Partition.of(
        new_positions[is_listed], sizes, coarse_starts, held_out[is_left], their_lists[is_left]
    )
    left = pick_lazily(rows, kept)
    quantizer = ApproxQuantizer.fit(left, params, fit_axes(left, params, nodes.layout.n_axes))
    geometry = fit_geometry(left, quantizer, params.metric)
    make_edges = _renumbering(nodes.edges, new_positions, params.n_jobs)
    return assemble(left, nodes.layout, geometry, partition, make_edges)


def _codes_state(codes: ApproxCodes) -> tuple[Any, ...]:
    return codes.packed_codes.view(np.uint8), codes.row_stats


def state_of(nodes: Nodes, n_columns: int) -> dict[str, Any]:
    """Give what a model file holds of a graph."""
    quantizer, codes = nodes.geometry.quantizer, nodes.codes
    tables = codes[:2] if isinstance(codes, ResidualCodes) else [*map(_codes_state, codes.parts)]
    return {
        "layout": tuple(nodes.layout),
        "scaler": scaler_state(quantizer.scaler, n_columns),
        "axes": quantizer.axes,
        "grid": quantizer.grid and scaler_state(quantizer.grid, n_columns),
        "longest": nodes.geometry.longest,
        **nodes.lists._asdict(),
        "centroids": _codes_state(nodes.centroids.codes),
        "coarse_starts": nodes.centroids.coarse_starts,
        "codes": tables,
        "edges": nodes.edges,
    }


def _from_early_format(state: dict[str, Any], rows: Rows, params: BuildParams) -> Nodes:
    """Restore a graph whose held-out nodes come last, and whose codes must be made again."""
    positions = checked_array("graph", state["positions"], np.int64, len(rows))
    starts = checked_array("graph", state["starts"], np.int64, None)
    edges = checked_array("graph", state["edges"], np.int32, len(rows), None)
    _check(_is_permutation(positions) and _ascend_from_zero(starts) and starts[-1] < len(rows))
    _check(edges.size and _are_below(edges, len(rows)))
    listed, held_out = positions[: starts[-1]].astype(np.int32), positions[starts[-1] :]
    unknown = np.empty(0, np.int64)
    partition = Partition(listed, starts, unknown, held_out, unknown)
    quantizer = ApproxQuantizer.fit(rows, params)
    geometry = fit_geometry(rows, quantizer, params.metric)
    codes = quantizer.encode_all(rows).routing_codes
    centroids = centroids_of_codes(codes, geometry, partition, partition.lists_by_position())
    nearest = centroids.nearest(geometry.for_lists(take_codes(codes, held_out)), 1)
    del codes
    partition = partition._replace(their_lists=nearest[:, 0] & TAG_MASK)
    layout = Layout(BYTE_BITS, quantizer.axes.shape[1], True, edges.shape[1])
    make_edges = _renumbering(edges, positions.astype(np.int32), params.n_jobs)
    return assemble(rows, layout, geometry, partition, make_edges)


def _checked_codes(state: Any, n_rows: int, width: int, is_grid: bool = False) -> ApproxCodes:
    code_bytes, row_stats = state
    code_bytes = checked_array("graph", code_bytes, np.uint8, n_rows, round_up(width, CACHE_LINE))
    row_stats = checked_array("graph", row_stats, np.float32, n_rows, N_STATS)
    if is_grid:
        return ApproxGridCodes(code_bytes.view(DIFFERENCE_WORD), row_stats)
    return ApproxCodes(code_bytes.view(np.int32), row_stats)


def _checked_geometry(state: dict[str, Any], n_columns: int, params: BuildParams) -> Geometry:
    metric = params.metric
    axes = checked_array("graph", state["axes"], np.float64, None, None)
    _check(len(axes) == (n_columns if axes.shape[1] else 0) and (np.abs(axes) < 2).all())
    grid = restored_scaler(state["grid"], n_columns, metric) if metric.p == 1 else None
    scaler = restored_scaler(state["scaler"], n_columns, metric)
    quantizer = ApproxQuantizer(scaler, axes, grid, params.n_jobs)
    if not metric.is_inner_product():
        return Geometry(quantizer)
    _check(0 < state["longest"] < 2.0**100)
    return InnerProductGeometry(quantizer, float(state["longest"]))


def _checked_node_codes(
    state: Any, rows: Rows, layout: Layout, geometry: Geometry
) -> ApproxCodeSet | ResidualCodes:
    (n_rows, n_columns), quantizer = rows.shape, geometry.quantizer
    if layout.bits != BYTE_BITS:
        _check(layout.bits in DISTORTIONS and (layout.n_axes + 1) % WIDTH_MULTIPLE == 0)
        forms = ResidualCodes.forms(n_rows, layout.n_axes + 1, layout.bits)
        pairs = zip(state, forms, strict=True)
        words, stats = (checked_array("graph", one, dtype, *shape) for one, (shape, dtype) in pairs)
        return ResidualCodes(words, stats, layout.bits)
    _check(layout.has_full_codes or (layout.n_axes and not quantizer.grid))
    parts = [_checked_codes(state[0], n_rows, quantizer.routing_width)]
    if layout.has_full_codes and (layout.n_axes or quantizer.grid):
        parts.append(_checked_codes(state[1], n_rows, n_columns, quantizer.grid is not None))
    return ApproxCodeSet([geometry.for_search(part) for part in parts])


def restored(state: dict[str, Any], rows: Rows, params: BuildParams) -> Nodes:
    """Check and undo `state_of`. A mapped file's arrays stay where they are."""
    is_early = state.keys() <= set(EARLY_GRAPH_KEYS)
    check_keys("graph", state, EARLY_GRAPH_KEYS if is_early else GRAPH_KEYS)
    if is_early:
        return _from_early_format(state, rows, params)
    bits, n_axes, has_full_codes, degree = map(operator.index, state["layout"])
    n_rows, layout = len(rows), Layout(bits, n_axes, bool(has_full_codes), degree)
    geometry = _checked_geometry(state, rows.shape[1], params)
    _check(layout.n_axes == geometry.quantizer.axes.shape[1])
    _check((layout.bits == BYTE_BITS) == (layout.degree > 0))

    lists = Lists(
        checked_array("graph", state["positions"], np.int32, n_rows),
        checked_array("graph", state["starts"], np.int64, None),
        checked_array("graph", state["held_out"], np.int64, None),
    )
    _check(_is_permutation(lists.positions) and _ascend_from_zero(lists.starts))
    _check(lists.starts[-1] == n_rows and _are_below(lists.held_out, n_rows))
    _check(0 < len(np.unique(lists.held_out)) == len(lists.held_out) < n_rows)
    coarse_starts = checked_array("graph", state["coarse_starts"], np.int64, None)
    n_lists, width = len(lists.starts) - 1, geometry.quantizer.routing_width
    _check(
        not len(coarse_starts)
        or (_ascend_from_zero(coarse_starts) and coarse_starts[-1] == n_lists)
    )
    means = geometry.for_search(_checked_codes(state["centroids"], n_lists, width))

    edges = NO_EDGES
    if layout.degree:
        edges = checked_array("graph", state["edges"], np.int32, n_rows, layout.degree)
        _check(_are_below(edges, n_rows, params.n_jobs))
    codes = _checked_node_codes(state["codes"], rows, layout, geometry)
    return Nodes(layout, geometry, lists, Centroids(means, width, coarse_starts), codes, edges)
