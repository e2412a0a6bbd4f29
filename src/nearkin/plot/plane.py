"""Projecting rows to two dimensions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.decomposition import PCA

from nearkin._utils.arrays import Floats
from nearkin.diagnostics.sample import Sample
from nearkin.index.validation import checked_queries
from nearkin.metrics import make_space
from nearkin.tables.conversion import as_table
from nearkin.tables.table import Column

_MAX_POINTS = 2000
_GRID_SIZE = 240
_MARGIN = 0.08


def principal_plane(rows: Any) -> tuple[PCA, Floats]:
    """Fit a two-component PCA, and give it with the projected rows."""
    rows = rows.astype(np.float64)
    if sparse.issparse(rows) and min(rows.shape) < 3:
        rows = rows.toarray()
    with np.errstate(invalid="ignore"):
        projection = PCA(min(2, *rows.shape), random_state=0).fit(rows)
    points = projection.transform(rows)
    return projection, np.pad(points, ((0, 0), (0, 2 - points.shape[1])))


def _two_numeric_columns(X: Any) -> Sequence[Column] | None:
    """Give the columns of `X` if it can be drawn without a projection."""
    if np.shape(X)[1:] != (2,) or sparse.issparse(X):
        return None
    columns = as_table(X).columns
    return columns if all(column.values.dtype.kind in "fiub" for column in columns) else None


class Plane(NamedTuple):
    """A sample of up to 2,000 rows as labelled 2D points."""

    points: Floats
    class_codes: NDArray[np.intp]
    classes: NDArray[Any]
    axis_names: tuple[str, str]
    projection: PCA | None  # None if the rows had two numeric columns.

    @classmethod
    def from_data(cls, X: Any, y: Any) -> "Plane":
        """Take two columns of numbers as they are, and project anything else."""
        columns = _two_numeric_columns(X)
        if columns is not None:
            X = np.column_stack([column.values for column in columns])
        sample = Sample.of(X, y, "euclidean", None if y is None else "classification", _MAX_POINTS)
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

    def project(self, row: Any) -> Floats:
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
