"""The diagnose command: whether k-NN suits a file, and which of its rows look wrong.

A *suspect* is a row whose target is at odds both with its neighbours and with the model's
prediction. The report uses `diagnose_model` too.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.stats import binom
from sklearn.base import clone

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.hashes import content_hashes
from nearkin._utils.messages import option
from nearkin._utils.progress import as_job
from nearkin.auto import (
    AutoClassifier,
    AutoModel,
    AutoRegressor,
    fit_for_familiar_rows,
)
from nearkin.diagnostics.sample import Sample, coordinates
from nearkin.diagnostics.suspect_rows import (
    MIN_SUSPECT_Z_SCORE,
    Suspects,
    Votes,
    neighbor_residuals,
    neighbor_votes,
    outliers,
)
from nearkin.diagnostics.verdict import MAX_EVALUATED_ROWS, Diagnosis, diagnose, diagnose_sample
from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole
from nearkin.io.source import display_name
from nearkin.io.writing import write_file
from nearkin.model_selection.evaluation.nested import evaluate
from nearkin.model_selection.evaluation.result import Evaluation
from nearkin.tables.containers import take_rows
from nearkin.tables.conversion import as_column
from nearkin.tables.kinds import check_long_integers, infer_column_types
from nearkin.tables.table import FeatureRows, to_text
from nearkin.tables.time_series import DTW
from nearkin.workflow.file_rows import FileRows, with_columns
from nearkin.workflow.held_out import HeldOut, held_out_models
from nearkin.workflow.output_paths import check_table_output
from nearkin.workflow.targets import features_of, labeled_rows, read_with_target

_MIN_ROWS = 6
_MAX_K_FOLD_ROWS = 1500  # Above this, one held-out third replaces three-fold cross-validation.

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
        queries = take_rows(table, rows[batch])
        if isinstance(model, AutoClassifier):  # Costs have no bearing on whether a label is wrong.
            predictions[batch] = model.classes_[model.predict_proba(queries).argmax(axis=1)]
        else:
            predictions[batch] = model.predict(queries)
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


def _find_suspects(
    models: list[HeldOut], table: FeatureRows, y: NDArray[Any], evaluation: Evaluation
) -> Suspects:
    """Find the rows that their neighbours contradict, and that the whole model misses too.

    A row whose class was predicted rightly in `evaluation` is never a suspect.
    """
    find = _suspect_values if evaluation.classes is None else _suspect_classes
    found = [find(held_out, held_out.sample(y), table, y) for held_out in models]
    rows, suggested, scores = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(-scores, kind="stable")
    if evaluation.classes is not None:
        were_right = evaluation.rows[evaluation.truth == evaluation.predictions]
        order = order[~np.isin(rows[order], were_right)]
    return Suspects(rows[order], y[rows[order]], suggested[order], scores[order], len(y))


@as_job("Diagnosing")
def diagnose_model(
    models: list[HeldOut], table: FeatureRows, y: NDArray[Any], evaluation: Evaluation
) -> Diagnosis:
    """Diagnose rows under a model's own distance. `models` are from `held_out_models`.

    Only the outliers are sought on the standardised columns: a learned distance may drop a column
    or reduce it to ranks, and so hide a wild cell.
    """
    first = models[0]
    return diagnose_sample(
        first.sample(y).head(len(first.rows)),
        outliers(coordinates(table, "euclidean", first.model.kinds_ or None)),
        evaluation,
        _find_suspects(models, table, y, evaluation),
    )


def _with_file_positions(diagnosis: Diagnosis, positions: Positions) -> Diagnosis:
    """Refer to rows by their `positions` in the file, which may also have unlabelled rows."""
    hubness = diagnosis.hubness._replace(hubs=positions[diagnosis.hubness.hubs])
    outliers = diagnosis.outliers._replace(rows=positions[diagnosis.outliers.rows])
    suspects = diagnosis.suspect_labels
    if suspects is not None:
        suspects = suspects._replace(rows=positions[suspects.rows])
    return replace(diagnosis, hubness=hubness, outliers=outliers, suspect_labels=suspects)


def _evaluate_on_sample(model: AutoModel, table: FeatureRows, y: NDArray[Any]) -> Evaluation:
    """Score a model on a sample, which is chosen by a hash of the rows."""
    step = math.ceil(len(y) / MAX_EVALUATED_ROWS)
    hashes = content_hashes(coordinates(table, "euclidean", model.kinds))
    sample = np.argsort(hashes, kind="stable")[::step]
    cv = 3 if len(sample) <= _MAX_K_FOLD_ROWS else 0.33
    evaluation = evaluate(model, take_rows(table, sample), y[sample], cv=cv)
    others = tuple(replace(one, rows=sample[one.rows]) for one in evaluation.others)
    return replace(evaluation, rows=sample[evaluation.rows], others=others)


def _diagnose_auto_model(model: AutoModel, table: FeatureRows, y: NDArray[Any]) -> Diagnosis:
    evaluation = _evaluate_on_sample(model, table, y)
    models = held_out_models(fit_for_familiar_rows(clone(model), table, y), table, y)
    return diagnose_model(models, table, y, evaluation)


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
) -> Diagnosis:
    """Diagnose a file, and write all its suspects to `out`.

    The distance and the verdict are an Auto model's. With a `metric`, or with no target, they are
    those of an untuned k-NN on the standardised columns, or on the series as they are.
    """
    if out is not None and target is None:
        raise ValueError(
            f"{option('out')} lists the rows with a suspect target; pass {option('target')} too."
        )
    check_table_output(out, data)
    if target is None:
        whole = read_whole(data, dialect)
        metric = metric or "euclidean"
        return diagnose(coordinates(whole.features, metric, kinds), metric=metric)
    whole, target = read_with_target(data, dialect, target)
    labeled = labeled_rows(whole.table, target, is_classification)
    table = features_of(whole, labeled)
    y = labeled.y
    is_classification = labeled.is_classification
    kinds = dict(kinds)
    if whole.matrix is None and metric != DTW:
        column_types = infer_column_types(table, kinds, as_column(y, target), not is_classification)
        check_long_integers(table, kinds)
        kinds = {name: column_type.kind for name, column_type in column_types.items()}
    if len(y) < _MIN_ROWS:
        raise ValueError(
            f"Diagnosing takes at least {_MIN_ROWS} rows with a target; {display_name(data)} "
            f"has {len(y)}."
        )
    if metric is None:
        model = AutoClassifier(kinds=kinds) if is_classification else AutoRegressor(kinds=kinds)
        diagnosis = _diagnose_auto_model(model, table, y)
    else:
        task = "classification" if is_classification else "regression"
        diagnosis = diagnose(coordinates(table, metric, kinds), y, metric, task)
    if out is not None:
        assert diagnosis.suspect_labels is not None
        rows = FileRows.of(whole, labeled.positions)
        write_file([_suspects_table(diagnosis.suspect_labels, rows)], out)
    return _with_file_positions(diagnosis, labeled.positions)
