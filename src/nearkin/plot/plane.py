"""Figures of rows in two dimensions, and of what a neighbour model predicts between them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba_array
from numpy.typing import NDArray
from scipy import sparse
from scipy.spatial import Voronoi
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nearkin._utils.arrays import CheckedRows, Floats, Positions, RowsLike, TableLike, TargetsLike
from nearkin._utils.hashes import content_hashes
from nearkin._utils.progress import as_job
from nearkin.algorithms.config import check_algorithm
from nearkin.algorithms.lsh.families import fit_family
from nearkin.diagnostics.sample import Sample
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.classifiers import KNeighborsClassifier
from nearkin.estimators.neighbors.regressors import KNeighborsRegressor
from nearkin.estimators.protocols import training_data_of
from nearkin.index import Index, checked_queries
from nearkin.metrics import make_space
from nearkin.plot.style import (
    BLUE,
    COLORS,
    GRAY,
    ORANGE,
    class_color,
    get_axes,
    label_axes,
    scatter_classes,
)
from nearkin.tables.conversion import as_table
from nearkin.tables.table import Column

_MAX_POINTS = 2000  # More would only hide each other.
_GRID_SIZE = 240
_MARGIN = 0.08

_SHADE_ALPHA = 0.22


def principal_plane(rows: CheckedRows) -> tuple[PCA, Floats]:
    """Fit a two-component PCA, and give it with the projected rows."""
    rows = rows.astype(np.float64)
    if not isinstance(rows, np.ndarray) and min(rows.shape) < 3:
        rows = rows.toarray()
    with np.errstate(invalid="ignore"):
        projection = PCA(min(2, *rows.shape), random_state=0).fit(rows)
    points = projection.transform(rows)
    return projection, np.pad(points, ((0, 0), (0, 2 - points.shape[1])))


def _two_numeric_columns(X: TableLike) -> Sequence[Column] | None:
    """Give the columns of `X` if it can be drawn without a projection."""
    if np.shape(X)[1:] != (2,) or sparse.issparse(X):
        return None
    columns = as_table(X).columns
    return columns if all(column.values.dtype.kind in "fiub" for column in columns) else None


class Plane(NamedTuple):
    """Shuffled rows as labelled 2D points."""

    points: Floats
    class_codes: NDArray[np.intp]
    classes: NDArray[Any]
    axis_names: tuple[str, str]
    projection: PCA | None  # None if the rows had two numeric columns.

    @classmethod
    def from_data(cls, X: TableLike, y: TargetsLike, max_rows: int | None = _MAX_POINTS) -> "Plane":
        """Sample the rows. Take two columns of numbers as they are, and project anything else."""
        columns = _two_numeric_columns(X)
        if columns is not None:
            X = np.column_stack([column.values for column in columns])
        sample = Sample.of(X, y, "euclidean", None if y is None else "classification", max_rows)
        if sample.rows.shape[1] < 2:
            raise ValueError("This figure needs at least two columns.")
        if columns is None:
            projection, points = principal_plane(sample.rows)
            axis_names = (f"axis 1, projected from {np.shape(X)[1]:,} columns", "axis 2")
        else:
            projection = None
            points = sample.rows.astype(np.float64)
            axis_names = (columns[0].name, columns[1].name)
        classes = np.zeros(1) if sample.classes is None else sample.classes
        return cls(points, sample.targets.astype(np.intp), classes, axis_names, projection)

    def part(self, rows: Positions | slice) -> "Plane":
        """Keep some of the points."""
        return self._replace(points=self.points[rows], class_codes=self.class_codes[rows])

    def project(self, row: RowsLike) -> Floats:
        """Give a query's 2D point."""
        if not sparse.issparse(row):
            row = np.reshape(row, (1, -1))
        row = checked_queries(row, "query", make_space("euclidean", None), 1)
        n_columns = 2 if self.projection is None else self.projection.n_features_in_
        if row.shape[1] != n_columns:
            raise ValueError(
                f"The query has {row.shape[1]} values; it needs one for each column of X."
            )
        if self.projection is not None:
            row = self.projection.transform(row)
        return np.asarray(row, np.float64)[0]

    def bounds(self) -> Floats:
        """Give the lower left and upper right corners of the view."""
        low, high = self.points.min(axis=0), self.points.max(axis=0)
        margins = np.where(high > low, (high - low) * _MARGIN, 1.0)
        return np.array([low - margins, high + margins])

    def grid(self) -> tuple[Floats, Floats, Floats]:
        """Give the x and y of a mesh over the view, and its points as rows."""
        low, high = self.bounds()
        xs, ys = np.meshgrid(*np.linspace(low, high, _GRID_SIZE).T)
        return xs, ys, np.column_stack([xs.ravel(), ys.ravel()])


