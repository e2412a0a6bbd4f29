"""A query's *case*: inside the learned period or after it, and of a known group or a new one.

Errors differ so much between cases that each has its own ensemble and calibration.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin.auto.uncertainty.intervals import Ranges
from nearkin.model_selection.splits.row_keys import column_times, ordered_columns
from nearkin.model_selection.splits.structure import Structure
from nearkin.tables.schema import Schema
from nearkin.tables.table import Column, FeatureRows

# Part of the model file format: a case is a sum of these flags.
Case = int
FAMILIAR = 0
LATER = 1
NEW_GROUP = 2

CASE_NAMES = {
    FAMILIAR: "familiar rows",
    LATER: "later rows",
    NEW_GROUP: "new groups",
    LATER | NEW_GROUP: "later rows of new groups",
}

_MIN_LATE_GROUP_ROWS = 8  # With this many rows, a group that needs an offset would have got one.


def cases_of(structure: Structure) -> list[Case]:
    """List the cases that the queries of a table can be of."""
    possible = LATER * (structure.time is not None) + NEW_GROUP * (structure.group is not None)
    return [case for case in CASE_NAMES if case & possible == case]


def _known_groups(schema: Schema, column: Column, is_early: NDArray[np.bool_]) -> frozenset[Any]:
    """Give the groups whose queries count as familiar.

    Those are the groups that `fit` saw. A group that `partial_fit` brought counts once it has an
    offset, or enough rows to show that it needs none (see `updates/late_offsets.py`). Until then,
    the distance hardly tells its rows from the others.
    """
    encoding = schema.encodings[column.name]
    is_known = encoding.read(column) >= 0 if encoding.vocabulary else is_early
    if (late := schema.late_encodings.get(column.name)) is not None:
        indicators = late.indicators(encoding.keys(column), column.cells[1])
        is_learned = late.offsets.any(axis=1) | (indicators.sum(axis=0) >= _MIN_LATE_GROUP_ROWS)
        is_known = is_known | (indicators @ is_learned > 0)
    keys, inverse = encoding.group_keys(column)
    return frozenset(keys[at] for at in np.unique(inverse[is_known])) - {None}


class Extent(NamedTuple):
    """The ranges and the groups of the rows that a model holds. It is computed, and not stored."""

    schema: Schema
    structure: Structure
    ranges: Ranges  # Of each number and date, if there is a time column.
    groups: frozenset[Any]

    @classmethod
    def of(
        cls, rows: FeatureRows, schema: Schema, structure: Structure, is_early: NDArray[np.bool_]
    ) -> "Extent":
        """Measure a model's rows.

        `is_early` marks those that were learned before the first row with an unseen key.
        """
        ranges = {}
        for name in [] if structure.time is None else ordered_columns(schema):
            values = column_times(schema, rows, name)
            least = np.fmin.reduce(values, initial=np.nan)
            ranges[name] = least, np.fmax.reduce(values, initial=np.nan)
        groups: frozenset[Any] = frozenset()
        if structure.group is not None:
            groups = _known_groups(schema, rows.column(structure.group), is_early)
        return cls(schema, structure, ranges, groups)

    def horizons(self, rows: FeatureRows) -> Floats:
        """Give how far each row lies beyond the last time. It is 0 for a row without a time."""
        if self.structure.time is None:
            return np.zeros(rows.shape[0])
        _, last_time = self.ranges[self.structure.time]
        return np.fmax(column_times(self.schema, rows, self.structure.time) - last_time, 0)

    def _is_new_group(self, rows: FeatureRows) -> NDArray[np.bool_]:
        if self.structure.group is None:
            return np.zeros(rows.shape[0], bool)
        name = self.structure.group
        keys, inverse = self.schema.encodings[name].group_keys(rows.column(name))
        return np.array([key not in self.groups for key in keys], bool)[inverse]

    def cases(self, rows: FeatureRows) -> Positions:
        """Give each row's case. A row without a group counts as of a new one."""
        return LATER * (self.horizons(rows) > 0) + NEW_GROUP * self._is_new_group(rows)
