"""Columns other than text as numbers, with NaN for a gap."""

from typing import Any

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.joining.places import Place
from nearkin.joining.request import Wording
from nearkin.tables.dates import as_dates
from nearkin.tables.encodings import (
    CategoryEncoding,
    DateEncoding,
    NumberEncoding,
    VectorEncoding,
    fit_encoding,
)
from nearkin.tables.table import Column, Table

_MAX_DEGREES = 90, 360


class NumberReader:
    """Reads a column of any table as it read the data's."""

    def __init__(self, column: Column, kind: str) -> None:
        self.name = column.name
        self._encoding = encoding = fit_encoding(column, kind, None)
        self.n_levels = len(encoding.levels) if isinstance(encoding, CategoryEncoding) else 0

    def read(self, table: Table) -> Any:
        """Give numbers, vectors, category codes or days, as (row, component)."""
        column, encoding = table.column(self.name), self._encoding
        if isinstance(encoding, CategoryEncoding):
            codes, _ = encoding.encode(column).codes[0]
            return np.where(column.missing_mask(), np.nan, codes)[:, None]
        if isinstance(encoding, DateEncoding):
            since_epoch = as_dates(column, encoding.day_first) - np.datetime64(0, "us")
            return since_epoch[:, None] / np.timedelta64(1, "D")
        if isinstance(encoding, VectorEncoding):
            return encoding.parse(column)
        assert isinstance(encoding, NumberEncoding)
        return encoding.parse(column)[:, None]


class PlaceReader:
    """Reads latitudes and longitudes."""

    def __init__(self, data: Table, place: Place, wording: Wording) -> None:
        self._readers = [NumberReader(data.column(name), "number") for name in place]
        self._wording = wording

    def read(self, table: Table) -> Floats:
        """Give degrees, as (row, axis). If one of the two is missing, both are."""
        degrees = np.hstack([reader.read(table) for reader in self._readers])
        outside = np.argwhere(np.abs(degrees) > _MAX_DEGREES)
        if len(outside):
            row, axis = outside[0]
            name = self._readers[axis].name
            raise ValueError(
                f"Found {degrees[row, axis]:g} in {table.column(name).place(row)}, but a "
                f"{Place._fields[axis]} is at most {_MAX_DEGREES[axis]} degrees either side of 0; "
                f"correct it, or pass {self._wording.kind.format(name, 'number')} if it is none."
            )
        degrees[np.isnan(degrees).any(axis=1)] = np.nan
        return degrees
