"""The loss of metric learning, and its gradient.

Each *query* is predicted from all the *references*, weighted by a softmax of minus the distance.
Unlike a vote of k rows, that is differentiable. For classes, the loss is the log loss of
neighbourhood components analysis (NCA). For regression, it is that of metric learning for kernel
regression (MLKR), with a pseudo-Huber loss in place of the squared error.

Arrays are (coordinate, row). A `pair_gradient` holds the derivative of the loss in the distance of
each pair, as (query, reference).
"""

from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats32, Positions
from nearkin._utils.linear_algebra import euclidean_backward
from nearkin.simd.across import lane_min, lane_sum
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.cpu import FLOAT32_LANES, TILE_REGISTERS
from nearkin.simd.lanes import (
    Lanes,
    absolute,
    convert,
    filled,
    maximum,
    minimum,
    reinterpret,
    square_root,
    where,
)
from nearkin.simd.loads import load, load_column, store

# The numbers of queries and of references are multiples of these.
QUERY_TILE = 4
REFERENCE_TILE = 32
_TOTALS_WIDTH = TILE_REGISTERS * FLOAT32_LANES // 2  # Any more totals would spill.

_MIN_SQUARED_DISTANCE = np.float32(1e-2)  # Below this, the square root is too steep.
_PROBABILITY_OFFSET = 0.02  # Added inside the log, to bound the gradient of a mislabelled row.
_HELD_OUT_OFFSET = 0.002  # The same, for the loss that decides when training stops.
_HUBER_DELTA = 3.0  # In root mean squared errors. It bounds the gradient of an outlier.


@kernel
def _capped_manhattan(
    queries: Floats32, references: Floats32, caps: Floats32, distances: Floats32
) -> None:
    """Add up each pair's absolute differences, none of which counts for more than its cap."""
    n_queries, n_references = distances.shape
    for first in range(0, n_references, _TOTALS_WIDTH):
        for query in range(0, n_queries, QUERY_TILE):
            totals = filled(np.float32(0), QUERY_TILE, _TOTALS_WIDTH)
            for coordinate in range(queries.shape[0]):
                own = load_column(queries, coordinate * n_queries + query, 1, QUERY_TILE)
                others = load(references, coordinate * n_references + first, _TOTALS_WIDTH)
                totals = totals + minimum(absolute(others - own), caps[coordinate])
            store(distances, query * n_references + first, totals, n_references)


@kernel
def _manhattan_backward(
    queries: Floats32,
    references: Floats32,
    pair_gradient: Floats32,
    query_gradient: Floats32,
    reference_gradient: Floats32,
) -> None:
    """Back-propagate from the pairs' Manhattan distances to the coordinates."""
    n_queries, n_references = pair_gradient.shape
    for coordinate in range(queries.shape[0]):
        for query in range(n_queries):
            totals = filled(np.float32(0), 1, REFERENCE_TILE)
            for first in range(0, n_references, REFERENCE_TILE):
                at = coordinate * n_references + first
                others = load(references, at, REFERENCE_TILE)
                own = queries[coordinate, query]
                derivative = load(pair_gradient, query * n_references + first, REFERENCE_TILE)
                signed = where(others > own, derivative, 0.0) - where(others < own, derivative, 0.0)
                store(reference_gradient, at, load(reference_gradient, at, REFERENCE_TILE) + signed)
                totals = totals + signed
            query_gradient[coordinate, query] = -lane_sum(totals)


@kernel
def _sum_over_mismatches(
    queries: Floats32, references: Floats32, pair_gradient: Floats32, sums: Floats32
) -> None:
    """For each category, add up the derivatives of the pairs that differ in it."""
    n_queries, n_references = pair_gradient.shape
    for category in range(queries.shape[0]):
        totals = filled(np.float32(0), 1, REFERENCE_TILE)
        for query in range(n_queries):
            for first in range(0, n_references, REFERENCE_TILE):
                others = load(references, category * n_references + first, REFERENCE_TILE)
                derivative = load(pair_gradient, query * n_references + first, REFERENCE_TILE)
                totals = totals + where(others == queries[category, query], 0.0, derivative)
        sums[category] = lane_sum(totals)


