"""Weighted sums over the rows within a radius: counts, and the sums of a kernel density.

`sum_listed` sums the rows that a search has found. `sum_in_tree` walks a k-d tree, and never lists
a row (Gray and Moore, 2001). It skips a box beyond the radius, and a count takes a box within the
radius whole. Under the three `NORMS`, a filter sum rises with each difference, rounding included.
So a box's bounds hold exactly, and a leaf gives the very distances that a search reports.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats, Ids
from nearkin.algorithms.base import SearchResult
from nearkin.algorithms.kd_tree.build import FANOUT, FANOUT_BITS, LEAF_ROWS, KDTreeArrays
from nearkin.metrics.base import Metric, Queries
from nearkin.metrics.norms import Chebyshev, Euclidean, Manhattan
from nearkin.simd.across import lane_sum, lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.elementary import exp_of_negative, small_sine
from nearkin.simd.lanes import Lanes, filled, maximum, minimum, square_root, where
from nearkin.simd.loads import aligned_zeros, load

SHAPES = ("tophat", "gaussian", "exponential", "epanechnikov", "linear", "cosine")
TOPHAT, _GAUSSIAN, _EXPONENTIAL, _EPANECHNIKOV, _LINEAR, _COSINE = range(len(SHAPES))

LISTED_LANES = 16

NORMS = (Euclidean, Manhattan, Chebyshev)
# Beside a radius in this range, squares that overflow or underflow change no result.
MIN_RADIUS, MAX_RADIUS = 1e-100, 1e100


class Profile(NamedTuple):
    """A smoothing kernel. The default adds 1 for each row, and so counts."""

    shape: int = TOPHAT  # A position in `SHAPES`.
    bandwidth: float = 1.0


@inlined
def profile_terms(profile: Profile, distances: Lanes, radius: float, nearest: float) -> Lanes:
    """Give the profile's value at each distance, or 0 beyond the radius.

    The Gaussian and the exponential are relative to their value at the distance `nearest`, so that
    they do not underflow far from the rows.
    """
    shape, scale = profile.shape, 1.0 / profile.bandwidth
    if shape == TOPHAT:
        terms = maximum(minimum(distances, 1.0), 1.0)  # 1 in every lane.
    elif shape <= _EXPONENTIAL:
        exponents = (nearest - distances) * scale
        if shape == _GAUSSIAN:
            exponents = exponents * ((distances + nearest) * (0.5 * scale))
        terms = exp_of_negative(minimum(exponents, 0.0))
    else:
        terms = (profile.bandwidth - distances) * scale
        if shape == _EPANECHNIKOV:
            terms = terms * (2.0 - terms)
        elif shape == _COSINE:
            terms = small_sine(terms * (0.5 * math.pi))
    return where(distances <= radius, terms, 0.0)


@kernel
def sum_listed(
    profile: Profile,
    found: SearchResult,
    weights: Floats,
    nearest: Floats,
    scratch: Floats,
    sums: Floats,
) -> None:
    """Sum over the rows that a search by radius has found. `weights` go by id."""
    for query in range(sums.shape[0]):
        totals = filled(0.0, 1, LISTED_LANES)
        count = found.counts[query]
        for first in range(0, count, LISTED_LANES):
            for slot in range(LISTED_LANES):  # Spare lanes repeat the last row, without weight.
                at = minimum(first + slot, count - 1)
                scratch[0, slot] = found.distances[query, at]
                scratch[1, slot] = weights[found.rows[query, at]] * (first + slot < count)
            distances = load(scratch, 0, LISTED_LANES)
            terms = profile_terms(profile, distances, math.inf, nearest[query])
            totals = totals + terms * load(scratch, LISTED_LANES, LISTED_LANES)
        sums[query] = lane_sum(totals)


class TreeWeights(NamedTuple):
    """The weights of a tree's rows, laid out as its leaves and boxes are. Spare slots hold 0."""

    of_rows: Floats  # (leaf, slot)
    of_boxes: Floats  # (node, child)

    @classmethod
    def of(cls, tree: KDTreeArrays, weights: Floats) -> "TreeWeights":
        """Arrange a weight for each row."""
        of_rows = aligned_zeros((len(tree.leaves), LEAF_ROWS), np.float64)
        of_rows.reshape(-1)[: len(weights)] = weights[tree.order]
        of_boxes = aligned_zeros((len(tree.boxes), FANOUT), np.float64)
        below = of_rows
        for start, stop in pairwise(tree.level_starts):
            level = of_boxes[start:stop]
            level.reshape(-1)[: len(below)] = below.sum(axis=1)
            below = level
        return cls(of_rows, of_boxes)


