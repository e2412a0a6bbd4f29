"""Each query's case: inside the learned period or after it, and of a known group or a new one."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin.auto.extrapolation import Ranges, ordered_columns
from nearkin.model_selection.row_keys import column_times, group_keys
from nearkin.model_selection.structure import Structure
from nearkin.tables.schema import Schema

# Part of the model file format: a case is a sum of these.
FAMILIAR = 0
LATER = 1
NEW_GROUP = 2

CASE_NAMES = {
    FAMILIAR: "familiar rows",
    LATER: "later rows",
    NEW_GROUP: "new groups",
    LATER | NEW_GROUP: "later rows of new groups",
}


def cases_of(structure: Structure) -> list[int]:
    """List the cases that the queries of a table can be of."""
    possible = LATER * (structure.time is not None) + NEW_GROUP * (structure.group is not None)
    return [case for case in CASE_NAMES if case & possible == case]


class Extent(NamedTuple):
    """The ranges and the groups of the rows that a model holds. It is never stored."""

    schema: Schema
    structure: Structure
    ranges: Ranges  # Of each number and date, if there is a time column.
    groups: frozenset[Any]

    @classmethod
    def of(cls, rows: Any, schema: Schema, structure: Structure) -> "Extent":
        """Measure a table that has the schema's columns."""
        ranges = {}
        for name in [] if structure.time is None else ordered_columns(schema):
            values = column_times(schema, rows.column(name))
            least = np.fmin.reduce(values, initial=np.nan)
            ranges[name] = least, np.fmax.reduce(values, initial=np.nan)
        groups: frozenset[Any] = frozenset()
        if structure.group is not None:
            groups = frozenset(group_keys(schema, rows.column(structure.group))[0]) - {None}
        return cls(schema, structure, ranges, groups)

    def horizons(self, rows: Any) -> Floats:
        """Give how far each row lies beyond the last time. It is 0 for a row without a time."""
        if self.structure.time is None:
            return np.zeros(rows.shape[0])
        _, last_time = self.ranges[self.structure.time]
        return np.fmax(column_times(self.schema, rows.column(self.structure.time)) - last_time, 0)

    def _is_new_group(self, rows: Any) -> NDArray[np.bool_]:
        if self.structure.group is None:
            return np.zeros(rows.shape[0], bool)
        keys, inverse = group_keys(self.schema, rows.column(self.structure.group))
        return np.array([key not in self.groups for key in keys], bool)[inverse]

    def cases(self, rows: Any) -> Positions:
        """Give each row's case. A row without a group counts as of a new one."""
        return LATER * (self.horizons(rows) > 0) + NEW_GROUP * self._is_new_group(rows)
