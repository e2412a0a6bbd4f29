"""Algorithms that reduce a metric to a norm, and hand the transformed rows to another algorithm."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_VALUE, CheckedRows, DenseRows, Floats, read_only
from nearkin.algorithms.base import (
    USUAL_K,
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    run_query_blocks,
)
from nearkin.algorithms.batches import BATCH_RESULTS, find_in_batches, radius_batches
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.metrics.base import FLOAT64, Rows
from nearkin.metrics.embedded import EmbeddedSpace
from nearkin.metrics.norms import p_norm
from nearkin.metrics.space import CorrelationSpace, NormSpace, Space

Build = Callable[[Rows, BuildParams], Algorithm]

_BATCH_VALUES = 1 << 23
_BLOCK_CANDIDATES = 1 << 16


def norm_space_of(space: Space) -> NormSpace | None:
    """Give the norm that a metric's transformed rows are searched under, if it has one."""
    if isinstance(space, CorrelationSpace):
        return NormSpace(space.name, {}, space.metric)
    if isinstance(space, EmbeddedSpace):
        return NormSpace(space.name, {}, p_norm(space.metric.p))
    return None


class _Transformed(Algorithm):
    """A search that an inner algorithm does most of, on transformed rows."""

    _inner: Algorithm

    @property
    def name(self) -> str:  # type: ignore[override]
        """The inner algorithm's."""
        return self._inner.name

    def for_queries(self, n_queries: int, k: int = USUAL_K) -> Algorithm:
        self._inner.for_queries(n_queries, k)
        return self

    def finish_building(self) -> Algorithm:
        self._inner.finish_building()
        return self


class PreTransform(_Transformed):
    """Search under a metric that is defined on transformed rows, such as correlation."""

    def __init__(
        self, rows: Rows, params: BuildParams, transform: Callable[[Any], Rows], build: Build
    ) -> None:
        self._transform = transform
        self._inner = build(transform(rows), params)

    def find(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
        return find_in_batches(
            self._find_batch, queries, request, _BATCH_VALUES // queries.shape[1]
        )

    def _find_batch(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
        return self._inner.find(self._transform(queries), request)


class FilterAndRefine(_Transformed):
    """Exact search under a metric that equals a simpler one on embedded rows, up to rounding.

    The `inner` algorithm finds candidates among the embedded rows. Those are measured on the rows
    as given. `growth` is a factor that covers the relative error of an inner distance.
    """

    def __init__(
        self, rows: CheckedRows, params: BuildParams, inner: Algorithm, growth: float
    ) -> None:
        super().__init__(rows, params)
        self._inner = inner
        self._growth = growth

    def _embed(self, queries: CheckedRows) -> tuple[CheckedRows, Floats]:
        """Give the embedded queries, and the largest absolute error of each one's distances."""
        raise NotImplementedError

    def _inner_distances(self, distances: Floats, points: CheckedRows) -> Floats:
        """Convert a distance from each query to that from its point among the embedded rows."""
        raise NotImplementedError

    def _measure(
        self, queries: CheckedRows, candidates: NDArray[np.int64], collector: Collector
    ) -> None:
        """Add each query's candidates to the collector, at their exact distances."""
        raise NotImplementedError

    def find(self, queries: CheckedRows, request: SearchRequest) -> SearchResult:
        row_values = max(1, queries.size // max(1, queries.shape[0]))  # Those stored, if sparse.
        size = min(BATCH_RESULTS // request.capacity, _BATCH_VALUES // row_values)
        return find_in_batches(self._find_batch, queries, request, size)

    def _find_batch(self, queries: CheckedRows, request: SearchRequest) -> SearchResult:
        points, errors = self._embed(queries)
        id_map = request.by_position().id_map
        n_allowed = int(np.count_nonzero(id_map >= 0)) if len(id_map) else self._rows.shape[0]
        if not n_allowed:  # Edits have removed every row, and the segment is not dropped yet.
            return self._refine(queries, np.full((queries.shape[0], 1), NO_ROW), request)

        def widened(norms: NDArray[np.float64]) -> NDArray[np.float64]:
            return (norms + errors) * self._growth

        if request.radii is None:
            n_candidates = min(request.capacity + 1, n_allowed)
            candidates = self._inner.find(points, SearchRequest(n_candidates, id_map=id_map))
            result = self._refine(queries, candidates.rows, request)
            norm_bounds = widened(self._inner_distances(result.distances[:, -1], points))
            # Where the spare candidate is within the bound too, there may be more.
            may_have_more = candidates.distances[:, -1] <= norm_bounds
            (pending,) = np.nonzero(may_have_more & (n_candidates < n_allowed))
        else:
            result = SearchResult.empty(queries.shape[0], request.capacity)
            pending = np.arange(queries.shape[0])
            norm_bounds = widened(self._inner_distances(request.radii, points))
            if request.find_next:  # The nearest row that is surely outside limits the search.
                outside = SearchRequest(1, norm_bounds, find_next=True, id_map=id_map)
                norm_bounds = widened(widened(self._inner.find(points, outside).next_distances))

        by_radius = SearchRequest(2 * request.capacity, norm_bounds[pending], id_map=id_map)
        batches = radius_batches(self._inner.find, n_allowed, points[pending], by_radius)
        for positions, candidates in batches:
            batch = pending[positions]
            result.fill(batch, self._refine(queries[batch], candidates.rows, request.part(batch)))
        return result

    def _refine(
        self, queries: CheckedRows, candidates: NDArray[np.int64], request: SearchRequest
    ) -> SearchResult:
        def search_block(block: Block, collector: Collector) -> None:
            self._measure(queries[block], candidates[block], collector)

        max_block = max(1, _BLOCK_CANDIDATES // candidates.shape[1])
        return run_query_blocks(
            search_block, queries.shape[0], request, max_block // 16, max_block, self._params.n_jobs
        )


class EmbeddedSearch(FilterAndRefine):
    """Exact search under a metric that equals a norm of embedded rows."""

    def __init__(self, rows: Rows, params: BuildParams, space: EmbeddedSpace, build: Build) -> None:
        self._space = space
        points, errors = self._checked_points(rows)
        points = read_only(np.ascontiguousarray(points))
        inner = build(points, params._replace(metric=p_norm(params.metric.p)))
        self._row_error = float(errors.max())
        # The growth covers the rounding of both distances, roots included.
        super().__init__(rows, params, inner, 1 + 2.0**-36 + 8 * rows.shape[1] * FLOAT64.unit)

    def _checked_points(self, rows: DenseRows) -> tuple[Rows, Floats]:
        with np.errstate(over="ignore", invalid="ignore"):
            points, errors = self._space.embed(rows)
        low, high = float(points.min(initial=0)), float(points.max(initial=0))
        if not -MAX_VALUE <= low <= high <= MAX_VALUE:
            raise ValueError(
                f"With these metric_params the data's scale is beyond {MAX_VALUE:g}; rescale it."
            )
        return points, errors

    def _embed(self, queries: DenseRows) -> tuple[Rows, Floats]:
        points, errors = self._checked_points(queries)
        return points, errors + self._row_error

    def _inner_distances(self, distances: Floats, points: Rows) -> Floats:
        return self._space.norm_at(distances)

    def _measure(
        self, queries: DenseRows, candidates: NDArray[np.int64], collector: Collector
    ) -> None:
        measure_candidates(self._params.metric, self._rows, queries, candidates, collector)
