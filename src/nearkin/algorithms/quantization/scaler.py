"""Float32 coordinates for filters: rows centred and scaled, so that float32 resolves them."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import strided_sample
from nearkin.algorithms.base import Step
from nearkin.algorithms.rows import sample_size
from nearkin.metrics.base import FLOAT32, MAX_FLOAT, MIN_SAFE_TOTAL, Metric, Rows
from nearkin.metrics.cosine import cosine_error
from nearkin.simd.across import lane_max, lane_sum
from nearkin.simd.compiler import inlined, kernel, record
from nearkin.simd.lanes import absolute, convert, filled, maximum, minimum
from nearkin.simd.loads import (
    aligned_zeros,
    kernel_rows,
    load,
    load_part,
    prefetch,
    round_up,
    store,
)
from nearkin.storage.objects import checked_array

# Scaled rows are padded with zeros to a multiple of this many columns.
COLUMN_MULTIPLE = 16
# Coordinates are clamped to this, which keeps their squares finite and never stretches a distance.
CLAMP = 2.0**40

_LANES = COLUMN_MULTIPLE
_SAMPLE_ROWS = 256
QUICK_SAMPLE_ROWS = 64  # Enough for an exact search, which a rougher centre hardly slows.
_PREFETCH_BYTES = 1 << 12  # Rows are fetched so far ahead, as each is read in bursts.


@inlined
def unit_factors(rows: Rows, row: int) -> tuple[float, float]:
    """Give two factors that, applied in turn, scale a row to length 1; a zero row stays zero."""
    prescale = 1.0
    for _ in range(2):
        squares = filled(0.0, 1, _LANES)
        for column in range(0, rows.shape[1], _LANES):
            values = convert(load_part(rows, row, column, _LANES), np.float64) * prescale
            squares = squares + values * values
        total = lane_sum(squares)
        if MIN_SAFE_TOTAL <= total <= MAX_FLOAT:
            return prescale, 1.0 / math.sqrt(total)
        prescale = 2.0**700 if total < 1.0 else 2.0**-700
    return 1.0, 0.0


@inlined
def squared_length(matrix: NDArray[np.float32], row: int) -> float:
    """Sum the squares of a scaled row, in float32."""
    squares = filled(np.float32(0), 1, COLUMN_MULTIPLE)
    for at in range(row * matrix.shape[1], (row + 1) * matrix.shape[1], COLUMN_MULTIPLE):
        values = load(matrix, at, COLUMN_MULTIPLE)
        squares = squares + values * values
    return np.float64(lane_sum(squares))


@record
class Float32Scaler(NamedTuple):
    """The map from a row x, or x scaled to length 1, to ``(x - center) * scale`` in float32."""

    center: NDArray[np.float64]  # Padded like a scaled row.
    scale: float
    on_unit_rows: bool
    noise: float  # The absolute error of a coordinate, beyond its rounding to float32.

    def transform_row(self, rows: Rows, row: int, scaled: NDArray[np.float32], at: int) -> float:
        """Write a row's coordinates to ``scaled[at]``, and give the largest in magnitude.

        Give `CLAMP` if the coordinates may understate a distance. That is so for a row that was
        clamped, and for a zero row under cosine distance.
        """
        prescale, factor = unit_factors(rows, row) if self.on_unit_rows else (1.0, 1.0)
        largest = filled(np.float32(0), 1, _LANES)
        ahead = row * rows.strides[0] + _PREFETCH_BYTES
        for column in range(0, rows.shape[1], _LANES):
            prefetch(rows, ahead + column * rows.strides[1])
            values = convert(load_part(rows, row, column, _LANES), np.float64)
            if self.on_unit_rows:
                values = values * prescale * factor
            values = (values - load(self.center, column, _LANES)) * self.scale
            rounded = minimum(maximum(convert(values, np.float32), -CLAMP), CLAMP)
            largest = maximum(largest, absolute(rounded))
            store(scaled, at * scaled.shape[1] + column, rounded)
        return float(lane_max(largest)) if factor else CLAMP

    def length_noise(self, n_columns: int) -> float:
        """Bound what one row adds to the error of a Euclidean distance, in scaled units."""
        # Near 0, an error in a cosine distance moves the chord by as much as its square root.
        chord = math.sqrt(2 * cosine_error(n_columns)) * self.scale if self.on_unit_rows else 0.0
        return 2 * chord + self.noise * math.sqrt(n_columns)

    def transform(self, rows: Rows, multiple: int = 1) -> NDArray[np.float32]:
        """Apply `transform_row` to a block of rows, and pad it with zeros to a multiple of rows."""
        scaled, step = scaling_step(self, rows, multiple)
        step(len(rows))
        return scaled.values


class ScaledRows(NamedTuple):
    """A block of rows in a scaler's coordinates, with what `transform_row` gave for each."""

    values: NDArray[np.float32]
    largest: NDArray[np.float64]


