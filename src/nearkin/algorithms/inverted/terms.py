"""Sparse rows as weighted *terms*, as in text retrieval.

A term is a column together with a sign, so that all weights are positive.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.sparse_rows import CSRRows
from nearkin.metrics.base import Metric
from nearkin.metrics.binary import Jaccard
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import absolute, maximum, minimum

COSINE, EUCLIDEAN, MANHATTAN, JACCARD, INNER_PRODUCT = range(5)
NO_TERM = 2**32 - 1
_BLOCK_ROWS = 1 << 14
# Most columns of a query are in no row, and should find an empty slot at once.
_SLOTS_PER_COLUMN = 8
_GOLDEN, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)  # Fibonacci hashing.

# Weights are kept within these, so that float32 neither overflows nor loses a shared term.
MIN_WEIGHT = 2.0**-50
_MAX_WEIGHT = 2.0**40


class TermWeights(NamedTuple):
    """Sparse rows as terms."""

    terms: NDArray[np.uint32]  # For each stored value; `NO_TERM` where no indexed row has the term.
    weights: NDArray[np.float32]
    sizes: NDArray[np.float32]  # For each row.

    @classmethod
    def empty(cls, matrix: CSRRows) -> "TermWeights":
        """Allocate for the terms of some rows."""
        n_values, n_rows = len(matrix.values), len(matrix.starts) - 1
        weights, sizes = np.empty(n_values, np.float32), np.empty(n_rows, np.float32)
        return cls(np.empty(n_values, np.uint32), weights, sizes)


class Vocabulary(NamedTuple):
    """Maps columns and signs to the terms of one set of indexed rows."""

    kind: int
    scale: float
    is_signed: bool  # Whether the negative values of a column are a term of their own.
    n_columns: int  # The number of columns that have a term.
    # A hash table of (column, term) with linear probing, or empty if each column is its own term.
    table: NDArray[np.uint32]

    @classmethod
    def of(cls, rows: CSRRows, n_columns: int, metric: Metric) -> "Vocabulary":
        """Make the vocabulary of some rows."""
        kind = _kind_of(metric)
        sample = np.abs(rows.values[:: 1 + len(rows.values) // 1024])
        scale = 1 / float(np.clip(np.median(sample), 2.0**-900, 2.0**900)) if len(sample) else 1.0
        if kind == INNER_PRODUCT:  # No row's weight may be cut, and products must not underflow.
            largest = max(rows.values.max(initial=0), -rows.values.min(initial=0))
            scale = 1 / max(float(largest), 2.0**-400)
        is_signed = kind != JACCARD and bool(rows.values.min(initial=0) < 0)
        table = np.empty((0, 2), np.uint32)
        # With far more columns than values, only the columns in use are terms.
        if n_columns > 4 * len(rows.values) + 1024:
            used = np.unique(rows.columns)
            n_columns = len(used)
            n_slots = min(_SLOTS_PER_COLUMN * n_columns + 1, NO_TERM)
            table = np.full((n_slots, 2), NO_TERM, np.uint32)
            _fill_table(used, table)
        return cls(kind, scale, is_signed, n_columns, table)

    @property
    def n_terms(self) -> int:
        """The number of terms, which is at least 1."""
        return max(1, 2 * self.n_columns if self.is_signed else self.n_columns)

    def term_weights(self, matrix: CSRRows, n_jobs: int | None) -> TermWeights:
        """Give rows as terms."""
        result = TermWeights.empty(matrix)

        def fill(block: slice) -> None:
            own = result._replace(sizes=result.sizes[block])
            fill_terms(self, matrix.part(block), own, len(own.sizes))

        run_each(fill, blocks(len(result.sizes), _BLOCK_ROWS), n_jobs)
        return result


@inlined
def slot_of(table: NDArray[np.uint32], column: int) -> int:
    """Give the slot that holds a column, or else the empty one where it belongs."""
    slot = np.int64((np.uint64(column) * _GOLDEN >> _HALF) * np.uint64(table.shape[0]) >> _HALF)
    while (table[slot, 0] != column) & (table[slot, 0] != NO_TERM):
        slot = (slot + 1) * (slot + 1 < table.shape[0])
    return int(slot)


@kernel
def _fill_table(columns: NDArray[np.int32], table: NDArray[np.uint32]) -> None:
    for term in range(columns.shape[0]):
        slot = slot_of(table, columns[term])
        table[slot, 0], table[slot, 1] = columns[term], term


@kernel
def fill_terms(
    vocabulary: Vocabulary, matrix: CSRRows, term_weights: TermWeights, n_rows: int
) -> None:
    """Write the terms, weights and sizes of the first rows."""
    kind, scale, is_signed, n_columns, table = vocabulary
    starts, columns, values = matrix
    terms, weights, sizes = term_weights
    for at in range(np.uint64(starts[0]), np.uint64(starts[n_rows])):
        term = np.int64(table[slot_of(table, columns[at]), 1] if table.shape[0] else columns[at])
        if values[at] < 0 and kind != JACCARD and term != NO_TERM:
            term = term + n_columns if is_signed else np.int64(NO_TERM)
        terms[at] = term
    for row in range(n_rows):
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
        if kind == INNER_PRODUCT:
            size = 1.0 if size >= _MAX_WEIGHT else 0.0
        sizes[row] = 0.0 if kind == COSINE else size


def _kind_of(metric: Metric) -> int:
    if metric.on_unit_rows:
        return COSINE
    if metric.is_inner_product():
        return INNER_PRODUCT
    if isinstance(metric, Jaccard):
        return JACCARD
    return MANHATTAN if metric.p == 1 else EUCLIDEAN
