"""What tuning holds out for each case: later rows, whole groups, both, or rows at random."""

from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats, Positions
from nearkin.auto.tuning.cases import FAMILIAR, LATER, NEW_GROUP, cases_of
from nearkin.auto.tuning.selection import TuningData
from nearkin.model_selection.splits.row_keys import (
    column_groups,
    column_of_times,
    column_times,
    time_ranks,
)
from nearkin.model_selection.splits.structure import Structure, find_structure
from nearkin.tables.containers import take_rows
from nearkin.tables.schema import Schema


class HoldOut(NamedTuple):
    """The keys by which rows are held out. With none, they are held out at random."""

    groups: Positions | None = None
    group_column: str | None = None  # It says nothing of a new group, so no distance uses it.
    times: Positions | None = None
    instants: Floats | None = None  # The times in their column's units, if a column has them.


def given_hold_outs(
    rows: Any, schema: Schema, groups: Positions | None, times: Positions | None
) -> tuple[Structure, dict[int, HoldOut]]:
    """Follow the user's groups or times, which make one case of all queries."""
    name = None if times is None else column_of_times(rows, schema, times)
    instants = None if name is None else column_times(schema, rows.column(name))
    return Structure(time=name), {FAMILIAR: HoldOut(groups, None, times, instants)}


def found_hold_outs(
    rows: Any, schema: Schema, data: TuningData
) -> tuple[Structure, dict[int, HoldOut]]:
    """Find the time and the group among the rows that have weight, and list their cases."""
    table, features, targets = rows, data.features, data.targets
    if not data.sample_weight.all():
        kept = np.flatnonzero(data.sample_weight)
        table, features, targets = take_rows(rows, kept), features.take(kept), targets[kept]
    structure = find_structure(table, schema, features, targets, data.is_regression)
    hold_outs = {}
    for case in cases_of(structure):
        hold_out = HoldOut()
        if case & LATER:
            instants = column_times(schema, rows.column(structure.time))
            hold_out = hold_out._replace(times=time_ranks(instants), instants=instants)
        if case & NEW_GROUP:
            groups = column_groups(schema, rows.column(structure.group))
            hold_out = hold_out._replace(groups=groups, group_column=structure.group)
        hold_outs[case] = hold_out
    return structure, hold_outs
