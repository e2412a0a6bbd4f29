"""Figures of the diagnostics. Each takes the data, or what its diagnostic returned."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nearkin.diagnostics import curves, geometry
from nearkin.plot.style import BLUE, GRAY, ORANGE, get_axes, label_axes, set_log_x


def error_by_k(X: Any, y: Any = None, *, ax: Any = None, **arguments: Any) -> Any:
    """Draw training and leave-one-out error against k, and where k overfits and underfits.

    Parameters
    ----------
    X, y, **arguments
        As for `diagnostics.validation_curve`; or its result alone.
    ax : matplotlib Axes, optional

    Returns
    -------
    Axes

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
    ax, (low, high) = get_axes(ax), curve.good_range
    ax.plot(curve.ks, curve.validation, color=BLUE, label="left out")
    ax.plot(curve.ks, curve.training, color=ORANGE, linestyle="--", label="training")
    ax.scatter(
        curve.best_k,
        curve.validation.min(),
        color=BLUE,
        zorder=3,
        label=f"best, k = {curve.best_k}",
    )
    for start, stop, name, edge in (
        (curve.ks[0], low, "overfits", "left"),
        (high, curve.ks[-1], "underfits", "right"),
    ):
        if start < stop:
            ax.axvspan(start, stop, color=GRAY, alpha=0.1, linewidth=0)
            ax.text(
                start if edge == "left" else stop,
                0.98,
                f" {name} ",
                color=GRAY,
                ha=edge,
                va="top",
                transform=ax.get_xaxis_transform(),
            )
    ax.set_ylim(0, 1.15 * max(curve.validation.max(), curve.training.max()) or 1)
    set_log_x(ax)
    ax.legend(frameon=False, loc="upper center")
    return label_axes(ax, "k", curve.measure)


def bias_variance(X: Any, y: Any = None, *, ax: Any = None, **arguments: Any) -> Any:
    """Draw the squared error against k, with its two parts.

    Parameters
    ----------
    X, y, **arguments
        As for `diagnostics.bias_variance`; or its result alone.
    ax : matplotlib Axes, optional

    Returns
    -------
    Axes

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
    set_log_x(ax)
    ax.legend(frameon=False)
    return label_axes(ax, f"k, with {result.train_size:,} training rows", "squared error")


def learning_curve(X: Any, y: Any = None, *, ax: Any = None, **arguments: Any) -> Any:
    """Draw the held-out error against the number of training rows.

    Parameters
    ----------
    X, y, **arguments
        As for `diagnostics.learning_curve`; or its result alone.
    ax : matplotlib Axes, optional

    Returns
    -------
    Axes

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
    set_log_x(ax)
    return label_axes(ax, f"training rows, with k = {curve.k}", curve.measure)


def distances(X: Any, *, ax: Any = None, **arguments: Any) -> Any:
    """Draw the distances between rows, beside those in uniform random data of the same width.

    Parameters
    ----------
    X, **arguments
        As for `diagnostics.concentration`; or its result alone.
    ax : matplotlib Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> nk.plot.distances(load_iris().data).get_xlabel()
    'distance over the mean distance'
    """
    result = X if isinstance(X, geometry.Concentration) else geometry.concentration(X, **arguments)
    ax, edges = get_axes(ax), np.linspace(0, max(2, np.quantile(result.data.relative, 0.995)), 60)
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


def concentration(
    X: Any = None,
    *,
    dimensions: Sequence[int] = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000),
    metric: Any = "euclidean",
    ax: Any = None,
) -> Any:
    """Draw how the distances of uniform random rows bunch up as columns are added.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix, optional
        Your own rows, to mark at their width.
    dimensions : sequence of int, default=1 to 1,000
    metric : str or callable, default="euclidean"
    ax : matplotlib Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.plot.concentration(dimensions=[2, 200]).get_xlabel()
    'columns'
    """
    ax, rng, levels = get_axes(ax), np.random.default_rng(0), [0.01, 0.25, 0.75, 0.99]
    bands = np.array(
        [
            np.quantile(geometry.distances_among(rng.random((300, width)), metric).relative, levels)
            for width in dimensions
        ]
    ).T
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
