"""A proximity graph, searched greedily on byte codes and re-ranked exactly.

A search scans a query's nearest IVF lists for entry points, and runs a beam search from them. Under
a small memory budget there are no edges, and it scans more lists instead.
"""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from nearkin._utils.arrays import CheckedRows, Int64s, Positions, read_only, stored_dtype
from nearkin._utils.background import Claim
from nearkin._utils.threads import balanced_blocks, blocks, map_each
from nearkin.algorithms import costs
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    Step,
    run_query_blocks,
    run_steps,
)
from nearkin.algorithms.batches import find_in_batches
from nearkin.algorithms.candidates import measuring_step
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.algorithms.graph import stored
from nearkin.algorithms.graph.beam import EXCLUDED, search_beams
from nearkin.algorithms.graph.insertion import BACK_EDGES, BATCH_NODES, INSERTION_EF, Insertions
from nearkin.algorithms.graph.ivf import MAX_SPAN
from nearkin.algorithms.graph.nodes import build_nodes
from nearkin.algorithms.graph.span_scan import scanning_step
from nearkin.algorithms.quantization.approx_codes import (
    OFFSET,
    ApproxCodeSet,
    SplitCodes,
    has_approx_codes,
)
from nearkin.algorithms.quantization.codes import BorrowedCodes
from nearkin.algorithms.quantization.rerank import finalists_step, leading_step
from nearkin.algorithms.quantization.residual_codes import ResidualCodes
from nearkin.algorithms.recall.tuned_search import ApproximateAlgorithm, ApproximateResult
from nearkin.algorithms.rows import like_rows
from nearkin.algorithms.va_file.algorithm import VAFile
from nearkin.metrics.base import Queries, Rows
from nearkin.metrics.space import Space
from nearkin.simd.compiler import kernel
from nearkin.simd.products import TILE_ROWS
from nearkin.simd.selection import NO_KEY, TAG_MASK, Keys, empty_keys

# Part of the model file format: these say what search a stored ef stands for. A row costs some
# twenty times less in a scanned list than at the end of an edge.
_EF_PER_LIST = 3
_MAX_NPROBE = 12
_MAX_COARSE_NPROBE = 4  # With coarse lists, the codes no longer fit in the cache.
_MAX_EXTRA_BEAM_SLOTS = 8  # The places in a beam beyond its ef.
_EF_PER_EXPANSION = 8
# With no edges, ef is the number of lists that are scanned. Each adds this many finalists.
_FINALISTS_PER_LIST = {4: 0.25, 2: 0.5, 1: 2.0}  # By the bits of the codes.

_MAX_VISITS_PER_EF = 1024  # A search stops once it has scored this many nodes for each unit of ef.
_ROWS_PER_EF = 200  # An exact search scans about so many rows in the time of one more ef.
_MIN_RAISED_EF = 128  # Up to this ef a search is cheap, however few the rows.
_MAX_TREE_COLUMNS = 31  # On so few columns, a tree may beat a scan of the codes in exact search.

# The fewest queries that are worth a thread, and the most that a block takes. See the `recall` and
# `graph_calls` benchmarks.
_MIN_BLOCK, _MAX_BLOCK = 32, 2560
_BLOCK_KEYS = 1 << 18
_ROUTED_VALUES = 1 << 18
_BATCH_VALUES = 1 << 25  # The more queries are sorted by list together, the warmer the cache.


@kernel
def _split_off(candidates: Int64s, n_built: int, inserted: Int64s, n_queries: int) -> None:
    """Move the positions of inserted rows to a table of their own, in which they count from 0."""
    for query in range(n_queries):
        for at in range(candidates.shape[1]):
            inserted[query, at] = NO_ROW
            if n_built <= candidates[query, at] < NO_ROW:
                inserted[query, at] = candidates[query, at] - n_built
                candidates[query, at] = NO_ROW