@kernel
def scale_rows(scaler: Float32Scaler, rows: Rows, scaled: ScaledRows, n_rows: int) -> None:
    """Apply `transform_row` to the first rows."""
    for row in range(n_rows):
        scaled.largest[row] = scaler.transform_row(rows, row, scaled.values, row)


def scaling_step(scaler: Float32Scaler, rows: Rows, multiple: int = 1) -> tuple[ScaledRows, Step]:
    """Give a buffer for scaled rows, padded to a multiple of rows, and the step that fills it."""
    values = aligned_zeros((round_up(len(rows), multiple), len(scaler.center)), np.float32)
    scaled = ScaledRows(values, np.empty(len(rows)))
    return scaled, partial(scale_rows, scaler, kernel_rows(rows), scaled)


def make_scaler(center: NDArray[np.float64], scale: float, metric: Metric) -> Float32Scaler:
    """Make a scaler with a given centre and scale; the scale is clipped against overflow."""
    padded = np.zeros(round_up(len(center), COLUMN_MULTIPLE))
    padded[: len(center)] = center
    limit = 2.0**400 if metric.is_inner_product() else 2.0**900  # A product takes its square.
    scale = min(max(scale, 1 / limit), limit)
    noise = FLOAT32.tiny + (cosine_error(len(center)) * scale if metric.on_unit_rows else 0.0)
    return Float32Scaler(padded, scale, metric.on_unit_rows, noise)


def scaler_state(scaler: Float32Scaler, n_columns: int) -> tuple[NDArray[np.float64], float]:
    """Give what a model file holds of a scaler."""
    return scaler.center[:n_columns], float(scaler.scale)


def restored_scaler(state: Any, n_columns: int, metric: Metric) -> Float32Scaler:
    """Check and undo `scaler_state`."""
    center, scale = checked_array("scaler", state[0], np.float64, n_columns), float(state[1])
    if not (np.isfinite(center).all() and 0 < scale < math.inf):
        raise ValueError("The stored scaler is not valid.")
    return make_scaler(center, scale, metric)


# Part of the model file format: a loaded LSH index scales its rows by this again.
def fit_scaler(rows: Rows, metric: Metric, n_sampled: int = _SAMPLE_ROWS) -> Float32Scaler:
    """Make a scaler that brings a typical row's largest coordinate near 1, despite outliers."""
    sample = strided_sample(rows, sample_size(rows, n_sampled)).astype(np.float64)
    if metric.on_unit_rows:
        sample /= np.maximum(np.abs(sample).max(axis=1, keepdims=True), FLOAT32.tiny)
        sample /= np.maximum(np.linalg.norm(sample, axis=1, keepdims=True), 1.0)
    trim = len(sample) // 16
    center = np.sort(sample, axis=0)[trim : len(sample) - trim].mean(axis=0)
    if metric.is_inner_product():  # A shift would change the products.
        center[:] = 0.0
    spread = float(np.sort(np.abs(sample - center).max(axis=1))[len(sample) * 3 // 4])
    return make_scaler(center, 1.0 / spread if spread else 1.0, metric)