@inlined
def _exp_of_minus(values: Lanes) -> Lanes:
    """Give exp(-values) for values from 0 to 80, as a power of two times a Taylor polynomial."""
    whole = convert(values * 1.4426950408889634 + 0.5, np.int32)
    rest = convert(whole, np.float32) * 0.6931471805599453 - values
    series = (((rest * (1 / 720) + 1 / 120) * rest + 1 / 24) * rest + 1 / 6) * rest + 0.5
    return ((series * rest + 1.0) * rest + 1.0) * reinterpret((127 - whole) * (1 << 23), np.float32)


@inlined
def _values(targets: Floats32, first: int, query_target: np.float32, is_regression: bool) -> Lanes:
    """Give what a prediction is a mean of: some targets, or whether they are the query's class."""
    own = load(targets, first, REFERENCE_TILE)
    if is_regression:
        return own
    return where(own == query_target, filled(np.float32(1), 1, REFERENCE_TILE), 0.0)


@kernel
def _predict_softly(
    pairs: Floats32,
    is_squared: bool,
    is_regression: bool,
    query_targets: Floats32,
    query_clusters: Positions,
    targets: Floats32,
    clusters: Positions,
    sample_weight: Floats32,
    weights: Floats32,
    predictions: Floats32,
) -> None:
    """Predict each query under a softmax of minus the distances, times the sample weights.

    `pairs` holds the distances or their squares. Each is replaced by the derivative of the query's
    prediction in the distance, or in half its square. References of the query's own cluster are
    treated as infinitely far. `weights` is a buffer for one query.
    """
    n_queries, n_references = pairs.shape
    zeros = filled(np.float32(0), 1, REFERENCE_TILE)
    for query in range(n_queries):
        start = query * n_references
        least = filled(np.float32(1e30), 1, REFERENCE_TILE)
        for first in range(0, n_references, REFERENCE_TILE):
            own = load(pairs, start + first, REFERENCE_TILE)
            if is_squared:
                own = square_root(maximum(own, _MIN_SQUARED_DISTANCE))
                store(pairs, start + first, own)
            is_excluded = (load(clusters, first, REFERENCE_TILE) == query_clusters[query]) | (
                load(sample_weight, first, REFERENCE_TILE) == 0.0
            )
            own = where(is_excluded, 1e30, own)
            store(weights, first, own)
            least = minimum(least, own)
        nearest = lane_min(least)
        totals = sums = zeros
        for first in range(0, n_references, REFERENCE_TILE):
            excess = minimum(load(weights, first, REFERENCE_TILE) - nearest, 40.0)
            own = _exp_of_minus(excess) * load(sample_weight, first, REFERENCE_TILE)
            store(weights, first, own)
            totals = totals + own
            sums = sums + own * _values(targets, first, query_targets[query], is_regression)
        factor = np.float32(1) / lane_sum(totals)
        prediction = predictions[query] = lane_sum(sums) * factor
        for first in range(0, n_references, REFERENCE_TILE):
            values = _values(targets, first, query_targets[query], is_regression)
            own = load(weights, first, REFERENCE_TILE) * factor * (prediction - values)
            if is_squared:
                own = own / load(pairs, start + first, REFERENCE_TILE)
            store(pairs, start + first, own)


class RowBatch(NamedTuple):
    """The embedded rows on one side of a training step: its queries, or its references."""

    coordinates: Floats32
    codes: Floats32  # (category, row). Two codes either match or differ.
    targets: Floats32  # Standard scores or class numbers.
    sample_weight: Floats32
    clusters: Positions  # A row is never predicted from a row of its own cluster; see `Fold`.


class Gradient(NamedTuple):
    """The gradient of the mean loss."""

    queries: Floats32  # In the queries' coordinates.
    references: Floats32  # In the references' coordinates.
    log_mismatches: Floats32  # In the log of each category's mismatch weight.
    running_mse: float  # For regression: what to pass to the next step.


