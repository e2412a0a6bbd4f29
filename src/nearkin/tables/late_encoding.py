"""The encoding of *late keys*: the levels and words that `partial_fit` added after `fit`."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import Floats32, Positions, SparseRows
from nearkin._utils.threads import cached_property
from nearkin.tables.cells import parse_number
from nearkin.tables.encodings import erased

_N_BINS = 16


@dataclass(frozen=True, eq=False)
class LateEncoding:
    """A target encoding of one column's late keys.

    Each key has an *offset*, which says how the targets of its rows differ from what the model
    predicts. A cell's offset is the mean over its keys. A column that was constant in `fit` may
    later hold many different numbers. Those are put in quantile bins, whose offsets follow those of
    the keys.
    """

    keys: list[str]
    edges: list[float]  # Between the bins; empty if there are none.
    offsets: Floats32  # (key or bin, coordinate), in standard deviations of the target.

    @classmethod
    def of(cls, keys: Iterable[str], constant: list[str] | None = None) -> "LateEncoding":
        """Make one with no offsets yet. `constant` is the keys of a once constant column's cell."""
        distinct = sorted(set(keys))
        edges: list[float] = []
        if constant is not None:
            numbers = {key: parse_number(key, ".") for key in distinct}
            values = [one for one in numbers.values() if one is not None and np.isfinite(one)]
            if len(values) > _N_BINS:
                edges = np.quantile(values, np.arange(1, _N_BINS) / _N_BINS).tolist()
                # The constant is listed as a key, so that its rows do not fall into a bin.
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

    def indicators(self, keys: list[list[str]], inverse: Positions) -> SparseRows:
        """Give a sparse row for each table row, with 1 at the position of each of its keys.

        `keys` has those of each distinct cell, and `inverse` each row's index among the cells.
        """
        found = [[at for at in map(self.position, own) if at is not None] for own in keys]
        starts = np.cumsum([0, *map(len, found)])
        columns = np.array([at for own in found for at in own], np.int64)
        entries = np.ones(len(columns), np.float32), columns, starts
        return sparse.csr_array(entries, (len(keys), len(self.offsets)))[inverse]

    def without(self, positions: Positions) -> "LateEncoding":
        """Erase some keys and their offsets. The others keep their positions."""
        offsets = self.offsets.copy()
        offsets[positions] = 0.0
        return LateEncoding(erased(self.keys, positions), self.edges, offsets)

    def mean_offsets(self, indicators: SparseRows) -> Floats32:
        """Give each row's offset, as (row, coordinate). Keys with no offset do not count."""
        counts = indicators @ self.offsets.any(axis=1).astype(np.float32)
        return np.asarray(indicators @ self.offsets / np.maximum(counts, 1)[:, None], np.float32)
