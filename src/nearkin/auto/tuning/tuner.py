"""What `fit` does, from a raw table to an `Output`. `Tuner.tune` lists the steps."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Floats, Positions
from nearkin._utils.hashes import content_hashes, mix_bits
from nearkin._utils.progress import as_job
from nearkin._utils.threads import single_threaded_blas
from nearkin.auto.ensemble import Ensemble, EnsembleMember, MemberModel, TargetScaler
from nearkin.auto.metric.embedding import Embedding, LearnedEmbedding
from nearkin.auto.metric.learn import Candidate, learn_candidates
from nearkin.auto.metric.network import NetworkEmbedding
from nearkin.auto.output import Output
from nearkin.auto.tuning.cases import FAMILIAR
from nearkin.auto.tuning.folds import (
    CVPlan,
    HoldOut,
    TuningData,
    found_hold_outs,
    given_hold_outs,
    make_cv_plan,
    sample_size,
)
from nearkin.auto.tuning.selection import (
    FixedParams,
    Selection,
    calibration_votes,
    select_ensemble,
)
from nearkin.auto.uncertainty.conformal import (
    ConformalScores,
    Lookahead,
    calibrate_classifier,
    calibrate_regressor,
    choose_smoothing,
    held_out_scales,
)
from nearkin.auto.uncertainty.intervals import UNBOUNDED, Bounds, find_bounds, fit_slopes
from nearkin.auto.updates.edits import drop_rejected_rows
from nearkin.auto.updates.raw_rows import RawRows
from nearkin.index import Index
from nearkin.model_selection.splits.cv_splits import group_numbers, time_numbers
from nearkin.model_selection.splits.structure import Structure, kinds_with_groups
from nearkin.tables.conversion import as_column
from nearkin.tables.kinds import check_long_integers
from nearkin.tables.schema import Features, Schema
from nearkin.tables.table import FeatureRows

_MAX_ROWS_FOR_COLUMN_WEIGHTS = 2000  # The weights are rough shares, so a sample is enough.
# With fewer cells, the steps of tuning are so short that threads mostly wait for the GIL.
_MIN_CELLS_FOR_THREADS = 3000
_FEW_GROUPS = 100  # Up to this many, a regressor is calibrated by nested cross-validation.


class TuningTargets(NamedTuple):
    """The targets and weights in the form that tuning uses."""

    targets: Floats  # Standard scores or class numbers.
    sample_weight: Floats  # With the class weights multiplied in.
    n_classes: int  # 0 for regression.
    scaler: TargetScaler | None  # None for classification.


class _TunedCase(NamedTuple):
    """The result of tuning for the queries of one case."""

    ensemble: Ensemble
    bounds: Bounds  # Of the target.
    sample: Positions  # The rows that were tuned on, shuffled.


@dataclass(frozen=True, kw_only=True)
class Tuner:
    """An Auto model's checked parameters, and the steps of fitting one target with them."""

    fixed: FixedParams
    kinds: Mapping[Any, str] | None
    metric: str | None
    text_encoder: Any
    n_jobs: int | None
    random_state: int
    finds_cases: bool  # Whether later rows and new groups may get models of their own.
    # From a metric and the embedded rows to a member's model, which has learned all the rows.
    fit_model: Callable[[str, CheckedRows], MemberModel]

    @as_job("Tuning")
    def tune(
        self, rows: FeatureRows, y: NDArray[Any], encoded: TuningTargets, groups: Any, time: Any
    ) -> Output:
        """Fit one target to the result of `as_rows`. `groups` and `time` are those of `fit`."""
        row_groups = None if groups is None else group_numbers(groups, rows)
        row_times = None if time is None else time_numbers(time, rows)
        kinds, group_column = self.kinds, None
        if isinstance(groups, str):
            kinds, group_column = kinds_with_groups(
                rows, kinds, groups, None if self.fixed.drops_rows else time
            )
        schema = self._fit_schema(rows, y, kinds, is_regression=encoded.n_classes == 0)
        schema, features = _in_content_order(schema, schema.encode(rows), encoded.targets)
        data = TuningData(features, encoded.targets, encoded.sample_weight, encoded.n_classes)

        if groups is not None or time is not None:
            structure, hold_outs = given_hold_outs(
                rows, schema, row_groups, row_times, group_column
            )
        # Editing and condensing keep only the rows that one distance needs, so there is one case.
        elif self.finds_cases and not self.fixed.drops_rows:
            structure, hold_outs = found_hold_outs(rows, schema, data)
        else:
            structure, hold_outs = Structure(), {FAMILIAR: HoldOut()}
        familiar = self._tune_case(
            schema, data, y, encoded.scaler, hold_outs.pop(FAMILIAR), None, structure.time
        )
        cases = {FAMILIAR: familiar.ensemble}
        for case, hold_out in hold_outs.items():
            tuned = self._tune_case(schema, data, y, encoded.scaler, hold_out, familiar.bounds)
            cases[case] = tuned.ensemble

        sample = features.take(familiar.sample)
        output = Output(
            schema=schema,
            cases=cases,
            target_scaler=encoded.scaler,
            raw_rows=RawRows.of(rows, schema),
            column_weights=_column_weights(familiar.ensemble.members, sample),
            dropped_fingerprints=np.empty(0, np.uint64),
            target_bounds=familiar.bounds,
            time_column=structure.time,
            group_column=structure.group,
        )
        return self._keep_prototypes(output, data) if self.fixed.drops_rows else output

    def _tune_case(
        self,
        schema: Schema,
        data: TuningData,
        y: NDArray[Any],
        scaler: TargetScaler | None,
        hold_out: HoldOut,
        bounds: Bounds | None,
        time_column: str | None = None,
    ) -> _TunedCase:
        """Learn distances, choose models and calibrate them. Find the `bounds`, unless given."""
        plan = self._plan(data, hold_out)
        n_jobs = 1 if _is_tiny(data.features) else self.n_jobs
        n_groups = None if hold_out.groups is None else len(np.unique(hold_out.groups[plan.sample]))
        has_few_groups = scaler is not None and n_groups is not None and n_groups <= _FEW_GROUPS
        is_nested = hold_out.times is not None or has_few_groups
        with single_threaded_blas():
            candidates = self._learn_candidates(
                data, plan, hold_out.group_column, time_column, n_jobs
            )
            selection = select_ensemble(data, plan, candidates, self.fixed, n_jobs, is_nested)
            if scaler is None:
                bounds = UNBOUNDED
                more = calibration_votes(data, plan, candidates, selection, self.fixed, n_jobs)
                scores = _classifier_scores(data, y, selection, *more)
            else:
                bounds = bounds or _target_bounds(data, y, selection, scaler)
                lower, upper = scaler.standardize(np.array(bounds)).tolist()
                lookahead = None
                if hold_out.times is not None:
                    lookahead = Lookahead(plan.validation_folds(), plan.horizons(hold_out.instants))
                scores = calibrate_regressor(
                    data.targets[selection.validation_rows],
                    selection.predictions,
                    selection.variances,
                    (lower, upper),
                    lookahead,
                    n_groups,
                )
                if hold_out.instants is not None:
                    sample = data.features.take(plan.sample)
                    slopes = fit_slopes(schema, sample, data.targets[plan.sample])
                    scores = scores._replace(slopes=slopes)

        members = self._fit_members(data.features, candidates, selection)
        first_candidate = candidates[next(iter(selection.weights))]
        nn_distances = self._held_out_nn_distances(data, plan, first_candidate)
        scores = scores._replace(held_out_nn_distances=nn_distances)
        return _TunedCase(Ensemble(members, scores), bounds, plan.sample)

    def _learn_candidates(
        self,
        data: TuningData,
        plan: CVPlan,
        unused_column: str | None,
        time_column: str | None,
        n_jobs: int | None,
    ) -> list[Candidate]:
        features = data.features
        if unused_column is not None:
            data = data._replace(features=_with_constant_column(features, unused_column))
        candidates = learn_candidates(
            data,
            plan,
            self.metric,
            # Cross-fitting reuses the networks' folds, so only one case may have networks.
            allows_networks=unused_column is None and not self.fixed.drops_rows,
            n_jobs=n_jobs,
        )
        if unused_column is not None:
            return [_without_levels(one, features, unused_column) for one in candidates]
        if time_column is None:
            return candidates
        return [_with_time_coordinate(one, features, time_column) for one in candidates]

    def _fit_schema(
        self,
        rows: FeatureRows,
        y: NDArray[Any],
        kinds: Mapping[Any, str] | None,
        is_regression: bool,
    ) -> Schema:
        schema = Schema.of(rows, kinds, self.text_encoder, as_column(y, "y"), is_regression)
        check_long_integers(rows, kinds)
        schema.require_columns()
        return schema

    def _plan(self, data: TuningData, hold_out: HoldOut) -> CVPlan:
        groups, times = hold_out.groups, hold_out.times
        if groups is None and times is None:  # A row must not be predicted from its duplicate.
            groups = data.features.with_number(data.targets).copies()
        hashes = data.features.hashes(self.random_state)
        size = sample_size(data.features, hold_out.group_column)
        return make_cv_plan(
            hashes, data.targets, data.sample_weight, data.is_regression, groups, times, size
        )

    def _fit_members(
        self, features: Features, candidates: list[Candidate], selection: Selection
    ) -> list[EnsembleMember]:
        members = []
        for position, weights in selection.weights.items():
            embedding = candidates[position].final
            model = self.fit_model(embedding.metric, embedding.transform(features))
            members.append(EnsembleMember(embedding, model, list(weights), list(weights.values())))
        return members

    def _held_out_nn_distances(
        self, data: TuningData, plan: CVPlan, candidate: Candidate
    ) -> Floats | None:
        """Give the validation rows' sorted nearest distances, if `far_out` needs them.

        It does if a trend or a network reads text or a sparse matrix. Those overfit their training
        rows, which then lie so close together that every new row would seem far out beside them.
        """
        is_network = isinstance(candidate.final, NetworkEmbedding)
        if not ((candidate.final.has_trend or is_network) and data.features.vectors):
            return None
        unsampled = plan.rows[len(plan.sample) :]
        by_fold = []
        for embedding, fold in zip(candidate.by_fold, plan.folds, strict=True):
            points = embedding.transform(data.features)
            searched = fold.searched_rows
            if searched is None:  # A query finds the rows outside the sample too.
                searched = np.append(plan.sample[fold.is_train], unsampled)
            index = Index(points[searched], embedding.metric, n_jobs=self.n_jobs)
            distances, _ = index.search(points[fold.validation_rows], 1)
            by_fold.append(distances[:, 0])
        return np.sort(np.concatenate(by_fold))

    def _keep_prototypes(self, output: Output, data: TuningData) -> Output:
        """Drop the rows that editing or condensing rejects, under the main member's distance."""
        embedding = output.embedding
        points = embedding.transform(data.features)
        weighted_rows = np.flatnonzero(data.sample_weight)
        kept = self.fixed.select_prototypes(points, data.targets, embedding.metric, weighted_rows)
        dropped = np.setdiff1d(np.arange(data.features.n_rows), kept)
        return drop_rejected_rows(output, dropped, self.fixed.condense)


