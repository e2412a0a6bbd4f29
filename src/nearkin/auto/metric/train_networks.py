"""Training the networks of a `NetworkEmbedding`, by minibatch AdamW on the loss in `loss.py`.

Each row of a minibatch is predicted from the others in it. The networks train side by side, and
stop together when their mean loss on their own folds stops falling.
"""

from operator import methodcaller
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Floats32, Positions
from nearkin._utils.progress import report
from nearkin._utils.threads import map_each
from nearkin.auto.metric.adam import Adam, AdamSettings
from nearkin.auto.metric.basis import PiecewiseLinearBasis, fit_knots
from nearkin.auto.metric.loss import REFERENCE_TILE, RowBatch, held_out_loss, loss_gradient
from nearkin.auto.metric.network import (
    N_CHANNELS,
    N_COORDINATES,
    NetworkEmbedding,
    Networks,
    locate,
    look_up,
    table_positions,
)
from nearkin.auto.tuning.folds import CVPlan
from nearkin.simd.compiler import kernel
from nearkin.tables.schema import Features

_PROGRESS_LABEL = "Learning how the columns combine"

_MIN_ROWS = 600  # Three quarters of these fill a minibatch. Smaller tables get no networks.
_MAX_INPUTS = 200  # The time of a step grows with the inputs. Wider tables get no networks.
_MAX_LEVELS = 48  # Every table has as many slots as the longest, so levels are capped.
_MIN_LEVEL_ROWS = 10  # A rarer level is treated as unseen, so that it is not memorised.
_N_HIDDEN = 128

_BATCH_ROWS = 256
_MULTICLASS_BATCH_ROWS = 384  # A row needs others of its class in its batch.
_MAX_STEPS = 900  # Or one for every `_ROWS_PER_STEP`, if that is more.
_ROWS_PER_STEP = 18
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.07
_WARM_UP_STEPS = 20
_ADAM = AdamSettings(0.9, 0.98, epsilon=1e-7, is_epsilon_uncorrected=True, gradient_offset=1e-15)
_AVERAGING_RATE = 0.03  # The result is an exponential moving average of the parameters.
_GATE_PENALTY = 20.0  # A lasso penalty against the summed loss, which switches useless inputs off.
_PROBABILITY_OFFSET = 0.005
_TABLE_SCALE = 0.3
_INITIAL_SCALE = 2.0  # It sets how far apart typical rows are.
_SOFT_CLIP = 3.0  # The bound on a standard score.

# A *round* is the steps between two checks of the held-out loss. Later rounds are longer.
_MIN_ROUND_STEPS, _MAX_ROUND_STEPS = 20, 100
_PATIENCE = 3  # Training stops after so many rounds without progress.
_MIN_PROGRESS = 0.999  # A round must bring the loss down to this share, to count as progress.
# A check measures all pairs of these, so they bound its time.
_MAX_CHECKED_QUERIES = 1024
_MAX_CHECKED_REFERENCES = 1024

_FEW_COORDINATES = 16  # Fewer coordinates search faster. They serve if they hold `_MIN_VARIANCE`.
_MIN_VARIANCE = 0.985  # A share of the total.
_MAX_AXES_ROWS = 4096  # The principal axes are estimated from a sample of this size.


@kernel
def _look_up_rows(positions: Floats, tables: Floats32, channels: Floats32) -> None:
    for row in range(positions.shape[0]):
        look_up(positions[row], tables, channels[row])
        channels[row, channels.shape[1] - 1] = 1.0


@kernel
def _look_up_backward(positions: Floats, of_channels: Floats32, of_tables: Floats32) -> None:
    for row in range(positions.shape[0]):
        for own in range(of_tables.shape[0]):
            slot, share = locate(positions[row, own], of_tables.shape[1])
            for channel in range(N_CHANNELS):
                derivative = of_channels[row, own * N_CHANNELS + channel]
                of_tables[own, slot, channel] += derivative - share * derivative
                of_tables[own, slot + 1, channel] += share * derivative


class Inputs(NamedTuple):
    """The rows to learn from. A table is ``(initial + basis @ coefficients) * exp(gate)``."""

    positions: Floats
    initial: Floats32  # (input, slot, channel): a number's standard score, and its rank.
    basis: Floats32  # (input, slot, coefficient): centred steps, or centred one-hot levels.
    targets: Floats32
    sample_weight: Floats32
    clusters: Positions
    is_regression: bool


