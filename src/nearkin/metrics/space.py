"""The Python side of a metric: its parameters, its valid rows, and what a search may assume."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_VALUE, CheckedRows, DenseRows, RowsLike, read_only, widened
from nearkin._utils.threads import cached_property
from nearkin.metrics.base import Metric, Rows
from nearkin.tables.cells import as_numbers
from nearkin.tables.table import Column


class Space:
    """A metric about which nothing is assumed, so that a search measures every pair.

    Subclasses declare what more a search may rely on. `infer_columns` and then `fit` are called
    once, on the first rows, by the thread that builds the index. The distances never change
    afterwards.
    """

    parameter_names: tuple[str, ...] = ()  # The keys allowed in `metric_params`.
    allows_nan = False
    supports_sparse = False
    is_series = False  # Whether rows are time series, which may be of any length.
    is_distance = True  # Whether values are 0 or more, and least for a row and itself.
    keeps_compact_rows = True  # If not, float16, int8 and uint8 are stored as float32.
    max_value = MAX_VALUE  # The largest magnitude with which no distance overflows.
    # Whether distances, mapped by `metric.norm_bound`, obey the triangle inequality.
    is_true_metric = False
    has_box_bounds = False  # Whether `metric.box_threshold` holds.
    # Whether a scan can filter the rows as they are, in float32 or by their byte codes.
    has_scan_filter = False

    def __init__(self, name: Any, parameters: Mapping[str, Any], metric: Metric) -> None:
        self.name = name
        self.metric = metric
        self.parameters = {key: value for key, value in parameters.items() if value is not None}
        self.category_texts: dict[float, str] = {}  # From a category code back to its text.
        unknown = sorted(set(self.parameters) - set(self.parameter_names), key=str)
        if unknown:
            parameter_names = (
                f"only {', '.join(self.parameter_names)}" if self.parameter_names else "nothing"
            )
            raise ValueError(
                f"The {name} metric takes {parameter_names} in metric_params; got {unknown}."
            )

    @cached_property
    def takes_arrays_unchanged(self) -> bool:
        """Whether an array of numbers can be used as it is, with neither `encode` nor `check`."""
        return type(self).encode is Space.encode and type(self).check is Space.check

    def infer_columns(self, data: RowsLike) -> None:
        """Infer the column types from the first rows, in the caller's own container."""

    def as_rectangle(self, data: RowsLike, name: str) -> Any:
        """Pad rows of different lengths to one, if the metric takes such rows."""
        return data

    def read_column(self, column: Column, position: int) -> NDArray[Any]:
        """Convert one column of a file to values that `encode` takes."""
        return as_numbers(column)

    def for_fingerprints(self, rows: NDArray[np.float64]) -> NDArray[np.float64]:
        """Replace any codes in encoded rows with ones that stay distinct as float32."""
        return rows

    def encode(self, data: RowsLike, name: str, is_stored: bool = False) -> Any:
        """Encode non-numeric cells as numbers. `is_stored` is true for rows that an index keeps."""
        return data

    def as_numbers(self, rows: CheckedRows) -> Any:
        """Give stored rows in a dtype that is safe for arithmetic, for code outside the index."""
        return widened(rows)

    def as_given(self, rows: CheckedRows) -> Any:
        """Undo `encode` for rows that the user gave as numbers, such as packed bits."""
        return rows

    def row_shape(self, n_features: int) -> tuple[int, ...]:
        """Give the shape of one row as the user passes it."""
        return (n_features,)

    def check(self, rows: CheckedRows, name: str) -> None:
        """Raise for finite values outside the domain of the metric."""

    def fit(self, rows: CheckedRows) -> None:
        """Validate `parameters` against the first rows, and estimate those not given."""

    def coordinates(self, rows: DenseRows) -> NDArray[np.float64]:
        """Scale dense rows as the metric weights their columns, for local linear regression."""
        points = np.asarray(rows, np.float64)
        if self.metric.on_unit_rows:
            lengths = np.hypot.reduce(points, axis=1, keepdims=True, initial=0.0)
            return np.asarray(points / np.where(lengths > 0, lengths, 1.0))
        return points

    def split_coordinates(self, rows: Rows) -> Rows | None:
        """Give coordinates whose variance shows which column a k-d tree should split.

        Each is finite, and rises with its column. None stands for the rows themselves.
        """
        return None

    def contributions(
        self, query: NDArray[np.float64], rows: NDArray[np.float64]
    ) -> NDArray[np.float64] | None:
        """Return each column's contribution to each row's distance, up to a factor per row."""
        differences = np.nan_to_num(np.abs(self.coordinates(rows) - self.coordinates(query)))
        largest = differences.max(axis=1, keepdims=True)
        return np.asarray((differences / np.where(largest > 0, largest, 1)) ** self.metric.p)

    def decode_columns(self, rows: DenseRows) -> list[NDArray[Any]]:
        """Split dense rows into columns, decoding what `encode` encoded."""
        return list(rows.T)

    def column_parameter(self, key: str, n_columns: int, allow_zero: bool) -> NDArray[np.float64]:
        """Validate and copy a parameter that has one number per column."""
        values = np.array(self.parameters[key], np.float64)
        if values.shape != (n_columns,):
            raise ValueError(
                f"metric_params[{key!r}] must have one number for each of the {n_columns} columns; "
                f"got shape {values.shape}."
            )
        is_in_range = values >= 0 if allow_zero else values > 0
        bad = np.flatnonzero(~(np.isfinite(values) & is_in_range))
        if len(bad):
            raise ValueError(
                f"metric_params[{key!r}] is {values[bad[0]]} for column {bad[0]}; it must be "
                f"finite and {'0 or more' if allow_zero else 'above 0'}."
            )
        self.parameters[key] = values
        return values


def with_missing_last(coordinates: NDArray[Any]) -> Rows:
    """Replace NaN by the largest value of its column."""
    largest = np.nan_to_num(np.fmax.reduce(coordinates, axis=0))
    return read_only(np.where(np.isnan(coordinates), largest, coordinates))


def level_coordinates(codes: NDArray[Any]) -> NDArray[np.float64]:
    """Spread a column's distinct values evenly from 0 to 1."""
    levels, ranks = np.unique(codes, return_inverse=True)
    return np.asarray(ranks / max(len(levels) - 1, 1))


class NormSpace(Space):
    """A p-norm of the rows' difference, or cosine. These need no transform to be filtered."""

    has_box_bounds = has_scan_filter = True

    def __init__(self, name: Any, parameters: Mapping[str, Any], metric: Metric) -> None:
        super().__init__(name, parameters, metric)
        self.supports_sparse = metric.p in (1, 2)
        self.is_true_metric = metric.p >= 1


class MinkowskiSpace(NormSpace):
    """A p-norm whose exponent is a parameter."""

    parameter_names = ("p",)


class SquaredSpace(Space):
    """Squared Euclidean distance. Only the exact algorithms for dense rows take it."""

    has_box_bounds = has_scan_filter = True


class CorrelationSpace(Space):
    """Cosine distance between mean-centred rows."""

    supports_sparse = True
    is_true_metric = True

    def coordinates(self, rows: DenseRows) -> NDArray[np.float64]:
        return super().coordinates(self.prepare(rows))

    def prepare(self, rows: DenseRows) -> Rows:
        """Subtract from each row its own mean, giving the rows that `metric` measures."""
        centered = np.array(rows, np.float64, order="C")
        centered -= centered[:, :1].copy()  # This makes a constant row exactly zero.
        centered -= np.add.accumulate(centered, axis=1)[:, -1:] / rows.shape[1]
        return read_only(centered)
