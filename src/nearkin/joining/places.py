"""Places: pairs of columns that are named as latitude and longitude."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin._utils.messages import option
from nearkin.metrics import make_space
from nearkin.tables.encodings import NumberEncoding
from nearkin.tables.table import Table, name_words

KILOMETRES = {"degrees": True, "radius": 6371.0088}  # Haversine on the Earth's mean radius.

_MAX_DEGREES = 90, 360
_LATITUDE = frozenset(["latitude", "lat"])
_LONGITUDE = frozenset(["longitude", "lon", "long", "lng"])
_RADIANS = frozenset(["rad", "radian", "radians"])


class Place(NamedTuple):
    """The names of a place's columns."""

    latitude: str
    longitude: str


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


def _axes() -> Floats:
    """Give the ten axes through a dodecahedron's corners, which are evenly spread."""
    golden = (1 + 5**0.5) / 2
    cube = [[1, a, b] for a in (1, -1) for b in (1, -1)]
    others = [np.roll([0, a * golden, 1 / golden], shift) for a in (1, -1) for shift in range(3)]
    return np.vstack([cube, others]) / np.sqrt(3)


def projections(degrees: Floats) -> Floats:
    """Project places on many axes, so that Manhattan distance hardly depends on the direction.

    The mean difference of two places' projections is half their chord, to within 5%.
    """
    points = make_space("haversine", KILOMETRES).coordinates(degrees)
    return np.einsum("ij,kj->ik", points, _axes())  # Unlike BLAS, it rounds alike in any batch.


class PlaceReader:
    """Reads a place's two columns in any table, as they were read in the data."""

    def __init__(self, data: Table, place: Place) -> None:
        self._place = place
        self._encodings = {name: NumberEncoding.fit(data.column(name)) for name in place}

    def read(self, table: Table) -> Floats:
        """Give degrees, as (row, axis). If one of the two is missing, both are."""
        degrees = np.column_stack(
            [one.read(table.column(name)) for name, one in self._encodings.items()]
        )
        outside = np.argwhere(np.abs(degrees) > _MAX_DEGREES)
        if len(outside):
            row, axis = outside[0]
            name = self._place[axis]
            raise ValueError(
                f"Found {degrees[row, axis]:g} in {table.column(name).place(row)}, but a "
                f"{Place._fields[axis]} is at most {_MAX_DEGREES[axis]} degrees either side of 0; "
                f"correct it, or pass {option('kinds', {name: 'number'})} if it is none."
            )
        degrees[np.isnan(degrees).any(axis=1)] = np.nan
        return degrees
