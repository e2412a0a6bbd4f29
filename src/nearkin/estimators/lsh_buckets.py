"""One aggregated answer for each hash bucket, at several coarsenesses, and no rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin._utils.threads import blocks, map_each, run_each
from nearkin.algorithms.lsh.families import HashFamily
from nearkin.algorithms.lsh.fitting import prefix_keys
from nearkin.predict.group_totals import GroupTotals, NeighborTargets, tally_groups
from nearkin.storage.objects import stored

Aggregate = Callable[[NeighborTargets, GroupTotals], Floats]

_BLOCK_VALUES = 1 << 17
_COARSENING = 0.7


def _lengths(longest: int) -> list[int]:
    """List the lengths of key to try, from the finest to the coarsest."""
    lengths = [longest]
    while lengths[-1] > 1:
        lengths.append(int(lengths[-1] * _COARSENING))
    return lengths


def _keys(family: HashFamily, n_tables: int, rows: Any) -> NDArray[np.uint64]:
    """Give each row's keys, as (row, table, coarseness)."""
    places = np.array(_lengths(family.n_hashes // n_tables)) - 1
    return prefix_keys(family.digits(rows).values, n_tables)[:, :, places]


def _blocks(family: HashFamily, n_rows: int) -> list[slice]:
    return blocks(n_rows, max(48, _BLOCK_VALUES // family.n_hashes))


def equal_ballots(entries: NDArray[np.int64], labels: Floats) -> NeighborTargets:
    """Give each entry one vote."""
    ones = np.ones(entries.shape)
    return NeighborTargets(
        np.full(len(entries), entries.shape[1]), entries, ones, ones, labels, ones
    )


def _by_key(
    keys: NDArray[np.uint64], labels: Floats, masses: Floats, aggregate: Aggregate
) -> tuple[NDArray[np.uint64], Floats]:
    order = np.argsort(keys)
    distinct, starts = np.unique(keys[order], return_index=True)
    tally = tally_groups(np.append(starts, len(keys)), labels[order], masses[order])
    groups = ~np.arange(len(distinct))[:, None]
    return distinct, aggregate(equal_ballots(groups, np.zeros(groups.shape)), tally)


@stored
@dataclass(frozen=True, eq=False)
class Buckets:
    """The answers of all the tables and coarsenesses, sorted by key."""

    family: HashFamily
    n_tables: int
    keys: NDArray[np.uint64]
    answers: Floats  # Amounts, or class numbers.
    overall: float

    @classmethod
    def of(
        cls,
        family: HashFamily,
        n_tables: int,
        rows: Any,
        labels: Floats,
        masses: Floats,
        aggregate: Aggregate,
        n_jobs: int | None,
    ) -> "Buckets":
        """Aggregate rows of some weight."""
        columns = np.empty(
            (n_tables * len(_lengths(family.n_hashes // n_tables)), len(labels)), np.uint64
        )

        def hash_rows(block: slice) -> None:
            columns[:, block] = _keys(family, n_tables, rows[block]).reshape(-1, len(columns)).T

        run_each(hash_rows, _blocks(family, len(labels)), n_jobs)
        found = map_each(lambda own: _by_key(own, labels, masses, aggregate), list(columns), n_jobs)
        keys, answers = (np.concatenate(arrays) for arrays in zip(*found, strict=True))
        order, (_, (overall,)) = (
            np.argsort(keys, kind="stable"),
            _by_key(np.zeros(len(labels), np.uint64), labels, masses, aggregate),
        )
        return cls(family, n_tables, keys[order], answers[order], float(overall))

    def look_up(self, rows: Any, n_jobs: int | None) -> tuple[Floats, NDArray[np.bool_]]:
        """Give each table's answer for each row, from the finest bucket that is not empty.

        Tell too which rows have a bucket of their own, at the full length, in some table.
        """
        is_known = np.zeros(rows.shape[0], bool)
        answers = np.full((rows.shape[0], self.n_tables), self.overall)

        def fill(block: slice) -> None:
            keys, own = _keys(self.family, self.n_tables, rows[block]), answers[block].reshape(-1)
            pending = np.arange(len(own))
            for coarseness, level in enumerate(keys.reshape(len(own), -1).T):
                places = np.minimum(np.searchsorted(self.keys, level[pending]), len(self.keys) - 1)
                is_found = self.keys[places] == level[pending]
                if not coarseness:
                    is_known[block] = is_found.reshape(-1, self.n_tables).any(axis=1)
                own[pending[is_found]], pending = self.answers[places[is_found]], pending[~is_found]

        run_each(fill, _blocks(self.family, rows.shape[0]), n_jobs)
        return answers, is_known
