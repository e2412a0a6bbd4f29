"""Refusing a column whose different integers would be one and the same float."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nearkin._utils.arrays import MAX_EXACT_INTEGER
from nearkin.tables.cells import as_numbers
from nearkin.tables.errors import AmbiguousCellError
from nearkin.tables.kinds import infer_column_types
from nearkin.tables.table import Column, Table


def check_long_integers(rows: Any, given: Mapping[Any, str] | None) -> None:
    """Check the columns that are taken for numbers or constants, unless their kind is `given`."""
    if not isinstance(rows, Table):
        return
    column_types = infer_column_types(rows, dict.fromkeys(given or {}, "ignore"))
    for name, (kind, _) in column_types.items():
        if kind in ("number", "constant"):
            _check_column(rows.column(name))


def _check_column(column: Column) -> None:
    if column.dtype.kind not in "iuO" or not _may_be_rounded(column):
        return
    texts, inverse = column.cells
    integers: dict[float, int] = {}
    for cell, text in enumerate(texts):
        if not text.removeprefix("-").isdecimal():
            continue
        value = int(text)
        if (other := integers.setdefault(float(text), value)) != value:
            place = column.place(int(np.argmax(inverse == cell)))
            raise AmbiguousCellError(
                f"Found {value} in {place}, which a float cannot tell from {other}",
                f"pass kinds={{{column.name!r}: 'category'}} for codes, or 'number' if rounding "
                "does no harm",
                f"pass --kind {column.name}=category for codes, or {column.name}=number if "
                "rounding does no harm",
            )


def _may_be_rounded(column: Column) -> bool:
    try:
        return bool((np.abs(as_numbers(column)) >= MAX_EXACT_INTEGER).any())
    except ValueError:  # A constant may be a word.
        return False
