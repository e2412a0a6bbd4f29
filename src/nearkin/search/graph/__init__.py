"""A proximity graph, searched greedily on byte codes and re-ranked exactly."""

from typing import Any

import numpy as np

from nearkin.kernels.collector import Found, Request
from nearkin.kernels.ranking import TAG_BITS, empty_keys
from nearkin.kernels.threads import balanced_blocks, blocks, map_each
from nearkin.metrics.base import Rows
from nearkin.search import costs
from nearkin.search.algorithm import Settings
from nearkin.search.approximate.calibrated import Attempt
from nearkin.search.approximate.goal import Goal
from nearkin.search.approximate.rerank import finalists_of
from nearkin.search.approximate.sketch import Sketcher, Sketches, all_joined, all_picked, picked
from nearkin.search.candidates import measure_candidates
from nearkin.search.graph.beam import search_beams
from nearkin.search.graph.build import Layout, build_graph
from nearkin.search.graph.cells import Centres, Numbers, Panels, scan_all
from nearkin.search.rows import like_rows

_DEGREE, _ENTRIES = 32, 8
_SMALLEST_BLOCK, _LARGEST_BLOCK, _BLOCK_VALUES = 32, 512, 1 << 17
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
        self, rows: Rows, settings: Settings, goal: Goal, state: dict[str, Any] | None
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
        self._latecomers = Panels.of(
            picked(self._sketches.routing, np.arange(starts[-1], len(rows)))
        )

    def state(self) -> dict[str, Any]:
        """Give the nodes' order and edges; codes are made again from the rows."""
        return self._layout._asdict()

    def least_effort(self, k: int) -> int:
        """Give the narrowest beam."""
        return k

    def _route(self, queries: Any, parts: list[slice]) -> tuple[Sketches, Numbers]:
        """Encode queries, and find the nearest cells of each."""

        def route(block: slice) -> tuple[Sketches, Numbers]:
            probes = self._sketcher.encode(like_rows(queries[block], self._rows))
            return probes, self._centres.nearest(probes.routing, _ENTRIES) & TAG_BITS

        probes, cells = zip(*map_each(route, parts, self._settings.n_jobs), strict=True)
        return (
            (probes[0], cells[0])
            if len(parts) == 1
            else (all_joined(probes), np.concatenate(cells))
        )

    def _walk(
        self, probes: Sketches, cells: Numbers, width: int, as_before: bool
    ) -> tuple[Numbers, int]:
        """Give each query's beam, and the number of nodes scored."""
        _, starts, edges = self._layout
        beams, seen, entries = (
            empty_keys(len(cells), width),
            np.zeros(len(edges), np.uint8),
            starts[cells],
        )
        if as_before:
            seen[starts[-1] :] = 1
        else:  # Few edges lead to the held-out rows, so the nearest of them are entries too.
            n_late = len(self.held_out)
            nearest = scan_all(
                self._latecomers, n_late, probes.routing, 2 + 3 * width * n_late // len(edges)
            )
            entries = np.hstack([entries, starts[-1] + (nearest & TAG_BITS)])
        scratch = (
            np.empty(len(edges) + 1, np.int32),
            np.empty(edges.shape[1] + entries.shape[1], np.int64),
        )
        return beams, search_beams(
            self._sketches.rough, edges, probes.rough, entries, width, seen, *scratch, beams
        )

    def _search_batch(
        self,
        queries: Any,
        k: int,
        width: int,
        as_before: bool,
        found: Found,
    ) -> int:
        (n_queries, n_columns), (metric, n_jobs, _) = queries.shape, self._settings
        largest = min(_LARGEST_BLOCK, max(6, _BLOCK_VALUES // max(n_columns, width)))
        parts = balanced_blocks(n_queries, _SMALLEST_BLOCK, largest, n_jobs)
        probes, cells = self._route(queries, parts)

        def search(members: Any) -> int:
            own = probes if len(parts) == 1 else all_picked(probes, members)
            beams, n_scored = self._walk(own, cells[members], width, as_before)
            finalists = finalists_of(self._sketches, own, beams, self._layout.positions, k)
            found.put(
                members,
                measure_candidates(metric, self._rows, queries[members], finalists, Request(k)),
            )
            return n_scored

        if len(parts) == 1:
            return search(parts[0])
        order = np.argsort(cells[:, 0], kind="stable")
        return sum(map_each(search, [order[part] for part in parts], n_jobs))

    def attempt(self, queries: Any, k: int, effort: int, as_before: bool = False) -> Attempt:
        """Search with a beam of `effort` nodes."""
        (n_queries, n_columns), found = queries.shape, Found.empty(len(queries), k)
        n_scored = sum(
            self._search_batch(queries[batch], k, effort, as_before, found.part(batch))
            for batch in blocks(n_queries, max(_LARGEST_BLOCK, _BATCH_VALUES // n_columns))
        )
        sizes = self._sketches.rough.words.strides[0], n_columns, self._centres.count
        return Attempt(
            found,
            costs.graph_cycles(self._settings.metric, *sizes, n_scored / n_queries, k),
        )
