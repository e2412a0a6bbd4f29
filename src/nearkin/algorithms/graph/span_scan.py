"""Scanning spans of nodes in int8 tiles, for the queries that probe each span.

Codes are held in one form only. A scan makes the panels that tiles need as it goes, a *chunk* of a
span at a time, and runs all the span's queries over each chunk while it is in the cache. Too few
queries for a tile are multiplied with the codes as they are, one query at a time.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32, Int64s
from nearkin.algorithms.base import Step
from nearkin.algorithms.quantization.approx_codes import OFFSET, ApproxCodes, Words
from nearkin.algorithms.quantization.codes import (
    ERROR,
    GROW,
    N_STATS,
    SHRINK,
    SQUARE,
    STEP,
    TILE_QUERIES,
    Codes,
    read_only_codes,
)
from nearkin.algorithms.quantization.dot_codes import PANEL_ROWS
from nearkin.algorithms.quantization.residual_codes import ResidualCodes
from nearkin.simd.across import first_bits, lowest_bit, row_bits
from nearkin.simd.byte_ops import add_byte_products
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import FLOAT32_LANES
from nearkin.simd.lanes import Lanes, convert, filled, lane_numbers, minimum, where
from nearkin.simd.loads import aligned_zeros, load, load_column, prefetch, store
from nearkin.simd.selection import (
    NO_KEY,
    TAG_MASK,
    Keys,
    clear_keys,
    insert_key,
    make_key,
    score_of,
)

NodeCodes = ApproxCodes | ResidualCodes

_CHUNK_BYTES = 1 << 15  # About what the first-level cache holds.
_MAX_SINGLE_QUERIES = 3  # Up to so many queries are quicker one at a time than in one tile.
_PROBES_PER_NEAREST = 16  # One in so many of a query's probes, the nearest, are scanned first.
_THRESHOLD = ERROR  # A tile needs no errors, so that column holds each query's score to beat.
_MAX_SCORE = np.finfo(np.float32).max / 2
# Adding the first to each byte and flipping its top bit takes `OFFSET` off it, with no borrow.
_TO_SIGNED, _TOP_BITS = (128 - OFFSET) * 0x01010101, 0x80808080


class _Formula(NamedTuple):
    """How a tile turns the byte products of one kind of codes into scores."""

    depth: int  # The words of a node that count.
    query_width: int
    zero_code: np.float32  # What stands for the value 0 in a node's code.
    square_weight: np.float32
    is_residual: bool  # Then a probe's score is the query's distance to the list's centroid.


class _Workspace(NamedTuple):
    panels: Words  # (panel, word, node)
    panel_stats: Floats32  # (panel, step or square, node)
    tile: Codes  # Of queries, as signed bytes.
    scores: Floats32
    products: Words  # Of a single query with the nodes of a panel.
    tile_sums: NDArray[np.int32]  # What each query's products start from, to cancel the zero code.
    passed: Int64s  # For each query of the tile, a bit for each node of the panel.
    span_probes: NDArray[np.uint32]  # The query and the column of each probe of the span at hand.
    # The probes of each span, as linked lists. A probe is a position in the table of probes.
    last_probes: NDArray[np.int32]  # By span; all -1 between scans.
    earlier_probes: NDArray[np.int32]
    used_spans: NDArray[np.int32]


@inlined
def _tile_products(formula: _Formula, workspace: _Workspace, panel: int) -> Lanes:
    panels, tile_codes = workspace.panels, workspace.tile.packed_codes
    stride = panels.shape[1]
    dots = filled(np.int32(0), TILE_QUERIES, PANEL_ROWS)
    for word in range(formula.depth):
        rows = load(panels, (panel * stride + word) * PANEL_ROWS, PANEL_ROWS)
        dots = add_byte_products(dots, rows, load_column(tile_codes, word, stride, dots))
    return dots


@inlined
def _tile_scores(formula: _Formula, workspace: _Workspace, panel: int, dots: Lanes) -> Lanes:
    """Estimate the squared distances of a tile's pairs, but for each query's own `SQUARE`."""
    stats, query_stats = workspace.panel_stats, workspace.tile.row_stats
    dots = dots + load_column(workspace.tile_sums, 0, 1, dots)
    products = convert(dots, np.float32) * load(stats, 2 * panel * PANEL_ROWS, PANEL_ROWS)
    squares = load(stats, (2 * panel + 1) * PANEL_ROWS, PANEL_ROWS) * formula.square_weight
    return squares + products * (load_column(query_stats, STEP, N_STATS, dots) * -2.0)


@inlined
def _set_threshold(tile_stats: Floats32, slot: int, keys: Keys, query: int) -> None:
    """Let through whatever could enter a query's keys, with a margin for rounding."""
    worst = minimum(score_of(keys[query, keys.shape[1] - 1]), _MAX_SCORE)
    square = tile_stats[slot, SQUARE]
    tile_stats[slot, _THRESHOLD] = worst * GROW - square * SHRINK


