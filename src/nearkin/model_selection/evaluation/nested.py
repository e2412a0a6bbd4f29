"""Nested cross-validation: scoring a model on rows that neither its fit nor its tuning has seen."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import IO, Any, NamedTuple, Protocol, runtime_checkable

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from nearkin._utils.arrays import Positions, TableLike, TargetsLike
from nearkin._utils.progress import as_job, tracked
from nearkin.estimators.decisions import DecidesByCost, checked_costs, costs_among
from nearkin.metrics.padded_series import as_rectangle
from nearkin.model_selection.evaluation.baselines import (
    baseline_predictions,
    naive_forecasts,
    numeric_kinds,
    series_numbers,
)
from nearkin.model_selection.evaluation.case_keys import CaseKeys
from nearkin.model_selection.evaluation.outer_splits import (
    DEFAULT_TEST_SHARE,
    OuterSplits,
    split_by_cv,
    split_by_time,
    split_by_time_and_group,
)
from nearkin.model_selection.evaluation.prefit import evaluate_prefit
from nearkin.model_selection.evaluation.result import (
    FAMILIAR_ROWS,
    LATER_ROWS,
    LATER_ROWS_OF_NEW_GROUPS,
    NEW_GROUPS,
    UNSEEN_ROWS,
    Evaluation,
    SplitPredictions,
    make_evaluation,
)
from nearkin.model_selection.scoring.bootstrap import checked_scoring
from nearkin.model_selection.scoring.predictions import (
    EncodedTargets,
    predict_test_rows,
    probability_store,
)
from nearkin.model_selection.search_cv import GridBase
from nearkin.model_selection.splits.cv_splits import (
    Split,
    TimeSplit,
    is_fold_count_or_share,
    make_splits,
    split_column_names,
    take_split,
)
from nearkin.model_selection.splits.structure import find_structure, kinds_with_groups
from nearkin.predict.targets import as_label_targets, as_number_targets, single_output
from nearkin.tables.containers import count_rows, take_rows, without_columns
from nearkin.tables.conversion import as_column
from nearkin.tables.schema import Schema, as_rows
from nearkin.tables.table import Table
from nearkin.tables.time_series import DTW

_INNER_VALIDATION_SHARE = 0.25  # Of the training rows, for tuning by time.

_NEWEST = TimeSplit(validation=0, test=DEFAULT_TEST_SHARE)

_STATUS = "Scoring on held-out rows"

_Kinds = Mapping[Any, str] | None


@runtime_checkable
class _ReadsTables(Protocol):
    """A model that takes raw tables and encodes their columns itself, as the Auto ones do."""

    kinds: _Kinds
    text_encoder: Any


@runtime_checkable
class _TunesByCase(Protocol):
    """A model that tunes separately for later rows and new groups, which shuffled folds skip."""

    def _fit_for_familiar_rows(self, X: TableLike, y: TargetsLike) -> Any: ...


class _Dataset(NamedTuple):
    """The data of an evaluation, as the model takes it and as the baselines do."""

    X: TableLike
    y: NDArray[Any]
    rows: TableLike  # A `Table` or a sparse matrix. Unlike `X`, it always has the groups and times.
    targets: EncodedTargets
    kinds: _Kinds

    def schema(self, train: Positions, text_encoder: Any = None) -> Schema:
        """Fit the columns' encodings on some rows."""
        target = as_column(self.y[train], "y")
        is_regression = not self.targets.is_classification
        rows = take_rows(self.rows, train)
        return Schema.of(rows, self.kinds, text_encoder, target, is_regression)