class Graph(ApproximateAlgorithm):
    """Approximate search on dense rows under Euclidean, cosine or Manhattan distance, or MIPS.

    `extended` gives a graph that shares this one's arrays, and writes only to their unused parts.
    It first claims those parts, so a graph can be extended only once, and any thread may search it.
    """

    name = "graph"
    parameter_limits: ClassVar = {"M": (8, 256), "ef": (1, 1 << 16)}
    max_ef = 2048
    min_block = 4

    @classmethod
    def supports(cls, space: Space) -> bool:
        return has_approx_codes(space)

    def __init__(
        self,
        rows: Rows,
        params: BuildParams,
        algorithm_params: Mapping[str, int],
        build_exact: Callable[[float], Algorithm],
        state: dict[str, Any] | None,
        max_bytes: float,
    ) -> None:
        super().__init__(rows, params, algorithm_params, build_exact, state, max_bytes)
        if state is None:
            self.nodes = nodes = build_nodes(rows, params, algorithm_params.get("M"), max_bytes)
        else:
            self.nodes = nodes = stored.restored(state, rows, params)
        layout, lists = nodes.layout, nodes.lists
        self.held_out = lists.positions[lists.held_out].astype(np.int64)
        self.max_raised_ef = max(_MIN_RAISED_EF, len(rows) // _ROWS_PER_EF)
        self._spans = self._capped(lists.spans())

        has_budget = math.isfinite(max_bytes)
        own_bytes = layout.n_bytes(rows.shape, params.metric)
        suits_codes = has_budget or rows.shape[1] > _MAX_TREE_COLUMNS
        self._shares_codes = layout.has_full_codes and suits_codes
        exact_state = state and state.get("exact")
        if self._shares_codes:
            self.exact = VAFile(rows, params, borrowed=self._full_codes())
        elif exact_state and (restored := VAFile.restored(rows, params, exact_state)):
            self.exact = restored
        elif suits_codes and not has_budget:  # The graph was built on rows of bytes.
            self.exact = VAFile(rows, params, may_project=False)
        else:
            self.exact = build_exact(max_bytes - own_bytes)
        self.max_bytes = own_bytes + self.exact.max_bytes

        # Under a budget, new rows go into segments of their own, which count their bytes.
        takes_rows = not (has_budget or params.metric.is_inner_product() or not layout.degree)
        self._n_insertable = len(rows) + len(rows) // 4 if takes_rows else 0
        self.inserted_rows = rows[:0]
        self._claim = Claim()
        if isinstance(nodes.codes, ApproxCodeSet):
            self._codes = nodes.codes
            self._start_insertions(rows, 0)

    def _start_insertions(self, like: Rows, capacity: int) -> None:
        self._insertions = Insertions.empty(like, self._codes, self.nodes.edges, capacity)
        self._edges = self._insertions.beside(self.nodes.edges)
        built, inserted = self._codes, self._insertions.codes.read_only()
        self._search_codes = SplitCodes(built.search_codes, inserted.search_codes)
        self._rerank_codes = SplitCodes(built.rerank_codes, inserted.rerank_codes)

    def _capped(self, spans: Int64s) -> Int64s:
        """Shorten huge lists, if edges lead to the rest of their nodes."""
        if self.nodes.layout.degree:
            np.minimum(spans[:, 1], spans[:, 0] + MAX_SPAN, out=spans[:, 1])
        return spans

    def _full_codes(self) -> BorrowedCodes:
        """Give the full-width codes, for exact search."""
        assert isinstance(self.nodes.codes, ApproxCodeSet)
        quantizer = self.nodes.geometry.quantizer
        packed_codes, row_stats = self.nodes.codes.rerank_codes
        offsets = np.full(self._rows.shape[1], OFFSET, np.int32)
        scaler = quantizer.grid or quantizer.scaler
        return BorrowedCodes(scaler, packed_codes, offsets, row_stats, self.nodes.lists.positions)

    def state(self, kept: Positions | None = None) -> dict[str, Any] | None:
        rows, params = self._rows, self._params
        nodes = self.nodes if kept is None else stored.with_rows(self.nodes, rows, kept, params)
        if nodes is None:
            return None
        exact = None if self._shares_codes else self.exact.state(kept)
        return stored.state_of(nodes, rows.shape[1]) | {"exact": exact}

    def extended(self, rows: Rows) -> "Graph | None":
        n_inserted = len(self.inserted_rows)
        fits_dtype = not n_inserted or np.can_cast(rows.dtype, self.inserted_rows.dtype)
        if len(rows) > self._n_insertable or not fits_dtype or not self._claim.take():
            return None
        graph = copy.copy(self)
        if not n_inserted:
            dtype = stored_dtype(np.result_type(rows, self._rows))
            graph._start_insertions(rows[:0].astype(dtype), self._n_insertable)
        for block in blocks(len(rows), BATCH_NODES):
            graph._insert(rows[block])
        graph._claim = Claim()
        return graph

    def _insert(self, rows: Rows) -> None:
        """Add a batch of rows to a graph that nobody else has seen yet."""
        start, insertions = len(self.inserted_rows), self._insertions
        codes, probes, steps = self._routing_steps(like_rows(rows, self._rows), INSERTION_EF)
        found = empty_keys(len(rows), self._n_candidates(0, INSERTION_EF))
        n_scored = np.empty(len(rows), np.int64)
        steps += self._candidate_steps(codes, probes, INSERTION_EF, found, n_scored)
        run_steps(steps, len(rows))
        insertions.insert(self._codes.search_codes, start, codes, self.nodes.centroids.width, found)
        insertions.rows[start : start + len(rows)] = rows
        self.inserted_rows = read_only(insertions.rows[: start + len(rows)])
        self._n_insertable -= len(rows)

    def min_ef(self, k: int) -> int:
        return 1 + k // 2 if self.nodes.layout.degree else 1 + k // 16

    def _n_probes(self, ef: int) -> int:
        """Give the number of lists that a search scans."""
        centroids = self.nodes.centroids
        if not self.nodes.layout.degree:
            return min(ef, centroids.count)
        most = _MAX_COARSE_NPROBE if len(centroids.coarse_starts) else _MAX_NPROBE
        return min(1 + ef // _EF_PER_LIST, most)

    def _n_candidates(self, k: int, ef: int) -> int:
        """Give the number of nodes that a search keeps."""
        layout = self.nodes.layout
        if layout.degree:
            return max(k + ef // 2, ef + min(ef // 2, _MAX_EXTRA_BEAM_SLOTS))
        return k + math.ceil((k + ef) * _FINALISTS_PER_LIST[layout.bits])

    def steps(self, queries: Queries, collector: Collector, ef: int) -> list[Step]:
        codes, probes, steps = self._routing_steps(queries, ef)
        n_scored = np.empty(len(queries), np.int64)
        return steps + self._search_steps(queries, None, codes, probes, ef, collector, n_scored)

    def search(
        self, queries: CheckedRows, request: SearchRequest, ef: int, exclude_held_out: bool = False
    ) -> ApproximateResult:
        batch_cycles = []

        def find_batch(batch: CheckedRows, request: SearchRequest) -> SearchResult:
            result, cycles = self._search_batch(
                like_rows(batch, self._rows), request, ef, exclude_held_out
            )
            batch_cycles.append(len(batch) * cycles)
            return result

        size = max(_MAX_BLOCK, _BATCH_VALUES // (queries.shape[1] + 8 * self._n_probes(ef)))
        result = find_in_batches(find_batch, queries, request, size)
        return ApproximateResult(result, sum(batch_cycles) / len(queries))

    def _search_batch(
        self, queries: Rows, request: SearchRequest, ef: int, exclude_held_out: bool
    ) -> ApproximateResult:
        k = request.capacity
        query_codes, probes = self._route(queries, ef)
        scored_counts = []

        def search_block(block: Block, collector: Collector) -> None:
            positions = None if isinstance(block, slice) else block  # A slice is the whole batch.
            codes = query_codes if positions is None else query_codes.take(positions)
            n_scored = np.zeros(len(collector.rows), np.int64)
            steps = self._search_steps(
                queries, positions, codes, probes[block], ef, collector, n_scored, exclude_held_out
            )
            run_steps(steps, len(n_scored))
            scored_counts.append(int(n_scored.sum()))

        def order_by_list(slices: list[slice]) -> Positions:
            return np.argsort(probes[:, 0] & TAG_MASK, kind="stable")

        max_block = max(_MIN_BLOCK, min(_MAX_BLOCK, _BLOCK_KEYS // self._n_candidates(k, ef)))
        result = run_query_blocks(
            search_block,
            len(queries),
            request,
            _MIN_BLOCK,
            max_block,
            self._params.n_jobs,
            order_by_list,
        )
        cycles = self._count_cycles(probes[:, : self._n_probes(ef)], sum(scored_counts), k, ef)
        return ApproximateResult(result, cycles)

    def _routing_steps(self, queries: Rows, ef: int) -> tuple[ApproxCodeSet, Keys, list[Step]]:
        """Give buffers for queries' codes and nearest IVF lists, and the steps that fill them."""
        codes, steps = self.nodes.geometry.query_steps(queries)
        n_probes = self._n_probes(ef)
        probes = empty_keys(len(queries), n_probes)
        steps += self.nodes.centroids.routing_steps(codes.routing_codes, probes, n_probes)
        return codes, probes, steps

    def _route(self, queries: Rows, ef: int) -> tuple[ApproxCodeSet, Keys]:
        """Run the routing steps on all threads."""

        def route(block: slice) -> tuple[ApproxCodeSet, Keys]:
            codes, probes, steps = self._routing_steps(queries[block], ef)
            run_steps(steps, len(probes))
            return codes, probes

        n_jobs = self._params.n_jobs
        max_block = max(TILE_ROWS, _ROUTED_VALUES // queries.shape[1])
        slices = balanced_blocks(len(queries), _MIN_BLOCK, max_block, n_jobs)
        if len(slices) == 1:
            return route(slices[0])
        codes, probes = zip(*map_each(route, slices, n_jobs), strict=True)
        return ApproxCodeSet.concatenate(codes), np.concatenate(probes)

    def _search_steps(
        self,
        queries: Rows,
        positions: Positions | None,
        codes: ApproxCodeSet,
        probes: Keys,
        ef: int,
        collector: Collector,
        n_scored: Int64s,
        exclude_held_out: bool = False,
    ) -> list[Step]:
        """Find the candidates, re-rank them, and measure the finalists."""
        layout, node_positions = self.nodes.layout, self.nodes.lists.positions
        n_candidates = self._n_candidates(collector.k, ef)
        keys = empty_keys(len(probes), n_candidates)
        steps = self._candidate_steps(codes, probes, ef, keys, n_scored, exclude_held_out)
        if layout.has_full_codes:
            finalists, rerank = finalists_step(
                self._rerank_codes, codes, keys, node_positions, collector, queries.shape[1]
            )
        else:
            count = None if layout.degree else n_candidates
            finalists, rerank = leading_step(keys, node_positions, collector, count)
        measure = partial(measuring_step, self._params.metric, query_positions=positions)
        steps.append(rerank)
        if len(self.inserted_rows):
            n_built, inserted = len(self._rows), np.empty_like(finalists)
            own = collector._replace(id_map=collector.id_map[n_built:])
            steps.append(partial(_split_off, finalists, n_built, inserted))
            steps.append(measure(self.inserted_rows, queries, inserted, own))
        return [*steps, measure(self._rows, queries, finalists, collector)]

    def _candidate_steps(
        self,
        codes: ApproxCodeSet,
        probes: Keys,
        ef: int,
        beams: Keys,
        n_scored: Int64s,
        exclude_held_out: bool = False,
    ) -> list[Step]:
        """Fill the beams from the probed lists, and then by a search along any edges."""
        nodes, n_probes = self.nodes, self._n_probes(ef)
        spans = self._capped(nodes.lists.spans(False)) if exclude_held_out else self._spans
        scan = partial(scanning_step, width=nodes.centroids.width, spans=spans, probes=probes)
        scan = partial(scan, n_probes=n_probes, query_codes=codes.routing_codes, keys=beams)
        if isinstance(nodes.codes, ResidualCodes):
            return [scan(nodes.codes)]
        n_nodes = len(self._rows) + len(self.inserted_rows)
        visited = np.zeros(max(n_nodes, len(self._edges.back)), np.uint8)
        visited[n_nodes:] = EXCLUDED  # A later graph may have linked these nodes in.
        if exclude_held_out:
            visited[nodes.lists.held_out] = EXCLUDED
        # If the lists were scanned on the codes of the search, their nodes need no second score.
        scans_are_final = self._codes.search_codes is self._codes.routing_codes
        degree, width = nodes.layout.degree + BACK_EDGES, max(1, ef // _EF_PER_EXPANSION)
        expand = partial(
            search_beams,
            self._search_codes,
            self._edges,
            codes.search_codes,
            spans,
            probes,
            n_probes if scans_are_final else 0,
            ef,
            width,
            visited,
            np.empty(
                min(n_nodes, _MAX_VISITS_PER_EF * (ef + beams.shape[1])) + degree + 1, np.int32
            ),
            np.empty(width * degree + beams.shape[1], np.int64),
            beams,
            n_scored,
        )
        return [scan(self._codes.routing_codes), expand]

    def _count_cycles(self, probes: Keys, total_scored: int, k: int, ef: int) -> float:
        """Give the cycles of the average query of a batch, by the cost model."""
        nodes = self.nodes
        in_lists = np.diff(self._spans)[probes[probes != NO_KEY] & TAG_MASK].sum()
        codes = self._codes.search_codes if nodes.layout.degree else nodes.centroids.codes
        return costs.graph_cycles(
            self._params.metric,
            code_bytes=codes.packed_codes.strides[0],
            n_columns=self._rows.shape[1],
            n_scanned=nodes.centroids.n_scanned(probes.shape[1]) + in_lists / len(probes),
            n_scored=total_scored / len(probes),
            k=k if nodes.layout.has_full_codes else self._n_candidates(k, ef),
        )
