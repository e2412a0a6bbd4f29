"""Encoding the levels, words and values that came only after `fit`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats32
from nearkin.tables.cells import parse_number
from nearkin.tables.encodings import (
    CategoryEncoding,
    Encoding,
    TfidfEncoding,
    category_keys,
    words_of,
)
from nearkin.tables.table import Column

_N_BINS = 16


def cell_keys(column: Column, encoding: Encoding | None) -> list[list[str]]:
    """Give the words, or the one level, of each distinct cell. A constant has no encoding."""
    if isinstance(encoding, TfidfEncoding):
        return words_of(column.cells[0])
    if isinstance(encoding, CategoryEncoding):
        return [[key] for key in category_keys(column, encoding.is_boolean)]
    # A query may lack a constant column, which is then empty.
    return [[key] if key else [] for key in category_keys(column)]


@dataclass(frozen=True, eq=False)
class LateEncoding:
    """A target encoding of one column's late keys. A cell's *offset* is the mean of its keys'.

    Where a constant has become a number of many values, the keys are followed by bins of those.
    """

    keys: list[str]
    edges: list[float]  # Between the bins; empty if there are none.
    offsets: Floats32  # (key or bin, coordinate), in standard deviations of the target.

    @classmethod
    def of(cls, keys: Iterable[str], constant: list[str] | None = None) -> "LateEncoding":
        """List keys, with no offsets yet. `constant` has the keys of a constant column's cell."""
        distinct = sorted(set(keys))
        edges: list[float] = []
        if constant is not None:
            numbers = {key: parse_number(key, ".") for key in distinct}
            values = [one for one in numbers.values() if one is not None and np.isfinite(one)]
            if len(values) > _N_BINS:
                edges = np.quantile(values, np.arange(1, _N_BINS) / _N_BINS).tolist()
                # Being a key keeps the constant itself out of the bins.
                distinct = constant + [key for key in distinct if numbers[key] is None]
        n_features = len(distinct) + (len(edges) + 1 if edges else 0)
        return cls(distinct, edges, np.zeros((n_features, 0), np.float32))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {key: position for position, key in enumerate(self.keys)}

    def position(self, key: str) -> int | None:
        """Give the position of a key or of its bin, if it has one."""
        position = self._positions.get(key)
        if position is None and self.edges and (number := parse_number(key, ".")) is not None:
            return len(self.keys) + int(np.searchsorted(self.edges, number))
        return position

    def indicators(self, keys: list[list[str]], inverse: NDArray[np.intp]) -> Any:
        """Mark each row's keys and bins, sparsely, from `cell_keys` and each row's cell."""
        return indicator_matrix(keys, self.position, len(self.offsets))[inverse]

    def mean_offsets(self, indicators: Any) -> Floats32:
        """Give each row's offset, as (row, coordinate). Keys with no offset do not count."""
        counts = indicators @ self.offsets.any(axis=1).astype(np.float32)
        return np.asarray(indicators @ self.offsets / np.maximum(counts, 1)[:, None], np.float32)


def indicator_matrix(
    keys: list[list[str]], position: Callable[[str], int | None], width: int
) -> Any:
    """Give a sparse row for each list of distinct keys, with 1 at the position of each."""
    found = [[at for at in map(position, own) if at is not None] for own in keys]
    starts = np.cumsum([0, *map(len, found)])
    columns = np.array([at for own in found for at in own], np.int64)
    return sparse.csr_array(
        (np.ones(len(columns), np.float32), columns, starts), (len(keys), width)
    )