def evaluate(
    model: BaseEstimator,
    X: TableLike,
    y: ArrayLike,
    *,
    cv: Any = None,
    groups: Any = None,
    time: Any = None,
    scoring: str | Sequence[str] | None = None,
    random_state: int = 0,
) -> Evaluation:
    """Score a model on rows that none of its choices has seen, beside simple baselines.

    A copy of the model is fitted, with all its tuning, on each split's training rows. The held-out
    predictions of all the splits are scored together.

    If the targets depend on a date or on a column of groups, later rows and new groups are scored
    too; see `Evaluation.by_case`. Passing `groups`, `time` or a splitter gives that one score.
    Passing both `groups` and `time` scores the later rows of new groups. If they name an Auto
    model's columns, its other cases are scored too.

    Parameters
    ----------
    model : classifier or regressor
        One of nearkin's, or any other that follows scikit-learn. It is not changed.
    X : data frame, array-like or sparse matrix of shape (n_rows, n_columns)
    y : array-like of shape (n_rows,)
    cv : int, float, splitter or "prefit", optional
        A number of folds, a share to hold out, `TimeSplit` or any of scikit-learn's splitters. By
        default 5 folds, or a fifth of more than 20,000 rows. ``"prefit"`` scores a fitted model as
        it is, on those of the rows that it has not learned.
    groups : array-like of shape (n_rows,) or str, optional
        Each row's group, or its column. A group is held out whole, in the model's tuning too.
    time : array-like of shape (n_rows,) or str, optional
        Each row's time, or its column. The newest fifth is scored; tuning also splits by time.
    scoring : str or list of str, optional
        More scores, by scikit-learn's names, such as ``"f1_macro"``. They come first in the result.
    random_state : int, default=0
        Seeds the splits, which follow from the rows' content and not from their order.

    Returns
    -------
    Evaluation

    Notes
    -----
    An interval is the middle 95% of 1,000 resamplings of the rows or the groups, or of 200 for a
    score that scikit-learn computes. Later rows are also resampled by stretches of time. Accuracy's
    interval is widened to Wilson's, and the AUC's to Newcombe's, so that a perfect score on few
    rows is not taken as certain.

    With more than two classes, the AUC and average precision are means over the classes, each
    against the rest.

    The linear baseline reads standardised numbers, one-hot categories and the model's own text
    vectors. A column that is named as `groups` or `time` is not used as a feature, except for an
    Auto model's time column.

    Where rows repeat by chance, as in a table of a few categories, ``"prefit"`` also scores a
    repeat of a learned row.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> result = nk.evaluate(nk.KNeighborsClassifierCV(), *load_iris(return_X_y=True))
    >>> result.scores["accuracy"] > 0.9, round(result.baselines["majority"]["accuracy"], 2)
    (True, 0.33)
    """
    return _evaluate(model, X, y, cv, groups, time, checked_scoring(scoring), random_state)


def evaluate_on_fewest_splits(
    model: BaseEstimator, X: TableLike, y: ArrayLike, groups: Any, time: Any
) -> Evaluation:
    """Do as `evaluate` does, but stop once the folds have scored enough rows."""
    return _evaluate(model, X, y, None, groups, time, [], 0, may_skip_folds=True)


