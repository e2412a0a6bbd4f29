"""Exact search on sparse rows through an inverted index."""

from typing import Any

import numpy as np

from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    run_query_blocks,
)
from nearkin.algorithms.collector import Collector
from nearkin.algorithms.inverted.postings import RUN_ROWS, build_postings
from nearkin.algorithms.inverted.scan import MIN_ROWS_PER_POSTING, Workspace, scan
from nearkin.algorithms.inverted.terms import Vocabulary
from nearkin.algorithms.sparse_rows import CSRRows, alignment_buffer
from nearkin.metrics.binary import SetSpace
from nearkin.metrics.space import NormSpace, Space
from nearkin.simd.loads import aligned_zeros

_MIN_BLOCK, _MAX_BLOCK = 32, 512
_BLOCK_RESULTS = 1 << 18


class InvertedIndex(Algorithm):
    """Exact search on sparse rows under cosine, Euclidean, Manhattan or Jaccard distance."""

    name = "inverted"
    takes_dense_rows = False
    takes_sparse_rows = True

    @classmethod
    def supports(cls, space: Space) -> bool:
        return space.supports_sparse and isinstance(space, NormSpace | SetSpace)

    def __init__(self, rows: Any, params: BuildParams) -> None:
        super().__init__(CSRRows.of(rows), params)
        self._vocabulary = Vocabulary(self._rows, rows.shape[1], params.metric)
        self._postings = build_postings(self._rows, self._vocabulary, params.n_jobs)
        self._max_row_length = int(np.diff(rows.indptr).max())

    def find(self, queries: Any, request: SearchRequest) -> SearchResult:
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

    def _find_each(self, queries: Any, request: SearchRequest) -> SearchResult:
        n_queries = queries.shape[0]
        by_position = request.by_position()

        def search_block(block: Block, collector: Collector) -> None:
            size = len(collector.rows)
            targets = CSRRows.of(queries if size == n_queries else queries[block])  # Slices copy.
            scan(
                self._params.metric,
                self._postings,
                self._rows,
                targets,
                self._vocabulary.term_weights(targets),
                by_position.part(block).collector(size),
                collector,
                self._workspace(targets),
            )

        max_block = max(1, min(_MAX_BLOCK, _BLOCK_RESULTS // request.capacity))
        return run_query_blocks(
            search_block, n_queries, request, _MIN_BLOCK, max_block, self._params.n_jobs
        )

    def _workspace(self, queries: CSRRows) -> Workspace:
        n_padded = len(self._postings.sizes)
        max_terms = int(np.diff(queries.starts).max())
        max_touched = n_padded // MIN_ROWS_PER_POSTING + RUN_ROWS
        return Workspace(
            overlaps=aligned_zeros((n_padded,), np.float32),
            no_overlap_rows=np.empty(n_padded // RUN_ROWS, np.int64),
            touched_rows=np.empty(max_touched, np.uint32),
            touched_overlaps=np.empty(max_touched, np.float32),
            spans=np.empty((max_terms, 2), np.uint64),
            common_slots=np.empty(max_terms, np.int64),
            common_weights=np.empty(max_terms, np.float32),
            aligned=alignment_buffer(self._max_row_length, queries),
            has_negative_values=self._vocabulary.is_signed
            or bool(queries.values.min(initial=0) < 0),
        )
