"""The cross-validation of tuning. It goes by a hash of content, so row order decides nothing."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin.model_selection.splits import TimeSplit

N_INNER_FOLDS = 3

_N_FOLDS = 4
_MAX_SAMPLE_ROWS = 40_000
_MAX_ROWS_FOR_ALL_FOLDS = 16_000  # With more rows, only one fold is held out.
_MAX_VALIDATION_ROWS = 2000  # Over all the folds.
_N_PERIODS = 12


class Fold(NamedTuple):
    """One split of the sample, into rows that a metric is learned from and rows that score it."""

    is_train: NDArray[np.bool_]  # For each row of the sample.
    # These two have an item for each training row.
    groups: Positions  # In metric learning, no row is predicted from a row of its own group.
    inner_folds: Positions  # For cross-fitting the supervised features.
    # These two are positions among all the rows.
    validation_rows: Positions
    # None stands for all the rows, with each validation row left out of its own search.
    searched_rows: Positions | None


class CVPlan(NamedTuple):
    """The rows to tune on, and their folds."""

    sample: Positions  # In a pseudo-random order.
    folds: list[Fold]


def _stratified_folds(strata: Positions, n_folds: int) -> Positions:
    """Give each row's fold, by round robin within each stratum."""
    folds = np.empty(len(strata), np.intp)
    folds[np.argsort(strata, kind="stable")] = np.arange(len(strata)) % n_folds
    return folds


def _group_folds(groups: Positions, n_folds: int) -> Positions:
    """Give each row's fold as `GroupKFold` does: the largest group first, to the smallest fold."""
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


def _held_out_masks(
    sample: Positions, strata: Positions, groups: Positions | None, times: Positions | None
) -> list[NDArray[np.bool_]]:
    """Mark, for each fold, the rows of the sample that it holds out."""
    if times is not None:
        _, newest, _ = TimeSplit(times[sample], 1 / _N_FOLDS, 0).parts()
        return [np.isin(np.arange(len(sample)), newest)]
    if groups is None:
        folds = _stratified_folds(strata, _N_FOLDS)
    else:
        folds = _group_folds(groups[sample], _N_FOLDS)
    if len(sample) > _MAX_ROWS_FOR_ALL_FOLDS:
        return [folds == 0]
    return [folds == fold for fold in range(folds.max() + 1)]


def make_cv_plan(
    hashes: NDArray[np.uint64],
    targets: Floats,
    sample_weight: Floats,
    is_regression: bool,
    groups: Positions | None,
    times: Positions | None,
) -> CVPlan:
    """Plan for independent rows, for groups that stay together, or for predicting the future."""
    split_keys = [key for key in (groups, times) if key is not None]
    order = np.lexsort((sample_weight, *split_keys, targets, hashes))
    order = order[sample_weight[order] > 0]
    # Equal rows lie together in that order, so it is sampled evenly and then shuffled.
    evenly = np.linspace(0, len(order) - 1, min(len(order), _MAX_SAMPLE_ROWS)).astype(np.intp)
    sample = np.random.default_rng(0).permutation(order[evenly])
    strata = np.zeros(len(sample), np.intp) if is_regression else targets[sample].astype(np.intp)
    masks = _held_out_masks(sample, strata, groups, times)

    folds = []
    for is_held_out in masks:
        is_train = ~is_held_out
        train, held_out = sample[is_train], sample[is_held_out]
        if not len(train):
            raise ValueError("Tuning takes two groups or more that have some weight.")
        if times is not None:  # The groups are periods with about equal numbers of rows.
            n_earlier = np.searchsorted(np.sort(times[train]), times[train])
            train_groups = n_earlier * _N_PERIODS // len(train)
            inner_folds = train_groups % N_INNER_FOLDS
            searched_rows = order[times[order] < times[held_out].min()]
        elif groups is not None:
            train_groups = groups[train]
            inner_folds = _group_folds(train_groups, N_INNER_FOLDS)
            searched_rows = order[~np.isin(groups[order], groups[held_out])]
        else:
            train_groups = np.arange(len(train))
            inner_folds = _stratified_folds(strata[is_train], N_INNER_FOLDS)
            searched_rows = None
        validation_rows = held_out[: _MAX_VALIDATION_ROWS // len(masks)]
        folds.append(Fold(is_train, train_groups, inner_folds, validation_rows, searched_rows))
    return CVPlan(sample, folds)
