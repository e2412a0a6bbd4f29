"""Training the networks of a `NetworkEmbedding`, by minibatch AdamW on the loss in `loss.py`.

Each row of a minibatch is predicted from the others in it. The networks train side by side, and
stop together when their mean loss on their own folds stops falling.
"""

from operator import methodcaller
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats, Floats32, Positions
from nearkin._utils.progress import report
from nearkin._utils.threads import map_each
from nearkin.auto.metric.adam import Adam, AdamSettings
from nearkin.auto.metric.bags import Bags, Entries, find_crosses, fit_bags
from nearkin.auto.metric.basis import PiecewiseLinearBasis, fit_knots
from nearkin.auto.metric.key_vectors import KeyVectors
from nearkin.auto.metric.loss import REFERENCE_TILE, RowBatch, held_out_loss, loss_gradient
from nearkin.auto.metric.network import (
    N_COORDINATES,
    NetworkEmbedding,
    Networks,
    fill_channels,
    locate,
    table_positions,
)
from nearkin.auto.tuning.folds import CVPlan, TuningData
from nearkin.simd.compiler import kernel
from nearkin.tables.schema import Features

_PROGRESS_LABEL = "Learning how the columns combine"

_MIN_ROWS = 600  # Three quarters of these fill a minibatch. Smaller tables get no networks.
_MAX_INPUTS = 2000  # The time of a step grows with the numbers and categories.
_TABLE_WIDTH = 3  # In channels.
_MAX_WIDE_TABLES = 200  # With more numbers, each has one channel.
_BAG_WIDTH = 4
_SPARSE_BAG_WIDTH = 16  # A text says more than a level does.
_N_HIDDEN = 128

_BATCH_ROWS = 256
_MULTICLASS_BATCH_ROWS = 384  # A row needs others of its class in its batch.
# Up to so many rows, training takes at most so many steps. Beyond, the steps grow as a power of
# the rows, since a larger table needs fewer epochs.
_BASE_ROWS, _BASE_STEPS, _STEPS_EXPONENT = 15_000, 1300, 0.5
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.05  # Beyond `_BASE_STEPS`, it and `_AVERAGING_RATE` fall as the steps grow.
_WARM_UP_STEPS = 20
_COOL_DOWN_SHARE = 0.5  # The learning rates fall linearly over this share of the last steps.
_ADAM = AdamSettings(0.9, 0.98, epsilon=1e-7, is_epsilon_uncorrected=True, gradient_offset=1e-15)
_AVERAGING_RATE = 0.025  # The result is an exponential moving average of the parameters.
_GATE_PENALTY = 20.0  # A lasso penalty against the summed loss, which switches useless inputs off.
_JUMP_PENALTY = 1.0  # The same for the jumps in the tables, which keeps thresholds sharp.
_PROBABILITY_OFFSET = 0.005
_TABLE_SCALE = 1.2  # Of the jumps. It lets a threshold become a step within a few epochs.
_INITIAL_JUMP = 0.125  # The jumps start at random, with this standard deviation.
_USUAL_SLOTS = 13  # A table with more takes smaller jumps, so that it starts no rougher.
_INITIAL_SCALE = 2.0  # It sets how far apart typical rows are.
_SOFT_CLIP = 3.0  # The bound on a standard score.

# A *round* is the steps between two checks of the held-out loss. Later rounds are longer.
_MIN_ROUND_STEPS = 20
_MIN_ROUNDS = 10
_PATIENCE = 3  # Training stops after so many rounds without progress.
_MIN_PROGRESS = 0.999  # A round must bring the loss down to this share, to count as progress.
# A check measures all pairs of these, so they bound its time.
_MAX_CHECKED_QUERIES = 1024
_MAX_CHECKED_REFERENCES = 1024

_FEW_COORDINATES = 16  # Fewer coordinates search faster. They serve if they hold `_MIN_VARIANCE`.
_MIN_VARIANCE = 0.985  # A share of the total.
_MAX_AXES_ROWS = 4096  # The principal axes are estimated from a sample of this size.


