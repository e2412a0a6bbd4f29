"""Scanning spans of nodes in int8 tiles, for the queries that probe each span."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.base import Step
from nearkin.algorithms.quantization.approx_codes import ApproxCodes
from nearkin.algorithms.quantization.codes import BIAS, ERROR, N_STATS, SQUARE, STEP
from nearkin.algorithms.rows import write_panels
from nearkin.simd.across import first_bits, lowest_bit, row_bits
from nearkin.simd.byte_ops import add_byte_products
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import FLOAT32_LANES, TILE_REGISTERS
from nearkin.simd.lanes import Lanes, convert, filled, maximum, minimum
from nearkin.simd.loads import aligned_zeros, load, load_column, round_up, store
from nearkin.simd.selection import (
    NO_KEY,
    TAG_MASK,
    Keys,
    clear_keys,
    insert_key,
    make_key,
    score_of,
)

Int64s = NDArray[np.int64]

_PANEL_ROWS = FLOAT32_LANES * TILE_REGISTERS
_TILE_QUERIES = 6
_MAX_SINGLE_QUERIES = 3  # So few are quicker in tiles of their own.
_THRESHOLD = ERROR  # A tile needs no errors, so that column holds each query's score to beat.
_MAX_SCORE = np.finfo(np.float32).max


def _as_panels(table: NDArray[Any]) -> NDArray[Any]:
    n_rows, depth = table.shape
    n_padded = round_up(n_rows, _PANEL_ROWS)
    n_whole = n_rows // _PANEL_ROWS * _PANEL_ROWS
    panels = aligned_zeros((n_padded // _PANEL_ROWS, depth, _PANEL_ROWS), table.dtype)
    write_panels(panels, 0, table[:n_whole])
    write_panels(panels, n_whole, table.take(np.arange(n_whole, n_padded), axis=0, mode="clip"))
    return panels


class CodePanels(NamedTuple):
    """Codes transposed for tiles."""

    packed_codes: NDArray[np.int32]  # (panel, word, row)
    row_stats: Floats32

    @classmethod
    def of(cls, codes: ApproxCodes) -> "CodePanels":
        """Transpose codes, repeating the last row to fill the last panel."""
        return cls(_as_panels(codes.packed_codes), _as_panels(codes.row_stats))

    def without(self, rows: Int64s) -> "CodePanels":
        """Make some rows infinitely far, so that no scan lists them."""
        row_stats = self.row_stats.copy()
        row_stats[rows // _PANEL_ROWS, SQUARE, rows % _PANEL_ROWS] = np.inf
        return self._replace(row_stats=row_stats)


class _Workspace(NamedTuple):
    tile: ApproxCodes
    tile_queries: Int64s
    scores: Floats32
    # The probes of each span, as linked lists. A probe is a position in the table of probes.
    last_probes: NDArray[np.int32]  # By span; all -1 between scans.
    earlier_probes: NDArray[np.int32]
    used_spans: NDArray[np.int32]


@inlined
def _tile_distances(panels: CodePanels, panel: int, tile: ApproxCodes, dots: Lanes) -> Lanes:
    """Estimate the squared distances of a tile's pairs; `dots` are zeros of its shape."""
    depth = panels.packed_codes.shape[1]
    for word in range(depth):
        rows = load(panels.packed_codes, (panel * depth + word) * _PANEL_ROWS, _PANEL_ROWS)
        dots = add_byte_products(dots, rows, load_column(tile.packed_codes, word, depth, dots))
    stats, query_stats = panels.row_stats, tile.row_stats
    at = panel * N_STATS * _PANEL_ROWS
    squares = convert(dots, np.float32) - load(stats, at + BIAS * _PANEL_ROWS, _PANEL_ROWS)
    squares = squares - load_column(query_stats, BIAS, N_STATS, dots)
    squares = squares * load(stats, at + STEP * _PANEL_ROWS, _PANEL_ROWS)
    squares = squares * (load_column(query_stats, STEP, N_STATS, dots) * -2.0)
    squares = squares + load(stats, at + SQUARE * _PANEL_ROWS, _PANEL_ROWS)
    return maximum(squares + load_column(query_stats, SQUARE, N_STATS, dots), 0.0)


@inlined
def _threshold(keys: Keys, query: int) -> np.float32:
    return minimum(score_of(keys[query, keys.shape[1] - 1]), _MAX_SCORE)


