"""Everything that an Auto model has learned about one target, and its predictions."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import blocks
from nearkin.auto.ensemble import (
    EncodedQueries,
    Ensemble,
    EnsembleMember,
    Queries,
    TargetScaler,
)
from nearkin.auto.metric.embedding import Embedding
from nearkin.auto.tuning.cases import FAMILIAR, Case, Extent
from nearkin.auto.uncertainty.conformal import ConformalScores
from nearkin.auto.uncertainty.intervals import (
    Bounds,
    growth_factors,
    linear_shifts,
    widened_by_trend,
)
from nearkin.auto.updates.raw_rows import RawRows
from nearkin.estimators.decisions import Costs, class_costs
from nearkin.estimators.probabilities import rows_at_once
from nearkin.model_selection.splits.structure import Structure
from nearkin.predict.training_set import TrainingSet
from nearkin.tables.schema import Schema
from nearkin.tables.table import FeatureRows

_BLOCK_ROWS = 4096  # Queries are searched in blocks, which bounds the memory for their neighbours.


class Estimates(NamedTuple):
    """A regressor's predictions for some queries, and the values that they were made from."""

    values: Floats  # The predictions, which are within the bounds.
    unbounded_values: Floats  # The members' weighted average, before it is clipped to the bounds.
    local_means: Floats  # Of the targets and their squares, under `LOCAL_VARIANCE_PARAMS`.

    def local_mean_shares(self) -> Floats:
        """Give the share of each prediction that must go to the local mean, to stay in bounds.

        Only the negative weights of a local linear fit can take a prediction past a bound. The
        local mean has no negative weights. Mixing in just enough of it gives the clipped prediction
        as a weighted sum of targets, which `explain` can show.
        """
        needed = self.values - self.unbounded_values
        available = self.local_means[:, 0] - self.unbounded_values
        # The mean can miss the bound by rounding.
        shares = np.where(needed == 0, 0.0, 1.0)
        return np.divide(needed, available, out=shares, where=np.abs(available) > np.abs(needed))


