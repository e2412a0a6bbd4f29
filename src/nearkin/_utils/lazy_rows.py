"""A matrix whose rows are fetched when they are read, so that it is never copied whole."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nearkin._utils.arrays import DenseRows, Positions, read_only


class LazyRows:
    """Dense rows that `fetch` gives by position. It takes a slice or an array of positions.

    A model file writes it block by block, and a pickle holds it as an ordinary array.
    """

    def __init__(self, n_rows: int, fetch: Callable[[Positions], DenseRows]) -> None:
        self._fetch = fetch
        first = fetch(np.arange(1))
        self.shape, self.dtype = (n_rows, first.shape[1]), first.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: slice | Positions) -> Any:
        positions = np.arange(*key.indices(len(self))) if isinstance(key, slice) else key
        return read_only(self._fetch(positions))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[:],)
