"""Nested cross-validation: scoring a model on rows that neither its fit nor its tuning has seen."""

from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple, Protocol, runtime_checkable

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from nearkin._utils.arrays import Positions
from nearkin._utils.progress import tracked
from nearkin.model_selection.baselines import baseline_predictions, numeric_kinds
from nearkin.model_selection.grid import GridBase
from nearkin.model_selection.named_scores import checked_scoring
from nearkin.model_selection.outer_splits import (
    DEFAULT_TEST_SHARE,
    OuterSplits,
    split_by_cv,
    split_by_time,
)
from nearkin.model_selection.predictions import EncodedTargets, predict_test_rows
from nearkin.model_selection.prefit import evaluate_prefit
from nearkin.model_selection.probability_store import probability_store
from nearkin.model_selection.result import Evaluation, SplitPredictions, make_evaluation
from nearkin.model_selection.splits import (
    Split,
    TimeSplit,
    group_numbers,
    make_splits,
    split_column_names,
)
from nearkin.predict.targets import as_label_targets, as_number_targets, single_output
from nearkin.tables.containers import count_rows, take_rows, without_columns
from nearkin.tables.schema import Schema, as_rows
from nearkin.tables.table import Table, as_column

_INNER_VALIDATION_SHARE = 0.25  # Of the training rows, for tuning by time.

_Kinds = Mapping[Any, str] | None


@runtime_checkable
class _ReadsTables(Protocol):
    """A model that takes raw tables and encodes their columns itself, as the Auto ones do."""

    kinds: _Kinds
    text_encoder: Any


@runtime_checkable
class _CrossValidates(Protocol):
    """A model that tunes itself by cross-validation."""

    cv: Any


class _Dataset(NamedTuple):
    """The data of an evaluation, as the model takes it and as the baselines do."""

    X: Any
    y: NDArray[Any]
    rows: Any  # A `Table` or a sparse matrix. Unlike `X`, it always has the groups and times.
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
    X: Any,
    y: ArrayLike,
    *,
    cv: Any = None,
    groups: Any = None,
    time: Any = None,
    scoring: str | Sequence[str] | None = None,
    random_state: int = 0,
) -> Evaluation:
    """Score a model on rows that none of its choices has seen, beside two baselines.

    A copy of the model is fitted, with all its tuning, on each split's training rows. The held-out
    predictions of all the splits are scored together.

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
        Each row's time, or its column. The newest fifth is scored, and tuning looks ahead too.
    scoring : str or list of str, optional
        More scores, by scikit-learn's names, such as ``"f1_macro"``. They come first in the result.
    random_state : int, default=0
        Seeds the splits, which follow from the rows' content and not from their order.

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> result = nk.evaluate(nk.KNeighborsClassifierCV(), *load_iris(return_X_y=True))
    >>> result.scores["accuracy"] > 0.9, round(result.baselines["majority"]["accuracy"], 2)
    (True, 0.33)
    """
    score_names = checked_scoring(scoring)
    X = _collected(X)
    y = _checked_y(model, y, X)
    min_rows = 1 if cv == "prefit" else 2
    if len(y) < min_rows:
        raise ValueError(f"There are too few rows to score a model on: {len(y)}.")
    if cv == "prefit":
        with probability_store() as store:
            return evaluate_prefit(model, X, y, groups, score_names, store)

    cv = _outer_cv(model, cv, groups, time)
    model, data = _prepare(model, X, y, cv, groups)
    # The kinds are inferred once, so that every split reads a column alike.
    schema = data.schema(np.arange(len(y)))
    data = data._replace(kinds={name: one.kind for name, one in schema.column_types.items()})

    if isinstance(cv, TimeSplit):
        outer = split_by_time(cv, data.rows, groups)
    else:
        features = schema.encode(data.rows)
        if groups is not None:
            groups = group_numbers(groups, data.rows)
        outer = split_by_cv(cv, data.X, features, data.targets, groups, random_state)
    with probability_store() as store:
        predictions = [
            _fit_and_predict(model, data, outer, split, store)
            for split in tracked("Scoring on held-out rows", outer.splits)
        ]
        return make_evaluation(outer.method, predictions, data.targets, outer.clusters, score_names)


