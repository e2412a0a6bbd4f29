"""An approximate search that keeps to a recall, and searches exactly wherever it cannot."""

import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import read_only
from nearkin.algorithms.base import Algorithm, SearchRequest, SearchResult
from nearkin.algorithms.collector import NO_ROW
from nearkin.algorithms.recall import calibration
from nearkin.algorithms.recall.target import RecallTarget
from nearkin.algorithms.rows import pick_rows

CALIBRATED_AT_BUILD = (1, 10, 100)
USE_EXACT = 0  # The effort of a k for which only an exact search will do.


class ApproximateResult(NamedTuple):
    """An approximate answer, padded where too few candidates turned up."""

    result: SearchResult
    cycles: float  # The counted work of an average query.


class ApproximateAlgorithm(Protocol):
    """A structure whose *effort* is the number of candidates that it keeps for a query."""

    name: str
    held_out: NDArray[np.int64]  # Positions, in random order.
    max_ef: int

    def min_ef(self, k: int) -> int:
        """Give the effort below which nothing is saved."""

    def search(
        self, queries: Any, k: int, ef: int, exclude_held_out: bool = False
    ) -> ApproximateResult:
        """Search for the nearest rows; `exclude_held_out` the held-out rows were added."""

    def state(self) -> dict[str, Any]:
        """Give what a file must hold for the structure not to be built again."""


class RecallTunedSearch:
    """A searcher, and the effort that each k takes. It never costs more than `max_cycles`."""

    def __init__(
        self,
        rows: Any,
        approximate: ApproximateAlgorithm,
        goal: RecallTarget,
        exact: Algorithm,
        max_cycles: Callable[[int], float],
        ef_by_k: dict[int, int] | None = None,
    ) -> None:
        self.name = approximate.name
        self._rows = rows
        self._approximate = approximate
        self._goal = goal
        self.exact = exact
        self._most_cycles = max_cycles
        self._ef_by_k = dict(ef_by_k or {})
        self._calibrating = threading.Lock()
        if not all(
            type(k) is type(ef) is int and 0 <= ef <= approximate.max_ef
            for k, ef in self._ef_by_k.items()
        ):
            raise ValueError("The stored calibration does not fit the stored rows.")
        self._true_distances = np.empty((0, 0))

    def state(self) -> dict[str, Any]:
        """Give what a file holds besides the rows."""
        return {"searcher": self._approximate.state(), "efforts": dict(self._ef_by_k)}

    def ef(self, k: int) -> int:
        """Give the effort for a k, calibrating it on first use."""
        if "ef" in self._goal.parameters:
            return max(k, self._goal.parameters["ef"])
        if k not in self._ef_by_k:
            with self._calibrating:
                self._ef_by_k[k] = self._calibrate(k) or USE_EXACT
        return self._ef_by_k[k]

    def _true_edges(self, queries: Any, k: int) -> NDArray[np.float64]:
        """Give the k-th distance of the first held-out rows, among the other rows."""
        names = np.arange(self._rows.shape[0])
        names[self._approximate.held_out] = -1
        n_queries = queries.shape[0]
        known = self._true_distances
        if n_queries > known.shape[0] or k > known.shape[1]:
            known = self.exact.find(queries, SearchRequest(k, id_map=read_only(names))).distances
            self._true_distances = (
                known if n_queries > len(self._true_distances) else self._true_distances
            )
        return known[:n_queries, k - 1]

    def _calibrate(self, k: int) -> int | None:
        approximate = self._approximate
        recall = self._goal.recall
        held = approximate.held_out[
            : calibration.calibration_query_count(k, len(approximate.held_out))
        ]
        most = min(approximate.max_ef, self._rows.shape[0] - len(approximate.held_out))
        if calibration.recall_lower_bound(np.ones(len(held))) < recall:
            held = approximate.held_out
        if (
            approximate.min_ef(k) > most
            or calibration.recall_lower_bound(np.ones(len(held))) < recall
        ):
            return None
        queries = pick_rows(self._rows, held)
        edges = self._true_edges(queries, k)
        costly = set()

        def assured_at(ef: int) -> float | None:
            result, cycles = approximate.search(queries, k, ef, exclude_held_out=True)
            # A query with too few candidates is searched exactly, and so finds all.
            by_query = np.where(
                result.rows[:, -1] == NO_ROW, 1.0, calibration.recalls(result.distances, edges)
            )
            assured = calibration.recall_lower_bound(by_query)
            if cycles > self._most_cycles(k):
                costly.add(ef)
            return None if ef in costly and assured < recall else assured

        ef = calibration.find_ef(assured_at, recall, approximate.min_ef(k), most)
        if ef is None or ef in costly:
            return None
        # The held-out rows now compete for the candidates' places too.
        growth = self._rows.shape[0] / (self._rows.shape[0] - len(approximate.held_out))
        return min(round(ef * growth), most)

    def find(self, queries: Any, request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        if request.is_exact or request.find_next or not queries.shape[0]:
            return self.exact.find(queries, request)
        return (self._nearest if request.radii is None else self._within)(queries, request)

    def _nearest(self, queries: Any, request: SearchRequest) -> SearchResult:
        """Search among all the rows, for enough that k are likely to be admitted."""
        k = request.capacity
        names = request.id_map
        n_rows = self._rows.shape[0]
        share = np.count_nonzero(names >= 0) / n_rows if len(names) else 1.0
        wanted = k if share == 1 else math.ceil((k + 2.5 * math.sqrt(k * (1 - share)) + 1) / share)
        ef = -(-self.ef(k) * wanted // k)
        if ef == USE_EXACT or ef > min(self._approximate.max_ef, n_rows):
            return self.exact.find(queries, request)
        result = self._approximate.search(queries, wanted, ef).result
        result = result.remapped(names, k) if len(names) else result
        # Where the rows near a query are left out, the calibration says nothing of the others.
        (short,) = np.nonzero(result.rows[:, -1] == NO_ROW)
        if len(short):
            result.fill(short, self.exact.find(queries[short], request.part(short)))
        return result

    def _within(self, queries: Any, request: SearchRequest) -> SearchResult:
        """Take ever more of the nearest rows, until the last is outside the radius."""
        assert request.radii is not None
        result = SearchResult.empty(queries.shape[0], request.capacity)
        pending = np.arange(queries.shape[0])
        n_rows = (
            np.count_nonzero(request.id_map >= 0) if len(request.id_map) else self._rows.shape[0]
        )
        for k in CALIBRATED_AT_BUILD[1:]:
            if k > n_rows or not len(pending) or self.ef(k) == USE_EXACT:
                break
            nearest = self._nearest(queries[pending], SearchRequest(k, id_map=request.id_map))
            is_inside = nearest.distances <= request.radii[pending, None]
            is_done = ~is_inside[:, -1]
            result.fill(
                pending[is_done], nearest.part(is_done).cut(is_inside[is_done], request.capacity)
            )
            pending = pending[~is_done]
        if len(pending):
            result.fill(pending, self.exact.find(queries[pending], request.part(pending)))
        return result
