"""Multi-probe LSH (Lv et al., 2007): a query also reads the buckets near its own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.lsh.families import HashFamily, HashValues, Int32s
from nearkin.simd.compiler import kernel

MAX_PROBES = 16

_MAX_PERTURBED = 6
# The probing sequence, as bit sets of the hashes to perturb. The j-th least certain costs about j².
_PERTURBATIONS = np.array(
    sorted(
        range(1 << _MAX_PERTURBED),
        key=lambda bits: sum((j + 1) ** 2 for j in range(_MAX_PERTURBED) if bits >> j & 1),
    )[:MAX_PROBES]
)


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
                buckets[row, table, probe] = (
                    -1 if perturbations[probe] >> n_perturbed else np.int64(bucket)
                )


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

    def buckets(self, rows: Any, n_probes: int) -> Int32s:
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