@inlined
def _fill_tile(
    formula: _Formula,
    probes: Int64s,
    query_codes: ApproxCodes,
    keys: Keys,
    workspace: _Workspace,
    first: int,
    count: int,
) -> None:
    """Copy in the queries of `count` of the span's probes, from `first` on."""
    (tile_codes, tile_stats), stride = workspace.tile, workspace.panels.shape[1]
    stats = query_codes.row_stats
    for slot in range(count):
        query, column = (
            workspace.span_probes[first + slot, 0],
            workspace.span_probes[first + slot, 1],
        )
        for word in range(0, stride, FLOAT32_LANES):
            words = load(query_codes.packed_codes, query * stride + word, FLOAT32_LANES)
            is_used = lane_numbers(FLOAT32_LANES) < formula.depth - word
            signed = where(is_used, (words + _TO_SIGNED) ^ _TOP_BITS, 0)
            store(tile_codes, slot * stride + word, signed)
        tile_stats[slot, STEP] = stats[query, STEP]
        square = score_of(probes[query, column]) if formula.is_residual else stats[query, SQUARE]
        tile_stats[slot, SQUARE] = square
        _set_threshold(tile_stats, slot, keys, query)
        total = query_codes.total(query, formula.query_width)
        workspace.tile_sums[slot] = np.int32(-formula.zero_code * total)


@inlined
def _scan_panel(
    formula: _Formula,
    keys: Keys,
    workspace: _Workspace,
    first: int,
    count: int,
    dots: Lanes,
    panel: int,
    origin: int,
    stop: int,
) -> None:
    """Take a tile's products with a panel, whose nodes start at `origin` and end by `stop`."""
    tile_stats, scores, passed = workspace.tile.row_stats, workspace.scores, workspace.passed
    tile_scores = _tile_scores(formula, workspace, panel, dots)
    store(scores, 0, tile_scores, PANEL_ROWS)
    inside = first_bits(stop - origin)
    thresholds = load_column(tile_stats, _THRESHOLD, N_STATS, dots)
    with_hits = 0
    for slot, bits in enumerate(row_bits(tile_scores <= thresholds)):
        passed[slot] = bits & inside
        with_hits |= (bits & inside != 0) << slot
    with_hits &= first_bits(count)
    while with_hits:
        slot = lowest_bit(with_hits)
        with_hits &= with_hits - 1
        query, bits = workspace.span_probes[first + slot, 0], passed[slot]
        while bits:
            lane = lowest_bit(bits)
            bits &= bits - 1
            score = scores[np.uint64(slot), np.uint64(lane)] + tile_stats[slot, SQUARE]
            insert_key(keys, query, make_key(score, origin + lane))
        _set_threshold(tile_stats, slot, keys, query)


@inlined
def _scan_chunk(
    codes: NodeCodes,
    formula: _Formula,
    probes: Int64s,
    query_codes: ApproxCodes,
    keys: Keys,
    workspace: _Workspace,
    n_probes: int,
    start: int,
    stop: int,
    upcoming: int,
) -> None:
    """Scan some nodes for the span's probes. Meanwhile, prefetch those from `upcoming` on."""
    n_panels = (stop - start + PANEL_ROWS - 1) // PANEL_ROWS
    first = 0
    while first < n_probes:
        count = minimum(n_probes - first, TILE_QUERIES)
        count = 1 if count <= _MAX_SINGLE_QUERIES else count
        _fill_tile(formula, probes, query_codes, keys, workspace, first, count)
        for panel in range(n_panels):
            origin = start + panel * PANEL_ROWS
            if first == 0:
                codes.write_stats(origin, workspace.panel_stats, panel)
                codes.prefetch_panel(upcoming + panel * PANEL_ROWS)
            if count == 1:
                codes.write_products(origin, workspace.tile.packed_codes, workspace.products)
                row = load(workspace.products, 0, PANEL_ROWS)
                _scan_panel(formula, keys, workspace, first, count, row, panel, origin, stop)
            else:
                if first == 0:
                    codes.write_panel(origin, workspace.panels, panel)
                tile = _tile_products(formula, workspace, panel)
                _scan_panel(formula, keys, workspace, first, count, tile, panel, origin, stop)
        first += count


