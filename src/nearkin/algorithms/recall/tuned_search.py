"""An approximate search that keeps to a recall, and searches exactly wherever it cannot."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Positions, read_only
from nearkin._utils.progress import as_job
from nearkin._utils.threads import ProcessLock, cached_property
from nearkin.algorithms.base import (
    NO_ID_MAP,
    Algorithm,
    AlgorithmSpec,
    BuildParams,
    SearchRequest,
    SearchResult,
    Step,
    find_in_parts,
    steps_in_parts,
)
from nearkin.algorithms.brute.filtered import FilteredScan
from nearkin.algorithms.collector import NO_ROW, Collector, clear_collector
from nearkin.algorithms.recall import calibration
from nearkin.algorithms.rows import pick_rows
from nearkin.algorithms.va_file.algorithm import VAFile
from nearkin.metrics.base import Queries
from nearkin.simd.compiler import kernel
from nearkin.storage.objects import check_keys
from nearkin.storage.stored_names import SEGMENT_KEYS

KS_FOR_RADIUS = 10, 100  # A search by radius tries these k, and then searches exactly.
# Part of the model file format: the ef of a k for which only an exact search will do.
USE_EXACT = 0
# For exact search, inserted rows get byte codes in runs of so many values: some milliseconds' work.
_MIN_CODED_VALUES = 1 << 21
RETRY_FACTOR = 4  # On the ef, for a query that has found too few allowed rows.
_MIN_RAISE = 2  # A calibrated ef may grow by this factor, whatever that costs.


class ApproximateResult(NamedTuple):
    """An approximate answer, padded with `NO_ROW` where too few candidates turned up."""

    result: SearchResult
    cycles: float  # The counted work of an average query.


class ApproximateAlgorithm(AlgorithmSpec):
    """A structure whose recall grows with *ef*, the number of candidates kept for a query.

    It only finds nearest rows. `RecallTunedSearch` chooses the ef, and handles everything else.
    """

    is_exact = False

    held_out: NDArray[np.int64]  # The rows that calibrate it, in random order.
    max_bytes = 0  # As in `Algorithm`, with those of `exact`.
    max_ef: int
    max_raised_ef = 0  # Raising the calibrated ef beyond this costs more than an exact search.
    min_block = 1  # As in `Algorithm`.
    inserted_rows: Any = ()  # What `extended` added. Their positions follow those of the others.

    def __init__(
        self,
        rows: CheckedRows,
        params: BuildParams,
        algorithm_params: Mapping[str, int],
        build_exact: Callable[[float], Algorithm],
        state: dict[str, Any] | None,
        max_bytes: float,
    ) -> None:
        """Build within `max_bytes`, or restore from a stored `state`.

        `build_exact` gives an exact search of the same rows, within the bytes that it is given.
        """
        self._rows = rows
        self._params = params
        self._build_exact = partial(build_exact, max_bytes)

    @cached_property
    def exact(self) -> Algorithm:
        """The search for the checks of the recall, and for what this cannot answer."""
        return self._build_exact()

    def min_ef(self, k: int) -> int:
        """Give the smallest ef that is worth trying for a k."""
        raise NotImplementedError

    def search(
        self, queries: CheckedRows, request: SearchRequest, ef: int, exclude_held_out: bool = False
    ) -> ApproximateResult:
        """Answer a request for the nearest rows."""
        raise NotImplementedError

    def steps(self, queries: Queries, collector: Collector, ef: int) -> list[Step] | None:
        """Give steps that do what `search` does, as in `Algorithm.steps`, on an empty collector."""
        return None

    def extended(self, rows: CheckedRows) -> "ApproximateAlgorithm | None":
        """Give the structure with more rows inserted, or None if it cannot take them."""
        return None

    def state(self, kept: Positions | None = None) -> dict[str, Any] | None:
        """Do what `Algorithm.state` does."""
        raise NotImplementedError


@kernel
def _add_found(found: Collector, collector: Collector, n_queries: int) -> bool:
    """Add the rows in `found` to `collector`, and tell whether any query has fewer than k."""
    is_short = False
    for query in range(n_queries):
        is_short |= found.rows[query, found.k - 1] == NO_ROW
        for rank in range(found.k):
            collector.add(query, found.distances[query, rank], found.rows[query, rank])
    return is_short


class Calibrator:
    """The ef at which each k reaches the recall, found when that k is first asked for.

    A k that would cost more than ``max_cycles(k)`` is searched exactly. With a `fixed_ef`, nothing
    is calibrated. Any thread may call `ef`, which makes every change under `_lock`. An entry of
    `ef_by_k` never changes once it is there, so it is read without the lock.
    """

    def __init__(
        self,
        rows: CheckedRows,
        approximate: ApproximateAlgorithm,
        *,
        recall: float,
        fixed_ef: int | None,
        max_cycles: Callable[[int], float],
        ef_by_k: Mapping[int, int],
    ) -> None:
        for k, ef in ef_by_k.items():
            if not (type(k) is int and type(ef) is int and 0 <= ef <= approximate.max_ef):
                raise ValueError("The stored calibration does not fit the stored rows.")
        self.rows = rows
        self.approximate = approximate
        self.exact = approximate.exact
        self.ef_by_k = dict(ef_by_k)
        self._recall = recall
        self._fixed_ef = fixed_ef
        self._max_cycles = max_cycles
        self._lock = ProcessLock()
        self._true_distances = np.empty((0, 0))  # Of the held-out rows, kept between calibrations.

    def ef(self, k: int) -> int:
        """Give the ef for a k, calibrating it on first use."""
        if self._fixed_ef is not None:
            return max(k, self._fixed_ef)
        if k not in self.ef_by_k:
            with self._lock():
                if k not in self.ef_by_k:  # Another thread may have done it.
                    self.ef_by_k[k] = self._calibrate(k) or USE_EXACT
        return self.ef_by_k[k]

    def _calibration_rows(self, k: int) -> NDArray[np.int64] | None:
        """Give the held-out rows to use as queries, or None if too few to prove the recall."""
        held_out = self.approximate.held_out
        for count in calibration.calibration_query_count(k, len(held_out)), len(held_out):
            if calibration.can_confirm_recall(count, self._recall):
                return held_out[:count]
        return None

    def _true_kth_distances(self, queries: CheckedRows, k: int) -> NDArray[np.float64]:
        """Give the k-th distance of the first held-out rows, among the other rows."""
        n_queries = queries.shape[0]
        distances = self._true_distances
        if n_queries > distances.shape[0] or k > distances.shape[1]:
            id_map = np.arange(self.rows.shape[0])
            id_map[self.approximate.held_out] = -1
            distances = self.exact.find(
                queries, SearchRequest(k, id_map=read_only(id_map))
            ).distances
            if n_queries > len(self._true_distances):
                self._true_distances = distances
        return distances[:n_queries, k - 1]

    @as_job("Calibrating the recall")
    def _calibrate(self, k: int) -> int | None:
        """Find the least ef at which the held-out rows reach the recall, if one is affordable."""
        approximate = self.approximate
        n_rows = self.rows.shape[0]
        n_searched = n_rows - len(approximate.held_out)
        min_ef = approximate.min_ef(k)
        max_ef = min(approximate.max_ef, n_searched)
        positions = self._calibration_rows(k)
        if positions is None or min_ef > max_ef:
            return None
        queries = pick_rows(self.rows, positions)
        kth_distances = self._true_kth_distances(queries, k)
        too_costly = set()

        def recall_at(ef: int) -> float | None:
            result, cycles = approximate.search(
                queries, SearchRequest(k), ef, exclude_held_out=True
            )
            by_query = calibration.recall_by_query(result.distances, kth_distances)
            # A query with too few candidates is searched exactly, and so finds all.
            by_query[result.rows[:, -1] == NO_ROW] = 1.0
            recall = calibration.recall_lower_bound(by_query)
            if cycles > self._max_cycles(k):
                too_costly.add(ef)
            return None if ef in too_costly and recall < self._recall else recall

        ef = calibration.find_ef(recall_at, self._recall, min_ef, max_ef)
        if ef is None or ef in too_costly:
            return None
        # In a real search, the held-out rows are among the candidates too.
        return min(round(ef * (n_rows / n_searched)), max_ef)


class _AllowedCounter:
    """Counts the rows that an id map allows, and remembers the last map, which is often the next.

    Threads share it without a lock: a map and its count are replaced together, in one assignment.
    """

    def __init__(self, n_rows: int) -> None:
        self._n_rows = n_rows
        self._last: tuple[NDArray[np.int64] | None, int] = None, 0

    def count(self, id_map: NDArray[np.int64]) -> int:
        if not len(id_map):
            return self._n_rows
        counted, count = self._last
        if counted is not id_map:
            count = int(np.count_nonzero(id_map >= 0))
            self._last = id_map, count
        return count


class _ExactInParts(Algorithm):
    """Exact search of runs of rows, each under an algorithm of its own. Requests need an id map."""

    def __init__(self, parts: list[tuple[Algorithm, slice]]) -> None:
        self.name, self.min_block = parts[0][0].name, parts[0][0].min_block
        self._parts = parts

    def find(self, queries: CheckedRows, request: SearchRequest) -> SearchResult:
        parts = [(one, request.id_map[own], own.stop - own.start) for one, own in self._parts]
        return find_in_parts(parts, queries, request)

    def steps(self, queries: Queries, collector: Collector) -> list[Step] | None:
        parts = [(one, collector.id_map[own]) for one, own in self._parts]
        return steps_in_parts(parts, queries, collector)


class RecallTunedSearch(Algorithm):
    """An approximate algorithm, searched at its calibrated ef times an effort factor.

    Its own attributes never change. Its `Calibrator` learns each new k, and is shared with the
    searches that `with_effort_factor` and `extended` make. It calibrates on the rows of the build.
    """

    is_exact = False

    def __init__(
        self,
        calibrator: Calibrator,
        approximate: ApproximateAlgorithm,
        exact: Algorithm,
        effort_factor: int = calibration.BASE_EFFORT_FACTOR,
    ) -> None:
        self.approximate = approximate
        self.exact = exact
        self.name = self.approximate.name
        self.min_block = self.approximate.min_block
        self.max_bytes = self.approximate.max_bytes
        self.ef = calibrator.ef
        self._n_rows = calibrator.rows.shape[0] + len(approximate.inserted_rows)
        self._calibrator = calibrator
        self._effort_factor = effort_factor
        self._allowed = _AllowedCounter(self._n_rows)

    def with_effort_factor(self, effort_factor: int) -> Algorithm:
        if effort_factor >= calibration.EXACT_EFFORT_FACTOR:
            return self.exact
        return RecallTunedSearch(self._calibrator, self.approximate, self.exact, effort_factor)

    def extended(self, rows: CheckedRows) -> "tuple[Algorithm, CheckedRows] | None":
        approximate = self.approximate.extended(rows)
        if approximate is None:
            return None
        # The exact search gets a last part for the newest rows. That is a plain scan, which each
        # insertion replaces, until it has enough rows for byte codes. Then it is kept.
        built, inserted = self._calibrator, approximate.inserted_rows
        n_built, params = built.rows.shape[0], built.exact._params
        parts = [(built.exact, slice(0, n_built))]
        if isinstance(self.exact, _ExactInParts):
            *parts, last = self.exact._parts
            parts += [last] if isinstance(last[0], VAFile) else []
        rest = slice(parts[-1][1].stop, n_built + len(inserted))
        newest = inserted[rest.start - n_built :]
        scan = FilteredScan if newest.size < _MIN_CODED_VALUES else VAFile
        parts.append((scan(newest, params), rest))
        return RecallTunedSearch(built, approximate, _ExactInParts(parts)), inserted

    def state(self, kept: Positions | None = None) -> dict[str, Any] | None:
        values = self._calibrator.approximate.state(kept), dict(self._calibrator.ef_by_k)
        return None if values[0] is None else dict(zip(SEGMENT_KEYS, values, strict=True))

    @staticmethod
    def read_state(state: dict[str, Any] | None) -> tuple[dict[str, Any] | None, Mapping[int, int]]:
        """Split what `state` gave into the approximate algorithm's state and the ef of each k."""
        if state is None:
            return None, {}
        check_keys("approximate search", state, SEGMENT_KEYS)
        approximate_state, ef_by_k = (state[key] for key in SEGMENT_KEYS)
        return approximate_state, ef_by_k

    def find(self, queries: CheckedRows, request: SearchRequest) -> SearchResult:
        if request.find_next or not queries.shape[0]:
            return self.exact.find(queries, request)
        if request.radii is None:
            return self._nearest(queries, request)
        return self._within(queries, request.radii, request)

    def _raised_ef(self, k: int, id_map: NDArray[np.int64], factor: int = 1) -> int:
        """Give the ef to search with, or `USE_EXACT` if that would cost more than exact search.

        The calibrated ef is scaled by the effort factor and by `factor`. If `id_map` leaves rows
        out, it is raised until k allowed rows are likely to be among the candidates.
        """
        n_rows = self._n_rows
        calibrated = self.ef(k)
        share = self._allowed.count(id_map) / n_rows
        if not share:  # Edits have removed every row, and the segment is not dropped yet.
            return USE_EXACT
        ef = calibrated * factor * self._effort_factor / calibration.BASE_EFFORT_FACTOR
        if calibrated and share < 1:
            n_needed = (k + 2.5 * math.sqrt(k * (1 - share))) / share
            ef = max(ef * n_needed / k, n_needed * 2 / 3)
        limit = max(calibrated * _MIN_RAISE, self.approximate.max_raised_ef)
        return math.ceil(ef) if ef <= min(limit, self.approximate.max_ef, n_rows) else USE_EXACT

    def steps(self, queries: Queries, collector: Collector) -> list[Step] | None:
        if collector.k > self._allowed.count(collector.id_map):
            return None
        ef = self._raised_ef(collector.k, collector.id_map)
        if ef == USE_EXACT:
            return self.exact.steps(queries, collector)
        found = SearchRequest(collector.k, id_map=collector.id_map).collector(len(queries))
        steps = self.approximate.steps(queries, found, ef)
        if steps is None:
            return None
        unmapped = collector._replace(id_map=NO_ID_MAP)
        return [partial(clear_collector, found), *steps, partial(_add_found, found, unmapped)]

    def _nearest(
        self, queries: CheckedRows, request: SearchRequest, factor: int = 1
    ) -> SearchResult:
        """Search, and again with a larger ef for the queries that find too few allowed rows."""
        ef = self._raised_ef(request.capacity, request.id_map, factor)
        if ef == USE_EXACT:
            return self.exact.find(queries, request)
        result = self.approximate.search(queries, request._replace(bounds=None), ef).result
        (short,) = np.nonzero(result.rows[:, -1] == NO_ROW)
        if len(short) and len(request.id_map):
            result.fill(
                short, self._nearest(queries[short], request.part(short), RETRY_FACTOR * factor)
            )
        elif len(short):  # The calibration assumes that these are searched exactly.
            result.fill(short, self.exact.find(queries[short], request.part(short)))
        return result

    def _within(
        self, queries: CheckedRows, radii: NDArray[np.float64], request: SearchRequest
    ) -> SearchResult:
        """Take ever more of the nearest rows, until the last is outside the radius."""
        result = SearchResult.empty(queries.shape[0], request.capacity)
        pending = np.arange(queries.shape[0])
        n_allowed = self._allowed.count(request.id_map)
        for k in KS_FOR_RADIUS:
            if k > n_allowed or not len(pending) or self.ef(k) == USE_EXACT:
                break
            nearest = self._nearest(queries[pending], SearchRequest(k, id_map=request.id_map))
            is_inside = nearest.distances <= radii[pending, None]
            is_done = ~is_inside[:, -1]
            done = nearest.part(is_done).as_radius_result(is_inside[is_done], request.capacity)
            result.fill(pending[is_done], done)
            pending = pending[~is_done]
        if len(pending):
            result.fill(pending, self.exact.find(queries[pending], request.part(pending)))
        return result