def _is_tiny(features: Features) -> bool:
    n_cells = features.numbers.size + features.codes.size
    return n_cells < _MIN_CELLS_FOR_THREADS and not features.vectors


def _classifier_scores(
    data: TuningData,
    y: NDArray[Any],
    selection: Selection,
    more_rows: Positions,
    more_votes: Floats,
) -> ConformalScores:
    """Calibrate a classifier on its validation rows, and on those of `calibration_votes`."""
    classes, priors = data.targets.astype(np.intp), data.class_priors()
    rows, votes = selection.validation_rows, selection.predictions
    # The further rows are mostly of rare classes, so they would bias the smoothing's log loss.
    smoothing = choose_smoothing(votes, priors[classes[rows]], data.sample_weight[rows])
    rows, votes = np.append(rows, more_rows), np.append(votes, more_votes)
    return calibrate_classifier(y[rows], classes[rows], votes, priors, smoothing)


def _target_bounds(
    data: TuningData, y: Floats, selection: Selection, scaler: TargetScaler
) -> Bounds:
    """Find the bounds of a regressor's targets, in their own units."""
    predictions = selection.predictions * scaler.scale + scaler.center
    residuals = y[selection.validation_rows] - predictions
    scales = held_out_scales(selection.variances)
    return find_bounds(y[data.sample_weight > 0], predictions, residuals, scales)


