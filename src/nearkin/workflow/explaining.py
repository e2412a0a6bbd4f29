"""The explain command: the rows behind a saved model's predictions for a file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nearkin._utils.arrays import Ids, Positions, TableLike
from nearkin._utils.messages import option
from nearkin._utils.progress import as_job, report
from nearkin._utils.threads import blocks
from nearkin.auto import AutoModel, AutoRegressor, explain_leading_rows
from nearkin.estimators.protocols import FittedPredictor, KeepsRows, Predictor, training_data_of
from nearkin.explain.explanation import Explanation, leading_rows
from nearkin.io.dialect import Dialect
from nearkin.io.reading import Chunk
from nearkin.io.source import display_name
from nearkin.tables.table import to_text
from nearkin.workflow.file_rows import with_columns
from nearkin.workflow.saved_models import (
    classes_of,
    count_unknown_cells,
    model_input,
    note_unknown_cells,
    read_chunks_for,
)

_BLOCK_ROWS = 256  # Few, because the explanation of a query in a large tie lists all of the tie.
_TABLE_ROWS = 4096  # Queries in each table that is written, which in Parquet is a row group.


def _source_rows(model: Predictor) -> Positions | None:
    """Give the row of each id in the training file, if the model came from `fit_file`."""
    return model.source_rows_ if isinstance(model, AutoModel) else None


def _chunks(
    model: FittedPredictor, data: Path, dialect: Dialect, row: int | None
) -> Iterator[Chunk]:
    """Read all the rows of a file, or only one, counted from 0."""
    n_read = n_unknown = 0
    for chunk in read_chunks_for(model, data, dialect):
        start, n_read = n_read, n_read + chunk.original.num_rows
        if row is None or row < n_read:
            wanted = chunk if row is None else chunk.take(slice(row - start, row - start + 1))
            n_unknown += count_unknown_cells(model, wanted.matrix)
            yield wanted
            if row is not None:
                break
    if row is not None and row >= n_read:
        raise ValueError(
            f"{option('row')} {row} is past the end: {display_name(data)} has {n_read:,} rows, "
            "counted from 0."
        )
    note_unknown_cells(model, n_unknown)


@as_job("Explaining")
def explain_row(model: FittedPredictor, data: Path, dialect: Dialect, row: int) -> Explanation:
    """Explain the prediction for one row of a file, counted from 0.

    The neighbours are numbered by their rows in the training file, if all of those are known.
    """
    (query,) = _chunks(model, data, dialect, row)
    (explanation,) = model.explain(model_input(model, query.features))
    source_rows = _source_rows(model)
    if source_rows is None or explanation.ids.max() >= len(source_rows):
        return explanation
    return replace(explanation, ids=source_rows[explanation.ids])


def _as_arrow(values: NDArray[Any]) -> pa.Array:
    """Convert cells, with null for a blank. Objects become text, so that all tables agree."""
    if values.dtype.kind in "fiubM":
        return pa.array(values, from_pandas=True)
    return pa.array([to_text(value) or None for value in values], pa.string())


def _target_dtype(model: Predictor) -> np.dtype[Any]:
    """Give the dtype that holds every target. Several outputs may have labels of several types."""
    classes = classes_of(model)
    if classes is None:
        return np.dtype(np.float64)
    dtypes = {one.dtype for one in (classes if isinstance(classes, list) else [classes])}
    return (
        dtypes.pop()
        if len(dtypes) == 1 and not hasattr(model, "outlier_label_")
        else np.dtype(object)
    )


def _answer_columns(
    model: Predictor, X: TableLike, explanations: Sequence[Explanation], output: int
) -> dict[str, NDArray[Any]]:
    """Give the columns that have one value for each query."""
    predictions = [why.prediction for why in explanations]
    columns = {"prediction": np.array(predictions, _target_dtype(model))}
    if isinstance(model, AutoRegressor):
        columns["lower"], columns["upper"] = model.estimators_[output].predict_interval(X).T
    elif classes_of(model) is not None:
        chances = [(why.probabilities or {}).get(why.prediction) for why in explanations]
        columns["probability"] = np.array(chances, np.float64)
    return columns | {"far_out": np.array([why.is_far_out for why in explanations], bool)}


def _row_numbers(model: Predictor, ids: Ids) -> pa.Array:
    """Number rows as the training file did. One that was learned later has no number there."""
    source_rows = _source_rows(model)
    if source_rows is None:
        return pa.array(ids)
    return pa.array(source_rows.take(ids, mode="clip"), mask=ids >= len(source_rows))


def _neighbor_table(
    model: Predictor, explanations: Sequence[Explanation]
) -> tuple[Positions, pa.Table]:
    """Give a line for each leading row of each query, and the position of each line's query.

    A query with no neighbour, as a radius may leave, gets one empty line.
    """
    pairs = [(why, leading_rows(why.shares)) for why in explanations]

    def gathered(field: str) -> NDArray[Any]:
        return np.concatenate([getattr(why, field)[leading] for why, leading in pairs])

    counts = np.array([len(leading) for _, leading in pairs])
    differences = [why.largest_differences(one) for why, leading in pairs for one in leading]
    columns = {
        "rank": np.concatenate([np.arange(1, count + 1) for count in counts]),
        "row": _row_numbers(model, gathered("ids")),
        "share": gathered("shares"),
        "distance": gathered("distances"),
        "target": _as_arrow(gathered("targets").astype(_target_dtype(model))),
        "differs_most_in": _as_arrow(np.array(differences, object)),
    }
    cells = {
        name: _as_arrow(np.concatenate([why.rows[name][leading] for why, leading in pairs]))
        for name in explanations[0].rows
    }
    queries = np.repeat(np.arange(len(counts)), np.maximum(counts, 1))
    is_empty = counts[queries] == 0
    lines = pa.array(np.cumsum(~is_empty) - 1, mask=is_empty)
    return queries, with_columns(pa.table(columns), cells, "_data").take(lines)


def _by_name(table: pa.Table) -> dict[str, Any]:
    return dict(zip(table.column_names, table.columns, strict=True))


def _comparables(model: FittedPredictor, chunk: Chunk, first: int, n_outputs: int) -> pa.Table:
    """Give the lines of some queries, of which the first is row `first` of the file."""
    X = model_input(model, chunk.features)
    tables = []
    for output in range(n_outputs):
        if isinstance(model, AutoModel):
            found = explain_leading_rows(model, X, output)
        else:
            found = model.explain(X, output)
        queries, neighbors = _neighbor_table(model, found)
        columns = {"query": first + queries}
        if n_outputs > 1:
            columns["output"] = np.full(len(queries), output)
        for name, values in _answer_columns(model, X, found, output).items():
            columns[name] = _as_arrow(values[queries])
        table = with_columns(pa.table(columns), _by_name(neighbors), "_data")
        own_cells = _by_name(chunk.original.take(queries))
        tables.append(with_columns(table, {f"{name}_query": own_cells[name] for name in own_cells}))
    return pa.concat_tables(tables).sort_by("query")


def explain_file(
    model: FittedPredictor, data: Path, dialect: Dialect, row: int | None
) -> Iterator[pa.Table]:
    """Yield a line for each leading row behind each row of a file, or behind only its `row`."""
    if not isinstance(model, KeepsRows):
        raise ValueError(
            f"{option('out')} writes the fitted rows, which a {type(model).__name__} does not keep."
        )
    y = training_data_of(model).y
    n_outputs = y.shape[1] if y.ndim == 2 else 1
    first = n_done = row or 0
    for chunk in _chunks(model, data, dialect, row):
        for part in map(chunk.take, blocks(chunk.original.num_rows, _TABLE_ROWS)):
            tables = []
            for block in map(part.take, blocks(part.original.num_rows, _BLOCK_ROWS)):
                report("Explaining", n_done - first)
                tables.append(_comparables(model, block, n_done, n_outputs))
                n_done += block.original.num_rows
            yield pa.concat_tables(tables)
    report("Explaining", n_done - first, n_done - first)
    if n_done == first:
        raise ValueError(f"{display_name(data)} has no rows to explain.")
