"""The vector-approximation file (VA-file): byte codes rule rows out, and the rest are measured."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from nearkin._utils.arrays import DenseRows, Positions
from nearkin.algorithms import costs
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    Step,
    as_float64,
    empty_pairs,
    run_query_blocks,
    run_steps,
)
from nearkin.algorithms.brute.filtered import FilteredScan
from nearkin.algorithms.brute.seeds import kept_panels
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.quantization.codes import TILE_QUERIES, ScalarQuantizer
from nearkin.algorithms.quantization.dot_codes import DotQuantizer
from nearkin.algorithms.quantization.grid_codes import GridQuantizer
from nearkin.algorithms.quantization.inner_product_codes import InnerProductQuantizer
from nearkin.algorithms.rows import coprime_step
from nearkin.algorithms.va_file.scan import (
    PAIR_BATCH,
    Hits,
    ScanParams,
    TileResults,
    Workspace,
    scan,
)
from nearkin.algorithms.va_file.shortlist import Shortlist
from nearkin.metrics.base import Metric, Queries, Rows
from nearkin.metrics.inner_product import InnerProductSpace
from nearkin.metrics.space import NormSpace, Space
from nearkin.simd.loads import kernel_rows, round_up

_MAX_BLOCK = 480  # The most queries in a block, in whole tiles; see the `dense` benchmark.
_BLOCK_BYTES = 1 << 23
# Codes of up to so many bytes stay in cache. They are scanned with seeds, for short runs of queries
# whose totals stay in cache too, in blocks that are large beside their Python. See `one_off`.
_MAX_SEEDED_BYTES = 1 << 21
_SEEDED_RUN, _MAX_SEEDED_BLOCK, _SEEDED_BLOCK_BYTES = 4 * TILE_QUERIES, 8192, 1 << 22
_MIN_BLOCK_WORK = 1 << 24  # In pairs times columns; less is not worth a thread.
# A wrong guess at a bound costs a second scan, which only a batch of so many results can afford.
_MIN_SPECULATIVE_RESULTS = 20_000
_MAX_MISPREDICTED_SHARE = 0.05  # If more guesses than this are wrong, the batch stops guessing.
_EXPECTED_WITHIN = 64  # Stands in for k in a search by radius.
_MAX_K = 2048  # Beyond this, keeping upper bounds in order costs more than it saves.


@dataclass
class _Outcomes:
    """What became of the queries of one call so far.

    That call's threads share it without a lock. A lost count only affects speed.
    """

    n_answered: int = 0
    n_abandoned: int = 0
    n_speculative: int = 0
    n_mispredicted: int = 0

    def record(self, workspace: Workspace, was_speculative: bool) -> None:
        n_queries = len(workspace.abandoned)
        n_abandoned = int(np.count_nonzero(workspace.abandoned))
        self.n_answered += n_queries - n_abandoned
        self.n_abandoned += n_abandoned
        if was_speculative:
            self.n_speculative += n_queries
            self.n_mispredicted += int(np.count_nonzero(workspace.mispredicted))

    def codes_are_useless(self) -> bool:
        return self.n_abandoned > 8 * self.n_answered

    def speculation_fails(self) -> bool:
        """Tell whether too many guessed bounds were wrong, as when near rows lie together."""
        return self.n_mispredicted > _MAX_MISPREDICTED_SHARE * self.n_speculative


def _quantizer(rows: Rows, params: BuildParams, may_project: bool) -> ScalarQuantizer:
    if params.metric.is_inner_product():
        return InnerProductQuantizer(rows, params, may_project)
    if params.metric.p < 4 / 3:
        return GridQuantizer(rows, params)
    return DotQuantizer(rows, params, may_project)


def _scan_params(quantizer: ScalarQuantizer, metric: Metric, n_columns: int) -> ScanParams:
    """Give the parameters of a scan, but for its initial budget, which depends on k."""
    # Any p-norm bounds any other, within a power of the number of columns.
    gap = 1 / quantizer.norm - 1 / metric.p
    log_ratio = abs(gap) * math.log(n_columns)
    has_pca = len(quantizer.row_codes.packed_codes) > 0
    scale = quantizer.scaler.scale ** (2 if metric.is_inner_product() else 1)
    return ScanParams(
        panel_step=coprime_step(len(quantizer.row_codes.panels)),
        code_scale=scale * n_columns ** max(gap, 0.0),
        norm_ratio=math.exp(log_ratio) * (1 + 2.0**-20) if log_ratio < 80 else math.inf,
        bound_cycles=costs.full_bound_cycles(n_columns if has_pca else 0),
        measure_cycles=costs.measure_cycles(metric, n_columns),
        initial_budget=0.0,
        budget_per_row=0.7 * costs.float_filter_cycles(n_columns),
        may_speculate=False,
    )


class VAFile(Algorithm):
    """Exact search by bounds from byte codes, and by brute force where they rule little out."""

    name = "va_file"

    @classmethod
    def supports(cls, space: Space) -> bool:
        return isinstance(space, NormSpace | InnerProductSpace)

    def __init__(self, rows: Rows, params: BuildParams, may_project: bool = True) -> None:
        super().__init__(rows, params)
        self.quantizer = _quantizer(rows, params, may_project)
        self._brute = FilteredScan(rows, params)
        self._scan_params = _scan_params(self.quantizer, params.metric, rows.shape[1])
        self.min_block = max(TILE_QUERIES, _MIN_BLOCK_WORK // rows.size)

    def find(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
        if request.radii is None and request.capacity > _MAX_K:
            return self._brute.find(queries, request)
        result, abandoned = self.find_by_codes(queries, request)
        if len(abandoned):
            result.fill(abandoned, self._brute.find(queries[abandoned], request.part(abandoned)))
        return result

    def find_by_codes(
        self, queries: DenseRows, request: SearchRequest, may_speculate: bool = True
    ) -> tuple[SearchResult, Positions]:
        """Answer the queries on which the codes rule enough rows out, and list the others."""
        abandoned, mispredicted = np.zeros((2, len(queries)), bool)
        outcomes = _Outcomes()
        budget = self._initial_budget(request.capacity)
        may_speculate = (
            may_speculate and len(queries) * request.capacity >= _MIN_SPECULATIVE_RESULTS
        )

        def search_block(block: Block, collector: Collector) -> None:
            if outcomes.codes_are_useless():
                abandoned[block] = True
                return
            speculates = may_speculate and not outcomes.speculation_fails()
            scan_params = self._scan_params._replace(
                initial_budget=budget, may_speculate=speculates
            )
            workspace, steps = self._steps(as_float64(queries[block]), scan_params, collector)
            run_steps(steps, len(collector.rows))
            abandoned[block] = workspace.abandoned
            mispredicted[block] = workspace.mispredicted
            outcomes.record(workspace, speculates)

        max_block = self._max_block(
            request.capacity if request.radii is None else 0, request.capacity
        )
        result = run_query_blocks(
            search_block, len(queries), request, self.min_block, max_block, self._params.n_jobs
        )
        retried = np.flatnonzero(mispredicted & ~abandoned)
        if len(retried):
            part, others = self.find_by_codes(
                queries[retried], request.part(retried), may_speculate=False
            )
            result.fill(retried, part)
            abandoned[retried[others]] = True
        return result, np.flatnonzero(abandoned)

    def _n_kept(self, k: int) -> int:
        """Give the number of panels in which a scan looks for seeds."""
        row_codes = self.quantizer.row_codes
        if len(row_codes.packed_codes) or row_codes.panels.nbytes > _MAX_SEEDED_BYTES:
            return 0
        return kept_panels(len(self._rows), k, row_codes.panels.shape[2])

    def _max_block(self, k: int, capacity: int) -> int:
        n_columns = self._rows.shape[1]
        if self._n_kept(k):
            size = min(_MAX_SEEDED_BLOCK, _SEEDED_BLOCK_BYTES // (9 * n_columns + 16 * k + 256))
        else:
            size = min(_MAX_BLOCK, _BLOCK_BYTES // (14 * n_columns + 64 * capacity))
        return max(2 * TILE_QUERIES, size)

    def _initial_budget(self, capacity: int) -> float:
        """Give the cycles that a query may spend at first; see the `weak_bounds` benchmark."""
        n_rows, n_columns = self._rows.shape
        # Brute force itself measures about this many rows while its worst distance shrinks.
        n_measured = 64 + costs.expected_insertions(n_rows, capacity or _EXPECTED_WITHIN)
        measuring = 2 * n_measured * self._scan_params.measure_cycles
        return measuring + 0.02 * n_rows * costs.float_filter_cycles(n_columns)

    def steps(self, queries: Queries, collector: Collector) -> list[Step]:
        scan_params = self._scan_params._replace(initial_budget=self._initial_budget(collector.k))
        if len(queries) < TILE_QUERIES:  # For so few, brute force measures nearly every row.
            scan_params = scan_params._replace(budget_per_row=scan_params.measure_cycles / 2)
        return self._steps(queries, scan_params, collector)[1]

    def _steps(
        self, queries: Queries, scan_params: ScanParams, collector: Collector
    ) -> tuple[Workspace, list[Step]]:
        """Prepare the scan for one block of queries; the workspace will say how each fared."""
        row_codes = self.quantizer.row_codes
        query_codes, steps = self.quantizer.encoding_steps(queries)
        panel_rows = row_codes.panels.shape[2]
        n_kept = self._n_kept(collector.k)
        n_slots = round_up(min(len(queries), _SEEDED_RUN) if n_kept else len(queries), TILE_QUERIES)
        # Wide rows are costly to measure, so more of them wait for the bound to shrink.
        n_rows, n_columns = self._rows.shape
        max_count = 3 * collector.k + 64 + min(n_columns // 4, n_rows // 32)
        workspace = Workspace(
            Hits.empty(n_slots, panel_rows),
            TileResults.empty(n_slots, n_kept, panel_rows),
            Shortlist.empty(n_slots, collector.k, max_count, panel_rows),
            empty_pairs(PAIR_BATCH + max_count + panel_rows),
            due=np.empty(n_slots, np.uint32),
            cycles_spent=np.empty(n_slots),
            abandoned=np.empty(len(queries), bool),
            mispredicted=np.empty(len(queries), bool),
        )
        structure = self._params.metric, row_codes, kernel_rows(self._rows), scan_params
        step = partial(scan, *structure, query_codes, queries, collector, workspace)
        return workspace, [*steps, step]
