"""Hash tables, and the rows that share the most buckets with a query.

This is multi-probe LSH (Lv et al., 2007): a query also reads the buckets near its own.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Int32s
from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.collector import NO_ROW
from nearkin.algorithms.lsh.families import HashFamily, HashValues
from nearkin.algorithms.sorting import counting_sort
from nearkin.simd.across import lane_sum, lowest_bit, row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import convert, filled, maximum, minimum, where
from nearkin.simd.loads import aligned_zeros, load, prefetch, round_up, store

_LANES = 64
_BLOCK_VALUES = 1 << 17
_MAX_READ = 1 << 14  # Rows read from one bucket; a larger bucket hardly separates rows.

MAX_PROBES = 16

_MAX_PERTURBED = 6
# The probing sequence, as bit sets of the hashes to perturb. The j-th least certain costs about j².
_PERTURBATIONS = np.array(
    sorted(
        range(1 << _MAX_PERTURBED),
        key=lambda bits: sum((j + 1) ** 2 for j in range(_MAX_PERTURBED) if bits >> j & 1),
    )[:MAX_PROBES]
)


class Hasher(Protocol):
    """Puts rows in buckets."""

    n_tables: int
    n_buckets: int
    values_per_row: int  # Roughly how many numbers are held while one row is hashed.

    def buckets(self, rows: CheckedRows, n_probes: int) -> Int32s:
        """Give each row's buckets, its own first, as (row, table, probe); -1 is none."""


class BucketArrays(NamedTuple):
    """Each table's rows, bucket by bucket."""

    starts: NDArray[np.uint32]  # (table, bucket)
    rows: NDArray[np.uint32]


