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
    LAST_KNOWN,
    baseline_predictions,
    last_known_predictions,
    numeric_kinds,
)
from nearkin.model_selection.evaluation.result import (
    LATER_ROWS,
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
    time_ranks,
)
from nearkin.predict.classes import joined_labels
from nearkin.predict.targets import single_output
from nearkin.tables.containers import take_rows
from nearkin.tables.schema import Features, Schema, as_rows

Fingerprints = NDArray[np.uint64]

_MAX_STANDARD_ERRORS = 4  # By which the share of repeated rows may exceed the share expected.
_MIN_CASE_ROWS = 10  # Fewer later rows, or rows of new groups, get no score of their own.
_MIN_RESAMPLED_GROUPS = 5  # With fewer groups, the bootstrap resamples rows instead.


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
    clusters = np.arange(len(y)) if groups is None else group_numbers(groups, X)
    cases = _Cases()
    if training.schema is not None:
        rows = training.schema.align_columns(X, type(model).__name__)
        train_features = _with_added_levels(train_features, training.schema, training.rows)
        features = _with_added_levels(features, training.schema, rows)
        if isinstance(model, _KnowsTimes):
            cases = _Cases.of(model, training.schema, training.rows, rows)

    def score(heading: str, scored: Positions, method: str) -> Evaluation:
        truth = targets.take(scored)
        predictions = predict_test_rows(model, take_rows(X, scored), truth, store)
        baselines = baseline_predictions(
            train_features, train_targets, features.take(scored), truth, store
        )
        both = targets._replace(values=np.append(train_targets.values, truth.values))
        if last_known := cases.last_known(scored, both, store):
            baselines[LAST_KNOWN] = last_known
        split = SplitPredictions(scored, predictions, baselines)
        own_clusters = cases.new_groups(scored) if groups is None else None
        result = make_evaluation(
            method, [split], targets, clusters if own_clusters is None else own_clusters, scoring
        )
        return replace(result, heading=heading)

    parts = {heading: test[mask[test]] for heading, mask in cases.masks.items()}
    whole = [heading for heading, part in parts.items() if len(part) == len(test)]
    others = tuple(
        score(heading, part, "those among the new rows")
        for heading, part in parts.items()
        if _MIN_CASE_ROWS <= len(part) < len(test)
    )
    return replace(score(whole[0] if whole else UNSEEN_ROWS, test, method), others=others)


class _Cases(NamedTuple):
    """Which of the rows to score are later than the training rows, and which are of new groups."""

    masks: Mapping[str, NDArray[np.bool_]] = {}  # By heading.
    n_learned: int = 0
    # These two cover the training rows, followed by the rows to score.
    times: Positions | None = None
    groups: Positions | None = None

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
            times = time_ranks(np.concatenate(both))
            masks[heading_by(LATER_ROWS, time_label(schema, name))] = (
                times[n_learned:] > times[:n_learned].max()
            )
        if (name := model.group_column_) is not None:
            groups = column_groups(schema, learned.column(name), given.column(name))
            is_known = np.isin(groups[n_learned:], groups[:n_learned]) & (groups[n_learned:] >= 0)
            masks[heading_by(NEW_GROUPS, name)] = ~is_known
        return cls(masks, n_learned, times, groups)

    def last_known(
        self, scored: Positions, targets: EncodedTargets, store: IO[bytes]
    ) -> Predictions | None:
        """Give the last known value baseline, if all the `scored` rows are later rows.

        `targets` are those of the training rows, followed by those of the `scored` rows.
        """
        if self.times is None:
            return None
        rows = np.append(np.arange(self.n_learned), self.n_learned + scored)
        train, test = np.split(np.arange(len(rows)), [self.n_learned])
        times = self.times[rows]
        if times[test].min() <= times[train].max():
            return None
        groups = None if self.groups is None else self.groups[rows]
        return last_known_predictions(targets, (train, test), times, groups, store)

    def new_groups(self, scored: Positions) -> Positions | None:
        """Give the groups as bootstrap clusters, if the `scored` rows are all of new groups."""
        if self.groups is None:
            return None
        learned, given = np.split(self.groups, [self.n_learned])
        found = np.unique(given[scored])
        if len(found) < _MIN_RESAMPLED_GROUPS or found[0] < 0 or np.isin(found, learned).any():
            return None
        return given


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