class Inputs(NamedTuple):
    """The rows to learn from.

    A number's table is its `initial` one, plus the centred running sum of the learned jumps between
    its slots, all times ``exp(gate)``.
    """

    positions: Floats
    entries: Entries
    bags: Bags
    bag_width: int
    initial: Floats32  # (table, slot, channel): a number's standard score, and its rank.
    jump_scales: Floats32  # (table, slot, 1). It is 0 for the first slot, and beyond the last.
    frequencies: Floats32  # (table, 1, slot): the share of the rows at each slot.
    targets: Floats32
    sample_weight: Floats32
    clusters: Positions
    is_regression: bool

    @property
    def bag_channels(self) -> slice:
        """Where the channels of the bags lie among all the channels."""
        return slice(len(self.initial) * self.initial.shape[2], -1)


@kernel
def _fill_batch(
    positions: Floats,
    entries: Entries,
    bag_of_key: Positions,
    rows: Positions,
    tables: Floats32,
    vectors: Floats32,
    channels: Floats32,
) -> None:
    for at in range(len(rows)):
        fill_channels(positions, entries, bag_of_key, rows[at], tables, vectors, channels[at])


@kernel
def _tables_backward(
    positions: Floats, rows: Positions, of_channels: Floats32, of_tables: Floats32
) -> None:
    n_tables, n_slots, width = of_tables.shape
    for at in range(len(rows)):
        for own in range(n_tables):
            slot, share = locate(positions[rows[at], own], n_slots)
            for channel in range(width):
                derivative = of_channels[at, own * width + channel]
                of_tables[own, slot, channel] += derivative - share * derivative
                of_tables[own, slot + 1, channel] += share * derivative


def _table_layouts(sample: Floats, knots: list[Floats]) -> tuple[Floats32, Floats32, Floats32]:
    """Give the `initial`, `jump_scales` and `frequencies` of `Inputs`, from a sample of numbers."""
    n_slots = max([2, *map(len, knots)])
    width = _TABLE_WIDTH if len(knots) <= _MAX_WIDE_TABLES else 1
    initial = np.zeros((len(knots), n_slots, width), np.float32)
    jump_scales = np.zeros((len(knots), n_slots, 1), np.float32)
    frequencies = np.zeros((len(knots), 1, n_slots), np.float32)
    for at, (numbers, own) in enumerate(zip(sample.T, knots, strict=True)):
        if (size := len(own)) < 2:
            continue
        slots = np.searchsorted(own, numbers).clip(0, size - 1)
        shares = frequencies[at, 0, :size] = np.bincount(slots, minlength=size) / len(slots)
        jump_scales[at, 1:size] = _TABLE_SCALE * min(1, _USUAL_SLOTS / size) ** 0.5
        channels = _scores_and_ranks(numbers, own)[:, :width]
        initial[at, :size, :2] = channels - shares @ channels
    return initial, jump_scales, frequencies


def _scores_and_ranks(numbers: Floats, knots: Floats) -> Floats:
    """Give each knot's softly clipped standard score, and its rank at the same scale."""
    ordered = np.sort(numbers)
    ranks = np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")
    magnitude = np.abs(knots).max()  # Dividing by it keeps the variance from overflowing.
    scaled = ordered / magnitude
    scores = (knots / magnitude - scaled.mean()) / (scaled.std() or 1.0)
    clipped = scores / np.hypot(1, scores / _SOFT_CLIP)
    return np.column_stack([clipped, ranks * (np.sqrt(3) / len(numbers))])


class Parameters(NamedTuple):
    """One network's parameters, or their gradient. The layers are as in `Networks`."""

    jumps: Floats32
    gates: Floats32
    first_layer: Floats32
    second_layer: Floats32
    vectors: Floats32  # In a gradient, it is that in the rows' `bag_channels`.

    def tables(self, inputs: Inputs) -> Floats32:
        """Give the table of each number."""
        sums = np.cumsum(self.jumps * inputs.jump_scales, axis=1)
        return (inputs.initial + sums - inputs.frequencies @ sums) * np.exp(self.gates)


class _ForwardPass(NamedTuple):
    """The activations of a network for some rows, which `backward` needs."""

    channels: Floats32
    hidden: Floats32
    batch: RowBatch


