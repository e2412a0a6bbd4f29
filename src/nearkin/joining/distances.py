"""The distances of a join that are metrics. Each turns tables into rows that an `Index` takes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Floats
from nearkin._utils.messages import option
from nearkin._utils.threads import cached_property
from nearkin.auto import AutoModel, learned_coordinates, schema_of
from nearkin.joining.keys import read_values
from nearkin.joining.places import KILOMETRES, Place, PlaceReader
from nearkin.joining.texts import number_cells, read_texts
from nearkin.metrics import allows_nan
from nearkin.tables.schema import fit_encoding
from nearkin.tables.table import Column, FeatureRows, Table


class Gaps(NamedTuple):
    """For each query, what turns a nan_euclidean distance into the expected Euclidean one."""

    scales: Floats  # They undo that metric's scaling up. A query without gaps has 1.
    offsets: Floats  # The expected distance within the columns that the query lacks.


class Points(NamedTuple):
    """Encoded rows."""

    rows: CheckedRows
    is_empty: NDArray[np.bool_] | None = None  # Such a row has nothing to be matched on.
    gaps: Gaps | None = None
    farthest: float | None = None  # The distance of rows that have nothing in common, if any.


class Distance:
    """A metric, and the data's rows encoded for it. It does not change after construction.

    This base class is for a matrix of numbers, which needs no encoding.
    """

    def __init__(self, data: Points, metric: str, metric_params: Any = None) -> None:
        self.data = data
        self.metric = metric
        self.metric_params = metric_params

    def __str__(self) -> str:
        return f"{self.metric} distance"

    def encode(self, queries: FeatureRows) -> Points:
        """Encode queries, whose columns have the data's names."""
        return Points(queries)

    def own_queries(self) -> Points:
        """Give the data's rows as queries."""
        return self.data


class TextDistance(Distance):
    """One column of text, as TF-IDF vectors under the user's metric."""

    def __init__(self, columns: list[Column], metric: str, n_jobs: int | None) -> None:
        """Take the column of the data, and then that of all the queries if there are any."""
        texts, cells = number_cells([one.cells for one in columns])
        _, vectors = read_texts(texts, np.bincount(cells, minlength=len(texts)), len(cells), n_jobs)
        farthest = 1.0 if metric in ("cosine", "jaccard") else None
        parts = [vectors[own] for own in np.split(cells, [columns[0].n_rows])[: len(columns)]]
        points = [Points(one, np.diff(one.indptr) == 0, farthest=farthest) for one in parts]
        self._queries = points[-1]
        super().__init__(points[0], metric)

    def __str__(self) -> str:
        return f"{super().__str__()} of trigrams"

    def encode(self, queries: Table) -> Points:
        return self._queries


class PlaceDistance(Distance):
    """One place, in kilometres."""

    def __init__(self, data: Table, place: Place) -> None:
        self._reader = PlaceReader(data, place)
        super().__init__(self.encode(data), "haversine", KILOMETRES)

    def __str__(self) -> str:
        return "great-circle kilometres"

    def encode(self, queries: Table) -> Points:
        degrees = self._reader.read(queries)
        return Points(degrees, np.isnan(degrees[:, 0]))


class DenseDistance(Distance):
    """Columns as their encodings read them, under the user's metric or else the Euclidean.

    Under the default, a gap stands for a random value of the data's column. The distance is then
    the root of the expected squared distance (Eirola et al., 2013), which keeps the units.
    """

    def __init__(self, data: Table, kinds: dict[str, str], metric: str | None) -> None:
        self._encodings = {name: fit_encoding(data.column(name), kinds[name]) for name in kinds}
        self._expects_gaps = metric is None
        self.metric = metric or "euclidean"
        self._parts = self._read(data)
        points = self._points(data, self._parts)
        self._rows = points.rows
        self._padded = np.zeros(0, np.intp)  # The columns in which the data has gaps.
        if self._expects_gaps and self._has_gaps(points):
            # A gap gets the mean, and one more column holds the deviation that this leaves out.
            means, variances = self._moments
            is_gap = np.isnan(points.rows)
            self._padded = np.flatnonzero(is_gap.any(axis=0))
            deviations = is_gap[:, self._padded] * np.sqrt(variances[self._padded])
            filled = np.where(is_gap, means, points.rows)
            points = Points(np.hstack([filled, deviations]), points.is_empty)
        super().__init__(points, self.metric, self._gower() if self.metric == "gower" else None)

    @staticmethod
    def _has_gaps(points: Points) -> bool:
        assert points.is_empty is not None
        return bool((np.isnan(points.rows).any(axis=1) & ~points.is_empty).any())

    @cached_property
    def _moments(self) -> tuple[Floats, Floats]:
        """The mean and the variance of each of the data's columns."""
        present = np.ma.masked_invalid(self._rows)
        return present.mean(axis=0).filled(0), present.var(axis=0).filled(0)

    def _read(self, table: Table) -> list[Floats]:
        parts = [read_values(one, table.column(name)) for name, one in self._encodings.items()]
        return [part if part.ndim == 2 else part[:, None] for part in parts]

    def _gower(self) -> dict[str, Any]:
        ranges = np.ma.masked_invalid(self._rows).ptp(axis=0).filled(0)
        pairs = zip(self._encodings.values(), self._parts, strict=True)
        return {
            "categorical": [bool(one.vocabulary) for one, part in pairs for _ in part.T],
            "ranges": np.where(ranges > 0, ranges, 1.0),
        }

    def _points(self, table: Table, parts: list[Floats]) -> Points:
        rows = np.hstack(parts)
        is_gap = np.isnan(rows)
        is_empty = np.asarray(is_gap.all(axis=1))
        if self._expects_gaps or allows_nan(self.metric) or not is_gap.any():
            return Points(rows, is_empty)
        remedy = f"{option('metric')} nan_euclidean or gower"
        for name, values in zip(self._encodings, parts, strict=True):
            column = table.column(name)
            parsed = Column(column.name, values, row_numbers=column.row_numbers).take(~is_empty)
            parsed.require_no_missing(f"{self.metric} distance takes no gaps; pass {remedy}")
        return Points(rows, is_empty)

    def _as_queries(self, points: Points) -> Points:
        rows, gaps = points.rows, None
        if len(self._padded):  # Zeros, with the query's own gaps.
            rows = np.hstack([rows, 0 * rows[:, self._padded]])
        if self._expects_gaps and self._has_gaps(points):
            offsets = np.sqrt(2 * np.isnan(points.rows) @ self._moments[1])
            gaps = Gaps(np.sqrt(1 - np.isnan(rows).mean(axis=1)), offsets)
        return Points(rows, points.is_empty, gaps)

    def encode(self, queries: Table) -> Points:
        return self._as_queries(self._points(queries, self._read(queries)))

    def own_queries(self) -> Points:
        return self._as_queries(Points(self._rows, self.data.is_empty))


class ModelDistance(Distance):
    """The learned distance of the member that has the largest share in an Auto model."""

    def __init__(self, model: AutoModel, data: FeatureRows) -> None:
        self._model = model
        self.columns = list(schema_of(model).encodings)
        super().__init__(self.encode(data), model.effective_metric_)

    def __str__(self) -> str:
        return "the model's learned distance"

    def encode(self, queries: FeatureRows) -> Points:
        return Points(learned_coordinates(self._model, queries))
