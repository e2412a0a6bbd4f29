"""Learning a weight for each column, and for each stretch of a number's range, by Adam."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Floats32
from nearkin.auto.metric.nca import ANCHOR_TILE, REFERENCE_TILE, RowBatch, gradient
from nearkin.storage.objects import stored

_ANCHORS = 96
_MIN_REFERENCES, _MAX_REFERENCES, _REFERENCE_VALUES = 256, 2048, 1 << 18
# Gaussian priors on the log of a weight, against the summed loss: a column's, and a ramp's.
_COLUMN_PRIOR, _RAMP_PRIOR = 1.0, 4.0
_COLUMN_RATE, _RAMP_RATE = 0.2, 0.12
_MOMENTUM, _SQUARE_MEMORY, _DAMPING = 0.8, 0.97, 1e-3
_AVERAGED_SHARE = 0.3


@stored
class MetricWeights(NamedTuple):
    """The weights of a distance."""

    heights: Floats  # Of each number's ramps.
    mismatches: Floats  # For each category, what two different levels are apart.
    guides: Floats  # For each group of guide coordinates.


class MetricTrainingData(NamedTuple):
    """Rows to learn from, in random order. Arrays have the row last."""

    rises: Floats32
    levels: Floats32
    targets: Floats32
    sample_weight: Floats32
    units: NDArray[np.intp]
    folds: NDArray[np.intp]
    # For each fold, the coordinates of guides that never saw it: as a later query's will be.
    guided: list[Floats32]
    guide_groups: NDArray[np.intp]
    is_regression: bool


class _Batch:
    """Some of a lesson's rows, repeated without mass up to a multiple."""

    def __init__(self, data: MetricTrainingData, rows: NDArray[np.intp], multiple: int) -> None:
        padded = np.resize(rows, len(rows) + -len(rows) % multiple)
        self._rises, self._guided = (
            data.rises.take(padded, axis=2),
            [one[:, padded] for one in data.guided],
        )
        sample_weight = data.sample_weight[padded] * (np.arange(len(padded)) < len(rows))
        self._facts = (
            data.levels.take(padded, axis=1),
            data.targets[padded],
            sample_weight,
            data.units[padded],
        )

    def side(self, fold: int, heights: Floats32, guide_weights: Floats32) -> RowBatch:
        parts = (heights[:, None] @ self._rises)[:, 0], self._guided[fold] * guide_weights[:, None]
        return RowBatch(np.ascontiguousarray(np.concatenate(parts)), *self._facts)

    def on_ramps(self, slopes: Floats32) -> Floats32:
        return (self._rises @ slopes[: len(self._rises), :, None])[:, :, 0]


def learn_weights(
    data: MetricTrainingData, start: MetricWeights, p: int, n_steps: int, seed: int
) -> MetricWeights:
    """Minimise the soft-neighbour error of rows left out, over factors on the weights `start`."""
    members = [np.flatnonzero(data.folds == fold) for fold in range(len(data.guided))]
    folds = [fold for fold, rows in enumerate(members) if len(rows)]
    if len(folds) < 2:
        return start
    n_numbers, rng = len(start.heights), np.random.default_rng(seed)
    # The logs of: one factor on all, one for each number, ramp, category and group of guides.
    sizes = [1, n_numbers, start.heights.size, len(start.mismatches), len(start.guides)]
    is_ramp = np.repeat([False, False, True, False, False], sizes)
    priors = np.where(is_ramp, _RAMP_PRIOR, _COLUMN_PRIOR) / len(data.folds)
    priors[0], rates = 0.0, np.where(is_ramp, _RAMP_RATE, _COLUMN_RATE)

    def scales_at(logs: Floats) -> MetricWeights:
        shared, numbers, ramps, levels, guides = np.split(logs, np.cumsum(sizes)[:-1])
        heights = np.exp(shared + numbers[:, None] + ramps.reshape(start.heights.shape))
        factors = heights, np.exp(shared + levels), np.exp(shared + guides)
        return MetricWeights(
            *(first * factor for first, factor in zip(start, factors, strict=True))
        )

    width = n_numbers + len(data.levels) + len(data.guide_groups)
    n_references = min(max(_REFERENCE_VALUES // width, _MIN_REFERENCES), _MAX_REFERENCES)
    drawn = rng.permutation(len(data.folds))[:n_references]
    references = _Batch(data, drawn, REFERENCE_TILE)
    logs, momenta, squares, total = np.zeros((4, sum(sizes)))
    mean_square, n_averaged = None, round(_AVERAGED_SHARE * n_steps)
    for step in range(n_steps):
        fold = folds[step % len(folds)]
        anchors = _Batch(data, rng.permutation(members[fold])[:_ANCHORS], ANCHOR_TILE)
        heights, mismatches, guides = (part.astype(np.float32) for part in scales_at(logs))
        left, right = (
            one.side(fold, heights, guides[data.guide_groups]) for one in (anchors, references)
        )
        on_left, on_right, on_levels, mean_square = gradient(
            left, right, mismatches, p, data.is_regression, mean_square
        )
        on_ramps = (anchors.on_ramps(on_left) + references.on_ramps(on_right)) * heights
        stretches = sum(
            np.einsum("ij,ij->i", slopes[n_numbers:], side.coordinates[n_numbers:])
            for slopes, side in ((on_left, left), (on_right, right))
        )
        on_guides = np.bincount(data.guide_groups, stretches, len(guides))
        on_all = on_ramps.sum() + on_levels.sum() + on_guides.sum()
        slopes: Floats = np.concatenate(
            [[on_all], on_ramps.sum(axis=1), on_ramps.ravel(), on_levels, on_guides]
        )
        slopes += priors * logs

        momenta += (1 - _MOMENTUM) * (slopes - momenta)
        squares += (1 - _SQUARE_MEMORY) * (slopes**2 - squares)
        typical = np.sqrt(squares / (1 - _SQUARE_MEMORY ** (step + 1))) + _DAMPING
        pace = min(1, 2.1 - 2 * step / n_steps) / (1 - _MOMENTUM ** (step + 1))
        logs -= pace * rates * momenta / typical
        total += logs * (step >= n_steps - n_averaged)
    return scales_at(total / n_averaged)