@inlined
def _group_by_span(
    probes: Int64s, first: int, stop: int, n_queries: int, workspace: _Workspace
) -> int:
    """Sort the probes in some columns into a linked list for each span; count the spans used."""
    n_used = 0
    for query in range(n_queries):
        for column in range(first, stop):
            if probes[query, column] != NO_KEY:
                span = probes[query, column] & TAG_MASK
                probe = query * probes.shape[1] + column
                workspace.used_spans[n_used] = span
                n_used += workspace.last_probes[span] < 0
                workspace.earlier_probes[probe] = workspace.last_probes[span]
                workspace.last_probes[span] = probe
    return n_used


@kernel
def _scan(
    codes: NodeCodes,
    formula: _Formula,
    spans: Int64s,
    probes: Int64s,
    n_probes: int,
    query_codes: ApproxCodes,
    keys: Keys,
    workspace: _Workspace,
    n_queries: int,
) -> None:
    chunk_rows = workspace.panels.shape[0] * PANEL_ROWS
    for query in range(n_queries):
        clear_keys(keys, query)
    # The nearest spans go first, which sets a tight threshold for the others.
    n_nearest = 1 + n_probes // _PROBES_PER_NEAREST
    for is_later in range(2):
        columns = (n_nearest, n_probes) if is_later else (0, n_nearest)
        n_used = _group_by_span(probes, columns[0], columns[1], n_queries, workspace)
        for used in range(n_used):
            span = workspace.used_spans[used]
            probe = workspace.last_probes[span]
            workspace.last_probes[span] = -1
            count = 0
            while probe >= 0:
                owner = np.uint32(probe) // np.uint32(probes.shape[1])
                workspace.span_probes[count, 0] = owner
                workspace.span_probes[count, 1] = probe - owner * probes.shape[1]
                prefetch(keys, (owner + 1) * keys.strides[0] - 1)
                count += 1
                probe = workspace.earlier_probes[probe]
            next_span = workspace.used_spans[minimum(used + 1, n_used - 1)]
            for start in range(spans[span, 0], spans[span, 1], chunk_rows):
                stop = minimum(start + chunk_rows, spans[span, 1])
                upcoming = stop if stop < spans[span, 1] else spans[next_span, 0]
                _scan_chunk(
                    codes,
                    formula,
                    probes,
                    query_codes,
                    keys,
                    workspace,
                    count,
                    start,
                    stop,
                    upcoming,
                )


def scanning_step(
    codes: NodeCodes,
    width: int,
    spans: Int64s,
    probes: Int64s,
    n_probes: int,
    query_codes: ApproxCodes,
    keys: Keys,
) -> Step:
    """Give the step that fills each query's sorted `keys` from the spans that it probes.

    Byte codes have `width` values. A row of `spans` holds a first node and an end. The first
    `n_probes` of a query's `probes` are numbers of spans, or keys that are tagged with those.
    """
    if isinstance(codes, ResidualCodes):
        zero_code = np.float32((2**codes.bits - 1) / 2)
        formula = _Formula(codes.width // 4, width, zero_code, np.float32(1), True)
    else:
        weight = np.float32(codes.square_weight)
        formula = _Formula(width // 4, width, np.float32(OFFSET), weight, False)
        codes = read_only_codes(ApproxCodes(*codes))
    stride = query_codes.packed_codes.shape[1]
    n_panels = max(1, _CHUNK_BYTES // (4 * stride * PANEL_ROWS))
    workspace = _Workspace(
        aligned_zeros((n_panels, stride, PANEL_ROWS), np.int32),
        aligned_zeros((n_panels, 2, PANEL_ROWS), np.float32),
        Codes.zeros(TILE_QUERIES, 4 * stride, np.int32),
        aligned_zeros((TILE_QUERIES, PANEL_ROWS), np.float32),
        aligned_zeros((PANEL_ROWS,), np.int32),
        np.zeros(TILE_QUERIES, np.int32),
        np.zeros(TILE_QUERIES, np.int64),
        np.empty((probes.size, 2), np.uint32),
        np.full(len(spans), -1, np.int32),
        np.empty(probes.size, np.int32),
        np.empty(len(spans) + 1, np.int32),
    )
    query_codes = read_only_codes(ApproxCodes(*query_codes))
    return partial(_scan, codes, formula, spans, probes, n_probes, query_codes, keys, workspace)


def whole_scan_step(codes: ApproxCodes, width: int, query_codes: ApproxCodes, keys: Keys) -> Step:
    """Give the step that fills each query's sorted `keys` from all the codes."""
    whole, probes = np.array([[0, len(codes.row_stats)]]), np.zeros((len(keys), 1), np.int64)
    return scanning_step(codes, width, whole, probes, 1, query_codes, keys)