def _collected(X: Any) -> Any:
    """Compute a lazy data frame; anything else passes through."""
    frame = nw.from_native(X, pass_through=True)
    return frame.collect().to_native() if isinstance(frame, nw.LazyFrame) else X


def _checked_y(model: BaseEstimator, y: ArrayLike, X: Any) -> NDArray[Any]:
    if is_classifier(model):
        return single_output(as_label_targets(y, count_rows(X), "evaluate"))
    if is_regressor(model):
        return single_output(as_number_targets(y, count_rows(X), "evaluate"))
    raise TypeError(f"evaluate takes a classifier or a regressor; got a {type(model).__name__}.")


def _outer_cv(model: BaseEstimator, cv: Any, groups: Any, time: Any) -> Any:
    """Give `cv`, or the `TimeSplit` that `time` or the model's own tuning calls for."""
    if time is not None:
        if groups is not None or cv is not None:
            raise ValueError(
                "With time, the newest rows are held out; pass neither groups nor cv too."
            )
        return TimeSplit(time, validation=0, test=DEFAULT_TEST_SHARE)
    if cv is None and isinstance(model, _CrossValidates) and isinstance(model.cv, TimeSplit):
        return model.cv
    return cv


def _prepare(
    model: BaseEstimator, X: Any, y: NDArray[Any], cv: Any, groups: Any
) -> tuple[BaseEstimator, _Dataset]:
    """Read the data, and hide the columns that only say how to split from model and baselines."""
    rows = Table([as_column(X, "text")]) if _is_flat(X) else as_rows(X)
    if isinstance(model, _ReadsTables):
        kinds = model.kinds
        if isinstance(groups, str):  # A column of times stays: such a model can use a trend.
            kinds = _ignoring(kinds, [groups])
            model = clone(model).set_params(kinds=kinds)
    else:
        kinds = numeric_kinds(rows)
        if names := split_column_names(cv, groups):
            kinds = _ignoring(kinds, names)
            X = without_columns(X, names)
    return model, _Dataset(X, y, rows, EncodedTargets.of(y, is_classifier(model)), kinds)


def _is_flat(X: Any) -> bool:
    """Tell whether `X` is a single column, such as the texts that a vectoriser takes."""
    return len(X.shape) == 1 if hasattr(X, "shape") else isinstance(X[0], str)


def _ignoring(kinds: _Kinds, names: list[str]) -> dict[Any, str]:
    return {**(kinds or {}), **dict.fromkeys(names, "ignore")}


def _fit_and_predict(
    model: BaseEstimator, data: _Dataset, outer: OuterSplits, split: Split, store: IO[bytes]
) -> SplitPredictions:
    """Fit the model and the baselines on a split's training rows, and predict its test rows."""
    train, test = split
    X_train, X_test = take_rows(data.X, train), take_rows(data.X, test)
    if get_tags(model).input_tags.pairwise:  # The columns are the distances to training rows.
        X_train = take_rows(X_train.T, train).T
        X_test = take_rows(X_test.T, train).T
    groups = take_rows(outer.groups, train)
    times = take_rows(outer.times, train)
    fitted = _fit_clone(model, X_train, data.y[train], groups, times)

    text_encoder = model.text_encoder if isinstance(model, _ReadsTables) else None
    features = data.schema(train, text_encoder).encode(data.rows)
    train_targets, test_targets = data.targets.take(train), data.targets.take(test)
    return SplitPredictions(
        test,
        predict_test_rows(fitted, X_test, test_targets, store),
        baseline_predictions(
            features.take(train), train_targets, features.take(test), test_targets, store
        ),
    )


def _fit_clone(
    model: BaseEstimator, X: Any, y: NDArray[Any], groups: Positions | None, times: Positions | None
) -> BaseEstimator:
    """Fit a copy, whose inner splits respect the groups or times as the outer ones do."""
    model = clone(model)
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
