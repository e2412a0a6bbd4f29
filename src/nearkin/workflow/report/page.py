"""One self-contained HTML page about a fitted model."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from nearkin._utils.files import atomic_write
from nearkin._utils.messages import option
from nearkin.diagnostics.held_out import HeldOut, held_out_models
from nearkin.diagnostics.suspect_rows import N_NEIGHBORS
from nearkin.diagnostics.verdict import paragraphs_of
from nearkin.explain.explanation import Explanation
from nearkin.model_selection.evaluation.result import Evaluation
from nearkin.tables.display import format_label
from nearkin.workflow.diagnosing import diagnose_model, fit_detector
from nearkin.workflow.file_rows import FileRows
from nearkin.workflow.finding_outliers import describe_odd_cells
from nearkin.workflow.fitting import Fitted
from nearkin.workflow.report.figures import diagnosis_pictures, score_pictures
from nearkin.workflow.report.map import map_data
from nearkin.workflow.report.tables import (
    MAX_SHOWN_COLUMNS,
    ClassNames,
    Lines,
    RowTables,
    class_lines,
)

_MAX_LISTED_COLUMNS = 60
_MAX_LISTED_ROWS = 10
_MAX_LISTED_CLASSES = 40
_MAX_TRIED_MISSES = 5


class _Example(NamedTuple):
    title: str
    row: int
    sentences: list[str]
    lines: Lines


def _score_section(
    heading: str, evaluation: Evaluation, names: ClassNames | None
) -> dict[str, Any]:
    return {
        "heading": heading,
        "evaluation": evaluation,
        "classes": [] if names is None else class_lines(evaluation, names, _MAX_LISTED_CLASSES),
        "pictures": score_pictures(evaluation),
    }


def _explain(fitted: Fitted, models: list[HeldOut], row: int) -> tuple[Explanation, HeldOut]:
    """Explain a row by a model that has not learned it. Also give the model's `HeldOut`."""
    held_out = next(one for one in models if row in one.rows)
    (why,) = held_out.model_without([row]).explain(fitted.table.take([row]))
    return why, held_out


def _missed_row(fitted: Fitted, evaluation: Evaluation, models: list[HeldOut]) -> int | None:
    """Choose a row that was predicted badly when it was held out, or None if there is none.

    For a regressor, it has the largest error. For a classifier, the model that explains it must
    misclassify it too.
    """
    if evaluation.classes is None:
        errors = np.abs(evaluation.truth - evaluation.predictions)
        return int(evaluation.rows[errors.argmax()]) if errors.any() else None
    missed = evaluation.rows[evaluation.truth != evaluation.predictions]
    for row in missed[:_MAX_TRIED_MISSES].tolist():
        if _explain(fitted, models, row)[0].prediction != fitted.y[row]:
            return int(row)
    return None


def _examples(
    fitted: Fitted, evaluation: Evaluation, models: list[HeldOut], tables: RowTables
) -> list[_Example]:
    """Explain a random row and a missed one, each by a model that does not hold it."""
    rows = {
        "A row drawn at random": int(models[0].sample(fitted.y).positions[0]),
        "A row that was missed when held out": _missed_row(fitted, evaluation, models),
    }
    examples = []
    for title, row in rows.items():
        if row is not None:
            why, held_out = _explain(fitted, models, row)
            lines = tables.explanation(row, why, held_out.learned)
            examples.append(_Example(title, row, why.sentences(), lines))
    return examples


def _diagnose_command(fitted: Fitted, source: str) -> str:
    """Give the command that writes the report's suspects."""
    job = fitted.job
    tasks = {True: "classification", False: "regression", None: None}
    options = {
        "target": job.target,
        "task": tasks[job.is_classification],
        "time": job.time,
        "group": job.group,
        "kinds": job.arguments.get("kinds") or None,
        **job.dialect.as_typed(),
        "out": "suspects.csv",
    }
    given = [option(name, value) for name, value in options.items() if value is not None]
    return " ".join(["nearkin diagnose", shlex.quote(source), *given])


def _fill_page(**values: Any) -> str:
    folder = files(__package__) / "templates"
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["label"] = format_label
    environment.filters["count"] = "{:,}".format
    return environment.from_string((folder / "report.html").read_text("utf-8")).render(
        style=(folder / "report.css").read_text("utf-8"),
        script=(folder / "map.js").read_text("utf-8"),
        **values,
    )


def render_report(fitted: Fitted, source: str, credit: str = "") -> str:
    """Give the page's HTML, whose size does not grow with the number of rows.

    `source` is the name of the data file, and `credit` says who collected its data.
    """
    evaluation = fitted.evaluation
    assert evaluation is not None
    file = FileRows.of(fitted.file, fitted.positions)
    tables = RowTables.of(fitted, file)
    is_classification = evaluation.classes is not None
    names = ClassNames.of(fitted.y) if is_classification else None
    models = held_out_models(fitted.model, fitted.table, fitted.y)
    detector = fit_detector(fitted)
    diagnosis = diagnose_model(fitted, models, detector)
    suspects, outliers = diagnosis.suspect_labels, diagnosis.outliers
    assert suspects is not None
    examples = _examples(fitted, evaluation, models, tables)
    odd_cells = describe_odd_cells(detector, fitted.table, file, outliers.rows[:_MAX_LISTED_ROWS])
    listed = np.concatenate(
        [
            [example.row for example in examples],
            suspects.rows[:_MAX_LISTED_ROWS],
            outliers.rows[:_MAX_LISTED_ROWS],
        ]
    )
    return _fill_page(
        source=source,
        credit=credit,
        summary=fitted.to_dict(),
        is_classification=is_classification,
        target_sentence=fitted.target_sentence(),
        cost_sentence=fitted.cost_sentence(),
        class_prefix=names.prefix if names else "",
        is_cross_fitted=len(models) > 1,
        n_neighbors=N_NEIGHBORS,
        key_names=tables.key_names,
        max_shown_columns=MAX_SHOWN_COLUMNS,
        verdict=paragraphs_of(diagnosis),
        diagnose_command=_diagnose_command(fitted, source),
        is_tuned_freely=fitted.job.with_default_tuning() is None,
        scores=[_score_section(*pair, names) for pair in evaluation.by_case()],
        columns=fitted.leading_columns(_MAX_LISTED_COLUMNS),
        models=fitted.model_tables(),
        diagnosis=diagnosis,
        pictures=diagnosis_pictures(diagnosis),
        map=map_data(models, fitted.y, names, tables, listed),
        examples=examples,
        suspects=tables.suspects(suspects, _MAX_LISTED_ROWS, is_classification),
        outliers=tables.outliers(outliers, odd_cells),
        outlier_threshold=-detector.offset_,
    )


def write_report(fitted: Fitted, path: Path, source: str, credit: str = "") -> None:
    """Render the page, and write it atomically."""
    page = render_report(fitted, source, credit)
    with atomic_write(path) as file:
        file.write(page.encode())
