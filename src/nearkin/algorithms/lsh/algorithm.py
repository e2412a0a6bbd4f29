"""Locality-sensitive hashing: multi-probe hash tables, and an exact re-rank."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, Positions, widened
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    as_float64,
    run_query_blocks,
)
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.lsh.cross_polytope import CrossPolytope
from nearkin.algorithms.lsh.families import SAMPLE_ROWS, family_name, fit_family
from nearkin.algorithms.lsh.tables import (
    MAX_PROBES,
    Hasher,
    MultiProbeHasher,
    build_tables,
    colliding_rows,
)
from nearkin.algorithms.quantization.approx_codes import (
    ApproxQuantizer,
    SplitCodes,
    has_approx_codes,
)
from nearkin.algorithms.quantization.codes import OWN_POSITIONS
from nearkin.algorithms.quantization.rerank import finalists_step, rank_candidates
from nearkin.algorithms.quantization.scaler import fit_scaler
from nearkin.algorithms.recall.calibration import held_out_count
from nearkin.algorithms.recall.tuned_search import ApproximateAlgorithm, ApproximateResult
from nearkin.algorithms.rows import sample_rows
from nearkin.algorithms.sparse_rows import CSRRows, measure_sparse_candidates
from nearkin.metrics.binary import PackedSpace
from nearkin.metrics.space import Space
from nearkin.storage.objects import check_keys

# Part of the model file format: a loaded index makes its tables again with these, and keeps its
# stored calibration.
_TABLES = 64
_BUCKET_ROWS = 100
_CANDIDATES_PER_PROBE = 50
_TRIAL_ROWS = 128
_TRIAL_K = 10

# The fewest queries that are worth a thread, and the most that a block takes. See the `recall`
# benchmark.
_MIN_BLOCK, _MAX_BLOCK = 12, 120
_BLOCK_VALUES = 1 << 17
_CYCLES_PER_READ, _CYCLES_PER_CANDIDATE = 3, 80  # To count a collision, and to re-rank a row.


def _fit_hasher(
    rows: CheckedRows, params: BuildParams, algorithm_params: Mapping[str, int], exact: Algorithm
) -> Hasher:
    metric = params.metric
    n_rows, n_columns = rows.shape
    n_tables = algorithm_params.get("tables", _TABLES)
    length = algorithm_params.get("hashes")
    share = min(_BUCKET_ROWS / n_rows, 1 / 64)  # Of the rows, in a typical bucket.
    if metric.on_unit_rows and not sparse.issparse(rows) and length is None:
        n_buckets = round(1.4 / share)
        return CrossPolytope(fit_scaler(rows, metric), n_columns, n_tables, n_buckets, params.seed)
    sample = widened(sample_rows(rows, SAMPLE_ROWS, params.rng()))
    trial = sample[:_TRIAL_ROWS]
    kth_neighbors = rows[exact.find(trial, SearchRequest(1 + _TRIAL_K)).rows[:, -1]]
    family = fit_family(
        sample, metric, params.seed, n_tables, length, share, (trial, kth_neighbors)
    )
    return MultiProbeHasher(family, n_tables, n_rows)


class HashTables(ApproximateAlgorithm):
    """Approximate search among the `ef` rows that share the most buckets with a query."""

    name = "lsh"
    parameter_limits: ClassVar = {
        "tables": (1, 112),
        "hashes": (1, 32),
        "nprobe": (1, 16),
        "ef": (1, 1 << 24),
    }
    takes_sparse_rows = True

    @classmethod
    def supports(cls, space: Space) -> bool:
        is_set = space.name in ("hamming", "jaccard") and not isinstance(space, PackedSpace)
        return is_set or (has_approx_codes(space) and space.is_distance)

    def __init__(
        self,
        rows: CheckedRows,
        params: BuildParams,
        algorithm_params: Mapping[str, int],
        build_exact: Callable[[float], Algorithm],
        state: dict[str, Any] | None,
        max_bytes: float,
    ) -> None:
        super().__init__(rows, params, algorithm_params, build_exact, state, max_bytes)
        if state is not None:
            check_keys("LSH index", state, required=())
        n_rows = rows.shape[0]
        self.held_out = params.rng().permutation(n_rows)[: held_out_count(n_rows)]
        self.max_ef = max(n_rows // 4, 256)
        self.max_raised_ef = max(n_rows // 16, 256)
        self._n_probes = algorithm_params.get("nprobe")
        self._hasher = _fit_hasher(rows, params, algorithm_params, self.exact)
        self._tables = build_tables(rows, self._hasher, params.n_jobs)
        self._csr_rows: CSRRows | None = None
        self._quantizer: ApproxQuantizer | None = None
        if sparse.issparse(rows):
            self._csr_rows = CSRRows.of(rows)
        elif family_name(params.metric) not in ("bit_sampling", "min_hash"):
            self._quantizer = ApproxQuantizer.fit(rows, params)
            self._row_codes = self._quantizer.encode_all(rows)

    def state(self, kept: Positions | None = None) -> dict[str, Any] | None:
        """Store no tables, as the seed makes the same ones again on the same rows."""
        return {} if kept is None else None

    def min_ef(self, k: int) -> int:
        return 2 * k + 16

    def search(
        self, queries: CheckedRows, request: SearchRequest, ef: int, exclude_held_out: bool = False
    ) -> ApproximateResult:
        n_queries = queries.shape[0]
        n_probes = self._n_probes
        if n_probes is None:
            n_probes = min(math.ceil(math.sqrt(ef / _CANDIDATES_PER_PROBE)), MAX_PROBES)
        is_excluded = request.id_map < 0 if len(request.id_map) else None
        if exclude_held_out:
            is_excluded = np.isin(np.arange(self._rows.shape[0]), self.held_out)
        read_counts = []

        def search_block(block: Block, collector: Collector) -> None:
            targets = queries[block]
            buckets = self._hasher.buckets(targets, n_probes)
            candidates, n_read = colliding_rows(self._tables, buckets, is_excluded, ef)
            self._rerank(targets, candidates, collector)
            read_counts.append(n_read)

        max_block = min(_MAX_BLOCK, max(6, _BLOCK_VALUES // ef))
        result = run_query_blocks(
            search_block, n_queries, request, _MIN_BLOCK, max_block, self._params.n_jobs
        )
        cycles = _CYCLES_PER_READ * sum(read_counts) / n_queries + _CYCLES_PER_CANDIDATE * ef
        return ApproximateResult(result, cycles)

    def _rerank(
        self, queries: CheckedRows, candidates: NDArray[np.int64], collector: Collector
    ) -> None:
        """Measure the candidates, or with byte codes only those that the codes rank best."""
        metric = self._params.metric
        if self._csr_rows is not None:
            measure_sparse_candidates(
                metric, self._csr_rows, CSRRows.of(queries), candidates, collector
            )
            return
        if self._quantizer is not None:
            k = collector.k
            query_codes = self._quantizer.encode(as_float64(queries))
            keys = rank_candidates(self._row_codes, query_codes, candidates, k)
            codes = self._row_codes.rerank_codes
            candidates, step = finalists_step(
                SplitCodes(codes, codes),
                query_codes,
                keys,
                OWN_POSITIONS,
                collector,
                queries.shape[1],
            )
            step(len(keys))
        measure_candidates(metric, self._rows, queries, candidates, collector)