def _distances(queries: RowBatch, references: RowBatch, mismatches: Floats32, p: int) -> Floats32:
    """Give the p-th power of each pair's distance, as (query, reference)."""
    left, right = queries.coordinates, references.coordinates
    # Different codes are at least 1 apart. So once scaled by the cap, and capped, they differ by
    # exactly the cap, and the Manhattan kernel gives the mismatch weights.
    caps = mismatches**p
    left_codes = queries.codes * caps[:, None]
    right_codes = references.codes * caps[:, None]
    distances = np.empty((left.shape[1], right.shape[1]), np.float32)
    if p == 1:
        all_caps = np.concatenate([np.full(len(left), np.inf, np.float32), caps])
        all_left = np.concatenate([left, left_codes])
        all_right = np.concatenate([right, right_codes])
        _capped_manhattan(all_left, all_right, all_caps, distances)
        return distances
    # With the squared lengths as two more coordinates, one product gives the squared distances.
    left = np.vstack([-2 * left, np.ones_like(left[:1]), np.einsum("ij,ij->j", left, left)])
    right = np.vstack([right, np.einsum("ij,ij->j", right, right), np.ones_like(right[:1])])
    if len(caps):
        _capped_manhattan(left_codes, right_codes, caps, distances)
        distances += left.T @ right
    else:
        np.matmul(left.T, right, out=distances)
    return distances


def _predictions(
    queries: RowBatch, references: RowBatch, pairs: Floats32, p: int, is_regression: bool
) -> Floats32:
    """Run `_predict_softly` on the result of `_distances`."""
    predictions, weights = (np.empty(size, np.float32) for size in pairs.shape)
    of_queries, of_references = (
        (np.ascontiguousarray(one.targets, np.float32), np.ascontiguousarray(one.clusters, np.intp))
        for one in (queries, references)
    )
    sample_weight = np.ascontiguousarray(references.sample_weight, np.float32)
    of_rows = *of_queries, *of_references, sample_weight
    _predict_softly(pairs, p == 2, is_regression, *of_rows, weights, predictions)
    return predictions


def held_out_loss(queries: RowBatch, references: RowBatch, is_regression: bool) -> float:
    """Give the mean squared error or log loss, under Euclidean distance and with no categories."""
    squares = _distances(queries, references, np.empty(0, np.float32), 2)
    predictions = _predictions(queries, references, squares, 2, is_regression)
    if is_regression:
        losses = (predictions - queries.targets) ** 2
    else:
        losses = -np.log((predictions + _HELD_OUT_OFFSET) / (1 + _HELD_OUT_OFFSET))
    return float(np.average(losses, weights=queries.sample_weight))


def loss_gradient(
    queries: RowBatch,
    references: RowBatch,
    mismatches: Floats32,
    p: int,
    is_regression: bool,
    running_mse: float | None = None,
    probability_offset: float = _PROBABILITY_OFFSET,
) -> Gradient:
    """Differentiate the loss, under the norm of exponent `p`.

    The regression loss is relative to a running mean of the squared error, which each call updates.
    """
    pair_gradient = _distances(queries, references, mismatches, p)
    predictions = _predictions(queries, references, pair_gradient, p, is_regression)
    shares = queries.sample_weight / queries.sample_weight.sum()
    if is_regression:
        residuals = predictions - queries.targets
        mse = float(residuals**2 @ shares)
        running_mse = mse if running_mse is None else 0.8 * running_mse + 0.2 * mse
        variance = running_mse + 1e-4
        huber_factor = np.sqrt(1 + residuals**2 / (variance * _HUBER_DELTA**2))
        prediction_gradient = residuals / variance / huber_factor
    else:
        prediction_gradient = -1 / (predictions + probability_offset)
    pair_gradient *= (prediction_gradient * shares)[:, None]

    left, right = queries.coordinates, references.coordinates
    if p == 1:
        query_gradient = np.empty_like(left)
        reference_gradient = np.zeros_like(right)
        _manhattan_backward(left, right, pair_gradient, query_gradient, reference_gradient)
    else:
        query_gradient, reference_gradient = euclidean_backward(left, right, pair_gradient)
    sums = np.empty(len(mismatches), np.float32)
    _sum_over_mismatches(queries.codes, references.codes, pair_gradient, sums)
    return Gradient(query_gradient, reference_gradient, sums * mismatches**p, running_mse or 0.0)