@inlined
def _as_distances(metric: Metric, totals: Lanes) -> Lanes:
    return square_root(totals) if metric.has_product_form() else totals


@inlined
def _box_distances(
    metric: Metric, tree: KDTreeArrays, node: int, queries: Queries, query: int
) -> tuple[Lanes, Lanes]:
    """Give the distances to the nearest and to the furthest point of each child's box."""
    n_columns = queries.shape[1]
    nearest = furthest = filled(0.0, 1, FANOUT)
    for column in range(n_columns):
        target = queries[query, column]
        at = (node * n_columns + column) * 2 * FANOUT
        lows, highs = load(tree.boxes, at, FANOUT), load(tree.boxes, at + FANOUT, FANOUT)
        nearest = metric.filter_sum(nearest, minimum(maximum(lows, target), highs), target, column)
        corners = where(target - lows > highs - target, lows, highs)
        furthest = metric.filter_sum(furthest, corners, target, column)
    return _as_distances(metric, nearest), _as_distances(metric, furthest)


@kernel
def sum_in_tree(
    metric: Metric,
    tree: KDTreeArrays,
    weights: TreeWeights,
    profile: Profile,
    queries: Queries,
    radii: Floats,
    nearest: Floats,
    pending: Ids,
    sums: Floats,
) -> None:
    """Sum over the rows within each query's radius, depth first.

    ``pending[level]`` has a bit for each child of the current node that is still to be visited.
    """
    n_columns = queries.shape[1]
    root_level = tree.level_starts.shape[0] - 1
    for query in range(queries.shape[0]):
        radius = radii[query]
        from_rows = filled(0.0, 1, LEAF_ROWS)
        from_boxes = filled(0.0, 1, FANOUT)
        level, node = root_level, 0
        while True:
            if level:
                level -= 1
                at = tree.level_starts[level] + node
                closest, furthest = _box_distances(metric, tree, at, queries, query)
                box_weights = load(weights.of_boxes, at * FANOUT, FANOUT)
                pending[level] = row_bits((closest <= radius) & (box_weights > 0.0))[0]
                if profile.shape == TOPHAT:
                    from_boxes = from_boxes + where(furthest <= radius, box_weights, 0.0)
                    pending[level] &= ~row_bits(furthest <= radius)[0]
            else:
                totals = filled(0.0, 1, LEAF_ROWS)
                for column in range(n_columns):
                    values = load(tree.leaves, (node * n_columns + column) * LEAF_ROWS, LEAF_ROWS)
                    totals = metric.filter_sum(totals, values, queries[query, column], column)
                distances = _as_distances(metric, totals)
                terms = profile_terms(profile, distances, radius, nearest[query])
                from_rows = from_rows + terms * load(weights.of_rows, node * LEAF_ROWS, LEAF_ROWS)
                node >>= FANOUT_BITS
            while level < root_level and not pending[level]:
                level += 1
                node >>= FANOUT_BITS
            if level == root_level:
                break
            node = node * FANOUT + lowest_bit(pending[level])
            pending[level] &= pending[level] - 1
        sums[query] = lane_sum(from_rows) + lane_sum(from_boxes)
