"""Finding the columns by which a table's rows depend on each other: a time, and a group.

On such a table, shuffled folds overstate how well a model predicts later rows or new groups. A
column is first a candidate by its values alone. It is then accepted if the targets vary
significantly between its periods or groups. No k-NN model is fitted for this, so `evaluate` and the
Auto models find the same columns.
"""

import calendar
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions, TableLike
from nearkin._utils.threads import single_threaded_blas
from nearkin.model_selection.splits.cv_splits import time_columns
from nearkin.model_selection.splits.partitions import count_earlier, time_periods
from nearkin.model_selection.splits.row_keys import column_groups, column_times
from nearkin.model_selection.splits.variance_components import (
    AdditiveModel,
    Component,
    uniform_scores,
    variance_components,
    within_clusters,
)
from nearkin.tables.conversion import as_table
from nearkin.tables.kinds import infer_column_types
from nearkin.tables.months import YEARS
from nearkin.tables.schema import Features, Schema
from nearkin.tables.table import Table, name_words

_MIN_ROWS = 30  # Fewer give the tests too little power.
# These two bound the time: the tests use a sample of the rows, and the commonest classes.
_MAX_ROWS = 20_000
_MAX_CLASSES = 8
_MAX_P_VALUE = 0.001  # Strict, because every candidate column is tested.
# A column of numbers that passes as groups must pass the test of its nugget too. That test has
# little power on a dozen values, so it is more lenient.
_MAX_NUGGET_P_VALUE = 0.01

_MIN_TIMES = 5
_MIN_TIME_SHARE = 0.02  # Of the targets' variance, that must lie between periods.
_N_PERIODS = 12
_ROWS_IN_SHORT_PERIODS = (2, 8)  # A season averages out over a long period.
# For each word, the largest value in one cycle of the calendar or clock. A column of that name
# counts periods only if it goes beyond it: "month" from 1 to 36 does, and from 1 to 12 does not.
_CYCLES = {"year": 0, "yr": 0, "period": 0, "wave": 0, "date": 31, "day": 31, "week": 53}
_CYCLES |= {"month": 12, "quarter": 4, "time": 24}
_COUNTER_WORDS = {"number", "num", "no", "nr", "index", "idx"}  # As in "week_no".
# A column with one of these words in its name, or one of `_CYCLES`, may number a subject's visits.
_VISIT_WORDS = {"visit", "session", "occasion", "timepoint", "cycle", "round", "hour", "age", "t"}
_MIN_VISITS = 3
# A subject has each visit once. Where chance would repeat this many, their absence is evidence: a
# Poisson count with this mean is 0 in one case of 20,000.
_MIN_CHANCE_REPEATS = 10
_MAX_REPEAT_SHARE = 0.05  # Of those that chance would give. It allows for rows entered twice.
_MONTHS = {name.lower() for name in (*calendar.month_name[1:], *calendar.month_abbr[1:])}

_MIN_GROUPS = 8
# Fewer groups than this look like an ordinary category, unless they are small or of equal size.
_MANY_GROUPS = 20
_MAX_SMALL_GROUP_ROWS = 50
_MIN_GROUP_SHARE = 0.05  # Of the residual variance, that must lie between groups.
# The nugget is the variance between adjacent values of a column; see `variance_components`.
_MIN_NUGGET_SHARE = 0.1
_MIN_NUGGET = 0.5  # Of the variance between values. An id has about 1, and a measurement about 0.
_MANY_VALUES = 50  # With this many values, a smaller nugget is evidence enough.
_MIN_NUGGET_OF_MANY = 0.2
_N_PAIRS = 300  # Pairs of rows of one group, compared to find the columns that are constant in it.


class Structure(NamedTuple):
    """The names of a table's time column and group column, where it has them."""

    time: str | None = None
    group: str | None = None


def kinds_with_groups(
    rows: TableLike, kinds: Mapping[Any, str] | None, group: str, time: Any
) -> tuple[dict[Any, str], str | None]:
    """Give an Auto model's kinds when the user names the column of groups, and its name if used.

    By itself, that column is left out, as only new groups are asked about. Beside a named time
    column that the model reads, it tells the series of a panel apart, and so is a category.
    """
    if isinstance(time, str):
        table = as_table(rows)
        group = table.column(group).name
        with_category = {group: "category", **(kinds or {})}
        types = infer_column_types(table, with_category)
        has_times = types[time_columns(time, table)[0]].kind in ("number", "date")
        if has_times and types[group].kind in ("number", "category", "boolean"):
            return with_category, group
    return {group: "ignore", **(kinds or {})}, None


def _effective_count(sizes: NDArray[Any]) -> float:
    """Give the number of equally common values that would repeat as often (inverse Simpson)."""
    return float(sizes.sum() ** 2 / (sizes @ sizes))


