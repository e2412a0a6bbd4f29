"""A proximity graph, searched greedily on byte codes and re-ranked exactly."""

from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.threads import balanced_blocks, blocks, map_each
from nearkin.algorithms import costs
from nearkin.algorithms.base import BuildParams, SearchRequest, SearchResult
from nearkin.algorithms.candidates import measure_candidates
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
)
from nearkin.algorithms.quantization.rerank import select_finalists
from nearkin.algorithms.recall.target import RecallTarget
from nearkin.algorithms.recall.tuned_search import ApproximateResult
from nearkin.algorithms.rows import like_rows
from nearkin.metrics.base import Rows
from nearkin.simd.products import TILE_ROWS
from nearkin.simd.ranking import TAG_BITS, empty_keys

_DEGREE = 32
# A row costs some twenty times less in a scanned cell than at the end of an edge.
_EFFORT_FOR_A_CELL = 3
_MAX_CELLS = 12
_MIN_BLOCK = 32
_MAX_BLOCK = 2560
_BLOCK_KEYS = 1 << 18
_ROUTED_VALUES = 1 << 18
_BATCH_VALUES = 1 << 25  # The more queries are sorted by cell together, the warmer the cache.


class GraphArrays(NamedTuple):
    """What a model file holds of a graph."""

    positions: Int64s
    starts: Int64s
    edges: Edges


def _checked_graph(state: dict[str, Any], n_rows: int) -> GraphArrays:
    positions, starts = (np.array(state[name], np.int64) for name in ("positions", "starts"))
    edges = np.array(state["edges"], np.int32, order="C")
    if not (
        np.array_equal(np.sort(positions), np.arange(n_rows))
        and starts.ndim == 1 < len(starts)
        and starts[0] == 0
        and (starts[1:] > starts[:-1]).all()
        and starts[-1] < n_rows
        and edges.ndim == 2
        and len(edges) == n_rows
        and 0 <= edges.min() <= edges.max() < n_rows
    ):
        raise ValueError("The stored graph does not fit the stored rows.")
    return GraphArrays(positions, starts, edges)


