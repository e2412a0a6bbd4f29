"""Learning the weights of a distance, by minibatch Adam on the loss in `loss.py`.

The parameters are the logs of factors on the initial weights, so no weight changes its sign.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats, Floats32, Positions
from nearkin.auto.metric.adam import Adam, AdamSettings
from nearkin.auto.metric.loss import QUERY_TILE, REFERENCE_TILE, RowBatch, loss_gradient
from nearkin.storage.objects import stored

_N_QUERIES = 96  # In each step.
_MIN_REFERENCES = 256  # Even the widest table needs some near rows to predict a query from.
_MAX_REFERENCES = 2048  # The time of a step grows with the references.
_REFERENCE_VALUES = 1 << 18  # References times coordinates, within those limits.
# The precisions of Gaussian priors on the parameters, against the summed loss.
_COLUMN_PRECISION = 1.0
_BIN_PRECISION = 4.0
_COLUMN_LEARNING_RATE = 0.2
_BIN_LEARNING_RATE = 0.12
_ADAM = AdamSettings(beta1=0.8, beta2=0.97, epsilon=1e-3)
_AVERAGED_SHARE = 0.3  # The result is the mean over this share of the last steps (tail averaging).


@stored
class MetricWeights(NamedTuple):
    """The weights of a distance."""

    basis_coefficients: Floats  # (number, bin)
    mismatches: Floats  # For each category, the distance between two different levels.
    # Part of the model file format: one for each category's target encoding, then the trend's.
    supervised: Floats


class MetricTrainingData(NamedTuple):
    """Rows to learn from, in random order. The row is the last axis of each array."""

    basis_values: Floats32
    codes: Floats32
    targets: Floats32
    sample_weight: Floats32
    clusters: Positions
    inner_folds: Positions
    # For each inner fold, the supervised features that were fitted without it (cross-fitting).
    # So a query's own target has no part in its coordinates, just as at prediction.
    supervised_by_fold: list[Floats32]
    supervised_sources: Positions  # For each such coordinate, the position of its weight.
    is_regression: bool


class _Minibatch:
    """Some training rows, padded to a multiple of `tile` with repeats that have no weight."""

    def __init__(self, data: MetricTrainingData, rows: Positions, tile: int) -> None:
        padded = np.resize(rows, len(rows) + -len(rows) % tile)
        self._basis_values = data.basis_values.take(padded, axis=2)
        self._supervised_by_fold = [one[:, padded] for one in data.supervised_by_fold]
        self._codes = data.codes.take(padded, axis=1)
        self._targets = data.targets[padded]
        self._clusters = data.clusters[padded]
        self._sample_weight = data.sample_weight[padded]
        self._sample_weight[len(rows) :] = 0

    def embed(self, fold: int, coefficients: Floats32, supervised_weights: Floats32) -> RowBatch:
        """Give the rows with their coordinates: the numbers, then the supervised features."""
        numbers = (coefficients[:, None] @ self._basis_values)[:, 0]
        supervised = self._supervised_by_fold[fold] * supervised_weights[:, None]
        coordinates = np.ascontiguousarray(np.concatenate([numbers, supervised]))
        return RowBatch(
            coordinates, self._codes, self._targets, self._sample_weight, self._clusters
        )

    def coefficient_gradient(self, coordinate_gradient: Floats32) -> Floats32:
        """Back-propagate from the coordinates to the basis coefficients."""
        n_numbers = len(self._basis_values)
        return (self._basis_values @ coordinate_gradient[:n_numbers, :, None])[:, :, 0]


class _Parameterization:
    """The layout of the vector of parameters.

    It has the log of one factor on everything, and then of one for each number, each bin, each
    category's mismatch, and each supervised weight.
    """

    def __init__(self, initial: MetricWeights) -> None:
        self._initial = initial
        coefficients, mismatches, supervised = initial
        sizes = [1, len(coefficients), coefficients.size, len(mismatches), len(supervised)]
        self._parts = [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]).tolist())]
        self.is_bin = np.repeat([False, False, True, False, False], sizes)

    def weights(self, parameters: Floats) -> MetricWeights:
        """Give the weights that parameters stand for."""
        initial = self._initial
        overall, numbers, bins, mismatches, supervised = (parameters[part] for part in self._parts)
        bins = bins.reshape(initial.basis_coefficients.shape)
        return MetricWeights(
            initial.basis_coefficients * np.exp(overall + numbers[:, None] + bins),
            initial.mismatches * np.exp(overall + mismatches),
            initial.supervised * np.exp(overall + supervised),
        )

    @staticmethod
    def gradient(bins: Floats32, mismatches: Floats32, supervised: Floats) -> Floats:
        """Back-propagate from the logs of the three kinds of weight to the parameters."""
        overall = bins.sum() + mismatches.sum() + supervised.sum()
        return np.concatenate([[overall], bins.sum(axis=1), bins.ravel(), mismatches, supervised])


class _Objective:
    """The loss of predicting minibatches of queries from one fixed sample of references.

    It keeps a running mean of the error, and belongs to one call of `learn_weights`.
    """

    def __init__(self, data: MetricTrainingData, p: int, rng: np.random.Generator) -> None:
        n_coordinates = len(data.basis_values) + len(data.codes) + len(data.supervised_sources)
        n_references = np.clip(_REFERENCE_VALUES // n_coordinates, _MIN_REFERENCES, _MAX_REFERENCES)
        rows = rng.permutation(len(data.targets))[:n_references]
        self._references = _Minibatch(data, rows, REFERENCE_TILE)
        self._data = data
        self._p = p
        self._running_mse: float | None = None

    def gradient(
        self, weights: MetricWeights, fold: int, query_rows: Positions
    ) -> tuple[Floats32, Floats32, Floats]:
        """Give the gradient in the logs of each kind of weight, for queries of one inner fold."""
        data = self._data
        coefficients, mismatches, supervised = (part.astype(np.float32) for part in weights)
        by_coordinate = supervised[data.supervised_sources]
        minibatch = _Minibatch(data, query_rows, QUERY_TILE)
        queries = minibatch.embed(fold, coefficients, by_coordinate)
        references = self._references.embed(fold, coefficients, by_coordinate)
        gradient = loss_gradient(
            queries, references, mismatches, self._p, data.is_regression, self._running_mse
        )
        self._running_mse = gradient.running_mse

        # The derivative in the log of a weight is the weight times the derivative in the weight.
        from_queries = minibatch.coefficient_gradient(gradient.queries)
        from_references = self._references.coefficient_gradient(gradient.references)
        of_coefficients = (from_queries + from_references) * coefficients

        past_numbers = slice(len(coefficients), None)
        of_coordinates = sum(
            np.einsum("ij,ij->i", of_batch[past_numbers], batch.coordinates[past_numbers])
            for of_batch, batch in [(gradient.queries, queries), (gradient.references, references)]
        )
        of_supervised: Any = np.bincount(data.supervised_sources, of_coordinates, len(supervised))
        return of_coefficients, gradient.log_mismatches, of_supervised


def learn_weights(
    data: MetricTrainingData, initial: MetricWeights, p: int, n_steps: int, seed: int
) -> MetricWeights:
    """Minimise the loss under the norm of exponent `p`. Too few rows leave `initial` as it is."""
    folds = np.unique(data.inner_folds).tolist()
    if len(folds) < 2:
        return initial
    rows_by_fold = {fold: np.flatnonzero(data.inner_folds == fold) for fold in folds}
    rng = np.random.default_rng(seed)
    objective = _Objective(data, p, rng)
    layout = _Parameterization(initial)
    precisions = np.where(layout.is_bin, _BIN_PRECISION, _COLUMN_PRECISION) / len(data.targets)
    precisions[0] = 0.0  # The overall factor has no prior.
    learning_rates = np.where(layout.is_bin, _BIN_LEARNING_RATE, _COLUMN_LEARNING_RATE)
    adam = Adam(_ADAM, learning_rates, decays=np.zeros_like(learning_rates))

    parameters = np.zeros(len(precisions))
    tail_sum = np.zeros(len(precisions))
    n_averaged = round(_AVERAGED_SHARE * n_steps)
    for step in range(n_steps):
        fold = folds[step % len(folds)]
        query_rows = rng.permutation(rows_by_fold[fold])[:_N_QUERIES]
        of_log_weights = objective.gradient(layout.weights(parameters), fold, query_rows)
        gradient = layout.gradient(*of_log_weights)
        gradient += precisions * parameters
        # The learning rates are constant for just over half the steps, and then fall linearly.
        adam.step(parameters, gradient, rate_factor=min(1, 2.1 - 2 * step / n_steps))
        if step >= n_steps - n_averaged:
            tail_sum += parameters
    return layout.weights(tail_sum / n_averaged)
