"""The cross-validation of tuning: which rows are sampled, and which each fold holds out.

Rows are ordered by a hash of their content, so their order in the table has no effect.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats, Positions
from nearkin.auto.tuning.cases import FAMILIAR, LATER, NEW_GROUP, Case, cases_of
from nearkin.model_selection.splits.partitions import (
    SplitMasks,
    forward_splits,
    group_folds,
    stratified_folds,
    time_periods,
)
from nearkin.model_selection.splits.row_keys import (
    column_groups,
    column_of_times,
    column_times,
    time_steps,
)
from nearkin.model_selection.splits.structure import Structure, find_structure
from nearkin.tables.containers import take_rows
from nearkin.tables.schema import Features, Schema
from nearkin.tables.table import FeatureRows

# The benchmark suite `boosting` shows the effect of the constants in this module.

N_INNER_FOLDS = 3

_N_FOLDS = 4
# All but the networks are learned on a sample, which bounds the time of a fit; see `sample_size`.
_SAMPLE_ROWS = 40_000
_SAMPLE_ROWS_PER_KEY = 20  # With fewer, a level's effect is noticeably less certain.
_MAX_SAMPLE_CELLS = 1 << 21  # Rows times numbers and categories. It bounds a larger sample.
_MAX_ROWS_FOR_ALL_FOLDS = 16_000  # With more rows, only one fold is held out.
# Over all the folds. Each costs a search for every embedding, which a larger table can afford.
_MIN_VALIDATION_ROWS, _MAX_VALIDATION_ROWS = 2000, 6000
_ROWS_PER_VALIDATION_ROW = 20
_N_PERIODS = 12  # A plan by time cuts its training rows into this many periods of equal size.
_ORIGINS = (0.4, 0.6, 0.8)  # The share of the rows that come before each forecast origin.
# The held-out rows that each class should have, for its own conformal quantile.
_MAX_CLASS_ROWS = 500
_MIN_CLASS_ROWS = 20
_CLASS_ROWS_BUDGET = 10_000  # Shared by all the classes, within those two limits.


class TuningData(NamedTuple):
    """All the rows, encoded."""

    features: Features
    targets: Floats  # Standard scores or class numbers.
    sample_weight: Floats  # With the class weights multiplied in.
    n_classes: int  # 0 for regression.

    @property
    def is_regression(self) -> bool:
        """Whether the targets are standard scores."""
        return self.n_classes == 0

    def class_priors(self) -> Floats:
        """Give each class's share of the weight."""
        order = np.argsort(self.sample_weight)  # So that rounding does not depend on row order.
        sorted_weights = self.sample_weight[order]
        totals = np.bincount(self.targets[order].astype(np.intp), sorted_weights)
        return np.asarray(totals / sorted_weights.sum())


class Fold(NamedTuple):
    """One split of the sample, into rows that a metric is learned from and rows that score it."""

    is_train: NDArray[np.bool_]  # For each row of the sample.
    # These two have an item for each training row.
    # In metric learning, no row is predicted from its own cluster. A cluster is a group, a period,
    # a set of duplicates, or else just the row.
    clusters: Positions
    inner_folds: Positions  # For cross-fitting the supervised features.
    # These two are positions among all the rows.
    validation_rows: Positions
    # The rows that predict the validation rows.
    # None stands for all the rows, with each validation row left out of its own search.
    searched_rows: Positions | None
    # More held-out rows, of the classes that have few validation rows. They only calibrate.
    calibration_rows: Positions


class CVPlan(NamedTuple):
    """The rows to tune on, and their folds."""

    sample: Positions  # In a pseudo-random order.
    folds: list[Fold]
    rows: Positions  # All those with weight: the sample, and then the others in such an order.
    # The part of each of `rows`, or None for a plan by time. Fold i holds out part i. A large
    # sample has only one fold, but the networks still use all its parts.
    parts: Positions | None = None
    clusters: Positions | None = None  # Of each of `rows`; see `Fold`.

    def validation_folds(self) -> Positions:
        """Give the fold of each validation row, with the folds' rows laid end to end."""
        sizes = [len(fold.validation_rows) for fold in self.folds]
        return np.repeat(np.arange(len(sizes)), sizes)

    def horizons(self, times: Floats | None) -> Floats:
        """Give how long after its fold's last searched row each validation row comes.

        `times` are in the units of the time column. Without them, every horizon is 0.
        """
        if times is None:
            return np.zeros(len(self.validation_folds()))
        by_fold = [
            times[fold.validation_rows] - np.fmax.reduce(times[fold.searched_rows])
            for fold in self.folds
        ]
        return np.fmax(np.concatenate(by_fold), 0)


