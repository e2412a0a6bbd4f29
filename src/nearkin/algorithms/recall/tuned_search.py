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
EXACTLY = 0  # The effort of a k for which only an exact search will do.


class Attempt(NamedTuple):
    """An approximate answer, padded where too few candidates turned up."""

    found: SearchResult
    cycles: float  # The counted work of an average query.


class Searcher(Protocol):
    """A structure whose *effort* is the number of candidates that it keeps for a query."""

    name: str
    held_out: NDArray[np.int64]  # Positions, in random order.
    most_effort: int

    def least_effort(self, k: int) -> int:
        """Give the effort below which nothing is saved."""

    def attempt(self, queries: Any, k: int, effort: int, as_before: bool = False) -> Attempt:
        """Search for the nearest rows; `as_before` the held-out rows were added."""

    def state(self) -> dict[str, Any]:
        """Give what a file must hold for the structure not to be built again."""


class RecallTunedSearch:
    """A searcher, and the effort that each k takes. It never costs more than `most_cycles`."""

    def __init__(
        self,
        rows: Any,
        searcher: Searcher,
        goal: RecallTarget,
        exact: Algorithm,
        most_cycles: Callable[[int], float],
        efforts: dict[int, int] | None = None,
    ) -> None:
        self.name, self._rows, self._searcher, self._goal = searcher.name, rows, searcher, goal
        self.exact, self._most_cycles = exact, most_cycles
        self._efforts, self._calibrating = dict(efforts or {}), threading.Lock()
        if not all(
            type(k) is type(effort) is int and 0 <= effort <= searcher.most_effort
            for k, effort in self._efforts.items()
        ):
            raise ValueError("The stored calibration does not fit the stored rows.")
        self._true_distances = np.empty((0, 0))

    def state(self) -> dict[str, Any]:
        """Give what a file holds besides the rows."""
        return {"searcher": self._searcher.state(), "efforts": dict(self._efforts)}

    def effort(self, k: int) -> int:
        """Give the effort for a k, calibrating it on first use."""
        if "ef" in self._goal.parameters:
            return max(k, self._goal.parameters["ef"])
        if k not in self._efforts:
            with self._calibrating:
                self._efforts[k] = self._calibrate(k) or EXACTLY
        return self._efforts[k]

    def _true_edges(self, queries: Any, k: int) -> NDArray[np.float64]:
        """Give the k-th distance of the first held-out rows, among the other rows."""
        names = np.arange(self._rows.shape[0])
        names[self._searcher.held_out] = -1
        n_queries, known = queries.shape[0], self._true_distances
        if n_queries > known.shape[0] or k > known.shape[1]:
            known = self.exact.find(queries, SearchRequest(k, id_map=read_only(names))).distances
            self._true_distances = (
                known if n_queries > len(self._true_distances) else self._true_distances
            )
        return known[:n_queries, k - 1]

    def _calibrate(self, k: int) -> int | None:
        searcher, recall = self._searcher, self._goal.recall
        held = searcher.held_out[: calibration.queries_for(k, len(searcher.held_out))]
        most = min(searcher.most_effort, self._rows.shape[0] - len(searcher.held_out))
        if calibration.assured_recall(np.ones(len(held))) < recall:
            held = searcher.held_out
        if (
            searcher.least_effort(k) > most
            or calibration.assured_recall(np.ones(len(held))) < recall
        ):
            return None
        queries = pick_rows(self._rows, held)
        edges, costly = self._true_edges(queries, k), set()

        def assured_at(effort: int) -> float | None:
            found, cycles = searcher.attempt(queries, k, effort, as_before=True)
            # A query with too few candidates is searched exactly, and so finds all.
            by_query = np.where(
                found.rows[:, -1] == NO_ROW, 1.0, calibration.recalls(found.distances, edges)
            )
            assured = calibration.assured_recall(by_query)
            if cycles > self._most_cycles(k):
                costly.add(effort)
            return None if effort in costly and assured < recall else assured

        effort = calibration.least_effort(assured_at, recall, searcher.least_effort(k), most)
        if effort is None or effort in costly:
            return None
        # The held-out rows now compete for the candidates' places too.
        growth = self._rows.shape[0] / (self._rows.shape[0] - len(searcher.held_out))
        return min(round(effort * growth), most)

    def find(self, queries: Any, request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        if request.is_exact or request.find_next or not queries.shape[0]:
            return self.exact.find(queries, request)
        return (self._nearest if request.radii is None else self._within)(queries, request)

    def _nearest(self, queries: Any, request: SearchRequest) -> SearchResult:
        """Search among all the rows, for enough that k are likely to be admitted."""
        k, names, n_rows = request.capacity, request.id_map, self._rows.shape[0]
        share = np.count_nonzero(names >= 0) / n_rows if len(names) else 1.0
        wanted = k if share == 1 else math.ceil((k + 2.5 * math.sqrt(k * (1 - share)) + 1) / share)
        effort = -(-self.effort(k) * wanted // k)
        if effort == EXACTLY or effort > min(self._searcher.most_effort, n_rows):
            return self.exact.find(queries, request)
        found = self._searcher.attempt(queries, wanted, effort).found
        found = found.renamed(names, k) if len(names) else found
        # Where the rows near a query are left out, the calibration says nothing of the others.
        (short,) = np.nonzero(found.rows[:, -1] == NO_ROW)
        if len(short):
            found.fill(short, self.exact.find(queries[short], request.part(short)))
        return found

    def _within(self, queries: Any, request: SearchRequest) -> SearchResult:
        """Take ever more of the nearest rows, until the last is outside the radius."""
        assert request.radii is not None
        found, pending = (
            SearchResult.empty(queries.shape[0], request.capacity),
            np.arange(queries.shape[0]),
        )
        n_rows = (
            np.count_nonzero(request.id_map >= 0) if len(request.id_map) else self._rows.shape[0]
        )
        for k in CALIBRATED_AT_BUILD[1:]:
            if k > n_rows or not len(pending) or self.effort(k) == EXACTLY:
                break
            nearest = self._nearest(queries[pending], SearchRequest(k, id_map=request.id_map))
            is_inside = nearest.distances <= request.radii[pending, None]
            is_done = ~is_inside[:, -1]
            found.fill(
                pending[is_done], nearest.part(is_done).cut(is_inside[is_done], request.capacity)
            )
            pending = pending[~is_done]
        if len(pending):
            found.fill(pending, self.exact.find(queries[pending], request.part(pending)))
        return found
