"""The times and groups by which `evaluate` holds rows out, and the cases that they make."""

from typing import Any, NamedTuple

from nearkin._utils.arrays import Positions, TableLike
from nearkin.model_selection.evaluation.result import (
    LATER_ROWS,
    LATER_ROWS_OF_NEW_GROUPS,
    NEW_GROUPS,
    heading_by,
)
from nearkin.model_selection.splits.cv_splits import TimeSplit, group_numbers, time_columns
from nearkin.model_selection.splits.row_keys import (
    column_groups,
    column_times,
    time_label,
    time_steps,
)
from nearkin.model_selection.splits.structure import Structure
from nearkin.tables.conversion import as_table
from nearkin.tables.schema import Schema


class CaseKeys(NamedTuple):
    """Each row's time and group, with the names of their columns where they have any."""

    times: Positions | None = None
    time_name: object = None
    groups: Positions | None = None
    group_name: object = None

    @classmethod
    def found(cls, rows: TableLike, schema: Schema, structure: Structure) -> "CaseKeys":
        """Read the columns that `find_structure` chose."""
        keys = cls()
        if (time := structure.time) is not None:
            times = time_steps(column_times(schema, rows, time))
            keys = cls(times, time_label(time, schema.year_parts.get(time)))
        if (group := structure.group) is not None:
            keys = keys._replace(groups=column_groups(schema, rows.column(group)), group_name=group)
        return keys

    def with_times(self, cv: TimeSplit, rows: TableLike, groups: Any) -> "CaseKeys":
        """Take the times of the user's split, which may be passed as `groups`."""
        name = cv.time
        if isinstance(name, str):
            name = time_label(*time_columns(name, as_table(rows)))
        return self._replace(times=cv.numbers(rows, groups), time_name=name)

    def with_groups(self, groups: Any, rows: TableLike) -> "CaseKeys":
        """Take the user's groups."""
        return self._replace(groups=group_numbers(groups, rows), group_name=groups)

    def cases(self) -> list[str]:
        """List the cases that these keys make, apart from that of familiar rows."""
        cases = [LATER_ROWS] * (self.times is not None) + [NEW_GROUPS] * (self.groups is not None)
        return [*cases, LATER_ROWS_OF_NEW_GROUPS] if len(cases) == 2 else cases

    def heading(self, case: str) -> str:
        """Give a case's heading, with the names of the columns that make it."""
        names = {
            LATER_ROWS: [self.time_name],
            NEW_GROUPS: [self.group_name],
            LATER_ROWS_OF_NEW_GROUPS: [self.time_name, self.group_name],
        }
        return heading_by(case, *names.get(case, []))
