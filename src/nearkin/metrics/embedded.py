"""Metrics that reduce to a p-norm of embedded rows, up to rounding (filter and refine).

A search uses the embedded rows, the *points*, only to filter. The distances that it reports are
measured on the original rows.
"""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from nearkin._utils.arrays import DenseRows, Floats
from nearkin._utils.messages import for_caller, option
from nearkin._utils.threads import blocks
from nearkin.metrics.base import (
    FLOAT64,
    MAX_FLOAT,
    MIN_SAFE_TOTAL,
    Metric,
    Queries,
    Rows,
    ScalarMetric,
)
from nearkin.metrics.space import Space
from nearkin.simd.across import lane
from nearkin.simd.compiler import record
from nearkin.simd.lanes import absolute, filled, maximum, minimum
from nearkin.simd.loads import cell, load_part

_LANES = 16
_MAX_MAHALANOBIS_COLUMNS = 8192
_BLOCK_VALUES = 1 << 22
_MAX_RADIUS = 1e100  # From its inverse up to this, no arc overflows or underflows.


@record
class WeightedNorm(ScalarMetric):
    """(sum of w |difference|^p)^(1/p). The two rows of `data` are w and w^(1/p)."""

    __slots__ = ()

    def distance(self, rows: Rows, row: int, queries: Queries, query: int) -> float:
        p, weights = self.p, self.data
        total = largest = 0.0
        for column in range(rows.shape[1]):
            difference = absolute(cell(rows, row, column) - queries[query, column])
            largest = maximum(largest, difference * weights[1, column])
            if weights[0, column] and p < np.inf:
                total += weights[0, column] * (
                    difference * difference if p == 2 else difference if p == 1 else difference**p
                )
        if p == np.inf or largest == 0:
            return largest
        if MIN_SAFE_TOTAL <= total <= MAX_FLOAT:
            return math.sqrt(total) if p == 2 else total ** (1.0 / p)
        total = 0.0
        for column in range(rows.shape[1]):
            total += (
                absolute(cell(rows, row, column) - queries[query, column])
                * weights[1, column]
                / largest
            ) ** p
        return float(largest * total ** (1.0 / p))


@record
class Mahalanobis(ScalarMetric):
    """The root of d' VI d, or 0 where that is negative; `data` is VI, made symmetric."""

    __slots__ = ()

    def distance(self, rows: Rows, row: int, queries: Queries, query: int) -> float:
        n_columns = rows.shape[1]
        largest = 0.0
        for column in range(n_columns):
            largest = maximum(largest, absolute(cell(rows, row, column) - queries[query, column]))
        # Scaling by a power of two is exact, and avoids overflow and underflow.
        scale = 2.0**-600 if largest < 2.0**-300 else 2.0**600 if largest > 2.0**300 else 1.0
        total = 0.0
        for first in range(0, n_columns, _LANES):
            products = filled(0.0, 1, _LANES)
            for column in range(n_columns):
                difference = (cell(rows, row, column) - queries[query, column]) * (1.0 / scale)
                products = products + load_part(self.data, column, first, _LANES) * difference
            for column in range(first, minimum(first + _LANES, n_columns)):
                total += (
                    (cell(rows, row, column) - queries[query, column])
                    * (1.0 / scale)
                    * lane(products, column - first)
                )
        return math.sqrt(maximum(total, 0.0)) * scale


@record
class Haversine(ScalarMetric):
    """The arc between two (latitude, longitude) pairs; `data` is radians per unit, and radius."""

    __slots__ = ()

    cycles_per_column = 80.0

    def distance(self, rows: Rows, row: int, queries: Queries, query: int) -> float:
        unit, radius = self.data[0], self.data[1]
        latitude, query_latitude = cell(rows, row, 0), queries[query, 0]
        sin_latitude = math.sin(0.5 * unit * (latitude - query_latitude))
        sin_longitude = math.sin(0.5 * unit * (cell(rows, row, 1) - queries[query, 1]))
        cosines = math.cos(unit * latitude) * math.cos(unit * query_latitude)
        haversine = sin_latitude * sin_latitude + cosines * sin_longitude * sin_longitude
        return float(2.0 * radius * math.asin(math.sqrt(minimum(maximum(haversine, 0.0), 1.0))))


class EmbeddedSpace(Space):
    """A metric that `embed` maps to the p-norm with exponent ``metric.p``."""

    is_true_metric = True  # Of the points.
    is_embeddable = True  # False if the parameters allow no useful bound.

    def embed(self, rows: DenseRows) -> tuple[Rows, Floats]:
        """Return the rows' points, and for each a bound on the error that it adds to a norm."""
        raise NotImplementedError

    def norm_at(self, distances: Floats) -> Floats:
        """Convert distances to norms between points, up to a relative error."""
        return distances


