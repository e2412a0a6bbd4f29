"""Categories and dates as the numbers that Gower's distance compares."""

import datetime
import hashlib
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.tables.cells import parse_number
from nearkin.tables.dates import as_dates
from nearkin.tables.table import as_column, to_text

MIN_HASHED_CODE = 2**64

_EPOCH = np.datetime64(0, "us")
_SECOND = np.timedelta64(1, "s")


def _category_code(value: Any) -> float:
    """Encode a category without a vocabulary (feature hashing).

    A number is its own code. Anything else gets a 59-bit hash of its text, packed in the mantissa
    and exponent of a float of at least `MIN_HASHED_CODE`.
    """
    # Part of the model file format: stored rows hold these codes.
    if isinstance(value, Real | np.bool_):
        return float(value)
    digest = int.from_bytes(
        hashlib.blake2b(str(value).encode(errors="surrogatepass"), digest_size=8).digest(), "little"
    )
    return float((2**52 + digest % 2**52) * 2.0 ** (12 + (digest >> 57)))


class CategoryCodes(NamedTuple):
    """What a column's first rows hold, so that a later 1 and "1" get the code that they used."""

    has_numbers: bool = False
    hashes: frozenset[float] = frozenset()

    @classmethod
    def of(cls, codes: Floats) -> "CategoryCodes":
        """Summarise a column of codes."""
        sizes = np.abs(codes, dtype=np.float64)
        hashes = frozenset(np.unique(codes[sizes >= MIN_HASHED_CODE]).tolist())
        return cls(bool((sizes < MIN_HASHED_CODE).any()), hashes)

    @property
    def is_text(self) -> bool:
        """Whether the column holds text alone."""
        return bool(self.hashes) and not self.has_numbers

    def code(self, value: Any) -> float:
        """Encode a cell."""
        code = np.nan if value is None else _category_code(value)
        if self.is_text and abs(code) < MIN_HASHED_CODE:
            return _category_code(to_text(value))
        if self.has_numbers and isinstance(value, str) and code not in self.hashes:
            number = {"true": 1.0, "false": 0.0}.get(value.lower(), parse_number(value, "."))
            if number is not None and abs(number) < 2**53:
                return number
        return code


def holds_dates(column: NDArray[Any]) -> bool:
    """Tell whether a column of objects holds dates."""
    return column.dtype == object and any(
        isinstance(value, datetime.date | np.datetime64) for value in column
    )


def dates_as_seconds(column: NDArray[np.object_], name: str) -> Floats:
    """Convert dates, or text that spells them, to seconds since 1970."""
    cells = as_column(column, name)
    if cells.dtype.kind == "f":  # Seconds already, or all missing.
        return cells.values
    return (as_dates(cells) - _EPOCH) / _SECOND


def seconds_as_dates(seconds: Floats) -> NDArray[np.datetime64]:
    """Undo `dates_as_seconds`."""
    return _EPOCH + np.round(1e6 * seconds.astype(np.float64)).astype("timedelta64[us]")


def durations_as_seconds(column: NDArray[np.object_]) -> NDArray[np.object_]:
    """Convert the cells that are durations."""
    if not any(isinstance(value, datetime.timedelta) for value in column):
        return column
    seconds = [
        one.total_seconds() if isinstance(one, datetime.timedelta) else one for one in column
    ]
    return np.array(seconds, object)
