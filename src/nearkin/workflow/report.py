"""One self-contained HTML page about a fitted model."""

import base64
import copy
import io
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from nearkin import plot
from nearkin.diagnostics.sample import Sample, coordinates
from nearkin.diagnostics.verdict import diagnose
from nearkin.estimators.unsupervised import NearestNeighbors
from nearkin.plot.plane import principal_plane
from nearkin.plot.style import COLORS
from nearkin.tables.display import format_cell
from nearkin.tables.table import Table
from nearkin.workflow.fitting import Fitted

_MAP_ROWS, _MAP_K, _MAP_COLUMNS = 1500, 30, 8
_MAX_LISTED_COLUMNS, _MAX_LISTED_ROWS, _MAX_LISTED_CLASSES = 60, 10, 25


def _picture(draw: Callable[..., Any]) -> str:
    """Draw a figure as the address of an image, inside which no text can run."""
    figure, image = Figure((4.6, 3.2), layout="constrained"), io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nearkin"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        draw(ax=figure.subplots())
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _cells(table: Table, names: list[str], rows: Any) -> list[list[str]]:
    return [
        list(map(format_cell, line))
        for line in zip(*(table.column(name).values[rows] for name in names), strict=True)
    ]


def _map(fitted: Fitted, names: list[str], shown: Any) -> dict[str, Any]:
    """Place some rows on a plane, with their nearest among each other by the model."""
    blend, table, y = fitted.model._fitted(), fitted.table, fitted.y
    embedding = blend.members[0].embedding
    rows = embedding.coordinates(blend.schema.encode(table.take(shown)))
    neighbors = (
        NearestNeighbors(n_neighbors=min(_MAP_K, len(shown) - 1), metric=embedding.metric)
        .fit(rows)
        .kneighbors()[1]
    )
    points = principal_plane(rows)[1]
    points = (points - points.min(axis=0)) / np.where(
        np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1
    )
    classes: Any = None
    values = y[shown]
    if fitted.evaluation.classes is not None:
        classes, values, sizes = np.unique(values, return_inverse=True, return_counts=True)
        order = np.argsort(-sizes, kind="stable")
        classes, values = list(map(format_cell, classes[order])), np.argsort(order)[values]
    return {
        "points": points.round(4).tolist(),
        "neighbours": neighbors.tolist(),
        "values": values.tolist(),
        "classes": classes,
        "colours": COLORS,
        "header": ["row", format_cell(fitted.model.target_name_), *map(format_cell, names)],
        "cells": [
            [str(row), format_cell(target), *own]
            for row, target, own in zip(
                fitted.positions[shown], y[shown], _cells(table, names, shown), strict=True
            )
        ],
    }


def _examples(fitted: Fitted, shown: Any) -> list[tuple[str, Any]]:
    """Explain a random row, and one that was badly missed, each as if it were new."""
    evaluation, chosen = fitted.evaluation, {"A row drawn at random": shown[0]}
    misses = (
        np.abs(evaluation.truth - evaluation.predictions)
        if evaluation.classes is None
        else evaluation.truth != evaluation.predictions
    )
    if misses.any():
        chosen["A row that was missed when held out"] = evaluation.rows[misses.argmax()]
    examples = []
    for title, row in chosen.items():
        model = copy.copy(fitted.model)
        model.forget(np.intersect1d([row], model.ids_))
        if len(model.ids_):
            (why,) = model.explain(fitted.table.take([row]))
            heading = f"{title}: row {fitted.positions[row]}, truly {format_cell(fitted.y[row])}"
            examples.append((heading, replace(why, ids=fitted.positions[why.ids])))
    return examples


def render_report(fitted: Fitted, source: str, credit: str = "") -> str:
    """Give the page, whose size does not grow with the rows."""
    model, evaluation, table, summary = (
        fitted.model,
        fitted.evaluation,
        fitted.table,
        fitted.to_dict(),
    )
    is_classes, rows = evaluation.classes is not None, coordinates(table, "euclidean", model.kinds_)
    diagnosis = diagnose(rows, fitted.y, task=summary["task"], evaluation=evaluation)
    names, shown = (
        list(model.column_weights_)[:_MAP_COLUMNS],
        Sample.of(rows, None, "euclidean", most=_MAP_ROWS).positions,
    )
    suspects, outliers = diagnosis.suspect_labels, diagnosis.outliers.rows[:_MAX_LISTED_ROWS]
    assert suspects is not None
    odd = suspects.rows[:_MAX_LISTED_ROWS]
    figures = {
        "misses": partial(plot.confusion_matrix if is_classes else plot.residuals, evaluation),
        "error_by_k": partial(plot.error_by_k, diagnosis.validation_curve),
        "bias_variance": partial(plot.bias_variance, diagnosis.bias_variance),
        "learning_curve": partial(plot.learning_curve, diagnosis.learning_curve),
        "distances": partial(plot.distances, diagnosis.concentration),
    }
    folder = files(__package__) / "page"
    page = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page.filters["brief"] = format_cell
    return page.from_string((folder / "report.html").read_text("utf-8")).render(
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
        pictures={name: _picture(draw) for name, draw in figures.items()},
        map=_map(fitted, names, shown),
        examples=_examples(fitted, shown),
        suspects=[["row", "is", "neighbours say", *map(format_cell, names)]]
        + [
            [str(row), format_cell(given), format_cell(suggested), *own]
            for row, given, suggested, own in zip(
                fitted.positions[odd],
                suspects.targets,
                suspects.suggested,
                _cells(table, names, odd),
                strict=False,
            )
        ],
        outliers=[["row", "outlier factor", *map(format_cell, names)]]
        + [
            [str(row), f"{score:.1f}", *own]
            for row, score, own in zip(
                fitted.positions[outliers],
                diagnosis.outliers.scores,
                _cells(table, names, outliers),
                strict=False,
            )
        ],
    )
