"""Dividing rows by their numbered times, groups or classes, with no random draws.

`evaluate`, the search for a table's structure and the tuning of the Auto models share these.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions

_N_NEW_GROUP_FOLDS = 3  # One for each origin of tuning. In `evaluate`, each costs a fit.


class SplitMasks(NamedTuple):
    """Which rows a model may learn from, and which are held out. A row may be neither."""

    may_learn: NDArray[np.bool_]
    is_held_out: NDArray[np.bool_]


def stratified_folds(strata: Positions, n_folds: int) -> Positions:
    """Give each row's fold, by round robin within each stratum."""
    folds = np.empty(len(strata), np.intp)
    folds[np.argsort(strata, kind="stable")] = np.arange(len(strata)) % n_folds
    return folds


def group_folds(groups: Positions, n_folds: int) -> Positions:
    """Give each row's fold, by putting the largest group first into the smallest fold.

    `GroupKFold` does the same, but orders groups of equal size by their labels. Here they go by
    their first rows, so that renaming the groups changes nothing.
    """
    _, first_rows, group_numbers, group_sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    folds = np.empty(len(group_sizes), np.intp)
    fold_sizes = [0] * n_folds
    for group in np.lexsort((first_rows, -group_sizes)):
        smallest = fold_sizes.index(min(fold_sizes))
        folds[group] = smallest
        fold_sizes[smallest] += group_sizes[group]
    return folds[group_numbers]


def count_earlier(times: NDArray[Any], among: NDArray[Any]) -> Positions:
    """Count, for each of `times`, the earlier ones in `among`."""
    return np.searchsorted(np.sort(among), times)


def time_periods(times: NDArray[Any], n_periods: int, among: NDArray[Any]) -> Positions:
    """Number each time's period, where the periods hold about equal shares of `among`.

    Equal times are always in one period.
    """
    return count_earlier(times, among) * n_periods // len(among)


def rolling_origins(
    times: Positions, among: Positions, shares: Sequence[float]
) -> list[SplitMasks]:
    """Hold out the rows from each origin to the next, to be predicted from all the earlier ones.

    Each origin is the time that has most nearly one of the `shares` of `among` before it.
    """
    distinct, counts = np.unique(among, return_counts=True)
    if len(distinct) < 2:
        raise ValueError("Tuning by time takes two different times or more; use a finer column.")
    earlier_shares = np.cumsum(counts)[:-1] / len(among)
    starts = sorted({distinct[1 + np.abs(earlier_shares - one).argmin()] for one in shares})
    return [
        SplitMasks(times < start, (start <= times) & (times < stop))
        for start, stop in pairwise([*starts, times.max() + 1])
    ]


def with_new_groups(split: SplitMasks, groups: Positions, among: Positions) -> list[SplitMasks]:
    """Divide a split by time into folds, which each hold out the later rows of some groups.

    No row of those groups may be learned. The folds hold about equal shares of the rows `among`.
    """
    is_earlier, is_next = split
    next_rows = among[is_next[among]]
    folds = group_folds(groups[next_rows], _N_NEW_GROUP_FOLDS)
    masks = (np.isin(groups, groups[next_rows[folds == fold]]) for fold in np.unique(folds))
    return [
        SplitMasks(is_earlier & ~is_new, is_next & is_new)
        for is_new in masks
        if (is_earlier & ~is_new)[among].any()
    ]


def forward_splits(
    sample: Positions, times: Positions, groups: Positions | None, shares: Sequence[float]
) -> list[SplitMasks]:
    """Split a sample at rolling origins. With `groups`, each origin holds out other groups."""
    splits = rolling_origins(times, times[sample], shares)
    if groups is None:
        return splits
    by_origin = [with_new_groups(split, groups, sample) for split in splits]
    return [folds[at % len(folds)] for at, folds in enumerate(by_origin) if folds] or splits
