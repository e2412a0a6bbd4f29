"""`evaluate` with ``cv="prefit"``: scoring a fitted model on rows that it was not trained on."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any, NamedTuple, Protocol, cast, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import get_tags

from nearkin._utils.arrays import Positions, TableLike
from nearkin.estimators.decisions import fitted_costs_of
from nearkin.estimators.protocols import Classifier, KeepsRows, TrainingData, training_data_of
from nearkin.model_selection.evaluation.baselines import (
    baseline_predictions,
    naive_forecasts,
    numeric_kinds,
    series_numbers,
)
from nearkin.model_selection.evaluation.outer_splits import MIN_RESAMPLED_GROUPS, later_clusterings
from nearkin.model_selection.evaluation.result import (
    LATER_ROWS,
    LATER_ROWS_OF_NEW_GROUPS,
    NEW_GROUPS,
    UNSEEN_ROWS,
    Evaluation,
    SplitPredictions,
    heading_by,
    make_evaluation,
)
from nearkin.model_selection.scoring.predictions import (
    EncodedTargets,
    Predictions,
    predict_test_rows,
)
from nearkin.model_selection.splits.cv_splits import group_numbers
from nearkin.model_selection.splits.row_keys import (
    column_groups,
    column_times,
    time_label,
    time_steps,
)
from nearkin.predict.classes import joined_labels
from nearkin.predict.targets import single_output
from nearkin.tables.containers import take_rows
from nearkin.tables.schema import Features, Schema, as_rows

Fingerprints = NDArray[np.uint64]

_MAX_STANDARD_ERRORS = 4  # By which the share of repeated rows may exceed the share expected.
_MIN_CASE_ROWS = 10  # Fewer later rows, or rows of new groups, get no score of their own.


@runtime_checkable
class _KnowsTimes(Protocol):
    """A model that knows its table's time and group columns, as the Auto ones do."""

    time_column_: str | None
    group_column_: str | None


def evaluate_prefit(
    model: BaseEstimator,
    X: TableLike,
    y: NDArray[Any],
    groups: Any,
    scoring: list[str],
    store: IO[bytes],
) -> Evaluation:
    """Score a fitted model beside baselines that are fitted on its training rows."""
    if not isinstance(model, KeepsRows) or get_tags(model).input_tags.pairwise:
        raise TypeError(
            "cv='prefit' takes one of nearkin's predictors, fitted on rows and not on distances."
        )
    training = training_data_of(model)
    train_targets, targets = _encode_targets(model, training.y, y)
    train_features, features = _encode_rows(training, X, type(model).__name__)
    test = _unseen_rows(train_features, training.dropped_fingerprints, features)

    method = "new rows"
    if len(test) < len(y):
        method += f", leaving out {len(y) - len(test):,} that the model had learned"
    given_groups = None if groups is None else group_numbers(groups, X)
    cases = _Cases()
    if training.schema is not None:
        rows = training.schema.align_columns(X, type(model).__name__)
        train_features = _with_added_levels(train_features, training.schema, training.rows)
        features = _with_added_levels(features, training.schema, rows)
        if isinstance(model, _KnowsTimes):
            cases = _Cases.of(model, training.schema, training.rows, rows)
        if cases.times is not None and cases.series is None:
            codes = np.vstack([train_features.codes, features.codes])
            cases = cases._replace(series=series_numbers(codes, features.n_levels, cases.times))

    def score(heading: str, scored: Positions, method: str) -> Evaluation:
        truth = targets.take(scored)
        predictions = predict_test_rows(model, take_rows(X, scored), truth, store)
        baselines = baseline_predictions(
            train_features, train_targets, features.take(scored), truth, store
        )
        both = targets._replace(values=np.append(train_targets.values, truth.values))
        baselines |= cases.naive_forecasts(scored, both, store)
        split = SplitPredictions(scored, predictions, baselines)
        clusterings = cases.clusterings(scored, len(y)) if given_groups is None else [given_groups]
        result = make_evaluation(method, [split], targets, clusterings, scoring)
        return replace(result, heading=heading)

    parts = {heading: test[mask[test]] for heading, mask in cases.masks.items()}
    whole = [heading for heading, part in parts.items() if len(part) == len(test)]
    # Two cases may have the same rows, as when every row is later. Only the last is then scored.
    by_rows = {part.tobytes(): (heading, part) for heading, part in parts.items()}
    others = tuple(
        score(heading, part, "those among the new rows")
        for heading, part in by_rows.values()
        if _MIN_CASE_ROWS <= len(part) < len(test)
    )
    return replace(score(whole[-1] if whole else UNSEEN_ROWS, test, method), others=others)


