"""Scoring a model on rows that none of its choices has seen."""

import math
import warnings
from typing import Any, NamedTuple, cast

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import base
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from nearkin._utils.arrays import Positions
from nearkin._utils.progress import tracked
from nearkin.estimators.classifiers import predicts_argmax
from nearkin.estimators.probabilities import probability_blocks
from nearkin.estimators.protocols import Classifier, KeepsRows, training_data_of
from nearkin.model_selection.baselines import MAX_LINEAR_CLASSES, linear_baseline
from nearkin.model_selection.grid import GridBase
from nearkin.model_selection.result import Evaluation, Predictions, score_predictions
from nearkin.model_selection.splits import Split, TimeSplit, group_numbers, make_splits
from nearkin.predict.classes import encode_labels, joined_labels
from nearkin.predict.targets import as_label_targets, as_number_targets, single_output
from nearkin.tables.containers import count_rows, take_rows, without_columns
from nearkin.tables.schema import Features, Schema, as_rows
from nearkin.tables.table import Table, as_column

_FOLDS, _HELD_OUT = 5, 0.2
_MAX_FOLDED_ROWS = 20_000  # With more, one held-out part gives a narrow enough interval.
_TIME_BLOCKS = 20


class _Targets(NamedTuple):
    """The labels of all the rows as class numbers, or their amounts."""

    numbers: NDArray[Any]
    classes: NDArray[Any] | None

    @classmethod
    def of(cls, y: NDArray[Any], is_classifier: bool) -> "_Targets":
        return cls(*encode_labels(y)[::-1]) if is_classifier else cls(y, None)

    def named(self, numbers: NDArray[Any]) -> NDArray[Any]:
        return numbers if self.classes is None else self.classes[numbers]


def _predictions(
    model: Any, X: Any, truth: NDArray[Any], classes: NDArray[Any] | None
) -> Predictions:
    """Predict; a classifier's labels are numbered by their place among `classes`."""
    if classes is None:
        return Predictions(np.ravel(model.predict(X)), None)
    if not hasattr(model, "predict_proba"):
        return Predictions(np.searchsorted(classes, model.predict(X)), None)
    known, column_of = np.searchsorted(classes, model.classes_), np.full(len(classes), -1)
    column_of[known] = np.arange(len(known))
    columns, given, answers = column_of[truth], np.empty(len(truth)), np.empty(len(truth), np.intp)
    for block, (probabilities,) in probability_blocks(model, X):
        given[block] = probabilities[np.arange(len(probabilities)), columns[block]]
        answers[block] = known[probabilities.argmax(axis=1)]
    if not predicts_argmax(model):
        answers = np.searchsorted(classes, model.predict(X))
    return Predictions(answers, np.where(columns < 0, 0.0, given))


def _baselines(
    features: tuple[Features, Features], targets: _Targets, split: Split
) -> dict[str, Predictions]:
    y, truth = (targets.numbers[side] for side in split)
    if targets.classes is None:
        found = {"mean": Predictions(np.full(len(truth), y.mean()), None)}
    else:
        shares = np.bincount(y, minlength=len(targets.classes)) / len(y)
        found = {"majority": Predictions(np.full(len(truth), shares.argmax()), shares[truth])}
    if targets.classes is None or len(targets.classes) <= MAX_LINEAR_CLASSES:
        numbers = None if targets.classes is None else np.arange(len(targets.classes))
        model, asked = linear_baseline(*features, y, numbers is not None)
        found["linear"] = _predictions(model, asked, truth, numbers)
    return found


def _graded(
    method: str,
    parts: list[dict[str, Predictions]],
    targets: _Targets,
    rows: Positions,
    units: Positions,
) -> Evaluation:
    truth, pooled = targets.numbers[rows], {}
    for name in parts[0]:
        answers, probabilities = zip(*(part[name] for part in parts), strict=True)
        has_probabilities = probabilities[0] is not None
        pooled[name] = Predictions(
            np.concatenate(answers), np.concatenate(probabilities) if has_probabilities else None
        )
    cards = {
        name: score_predictions(truth, one, targets.classes is not None, units)
        for name, one in pooled.items()
    }
    scores, intervals = cards.pop("model")
    baselines = {name: card[0] for name, card in cards.items()}
    named = targets.named(truth), targets.named(pooled["model"].answers)
    return Evaluation(method, scores, intervals, baselines, rows, *named, targets.classes)


