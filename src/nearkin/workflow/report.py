"""One self-contained HTML page about a fitted model."""

import base64
import copy
import io
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from nearkin import plot
from nearkin._utils.arrays import Positions
from nearkin.auto.base import ensemble_of
from nearkin.diagnostics.sample import Sample, coordinates
from nearkin.diagnostics.verdict import Diagnosis, diagnose
from nearkin.estimators.unsupervised import NearestNeighbors
from nearkin.explain.explanation import Explanation
from nearkin.plot.plane import principal_plane
from nearkin.plot.style import COLORS
from nearkin.tables.display import format_cell
from nearkin.workflow.fitting import Fitted

_MAX_MAP_ROWS = 1500
_MAX_MAP_NEIGHBORS = 30
_MAX_SHOWN_COLUMNS = 8  # Whose cells stand beside a row.
_MAX_LISTED_COLUMNS = 60
_MAX_LISTED_ROWS = 10
_MAX_LISTED_CLASSES = 25


def _svg_data_url(draw: Callable[..., Any]) -> str:
    """Draw a figure for an `img` element, in which the user's text cannot run as a script."""
    figure = Figure((4.6, 3.2), layout="constrained")
    image = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nearkin"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        draw(ax=figure.subplots())
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _pictures(fitted: Fitted, diagnosis: Diagnosis) -> dict[str, str]:
    evaluation = fitted.evaluation
    plot_errors = plot.residuals if evaluation.classes is None else plot.confusion_matrix
    figures = {
        "misses": partial(plot_errors, evaluation),
        "error_by_k": partial(plot.error_by_k, diagnosis.validation_curve),
        "bias_variance": partial(plot.bias_variance, diagnosis.bias_variance),
        "learning_curve": partial(plot.learning_curve, diagnosis.learning_curve),
        "distances": partial(plot.distances, diagnosis.concentration),
    }
    return {name: _svg_data_url(draw) for name, draw in figures.items()}


def _row_table(
    fitted: Fitted, rows: Positions, leading: list[tuple[str | None, Iterable[Any]]]
) -> list[list[str]]:
    """Give rows as lines of text cells, the header first.

    A line has the row's number in the file, the named `leading` columns, and then the row's cells
    in the columns of largest weight.
    """
    names = list(fitted.model.column_weights_)[:_MAX_SHOWN_COLUMNS]
    columns = leading + [(name, fitted.table.column(name).values[rows]) for name in names]
    lines = [["row", *(format_cell(name) for name, _ in columns)]]
    all_values = [values for _, values in columns]
    for position, *cells in zip(fitted.positions[rows], *all_values, strict=True):
        lines.append([str(position), *map(format_cell, cells)])
    return lines


def _suspects_table(fitted: Fitted, diagnosis: Diagnosis) -> list[list[str]]:
    suspects = diagnosis.suspect_labels
    assert suspects is not None
    listed = slice(_MAX_LISTED_ROWS)
    return _row_table(
        fitted,
        suspects.rows[listed],
        [("is", suspects.targets[listed]), ("neighbours say", suspects.suggested[listed])],
    )


def _outliers_table(fitted: Fitted, diagnosis: Diagnosis) -> list[list[str]]:
    rows = diagnosis.outliers.rows[:_MAX_LISTED_ROWS]
    factors = [f"{score:.1f}" for score in diagnosis.outliers.scores[: len(rows)]]
    return _row_table(fitted, rows, [("outlier factor", factors)])


def _map_data(fitted: Fitted, rows: Positions) -> dict[str, Any]:
    """Project some rows on a plane, and find their neighbours among each other, for `map.js`."""
    ensemble = ensemble_of(fitted.model)
    embedding = ensemble.members[0].embedding
    embedded = embedding.transform(ensemble.schema.encode(fitted.table.take(rows)))
    k = min(_MAX_MAP_NEIGHBORS, len(rows) - 1)
    searcher = NearestNeighbors(n_neighbors=k, metric=embedding.metric).fit(embedded)
    _, neighbors = searcher.kneighbors()

    points = principal_plane(embedded)[1]
    extents = np.ptp(points, axis=0)
    points = (points - points.min(axis=0)) / np.where(extents > 0, extents, 1)

    values = fitted.y[rows]
    class_names = None
    if fitted.evaluation.classes is not None:  # The commonest class gets the first colour.
        labels, class_numbers, counts = np.unique(values, return_inverse=True, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        class_names = list(map(format_cell, labels[order]))
        values = np.argsort(order)[class_numbers]
    header, *cells = _row_table(fitted, rows, [(fitted.model.target_name_, fitted.y[rows])])
    return {
        "points": points.round(4).tolist(),
        "neighbours": neighbors.tolist(),
        "values": values.tolist(),
        "classes": class_names,
        "colours": COLORS,
        "header": header,
        "cells": cells,
    }


def _examples(fitted: Fitted, random_row: int) -> list[tuple[str, Explanation]]:
    """Explain a random row and the worst predicted one, each by a model that has forgotten it."""
    evaluation = fitted.evaluation
    if evaluation.classes is None:
        errors = np.abs(evaluation.truth - evaluation.predictions)
    else:
        errors = evaluation.truth != evaluation.predictions
    rows = {"A row drawn at random": random_row}
    if errors.any():
        rows["A row that was missed when held out"] = evaluation.rows[errors.argmax()]
    examples = []
    for title, row in rows.items():
        model = copy.copy(fitted.model)
        model.forget(np.intersect1d([row], model.ids_))
        if len(model.ids_):
            (explanation,) = model.explain(fitted.table.take([row]))
            heading = f"{title}: row {fitted.positions[row]}, truly {format_cell(fitted.y[row])}"
            examples.append((heading, replace(explanation, ids=fitted.positions[explanation.ids])))
    return examples


def render_report(fitted: Fitted, source: str, credit: str = "") -> str:
    """Give the page, whose size does not grow with the rows."""
    evaluation = fitted.evaluation
    summary = fitted.to_dict()
    standardized = coordinates(fitted.table, "euclidean", fitted.model.kinds_)
    diagnosis = diagnose(standardized, fitted.y, task=summary["task"], evaluation=evaluation)
    map_rows = Sample.of(standardized, None, "euclidean", max_rows=_MAX_MAP_ROWS).positions

    folder = files(__package__) / "page"
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["brief"] = format_cell
    return environment.from_string((folder / "report.html").read_text("utf-8")).render(
        style=(folder / "report.css").read_text("utf-8"),
        script=(folder / "map.js").read_text("utf-8"),
        source=source,
        credit=credit,
        summary=summary,
        evaluation=evaluation,
        classes=evaluation.class_table(_MAX_LISTED_CLASSES),
        columns=fitted.leading_columns(_MAX_LISTED_COLUMNS),
        models=fitted.model_table(),
        diagnosis=diagnosis,
        pictures=_pictures(fitted, diagnosis),
        map=_map_data(fitted, map_rows),
        examples=_examples(fitted, map_rows[0]),
        suspects=_suspects_table(fitted, diagnosis),
        outliers=_outliers_table(fitted, diagnosis),
    )
