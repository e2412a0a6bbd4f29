"""Plain float64 dynamic time warping, written from the docs alone."""

import math
from fractions import Fraction

import numpy as np


def padded(series):
    matrix = np.full((len(series), max(map(len, series))), np.nan)
    for row, values in zip(matrix, series, strict=True):
        row[: len(values)] = values
    return matrix


def walks(rng, count, shortest, longest):
    """Draw random walks of whole quarters, among which ties are common, or of any reals."""
    lengths = rng.integers(shortest, longest + 1, count)
    if rng.random() < 0.3:
        return [rng.integers(-1, 2, length).cumsum() / 4 for length in lengths]
    return [rng.normal(size=length).cumsum() for length in lengths]


def radius(window, longer):
    if window is None:
        return longer
    return window if isinstance(window, int) else math.floor(Fraction(str(window)) * longer)


def is_in_band(i, j, n, m, steps):
    """Tell whether step i of a series of n may be matched to step j of a series of m."""
    return (i - j <= steps + np.maximum(n - m, 0)) & (j - i <= steps + np.maximum(m - n, 0))


def _totals(queries, rows, window, scale):
    n, m = np.array([[len(one)] for one in queries]), np.array([len(one) for one in rows])
    steps = np.vectorize(lambda longer: radius(window, int(longer)))(np.maximum(n, m))
    left, right = np.nan_to_num(padded(queries)), np.nan_to_num(padded(rows))
    table = np.full((left.shape[1] + 1, right.shape[1] + 1, len(queries), len(rows)), np.inf)
    table[0, 0] = 0
    for i in range(left.shape[1]):
        for j in range(right.shape[1]):
            gaps = (left[:, i, None] - right[:, j]) * scale
            least = np.minimum(np.minimum(table[i, j], table[i, j + 1]), table[i + 1, j])
            table[i + 1, j + 1] = np.where(
                is_in_band(i, j, n, m, steps), gaps * gaps + least, np.inf
            )
    return table[n, m, np.arange(len(queries))[:, None], np.arange(len(rows))]


def distances(queries, rows, window=None):
    """Give the whole distance matrix of two lists of unpadded series."""
    totals = _totals(queries, rows, window, 1.0)
    if totals.min() >= 2.0**-900:
        return np.sqrt(totals)
    with np.errstate(over="ignore"):
        rescaled = np.sqrt(_totals(queries, rows, window, 2.0**600)) / 2.0**600
    return np.where(totals < 2.0**-900, rescaled, np.sqrt(totals))