class Graph:
    """Approximate search under Euclidean, cosine or Manhattan distance."""

    name = "graph"
    max_ef = 2048

    def __init__(
        self, rows: Rows, params: BuildParams, goal: RecallTarget, state: dict[str, Any] | None
    ) -> None:
        self._rows = rows
        self._params = params
        self._quantizer = ApproxQuantizer(rows, params)
        code_set = self._quantizer.encode_all(rows)
        width = self._quantizer.routing_width
        if state is None:
            partition = partition_rows(code_set.routing_codes, width, params)
            code_set = code_set.take(partition.positions)
            edges = build_edges(
                code_set, partition, goal.parameters.get("M", _DEGREE), params.n_jobs
            )
            self._graph = GraphArrays(partition.positions, partition.starts, edges)
        else:
            self._graph = _checked_graph(state, len(rows))
            code_set = code_set.take(self._graph.positions)
        self._code_set = code_set
        positions, starts, _ = self._graph
        self._centroids = Centroids(
            self._code_set.routing_codes, width, np.arange(len(rows)), starts
        )
        self.held_out = positions[starts[-1] :]
        self._panels = CodePanels.of(self._code_set.routing_codes)
        self._spans = np.column_stack([starts[:-1], np.minimum(starts[1:], starts[:-1] + MAX_SPAN)])

    def state(self) -> dict[str, Any]:
        """Give the nodes' order and edges; codes are made again from the rows."""
        return self._graph._asdict()

    def min_ef(self, k: int) -> int:
        """Give the narrowest beam."""
        return 1 + k // 2

    def _route(self, queries: Any, n_lists: int) -> tuple[ApproxCodeSet, Int64s]:
        """Encode queries, and find the nearest cells of each."""

        def route(block: slice) -> tuple[ApproxCodeSet, Int64s]:
            query_codes = self._quantizer.encode(queries[block])
            return query_codes, self._centroids.nearest(
                query_codes.routing_codes, n_lists
            ) & TAG_BITS

        n_jobs = self._params.n_jobs
        largest = max(TILE_ROWS, _ROUTED_VALUES // queries.shape[1])
        parts = balanced_blocks(len(queries), _MIN_BLOCK, largest, n_jobs)
        if len(parts) == 1:
            return route(parts[0])
        query_codes, cells = zip(*map_each(route, parts, n_jobs), strict=True)
        return ApproxCodeSet.concatenate(query_codes), np.concatenate(cells)

    def _walk(
        self,
        query_codes: ApproxCodeSet,
        cells: Int64s,
        length: int,
        width: int,
        exclude_held_out: bool,
    ) -> tuple[Int64s, int]:
        """Give each query's beam of `length` nodes, and the number scored one by one."""
        _, starts, edges = self._graph
        routing_codes = self._code_set.routing_codes
        search_codes = self._code_set.search_codes
        beams = empty_keys(len(cells), length)
        visited = np.zeros(len(edges), np.uint8)
        scan_probed_spans(self._panels, self._spans, cells, query_codes.routing_codes, beams)
        if not exclude_held_out:  # Few edges lead to the held-out rows, so they are scanned too.
            late = np.array([[starts[-1], len(edges), 0, len(cells)]])
            scan_spans(self._panels, late, query_codes.routing_codes, np.arange(len(cells)), beams)
        visited[starts[-1] :] = exclude_held_out or search_codes is routing_codes
        settled = cells if search_codes is routing_codes else np.empty((len(cells), 0), np.int64)
        scratch = (
            np.empty(len(edges) + 1, np.int32),
            np.empty(edges.shape[1] + beams.shape[1], np.int64),
        )
        return beams, search_beams(
            search_codes,
            edges,
            query_codes.search_codes,
            self._spans,
            settled,
            width,
            visited,
            *scratch,
            beams,
        )

    def _search_batch(
        self, queries: Any, k: int, ef: int, exclude_held_out: bool, result: SearchResult
    ) -> float:
        """Fill `result`, and give the counted cycles of all the queries."""
        (metric, n_jobs, _) = self._params
        length = max(k, ef) + ef // 2
        query_codes, cells = self._route(queries, min(1 + ef // _EFFORT_FOR_A_CELL, _MAX_CELLS))
        largest = max(_MIN_BLOCK, min(_MAX_BLOCK, _BLOCK_KEYS // length))
        parts = balanced_blocks(len(queries), _MIN_BLOCK, largest, n_jobs)

        def search(members: Any) -> int:
            own = query_codes if len(parts) == 1 else query_codes.take(members)
            beams, n_scored = self._walk(own, cells[members], length, ef, exclude_held_out)
            finalists = select_finalists(self._code_set, own, beams, self._graph.positions, k)
            result.put(
                members,
                measure_candidates(
                    metric, self._rows, queries, finalists, SearchRequest(k), members
                ),
            )
            return n_scored

        order = np.argsort(cells[:, 0], kind="stable")
        if len(parts) == 1:
            order.sort()
        n_scored = sum(map_each(search, [order[part] for part in parts], n_jobs)) / len(queries)
        n_scanned = (
            self._centroids.count
            + len(self.held_out)
            + np.diff(self._spans[cells]).sum() / len(queries)
        )
        sizes = (
            self._code_set.search_codes.packed_codes.strides[0],
            queries.shape[1],
            n_scanned,
            n_scored,
        )
        return len(queries) * costs.graph_cycles(metric, *sizes, k)

    def search(
        self, queries: Any, k: int, ef: int, exclude_held_out: bool = False
    ) -> ApproximateResult:
        """Scan some cells, and from their best nodes expand a beam of `ef`."""
        (n_queries, n_columns) = queries.shape
        result = SearchResult.empty(len(queries), k)
        cycles = sum(
            self._search_batch(
                like_rows(queries[batch], self._rows), k, ef, exclude_held_out, result.part(batch)
            )
            for batch in blocks(n_queries, max(_MAX_BLOCK, _BATCH_VALUES // n_columns))
        )
        return ApproximateResult(result, cycles / n_queries)
