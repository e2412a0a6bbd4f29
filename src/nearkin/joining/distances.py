"""The distances of a join. Each turns tables into rows that an `Index` takes, under some metric."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import CheckedRows, Floats, SparseRows
from nearkin._utils.messages import option
from nearkin.auto import AutoModel, learned_coordinates, schema_of
from nearkin.joining.columns import NUMERIC_KINDS, Choice
from nearkin.joining.places import KILOMETRES, Place, PlaceReader, projections
from nearkin.joining.request import JoinRequest
from nearkin.joining.texts import TextVectorizer
from nearkin.metrics import allows_nan
from nearkin.tables.schema import fit_encoding
from nearkin.tables.table import Column, FeatureRows, Table


class Points(NamedTuple):
    """Encoded rows."""

    rows: CheckedRows
    is_empty: NDArray[np.bool_] | None = None  # Such a row has nothing to be matched on.
    gap_shares: Floats | None = None  # See `GowerWithText`.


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
    """One column of text, as TF-IDF."""

    def __init__(self, column: Column, metric: str | None) -> None:
        self._name = column.name
        self._vectorizer = TextVectorizer(column, p=2)
        super().__init__(self._points(self._vectorizer.fitted_vectors), metric or "cosine")

    def __str__(self) -> str:
        return f"{super().__str__()} of {'trigrams' if self._vectorizer.is_short else 'words'}"

    @staticmethod
    def _points(vectors: SparseRows) -> Points:
        return Points(vectors, np.diff(vectors.indptr) == 0)

    def encode(self, queries: Table) -> Points:
        return self._points(self._vectorizer.transform(queries.column(self._name)))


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


class _Block(NamedTuple):
    """The coordinates of a column, or of a place, and how Gower's distance weighs them."""

    name: str  # Of the column, or of the place's latitude.
    read: Callable[[Table], Floats]  # Gives (row, coordinate), with NaN for a gap.
    values: Floats  # What `read` gives for the data.
    n_levels: int = 0  # Of a category.
    is_place: bool = False

    @classmethod
    def of_column(cls, data: Table, name: str, kind: str) -> "_Block":
        encoding = fit_encoding(data.column(name), kind)

        def read(table: Table) -> Floats:
            values = encoding.read(table.column(name))
            return values if values.ndim == 2 else values[:, None]

        return cls(name, read, read(data), len(encoding.vocabulary))

    @classmethod
    def of_place(cls, data: Table, place: Place) -> "_Block":
        reader = PlaceReader(data, place)

        def read(table: Table) -> Floats:
            return projections(reader.read(table))

        return cls(place.latitude, read, read(data), is_place=True)

    @classmethod
    def all_of(cls, data: Table, choice: Choice) -> list["_Block"]:
        """Read the chosen columns, other than text."""
        blocks = [
            cls.of_column(data, name, kind)
            for name, kind in choice.kinds.items()
            if kind != "text" and not any(name in place for place in choice.places)
        ]
        return blocks + [cls.of_place(data, place) for place in choice.places]

    def weights(self) -> Floats:
        """Give each coordinate's weight. Those of a place add up to one column's."""
        width = self.values.shape[1]
        return np.full(width, 1 / width if self.is_place else 1.0)

    def bounds(self) -> tuple[Floats, Floats]:
        """Give each coordinate's lowest value and range. Those of a place share one range."""
        lows = np.fmin.reduce(self.values, axis=0, initial=np.inf, dtype=np.float64)
        ranges = np.fmax.reduce(self.values, axis=0, initial=-np.inf, dtype=np.float64) - lows
        if self.is_place:
            ranges[:] = ranges.max()
        return np.where(ranges >= 0, lows, 0.0), np.where(ranges > 0, ranges, 1.0)


class DenseDistance(Distance):
    """Columns without text: numbers as they are, or else Gower's distance."""

    def __init__(self, data: Table, choice: Choice, request: JoinRequest) -> None:
        self._blocks = blocks = _Block.all_of(data, choice)
        kinds = list(choice.kinds.values())
        is_numeric = not choice.places and (kinds == ["date"] or set(kinds) <= set(NUMERIC_KINDS))
        is_gap = np.column_stack([np.isnan(block.values[:, 0]) for block in blocks])
        # Wholly empty rows are never compared, so they do not call for Gower's distance.
        is_euclidean = is_numeric and (is_gap == is_gap[:, :1]).all()
        self.metric = request.metric or ("euclidean" if is_euclidean else "gower")
        points = self._points(data, [block.values for block in blocks])
        super().__init__(points, self.metric, self._gower() if self.metric == "gower" else None)

    def _gower(self) -> dict[str, Any]:
        blocks = self._blocks
        return {
            "categorical": [bool(one.n_levels) for one in blocks for _ in one.values.T],
            "ranges": np.concatenate([block.bounds()[1] for block in blocks]),
            "w": np.concatenate([block.weights() for block in blocks]),
        }

    def _points(self, table: Table, parts: list[Floats]) -> Points:
        rows = np.hstack(parts)
        is_gap = np.isnan(rows)
        is_empty = np.asarray(is_gap.all(axis=1))
        if allows_nan(self.metric) or not is_gap.any():
            return Points(rows, is_empty)
        remedy = f"{option('metric')} nan_euclidean or gower"
        for block, values in zip(self._blocks, parts, strict=True):
            column = table.column(block.name)
            parsed = Column(column.name, values, row_numbers=column.row_numbers).take(~is_empty)
            parsed.require_no_missing(f"{self.metric} distance takes no gaps; pass {remedy}")
        return Points(rows, is_empty)

    def encode(self, queries: Table) -> Points:
        return self._points(queries, [block.read(queries) for block in self._blocks])