def _draw_points(ax: Axes, plane: Plane, title: str, has_legend: bool = True) -> Axes:
    scatter_classes(ax, plane.points, plane.class_codes, plane.classes, has_legend)
    ax.set(xlim=plane.bounds()[:, 0], ylim=plane.bounds()[:, 1])
    return label_axes(ax, *plane.axis_names, title)


def _shade_regions(ax: Axes, plane: Plane, class_codes: Any) -> None:
    colors = to_rgba_array(COLORS, _SHADE_ALPHA)[class_codes % len(COLORS)]
    (left, bottom), (right, top) = plane.bounds()
    ax.imshow(
        colors,
        origin="lower",
        extent=(left, right, bottom, top),
        aspect="auto",
        interpolation="nearest",
    )


@documented()
@as_job("Drawing")
def voronoi(X: TableLike, y: TargetsLike, *, ax: Axes | None = None) -> Axes:
    """Draw each row's Voronoi cell, and the decision boundary of 1-NN.

    Parameters
    ----------
    X : array-like or data frame of shape (n_rows, n_columns)
    y : array-like of labels
    $ax_and_returns

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.plot.voronoi([[0, 0], [1, 0], [0, 1], [2, 2]], list("aabb")).get_title()
    '1-NN: each row owns a cell'
    """
    ax = get_axes(ax)
    plane = Plane.from_data(X, y)
    points, firsts = np.unique(plane.points, axis=0, return_index=True)
    classes = plane.class_codes[firsts]
    low, high = plane.bounds()
    center = (low + high) / 2
    size = np.linalg.norm(high - low)
    # Four distant points make every cell bounded. Their own cells are out of view.
    diagram = Voronoi(np.vstack([(points - center) / size, [[-9, -9], [-9, 9], [9, -9], [9, 9]]]))
    corners = diagram.vertices * size + center
    cells = [corners[diagram.regions[region]] for region in diagram.point_region[: len(points)]]
    colors = to_rgba_array(list(map(class_color, classes)), _SHADE_ALPHA)
    ax.add_collection(PolyCollection(cells, facecolors=colors, edgecolors="white", linewidths=0.6))
    borders = [
        corners[ends]
        for pair, ends in zip(diagram.ridge_points, diagram.ridge_vertices, strict=True)
        if pair.max() < len(points) and classes[pair[0]] != classes[pair[1]]
    ]
    ax.add_collection(LineCollection(borders, colors="black", linewidths=1.4))
    return _draw_points(ax, plane, "1-NN: each row owns a cell")


