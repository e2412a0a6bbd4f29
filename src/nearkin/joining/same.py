"""The columns that must be equal, as one tag for each row."""

from contextlib import suppress

import numpy as np

from nearkin._utils.arrays import Ids
from nearkin.joining.readers import NumberReader
from nearkin.tables.cells import as_numbers
from nearkin.tables.kinds import holds_numbers, infer_column_type
from nearkin.tables.table import Column, Table

NO_TAG = -1  # Of a row with a gap, and of a query whose values no row of the data has.


def _kind_of_key(column: Column) -> str:
    """Compare dates and fractions by value, and all else by its text, which loses no digits."""
    with suppress(ValueError):  # A few codes among numbers are no mistake in a key.
        kind = infer_column_type(column).kind
        if kind == "date" and holds_numbers(column):  # So that 20241231 mistyped equals nothing.
            return "category"
        if kind in ("date", "boolean") or (kind == "number" and (as_numbers(column) % 1 > 0).any()):
            return kind
    return "date" if column.dtype.kind == "M" else "category"


def _positions(values: Ids, known: Ids) -> Ids:
    """Find values among ascending ones, or give `NO_TAG`."""
    positions = np.searchsorted(known, values)
    return np.where(np.append(known, np.nan)[positions] == values, positions, NO_TAG)


class Tagger:
    """Numbers the data's distinct combinations of values in some columns."""

    def __init__(self, data: Table, kinds: dict[str, str]) -> None:
        self._readers = []
        for column in data.columns:
            kind = kinds.get(column.name) or _kind_of_key(column)
            is_value = kind in ("number", "date", "boolean")
            self._readers.append(NumberReader(column, kind if is_value else "category"))
        # For each column, its values, and its combinations with the columns before it.
        self._known: list[tuple[Ids, Ids]] = []
        self.data_tags = self.tags_of(data)

    def tags_of(self, table: Table) -> Ids:
        """Give each row's tag. The first table is the data, which settles them."""
        tags = np.zeros(table.shape[0], np.int64)
        for at, reader in enumerate(self._readers):
            values, is_first = reader.read(table)[:, 0], at == len(self._known)
            known = np.unique(values[~np.isnan(values)]) if is_first else self._known[at][0]
            codes = _positions(values, known)
            pairs = np.where(
                (tags == NO_TAG) | (codes == NO_TAG), NO_TAG, tags * len(known) + codes
            )
            if is_first:
                self._known.append((known, np.unique(pairs[pairs != NO_TAG])))
            tags = _positions(pairs, self._known[at][1])
        return tags