def build_tables(rows: CheckedRows, hasher: Hasher, n_jobs: int | None) -> BucketArrays:
    """Hash every row into every table."""
    tables = BucketArrays(
        np.zeros((hasher.n_tables, hasher.n_buckets + 1), np.uint32),
        np.empty((hasher.n_tables, rows.shape[0]), np.uint32),
    )

    def hash_rows(block: slice) -> None:
        tables.rows[:, block] = hasher.buckets(rows[block], 1)[:, :, 0].T

    def sort(table: int) -> None:
        buckets = tables.rows[table].copy()
        tables.starts[table] = counting_sort(buckets, hasher.n_buckets, tables.rows[table])

    run_each(
        hash_rows, blocks(rows.shape[0], max(48, _BLOCK_VALUES // hasher.values_per_row)), n_jobs
    )
    run_each(sort, range(hasher.n_tables), n_jobs)
    return tables


@inlined
def _count_above(counts: NDArray[np.int8], threshold: int) -> int:
    total = 0
    for first in range(0, counts.shape[0], 127 * _LANES):
        lane_counts = filled(np.int8(0), 1, _LANES)
        for at in range(first, minimum(first + 127 * _LANES, counts.shape[0]), _LANES):
            lane_counts = where(load(counts, at, _LANES) > threshold, lane_counts + 1, lane_counts)
        total += lane_sum(convert(lane_counts, np.int32))
    return total


@kernel
def _count_collisions(
    tables: BucketArrays,
    buckets: Int32s,
    initial_counts: NDArray[np.int8],
    counts: NDArray[np.int8],
    candidates: NDArray[np.int64],
) -> int:
    starts, rows = tables
    n_queries, n_tables, n_probes = buckets.shape
    n_candidates = candidates.shape[1]
    threshold = 0
    n_read = 0
    for query in range(n_queries):
        for at in range(0, counts.shape[0], _LANES):
            store(counts, at, load(initial_counts, at, _LANES))
        for table in range(n_tables):
            for probe in range(n_probes):
                # Prefetch the bucket bounds four tables ahead, and the rows two tables ahead.
                later, latest = minimum(table + 2, n_tables - 1), minimum(table + 4, n_tables - 1)
                prefetch(starts, latest * starts.strides[0] + 4 * buckets[query, latest, probe])
                first = later * rows.strides[0] + 4 * np.int64(
                    starts[later, maximum(buckets[query, later, probe], 0)]
                )
                for line in range(6):
                    prefetch(rows, first + 64 * line)
                bucket = buckets[query, table, probe]
                if bucket >= 0:
                    start, stop = starts[table, bucket], starts[table, bucket + 1]
                    stop = np.uint32(minimum(np.int64(stop), start + _MAX_READ))
                    for at in range(start, stop):
                        counts[rows[table, at]] += 1
                    n_read += int(np.int64(stop) - np.int64(start))

        # Find the least count that at most `n_candidates` rows exceed, from the last query's.
        n_above = _count_above(counts, threshold)
        if n_above > n_candidates:
            while n_above > n_candidates:
                threshold += 1
                n_above = _count_above(counts, threshold)
        else:
            while threshold:
                n_lower = _count_above(counts, threshold - 1)
                if n_lower > n_candidates:
                    break
                threshold = threshold - 1
                n_above = n_lower
        taken = 0
        n_ties = n_candidates - n_above if threshold else 0
        for first in range(0, counts.shape[0], _LANES):
            passed = row_bits(load(counts, first, _LANES) > threshold - (n_ties > 0))[0]
            while passed:
                row = first + lowest_bit(passed)
                passed &= passed - 1
                is_taken = counts[row] > threshold or n_ties > 0
                n_ties -= counts[row] == threshold
                if is_taken:
                    candidates[query, taken] = row
                    taken += 1
    return n_read


def colliding_rows(
    tables: BucketArrays, buckets: Int32s, is_excluded: NDArray[np.bool_] | None, count: int
) -> tuple[NDArray[np.int64], int]:
    """Give each query's `count` rows with the most collisions, padded with `NO_ROW`.

    Also give the number of bucket entries read, as a measure of the work.
    """
    initial_counts, counts = aligned_zeros((2, round_up(tables.rows.shape[1], _LANES)), np.int8)
    if is_excluded is not None:
        initial_counts[: len(is_excluded)][is_excluded] = -128  # No count can bring it above 0.
    candidates = np.full((len(buckets), count), NO_ROW)
    return candidates, _count_collisions(tables, buckets, initial_counts, counts, candidates)


@kernel
def _fill_buckets(
    hashes: HashValues,
    factors: NDArray[np.int64],
    shift: int,
    perturbations: NDArray[np.int64],
    deltas: NDArray[np.int64],
    buckets: Int32s,
) -> None:
    n_rows, n_tables, n_probes = buckets.shape
    length = factors.shape[0]
    n_perturbed = deltas.shape[0]
    values, alternatives, margins = hashes
    for row in range(n_rows):
        for table in range(n_tables):
            key = 0
            first = table * length
            for position in range(length):
                key += values[row, first + position] * factors[position]
            for rank in range(n_perturbed):
                best = first
                for at in range(first + 1, first + length):
                    best = at if margins[row, at] < margins[row, best] else best
                margins[row, best] = np.inf
                change = alternatives[row, best] - np.int64(values[row, best])
                deltas[rank] = change * factors[best - first]
            for probe in range(n_probes):
                perturbed = key
                for position in range(n_perturbed):
                    perturbed += deltas[position] * (perturbations[probe] >> position & 1)
                bucket = np.uint64(perturbed) >> np.uint64(shift)
                has_too_few_hashes = (perturbations[probe] >> n_perturbed) != 0
                # An empty set has no other hash values. To count its own bucket again in each
                # probe would overflow the int8 counts of collisions.
                is_repeat = probe > 0 and perturbed == key
                is_skipped = has_too_few_hashes or is_repeat
                buckets[row, table, probe] = -1 if is_skipped else np.int64(bucket)


class MultiProbeHasher:
    """Each table concatenates several hashes of one family, by multiply-shift hashing."""

    def __init__(self, family: HashFamily, n_tables: int, n_rows: int) -> None:
        self._family = family
        self.n_tables = n_tables
        self._bits = max(n_rows // 4, 16).bit_length()
        self.n_buckets = 1 << self._bits
        self.values_per_row = family.n_hashes
        # Part of the model file format: a loaded index makes its tables again with these.
        self._factors = (
            np.random.RandomState(0).randint(-(2**63), 2**63, family.n_hashes // n_tables, np.int64)
            | 1
        )

    def buckets(self, rows: CheckedRows, n_probes: int) -> Int32s:
        """Give each row's buckets, its own first, as (row, table, probe); -1 is none."""
        values, alternatives, margins = self._family.hash_rows(rows)
        hashes = HashValues(values, alternatives, np.ascontiguousarray(margins))
        buckets = np.empty((rows.shape[0], self.n_tables, n_probes), np.int32)
        n_perturbed = min(int(_PERTURBATIONS[:n_probes].max()).bit_length(), len(self._factors))
        _fill_buckets(
            hashes,
            self._factors,
            64 - self._bits,
            _PERTURBATIONS,
            np.empty(n_perturbed, np.int64),
            buckets,
        )
        return buckets