def _unseen(learned: NDArray[np.uint64], offered: NDArray[np.uint64], by_chance: bool) -> Positions:
    """Leave out rows that were learned, unless as many repeats are expected by chance."""
    counts = np.unique(learned, return_counts=True)[1]
    natural, is_seen = counts[counts > 1].sum() / len(learned), np.isin(offered, learned)
    doubt = 4 * math.sqrt(natural * (1 - natural) * (1 / len(offered) + 2 / len(learned)))
    is_same = np.array_equal(np.sort(learned), np.sort(offered))
    if by_chance and is_seen.mean() <= natural + doubt and not is_same:
        return np.arange(len(offered))
    if is_seen.all():
        raise ValueError(
            "The model was fitted on these very rows, so their score would flatter it; evaluate it "
            "on other rows, or go by the held-out score of a cross-validation."
        )
    return np.flatnonzero(~is_seen)


def _evaluate_fitted(model: Any, X: Any, y: NDArray[Any], groups: Any) -> Evaluation:
    if not isinstance(model, KeepsRows) or get_tags(model).input_tags.pairwise:
        raise TypeError(
            "cv='prefit' takes one of nearkin's predictors, fitted on rows and not on distances."
        )
    learned, learned_y, schema, dropped = training_data_of(model)
    is_classifier, learned = base.is_classifier(model), as_rows(learned)
    both = joined_labels(single_output(learned_y), y) if is_classifier else np.append(learned_y, y)
    known = joined_labels(both, cast(Classifier, model).classes_) if is_classifier else both
    targets, sides = (
        _Targets.of(known, is_classifier),
        np.split(np.arange(len(both)), [len(learned_y)]),
    )
    # The model's own schema knows how its dates and percentages were written.
    schema = schema or Schema.of(learned, _plain_kinds(learned))
    features = (
        schema.encode(learned),
        schema.encode(schema.align_columns(as_rows(X), type(model).__name__)),
    )
    seen = np.append(features[0].fingerprints(), dropped)
    rows = _unseen(seen, features[1].fingerprints(), features[0].has_chance_duplicates())
    split, n_seen = (sides[0], sides[1][rows]), len(y) - len(rows)
    part = {
        "model": _predictions(model, take_rows(X, rows), targets.numbers[split[1]], targets.classes)
    }
    part |= _baselines((features[0], features[1].take(rows)), targets, split)
    method = "new rows" + (f", leaving out {n_seen:,} that the model had learned" if n_seen else "")
    units = rows if groups is None else group_numbers(groups, X)[rows]
    return _graded(method, [part], targets._replace(numbers=targets.numbers[sides[1]]), rows, units)


def _plain_kinds(rows: Any) -> dict[Any, str] | None:
    """Read all numbers as numbers, as an estimator that does not read tables sees them."""
    columns = getattr(rows, "columns", [])
    return {one.name: "number" for one in columns if one.values.dtype.kind in "fiub"} or None


def _fit_within(model: Any, X: Any, y: NDArray[Any], groups: Any, times: Any) -> Any:
    """Fit a copy, whose own tuning holds rows out in the way that the evaluation does."""
    model = base.clone(model)
    if times is None and (groups is None or len(set(groups)) < 2):
        return model.fit(X, y)
    if has_fit_parameter(model, "time"):
        return model.fit(X, y, groups=groups, time=times)
    for part in model, *model.get_params().values():
        if isinstance(part, GridBase | GridSearchCV | RandomizedSearchCV):
            cv = part.cv if times is None else TimeSplit(times, 0.25, 0)
            part.cv = make_splits(cv, y, y, groups, base.is_classifier(part))
    return model.fit(X, y)


def _outer_splits(
    cv: Any, X: Any, targets: _Targets, order: Positions, groups: Any, seed: int, by_group: str
) -> tuple[list[Split], str]:
    is_classifier = targets.classes is not None
    if not isinstance(cv, int | float | np.number | None):
        return make_splits(cv, X, targets.numbers, groups, is_classifier), type(cv).__name__
    if cv is None:
        cv = min(_FOLDS, len(order)) if len(order) <= _MAX_FOLDED_ROWS else _HELD_OUT
    with warnings.catch_warnings():  # Rare classes are scored like any others.
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        splits = make_splits(
            cv, order, targets.numbers[order], take_rows(groups, order), is_classifier, seed
        )
    method = f"a hold-out{by_group}" if isinstance(cv, float) else f"{len(splits)} folds{by_group}"
    return [(order[train], order[test]) for train, test in splits], method


