"""The vector-approximation file: byte codes rule rows out, and only the rest are measured."""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms import costs
from nearkin.algorithms.base import BuildParams, SearchRequest, SearchResult
from nearkin.algorithms.brute.filtered import FilteredScan
from nearkin.algorithms.panels import coprime_step
from nearkin.algorithms.quantization.codes import TILE_QUERIES, ScalarQuantizer
from nearkin.algorithms.quantization.dot_codes import DotQuantizer
from nearkin.algorithms.quantization.grid_codes import GridQuantizer
from nearkin.algorithms.rows import as_float64
from nearkin.algorithms.va_file.scan import Hits, ScanParams, Workspace, scan
from nearkin.algorithms.va_file.shortlist import Shortlist
from nearkin.metrics.base import Pairs, Rows

_BLOCK_QUERIES = 480
_BLOCK_BYTES = 1 << 23
_MIN_BLOCK_WORK = 1 << 24  # In pairs times columns; less is not worth a thread.
_MIN_SPECULATIVE_QUERIES = 2000
_MAX_MISPREDICTED_SHARE = 0.05
_MAX_K = 2048  # Beyond this, keeping upper bounds in order costs more than it saves.


class VAFile:
    """Exact search by bounds from byte codes, and by `FilteredScan` for queries that they do not help."""

    name = "va_file"

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        self._rows = rows
        self._params = params
        quantizer = GridQuantizer if params.metric.p < 4 / 3 else DotQuantizer
        self._quantizer: ScalarQuantizer = quantizer(rows, params)
        self._brute = FilteredScan(rows, params)

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        if request.radii is None and request.capacity > _MAX_K:
            return self._brute.find(queries, request)
        result, abandoned = self.find_by_codes(queries, request)
        if len(abandoned):
            result.fill(abandoned, self._brute.find(queries[abandoned], request.part(abandoned)))
        return result

    def find_by_codes(
        self, queries: NDArray[Any], request: SearchRequest, may_speculate: bool = True
    ) -> tuple[SearchResult, NDArray[np.intp]]:
        """Answer the queries for which the codes pay, and list the others."""
        result = SearchResult.empty(len(queries), request.capacity)
        row_codes = self._quantizer.row_codes
        abandoned, mispredicted = np.zeros((2, len(queries)), bool)
        panel_rows = row_codes.panels.shape[2]
        outcomes = Counter[bool]()
        speculative_bounds = Counter[bool]()
        scan_params = self._plan(
            request.capacity, may_speculate and len(queries) >= _MIN_SPECULATIVE_QUERIES
        )

        def search(block: slice) -> None:
            if outcomes[True] > 8 * outcomes[False]:  # The codes are of no use for such queries.
                abandoned[block] = True
                return
            targets = as_float64(queries[block])
            query_codes = self._quantizer.encode_queries(targets)
            collector = request.part(block).collector(len(targets))
            shortlist = Shortlist.empty(len(targets), collector.k, panel_rows)
            workspace = Workspace(
                Hits.empty(len(query_codes.thresholds), panel_rows),
                Pairs.empty(shortlist.rows.shape[1]),
                np.zeros(len(targets)),
                abandoned[block],
                mispredicted[block],
            )
            # Where near rows are stored together, the rows seen first say little of the others.
            is_misled = (
                speculative_bounds[True] > _MAX_MISPREDICTED_SHARE * speculative_bounds.total()
            )
            metric = self._params.metric
            own = scan_params._replace(may_speculate=False) if is_misled else scan_params
            scan(
                metric,
                row_codes,
                self._rows,
                own,
                query_codes,
                targets,
                collector,
                shortlist,
                workspace,
            )
            result.put(block, collector)
            outcomes.update(abandoned[block].tolist())
            speculative_bounds.update(mispredicted[block].tolist() * own.may_speculate)

        query_bytes = 14 * self._rows.shape[1] + 64 * request.capacity
        largest = min(_BLOCK_QUERIES, max(2 * TILE_QUERIES, _BLOCK_BYTES // query_bytes))
        smallest = max(TILE_QUERIES, _MIN_BLOCK_WORK // self._rows.size)
        n_jobs = self._params.n_jobs
        run_each(search, balanced_blocks(len(queries), smallest, largest, n_jobs), n_jobs)
        if len(again := np.flatnonzero(mispredicted & ~abandoned)):
            part, others = self.find_by_codes(
                queries[again], request.part(again), may_speculate=False
            )
            result.fill(again, part)
            abandoned[again[others]] = True
        return result, np.flatnonzero(abandoned)

    def _plan(self, capacity: int, may_speculate: bool) -> ScanParams:
        (n_rows, n_columns), metric = self._rows.shape, self._params.metric
        # Any p-norm bounds any other, within a power of the number of columns.
        gap = 1 / self._quantizer.norm - 1 / metric.p
        code_scale = self._quantizer.scaler.scale * n_columns ** max(gap, 0.0)
        log_looseness = abs(gap) * math.log(n_columns)
        norm_ratio = math.exp(log_looseness) * (1 + 2.0**-20) if log_looseness < 80 else math.inf
        measure = costs.measure_cycles(metric, n_columns)
        screen = costs.float_filter_cycles(n_columns)
        # Brute force itself measures about this many rows while its limit settles.
        settling = 64 + costs.expected_insertions(n_rows, capacity)
        return ScanParams(
            coprime_step(len(self._quantizer.row_codes.panels)),
            code_scale,
            norm_ratio,
            costs.full_bound_cycles(
                n_columns if len(self._quantizer.row_codes.packed_codes) else 0
            ),
            measure,
            initial_budget=2 * settling * measure + 0.02 * n_rows * screen,
            budget_per_row=0.7 * screen,
            may_speculate=may_speculate,
        )
