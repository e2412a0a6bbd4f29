"""An embedding that mixes the columns, by small neural networks.

A network reads a row as *channels*. Each number looks up a few in a table of its own, by
interpolating between knots: these are the piecewise-linear embeddings of Gorishniy et al. (2022).
Each bag of levels or words (see `bags.py`) gives a few more. The network maps all the channels to
coordinates, as the sum of a linear map and of one hidden layer of rectified linear units. The
whole is close to ModernNCA (Ye et al., 2025).

There is a network for each fold of the rows, which has not seen that fold. The embedding joins
their coordinates and keeps the principal axes, so their errors average out as in bagging.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Floats32, Ids, Positions, read_only
from nearkin._utils.threads import blocks, cached_property
from nearkin.auto.metric.bags import BAG_LANES, NO_BAGS, Bags, Entries
from nearkin.auto.metric.basis import PiecewiseLinearBasis
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import filled, maximum, minimum
from nearkin.simd.loads import load, store
from nearkin.storage.objects import stored
from nearkin.tables.schema import Features

N_COORDINATES = 32  # Part of the model file format: it is among the shapes of the stored arrays.

_MAX_TIME_SPANS = 1e4  # It keeps an absurd date within what float32 can tell apart.
_DISPERSION_ROWS = 500  # Few, because each is embedded again for every column.
_BLOCK_VALUES = 1 << 18  # Rows times channels. It bounds the memory of `transform`.


@inlined
def locate(position: float, n_slots: int) -> tuple[int, np.float32]:
    """Split a position in a table into a slot, and the share of the way to the next one."""
    inside = minimum(maximum(position, 0.0), n_slots - 1.0)
    slot = minimum(np.int64(inside), n_slots - 2)
    return slot, np.float32(inside - slot)


@inlined
def fill_channels(
    positions: Floats,
    entries: Entries,
    bag_of_key: Positions,
    row: int,
    tables: Floats32,
    vectors: Floats32,
    channels: Floats32,
) -> None:
    """Give one row's channels in one network: those of the tables, of the bags, and a 1."""
    n_tables, n_slots, width = tables.shape
    for own in range(n_tables):
        slot, share = locate(positions[row, own], n_slots)
        for channel in range(width):
            low, high = tables[own, slot, channel], tables[own, slot + 1, channel]
            channels[own * width + channel] = low + share * (high - low)
    for at in range(n_tables * width, len(channels)):
        channels[at] = 0.0
    for entry in range(entries.starts[row], entries.starts[row + 1]):
        weight = entries.weights[entry]
        if weight:
            key = entries.keys[entry]
            first = n_tables * width + bag_of_key[key] * vectors.shape[1]
            for part in range(0, vectors.shape[1], BAG_LANES):
                added = load(vectors, key * vectors.shape[1] + part, BAG_LANES) * weight
                store(channels, first + part, load(channels, first + part, BAG_LANES) + added)
    channels[len(channels) - 1] = 1.0


@kernel
def _fill_all_channels(
    positions: Floats,
    entries: Entries,
    bag_of_key: Positions,
    tables: Floats32,
    vectors: Floats32,
    channels: Floats32,
) -> None:
    for network in range(channels.shape[0]):
        for row in range(channels.shape[1]):
            own = channels[network, row]
            fill_channels(
                positions, entries, bag_of_key, row, tables[network], vectors[network], own
            )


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
    channels: Floats32,
    first_layers: Floats32,
    second_layers: Floats32,
    projection: Floats32,
    hidden: Floats32,
    joined: Floats32,
    points: Floats32,
) -> None:
    n_hidden = second_layers.shape[1]
    for network in range(channels.shape[0]):
        for row in range(channels.shape[1]):
            _multiply(channels[network, row], first_layers[network], hidden, 0)
            for unit in range(n_hidden):
                hidden[unit] = maximum(hidden[unit], np.float32(0))
            at = row * joined.shape[1] + network * N_COORDINATES
            _multiply(hidden, second_layers[network], joined, at)
            linear = load(hidden, n_hidden, N_COORDINATES)
            store(joined, at, load(joined, at, N_COORDINATES) + linear)
    for row in range(channels.shape[1]):
        _multiply(joined[row], projection, points, row * N_COORDINATES)


def table_positions(numbers: Floats, knots: list[Floats]) -> Floats:
    """Give where each row lies in the table of each number."""
    positions = np.empty(numbers.shape)
    slots = np.arange(float(max(map(len, knots), default=0)))
    for number, (values, own) in enumerate(zip(numbers.T, knots, strict=True)):
        positions[:, number] = np.interp(values, own, slots[: len(own)])
    return positions


