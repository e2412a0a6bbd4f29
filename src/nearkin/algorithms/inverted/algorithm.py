"""Exact search on sparse rows through inverted lists."""

from typing import Any

import numpy as np

from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms.base import BuildParams, SearchRequest, SearchResult
from nearkin.algorithms.inverted.postings import RUN_ROWS, build_postings
from nearkin.algorithms.inverted.scan import MIN_ROWS_PER_POSTING, Workspace, scan
from nearkin.algorithms.inverted.terms import Vocabulary
from nearkin.algorithms.sparse_rows import CSRRows, alignment_buffer
from nearkin.simd.loads import aligned_zeros

_MIN_BLOCK = 32
_MAX_BLOCK = 512
_BLOCK_RESULTS = 1 << 18


class InvertedIndex:
    """Exact search on sparse rows under cosine, Euclidean, Manhattan or Jaccard distance."""

    name = "inverted"

    def __init__(self, rows: Any, params: BuildParams) -> None:
        self._params = params
        self._rows = CSRRows.of(rows)
        self._vocabulary = Vocabulary(self._rows, rows.shape[1], params.metric)
        self._postings = build_postings(self._rows, self._vocabulary, params.n_jobs)
        self._max_row_length = int(np.diff(rows.indptr).max())

    def find(self, queries: Any, request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        is_empty = np.diff(queries.indptr) == 0
        radii = request.bounds if request.radii is None else request.radii
        radii = np.zeros(len(is_empty)) if radii is None else radii
        # Texts of unknown words are all one query, which no list helps with.
        first = is_empty.argmax() if len(is_empty) else 0
        is_repeat = is_empty & (radii == radii[first : first + 1]) & (np.arange(len(radii)) > first)
        if not is_repeat.any():
            return self._find_each(queries, request)
        (distinct,) = np.nonzero(~is_repeat)
        result = self._find_each(queries[distinct], request.part(distinct))
        return result.part(np.where(is_repeat, first, np.cumsum(~is_repeat) - 1))

    def _find_each(self, queries: Any, request: SearchRequest) -> SearchResult:
        n_queries = queries.shape[0]
        (metric, n_jobs, _) = self._params
        result = SearchResult.empty(n_queries, request.capacity)
        by_position = request.by_position()

        def search(block: slice) -> None:
            count = block.stop - block.start
            targets = CSRRows.of(queries if count == n_queries else queries[block])
            seeds, collector = (one.part(block).collector(count) for one in (by_position, request))
            term_weights = self._vocabulary.term_weights(targets)
            workspace = self._workspace(targets)
            scan(
                metric,
                self._postings,
                self._rows,
                targets,
                term_weights,
                seeds,
                collector,
                workspace,
            )
            result.put(block, collector)

        largest = max(1, min(_MAX_BLOCK, _BLOCK_RESULTS // request.capacity))
        run_each(search, balanced_blocks(n_queries, _MIN_BLOCK, largest, n_jobs), n_jobs)
        return result

    def _workspace(self, queries: CSRRows) -> Workspace:
        n_padded = len(self._postings.sizes)
        longest = int(np.diff(queries.starts).max())
        overlaps = aligned_zeros((n_padded,), np.float32)
        no_overlap_rows = np.empty(n_padded // RUN_ROWS, np.int64)
        n_touched = n_padded // MIN_ROWS_PER_POSTING + RUN_ROWS
        touched = (
            np.empty(n_touched, np.uint32),
            np.empty(n_touched, np.float32),
            np.empty((longest, 2), np.uint64),
        )
        common = np.empty(longest, np.int64), np.empty(longest, np.float32)
        return Workspace(
            overlaps,
            no_overlap_rows,
            *touched,
            *common,
            alignment_buffer(self._max_row_length, queries),
        )
