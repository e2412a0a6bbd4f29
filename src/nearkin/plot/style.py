"""Shared styling: a colour-blind-safe palette, axes, labels and legends."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator, ScalarFormatter

from nearkin.tables.display import format_distinctly

# Okabe and Ito's palette. Classes differ in their markers too.
COLORS = (
    "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#666666",
)  # fmt: skip
BLUE = COLORS[0]
ORANGE = COLORS[1]
GRAY = COLORS[-1]
_MARKERS = "os^DvPX*p"
_MAX_IN_LEGEND = 12  # A legend of more classes would hide the points.


def get_axes(ax: Any, size: tuple[float, float] = (5.5, 4.0), count: int = 1) -> Any:
    """Give `ax`, or else the `count` axes of a new figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(1, count, figsize=size, layout="constrained")[1]


def class_color(code: int) -> str:
    """Give the colour of a class code."""
    return COLORS[code % len(COLORS)]


def class_marker(code: int) -> str:
    """Give the marker of a class code."""
    return _MARKERS[code % len(_MARKERS)]


def label_axes(ax: Axes, x: str = "", y: str = "", title: str = "") -> Axes:
    """Set the axis labels and the title. A user's dollar signs are not parsed as mathtext."""
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    ax.set_title(title, parse_math=False, fontsize="medium")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def add_legend(ax: Axes, *entries: Any, **style: Any) -> None:
    """Add a legend of the user's labels, in which dollar signs are not parsed as mathtext."""
    for text in ax.legend(*entries, fontsize="small", **style).get_texts():
        text.set_parse_math(False)


def set_log_x(ax: Axes) -> None:
    """Make the x axis logarithmic, with integer ticks."""
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    is_narrow = high < (1500 if high < 10_000 else 30) * low  # Labels of five digits are wide.
    steps = (1, 2, 5) if is_narrow else (1,)
    ax.set_xticks(
        [one for one in np.outer(10 ** np.arange(8), steps).ravel() if low <= one <= high]
    )
    ax.xaxis.set_major_formatter(ScalarFormatter())
    ax.xaxis.set_minor_locator(NullLocator())


def scatter_classes(
    ax: Axes, points: Any, class_codes: Any, classes: Any, has_legend: bool = True
) -> None:
    """Draw points by class."""
    size = float(np.clip(4000 / len(points), 6, 28))
    style: dict[str, Any] = {"s": size, "edgecolors": "white", "linewidths": 0.4, "zorder": 3}
    if len(classes) > _MAX_IN_LEGEND:
        ax.scatter(points[:, 0], points[:, 1], c=list(map(class_color, class_codes)), **style)
        return
    marks = [
        ax.scatter(
            *points[class_codes == one].T,
            color=class_color(one),
            marker=class_marker(one),
            **style,
        )
        for one in range(len(classes))
    ]
    if has_legend and len(classes) > 1:
        add_legend(ax, marks, format_distinctly(classes))
