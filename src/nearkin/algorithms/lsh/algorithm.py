"""Locality-sensitive hashing: multi-probe hash tables, and an exact re-rank."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from nearkin._utils.threads import balanced_blocks, map_each
from nearkin.algorithms.base import Algorithm, BuildParams, SearchRequest, SearchResult
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.lsh.cross_polytope import CrossPolytope
from nearkin.algorithms.lsh.families import family_name
from nearkin.algorithms.lsh.fitting import SAMPLE_ROWS, fit_family
from nearkin.algorithms.lsh.multi_probe import MAX_PROBES, Concatenation
from nearkin.algorithms.lsh.tables import Hasher, build_tables, colliding_rows
from nearkin.algorithms.quantization.approx_codes import Sketcher
from nearkin.algorithms.quantization.rerank import finalists_of, roughly_best
from nearkin.algorithms.quantization.scaler import centred_frame
from nearkin.algorithms.recall.calibration import held_out_count
from nearkin.algorithms.recall.target import RecallTarget
from nearkin.algorithms.recall.tuned_search import Attempt
from nearkin.algorithms.rows import as_float64, sample_rows
from nearkin.algorithms.sparse_rows import Sparse, measure_sparse_candidates

_TABLES, _BUCKET_ROWS, _CANDIDATES_FOR_A_PROBE = 64, 100, 50
_TRIAL_ROWS, _TRIAL_K = 128, 10
_MIN_BLOCK, _MAX_BLOCK, _BLOCK_VALUES = 12, 120, 1 << 17


def _hasher(rows: Any, settings: BuildParams, goal: RecallTarget, exact: Algorithm) -> Hasher:
    (metric, _, seed), (n_rows, n_columns) = settings, rows.shape
    n_tables, length = goal.parameters.get("tables", _TABLES), goal.parameters.get("hashes")
    share = min(_BUCKET_ROWS / n_rows, 1 / 64)
    if metric.on_unit_rows and not sparse.issparse(rows) and length is None:
        return CrossPolytope(
            centred_frame(rows, metric), n_columns, n_tables, round(1.4 / share), seed
        )
    sample = sample_rows(rows, SAMPLE_ROWS, settings.rng())
    trial = sample[:_TRIAL_ROWS]
    neighbors = trial, rows[exact.find(trial, SearchRequest(1 + _TRIAL_K)).rows[:, -1]]
    family = fit_family(sample, metric, seed, n_tables, length, share, neighbors)
    return Concatenation(family, n_tables, n_rows)


class HashTables:
    """Approximate search among the rows that share the most buckets with a query."""

    name = "lsh"

    def __init__(
        self, rows: Any, settings: BuildParams, goal: RecallTarget, exact: Algorithm
    ) -> None:
        self._rows, self._settings, self._n_probes = rows, settings, goal.parameters.get("nprobe")
        self._hasher, n_rows = _hasher(rows, settings, goal, exact), rows.shape[0]
        self._tables = build_tables(rows, self._hasher, settings.n_jobs)
        self.held_out = settings.rng().permutation(n_rows)[: held_out_count(n_rows)]
        self.most_effort = max(n_rows // 4, 256)
        self._sparse, self._sketcher = Sparse.of(rows) if sparse.issparse(rows) else None, None
        if not self._sparse and family_name(settings.metric) not in ("bit_sampling", "min_hash"):
            self._sketcher, self._positions = Sketcher(rows, settings), np.arange(n_rows)
            self._sketches = self._sketcher.encode_all(rows)

    def state(self) -> dict[str, Any]:
        """Give nothing, as the seed makes the same tables again."""
        return {}

    def least_effort(self, k: int) -> int:
        """Give the fewest candidates."""
        return 2 * k + 16

    def _rerank(self, queries: Any, candidates: Any, request: SearchRequest) -> Collector:
        metric = self._settings.metric
        if self._sparse:
            return measure_sparse_candidates(
                metric, self._sparse, Sparse.of(queries), candidates, request
            )
        if self._sketcher:
            probes = self._sketcher.encode(as_float64(queries))
            keys = roughly_best(self._sketches, probes, candidates, request.capacity)
            candidates = finalists_of(
                self._sketches, probes, keys, self._positions, request.capacity
            )
        return measure_candidates(metric, self._rows, queries, candidates, request)

    def attempt(self, queries: Any, k: int, effort: int, as_before: bool = False) -> Attempt:
        """Re-rank `effort` candidates, from more probes as that grows."""
        n_queries, n_jobs = queries.shape[0], self._settings.n_jobs
        found = SearchResult.empty(n_queries, k)
        n_probes = self._n_probes or min(
            math.ceil(math.sqrt(effort / _CANDIDATES_FOR_A_PROBE)), MAX_PROBES
        )
        is_barred = np.isin(np.arange(self._rows.shape[0]), self.held_out) if as_before else None

        def search(block: slice) -> int:
            buckets = self._hasher.buckets(queries[block], n_probes)
            candidates, n_read = colliding_rows(self._tables, buckets, is_barred, effort)
            found.put(block, self._rerank(queries[block], candidates, SearchRequest(k)))
            return n_read

        largest = min(_MAX_BLOCK, max(6, _BLOCK_VALUES // effort))
        n_read = sum(
            map_each(search, balanced_blocks(n_queries, _MIN_BLOCK, largest, n_jobs), n_jobs)
        )
        return Attempt(found, 3 * n_read / n_queries + 80 * effort)
