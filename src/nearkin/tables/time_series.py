"""Reading the rows of a table as time series, for the dtw metric.

Each column of numbers is one time step. The rules for other tables would distort a series: they
drop a constant column or one that the queries lack, scale each column separately, and fill the
empty cells after a series' end.
"""

from collections.abc import Mapping

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.tables.kinds import holds_numbers, infer_column_types
from nearkin.tables.schema import fit_encoding
from nearkin.tables.table import Column, Table, name_words

DTW = "dtw"


def step_kinds(table: Table, kinds: Mapping[str, str]) -> dict[str, str]:
    """Give the kinds of the columns that hold the steps: all the numbers, other than ids."""
    given = {table.column(name).name for name in kinds}
    steps = {}
    for name, column_type in infer_column_types(table, kinds).items():
        column, kind = table.column(name), column_type.kind
        if name not in given:
            if "id" in name_words(name):
                continue
            if kind == "constant" and (holds_numbers(column) or column.missing_mask().all()):
                kind = "number"
        if kind in ("number", "vector"):
            steps[name] = kind
    return steps


def require_steps(steps: Mapping[str, str]) -> None:
    """Refuse a table with no steps."""
    if not steps:
        raise ValueError("The dtw metric needs a column of numbers for each step, and finds none.")


def require_no_gaps(steps: list[Column]) -> None:
    """Refuse an empty cell before the end of its series."""
    is_empty = np.column_stack([column.missing_mask() for column in steps])
    gaps = np.argwhere(is_empty[:, :-1] & ~is_empty[:, 1:])
    if len(gaps):
        row, step = gaps[0]
        raise ValueError(
            f"Nothing is in {steps[step].place(row)}, but {steps[step + 1].name!r} has a value. "
            "Under the dtw metric, only the end of a series may be empty; fill the gap in, or "
            "ignore the column if it is no step."
        )


def series_matrix(table: Table, kinds: Mapping[str, str]) -> Floats:
    """Give a row for each series, with NaN after its end."""
    steps = step_kinds(table, kinds)
    require_steps(steps)
    columns = [table.column(name) for name in steps]
    require_no_gaps(columns)
    return np.column_stack([fit_encoding(one, steps[one.name]).read(one) for one in columns])