def _counts_periods(name: str, numbers: Floats) -> bool:
    """Tell whether numbers are the periods in which rows were observed, such as years.

    Those are evenly spaced and about equally common, which years of birth and durations are not.
    """
    words = [word for word in name_words(name) if word.isalpha() and word not in _COUNTER_WORDS]
    cycle = _CYCLES.get(words[0]) if len(words) == 1 else None
    least, most = numbers.min(), numbers.max()
    is_calendar = YEARS[0] <= least and most <= YEARS[1]
    if not is_calendar and (cycle is None or most <= cycle or not _are_whole(numbers)):
        return False
    values, sizes = np.unique(numbers, return_counts=True)
    if len(values) < _MIN_TIMES:
        return False
    if is_calendar and cycle is not None:
        return True
    steps = np.diff(values)
    is_evenly_spaced = np.isclose(steps, np.median(steps), rtol=0.05).mean() >= 0.75
    return bool(is_evenly_spaced and _effective_count(sizes) >= 0.75 * len(values))


def _may_be_groups(sizes: NDArray[Any]) -> bool:
    """Tell whether values with these numbers of rows are many, and mostly repeated."""
    n_groups = _effective_count(sizes)
    if n_groups < _MIN_GROUPS or 2 * sizes[sizes > 1].sum() < sizes.sum():
        return False
    are_small = sizes.sum() <= _MAX_SMALL_GROUP_ROWS * n_groups
    return bool(n_groups >= _MANY_GROUPS or are_small or n_groups >= 0.99 * len(sizes))


def _may_count_visits(name: str, numbers: Floats) -> bool:
    words = {word.removesuffix("s") for word in name_words(name)}
    is_named = bool(words & {*_CYCLES, *_VISIT_WORDS}) and "of" not in words  # As in "day of week".
    return is_named and len(np.unique(numbers[~np.isnan(numbers)])) >= _MIN_VISITS


def _count_pairs(values: NDArray[Any]) -> float:
    """Count the pairs of rows that have equal values."""
    sizes = np.unique(values, return_counts=True)[1].astype(float)
    return float(sizes @ (sizes - 1) / 2)


def _counts_visits(numbers: Floats, subjects: Floats) -> bool:
    """Tell whether subjects share their numbers with each other, and yet have each only once."""
    is_known = ~np.isnan(numbers + subjects)
    numbers, subjects = numbers[is_known], subjects[is_known]
    all_pairs = max(len(numbers) * (len(numbers) - 1) / 2, 1)
    by_chance = _count_pairs(subjects) * _count_pairs(numbers) / all_pairs
    n_repeats = _count_pairs(subjects + 1j * numbers)
    return by_chance >= _MIN_CHANCE_REPEATS and n_repeats <= _MAX_REPEAT_SHARE * by_chance


class _Candidates(NamedTuple):
    """The columns that could be times or groups, going by their values alone."""

    # Dates, then calendar periods, then visit numbers. Each is often derived from those before it.
    times: list[list[str]]
    groups: list[str]


def _candidates(rows: Table, schema: Schema) -> _Candidates:
    dates, periods = [], []
    visits, subjects = {}, {}
    parts = {name for of_year in schema.year_parts.values() for name in of_year.values()}
    for name, encoding in schema.encodings.items():
        if encoding.is_time:
            dates.append(name)
        if not encoding.can_hold_groups or name in parts:
            continue
        values = encoding.read(rows.column(name))
        present = values[~np.isnan(values)]
        if not len(present) or (encoding.vocabulary and _MONTHS.issuperset(encoding.vocabulary)):
            continue
        readings = [present]
        if name in schema.year_parts:  # Two years are too few, but their months are enough.
            readings.append(column_times(schema, rows, name)[~np.isnan(values)])
        if encoding.is_ordered and any(_counts_periods(name, one) for one in readings):
            periods.append(name)
        else:
            if encoding.is_ordered and _may_count_visits(name, present):
                visits[name] = values
            if _are_whole(present) and _may_be_groups(np.unique(present, return_counts=True)[1]):
                subjects[name] = values
    visit_names = [
        name
        for name, numbers in visits.items()
        if any(_counts_visits(numbers, one) for one in subjects.values())
    ]
    groups = [name for name in subjects if name not in visit_names]
    return _Candidates([dates, periods, visit_names], groups if len(schema.encodings) > 1 else [])


def _are_whole(numbers: Floats) -> bool:
    """Tell whether all are whole. The first few are tried alone, as they usually settle it."""
    return all((part == np.floor(part)).all() for part in (numbers[:100], numbers))


def _is_significant(
    component: Component, min_share: float, max_p_value: float = _MAX_P_VALUE
) -> bool:
    return component.share >= min_share and component.p_value <= max_p_value


