"""The vector-approximation file (VA-file): byte codes rule rows out, and the rest are measured."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from nearkin._utils.arrays import DenseRows, Positions
from nearkin._utils.threads import cached_property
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
from nearkin.algorithms.quantization.codes import (
    EXCESS,
    TILE_QUERIES,
    BorrowedCodes,
    ScalarQuantizer,
    StoredCodes,
    read_only_codes,
)
from nearkin.algorithms.quantization.dot_codes import OFFSET, PANEL_ROWS, DotQuantizer
from nearkin.algorithms.quantization.grid_codes import GridQuantizer
from nearkin.algorithms.quantization.inner_product_codes import InnerProductQuantizer
from nearkin.algorithms.quantization.pca import MAX_PROJECTED_WIDTH
from nearkin.algorithms.quantization.scaler import COLUMN_MULTIPLE, restored_scaler, scaler_state
from nearkin.algorithms.query_runs import find_in_runs, suits_runs
from nearkin.algorithms.rows import are_bytes, coprime_step, pick_lazily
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
from nearkin.metrics.norms import SquaredEuclidean
from nearkin.metrics.space import Space
from nearkin.simd.byte_ops import DIFFERENCE_LANES
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.loads import aligned_zeros, kernel_rows, round_up
from nearkin.storage.objects import check_keys, checked_array
from nearkin.storage.stored_names import VA_FILE_KEYS

_MAX_BLOCK = 480  # The most queries in a block, in whole tiles; see the `dense` benchmark.
_BLOCK_BYTES = 1 << 23
# Codes of up to so many bytes stay in cache. They are scanned with seeds, for short runs of queries
# whose totals stay in cache too, in blocks that are large beside their Python. See `one_off`.
_MAX_SEEDED_BYTES = 1 << 21
_SEEDED_RUN, _MAX_SEEDED_BLOCK, _SEEDED_BLOCK_BYTES = 4 * TILE_QUERIES, 8192, 1 << 22
_MAX_RUN_ROWS = 4096  # On more rows, speculating saves more than `find_in_runs` does.
_MIN_BLOCK_WORK = 1 << 24  # In pairs times columns; less is not worth a thread.
# A wrong guess at a bound costs a second scan, which only a batch of so many results can afford.
_MIN_SPECULATIVE_RESULTS = 20_000
_MAX_MISPREDICTED_SHARE = 0.05  # If more guesses than this are wrong, the batch stops guessing.
_EXPECTED_WITHIN = 64  # Stands in for k in a search by radius.
_MAX_K = 2048  # Beyond this, keeping upper bounds in order costs more than it saves.
MIN_STORED_VALUES = 1 << 22  # Fewer are encoded again in milliseconds, so a file holds no codes.
_TILE_FORM = PANEL_ROWS, OFFSET, DIFFERENCE_LANES  # What the layout of the codes depends on.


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


def _quantizer(
    rows: Rows,
    params: BuildParams,
    may_project: bool,
    borrowed: BorrowedCodes | None = None,
    stored: StoredCodes | None = None,
) -> ScalarQuantizer:
    if params.metric.p < 4 / 3:
        return GridQuantizer(rows, params, borrowed, stored)
    kind = InnerProductQuantizer if params.metric.is_inner_product() else DotQuantizer
    return kind(rows, params, may_project, borrowed, stored)


def max_code_bytes(rows: Rows, may_project: bool) -> int:
    """Bound the memory that a VA-file holds."""
    n_rows, n_columns = rows.shape
    stats_bytes, panel_stats_bytes = 16, 12
    full = 0 if are_bytes(rows) else round_up(n_columns, CACHE_LINE) + panel_stats_bytes
    n_axes = min(n_columns, MAX_PROJECTED_WIDTH) if may_project else 0
    projected = n_axes + panel_stats_bytes * may_project
    return round_up(n_rows, PANEL_ROWS) * (stats_bytes + full + projected) + 12 * n_axes * n_columns


def _checked_state(state: dict[str, Any], rows: Rows, metric: Metric) -> StoredCodes | None:
    """Give a file's codes, or None if they are laid out for another CPU."""
    if state["tile_form"] != _TILE_FORM:
        return None
    axes = checked_array("VA-file", state["axes"], np.float64, None, None)
    if axes.size and (len(axes) < rows.shape[1] or (axes.shape[1] + 1) % COLUMN_MULTIPLE):
        raise ValueError("The stored VA-file does not fit the stored rows.")
    scaler = restored_scaler(state["scaler"], rows.shape[1], metric)
    return StoredCodes(scaler, axes[: rows.shape[1]], state["tables"])


