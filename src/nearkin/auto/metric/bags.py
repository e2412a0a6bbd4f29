"""The keys for which a network learns a vector: levels, words, and combinations of values.

A *bag* is a set of keys. It gives a network the weighted sum of the vectors of those that a row
has, as an embedding bag does. There is a bag for each category and for each sparse matrix, such as
a text's terms. There is also one for each *feature cross* that the target depends on, such as the
month with the day. A number whose values each have their own effect is a cross of one column.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.preprocessing import normalize

from nearkin._utils.arrays import Floats, Floats32, Positions, read_only
from nearkin._utils.threads import cached_property
from nearkin.simd.compiler import inlined, kernel
from nearkin.storage.objects import stored
from nearkin.tables.schema import Features

_MAX_CROSSED = 3  # Part of the model file format: it is the width of the stored arrays.
BAG_LANES = 4  # The length of a key's vector is a multiple of this.

_MIN_KEY_ROWS = 2  # The vector of a key in one row would only hold that row's target.
_MAX_SPARSE_KEYS = 100_000  # For each matrix. A model stores a vector for each, in every network.
_MAX_CROSSES = 6
_MAX_CROSSED_COLUMNS = 20  # Every pair of these is tested.
_MAX_CROSSED_VALUES = 64  # A number with more is continuous, and a network bends it well enough.
_PRIOR_ROWS = 10  # In the test of a cross, a mean is shrunk as if it had so many more rows of 0.
_MIN_SQUARED_Z = 50.0  # Of that test. Its terms are correlated, so noise reaches about 25.
_MIN_EXPLAINED = 0.004  # The share of the residuals' variance that is worth a cross.
_MAX_TARGETS = 3  # Only the commonest classes are tested, which bounds the time.


class Entries(NamedTuple):
    """The keys of some rows, and their weights, laid out as in a CSR matrix."""

    starts: Positions
    keys: NDArray[np.int32]
    weights: Floats32


@inlined
def _compare(cells: Floats, row: int, sources: Positions, values: Floats) -> int:
    """Give -1, 0 or 1 as a row's cells come before a key's values, equal them, or come after."""
    for part in range(_MAX_CROSSED):
        if sources[part] >= 0 and cells[row, sources[part]] != values[part]:
            return -1 if cells[row, sources[part]] < values[part] else 1
    return 0


@kernel
def _find_keys(
    cells: Floats,
    sources: Positions,
    starts: Positions,
    values: Floats,
    keys: NDArray[np.int32],
    weights: Floats32,
) -> None:
    """Search each bag by bisection. Where a row has a key, store it with a weight of 1."""
    for row in range(cells.shape[0]):
        for bag in range(sources.shape[0]):
            low, high = starts[bag], starts[bag + 1]
            while low < high:
                middle = (low + high) // 2
                order = _compare(cells, row, sources[bag], values[middle])
                if order == 0:
                    keys[row, bag], weights[row, bag] = middle, 1.0
                    break
                low, high = (low, middle) if order < 0 else (middle + 1, high)


def _cells(features: Features) -> Floats:
    """Give the numbers and then the category codes, as (row, cell)."""
    return np.ascontiguousarray(np.concatenate([features.numbers, features.codes], axis=1))


def _sparse_columns(features: Features) -> list[int]:
    return [at for at, matrix in enumerate(features.vectors) if sparse.issparse(matrix)]


@stored
@dataclass(frozen=True, eq=False)
class Bags:
    """The keys of all the bags, numbered in one sequence. Bags of sparse matrices come last."""

    # (bag, part), for the other bags: the positions in `_cells` that they read, padded with -1.
    sources: Positions
    starts: Positions  # The first key of each bag, and last the number of keys.
    # (key, part), ascending in each bag: the cells that have the key, or its column in a matrix.
    values: Floats

    def __post_init__(self) -> None:
        """Refuse arrays that would take a kernel out of bounds, as a damaged file's may."""
        for name, dtype in ("sources", np.intp), ("starts", np.intp), ("values", np.float64):
            values = np.array(getattr(self, name), dtype, order="C")
            object.__setattr__(self, name, read_only(values))  # The class is frozen.
        if not (
            self.sources.shape[1:] == self.values.shape[1:] == (_MAX_CROSSED,)
            and self.starts.ndim == 1
            and len(self.starts) > len(self.sources)
            and (self.starts[0], self.starts[-1]) == (0, len(self.values))
            and (self.starts[1:] >= self.starts[:-1]).all()
        ):
            raise ValueError("The stored keys of the networks do not fit together.")

    @property
    def n_bags(self) -> int:
        """The number of bags."""
        return len(self.starts) - 1

    @cached_property
    def bag_of_key(self) -> Positions:
        """The bag that each key is in."""
        return np.repeat(np.arange(self.n_bags), np.diff(self.starts))

    @cached_property
    def _n_cells(self) -> int:
        return int(self.sources.max(initial=-1)) + 1

    def columns(self, layout: Features) -> list[list[str]]:
        """Name the columns that each bag reads."""
        number_names, category_names, vector_names = layout.sources
        names = [*number_names, *category_names]
        of_cells = [[names[at] for at in own if at >= 0] for own in self.sources]
        return of_cells + [[vector_names[at]] for at in self._matrices(layout)]

    def _matrices(self, layout: Features) -> list[int]:
        return _sparse_columns(layout)[: self.n_bags - len(self.sources)]

    def _cell_entries(self, features: Features) -> Entries:
        shape = features.n_rows, len(self.sources)
        keys, weights = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        if self._n_cells:
            cells = _cells(features)
            if cells.shape[1] < self._n_cells:
                raise ValueError("The stored networks do not fit the stored columns.")
            _find_keys(cells, self.sources, self.starts, self.values, keys, weights)
        starts = np.arange(features.n_rows + 1) * len(self.sources)
        return Entries(starts, keys.ravel(), weights.ravel())

    def count_cell_keys(self, features: Features) -> NDArray[np.int64]:
        """Count the rows that have each key of the categories and the crosses, which come first."""
        _, keys, weights = self._cell_entries(features)
        return np.bincount(keys[weights > 0], minlength=self.starts[len(self.sources)])

    def entries(self, features: Features) -> Entries:
        """Find the keys of some rows. A key that was never learned has no entry, or no weight."""
        entries = self._cell_entries(features)
        for bag, at in enumerate(self._matrices(features), len(self.sources)):
            entries = _merged(entries, self._matrix_entries(bag, features.vectors[at]))
        return entries

    def _matrix_entries(self, bag: int, matrix: sparse.csr_array) -> Entries:
        start, stop = self.starts[bag : bag + 2]
        columns = self.values[start:stop, 0]
        places = np.searchsorted(columns, matrix.indices)
        is_found = places < len(columns)
        is_found[is_found] = columns[places[is_found]] == matrix.indices[is_found]
        starts = np.append(0, np.cumsum(is_found))[matrix.indptr]
        return Entries(starts, (start + places)[is_found], normalize(matrix).data[is_found])

    def term_keys(self, layout: Features, column: str, positions: Positions) -> Positions:
        """Give the keys of some terms of a text, from their positions in its vocabulary."""
        is_of_text = np.array([names == [column] for names in self.columns(layout)], bool)
        return np.flatnonzero(is_of_text[self.bag_of_key] & np.isin(self.values[:, 0], positions))

    def without(self, keys: Positions) -> "Bags":
        """Give a copy without some keys, which are ascending."""
        starts = self.starts - np.searchsorted(keys, self.starts)
        return Bags(self.sources, starts, np.delete(self.values, keys, axis=0))