class _Cases(NamedTuple):
    """Which of the rows to score are later than the training rows, and which are of new groups."""

    masks: Mapping[str, NDArray[np.bool_]] = {}  # By heading.
    n_learned: int = 0
    # These cover the training rows, followed by the rows to score.
    times: Positions | None = None
    groups: Positions | None = None
    series: Positions | None = None  # The groups, or a category that has each time once per level.

    @classmethod
    def of(
        cls, model: _KnowsTimes, schema: Schema, learned: TableLike, given: TableLike
    ) -> "_Cases":
        """Compare two tables that have the schema's columns."""
        n_learned = learned.shape[0]
        masks = {}
        times = groups = None
        if (name := model.time_column_) is not None:
            both = [column_times(schema, table, name) for table in (learned, given)]
            times = time_steps(np.concatenate(both))
            label = time_label(name, schema.year_parts.get(name))
            masks[heading_by(LATER_ROWS, label)] = times[n_learned:] > times[:n_learned].max()
        if (name := model.group_column_) is not None:
            groups = column_groups(schema, learned.column(name), given.column(name))
            is_known = np.isin(groups[n_learned:], groups[:n_learned]) & (groups[n_learned:] >= 0)
            masks[heading_by(NEW_GROUPS, name)] = ~is_known
            if times is not None:
                is_both = np.logical_and(*masks.values())
                masks[heading_by(LATER_ROWS_OF_NEW_GROUPS, label, name)] = is_both
        return cls(masks, n_learned, times, groups, groups)

    def _are_later(self, scored: Positions) -> bool:
        if self.times is None:
            return False
        return bool(self.times[self.n_learned + scored].min() > self.times[: self.n_learned].max())

    def naive_forecasts(
        self, scored: Positions, targets: EncodedTargets, store: IO[bytes]
    ) -> dict[str, Predictions]:
        """Give the baselines for later rows, if all the `scored` rows are such.

        `targets` are those of the training rows, followed by those of the `scored` rows.
        """
        if self.times is None or not self._are_later(scored):
            return {}
        rows = np.append(np.arange(self.n_learned), self.n_learned + scored)
        train, test = np.split(np.arange(len(rows)), [self.n_learned])
        series = take_rows(self.series, rows)
        return naive_forecasts(targets, (train, test), self.times[rows], series, store)

    def clusterings(self, scored: Positions, n_given: int) -> list[Positions]:
        """Cluster the given rows for the bootstrap, as suits the case of the `scored` ones."""
        given = slice(self.n_learned, None)
        if self.times is not None and self._are_later(scored):
            series = None if self.series is None else self.series[given]
            return later_clusterings(self.times[given], series, scored)
        if self.groups is not None:
            found = np.unique(self.groups[given][scored])
            are_new = found[0] >= 0 and not np.isin(found, self.groups[: self.n_learned]).any()
            if are_new and len(found) >= MIN_RESAMPLED_GROUPS:
                return [self.groups[given]]
        return [np.arange(n_given)]


def _with_added_levels(features: Features, schema: Schema, rows: TableLike) -> Features:
    """Give the linear baseline the levels and words that `partial_fit` brought, too."""
    return features._replace(vectors=[*features.vectors, *schema.late_indicators(rows).values()])


def _encode_targets(
    model: KeepsRows, y_train: NDArray[Any], y: NDArray[Any]
) -> tuple[EncodedTargets, EncodedTargets]:
    """Encode the training targets and the given ones, with one numbering of the classes."""
    if is_classifier(model):
        joined = joined_labels(single_output(y_train), y)
        # The model may also have classes that were declared, and have no row.
        joined = joined_labels(joined, cast(Classifier, model).classes_)
    else:
        joined = np.append(y_train, y)
    targets = EncodedTargets.of(joined, is_classifier(model), fitted_costs_of(model))
    n_train = len(y_train)
    return targets.take(slice(n_train)), targets.take(slice(n_train, n_train + len(y)))


def _encode_rows(training: TrainingData, X: TableLike, owner: str) -> tuple[Features, Features]:
    """Encode the training rows and the given ones alike."""
    train_rows = as_rows(training.rows)
    # The model's own schema knows how its dates and percentages were written.
    schema = training.schema or Schema.of(train_rows, numeric_kinds(train_rows))
    return schema.encode(train_rows), schema.encode(schema.align_columns(X, owner))


def _unseen_rows(train: Features, dropped: Fingerprints, given: Features) -> Positions:
    """Give the positions of the given rows that the model was not trained on.

    Where a table has few possible rows, new rows equal training rows by chance. Then all count.
    """
    seen = np.append(train.fingerprints(), dropped)
    fingerprints = given.fingerprints()
    is_seen = np.isin(fingerprints, seen)
    if train.has_chance_duplicates() and is_chance_overlap(seen, fingerprints, is_seen.mean()):
        return np.arange(len(fingerprints))
    if is_seen.all():
        raise ValueError(
            "The model was fitted on these very rows, so their score would flatter it; evaluate it "
            "on other rows, or go by the held-out score of a cross-validation."
        )
    return np.flatnonzero(~is_seen)


def is_chance_overlap(train: Fingerprints, given: Fingerprints, seen_share: float) -> bool:
    """Tell whether the given rows repeat training rows no more than those repeat each other."""
    if np.array_equal(np.sort(train), np.sort(given)):
        return False
    _, counts = np.unique(train, return_counts=True)
    expected_share = counts[counts > 1].sum() / len(train)  # The Good-Turing estimate.
    variance = expected_share * (1 - expected_share) * (1 / len(given) + 2 / len(train))
    return bool(seen_share <= expected_share + _MAX_STANDARD_ERRORS * math.sqrt(variance))