@dataclass(frozen=True, eq=False)
class Output:
    """The model of one target. A classifier has one, and a regressor one for each column of y.

    It holds the rows, and an ensemble for each case of query (see `tuning/cases.py`). All their
    members hold the same rows under the same ids. It is immutable: an edit makes a new one.
    """

    schema: Schema
    cases: Mapping[Case, Ensemble]  # `FAMILIAR` is first. If it is alone, it answers every query.
    target_scaler: TargetScaler | None  # None for classification.
    raw_rows: RawRows
    column_weights: dict[str, float]
    # Of the rows that tuning saw, and that editing or condensing then dropped.
    dropped_fingerprints: NDArray[np.uint64]
    target_bounds: Bounds
    time_column: str | None
    group_column: str | None
    costs: Costs = None  # A classifier's. They only choose a class from its probabilities.

    @property
    def structure(self) -> Structure:
        """The columns that decide a query's case and its horizon."""
        return Structure(self.time_column, self.group_column)

    @property
    def embedding(self) -> Embedding:
        """The model's learned distance: that of the main member for familiar rows."""
        return self.cases[FAMILIAR].embedding

    @property
    def training_set(self) -> TrainingSet:
        """The rows under `embedding`. Every member has the same ids, targets and classes."""
        return self.cases[FAMILIAR].training_set

    @property
    def labels(self) -> NDArray[Any]:
        """A classifier's sorted labels."""
        return self.training_set.classes[0].labels

    @cached_property
    def class_costs(self) -> Floats | None:
        """The cost of missing each of `labels`. Balanced costs follow the rows that are held."""
        return class_costs(self.costs, self.labels, self.training_set.class_totals[0])

    @property
    def members(self) -> list[EnsembleMember]:
        """The members of all the cases."""
        return [member for ensemble in self.cases.values() for member in ensemble.members]

    def with_members(self, members: Iterable[EnsembleMember], **changes: Any) -> "Output":
        """Give a copy with a replacement for each of `members`, and any other fields changed."""
        remaining = iter(members)
        cases = {
            case: ensemble._replace(members=[next(remaining) for _ in ensemble.members])
            for case, ensemble in self.cases.items()
        }
        return replace(self, cases=cases, **changes)

    def without_lost_classes(self) -> "Output":
        """Give a copy without the conformal scores of the classes that are no longer held."""
        cases = {
            case: Ensemble(members, scores.keeping_classes(self.labels))
            for case, (members, scores) in self.cases.items()
        }
        return replace(self, cases=cases)

    @cached_property
    def _extent(self) -> Extent:
        """The times and groups of the rows. Threads that race to compute it get equal results."""
        ids = self.training_set.index.ids()
        _, sample_weight = self.training_set.store.of_ids(ids)
        voting = ids[sample_weight > 0]
        rows = self.raw_rows.rows(self.schema, None if sample_weight.all() else voting)
        first_late_id = self.raw_rows.first_late_id
        is_early = voting < (math.inf if first_late_id is None else first_late_id)
        return Extent.of(rows, self.schema, self.structure, is_early)

    def by_case(self, queries: Queries) -> Iterator[tuple[Positions, Ensemble, Queries]]:
        """Split queries by case. Yield each part's positions, its ensemble, and its queries."""
        if not queries.n_rows:
            return
        if len(self.cases) == 1:
            yield np.arange(queries.n_rows), self.cases[FAMILIAR], queries
            return
        cases = self._extent.cases(queries.rows)
        for case in np.unique(cases).tolist():
            positions = np.flatnonzero(cases == case)
            yield positions, self.cases[case], queries.take(positions)

    def encoded_blocks(self, queries: Queries) -> Iterator[tuple[slice, EncodedQueries]]:
        """Encode queries, and yield them in blocks whose probabilities fit in memory."""
        encoded = queries.encoded(self.schema)
        size = min(_BLOCK_ROWS, rows_at_once(sum(self.training_set.n_classes)))
        for block in blocks(encoded.n_rows, size):
            yield block, encoded if encoded.n_rows <= size else encoded.take(block)

    def probability_blocks(self, queries: Queries) -> Iterator[tuple[Positions, Ensemble, Floats]]:
        """Yield the positions of some queries, their ensemble, and their class probabilities."""
        for positions, ensemble, of_case in self.by_case(queries):
            for block, encoded in self.encoded_blocks(of_case):
                yield positions[block], ensemble, ensemble.probabilities(encoded)

    def estimates(
        self, ensemble: Ensemble, queries: Queries, needs_local_means: bool = True
    ) -> Estimates:
        """Give a regressor's predictions for queries that are all of one ensemble's case."""
        values = np.empty(queries.n_rows)
        local_means = np.empty((queries.n_rows, 2))
        for block, encoded in self.encoded_blocks(queries):
            values[block], local_means[block] = ensemble.values(encoded, needs_local_means)
        return Estimates(values.clip(*self.target_bounds), values, local_means)

    def values_and_quantiles(self, queries: Queries, levels: list[float]) -> Floats:
        """Give a column of a regressor's predictions, and then one for each level's quantile."""
        result = np.empty((queries.n_rows, 1 + len(levels)))
        for positions, ensemble, of_case in self.by_case(queries):
            estimates = self.estimates(ensemble, of_case, needs_local_means=bool(levels))
            result[positions, 0] = estimates.values
            if levels:
                offsets = self._quantile_offsets(
                    ensemble.conformal_scores, of_case.rows, estimates, levels
                )
                result[positions, 1:] = estimates.values[:, None] + offsets
        return result.clip(*self.target_bounds)

    def _quantile_offsets(
        self, scores: ConformalScores, rows: FeatureRows, estimates: Estimates, levels: list[float]
    ) -> Floats:
        """Give how far each quantile lies from the prediction, under the calibration `scores`."""
        scaler = self.target_scaler
        assert scaler is not None
        below, above = scores.spreads(
            scaler.standardize(estimates.values), scaler.variances(estimates.local_means)
        )
        # The median is added as a last level, because a trend widens the others around it.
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
