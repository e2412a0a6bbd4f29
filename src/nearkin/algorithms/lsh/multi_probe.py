"""Keys of several hashes, and the order in which a query probes the buckets near its own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.lsh.families import HashFamily, HashValues, Int32s
from nearkin.simd.compiler import kernel

MAX_PROBES = 16

_MAX_PERTURBED = 6
# Each probe changes some of the least certain hashes; the j-th costs about j² (Lv et al., 2007).
_PERTURBATIONS = np.array(
    sorted(
        range(1 << _MAX_PERTURBED),
        key=lambda bits: sum((j + 1) ** 2 for j in range(_MAX_PERTURBED) if bits >> j & 1),
    )[:MAX_PROBES]
)


@kernel
def _fill_buckets(
    digits: HashValues,
    factors: NDArray[np.int64],
    shift: int,
    perturbations: NDArray[np.int64],
    shifts: NDArray[np.int64],
    buckets: Int32s,
) -> None:
    n_rows, n_tables, n_probes = buckets.shape
    length, n_perturbed, (values, alternatives, margins) = factors.shape[0], shifts.shape[0], digits
    for row in range(n_rows):
        for table in range(n_tables):
            key, first = 0, table * length
            for position in range(length):
                key += values[row, first + position] * factors[position]
            for rank in range(n_perturbed):
                best = first
                for at in range(first + 1, first + length):
                    best = at if margins[row, at] < margins[row, best] else best
                margins[row, best] = np.inf
                shifts[rank] = (alternatives[row, best] - np.int64(values[row, best])) * factors[
                    best - first
                ]
            for probe in range(n_probes):
                perturbed = key
                for position in range(n_perturbed):
                    perturbed += shifts[position] * (perturbations[probe] >> position & 1)
                bucket = np.uint64(perturbed) >> np.uint64(shift)
                buckets[row, table, probe] = (
                    -1 if perturbations[probe] >> n_perturbed else np.int64(bucket)
                )


class MultiProbeHasher:
    """Each table's key joins several hashes of one family."""

    def __init__(self, family: HashFamily, n_tables: int, n_rows: int) -> None:
        self._family, self.n_tables, self._bits = (
            family,
            n_tables,
            max(n_rows // 4, 16).bit_length(),
        )
        self.n_buckets, self.values_per_row = 1 << self._bits, family.n_hashes
        self._factors = (
            np.random.RandomState(0).randint(-(2**63), 2**63, family.n_hashes // n_tables, np.int64)
            | 1
        )

    def buckets(self, rows: Any, n_probes: int) -> Int32s:
        """Give each row's buckets, its own first, as (row, table, probe); -1 is none."""
        values, alternatives, margins = self._family.digits(rows)
        digits = HashValues(values, alternatives, np.ascontiguousarray(margins))
        buckets = np.empty((rows.shape[0], self.n_tables, n_probes), np.int32)
        n_perturbed = min(int(_PERTURBATIONS[:n_probes].max()).bit_length(), len(self._factors))
        _fill_buckets(
            digits,
            self._factors,
            64 - self._bits,
            _PERTURBATIONS,
            np.empty(n_perturbed, np.int64),
            buckets,
        )
        return buckets