NO_BAGS = Bags(
    np.empty((0, _MAX_CROSSED), np.intp), np.zeros(1, np.intp), np.empty((0, _MAX_CROSSED))
)


def _merged(first: Entries, second: Entries) -> Entries:
    """Give each row its entries in `first`, and then those in `second`."""
    at = np.repeat(first.starts[1:], np.diff(second.starts))
    return Entries(
        first.starts + second.starts,
        np.insert(first.keys, at, second.keys),
        np.insert(first.weights, at, second.weights),
    )


def _numbered(values: NDArray[np.generic]) -> Positions:
    """Replace each value by its rank among the distinct ones."""
    return np.unique(values, return_inverse=True)[1]


def _crossed(first: Positions, second: Positions) -> Positions:
    """Number the pairs of two numberings, in ascending order. Some numbers may go unused."""
    pairs = first * (second.max() + 1) + second
    return pairs if pairs.max() < 4 * len(pairs) else _numbered(pairs)


def _others_means(keys: Positions, residuals: Floats) -> Floats:
    """Give the shrunk mean residual of the other rows that have each row's key, by target."""
    counts = np.bincount(keys)[keys] - 1 + _PRIOR_ROWS
    return np.array([np.bincount(keys, own)[keys] - own for own in residuals]) / counts


