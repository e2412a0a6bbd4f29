"""Codes that bound Manhattan distance through sums of absolute byte differences.

Differences only mean something on a shared grid, so all rows and columns have one step.
"""

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.panels import write_panels
from nearkin.algorithms.quantization.codes import (
    ERROR,
    EXCESS,
    GROW,
    MARGIN,
    SHRINK,
    TILE_QUERIES,
    Codes,
    Probes,
    Sieve,
    block_rows,
)
from nearkin.algorithms.quantization.scaler import CLAMP, PLACED_MULTIPLE, Frame, make_frame
from nearkin.algorithms.rows import sample_rows, sample_size
from nearkin.metrics.base import FLOAT32, Queries, Rows
from nearkin.simd.across import lane_sum, row_bits
from nearkin.simd.byte_ops import add_byte_differences
from nearkin.simd.compiler import kernel, record
from nearkin.simd.cpu import REGISTER_BYTES, TILE_REGISTERS
from nearkin.simd.lanes import absolute, convert, filled, maximum, minimum
from nearkin.simd.loads import aligned_zeros, load, load_column, round_up, store

_PANEL_ROWS = REGISTER_BYTES // 8 * TILE_REGISTERS
_TOP_CODE = 255
_SAMPLE_ROWS = 1024


@kernel
def _quantise(
    placed: NDArray[np.float32],
    largest: NDArray[np.float64],
    code_bytes: NDArray[np.int8],
    facts: NDArray[np.float32],
) -> None:
    width = placed.shape[1]
    growth = 1.0 + MARGIN + width * FLOAT32.unit
    for row in range(placed.shape[0]):
        losses = excesses = filled(np.float32(0), 1, PLACED_MULTIPLE)
        for column in range(0, width, PLACED_MULTIPLE):
            values = load(placed, row * width + column, PLACED_MULTIPLE)
            inside = minimum(maximum(values, 0.0), _TOP_CODE)
            code = convert(inside + 0.5, np.int32)
            losses = losses + absolute(inside - convert(code, np.float32))
            excesses = excesses + absolute(values - inside)
            store(code_bytes, row * code_bytes.shape[1] + column, convert(code, np.int8))
        # The second term covers the rounding of the row, and of its distances.
        facts[row, ERROR] = lane_sum(losses) * growth + MARGIN * _TOP_CODE * width
        facts[row, EXCESS] = lane_sum(excesses) * growth if largest[row] < CLAMP else np.inf


@record
class GridSieve(Sieve):
    """The one panel fact is a row's error."""

    __slots__ = ()

    def aim(self, probes: Probes, query: int, reach: float) -> None:
        probes.aims[query, 0] = (np.float64(reach) + probes.first.facts[query, ERROR]) * GROW

    def sift(
        self, probes: Probes, panel: int, tile: int, scores: NDArray[np.int32]
    ) -> tuple[int, ...]:
        words = probes.first.words
        depth, stride = self.panels.shape[1], words.shape[1]
        totals = filled(0, TILE_QUERIES, _PANEL_ROWS)
        for word in range(depth):
            rows = load(self.panels, (panel * depth + word) * _PANEL_ROWS, _PANEL_ROWS)
            queries = load_column(words, tile * stride + word, stride, TILE_QUERIES)
            totals = add_byte_differences(totals, rows, queries)
        sums = convert(totals, np.int32)
        store(scores, tile * _PANEL_ROWS, sums, _PANEL_ROWS)
        lowers = convert(sums, np.float32) - load(
            self.panel_facts, panel * _PANEL_ROWS, _PANEL_ROWS
        )
        return row_bits(lowers <= load_column(probes.aims, tile * 2, 2, TILE_QUERIES))

    def full_score(self, probes: Probes, query: int, row: int, scores: NDArray[np.int32]) -> int:
        return scores[query, row % _PANEL_ROWS]

    def bounds(self, probes: Probes, query: int, row: int, score: int) -> tuple[float, float]:
        facts = probes.first.facts
        error = facts[query, ERROR] + self.facts[row, ERROR]
        excess = facts[query, EXCESS] + self.facts[row, EXCESS]
        return np.float32(score) * SHRINK - error, (np.float32(score) + error + excess) * GROW


def grid_frame(rows: Rows, settings: BuildParams) -> Frame:
    """Make the frame whose whole numbers from 0 to 255 span all but the outermost values."""
    sample = np.sort(sample_rows(rows, sample_size(rows, _SAMPLE_ROWS), settings.rng()), axis=0)
    trim = len(sample) // 128
    low, high = sample[trim].astype(np.float64), sample[-1 - trim].astype(np.float64)
    step = float((high - low).max()) / _TOP_CODE or 1.0
    spare_steps = np.floor(np.maximum(_TOP_CODE - (high - low) / step, 0.0) / 2)
    return make_frame(low - spare_steps * step, 1.0 / step, settings.metric)


def encode(frame: Frame, rows: Rows, multiple: int) -> Codes:
    """Encode a block of rows, padded to a multiple."""
    codes = Codes.zeros(round_up(len(rows), multiple), rows.shape[1], np.int64)
    _quantise(*frame.place(rows), codes.words.view(np.int8), codes.facts)
    return codes


class GridCodebook:
    """Full-width codes on one grid."""

    norm = 1.0

    def __init__(self, rows: Rows, settings: BuildParams) -> None:
        n_rows, n_columns = rows.shape
        self.frame = grid_frame(rows, settings)
        n_panels = -(-n_rows // _PANEL_ROWS)
        self.sieve: Sieve = GridSieve(
            aligned_zeros((n_panels, -(-n_columns // 8), _PANEL_ROWS), np.int64),
            aligned_zeros((n_panels, 1, _PANEL_ROWS), np.float32),
            np.empty((0, 0), np.int64),
            np.empty((n_rows, 4), np.float32),
        )

        def fill(block: slice) -> None:
            codes = encode(self.frame, rows[block], _PANEL_ROWS)
            self.sieve.facts[block] = codes.facts[: block.stop - block.start]
            write_panels(self.sieve.panels, block.start, codes.words)
            write_panels(self.sieve.panel_facts, block.start, codes.facts[:, [ERROR]])

        run_each(fill, blocks(n_rows, block_rows(n_columns, _PANEL_ROWS)), settings.n_jobs)

    def probes(self, queries: Queries) -> Probes:
        """Encode a block of queries."""
        codes = encode(self.frame, queries, TILE_QUERIES)
        return Probes.of(codes, codes)
