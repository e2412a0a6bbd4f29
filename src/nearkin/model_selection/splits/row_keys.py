"""Each row's time or group, from a column that is read as a fitted schema reads it."""

from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats, Positions
from nearkin.tables.schema import Schema
from nearkin.tables.table import Column, FeatureRows


def ordered_columns(schema: Schema) -> list[str]:
    """Name the columns of numbers and dates."""
    return [name for name, one in schema.encodings.items() if one.is_ordered]


def column_times(schema: Schema, rows: FeatureRows, name: str) -> Floats:
    """Give a column's numbers, its dates in days, or its years with their months. A gap is NaN."""
    return schema.encodings[name].read(schema.column(rows, name))


def time_label(schema: Schema, name: str) -> str:
    """Name a time column for the user, with any others that are part of the time."""
    *first, last = name, *schema.year_parts.get(name, {}).values()
    return f"{', '.join(first)} and {last}" if first else last


def time_ranks(times: Floats) -> Positions:
    """Number the times from 0 for the oldest. A row without one counts as older than any."""
    return np.unique(np.where(np.isnan(times), -np.inf, times), return_inverse=True)[1]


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
