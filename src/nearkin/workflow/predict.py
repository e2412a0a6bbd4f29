"""A saved model on a file: predictions for every row, or a score."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
from pyarrow import compute
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from nearkin._utils.arrays import Ids
from nearkin._utils.messages import option
from nearkin._utils.progress import as_job, report
from nearkin._utils.threads import blocks
from nearkin.auto.base import AutoBase
from nearkin.auto.internals import file_format_of, source_rows_of
from nearkin.auto.regressor import AutoRegressor, predict_with_interval
from nearkin.estimators.neighbors.classifiers import predicts_argmax
from nearkin.estimators.probabilities import is_unsure, rows_at_once
from nearkin.estimators.protocols import Classifier, FittedPredictor, KeepsRows, Predictor
from nearkin.explain.explanation import Explanation
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.formats.libsvm import with_width
from nearkin.io.reading import Chunk, read_chunks
from nearkin.io.source import display_name
from nearkin.model_selection.evaluation.nested import evaluate
from nearkin.model_selection.evaluation.result import Evaluation
from nearkin.storage.model_file import load
from nearkin.tables.cells import as_numbers
from nearkin.tables.containers import take_rows
from nearkin.tables.kinds import holds_numbers
from nearkin.tables.table import Column, Table, to_text
from nearkin.workflow.labels import labeled_rows
from nearkin.workflow.learned_rows import NOT_LEARNED, LearnedRowFinder, learned_rows
from nearkin.workflow.targets import features_of, read_with_target
from nearkin.workflow.threshold import Threshold, checked_threshold

_log = logging.getLogger(__name__)


class UncertaintyOptions(NamedTuple):
    """How predictions are made from probabilities, and how their uncertainty is shown."""

    coverage: float  # Of a regressor's intervals.
    min_probability: float  # A classifier abstains below this.
    on_far_out: bool  # Whether a classifier abstains on far-out rows.
    positive: str | None = None  # The class that is predicted from a probability of `threshold` up.
    threshold: float | None = None
    leave_one_out: bool = False  # Whether a learned row is predicted from the others.

    @property
    def may_abstain(self) -> bool:
        """Whether any prediction may be left empty."""
        return bool(self.min_probability or self.on_far_out)


def load_predictor(path: Path) -> FittedPredictor:
    """Load a fitted classifier or regressor."""
    model = load(path)
    if isinstance(model, Predictor):
        with suppress(NotFittedError):
            check_is_fitted(model, "n_features_in_")
            return cast(FittedPredictor, model)
    raise ValueError(
        f"{path} holds a {type(model).__name__}, and not a fitted classifier or regressor."
    )


def _feature_names(model: FittedPredictor) -> list[str]:
    try:
        return list(model.feature_names_in_)
    except AttributeError:  # That is how scikit-learn's API says that the columns had no names.
        return []


def _target_name(model: Predictor) -> str | None:
    return model.target_name_ if isinstance(model, AutoBase) else None


def _classes(model: Predictor) -> Any:
    """Give a classifier's labels, in a list of arrays if it has several outputs; else None."""
    return cast(Classifier, model).classes_ if is_classifier(model) else None


def _is_single_output_classifier(model: Predictor) -> bool:
    return isinstance(_classes(model), np.ndarray)


def with_remembered_format(model: FittedPredictor, dialect: Dialect) -> Dialect:
    """Add how the model's own file was written. A model from Python knows only its names."""
    stored = file_format_of(model) if isinstance(model, AutoBase) else {}
    if not stored:
        return dialect._replace(remembered=FileFormat(names=tuple(_feature_names(model))))
    return dialect._replace(remembered=FileFormat.from_dict(stored))


def _features(chunk: Chunk) -> Any:
    return chunk.table if chunk.matrix is None else chunk.matrix


def _n_unknown_cells(model: FittedPredictor, matrix: Any) -> int:
    """Count the cells of sparse rows that lie beyond the model's last column."""
    return 0 if matrix is None else int(np.count_nonzero(matrix.indices >= model.n_features_in_))


def _note_unknown_cells(model: FittedPredictor, count: int) -> None:
    if count:
        _log.warning(
            "Left out the values beyond the model's %s columns: %s in all.",
            f"{model.n_features_in_:,}",
            f"{count:,}",
        )


def model_input(model: FittedPredictor, table: Any) -> Any:
    """Give a file's rows, a `Table` or a sparse matrix, in the form that the model takes."""
    if not isinstance(table, Table):
        return with_width(table, model.n_features_in_)
    if not table.has_names and len(table.columns) == model.n_features_in_ + 1:
        target = _target_name(model)
        table = Table([one for one in table.columns if one.name != target], has_names=False)
    if not table.has_names and len(table.columns) != model.n_features_in_:
        raise ValueError(
            f"The file has {len(table.columns)} columns and no header, and the model takes "
            f"{model.n_features_in_}; pass {option('names')}, or {option('header')} if the first "
            "row holds the names."
        )
    if isinstance(model, AutoBase):
        return table
    names = _feature_names(model)
    columns = table.columns
    if names and table.has_names:
        columns = [table.column(name) for name in names]
    plain = getattr(model, "best_estimator_", model)
    categories = getattr(plain, "effective_metric_params_", {}).get("categorical", ())  # Gower's.
    values = [
        _category_values(column) if position in categories else as_numbers(column)
        for position, column in enumerate(columns)
    ]
    if names and len(columns) == model.n_features_in_:
        return pa.table(values, names)
    return np.column_stack(values)