def evaluate(
    model: Any,
    X: Any,
    y: ArrayLike,
    *,
    cv: Any = None,
    groups: Any = None,
    time: Any = None,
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
    is_classifier, frame = base.is_classifier(model), nw.from_native(X, pass_through=True)
    X = frame.collect().to_native() if isinstance(frame, nw.LazyFrame) else X
    if not (is_classifier or base.is_regressor(model)):
        raise TypeError(
            f"evaluate takes a classifier or a regressor; got a {type(model).__name__}."
        )
    y = single_output(
        (as_label_targets if is_classifier else as_number_targets)(y, count_rows(X), "evaluate")
    )
    if len(y) < 1 + (cv != "prefit"):
        raise ValueError(f"There are too few rows to score a model on: {len(y)}.")
    if cv == "prefit":
        return _evaluate_fitted(model, X, y, groups)
    if cv is None and time is None and isinstance(getattr(model, "cv", None), TimeSplit):
        cv = model.cv
    if time is not None and (groups is not None or cv is not None):
        raise ValueError("With time, the newest rows are held out; pass neither groups nor cv too.")

    is_flat = len(X.shape) == 1 if hasattr(X, "shape") else isinstance(X[0], str)
    rows = Table([as_column(X, "text")]) if is_flat else as_rows(X)
    targets, reads_tables = _Targets.of(y, is_classifier), "kinds" in model.get_params()
    kinds = model.kinds if reads_tables else _plain_kinds(rows)
    named = [groups] if reads_tables else [groups, time, getattr(cv, "time", None)]
    if named := [name for name in named if isinstance(name, str)]:
        kinds = {**(kinds or {}), **dict.fromkeys(named, "ignore")}
        model, X = (
            (base.clone(model).set_params(kinds=kinds), X)
            if reads_tables
            else (model, without_columns(X, named))
        )

    def read(some: Positions, text_encoder: Any = None) -> Schema:
        return Schema.of(
            take_rows(rows, some), kinds, text_encoder, as_column(y[some], "y"), not is_classifier
        )

    whole = read(np.arange(len(y)))
    kinds, content = (
        {name: kind for name, (kind, _) in whole.column_types.items()},
        whole.encode(rows).with_number(targets.numbers),
    )
    order, times = np.argsort(content.hashes(random_state), kind="stable"), None
    if time is not None or isinstance(cv, TimeSplit):
        by_time = TimeSplit(time, 0, _HELD_OUT) if cv is None else cv
        if not by_time.test:
            raise ValueError("A TimeSplit with test=0 has no rows to score.")
        times, (*earlier, test) = by_time.numbers(rows, groups), by_time.parts(rows, groups)
        splits, method, groups = (
            [(np.union1d(*earlier), test)],
            "the newest, after fitting on the older",
            None,
        )
        units = np.searchsorted(np.sort(times[test]), times) * _TIME_BLOCKS // len(test)
    else:
        manner = " by group" if groups is not None else ", with each row's copies"
        groups = content.copies() if groups is None else group_numbers(groups, rows)
        splits, method = _outer_splits(
            cv, X, targets, order, groups, random_state, manner * (groups is not None)
        )
        units = np.argsort(order) if groups is None else groups

    parts = []
    for split in tracked("Scoring on held-out rows", splits):
        (train, test), (learned, held) = split, (take_rows(X, side) for side in split)
        if get_tags(model).input_tags.pairwise:
            learned, held = (take_rows(side.T, train).T for side in (learned, held))
        fitted = _fit_within(
            model, learned, y[train], take_rows(groups, train), take_rows(times, train)
        )
        features = read(train, getattr(model, "text_encoder", None)).encode(rows)
        part = {"model": _predictions(fitted, held, targets.numbers[test], targets.classes)}
        parts.append(part | _baselines((features.take(train), features.take(test)), targets, split))
    scored = np.concatenate([test for _, test in splits])
    return _graded(method, parts, targets, scored, units[scored])
