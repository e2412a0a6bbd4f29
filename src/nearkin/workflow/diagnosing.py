"""The diagnose command: whether k-NN suits a file, and which of its rows look wrong.

A *suspect* is a row whose target is at odds both with its neighbours and with the model's
prediction. The report uses `diagnose_model` too.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.stats import binom

from nearkin._utils.arrays import CheckedRows, Floats, Positions
from nearkin._utils.messages import option
from nearkin._utils.progress import as_job
from nearkin.auto import AutoClassifier
from nearkin.diagnostics.curves import error_at_each_k
from nearkin.diagnostics.held_out import HeldOut, held_out_models
from nearkin.diagnostics.sample import MAX_QUERIES, MAX_SAMPLE_ROWS, Sample, coordinates
from nearkin.diagnostics.suspect_rows import (
    MIN_SUSPECT_Z_SCORE,
    Suspects,
    Votes,
    nearest_others,
    neighbor_residuals,
    neighbor_votes,
    outliers,
)
from nearkin.diagnostics.verdict import Diagnosis, diagnose, diagnose_sample
from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole
from nearkin.io.source import display_name
from nearkin.io.writing import write_file
from nearkin.tables.containers import take_rows
from nearkin.tables.conversion import as_column
from nearkin.tables.kinds import check_long_integers, infer_column_types
from nearkin.tables.schema import Features, Schema
from nearkin.tables.table import FeatureRows, to_text
from nearkin.tables.time_series import DTW
from nearkin.workflow.file_rows import FileRows, with_columns
from nearkin.workflow.fitting import Fitted, Job, fit_table
from nearkin.workflow.output_paths import check_table_output
from nearkin.workflow.refit_curves import likeliest, refit_curves
from nearkin.workflow.targets import features_of, labeled_rows, read_with_target

_MIN_ROWS = 6

N_NEIGHBORS = 10  # Against which a row's target is checked.
# Another class must lead a suspect's own by five votes of ten. Rows on a border between classes
# stay below that. The benchmark suite `suspects` measures what is found.
_MIN_MARGIN = 0.45
_SIGNIFICANCE = 0.05
_N_BATCHES = 5


class _FoundSuspects(NamedTuple):
    rows: Positions
    suggested: NDArray[Any]
    scores: Floats


def _predict_without(
    held_out: HeldOut, table: FeatureRows, y: NDArray[Any], rows: Positions
) -> Any:
    """Predict rows in a few batches, each by a model that has forgotten that batch.

    Rows with the same target go to different batches, so that a small class is never forgotten
    whole.
    """
    predictions = y[rows]
    by_target = np.argsort(y[rows], kind="stable")
    for first in range(min(_N_BATCHES, len(rows))):
        batch = by_target[first::_N_BATCHES]
        model = held_out.model_without(rows[batch])
        predictions[batch] = likeliest(model, take_rows(table, rows[batch]))
    return predictions


def _is_unusual_for_class(votes: Votes, sample: Sample) -> NDArray[np.bool_]:
    """Test whether each row has fewer neighbours of its class than is usual for that class.

    It is a one-sided binomial test. Without it, every row of a rare class that overlaps a common
    one would be a suspect. A class of very few rows always counts as unusual, since it may be a
    misspelling.
    """
    classes = sample.targets[: len(votes.own_shares)]
    usual = np.bincount(classes, votes.own_shares)[classes] / np.bincount(classes)[classes]
    n_own = np.round(N_NEIGHBORS * votes.own_shares)
    is_tiny = np.bincount(sample.targets)[classes] <= N_NEIGHBORS
    return is_tiny | (binom.cdf(n_own, N_NEIGHBORS, usual.clip(0, 1)) < _SIGNIFICANCE)


def _suspect_classes(
    held_out: HeldOut, sample: Sample, table: FeatureRows, y: NDArray[Any]
) -> _FoundSuspects:
    assert sample.classes is not None
    votes = neighbor_votes(sample, N_NEIGHBORS, len(held_out.rows))
    at = np.flatnonzero((votes.margins > _MIN_MARGIN) & _is_unusual_for_class(votes, sample))
    rows = sample.positions[at]
    at = at[_predict_without(held_out, table, y, rows) != y[rows]]
    return _FoundSuspects(
        sample.positions[at], sample.classes[votes.winners[at]], votes.margins[at]
    )


def _suspect_values(
    held_out: HeldOut, sample: Sample, table: FeatureRows, y: NDArray[Any]
) -> _FoundSuspects:
    medians, scales, z_scores = neighbor_residuals(sample, N_NEIGHBORS, len(held_out.rows))
    at = np.flatnonzero(z_scores > MIN_SUSPECT_Z_SCORE)
    rows = sample.positions[at]
    errors = np.abs(_predict_without(held_out, table, y, rows) - y[rows])
    # Half the threshold, as a similar wrong value nearby draws the model's mean towards itself.
    at = at[errors > MIN_SUSPECT_Z_SCORE / 2 * scales[at]]
    return _FoundSuspects(sample.positions[at], medians[at], z_scores[at])


def _find_suspects(fitted: Fitted, models: list[HeldOut]) -> Suspects:
    """Find the rows that their neighbours contradict, and that the whole model misses too.

    The model is the one that the diagnose command fits, so that it and the report have one list.
    """
    table, y = fitted.table, fitted.y
    if (default := fitted.job.with_default_tuning()) is not None:
        model = fit_table(fitted.file, default._replace(is_scored=False), "").model
        models = held_out_models(model, table, y)
    find = _suspect_classes if isinstance(fitted.model, AutoClassifier) else _suspect_values
    found = [find(held_out, held_out.sample(y), table, y) for held_out in models]
    rows, suggested, scores = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(-scores, kind="stable")
    return Suspects(rows[order], y[rows[order]], suggested[order], scores[order], len(y))


def _standardized(fitted: Fitted) -> tuple[Features, CheckedRows]:
    """Give the rows' features, and the coordinates in which outliers are sought.

    A learned distance may drop a column or reduce it to ranks, and so hide a wild cell.
    """
    features = Schema.of(fitted.table, fitted.model.kinds_ or None).encode(fitted.table)
    return features, features.standardized()


def oddest_cells(fitted: Fitted, rows: Positions) -> list[tuple[str, int]]:
    """Name the column in which each row differs most from its neighbours.

    Each name comes with the neighbour whose cell in that column is the most typical of theirs.
    """
    if not len(rows):
        return []
    features, points = _standardized(fitted)
    all_nearest = nearest_others(points, "euclidean", rows, min(N_NEIGHBORS, len(fitted.y) - 1))
    names = [name for of_kind in features.sources for name in of_kind]
    numbers = features.numbers / np.maximum(np.abs(features.numbers).max(axis=0, initial=0), 1e-300)
    numbers /= np.maximum(numbers.std(axis=0), 1e-300)
    found = []
    for row, nearest in zip(rows, all_nearest, strict=True):
        own = np.full(len(nearest), row)
        squares = np.column_stack(  # (neighbour, feature)
            [
                np.square(numbers[nearest] - numbers[own]),
                2 * (features.codes[nearest] != features.codes[own]),
                *(((one[nearest] - one[own]) ** 2).sum(axis=1) for one in features.vectors),
            ]
        )
        feature = squares.mean(axis=0).argmax()
        typical = np.argsort(squares[:, feature], kind="stable")[len(nearest) // 2]
        found.append((names[feature], int(nearest[typical])))
    return found


@as_job("Diagnosing")
def diagnose_model(fitted: Fitted, models: list[HeldOut]) -> Diagnosis:
    """Diagnose rows under a model's own distance. `models` are from `held_out_models`."""
    first = models[0]
    sample = first.sample(fitted.y)
    n_held_out = len(first.rows)
    learning, bias_variance = refit_curves(fitted.model, fitted.table, fitted.y, sample)
    by_k = error_at_each_k(sample.head(MAX_SAMPLE_ROWS), min(n_held_out, MAX_QUERIES), None)
    return diagnose_sample(
        sample.head(n_held_out),
        outliers(_standardized(fitted)[1]),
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
    columns: dict[str, Any] = {"row": rows.positions[suspects.rows]}
    columns[rows.place_name.replace(" ", "_")] = rows.places[suspects.rows]
    suggested = suspects.suggested
    if suggested.dtype == object:
        suggested = np.array(list(map(to_text, suggested)), str)
    columns |= {"suggested": suggested, "score": suspects.scores}
    return with_columns(rows.take(suspects.rows), columns)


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
        metric = metric or "euclidean"
        return diagnose(coordinates(whole.features, metric, kinds), metric=metric)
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
        diagnosis = diagnose_model(fitted, held_out_models(fitted.model, fitted.table, y))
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
