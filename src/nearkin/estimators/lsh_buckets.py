"""One aggregated target for each hash bucket, at several lengths of key, and no rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin._utils.threads import blocks, map_each, run_each
from nearkin.algorithms.lsh.families import HashFamily
from nearkin.algorithms.lsh.fitting import prefix_keys
from nearkin.predict.averages import average
from nearkin.predict.neighbor_targets import NO_GROUPS, GroupTotals, NeighborTargets, total_by_group
from nearkin.storage.objects import stored

Keys = NDArray[np.uint64]

_BLOCK_VALUES = 1 << 17
_SHORTENING = 0.7  # From one length of key to the next. Part of the model file format.


def _key_lengths(family: HashFamily, n_tables: int) -> list[int]:
    """List the lengths of key to try, from the longest down."""
    lengths = [family.n_hashes // n_tables]
    while lengths[-1] > 1:
        lengths.append(int(lengths[-1] * _SHORTENING))
    return lengths


def _keys(family: HashFamily, n_tables: int, rows: Any) -> Keys:
    """Give each row's keys, as (row, table, length)."""
    last_hashes = np.array(_key_lengths(family, n_tables)) - 1
    return prefix_keys(family.hash_rows(rows).values, n_tables)[:, :, last_hashes]


def _blocks(family: HashFamily, n_rows: int) -> list[slice]:
    return blocks(n_rows, max(48, _BLOCK_VALUES // family.n_hashes))


def _aggregate(
    aggregate: str, entries: NDArray[np.int64], targets: Floats, groups: GroupTotals
) -> Floats:
    ones = np.ones(entries.shape)
    counts = np.full(len(entries), entries.shape[1])
    return average(aggregate, NeighborTargets(counts, entries, ones, ones, targets, ones), groups)


def aggregate_equally(aggregate: str, targets: Floats) -> Floats:
    """Give the mean, median or mode of each row of `targets`."""
    return _aggregate(aggregate, np.zeros(targets.shape, np.int64), targets, NO_GROUPS)


def _aggregate_by_key(
    aggregate: str, keys: Keys, targets: Floats, sample_weight: Floats
) -> tuple[Keys, Floats]:
    order = np.argsort(keys)
    distinct, starts = np.unique(keys[order], return_index=True)
    groups = total_by_group(np.append(starts, len(keys)), targets[order], sample_weight[order])
    entries = ~np.arange(len(distinct))[:, None]
    return distinct, _aggregate(aggregate, entries, np.zeros(entries.shape), groups)


@stored
@dataclass(frozen=True, eq=False)
class Buckets:
    """The buckets of all the tables and lengths of key, sorted by key."""

    family: HashFamily
    n_tables: int
    keys: Keys
    targets: Floats  # Values, or class numbers.
    overall: float  # The aggregate of all the rows.

    def __post_init__(self) -> None:
        """Refuse a count of tables that would size a huge array, as a damaged file's may."""
        if not 0 < self.n_tables <= self.family.n_hashes:
            raise ValueError("The stored tables do not fit the stored hash functions.")

    @classmethod
    def of(
        cls,
        family: HashFamily,
        n_tables: int,
        rows: Any,
        targets: Floats,
        sample_weight: Floats,
        aggregate: str,
        n_jobs: int | None,
    ) -> "Buckets":
        """Aggregate rows whose weights are above 0."""
        n_rows = len(targets)
        all_keys = np.empty((n_tables * len(_key_lengths(family, n_tables)), n_rows), np.uint64)

        def hash_rows(block: slice) -> None:
            all_keys[:, block] = _keys(family, n_tables, rows[block]).reshape(-1, len(all_keys)).T

        def aggregate_by(keys: Keys) -> tuple[Keys, Floats]:
            return _aggregate_by_key(aggregate, keys, targets, sample_weight)

        run_each(hash_rows, _blocks(family, n_rows), n_jobs)
        found = map_each(aggregate_by, list(all_keys), n_jobs)
        keys = np.concatenate([own for own, _ in found])
        aggregates = np.concatenate([own for _, own in found])
        order = np.argsort(keys, kind="stable")
        _, (overall,) = aggregate_by(np.zeros(n_rows, np.uint64))
        return cls(family, n_tables, keys[order], aggregates[order], float(overall))

    def look_up(self, rows: Any, n_jobs: int | None) -> tuple[Floats, NDArray[np.bool_]]:
        """Give each table's target for each row, from its longest key that has a bucket.

        Tell too which rows have a bucket at the full length in some table.
        """
        has_full_match = np.zeros(rows.shape[0], bool)
        targets = np.full((rows.shape[0], self.n_tables), self.overall)

        def fill(block: slice) -> None:
            own = targets[block].reshape(-1)
            keys_by_length = _keys(self.family, self.n_tables, rows[block]).reshape(len(own), -1).T
            pending = np.arange(len(own))
            for level, keys in enumerate(keys_by_length):
                slots = np.minimum(np.searchsorted(self.keys, keys[pending]), len(self.keys) - 1)
                is_found = self.keys[slots] == keys[pending]
                if level == 0:
                    has_full_match[block] = is_found.reshape(-1, self.n_tables).any(axis=1)
                own[pending[is_found]] = self.targets[slots[is_found]]
                pending = pending[~is_found]

        run_each(fill, _blocks(self.family, rows.shape[0]), n_jobs)
        return targets, has_full_match
