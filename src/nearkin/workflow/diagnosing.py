"""The diagnostics of a file."""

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
from nearkin.diagnostics.verdict import COMPARED_ROWS, Diagnosis, diagnose
from nearkin.io.reading import Dialect, read_whole
from nearkin.model_selection.evaluation import evaluate
from nearkin.model_selection.result import Evaluation
from nearkin.tables.kinds import infer_column_types
from nearkin.tables.table import Table, as_column
from nearkin.workflow.labels import labeled_rows


def renumbered(diagnosis: Diagnosis, positions: NDArray[np.intp]) -> Diagnosis:
    """Call rows by the `positions` that they have in their file."""
    hubness, outliers, suspects = diagnosis.hubness, diagnosis.outliers, diagnosis.suspect_labels
    return replace(
        diagnosis,
        hubness=hubness._replace(hubs=positions[hubness.hubs]),
        outliers=outliers._replace(rows=positions[outliers.rows]),
        suspect_labels=suspects and suspects._replace(rows=positions[suspects.rows]),
    )


def _tuned_score(
    table: Table, y: NDArray[Any], is_classes: bool, kinds: dict[str, str], rows: Any
) -> Evaluation:
    sample = np.argsort(content_hashes(rows), kind="stable")[:: -(-len(y) // COMPARED_ROWS)]
    model = (AutoClassifier if is_classes else AutoRegressor)(kinds=kinds)
    return evaluate(model, table.take(sample), y[sample], cv=0.33 if len(sample) > 1500 else 3)


def diagnose_file(
    data: Path,
    dialect: Dialect,
    target: str | None,
    is_classes: bool | None,
    kinds: Mapping[str, str],
    metric: str,
) -> Diagnosis:
    """Diagnose a file's standardised columns; the verdict is of an Auto model on a sample."""
    report("Reading", 0)
    table = read_whole(data, dialect, [target] if target else []).table
    report("Reading", 1, 1)
    if target is None:
        return diagnose(coordinates(table, metric, kinds), metric=metric)
    table, y, is_classes, _, positions = labeled_rows(table, target, is_classes)
    kinds = {
        name: kind
        for name, (kind, _) in infer_column_types(
            table, kinds, as_column(y, target), not is_classes
        ).items()
    }
    rows, task = coordinates(table, metric, kinds), "classification" if is_classes else "regression"
    if len(y) < 6:
        raise ValueError(f"Diagnosing takes at least 6 rows with a target; {data} has {len(y)}.")
    return renumbered(
        diagnose(rows, y, metric, task, _tuned_score(table, y, is_classes, kinds, rows)), positions
    )
