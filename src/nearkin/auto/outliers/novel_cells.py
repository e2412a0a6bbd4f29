"""The cells of new rows that have no coordinate, because no fitted row had any like them.

Such a cell is a gap in a column that had none, or another value in a column that was constant. It
is equally far from every fitted row, so it needs no search.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from nearkin.tables.cells import are_equal_numbers, is_missing
from nearkin.tables.encodings import category_keys
from nearkin.tables.schema import Features, Schema
from nearkin.tables.table import Column, FeatureRows, Table


def constant_values(rows: FeatureRows, schema: Schema) -> dict[str, list[str]]:
    """Give the normalised cells of each constant column."""
    if not isinstance(rows, Table):
        return {}
    names = [name for name, kind in schema.kinds.items() if kind == "constant"]
    return {name: sorted(set(category_keys(rows.column(name)))) for name in names}


def _differs(column: Column, values: list[str]) -> NDArray[np.bool_]:
    """Mark the cells that are none of some values, but no gap, as the column may be absent."""
    is_same = [key in values or is_missing(key) for key in category_keys(column)]
    return ~(np.array(is_same) | are_equal_numbers(column, values))[column.cells[1]]


def novel_cells(
    rows: FeatureRows, features: Features, schema: Schema, constants: Mapping[str, list[str]]
) -> dict[str, NDArray[np.bool_]]:
    """Mark the novel cells, in each column that may have any."""
    if not isinstance(rows, Table):
        return {}
    gaps = {
        name: mask for name, mask in features.missing.items() if schema.encodings[name].hides_gaps
    }
    return gaps | {name: _differs(rows.column(name), values) for name, values in constants.items()}
