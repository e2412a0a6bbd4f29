"""The predict command: a saved model's predictions for a file, or a folder of Parquet files."""

import importlib
import logging
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute, parquet

from nearkin._utils.arrays import Floats, Ids, TableLike
from nearkin._utils.messages import Spelling, current_spelling, option, using_spelling
from nearkin._utils.progress import report, tracked
from nearkin._utils.threads import blocks
from nearkin.auto import (
    AutoRegressor,
    predict_with_interval,
)
from nearkin.estimators.decisions import class_costs_of, decide
from nearkin.estimators.neighbors.classifiers import decides_from_probabilities
from nearkin.estimators.probabilities import is_unsure, rows_at_once
from nearkin.estimators.protocols import Classifier, FittedPredictor, KeepsRows, Predictor
from nearkin.io.dialect import Dialect
from nearkin.io.formats.parquet import PARQUET_SUFFIXES, parquet_files, partition_keys
from nearkin.io.reading import Chunk
from nearkin.io.source import display_name
from nearkin.io.writing import WRITERS, write_file
from nearkin.tables.containers import take_rows
from nearkin.tables.table import to_text
from nearkin.workflow.file_rows import with_columns
from nearkin.workflow.learned_rows import NOT_LEARNED, LearnedRowFinder, learned_rows
from nearkin.workflow.saved_models import (
    classes_of,
    count_unknown_cells,
    load_predictor,
    model_input,
    note_unknown_cells,
    read_chunks_for,
)
from nearkin.workflow.targets import MAX_CLASSES_SHOWN, class_number, listed_labels

_log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10


class PredictOptions(NamedTuple):
    """How a class is chosen from the probabilities, and how uncertainty is shown."""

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


# The arguments of `_predict_one_file` that follow the model.
_Job = tuple[Path, Path, Dialect, PredictOptions]


class Threshold(NamedTuple):
    """A positive class, and the probability from which it is predicted."""

    class_number: int  # The position of the positive class in `classes_`.
    probability: float

    def applied(
        self,
        labels: NDArray[Any],
        probabilities: Floats,
        classes: NDArray[Any],
        costs: Floats | None,
    ) -> NDArray[Any]:
        """Give the positive class where it is likely enough, and elsewhere the best other one."""
        positive = classes[self.class_number]
        others = np.delete(np.arange(len(classes)), self.class_number)
        best = others[decide(probabilities[:, others], None if costs is None else costs[others])]
        negatives = np.where(labels == positive, classes[best], labels)
        falls_short = is_unsure(probabilities[:, self.class_number], self.probability)
        return np.where(falls_short, negatives, classes[[self.class_number]])


def _checked_threshold(
    positive: str | None, probability: float | None, classes: NDArray[Any] | None
) -> Threshold | None:
    """Check the two options. `classes` is None unless the model is a classifier of one target."""
    if positive is None and probability is None:
        return None
    if classes is None:
        raise ValueError(
            f"{option('positive')} and {option('threshold')} are for a classifier of one target."
        )
    if positive is None:
        raise ValueError(
            f"{option('threshold')} needs {option('positive')}, with one of "
            f"{listed_labels(classes, MAX_CLASSES_SHOWN)}."
        )
    if probability is None:
        raise ValueError(
            f"{option('positive')} needs {option('threshold')}, the probability from which "
            f"{positive!r} is predicted."
        )
    if not 0 <= probability <= 1:
        raise ValueError(
            f"{option('threshold')} must be a probability from 0 to 1; got {probability:g}."
        )
    if len(classes) < 2:
        raise ValueError(
            f"{option('threshold')} chooses between classes, and the model has only one."
        )
    return Threshold(class_number(positive, classes, "positive"), probability)


def _is_single_output_classifier(model: Predictor) -> bool:
    return isinstance(classes_of(model), np.ndarray)


def _value_columns(model: Predictor, X: TableLike, coverage: float) -> dict[str, Any]:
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