class GowerWithText(Distance):
    """Gower's distance with texts, as the Manhattan distance between sparse rows.

    Each column of the data is a distribution: a text over its terms, a category over its levels,
    a number over the two ends of its range, and a gap over a coordinate of its own. Two columns
    differ by their total variation distance.

    A query's gap is all zeros, so it adds half the column's weight to the distance of every row.
    `Points.gap_shares` holds that weight, by which the column is then left out of the mean.
    """

    def __init__(self, data: Table, choice: Choice, request: JoinRequest) -> None:
        self._blocks = _Block.all_of(data, choice)
        self._bounds = [block.bounds() for block in self._blocks]
        self._vectorizers = {
            name: TextVectorizer(data.column(name), p=1)
            for name, kind in choice.kinds.items()
            if kind == "text"
        }
        weights = [1.0] * len(self._vectorizers) + [one.weights().sum() for one in self._blocks]
        self._shares = np.array(weights) / sum(weights)
        super().__init__(self._points(self._own_distributions(), is_data=True), "manhattan")

    def __str__(self) -> str:
        return "gower distance"

    def _distributions(self, texts: list[SparseRows], parts: list[Floats]) -> list[SparseRows]:
        result = list(texts)
        for block, (lows, ranges), values in zip(self._blocks, self._bounds, parts, strict=True):
            if block.n_levels:
                (rows,) = np.nonzero(~np.isnan(values[:, 0]))
                levels = values[rows, 0].astype(np.int64) + 1  # An unseen level is -1.
                shape = len(values), block.n_levels + 1
                result.append(sparse.csr_array((np.ones(len(rows)), (rows, levels)), shape))
            else:
                scaled = (values - lows) / ranges
                ends = np.nan_to_num(np.hstack([scaled, 1 - scaled])) / values.shape[1]
                result.append(sparse.csr_array(ends))
        return result

    def _own_distributions(self) -> list[SparseRows]:
        texts = [one.fitted_vectors for one in self._vectorizers.values()]
        return self._distributions(texts, [block.values for block in self._blocks])

    def _points(self, distributions: list[SparseRows], is_data: bool) -> Points:
        is_gap = np.column_stack([np.diff(one.indptr) == 0 for one in distributions])
        parts = [one * (share / 2) for one, share in zip(distributions, self._shares, strict=True)]
        parts.append(sparse.csr_array(is_gap * (self._shares / 2 if is_data else 0.0)))
        gap_shares = None if is_data else (is_gap * self._shares).sum(axis=1)
        return Points(sparse.hstack(parts, "csr"), np.asarray(is_gap.all(axis=1)), gap_shares)

    def encode(self, queries: Table) -> Points:
        texts = [one.transform(queries.column(name)) for name, one in self._vectorizers.items()]
        parts = [block.read(queries) for block in self._blocks]
        return self._points(self._distributions(texts, parts), is_data=False)

    def own_queries(self) -> Points:
        return self._points(self._own_distributions(), is_data=False)


def without_gaps(distances: Floats, gap_shares: Floats) -> Floats:
    """Rescale distances under `GowerWithText`, to leave out the columns that a query lacks."""
    rescaled = np.round((distances - gap_shares / 2) / (1 - gap_shares), 12)  # So 0 is exact.
    return np.where(gap_shares > 0, np.abs(rescaled), distances)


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


def distance_for(data: Table, choice: Choice, request: JoinRequest) -> Distance:
    """Give the distance that suits the chosen columns."""
    kinds, metric = choice.kinds, request.metric
    if list(kinds.values()) == ["text"] and metric != "gower":
        return TextDistance(data.column(choice.pairs[0].data), metric)
    if choice.places and len(kinds) == 2:
        return PlaceDistance(data, choice.places[0])
    allowed = NUMERIC_KINDS + (("category", "boolean", "date") if metric == "hamming" else ())
    for name, kind in kinds.items():
        if metric not in (None, "gower") and kind not in allowed:
            raise ValueError(
                f"{option('metric')} {metric} needs numbers, and the column {name!r} is a {kind}; "
                f"use gower, or choose the columns with {option('on')}."
            )
    distance = (GowerWithText if "text" in kinds.values() else DenseDistance)(data, choice, request)
    limit = request.max_distance or 0
    if metric is None and distance.metric != "euclidean" and 1 <= limit < np.inf:
        raise ValueError(  # It must be meant in kilometres, or in the units of the numbers.
            f"{option('max_distance')} is {limit:g}, but mixed columns, and numbers with gaps, "
            "are at Gower's distance, from 0 to 1; lower it, or choose the columns with "
            f"{option('on')}."
        )
    return distance
