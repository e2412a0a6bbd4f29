"""The diagnose command: whether k-NN suits a file, and which of its rows look wrong.

The report uses `diagnose_model` too.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from nearkin._utils.arrays import Positions
from nearkin._utils.messages import option
from nearkin._utils.progress import as_job
from nearkin.auto import AutoOutlierDetector
from nearkin.diagnostics.curves import error_at_each_k
from nearkin.diagnostics.held_out import HeldOut, held_out_models
from nearkin.diagnostics.outlier_rows import outliers_of
from nearkin.diagnostics.sample import MAX_QUERIES, MAX_SAMPLE_ROWS, Sample, coordinates
from nearkin.diagnostics.suspect_rows import Suspects, suspects_by_model
from nearkin.diagnostics.verdict import Diagnosis, diagnose, diagnose_sample
from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole
from nearkin.io.source import display_name
from nearkin.io.writing import write_file
from nearkin.tables.conversion import as_column
from nearkin.tables.kinds import check_long_integers, infer_column_types
from nearkin.tables.table import to_text
from nearkin.tables.time_series import DTW
from nearkin.workflow.file_rows import FileRows
from nearkin.workflow.fitting import Fitted, Job, fit_table
from nearkin.workflow.output_paths import check_table_output
from nearkin.workflow.refit_curves import refit_curves
from nearkin.workflow.targets import features_of, labeled_rows, read_with_target

_MIN_ROWS = 6


def _find_suspects(fitted: Fitted, models: list[HeldOut]) -> Suspects:
    """Find the suspects by a model that is tuned freely, so that there is one list for a table."""
    model, table, y = fitted.model, fitted.table, fitted.y
    if (default := fitted.job.with_default_tuning()) is not None:
        model = fit_table(fitted.file, default._replace(is_scored=False), "").model
        models = held_out_models(model, table, y)
    return suspects_by_model(model, models, table, y)


def fit_detector(fitted: Fitted) -> AutoOutlierDetector:
    """Fit an outlier detector to a model's rows, whose columns it reads as the model does.

    The model's own distance may drop a column or reduce it to ranks, and so hide a wild cell.
    """
    return AutoOutlierDetector(kinds=fitted.model.kinds_).fit(fitted.table)


@as_job("Diagnosing")
def diagnose_model(
    fitted: Fitted, models: list[HeldOut], detector: AutoOutlierDetector
) -> Diagnosis:
    """Diagnose rows under a model's own distance. `models` are from `held_out_models`."""
    first = models[0]
    sample = first.sample(fitted.y)
    n_held_out = len(first.rows)
    learning, bias_variance = refit_curves(fitted.model, fitted.table, fitted.y, sample)
    by_k = error_at_each_k(sample.head(MAX_SAMPLE_ROWS), min(n_held_out, MAX_QUERIES), None)
    return diagnose_sample(
        sample.head(n_held_out),
        outliers_of(detector),
        fitted.evaluation,
        _find_suspects(fitted, models),
        validation_curve=by_k,
        bias_variance=bias_variance,
        learning_curve=learning,
    )


def _with_file_positions(diagnosis: Diagnosis, positions: Positions) -> Diagnosis:
    """Refer to rows by their `positions` in the file, which may also have unlabelled rows."""
    hubness = diagnosis.hubness._replace(hubs=positions[diagnosis.hubness.hubs])
    outliers = diagnosis.outliers._replace(rows=positions[diagnosis.outliers.rows])
    suspects = diagnosis.suspect_labels
    if suspects is not None:
        suspects = suspects._replace(rows=positions[suspects.rows])
    return replace(diagnosis, hubness=hubness, outliers=outliers, suspect_labels=suspects)


def _suspects_table(suspects: Suspects, rows: FileRows) -> pa.Table:
    """Give each suspect's cells as written, its place, a suggested target and its score."""
    suggested = suspects.suggested
    if suggested.dtype == object:
        suggested = np.array(list(map(to_text, suggested)), str)
    return rows.listed(suspects.rows, {"suggested": suggested, "score": suspects.scores})


def diagnose_file(
    data: Path,
    dialect: Dialect,
    target: str | None,
    is_classification: bool | None,
    kinds: Mapping[str, str],
    metric: str | None = None,
    out: Path | None = None,
    time: str | None = None,
    group: str | None = None,
) -> Diagnosis:
    """Diagnose a file, and write all its suspects to `out`.

    The distance and the verdict are those of the fit command. With a `metric`, or with no target,
    they are those of an untuned k-NN on the standardised columns, or on the series as they are.
    """
    if out is not None and target is None:
        raise ValueError(
            f"{option('out')} lists the rows with a suspect target; pass {option('target')} too."
        )
    if (time or group) and (target is None or metric is not None):
        raise ValueError(
            f"{option('time')} and {option('group')} say how a model is tuned and scored; pass "
            f"{option('target')} with them, and no {option('metric')}."
        )
    check_table_output(out, data)
    if target is None:
        whole = read_whole(data, dialect)
        points = coordinates(whole.features, metric or "euclidean", kinds)
        if metric is not None:
            return diagnose(points, metric=metric)
        sample = Sample.of(points, None, "euclidean", max_rows=None)
        detector = AutoOutlierDetector(kinds=kinds).fit(whole.features)
        return diagnose_sample(sample, outliers_of(detector))
    whole, target = read_with_target(data, dialect, target)
    labeled = labeled_rows(whole.table, target, is_classification)
    y = labeled.y
    if len(y) < _MIN_ROWS:
        raise ValueError(
            f"Diagnosing takes at least {_MIN_ROWS} rows with a target; {display_name(data)} "
            f"has {len(y)}."
        )
    if metric is None:
        job = Job(target, is_classification, time, group, {"kinds": kinds})
        fitted = fit_table(whole, job, display_name(data))
        models = held_out_models(fitted.model, fitted.table, y)
        diagnosis = diagnose_model(fitted, models, fit_detector(fitted))
    else:
        table = features_of(whole, labeled)
        if whole.matrix is None and metric != DTW:
            types = infer_column_types(
                table, kinds, as_column(y, target), not labeled.is_classification
            )
            check_long_integers(table, kinds)
            kinds = {name: column_type.kind for name, column_type in types.items()}
        task = "classification" if labeled.is_classification else "regression"
        diagnosis = diagnose(coordinates(table, metric, kinds), y, metric, task)
    if out is not None:
        assert diagnosis.suspect_labels is not None
        rows = FileRows.of(whole, labeled.positions)
        write_file([_suspects_table(diagnosis.suspect_labels, rows)], out)
    return _with_file_positions(diagnosis, labeled.positions)
