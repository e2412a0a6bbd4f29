"""Algorithms that hand transformed rows to another algorithm."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import read_only
from nearkin._utils.threads import balanced_blocks, blocks, run_each
from nearkin.algorithms.base import Algorithm, Settings
from nearkin.algorithms.batches import BATCH_RESULTS, radius_batches
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.collector import Found, Request
from nearkin.algorithms.rows import LARGEST_VALUE
from nearkin.metrics.base import FLOAT64, Rows
from nearkin.metrics.norms import p_norm
from nearkin.metrics.reduced import ReducedSpace

Build = Callable[[Rows, Settings], Algorithm]

_BATCH_VALUES = 1 << 23


class Prepared:
    """Search under a metric that is defined on prepared rows."""

    def __init__(
        self, rows: Rows, settings: Settings, prepare: Callable[[Any], Rows], build: Build
    ) -> None:
        self._prepare, self._inner = prepare, build(prepare(rows), settings)
        self.name = self._inner.name

    def find(self, queries: NDArray[Any], request: Request) -> Found:
        """Answer `request` for each query."""
        found = Found.empty(len(queries), request.capacity)
        for batch in blocks(len(queries), max(1, _BATCH_VALUES // queries.shape[1])):
            found.fill(batch, self._inner.find(self._prepare(queries[batch]), request.part(batch)))
        return found


class Refined:
    """Search a reduced metric's points for candidates, and measure those on the rows as given."""

    def __init__(self, rows: Rows, settings: Settings, space: ReducedSpace, build: Build) -> None:
        self._rows, self._settings, self._space = rows, settings, space
        points, errors = self._embed(rows)
        self._inner = build(
            read_only(np.ascontiguousarray(points)),
            settings._replace(metric=p_norm(settings.metric.p)),
        )
        self.name = self._inner.name
        self._row_error = float(errors.max())
        # Covers the rounding of both distances, roots included.
        self._growth = 1 + 2.0**-36 + 8 * rows.shape[1] * FLOAT64.unit

    def _embed(self, rows: NDArray[Any]) -> tuple[Rows, NDArray[np.float64]]:
        with np.errstate(over="ignore", invalid="ignore"):
            points, errors = self._space.embed(rows)
        if (
            not -LARGEST_VALUE
            <= float(points.min(initial=0))
            <= float(points.max(initial=0))
            <= LARGEST_VALUE
        ):
            raise ValueError(
                f"With these metric_params the data's scale is beyond {LARGEST_VALUE:g}; rescale "
                "it."
            )
        return points, errors

    def find(self, queries: NDArray[Any], request: Request) -> Found:
        """Answer `request` for each query."""
        found = Found.empty(len(queries), request.capacity)
        size = min(BATCH_RESULTS // request.capacity, _BATCH_VALUES // queries.shape[1])
        for batch in blocks(len(queries), max(1, size)):
            found.fill(batch, self._find_batch(queries[batch], request.part(batch)))
        return found

    def _find_batch(self, queries: NDArray[Any], request: Request) -> Found:
        points, errors = self._embed(queries)
        errors = errors + self._row_error
        names = request.by_position().names
        n_rows = int(np.count_nonzero(names >= 0)) if len(names) else len(self._rows)

        def widened(norms: NDArray[np.float64]) -> NDArray[np.float64]:
            return (norms + errors) * self._growth

        if request.radii is None:
            candidates = self._inner.find(
                points, Request(min(request.capacity + 1, n_rows), names=names)
            )
            found = self._measure(queries, candidates.rows, request)
            reaches = widened(self._space.norm_at(found.distances[:, -1]))
            # Where the spare candidate is within reach too, there may be more.
            (pending,) = np.nonzero(
                (candidates.distances[:, -1] <= reaches) & (request.capacity + 1 < n_rows)
            )
        else:
            found, pending = Found.empty(len(queries), request.capacity), np.arange(len(queries))
            reaches = widened(self._space.norm_at(request.radii))
            if request.find_beyond:  # The nearest row that is surely outside limits the search.
                beyond = self._inner.find(points, Request(1, reaches, True, names)).beyond
                reaches = widened(widened(beyond))

        by_radius = Request(2 * request.capacity, reaches[pending], names=names)
        for positions, candidates in radius_batches(
            self._inner.find, n_rows, points[pending], by_radius
        ):
            some = pending[positions]
            found.fill(some, self._measure(queries[some], candidates.rows, request.part(some)))
        return found

    def _measure(
        self, queries: NDArray[Any], candidates: NDArray[np.int64], request: Request
    ) -> Found:
        found, (metric, n_jobs, _) = Found.empty(len(queries), request.capacity), self._settings

        def measure(block: slice) -> None:
            parts = queries[block], candidates[block], request.part(block)
            found.put(block, measure_candidates(metric, self._rows, *parts))

        largest = max(1, (1 << 16) // candidates.shape[1])
        run_each(measure, balanced_blocks(len(queries), largest // 16, largest, n_jobs), n_jobs)
        return found
