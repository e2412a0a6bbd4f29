"""Everything that an Auto model has learned, and its predictions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import blocks
from nearkin.auto.bounds import UNBOUNDED, Bounds
from nearkin.auto.conformal import ConformalScores, smooth
from nearkin.auto.members import LOCAL_VARIANCE_PARAMS, EnsembleMember
from nearkin.auto.raw_rows import RawRows
from nearkin.auto.target_scaler import TargetScaler
from nearkin.estimators.base import training_set_of
from nearkin.estimators.probabilities import rows_at_once
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.vote import TIE_TOLERANCE
from nearkin.storage.objects import stored
from nearkin.tables.schema import Features, Schema

_BLOCK_ROWS = 4096


def _break_ties(probabilities: Floats, preferred: Positions) -> None:
    """Raise one of each row's tied classes by the last bit, so that the argmax finds it.

    It is the row's `preferred` class if that is among the tied ones, and otherwise the first.
    """
    rows = np.arange(len(probabilities))
    highest = probabilities.max(axis=1)
    is_highest = probabilities >= highest[:, None] * (1 - TIE_TOLERANCE)
    winners = np.where(is_highest[rows, preferred], preferred, is_highest.argmax(axis=1))
    has_tie = is_highest.sum(axis=1) > 1
    probabilities[rows, winners] = np.where(has_tie, np.nextafter(highest, 2), highest)


class Estimates(NamedTuple):
    """What a regressor's neighbours say of each query."""

    values: Floats  # The predictions, which are within the bounds.
    unbounded_values: Floats  # What the members' own weights give.
    local_means: Floats  # Of the targets and their squares, under `LOCAL_VARIANCE_PARAMS`.

    def local_mean_shares(self) -> Floats:
        """Give the share of the weight that goes to the local mean, to keep within the bounds.

        Only a linear fit's negative weights can cross a bound. The local mean has none, so just
        enough of it brings the prediction back to the bound, as a weighted sum of targets still.
        """
        needed = self.values - self.unbounded_values
        available = self.local_means[:, 0] - self.unbounded_values
        # The mean can miss the bound by rounding.
        shares = np.where(needed == 0, 0.0, 1.0)
        return np.divide(needed, available, out=shares, where=np.abs(available) > np.abs(needed))


@stored
@dataclass(frozen=True, eq=False)
class Ensemble:
    """A weighted average of k-NN models that hold the same rows under the same ids.

    An edit makes a new ensemble. Methods take `rows` as `Schema.align_columns` gives them.
    """

    schema: Schema
    members: list[EnsembleMember]  # By descending total weight.
    conformal_scores: ConformalScores
    target_scaler: TargetScaler | None  # None for classification.
    raw_rows: RawRows
    column_weights: dict[str, float]
    # Of the rows that tuning saw, and that editing or condensing then dropped.
    dropped_fingerprints: NDArray[np.uint64]
    target_bounds: Bounds = UNBOUNDED

    @property
    def training_set(self) -> TrainingSet:
        """The first member's training set, whose ids, targets and classes all members share."""
        return training_set_of(self.members[0].model)

    @property
    def labels(self) -> NDArray[Any]:
        """A classifier's sorted labels."""
        return self.training_set.classes[0].labels

    def encoded_blocks(self, rows: Any) -> Iterator[tuple[slice, Features]]:
        """Encode rows, and yield them in blocks whose probabilities fit in memory."""
        if not rows.shape[0]:
            return
        features = self.schema.encode(rows)
        n_classes = sum(self.training_set.n_classes)
        for block in blocks(features.n_rows, min(_BLOCK_ROWS, rows_at_once(n_classes))):
            yield block, features.take(block)

    def estimates(self, rows: Any) -> Estimates:
        """Give a regressor's predictions, and what they were made from."""
        values = np.zeros(rows.shape[0])
        local_means = np.zeros((rows.shape[0], 2))
        for block, features in self.encoded_blocks(rows):
            for member in self.members:
                if member is self.members[0]:
                    search = member.search(features, LOCAL_VARIANCE_PARAMS)
                    *all_means, local_means[block] = map(search.values, search.all_params)
                else:
                    search = member.search(features)
                    all_means = list(map(search.values, search.all_params))
                weighted = zip(member.weights, all_means, strict=True)
                values[block] += sum(weight * means[:, 0] for weight, means in weighted)
        return Estimates(values.clip(*self.target_bounds), values, local_means)

    def quantiles(self, estimates: Estimates, levels: list[float]) -> Floats:
        """Give quantiles of each query's target, with a column for each level."""
        scaler = self.target_scaler
        assert scaler is not None
        below, above = self.conformal_scores.spreads(
            scaler.standardize(estimates.values), scaler.variances(estimates.local_means)
        )
        scores = np.array([self.conformal_scores.signed_quantile(level) for level in levels])
        spreads = np.where(scores < 0, below[:, None], above[:, None]) * scaler.scale
        return (estimates.values[:, None] + scores * spreads).clip(*self.target_bounds)

    def probability_blocks(self, rows: Any) -> Iterator[tuple[slice, Floats]]:
        """Yield a classifier's smoothed probabilities, for blocks of rows."""
        priors = self.training_set.class_priors(0)
        for block, features in self.encoded_blocks(rows):
            totals = np.zeros((features.n_rows, len(priors)))
            first_winners = None
            for member in self.members:
                search = member.search(features)
                for weight, params in zip(member.weights, search.all_params, strict=True):
                    (votes,) = search.probabilities(params)
                    if first_winners is None:
                        first_winners = votes.argmax(axis=1)
                    totals += weight * votes
            probabilities = smooth(totals, priors, self.conformal_scores.smoothing)
            # The first model has already broken its own ties, in favour of the nearer class.
            assert first_winners is not None
            _break_ties(probabilities, first_winners)
            yield block, probabilities
