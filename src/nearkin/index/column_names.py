"""Matching a data frame's columns by name to those that an index was built on."""

from typing import Any

import narwhals as nw
import numpy as np

from nearkin.tables.table import Column, Table


def column_names(data: Any) -> list[str] | None:
    """Give a data frame's names, if they are all text and all differ."""
    if isinstance(data, np.ndarray) or not nw.dependencies.is_into_dataframe(data):
        return None
    names = list(getattr(data, "column_names", None) or data.columns)
    are_names = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if are_names else None


def checked_column_names(names: Any, n_features: int, is_series: bool) -> list[str] | None:
    """Check the names in a model file. Longer series may have been added after those were taken."""
    if names is not None and not (
        isinstance(names, list)
        and all(isinstance(name, str) for name in names)
        and len(set(names)) == len(names)
        and (len(names) <= n_features if is_series else len(names) == n_features)
    ):
        raise ValueError("The stored column names do not fit the stored rows.")
    return names


def select_columns(data: Any, names: list[str] | None) -> Any:
    """Give the named columns of a data frame, in that order. Anything else passes through."""
    given = None if names is None else column_names(data)
    if names is None or given is None or given == names:
        return data
    table = Table([Column(name, np.empty(0)) for name in given])
    found = [table.column(name).name for name in names]
    for name, match in zip(names, found, strict=True):
        if match != name and found.count(match) > 1:  # The inexact match is another column's.
            raise ValueError(f"The column {name!r} is missing.")
    return nw.from_native(data, eager_only=True).select(found).to_native()


def select_steps(data: Any, names: list[str] | None) -> Any:
    """Do what `select_columns` does for series, where a further column may or may not be a step."""
    given = None if names is None else column_names(data)
    if names is not None and given is not None and len(given) != len(names):
        raise ValueError(
            f"The data frame has {len(given)} columns, and the index was built on {len(names)}. "
            "Pass the same columns, or an array for series of another length."
        )
    return select_columns(data, names)
