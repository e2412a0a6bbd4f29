"""Sums of a smoothing kernel over an index's rows, for kernel density estimation.

A kernel's *profile* is its value at a distance of u bandwidths, before it is normalised.
"""

import math
from numbers import Real
from typing import Any

import numpy as np

from nearkin._utils.arrays import MAX_VALUE, DenseRows, Floats
from nearkin.algorithms.radius_sums import SHAPES, Profile
from nearkin.index import FrozenIndex, RadiusSums
from nearkin.metrics.base import FLOAT64

# The profile of each kernel with unbounded support is exp(-u ** power / power).
_DECAY_POWERS = {"gaussian": 2, "exponential": 1}
_COSINE_TERMS = 16  # Of the cosine's Taylor series, which is then exact in float64.


def check_kernel(kernel: object) -> None:
    """Refuse an unknown kernel."""
    if not (isinstance(kernel, str) and kernel in SHAPES):
        raise ValueError(f"kernel must be one of {', '.join(SHAPES)}; got {kernel!r}.")


def checked_bandwidth(bandwidth: Any, name: str) -> float:
    """Refuse a bandwidth that is not a positive number, or whose inverse would overflow."""
    if not (isinstance(bandwidth, Real) and 1 / MAX_VALUE <= float(bandwidth) <= MAX_VALUE):
        raise ValueError(f"{name} must be a finite number above 0; got {bandwidth!r}.")
    return float(bandwidth)


def check_tolerances(**tolerances: Any) -> None:
    """Refuse a tolerance that is not a finite number from 0 up."""
    for name, value in tolerances.items():
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise ValueError(f"{name} must be a finite number from 0 up; got {value!r}.")


def _log_volume(kernel: str, n_columns: int) -> float:
    """Give the log of a profile's integral over Euclidean space, at a bandwidth of 1."""
    if kernel == "gaussian":
        return 0.5 * n_columns * math.log(2 * math.pi)
    log_ball = 0.5 * n_columns * math.log(math.pi) - math.lgamma(0.5 * n_columns + 1)
    if kernel == "exponential":
        return log_ball + math.lgamma(n_columns + 1)
    # The profile's mean over the unit ball, in which u ** p has the mean d / (d + p).
    mean = {"tophat": 1, "linear": 1 / (n_columns + 1), "epanechnikov": 2 / (n_columns + 2)}
    mean["cosine"] = math.fsum(
        (-(math.pi**2) / 4) ** term / math.factorial(2 * term) * n_columns / (n_columns + 2 * term)
        for term in range(_COSINE_TERMS)
    )
    return log_ball + math.log(mean[kernel])


class KernelSums:
    """The weighted sum of a normalised kernel over an index's rows."""

    def __init__(self, index: FrozenIndex, weights: Floats | None) -> None:
        self._largest_weight = 1.0 if weights is None else float(weights.max())
        self._weights = np.ones(index.n_rows) if weights is None else weights / self._largest_weight
        self._log_total_weight = math.log(self._weights.sum())
        self._sums = RadiusSums(index, None if weights is None else self._weights)
        has_weight = self._weights > 0
        self._index = index if has_weight.all() else index.restricted(np.flatnonzero(has_weight))

    def log_sums(
        self, queries: DenseRows, bandwidth: float, kernel: str, atol: float, rtol: float
    ) -> Floats:
        """Give the logarithm of each query's sum.

        Distant rows are left out only if together they add at most `atol`, or `rtol` times the sum,
        or the sum's own rounding error.
        """
        n_columns = self._index.n_features
        log_scale = math.log(self._largest_weight) - n_columns * math.log(bandwidth)
        log_scale -= _log_volume(kernel, n_columns)
        profile = Profile(SHAPES.index(kernel), bandwidth)
        if kernel not in _DECAY_POWERS or not len(queries):
            radii = np.full(len(queries), np.nextafter(bandwidth, 0))
            with np.errstate(divide="ignore"):
                return np.asarray(np.log(self._sums.within(queries, radii, profile)) + log_scale)

        power = _DECAY_POWERS[kernel]
        distances, ids = self._index.nearest(queries, 1)
        nearest = distances[:, 0].copy()
        with np.errstate(over="ignore", divide="ignore"):
            log_peaks = log_scale - (nearest / bandwidth) ** power / power
            # The nearest row alone bounds the sum from below.
            log_allowed = np.log(self._weights[ids[:, 0]]) + math.log(max(rtol, FLOAT64.unit))
            if atol:
                log_allowed = np.maximum(log_allowed, math.log(atol) - log_peaks)
            # Once the log of the profile has fallen by this much, all the rows are negligible.
            falls = np.maximum(self._log_total_weight - log_allowed, 1.0)
            reach = bandwidth * (power * falls) ** (1 / power)
            radii = np.hypot(nearest, reach) if power == 2 else nearest + reach
            return np.asarray(
                np.log(self._sums.within(queries, radii, profile, nearest)) + log_peaks
            )
