"""Fitting a hash family to the rows: its centre and width, and how many hashes make a key."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin.algorithms.lsh.families import HashFamily, Int32s, family_name
from nearkin.algorithms.quantization.scaler import fit_scaler
from nearkin.metrics.base import Metric

# Part of the model file format: a loaded LSH index fits its family again with the constants
# below, and keeps its stored calibration.
MAX_HASHES = 32
SAMPLE_ROWS = 2048

_TRIAL_TABLES = 16
_TRIAL_QUERIES = 16
_HARD_QUANTILE = 0.1
_MIN_COLLISIONS = 0.5

# A slot is this many times as wide as the distance from a sampled row to the nearest other.
_WIDTHS = {"gaussian": 3.0, "cauchy": 6.0}

# Part of the model file format: the LSH estimators store the keys that `prefix_keys` makes.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def prefix_keys(values: Int32s, n_tables: int) -> NDArray[np.uint64]:
    """Give a key for each table's first 1, 2, ... hashes, as (row, table, length - 1)."""
    words = values.astype(np.uint64).reshape(len(values), n_tables, -1)
    keys = np.broadcast_to(
        np.arange(1, n_tables + 1, dtype=np.uint64) << np.uint64(40), words.shape[:2]
    )
    for position in range(words.shape[2]):
        keys = (keys + words[:, :, position]) * _MULTIPLIER
        keys = keys ^ keys >> np.uint64(29)
        words[:, :, position] = keys
    return words


def _nearest_distance(sample: Any, p: float) -> float:
    """Give the typical distance from a row to its nearest different one."""
    unit = float(abs(sample).max()) or 1.0
    nearest = []
    for query in range(min(_TRIAL_QUERIES, sample.shape[0])):
        gaps = abs(sample - sample[np.full(sample.shape[0], query)]).astype(np.float64) / unit
        distances = np.asarray((gaps**p).sum(axis=1)) ** (1 / p)
        positive = distances[distances > 0]
        if len(positive):
            nearest.append(float(positive.min()))
    return float(np.median(nearest)) * unit if nearest else 1.0


def _length_for_bucket_share(family: HashFamily, sample: Any, share: float) -> int:
    """Give the shortest key under which the median row shares a bucket with `share` of the rows."""
    keys = prefix_keys(family.hash_rows(sample).values, _TRIAL_TABLES)
    n_rows = sample.shape[0]
    for position in range(MAX_HASHES):
        _, buckets, sizes = np.unique(
            keys[:, :, position].ravel(), return_inverse=True, return_counts=True
        )
        if np.median(sizes[buckets].reshape(n_rows, -1).mean(axis=1) - 1) <= share * (n_rows - 1):
            return position + 1
    return MAX_HASHES


def _max_length_for_recall(family: HashFamily, neighbors: tuple[Any, Any], n_tables: int) -> int:
    """Give the longest key under which most rows collide with their neighbours in some table."""
    left = family.hash_rows(neighbors[0]).values
    right = family.hash_rows(neighbors[1]).values
    rate = float(np.clip(np.quantile((left == right).mean(axis=1), _HARD_QUANTILE), 0.01, 0.99))
    return max(1, int(math.log(_MIN_COLLISIONS / n_tables, rate)))


def fit_family(
    sample: Any,
    metric: Metric,
    seed: int,
    n_tables: int,
    length: int | None,
    share: float,
    neighbors: tuple[Any, Any] | None = None,
) -> HashFamily:
    """Make `length` hashes for each table, or as many as leave `share` of the rows in a bucket.

    Keys are shortened if they would separate too many of the pairs of rows in `neighbors`.
    """
    name = family_name(metric)
    is_sparse = sparse.issparse(sample)
    family = HashFamily(name, _TRIAL_TABLES * MAX_HASHES, seed, sample.shape[1])
    if name in ("hyperplanes", *_WIDTHS) and not is_sparse:
        family = replace(family, center=fit_scaler(sample, metric).center[: sample.shape[1]].copy())
    if name in _WIDTHS:
        family = replace(family, width=_WIDTHS[name] * _nearest_distance(sample, metric.p))
    elif name == "hyperplanes" and is_sparse:
        family = replace(family, width=float(abs(sample).max()) or 1.0)
    if length is None:
        max_length = (
            _max_length_for_recall(family, neighbors, n_tables) if neighbors else MAX_HASHES
        )
        length = min(_length_for_bucket_share(family, sample, share), max_length)
    return replace(family, n_hashes=n_tables * length)
