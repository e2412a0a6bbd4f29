"""Exact search on sparse rows through an inverted index."""

from functools import partial

import numpy as np

from nearkin._utils.arrays import SparseRows
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    Step,
    run_query_blocks,
)
from nearkin.algorithms.collector import Collector, clear_collector
from nearkin.algorithms.inverted.postings import RUN_ROWS, build_postings
from nearkin.algorithms.inverted.scan import MIN_ROWS_PER_POSTING, Workspace, scan
from nearkin.algorithms.inverted.terms import TermWeights, Vocabulary, fill_terms
from nearkin.algorithms.sparse_rows import CSRRows, PaddedRow, alignment_buffer
from nearkin.metrics.binary import SetSpace
from nearkin.metrics.inner_product import InnerProductSpace
from nearkin.metrics.space import CorrelationSpace, NormSpace, Space
from nearkin.simd.loads import aligned_zeros

# The fewest queries that are worth a thread, and the most that a block takes. The `metrics`
# benchmark times sparse text.
_MIN_BLOCK, _MAX_BLOCK = 32, 1024
_MIN_BLOCK_ROWS = 1 << 20  # Queries times rows; fewer are not worth a thread.
_BLOCK_RESULTS = 1 << 18


class InvertedIndex(Algorithm):
    """Exact search on sparse rows under cosine, Euclidean, Manhattan, Jaccard or inner product.

    `SparseCorrelation` reduces correlation distance to the last of those.
    """

    name = "inverted"
    takes_dense_rows = False
    takes_sparse_rows = True

    @classmethod
    def supports(cls, space: Space) -> bool:
        return space.supports_sparse and isinstance(
            space, NormSpace | SetSpace | InnerProductSpace | CorrelationSpace
        )

    def __init__(self, rows: SparseRows, params: BuildParams) -> None:
        super().__init__(CSRRows.of(rows), params)
        self._vocabulary = Vocabulary.of(self._rows, rows.shape[1], params.metric)
        self._postings = build_postings(self._rows, self._vocabulary, params.n_jobs)
        self._max_row_length = int(np.diff(rows.indptr).max())
        self.min_block = max(_MIN_BLOCK, min(_MIN_BLOCK_ROWS // rows.shape[0], _MAX_BLOCK // 8))

    def find(self, queries: SparseRows, request: SearchRequest) -> SearchResult:
        # An empty query, such as a text of unknown words, scans every row. So do that just once.
        is_empty = np.diff(queries.indptr) == 0
        if not is_empty.any():
            return self._find_each(queries, request)
        first = is_empty.argmax()
        is_repeat = is_empty & (np.arange(len(is_empty)) > first)
        radii = request.bounds if request.radii is None else request.radii
        if radii is not None:
            is_repeat &= radii == radii[first]
        if not is_repeat.any():
            return self._find_each(queries, request)
        (distinct,) = np.nonzero(~is_repeat)
        result = self._find_each(queries[distinct], request.part(distinct))
        return result.part(np.where(is_repeat, first, np.cumsum(~is_repeat) - 1))

    def _find_each(self, queries: SparseRows, request: SearchRequest) -> SearchResult:
        matrix = CSRRows.of(queries)
        n_queries = len(matrix.starts) - 1
        term_weights = TermWeights.empty(matrix)
        longest = int(np.diff(matrix.starts).max(initial=0))
        by_position = request.by_position()

        def search_block(block: Block, collector: Collector) -> None:
            assert isinstance(block, slice)
            size = len(collector.rows)
            terms = term_weights._replace(sizes=term_weights.sizes[block])
            seeds = by_position.part(block).collector(size)
            fill_terms(self._vocabulary, matrix.part(block), terms, size)
            self._scan_step(matrix.part(block), longest, terms, seeds, collector)(size)

        max_block = max(1, min(_MAX_BLOCK, _BLOCK_RESULTS // request.capacity))
        return run_query_blocks(
            search_block, n_queries, request, self.min_block, max_block, self._params.n_jobs
        )

    def sparse_steps(self, queries: CSRRows, collector: Collector) -> list[Step]:
        term_weights = TermWeights.empty(queries)
        request = SearchRequest(collector.k, id_map=collector.id_map)
        seeds = request.by_position().collector(len(collector.rows))
        return [
            partial(fill_terms, self._vocabulary, queries, term_weights),
            partial(clear_collector, seeds),
            self._scan_step(queries, len(queries.values), term_weights, seeds, collector),
        ]

    def _scan_step(
        self,
        queries: CSRRows,
        max_terms: int,
        term_weights: TermWeights,
        seeds: Collector,
        collector: Collector,
    ) -> Step:
        n_padded = len(self._postings.sizes)
        max_touched = n_padded // MIN_ROWS_PER_POSTING + RUN_ROWS
        workspace = Workspace(
            overlaps=aligned_zeros((n_padded,), np.float32),
            no_overlap_rows=np.empty(n_padded // RUN_ROWS, np.int64),
            touched_rows=np.empty(max_touched, np.uint32),
            touched_overlaps=np.empty(max_touched, np.float32),
            spans=np.empty((max_terms, 2), np.uint64),
            common_slots=np.empty(max_terms, np.int64),
            common_weights=np.empty(max_terms, np.float32),
            aligned=alignment_buffer(self._max_row_length, max_terms),
            query=PaddedRow.empty(max_terms),
            has_negative_rows=self._vocabulary.is_signed,
        )
        structure = self._params.metric, self._postings, self._rows
        return partial(scan, *structure, queries, term_weights, seeds, collector, workspace)