def _sample_median(rows: Rows) -> Floats:
    """Estimate the column medians. Centring on them keeps the rounding errors of points small."""
    if not len(rows):
        return np.zeros(rows.shape[1])
    sample = rows[:: max(1, len(rows) // 256)]
    return np.asarray(np.median(sample, axis=0), np.float64)


class WeightedSpace(EmbeddedSpace):
    """Minkowski distance with a weight for each column."""

    parameter_names: tuple[str, ...] = ("p", "w")

    def _weights(self, rows: Rows) -> Floats:
        return self.column_parameter("w", rows.shape[1], allow_zero=True)

    def fit(self, rows: Rows) -> None:
        weights = self._weights(rows)
        p = self.metric.p
        self._scales = (weights > 0).astype(np.float64) if p == math.inf else weights ** (1 / p)
        self._center = _sample_median(rows)
        self.metric = WeightedNorm(p, np.stack([weights, self._scales]))
        self.is_true_metric = self.is_embeddable = p >= 1

    def coordinates(self, rows: DenseRows) -> Floats:
        return np.asarray(rows * self._scales)

    def embed(self, rows: DenseRows) -> tuple[Rows, Floats]:
        points = np.subtract(rows, self._center, dtype=np.float64)
        points *= self._scales
        sizes = np.empty(len(rows))
        for block in blocks(len(rows), 1 + _BLOCK_VALUES // rows.shape[1]):
            sizes[block] = np.abs(points[block]).sum(axis=1)
        return points, 4 * FLOAT64.unit * sizes + rows.shape[1] * FLOAT64.tiny


def _require_two_rows(rows: Rows, key: str) -> None:
    if len(rows) < 2:
        raise ValueError(
            f"Estimating {key} takes two rows or more (n_samples={len(rows)}); pass it in "
            "metric_params."
        )


class StandardizedSpace(WeightedSpace):
    """Euclidean distance with each column divided by the root of its variance, V."""

    parameter_names = ("V",)

    def _weights(self, rows: Rows) -> Floats:
        if "V" not in self.parameters:
            _require_two_rows(rows, "V")
            variances = np.empty(rows.shape[1])
            for block in blocks(rows.shape[1], 1 + _BLOCK_VALUES // len(rows)):
                # Sorted, so that rounding does not depend on row order.
                ordered = np.sort(np.array(rows[:, block].T, np.float64, order="C"))
                variances[block] = (ordered - ordered[:, :1]).var(axis=1, ddof=1)
            self.parameters["V"] = np.where(variances > 0, variances, 1.0)
        return 1 / self.column_parameter("V", rows.shape[1], allow_zero=False)


def _covariance(rows: Rows) -> Floats:
    _require_two_rows(rows, "VI")
    # Sorted, so that rounding does not depend on row order.
    ordered = rows[np.lexsort(rows.T)].astype(np.float64)
    return np.atleast_2d(np.cov(ordered - ordered[0], rowvar=False))


def _inverse_covariance(covariance: Floats) -> Floats:
    """Pseudo-invert through the correlation matrix, so that small-scale columns are kept."""
    deviations = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1.0))
    scaling = np.outer(deviations, deviations)
    return np.asarray(np.linalg.pinv(covariance / scaling, rcond=1e-12, hermitian=True) / scaling)


class MahalanobisSpace(EmbeddedSpace):
    """Mahalanobis distance under VI, the inverse of a covariance V."""

    parameter_names = ("VI", "V")

    def _matrix(self, key: str, n_columns: int) -> Floats:
        matrix = np.array(self.parameters.pop(key), np.float64, order="C")
        if matrix.shape != (n_columns, n_columns) or not np.isfinite(matrix).all():
            raise ValueError(
                f"metric_params[{key!r}] must be a finite {n_columns} by {n_columns} matrix; "
                f"got shape {matrix.shape}."
            )
        return matrix

    def fit(self, rows: Rows) -> None:
        n_columns = rows.shape[1]
        if n_columns > _MAX_MAHALANOBIS_COLUMNS:
            raise ValueError(
                f"mahalanobis factors a square matrix of the columns, and takes up to "
                f"{_MAX_MAHALANOBIS_COLUMNS:,}; got {n_columns:,}. Use seuclidean, or reduce them."
            )
        if "VI" not in self.parameters:
            if "V" not in self.parameters:
                self.parameters["V"] = _covariance(rows)
            self.parameters["VI"] = _inverse_covariance(self._matrix("V", n_columns))
        self.parameters["VI"] = given = self._matrix("VI", n_columns)
        symmetric = 0.5 * given + 0.5 * given.T
        self.metric = Mahalanobis(2.0, symmetric)
        self._center = _sample_median(rows)
        self._factorize(symmetric)

    def _factorize(self, symmetric: Floats) -> None:
        """Find the whitening transform by eigendecomposition, and bound its error."""
        self._scales = np.sqrt(np.abs(symmetric).diagonal())
        self._scales[self._scales == 0] = 1.0
        form = symmetric / np.outer(self._scales, self._scales)
        values, vectors = np.linalg.eigh(form)
        self._factor = vectors * np.sqrt(np.maximum(values, 0))
        # For a scaled difference d, the squared distance and the squared norm between the points
        # differ by at most `_factor_error` * |d|^2.
        magnitude = np.linalg.norm(form) + np.linalg.norm(self._factor) ** 2
        rounding = 8 * (len(form) + 8) * FLOAT64.unit * magnitude
        self._factor_error = float(np.linalg.norm(form - self._factor @ self._factor.T) + rounding)
        self.is_true_metric = self.is_embeddable = self._factor_error < 1e-6

    def contributions(self, query: Floats, rows: Floats) -> Floats:
        return np.asarray((rows - query) * ((rows - query) @ self.metric.data))

    def coordinates(self, rows: DenseRows) -> Floats:
        # Unlike with BLAS, a row's result does not depend on its batch.
        return np.einsum("ij,jk->ik", np.ascontiguousarray(rows * self._scales), self._factor)

    def embed(self, rows: DenseRows) -> tuple[Rows, Floats]:
        scaled = (np.asarray(rows, np.float64) - self._center) * self._scales
        lengths = np.hypot.reduce(scaled, axis=1, initial=0.0)
        errors = 1.01 * math.sqrt(self._factor_error) * lengths + rows.shape[1] * FLOAT64.tiny
        return scaled @ self._factor, errors


class HaversineSpace(EmbeddedSpace):
    """Great-circle distance, embedded as chord length between points on the unit sphere."""

    parameter_names = ("degrees", "radius")

    def __init__(self, name: Any, parameters: Mapping[str, Any], metric: Metric) -> None:
        super().__init__(name, parameters, metric)
        degrees = self.parameters.get("degrees", False)
        radius = self.parameters.get("radius", 1.0)
        if not isinstance(degrees, bool | np.bool_):
            raise ValueError(f"metric_params['degrees'] must be True or False; got {degrees!r}.")
        if not isinstance(radius, Real) or not 1 / _MAX_RADIUS <= float(radius) <= _MAX_RADIUS:
            raise ValueError(
                f"metric_params['radius'] must be a number from {1 / _MAX_RADIUS:g} to "
                f"{_MAX_RADIUS:g}, such as the Earth's 6371.0088 km; got {radius!r}."
            )
        self._is_in_degrees = bool(degrees)
        self._unit = math.pi / 180 if degrees else 1.0  # In radians.
        self._radius = float(radius)
        self.metric = Haversine(2.0, np.array([self._unit, self._radius]))

    def check(self, rows: DenseRows, name: str) -> None:
        if rows.shape[1] != 2:
            raise ValueError(
                f"Haversine distance only valid in 2 dimensions, latitude then longitude; {name} "
                f"has {rows.shape[1]} columns."
            )
        # Converting to radians may have rounded up.
        half_turn = 180.0 if self._is_in_degrees else np.pi * (1 + 2.0**-22)
        outside = np.argwhere(np.abs(rows, dtype=np.float64) > np.array([0.5, 2.0]) * half_turn)
        if len(outside):
            row, column = outside[0]
            expected = "radians; " + for_caller(
                python=f"pass np.radians({name}), or metric_params={{'degrees': True}}",
                command_line="convert degrees to radians first",
            )
            if self._is_in_degrees:
                expected = "degrees, up to 90 and 360 either side of 0"
            raise ValueError(
                f"Found {rows[row, column]} in row {row}, column {column} of {option(name)}, but "
                f"haversine expects latitude then longitude in {expected}."
            )

    def contributions(self, query: Floats, rows: Floats) -> Floats:
        query, rows = query * self._unit, rows * self._unit
        contributions = np.sin((rows - query) / 2) ** 2
        contributions[:, 1] *= np.cos(rows[:, 0]) * np.cos(query[0, 0])
        return np.asarray(contributions)

    def coordinates(self, rows: DenseRows) -> Floats:
        return np.asarray(self.embed(rows)[0], np.float64)

    def embed(self, rows: DenseRows) -> tuple[Rows, Floats]:
        latitudes, longitudes = np.asarray(rows, np.float64).T * self._unit
        cosines = np.cos(latitudes)
        points = np.column_stack(
            [cosines * np.cos(longitudes), cosines * np.sin(longitudes), np.sin(latitudes)]
        )
        return points, np.full(len(rows), 64 * FLOAT64.unit)

    def norm_at(self, distances: Floats) -> Floats:
        return 2 * np.sin(np.minimum(distances, np.pi * self._radius) / (2 * self._radius))
