"""A proximity graph, searched greedily on byte codes and re-ranked exactly.

A search scans a query's nearest IVF lists for entry points, and runs a beam search from them.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nearkin._utils.arrays import CheckedRows, Positions, read_only, stored_dtype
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
from nearkin.algorithms.graph.beam import EXCLUDED, search_beams
from nearkin.algorithms.graph.build import build_edges, partition_rows
from nearkin.algorithms.graph.geometry import Geometry, InnerProductGeometry
from nearkin.algorithms.graph.insertion import BACK_EDGES, BATCH_NODES, INSERTION_EF, link_nodes
from nearkin.algorithms.graph.ivf import MAX_SPAN, Centroids
from nearkin.algorithms.graph.pruning import Edges
from nearkin.algorithms.graph.span_scan import CodePanels, Int64s, scanning_step
from nearkin.algorithms.quantization.approx_codes import (
    ApproxCodeSet,
    ApproxQuantizer,
    has_approx_codes,
)
from nearkin.algorithms.quantization.codes import slice_codes, take_codes
from nearkin.algorithms.quantization.rerank import finalists_step
from nearkin.algorithms.recall.tuned_search import ApproximateAlgorithm, ApproximateResult
from nearkin.algorithms.rows import like_rows
from nearkin.metrics.base import Queries, Rows
from nearkin.metrics.space import Space
from nearkin.simd.compiler import kernel
from nearkin.simd.loads import aligned_zeros
from nearkin.simd.products import TILE_ROWS
from nearkin.simd.selection import NO_KEY, TAG_MASK, Keys, empty_keys
from nearkin.storage.objects import check_keys
from nearkin.storage.stored_names import GRAPH_KEYS

_BLOCK_NODES = 8192
_NO_EDGES = np.zeros((0, 0), np.int32)

_DEGREE = 32
# Part of the model file format: these say what search a stored ef stands for. A row costs some
# twenty times less in a scanned list than at the end of an edge.
_EF_PER_LIST = 3
_MAX_NPROBE = 12

_ROWS_PER_EF = 200  # An exact search scans about so many rows in the time of one more ef.
_MIN_RAISED_EF = 128  # Up to this ef a search is cheap, however few the rows.

# The fewest queries that are worth a thread, and the most that a block takes. See the `recall` and
# `graph_calls` benchmarks.
_MIN_BLOCK, _MAX_BLOCK = 32, 2560
_BLOCK_KEYS = 1 << 18
_ROUTED_VALUES = 1 << 18
_BATCH_VALUES = 1 << 25  # The more queries are sorted by list together, the warmer the cache.


class GraphArrays(NamedTuple):
    """What a model file holds of a graph."""

    positions: Int64s  # Of each node's row.
    starts: Int64s  # The first node of each IVF list, and of the held-out nodes, which come last.
    edges: Edges


def checked_graph(state: dict[str, Any], n_rows: int) -> GraphArrays:
    """Check a stored graph."""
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


def _reordered(
    positions: Int64s, edges: Edges, order: Int64s, n_spare: int = 0
) -> tuple[Int64s, Edges]:
    """Give the node ``order[i]`` the number i, and leave space for the edges of `n_spare` more."""
    numbers = np.empty(len(order), np.int32)
    numbers[order] = np.arange(len(order))
    new_edges = aligned_zeros((len(order) + n_spare, edges.shape[1]), np.int32)
    for block in blocks(len(order), _BLOCK_NODES):
        new_edges[block] = numbers[edges[order[block]]]
    return positions[order], new_edges


class Nodes(NamedTuple):
    """A graph's nodes in the order that a search uses.

    In the build and in a model file, the held-out nodes come last. Here each one is at the end of
    the IVF list nearest to it, so that scans of that list find it.
    """

    positions: Int64s
    starts: Int64s
    edges: Edges
    held_out: Int64s  # In their stored order.

    @classmethod
    def of(cls, graph: GraphArrays, held_out_lists: Int64s, n_spare: int) -> tuple["Nodes", Int64s]:
        """Move the held-out nodes into their lists. Also give each node's stored number."""
        sizes = np.diff(graph.starts)
        lists = np.append(np.repeat(np.arange(len(sizes)), sizes), held_out_lists)
        order = np.argsort(lists, kind="stable")
        positions, edges = _reordered(graph.positions, graph.edges, order, n_spare)
        starts = np.append(0, np.cumsum(np.bincount(lists)))
        return cls(positions, starts, edges, np.argsort(order)[graph.starts[-1] :]), order

    def stored(self) -> GraphArrays:
        """Undo `of`."""
        listed = np.delete(np.arange(len(self.positions)), self.held_out)
        positions, edges = _reordered(self.positions, self.edges, np.append(listed, self.held_out))
        return GraphArrays(positions, np.searchsorted(listed, self.starts), edges)


