"""The outer splits of `evaluate`'s nested cross-validation: by time, by group, or at random."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import Positions, TableLike
from nearkin.model_selection.scoring.predictions import EncodedTargets
from nearkin.model_selection.splits.cv_splits import (
    DEFAULT_FOLDS,
    Split,
    TimeSplit,
    fit_and_test_rows,
    is_fold_count_or_share,
    make_splits,
)
from nearkin.model_selection.splits.partitions import SplitMasks, time_periods, with_new_groups
from nearkin.tables.containers import take_rows
from nearkin.tables.schema import Features

DEFAULT_TEST_SHARE = 0.2
MIN_RESAMPLED_GROUPS = 5  # With fewer groups, the bootstrap resamples rows instead.

_MAX_K_FOLD_ROWS = 20_000  # With more, one hold-out gives a narrow enough interval.
_N_TIME_BLOCKS = 20  # The periods that the block bootstrap of later rows resamples.
# With `may_skip_folds`, folds are scored only until they hold this many independent rows, in all
# and of each class. A thousand rows put an accuracy within about three points.
_SKIPPABLE_FOLDS = 4
_ENOUGH_CLUSTERS = 1000
_ENOUGH_CLUSTERS_OF_CLASS = 100


class OuterSplits(NamedTuple):
    """Which rows train and which test, and which rows are not independent of each other."""

    splits: list[Split]
    method: str  # In words, for the report.
    # Each gives every row a cluster. A bootstrap resamples whole clusters.
    clusterings: list[Positions]
    # Each row's group or time, which the model's own tuning must respect too.
    groups: Positions | None = None
    times: Positions | None = None
    series: Positions | None = None  # With `times`: each row's series, for the naive forecasts.
    # True for the shuffled splits of a table whose later rows or new groups get their own scores.
    is_familiar: bool = False


def later_clusterings(
    times: Positions, series: Positions | None, test: Positions
) -> list[Positions]:
    """Cluster later rows by period, as a block bootstrap does, and again by series or by row.

    A few periods alone would make an interval far too narrow, and one would give it no width.
    """
    periods = time_periods(times, _N_TIME_BLOCKS, among=times[test])
    rows = np.arange(len(times))
    if series is None or len(np.unique(series[test])) < MIN_RESAMPLED_GROUPS:
        return [periods, rows]
    return [periods, np.where(series < 0, -1 - rows, series)]


def split_by_time(cv: TimeSplit, times: Positions, series: Positions | None) -> OuterSplits:
    """Hold out the newest rows, in the share that `cv` says."""
    if not cv.test:
        raise ValueError("A TimeSplit with test=0 has no rows to score.")
    train, test = fit_and_test_rows(TimeSplit(times, cv.validation, cv.test), None, None)
    method = "the newest, after fitting on the older"
    clusterings = later_clusterings(times, series, test)
    return OuterSplits([(train, test)], method, clusterings, times=times, series=series)


def split_by_time_and_group(
    by_time: OuterSplits, groups: Positions, order: Positions
) -> OuterSplits:
    """Predict each group's newest rows from the other groups' older rows.

    `order` lists the rows by their hashes, so that their given order does not matter.
    """
    ((_, test),) = by_time.splits
    is_later = np.isin(np.arange(len(groups)), test)
    folds = with_new_groups(SplitMasks(~is_later, is_later), groups, order)
    if not folds:
        raise ValueError("The newest rows' groups have all the older rows, so none is new.")
    splits = [(np.flatnonzero(fold.may_learn), np.flatnonzero(fold.is_held_out)) for fold in folds]
    method = f"the newest, after fitting on the older of other groups, in {len(splits)} folds"
    return by_time._replace(splits=splits, method=method, groups=groups)


def split_by_cv(
    cv: Any,
    X: TableLike,
    features: Features,
    targets: EncodedTargets,
    groups: Positions | None,
    seed: int,
    may_skip_folds: bool = False,
) -> OuterSplits:
    """Split as `cv` says, keeping each group together, or else each set of duplicate rows."""
    content = features.with_number(targets.values)
    order = np.argsort(content.hashes(seed), kind="stable")
    grouping = " by group"
    if groups is None:
        groups = content.copies()
        grouping = "" if groups is None else ", with each row's copies"
    clusters = np.argsort(order) if groups is None else groups

    if not is_fold_count_or_share(cv):
        splits = make_splits(cv, X, targets.values, groups, targets.is_classification)
        return OuterSplits(splits, type(cv).__name__, [clusters], groups)
    if cv is None:
        n_rows = len(order)
        cv = min(DEFAULT_FOLDS, n_rows) if n_rows <= _MAX_K_FOLD_ROWS else DEFAULT_TEST_SHARE
    if may_skip_folds and not isinstance(cv, float) and len(np.unique(clusters)) > _ENOUGH_CLUSTERS:
        splits = _shuffled_splits(_SKIPPABLE_FOLDS, order, targets, groups, seed)
        for count in range(1, _SKIPPABLE_FOLDS):
            if _are_enough(splits[:count], clusters, targets):
                method = f"{count} of {_SKIPPABLE_FOLDS} folds{grouping}"
                return OuterSplits(splits[:count], method, [clusters], groups)
    splits = _shuffled_splits(cv, order, targets, groups, seed)
    method = "a hold-out" if isinstance(cv, float) else f"{len(splits)} folds"
    return OuterSplits(splits, method + grouping, [clusters], groups)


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
    """Split the rows in the `order` of their hashes, so that their given order does not matter."""
    y = targets.values[order]
    with warnings.catch_warnings():  # Rare classes are scored like any others.
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        splits = make_splits(
            cv, order, y, take_rows(groups, order), targets.is_classification, seed
        )
    return [(order[train], order[test]) for train, test in splits]