@as_job("Drawing")
def decision_regions(
    X: TableLike,
    y: TargetsLike,
    ks: Sequence[int] = (1, 3, 9),
    *,
    linear: bool = True,
    metric: Any = "euclidean",
    ax: Any = None,
) -> Any:
    """Draw the decision regions for several k and for logistic regression.

    Parameters
    ----------
    X : array-like or data frame of shape (n_rows, n_columns)
    y : array-like of labels
    ks : sequence of int, default=(1, 3, 9)
    linear : bool, default=True
        Whether a last panel shows the linear model.
    metric : str or callable, default="euclidean"
    ax : Axes, or a sequence with one for each panel, optional

    Returns
    -------
    Axes, or an array of them

    Examples
    --------
    >>> import nearkin as nk
    >>> axes = nk.plot.decision_regions([[0, 0], [1, 1], [0, 1], [1, 0]], list("aabb"), ks=[1])
    >>> [ax.get_title() for ax in axes]
    ['k = 1', 'logistic regression']
    """
    whole = Plane.from_data(X, y, max_rows=None)
    plane = whole.part(slice(_MAX_POINTS))
    models = {
        f"k = {k}": KNeighborsClassifier(k, metric=metric, tie_break="nearest")
        for k in np.ravel(ks).tolist()
    }
    if linear:
        models["logistic regression"] = make_pipeline(StandardScaler(), LogisticRegression())
    ax = get_axes(ax, (0.6 + 2.7 * len(models), 3.1), len(models))
    if np.size(ax) != len(models):
        raise ValueError(
            f"ax must have an Axes for each of the {len(models)} panels; got {np.size(ax)}."
        )
    xs, _, grid = plane.grid()
    panels = np.ravel(ax)
    for panel, (title, model) in zip(panels, models.items(), strict=True):
        predictions = model.fit(whole.points, whole.class_codes).predict(grid)
        _shade_regions(panel, plane, predictions.reshape(xs.shape))
        _draw_points(panel, plane, title, has_legend=panel is panels[0])
    for panel in panels[1:]:
        panel.set(ylabel="", yticks=[])
    return ax


@documented()
@as_job("Drawing")
def regression_steps(
    X: TableLike, y: TargetsLike, k: int = 3, *, weights: Any = "uniform", ax: Axes | None = None
) -> Axes:
    """Draw the steps of k-NN regression on one column, beside a least-squares line.

    Parameters
    ----------
    X : array-like of shape (n_rows,) or (n_rows, n_columns)
        Several columns are projected on their first principal axis.
    y : array-like of numbers
    k : int, default=3
    weights : str or callable, default="uniform"
    $ax_and_returns

    Examples
    --------
    >>> import nearkin as nk
    >>> [line.get_label() for line in nk.plot.regression_steps([1, 2, 3, 4], [1, 4, 9, 16]).lines]
    ['k = 3', 'straight line']
    """
    rows = np.reshape(X, (-1, 1)) if np.ndim(X) == 1 else X
    model = KNeighborsRegressor(k, weights=weights).fit(rows, y)
    xs, targets, *_ = training_data_of(model)
    if xs.shape[1] > 1:
        name = f"axis 1, projected from {xs.shape[1]:,} columns"
        xs = principal_plane(xs)[1][:, :1]
    elif np.ndim(X) == 2:
        name = as_table(X).columns[0].name
    else:
        name = getattr(X, "name", None) or "x"
    ax = get_axes(ax)
    grid = np.linspace(xs.min(), xs.max(), 2000)
    shown = np.argsort(content_hashes(xs))[:_MAX_POINTS]
    ax.scatter(xs[shown, 0], targets[shown], s=14, color=GRAY, alpha=0.6, linewidths=0)
    ax.plot(grid, model.fit(xs, targets).predict(grid[:, None]), color=BLUE, label=f"k = {k}")
    line = np.polynomial.Polynomial.fit(xs[:, 0], targets, 1)
    ax.plot(grid, line(grid), color=ORANGE, linestyle="--", label="straight line")
    ax.legend(frameon=False)
    return label_axes(ax, str(name), str(getattr(y, "name", None) or "y"))