@inlined
def _scan_tile(
    panels: CodePanels,
    start: int,
    stop: int,
    query_codes: ApproxCodes,
    first: int,
    n_queries: int,
    zeros: Lanes,
    keys: Keys,
    workspace: _Workspace,
) -> None:
    """Scan the rows from `start` to `stop` for one tile of queries.

    The queries are the `n_queries` items of `workspace.tile_queries` from `first` on.
    """
    tile, tile_queries, scores = workspace.tile, workspace.tile_queries, workspace.scores
    depth = panels.packed_codes.shape[1]
    for slot in range(n_queries):
        query = tile_queries[first + slot]
        for word in range(0, depth, FLOAT32_LANES):
            words = load(query_codes.packed_codes, query * depth + word, FLOAT32_LANES)
            store(tile.packed_codes, slot * depth + word, words)
        store(tile.row_stats, slot * N_STATS, load(query_codes.row_stats, query * N_STATS, N_STATS))
        tile.row_stats[slot, _THRESHOLD] = _threshold(keys, query)
    for slot in range(n_queries, _TILE_QUERIES):
        tile.row_stats[slot, _THRESHOLD] = -np.inf
    for panel in range(start // _PANEL_ROWS, -(-stop // _PANEL_ROWS)):
        squares = _tile_distances(panels, panel, tile, zeros)
        origin = panel * _PANEL_ROWS
        store(scores, 0, squares, _PANEL_ROWS)
        inside = first_bits(stop - origin) & ~first_bits(maximum(start - origin, 0))
        thresholds = load_column(tile.row_stats, _THRESHOLD, N_STATS, zeros)
        for slot, bits in enumerate(row_bits(squares <= thresholds)):
            passed = bits & inside
            if passed:
                query = tile_queries[first + slot]
                while passed:
                    lane = lowest_bit(passed)
                    passed &= passed - 1
                    insert_key(keys, query, make_key(scores[slot, lane], origin + lane))
                tile.row_stats[slot, _THRESHOLD] = _threshold(keys, query)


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
    panels: CodePanels,
    spans: Int64s,
    probes: Int64s,
    n_probes: int,
    query_codes: ApproxCodes,
    keys: Keys,
    workspace: _Workspace,
    n_queries: int,
) -> None:
    for query in range(n_queries):
        clear_keys(keys, query)
    # The nearest span goes first, which sets a tight threshold for the others.
    for is_later in range(2):
        stop_column = n_probes if is_later else 1
        for used in range(_group_by_span(probes, is_later, stop_column, n_queries, workspace)):
            span = workspace.used_spans[used]
            probe = workspace.last_probes[span]
            workspace.last_probes[span] = -1
            count = 0
            while probe >= 0:
                workspace.tile_queries[count] = np.uint32(probe) // np.uint32(probes.shape[1])
                count += 1
                probe = workspace.earlier_probes[probe]
            start, stop = spans[span, 0], spans[span, 1]
            first = 0
            while count - first > _MAX_SINGLE_QUERIES:
                size = minimum(count - first, _TILE_QUERIES)
                zeros = filled(np.int32(0), _TILE_QUERIES, _PANEL_ROWS)
                _scan_tile(panels, start, stop, query_codes, first, size, zeros, keys, workspace)
                first += size
            for at in range(first, count):
                zero_row = filled(np.int32(0), 1, _PANEL_ROWS)
                _scan_tile(panels, start, stop, query_codes, at, 1, zero_row, keys, workspace)


def scanning_step(
    panels: CodePanels,
    spans: Int64s,
    probes: Int64s,
    n_probes: int,
    query_codes: ApproxCodes,
    keys: Keys,
) -> Step:
    """Give the step that fills each query's sorted `keys` from the spans that it probes.

    A row of `spans` holds a first node and an end. The first `n_probes` of a query's `probes` are
    numbers of spans, or keys that are tagged with those.
    """
    tile = ApproxCodes(
        aligned_zeros((_TILE_QUERIES, panels.packed_codes.shape[1]), np.int32),
        np.zeros((_TILE_QUERIES, N_STATS), np.float32),
    )
    workspace = _Workspace(
        tile,
        np.empty(probes.size, np.int64),
        aligned_zeros((_TILE_QUERIES, _PANEL_ROWS), np.float32),
        np.full(len(spans), -1, np.int32),
        np.empty(probes.size, np.int32),
        np.empty(len(spans) + 1, np.int32),
    )
    return partial(_scan, panels, spans, probes, n_probes, query_codes, keys, workspace)