def forward(
    inputs: Inputs,
    parameters: Parameters,
    tables: Floats32,
    rows: Positions,
    noise: Floats32 | None = None,
) -> _ForwardPass:
    """Embed some of the rows, with any `noise` added to the channels of their bags."""
    channels = np.empty((len(rows), len(parameters.first_layer)), np.float32)
    of_rows = inputs.positions, inputs.entries, inputs.bags.bag_of_key, rows
    _fill_batch(*of_rows, tables, parameters.vectors, channels)
    if noise is not None:
        channels[:, inputs.bag_channels] += noise
    products = parameters.first_layer.T @ channels.T
    hidden = np.maximum(products[:-N_COORDINATES], 0)
    coordinates = parameters.second_layer.T @ hidden + products[-N_COORDINATES:]
    no_codes = np.empty((0, len(rows)), np.float32)
    others = inputs.targets[rows], inputs.sample_weight[rows], inputs.clusters[rows]
    return _ForwardPass(channels, hidden, RowBatch(coordinates, no_codes, *others))


def backward(
    inputs: Inputs,
    parameters: Parameters,
    tables: Floats32,
    rows: Positions,
    found: _ForwardPass,
    of_coordinates: Floats32,
) -> Parameters:
    """Back-propagate a gradient from the (coordinate, row) of a pass to the parameters."""
    of_hidden = parameters.second_layer @ of_coordinates
    of_hidden *= found.hidden > 0
    of_products = np.concatenate([of_hidden, of_coordinates]).T
    of_channels = of_products @ parameters.first_layer.T
    of_tables = np.zeros_like(tables)
    _tables_backward(inputs.positions, rows, of_channels, of_tables)
    of_sums = of_tables - inputs.frequencies.transpose(0, 2, 1) * of_tables.sum(1, keepdims=True)
    from_last = np.cumsum(of_sums[:, ::-1], axis=1)[:, ::-1]
    return Parameters(
        from_last * (inputs.jump_scales * np.exp(parameters.gates)),
        (of_tables * tables).sum(axis=(1, 2), keepdims=True),
        found.channels.T @ of_products,
        found.hidden @ of_coordinates.T,
        of_channels[:, inputs.bag_channels],
    )


