"""The inverted lists: for each term, the rows that have it.

A *term* is a column and a sign, so that all weights are positive. The commonest terms are kept as
dense bytes instead, rounded up, which a scan adds a register at a time.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin.kernels.compiler import kernel
from nearkin.kernels.lanes import absolute, maximum, minimum
from nearkin.kernels.memory import aligned_zeros, round_up
from nearkin.metrics.base import Metric
from nearkin.metrics.binary import Jaccard

COSINE, EUCLIDEAN, MANHATTAN, JACCARD = range(4)
RUN_ROWS = 64
# Weights are kept within these, so that float32 neither overflows nor loses a shared term.
SMALLEST_WEIGHT, _LARGEST_WEIGHT = 2.0**-50, 2.0**40

_COMMON_SHARE, _FEWEST_COMMON_ROWS = 16, 256  # A term in one row of 16 is common.
_TOP_CODE = 127


class Sparse(NamedTuple):
    """CSR rows as kernels take them."""

    starts: NDArray[np.int64]
    columns: NDArray[np.int32]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, matrix: Any) -> "Sparse":
        """Convert a canonical CSR matrix."""
        columns, values = (
            np.require(matrix.indices, np.int32, ["C", "W"]),
            np.require(matrix.data, np.float64, ["C", "W"]),
        )
        return cls(matrix.indptr.astype(np.int64), columns, values)


class Weighed(NamedTuple):
    """Sparse rows as terms."""

    terms: NDArray[np.int64]  # For each stored value; -1 where no indexed row has the term.
    weights: NDArray[np.float32]
    sizes: NDArray[np.float32]  # For each row.


class Lists(NamedTuple):
    """The rows by term."""

    kind: int
    scale: float  # From values to weights, for Euclidean and Manhattan.
    starts: NDArray[np.int64]  # Of each term's rows.
    rows: NDArray[np.uint32]
    weights: NDArray[np.float32]
    dense_slots: NDArray[np.int32]  # For each term: its row of `dense`, or -1.
    dense: NDArray[np.int8]
    dense_steps: NDArray[np.float32]
    sizes: NDArray[np.float32]  # Of each row, padded to whole runs.
    smallest_size: float


@kernel
def _weigh(
    kind: int,
    scale: float,
    matrix: Sparse,
    weights: NDArray[np.float32],
    sizes: NDArray[np.float32],
) -> None:
    starts, _, values = matrix
    for row in range(starts.shape[0] - 1):
        unit, factor = 1.0, scale
        if kind == COSINE:
            unit = square = 0.0
            for at in range(starts[row], starts[row + 1]):
                unit = maximum(unit, absolute(values[at]))
            for at in range(starts[row], starts[row + 1]):
                square += (values[at] / unit) * (values[at] / unit)
            factor = 1.0 / math.sqrt(square)
        size = 0.0
        for at in range(starts[row], starts[row + 1]):
            weight = minimum(absolute(values[at]) / unit * factor, _LARGEST_WEIGHT)
            weight = 1.0 if kind == JACCARD else weight
            size += weight * weight if kind == EUCLIDEAN else weight
            weights[at] = maximum(weight, SMALLEST_WEIGHT)
        sizes[row] = 0.0 if kind == COSINE else size


class Vocabulary:
    """Turns rows into the terms of one set of indexed rows."""

    def __init__(self, rows: Sparse, n_columns: int, metric: Metric) -> None:
        norm = MANHATTAN if metric.p == 1 else EUCLIDEAN
        self.kind = (
            COSINE if metric.on_unit_rows else JACCARD if isinstance(metric, Jaccard) else norm
        )
        sample = np.abs(rows.values[:: 1 + len(rows.values) // 1024])
        self.scale = (
            1 / float(np.clip(np.median(sample), 2.0**-900, 2.0**900)) if len(sample) else 1.0
        )
        # With far more columns than values, only the columns in use are terms.
        self._used = np.unique(rows.columns) if n_columns > 4 * len(rows.values) + 1024 else None
        self._n_columns = n_columns if self._used is None else len(self._used)
        self._is_signed = self.kind != JACCARD and bool(rows.values.min(initial=0) < 0)
        self.n_terms = max(1, self._n_columns * (1 + self._is_signed))

    def weigh(self, matrix: Sparse) -> Weighed:
        """Give rows as terms."""
        weights, sizes = (
            np.empty(len(matrix.values), np.float32),
            np.empty(len(matrix.starts) - 1, np.float32),
        )
        _weigh(self.kind, self.scale, matrix, weights, sizes)
        terms = matrix.columns.astype(np.int64)
        if self._used is not None and len(self._used):
            terms = np.searchsorted(self._used, matrix.columns)
            terms[self._used.take(terms, mode="clip") != matrix.columns] = -1
        elif self._used is not None:
            terms[:] = -1
        if self.kind != JACCARD:
            (negative,) = np.nonzero((matrix.values < 0) & (terms >= 0))
            terms[negative] = terms[negative] + self._n_columns if self._is_signed else -1
        return Weighed(terms, weights, sizes)


def build_lists(rows: Sparse, vocabulary: Vocabulary) -> Lists:
    """Turn rows of terms into terms of rows."""
    terms, weights, sizes = vocabulary.weigh(rows)
    by_term = sparse.csr_array(
        (weights, terms, rows.starts), (len(sizes), vocabulary.n_terms)
    ).tocsc()
    (common,) = np.nonzero(
        np.diff(by_term.indptr) >= max(len(sizes) / _COMMON_SHARE, _FEWEST_COMMON_ROWS)
    )
    dense = aligned_zeros((len(common), round_up(len(sizes), RUN_ROWS)), np.int8)
    slots, steps = np.full(vocabulary.n_terms, -1, np.int32), np.ones(len(common), np.float32)
    slots[common] = np.arange(len(common))
    for slot, term in enumerate(common):
        entries = slice(by_term.indptr[term], by_term.indptr[term + 1])
        if vocabulary.kind != JACCARD:
            steps[slot] = by_term.data[entries].max() / (_TOP_CODE - 0.5)
        dense[slot, by_term.indices[entries]] = np.ceil(by_term.data[entries] / steps[slot])
    padded_sizes = aligned_zeros((dense.shape[1],), np.float32)
    padded_sizes[: len(sizes)] = sizes
    by_row = by_term.indptr.astype(np.int64), by_term.indices.astype(np.uint32), by_term.data
    return Lists(
        vocabulary.kind,
        vocabulary.scale,
        *by_row,
        slots,
        dense,
        steps,
        padded_sizes,
        float(sizes.min()),
    )
