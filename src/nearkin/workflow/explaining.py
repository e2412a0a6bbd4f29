"""The explain command: the rows behind a saved model's prediction for one row of a file."""

from dataclasses import replace
from pathlib import Path

from nearkin._utils.messages import option
from nearkin._utils.progress import as_job
from nearkin.auto import (
    AutoModel,
)
from nearkin.estimators.protocols import FittedPredictor, Predictor
from nearkin.explain.explanation import Explanation
from nearkin.io.dialect import Dialect
from nearkin.io.source import display_name
from nearkin.workflow.saved_models import (
    count_unknown_cells,
    model_input,
    note_unknown_cells,
    read_chunks_for,
)


def _with_source_rows(model: Predictor, explanation: Explanation) -> Explanation:
    """Number the neighbours by their rows in the training file, if all of those are known."""
    source_rows = model.source_rows_ if isinstance(model, AutoModel) else None
    if source_rows is None or explanation.ids.max() >= len(source_rows):
        return explanation
    return replace(explanation, ids=source_rows[explanation.ids])


@as_job("Explaining")
def explain_row(model: FittedPredictor, data: Path, dialect: Dialect, row: int) -> Explanation:
    """Explain the prediction for one row of a file, counted from 0.

    If the model came from `fit_file`, its neighbours are numbered by their rows in its own file.
    """
    n_read = 0
    for chunk in read_chunks_for(model, data, dialect):
        position = row - n_read
        if position < chunk.original.num_rows:
            query = chunk.take(slice(position, position + 1))
            note_unknown_cells(model, count_unknown_cells(model, query.matrix))
            (explanation,) = model.explain(model_input(model, query.features))
            return _with_source_rows(model, explanation)
        n_read += chunk.original.num_rows
    raise ValueError(
        f"{option('row')} {row} is past the end: {display_name(data)} has {n_read:,} rows, counted "
        "from 0."
    )