class _Trainer:
    """One network in training, with all its parameters but the keys' vectors in one flat vector.

    Only `train` changes it, on one thread at a time.
    """

    def __init__(
        self, inputs: Inputs, is_held_out: NDArray[np.bool_], max_steps: int, seed: int
    ) -> None:
        self._inputs = inputs
        self._max_steps = max_steps
        self._rows = np.flatnonzero(~is_held_out)
        self._held_out = np.flatnonzero(is_held_out)[:_MAX_CHECKED_QUERIES]
        self._rng = np.random.default_rng(seed)
        self._unvisited = self._rows[:0]  # In this epoch.
        is_multiclass = not inputs.is_regression and inputs.targets.max() > 1
        self._batch_rows = _MULTICLASS_BATCH_ROWS if is_multiclass else _BATCH_ROWS
        self._running_mse: float | None = None

        bags, bag_shape = inputs.bags, (inputs.bags.n_bags, inputs.bag_width)
        self._keys = KeyVectors(inputs.entries, bags.bag_of_key, bag_shape, self._rows, self._rng)
        n_channels = inputs.bag_channels.start + bags.n_bags * inputs.bag_width
        self._shapes = [
            inputs.initial.shape,
            (len(inputs.initial), 1, 1),
            (n_channels + 1, _N_HIDDEN + N_COORDINATES),
            (_N_HIDDEN, N_COORDINATES),
        ]
        first_layer = np.full(self._shapes[2], n_channels**-0.5)
        first_layer[:, _N_HIDDEN:] *= _INITIAL_SCALE
        first_layer[inputs.bag_channels] /= 2  # They start as pure noise.
        first_layer[-1] = 0.5
        second_layer = _INITIAL_SCALE / 2 * _N_HIDDEN**-0.5
        deviations = self._flat(_INITIAL_JUMP, 0.0, first_layer, second_layer)
        self._values = deviations * self._rng.standard_normal(len(deviations), np.float32)
        # The tables and the gates learn faster than the layers.
        rates = self._flat(6.0, 2.0, 1.0, 1.0) * np.float32(_LEARNING_RATE)
        decay = _LEARNING_RATE * _WEIGHT_DECAY * _BASE_STEPS / max_steps
        self._adam = Adam(_ADAM, rates, self._flat(2.0, 0.0, 1.0, 1.0) * np.float32(decay))
        self._average = self._values.copy()

    def _flat(self, *parts: float | Floats) -> Floats32:
        by_part = zip(parts, self._shapes, strict=True)
        return np.concatenate([np.broadcast_to(*one) for one in by_part], None, dtype=np.float32)

    def _parameters(self, flat: Floats32, vectors: Floats32) -> Parameters:
        parts = np.split(flat, np.cumsum(list(map(np.prod, self._shapes)))[:-1])
        jumps, gates, first_layer, second_layer = map(np.reshape, parts, self._shapes)
        return Parameters(jumps, gates, first_layer, second_layer, vectors)

    def _step(self, parameters: Parameters, rate_factor: float) -> None:
        inputs = self._inputs
        if len(self._unvisited) < self._batch_rows:
            self._unvisited = self._rng.permutation(self._rows)
        rows, self._unvisited = np.split(self._unvisited, [self._batch_rows])
        tables = parameters.tables(inputs)
        noise = self._keys.noise(rows) if inputs.bags.n_bags else None
        found = forward(inputs, parameters, tables, rows, noise)
        of_queries, of_references, _, self._running_mse = loss_gradient(
            found.batch,
            found.batch,
            np.empty(0, np.float32),
            2,
            inputs.is_regression,
            self._running_mse,
            _PROBABILITY_OFFSET,
        )
        gradient = backward(inputs, parameters, tables, rows, found, of_queries + of_references)
        gradient.gates[...] += _GATE_PENALTY / len(self._rows) * np.exp(parameters.gates)
        sizes = np.sqrt(np.einsum("ijk,ijk->ij", parameters.jumps, parameters.jumps) + 1e-3)
        gradient.jumps[...] += _JUMP_PENALTY / len(self._rows) * parameters.jumps / sizes[..., None]
        self._adam.step(self._values, np.concatenate(gradient[:-1], None), rate_factor)
        if inputs.bags.n_bags:
            self._keys.step(rows, gradient.vectors * len(rows), rate_factor)

    def train(self, n_steps: int) -> tuple[float, Parameters]:
        """Take some steps. Give the averaged parameters' held-out loss, and those parameters."""
        parameters = self._parameters(self._values, self._keys.means)
        least_rate = _AVERAGING_RATE * _BASE_STEPS / self._max_steps
        for _ in range(n_steps):
            step = self._adam.n_steps + 1
            cool_down = (1.02 - step / self._max_steps) / _COOL_DOWN_SHARE
            self._step(parameters, min(1.0, step / _WARM_UP_STEPS, cool_down))
            # The first steps get more weight, so that the random start is soon forgotten.
            averaging_rate = np.float32(max(least_rate, 4 / (4 + step)))
            self._average += averaging_rate * (self._values - self._average)
        average = self._parameters(self._average.copy(), self._keys.means.copy())
        n_references = min(len(self._rows), _MAX_CHECKED_REFERENCES)
        references = self._rows[: n_references - n_references % REFERENCE_TILE]
        tables = average.tables(self._inputs)
        queries, others = (
            forward(self._inputs, average, tables, rows).batch
            for rows in (self._held_out, references)
        )
        return held_out_loss(queries, others, self._inputs.is_regression), average


