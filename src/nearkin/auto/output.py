"""Everything that an Auto model has learned, and its predictions."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import blocks
from nearkin.auto.allowed import Allowed
from nearkin.auto.ensemble import LOCAL_VARIANCE_PARAMS, EnsembleMember, TargetScaler
from nearkin.auto.tuning.cases import FAMILIAR, Extent, cases_of
from nearkin.auto.uncertainty.conformal import ConformalScores, smooth
from nearkin.auto.uncertainty.intervals import (
    UNBOUNDED,
    Bounds,
    growth_factors,
    linear_shifts,
    widened_by_trend,
)
from nearkin.auto.updates.raw_rows import RawRows
from nearkin.estimators.neighbors.base import training_set_of
from nearkin.estimators.probabilities import rows_at_once
from nearkin.model_selection.splits.row_keys import ordered_columns
from nearkin.model_selection.splits.structure import Structure
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.vote import TIE_TOLERANCE
from nearkin.storage.objects import stored
from nearkin.tables.containers import take_rows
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


class Queries(NamedTuple):
    """Rows as `Schema.align_columns` gives them, and the learned rows that each may find."""

    rows: Any
    allowed: Allowed

    @property
    def n_rows(self) -> int:
        """The number of queries."""
        return int(self.rows.shape[0])

    def take(self, positions: Positions) -> "Queries":
        """Select queries by ascending positions."""
        if len(positions) == self.n_rows:
            return self
        return Queries(take_rows(self.rows, positions), self.allowed.take(positions))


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

    An edit makes a new ensemble. A query is answered by the members and the calibration of its own
    case; see `cases.py`.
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
    # A regressor's further targets each have an ensemble of their own, with the same rows.
    further_outputs: tuple["Ensemble", ...] = ()

    def __post_init__(self) -> None:
        """Refuse cases that do not fit together, as those of a damaged file may not."""
        time, group = self.time_column, self.group_column
        if time is not None and not self.schema.encoding_of(time).is_ordered:
            raise ValueError(f"The column {time!r} cannot hold a model's times.")
        if group is not None and not self.schema.encoding_of(group).can_hold_groups:
            raise ValueError(f"The column {group!r} cannot hold a model's groups.")
        for other in self.further_outputs:
            if other.further_outputs or None in (self.target_scaler, other.target_scaler):
                raise ValueError("Only a regressor has further outputs, and those have none.")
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

    @property
    def outputs(self) -> list["Ensemble"]:
        """The ensemble of each target. This one's own methods answer for the first."""
        return [self, *self.further_outputs]

    @staticmethod
    def joined(outputs: Iterable["Ensemble"]) -> "Ensemble":
        """Give the first output's ensemble, with the others as its further ones."""
        first, *others = outputs
        return replace(first, further_outputs=tuple(others)) if others else first

    def of_output(self, output: int) -> "Ensemble":
        """Give the ensemble of the target that the user asked for."""
        if not isinstance(output, Integral) or output not in range(len(self.outputs)):
            raise ValueError(f"output must be from 0 to {len(self.outputs) - 1}; got {output!r}.")
        return self.outputs[output]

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

    @cached_property
    def _of_cases(self) -> dict[int, "Ensemble"]:
        """For each case, the ensemble that answers every query as this one answers those of it."""
        return {
            case: replace(
                self,
                members=[one._replace(case=FAMILIAR) for one in self.members if one.case == case],
                conformal_scores=scores,
                time_column=None,
                group_column=None,
            )
            for case, scores in self._scores_by_case().items()
        }

    def by_case(self, queries: Queries) -> Iterator[tuple[Positions, "Ensemble", Queries]]:
        """Yield the positions of each case's queries, its ensemble, and those queries."""
        if not queries.n_rows:
            return
        if not self.conformal_scores.by_case:
            yield np.arange(queries.n_rows), self, queries
            return
        cases = self._extent.cases(queries.rows)
        for case in np.unique(cases).tolist():
            positions = np.flatnonzero(cases == case)
            yield positions, self._of_cases[case], queries.take(positions)

    @property
    def training_set(self) -> TrainingSet:
        """The first member's training set, whose ids, targets and classes all members share."""
        return training_set_of(self.members[0].model)

    @property
    def labels(self) -> NDArray[Any]:
        """A classifier's sorted labels."""
        return self.training_set.classes[0].labels

    def encoded_blocks(self, queries: Queries) -> Iterator[tuple[slice, Features, Allowed]]:
        """Encode queries, and yield them in blocks whose probabilities fit in memory."""
        features = self.schema.encode(queries.rows)
        size = min(_BLOCK_ROWS, rows_at_once(sum(self.training_set.n_classes)))
        for block in blocks(features.n_rows, size):
            own = features if features.n_rows <= size else features.take(block)
            yield block, own, queries.allowed.take(block)

    def estimates(self, queries: Queries, needs_local_means: bool = True) -> Estimates:
        """Give a regressor's predictions, and what they were made from. It must be of one case."""
        values = np.zeros(queries.n_rows)
        local_means = np.zeros((queries.n_rows, 2))
        for block, features, allowed in self.encoded_blocks(queries):
            for member in self.members:
                if needs_local_means and member is self.members[0]:
                    search = member.search(features, allowed, LOCAL_VARIANCE_PARAMS)
                    *all_means, local_means[block] = map(search.values, search.all_params)
                else:
                    search = member.search(features, allowed)
                    all_means = list(map(search.values, search.all_params))
                weighted = zip(member.weights, all_means, strict=True)
                values[block] += sum(weight * means[:, 0] for weight, means in weighted)
        return Estimates(values.clip(*self.target_bounds), values, local_means)

    def values_and_quantiles(self, queries: Queries, levels: list[float]) -> Floats:
        """Give a column of a regressor's predictions, and then one for each level's quantile."""
        result = np.empty((queries.n_rows, 1 + len(levels)))
        for positions, ensemble, own in self.by_case(queries):
            estimates = ensemble.estimates(own, needs_local_means=bool(levels))
            result[positions, 0] = estimates.values
            if levels:
                offsets = self._offsets(ensemble.conformal_scores, own.rows, estimates, levels)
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
        return medians + widened_by_trend(offsets[:, :-1] - medians, levels, shifts, followed)

    def probability_blocks(self, queries: Queries) -> Iterator[tuple[Positions, Floats]]:
        """Yield the positions of some queries, and a classifier's smoothed probabilities."""
        for positions, ensemble, own in self.by_case(queries):
            for block, probabilities in ensemble._probability_blocks(own):
                yield positions[block], probabilities

    def _probability_blocks(self, queries: Queries) -> Iterator[tuple[slice, Floats]]:
        priors = self.training_set.class_priors(0)
        for block, features, allowed in self.encoded_blocks(queries):
            totals = np.zeros((features.n_rows, len(priors)))
            first_winners = None
            for member in self.members:
                search = member.search(features, allowed)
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
