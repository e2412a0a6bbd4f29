"""Sparse rows as *terms*: a column and a sign, so that all weights are positive."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.sparse_rows import CSRRows
from nearkin.metrics.base import Metric
from nearkin.metrics.binary import Jaccard
from nearkin.simd.compiler import kernel
from nearkin.simd.lanes import absolute, maximum, minimum

COSINE, EUCLIDEAN, MANHATTAN, JACCARD = range(4)
NO_TERM = 2**32 - 1
_BLOCK_ROWS = 1 << 14

# Weights are kept within these, so that float32 neither overflows nor loses a shared term.
MIN_WEIGHT = 2.0**-50
_MAX_WEIGHT = 2.0**40


class TermWeights(NamedTuple):
    """Sparse rows as terms."""

    terms: NDArray[np.uint32]  # For each stored value; `NO_TERM` where no indexed row has the term.
    weights: NDArray[np.float32]
    sizes: NDArray[np.float32]  # For each row.


@kernel
def _compute_weights(
    kind: int, scale: float, matrix: CSRRows, first: int, stop: int, term_weights: TermWeights
) -> None:
    starts, _, values = matrix
    _, weights, sizes = term_weights
    for row in range(first, stop):
        start = np.uint64(starts[row])
        end = np.uint64(starts[row + 1])
        prescale = 1.0
        factor = scale
        if kind == COSINE:
            largest = square = 0.0
            for at in range(start, end):
                largest = maximum(largest, absolute(values[at]))
            prescale = 2.0**600 if largest < 2.0**-400 else 2.0**-600 if largest > 2.0**400 else 1.0
            for at in range(start, end):
                square += (values[at] * prescale) * (values[at] * prescale)
            factor = 1.0 / math.sqrt(square)
        size = 0.0
        for at in range(start, end):
            weight = minimum(absolute(values[at]) * prescale * factor, _MAX_WEIGHT)
            weight = 1.0 if kind == JACCARD else weight
            size += weight * weight if kind == EUCLIDEAN else weight
            weights[at] = maximum(weight, MIN_WEIGHT)
        sizes[row] = 0.0 if kind == COSINE else size


def _kind_of(metric: Metric) -> int:
    if metric.on_unit_rows:
        return COSINE
    if isinstance(metric, Jaccard):
        return JACCARD
    return MANHATTAN if metric.p == 1 else EUCLIDEAN


class Vocabulary:
    """Maps columns and signs to the terms of one set of indexed rows."""

    def __init__(self, rows: CSRRows, n_columns: int, metric: Metric) -> None:
        self.kind = _kind_of(metric)
        sample = np.abs(rows.values[:: 1 + len(rows.values) // 1024])
        self.scale = 1.0
        if len(sample):
            self.scale = 1 / float(np.clip(np.median(sample), 2.0**-900, 2.0**900))
        # With far more columns than values, only the columns in use are terms.
        self._used = np.unique(rows.columns) if n_columns > 4 * len(rows.values) + 1024 else None
        self._n_columns = n_columns if self._used is None else len(self._used)
        self.is_signed = self.kind != JACCARD and bool(rows.values.min(initial=0) < 0)
        self.n_terms = max(1, 2 * self._n_columns if self.is_signed else self._n_columns)

    def _terms(self, matrix: CSRRows) -> NDArray[np.uint32]:
        terms = matrix.columns.view(np.uint32)
        if self._used is not None:
            terms = np.searchsorted(self._used, matrix.columns).astype(np.uint32)
            terms[np.append(self._used, -1)[terms] != matrix.columns] = NO_TERM
        if self.kind == JACCARD or matrix.values.min(initial=0) >= 0:
            return terms
        opposites = terms + np.uint32(self._n_columns) if self.is_signed else np.uint32(NO_TERM)
        return np.where((matrix.values < 0) & (terms != NO_TERM), opposites, terms)

    def term_weights(self, matrix: CSRRows, n_jobs: int | None = 1) -> TermWeights:
        """Give rows as terms."""
        n_rows = len(matrix.starts) - 1
        weights = np.empty(len(matrix.values), np.float32)
        term_weights = TermWeights(self._terms(matrix), weights, np.empty(n_rows, np.float32))

        def fill(block: slice) -> None:
            _compute_weights(self.kind, self.scale, matrix, block.start, block.stop, term_weights)

        run_each(fill, blocks(n_rows, _BLOCK_ROWS), n_jobs)
        return term_weights
