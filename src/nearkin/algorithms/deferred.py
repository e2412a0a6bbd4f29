"""Building a structure once the queries have earned it, and scanning the rows until then.

This is the ski rental rule: a structure is built when it would have paid for itself on the queries
so far, those of the current call included. Work is counted and not timed, so the same calls always
build the same. The `one_off` benchmark bears on the constants here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from nearkin._utils.arrays import CheckedRows, Positions
from nearkin._utils.progress import as_job
from nearkin._utils.threads import ProcessLock, cached_property
from nearkin.algorithms import costs
from nearkin.algorithms.base import (
    USUAL_K,
    Algorithm,
    BuildParams,
    SearchRequest,
    SearchResult,
    Step,
)
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.va_file.algorithm import MIN_STORED_VALUES, VAFile
from nearkin.metrics.base import Queries, Rows

_CALL_CYCLES = 200_000  # What a call loses in Python, for as long as it cannot be prepared.
_UNFILTERED_COST = 12  # Measuring every row costs a query about so many times what a filter does.
_FEW_CALLS = 8  # So few do not show that an index is *kept*: asked again and again.
_MIN_KEPT_QUERIES = 1000  # The fewest that a kept index is expected to get.
_REVIEW_GROWTH = 1.5  # The choice is made again whenever the queries have grown by this factor.
_LONG_CALL = 256  # So many queries lose less by waiting for another thread's build than by a scan.


class Plan(NamedTuple):
    """An algorithm that may be built, and what it costs."""

    name: str
    rank: int  # A plan replaces only those of a lower rank. A scan has 0.
    build: Callable[[], Algorithm]
    build_cycles: float
    query_cycles: Callable[[int], float]  # For a given k.
    # Whether it beats the scan on a call of so many queries and such a k, by a trial on a sample.
    suits_call: Callable[[int, int], bool] = lambda *_: True
    # A last check before it is built for a call of so many queries. A kept index skips it.
    may_build: Callable[[int], bool] = lambda _: True

    def cycles_per_query(self, n_queries: float, k: int) -> float:
        """Give the cycles of a query with its share of the build."""
        return self.query_cycles(k) + self.build_cycles / n_queries


# Gives the cheapest plan for a number of queries and a k, which may be the plan in use.
Choose = Callable[[float, int, Plan], Plan]


class DeferredBuild(Algorithm):
    """An exact search that moves on to a faster algorithm as its queries add up.

    Any thread may search with it. The algorithm in use changes under `_lock`, by one assignment,
    and small searches go on with the old one meanwhile. The counts have no lock, since a lost
    count only delays a build.
    """

    def __init__(
        self, rows: Rows, params: BuildParams, scan: Plan, choose: Choose, call_queries: float = 0
    ) -> None:
        """Start with the `scan`, in which a call costs as much as `call_queries` more queries."""
        super().__init__(rows, params)
        self._scan = self._plan = scan
        self._choose = choose
        self._call_queries = call_queries
        self._scanner = self._algorithm = scan.build()
        self._n_queries, self._n_calls = 0.0, 0
        self._next_review = costs.MIN_BUILD_CYCLES / scan.query_cycles(USUAL_K)
        self._lock = ProcessLock()

    @cached_property
    def _long_run_plan(self) -> Plan:
        """The plan for an index that is kept."""
        n_queries = max(costs.expected_queries(len(self._rows)), _MIN_KEPT_QUERIES)
        return self._choose(n_queries, USUAL_K, self._scan)

    def _is_finished(self) -> bool:
        return self._plan.rank >= self._long_run_plan.rank

    @property
    def name(self) -> str:  # type: ignore[override]
        """The name of the algorithm in use or, if a build is pending, of that one."""
        return (self._plan if self._is_finished() else self._long_run_plan).name

    @property
    def min_block(self) -> int:  # type: ignore[override]
        """As for the algorithm in use."""
        return self._algorithm.min_block

    @property
    def suits_solo(self) -> bool:  # type: ignore[override]
        """As for the algorithm in use."""
        return self._algorithm.suits_solo

    def _switch_to(self, plan: Plan) -> None:
        if plan.rank > self._plan.rank:
            self._algorithm = as_job("Building the index")(plan.build)()
            self._plan = plan._replace(build_cycles=0.0)

    def _counted(self, n_queries: int) -> float:
        """Count a call's queries, and the set-up of its scan as so many more.

        For very few queries, the scan skips its set-up and measures every row, which costs less.
        """
        return n_queries + min(self._call_queries, _UNFILTERED_COST * n_queries)

    def _repays_calls(self) -> bool:
        """Tell whether unprepared calls have lost as much as the pending build would cost."""
        if self._n_calls <= _FEW_CALLS or self._is_finished():
            return False
        return self._n_calls * _CALL_CYCLES >= self._long_run_plan.build_cycles

    def for_queries(self, n_queries: int, k: int = USUAL_K) -> Algorithm:
        total = self._n_queries + self._counted(n_queries)
        is_due = total > self._next_review or self._repays_calls()
        if is_due and (lock := self._lock()).acquire(blocking=n_queries >= _LONG_CALL):
            try:
                if self._repays_calls():
                    self._switch_to(self._long_run_plan)
                plan = self._choose(max(total, 1), k, self._plan)
                is_new = plan is not self._plan
                if is_new and plan.suits_call(n_queries, k) and plan.may_build(n_queries):
                    self._switch_to(plan)
                self._next_review = total * _REVIEW_GROWTH
            finally:
                lock.release()
        return self._algorithm_for(n_queries, k)

    def _algorithm_for(self, n_queries: int, k: int) -> Algorithm:
        """Give the algorithm in use, or the scan for a call on which that is quicker."""
        plan = self._plan
        is_slower = plan.rank and plan.query_cycles(k) > self._scan.query_cycles(k)
        return self._scanner if is_slower or not plan.suits_call(n_queries, k) else self._algorithm

    def finish_building(self) -> Algorithm:
        with self._lock():
            self._switch_to(self._long_run_plan)
            return self._algorithm

    def find(self, queries: CheckedRows, request: SearchRequest) -> SearchResult:
        k = request.capacity if request.radii is None else USUAL_K
        algorithm = self.for_queries(len(queries), k)
        self._n_queries += self._counted(len(queries))
        self._n_calls += 1
        return algorithm.find(queries, request)

    def state(self, kept: Positions | None = None) -> dict[str, Any] | None:
        is_stored = self._rows.size >= MIN_STORED_VALUES and self.name == VAFile.name
        return self.finish_building().state(kept) if is_stored else None

    def query_order(self, queries: CheckedRows) -> Positions:
        return self._algorithm.query_order(queries)

    def steps(self, queries: Queries, collector: Collector) -> list[Step] | None:
        # Queries that run as steps are not counted, so they would never earn a pending build.
        if not self._is_finished():
            return None
        return self._algorithm_for(len(queries), collector.k or USUAL_K).steps(queries, collector)