class _Sample:
    """A sample of distinct rows, chosen by hash, with an additive model of their targets."""

    def __init__(self, features: Features, targets: Floats, is_regression: bool) -> None:
        _, distinct = np.unique(features.with_number(targets).hashes(), return_index=True)
        self.rows = distinct[:_MAX_ROWS]
        self._features = features._replace(vectors=[]).take(self.rows)
        targets = targets[self.rows]
        if is_regression:
            self._outputs = uniform_scores(targets[:, None])
        else:
            commonest = np.argsort(-np.bincount(targets.astype(np.intp)), kind="stable")
            self._outputs = (targets[:, None] == commonest[:_MAX_CLASSES]).astype(float)
        self._model = AdditiveModel(self._features, self._outputs)

    def time_share(
        self, name: str, times: Floats, min_times: int, groups: Positions | None
    ) -> float:
        """Give the share of the variance that lies between periods, or 0 if not significant."""
        times = times[self.rows]
        has_time = ~np.isnan(times)
        times = times[has_time]
        if len(np.unique(times)) < min_times or has_time.mean() < 0.5:
            return 0.0
        n_earlier = count_earlier(times, among=times)
        all_periods = [time_periods(times, _N_PERIODS, among=times)]
        all_periods += [n_earlier // size for size in _ROWS_IN_SHORT_PERIODS]
        shares = [0.0]
        # Another column may rise with time and absorb the trend, so the raw targets are tested too.
        all_values = [self._outputs, self._model.residuals({name})]
        if groups is not None:  # The model knows few levels, and the others' spread hides a trend.
            all_values.append(within_clusters(self._outputs, groups[self.rows]))
        for values in all_values:
            for periods in all_periods:
                between, _ = variance_components(values[has_time], periods)
                if _is_significant(between, _MIN_TIME_SHARE):
                    shares.append(between.share)
        return max(shares)

    def _constant_columns(self, groups: Positions) -> set[str]:
        """Name the columns that have one value in each group, going by some pairs of rows."""
        order = np.argsort(groups, kind="stable")
        pairs = np.flatnonzero(np.diff(groups[order]) == 0)
        pairs = pairs[:: 1 + len(pairs) // _N_PAIRS]
        first, second = self._features.take(order[pairs]), self._features.take(order[pairs + 1])
        differs = np.hstack([first.numbers != second.numbers, first.codes != second.codes])
        number_names, category_names, _ = self._features.sources
        names = np.array([*number_names, *category_names], object)
        return set(names) - set(names[differs.any(axis=0)])

    def group_share(self, name: str, groups: Positions, is_number: bool) -> float:
        """Give the share of the residual variance between groups, or 0 if not significant."""
        groups = groups[self.rows]
        # Columns that are constant in each group can fit the groups' means, and so hide the
        # groups. The residuals are therefore tested with those columns and without them.
        left_out = {frozenset([name]), frozenset([name, *self._constant_columns(groups)])}
        # Groups of one row are left out. In a measurement they are the tails, where the residuals
        # are larger anyway.
        has_group = (groups >= 0) & (np.bincount(groups + 1)[groups + 1] > 1)
        shares = [0.0]
        for names in left_out:
            residuals = self._model.residuals(set(names))
            between, nugget = variance_components(residuals[has_group], groups[has_group])
            if not _is_significant(between, _MIN_GROUP_SHARE):
                continue
            min_nugget = (
                _MIN_NUGGET if len(np.unique(groups)) < _MANY_VALUES else _MIN_NUGGET_OF_MANY
            )
            is_rough = nugget.variance >= min_nugget * between.variance
            is_rough = is_rough and _is_significant(nugget, _MIN_NUGGET_SHARE, _MAX_NUGGET_P_VALUE)
            if not is_number or is_rough:
                shares.append(between.share)
        return max(shares)


def _strongest(shares: dict[str, float]) -> str | None:
    return max(shares, key=shares.__getitem__) if any(shares.values()) else None


def find_structure(
    rows: TableLike, schema: Schema, features: Features, targets: Floats, is_regression: bool
) -> Structure:
    """Find the time and the group that the targets depend on most, if they clearly do.

    `features` are the encoded `rows`, and `targets` are values or class numbers.
    """
    if features.n_rows < _MIN_ROWS:
        return Structure()
    times, groups = _candidates(rows, schema)
    if not any(times) and not groups:
        return Structure()
    with single_threaded_blas():
        sample = _Sample(features, targets, is_regression)
        if len(sample.rows) < _MIN_ROWS:
            return Structure()
        group_shares = {
            name: sample.group_share(
                name,
                column_groups(schema, rows.column(name)),
                schema.encodings[name].is_ordered,
            )
            for name in groups
        }
        group = _strongest(group_shares)
        row_groups = None if group is None else column_groups(schema, rows.column(group))
        for names, least in zip(times, (_MIN_TIMES, _MIN_TIMES, _MIN_VISITS), strict=True):
            time_shares = {
                name: sample.time_share(name, column_times(schema, rows, name), least, row_groups)
                for name in names
            }
            if (time := _strongest(time_shares)) is not None:
                return Structure(time, group)
    return Structure(None, group)
