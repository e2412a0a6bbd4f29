"""Places: pairs of columns that are named as latitude and longitude, and points as text."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin._utils.messages import option
from nearkin.metrics import make_space
from nearkin.tables.cells import is_missing, require_parsed
from nearkin.tables.encodings import NumberEncoding
from nearkin.tables.table import Column, Table, name_words

KILOMETRES = {"degrees": True, "radius": 6371.0088}  # Haversine on the Earth's mean radius.

_MAX_DEGREES = 90, 360
_LATITUDE = frozenset(["latitude", "lat"])
_LONGITUDE = frozenset(["longitude", "lon", "long", "lng"])
_RADIANS = frozenset(["rad", "radian", "radians"])
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_POINT = re.compile(
    rf"""
    (?: SRID=[0-9]+; \s* )? POINT \s* (?: (?: ZM? | M ) \s* )?
    (?: \( \s* ({_NUMBER}) \s+ ({_NUMBER}) (?: \s+ {_NUMBER} ){{0,2}} \s* \) | EMPTY )
    """,
    re.VERBOSE | re.IGNORECASE,
)


class Place(NamedTuple):
    """The names of a place's columns."""

    latitude: str
    longitude: str

    @property
    def is_one_column(self) -> bool:
        """Whether one column of points holds both."""
        return self.latitude == self.longitude


def find_places(names: Iterable[str]) -> dict[tuple[str, ...], Place]:
    """Find pairs of names that differ only in a word for latitude or longitude.

    Each pair's key is the words that its names share, such as ``("pickup",)``.
    """
    found: dict[tuple[str, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for name in names:
        words = name_words(name)
        for axis, spellings in enumerate([_LATITUDE, _LONGITUDE]):
            if spellings.intersection(words) and not _RADIANS.intersection(words):
                found[tuple(word for word in words if word not in spellings)][axis].append(name)
    return {
        rest: Place(*latitudes, *longitudes)
        for rest, (latitudes, longitudes) in found.items()
        if len(latitudes) == len(longitudes) == 1
    }


def _point(text: str) -> tuple[float, float] | None:
    """Parse the latitude and longitude of a point in well-known text, which has x first."""
    if found := _POINT.fullmatch(text):
        return (float(found[2]), float(found[1])) if found[1] else (np.nan, np.nan)
    return (np.nan, np.nan) if is_missing(text) else None


def holds_points(column: Column) -> bool:
    """Tell whether a column's first cell with a value is like ``POINT (10.01 50.0)``."""
    texts = column.cells[0] if column.dtype == object else []
    return bool(_POINT.fullmatch(next((text for text in texts if not is_missing(text)), "")))


def coordinates(degrees: Floats) -> Floats:
    """Give places as points in space, where the date line is no edge."""
    return make_space("haversine", KILOMETRES).coordinates(degrees)


class PlaceReader:
    """Reads a place in any table, as it was read in the data."""

    def __init__(self, data: Table, place: Place) -> None:
        self._place = place
        names = [] if place.is_one_column else place
        self._encodings = {name: NumberEncoding.fit(data.column(name)) for name in names}

    def _degrees(self, table: Table) -> Floats:
        if not self._place.is_one_column:
            return np.column_stack(
                [one.read(table.column(name)) for name, one in self._encodings.items()]
            )
        column = table.column(self._place.latitude)
        points = list(map(_point, column.cells[0]))
        require_parsed(column, points, "point")
        return np.array(points, np.float64).reshape(-1, 2)[column.cells[1]]

    def read(self, table: Table) -> Floats:
        """Give degrees, as (row, axis). If one of the two is missing, both are."""
        degrees = self._degrees(table)
        outside = np.argwhere(np.abs(degrees) > _MAX_DEGREES)
        if len(outside):
            row, axis = outside[0]
            name = self._place[axis]
            kind = "text" if self._place.is_one_column else "number"
            raise ValueError(
                f"Found {degrees[row, axis]:g} in {table.column(name).place(row)}, but a "
                f"{Place._fields[axis]} is at most {_MAX_DEGREES[axis]} degrees either side of 0; "
                f"correct it, or pass {option('kinds', {name: kind})} if it is none."
            )
        degrees[np.isnan(degrees).any(axis=1)] = np.nan
        return degrees