@as_job(_STATUS)
def _evaluate(
    model: BaseEstimator,
    X: TableLike,
    y: ArrayLike,
    cv: Any,
    groups: Any,
    time: Any,
    score_names: list[str],
    seed: int,
    may_skip_folds: bool = False,
) -> Evaluation:
    if isinstance(metric := getattr(model, "metric", None), str) and metric == DTW:
        X = X if isinstance(X, Table) else as_rectangle(X, "X")  # The baselines need columns.
    X = _collected(X)
    y = _checked_y(model, y, X)
    min_rows = 1 if cv == "prefit" else 2
    if len(y) < min_rows:
        raise ValueError(f"There are too few rows to score a model on: {len(y)}.")
    if time is not None and cv is not None:
        raise ValueError("With time, the newest rows are held out; do not pass cv too.")
    if cv == "prefit":
        with probability_store() as store:
            return evaluate_prefit(model, X, y, groups, score_names, store)

    cv = _outer_cv(model, cv, time)
    model, data, group_column = _prepare(model, X, y, cv, groups, time)
    # The kinds are inferred once, so that every split reads a column alike.
    schema = data.schema(np.arange(len(y)))
    data = data._replace(kinds={name: one.kind for name, one in schema.column_types.items()})

    features = schema.encode(data.rows)
    keys = CaseKeys()
    is_by_time = isinstance(cv, TimeSplit)
    if groups is not None and (time is not None or not is_by_time):
        keys = keys.with_groups(groups, data.rows)
    elif (is_by_time or is_fold_count_or_share(cv)) and not get_tags(model).input_tags.pairwise:
        is_regression = not data.targets.is_classification
        found = find_structure(data.rows, schema, features, data.targets.values, is_regression)
        keys, group_column = CaseKeys.found(data.rows, schema, found), found.group
    if is_by_time:
        keys = keys.with_times(cv, data.rows, groups)

    def split(case: str) -> OuterSplits:
        if case not in (LATER_ROWS, LATER_ROWS_OF_NEW_GROUPS):
            by = None if case == FAMILIAR_ROWS else keys.groups
            folds = None if is_by_time else cv
            outer = split_by_cv(folds, data.X, features, data.targets, by, seed, may_skip_folds)
            return outer._replace(is_familiar=case == FAMILIAR_ROWS)
        assert keys.times is not None
        series = keys.groups
        if series is None:
            series = series_numbers(features.codes, features.n_levels, keys.times)
        outer = split_by_time(cv if is_by_time else _NEWEST, keys.times, series)
        if case == LATER_ROWS:
            return outer
        assert keys.groups is not None
        return split_by_time_and_group(outer, keys.groups, np.argsort(features.hashes(seed)))

    def score(case: str) -> Evaluation:
        own = model
        is_new = case in (NEW_GROUPS, LATER_ROWS_OF_NEW_GROUPS)
        if is_new and group_column is not None and isinstance(model, _ReadsTables):
            # The group's name says nothing about a new group.
            own = clone(model).set_params(kinds=_ignoring(data.kinds, [group_column]))
        return _score(own, data, split(case), score_names, keys.heading(case))

    main, *others = _cases_to_score(cv, groups, time, keys, uses_groups=group_column is not None)
    result = score(main)
    for case in others:
        try:
            result = replace(result, others=(*result.others, score(case)))
        except ValueError as error:  # A pipeline may refuse an unseen category, for example.
            warnings.warn(f"{keys.heading(case)} could not be scored: {error}", stacklevel=4)
    return result


def _cases_to_score(
    cv: Any, groups: Any, time: Any, keys: CaseKeys, uses_groups: bool
) -> list[str]:
    """List the case that the user asked for, and then any that are scored unasked."""
    if time is not None and groups is not None:
        others = [FAMILIAR_ROWS, LATER_ROWS, NEW_GROUPS] if uses_groups else []
        return [LATER_ROWS_OF_NEW_GROUPS, *others]
    if isinstance(cv, TimeSplit):
        return [LATER_ROWS]
    if groups is not None:
        return [NEW_GROUPS if is_fold_count_or_share(cv) else UNSEEN_ROWS]
    return [FAMILIAR_ROWS, *keys.cases()] if keys.cases() else [UNSEEN_ROWS]


def _score(
    model: BaseEstimator, data: _Dataset, outer: OuterSplits, scoring: list[str], heading: str
) -> Evaluation:
    with probability_store() as store:
        predictions = [
            _fit_and_predict(model, data, outer, split, store)
            for split in tracked(_STATUS, outer.splits)
        ]
        result = make_evaluation(
            outer.method, predictions, data.targets, outer.clusterings, scoring
        )
    return replace(result, heading=heading)


def _collected(X: TableLike) -> Any:
    """Compute a lazy data frame; anything else passes through."""
    frame = nw.from_native(X, pass_through=True)
    return frame.collect().to_native() if isinstance(frame, nw.LazyFrame) else X


def _checked_y(model: BaseEstimator, y: ArrayLike, X: TableLike) -> NDArray[Any]:
    if is_classifier(model):
        return single_output(as_label_targets(y, count_rows(X), "evaluate"))
    if is_regressor(model):
        return single_output(as_number_targets(y, count_rows(X), "evaluate"))
    raise TypeError(f"evaluate takes a classifier or a regressor; got a {type(model).__name__}.")


def _outer_cv(model: BaseEstimator, cv: Any, time: Any) -> Any:
    """Give `cv`, or the `TimeSplit` that `time` or the model's own tuning calls for."""
    if time is not None:
        return TimeSplit(time, validation=0, test=DEFAULT_TEST_SHARE)
    if cv is None and isinstance(getattr(model, "cv", None), TimeSplit):
        return model.cv
    return cv


