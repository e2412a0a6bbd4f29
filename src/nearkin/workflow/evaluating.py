"""The evaluate command: a saved model's score on a file of labelled rows."""

from pathlib import Path

import numpy as np
from sklearn.base import is_classifier

from nearkin.estimators.protocols import FittedPredictor
from nearkin.io.dialect import Dialect
from nearkin.model_selection.evaluation.nested import evaluate
from nearkin.model_selection.evaluation.result import Evaluation
from nearkin.workflow.saved_models import (
    classes_of,
    count_unknown_cells,
    feature_names_of,
    model_input,
    note_unknown_cells,
    target_name_of,
    with_remembered_format,
)
from nearkin.workflow.targets import features_of, labeled_rows, read_with_target


def evaluate_file(
    model: FittedPredictor, data: Path, dialect: Dialect, target: str | None
) -> tuple[Evaluation, int]:
    """Score the model on a file's labelled rows. Also give the number of rows with no target."""
    learned = target_name_of(model) if target is None else None
    dialect = with_remembered_format(model, dialect)
    whole, target = read_with_target(data, dialect, target or learned, feature_names_of(model))
    if learned is not None and whole.matrix is None:
        target = whole.table.column(learned).name  # A name such as "0" is never a position here.
    note_unknown_cells(model, count_unknown_cells(model, whole.matrix))
    classes = np.asarray(classes_of(model)) if is_classifier(model) else None
    labeled = labeled_rows(whole.table, target, classes is not None, classes)
    X = model_input(model, features_of(whole, labeled))
    return evaluate(model, X, labeled.y, cv="prefit"), labeled.n_unlabeled
