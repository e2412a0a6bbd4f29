"""The vector-approximation file: byte codes rule rows out, and only the rest are measured."""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms import costs
from nearkin.algorithms.base import BuildParams, SearchRequest, SearchResult
from nearkin.algorithms.brute.filtered import Brute
from nearkin.algorithms.panels import visiting_step
from nearkin.algorithms.quantization.codes import TILE_QUERIES, Codebook
from nearkin.algorithms.quantization.dot_codes import DotCodebook
from nearkin.algorithms.quantization.grid_codes import GridCodebook
from nearkin.algorithms.rows import as_float64
from nearkin.algorithms.va_file.scan import Hits, Plan, Workspace, scan
from nearkin.algorithms.va_file.shortlist import Shortlist
from nearkin.metrics.base import Pairs, Rows

_BLOCK_QUERIES = 480
_BLOCK_BYTES = 1 << 23
_MIN_BLOCK_WORK = 1 << 24  # In pairs times columns; less is not worth a thread.
_MIN_GUESSED, _MAX_WRONG_SHARE = 2000, 0.05
_MAX_K = 2048  # Beyond this, keeping upper bounds in order costs more than it saves.


class VAFile:
    """Exact search by bounds from byte codes, and by `Brute` for queries that they do not help."""

    name = "va_file"

    def __init__(self, rows: Rows, settings: BuildParams) -> None:
        self._rows, self._settings = rows, settings
        book = GridCodebook if settings.metric.p < 4 / 3 else DotCodebook
        self._book: Codebook = book(rows, settings)
        self._brute = Brute(rows, settings)

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        if request.radii is None and request.capacity > _MAX_K:
            return self._brute.find(queries, request)
        found, given_up = self.find_by_codes(queries, request)
        if len(given_up):
            found.fill(given_up, self._brute.find(queries[given_up], request.part(given_up)))
        return found

    def find_by_codes(
        self, queries: NDArray[Any], request: SearchRequest, may_guess: bool = True
    ) -> tuple[SearchResult, NDArray[np.intp]]:
        """Answer the queries for which the codes pay, and list the others."""
        found, sieve = SearchResult.empty(len(queries), request.capacity), self._book.sieve
        given_up, guessed_wrong = np.zeros((2, len(queries)), bool)
        panel_rows, outcomes, guesses = sieve.panels.shape[2], Counter[bool](), Counter[bool]()
        plan = self._plan(request.capacity, may_guess and len(queries) >= _MIN_GUESSED)

        def search(block: slice) -> None:
            if outcomes[True] > 8 * outcomes[False]:  # The codes are of no use for such queries.
                given_up[block] = True
                return
            targets = as_float64(queries[block])
            probes = self._book.probes(targets)
            collector = request.part(block).collector(len(targets))
            shortlist = Shortlist.empty(len(targets), collector.k, panel_rows)
            space = Workspace(
                Hits.empty(len(probes.aims), panel_rows),
                Pairs.empty(shortlist.rows.shape[1]),
                np.zeros(len(targets)),
                given_up[block],
                guessed_wrong[block],
            )
            # Where near rows are stored together, the rows seen first say little of the others.
            is_misled = guesses[True] > _MAX_WRONG_SHARE * guesses.total()
            metric, own = (
                self._settings.metric,
                plan._replace(may_guess=False) if is_misled else plan,
            )
            scan(metric, sieve, self._rows, own, probes, targets, collector, shortlist, space)
            found.put(block, collector)
            outcomes.update(given_up[block].tolist())
            guesses.update(guessed_wrong[block].tolist() * own.may_guess)

        query_bytes = 14 * self._rows.shape[1] + 64 * request.capacity
        largest = min(_BLOCK_QUERIES, max(2 * TILE_QUERIES, _BLOCK_BYTES // query_bytes))
        smallest = max(TILE_QUERIES, _MIN_BLOCK_WORK // self._rows.size)
        n_jobs = self._settings.n_jobs
        run_each(search, balanced_blocks(len(queries), smallest, largest, n_jobs), n_jobs)
        if len(again := np.flatnonzero(guessed_wrong & ~given_up)):
            part, others = self.find_by_codes(queries[again], request.part(again), may_guess=False)
            found.fill(again, part)
            given_up[again[others]] = True
        return found, np.flatnonzero(given_up)

    def _plan(self, capacity: int, may_guess: bool) -> Plan:
        (n_rows, n_columns), metric = self._rows.shape, self._settings.metric
        # Any p-norm bounds any other, within a power of the number of columns.
        gap = 1 / self._book.norm - 1 / metric.p
        stretch = self._book.frame.scale * n_columns ** max(gap, 0.0)
        log_looseness = abs(gap) * math.log(n_columns)
        looseness = math.exp(log_looseness) * (1 + 2.0**-20) if log_looseness < 80 else math.inf
        measure, screen = costs.measure_cycles(metric, n_columns), costs.screen_cycles(n_columns)
        # Brute force itself measures about this many rows while its limit settles.
        settling = 64 + costs.settling_rows(n_rows, capacity)
        return Plan(
            visiting_step(len(self._book.sieve.panels)),
            stretch,
            looseness,
            costs.second_bound_cycles(n_columns if len(self._book.sieve.words) else 0),
            measure,
            starting_credit=2 * settling * measure + 0.02 * n_rows * screen,
            credit_per_row=0.7 * screen,
            may_guess=may_guess,
        )