def _scan_params(quantizer: ScalarQuantizer, metric: Metric, n_columns: int) -> ScanParams:
    """Give the parameters of a scan, but for its initial budget, which depends on k."""
    # Any p-norm bounds any other, within a power of the number of columns.
    gap = 1 / quantizer.norm - 1 / metric.p
    log_ratio = abs(gap) * math.log(n_columns)
    row_codes = quantizer.row_codes
    scale = quantizer.scaler.scale ** (2 if metric.is_inner_product() else 1)
    # Squares that overflow or underflow are ties, which no upper bound on a norm may break.
    may_tie = isinstance(metric, SquaredEuclidean) and not 2.0**-300 < scale < 2.0**300
    has_upper_bounds = log_ratio < 80 and not may_tie
    return ScanParams(
        panel_step=coprime_step(-(-len(row_codes.row_stats) // row_codes.panels.shape[2])),
        code_scale=scale * n_columns ** max(gap, 0.0),
        norm_ratio=math.exp(log_ratio) * (1 + 2.0**-20) if has_upper_bounds else math.inf,
        bound_cycles=costs.full_bound_cycles(n_columns if row_codes.is_projected() else 0),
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
        return space.has_scan_filter

    def __init__(
        self,
        rows: Rows,
        params: BuildParams,
        may_project: bool = True,
        borrowed: BorrowedCodes | None = None,
        state: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(rows, params)
        stored = None if state is None else _checked_state(state, rows, params.metric)
        may_project = may_project if state is None else bool(np.size(state["axes"]))
        self.quantizer = _quantizer(rows, params, may_project, borrowed, stored)
        self._is_projected = self.quantizer.row_codes.is_projected()
        self.max_bytes = 0 if borrowed else max_code_bytes(rows, self._is_projected)
        self._brute = FilteredScan(rows, params)
        self._scan_params = _scan_params(self.quantizer, params.metric, rows.shape[1])
        self.min_block = max(TILE_QUERIES, _MIN_BLOCK_WORK // rows.size)

    @classmethod
    def restored(cls, rows: Rows, params: BuildParams, state: dict[str, Any]) -> Self | None:
        """Undo `state`, or give None if that lacks the full-width codes that these rows need.

        Rows of bytes are their own codes. But once an index has been given other values too, its
        file holds all the rows as floats.
        """
        check_keys("VA-file", state, VA_FILE_KEYS)
        panels, _, packed_codes, _ = state["tables"]
        full_codes = packed_codes if np.size(state["axes"]) else panels
        return cls(rows, params, state=state) if len(full_codes) or are_bytes(rows) else None

    def state(self, kept: Positions | None = None) -> dict[str, Any] | None:
        if self._rows.size < MIN_STORED_VALUES:
            return None
        stored = self.quantizer.stored()
        if kept is not None:
            rows = pick_lazily(self._rows, kept)
            stored = _quantizer(rows, self._params, self._is_projected).stored()
        scaler = scaler_state(stored.scaler, self._rows.shape[1])
        return dict(
            zip(VA_FILE_KEYS, (_TILE_FORM, scaler, stored.axes, stored.tables), strict=True)
        )

    def find(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
        has_few_rows = len(self._rows) <= _MAX_RUN_ROWS and self._n_kept(request.capacity)
        if has_few_rows and suits_runs(self._rows.size, len(queries), request):
            n_jobs = self._params.n_jobs
            return find_in_runs(self.steps, self._find, self._rows, queries, request, n_jobs)
        return self._find(queries, request)

    def _find(self, queries: DenseRows, request: SearchRequest) -> SearchResult:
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

    @cached_property
    def _has_clamped_rows(self) -> bool:
        return bool(self.quantizer.row_codes.row_stats[:, EXCESS].any())

    def _skips_projection(self, n_queries: int, k: int) -> bool:
        """Tell whether k is so large that tiles of the full-width codes are the quicker filter."""
        if not self._is_projected or n_queries < TILE_QUERIES:
            return False
        metric, n_columns = self._params.metric, self._rows.shape[1]
        narrow, full = (
            costs.code_pair_cycles(metric, n_columns, width, k)
            for width in (4 * self.quantizer.row_codes.panels.shape[1], n_columns)
        )
        # Only the stored panels allow for the inner product of a clamped row.
        return full < narrow and not (metric.is_inner_product() and self._has_clamped_rows)

    def _n_kept(self, k: int) -> int:
        """Give the number of panels in which a scan looks for seeds."""
        row_codes = self.quantizer.row_codes
        code_bytes = row_codes.panels.nbytes + row_codes.packed_codes.nbytes
        if self._is_projected or code_bytes > _MAX_SEEDED_BYTES:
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
        _, depth, panel_rows = row_codes.panels.shape
        if self._skips_projection(len(queries), collector.k):
            depth, row_codes = -(-self._rows.shape[1] // 4), row_codes._replace(makes_panels=True)
            query_codes = query_codes._replace(
                panel_codes=query_codes.full_codes, panel_sums=query_codes.full_sums
            )
            scan_params = scan_params._replace(bound_cycles=costs.full_bound_cycles(0))
        if row_codes.makes_panels:
            panel = aligned_zeros((1, depth, panel_rows), row_codes.panels.dtype)
            stats = aligned_zeros((1, *row_codes.panel_stats.shape[1:]), np.float32)
            # These are marked read-only like stored ones, so that one kernel serves both.
            row_codes = read_only_codes(row_codes._replace(panels=panel, panel_stats=stats))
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
