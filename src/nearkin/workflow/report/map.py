"""The data of the report's map, which `templates/map.js` draws."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions
from nearkin.diagnostics.held_out import HeldOut
from nearkin.diagnostics.suspect_rows import N_NEIGHBORS, nearest_others
from nearkin.plot.plane import principal_plane
from nearkin.plot.style import COLORS
from nearkin.workflow.report.tables import ClassNames, RowTables

_MAX_ROWS = 5000
_MIN_ROWS = 100
_MAX_CHARACTERS = 1_500_000  # Of the sampled rows' cells.
_MAX_NEIGHBORS = 30


def _nearest(models: list[HeldOut], queries: Positions, among: Positions, k: int) -> Positions:
    """Give each query's `k` nearest rows within the sorted `among`.

    Each query is measured under the model for which it is held out.
    """
    found = np.empty((len(queries), k), np.intp)
    for held_out in models:
        is_own = np.isin(queries, held_out.rows)
        if is_own.any():
            own = np.searchsorted(among, queries[is_own])
            found[is_own] = among[nearest_others(held_out.points[among], held_out.metric, own, k)]
    return found


def _chosen_rows(
    models: list[HeldOut], y: NDArray[Any], tables: RowTables, listed: Positions
) -> Positions:
    """Sample the rows to draw, and add the `listed` rows with their nearest in the whole table.

    So the map shows the same neighbours that made a row a suspect.
    """
    everyone = np.arange(len(y))
    sample = np.random.default_rng(0).permutation(models[0].sample(y).positions)[:_MAX_ROWS]
    lengths = np.cumsum([sum(map(len, line)) for line in tables.lines(sample)[1:]])
    sample = sample[: max(_MIN_ROWS, int(np.searchsorted(lengths, _MAX_CHARACTERS)))]
    near = _nearest(models, listed, everyone, min(N_NEIGHBORS, len(y) - 1))
    return np.unique(np.concatenate([sample, listed, near.ravel()]))


def map_data(
    models: list[HeldOut],
    y: NDArray[Any],
    names: ClassNames | None,
    tables: RowTables,
    listed: Positions,
) -> dict[str, Any]:
    """Project rows on a plane, with their neighbours. `names` is None for a regressor.

    The page opens with the first of the `listed` rows chosen.
    """
    rows = _chosen_rows(models, y, tables, listed)
    neighbors = _nearest(models, rows, rows, min(_MAX_NEIGHBORS, len(rows) - 1))

    points = principal_plane(models[0].points[rows])[1]
    extents = np.ptp(points, axis=0)
    points = (points - points.min(axis=0)) / np.where(extents > 0, extents, 1)

    values = y[rows]
    class_names = None
    if names is not None:  # The commonest class gets the first colour.
        labels, class_numbers, counts = np.unique(values, return_inverse=True, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        class_names = list(map(names.name, labels[order]))
        values = np.argsort(order)[class_numbers]
    header, *cells = tables.lines(rows)
    return {
        "points": points.round(4).tolist(),
        "neighbours": np.searchsorted(rows, neighbors).tolist(),
        "values": values.tolist(),
        "classes": class_names,
        "colours": COLORS,
        "header": header,
        "cells": cells,
        "keys": len(tables.key_names),
        "first": int(np.searchsorted(rows, listed[0])),
        "rows": len(y),
    }