def _category_values(column: Column) -> Any:
    """Give a column of categories as numbers if it holds those, or else as text with gaps."""
    if column.dtype != object or holds_numbers(column):
        return as_numbers(column)
    texts, inverse = column.cells
    if {text.lower() for text in texts} <= {"true", "false", ""}:
        return np.array([text.lower() == "true" if text else np.nan for text in texts])[inverse]
    return np.array([text or None for text in texts], object)[inverse]


def _value_columns(model: Predictor, X: Any, coverage: float) -> dict[str, Any]:
    """Give the new columns of a regressor, or of a classifier with several outputs."""
    if isinstance(model, AutoRegressor):
        found = predict_with_interval(model, X, coverage).T
        columns = dict(zip(("prediction", "lower", "upper"), found, strict=True))
        if found.ndim == 2:
            return columns
        outputs = range(found.shape[1])
        return {f"{name}_{at}": own[at] for at in outputs for name, own in columns.items()}
    predictions = model.predict(X)
    if predictions.ndim == 1:
        return {"prediction": predictions}
    return {f"prediction_{output}": column for output, column in enumerate(predictions.T)}


def _class_columns(model: Classifier, X: Any, threshold: Threshold | None) -> dict[str, Any]:
    """Give the new columns of a classifier with one output."""
    probabilities = model.predict_proba(X)
    classes = model.classes_
    labels = classes[probabilities.argmax(axis=1)] if predicts_argmax(model) else model.predict(X)
    if threshold is not None:
        labels = threshold.applied(labels, probabilities, classes)
    names = (f"probability_{to_text(label)}" for label in classes)
    return {"prediction": labels, **dict(zip(names, probabilities.T, strict=True))}


def _predicted_columns(
    model: Predictor, X: Any, coverage: float, threshold: Threshold | None
) -> dict[str, Any]:
    if _is_single_output_classifier(model):
        return _class_columns(cast(Classifier, model), X, threshold)
    return _value_columns(model, X, coverage)


def _leave_one_out_columns(
    model: FittedPredictor, X: Any, ids: Ids, coverage: float, threshold: Threshold | None
) -> dict[str, Any]:
    """Predict the rows that have an id from the model's other rows, and the rest as usual."""
    learned, new = np.flatnonzero(ids != NOT_LEARNED), np.flatnonzero(ids == NOT_LEARNED)
    groups = learned_rows(model).leaving_out(take_rows(X, learned), ids[learned])
    jobs = [(learned[positions], one, queries) for positions, one, queries in groups]
    if len(new):
        jobs.append((new, model, take_rows(X, new)))
    parts = [_predicted_columns(one, queries, coverage, threshold) for _, one, queries in jobs]
    order = np.argsort(np.concatenate([job[0] for job in jobs]))
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def _with_abstentions(
    model: Classifier, columns: dict[str, Any], uncertainty: UncertaintyOptions
) -> dict[str, Any]:
    """Give a classifier's labels the type in which they are written, and empty doubtful ones."""
    labels, classes = columns["prediction"], model.classes_
    written = labels
    if classes.dtype.kind not in "iufb":
        written = pa.array(list(map(to_text, labels)), pa.string())
    if uncertainty.may_abstain:
        own = np.zeros(len(labels))
        for label in classes:
            own = np.where(labels == label, columns[f"probability_{to_text(label)}"], own)
        abstains = is_unsure(own, uncertainty.min_probability)
        if uncertainty.on_far_out:
            abstains |= columns["far_out"]
        written = compute.if_else(abstains, None, pa.array(written))
    return columns | {"prediction": written}


def _note_learned_rows(finder: LearnedRowFinder, data: Path, leave_one_out: bool) -> None:
    counts = f"{finder.n_matched:,}", f"{finder.n_rows:,}", display_name(data)
    if leave_one_out:
        _log.warning(
            "The model has learned %s of the %s rows of %s. Each of those was predicted from the "
            "other rows.",
            *counts,
        )
    elif finder.n_matched and not finder.matches_by_chance():
        _log.warning(
            "The model has learned %s of the %s rows of %s. Each of those is its own nearest "
            f"row, so its prediction looks too good; {option('leave_one_out')} predicts it from "
            "the other rows.",
            *counts,
        )


