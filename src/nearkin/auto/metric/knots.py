"""Where a number's piecewise-linear functions bend: at quantiles, and where the target jumps."""

import numpy as np

from nearkin._utils.arrays import Floats, Floats32
from nearkin.auto.metric.basis import bin_edges

_N_BINS = 12
_MAX_RUNS = 256  # More distinct values are searched in runs of adjacent ones.
_MAX_SEGMENTS = 8
_MIN_SEGMENT_ROWS = 8
_MIN_SQUARED_Z = 25.0  # Noise alone hardly reaches this, in any of the segments that are tried.
_MAX_TARGETS = 3


def change_points(numbers: Floats, residuals: Floats32) -> Floats:
    """Give the values on both sides of each jump in the mean of some (row, target) residuals.

    This is circular binary segmentation (Olshen et al., 2004). It tests segments against all the
    other rows, and so finds one odd value as well as a threshold.
    """
    values, value_numbers = np.unique(numbers, return_inverse=True)
    run_of_value = np.arange(len(values)) * min(len(values), _MAX_RUNS) // len(values)
    runs = run_of_value[value_numbers]
    sizes = np.bincount(runs)
    scores = residuals[:, :_MAX_TARGETS].T.astype(np.float64)
    scores /= np.maximum(scores.std(axis=1, keepdims=True), 1e-6)
    sums = np.array([np.bincount(runs, own) for own in scores])

    # A segment goes from one boundary between runs to another.
    n_before = np.append(0, np.cumsum(sizes))
    n_inside = n_before - n_before[:, None]
    is_tested = (n_inside >= _MIN_SEGMENT_ROWS) & (n_inside <= len(runs) - _MIN_SEGMENT_ROWS)
    precisions = is_tested / np.where(is_tested, n_inside * (1 - n_inside / len(runs)), 1)
    boundaries: list[int] = []
    for _ in range(_MAX_SEGMENTS):
        sums -= sizes * sums.sum(axis=1, keepdims=True) / len(runs)
        before = np.pad(np.cumsum(sums, axis=1), ((0, 0), (1, 0)))
        inside = before[:, None] - before[:, :, None]
        squared_z = np.square(inside).max(axis=0) * precisions
        start, stop = divmod(int(squared_z.argmax()), len(n_before))
        if squared_z[start, stop] < _MIN_SQUARED_Z:
            break
        sums[:, start:stop] -= (
            sizes[start:stop] * inside[:, start, stop, None] / n_inside[start, stop]
        )
        boundaries += [one for one in (start, stop) if 0 < one < len(sizes)]
    above = np.searchsorted(run_of_value, boundaries)
    return values[np.union1d(above - 1, above)]


def fit_knots(numbers: Floats, residuals: Floats32) -> Floats:
    """Give one column's ascending knots. The residuals are those of a smooth additive model."""
    return np.union1d(bin_edges(np.sort(numbers), _N_BINS), change_points(numbers, residuals))
