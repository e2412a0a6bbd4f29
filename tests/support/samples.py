"""Seeded data of the shapes that trouble a search."""

import numpy as np
from scipy import sparse


def _outliers(rng, n, d):
    return rng.normal(size=(n, d)) * np.where(rng.random((n, 1)) < 0.03, 1e9, 1.0)


def _huge_column(rng, n, d):
    return rng.normal(size=(n, d)) * np.where(np.arange(d) == 0, 1e6, 1.0)


def _low_rank(rng, n, d):
    return rng.normal(size=(n, 3)) @ rng.normal(size=(3, d)) + 0.02 * rng.normal(size=(n, d))


SHAPES = {
    "gaussian": lambda rng, n, d: rng.normal(size=(n, d)),
    "grid": lambda rng, n, d: rng.integers(0, 3, (n, d)).astype(float),
    "offset": lambda rng, n, d: rng.random((n, d)) + 1000,
    "mostly zero": lambda rng, n, d: rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.15),
    "sorted": lambda rng, n, d: np.sort(rng.normal(size=(n, d)), axis=0),
    "heavy tails": lambda rng, n, d: rng.standard_cauchy((n, d)),
    "outliers": _outliers,
    "huge column": _huge_column,
    "low rank": _low_rank,
}


def rows_and_queries(rng, shape, n_rows, n_queries, n_columns, dtype=np.float64):
    """Make rows, and queries of which some are rows."""
    data = SHAPES[shape](rng, n_rows + n_queries, n_columns)
    if np.dtype(dtype).kind != "f":
        data = np.clip(data * 4, np.iinfo(dtype).min, np.iinfo(dtype).max)
    elif np.dtype(dtype) == np.float16:
        data = np.clip(data, -6e4, 6e4)
    data = data.astype(dtype)
    rows = data[:n_rows]
    queries = data[n_rows:]
    queries[::4] = rows[rng.integers(0, n_rows, len(queries[::4]))]
    return rows, queries


def documents(rng, n_rows, n_columns, length, signed=False):
    """Make sparse counts whose first columns are common, like words; some rows are empty."""
    lengths = rng.poisson(length, n_rows) * (rng.random(n_rows) > 0.05)
    owners = np.repeat(np.arange(n_rows), lengths)
    columns = (n_columns ** rng.random(len(owners))).astype(int) - 1
    values = rng.choice([1.0, 2.0, 0.3], len(owners)) * rng.choice(
        [1, -1] if signed else [1], len(owners)
    )
    return sparse.csr_array((values, (owners, columns)), (n_rows, n_columns))


def two_gaussians(rng, n_rows, gap):
    """Make two classes of unit variance, whose means are `gap` apart."""
    labels = rng.integers(0, 2, n_rows)
    return rng.normal(size=(n_rows, 2)) + np.outer(labels, [gap, 0]), labels