class _Inserted(NamedTuple):
    """The arrays that a graph needs only once rows are inserted, at their full capacity."""

    rows: Rows
    back_edges: Edges
    positions: Int64s  # Of every node's row. An inserted node's number is also its position.


@kernel
def _split_off(candidates: Int64s, n_built: int, inserted: Int64s, n_queries: int) -> None:
    """Move the positions of inserted rows to a table of their own, in which they count from 0."""
    for query in range(n_queries):
        for at in range(candidates.shape[1]):
            inserted[query, at] = NO_ROW
            if n_built <= candidates[query, at] < NO_ROW:
                inserted[query, at] = candidates[query, at] - n_built
                candidates[query, at] = NO_ROW


def _n_probes(ef: int) -> int:
    return min(1 + ef // _EF_PER_LIST, _MAX_NPROBE)


def _beam_size(k: int, ef: int) -> int:
    return max(k, ef) + ef // 2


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
        exact: Algorithm,
        state: dict[str, Any] | None,
    ) -> None:
        super().__init__(rows, params, algorithm_params, exact, state)
        quantizer = ApproxQuantizer(rows, params)
        width = quantizer.routing_width
        codes = quantizer.encode_all(rows)
        kind = InnerProductGeometry if params.metric.is_inner_product() else Geometry
        self._geometry = geometry = kind(quantizer, codes)
        if state is None:
            partition = partition_rows(geometry.for_lists(codes).routing_codes, width, params)
            codes = codes.take(partition.positions)
            degree = algorithm_params.get("M", _DEGREE)
            edges = build_edges(geometry.for_edges(codes), partition, degree, params.n_jobs)
            graph = GraphArrays(partition.positions, partition.starts, edges)
        else:
            graph = checked_graph(state, len(rows))
            codes = codes.take(graph.positions)
        self.held_out = graph.positions[graph.starts[-1] :].copy()
        self.max_raised_ef = max(_MIN_RAISED_EF, len(rows) // _ROWS_PER_EF)

        list_codes = geometry.for_lists(codes).routing_codes
        self._centroids = Centroids(list_codes, width, np.arange(len(rows)), graph.starts)
        held_out_codes = take_codes(list_codes, np.arange(graph.starts[-1], len(rows)))
        lists = self._centroids.nearest(held_out_codes, 1)[:, 0] & TAG_MASK
        self._centroids.rescore(geometry.for_search)
        # Space that is never written takes no memory.
        self._n_spare = len(rows) + len(rows) // 4 if kind is Geometry else 0
        self._nodes, order = Nodes.of(graph, lists, self._n_spare)
        codes = codes.take(order, self._n_spare)
        self._node_codes = codes = ApproxCodeSet(list(map(geometry.for_search, codes.parts)))
        self._panels = CodePanels.of(slice_codes(codes.routing_codes, slice(len(rows))))
        self.inserted_rows = rows[:0]
        self._inserted = _Inserted(self.inserted_rows, _NO_EDGES, self._nodes.positions)
        self._claim = Claim()
        starts = self._nodes.starts
        self._spans = np.column_stack([starts[:-1], np.minimum(starts[1:], starts[:-1] + MAX_SPAN)])

    def state(self) -> dict[str, Any]:
        """Give the nodes' order and edges; the codes are made again from the rows."""
        return self._nodes.stored()._asdict()

    def extended(self, rows: Rows) -> "Graph | None":
        n_built, n_inserted = len(self._rows), len(self.inserted_rows)
        is_held = not n_inserted or np.can_cast(rows.dtype, self.inserted_rows.dtype)
        if len(rows) > self._n_spare or not is_held or not self._claim.take():
            return None
        graph = copy.copy(self)
        if not n_inserted:
            n_nodes = n_built + self._n_spare
            dtype = stored_dtype(np.result_type(rows, self._rows))
            graph._inserted = _Inserted(
                aligned_zeros((self._n_spare, rows.shape[1]), dtype),
                aligned_zeros((n_nodes, BACK_EDGES), np.int32),
                np.append(self._nodes.positions, np.arange(n_built, n_nodes)),
            )
        for block in blocks(len(rows), BATCH_NODES):
            graph._insert(rows[block])
        graph._claim = Claim()
        return graph

    def _insert(self, rows: Rows) -> None:
        """Add a batch of rows to a graph that nobody else has seen yet."""
        start = len(self.inserted_rows)
        new = slice(len(self._rows) + start, len(self._rows) + start + len(rows))
        codes, probes, steps = self._routing_steps(like_rows(rows, self._rows), INSERTION_EF)
        found = empty_keys(len(rows), _beam_size(0, INSERTION_EF))
        n_scored = np.empty(len(rows), np.int64)
        steps += self._beam_steps(codes, probes, INSERTION_EF, found, n_scored)
        run_steps(steps, len(rows))
        for whole, part in zip(self._node_codes.parts, codes.parts, strict=True):
            whole.packed_codes[new], whole.row_stats[new] = part
        link_nodes(self._node_codes, self._nodes.edges, self._inserted.back_edges, new, found)
        self._inserted.rows[start : start + len(rows)] = rows
        self.inserted_rows = read_only(self._inserted.rows[: start + len(rows)])
        self._n_spare -= len(rows)

    def min_ef(self, k: int) -> int:
        return 1 + k // 2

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

        size = max(_MAX_BLOCK, _BATCH_VALUES // queries.shape[1])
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
            n_scored = np.empty(len(collector.rows), np.int64)
            steps = self._search_steps(
                queries, positions, codes, probes[block], ef, collector, n_scored, exclude_held_out
            )
            run_steps(steps, len(n_scored))
            scored_counts.append(int(n_scored.sum()))

        def order_by_list(slices: list[slice]) -> Positions:
            return np.argsort(probes[:, 0] & TAG_MASK, kind="stable")

        max_block = max(_MIN_BLOCK, min(_MAX_BLOCK, _BLOCK_KEYS // _beam_size(k, ef)))
        result = run_query_blocks(
            search_block,
            len(queries),
            request,
            _MIN_BLOCK,
            max_block,
            self._params.n_jobs,
            order_by_list,
        )
        cycles = self._count_cycles(probes[:, : _n_probes(ef)], sum(scored_counts), k)
        return ApproximateResult(result, cycles)

    def _routing_steps(self, queries: Rows, ef: int) -> tuple[ApproxCodeSet, Keys, list[Step]]:
        """Give buffers for queries' codes and nearest IVF lists, and the steps that fill them."""
        codes, steps = self._geometry.query_steps(queries)
        probes = empty_keys(len(queries), _n_probes(ef))
        return codes, probes, [*steps, self._centroids.routing_step(codes.routing_codes, probes)]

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
        """Search the graph, re-rank the beam, and measure the finalists."""
        beams = empty_keys(len(probes), _beam_size(collector.k, ef))
        steps = self._beam_steps(codes, probes, ef, beams, n_scored, exclude_held_out)
        finalists, rerank = finalists_step(
            self._node_codes, codes, beams, self._inserted.positions, collector
        )
        measure = partial(measuring_step, self._params.metric, query_positions=positions)
        steps.append(rerank)
        if len(self.inserted_rows):
            n_built, inserted = len(self._rows), np.empty_like(finalists)
            own = collector._replace(id_map=collector.id_map[n_built:])
            steps.append(partial(_split_off, finalists, n_built, inserted))
            steps.append(measure(self.inserted_rows, queries, inserted, own))
        return [*steps, measure(self._rows, queries, finalists, collector)]

    def _beam_steps(
        self,
        codes: ApproxCodeSet,
        probes: Keys,
        ef: int,
        beams: Keys,
        n_scored: Int64s,
        exclude_held_out: bool = False,
    ) -> list[Step]:
        """Scan the probed lists, and fill the beams by a search from their best nodes."""
        nodes, node_codes, panels = self._nodes, self._node_codes, self._panels
        back_edges = self._inserted.back_edges if len(self.inserted_rows) else _NO_EDGES
        n_nodes = len(self._rows) + len(self.inserted_rows)
        visited = np.zeros(max(n_nodes, len(back_edges)), np.uint8)
        visited[n_nodes:] = EXCLUDED  # A later graph may have linked these nodes in.
        if exclude_held_out:
            panels = panels.without(nodes.held_out)
            visited[nodes.held_out] = EXCLUDED
        scan = scanning_step(panels, self._spans, probes, _n_probes(ef), codes.routing_codes, beams)
        # If the lists were scanned on the codes of the search, their nodes need no second score.
        scans_are_final = node_codes.search_codes is node_codes.routing_codes
        expand = partial(
            search_beams,
            node_codes.search_codes,
            nodes.edges,
            back_edges,
            codes.search_codes,
            self._spans,
            probes,
            _n_probes(ef) if scans_are_final else 0,
            ef,
            visited,
            np.empty(n_nodes + 1, np.int32),
            np.empty(nodes.edges.shape[1] + BACK_EDGES + beams.shape[1], np.int64),
            beams,
            n_scored,
        )
        return [scan, expand]

    def _count_cycles(self, probes: Keys, total_scored: int, k: int) -> float:
        """Give the cycles of the average query of a batch, by the cost model."""
        in_lists = np.diff(self._spans[probes[probes != NO_KEY] & TAG_MASK]).sum()
        return costs.graph_cycles(
            self._params.metric,
            code_bytes=self._node_codes.search_codes.packed_codes.strides[0],
            n_columns=self._rows.shape[1],
            n_scanned=self._centroids.count + in_lists / len(probes),
            n_scored=total_scored / len(probes),
            k=k,
        )
