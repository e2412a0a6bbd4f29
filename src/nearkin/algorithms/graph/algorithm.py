"""A proximity graph, searched greedily on byte codes and re-ranked exactly."""

from typing import Any

import numpy as np

from nearkin._utils.threads import balanced_blocks, blocks, map_each
from nearkin.algorithms import costs
from nearkin.algorithms.base import BuildParams, SearchRequest, SearchResult
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.graph.beam import search_beams
from nearkin.algorithms.graph.build import Layout, build_graph
from nearkin.algorithms.graph.ivf import (
    MAX_SPAN,
    Centres,
    Numbers,
    Panels,
    scan_asked,
    scan_spans,
)
from nearkin.algorithms.quantization.approx_codes import Sketcher, Sketches, all_joined, all_picked
from nearkin.algorithms.quantization.rerank import finalists_of
from nearkin.algorithms.recall.target import RecallTarget
from nearkin.algorithms.recall.tuned_search import Attempt
from nearkin.algorithms.rows import like_rows
from nearkin.metrics.base import Rows
from nearkin.simd.products import TILE_ROWS
from nearkin.simd.ranking import TAG_BITS, empty_keys

_DEGREE = 32
# A row costs some twenty times less in a scanned cell than at the end of an edge.
_EFFORT_FOR_A_CELL, _MAX_CELLS = 3, 12
_MIN_BLOCK, _MAX_BLOCK, _BLOCK_KEYS, _ROUTED_VALUES = 32, 2560, 1 << 18, 1 << 18
_BATCH_VALUES = 1 << 25  # The more queries are sorted by cell together, the warmer the cache.


def _checked_layout(state: dict[str, Any], n_rows: int) -> Layout:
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
    return Layout(positions, starts, edges)


class Graph:
    """Approximate search under Euclidean, cosine or Manhattan distance."""

    name = "graph"
    most_effort = 2048

    def __init__(
        self, rows: Rows, settings: BuildParams, goal: RecallTarget, state: dict[str, Any] | None
    ) -> None:
        self._rows, self._settings, self._sketcher = rows, settings, Sketcher(rows, settings)
        sketches, width = [self._sketcher.encode_all(rows)], self._sketcher.routing_width
        if state is None:
            self._layout = build_graph(sketches, width, goal.parameters.get("M", _DEGREE), settings)
        else:
            self._layout = _checked_layout(state, len(rows))
            sketches[0] = all_picked(sketches[0], self._layout.positions)
        (self._sketches,), (positions, starts, _) = sketches, self._layout
        self._centres = Centres(self._sketches.routing, width, np.arange(len(rows)), starts)
        self.held_out = positions[starts[-1] :]
        self._panels = Panels.of(self._sketches.routing)
        self._spans = np.column_stack([starts[:-1], np.minimum(starts[1:], starts[:-1] + MAX_SPAN)])

    def state(self) -> dict[str, Any]:
        """Give the nodes' order and edges; codes are made again from the rows."""
        return self._layout._asdict()

    def least_effort(self, k: int) -> int:
        """Give the narrowest beam."""
        return 1 + k // 2

    def _route(self, queries: Any, n_cells: int) -> tuple[Sketches, Numbers]:
        """Encode queries, and find the nearest cells of each."""

        def route(block: slice) -> tuple[Sketches, Numbers]:
            probes = self._sketcher.encode(queries[block])
            return probes, self._centres.nearest(probes.routing, n_cells) & TAG_BITS

        n_jobs, largest = self._settings.n_jobs, max(TILE_ROWS, _ROUTED_VALUES // queries.shape[1])
        parts = balanced_blocks(len(queries), _MIN_BLOCK, largest, n_jobs)
        if len(parts) == 1:
            return route(parts[0])
        probes, cells = zip(*map_each(route, parts, n_jobs), strict=True)
        return all_joined(probes), np.concatenate(cells)

    def _walk(
        self, probes: Sketches, cells: Numbers, length: int, width: int, as_before: bool
    ) -> tuple[Numbers, int]:
        """Give each query's beam of `length` nodes, and the number scored one by one."""
        (_, starts, edges), (routing, rough, _) = self._layout, self._sketches
        beams, seen = empty_keys(len(cells), length), np.zeros(len(edges), np.uint8)
        scan_asked(self._panels, self._spans, cells, probes.routing, beams)
        if not as_before:  # Few edges lead to the held-out rows, so they are scanned too.
            late = np.array([[starts[-1], len(edges), 0, len(cells)]])
            scan_spans(self._panels, late, probes.routing, np.arange(len(cells)), beams)
        seen[starts[-1] :] = as_before or rough is routing
        settled = cells if rough is routing else np.empty((len(cells), 0), np.int64)
        scratch = (
            np.empty(len(edges) + 1, np.int32),
            np.empty(edges.shape[1] + beams.shape[1], np.int64),
        )
        return beams, search_beams(
            rough, edges, probes.rough, self._spans, settled, width, seen, *scratch, beams
        )

    def _search_batch(
        self, queries: Any, k: int, effort: int, as_before: bool, found: SearchResult
    ) -> float:
        """Fill `found`, and give the counted cycles of all the queries."""
        (metric, n_jobs, _), length = self._settings, max(k, effort) + effort // 2
        probes, cells = self._route(queries, min(1 + effort // _EFFORT_FOR_A_CELL, _MAX_CELLS))
        largest = max(_MIN_BLOCK, min(_MAX_BLOCK, _BLOCK_KEYS // length))
        parts = balanced_blocks(len(queries), _MIN_BLOCK, largest, n_jobs)

        def search(members: Any) -> int:
            own = probes if len(parts) == 1 else all_picked(probes, members)
            beams, n_scored = self._walk(own, cells[members], length, effort, as_before)
            finalists = finalists_of(self._sketches, own, beams, self._layout.positions, k)
            found.put(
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
            self._centres.count
            + len(self.held_out)
            + np.diff(self._spans[cells]).sum() / len(queries)
        )
        sizes = self._sketches.rough.words.strides[0], queries.shape[1], n_scanned, n_scored
        return len(queries) * costs.graph_cycles(metric, *sizes, k)

    def attempt(self, queries: Any, k: int, effort: int, as_before: bool = False) -> Attempt:
        """Scan some cells, and from their best nodes expand a beam of `effort`."""
        (n_queries, n_columns), found = queries.shape, SearchResult.empty(len(queries), k)
        cycles = sum(
            self._search_batch(
                like_rows(queries[batch], self._rows), k, effort, as_before, found.part(batch)
            )
            for batch in blocks(n_queries, max(_MAX_BLOCK, _BATCH_VALUES // n_columns))
        )
        return Attempt(found, cycles / n_queries)