@documented()
@as_job("Drawing")
def neighborhood(
    X: TableLike,
    query: RowsLike,
    k: int = 5,
    y: TargetsLike = None,
    *,
    metric: Any = "euclidean",
    metric_params: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one query, its k nearest rows, and the contour at the k-th distance.

    Parameters
    ----------
    X : array-like of shape (n_rows, n_columns)
    query : array-like of shape (n_columns,)
    k : int, default=5
    y : array-like of labels, optional
    metric, metric_params
        As in `Index`. They apply to the two columns drawn.
    $ax_and_returns

    Examples
    --------
    >>> import nearkin as nk
    >>> X = [[0, 0], [1, 0], [0, 2], [3, 3]]
    >>> nk.plot.neighborhood(X, [1, 1], k=2, metric="manhattan").get_title()
    'manhattan: radius 2'
    """
    if hasattr(X, "columns") and np.shape(X)[1:] != (2,):
        X = np.asarray(X)  # A data frame would be standardised, and the query would not.
    ax = get_axes(ax, (4.5, 4.2))
    whole = Plane.from_data(X, y, max_rows=None)
    point = whole.project(query)
    index = Index(whole.points, metric, metric_params)
    distances, ids = (part[0] for part in index.search([point], k))
    plane = whole.part(np.union1d(ids, np.arange(min(len(whole.points), _MAX_POINTS))))
    view = plane._replace(points=np.vstack([plane.points, point]))
    xs, ys, grid = view.grid()
    field = Index([point], metric, index.metric_params).search(grid, 1)[0].reshape(xs.shape)
    if field.min() < distances[-1] < field.max():
        ax.contourf(xs, ys, field, [-1, distances[-1]], colors=[GRAY], alpha=0.15)
        ax.contour(xs, ys, field, [distances[-1]], colors="black", linewidths=1)
    ax.add_collection(
        LineCollection([[point, end] for end in whole.points[ids]], colors=GRAY, linewidths=0.8)
    )
    ax.scatter(point[0], point[1], marker="*", s=160, color="black", zorder=4)
    _draw_points(ax, plane, f"{getattr(metric, '__name__', metric)}: radius {distances[-1]:.3g}")
    ax.set(xlim=view.bounds()[:, 0], ylim=view.bounds()[:, 1], aspect="equal")
    return ax


@documented()
@as_job("Drawing")
def lsh_buckets(
    X: TableLike,
    y: TargetsLike = None,
    n_hashes: int = 5,
    *,
    metric: str = "euclidean",
    random_state: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw how one hash table cuts the plane into buckets.

    Parameters
    ----------
    X : array-like or data frame of shape (n_rows, n_columns)
    y : array-like of labels, optional
    n_hashes : int, default=5
    metric : {"euclidean", "manhattan", "cosine"}, default="euclidean"
    random_state : int, default=0
    $ax_and_returns

    Examples
    --------
    >>> import nearkin as nk
    >>> X = [[0, 1], [1, 0], [0, -1], [-1, 0]]
    >>> nk.plot.lsh_buckets(X, n_hashes=1, metric="cosine").get_title()
    '1 hash: 2 buckets hold rows'
    """
    ax = get_axes(ax)
    plane = Plane.from_data(X, y)
    space = make_space(metric, None)
    # Only hashes by projection can be drawn, and their metrics are just those of the graph.
    check_algorithm("graph", space)
    family = fit_family(plane.points, space.metric, random_state, 1, n_hashes, 1.0)
    if family.name != "hyperplanes":  # Make the buckets wide enough to see.
        diagonal = np.linalg.norm(np.ptp(plane.bounds(), axis=0), space.metric.p)
        family = replace(family, width=float(diagonal) / 2)
    xs, ys, grid = plane.grid()
    for values in family.hash_rows(grid).values.T:
        cuts = np.arange(values.min(), values.max())[:40] + 0.5
        if len(cuts):
            ax.contour(
                xs,
                ys,
                values.reshape(xs.shape),
                cuts,
                colors=GRAY,
                linewidths=0.9,
                linestyles="solid",
            )
    n_buckets = len(np.unique(family.hash_rows(plane.points).values, axis=0))
    noun = "hashes" if n_hashes > 1 else "hash"
    return _draw_points(ax, plane, f"{n_hashes} {noun}: {n_buckets} buckets hold rows")