def _prepare(
    model: BaseEstimator, X: TableLike, y: NDArray[Any], cv: Any, groups: Any, time: Any
) -> tuple[BaseEstimator, _Dataset, str | None]:
    """Read the data. Hide the columns of groups and times from the model and the baselines.

    Also name the column of groups, if the model uses it all the same; see `kinds_with_groups`.
    """
    group_column = None
    rows = Table([as_column(X, "text")]) if _is_flat(X) else as_rows(X)
    if isinstance(model, _ReadsTables):
        kinds = model.kinds
        if isinstance(groups, str):  # The time column stays, as such a model can use a trend.
            kinds, group_column = kinds_with_groups(rows, kinds, groups, time)
            if group_column is None:
                kinds = _ignoring(kinds, [groups])
            model = clone(model).set_params(kinds=kinds)
    else:
        kinds = numeric_kinds(rows)
        if names := split_column_names(cv, groups):
            kinds = _ignoring(kinds, names)
            X = without_columns(X, names)
    targets = EncodedTargets.of(y, is_classifier(model))
    if (step := _step_with_costs(model)) is not None and targets.classes is not None:
        targets = targets._replace(costs=checked_costs(step.costs, targets.classes))
    return model, _Dataset(X, y, rows, targets, kinds), group_column


def _step_with_costs(model: BaseEstimator) -> DecidesByCost | None:
    """Give the model, or the last step of a pipeline, if that has `costs`."""
    if isinstance(model, Pipeline):
        return _step_with_costs(model[-1])
    return model if isinstance(model, DecidesByCost) and model.costs is not None else None


def _is_flat(X: TableLike) -> bool:
    """Tell whether `X` is a single column, such as the texts that a vectoriser takes."""
    return len(X.shape) == 1 if hasattr(X, "shape") else isinstance(X[0], str)


def _ignoring(kinds: _Kinds, names: list[str]) -> dict[Any, str]:
    return {**(kinds or {}), **dict.fromkeys(names, "ignore")}


def _fit_and_predict(
    model: BaseEstimator, data: _Dataset, outer: OuterSplits, split: Split, store: IO[bytes]
) -> SplitPredictions:
    """Fit the model and the baselines on a split's training rows, and predict its test rows."""
    train, test = split
    X_train, X_test = take_split(data.X, split, get_tags(model).input_tags.pairwise)
    groups = take_rows(outer.groups, train)
    times = take_rows(outer.times, train)
    model = clone(model)
    if (step := _step_with_costs(model)) is not None:
        step.costs = costs_among(step.costs, data.y[train])
    if outer.is_familiar and isinstance(model, _TunesByCase):
        fitted = model._fit_for_familiar_rows(X_train, data.y[train])
    else:
        fitted = _fit(model, X_train, data.y[train], groups, times)

    text_encoder = model.text_encoder if isinstance(model, _ReadsTables) else None
    features = data.schema(train, text_encoder).encode(data.rows)
    train_targets, test_targets = data.targets.take(train), data.targets.take(test)
    predictions = predict_test_rows(fitted, X_test, test_targets, store)
    baselines = baseline_predictions(
        features.take(train), train_targets, features.take(test), test_targets, store
    )
    if outer.times is not None:
        baselines |= naive_forecasts(data.targets, split, outer.times, outer.series, store)
    return SplitPredictions(test, predictions, baselines)


def _fit(
    model: BaseEstimator,
    X: TableLike,
    y: NDArray[Any],
    groups: Positions | None,
    times: Positions | None,
) -> BaseEstimator:
    """Fit a model so that its inner splits respect the groups or times as the outer ones do."""
    has_groups = groups is not None and len(set(groups)) > 1
    if times is None and not has_groups:
        return model.fit(X, y)
    if has_fit_parameter(model, "time"):
        return model.fit(X, y, groups=groups, time=times)
    for step in model, *model.get_params().values():  # Those of a pipeline too.
        if isinstance(step, GridBase | GridSearchCV | RandomizedSearchCV):
            cv = step.cv if times is None else TimeSplit(times, _INNER_VALIDATION_SHARE, test=0)
            step.cv = make_splits(cv, y, y, groups, is_classifier(step))
    return model.fit(X, y)