def _table_layouts(features: Features, knots: list[Floats]) -> tuple[Floats, Floats32, Floats32]:
    """Give the `positions`, `initial` and `basis` of `Inputs`."""
    n_slots = max([2, *map(len, knots), *(1 + min(one, _MAX_LEVELS) for one in features.n_levels)])
    # Interpolating overflows between knots that are extremely near or far.
    positions = np.fmin(np.fmax(table_positions(features, knots, n_slots), 0), n_slots - 1)
    initial = np.zeros((positions.shape[1], n_slots, N_CHANNELS), np.float32)
    basis = np.zeros((positions.shape[1], n_slots, n_slots), np.float32)
    for at, own in enumerate(positions.T):
        slots, shares = own.astype(np.intp), own % 1
        counts = np.bincount(slots, 1 - shares, n_slots)
        counts += np.bincount(slots + 1, shares, n_slots + 1)[:-1]
        if at >= len(knots):
            (levels,) = np.nonzero((counts >= _MIN_LEVEL_ROWS) & (np.arange(n_slots) > 0))
            frequencies = counts[levels] / max(counts[levels].sum(), 1)
            basis[at][np.ix_(levels, levels)] = 2 * (np.eye(len(levels)) - frequencies)
        elif (size := len(knots[at])) > 1:
            frequencies = counts[:size] / features.n_rows
            steps = np.tri(size, size, -1)
            basis[at, :size, :size] = steps - frequencies @ steps
            channels = _scores_and_ranks(features.numbers[:, at], knots[at])
            initial[at, :size, :2] = channels - frequencies @ channels
    return positions, initial, basis * np.float32(_TABLE_SCALE)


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

    coefficients: Floats32
    gates: Floats32
    first_layer: Floats32
    second_layer: Floats32

    def tables(self, inputs: Inputs) -> Floats32:
        """Give the table of each input."""
        return (inputs.initial + inputs.basis @ self.coefficients) * np.exp(self.gates)


class _ForwardPass(NamedTuple):
    """The activations of a network for some rows, which `backward` needs."""

    channels: Floats32
    hidden: Floats32
    batch: RowBatch


def forward(
    inputs: Inputs, parameters: Parameters, tables: Floats32, rows: Positions
) -> _ForwardPass:
    """Embed some of the rows."""
    channels = np.empty((len(rows), len(parameters.first_layer)), np.float32)
    _look_up_rows(inputs.positions[rows], tables, channels)
    products = parameters.first_layer.T @ channels.T
    hidden = np.maximum(products[:-N_COORDINATES], 0)
    coordinates = parameters.second_layer.T @ hidden + products[-N_COORDINATES:]
    no_codes = np.empty((0, len(rows)), np.float32)
    of_rows = inputs.targets[rows], inputs.sample_weight[rows], inputs.clusters[rows]
    return _ForwardPass(channels, hidden, RowBatch(coordinates, no_codes, *of_rows))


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
    of_tables = np.zeros_like(tables)
    _look_up_backward(inputs.positions[rows], of_products @ parameters.first_layer.T, of_tables)
    return Parameters(
        inputs.basis.transpose(0, 2, 1) @ (of_tables * np.exp(parameters.gates)),
        (of_tables * tables).sum(axis=(1, 2), keepdims=True),
        found.channels.T @ of_products,
        found.hidden @ of_coordinates.T,
    )


