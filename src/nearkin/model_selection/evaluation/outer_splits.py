"""The outer splits of `evaluate`'s nested cross-validation: by time, by group, or at random."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import Positions
from nearkin.model_selection.scoring.predictions import EncodedTargets
from nearkin.model_selection.splits.cv_splits import (
    Split,
    TimeSplit,
    is_fold_count_or_share,
    make_splits,
)
from nearkin.tables.containers import take_rows
from nearkin.tables.schema import Features

DEFAULT_TEST_SHARE = 0.2

_DEFAULT_FOLDS = 5
_MAX_K_FOLD_ROWS = 20_000  # With more, one hold-out gives a narrow enough interval.
_N_TIME_BLOCKS = 20
# Where folds may be skipped. A thousand rows put an accuracy within about three points.
_SKIPPABLE_FOLDS = 4
_ENOUGH_CLUSTERS = 1000
_ENOUGH_CLUSTERS_OF_CLASS = 100


class OuterSplits(NamedTuple):
    """Which rows train and which test, and which rows are not independent of each other."""

    splits: list[Split]
    method: str  # In words, for the report.
    clusters: Positions  # Of each row. The bootstrap resamples whole clusters.
    # Each row's group or time, which the model's own tuning must respect too.
    groups: Positions | None = None
    times: Positions | None = None
    series: Positions | None = None  # With `times`: the groups that have a last known value each.
    is_familiar: bool = False  # True if later rows and new groups are scored apart from these.


def split_by_time(cv: TimeSplit, rows: Any, groups: Any) -> OuterSplits:
    """Test on the newest rows. Runs of consecutive times are the clusters: a block bootstrap."""
    if not cv.test:
        raise ValueError("A TimeSplit with test=0 has no rows to score.")
    times = cv.numbers(rows, groups)
    train, validation, test = cv.parts(rows, groups)
    clusters = np.searchsorted(np.sort(times[test]), times) * _N_TIME_BLOCKS // len(test)
    split = (np.union1d(train, validation), test)
    return OuterSplits([split], "the newest, after fitting on the older", clusters, times=times)


def split_by_cv(
    cv: Any,
    X: Any,
    features: Features,
    targets: EncodedTargets,
    groups: Positions | None,
    seed: int,
    may_skip_folds: bool = False,
) -> OuterSplits:
    """Follow `cv`, keeping each group together. Without groups, duplicate rows count as one."""
    content = features.with_number(targets.values)
    order = np.argsort(content.hashes(seed), kind="stable")
    grouping = " by group"
    if groups is None:
        groups = content.copies()
        grouping = "" if groups is None else ", with each row's copies"
    clusters = np.argsort(order) if groups is None else groups

    if not is_fold_count_or_share(cv):
        splits = make_splits(cv, X, targets.values, groups, targets.is_classification)
        return OuterSplits(splits, type(cv).__name__, clusters, groups)
    if cv is None:
        n_rows = len(order)
        cv = min(_DEFAULT_FOLDS, n_rows) if n_rows <= _MAX_K_FOLD_ROWS else DEFAULT_TEST_SHARE
    if may_skip_folds and not isinstance(cv, float) and len(np.unique(clusters)) > _ENOUGH_CLUSTERS:
        splits = _shuffled_splits(_SKIPPABLE_FOLDS, order, targets, groups, seed)
        for count in range(1, _SKIPPABLE_FOLDS):
            if _are_enough(splits[:count], clusters, targets):
                method = f"{count} of {_SKIPPABLE_FOLDS} folds{grouping}"
                return OuterSplits(splits[:count], method, clusters, groups)
    splits = _shuffled_splits(cv, order, targets, groups, seed)
    method = "a hold-out" if isinstance(cv, float) else f"{len(splits)} folds"
    return OuterSplits(splits, method + grouping, clusters, groups)


def _are_enough(splits: list[Split], clusters: Positions, targets: EncodedTargets) -> bool:
    """Tell whether the test rows hold enough independent rows, in all and of every class."""
    rows = np.concatenate([test for _, test in splits])
    if len(np.unique(clusters[rows])) < _ENOUGH_CLUSTERS:
        return False
    if targets.classes is None:
        return True
    classes, _ = np.unique([targets.values[rows], clusters[rows]], axis=1)
    sizes = np.bincount(classes, minlength=len(targets.classes))
    return bool(sizes.min() >= _ENOUGH_CLUSTERS_OF_CLASS)


def _shuffled_splits(
    cv: float, order: Positions, targets: EncodedTargets, groups: Positions | None, seed: int
) -> list[Split]:
    """Split the rows as they come in `order`, so that their given order does not matter."""
    y = targets.values[order]
    with warnings.catch_warnings():  # Rare classes are scored like any others.
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        splits = make_splits(
            cv, order, y, take_rows(groups, order), targets.is_classification, seed
        )
    return [(order[train], order[test]) for train, test in splits]