def _class_columns(model: Classifier, X: TableLike, threshold: Threshold | None) -> dict[str, Any]:
    """Give the new columns of a classifier with one output."""
    probabilities = model.predict_proba(X)
    classes = model.classes_
    costs = class_costs_of(model)
    if decides_from_probabilities(model):
        labels = classes[decide(probabilities, costs)]
    else:
        labels = model.predict(X)
    if threshold is not None:
        labels = threshold.applied(labels, probabilities, classes, costs)
    names = (f"probability_{to_text(label)}" for label in classes)
    return {"prediction": labels, **dict(zip(names, probabilities.T, strict=True))}


def _predicted_columns(
    model: Predictor, X: TableLike, coverage: float, threshold: Threshold | None
) -> dict[str, Any]:
    if _is_single_output_classifier(model):
        columns = _class_columns(cast(Classifier, model), X, threshold)
    else:
        columns = _value_columns(model, X, coverage)
    return columns | {"far_out": model.far_out(X)}


def _leave_one_out_columns(
    model: FittedPredictor, X: TableLike, ids: Ids, coverage: float, threshold: Threshold | None
) -> dict[str, Any]:
    """Predict each learned row from the model's other rows, and the new rows as usual."""
    learned, new = np.flatnonzero(ids != NOT_LEARNED), np.flatnonzero(ids == NOT_LEARNED)
    left_out = learned_rows(model).leaving_out(take_rows(X, learned), ids[learned])
    jobs = [(learned[positions], one, queries) for positions, one, queries in left_out]
    if len(new):
        jobs.append((new, model, take_rows(X, new)))
    parts = [_predicted_columns(one, queries, coverage, threshold) for _, one, queries in jobs]
    order = np.argsort(np.concatenate([job[0] for job in jobs]))
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def _with_abstentions(
    model: Classifier, columns: dict[str, Any], options: PredictOptions
) -> dict[str, Any]:
    """Leave the prediction empty where the classifier abstains.

    Labels that are not numbers or booleans become text, so that every chunk has the same type.
    """
    labels, classes = columns["prediction"], model.classes_
    written = labels
    if classes.dtype.kind not in "iufb":
        written = pa.array(list(map(to_text, labels)), pa.string())
    if options.may_abstain:
        own = np.zeros(len(labels))
        for label in classes:
            own = np.where(labels == label, columns[f"probability_{to_text(label)}"], own)
        abstains = is_unsure(own, options.min_probability)
        if options.on_far_out:
            abstains |= columns["far_out"]
        written = compute.if_else(abstains, None, pa.array(written))
    return columns | {"prediction": written}


def _note_learned_rows(finder: LearnedRowFinder, data: Path, leave_one_out: bool) -> None:
    """Tell the user if the model has learned rows of the file, which flatters the predictions."""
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


def _small_chunks(model: FittedPredictor, data: Path, dialect: Dialect) -> Iterator[Chunk]:
    """Read chunks that are small enough for their class probabilities to fit in memory."""
    classes = classes_of(model)
    size = rows_at_once(0 if classes is None else len(classes))
    n_unknown = 0
    for chunk in read_chunks_for(model, data, dialect):
        n_unknown += count_unknown_cells(model, chunk.matrix)
        # A file with no rows still gives one chunk, so that the output gets its header.
        for block in blocks(chunk.original.num_rows, size) or [slice(0)]:
            yield chunk.take(block)
    note_unknown_cells(model, n_unknown)


def predict_file(
    model: FittedPredictor, data: Path, dialect: Dialect, options: PredictOptions
) -> Iterator[pa.Table]:
    """Yield all the rows with their predictions, in order, as Arrow tables."""
    classes = classes_of(model) if _is_single_output_classifier(model) else None
    if options.may_abstain and classes is None:
        raise ValueError(
            f"Only a classifier of one target can abstain; leave out {option('abstain_below')} and "
            f"{option('abstain_far_out')}, and see the far_out column."
        )
    threshold = _checked_threshold(options.positive, options.threshold, classes)
    finder = LearnedRowFinder(learned_rows(model)) if isinstance(model, KeepsRows) else None
    if options.leave_one_out and finder is None:
        raise ValueError(
            f"{option('leave_one_out')} needs the fitted rows, which a {type(model).__name__} does "
            "not keep."
        )
    n_done = 0
    report("Predicting", n_done)
    for chunk in _small_chunks(model, data, dialect):
        X = model_input(model, chunk.features)
        ids = finder.ids_of(X) if finder and chunk.original.num_rows else np.empty(0, np.int64)
        if options.leave_one_out and (ids != NOT_LEARNED).any():
            columns = _leave_one_out_columns(model, X, ids, options.coverage, threshold)
        else:
            columns = _predicted_columns(model, X, options.coverage, threshold)
        if classes is not None:
            columns = _with_abstentions(cast(Classifier, model), columns, options)
        yield with_columns(chunk.original, columns)
        n_done += chunk.original.num_rows
        report("Predicting", n_done)
    report("Predicting", n_done, n_done)
    if finder is not None:
        _note_learned_rows(finder, data, options.leave_one_out)