class _Trainer:
    """One network in training, with its parameters in one flat vector.

    Only `train` changes it, on one thread at a time.
    """

    def __init__(self, inputs: Inputs, is_held_out: NDArray[np.bool_], seed: int) -> None:
        self._inputs = inputs
        self._rows = np.flatnonzero(~is_held_out)
        self._held_out = np.flatnonzero(is_held_out)[:_MAX_CHECKED_QUERIES]
        self._rng = np.random.default_rng(seed)
        self._unvisited = self._rows[:0]  # In this epoch.
        is_multiclass = not inputs.is_regression and inputs.targets.max() > 1
        self._batch_rows = _MULTICLASS_BATCH_ROWS if is_multiclass else _BATCH_ROWS
        self._running_mse: float | None = None

        n_channels = len(inputs.initial) * N_CHANNELS
        self._shapes = [
            inputs.initial.shape,
            (len(inputs.initial), 1, 1),
            (n_channels + 1, _N_HIDDEN + N_COORDINATES),
            (_N_HIDDEN, N_COORDINATES),
        ]
        first_layer = np.full(self._shapes[2], n_channels**-0.5)
        first_layer[:, _N_HIDDEN:] *= _INITIAL_SCALE
        first_layer[-1] = 0.5
        deviations = self._flat(0.5, 0.0, first_layer, _INITIAL_SCALE / 2 * _N_HIDDEN**-0.5)
        self._values = deviations * self._rng.standard_normal(len(deviations), np.float32)
        # The coefficients of the tables, and the gates, learn faster than the layers.
        rates = self._flat(6.0, 2.0, 1.0, 1.0) * np.float32(_LEARNING_RATE)
        decays = self._flat(2.0, 0.0, 1.0, 1.0) * np.float32(_LEARNING_RATE * _WEIGHT_DECAY)
        self._adam = Adam(_ADAM, rates, decays)
        self._average = self._values.copy()

    def _flat(self, *parts: float | Floats) -> Floats32:
        by_part = zip(parts, self._shapes, strict=True)
        return np.concatenate([np.broadcast_to(*one) for one in by_part], None, dtype=np.float32)

    def _parameters(self, flat: Floats32) -> Parameters:
        parts = np.split(flat, np.cumsum(list(map(np.prod, self._shapes)))[:-1])
        return Parameters(*map(np.reshape, parts, self._shapes))

    def _gradient(self, parameters: Parameters) -> Floats32:
        inputs = self._inputs
        if len(self._unvisited) < self._batch_rows:
            self._unvisited = self._rng.permutation(self._rows)
        rows, self._unvisited = np.split(self._unvisited, [self._batch_rows])
        tables = parameters.tables(inputs)
        found = forward(inputs, parameters, tables, rows)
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
        return np.concatenate(gradient, None)

    def train(self, n_steps: int) -> tuple[float, Parameters]:
        """Take some steps. Give the averaged parameters' held-out loss, and those parameters."""
        parameters = self._parameters(self._values)
        for _ in range(n_steps):
            step = self._adam.n_steps + 1
            warm_up = min(1.0, step / _WARM_UP_STEPS)
            self._adam.step(self._values, self._gradient(parameters), rate_factor=warm_up)
            # The first steps get more weight, so that the random start is soon forgotten.
            averaging_rate = np.float32(max(_AVERAGING_RATE, 4 / (4 + step)))
            self._average += averaging_rate * (self._values - self._average)
        average = self._parameters(self._average.copy())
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
    trainers = [_Trainer(inputs, folds == fold, seed=fold) for fold in range(folds.max() + 1)]
    max_steps = max(_MAX_STEPS, len(folds) // _ROWS_PER_STEP)
    best: list[Parameters] = []
    least_loss = np.inf
    n_done = n_worse = 0
    while n_done < max_steps and n_worse < _PATIENCE:
        report(_PROGRESS_LABEL, n_done, max_steps)
        n_steps = min(max(n_done // 4, _MIN_ROUND_STEPS), _MAX_ROUND_STEPS, max_steps - n_done)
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
        layers.append((tables, first_layer, parameters.second_layer @ axes))
        all_points.append(axes.T @ points)
    # This makes the squared distance the mean of the networks' own. Neighbour weights that were
    # tuned on single networks then suit the joined ones too.
    scale = len(all_parameters) ** -0.5
    variances, axes = _principal_axes(np.vstack(all_points) * scale)
    tables, first_layers, second_layers = map(np.array, zip(*layers, strict=True))
    return Networks(tables, first_layers, second_layers, axes[:, :N_COORDINATES] * scale), variances


def suits_networks(sample: Features, plan: CVPlan) -> bool:
    """Tell whether a table has rows enough for networks, and some but not too many inputs."""
    if plan.parts is None or not 0 < sample.numbers.shape[1] + len(sample.n_levels) <= _MAX_INPUTS:
        return False
    return (
        sample.n_rows >= _MIN_ROWS
        and sample.n_rows - np.bincount(plan.parts).max() >= _MULTICLASS_BATCH_ROWS
    )


def train_networks(
    sample: Features,
    targets: Floats,
    sample_weight: Floats,
    is_regression: bool,
    plan: CVPlan,
    basis: PiecewiseLinearBasis,
    residuals: Floats32,
    n_jobs: int | None,
) -> NetworkEmbedding | None:
    """Learn an embedding from the plan's sample, or give None if training fails.

    The `residuals` are those of the trend, from which the knots are chosen.
    """
    assert plan.parts is not None
    assert plan.clusters is not None
    knots = [fit_knots(numbers, residuals) for numbers in sample.numbers.T]
    inputs = Inputs(
        *_table_layouts(sample, knots),
        targets.astype(np.float32),
        np.maximum(sample_weight / sample_weight.max(), 1e-12).astype(np.float32),
        plan.clusters,
        is_regression,
    )
    all_parameters = _train(inputs, plan.parts, n_jobs)
    if not all_parameters:
        return None
    networks, variances = _joined(inputs, all_parameters)
    has_few = variances[:_FEW_COORDINATES].sum() >= _MIN_VARIANCE * variances.sum()
    folds = np.full(plan.sample.max() + 1, -1, np.int8)
    folds[plan.sample] = plan.parts
    n_coordinates = _FEW_COORDINATES if has_few else N_COORDINATES
    spread = float(np.sqrt(np.abs(variances).sum()))
    return NetworkEmbedding(basis, knots, networks, n_coordinates, folds, time_scale=spread)
