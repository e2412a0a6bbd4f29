"""Everything that an Auto model has learned, and its predictions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import blocks
from nearkin.auto.bounds import UNBOUNDED, Bounds
from nearkin.auto.cases import FAMILIAR, Extent, cases_of
from nearkin.auto.conformal import ConformalScores, smooth
from nearkin.auto.extrapolation import linear_shifts, ordered_columns, reaching
from nearkin.auto.horizon import growth_factors
from nearkin.auto.members import LOCAL_VARIANCE_PARAMS, EnsembleMember
from nearkin.auto.raw_rows import RawRows
from nearkin.auto.target_scaler import TargetScaler
from nearkin.estimators.base import training_set_of
from nearkin.estimators.probabilities import rows_at_once
from nearkin.model_selection.row_keys import GROUP_ENCODINGS, TIME_ENCODINGS
from nearkin.model_selection.structure import Structure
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

    An edit makes a new ensemble. Methods take `rows` as `Schema.align_columns` gives them. A query
    is answered by the members and the calibration of its own case; see `cases.py`.
    """

    schema: Schema
    members: list[EnsembleMember]  # By case, and then by descending total weight.
    conformal_scores: ConformalScores
    target_scaler: TargetScaler | None  # None for classification.
    raw_rows: RawRows
    column_weights: dict[str, float]
    # Of the rows that tuning saw, and that editing or condensing then dropped.
    dropped_fingerprints: NDArray[np.uint64]
    target_bounds: Bounds = UNBOUNDED
    time_column: str | None = None
    group_column: str | None = None

    def __post_init__(self) -> None:
        """Refuse cases that do not fit together, as those of a damaged file may not."""
        for name, kinds in (self.time_column, TIME_ENCODINGS), (self.group_column, GROUP_ENCODINGS):
            if name is not None and not isinstance(self.schema.encodings.get(name), kinds):
                raise ValueError(f"The column {name!r} cannot hold a model's times or groups.")
        scores = self._scores_by_case()
        cases = {member.case for member in self.members}
        expected = cases_of(self.structure) if len(scores) > 1 else [FAMILIAR]
        if self.members[0].case != FAMILIAR or not cases == scores.keys() == set(expected):
            raise ValueError("Each case needs both its neighbour models and its calibration.")
        for one in scores.values():
            reach, exponent = one.growth
            if not (reach > 0 and 0 <= exponent <= 1):
                raise ValueError(f"Errors cannot grow by the power {exponent} up to {reach}.")
            if one.slopes and not (
                one.slopes.keys() <= set(ordered_columns(self.schema))
                and all(map(math.isfinite, one.slopes.values()))
            ):
                raise ValueError("Slopes must be finite, and those of numbers or dates.")

    @property
    def structure(self) -> Structure:
        """The columns that decide a query's case and its horizon."""
        return Structure(self.time_column, self.group_column)

    def _scores_by_case(self) -> dict[int, ConformalScores]:
        return {
            FAMILIAR: self.conformal_scores._replace(by_case={}),
            **self.conformal_scores.by_case,
        }

    @cached_property
    def _extent(self) -> Extent:
        ids = self.training_set.index.ids()
        _, sample_weight = self.training_set.store.of_ids(ids)
        voting = ids[sample_weight > 0]
        rows = self.raw_rows.rows(self.schema, None if sample_weight.all() else voting)
        first_late_id = self.raw_rows.first_late_id
        is_early = voting < (math.inf if first_late_id is None else first_late_id)
        return Extent.of(rows, self.schema, self.structure, is_early)

    def of_case(self, case: int) -> "Ensemble":
        """Give the ensemble that answers every query as this one answers those of a case."""
        members = [member._replace(case=FAMILIAR) for member in self.members if member.case == case]
        scores = self._scores_by_case()[case]
        return replace(
            self, members=members, conformal_scores=scores, time_column=None, group_column=None
        )

    def by_case(self, rows: Any) -> Iterator[tuple[Positions, "Ensemble", Any]]:
        """Yield the positions of each case's rows, its ensemble, and those rows."""
        if not self.conformal_scores.by_case:
            yield np.arange(rows.shape[0]), self, rows
            return
        if not rows.shape[0]:
            return
        cases = self._extent.cases(rows)
        for case in np.unique(cases).tolist():
            positions = np.flatnonzero(cases == case)
            own_rows = rows if len(positions) == len(cases) else rows.take(positions)
            yield positions, self.of_case(case), own_rows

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
        """Give a regressor's predictions, and what they were made from. It must be of one case."""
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

    def values_and_quantiles(self, rows: Any, levels: list[float]) -> Floats:
        """Give a column of a regressor's predictions, and then one for each level's quantile."""
        result = np.empty((rows.shape[0], 1 + len(levels)))
        for positions, ensemble, own_rows in self.by_case(rows):
            estimates = ensemble.estimates(own_rows)
            result[positions, 0] = estimates.values
            if levels and len(positions):
                offsets = self._offsets(ensemble.conformal_scores, own_rows, estimates, levels)
                result[positions, 1:] = estimates.values[:, None] + offsets
        return result.clip(*self.target_bounds)

    def _offsets(
        self, scores: ConformalScores, rows: Any, estimates: Estimates, levels: list[float]
    ) -> Floats:
        """Give how far each quantile lies from the prediction, under the calibration `scores`."""
        scaler = self.target_scaler
        assert scaler is not None
        below, above = scores.spreads(
            scaler.standardize(estimates.values), scaler.variances(estimates.local_means)
        )
        quantiles = np.array([scores.signed_quantile(level) for level in [*levels, 0.5]])
        offsets = quantiles * (
            np.where(quantiles < 0, below[:, None], above[:, None]) * scaler.scale
        )
        if self.time_column is None or not scores.slopes:
            return offsets[:, :-1]
        offsets *= growth_factors(self._extent.horizons(rows), scores.growth)[:, None]
        shifts = linear_shifts(rows, self.schema, scores.slopes, self._extent.ranges) * scaler.scale
        followed = estimates.values - estimates.local_means[:, 0]
        medians = offsets[:, -1:]
        return medians + reaching(offsets[:, :-1] - medians, levels, shifts, followed)

    def probability_blocks(self, rows: Any) -> Iterator[tuple[Positions, Floats]]:
        """Yield the positions of some rows, and a classifier's smoothed probabilities for them."""
        for positions, ensemble, own_rows in self.by_case(rows):
            for block, probabilities in ensemble._probability_blocks(own_rows):
                yield positions[block], probabilities

    def _probability_blocks(self, rows: Any) -> Iterator[tuple[slice, Floats]]:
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
