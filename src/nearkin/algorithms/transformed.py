"""Algorithms that hand transformed rows to another algorithm."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import read_only
from nearkin._utils.threads import balanced_blocks, blocks, run_each
from nearkin.algorithms.base import Algorithm, BuildParams, SearchRequest, SearchResult
from nearkin.algorithms.batches import BATCH_RESULTS, radius_batches
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.rows import MAX_VALUE
from nearkin.metrics.base import FLOAT64, Rows
from nearkin.metrics.norms import p_norm
from nearkin.metrics.reduced import ReducedSpace

Build = Callable[[Rows, BuildParams], Algorithm]

_BATCH_VALUES = 1 << 23


class PreTransform:
    """Search under a metric that is defined on prepared rows."""

    def __init__(
        self, rows: Rows, params: BuildParams, prepare: Callable[[Any], Rows], build: Build
    ) -> None:
        self._prepare = prepare
        self._inner = build(prepare(rows), params)
        self.name = self._inner.name

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        result = SearchResult.empty(len(queries), request.capacity)
        for batch in blocks(len(queries), max(1, _BATCH_VALUES // queries.shape[1])):
            result.fill(batch, self._inner.find(self._prepare(queries[batch]), request.part(batch)))
        return result


class FilterAndRefine:
    """Search a reduced metric's points for candidates, and measure those on the rows as given."""

    def __init__(self, rows: Rows, params: BuildParams, space: ReducedSpace, build: Build) -> None:
        self._rows = rows
        self._params = params
        self._space = space
        points, errors = self._embed(rows)
        self._inner = build(
            read_only(np.ascontiguousarray(points)), params._replace(metric=p_norm(params.metric.p))
        )
        self.name = self._inner.name
        self._row_error = float(errors.max())
        # Covers the rounding of both distances, roots included.
        self._growth = 1 + 2.0**-36 + 8 * rows.shape[1] * FLOAT64.unit

    def _embed(self, rows: NDArray[Any]) -> tuple[Rows, NDArray[np.float64]]:
        with np.errstate(over="ignore", invalid="ignore"):
            points, errors = self._space.embed(rows)
        if (
            not -MAX_VALUE
            <= float(points.min(initial=0))
            <= float(points.max(initial=0))
            <= MAX_VALUE
        ):
            raise ValueError(
                f"With these metric_params the data's scale is beyond {MAX_VALUE:g}; rescale it."
            )
        return points, errors

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        result = SearchResult.empty(len(queries), request.capacity)
        size = min(BATCH_RESULTS // request.capacity, _BATCH_VALUES // queries.shape[1])
        for batch in blocks(len(queries), max(1, size)):
            result.fill(batch, self._find_batch(queries[batch], request.part(batch)))
        return result

    def _find_batch(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        points, errors = self._embed(queries)
        errors = errors + self._row_error
        names = request.by_position().id_map
        n_rows = int(np.count_nonzero(names >= 0)) if len(names) else len(self._rows)

        def widened(norms: NDArray[np.float64]) -> NDArray[np.float64]:
            return (norms + errors) * self._growth

        if request.radii is None:
            candidates = self._inner.find(
                points, SearchRequest(min(request.capacity + 1, n_rows), id_map=names)
            )
            result = self._measure(queries, candidates.rows, request)
            norm_bounds = widened(self._space.norm_at(result.distances[:, -1]))
            # Where the spare candidate is within reach too, there may be more.
            (pending,) = np.nonzero(
                (candidates.distances[:, -1] <= norm_bounds) & (request.capacity + 1 < n_rows)
            )
        else:
            result = SearchResult.empty(len(queries), request.capacity)
            pending = np.arange(len(queries))
            norm_bounds = widened(self._space.norm_at(request.radii))
            if request.find_next:  # The nearest row that is surely outside limits the search.
                next_distances = self._inner.find(
                    points, SearchRequest(1, norm_bounds, True, names)
                ).next_distances
                norm_bounds = widened(widened(next_distances))

        by_radius = SearchRequest(2 * request.capacity, norm_bounds[pending], id_map=names)
        for positions, candidates in radius_batches(
            self._inner.find, n_rows, points[pending], by_radius
        ):
            some = pending[positions]
            result.fill(some, self._measure(queries[some], candidates.rows, request.part(some)))
        return result

    def _measure(
        self, queries: NDArray[Any], candidates: NDArray[np.int64], request: SearchRequest
    ) -> SearchResult:
        result = SearchResult.empty(len(queries), request.capacity)
        (metric, n_jobs, _) = self._params

        def measure(block: slice) -> None:
            parts = queries[block], candidates[block], request.part(block)
            result.put(block, measure_candidates(metric, self._rows, *parts))

        largest = max(1, (1 << 16) // candidates.shape[1])
        run_each(measure, balanced_blocks(len(queries), largest // 16, largest, n_jobs), n_jobs)
        return result
