"""The posting lists: for each term, the rows that have it, with their weights.

A common term lists only its few heaviest rows. Its other weights are kept as dense bytes, rounded
up, which a scan adds a register at a time, or skips if they cannot lift a row into the result.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin._utils.threads import blocks, run_each, thread_count
from nearkin.algorithms.inverted.terms import JACCARD, TermWeights, Vocabulary
from nearkin.algorithms.sparse_rows import CSRRows
from nearkin.simd.compiler import kernel
from nearkin.simd.loads import aligned_zeros, prefetch, round_up

RUN_ROWS = 64  # A scan tests so many rows at once, one for each bit of a word.
_COMMON_SHARE = 48  # A term in one row of 48 is common.
_MIN_COMMON_ROWS = 256  # A shorter posting list is quick to read whole.
_HEAVY_ROWS = 96  # A common term lists so many of its rows, those with the largest weights.
_MAX_CODE = 127
_PREFETCH_DISTANCE = 16
_MIN_PART = 1 << 18  # Fewer postings are not worth a thread.


class CommonTerms(NamedTuple):
    """The common terms, each in a slot."""

    min_rows: int  # A term in at least this many rows is common.
    slots: NDArray[np.int32]  # By term.
    n_heavy: NDArray[np.int64]  # How many rows lead the term's list; their codes are 0.
    codes: NDArray[np.int8]  # (slot, row)
    steps: Floats32
    max_weights: Floats32  # The largest weight that the codes stand for.


class PostingLists(NamedTuple):
    """The inverted index. A row's *size* is defined in `scan`."""

    kind: int  # Of metric: one of the constants in `terms`.
    scale: float  # From values to weights, for Euclidean, Manhattan and the inner product.
    starts: NDArray[np.int64]  # Of each term's postings.
    # Views of one array in which each row lies beside its weight, at 2 * entry and 2 * entry + 1.
    rows: NDArray[np.uint32]
    weights: Floats32
    common: CommonTerms
    sizes: Floats32  # Of each row, padded to whole runs.
    smallest_size: float


@kernel
def _count_terms(terms: NDArray[np.uint32], counts: NDArray[np.int64]) -> None:
    for at in range(terms.shape[0]):
        counts[terms[at]] += 1


@kernel
def _fill_postings(
    starts: NDArray[np.int64],
    term_weights: TermWeights,
    first: int,
    stop: int,
    ends: NDArray[np.int64],
    rows: NDArray[np.uint32],
    weights: Floats32,
) -> None:
    """Append some rows to their terms' posting lists, prefetching where they will go."""
    terms = term_weights.terms
    for row in range(first, stop):
        for at in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            if at + np.uint64(2 * _PREFETCH_DISTANCE) < terms.shape[0]:
                prefetch(ends, 8 * np.int64(terms[at + np.uint64(2 * _PREFETCH_DISTANCE)]))
                prefetch(rows, 8 * ends[terms[at + np.uint64(_PREFETCH_DISTANCE)]])
            position = np.uint64(2 * ends[terms[at]])
            rows[position], weights[position + np.uint64(1)] = row, term_weights.weights[at]
            ends[terms[at]] += 1


def _sort_by_term(
    rows: CSRRows, term_weights: TermWeights, n_terms: int, n_jobs: int | None
) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    """Give where each term's postings start, and the postings, by a parallel counting sort."""
    n_rows, n_postings = len(term_weights.sizes), len(term_weights.terms)
    n_parts = min(thread_count(n_jobs), 1 + n_postings // max(2 * n_terms, _MIN_PART))
    parts = blocks(n_rows, -(-n_rows // n_parts))
    ends = np.zeros((len(parts), n_terms), np.int64)
    entries = np.empty(2 * n_postings, np.uint32)

    def count(part: int) -> None:
        values = slice(rows.starts[parts[part].start], rows.starts[parts[part].stop])
        _count_terms(term_weights.terms[values], ends[part])

    def fill(part: int) -> None:
        first, stop = parts[part].start, parts[part].stop
        _fill_postings(
            rows.starts, term_weights, first, stop, ends[part], entries, entries.view(np.float32)
        )

    run_each(count, range(len(parts)), n_jobs)
    starts = np.zeros(n_terms + 1, np.int64)
    np.cumsum(ends.sum(axis=0), out=starts[1:])
    cursors = starts[:-1]
    for part_ends in ends:  # From each part's counts to where it starts writing.
        next_cursors = cursors + part_ends
        part_ends[:] = cursors
        cursors = next_cursors
    run_each(fill, range(len(parts)), n_jobs)
    return starts, entries


def _common_terms(
    starts: NDArray[np.int64], entries: NDArray[np.uint32], n_rows: int, kind: int
) -> CommonTerms:
    """Encode the common terms, and move each one's heaviest rows to the front of its list."""
    min_rows = max(n_rows // _COMMON_SHARE, _MIN_COMMON_ROWS)
    (terms,) = np.nonzero(np.diff(starts) >= min_rows)
    common = CommonTerms(
        min_rows,
        np.zeros(len(starts) - 1, np.int32),
        np.empty(len(terms), np.int64),
        aligned_zeros((len(terms), round_up(n_rows, RUN_ROWS)), np.int8),
        np.ones(len(terms), np.float32),
        np.ones(len(terms), np.float32),
    )
    for slot, term in enumerate(terms):
        postings = entries[2 * starts[term] : 2 * starts[term + 1]].reshape(-1, 2)
        weights = postings[:, 1].view(np.float32)
        max_light_weight = np.partition(weights, -_HEAVY_ROWS)[-_HEAVY_ROWS]
        if kind != JACCARD:
            common.steps[slot] = max_light_weight / (_MAX_CODE - 0.5)
            common.max_weights[slot] = common.steps[slot] * (_MAX_CODE + 0.5)
        heavy = postings[weights > max_light_weight]
        common.codes[slot, postings[:, 0]] = np.ceil(
            np.minimum(weights, max_light_weight) / common.steps[slot]
        )
        common.codes[slot, heavy[:, 0]] = 0
        common.slots[term] = slot
        common.n_heavy[slot] = len(heavy)
        postings[: len(heavy)] = heavy
    return common


def build_postings(rows: CSRRows, vocabulary: Vocabulary, n_jobs: int | None) -> PostingLists:
    """Invert the rows."""
    term_weights = vocabulary.term_weights(rows, n_jobs)
    kind = vocabulary.kind
    starts, entries = _sort_by_term(rows, term_weights, vocabulary.n_terms, n_jobs)
    common = _common_terms(starts, entries, len(term_weights.sizes), kind)
    sizes = aligned_zeros((common.codes.shape[1],), np.float32)
    sizes[: len(term_weights.sizes)] = term_weights.sizes
    weights = entries.view(np.float32)
    smallest = float(term_weights.sizes.min())
    return PostingLists(kind, vocabulary.scale, starts, entries, weights, common, sizes, smallest)