def _predict_one_file(
    model: FittedPredictor,
    source: Path,
    out: Path,
    dialect: Dialect,
    options: PredictOptions,
) -> int:
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        tables = predict_file(model, source, dialect, options)
        # The output's path holds the partition keys, as the input's does.
        in_path = set(dialect.partition_keys) - set(parquet.read_schema(source).names)
        return write_file((table.drop_columns(list(in_path)) for table in tables), out)
    except ValueError as error:
        raise ValueError(f"In {source}: {error}") from None


def _predict_on_worker(spelling: Spelling | None, model: FittedPredictor, job: _Job) -> int:
    """Predict one file on a Dask worker, whose messages must name options as the caller's do."""
    with using_spelling(spelling):
        return _predict_one_file(model, *job)


def _load_from_bytes(content: bytes) -> FittedPredictor:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.nk")
        path.write_bytes(content)
        return load_predictor(path)


def _predict_on_cluster(address: str, model: Path, jobs: list[_Job]) -> int:
    """Send the model file to a Dask cluster, and predict each file there as one task."""
    importlib.import_module("nearkin.distributed")  # Says how to install Dask, if need be.
    from distributed import Client, as_completed

    with (
        warnings.catch_warnings(),
        Client(address, timeout=_CONNECT_SECONDS, set_as_default=False) as client,
    ):
        warnings.filterwarnings("ignore", "Sending large graph")
        # As a task rather than scattered data, the model survives the loss of a worker.
        loaded = client.submit(_load_from_bytes, model.read_bytes(), pure=False)
        spelling = current_spelling()
        futures = [
            client.submit(_predict_on_worker, spelling, loaded, job, pure=False) for job in jobs
        ]
        n_rows = 0
        for done, future in enumerate(as_completed(futures, loop=client.loop), 1):
            n_rows += future.result()
            report("Predicting files", done, len(jobs))
    return n_rows


def _are_nested(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def writes_folder(data: Path, out: Path | None) -> bool:
    """Tell whether a folder's predictions go to another folder, and not into one table.

    Spark names its folders like ``scored.parquet``, so that suffix means a folder too.
    """
    is_one_table = out is None or out.suffix.lower() in WRITERS.keys() - {".parquet"}
    return data.is_dir() and not is_one_table


def predict_folder(
    model: Path,
    data: Path,
    out: Path | None,
    dialect: Dialect,
    options: PredictOptions,
    scheduler: str | None,
) -> int:
    """Write a file of predictions under `out` for each file under `data`. Give the row count."""
    data = data.resolve()
    sources = parquet_files(data)
    if out is None or out.is_file() or _are_nested(out.resolve(), data):
        raise ValueError(
            f"For a folder, {option('out')} must name another folder, apart from {data}."
        )
    predictor = load_predictor(model)
    jobs = []
    for source in sources:
        file_dialect = dialect._replace(partition_keys=partition_keys(source, data))
        destination = out.resolve() / source.relative_to(data)
        # Names such as part.0 and part.1 differ only in what looks like a suffix.
        stem = source.stem if source.suffix.lower() in PARQUET_SUFFIXES else source.name
        destination = destination.with_name(f"{stem}.parquet")
        jobs.append((source, destination, file_dialect, options))
    destination, count = Counter(job[1] for job in jobs).most_common(1)[0]
    if count > 1:
        raise ValueError(f"Two files of {data} would be written to {destination}; rename one.")
    if scheduler is not None:
        return _predict_on_cluster(scheduler, model, jobs)
    return sum(_predict_one_file(predictor, *job) for job in tracked("Predicting files", jobs))
