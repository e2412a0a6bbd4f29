"""Exact search on a GPU: it rules rows out, and the CPU's one routine measures the rest."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions
from nearkin._utils.threads import blocks, cached_property
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    run_query_blocks,
)
from nearkin.algorithms.batches import find_in_batches
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.algorithms.gpu.filter_kernel import launch_filter
from nearkin.algorithms.gpu.float16_codes import Float16Codes, encode_float16
from nearkin.algorithms.gpu.shortlists import Shortlists, list_capacity
from nearkin.algorithms.quantization.scaler import fit_scaler
from nearkin.metrics.base import Rows

_BLOCK_VALUES = 1 << 28
_BATCH_SLOTS = 1 << 24  # Queries times the capacity of their shortlists.
_QUERIES_AT_ONCE = 2560  # Enough to fill the card, and few enough for the CPU to start soon.
# Each run is this many times as long as all before it together. So it adds about this many times k
# rows to a shortlist.
_GROWTH = 3
_TASK_VALUES = 1 << 20  # Measuring fewer is not worth a thread.
_MAX_BLOCK = 512
# The CPU finishes fewer before the GPU has started; see the `gpu` benchmark.
_MIN_PRODUCTS = 1 << 24
_MAX_K = 4096
_MAX_COLUMNS = 1 << 16
_RESIDENT_SHARE = 0.6  # Of the GPU's free memory, which the rows' codes may keep.


class Candidates(NamedTuple):
    """The positions that each query must measure, and their counts.

    The GPU fills these in the background. Call ``wait_for(query)`` before reading a query's.
    """

    positions: NDArray[np.int32]
    counts: NDArray[np.int32]
    wait_for: Callable[[int], object]


def _resident_bytes(device: Any) -> float:
    """Give how much of the codes may stay on the card; the rest is streamed for each batch."""
    return np.inf if device.type == "cpu" else _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]


class GpuScan(Algorithm):
    """Euclidean or cosine search. Radius requests, and shortlists that overflow, go to the CPU."""

    name = "brute"

    def __init__(
        self, rows: Rows, params: BuildParams, device: str, build_on_cpu: Callable[[], Algorithm]
    ) -> None:
        super().__init__(rows, params)
        self._build_on_cpu = build_on_cpu
        self._device = torch.device(device)
        self._scaler = fit_scaler(rows, params.metric)
        # In random order, the rows seen so far tell how many of the next will pass.
        order = params.rng().permutation(len(rows))
        self._order = torch.from_numpy(order.astype(np.int32)).to(self._device)
        self._blocks, stats = [], []
        free_bytes = _resident_bytes(self._device)
        with self._on_card():
            for block in blocks(len(rows), max(1, _BLOCK_VALUES // max(rows.shape[1], 64))):
                values, *block_stats = self._encode(rows, order[block])
                free_bytes -= values.nbytes
                self._blocks.append(values if free_bytes >= 0 else values.cpu())
                stats.append(block_stats)
            self._row_stats = Float16Codes(None, *map(torch.cat, zip(*stats, strict=True)))
            self._make_waiter()()  # Another thread may search on another stream.
        self._is_streamed = free_bytes < 0

    @cached_property
    def _on_cpu(self) -> Algorithm:
        return self._build_on_cpu()

    def _on_card(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._device.type == "cpu" else torch.cuda.device(self._device)

    def _make_waiter(self) -> Callable[[], object]:
        """Give a function that waits for the work that the card has been given so far."""
        if self._device.type == "cpu":
            return lambda: None
        return torch.cuda.current_stream().record_event().synchronize

    def _encode(self, rows: Any, positions: Positions) -> Float16Codes:
        return encode_float16(rows, positions, self._scaler, self._device, self._params.n_jobs)

    def _runs(self, first_size: int) -> Iterator[tuple[int, Any]]:
        """Yield the rows' codes on the device in ever longer runs, each with its first position."""
        n_seen = 0
        for block in self._blocks:
            rest = block.to(self._device)
            while len(rest):
                size = max(_GROWTH * n_seen, first_size)
                run, rest = rest[:size], rest[size:]
                yield n_seen, run
                n_seen += len(run)

    def _allowed_stats(self, request: SearchRequest) -> Float16Codes:
        """Give the rows' statistics, with an infinite square for each row that is left out."""
        stats = self._row_stats
        if not len(request.id_map):
            return stats
        is_left_out = torch.from_numpy(request.id_map < 0).to(self._device)[self._order]
        return stats._replace(squares=torch.where(is_left_out, torch.inf, stats.squares))

    def shortlist(self, queries: Any, request: SearchRequest) -> Candidates:
        """Start the GPU on finding the positions that each query must measure, and return."""
        k, n_queries = request.capacity, len(queries)
        positions, counts = (
            torch.empty(shape, dtype=torch.int32, pin_memory=self._device.type == "cuda")
            for shape in [(n_queries, list_capacity(k)), (n_queries,)]
        )
        size = n_queries if self._is_streamed else _QUERIES_AT_ONCE
        waits = []
        with self._on_card():
            row_stats = self._allowed_stats(request)
            for part in blocks(n_queries, size):
                codes = self._encode(queries, np.arange(part.start, part.stop))
                lists = Shortlists.empty(len(codes.steps), k, self._device)
                for first, run in self._runs(list_capacity(k) // 2):
                    launch_filter(codes, run, row_stats, first, lists)
                    lists.tighten(codes, row_stats, k)
                positions[part].copy_(self._order[lists.rows], non_blocking=True)
                counts[part].copy_(lists.counts, non_blocking=True)
                waits.append(self._make_waiter())
        return Candidates(positions.numpy(), counts.numpy(), lambda query: waits[query // size]())

    def _find_batch(self, queries: Any, request: SearchRequest) -> SearchResult:
        positions, counts, wait_for = self.shortlist(queries, request)
        capacity = positions.shape[1]

        # The CPU measures for the first queries while the card filters for the later ones.
        def search_block(block: Block, collector: Collector) -> None:
            assert isinstance(block, slice)
            wait_for(block.stop - 1)
            sizes = np.where(counts[block] > capacity, 0, counts[block])[:, None]
            slots = np.arange(max(sizes.max(), 1))
            listed = np.where(slots < sizes, positions[block, : len(slots)], np.int64(NO_ROW))
            measure_candidates(self._params.metric, self._rows, queries[block], listed, collector)

        size = min(max(1, _TASK_VALUES // (request.capacity * queries.shape[1])), _MAX_BLOCK)
        result = run_query_blocks(
            search_block, len(queries), request, size, 4 * size, self._params.n_jobs
        )
        overflowed = np.flatnonzero(counts > capacity)
        if len(overflowed):
            result.fill(
                overflowed, self._on_cpu.find(queries[overflowed], request.part(overflowed))
            )
        return result

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        k, n_columns = request.capacity, queries.shape[1]
        is_small = queries.size * len(self._rows) < _MIN_PRODUCTS
        if is_small or request.radii is not None or k > _MAX_K or n_columns > _MAX_COLUMNS:
            return self._on_cpu.find(queries, request)
        size = _BATCH_SLOTS // max(list_capacity(k), n_columns)
        return find_in_batches(self._find_batch, queries, request, size)
