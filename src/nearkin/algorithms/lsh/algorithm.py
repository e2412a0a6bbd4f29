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
from nearkin.algorithms.lsh.multi_probe import MAX_PROBES, MultiProbeHasher
from nearkin.algorithms.lsh.tables import Hasher, build_tables, colliding_rows
from nearkin.algorithms.quantization.approx_codes import ApproxQuantizer
from nearkin.algorithms.quantization.rerank import rank_candidates, select_finalists
from nearkin.algorithms.quantization.scaler import fit_scaler
from nearkin.algorithms.recall.calibration import held_out_count
from nearkin.algorithms.recall.target import RecallTarget
from nearkin.algorithms.recall.tuned_search import ApproximateResult
from nearkin.algorithms.rows import as_float64, sample_rows
from nearkin.algorithms.sparse_rows import CSRRows, measure_sparse_candidates

_TABLES = 64
_BUCKET_ROWS = 100
_CANDIDATES_PER_PROBE = 50
_TRIAL_ROWS = 128
_TRIAL_K = 10
_MIN_BLOCK = 12
_MAX_BLOCK = 120
_BLOCK_VALUES = 1 << 17


def _hasher(rows: Any, params: BuildParams, goal: RecallTarget, exact: Algorithm) -> Hasher:
    (metric, _, seed) = params
    (n_rows, n_columns) = rows.shape
    n_tables = goal.parameters.get("tables", _TABLES)
    length = goal.parameters.get("hashes")
    share = min(_BUCKET_ROWS / n_rows, 1 / 64)
    if metric.on_unit_rows and not sparse.issparse(rows) and length is None:
        return CrossPolytope(
            fit_scaler(rows, metric), n_columns, n_tables, round(1.4 / share), seed
        )
    sample = sample_rows(rows, SAMPLE_ROWS, params.rng())
    trial = sample[:_TRIAL_ROWS]
    neighbors = trial, rows[exact.find(trial, SearchRequest(1 + _TRIAL_K)).rows[:, -1]]
    family = fit_family(sample, metric, seed, n_tables, length, share, neighbors)
    return MultiProbeHasher(family, n_tables, n_rows)


class HashTables:
    """Approximate search among the rows that share the most buckets with a query."""

    name = "lsh"

    def __init__(
        self, rows: Any, params: BuildParams, goal: RecallTarget, exact: Algorithm
    ) -> None:
        self._rows = rows
        self._params = params
        self._n_probes = goal.parameters.get("nprobe")
        self._hasher = _hasher(rows, params, goal, exact)
        n_rows = rows.shape[0]
        self._tables = build_tables(rows, self._hasher, params.n_jobs)
        self.held_out = params.rng().permutation(n_rows)[: held_out_count(n_rows)]
        self.max_ef = max(n_rows // 4, 256)
        self._sparse = CSRRows.of(rows) if sparse.issparse(rows) else None
        self._quantizer = None
        if not self._sparse and family_name(params.metric) not in ("bit_sampling", "min_hash"):
            self._quantizer = ApproxQuantizer(rows, params)
            self._positions = np.arange(n_rows)
            self._code_set = self._quantizer.encode_all(rows)

    def state(self) -> dict[str, Any]:
        """Give nothing, as the seed makes the same tables again."""
        return {}

    def min_ef(self, k: int) -> int:
        """Give the fewest candidates."""
        return 2 * k + 16

    def _rerank(self, queries: Any, candidates: Any, request: SearchRequest) -> Collector:
        metric = self._params.metric
        if self._sparse:
            return measure_sparse_candidates(
                metric, self._sparse, CSRRows.of(queries), candidates, request
            )
        if self._quantizer:
            query_codes = self._quantizer.encode(as_float64(queries))
            keys = rank_candidates(self._code_set, query_codes, candidates, request.capacity)
            candidates = select_finalists(
                self._code_set, query_codes, keys, self._positions, request.capacity
            )
        return measure_candidates(metric, self._rows, queries, candidates, request)

    def search(
        self, queries: Any, k: int, ef: int, exclude_held_out: bool = False
    ) -> ApproximateResult:
        """Re-rank `ef` candidates, from more probes as that grows."""
        n_queries = queries.shape[0]
        n_jobs = self._params.n_jobs
        result = SearchResult.empty(n_queries, k)
        n_probes = self._n_probes or min(
            math.ceil(math.sqrt(ef / _CANDIDATES_PER_PROBE)), MAX_PROBES
        )
        is_excluded = (
            np.isin(np.arange(self._rows.shape[0]), self.held_out) if exclude_held_out else None
        )

        def search(block: slice) -> int:
            buckets = self._hasher.buckets(queries[block], n_probes)
            candidates, n_read = colliding_rows(self._tables, buckets, is_excluded, ef)
            result.put(block, self._rerank(queries[block], candidates, SearchRequest(k)))
            return n_read

        largest = min(_MAX_BLOCK, max(6, _BLOCK_VALUES // ef))
        n_read = sum(
            map_each(search, balanced_blocks(n_queries, _MIN_BLOCK, largest, n_jobs), n_jobs)
        )
        return ApproximateResult(result, 3 * n_read / n_queries + 80 * ef)
