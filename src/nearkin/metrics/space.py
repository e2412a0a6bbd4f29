"""A metric as Python sees it: its parameters, the rows it takes, and what a search may assume."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import read_only
from nearkin.metrics.base import Metric, Rows


class Space:
    """A metric of which nothing is assumed, so that every pair is measured.

    Subclasses say what more a search may rely on. A space is set up by `read_columns` and `fit`, on
    the first rows, and its distances never change afterwards.
    """

    takes: tuple[str, ...] = ()  # The keys of `metric_params`.
    allows_nan = False
    takes_sparse = False
    # Whether `metric.reach` of the distances obeys the triangle inequality.
    is_true_metric = False

    def __init__(self, name: Any, parameters: Mapping[str, Any], metric: Metric) -> None:
        self.name, self.metric = name, metric
        self.parameters = {key: value for key, value in parameters.items() if value is not None}
        self.spellings: dict[float, str] = {}  # The words that `as_numbers` has made numbers of.
        unknown = sorted(set(self.parameters) - set(self.takes), key=str)
        if unknown:
            takes = f"only {', '.join(self.takes)}" if self.takes else "nothing"
            raise ValueError(f"The {name} metric takes {takes} in metric_params; got {unknown}.")

    def read_columns(self, data: Any) -> None:
        """Learn what kind each column is, from the first rows as the caller gave them."""

    def as_numbers(self, data: Any, name: str, is_stored: bool = False) -> Any:
        """Encode whatever in the caller's rows is not a number."""
        return data

    def check(self, rows: Any, name: str) -> None:
        """Refuse finite values that the metric has no meaning for."""

    def fit(self, rows: Any) -> None:
        """Check `parameters` against the first rows, and fill in those that come from data."""

    def coordinates(self, rows: NDArray[Any]) -> NDArray[np.float64]:
        """Give dense rows in the units that the metric weighs alike, for fitting a plane."""
        points = np.asarray(rows, np.float64)
        if self.metric.on_unit_rows:
            lengths = np.hypot.reduce(points, axis=1, keepdims=True, initial=0.0)
            return np.asarray(points / np.where(lengths > 0, lengths, 1.0))
        return points

    def parts(
        self, query: NDArray[np.float64], rows: NDArray[np.float64]
    ) -> NDArray[np.float64] | None:
        """Give what each column adds to each row's distance from one query, up to a factor."""
        differences = np.nan_to_num(np.abs(self.coordinates(rows) - self.coordinates(query)))
        largest = differences.max(axis=1, keepdims=True)
        return np.asarray((differences / np.where(largest > 0, largest, 1)) ** self.metric.p)

    def as_cells(self, rows: NDArray[Any]) -> list[NDArray[Any]]:
        """Give each column of dense rows as the caller wrote it."""
        return list(rows.T)

    def column_parameter(self, key: str, n_columns: int, allow_zero: bool) -> NDArray[np.float64]:
        """Check and copy a parameter that has a number for each column."""
        values = np.array(self.parameters[key], np.float64)
        if values.shape != (n_columns,):
            raise ValueError(
                f"metric_params[{key!r}] must have one number for each of the {n_columns} columns; "
                f"got shape {values.shape}."
            )
        bad = np.flatnonzero(~(np.isfinite(values) & (values >= 0 if allow_zero else values > 0)))
        if len(bad):
            raise ValueError(
                f"metric_params[{key!r}] is {values[bad[0]]} for column {bad[0]}; it must be "
                f"finite and {'0 or more' if allow_zero else 'above 0'}."
            )
        self.parameters[key] = values
        return values


class NormSpace(Space):
    """A p-norm of the rows' difference, or cosine: every algorithm screens these directly."""

    def __init__(self, name: Any, parameters: Mapping[str, Any], metric: Metric) -> None:
        super().__init__(name, parameters, metric)
        self.takes_sparse, self.is_true_metric = metric.p in (1, 2), metric.p >= 1


class MinkowskiSpace(NormSpace):
    """A p-norm whose exponent is a parameter."""

    takes = ("p",)


class CorrelationSpace(Space):
    """Cosine distance between rows less their means."""

    is_true_metric = True

    def coordinates(self, rows: NDArray[Any]) -> NDArray[np.float64]:
        return super().coordinates(self.prepare(rows))

    def prepare(self, rows: NDArray[Any]) -> Rows:
        """Give the rows that `metric` measures."""
        centered = np.array(rows, np.float64, order="C")
        centered -= centered[:, :1].copy()  # This makes a constant row exactly zero.
        centered -= np.add.accumulate(centered, axis=1)[:, -1:] / rows.shape[1]
        return read_only(centered)
