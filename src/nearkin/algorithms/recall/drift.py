"""Noticing that queries have changed their source, from their k-th distances alone.

This is Page's CUSUM test on the rank of each distance among those of checked queries. Eight tests
run side by side, for small and large shifts either way and for a share of outliers.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Floats32
from nearkin.algorithms.base import Step
from nearkin.simd.across import lane_max
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import maximum
from nearkin.simd.loads import load, store

_QUANTILES = np.array([1, 4, 8, 16, 24, 32, 40, 48, 56, 60, 63]) / 64
# The shifts that are tested for: exponential tilts of the distribution of ranks.
_TILTS = np.array([1.2, -1.2, 4.0, -4.0])
_OUTLIER_SHARES = 0.1, 0.9
_N_TESTS = 8
# Ties leave some bins empty. The allowance keeps their prior counts from adding up to an alarm.
_PRIOR_COUNT = 0.02
_ALLOWANCE = 0.002
# The log likelihood ratio that raises an alarm. By chance, that is rare in 100,000 queries.
_THRESHOLD = 14.0


class DriftDetector(NamedTuple):
    """The state of the tests. It changes in place, so that prepared searches can hold it.

    While a check is due, watching changes nothing, and only the thread that holds the monitor's
    lock may call `restart`, `refit` and `next_check_after`. Otherwise any thread may watch, with no
    lock, since compiled steps cannot take one. Threads that race may lose a few counts. That only
    moves the next check a little, and no index is ever out of bounds.
    """

    edges: Floats  # Between the bins of distances.
    increments: Floats32  # (bin, test): log likelihood ratios, as shares of the threshold.
    sums: Floats32
    counts: NDArray[np.int64]  # Of the distances in each bin since `restart`.
    countdown: NDArray[np.int64]  # One item: the queries until a check is due.

    @classmethod
    def empty(cls) -> "DriftDetector":
        """Make a detector that asks for a check at once."""
        increments = np.zeros((len(_QUANTILES) + 1, _N_TESTS), np.float32)
        return cls(
            np.zeros(len(_QUANTILES)),
            increments,
            increments[0].copy(),
            np.zeros(len(increments), np.int64),
            np.zeros(1, np.int64),
        )

    def restart(self, reference: Floats, threshold_scale: float) -> None:
        """Compare with new reference distances. A larger `threshold_scale` delays an alarm."""
        self.edges[:] = np.quantile(reference, _QUANTILES, method="lower")
        bins = np.searchsorted(self.edges, reference)
        self.counts[:] = np.bincount(bins, minlength=len(self.counts))
        self.refit(threshold_scale)

    def refit(self, threshold_scale: float) -> None:
        """Make all the distances seen since `restart` the reference, and reset the tests."""
        shares = (self.counts + _PRIOR_COUNT) / (self.counts + _PRIOR_COUNT).sum()
        ranks = np.cumsum(shares) - shares / 2
        alternatives = [shares * np.exp(tilt * ranks) for tilt in _TILTS]
        ends = np.eye(len(shares))[[0, -1]]
        alternatives += [(1 - one) * shares + one * end for one in _OUTLIER_SHARES for end in ends]
        ratios = np.column_stack([one / one.sum() / shares for one in alternatives])
        self.increments[:] = (np.log(ratios) - _ALLOWANCE) / (_THRESHOLD * threshold_scale)
        self.sums[:] = 0.0

    @property
    def is_check_due(self) -> bool:
        """Whether the next queries must be checked against exact search."""
        return bool(self.countdown[0] <= 0)

    def next_check_after(self, n_queries: int) -> None:
        """End a check, and make the next one due after so many queries or at an alarm."""
        self.countdown[0] = n_queries

    @property
    def has_drifted(self) -> bool:
        """Whether a test has raised an alarm."""
        return bool(self.sums.max() > 1)

    def watch(self, distances: Floats, start: int) -> int:
        """Feed the tests each query's k-th distance from `start` on, and give where they stop.

        That is the first query at which a check is due, or else the number of queries.
        """
        return _watch_batch(*self, np.ascontiguousarray(distances), start)

    def watching_step(self, distances: Floats, k: int) -> Step:
        """Give the step that watches results, and leaves them unanswered if a check is due."""
        return partial(_watch_block, self, distances, k)


@inlined
def _watch(detector: DriftDetector, distances: Floats, k: int, start: int, stop: int) -> int:
    edges, increments, sums, counts, countdown = detector
    for query in range(start, stop):
        if countdown[0] <= 0:
            return query
        countdown[0] -= 1
        position = 0
        for edge in range(edges.shape[0]):
            position += edges[edge] < distances[query, k - 1]
        counts[position] += 1
        totals = load(sums, 0, _N_TESTS) + load(increments, position * _N_TESTS, _N_TESTS)
        store(sums, 0, maximum(totals, 0.0))
        if lane_max(totals) > 1:
            countdown[0] = 0
            return query
    return stop


@kernel
def _watch_batch(
    edges: Floats,
    increments: Floats32,
    sums: Floats32,
    counts: NDArray[np.int64],
    countdown: NDArray[np.int64],
    distances: Floats,
    start: int,
) -> int:
    # The fields are passed one by one, since Numba is slow to take a named tuple from Python.
    detector = DriftDetector(edges, increments, sums, counts, countdown)
    return _watch(detector, distances, distances.shape[1], start, distances.shape[0])


@kernel
def _watch_block(detector: DriftDetector, distances: Floats, k: int, n_queries: int) -> bool:
    return _watch(detector, distances, k, 0, n_queries) < n_queries
