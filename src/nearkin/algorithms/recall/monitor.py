"""Keeping to a recall on the real queries, which may be unlike the rows that calibrated the search.

A monitor sets the *effort factor*, which scales the calibrated ef. At first it checks every query
against exact search, in samples of doubling size, until the factor is *settled*. From then on it
makes *spot checks* of a few queries in thousands. It starts over if those fall short of the recall,
or if the queries' distances drift.

A check is spread over as many calls as it takes, so that no small call is held up for long.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, Floats, Ids
from nearkin._utils.progress import as_job
from nearkin._utils.threads import ProcessLock
from nearkin.algorithms.recall.calibration import (
    BASE_EFFORT_FACTOR,
    EXACT_EFFORT_FACTOR,
    find_ef,
    recall_by_query,
    recall_lower_bound,
    standard_error,
)
from nearkin.algorithms.recall.drift import DriftDetector

Search = Callable[[CheckedRows, int], tuple[Floats, Ids]]  # From queries and an effort factor.

_FIRST_CHECK = 8  # The size of the first sample.
_MIN_SAMPLE = 256  # Fewer can seldom prove a recall, so a batch gives this many at once.
MAX_SAMPLE = 1024
_TOLERANCE = 0.005  # A factor that provably comes this close to the recall is kept.
_STANDARD_ERRORS = 2.0
_RECENT_QUERIES = 64  # While a sample grows, the latest so many are also checked on their own.
_FIRST_SPOT_CHECK = 768
_SPOT_CHECK_PERIOD = 16_384
_VALUES_PER_PERIOD = 1 << 26  # A check reads every value, so a larger index makes fewer.
_SPOT_CHECK_QUERIES = 16
_LOOKBACK = 256  # An alarm comes late, so this many queries before it are answered again.
# For each of its own queries, a small call may check so many held ones by exact search. They take
# no longer than one, since reading the rows is the cost.
_CHECKS = 4
# An index of up to so many values allows more checks, which still take only some milliseconds.
_FEW_VALUES, _CHECKS_ON_FEW_VALUES = 3 << 24, 32
_MIN_LARGE_CALL = 32  # A call of so many queries does all the checks that are due.
_UNCHECKED_BOOST = 2  # Multiplies the effort factor while a check of it is unfinished.
_APPROXIMATE_PER_EXACT = 16  # So many queries at the calibrated ef count as one exact query.
_MAX_THRESHOLD_SCALE = 4.0  # False alarms raise the detector's threshold up to so many times.


class _UnfinishedError(Exception):
    """A call has done its share of a check. A later call goes on with it."""


class _Batch:
    """Some queries, a search of the rows as they were when they came, and what it has found."""

    def __init__(self, blocks: list[CheckedRows], search: Search) -> None:
        is_sparse = sparse.issparse(blocks[0])
        self.queries = sparse.vstack(blocks, "csr") if is_sparse else np.vstack(blocks)
        self.size = int(self.queries.shape[0])
        self.search = search
        self.found: dict[int, Floats] = {}  # By effort factor, the distances of the first queries.


class _Sample:
    """Batches of queries, on which effort factors are tried against exact search.

    It searches only while it has an `allowance`, counted in exact queries, and its batches keep
    what it finds. So a function that uses it can be stopped by `_UnfinishedError`, and then be run
    again.
    """

    def __init__(self, batches: list[_Batch]) -> None:
        self._batches = list(batches)
        self.size = sum(batch.size for batch in batches)
        self.allowance = math.inf

    def distances(self, effort_factor: int) -> Floats:
        cost = min(1.0, effort_factor / (BASE_EFFORT_FACTOR * _APPROXIMATE_PER_EXACT))
        for batch in self._batches:
            found = batch.found.get(effort_factor)
            start = 0 if found is None else len(found)
            count = int(min(batch.size - start, self.allowance / cost))
            if count:
                self.allowance -= min(count * cost, self.allowance)
                more = batch.search(batch.queries[start : start + count], effort_factor)[0]
                batch.found[effort_factor] = more if found is None else np.vstack([found, more])
            if start + count < batch.size:
                raise _UnfinishedError
        return np.vstack([batch.found[effort_factor] for batch in self._batches])

    def recalls(self, effort_factor: int) -> Floats:
        return recall_by_query(
            self.distances(effort_factor), self.distances(EXACT_EFFORT_FACTOR)[:, -1]
        )

    def least_factor(self, recall: float, lowest: int, standard_errors: float) -> int:
        def bound(effort_factor: int) -> float:
            recalls = self.recalls(effort_factor)
            lower = float(recalls.mean()) - standard_errors * standard_error(recalls)
            return min(lower, 1 - (1 - recall) / 4)  # `find_ef` takes the logarithm of the misses.

        return find_ef(bound, recall, lowest, EXACT_EFFORT_FACTOR) or EXACT_EFFORT_FACTOR


class RecallMonitor:
    """The effort factor for one k. It holds queries only while it checks them, and is never saved.

    Any thread may call `answer`. All attributes but `_period` change under `_lock`, and the factor
    may be read without it. The `DriftDetector` has a rule of its own.
    """

    def __init__(self, recall: float, least_factor: int | None = None) -> None:
        # Until the first check, the search is exact: a filter or a k may never get that far.
        self.effort_factor = least_factor or EXACT_EFFORT_FACTOR
        self._least_factor = least_factor or BASE_EFFORT_FACTOR
        self.detector = DriftDetector.empty()
        self._recall = recall
        self._lock = ProcessLock()
        self._last_settled = 0  # The factor, if one was ever settled.
        self._threshold_scale = 1.0
        self._period = _SPOT_CHECK_PERIOD
        self._start_over()

    @classmethod
    def calibrated(cls, recall: float, queries: CheckedRows, search: Search) -> "RecallMonitor":
        """Make a monitor whose factor suits queries like these, and never falls below that."""
        sample = _Sample([_Batch([queries], search)])
        monitor = cls(recall, sample.least_factor(recall, BASE_EFFORT_FACTOR, _STANDARD_ERRORS))
        if sample.size >= _MIN_SAMPLE:
            monitor._settle(monitor.effort_factor, sample)
        return monitor

    def answer(
        self,
        queries: CheckedRows,
        search: Search,
        fixed_search: Callable[[], Search],
        n_values: int,
    ) -> tuple[Floats, Ids]:
        """Search, and make any checks that are due. If those raise the factor, search again.

        A check may outlast an edit, so it takes its search from `fixed_search`. The index holds
        `n_values`, which tells what a check costs.
        """
        n_queries = queries.shape[0]
        self._period = _SPOT_CHECK_PERIOD * max(1, n_values // _VALUES_PER_PERIOD)
        n_checks = _CHECKS_ON_FEW_VALUES if n_values <= _FEW_VALUES else _CHECKS
        allowance = n_checks * n_queries if n_queries < _MIN_LARGE_CALL else math.inf
        found: Any = None
        effort_factor = start = 0
        while found is None or start < n_queries:
            n_checked = 0
            if self.detector.is_check_due:
                with self._lock():
                    n_checked = self._check(
                        queries[start : start + MAX_SAMPLE], fixed_search, allowance
                    )
            wanted = self.effort_factor
            if self._unfinished and not self.is_settled:  # The check may yet ask for more.
                wanted = min(_UNCHECKED_BOOST * wanted, EXACT_EFFORT_FACTOR)
            if wanted > effort_factor:
                effort_factor = wanted
                if start <= _LOOKBACK:
                    found = search(queries, effort_factor)
                else:
                    again = slice(start - _LOOKBACK, None)
                    found[0][again], found[1][again] = search(queries[again], effort_factor)
            start = self.detector.watch(found[0], start + n_checked)
        return found[0], found[1]

    def _start_over(self) -> None:
        self.is_settled = False
        self._unfinished: list[tuple[Callable[[_Sample], None], _Sample]] = []
        self._batches: list[_Batch] = []
        self._held: list[CheckedRows] = []  # The latest queries, which are in no batch yet.
        self._n_held = self._n_batched = 0
        self._n_due = _FIRST_CHECK
        self._spot_recalls = np.empty(0)

    def release_searches(self) -> None:
        """Drop the searches that checks hold, which keep rows in memory after they were replaced.

        The sample's queries stay, and are checked again on the new rows. Nothing is dropped while
        another thread is making a check, since an edit must not wait for one.
        """
        lock = self._lock()
        if lock.acquire(blocking=False):
            try:
                self._held = [*(batch.queries for batch in self._batches), *self._held]
                self._n_held += self._n_batched
                self._batches, self._unfinished, self._n_batched = [], [], 0
            finally:
                lock.release()

    def _hold(self, queries: CheckedRows) -> int:
        self._held.append(queries.copy())
        self._n_held += queries.shape[0]
        return int(queries.shape[0])

    def _batch_held(self, search: Callable[[], Search]) -> _Batch:
        batch, self._held, self._n_held = _Batch(self._held, search()), [], 0
        return batch

    @as_job("Checking the recall")
    def _check(self, queries: CheckedRows, search: Callable[[], Search], allowance: float) -> int:
        """Check the next queries, or hold them until there are enough to check.

        Give how many of them were dealt with, which the drift detector can then skip.
        """
        n_queries = int(queries.shape[0])
        if not self.detector.is_check_due:  # Another thread has done it.
            return 0
        if self.is_settled and self.detector.has_drifted:
            self._start_over()
        if self.is_settled:
            n_taken = n_queries
            if not self._unfinished:
                n_taken = self._hold(queries[: max(_SPOT_CHECK_QUERIES - self._n_held, 1)])
                if self._n_held >= _SPOT_CHECK_QUERIES:
                    self._unfinished.append((self._spot_check, _Sample([self._batch_held(search)])))
            self._resume_checks(allowance)
            return n_queries if self._unfinished else n_taken * self.is_settled
        if self._unfinished and self._unfinished[-1][0] == self._check_recent:
            # More queries would bring the next such check, and leave no time for the others.
            self._resume_checks(allowance)
            if math.isfinite(allowance):
                return n_queries
        if n_queries > 1:  # So that the first of them are a fair sample.
            queries = queries[
                np.argsort(np.arange(n_queries) % (MAX_SAMPLE // _MIN_SAMPLE), kind="stable")
            ]
        n_taken = 0
        while n_taken < n_queries and not self.is_settled:
            n_wanted = max(self._n_due, _MIN_SAMPLE) - self._n_batched - self._n_held
            n_wanted = max(n_wanted, _RECENT_QUERIES) if math.isinf(allowance) else n_queries
            n_taken += self._hold(queries[n_taken : n_taken + n_wanted])
            self._plan_checks(search)
            self._resume_checks(allowance)
        return n_queries

    def _plan_checks(self, search: Callable[[], Search]) -> None:
        """Tune on the sample if it has doubled, and check the latest queries on their own."""
        is_due = self._n_batched + self._n_held >= self._n_due and not self._unfinished
        is_recent_due = min(self._n_batched, self._n_held) >= _RECENT_QUERIES
        if not (is_due or is_recent_due):
            return
        batch = self._batch_held(search)
        if self._n_batched < MAX_SAMPLE:
            self._batches.append(batch)
            self._n_batched += batch.size
        if is_due:
            self._n_due = min(2 * self._n_batched, MAX_SAMPLE)
            self._unfinished.append((self._tune, _Sample(self._batches)))
        if is_recent_due and self.effort_factor < EXACT_EFFORT_FACTOR:
            self._unfinished.append((self._check_recent, _Sample([batch])))

    def _resume_checks(self, allowance: float) -> None:
        """Work on the unfinished checks, the newest first, as far as the allowance goes."""
        while self._unfinished:
            run_check, sample = check = self._unfinished.pop()
            sample.allowance = allowance
            try:
                run_check(sample)
            except _UnfinishedError:
                self._unfinished.append(check)
                return
            allowance = sample.allowance

    def _check_recent(self, sample: _Sample) -> None:
        """Start over if the source has changed while the sample grew."""
        if self._falls_short(sample.recalls(self.effort_factor)):
            self._start_over()
            self._tune(sample)

    def _tune(self, sample: _Sample) -> None:
        """Set the factor from a sample, and settle it if the sample proves the recall."""
        recall, least = self._recall, self._least_factor
        if recall_lower_bound(sample.recalls(least)) >= recall - _TOLERANCE:
            self._settle(least, sample)
        elif self._last_settled and self._still_suits(sample.recalls(self._last_settled)):
            self._settle(self._last_settled, sample)
        elif sample.size >= MAX_SAMPLE:
            self._settle(sample.least_factor(recall, least, _STANDARD_ERRORS), sample)
        elif sample.recalls(least).mean() >= recall:
            self.effort_factor = least
        else:
            self.effort_factor = sample.least_factor(recall, least, standard_errors=1.0)

    def _still_suits(self, recalls: Floats) -> bool:
        """Tell whether a factor reaches the recall, and does not exceed it by far."""
        is_enough = recall_lower_bound(recalls) >= self._recall - _TOLERANCE
        return is_enough and bool(1 - recalls.mean() > (1 - self._recall) / 3)

    def _settle(self, effort_factor: int, sample: _Sample) -> None:
        reference = sample.distances(effort_factor)[:, -1]
        # Sorted queries drift all the time, so each false alarm makes the next one later.
        was_false_alarm = effort_factor == self._last_settled
        doubled = min(2 * self._threshold_scale, _MAX_THRESHOLD_SCALE)
        self._threshold_scale = doubled if was_false_alarm else 1.0
        self._start_over()
        self.is_settled = True
        self.effort_factor = self._last_settled = effort_factor
        self.detector.restart(reference, self._threshold_scale)
        self.detector.next_check_after(_FIRST_SPOT_CHECK)

    def _spot_check(self, sample: _Sample) -> None:
        """Check a few queries at the settled factor, and start over if they fall short."""
        latest = sample.recalls(self.effort_factor)
        is_first = not len(self._spot_recalls)
        self._spot_recalls = np.append(self._spot_recalls, latest)[-_MIN_SAMPLE:]
        if self._falls_short(latest) or self._falls_short(self._spot_recalls):
            self._start_over()
            return
        if is_first:  # The chance errors of a small reference would raise false alarms.
            self.detector.refit(self._threshold_scale)
        self.detector.next_check_after(self._period)

    def _falls_short(self, recalls: Floats) -> bool:
        return bool(recalls.mean() + _STANDARD_ERRORS * standard_error(recalls) < self._recall)
