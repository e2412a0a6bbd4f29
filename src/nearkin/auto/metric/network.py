"""An embedding that mixes the columns, by small neural networks.

Each number and each category is an *input*. It looks up a few *channels* in a table of its own, a
number by interpolating between knots. A network maps all the channels to coordinates, as the sum
of a linear map and of one hidden layer of rectified linear units. The inputs are the piecewise-
linear embeddings of Gorishniy et al. (2022), and the whole is close to ModernNCA (Ye et al., 2025).

There is a network for each fold of the rows, which has not seen that fold. The embedding joins
their coordinates and keeps the principal axes, so their errors average out as in bagging.
"""

from collections import defaultdict
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Floats32, Ids, Positions, read_only
from nearkin.auto.metric.basis import PiecewiseLinearBasis
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import filled, maximum, minimum
from nearkin.simd.loads import load, store
from nearkin.storage.objects import stored
from nearkin.tables.schema import Features

# Part of the model file format: these are among the shapes of the stored arrays.
N_CHANNELS = 3
N_COORDINATES = 32

_MAX_TIME_SPANS = 1e4  # It keeps an absurd date within what float32 can tell apart.
_DISPERSION_ROWS = 500  # Few, because each is embedded again for every column.


@inlined
def locate(position: float, n_slots: int) -> tuple[int, np.float32]:
    """Split a position in a table into a slot, and the share of the way to the next one."""
    inside = minimum(maximum(position, 0.0), n_slots - 1.0)
    slot = minimum(np.int64(inside), n_slots - 2)
    return slot, np.float32(inside - slot)


@inlined
def look_up(positions: Floats, tables: Floats32, channels: Floats32) -> None:
    """Give one row's channels, from tables of (input, slot, channel)."""
    for own in range(tables.shape[0]):
        slot, share = locate(positions[own], tables.shape[1])
        for channel in range(N_CHANNELS):
            low, high = tables[own, slot, channel], tables[own, slot + 1, channel]
            channels[own * N_CHANNELS + channel] = low + share * (high - low)


@inlined
def _multiply(values: Floats32, matrix: Floats32, products: Floats32, at: int) -> None:
    """Store ``values @ matrix``. Unlike BLAS, this gives a row the same bits in any batch."""
    height, width = matrix.shape
    for first in range(0, width, N_COORDINATES):
        totals = filled(np.float32(0), 1, N_COORDINATES)
        for row in range(height):
            totals = totals + load(matrix, row * width + first, N_COORDINATES) * values[row]
        store(products, at + first, totals)


@kernel
def _embed(
    positions: Floats,
    tables: Floats32,
    first_layers: Floats32,
    second_layers: Floats32,
    projection: Floats32,
    scratch: Floats32,
    points: Floats32,
) -> None:
    channels, hidden, joined = scratch[0], scratch[1], scratch[2]
    n_hidden = second_layers.shape[1]
    channels[first_layers.shape[1] - 1] = 1.0
    for row in range(positions.shape[0]):
        for network in range(tables.shape[0]):
            look_up(positions[row], tables[network], channels)
            _multiply(channels, first_layers[network], hidden, 0)
            for unit in range(n_hidden):
                hidden[unit] = maximum(hidden[unit], np.float32(0))
            at = network * N_COORDINATES
            _multiply(hidden, second_layers[network], joined, at)
            linear = load(hidden, n_hidden, N_COORDINATES)
            store(joined, at, load(joined, at, N_COORDINATES) + linear)
        _multiply(joined, projection, points, row * N_COORDINATES)


def table_positions(features: Features, knots: list[Floats], n_slots: int) -> Floats:
    """Give where each row lies in the table of each number and then of each category.

    A category's first slot is for unseen levels, and for those that its table has no slot for.
    """
    positions = np.empty((features.n_rows, len(knots) + len(features.n_levels)))
    slots = np.arange(float(n_slots))
    for number, (values, own) in enumerate(zip(features.numbers.T, knots, strict=True)):
        positions[:, number] = np.interp(values, own, slots[: len(own)])
    positions[:, len(knots) :] = np.where(features.codes < n_slots - 1, features.codes + 1, 0)
    return positions


@stored
@dataclass(frozen=True, eq=False)
class Networks:
    """The weights of some networks, which are along the first axis."""

    tables: Floats32  # (network, input, slot, channel)
    # From the channels and a constant 1, to the hidden units and then straight to the coordinates.
    first_layers: Floats32
    second_layers: Floats32  # From the hidden units to the coordinates.
    projection: Floats32  # From the coordinates of all the networks to those of the embedding.

    def __post_init__(self) -> None:
        """Refuse shapes that would take the kernel out of bounds, as a damaged file's may."""
        for field in fields(self):
            values = np.array(getattr(self, field.name), np.float32, order="C")
            object.__setattr__(self, field.name, read_only(values))  # The class is frozen.
        n_networks, n_inputs, n_slots, n_channels = self.tables.shape
        _, n_hidden, _ = self.second_layers.shape
        if not (
            n_networks > 0
            and n_slots >= 2
            and n_channels == N_CHANNELS
            and n_hidden % N_COORDINATES == 0
            and self.first_layers.shape
            == (n_networks, n_inputs * N_CHANNELS + 1, n_hidden + N_COORDINATES)
            and self.second_layers.shape == (n_networks, n_hidden, N_COORDINATES)
            and self.projection.shape == (n_networks * N_COORDINATES, N_COORDINATES)
        ):
            raise ValueError("The layers of the stored networks do not fit together.")

    def embed(self, positions: Floats) -> Floats32:
        """Give the coordinates of rows, from their `table_positions`."""
        if positions.shape[1] != self.tables.shape[1]:
            raise ValueError("The stored networks do not fit the stored columns.")
        scratch = np.empty((3, max(*self.first_layers.shape, len(self.projection))), np.float32)
        points = np.empty((len(positions), N_COORDINATES), np.float32)
        layers = self.tables, self.first_layers, self.second_layers, self.projection
        _embed(np.ascontiguousarray(positions), *layers, scratch, points)
        return points

    def only(self, network: int) -> "Networks":
        """Give one network, in its own coordinates."""
        own = slice(network, network + 1)
        layers = self.tables[own], self.first_layers[own], self.second_layers[own]
        return Networks(*layers, np.eye(N_COORDINATES, dtype=np.float32))


