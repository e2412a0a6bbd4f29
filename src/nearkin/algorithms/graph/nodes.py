"""All that a search of a graph reads, besides the rows, and how it is made from them.

The rows are read a few times over, in blocks and in their own order. No step holds more than a few
bytes for each row beyond what is kept.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Int32s, Positions, read_only
from nearkin._utils.progress import tracked
from nearkin._utils.threads import blocks
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.graph.build import build_edges
from nearkin.algorithms.graph.geometry import Geometry, fit_geometry
from nearkin.algorithms.graph.ivf import (
    LIST_ROWS,
    TRAINING_ROWS_PER_LIST,
    Centroids,
    ListMeans,
    Lists,
    Partition,
    train_centroids,
)
from nearkin.algorithms.graph.layout import BYTE_BITS, Layout, choose_layout
from nearkin.algorithms.graph.pruning import Edges
from nearkin.algorithms.quantization.approx_codes import ApproxCodes, ApproxCodeSet, ApproxQuantizer
from nearkin.algorithms.quantization.codes import read_only_codes
from nearkin.algorithms.quantization.residual_codes import (
    ResidualCodes,
    write_residuals,
)
from nearkin.algorithms.recall.calibration import held_out_count
from nearkin.algorithms.rows import pick_lazily
from nearkin.metrics.base import Rows
from nearkin.simd.selection import TAG_MASK

NO_EDGES = read_only(np.zeros((0, 0), np.int32))

_SUMMED_VALUES = 1 << 22  # So many are encoded on all threads, and then summed on one.


class Nodes(NamedTuple):
    """A graph as it was built. It never changes."""

    layout: Layout
    geometry: Geometry
    lists: Lists
    centroids: Centroids
    codes: ApproxCodeSet | ResidualCodes  # In the order of the nodes.
    edges: Edges


# From the byte codes, the lists and the centroids of a graph that is being made.
EdgeMaker = Callable[[ApproxCodeSet, Lists, Centroids], Edges]


def _routing_codes(rows: Rows, positions: Positions, quantizer: ApproxQuantizer) -> ApproxCodes:
    """Encode the rows at some positions, reading them in ascending order."""
    order = np.argsort(positions)
    codes = ApproxCodeSet(quantizer.encode(rows[:1]).parts[:1]).zeros_like(len(positions))
    picked = pick_lazily(rows, positions[order])
    quantizer.map_blocks(lambda block, part: codes.put(order[block], part), picked)
    return codes.routing_codes


def _partition(rows: Rows, geometry: Geometry, params: BuildParams) -> Partition:
    """Hold some rows out for the calibration, and cluster the others into IVF lists."""
    rng, quantizer = params.rng(), geometry.quantizer
    n_held_out = held_out_count(len(rows))
    n_lists = -(-(len(rows) - n_held_out) // LIST_ROWS)
    n_drawn = min(len(rows), n_held_out + TRAINING_ROWS_PER_LIST * n_lists)
    held_out, sampled = np.split(rng.choice(len(rows), n_drawn, replace=False), [n_held_out])
    sample = geometry.for_lists(_routing_codes(rows, sampled, quantizer))
    centroids = train_centroids(sample, quantizer.routing_width, n_lists, rng, params.n_jobs)
    del sample
    ranks = np.empty(len(rows), np.int64)  # By list, and then by the distance to its centroid.

    def assign(block: slice, codes: ApproxCodeSet) -> None:
        keys = centroids.nearest(geometry.for_lists(codes.routing_codes), 1)[:, 0]
        ranks[block] = (keys & TAG_MASK) << 32 | keys >> 32

    quantizer.map_blocks(assign, rows, "Clustering the rows")
    their_lists = ranks[held_out] >> 32
    ranks[held_out] = centroids.count << 32
    listed = np.argsort(ranks, kind="stable")[: len(rows) - n_held_out].astype(np.int32)
    ranks >>= 32
    sizes = np.bincount(ranks)[:-1]
    return Partition.of(listed, sizes, centroids.coarse_starts, held_out, their_lists)


def _centroids_of_rows(
    rows: Rows, quantizer: ApproxQuantizer, partition: Partition, list_of_row: Int32s
) -> Centroids:
    """Take the mean of each list, where no byte codes are kept."""
    means = ListMeans(np.diff(partition.starts), quantizer.routing_width)
    for part in tracked("Averaging the lists", blocks(len(rows), _SUMMED_VALUES // rows.shape[1])):
        for block, codes in quantizer.map_blocks(lambda *pair: pair, rows[part]):
            means.add(codes.routing_codes, list_of_row[part][block])
    return Centroids(means.codes(), quantizer.routing_width, partition.coarse_starts)


def centroids_of_codes(
    codes: ApproxCodes, geometry: Geometry, partition: Partition, list_of_code: Int32s
) -> Centroids:
    """Take the mean of each list, from the byte codes of all the rows."""
    width = geometry.quantizer.routing_width
    means = ListMeans(np.diff(partition.starts), width).add(geometry.for_lists(codes), list_of_code)
    return Centroids(means.codes(), width, partition.coarse_starts)


def _byte_codes(
    rows: Rows, quantizer: ApproxQuantizer, lists: Lists, parts: slice
) -> ApproxCodeSet:
    """Make some parts of the nodes' byte codes."""
    codes = ApproxCodeSet(quantizer.encode(rows[:1]).parts[parts]).zeros_like(len(rows))
    nodes = lists.nodes_by_position()

    def write(block: slice, own: ApproxCodeSet) -> None:
        codes.put(nodes[block], ApproxCodeSet(own.parts[parts]))

    quantizer.map_blocks(write, rows, "Encoding the rows")
    return codes.read_only()


