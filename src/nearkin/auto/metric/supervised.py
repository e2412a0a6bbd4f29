"""Coordinates that the target shapes: each category's effect on it, and its overall trend.

The *trend* is an additive ridge model's score. It predicts nothing itself; rows with a like score
are merely nearer to each other, by as much as the learned weights find useful.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.preprocessing import normalize

from nearkin._utils.arrays import Floats32
from nearkin.auto.metric.basis import PiecewiseLinearBasis, heights_at
from nearkin.auto.metric.ridge import fit_ridges, predicted
from nearkin.storage.objects import stored
from nearkin.tables.schema import Features

Masks = NDArray[np.bool_]  # (fit, row)

_PRIOR_ROWS = 5  # An effect is shrunk as if by so many average rows.
_MAX_EFFECTS = 8
_PENALTIES = 10.0 ** np.arange(0, 4.1, 0.5)
_MAX_TRIED_TARGETS = 3
# These scale features, and so set their penalties relative to a standardised number's.
_BEND_SCALE, _LEVEL_SCALE, _BLOCK_SCALE = 1.5, 1.5, 4.0


def trend_parts(features: Features, ramps: PiecewiseLinearBasis, rises: Floats32) -> list[Any]:
    """Give what the trend is linear in: numbers, with their bends, levels, and blocks."""
    shapes = heights_at(rises, ramps.by_value)[:, None]
    if rises.shape[1] > 2:
        bends = rises * (_BEND_SCALE * ramps.by_rank[:, :, None]).astype(np.float32)
        shapes = np.concatenate([shapes, heights_at(rises, ramps.by_rank)[:, None], bends], axis=1)
    blocks = [
        normalize(block).astype(np.float32) * np.float32(_BLOCK_SCALE) for block in features.vectors
    ]
    numbers = np.ascontiguousarray(shapes.reshape(-1, features.n_rows).T)
    return [numbers, features.one_hot() * np.float32(_LEVEL_SCALE), *blocks]


@stored
class SupervisedFeatures(NamedTuple):
    """What was learned of the target."""

    effects: list[Floats32]  # For each category, (level, target); the last level is any unseen one.
    slopes: list[Floats32]  # For each of `trend_parts`, (feature, target).

    def groups(self) -> NDArray[np.intp]:
        """Give the category behind each coordinate; the trend comes after the last."""
        widths = [effects.shape[1] for effects in [*self.effects, self.slopes[0]]]
        return np.repeat(np.arange(len(widths)), widths)

    def of_categories(self, codes: NDArray[np.int32]) -> list[Floats32]:
        """Give each category's coordinates, as (row, target)."""
        return [effects[own] for effects, own in zip(self.effects, codes.T, strict=True)]

    def trend(self, parts: list[Any]) -> Any:
        """Give the trend's coordinates, as (row, target); unlike BLAS, alike in any batch."""
        return sum(
            part @ slopes if sparse.issparse(part) else np.einsum("ij,jk->ik", part, slopes)
            for part, slopes in zip(parts, self.slopes, strict=True)
        )

    def coordinates(self, codes: NDArray[np.int32], parts: list[Any]) -> Floats32:
        """Give all the coordinates, as (coordinate, row)."""
        return np.ascontiguousarray(np.hstack([*self.of_categories(codes), self.trend(parts)]).T)


def _effects(codes: NDArray[np.int32], n_levels: int, targets: Floats32) -> Floats32:
    # With two levels, being the same or not is all there is to know.
    effects = np.zeros(
        (n_levels + 1, min(targets.shape[1], _MAX_EFFECTS) if n_levels > 2 else 0), np.float32
    )
    counts = np.bincount(codes, minlength=n_levels + 1) + _PRIOR_ROWS
    for target in range(effects.shape[1] if len(codes) else 0):
        centered = targets[:, target] - targets[:, target].mean()
        effects[:, target] = np.bincount(codes, centered, n_levels + 1) / counts
    return effects


def _fit_trends(
    parts: list[Any], targets: Floats32, masks: Masks, penalties: Any
) -> tuple[list[Floats32], Floats32, Floats32]:
    """Fit a trend for each mask; give the slopes side by side, with their targets and masks."""
    width = targets.shape[1]
    tiled, repeated = (
        np.tile(targets, len(masks)),
        np.repeat(masks.T, width, axis=1).astype(np.float32),
    )
    return fit_ridges(parts, tiled, repeated, np.repeat(penalties, width)), tiled, repeated


def choose_penalty(parts: list[Any], targets: Floats32, learned: Masks) -> float:
    """Give the penalty under which the trends of some rows best predict the others."""
    errors = np.zeros(len(_PENALTIES))
    for mask in learned:
        masks = np.tile(mask, (len(_PENALTIES), 1))
        slopes, tiled, _ = _fit_trends(parts, targets[:, :_MAX_TRIED_TARGETS], masks, _PENALTIES)
        misses = predicted(parts, slopes) - tiled
        squares = np.square(misses[~mask] - misses[mask].mean(axis=0))
        errors += squares.sum(axis=0).reshape(len(_PENALTIES), -1).sum(axis=1)
    return float(_PENALTIES[errors.argmin()])


def fit_supervised_features(
    features: Features, parts: list[Any], targets: Floats32, masks: Masks, penalty: float
) -> list[SupervisedFeatures]:
    """Learn guides from each of several sets of rows."""
    slopes, _, _ = _fit_trends(parts, targets, masks, np.full(len(masks), penalty))
    by_fit = zip(*(np.split(own, len(masks), axis=1) for own in slopes), strict=True)
    categories = list(zip(features.codes.T, features.n_levels, strict=True))
    return [
        SupervisedFeatures(
            [_effects(codes[mask], n_levels, targets[mask]) for codes, n_levels in categories],
            list(map(np.ascontiguousarray, own)),
        )
        for mask, own in zip(masks, by_fit, strict=True)
    ]
