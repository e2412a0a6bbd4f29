"""Keys of several hashes, and the order in which a query probes the buckets near its own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.lsh.families import Digits, HashFamily, Words
from nearkin.simd.compiler import kernel

MAX_PROBES = 16

_CHANGEABLE = 6
# Each probe changes some of the least certain hashes; the j-th costs about j² (Lv et al., 2007).
_CHANGES = np.array(
    sorted(
        range(1 << _CHANGEABLE),
        key=lambda bits: sum((j + 1) ** 2 for j in range(_CHANGEABLE) if bits >> j & 1),
    )[:MAX_PROBES]
)


@kernel
def _fill_buckets(
    digits: Digits,
    factors: NDArray[np.int64],
    shift: int,
    changes: NDArray[np.int64],
    shifts: NDArray[np.int64],
    buckets: Words,
) -> None:
    n_rows, n_tables, n_probes = buckets.shape
    length, n_changed, (values, others, costs) = factors.shape[0], shifts.shape[0], digits
    for row in range(n_rows):
        for table in range(n_tables):
            key, first = 0, table * length
            for place in range(length):
                key += values[row, first + place] * factors[place]
            for rank in range(n_changed):
                best = first
                for at in range(first + 1, first + length):
                    best = at if costs[row, at] < costs[row, best] else best
                costs[row, best] = np.inf
                shifts[rank] = (others[row, best] - np.int64(values[row, best])) * factors[
                    best - first
                ]
            for probe in range(n_probes):
                changed = key
                for place in range(n_changed):
                    changed += shifts[place] * (changes[probe] >> place & 1)
                bucket = np.uint64(changed) >> np.uint64(shift)
                buckets[row, table, probe] = -1 if changes[probe] >> n_changed else np.int64(bucket)


class Concatenation:
    """Each table's key joins several hashes of one family."""

    def __init__(self, family: HashFamily, n_tables: int, n_rows: int) -> None:
        self._family, self.n_tables, self._bits = (
            family,
            n_tables,
            max(n_rows // 4, 16).bit_length(),
        )
        self.n_buckets, self.n_values = 1 << self._bits, family.n_hashes
        self._factors = (
            np.random.RandomState(0).randint(-(2**63), 2**63, family.n_hashes // n_tables, np.int64)
            | 1
        )

    def buckets(self, rows: Any, n_probes: int) -> Words:
        """Give each row's buckets, its own first, as (row, table, probe); -1 is none."""
        values, others, costs = self._family.digits(rows)
        digits = Digits(values, others, np.ascontiguousarray(costs))
        buckets = np.empty((rows.shape[0], self.n_tables, n_probes), np.int32)
        n_changed = min(int(_CHANGES[:n_probes].max()).bit_length(), len(self._factors))
        _fill_buckets(
            digits, self._factors, 64 - self._bits, _CHANGES, np.empty(n_changed, np.int64), buckets
        )
        return buckets