def _with_residuals(rows: Rows, layout: Layout, geometry: Geometry, partition: Partition) -> Nodes:
    """Make the centroids and the few-bit codes of a layout with no edges."""
    quantizer, lists = geometry.quantizer, partition.joined_by_held_out()
    list_of_row = partition.lists_by_position()
    centroids = _centroids_of_rows(rows, quantizer, partition, list_of_row)
    centroids = centroids.rescored(geometry.for_search)
    residuals = ResidualCodes.zeros(len(rows), layout.n_axes + 1, layout.bits)
    list_of_row[partition.held_out], nodes = partition.their_lists, lists.nodes_by_position()

    def write(block: slice, codes: ApproxCodeSet) -> None:
        own = codes.routing_codes
        write_residuals(residuals, nodes[block], own, centroids.codes, list_of_row[block])

    quantizer.map_blocks(write, rows, "Encoding the rows")
    return Nodes(layout, geometry, lists, centroids, read_only_codes(residuals), NO_EDGES)


def assemble(
    rows: Rows, layout: Layout, geometry: Geometry, partition: Partition, make_edges: EdgeMaker
) -> Nodes:
    """Make the centroids and the codes of rows whose lists are settled."""
    if layout.bits < BYTE_BITS:
        return _with_residuals(rows, layout, geometry, partition)
    quantizer, lists = geometry.quantizer, partition.joined_by_held_out()
    # Codes that only re-rank are made last, once the choice of edges has freed its memory.
    codes = _byte_codes(rows, quantizer, lists, slice(2 if quantizer.grid else 1))
    centroids = centroids_of_codes(
        codes.routing_codes, geometry, partition, partition.lists_by_position()[lists.positions]
    )
    edges = read_only(make_edges(codes, lists, centroids))
    parts = list(codes.parts)
    if layout.has_full_codes and layout.n_axes and not quantizer.grid:
        parts += _byte_codes(rows, quantizer, lists, slice(1, 2)).parts
    codes = ApproxCodeSet([geometry.for_search(part) for part in parts])
    return Nodes(layout, geometry, lists, centroids.rescored(geometry.for_search), codes, edges)


def build_nodes(rows: Rows, params: BuildParams, degree: int | None, max_bytes: float) -> Nodes:
    """Build a graph that holds at most `max_bytes`, if any layout does."""
    layout, axes = choose_layout(rows, params, degree, max_bytes)
    geometry = fit_geometry(rows, ApproxQuantizer.fit(rows, params, axes), params.metric)

    def make_edges(codes: ApproxCodeSet, lists: Lists, centroids: Centroids) -> Edges:
        return build_edges(codes, geometry, lists, centroids, layout.degree, params.n_jobs)

    return assemble(rows, layout, geometry, _partition(rows, geometry, params), make_edges)