def sample_size(features: Features, unused_column: str | None = None) -> int:
    """Give the most rows that weights, target encodings and the trend are learned from.

    Many levels or words call for more rows, since each is learned only from those that have it.
    """
    categories = zip(features.sources[1], features.n_levels, strict=True)
    n_keys = sum(n_levels for name, n_levels in categories if name != unused_column)
    n_keys += sum(matrix.shape[1] for matrix in features.vectors if sparse.issparse(matrix))
    n_cells = features.numbers.shape[1] + len(features.n_levels) + 8 * len(features.vectors)
    return max(_SAMPLE_ROWS, min(_SAMPLE_ROWS_PER_KEY * n_keys, _MAX_SAMPLE_CELLS // n_cells))


def _shuffled_splits(n_rows: int, rows: Positions, parts: Positions) -> list[SplitMasks]:
    """Hold out each of the `parts` of some rows in turn, or only the first if there are many."""
    splits = []
    for part in range(1 if len(rows) > _MAX_ROWS_FOR_ALL_FOLDS else parts.max() + 1):
        is_held_out = np.zeros(n_rows, bool)
        is_held_out[rows[parts == part]] = True
        splits.append(SplitMasks(~is_held_out, is_held_out))
    return splits


def _calibration_rows(
    validation_rows: Positions, spare_rows: Positions, classes: Positions, n_folds: int
) -> Positions:
    """Choose more held-out rows for the classes that have too few for a conformal quantile.

    Each class has a quota, which the folds share equally.
    """
    n_classes = classes.max() + 1
    quota = np.clip(_CLASS_ROWS_BUDGET // n_classes, _MIN_CLASS_ROWS, _MAX_CLASS_ROWS)
    n_wanted = quota // n_folds - np.bincount(classes[validation_rows], minlength=n_classes)
    rows = spare_rows[np.argsort(classes[spare_rows], kind="stable")]
    ranks = np.arange(len(rows)) - np.searchsorted(classes[rows], classes[rows])
    return rows[ranks < n_wanted[classes[rows]]]


def make_cv_plan(
    hashes: NDArray[np.uint64],
    targets: Floats,
    sample_weight: Floats,
    is_regression: bool,
    groups: Positions | None,
    times: Positions | None,
    max_sample_rows: int = _SAMPLE_ROWS,
) -> CVPlan:
    """Plan for independent rows, for groups that stay together, for later rows, or for both."""
    split_keys = [key for key in (groups, times) if key is not None]
    order = np.lexsort((sample_weight, *split_keys, targets, hashes))
    order = order[sample_weight[order] > 0]
    # Equal rows lie together in that order, so it is sampled evenly and then shuffled.
    evenly = np.linspace(0, len(order) - 1, min(len(order), max_sample_rows)).astype(np.intp)
    sample = np.random.default_rng(0).permutation(order[evenly])
    unsampled = np.random.default_rng(0).permutation(order[~np.isin(order, sample)])
    rows = np.append(sample, unsampled)
    strata = np.zeros(len(rows), np.intp) if is_regression else targets[rows].astype(np.intp)
    parts = all_clusters = None
    if times is None:
        if groups is None:
            parts, all_clusters = stratified_folds(strata, _N_FOLDS), np.arange(len(rows))
        else:
            parts, all_clusters = group_folds(groups[rows], _N_FOLDS), groups[rows]
        splits = _shuffled_splits(len(targets), rows, parts)
    else:
        splits = forward_splits(sample, times, groups, _ORIGINS)

    n_validation_rows = min(
        max(len(rows) // _ROWS_PER_VALIDATION_ROW, _MIN_VALIDATION_ROWS), _MAX_VALIDATION_ROWS
    )
    folds: list[Fold] = []
    for may_learn, is_held_out in splits:
        is_train = may_learn[sample]
        train, held_out = sample[is_train], sample[is_held_out[sample]]
        if not len(train):
            raise ValueError("Tuning takes two groups or more that have some weight.")
        validation_rows = held_out[: n_validation_rows // len(splits)]
        calibration_rows = held_out[:0]
        if not is_regression:
            # If rows are independent, any outside the sample will do.
            is_spare = is_held_out[unsampled] | (not split_keys)
            spare_rows = np.append(held_out[len(validation_rows) :], unsampled[is_spare])
            classes = targets.astype(np.intp)
            calibration_rows = _calibration_rows(validation_rows, spare_rows, classes, len(splits))
            if parts is not None:  # The fold's network must not see them either.
                parts[np.isin(rows, calibration_rows)] = len(folds)
        if groups is not None:
            clusters = groups[train]
            inner_folds = group_folds(clusters, N_INNER_FOLDS)
        elif times is not None:
            clusters = time_periods(times[train], _N_PERIODS, among=times[train])
            inner_folds = clusters % N_INNER_FOLDS
        else:
            clusters = np.arange(len(train))
            inner_folds = stratified_folds(strata[: len(sample)][is_train], N_INNER_FOLDS)
        searched_rows = None
        if times is not None:
            searched_rows = order[may_learn[order]]
        elif groups is not None:
            held_out_groups = groups[np.append(held_out, calibration_rows)]
            searched_rows = order[~np.isin(groups[order], held_out_groups)]
        folds.append(
            Fold(is_train, clusters, inner_folds, validation_rows, searched_rows, calibration_rows)
        )
    return CVPlan(sample, folds, rows, parts, all_clusters)


class HoldOut(NamedTuple):
    """The keys by which rows are held out. With none, they are held out at random."""

    groups: Positions | None = None
    group_column: str | None = None  # Its value is unseen in a new group, so no distance uses it.
    times: Positions | None = None
    instants: Floats | None = None  # The times in their column's units, if a column has them.


def given_hold_outs(
    rows: FeatureRows,
    schema: Schema,
    groups: Positions | None,
    times: Positions | None,
    group_column: str | None,
) -> tuple[Structure, dict[Case, HoldOut]]:
    """Hold rows out by the user's own groups or times. All queries are then of one case.

    But with a `group_column` and a column of the times, each case is tuned for.
    """
    name = None if times is None else column_of_times(rows, schema, times)
    if name is not None and group_column is not None:
        return _hold_outs_by_case(rows, schema, Structure(name, group_column))
    instants = None if name is None else column_times(schema, rows, name)
    return Structure(time=name), {FAMILIAR: HoldOut(groups, None, times, instants)}


def found_hold_outs(
    rows: FeatureRows, schema: Schema, data: TuningData
) -> tuple[Structure, dict[Case, HoldOut]]:
    """Look for a time column and a group column, and give what each case holds out.

    Rows without weight have no part in the search.
    """
    table, features, targets = rows, data.features, data.targets
    if not data.sample_weight.all():
        kept = np.flatnonzero(data.sample_weight)
        table, features, targets = take_rows(rows, kept), features.take(kept), targets[kept]
    structure = find_structure(table, schema, features, targets, data.is_regression)
    return _hold_outs_by_case(rows, schema, structure)


def _hold_outs_by_case(
    rows: FeatureRows, schema: Schema, structure: Structure
) -> tuple[Structure, dict[Case, HoldOut]]:
    hold_outs = {}
    for case in cases_of(structure):
        hold_out = HoldOut()
        if case & LATER:
            assert structure.time is not None
            instants = column_times(schema, rows, structure.time)
            hold_out = hold_out._replace(times=time_steps(instants), instants=instants)
        if case & NEW_GROUP:
            assert structure.group is not None
            groups = column_groups(schema, rows.column(structure.group))
            hold_out = hold_out._replace(groups=groups, group_column=structure.group)
        hold_outs[case] = hold_out
    return structure, hold_outs
