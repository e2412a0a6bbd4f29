"""What a row adds to a sum, as a function of its distance: the profile of a smoothing kernel."""

import math
from typing import NamedTuple

from nearkin._utils.arrays import Floats
from nearkin.algorithms.base import SearchResult
from nearkin.simd.across import lane_sum
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.elementary import exp_of_negative, small_sine
from nearkin.simd.lanes import Lanes, filled, maximum, minimum, where
from nearkin.simd.loads import load

SHAPES = ("tophat", "gaussian", "exponential", "epanechnikov", "linear", "cosine")
TOPHAT, _GAUSSIAN, _EXPONENTIAL, _EPANECHNIKOV, _LINEAR, _COSINE = range(len(SHAPES))

LISTED_LANES = 16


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