def _explained(keys: Positions, residuals: Floats) -> float:
    """Give the sum of squares that `_others_means` explains of (target, row) residuals."""
    means = _others_means(keys, residuals)
    return max(float(np.vdot(means, residuals)), 0) ** 2 / (float(np.vdot(means, means)) or 1.0)


def find_crosses(sample: Features, targets: Floats32, residuals: Floats32) -> list[tuple[int, ...]]:
    """Choose the crosses that best predict an additive model's residuals, by forward selection.

    A candidate is a number, a pair of discrete columns, or a chosen pair with a third. The result
    has their positions in `_cells`.
    """
    n_numbers = sample.numbers.shape[1]
    keys: dict[tuple[int, ...], Positions] = {
        (at,): _numbered(values) for at, values in enumerate(_cells(sample).T)
    }
    sizes = [int(own.max()) + 1 for own in keys.values()]
    discrete = [
        at
        for at, size in enumerate(sizes)
        if size > 1 and (at >= n_numbers or size <= _MAX_CROSSED_VALUES)
    ]
    if len(discrete) > _MAX_CROSSED_COLUMNS:  # Keep those that matter most on their own.
        centered = (targets - targets.mean(axis=0))[:, :_MAX_TARGETS].T.astype(np.float64)
        discrete.sort(key=lambda at: -_explained(keys[at,], centered))
        discrete = sorted(discrete[:_MAX_CROSSED_COLUMNS])
    left = np.ascontiguousarray(residuals[:, :_MAX_TARGETS].T, np.float64)
    left -= left.mean(axis=1, keepdims=True)

    def keys_of(cross: tuple[int, ...]) -> Positions:
        return keys[cross] if cross in keys else _crossed(keys[cross[:-1]], keys[cross[-1:]])

    candidates: list[tuple[int, ...]] = [(at,) for at in range(n_numbers) if sizes[at] > 2]
    candidates += combinations(discrete, 2)
    chosen: list[tuple[int, ...]] = []
    while len(chosen) < _MAX_CROSSES:
        needed = np.vdot(left, left) * max(_MIN_SQUARED_Z / sample.n_rows, _MIN_EXPLAINED)
        gains = {cross: _explained(keys_of(cross), left) for cross in candidates}
        candidates = sorted((one for one in gains if gains[one] > needed), key=gains.__getitem__)
        if not candidates:
            break
        best = candidates.pop()
        chosen.append(best)
        own = keys[best] = keys_of(best)
        counts = np.bincount(own)[own] + 1
        left -= np.array([np.bincount(own, one)[own] for one in left]) / counts
        if len(best) == 2:
            candidates += [(*best, at) for at in discrete if at not in best]
    return chosen


def fit_bags(features: Features, crosses: list[tuple[int, ...]]) -> Bags:
    """List the keys of the categories, of some crosses and of the sparse matrices."""
    n_numbers = features.numbers.shape[1]
    columns = [*features.numbers.T, *features.codes.T]
    sources, all_values = [], []
    for cross in [*((at,) for at in range(n_numbers, len(columns))), *crosses]:
        keys = np.zeros(features.n_rows, np.intp)
        for at in cross:
            keys = _crossed(keys, _numbered(columns[at]))
        _, rows, counts = np.unique(keys, return_index=True, return_counts=True)
        rows = rows[counts >= _MIN_KEY_ROWS]
        if len(counts) > 1 and len(rows):
            sources.append([*cross, *[-1] * (_MAX_CROSSED - len(cross))])
            all_values.append(np.column_stack([columns[at][rows] for at in cross]))
    for at in _sparse_columns(features):
        used, counts = np.unique(features.vectors[at].indices, return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:_MAX_SPARSE_KEYS]
        all_values.append(np.sort(used[commonest[counts[commonest] >= _MIN_KEY_ROWS]])[:, None])
    padded = [np.pad(one, ((0, 0), (0, _MAX_CROSSED - one.shape[1]))) for one in all_values]
    return Bags(
        np.array(sources, np.intp).reshape(-1, _MAX_CROSSED),
        np.cumsum([0, *map(len, padded)]),
        np.concatenate([NO_BAGS.values, *padded]),
    )