def _column_weights(members: list[EnsembleMember], sample: Features) -> dict[str, float]:
    """Give each column's share of the distance, averaged over the members, the largest first."""
    features = sample.take(slice(_MAX_ROWS_FOR_COLUMN_WEIGHTS))
    weights = {name: 0.0 for names in features.sources for name in names}
    for member in members:
        dispersions = member.embedding.column_dispersions(features)
        scale = sum(member.weights) / (sum(dispersions.values()) or 1.0)
        for name, dispersion in dispersions.items():
            weights[name] += float(dispersion * scale)
    return dict(sorted(weights.items(), key=lambda item: -item[1]))


def _in_content_order(
    schema: Schema, features: Features, targets: Floats
) -> tuple[Schema, Features]:
    """Sort a schema's encodings, and the features that it gave, by a hash of each column.

    The order of the features affects the folds, the random draws of metric learning and the
    rounding of every sum. After this, the order of the table's columns affects none of them. Each
    cell is hashed with the rank of its target, to tell apart columns of the same values.
    """
    if len(schema.encodings) < 2:
        return schema, features
    of_targets = content_hashes(np.unique(targets, return_inverse=True)[1][:, None], seed=1)
    matrices: Any = features.numbers.T[:, :, None], features.codes.T[:, :, None], features.vectors
    keys: dict[str, list[int]] = defaultdict(list)
    for names, of_kind in zip(features.sources, matrices, strict=True):
        for name, matrix in zip(names, of_kind, strict=True):
            keys[name].append(int(mix_bits(content_hashes(matrix) + of_targets).sum()))
    ordered = sorted(schema.encodings, key=lambda name: (keys[name], name))
    places = {name: place for place, name in enumerate(ordered)}
    numbers, codes, vectors = (
        sorted(range(len(names)), key=[places[name] for name in names].__getitem__)
        for names in features.sources
    )
    features = features._replace(
        numbers=features.numbers.T[numbers].T,
        codes=features.codes.T[codes].T,
        vectors=[features.vectors[at] for at in vectors],
        n_levels=[features.n_levels[at] for at in codes],
        sources=tuple(sorted(names, key=places.__getitem__) for names in features.sources),
    )
    return replace(schema, encodings={name: schema.encodings[name] for name in ordered}), features


