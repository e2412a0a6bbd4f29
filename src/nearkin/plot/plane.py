"""Rows as points on a plane."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.decomposition import PCA

from nearkin._utils.arrays import Floats
from nearkin.diagnostics.sample import Sample
from nearkin.index.validation import checked_queries
from nearkin.metrics import make_space
from nearkin.tables.frames import as_table

_MAX_POINTS, _GRID_SIZE, _MARGIN = 2000, 240, 0.08


def principal_plane(rows: Any) -> tuple[Any, Floats]:
    """Fit the projection on two principal axes, and give it with the rows' points."""
    rows = rows.astype(np.float64)
    if sparse.issparse(rows) and min(rows.shape) < 3:
        rows = rows.toarray()
    with np.errstate(invalid="ignore"):
        projection = PCA(min(2, *rows.shape), random_state=0).fit(rows)
    points = projection.transform(rows)
    return projection, np.pad(points, ((0, 0), (0, 2 - points.shape[1])))


class Plane(NamedTuple):
    """Up to 2,000 labelled points."""

    points: Floats
    class_codes: NDArray[np.intp]
    classes: NDArray[Any]
    names: tuple[str, str]
    projection: Any

    @classmethod
    def from_data(cls, X: Any, y: Any) -> "Plane":
        """Take two columns of numbers as they are, and project anything else."""
        names: Any = None
        if np.shape(X)[1:] == (2,) and not sparse.issparse(X):
            table = as_table(X)
            if all(column.values.dtype.kind in "fiub" for column in table.columns):
                names, X = (
                    tuple(column.name for column in table.columns),
                    np.column_stack([one.values for one in table.columns]),
                )
        sample = Sample.of(X, y, "euclidean", None if y is None else "classification", _MAX_POINTS)
        if sample.rows.shape[1] < 2:
            raise ValueError("This figure needs at least two columns.")
        projection, points = (
            (None, sample.rows.astype(np.float64)) if names else principal_plane(sample.rows)
        )
        source = f"projected from {np.shape(X)[1]:,} columns"
        classes = np.zeros(1) if sample.classes is None else sample.classes
        return cls(
            points,
            sample.targets.astype(np.intp),
            classes,
            names or (f"axis 1, {source}", "axis 2"),
            projection,
        )

    def project(self, row: Any) -> Floats:
        """Give one more row's point."""
        row = checked_queries(
            row if sparse.issparse(row) else np.reshape(row, (1, -1)),
            "query",
            make_space("euclidean", None),
            1,
        )
        if row.shape[1] != (2 if self.projection is None else self.projection.n_features_in_):
            raise ValueError(
                f"The query has {row.shape[1]} values; it needs one for each column of X."
            )
        return np.asarray(
            row if self.projection is None else self.projection.transform(row), np.float64
        )[0]

    def bounds(self) -> Floats:
        """Give the lowest and the highest corner of the view."""
        low, high = self.points.min(axis=0), self.points.max(axis=0)
        margins = np.where(high > low, (high - low) * _MARGIN, 1.0)
        return np.array([low - margins, high + margins])

    def grid(self) -> tuple[Floats, Floats, Floats]:
        """Give the x and y of a grid over the view, and its points as rows."""
        low, high = self.bounds()
        xs, ys = np.meshgrid(*np.linspace(low, high, _GRID_SIZE).T)
        return xs, ys, np.column_stack([xs.ravel(), ys.ravel()])
