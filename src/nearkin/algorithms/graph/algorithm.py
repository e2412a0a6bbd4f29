"""A proximity graph, searched greedily on byte codes and re-ranked exactly.

A search scans a query's nearest IVF lists for entry points, and runs a beam search from them.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nearkin._utils.arrays import Positions
from nearkin._utils.threads import balanced_blocks, map_each
from nearkin.algorithms import costs
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    run_query_blocks,
)
from nearkin.algorithms.batches import find_in_batches
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.graph.beam import search_beams
from nearkin.algorithms.graph.build import build_edges, partition_rows
from nearkin.algorithms.graph.ivf import (
    MAX_SPAN,
    Centroids,
    CodePanels,
    Int64s,
    scan_probed_spans,
    scan_spans,
)
from nearkin.algorithms.graph.pruning import Edges
from nearkin.algorithms.quantization.approx_codes import (
    ApproxCodeSet,
    ApproxQuantizer,
    has_approx_codes,
)
from nearkin.algorithms.quantization.rerank import select_finalists
from nearkin.algorithms.recall.approximate import ApproximateAlgorithm, ApproximateResult
from nearkin.algorithms.rows import like_rows
from nearkin.metrics.base import Rows
from nearkin.metrics.space import Space
from nearkin.simd.products import TILE_ROWS
from nearkin.simd.ranking import TAG_MASK, Keys, empty_keys
from nearkin.storage.format_v1 import GRAPH_KEYS
from nearkin.storage.objects import check_keys

_DEGREE = 32
# Part of the model file format: these say what search a stored ef stands for. A row costs some
# twenty times less in a scanned list than at the end of an edge.
_EF_PER_LIST = 3
_MAX_NPROBE = 12

_MIN_BLOCK, _MAX_BLOCK = 32, 2560
_BLOCK_KEYS = 1 << 18
_ROUTED_VALUES = 1 << 18
_BATCH_VALUES = 1 << 25  # The more queries are sorted by list together, the warmer the cache.


class GraphArrays(NamedTuple):
    """What a model file holds of a graph."""

    positions: Int64s  # Of each node's row.
    starts: Int64s  # The first node of each IVF list, and of the held-out nodes, which come last.
    edges: Edges


def _checked_graph(state: dict[str, Any], n_rows: int) -> GraphArrays:
    check_keys("graph", state, GRAPH_KEYS)
    positions = np.array(state["positions"], np.int64)
    starts = np.array(state["starts"], np.int64)
    edges = np.array(state["edges"], np.int32, order="C")
    if not (
        np.array_equal(np.sort(positions), np.arange(n_rows))
        and starts.ndim == 1
        and len(starts) > 1
        and starts[0] == 0
        and (starts[1:] > starts[:-1]).all()
        and starts[-1] < n_rows
        and edges.ndim == 2
        and len(edges) == n_rows
        and 0 <= edges.min() <= edges.max() < n_rows
    ):
        raise ValueError("The stored graph does not fit the stored rows.")
    return GraphArrays(positions, starts, edges)


class Graph(ApproximateAlgorithm):
    """Approximate search on dense rows under Euclidean, cosine or Manhattan distance."""

    name = "graph"
    parameter_limits: ClassVar = {"M": (8, 256), "ef": (1, 1 << 16)}
    max_ef = 2048

    @classmethod
    def supports(cls, space: Space) -> bool:
        return has_approx_codes(space)

    def __init__(
        self,
        rows: Rows,
        params: BuildParams,
        algorithm_params: Mapping[str, int],
        exact: Algorithm,
        state: dict[str, Any] | None,
    ) -> None:
        super().__init__(rows, params, algorithm_params, exact, state)
        self._quantizer = ApproxQuantizer(rows, params)
        width = self._quantizer.routing_width
        codes = self._quantizer.encode_all(rows)
        if state is None:
            partition = partition_rows(codes.routing_codes, width, params)
            codes = codes.take(partition.positions)
            edges = build_edges(codes, partition, algorithm_params.get("M", _DEGREE), params.n_jobs)
            self._graph = GraphArrays(partition.positions, partition.starts, edges)
        else:
            self._graph = _checked_graph(state, len(rows))
            codes = codes.take(self._graph.positions)
        positions, starts, _ = self._graph
        self.held_out = positions[starts[-1] :]
        self._node_codes = codes
        self._centroids = Centroids(codes.routing_codes, width, np.arange(len(rows)), starts)
        self._panels = CodePanels.of(codes.routing_codes)
        self._spans = np.column_stack([starts[:-1], np.minimum(starts[1:], starts[:-1] + MAX_SPAN)])

    def state(self) -> dict[str, Any]:
        """Give the nodes' order and edges; the codes are made again from the rows."""
        positions, starts, edges = self._graph
        return {"positions": positions, "starts": starts, "edges": edges}

    def min_ef(self, k: int) -> int:
        return 1 + k // 2

    def search(
        self, queries: Any, k: int, ef: int, exclude_held_out: bool = False
    ) -> ApproximateResult:
        batch_cycles = []

        def find_batch(batch: Any, request: SearchRequest) -> SearchResult:
            result, cycles = self._search_batch(
                like_rows(batch, self._rows), k, ef, exclude_held_out
            )
            batch_cycles.append(len(batch) * cycles)
            return result

        size = max(_MAX_BLOCK, _BATCH_VALUES // queries.shape[1])
        result = find_in_batches(find_batch, queries, SearchRequest(k), size)
        return ApproximateResult(result, sum(batch_cycles) / len(queries))

    def _search_batch(
        self, queries: Rows, k: int, ef: int, exclude_held_out: bool
    ) -> ApproximateResult:
        beam_size = max(k, ef) + ef // 2
        query_codes, probed_lists = self._route(queries, min(1 + ef // _EF_PER_LIST, _MAX_NPROBE))
        scored_counts = []

        def search_block(block: Block, collector: Collector) -> None:
            positions = None if isinstance(block, slice) else block  # A slice is the whole batch.
            codes = query_codes if positions is None else query_codes.take(positions)
            beams = self._find_entry_points(codes, probed_lists[block], beam_size, exclude_held_out)
            scored_counts.append(
                self._expand(codes, probed_lists[block], beams, ef, exclude_held_out)
            )
            finalists = select_finalists(self._node_codes, codes, beams, self._graph.positions, k)
            measure_candidates(
                self._params.metric, self._rows, queries, finalists, collector, positions
            )

        def order_by_list(slices: list[slice]) -> Positions:
            return np.argsort(probed_lists[:, 0], kind="stable")

        max_block = max(_MIN_BLOCK, min(_MAX_BLOCK, _BLOCK_KEYS // beam_size))
        result = run_query_blocks(
            search_block,
            len(queries),
            SearchRequest(k),
            _MIN_BLOCK,
            max_block,
            self._params.n_jobs,
            order_by_list,
        )
        return ApproximateResult(result, self._count_cycles(probed_lists, sum(scored_counts), k))

    def _route(self, queries: Rows, nprobe: int) -> tuple[ApproxCodeSet, Int64s]:
        """Encode queries, and find the `nprobe` nearest IVF lists of each."""

        def route(block: slice) -> tuple[ApproxCodeSet, Int64s]:
            codes = self._quantizer.encode(queries[block])
            return codes, self._centroids.nearest(codes.routing_codes, nprobe) & TAG_MASK

        n_jobs = self._params.n_jobs
        max_block = max(TILE_ROWS, _ROUTED_VALUES // queries.shape[1])
        slices = balanced_blocks(len(queries), _MIN_BLOCK, max_block, n_jobs)
        if len(slices) == 1:
            return route(slices[0])
        codes, probed_lists = zip(*map_each(route, slices, n_jobs), strict=True)
        return ApproxCodeSet.concatenate(codes), np.concatenate(probed_lists)

    def _find_entry_points(
        self,
        query_codes: ApproxCodeSet,
        probed_lists: Int64s,
        beam_size: int,
        exclude_held_out: bool,
    ) -> Keys:
        """Start each query's beam with the best nodes of the lists that it probes."""
        n_queries = len(probed_lists)
        codes = query_codes.routing_codes
        beams = empty_keys(n_queries, beam_size)
        scan_probed_spans(self._panels, self._spans, probed_lists, codes, beams)
        if not exclude_held_out:  # Few edges lead to the held-out nodes, so they are scanned too.
            held_out_span = np.array([[self._graph.starts[-1], len(self._rows), 0, n_queries]])
            scan_spans(self._panels, held_out_span, codes, np.arange(n_queries), beams)
        return beams

    def _expand(
        self,
        query_codes: ApproxCodeSet,
        probed_lists: Int64s,
        beams: Keys,
        ef: int,
        exclude_held_out: bool,
    ) -> int:
        """Run the beam search in place, and count the nodes that it scored."""
        _, starts, edges = self._graph
        node_codes = self._node_codes
        # If the lists were scanned on the codes of the search, their nodes need no second score.
        scans_are_final = node_codes.search_codes is node_codes.routing_codes
        scored_spans = probed_lists if scans_are_final else np.empty((len(beams), 0), np.int64)
        visited = np.zeros(len(edges), np.uint8)
        visited[starts[-1] :] = exclude_held_out or scans_are_final
        visited_nodes = np.empty(len(edges) + 1, np.int32)
        passed = np.empty(edges.shape[1] + beams.shape[1], np.int64)
        return search_beams(
            node_codes.search_codes,
            edges,
            query_codes.search_codes,
            self._spans,
            scored_spans,
            ef,
            visited,
            visited_nodes,
            passed,
            beams,
        )

    def _count_cycles(self, probed_lists: Int64s, total_scored: int, k: int) -> float:
        """Cost the average query of a batch."""
        n_queries = len(probed_lists)
        in_lists = np.diff(self._spans[probed_lists]).sum() / n_queries
        return costs.graph_cycles(
            self._params.metric,
            code_bytes=self._node_codes.search_codes.packed_codes.strides[0],
            n_columns=self._rows.shape[1],
            n_scanned=self._centroids.count + len(self.held_out) + in_lists,
            n_scored=total_scored / n_queries,
            k=k,
        )
