"""A saved model on a file: predictions for every row, or a score."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute
from sklearn.base import is_classifier, is_regressor

from nearkin._utils.progress import report
from nearkin._utils.threads import blocks
from nearkin.auto.base import AutoBase
from nearkin.auto.estimators import AutoRegressor
from nearkin.estimators.classifiers import predicts_argmax
from nearkin.estimators.probabilities import is_unsure, rows_at_once
from nearkin.estimators.protocols import Predictor
from nearkin.explain.explanation import Explanation
from nearkin.io.reading import Dialect, read_chunks, read_whole
from nearkin.model_selection.evaluation import evaluate
from nearkin.model_selection.result import Evaluation
from nearkin.storage.model_file import load
from nearkin.tables.cells import as_numbers
from nearkin.tables.table import Table, to_text
from nearkin.workflow.labels import labeled_rows


class UncertaintyOptions(NamedTuple):
    """How unsureness is shown."""

    coverage: float
    min_probability: float  # A classifier abstains below this,
    on_far_out: bool  # and, if told to, on far-out rows.


def load_predictor(path: Path) -> Any:
    """Load a fitted classifier or regressor."""
    model = load(path)
    if not isinstance(model, Predictor) or not hasattr(model, "n_features_in_"):
        raise ValueError(
            f"{path} holds a {type(model).__name__}, and not a fitted classifier or regressor."
        )
    return model


def _expected(model: Any) -> list[str]:
    return list(getattr(model, "feature_names_in_", []))


def _model_input(model: Any, table: Table) -> Any:
    target = getattr(model, "target_name_", None)
    if not table.has_names and target and len(table.columns) == model.n_features_in_ + 1:
        table = Table([one for one in table.columns if one.name != target], has_names=False)
    if isinstance(model, AutoBase):
        return table
    names = _expected(model) if table.has_names else []
    columns = [table.column(name) for name in names] or table.columns
    if not _expected(model) or len(columns) != model.n_features_in_:
        return np.column_stack([as_numbers(column) for column in columns])
    return pa.table([as_numbers(column) for column in columns], _expected(model))


def _answers(model: Any, X: Any, coverage: float) -> dict[str, Any]:
    if isinstance(model, AutoRegressor):
        return dict(
            zip(["prediction", "lower", "upper"], model._with_interval(X, coverage).T, strict=True)
        )
    if not (is_classifier(model) and isinstance(model.classes_, np.ndarray)):
        predictions = model.predict(X)
        if predictions.ndim == 1:
            return {"prediction": predictions}
        return {f"prediction_{output}": column for output, column in enumerate(predictions.T)}
    probabilities, classes = model.predict_proba(X), model.classes_
    labels = classes[probabilities.argmax(axis=1)] if predicts_argmax(model) else model.predict(X)
    prediction = (
        labels
        if classes.dtype.kind in "iufb"
        else pa.array(list(map(to_text, labels)), pa.string())
    )
    names = (f"probability_{to_text(name)}" for name in classes)
    return {"prediction": prediction, **dict(zip(names, probabilities.T, strict=True))}


def with_columns(table: Any, columns: dict[str, Any]) -> Any:
    """Add columns to an Arrow table, under new names where those are taken."""
    named = dict(zip(table.column_names, table.columns, strict=True))
    for name, values in columns.items():
        while name in named:
            name += "_new"
        named[name] = values
    return pa.table(named)


def _chunks_for(model: Any, data: Path, dialect: Dialect) -> Iterator[tuple[Any, Table]]:
    """Read chunks that are short enough for a column of probabilities for each class."""
    size = rows_at_once(len(getattr(model, "classes_", ())))
    for original, table in read_chunks(data, dialect, _expected(model)):
        for block in blocks(original.num_rows, size) or [slice(0)]:
            yield original[block], table.take(block)


def predict_file(
    model: Any, data: Path, dialect: Dialect, uncertainty: UncertaintyOptions
) -> Iterator[Any]:
    """Yield all the rows, in order and in chunks, with their answers."""
    if (uncertainty.min_probability or uncertainty.on_far_out) and not isinstance(
        getattr(model, "classes_", None), np.ndarray
    ):
        raise ValueError(
            "Only a classifier of one target can abstain; see the far_out column instead."
        )
    done = 0
    for original, table in _chunks_for(model, data, dialect):
        report("Predicting", done)
        X = _model_input(model, table)
        answers = _answers(model, X, uncertainty.coverage) | {"far_out": model.far_out(X)}
        if uncertainty.min_probability or uncertainty.on_far_out:
            best = np.max(
                [one for name, one in answers.items() if name.startswith("probability_")], axis=0
            )
            abstains = is_unsure(best, uncertainty.min_probability) | (
                answers["far_out"] & uncertainty.on_far_out
            )
            answers["prediction"] = compute.if_else(abstains, None, pa.array(answers["prediction"]))
        yield with_columns(original, answers)
        done += original.num_rows
    report("Predicting", done, done)


def explain_row(model: Any, data: Path, dialect: Dialect, row: int) -> Explanation:
    """Explain one row. The neighbours of a model from `fit_file` keep their file's numbers."""
    done = 0
    for _, table in read_chunks(data, dialect, _expected(model)):
        if row < done + table.shape[0]:
            (why,) = model.explain(_model_input(model, table.take([row - done])))
            numbers = getattr(model, "source_rows_", None)
            return (
                why
                if numbers is None or why.ids.max() >= len(numbers)
                else replace(why, ids=numbers[why.ids])
            )
        done += table.shape[0]
    raise ValueError(f"There is no row {row}: {data} has {done:,} rows, counted from 0.")


def evaluate_file(
    model: Any, data: Path, dialect: Dialect, target: str | None
) -> tuple[Evaluation, int]:
    """Score the model on a file's labelled rows; give the number of unlabelled ones too."""
    target = target or getattr(model, "target_name_", None)
    if target is None:
        raise ValueError("The model does not know its target's name; pass --target.")
    whole = read_whole(data, dialect, [target, *_expected(model)]).table
    classes = None if is_regressor(model) else np.asarray(model.classes_, None)
    table, y, _, n_unlabeled, _ = labeled_rows(whole, target, classes is not None, classes)
    return evaluate(model, _model_input(model, table), y, cv="prefit"), n_unlabeled