def _train(inputs: Inputs, folds: Positions, n_jobs: int | None) -> list[Parameters]:
    """Train a network without each fold, in rounds, and give those of the best round."""
    max_steps = round(_BASE_STEPS * max(1, len(folds) / _BASE_ROWS) ** _STEPS_EXPONENT)
    trainers = [
        _Trainer(inputs, folds == fold, max_steps, seed=fold) for fold in range(folds.max() + 1)
    ]
    # A round of a large table is long from the start, as its levels need an epoch to show.
    min_steps = max(_MIN_ROUND_STEPS, len(folds) // (2 * _BATCH_ROWS))
    best: list[Parameters] = []
    least_loss = np.inf
    n_done = n_worse = 0
    while n_done < max_steps and n_worse < _PATIENCE:
        report(_PROGRESS_LABEL, n_done, max_steps)
        n_steps = min(max(n_done // 4, min_steps), max_steps // _MIN_ROUNDS, max_steps - n_done)
        results = map_each(methodcaller("train", n_steps), trainers, n_jobs)
        losses, all_parameters = zip(*results, strict=True)
        n_done += n_steps
        n_worse = 0 if sum(losses) < _MIN_PROGRESS * least_loss else n_worse + 1
        if sum(losses) < least_loss:
            least_loss, best = sum(losses), list(all_parameters)
    report(_PROGRESS_LABEL, max_steps, max_steps)
    return best


def _principal_axes(points: Floats32) -> tuple[Floats, Floats]:
    """Give the variances and the principal axes of (coordinate, row) points, the largest first."""
    variances, axes = np.linalg.eigh(np.cov(points))
    return variances[::-1], axes[:, ::-1]


def _joined(inputs: Inputs, all_parameters: list[Parameters]) -> tuple[Networks, Floats]:
    """Rotate each network to its principal axes, and project all of them into one embedding.

    Also give the variance along each axis of the joined coordinates.
    """
    rows = np.arange(min(len(inputs.targets), _MAX_AXES_ROWS))
    layers, all_points = [], []
    for parameters in all_parameters:
        tables = parameters.tables(inputs)
        points = forward(inputs, parameters, tables, rows).batch.coordinates
        _, axes = _principal_axes(points)
        to_hidden, to_coordinates = np.split(parameters.first_layer, [_N_HIDDEN], axis=1)
        first_layer = np.hstack([to_hidden, to_coordinates @ axes])
        layers.append((tables, first_layer, parameters.second_layer @ axes, parameters.vectors))
        all_points.append(axes.T @ points)
    # This makes the squared distance the mean of the networks' own. Neighbour weights that were
    # tuned on single networks then suit the joined ones too.
    scale = len(all_parameters) ** -0.5
    variances, axes = _principal_axes(np.vstack(all_points) * scale)
    tables, first, second, vectors = map(np.array, zip(*layers, strict=True))
    projection = axes[:, :N_COORDINATES] * scale
    return Networks(tables, first, second, projection, vectors, inputs.bags), variances


def suits_networks(features: Features, plan: CVPlan) -> bool:
    """Tell whether a table has rows enough for networks, and not too many columns."""
    if plan.parts is None or features.numbers.shape[1] + len(features.n_levels) > _MAX_INPUTS:
        return False
    n_learned = len(plan.rows) - np.bincount(plan.parts).max()
    return bool(len(plan.rows) >= _MIN_ROWS and n_learned >= _MULTICLASS_BATCH_ROWS)


def _inputs(data: TuningData, plan: CVPlan, knots: list[Floats], bags: Bags) -> Inputs:
    assert plan.clusters is not None
    features = data.features.take(plan.rows)
    initial, jump_scales, frequencies = _table_layouts(features.numbers[: len(plan.sample)], knots)
    # Interpolating overflows between knots that are extremely near or far.
    positions = np.nan_to_num(table_positions(features.numbers, knots), copy=False)
    sample_weight = data.sample_weight[plan.rows]
    return Inputs(
        positions,
        bags.entries(features),
        bags,
        _SPARSE_BAG_WIDTH if any(map(sparse.issparse, features.vectors)) else _BAG_WIDTH,
        initial,
        jump_scales,
        frequencies,
        data.targets[plan.rows].astype(np.float32),
        np.maximum(sample_weight / sample_weight.max(), 1e-12).astype(np.float32),
        plan.clusters,
        data.is_regression,
    )


def train_networks(
    data: TuningData,
    plan: CVPlan,
    basis: PiecewiseLinearBasis,
    targets: Floats32,
    residuals: Floats32,
    n_jobs: int | None,
) -> NetworkEmbedding | None:
    """Learn an embedding from all the plan's rows. Give None if there is nothing that it can read.

    The trend's `targets` and `residuals`, for the plan's sample, choose the knots and the crosses.
    """
    assert plan.parts is not None
    sample = data.features.take(plan.sample)
    knots = [fit_knots(numbers, targets, residuals) for numbers in sample.numbers.T]
    bags = fit_bags(data.features.take(plan.rows), find_crosses(sample, targets, residuals))
    if not knots and not len(bags.values):
        return None
    inputs = _inputs(data, plan, knots, bags)
    all_parameters = _train(inputs, plan.parts, n_jobs)
    if not all_parameters:
        return None
    networks, variances = _joined(inputs, all_parameters)
    has_few = variances[:_FEW_COORDINATES].sum() >= _MIN_VARIANCE * variances.sum()
    folds = np.full(plan.rows.max() + 1, -1, np.int8)
    folds[plan.rows] = plan.parts
    n_coordinates = _FEW_COORDINATES if has_few else N_COORDINATES
    spread = float(np.sqrt(np.abs(variances).sum()))
    return NetworkEmbedding(basis, knots, networks, n_coordinates, folds, time_scale=spread)
