"""The codes of `dot_codes`, used to bound the inner product itself.

If a query and a row differ from their codes by at most e(q) and e(x), then by Cauchy-Schwarz

    |q.x - code(q).code(x)| <= e(q) |code(x)| + (|code(q)| + e(q)) e(x)

A PCA projection keeps this as an upper bound on q.x, since it ends with the remainder's length.
"""

import math

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.quantization.codes import (
    ERROR,
    EXCESS,
    GROW,
    MARGIN,
    N_STATS,
    SQUARE,
    STEP,
    Codes,
    QuantizedQueries,
)
from nearkin.algorithms.quantization.dot_codes import PANEL_ROWS, DotQuantizedRows, DotQuantizer
from nearkin.simd.across import row_bits
from nearkin.simd.compiler import inlined, record
from nearkin.simd.lanes import Lanes, convert, square_root
from nearkin.simd.loads import load, load_column, store

_ROUNDING = np.float32(8 * MARGIN)  # Of a bound and of its threshold, as a share of a length.


@inlined
def _max_length(row_stats: NDArray[np.float32], query: int) -> np.float32:
    """Bound a query's length."""
    return np.float32((math.sqrt(row_stats[query, SQUARE]) + row_stats[query, ERROR]) * GROW)


@record
class InnerProductQuantizedRows(DotQuantizedRows):
    """Codes for the inner product. A row's panel stats are its step, error and code's length."""

    __slots__ = ()

    def write_panel_stats(self, stats: tuple[Lanes, ...], at: int) -> None:
        lengths = square_root(stats[SQUARE]) * GROW
        store(self.panel_stats, at, stats[STEP])
        store(self.panel_stats, at + PANEL_ROWS, (stats[ERROR] + lengths * _ROUNDING) * GROW)
        store(self.panel_stats, at + 2 * PANEL_ROWS, lengths)

    def set_threshold(self, query_codes: QuantizedQueries, query: int, norm_bound: float) -> None:
        is_clamped = query_codes.full_codes.row_stats[query, EXCESS] > 0
        query_codes.thresholds[query, 0] = np.inf if is_clamped else norm_bound
        query_codes.thresholds[query, 1] = _max_length(query_codes.panel_codes.row_stats, query)

    def tile_totals(
        self, query_codes: QuantizedQueries, panel: int, tile: int, scores: Lanes
    ) -> Lanes:
        row_stats, thresholds = query_codes.panel_codes.row_stats, query_codes.thresholds
        at = panel * 3 * PANEL_ROWS
        lowers = convert(scores, np.float32) * load(self.panel_stats, at, PANEL_ROWS)
        lowers = lowers * (load_column(row_stats, tile * N_STATS + STEP, N_STATS, scores) * -1.0)
        query_errors = load_column(row_stats, tile * N_STATS + ERROR, N_STATS, scores)
        lowers = lowers - query_errors * load(self.panel_stats, at + 2 * PANEL_ROWS, PANEL_ROWS)
        max_lengths = load_column(thresholds, tile * 2 + 1, 2, scores)
        return lowers - max_lengths * load(self.panel_stats, at + PANEL_ROWS, PANEL_ROWS)

    def tile_passes(
        self, query_codes: QuantizedQueries, panel: int, tile: int, totals: Lanes
    ) -> tuple[int, ...]:
        return row_bits(totals <= load_column(query_codes.thresholds, tile * 2, 2, totals))

    def bounds(
        self, query_codes: QuantizedQueries, query: int, row: int, score: int
    ) -> tuple[float, float]:
        row_stats = query_codes.full_codes.row_stats
        product = np.float32(score) * row_stats[query, STEP] * self.row_stats[row, STEP]
        length = np.float32(math.sqrt(self.row_stats[row, SQUARE]))
        row_error = self.row_stats[row, ERROR] + _ROUNDING * length
        error = (
            row_stats[query, ERROR] * length + _max_length(row_stats, query) * row_error
        ) * GROW
        error += row_stats[query, EXCESS] + self.excess_of(row)
        return -product - error, error - product


class InnerProductQuantizer(DotQuantizer):
    """Makes codes of rows that are scaled but not centred, as a shift would change products."""

    rows_class = InnerProductQuantizedRows

    def for_panels(self, encoded: QuantizedQueries) -> Codes:
        # A clamped row's product has no bound.
        stats = encoded.panel_codes.row_stats.copy()
        stats[:, ERROR] += encoded.full_codes.row_stats[:, EXCESS]
        return encoded.panel_codes._replace(row_stats=stats)
