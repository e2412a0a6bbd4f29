"""The inverted lists: for each term, the rows that have it.

A common term lists only its few heaviest rows. Its other weights are kept as dense bytes, rounded
up, which a scan adds a register at a time, or skips if they cannot lift a row into the result.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin._utils.threads import blocks, run_each, thread_count
from nearkin.algorithms.inverted.terms import JACCARD, Vocabulary, Weighed
from nearkin.algorithms.sparse_rows import Sparse
from nearkin.simd.compiler import kernel
from nearkin.simd.loads import aligned_zeros, prefetch, round_up

RUN_ROWS = 64
_COMMON_SHARE, _MIN_COMMON_ROWS = 48, 256  # A term in one row of 48 is common.
_HEAVY_ROWS = 96
_TOP_CODE = 127
_FETCHED_AHEAD = 16
_MIN_PART = 1 << 18


class Common(NamedTuple):
    """The common terms, each in a slot."""

    fewest_rows: int  # That make a term common.
    slots: NDArray[np.int32]  # By term.
    n_heavy: NDArray[np.int64]  # How many rows lead the term's list; their codes are 0.
    codes: NDArray[np.int8]  # (slot, row)
    steps: Floats32
    tops: Floats32  # The largest weight that the codes stand for.


class Lists(NamedTuple):
    """The rows by term."""

    kind: int
    scale: float  # From values to weights, for Euclidean and Manhattan.
    starts: NDArray[np.int64]  # Of each term's entries.
    # Views of one array in which each row lies beside its weight, at 2 * entry and the next place.
    rows: NDArray[np.uint32]
    weights: Floats32
    common: Common
    sizes: Floats32  # Of each row, padded to whole runs.
    smallest_size: float


@kernel
def _count_terms(terms: NDArray[np.uint32], counts: NDArray[np.int64]) -> None:
    for at in range(terms.shape[0]):
        counts[terms[at]] += 1


@kernel
def _deal(
    starts: NDArray[np.int64],
    weighed: Weighed,
    first: int,
    stop: int,
    ends: NDArray[np.int64],
    rows: NDArray[np.uint32],
    weights: Floats32,
) -> None:
    """Append some rows to their terms' lists, fetching the places that will be written to."""
    terms = weighed.terms
    for row in range(first, stop):
        for at in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            if at + np.uint64(2 * _FETCHED_AHEAD) < terms.shape[0]:
                prefetch(ends, 8 * np.int64(terms[at + np.uint64(2 * _FETCHED_AHEAD)]))
                prefetch(rows, 8 * ends[terms[at + np.uint64(_FETCHED_AHEAD)]])
            place = np.uint64(2 * ends[terms[at]])
            rows[place], weights[place + np.uint64(1)] = row, weighed.weights[at]
            ends[terms[at]] += 1


def _by_term(
    rows: Sparse, weighed: Weighed, n_terms: int, n_jobs: int | None
) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    """Give where each term's entries start, and the entries, by a counting sort in parts."""
    n_rows, n_entries = len(weighed.sizes), len(weighed.terms)
    n_parts = min(thread_count(n_jobs), 1 + n_entries // max(2 * n_terms, _MIN_PART))
    parts = blocks(n_rows, -(-n_rows // n_parts))
    ends, entries = np.zeros((len(parts), n_terms), np.int64), np.empty(2 * n_entries, np.uint32)

    def count(part: int) -> None:
        own = slice(rows.starts[parts[part].start], rows.starts[parts[part].stop])
        _count_terms(weighed.terms[own], ends[part])

    def deal(part: int) -> None:
        first, stop = parts[part].start, parts[part].stop
        _deal(rows.starts, weighed, first, stop, ends[part], entries, entries.view(np.float32))

    run_each(count, range(len(parts)), n_jobs)
    starts = np.zeros(n_terms + 1, np.int64)
    np.cumsum(ends.sum(axis=0), out=starts[1:])
    cursors = starts[:-1]
    for own in ends:
        own[:], cursors = cursors, cursors + own
    run_each(deal, range(len(parts)), n_jobs)
    return starts, entries


def _common_terms(
    starts: NDArray[np.int64], entries: NDArray[np.uint32], n_rows: int, kind: int
) -> Common:
    """Encode the common terms, and move each one's heaviest rows to the front of its list."""
    fewest = max(n_rows // _COMMON_SHARE, _MIN_COMMON_ROWS)
    (terms,) = np.nonzero(np.diff(starts) >= fewest)
    common = Common(
        fewest,
        np.zeros(len(starts) - 1, np.int32),
        np.empty(len(terms), np.int64),
        aligned_zeros((len(terms), round_up(n_rows, RUN_ROWS)), np.int8),
        *np.ones((2, len(terms)), np.float32),
    )
    for slot, term in enumerate(terms):
        own = entries[2 * starts[term] : 2 * starts[term + 1]].reshape(-1, 2)
        weights = own[:, 1].view(np.float32)
        edge = np.partition(weights, -_HEAVY_ROWS)[-_HEAVY_ROWS]
        if kind != JACCARD:
            common.steps[slot] = edge / (_TOP_CODE - 0.5)
            common.tops[slot] = common.steps[slot] * (_TOP_CODE + 0.5)
        heavy = own[weights > edge]
        common.codes[slot, own[:, 0]] = np.ceil(np.minimum(weights, edge) / common.steps[slot])
        common.codes[slot, heavy[:, 0]] = 0
        common.slots[term], common.n_heavy[slot], own[: len(heavy)] = slot, len(heavy), heavy
    return common


def build_lists(rows: Sparse, vocabulary: Vocabulary, n_jobs: int | None) -> Lists:
    """Turn rows of terms into terms of rows."""
    weighed, kind = vocabulary.weigh(rows, n_jobs), vocabulary.kind
    starts, entries = _by_term(rows, weighed, vocabulary.n_terms, n_jobs)
    common = _common_terms(starts, entries, len(weighed.sizes), kind)
    sizes = aligned_zeros((common.codes.shape[1],), np.float32)
    sizes[: len(weighed.sizes)] = weighed.sizes
    weights, smallest = entries.view(np.float32), float(weighed.sizes.min())
    return Lists(kind, vocabulary.scale, starts, entries, weights, common, sizes, smallest)
