"""What a graph holds for each row, and the choice of that under a memory budget.

A smaller budget first drops the full-width codes, so that the rows themselves re-rank. It then
takes fewer edges. Below that there are no edges, and IVF lists of few-bit codes are scanned.
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.graph.ivf import LIST_ROWS
from nearkin.algorithms.quantization.approx_codes import cheapest_axes
from nearkin.algorithms.quantization.codes import N_STATS, NO_AXES
from nearkin.algorithms.quantization.pca import Matrix, principal_axes
from nearkin.algorithms.quantization.residual_codes import DISTORTIONS, WIDTH_MULTIPLE
from nearkin.algorithms.quantization.scaler import fit_scaler
from nearkin.algorithms.rows import are_bytes
from nearkin.metrics.base import FLOAT32, Metric, Rows
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.loads import round_up

BYTE_BITS = 8
DEGREE = 32
# The `millions` benchmarks bear on these.
_SMALLER_DEGREES = 24, 16
_MAX_WIDTH = 1024  # A query's projection reads a byte for each column and each of these.
_MAX_COLUMNS_PER_BIT = 2  # Coarser codes than this leave too many rows to measure.
_DISTORTION_SLACK = 0.01  # Narrower codes are quicker, and win if they lose only this much more.

_POSITION_BYTES = _EDGE_BYTES = 4
_RESIDUAL_STATS_BYTES = 8
_LIST_BYTES = 48  # Its start, its span, and a search's two slots.
_AXIS_BYTES = 9  # Of each number of a projection, as it is saved and as it is used.
_FIXED_BYTES = 1 << 16  # The held-out rows' numbers and distances, and the scalers.


def _code_bytes(width: int) -> int:
    return round_up(width, CACHE_LINE) + 4 * N_STATS


class Layout(NamedTuple):
    """The setting of a graph's lists and codes."""

    bits: int  # Of each value of the codes that are searched.
    n_axes: int  # Of their projection, or 0 for none.
    has_full_codes: bool  # Whether there are byte codes of every column, those or further ones.
    degree: int  # 0 with fewer bits than a byte.

    def n_bytes(self, shape: tuple[int, ...], metric: Metric) -> int:
        """Bound the memory that a graph holds, on rows of some shape."""
        n_rows, n_columns = shape
        routing_bytes = _code_bytes(self.n_axes + 1 if self.n_axes else n_columns)
        if self.bits < BYTE_BITS:
            row_bytes = (self.n_axes + 1) * self.bits // 8 + _RESIDUAL_STATS_BYTES
        else:
            has_two_parts = self.has_full_codes and (self.n_axes or metric.p == 1)
            row_bytes = routing_bytes + (_code_bytes(n_columns) if has_two_parts else 0)
            row_bytes += self.degree * _EDGE_BYTES + 1  # A search marks the nodes that it visits.
        n_lists = math.ceil(n_rows / LIST_ROWS)
        fixed = _FIXED_BYTES + _AXIS_BYTES * self.n_axes * n_columns
        return (
            n_rows * (row_bytes + _POSITION_BYTES) + n_lists * (routing_bytes + _LIST_BYTES) + fixed
        )


def smallest_layout(n_columns: int) -> Layout:
    """Give the layout that holds least."""
    width = round_up(-(-n_columns // _MAX_COLUMNS_PER_BIT), WIDTH_MULTIPLE)
    return Layout(1, min(width, _MAX_WIDTH) - 1, False, 0)


def _rotated(axes: Matrix, n_axes: int, params: BuildParams) -> Matrix:
    """Spread the leading axes evenly over `n_axes` coordinates, by a random rotation."""
    count = min(n_axes, axes.shape[1])
    rotation = np.linalg.qr(params.rng().standard_normal((n_axes, count)))[0].T
    return axes[:, :count] @ rotation


def fit_axes(rows: Rows, params: BuildParams, n_axes: int) -> Matrix:
    """Fit a projection of a given size."""
    if not n_axes:
        return NO_AXES
    axes = principal_axes(rows, fit_scaler(rows, params.metric), params, n_axes)[0]
    return _rotated(axes, n_axes, params)


def _residual_variances(variances: Floats, n_lists: float) -> Floats:
    """Give what so many centroids leave of falling variances, by reverse water-filling."""
    logs = np.log(np.maximum(variances, FLOAT32.tiny))
    levels = (np.cumsum(logs) - 2 * math.log(n_lists)) / np.arange(1, len(logs) + 1)
    return np.minimum(variances, math.exp(levels.max()))


def _few_bit_layout(rows: Rows, params: BuildParams, max_bytes: float) -> tuple[Layout, Matrix]:
    """Give the width and the bits that lose least of the residuals' variance."""
    n_columns = rows.shape[1]
    widths = range(WIDTH_MULTIPLE, min(n_columns + WIDTH_MULTIPLE, _MAX_WIDTH) + 1, WIDTH_MULTIPLE)
    layouts = [Layout(bits, width - 1, False, 0) for width in widths for bits in DISTORTIONS]
    layouts = [one for one in layouts if one.n_bytes(rows.shape, params.metric) <= max_bytes]
    layouts = layouts or [smallest_layout(n_columns)]
    scaler = fit_scaler(rows, params.metric)
    axes, shares = principal_axes(rows, scaler, params, layouts[-1].n_axes)
    residual_shares = _residual_variances(shares, len(rows) / LIST_ROWS)
    total = max(1 - shares.sum(), 0.0) + residual_shares.sum() or 1.0

    def distortion(layout: Layout) -> float:
        kept = residual_shares[: layout.n_axes].sum() / total
        return float(1 - kept + kept * DISTORTIONS[layout.bits])

    least = min(map(distortion, layouts))
    chosen = next(one for one in layouts if distortion(one) <= least + _DISTORTION_SLACK)
    return chosen, _rotated(axes, chosen.n_axes, params)


def choose_layout(
    rows: Rows, params: BuildParams, degree: int | None, max_bytes: float
) -> tuple[Layout, Matrix]:
    """Give the fastest layout that fits, or else the smallest, and the axes of its projection."""
    axes = cheapest_axes(rows, fit_scaler(rows, params.metric), params)
    n_axes = axes.shape[1]
    # Unprojected codes are full-width, and Manhattan distance is searched on full-width ones.
    needs_full_codes = not n_axes or params.metric.p == 1
    degrees = [degree] if degree else [DEGREE, *_SMALLER_DEGREES]
    # Rows of bytes re-rank as quickly as codes of them would.
    layouts = [] if are_bytes(rows) else [Layout(BYTE_BITS, n_axes, True, degrees[0])]
    layouts += [Layout(BYTE_BITS, n_axes, needs_full_codes, one) for one in degrees]
    for layout in layouts:
        if layout.n_bytes(rows.shape, params.metric) <= max_bytes:
            return layout, axes
    return _few_bit_layout(rows, params, max_bytes)