@stored
class NetworkEmbedding(NamedTuple):
    """An embedding whose coordinates are the leading principal components of some `Networks`."""

    basis: PiecewiseLinearBasis  # Only used to tell which numbers are beyond the fitted range.
    knots: list[Floats]  # Of each number.
    networks: Networks
    n_coordinates: int
    # For each id of `fit`, the network that has not seen its row; -1 if none has.
    folds: NDArray[np.int8]
    # A network treats all times beyond its last knot alike. So the distance beyond the knots is one
    # more coordinate, which grows by `time_scale` for each length of the fitted period.
    time_number: int | None = None
    time_scale: float = 0.0
    offset_scale: float = 0.0  # As in `LearnedEmbedding`.

    @property
    def metric(self) -> str:
        """The metric that the coordinates are searched with."""
        return "euclidean"

    @property
    def scaling(self) -> str:
        """What `models_` calls this embedding."""
        return "network"

    @property
    def has_trend(self) -> bool:
        """Whether the trend is among the coordinates."""
        return False

    def without_fold(self, fold: int) -> "NetworkEmbedding":
        """Give the embedding of the one network that has not seen a fold's rows."""
        return self._replace(networks=self.networks.only(fold))

    def folds_of(self, ids: Ids) -> Positions:
        """Give the entry of `folds` for each id. It is -1 for a row that came after `fit`."""
        return np.append(self.folds, -1)[np.minimum(ids, len(self.folds))].astype(np.intp)

    def without_levels(self, category: int, codes: Positions) -> "NetworkEmbedding":
        """Erase what was learned of some levels, which are then like unseen ones."""
        tables = self.networks.tables.copy()
        tables[:, len(self.knots) + category, codes[codes < tables.shape[2] - 1] + 1] = 0
        return self._replace(networks=replace(self.networks, tables=tables))

    def _positions(self, features: Features) -> Floats:
        return table_positions(features, self.knots, self.networks.tables.shape[2])

    def _embed(self, positions: Floats) -> Floats32:
        return self.networks.embed(positions)[:, : self.n_coordinates]

    def _own_coordinates(self, features: Features) -> list[tuple[str, Floats32]]:
        """Give the coordinates that follow those of the networks, each with its one column."""
        result = [(name, one * self.offset_scale) for name, one in features.offsets.items()]
        if self.time_number is None:
            return result
        times, knots = features.numbers[:, self.time_number, None], self.knots[self.time_number]
        with np.errstate(over="ignore"):
            spans = (times - times.clip(knots[0], knots[-1])) / (knots[-1] - knots[0] or 1.0)
        beyond = spans.clip(-_MAX_TIME_SPANS, _MAX_TIME_SPANS) * self.time_scale
        return [(features.sources[0][self.time_number], beyond.astype(np.float32)), *result]

    def transform(self, features: Features) -> Floats32:
        """Give the coordinates, as (row, coordinate)."""
        others = (part for _, part in self._own_coordinates(features))
        return np.hstack([self._embed(self._positions(features)), *others])

    def squared_differences(self, queries: Features, rows: Features) -> dict[str, Floats]:
        """Divide the squared distance between each row and its query among the columns.

        `queries` has a row for each of `rows`, or one for all. A column's part is in proportion to
        how far the row would move if it took the query's cell in only that column. So a column in
        which the two agree gets none.
        """
        of_queries, of_rows = self._positions(queries), self._positions(rows)
        points = self._embed(of_rows).astype(np.float64)
        names = np.array([*rows.sources[0], *rows.sources[1]], object)
        moves = {}
        for name in dict.fromkeys(names):
            moved = self._embed(np.where(names == name, of_queries, of_rows))
            moves[name] = np.square(moved - points).sum(axis=1)
        total: Any = sum(moves.values())
        scale = np.square(self._embed(of_queries) - points).sum(axis=1) / np.maximum(total, 1e-300)
        result: dict[str, Any] = defaultdict(float, {name: moves[name] * scale for name in moves})
        pairs = zip(self._own_coordinates(queries), self._own_coordinates(rows), strict=True)
        for (name, of_query), (_, of_row) in pairs:
            result[name] = result[name] + np.square(of_row - of_query, dtype=float).sum(axis=1)
        return result

    def column_dispersions(self, features: Features) -> dict[str, float]:
        """Give how much each column adds to the distances among shuffled rows, in any one unit."""
        rows = features.take(slice(_DISPERSION_ROWS))
        others = rows.take(np.roll(np.arange(rows.n_rows), 1))
        return {
            name: float(one.mean()) for name, one in self.squared_differences(others, rows).items()
        }