@stored
@dataclass(frozen=True, eq=False)
class Networks:
    """The weights of some networks, which are along the first axis."""

    # (network, table, slot, channel). In files of format 2 there are no bags. The categories then
    # have tables, after the numbers, whose first slot is for every level that has no other.
    tables: Floats32
    # From the channels, to the hidden units and then straight to the coordinates.
    first_layers: Floats32
    second_layers: Floats32  # From the hidden units to the coordinates.
    projection: Floats32  # From the coordinates of all the networks to those of the embedding.
    vectors: Floats32 | None = None  # (network, key, channel)
    stored_bags: Bags | None = None  # Which have those keys.

    def __post_init__(self) -> None:
        """Refuse shapes that would take the kernels out of bounds, as a damaged file's may."""
        names = ["tables", "first_layers", "second_layers", "projection"]
        for name in names if self.vectors is None else [*names, "vectors"]:
            values = np.array(getattr(self, name), np.float32, order="C")
            object.__setattr__(self, name, read_only(values))  # The class is frozen.
        n_networks, n_tables, n_slots, table_width = self.tables.shape
        _, n_hidden, _ = self.second_layers.shape
        n_keys = len(self.bags.values) if isinstance(self.bags, Bags) else None
        if not (
            n_networks > 0
            and n_slots >= 2
            and n_hidden % N_COORDINATES == 0
            and self._vectors.shape[:-1] == (n_networks, n_keys)
            and self.bag_width % BAG_LANES == 0
            and self.first_layers.shape
            == (
                n_networks,
                n_tables * table_width + self.bags.n_bags * self.bag_width + 1,
                n_hidden + N_COORDINATES,
            )
            and self.second_layers.shape == (n_networks, n_hidden, N_COORDINATES)
            and self.projection.shape == (n_networks * N_COORDINATES, N_COORDINATES)
        ):
            raise ValueError("The layers of the stored networks do not fit together.")

    @property
    def bags(self) -> Bags:
        """The bags, of which there may be none."""
        return NO_BAGS if self.stored_bags is None else self.stored_bags

    @cached_property
    def _vectors(self) -> Floats32:
        no_vectors = read_only(np.empty((len(self.tables), 0, 0), np.float32))
        return no_vectors if self.vectors is None else self.vectors

    @property
    def bag_width(self) -> int:
        """The number of channels of each bag."""
        return int(self._vectors.shape[2])

    def without_keys(self, keys: Positions) -> "Networks":
        """Give a copy without some ascending keys, and without their vectors."""
        vectors, bags = np.delete(self._vectors, keys, axis=1), self.bags.without(keys)
        return replace(self, vectors=vectors, stored_bags=bags)

    def channels(self, positions: Floats, entries: Entries) -> Floats32:
        """Give what the networks read of some rows, as (network, row, channel)."""
        n_networks, n_channels, _ = self.first_layers.shape
        if positions.shape[1] != self.tables.shape[1]:
            raise ValueError("The stored networks do not fit the stored columns.")
        channels = np.empty((n_networks, len(positions), n_channels), np.float32)
        of_rows = np.ascontiguousarray(positions), entries, self.bags.bag_of_key
        _fill_all_channels(*of_rows, self.tables, self._vectors, channels)
        return channels

    def embed(self, channels: Floats32) -> Floats32:
        """Give the coordinates of rows, from their `channels`."""
        hidden = np.empty(self.first_layers.shape[2], np.float32)
        joined = np.empty((channels.shape[1], len(self.projection)), np.float32)
        points = np.empty((channels.shape[1], N_COORDINATES), np.float32)
        layers = self.first_layers, self.second_layers, self.projection
        _embed(channels, *layers, hidden, joined, points)
        return points

    def shifts(self, products: Floats32, channels: Positions, changes: Floats32) -> Floats32:
        """Give how far rows move if a few of their channels change, as (row, coordinate).

        `products` are the results of the first layers before the change.
        """
        added = changes @ self.first_layers[:, channels]
        before = products[:, :, :-N_COORDINATES]
        of_hidden = np.maximum(before + added[:, :, :-N_COORDINATES], 0) - np.maximum(before, 0)
        by_network = of_hidden @ self.second_layers + added[:, :, -N_COORDINATES:]
        return np.asarray(np.hstack(list(by_network)) @ self.projection)

    def only(self, network: int) -> "Networks":
        """Give one network, in its own coordinates."""
        own = slice(network, network + 1)
        layers = self.tables[own], self.first_layers[own], self.second_layers[own]
        identity = np.eye(N_COORDINATES, dtype=np.float32)
        return Networks(*layers, identity, self._vectors[own], self.bags)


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

    @property
    def _has_category_tables(self) -> bool:
        return self.networks.tables.shape[1] > len(self.knots)

    def without_fold(self, fold: int) -> "NetworkEmbedding":
        """Give the embedding of the one network that has not seen a fold's rows."""
        return self._replace(networks=self.networks.only(fold))

    def folds_of(self, ids: Ids) -> Positions:
        """Give the entry of `folds` for each id. It is -1 for a row that came after `fit`."""
        return np.append(self.folds, -1)[np.minimum(ids, len(self.folds))].astype(np.intp)

    def without_keys(self, layout: Features, column: str, codes: Positions) -> "NetworkEmbedding":
        """Erase what was learned of some terms, or in a file of format 2 of some levels."""
        networks, category_names = self.networks, layout.sources[1]
        if column not in category_names:
            networks = networks.without_keys(networks.bags.term_keys(layout, column, codes))
        elif self._has_category_tables:
            tables, table = networks.tables.copy(), len(self.knots) + category_names.index(column)
            tables[:, table, codes[codes < tables.shape[2] - 1] + 1] = 0
            networks = replace(networks, tables=tables)
        return self._replace(networks=networks)

    def _channels(self, features: Features) -> Floats32:
        positions = table_positions(features.numbers, self.knots)
        if self._has_category_tables:
            has_slot = features.codes < self.networks.tables.shape[2] - 1
            positions = np.hstack([positions, np.where(has_slot, features.codes + 1, 0)])
        return self.networks.channels(positions, self.networks.bags.entries(features))

    def _embed(self, channels: Floats32) -> Floats32:
        return self.networks.embed(channels)[:, : self.n_coordinates]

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
        block_rows = max(256, _BLOCK_VALUES // self.networks.first_layers.shape[1])
        if features.n_rows > block_rows:
            by_block = (features.take(block) for block in blocks(features.n_rows, block_rows))
            return np.concatenate(list(map(self.transform, by_block)))
        others = (part for _, part in self._own_coordinates(features))
        return np.hstack([self._embed(self._channels(features)), *others])

    def _channels_by_column(self, layout: Features) -> tuple[dict[str, list[int]], set[str]]:
        """Give the channels that depend on each column, and the columns that are in a cross."""
        networks = self.networks
        _, n_tables, _, table_width = networks.tables.shape
        table_names = [*layout.sources[0], *layout.sources[1]][:n_tables]
        of_bags = networks.bags.columns(layout)
        names_by_channel = [[name] for name in table_names for _ in range(table_width)]
        names_by_channel += [names for names in of_bags for _ in range(networks.bag_width)]
        channels = defaultdict(list)
        for channel, names in enumerate(names_by_channel):
            for name in dict.fromkeys(names):
                channels[name].append(channel)
        return channels, {name for names in of_bags if len(names) > 1 for name in names}

    def squared_differences(self, queries: Features, rows: Features) -> dict[str, Floats]:
        """Divide the squared distance between each row and its query among the columns.

        `queries` has a row for each of `rows`, or one for all. A column's part is in proportion to
        how far the row would move if it took the query's cell in only that column. So a column in
        which the two agree gets none.
        """
        queries = queries.take(np.arange(rows.n_rows) % queries.n_rows)
        of_queries, of_rows = self._channels(queries), self._channels(rows)
        products = of_rows @ self.networks.first_layers
        channels, crossed = self._channels_by_column(rows)
        moves = {}
        for name, own in channels.items():
            taken = of_queries
            if name in crossed:
                taken = self._channels(rows.with_cells(queries, {name: np.ones(rows.n_rows, bool)}))
            shifts = self.networks.shifts(
                products, np.array(own), taken[:, :, own] - of_rows[:, :, own]
            )
            moves[name] = np.square(shifts[:, : self.n_coordinates], dtype=float).sum(axis=1)
        total: Any = sum(moves.values())
        squares = np.square(self._embed(of_queries) - self._embed(of_rows), dtype=float).sum(axis=1)
        scale = squares / np.maximum(total, 1e-300)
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
