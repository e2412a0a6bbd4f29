"""Plots of the diagnostics. Each takes the data, or the result of its diagnostic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from nearkin._utils.arrays import TableLike, TargetsLike
from nearkin._utils.progress import as_job
from nearkin.diagnostics import curves, geometry
from nearkin.estimators.docstrings import documented
from nearkin.plot.style import BLUE, GRAY, ORANGE, get_axes, label_axes, set_log_x


def _shade_range(ax: Axes, start: int, stop: int, name: str, edge: str) -> None:
    """Shade a range of x, unless it is empty, and name it at its left or right `edge`."""
    if start >= stop:
        return
    ax.axvspan(start, stop, color=GRAY, alpha=0.1, linewidth=0)
    x = start if edge == "left" else stop
    ax.text(x, 0.98, f" {name} ", color=GRAY, ha=edge, va="top", transform=ax.get_xaxis_transform())


def _style_error_axes(ax: Axes) -> None:
    set_log_x(ax)
    # A factor of 1e6 in the corner is easily missed.
    ax.ticklabel_format(axis="y", scilimits=(-5, 10))


@documented()
def error_by_k(
    X: TableLike, y: TargetsLike = None, *, ax: Axes | None = None, **arguments: Any
) -> Axes:
    """Draw training and leave-one-out error against k, and where k overfits and underfits.

    Parameters
    ----------
    X, y, **arguments
        As for `diagnostics.validation_curve`; or its result alone.
    $ax_and_returns

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> nk.plot.error_by_k(*load_iris(return_X_y=True)).get_ylabel()
    'error rate'
    """
    curve = (
        X if isinstance(X, curves.ValidationCurve) else curves.validation_curve(X, y, **arguments)
    )
    ax = get_axes(ax)
    ax.plot(curve.ks, curve.validation, color=BLUE, label="left out")
    ax.plot(curve.ks, curve.training, color=ORANGE, linestyle="--", label="training")
    ax.scatter(
        curve.best_k,
        curve.validation.min(),
        color=BLUE,
        zorder=3,
        label=f"best, k = {curve.best_k}",
    )
    low, high = curve.good_range
    _shade_range(ax, curve.ks[0], low, "overfits", "left")
    _shade_range(ax, high, curve.ks[-1], "underfits", "right")
    ax.set_ylim(0, 1.15 * max(curve.validation.max(), curve.training.max()) or 1)
    _style_error_axes(ax)
    # Inside the axes, the curves or the shaded ranges' names can be anywhere.
    ax.legend(
        frameon=False, loc="lower center", bbox_to_anchor=(0.45, 1), ncols=3, fontsize="small"
    )
    return label_axes(ax, "k", curve.measure)


@documented()
def bias_variance(
    X: TableLike, y: TargetsLike = None, *, ax: Axes | None = None, **arguments: Any
) -> Axes:
    """Draw the squared error against k, with its bias and variance.

    Parameters
    ----------
    X, y, **arguments
        As for `diagnostics.bias_variance`; or its result alone.
    $ax_and_returns

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> import nearkin as nk
    >>> len(nk.plot.bias_variance(*load_diabetes(return_X_y=True), ks=[1, 10]).lines)
    3
    """
    result = X if isinstance(X, curves.BiasVariance) else curves.bias_variance(X, y, **arguments)
    ax = get_axes(ax)
    ax.plot(result.ks, result.error, color="black", label="squared error")
    ax.plot(result.ks, result.bias, color=BLUE, linestyle="--", label="bias² and noise")
    ax.plot(result.ks, result.variance, color=ORANGE, linestyle=":", linewidth=2, label="variance")
    ax.set_ylim(bottom=0)
    _style_error_axes(ax)
    ax.legend(frameon=False)
    return label_axes(ax, f"k, with {result.train_size:,} training rows", "squared error")


@documented()
def learning_curve(
    X: TableLike, y: TargetsLike = None, *, ax: Axes | None = None, **arguments: Any
) -> Axes:
    """Draw the held-out error against the number of training rows.

    Parameters
    ----------
    X, y, **arguments
        As for `diagnostics.learning_curve`; or its result alone.
    $ax_and_returns

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> nk.plot.learning_curve(*load_iris(return_X_y=True), k=3).get_xlabel()
    'training rows, with k = 3'
    """
    curve = X if isinstance(X, curves.LearningCurve) else curves.learning_curve(X, y, **arguments)
    ax = get_axes(ax)
    ax.plot(curve.sizes, curve.errors, color=BLUE, marker="o")
    ax.set_ylim(bottom=0)
    _style_error_axes(ax)
    with_k = "" if curve.k is None else f", with k = {curve.k}"
    return label_axes(ax, f"training rows{with_k}", curve.measure)


@documented()
def distances(X: TableLike, *, ax: Axes | None = None, **arguments: Any) -> Axes:
    """Draw the distances between rows, beside those in uniform random data of the same width.

    Parameters
    ----------
    X, **arguments
        As for `diagnostics.concentration`; or its result alone.
    $ax_and_returns

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> nk.plot.distances(load_iris().data).get_xlabel()
    'distance over the mean distance'
    """
    result = X if isinstance(X, geometry.Concentration) else geometry.concentration(X, **arguments)
    ax = get_axes(ax)
    edges = np.linspace(0, max(2, np.quantile(result.data.relative, 0.995)), 60).tolist()
    ax.hist(result.data.relative, edges, density=True, color=BLUE, alpha=0.7, label="these rows")
    name = f"{result.uniform.n_columns:,} uniform columns"
    ax.hist(
        result.uniform.relative,
        edges,
        density=True,
        histtype="step",
        color=ORANGE,
        linewidth=1.8,
        label=name,
    )
    ax.set_yticks([])
    ax.legend(frameon=False)
    return label_axes(ax, "distance over the mean distance", "pairs of rows")


@documented()
@as_job("Drawing")
def concentration(
    X: TableLike = None,
    *,
    dimensions: Sequence[int] = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000),
    metric: Any = "euclidean",
    ax: Axes | None = None,
) -> Axes:
    """Draw how the distances of uniform random rows concentrate as columns are added.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix, optional
        Your own rows, to mark at their width.
    dimensions : sequence of int, default=1 to 1,000
    metric : str or callable, default="euclidean"
    $ax_and_returns

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.plot.concentration(dimensions=[2, 200]).get_xlabel()
    'columns'
    """
    ax = get_axes(ax)
    rng = np.random.default_rng(0)
    levels = [0.01, 0.25, 0.75, 0.99]
    samples = (geometry.distances_among(rng.random((300, width)), metric) for width in dimensions)
    bands = np.array([np.quantile(sample.relative, levels) for sample in samples]).T
    ax.fill_between(
        dimensions, bands[0], bands[3], color=BLUE, alpha=0.2, linewidth=0, label="98% of pairs"
    )
    ax.fill_between(
        dimensions, bands[1], bands[2], color=BLUE, alpha=0.6, linewidth=0, label="the middle half"
    )
    if X is not None:
        own = geometry.concentration(X, metric).data
        ends = np.quantile(own.relative, levels)[[0, 3]]
        ax.plot(
            [own.n_columns] * 2,
            ends,
            color=ORANGE,
            linewidth=2.5,
            marker="_",
            markersize=10,
            label="98% in your rows",
        )
    ax.set_ylim(bottom=0)
    set_log_x(ax)
    ax.legend(frameon=False)
    return label_axes(ax, "columns", "distance over the mean distance", "Uniform random rows")
