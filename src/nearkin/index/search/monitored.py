"""Approximate searches of a snapshot, each with the effort factor that its k's monitor sets."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nearkin._utils.arrays import Floats, Ids, strided_sample
from nearkin._utils.progress import as_job
from nearkin.algorithms.recall.calibration import BASE_EFFORT_FACTOR, EXACT_EFFORT_FACTOR
from nearkin.algorithms.recall.monitor import MAX_SAMPLE, RecallMonitor, Search
from nearkin.algorithms.recall.tuned_search import KS_FOR_RADIUS, RETRY_FACTOR
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.search.prepared import PreparedCalls
from nearkin.index.search.searches import Searches

_MAX_CALIBRATION_QUERIES = 2 * MAX_SAMPLE
_MAX_EFFORT_FACTORS = 16  # Whose searches are kept.


class Monitors:
    """The recall monitors of an index, by k. All the versions that edits make share them.

    Searches add to `by_k` with an atomic `setdefault`, and each monitor has its own lock.
    `least_factors` does not change once the object is in use.
    """

    def __init__(self, recall: float, least_factors: Any = None) -> None:
        self.recall = recall
        # The effort factor that `calibrate` found for each k.
        self.least_factors: dict[int, int] = dict(least_factors or {})
        self.by_k: dict[int, RecallMonitor] = {}
        for k, effort_factor in self.least_factors.items():
            if not (
                type(k) is type(effort_factor) is int
                and BASE_EFFORT_FACTOR <= effort_factor <= EXACT_EFFORT_FACTOR
            ):
                raise ValueError("The stored effort factors are not valid.")

    def of(self, k: int) -> RecallMonitor:
        """Give the monitor of a k.

        A new one starts from the factor of the smallest calibrated k that is no lower, if there is
        one, and otherwise of the largest.
        """
        if k not in self.by_k:
            known = sorted(self.least_factors)
            nearest = next((one for one in known if one >= k), max(known, default=0))
            self.by_k.setdefault(k, RecallMonitor(self.recall, self.least_factors.get(nearest)))
        return self.by_k[k]

    def fresh(self) -> "Monitors":
        """Give monitors that have seen no query, and keep what `calibrate` found."""
        return Monitors(self.recall, self.least_factors)


class MonitoredSearches(Searches):
    """Searches whose recall is checked on the real queries."""

    def __init__(
        self,
        snapshot: Snapshot,
        monitors: Monitors,
        calls: PreparedCalls | None = None,
        freeze: Callable[[], Snapshot] | None = None,
    ) -> None:
        """If `snapshot` is a journal's view, `freeze` gives its rows as they are at that moment."""
        super().__init__(snapshot, calls=calls)
        self._freeze = freeze
        self._monitors = monitors
        self._by_effort_factor: dict[int, Searches] = {}

    def at_effort_factor(self, effort_factor: int) -> Searches:
        """Give the searches at one effort factor, which check nothing."""
        searches = self._by_effort_factor.get(effort_factor)
        if searches is None:
            if len(self._by_effort_factor) >= _MAX_EFFORT_FACTORS:
                self._by_effort_factor = {}
            searches = self._by_effort_factor[effort_factor] = Searches(
                self.snapshot, effort_factor, self.calls
            )
        return searches

    def _search(
        self, k: int, expands_sets: bool, queries: Any, effort_factor: int
    ) -> tuple[Floats, Ids]:
        return self.at_effort_factor(effort_factor).nearest(queries, k, expands_sets)

    def try_nearest(
        self, queries: Any, k: int, expands_sets: bool = True, monitor: Any = None
    ) -> tuple[Floats, Ids] | None:
        monitor = self._monitors.by_k.get(k)
        # Several queries may be searched on threads, whose order the monitor must not see.
        if monitor is None or not monitor.is_settled or self._is_sparse or len(queries) != 1:
            return None
        searches = self._by_effort_factor.get(monitor.effort_factor) or self.at_effort_factor(
            monitor.effort_factor
        )
        found = searches.try_nearest(queries, k, expands_sets, monitor)
        # Among removed rows, a search may find too few. The general path would try again like this.
        if found is None and self._freeze is not None and not monitor.detector.is_check_due:
            for raised in RETRY_FACTOR, RETRY_FACTOR**2:
                searches = self.at_effort_factor(raised * monitor.effort_factor)
                if found := searches.try_nearest(queries, k, expands_sets, monitor):
                    break
        return found

    def nearest(self, queries: Any, k: int, expands_sets: bool = True) -> tuple[Floats, Ids]:
        if self._fits_buffer(queries) and (found := self.try_nearest(queries, k, expands_sets)):
            return found
        search = partial(self._search, k, expands_sets)
        fixed = partial(self._fixed, k, expands_sets)
        n_values = self.snapshot.n_rows * self.snapshot.config.n_features
        return self._monitors.of(k).answer(queries, search, fixed, n_values)

    def _fixed(self, k: int, expands_sets: bool) -> Search:
        """Give a search of the rows as they are now, which no later edit changes."""
        fixed = self if self._freeze is None else MonitoredSearches(self._freeze(), self._monitors)
        # Another thread may just have removed rows.
        n_rows = fixed.snapshot.n_rows if expands_sets else fixed.snapshot.n_distinct
        return partial((fixed if k <= n_rows else self)._search, k, expands_sets)

    def for_own_rows(self) -> Searches:
        return self.at_effort_factor(BASE_EFFORT_FACTOR)

    def for_steps(self, k: int) -> tuple[Searches, RecallMonitor | None]:
        monitor = self._monitors.of(k)
        return self.at_effort_factor(monitor.effort_factor), monitor

    def for_radius(self, queries: Any) -> Searches:
        # A search by radius takes the effort factor of the first k that it tries.
        k = min(KS_FOR_RADIUS[0], self.snapshot.n_rows)
        self.nearest(queries[:: 1 + queries.shape[0] // MAX_SAMPLE], k)
        return self.at_effort_factor(self._monitors.of(k).effort_factor)

    @as_job("Calibrating the recall")
    def calibrated(self, queries: Any, all_k: list[int]) -> Monitors:
        """Give new monitors, which are settled for queries like these."""
        sample = strided_sample(queries, _MAX_CALIBRATION_QUERIES)
        monitors = self._monitors.fresh()
        for k in all_k:
            search = partial(self._search, k, True)
            monitors.by_k[k] = RecallMonitor.calibrated(monitors.recall, sample, search)
            monitors.least_factors[k] = monitors.by_k[k].effort_factor
        return monitors
