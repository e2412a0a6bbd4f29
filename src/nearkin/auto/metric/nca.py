"""The error of a soft-neighbour predictor, and its gradient in the rows' coordinates.

An *anchor* is predicted by all the *references*, each weighted by exp(-distance). Unlike a vote of
k rows, that is smooth, so the distance can be learned by descent. Arrays are (coordinate, row).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.simd.across import lane_sum
from nearkin.simd.compiler import kernel
from nearkin.simd.lanes import absolute, filled, minimum, where
from nearkin.simd.loads import load, load_column, store

# The numbers of anchors and of references are multiples of these.
ANCHOR_TILE, REFERENCE_TILE = 4, 32

_MIN_SQUARE = np.float32(1e-2)  # Below this, a root's slope is too steep to follow.
_FLOOR = 0.02  # Added to a probability, so that a wrong label pulls only so hard.
_OUTLIER = 3.0  # So does a miss of many typical misses.


@kernel
def _add_gaps(anchors: Floats32, references: Floats32, caps: Floats32, distances: Floats32) -> None:
    """Add up each pair's absolute differences, none of which counts for more than its cap."""
    n_anchors, n_references = distances.shape
    for first in range(0, n_references, REFERENCE_TILE):
        for anchor in range(0, n_anchors, ANCHOR_TILE):
            totals = filled(np.float32(0), ANCHOR_TILE, REFERENCE_TILE)
            for row in range(anchors.shape[0]):
                own = load_column(anchors, row * n_anchors + anchor, 1, ANCHOR_TILE)
                others = load(references, row * n_references + first, REFERENCE_TILE)
                totals = totals + minimum(absolute(others - own), caps[row])
            store(distances, anchor * n_references + first, totals, n_references)


@kernel
def _pull(
    anchors: Floats32,
    references: Floats32,
    slopes: Floats32,
    on_anchors: Floats32,
    on_references: Floats32,
) -> None:
    """Carry the slopes of the pairs' Manhattan distances over to the coordinates."""
    n_anchors, n_references = slopes.shape
    for row in range(anchors.shape[0]):
        for anchor in range(n_anchors):
            totals = filled(np.float32(0), 1, REFERENCE_TILE)
            for first in range(0, n_references, REFERENCE_TILE):
                at = row * n_references + first
                others, own = load(references, at, REFERENCE_TILE), anchors[row, anchor]
                slope = load(slopes, anchor * n_references + first, REFERENCE_TILE)
                pulls = where(others > own, slope, 0.0) - where(others < own, slope, 0.0)
                store(on_references, at, load(on_references, at, REFERENCE_TILE) + pulls)
                totals = totals + pulls
            on_anchors[row, anchor] = -lane_sum(totals)


@kernel
def _sum_unlike(anchors: Floats32, references: Floats32, slopes: Floats32, sums: Floats32) -> None:
    """For each category, add up the slopes of the pairs that differ in it."""
    n_anchors, n_references = slopes.shape
    for row in range(anchors.shape[0]):
        totals = filled(np.float32(0), 1, REFERENCE_TILE)
        for anchor in range(n_anchors):
            for first in range(0, n_references, REFERENCE_TILE):
                others = load(references, row * n_references + first, REFERENCE_TILE)
                slope = load(slopes, anchor * n_references + first, REFERENCE_TILE)
                totals = totals + where(others == anchors[row, anchor], 0.0, slope)
        sums[row] = lane_sum(totals)


class RowBatch(NamedTuple):
    """The anchors, or the references."""

    coordinates: Floats32
    levels: Floats32  # Codes, which only ever match or differ.
    targets: Floats32  # An amount or a class number for each row.
    sample_weight: Floats32
    units: NDArray[np.intp]  # A row is never predicted by one of its own unit.


class Gradient(NamedTuple):
    """The slopes of the mean loss."""

    anchors: Floats32
    references: Floats32
    log_level_weights: Floats32
    mean_square: float  # Of the misses, for amounts.


def _distances(
    anchors: RowBatch, references: RowBatch, level_weights: Floats32, p: int
) -> Floats32:
    left, right = anchors.coordinates, references.coordinates
    mismatches = level_weights**p
    own, others = (side.levels * mismatches[:, None] for side in (anchors, references))
    distances = np.empty((left.shape[1], right.shape[1]), np.float32)
    if p == 1:
        caps = np.concatenate([np.full(len(left), np.inf, np.float32), mismatches])
        _add_gaps(np.concatenate([left, own]), np.concatenate([right, others]), caps, distances)
        return distances
    _add_gaps(own, others, mismatches, distances)
    distances -= (2 * left.T) @ right
    distances += np.einsum("ij,ij->j", left, left)[:, None]
    distances += np.einsum("ij,ij->j", right, right)
    return np.sqrt(np.maximum(distances, _MIN_SQUARE, out=distances), out=distances)


def gradient(
    anchors: RowBatch,
    references: RowBatch,
    level_weights: Floats32,
    p: int,
    is_regression: bool,
    mean_square: float | None = None,
) -> Gradient:
    """Differentiate the log loss, or a robust squared error in units of a running `mean_square`."""
    distances = _distances(anchors, references, level_weights, p)
    is_barred = (anchors.units[:, None] == references.units) | (references.sample_weight == 0)
    shares = np.where(is_barred, np.float32(1e30), distances)
    np.subtract(shares.min(axis=1, keepdims=True), shares, out=shares)
    np.exp(np.maximum(shares, -40, out=shares), out=shares)
    shares *= references.sample_weight
    shares /= shares.sum(axis=1, keepdims=True)

    if is_regression:
        values, predictions = references.targets, shares @ references.targets
        misses = predictions - anchors.targets
        now = float(np.average(misses**2, weights=anchors.sample_weight))
        mean_square = now if mean_square is None else 0.8 * mean_square + 0.2 * now
        typical = mean_square + 1e-4
        urges = misses / typical / np.sqrt(1 + misses**2 / (typical * _OUTLIER**2))
    else:
        values = (anchors.targets[:, None] == references.targets).astype(np.float32)
        predictions = np.einsum("ij,ij->i", shares, values)
        urges = -1 / (predictions + _FLOOR)
    slopes = predictions[:, None] - values
    slopes *= shares
    slopes *= (urges * anchors.sample_weight / anchors.sample_weight.sum())[:, None]

    left, right = anchors.coordinates, references.coordinates
    if p == 1:
        on_left, on_right = np.empty_like(left), np.zeros_like(right)
        _pull(left, right, slopes, on_left, on_right)
    else:
        slopes /= distances
        on_left = left * slopes.sum(axis=1) - right @ slopes.T
        on_right = right * slopes.sum(axis=0) - left @ slopes
    sums = np.empty(len(level_weights), np.float32)
    _sum_unlike(anchors.levels, references.levels, slopes, sums)
    return Gradient(on_left, on_right, sums * level_weights**p, mean_square or 0.0)
