"""Everything that an Auto model has learned about one target, and its predictions."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Ids, Positions
from nearkin._utils.threads import blocks, cached_property
from nearkin.auto.ensemble import (
    EncodedQueries,
    Ensemble,
    EnsembleMember,
    Queries,
    TargetScaler,
)
from nearkin.auto.metric.embedding import Embedding
from nearkin.auto.missing.calibration import scores_without, spread_factors
from nearkin.auto.missing.donors import Donors
from nearkin.auto.missing.draws import Draws, drawn_blocks
from nearkin.auto.tuning.cases import FAMILIAR, Case, Extent
from nearkin.auto.uncertainty.conformal import ConformalScores
from nearkin.auto.uncertainty.intervals import (
    Bounds,
    beyond_rounding,
    growth_factors,
    linear_shifts,
    widened_by_draws,
    widened_by_trend,
)
from nearkin.auto.updates.raw_rows import RawRows
from nearkin.estimators.decisions import Costs, class_costs
from nearkin.estimators.probabilities import rows_at_once
from nearkin.model_selection.splits.structure import Structure
from nearkin.predict.training_set import TrainingSet
from nearkin.tables.schema import Features, Schema

_BLOCK_ROWS = 4096  # Queries are searched in blocks, which bounds the memory for their neighbours.


class Estimates(NamedTuple):
    """A regressor's predictions for some queries, and the values that they were made from.

    For a query with missing cells, these are means over its draws.
    """

    values: Floats  # The predictions, which are within the bounds.
    unbounded_values: Floats  # The members' weighted average, before it is clipped to the bounds.
    local_means: Floats  # Of the targets and their squares, under `LOCAL_VARIANCE_PARAMS`.
    # These two are in standard scores, and None where they are not needed.
    variances: Floats | None  # Of the targets around each draw.
    draw_spreads: Floats | None  # Of the draws' predictions; see `Draws.semideviations`.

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
    # By id, the weight that the user gave each row with a wild target (see `wild_targets.py`).
    wild_weights: Mapping[int, float] = field(default_factory=dict)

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

    def trusted_ids(self) -> Ids:
        """Give the rows that anything may be fitted to: those with weight and no wild target."""
        ids = self.training_set.weighted_rows.ids()
        return ids[~np.isin(ids, list(self.wild_weights))]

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
        for case in sorted(set(cases.tolist())):
            (positions,) = (cases == case).nonzero()
            yield positions, self.cases[case], queries.take(positions)

    @cached_property
    def donors(self) -> Donors | None:
        """The rows that complete queries with missing cells, if there are two or more.

        They are prepared on first use, and never stored. Threads that race get equal results.
        """
        ids = self.trusted_ids()
        ids = ids[ids < (self.raw_rows.donor_id_limit or math.inf)]
        if len(ids) < 2:
            return None
        targets, sample_weight = self.training_set.store.of_ids(ids)
        scaler = self.target_scaler
        return Donors(
            self.schema,
            self.raw_rows.rows(self.schema, ids),
            ids,
            targets[:, 0] if scaler is None else scaler.standardize(targets[:, 0]),
            sample_weight,
            scaler is not None,
            self.column_weights,
        )

    def reusing_donors(self, old: "Output") -> "Output":
        """Copy the cached `donors` of `old`, whose donor rows must be the same, and give self."""
        if "donors" in vars(old):
            vars(self)["donors"] = old.donors
        return self

    @cached_property
    def _scores_by_missing(self) -> dict[str, Floats]:
        """A cache for `missing_scores`. Any thread may fill an entry: all get the same."""
        return {}

    def missing_scores(self, queries: Features) -> dict[str, Floats]:
        """Give the conformal scores of each informative column that some of the queries lack."""
        if not queries.missing or self.donors is None:
            return {}
        known, names = self._scores_by_missing, self.donors.informative & queries.missing.keys()
        for name in names - known.keys():
            known[name] = scores_without(
                name, self.donors, self.cases[FAMILIAR], self.target_scaler, self.target_bounds
            )
        return {name: known[name] for name in names}

    def drawn_blocks(
        self, encoded: EncodedQueries, keeps_learned_gaps: bool = False
    ) -> Iterator[tuple[slice, Draws]]:
        """Complete queries, and yield them in blocks whose probabilities fit in memory.

        With `keeps_learned_gaps`, a column that any learned row lacks is not filled. A learned row
        then lies where the model holds it.
        """
        size = min(_BLOCK_ROWS, rows_at_once(sum(self.training_set.n_classes)))
        missing = encoded.features.missing
        if missing and self.donors is not None:
            kept = self.donors.informative
            if keeps_learned_gaps:  # The newest rows may not be among the donors yet.
                kept = self.donors.incomplete.union(self.schema.missing_offsets)
            masks = {name: mask for name, mask in missing.items() if name not in kept}
            if self.group_column in masks and len(self.cases) > 1:
                # A row without a group is of a new one, whose distance leaves that column out. The
                # column is drawn only beside others, so that it does not mislead their donors.
                lacks_more = np.sum(list(masks.values()), axis=0) > 1
                masks[self.group_column] = masks[self.group_column] & lacks_more
            if masks:
                yield from drawn_blocks(encoded, self.donors, masks, size)
                return
        for block in blocks(encoded.n_rows, size):
            own = encoded if encoded.n_rows <= size else encoded.take(block)
            yield block, Draws(own.features, own)

    def blocks(self, queries: Queries) -> Iterator[tuple[Positions, Ensemble, Draws]]:
        """Yield the positions of some queries, the ensemble of their case, and their draws."""
        for positions, ensemble, of_case in self.by_case(queries):
            for block, draws in self.drawn_blocks(of_case.encoded(self.schema)):
                yield positions[block], ensemble, draws

    def estimates(
        self, ensemble: Ensemble, draws: Draws, needs_local_means: bool = True
    ) -> Estimates:
        """Give a regressor's predictions for a block of queries of one ensemble's case."""
        assert self.target_scaler is not None
        of_draws, local_means = ensemble.values(draws.queries, needs_local_means)
        values = draws.mean(of_draws)
        variances = spreads = None
        if needs_local_means:
            variances = draws.mean(self.target_scaler.variances(local_means))
            spreads = draws.semideviations(self.target_scaler.standardize(of_draws))
        bounded = values.clip(*self.target_bounds)
        return Estimates(bounded, values, draws.mean(local_means), variances, spreads)

    def values_and_quantiles(self, queries: Queries, levels: list[float]) -> Floats:
        """Give a column of a regressor's predictions, and then one for each level's quantile."""
        result = np.empty((queries.n_rows, 1 + len(levels)))
        for positions, ensemble, of_case in self.by_case(queries):
            for block, draws in self.drawn_blocks(of_case.encoded(self.schema)):
                estimates = self.estimates(ensemble, draws, needs_local_means=bool(levels))
                own = positions[block]
                result[own, 0] = estimates.values
                if levels:
                    offsets = self._quantile_offsets(
                        ensemble.conformal_scores, of_case, block, draws.given, estimates, levels
                    )
                    result[own, 1:] = estimates.values[:, None] + offsets
        return result.clip(*self.target_bounds)

    def _quantile_offsets(
        self,
        scores: ConformalScores,
        queries: Queries,
        block: slice,
        given: Features,
        estimates: Estimates,
        levels: list[float],
    ) -> Floats:
        """Give how far each quantile lies from the predictions for a block of the queries."""
        scaler = self.target_scaler
        assert scaler is not None
        assert estimates.variances is not None
        below, above = scores.spreads(scaler.standardize(estimates.values), estimates.variances)
        if by_column := self.missing_scores(given):
            factors = spread_factors(by_column, given, self.cases[FAMILIAR].conformal_scores)
            below, above = below * factors[0], above * factors[1]
        # The median is added as a last level, because the others are widened around it.
        quantiles = np.array([scores.signed_quantile(level) for level in [*levels, 0.5]])
        offsets = quantiles * (
            np.where(quantiles < 0, below[:, None], above[:, None]) * scaler.scale
        )
        if self.time_column is not None and scores.slopes:
            rows = queries.take(np.arange(block.start, block.stop)).rows
            offsets *= growth_factors(self._extent.horizons(rows), scores.growth)[:, None]
            shifts = linear_shifts(rows, self.schema, scores.slopes, self._extent.ranges)
            followed = estimates.values - estimates.local_means[:, 0]
            medians = offsets[:, -1:]
            offsets[:, :-1] = medians + widened_by_trend(
                offsets[:, :-1] - medians, levels, shifts * scaler.scale, followed
            )
        offsets, medians = offsets[:, :-1], offsets[:, -1:]
        if estimates.draw_spreads is not None:
            offsets = widened_by_draws(
                offsets, medians, levels, estimates.draw_spreads * scaler.scale
            )
        return beyond_rounding(offsets, levels, estimates.values, abs(scaler.center) + scaler.scale)