def _with_time_coordinate(candidate: Candidate, features: Features, time_column: str) -> Candidate:
    """Give a network embedding an extra coordinate for time, as a network cannot extrapolate."""
    if not isinstance(candidate.final, NetworkEmbedding):
        return candidate
    number = features.sources[0].index(time_column)
    return candidate._replace(final=candidate.final._replace(time_number=number))


def _with_constant_column(features: Features, column: str) -> Features:
    """Hide a column from metric learning, by giving it the same value in every row."""
    number_names, category_names, _ = features.sources
    is_number = np.array([name == column for name in number_names], bool)
    is_category = np.array([name == column for name in category_names], bool)
    return features._replace(
        numbers=np.where(is_number, 0.0, features.numbers),
        codes=np.where(is_category, np.int32(0), features.codes),
    )


def _without_levels(candidate: Candidate, features: Features, column: str) -> Candidate:
    """Set the weights of a hidden category to 0.

    Training on `_with_constant_column` leaves them at their initial values, which would count once
    the real levels are back.
    """
    is_kept = np.array([name != column for name in features.sources[1]], bool)

    def cleared(embedding: Embedding) -> Embedding:
        if not isinstance(embedding, LearnedEmbedding):
            return embedding
        weights = embedding.weights._replace(
            mismatches=embedding.weights.mismatches * is_kept,
            supervised=embedding.weights.supervised * np.append(is_kept, True),
        )
        numbers, levels, *vectors = embedding.supervised.ridge_coefficients
        levels = levels * np.repeat(is_kept, features.n_levels)[:, None]
        supervised = embedding.supervised._replace(ridge_coefficients=[numbers, levels, *vectors])
        return embedding._replace(weights=weights, supervised=supervised)

    return Candidate(list(map(cleared, candidate.by_fold)), cleared(candidate.final))
