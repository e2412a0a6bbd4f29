"""Each row's time or group, from a column that is read as a fitted schema reads it."""

from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats, Positions
from nearkin.tables.dates import as_dates
from nearkin.tables.encodings import CategoryEncoding, DateEncoding, NumberEncoding, category_keys
from nearkin.tables.schema import Schema
from nearkin.tables.table import Column

TIME_ENCODINGS = DateEncoding | NumberEncoding
GROUP_ENCODINGS = CategoryEncoding | NumberEncoding


def ordered_columns(schema: Schema) -> list[str]:
    """Name the columns of numbers and dates."""
    return [name for name, one in schema.encodings.items() if isinstance(one, TIME_ENCODINGS)]


def column_times(schema: Schema, column: Column) -> Floats:
    """Give a column's numbers, or its dates in days. A missing one is NaN."""
    encoding = schema.encodings[column.name]
    if isinstance(encoding, NumberEncoding):
        return encoding.parse(column)
    assert isinstance(encoding, DateEncoding)
    dates = as_dates(column, encoding.day_first)
    return (dates - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def time_ranks(times: Floats) -> Positions:
    """Number the times from 0 for the oldest. A row without one counts as older than any."""
    return np.unique(np.where(np.isnan(times), -np.inf, times), return_inverse=True)[1]


def column_of_times(rows: Any, schema: Schema, times: Positions) -> str | None:
    """Name a used column that orders the rows just as `times` does, if there is one."""
    order = np.argsort(times, kind="stable")
    steps = np.sign(np.diff(times[order]))
    names = ordered_columns(schema)
    # Any number that always rises has the order of the dates too.
    for name in sorted(names, key=lambda name: schema.column_types[name].kind != "date"):
        if np.array_equal(np.sign(np.diff(column_times(schema, rows.column(name))[order])), steps):
            return name
    return None


def group_keys(schema: Schema, column: Column) -> tuple[list[Any], Positions]:
    """Give keys that are equal within a group, and each row's index among them. None is missing."""
    encoding = schema.encodings[column.name]
    if isinstance(encoding, NumberEncoding):
        numbers, inverse = np.unique(encoding.parse(column), return_inverse=True)
        return [None if np.isnan(number) else number for number in numbers.tolist()], inverse
    assert isinstance(encoding, CategoryEncoding)
    texts, inverse = column.cells
    distinct = Column(column.name, np.array(texts, object))
    ((codes, _),) = encoding.encode(distinct).codes
    spelled = np.array(category_keys(distinct), object)[distinct.cells[1]]
    # The encoding knows other spellings of its levels, such as 7 for 007.
    keys = [
        key if code < 0 else encoding.levels[code] for key, code in zip(spelled, codes, strict=True)
    ]
    return [key or None for key in keys], inverse


def column_groups(schema: Schema, *columns: Column) -> Positions:
    """Number the groups in the order of their keys, over the rows of all `columns`; none is -1."""
    keyed = [group_keys(schema, column) for column in columns]
    distinct = {key for keys, _ in keyed for key in keys if key is not None}
    numbers = {key: number for number, key in enumerate(sorted(distinct))}
    return np.concatenate(
        [
            np.array([numbers.get(key, -1) for key in keys], np.intp)[inverse]
            for keys, inverse in keyed
        ]
    )
