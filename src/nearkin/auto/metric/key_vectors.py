"""Learning a vector for each key of a network's bags, shrunk by as much as the key is rare.

The method is mean-field variational inference by natural gradients, as in the variational online
Gauss-Newton method (Khan et al., 2018). Each vector has a standard normal prior. In training, a
network reads a draw from the vector's posterior, which is the noisier the fewer rows have the key.
So it cannot memorise rare keys, and its own weights learn how much each bag's keys differ.
"""

import numpy as np

from nearkin._utils.arrays import Floats32, Positions
from nearkin.auto.metric.bags import BAG_LANES, Entries
from nearkin.simd.compiler import kernel
from nearkin.simd.lanes import filled
from nearkin.simd.loads import load, store

_STEP_SIZE = 0.5  # Over an epoch, a vector takes this share of a Newton step.
_ROWS_PER_STEP = 100  # A commoner key takes that step for every so many rows, to keep pace.
_INITIAL_INFORMATION = 0.1
_INFORMATION_RATE = 0.05  # Of the exponential moving average of the squared gradients.
_NOISE_ROWS = 4096  # A minibatch takes a window of this many draws, which is quicker than drawing.


@kernel
def _add_variances(
    entries: Entries,
    bag_of_key: Positions,
    rows: Positions,
    totals: Floats32,
    information: Floats32,
    variances: Floats32,
) -> None:
    width = information.shape[1]
    for at in range(len(rows)):
        for entry in range(entries.starts[rows[at]], entries.starts[rows[at] + 1]):
            weight = entries.weights[entry]
            if weight:
                key = entries.keys[entry]
                bag = bag_of_key[key]
                for channel in range(bag * width, (bag + 1) * width, BAG_LANES):
                    precision = load(information, channel, BAG_LANES) * totals[key] + 1.0
                    own = at * variances.shape[1] + channel
                    added = filled(weight * weight, 1, BAG_LANES) / precision
                    store(variances, own, load(variances, own, BAG_LANES) + added)


@kernel
def _descend(
    entries: Entries,
    bag_of_key: Positions,
    rows: Positions,
    totals: Floats32,
    information: Floats32,
    gradient: Floats32,
    step_size: np.float32,
    vectors: Floats32,
) -> None:
    width = information.shape[1]
    for at in range(len(rows)):
        for entry in range(entries.starts[rows[at]], entries.starts[rows[at] + 1]):
            weight = entries.weights[entry]
            if weight:
                key = entries.keys[entry]
                bag, total = bag_of_key[key], totals[key]
                step = step_size * max(np.float32(1), total / np.float32(_ROWS_PER_STEP))
                prior_share = weight * weight / total  # Over an epoch, these add up to 1.
                for part in range(0, width, BAG_LANES):
                    channel = bag * width + part
                    vector = load(vectors, key * width + part, BAG_LANES)
                    of_channels = load(gradient, at * gradient.shape[1] + channel, BAG_LANES)
                    derivative = of_channels * weight + vector * prior_share
                    precision = load(information, channel, BAG_LANES) * total + 1.0
                    store(vectors, key * width + part, vector - derivative * step / precision)


class KeyVectors:
    """The posterior of one network's vectors. One thread at a time may use it.

    A precision is 1, plus the key's sum of squared weights times the Fisher information of a row.
    """

    def __init__(
        self,
        entries: Entries,
        bag_of_key: Positions,
        shape: tuple[int, int],
        rows: Positions,
        rng: np.random.Generator,
    ) -> None:
        """Start from the prior. `shape` is (bags, channels), and `rows` are those to learn from."""
        self._keys = entries, bag_of_key
        self._rng = rng
        is_learned = np.zeros(len(entries.starts) - 1, bool)
        is_learned[rows] = True
        squares = entries.weights**2 * np.repeat(is_learned, np.diff(entries.starts))
        totals = np.bincount(entries.keys, squares, len(bag_of_key))
        self._totals = np.maximum(totals, 1e-20).astype(np.float32)
        self._information = np.full(shape, _INITIAL_INFORMATION, np.float32)
        self._draws = rng.standard_normal((_NOISE_ROWS, self._information.size), np.float32)
        self.means = np.zeros((len(bag_of_key), shape[1]), np.float32)

    def noise(self, rows: Positions) -> Floats32:
        """Draw what the posterior adds to the bags' channels of some rows, as (row, channel)."""
        variances = np.zeros((len(rows), self._information.size), np.float32)
        _add_variances(*self._keys, rows, self._totals, self._information, variances)
        first = self._rng.integers(_NOISE_ROWS - len(rows))
        return np.sqrt(variances) * self._draws[first : first + len(rows)]

    def step(self, rows: Positions, gradient: Floats32, rate_factor: float) -> None:
        """Learn from the gradient of some rows' summed loss, in their bags' channels."""
        squares = np.einsum("ij,ij->j", gradient, gradient).reshape(self._information.shape)
        self._information += _INFORMATION_RATE * (squares / len(rows) - self._information)
        step_size = np.float32(_STEP_SIZE * rate_factor)
        posterior = self._totals, self._information
        _descend(*self._keys, rows, *posterior, gradient, step_size, self.means)
