"""The figure of how dynamic time warping matches a query to a neighbour."""

from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from nearkin._utils.arrays import RowsLike
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.base import training_set_of
from nearkin.estimators.neighbors.predictors import NeighborsPredictor
from nearkin.index import as_series_matrix
from nearkin.metrics.dtw import DTWSpace, warping_path
from nearkin.metrics.padded_series import without_padding
from nearkin.model_selection.search_cv import GridBase
from nearkin.plot.style import BLUE, GRAY, ORANGE, add_legend, get_axes, label_axes
from nearkin.tables.containers import count_rows
from nearkin.tables.display import format_distinctly, format_label

_MAX_LINKS = 150


def _space_of(model: Any) -> DTWSpace:
    fitted = model._best() if isinstance(model, GridBase) else model
    space = training_set_of(fitted).index.space if isinstance(fitted, NeighborsPredictor) else None
    if not isinstance(space, DTWSpace):
        raise ValueError("model must be a classifier or a regressor with metric='dtw'.")
    return space


@documented()
def alignment(model: Any, query: RowsLike, neighbor: int = 0, *, ax: Axes | None = None) -> Axes:
    """Draw a series above a neighbour behind its prediction, and link the steps that are matched.

    The two series share a scale, on which the least and the largest value of each are marked. At
    most 150 evenly spaced links are drawn.

    Parameters
    ----------
    model : classifier or regressor
        A `KNeighbors*`, radius or CV estimator that was fitted with ``metric="dtw"``.
    query : array-like of shape (n_steps,)
        One series. A matrix or a data frame of one row will do too.
    neighbor : int, default=0
        Which of the rows that `explain` lists to draw; 0 has the largest share.
    $ax_and_returns

    Examples
    --------
    >>> import nearkin as nk
    >>> model = nk.KNeighborsClassifier(1, metric="dtw")
    >>> model = model.fit([[0, 5, 0, 0], [0, 1, 2, 3]], ["peak", "ramp"])
    >>> nk.plot.alignment(model, [0, 0, 0, 4, 0]).get_title()
    'Predicted peak. Row 0 is at distance 1, with a share of 100%.'
    """
    space = _space_of(model)
    matrix, _ = as_series_matrix(query)
    if count_rows(matrix) != 1:
        raise ValueError(f"query must be one series; got {count_rows(matrix)}.")
    (why,) = model.explain(matrix)
    if not (isinstance(neighbor, Integral) and 0 <= neighbor < len(why.ids)):
        raise ValueError(
            f"neighbor must be a whole number below {len(why.ids)}, the number of rows behind this "
            f"prediction; got {neighbor!r}."
        )
    upper = without_padding(np.array(list(why.query.values())))
    lower = without_padding(np.array([cells[neighbor] for cells in why.rows.values()]))
    path = warping_path(space.window, upper, lower)
    drawn = np.linspace(0, len(path) - 1, min(len(path), _MAX_LINKS)).round().astype(int)
    upper_steps, lower_steps = path[drawn].T
    height = max(np.ptp(upper), np.ptp(lower)) or np.abs(upper[0] - lower[0]) or 1.0
    drop = lower.max() - upper.min() + 0.3 * height

    ax = get_axes(ax, (7.0, 4.0))
    ends = [upper_steps, upper[upper_steps], lower_steps, lower[lower_steps] - drop]
    links = np.column_stack(ends).reshape(-1, 2, 2)
    ax.add_collection(LineCollection(list(links), colors=GRAY, linewidths=0.6, alpha=0.5))
    marker = "o" if len(path) <= 40 else ""
    row = why.ids[neighbor]
    ticks, tick_labels = [], []
    for values, offset, color, name in (
        (upper, 0.0, BLUE, "query"),
        (lower, drop, ORANGE, f"row {row}, with target {format_label(why.targets[neighbor])}"),
    ):
        ax.plot(values - offset, color=color, marker=marker, markersize=4, label=name)
        extremes = np.unique([values.min(), values.max()])
        if np.ptp(values) < 0.15 * height:  # Two labels would overlap.
            extremes = extremes[:1]
        ticks += list(extremes - offset)
        tick_labels += format_distinctly(extremes)
    ax.set_yticks(ticks, tick_labels)
    ax.set_ylim(top=upper.max() + 0.35 * height)
    add_legend(ax, loc="upper center", ncols=2, frameon=False)
    ax.locator_params("x", integer=True)
    title = (
        f"Predicted {format_label(why.prediction)}. Row {row} is at distance "
        f"{why.distances[neighbor]:.3g}, with a share of {why.shares[neighbor]:.0%}."
    )
    return label_axes(ax, "step", "value", title)
