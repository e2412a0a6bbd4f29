"""Each row's time or group, from a column that is read as a fitted schema reads it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin.tables.display import format_list
from nearkin.tables.months import YearParts
from nearkin.tables.schema import Schema
from nearkin.tables.table import Column, FeatureRows

_MAX_INTERVAL = 100_000  # Between two times, in steps. It keeps their sum from overflowing.


def ordered_columns(schema: Schema) -> list[str]:
    """Name the columns of numbers and dates."""
    return [name for name, one in schema.encodings.items() if one.is_ordered]


def column_times(schema: Schema, rows: FeatureRows, name: str) -> Floats:
    """Give a column's numbers, its dates in days, or its years with their months. A gap is NaN."""
    return schema.encodings[name].read(schema.column(rows, name))


def time_label(name: str, parts: YearParts | None) -> str:
    """Name a time column for the user, with any others that are part of the time."""
    return format_list([name, *(parts or {}).values()])


def time_steps(times: NDArray[Any]) -> Positions:
    """Number dates or numbers from 0, so that a usual step adds 1 and a missed period is skipped.

    Different times get different numbers. A row without a time counts as older than any.
    """
    is_known = times == times
    distinct, inverse = np.unique(times[is_known], return_inverse=True)
    intervals = np.diff(distinct).astype(float)
    if len(intervals):
        intervals /= np.quantile(intervals, 0.5, method="lower")
        intervals /= intervals[intervals < 1.5].mean()  # Months differ in length.
    numbers = np.append(0, np.cumsum(intervals.round().clip(1, _MAX_INTERVAL))).astype(np.intp)
    steps = np.zeros(len(times), np.intp)
    steps[is_known] = numbers[inverse] + (not is_known.all())
    return steps


def column_of_times(rows: Any, schema: Schema, times: Positions) -> str | None:
    """Name a used column that orders the rows just as `times` does, if there is one."""
    order = np.argsort(times, kind="stable")
    steps = np.sign(np.diff(times[order]))
    names = ordered_columns(schema)
    # Dates are tried first, because any number that rises with them has the same order.
    for name in sorted(names, key=lambda name: not schema.encodings[name].is_time):
        values = column_times(schema, rows, name)[order]
        readings = [values, np.floor(values)] if name in schema.year_parts else [values]
        if any(np.array_equal(np.sign(np.diff(one)), steps) for one in readings):
            return name
    return None


def column_groups(schema: Schema, *columns: Column) -> Positions:
    """Give a group number to each row of `columns`, one column after another; -1 for a gap.

    The columns are the same column of several tables. Groups are numbered in the order of their
    keys.
    """
    keyed = [schema.encodings[column.name].group_keys(column) for column in columns]
    distinct = {key for keys, _ in keyed for key in keys if key is not None}
    numbers = {key: number for number, key in enumerate(sorted(distinct))}
    return np.concatenate(
        [
            np.array([numbers.get(key, -1) for key in keys], np.intp)[inverse]
            for keys, inverse in keyed
        ]
    )
