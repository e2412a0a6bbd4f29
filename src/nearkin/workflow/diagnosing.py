"""The diagnostics of a file."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.hashes import content_hashes
from nearkin._utils.progress import report
from nearkin.auto.estimators import AutoClassifier, AutoRegressor
from nearkin.diagnostics.sample import coordinates
from nearkin.diagnostics.verdict import MAX_EVALUATED_ROWS, Diagnosis, diagnose
from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole
from nearkin.io.source import display_name
from nearkin.model_selection.evaluation import evaluate
from nearkin.model_selection.result import Evaluation
from nearkin.tables.containers import take_rows
from nearkin.tables.kinds import infer_column_types
from nearkin.tables.table import as_column
from nearkin.workflow.labels import labeled_rows
from nearkin.workflow.targets import features_of, read_with_target

_MIN_ROWS = 6
_MAX_K_FOLD_ROWS = 1500  # With more, a third is held out once.


def _with_file_positions(diagnosis: Diagnosis, positions: NDArray[np.intp]) -> Diagnosis:
    """Refer to rows by their `positions` in the file, which may also have unlabelled rows."""
    hubness = diagnosis.hubness._replace(hubs=positions[diagnosis.hubness.hubs])
    outliers = diagnosis.outliers._replace(rows=positions[diagnosis.outliers.rows])
    suspects = diagnosis.suspect_labels
    if suspects is not None:
        suspects = suspects._replace(rows=positions[suspects.rows])
    return replace(diagnosis, hubness=hubness, outliers=outliers, suspect_labels=suspects)


def _evaluate_auto_model(
    table: Any, y: NDArray[Any], is_classification: bool, kinds: dict[str, str], rows: Any
) -> Evaluation:
    """Score an Auto model on a sample, which is chosen by a hash of the encoded `rows`."""
    step = math.ceil(len(y) / MAX_EVALUATED_ROWS)
    sample = np.argsort(content_hashes(rows), kind="stable")[::step]
    model = AutoClassifier(kinds=kinds) if is_classification else AutoRegressor(kinds=kinds)
    cv = 3 if len(sample) <= _MAX_K_FOLD_ROWS else 0.33
    return evaluate(model, take_rows(table, sample), y[sample], cv=cv)


def diagnose_file(
    data: Path,
    dialect: Dialect,
    target: str | None,
    is_classification: bool | None,
    kinds: Mapping[str, str],
    metric: str,
) -> Diagnosis:
    """Diagnose a file's standardised columns; the verdict is of an Auto model on a sample."""
    report("Reading", 0)
    if target is None:
        whole = read_whole(data, dialect)
        report("Reading", 1, 1)
        table = whole.table if whole.matrix is None else whole.matrix
        return diagnose(coordinates(table, metric, kinds), metric=metric)
    whole, target = read_with_target(data, dialect, target)
    report("Reading", 1, 1)
    labeled = labeled_rows(whole.table, target, is_classification)
    table = features_of(whole, labeled)
    y = labeled.y
    is_classification = labeled.is_classification
    kinds = dict(kinds)
    if whole.matrix is None:
        column_types = infer_column_types(table, kinds, as_column(y, target), not is_classification)
        kinds = {name: column_type.kind for name, column_type in column_types.items()}
    rows = coordinates(table, metric, kinds)
    if len(y) < _MIN_ROWS:
        raise ValueError(
            f"Diagnosing takes at least {_MIN_ROWS} rows with a target; {display_name(data)} "
            f"has {len(y)}."
        )
    evaluation = _evaluate_auto_model(table, y, is_classification, kinds, rows)
    task = "classification" if is_classification else "regression"
    return _with_file_positions(diagnose(rows, y, metric, task, evaluation), labeled.positions)