def with_columns(table: Any, columns: dict[str, Any]) -> Any:
    """Add columns to an Arrow table, under new names where those are taken."""
    named = dict(zip(table.column_names, table.columns, strict=True))
    for name, values in columns.items():
        while name in named:
            name += "_new"
        named[name] = values
    return pa.table(named)


def _chunks_for(model: FittedPredictor, data: Path, dialect: Dialect) -> Iterator[Chunk]:
    """Read chunks whose probabilities fit in memory."""
    classes = _classes(model)
    size = rows_at_once(0 if classes is None else len(classes))
    n_unknown = 0
    for chunk in read_chunks(data, with_remembered_format(model, dialect), _feature_names(model)):
        n_unknown += _n_unknown_cells(model, chunk.matrix)
        # A file with no rows still gives one chunk, so that the output gets its header.
        for block in blocks(chunk.original.num_rows, size) or [slice(0)]:
            yield chunk.take(block)
    _note_unknown_cells(model, n_unknown)


def predict_file(
    model: FittedPredictor, data: Path, dialect: Dialect, uncertainty: UncertaintyOptions
) -> Iterator[Any]:
    """Yield all the rows with their predictions, in order, as Arrow tables."""
    if uncertainty.may_abstain and not _is_single_output_classifier(model):
        raise ValueError(
            f"Only a classifier of one target can abstain; leave out {option('abstain_below')} and "
            f"{option('abstain_far_out')}, and see the far_out column."
        )
    classes = _classes(model) if _is_single_output_classifier(model) else None
    threshold = checked_threshold(uncertainty.positive, uncertainty.threshold, classes)
    finder = LearnedRowFinder(learned_rows(model)) if isinstance(model, KeepsRows) else None
    if uncertainty.leave_one_out and finder is None:
        raise ValueError(
            f"{option('leave_one_out')} needs the fitted rows, which a {type(model).__name__} does "
            "not keep."
        )
    n_done = 0
    report("Predicting", n_done)
    for chunk in _chunks_for(model, data, dialect):
        X = model_input(model, _features(chunk))
        far_out = model.far_out(X)
        ids = finder.ids_of(X) if finder and len(far_out) else np.empty(0, np.int64)
        if uncertainty.leave_one_out and (ids != NOT_LEARNED).any():
            columns = _leave_one_out_columns(model, X, ids, uncertainty.coverage, threshold)
        else:
            columns = _predicted_columns(model, X, uncertainty.coverage, threshold)
        columns["far_out"] = far_out
        if classes is not None:
            columns = _with_abstentions(cast(Classifier, model), columns, uncertainty)
        yield with_columns(chunk.original, columns)
        n_done += chunk.original.num_rows
        report("Predicting", n_done)
    report("Predicting", n_done, n_done)
    if finder is not None:
        _note_learned_rows(finder, data, uncertainty.leave_one_out)


def _with_source_rows(model: Predictor, explanation: Explanation) -> Explanation:
    """Number the neighbours by their rows in the training file, if all of those are known."""
    source_rows = source_rows_of(model) if isinstance(model, AutoBase) else None
    if source_rows is None or explanation.ids.max() >= len(source_rows):
        return explanation
    return replace(explanation, ids=source_rows[explanation.ids])


@as_job("Explaining")
def explain_row(model: FittedPredictor, data: Path, dialect: Dialect, row: int) -> Explanation:
    """Explain one row. The neighbours of a model from `fit_file` keep their file's numbers."""
    n_read = 0
    for chunk in read_chunks(data, with_remembered_format(model, dialect), _feature_names(model)):
        position = row - n_read
        if position < chunk.original.num_rows:
            query = chunk.take(slice(position, position + 1))
            _note_unknown_cells(model, _n_unknown_cells(model, query.matrix))
            (explanation,) = model.explain(model_input(model, _features(query)))
            return _with_source_rows(model, explanation)
        n_read += chunk.original.num_rows
    raise ValueError(
        f"{option('row')} {row} is past the end: {display_name(data)} has {n_read:,} rows, counted "
        "from 0."
    )


def evaluate_file(
    model: FittedPredictor, data: Path, dialect: Dialect, target: str | None
) -> tuple[Evaluation, int]:
    """Score the model on a file's labelled rows; give the number of unlabelled ones too."""
    learned = _target_name(model) if target is None else None
    dialect = with_remembered_format(model, dialect)
    whole, target = read_with_target(data, dialect, target or learned, _feature_names(model))
    if learned is not None and whole.matrix is None:
        target = whole.table.column(learned).name  # A name such as "0" is never a position here.
    _note_unknown_cells(model, _n_unknown_cells(model, whole.matrix))
    classes = np.asarray(_classes(model)) if is_classifier(model) else None
    labeled = labeled_rows(whole.table, target, classes is not None, classes)
    X = model_input(model, features_of(whole, labeled))
    return evaluate(model, X, labeled.y, cv="prefit"), labeled.n_unlabeled
